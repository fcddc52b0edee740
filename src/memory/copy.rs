//! Executes moves. Call these from the data threads: a host copy does not yield.

use std::{ptr, sync::Arc};

use super::{Device, Memory, cuda};
use crate::{
    handoff::Failure,
    layout::{Move, Run},
};

/// Memory that may be touched for as long as this is held: lent pages, or a slot.
pub trait Holder: Send + Sync + 'static {
    fn memory(&self) -> &Memory;

    /// Whether what is written here is about to be read again, and so should stay in cache.
    fn is_transient(&self) -> bool {
        false
    }
}

/// Resolves once the bytes are in place. Both holders live until the copy has ended, even if the
/// future is dropped.
pub async fn copy(
    from: Arc<dyn Holder>,
    to: Arc<dyn Holder>,
    moves: Vec<Move>,
) -> Result<(), Failure> {
    if (from.memory().device(), to.memory().device()) != (&Device::Host, &Device::Host) {
        return cuda::copy(from, to, moves).await;
    }
    on_host(from.memory(), to.memory(), &moves, to.is_transient())
}

/// Zeroes runs, on the same terms as [`copy`].
pub async fn zero(holder: Arc<dyn Holder>, runs: Vec<Run>) -> Result<(), Failure> {
    if *holder.memory().device() != Device::Host {
        return cuda::zero(holder, runs).await;
    }
    for run in &runs {
        let start = holder.memory().locate_on_host(run)?;
        for at in 0..run.count {
            let stretch = (start + (at * run.stride) as usize) as *mut u8;
            // SAFETY: the run lies inside a host mapping that the holder keeps alive.
            unsafe { ptr::write_bytes(stretch, 0, run.bytes as usize) };
        }
    }
    Ok(())
}

fn on_host(from: &Memory, to: &Memory, moves: &[Move], _keep_cached: bool) -> Result<(), Failure> {
    for one in moves {
        let (source, target) = (from.locate_on_host(&one.from)?, to.locate_on_host(&one.to)?);
        let bytes = one.from.bytes.min(one.to.bytes) as usize;
        for at in 0..one.from.count.min(one.to.count) {
            let source = (source + (at * one.from.stride) as usize) as *const u8;
            let target = (target + (at * one.to.stride) as usize) as *mut u8;
            // SAFETY: both runs lie inside host mappings that their holders keep alive. They may
            // overlap, as when a rank loads its own offer. No reference into them exists, so an
            // engine that breaks its loan can spoil only its own bytes.
            unsafe { ptr::copy(source, target, bytes) };
        }
    }
    Ok(())
}
