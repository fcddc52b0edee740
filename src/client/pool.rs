//! A rank's own KV memory. This is all that the client, `demo` and `bench` know of a device.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    memory::{self, Mapping, cuda},
    wire::pb,
};

/// One region that a sidecar can map. Callers read and write it in large pieces.
pub trait Pool: Send + Sync {
    /// The region as `ShareMemory` lists it, and the descriptor that goes with it.
    fn share(&self) -> (pb::Region, Option<BorrowedFd<'_>>);

    /// Returns once the bytes are in the pool, on the device too.
    fn write(&self, offset: u64, data: &[u8]) -> anyhow::Result<()>;

    fn read(&self, offset: u64, data: &mut [u8]) -> anyhow::Result<()>;
}

/// Where a pool is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PoolKind {
    Host,
    /// The first visible GPU
    Cuda,
}

impl PoolKind {
    pub fn allocate(self, bytes: u64) -> anyhow::Result<Arc<dyn Pool>> {
        match self {
            Self::Host => {
                let (memfd, mapping) = memory::share_new(bytes)
                    .with_context(|| format!("cannot allocate a host pool of {bytes} bytes"))?;
                Ok(Arc::new(HostPool { memfd, mapping, bytes }))
            }
            Self::Cuda => Ok(Arc::new(cuda::Exported::new(bytes).map_err(|why| anyhow!(why))?)),
        }
    }

    /// Such as "host memory".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Host => "host memory",
            Self::Cuda => "GPU memory",
        }
    }
}

struct HostPool {
    memfd: OwnedFd,
    mapping: Mapping,
    bytes: u64,
}

impl Pool for HostPool {
    fn share(&self) -> (pb::Region, Option<BorrowedFd<'_>>) {
        let memory = Some(pb::region::Memory::Host(pb::region::Host {}));
        (pb::Region { bytes: self.bytes, memory }, Some(self.memfd.as_fd()))
    }

    fn write(&self, offset: u64, data: &[u8]) -> anyhow::Result<()> {
        self.mapping.write(offset, data);
        Ok(())
    }

    fn read(&self, offset: u64, data: &mut [u8]) -> anyhow::Result<()> {
        self.mapping.read(offset, data);
        Ok(())
    }
}

impl Pool for cuda::Exported {
    fn share(&self) -> (pb::Region, Option<BorrowedFd<'_>>) {
        let cuda::Import { gpu, handle, offset, bytes, pid } = self.describe();
        let (gpu, handle) = (gpu.into(), Bytes::copy_from_slice(handle));
        let memory = Some(pb::region::Memory::Cuda(pb::region::Cuda { gpu, handle, offset, pid }));
        (pb::Region { bytes, memory }, None)
    }

    fn write(&self, offset: u64, data: &[u8]) -> anyhow::Result<()> {
        self.upload(offset, data).map_err(|why| anyhow!(why))
    }

    fn read(&self, offset: u64, data: &mut [u8]) -> anyhow::Result<()> {
        self.download(offset, data).map_err(|why| anyhow!(why))
    }
}
