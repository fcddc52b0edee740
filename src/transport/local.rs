//! Two ranks on one sidecar. On one device that is one copy, pool to pool. Between two devices it is
//! a gather and a scatter, through a slot that both reach, and so it is from blocks that are only shared.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{
    interface::{Destination, Endpoint, Grants, Incoming, Server, Transport},
    steps::{Receiver, Step, WholeReceiver},
    threads::DataThreads,
};
use crate::{
    handoff::{Device, Reason},
    layout::zip,
    memory,
    session::{ConnectError, Fabric, Method, PathTraits, Scope, TransferError, TransportInfo},
};

/// Long enough that handing it to a thread costs little, and short enough that another load, or a
/// cancel, waits only a fraction of a millisecond for it.
const HOST_CHUNK_BYTES: u64 = 2 << 20;
/// A GPU copies such a chunk in 50 microseconds, about what it takes to hand it one. On a busy GPU
/// all that are in flight go in one time slice.
const GPU_CHUNK_BYTES: u64 = 64 << 20;
const GPU_DEPTH: usize = 16;
/// As for NIXL between GPUs, these are enough to cover a copy's wait for a busy one.
const SLOT_DEPTH: usize = 24;

/// The traits of the path between the pools of two devices, with so many data threads.
pub fn copy_traits([ours, theirs]: [&Device; 2], slot_bytes: u64, threads: usize) -> PathTraits {
    let (chunk, depth) = match ours {
        _ if ours != theirs => (slot_bytes, SLOT_DEPTH),
        // Each thread has its next chunk waiting.
        Device::Host => (HOST_CHUNK_BYTES, 2 * threads),
        Device::Gpu(_) => (GPU_CHUNK_BYTES, GPU_DEPTH),
    };
    PathTraits {
        method: Method::Copy,
        fabric: Fabric::Memory,
        authenticated: false,
        depth: depth..=depth,
        stages_first: false,
        host_chunks: chunk..=chunk,
        gpu_chunks: chunk..=chunk,
    }
}

pub struct Local {
    pub threads: DataThreads,
}

impl Transport for Local {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "local", scope: Scope::Local }
    }

    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        let slot_bytes = to.staging.on_host.send.slot_bytes();
        let traits =
            copy_traits([&to.staging.device, &to.device], slot_bytes, self.threads.count());
        let path = LocalPath { traits, grants: to.grants, threads: self.threads.clone() };
        Box::pin(async { Ok(Arc::new(path) as _) })
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Local
    }
}

struct LocalPath {
    traits: PathTraits,
    grants: Arc<dyn Grants>,
    threads: DataThreads,
}

impl Endpoint for LocalPath {
    fn traits(&self) -> PathTraits {
        self.traits.clone()
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Whole(Arc::new(LocalCopy { path: self, incoming }))
    }
}

struct LocalCopy {
    path: Arc<LocalPath>,
    incoming: Incoming,
}

impl LocalCopy {
    async fn copy(&self) -> Result<(), TransferError> {
        let Incoming { secret, fetch, sink, staging, .. } = &self.incoming;
        // The session's own word of why it ended is on its way, and is what the load reports.
        let ended = |_| TransferError::Broken(Reason::LeaseGone.because("the session has ended"));
        let source = self.path.grants.grant(*secret, fetch.clone()).map_err(ended)?;
        let range = fetch.range.clone();
        let unpinned = || (!source.stream.loan.is_pinned()).then(|| staging.on_device.send.clone());
        match staging.slots_from(&source.staging).or_else(unpinned) {
            None => {
                let (pages, runs) = source.stream.enter(range.clone())?;
                let moves = zip(&runs, &sink.runs(range)?);
                memory::copy(pages, sink.enter()?, moves).await?;
            }
            Some(slots) => {
                let slot = Arc::new(slots.take(source.consumer, self.path.threads.stall).await?);
                for start in range.clone().step_by(slots.slot_bytes() as usize) {
                    let piece = start..range.end.min(start + slots.slot_bytes());
                    source.gather(piece.clone(), slot.clone(), false).await?;
                    self.incoming.scatter(slot.clone(), piece, None).await?;
                }
            }
        }
        Ok(())
    }
}

impl WholeReceiver for LocalCopy {
    fn receive(self: Arc<Self>) -> Step {
        Box::pin(async move { self.copy().await })
    }
}
