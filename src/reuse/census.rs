//! Counts the shared attention blocks of one rank that have not been evicted.
//!
//! That visits every block, so it has its own copy of their generations and takes no lock.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering},
};

use super::{generation::Generation, index::Share, shape::Shape};
use crate::layout::BlockId;

/// Memory is taken for this many blocks at a time, when the first of them is shared.
const RUN: u32 = 1024;
/// No block is evicted often enough to reach this generation.
const NEVER_SHARED: u64 = u64::MAX;

type Run = OnceLock<Box<[AtomicU64]>>;

/// For each group, the generation with which each block was last shared.
pub struct Census(Vec<Vec<Run>>);

impl Census {
    pub fn new(shape: &Shape) -> Self {
        let runs = |blocks: u32| (0..blocks.div_ceil(RUN)).map(|_| Run::new()).collect();
        let attention = shape.layout.groups().iter().filter(|group| !group.marks_an_end());
        Self(attention.map(|_| runs(shape.table().blocks)).collect())
    }

    pub fn record(&self, share: &Share) {
        let unshared = || (0..RUN).map(|_| AtomicU64::new(NEVER_SHARED)).collect();
        for (runs, entries) in self.0.iter().zip(&share.groups) {
            for (BlockId(id), entry) in entries {
                let run = runs[(id / RUN) as usize].get_or_init(unshared);
                run[(id % RUN) as usize].store(entry.generation.0, Ordering::Relaxed);
            }
        }
    }

    /// `now` reads a block's generation.
    pub fn live_blocks(&self, now: impl Fn(BlockId) -> Generation) -> usize {
        let runs = self.0.iter().flat_map(|runs| (0..).zip(runs));
        let blocks = runs.filter_map(|(at, run)| Some((at * RUN..).zip(run.get()?))).flatten();
        let shared = blocks.map(|(id, was)| (BlockId(id), was.load(Ordering::Relaxed)));
        shared.filter(|(block, was)| *was != NEVER_SHARED && now(*block).0 == *was).count()
    }
}
