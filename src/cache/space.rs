//! Which blocks of a pool are taken, and so which pages of its memory are in use.

use std::ops::Range;

use crate::layout::BlockId;

pub(super) struct Space {
    stride: u64,
    page: u64,
    capacity: u32,
    /// It has an entry for each block that has ever been taken.
    is_taken: Vec<bool>,
    free: Vec<BlockId>,
}

impl Space {
    pub fn new(stride: u64, page: u64, capacity: u32) -> Self {
        Self { stride, page, capacity, is_taken: Vec::new(), free: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.free.len() == self.is_taken.len()
    }

    /// The block that [`Self::take`] would take, and whether it has never been taken.
    pub fn next(&self) -> Option<(BlockId, bool)> {
        let fresh = self.is_taken.len() as u32;
        let fresh = (fresh < self.capacity).then_some((BlockId(fresh), true));
        self.free.last().map(|block| (*block, false)).or(fresh)
    }

    pub fn take(&mut self) {
        match self.free.pop() {
            Some(BlockId(block)) => self.is_taken[block as usize] = true,
            None => self.is_taken.push(true),
        }
    }

    pub fn give_back(&mut self, block: BlockId) {
        self.is_taken[block.0 as usize] = false;
        self.free.push(block);
    }

    /// The pages that this block touches and no other taken block does, as a range of bytes.
    pub fn own_pages(&self, BlockId(block): BlockId) -> Range<u64> {
        let Self { stride, page, .. } = *self;
        let block = u64::from(block);
        let start = block * stride / page * page;
        let end = ((block + 1) * stride).next_multiple_of(page);
        let is_used = |mut others: Range<u64>| {
            others.any(|other| self.is_taken.get(other as usize) == Some(&true))
        };
        let start = if is_used(start / stride..block) { start + page } else { start };
        let end = if is_used(block + 1..end.div_ceil(stride)) { end - page } else { end };
        start..end.max(start)
    }
}
