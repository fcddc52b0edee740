//! A GPU's slots, which another sidecar's GPU can map and read.
//!
//! They end in a random *mark*. A mapping counts only if it shows that mark, because a handle that
//! is opened on the wrong machine, such as a clone of a virtual one, could name other memory.

use std::sync::Arc;

use cudarc::driver::sys::CUresult;

use super::{
    backing::{Backing, Lent, Mark},
    buffer::{Buffer, Kind},
    driver::{Error, LEAVE_ROOM},
    gpu::Gpu,
    vmm::{self, Chunk, Reservation, SharedHandle},
};
use crate::memory::{Memory, regions::Span};

const MARK_BYTES: u64 = size_of::<Mark>() as u64;

#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("{0}")]
    Gpu(String),
    #[error(transparent)]
    Driver(#[from] Error),
    #[error("its handle names other memory here")]
    Stranger,
}

impl MapError {
    /// Whether the hardware or the set-up is at fault, so that the next try will hardly work.
    pub fn is_lasting(&self) -> bool {
        use CUresult::*;
        let Self::Driver(error) = self else { return true };
        matches!(
            error.code,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
                | CUDA_ERROR_INVALID_DEVICE
                | CUDA_ERROR_NOT_PERMITTED
                | CUDA_ERROR_NOT_SUPPORTED
        )
    }
}

impl Memory {
    /// Memory for slots on a GPU. It has a fabric handle wherever an IMEX channel allows one.
    pub(in crate::memory) fn on_gpu(uuid: &str, bytes: u64) -> Result<Self, String> {
        let gpu = Gpu::open(uuid)?;
        allocate(&gpu, bytes).map_err(|error| {
            format!("cannot allocate {bytes} bytes of staging on {uuid} ({error}); {LEAVE_ROOM}")
        })
    }

    /// Set if these are a GPU's slots, and the driver lets other processes map them.
    pub fn lent(&self) -> Option<Lent> {
        self.cuda()?.lent
    }

    /// Maps another sidecar's slots for this GPU to read. It blocks, and so does dropping the result.
    pub fn map_lent(uuid: &str, lent: &Lent) -> Result<Self, MapError> {
        let gpu = Gpu::open(uuid).map_err(MapError::Gpu)?;
        let bytes = lent.bytes.checked_sub(MARK_BYTES).ok_or(MapError::Stranger)?;
        let (address, backing) = if lent.is_fabric {
            let granularity = vmm::granularity(&gpu.context)?;
            if !lent.bytes.is_multiple_of(granularity) {
                return Err(MapError::Stranger);
            }
            let mut mapping = Reservation::new(&gpu.context, lent.bytes, granularity)?;
            let handle = SharedHandle::Fabric(lent.handle);
            mapping.push(&Chunk { bytes: lent.bytes, handle })?;
            mapping.grant_access(&gpu.context)?;
            (mapping.address, Backing::new(gpu.clone(), Kind::Peer, mapping))
        } else {
            let mapping = Buffer::import(&gpu.context, lent.handle)?;
            if mapping.bytes < lent.bytes {
                return Err(MapError::Stranger);
            }
            (mapping.address, Backing::new(gpu.clone(), Kind::Peer, mapping))
        };
        let mut mark = Mark::default();
        // SAFETY: the mark's place is within what the driver has mapped.
        unsafe { gpu.context.download(address + bytes, &mut mark) }?;
        match mark == lent.mark {
            true => Ok(backing.into_memory(vec![Span { base: address as usize, bytes }])),
            false => Err(MapError::Stranger),
        }
    }
}

fn allocate(gpu: &Arc<Gpu>, bytes: u64) -> Result<Memory, Error> {
    let (context, wanted) = (&gpu.context, bytes.saturating_add(MARK_BYTES));
    let fabric = Reservation::with_fabric_handle(context, wanted)?;
    let is_fabric = fabric.is_some();
    let (address, whole, handle, mut backing) = match fabric {
        Some((own, handle)) => {
            let own = Arc::new(own);
            gpu.open_to_peers(&own);
            (own.address, own.bytes, Ok(handle), Backing::new(gpu.clone(), Kind::Allocated, own))
        }
        None => {
            let own = Buffer::allocate(context, wanted)?;
            (own.address, wanted, own.export(), Backing::new(gpu.clone(), Kind::Allocated, own))
        }
    };
    let mark: Mark = rand::random();
    // SAFETY: the mark's place is within the allocation, which nothing else uses yet.
    unsafe { context.upload(address + whole - MARK_BYTES, &mark) }?;
    match handle {
        Ok(handle) => backing.lent = Some(Lent { handle, is_fabric, bytes: whole, mark }),
        Err(error) => tracing::warn!(gpu = %context.gpu.uuid, "no CUDA IPC to peers: {error}"),
    }
    Ok(backing.into_memory(vec![Span { base: address as usize, bytes }]))
}
