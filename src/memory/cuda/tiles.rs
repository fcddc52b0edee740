//! Moves, turned into the addresses that a GPU is given.

use crate::{
    handoff::Failure,
    layout::{Move, Run},
    memory::Memory,
};

/// The threads of one block. Must match `copy.cu`.
pub const THREADS: u32 = 128;
/// The most that one block copies. A 4 MiB slot then makes a block for nearly every multiprocessor.
const KERNEL_TILE_BYTES: u64 = 32 << 10;
const DMA_TILE_BYTES: u64 = 1 << 30;
/// Batched DMA on an H100 is reported to move 7 GB/s in stretches below this, and 40 from here on.
const SHORTEST_FOR_DMA: u64 = 28 << 10;

/// `count` stretches of `bytes` bytes. A `from` of 0 writes zeroes. Must match `copy.cu`.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub from: u64,
    pub to: u64,
    pub from_stride: u64,
    pub to_stride: u64,
    /// The address of a word that cancels the tile unless it is 0, or else 0.
    pub veto: u64,
    pub bytes: u32,
    pub count: u32,
}

impl Tile {
    pub(super) fn contiguous(from: u64, to: u64, bytes: u32) -> Self {
        Self { from, to, from_stride: 0, to_stride: 0, veto: 0, bytes, count: 1 }
    }

    /// The source, the target and the size of each.
    pub(super) fn stretches(&self) -> impl Iterator<Item = (u64, u64, usize)> {
        (0..u64::from(self.count)).map(|at| {
            (self.from + at * self.from_stride, self.to + at * self.to_stride, self.bytes as usize)
        })
    }
}

/// The part of a GPU that does a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// Fast at any length, but it takes turns with the engine's own kernels.
    Kernel,
    /// Runs beside the engine's kernels, but pays for each stretch.
    Dma,
}

/// Whether DMA suits these runs. It goes by the mean, so that the pages cut short at a chunk's ends do not cost it a launch.
pub fn is_long<'a>(runs: impl Iterator<Item = &'a Run> + Clone) -> bool {
    let bytes: u64 = runs.clone().map(Run::total).sum();
    let stretches: u64 = runs.map(|run| run.count).sum();
    bytes >= stretches.saturating_mul(SHORTEST_FOR_DMA)
}

/// Checks each move against its regions, and cuts it up for `engine`.
pub fn of_moves(
    from: &Memory,
    to: &Memory,
    moves: &[Move],
    engine: Engine,
) -> Result<Vec<Tile>, Failure> {
    let most = if engine == Engine::Kernel { KERNEL_TILE_BYTES } else { DMA_TILE_BYTES };
    let mut tiles = Vec::with_capacity(moves.len());
    for one in moves {
        let source = (from.locate(&one.from)? as u64, one.from.stride);
        let (bytes, count) = (one.from.bytes.min(one.to.bytes), one.from.count.min(one.to.count));
        let target = Run { offset: to.locate(&one.to)? as u64, bytes, count, ..one.to };
        cut(Some(source), target, most, &mut tiles);
    }
    Ok(tiles)
}

/// The same for runs that the kernel is to zero.
pub fn of_zeroes(memory: &Memory, runs: &[Run]) -> Result<Vec<Tile>, Failure> {
    let mut tiles = Vec::with_capacity(runs.len());
    for run in runs {
        let target = Run { offset: memory.locate(run)? as u64, ..*run };
        cut(None, target, KERNEL_TILE_BYTES, &mut tiles);
    }
    Ok(tiles)
}

/// `from` is an address and a stride, and the offset of `to` is an address.
fn cut(from: Option<(u64, u64)>, to: Run, most: u64, tiles: &mut Vec<Tile>) {
    let together = (most / to.bytes.max(1)).max(1);
    let mut first = 0;
    while first < to.count {
        let count = together.min(to.count - first);
        // An unused stride must not spoil the alignment that the kernel sees.
        let stride = |stride| if count == 1 { 0 } else { stride };
        let mut within = 0;
        while within < to.bytes {
            tiles.push(Tile {
                from: from.map_or(0, |(address, stride)| address + first * stride + within),
                to: to.offset + first * to.stride + within,
                from_stride: from.map_or(0, |from| stride(from.1)),
                to_stride: stride(to.stride),
                veto: 0,
                bytes: most.min(to.bytes - within) as u32,
                count: count as u32,
            });
            within += most;
        }
        first += count;
    }
}
