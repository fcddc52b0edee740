//! What is kept of one shard: its prefixes, its memory, and the ranks that it stands in for.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use super::{
    shard::{MAX_PLACES, Place, Shard},
    space::Space,
    tree::Tree,
};
use crate::layout::BlockId;

/// What the kernel takes to map one page.
const PAGE_TABLE_ENTRY: u64 = 8;

/// A pool's memory. It costs nothing until it is written.
pub trait Backing: Clone {
    /// Gives whole pages back to the system.
    fn discard(&self, bytes: Range<u64>);
}

/// It is never used twice, so what is left of a closed pool cannot touch its successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolId(pub(super) u64);

pub(super) struct Pool<B> {
    pub shard: Arc<Shard>,
    pub backing: B,
    pub places: BTreeSet<Place>,
    pub tree: Tree,
    space: Space,
    page: u64,
    /// Its pages in use, and its index at its largest.
    pub bytes: u64,
}

impl<B: Backing> Pool<B> {
    /// The most blocks that a pool of this shard can have in a cache of `limit` bytes.
    pub fn capacity(shard: &Shard, limit: u64) -> u32 {
        let by_keys = u32::MAX / shard.keys_per_block() as u32;
        (limit / shard.compact.stride).min(shard.compact.units.min(by_keys).into()) as u32
    }

    pub fn new(shard: Arc<Shard>, backing: B, capacity: u32, page: u64) -> Self {
        Self {
            tree: Tree::new(&shard),
            space: Space::new(shard.compact.stride, page, capacity),
            shard,
            backing,
            places: BTreeSet::new(),
            page,
            bytes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.space.is_empty()
    }

    pub fn stand_in_for(&mut self, places: &[Place]) {
        for place in places {
            if self.places.len() < MAX_PLACES && !self.places.contains(place) {
                self.places.insert(place.clone());
            }
        }
    }

    /// What one more block would cost, unless the pool can name no more.
    pub fn cost_of_next(&self) -> Option<u64> {
        let (block, is_fresh) = self.space.next()?;
        let index = if is_fresh { self.tree.bytes_per_block() } else { 0 };
        Some(index + self.cost(&self.space.own_pages(block)))
    }

    pub fn take(&mut self) -> Option<BlockId> {
        self.bytes += self.cost_of_next()?;
        let (block, _) = self.space.next()?;
        self.space.take();
        Some(block)
    }

    /// Frees a block that is not in the tree.
    pub fn give_back(&mut self, block: BlockId) {
        let pages = self.space.own_pages(block);
        self.bytes -= self.cost(&pages);
        self.space.give_back(block);
        if !pages.is_empty() {
            self.backing.discard(pages);
        }
    }

    fn cost(&self, pages: &Range<u64>) -> u64 {
        (pages.end - pages.start) / self.page * (self.page + PAGE_TABLE_ENTRY)
    }
}
