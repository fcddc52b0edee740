//! Checks copies, zeroing and checksums against their regions, and hands them to a GPU's queue.

use std::sync::Arc;

use super::{
    backing::Backing,
    buffer::Kind,
    extent::Extent,
    gpu::Gpu,
    lane::{When, Work},
    options::{Copier, options},
    queue::Direction,
    tiles::{self, Engine, is_long},
};
use crate::{
    handoff::{Failure, Reason},
    layout::{Move, Run},
    memory::{Holder, Memory},
};

/// [`crate::memory::copy`], where either side is on a GPU.
pub(in crate::memory) async fn copy(
    from: Arc<dyn Holder>,
    to: Arc<dyn Holder>,
    moves: Vec<Move>,
) -> Result<(), Failure> {
    run(from, to, moves, None).await.map(drop)
}

/// [`crate::memory::copy_and_sum`], into a GPU's memory.
pub(in crate::memory) async fn copy_and_sum(
    from: Arc<dyn Holder>,
    to: Arc<dyn Holder>,
    moves: Vec<Move>,
    summed: Run,
) -> Result<u32, Failure> {
    let extent = Extent::of_run(to.memory(), &summed, 0)?;
    let crc = run(from, to, moves, Some((When::AfterCopy, extent))).await?;
    Ok(crc.expect("a lane gives a result for each extent"))
}

/// [`crate::memory::check_and_copy`], out of a GPU's memory.
pub(in crate::memory) async fn check_and_copy(
    from: Arc<dyn Holder>,
    to: Arc<dyn Holder>,
    moves: Vec<Move>,
    (summed, crc): (Run, u32),
) -> Result<bool, Failure> {
    let extent = Extent::of_run(from.memory(), &summed, crc)?;
    Ok(run(from, to, moves, Some((When::BeforeCopy, extent))).await? == Some(0))
}

/// [`crate::memory::zero`], on a GPU.
pub(in crate::memory) async fn zero(
    holder: Arc<dyn Holder>,
    runs: Vec<Run>,
) -> Result<(), Failure> {
    let gpu = holder.memory().on_a_gpu().ok_or_else(out_of_reach)?.gpu.clone();
    let work = Work { tiles: tiles::of_zeroes(holder.memory(), &runs)?, checksum: None };
    let purpose = (Engine::Kernel, Direction::Scatter);
    // SAFETY: the tiles have been checked against the holder's regions, which are on this GPU.
    unsafe { gpu.queue.run(purpose, work, vec![holder]) }.await.map(drop)
}

/// The extent, if any, has been checked against one of the holders.
async fn run(
    from: Arc<dyn Holder>,
    to: Arc<dyn Holder>,
    moves: Vec<Move>,
    checksum: Option<(When, Extent)>,
) -> Result<Option<u32>, Failure> {
    let (source, target) = (from.memory(), to.memory());
    let near = [(target, source), (source, target)].into_iter().find(|(a, b)| a.reaches(b));
    let gpu = near.and_then(|(near, _)| near.on_a_gpu()).ok_or_else(out_of_reach)?.gpu.clone();
    let kind = |memory: &Memory| memory.cuda().map(Backing::kind);
    let direction = match (kind(source), kind(target)) {
        (Some(Kind::Peer), _) => Direction::Read,
        (Some(Kind::Imported), Some(Kind::Imported)) => Direction::PoolToPool,
        (Some(Kind::Imported), _) => Direction::Gather,
        (_, Some(Kind::Pinned)) => Direction::Gather,
        _ => Direction::Scatter,
    };
    let crosses = direction == Direction::Read || source.device() != target.device();
    let engine = match (crosses, &checksum) {
        (true, Some(_)) => return Err(out_of_reach()),
        (true, None) => Engine::Dma,
        (false, None) if prefers_dma(&gpu, direction) && is_long(moves.iter().map(|m| &m.to)) => {
            Engine::Dma
        }
        // A checksum needs a time slice in any case, and its copy costs little more in that slice.
        (false, _) => Engine::Kernel,
    };
    let work = Work { tiles: tiles::of_moves(source, target, &moves, engine)?, checksum };
    drop(moves);
    // SAFETY: the work has been checked against the holders' regions, which this GPU reaches.
    unsafe { gpu.queue.run((engine, direction), work, vec![from, to]) }.await
}

/// Whether these runs of a pool should go straight to or from memory outside their GPU, on which
/// `slots` are. Otherwise the kernel should pack them there, so that they cross in one piece.
pub(in crate::memory) fn crosses_directly(slots: &Memory, runs: &[Run]) -> bool {
    let Some(Backing { gpu, .. }) = slots.on_a_gpu() else { return true };
    let may_batch = gpu.has_batches && options().copier != Copier::Kernel;
    matches!(runs, [Run { count: 1, .. }]) || (may_batch && is_long(runs.iter()))
}

/// For long runs within one GPU.
fn prefers_dma(gpu: &Gpu, direction: Direction) -> bool {
    gpu.has_batches
        && match options().copier {
            // The driver's own kernels would wait for time slices as ours does, and be slower.
            Copier::Auto => gpu.has_dma_within && direction != Direction::PoolToPool,
            Copier::Dma => true,
            Copier::Kernel => false,
        }
}

fn out_of_reach() -> Failure {
    Reason::DeviceError.because("no GPU reaches both sides of a copy")
}
