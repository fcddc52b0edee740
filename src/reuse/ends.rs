//! The *end points* that one rank shares: for a key, the blocks that its windows and states have there.
//!
//! A window's blocks may be in many end points, so the pool does not bound these as it does the index.

use std::collections::HashMap;

use super::{
    chain::Key,
    generation::{Generation, Shared},
    shape::Shape,
};
use crate::layout::{BlockId, Tokens};

/// The end points of one prompt that an answer names. Only the furthest are of use.
pub const MAX_ENDS: usize = 32;
/// The end points may list each block of the pool this often, and twice that before they are swept.
const LISTINGS_PER_BLOCK: usize = 4;
/// That is 64 MiB before a sweep.
const MAX_LISTINGS: usize = 1 << 21;

pub(super) struct End {
    pub tokens: Tokens,
    /// For each group. That of attention is empty.
    pub lists: Vec<Vec<Shared>>,
}

impl End {
    fn listings(&self) -> usize {
        self.lists.iter().map(Vec::len).sum()
    }

    fn is_intact(&self, now: impl Fn(BlockId) -> Generation) -> bool {
        self.lists.iter().flatten().all(|(id, was)| now(*id) == *was)
    }
}

pub(super) struct Ends {
    /// Each has the number of its share.
    all: HashMap<Key, (u64, End)>,
    shares: u64,
    listings: usize,
    limit: usize,
}

impl Ends {
    pub fn new(shape: &Shape) -> Self {
        let groups = shape.layout.groups().iter().filter(|group| group.marks_an_end());
        let blocks: usize = groups.map(|group| group.num_blocks as usize).sum();
        let limit = (LISTINGS_PER_BLOCK * blocks).min(MAX_LISTINGS);
        Self { all: HashMap::new(), shares: 0, listings: 0, limit }
    }

    pub fn insert(&mut self, key: Key, end: End, now: impl Fn(BlockId) -> Generation) {
        // One that was evicted while it waited for the device must not displace one that stands.
        if !end.is_intact(&now) {
            return;
        }
        self.shares += 1;
        self.listings += end.listings();
        self.listings -= self.all.insert(key, (self.shares, end)).map_or(0, |old| old.1.listings());
        if self.listings > 2 * self.limit {
            self.sweep(now);
        }
    }

    pub fn get(&self, key: Key, now: impl Fn(BlockId) -> Generation) -> Option<&End> {
        self.all.get(&key).map(|(_, end)| end).filter(|end| end.is_intact(now))
    }

    /// Keeps the latest that have not been evicted, up to the limit.
    fn sweep(&mut self, now: impl Fn(BlockId) -> Generation) {
        let mut intact: Vec<_> =
            self.all.drain().filter(|(_, (_, end))| end.is_intact(&now)).collect();
        intact.sort_unstable_by_key(|(_, (share, _))| *share);
        self.listings = 0;
        while let Some((key, entry)) = intact.pop().filter(|_| self.listings < self.limit) {
            self.listings += entry.1.listings();
            self.all.insert(key, entry);
        }
    }
}
