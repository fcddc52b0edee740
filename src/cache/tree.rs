//! The prefixes of one pool. Each kept block points to the one before it, and only leaves go, so
//! every block that is here has its whole prefix here.
//!
//! A use is written on a prefix's last block alone, and passes to the block before when that goes. So
//! neither a use nor an eviction takes longer for a longer prefix.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use hashbrown::HashTable;

use super::{
    shard::Shard,
    worth::{Stamp, Standing, Worth},
};
use crate::{
    layout::{BlockId, Tokens, lcm},
    reuse::{Chain, Key, MAX_KEYS},
};

/// What a block and each of its keys may take here and in its pool's `Space`, with all slack.
const BYTES_PER_BLOCK: u64 = 96;
const BYTES_PER_KEY: u64 = 32;
/// The keys are spread over so many tables that no lookup waits long for one to grow.
const TABLES: usize = 256;

#[derive(Clone, Copy)]
struct Entry {
    /// A prefix's first block is its own parent.
    parent: BlockId,
    children: u32,
    /// All its children's ids combined, which is the child's id if it has only one.
    child_xor: u32,
    pins: u32,
    worth: Worth,
}

pub(super) struct Tree {
    grain: u32,
    keys_per_block: usize,
    entries: Vec<Entry>,
    keys: Vec<Key>,
    /// Places in `keys`. A key from inside a block may be in several, and only one is listed.
    tables: Vec<HashTable<u32>>,
    hasher: RandomState,
    leaves: BTreeSet<(Worth, BlockId)>,
    pub blocks: u64,
    /// Those of them that another sidecar has too.
    pub spare: u64,
}

impl Tree {
    pub fn new(shard: &Shard) -> Self {
        Self {
            grain: shard.shape.grain(),
            keys_per_block: shard.keys_per_block(),
            entries: Vec::new(),
            keys: Vec::new(),
            tables: (0..TABLES).map(|_| HashTable::new()).collect(),
            hasher: RandomState::new(),
            leaves: BTreeSet::new(),
            blocks: 0,
            spare: 0,
        }
    }

    pub fn bytes_per_block(&self) -> u64 {
        BYTES_PER_BLOCK + BYTES_PER_KEY * self.keys_per_block as u64
    }

    /// The block whose last key this is.
    pub fn ending_in(&self, key: Key) -> Option<BlockId> {
        self.get(key).filter(|block| self.keys_of(*block).last() == Some(&key))
    }

    /// How many of the blocks that have these keys are here, and the last of them.
    pub fn reach(&self, keys: &[Key]) -> Option<(usize, BlockId)> {
        let block = |count: usize| self.ending_in(keys[count * self.keys_per_block - 1]);
        last_present(keys.len() / self.keys_per_block, block)
    }

    /// The longest prefix of a chain that is here, and the block in which it ends.
    pub fn find(&self, chain: &Chain) -> Option<(Tokens, BlockId)> {
        let block = |tokens: u32| self.get(chain.key_of(Tokens(tokens))?);
        let most = chain.tokens().0;
        let stride = lcm(self.unit(), chain.grain())?;
        let whole = last_present((most / stride) as usize, |count| block(count as u32 * stride));
        let whole = whole.map(|(count, block)| (Tokens(count as u32 * stride), block));
        // The prefix may go on into a block that then differs, or that the asker has no key for.
        let from = whole.map_or(0, |(tokens, _)| tokens.0);
        let step = self.grain.max(chain.grain());
        let further = (1..stride / step).rev().map(|steps| from + steps * step);
        let mut further = further.filter(|tokens| *tokens <= most);
        further.find_map(|tokens| Some((Tokens(tokens), block(tokens)?))).or(whole)
    }

    /// The last block that lies wholly in that prefix.
    pub fn last_whole_block(&self, chain: &Chain) -> Option<BlockId> {
        let (tokens, block) = self.find(chain)?;
        if tokens.0.is_multiple_of(self.unit()) { Some(block) } else { self.parent(block) }
    }

    /// The keys of the prefix that ends in this block, or of as many of its blocks as a chain holds.
    pub fn keys_to(&self, block: BlockId) -> Vec<Key> {
        let path = self.path(block).into_iter().take(MAX_KEYS / self.keys_per_block);
        path.flat_map(|block| self.keys_of(block)).copied().collect()
    }

    /// Whether more than one prompt goes on from the block that ends in this key.
    pub fn forks_at(&self, key: Key) -> bool {
        self.ending_in(key).is_some_and(|block| self.entry(block).children > 1)
    }

    /// A block, and then each one before it.
    fn ancestry(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(block), |block| self.parent(*block))
    }

    /// The blocks of the prefix that ends in this one, in order.
    pub fn path(&self, block: BlockId) -> Vec<BlockId> {
        let mut path: Vec<_> = self.ancestry(block).collect();
        path.reverse();
        path
    }

    pub fn keys_of(&self, BlockId(block): BlockId) -> &[Key] {
        &self.keys[block as usize * self.keys_per_block..][..self.keys_per_block]
    }

    pub fn insert(&mut self, block: BlockId, parent: Option<BlockId>, keys: &[Key], worth: Worth) {
        let entry =
            Entry { parent: parent.unwrap_or(block), children: 0, child_xor: 0, pins: 0, worth };
        let at = block.0 as usize;
        if self.entries.len() <= at {
            self.entries.resize(at + 1, entry);
            self.keys.resize((at + 1) * self.keys_per_block, Key([0; 16]));
        }
        self.entries[at] = entry;
        for (place, key) in (at * self.keys_per_block..).zip(keys) {
            self.keys[place] = *key;
            let Self { tables, keys, hasher, .. } = self;
            let is_it = |other: &u32| keys[*other as usize] == *key;
            let rehash = |other: &u32| hasher.hash_one(keys[*other as usize]);
            let table = &mut tables[usize::from(key.0[0])];
            table.entry(hasher.hash_one(key), is_it, rehash).insert(place as u32);
        }
        self.leaves.insert((worth, block));
        self.blocks += 1;
        self.spare += u64::from(!worth.is_sole());
        if let Some(parent) = parent {
            self.change(parent, |entry| {
                entry.children += 1;
                entry.child_xor ^= block.0;
            });
        }
    }

    /// Takes out a leaf that is not pinned, and returns its last key.
    pub fn remove(&mut self, block: BlockId) -> Key {
        let worth = self.entry(block).worth;
        self.leaves.remove(&(worth, block));
        self.blocks -= 1;
        self.spare -= u64::from(!worth.is_sole());
        let first = block.0 as usize * self.keys_per_block;
        for (place, key) in (first as u32..).zip(&self.keys[first..][..self.keys_per_block]) {
            let table = &mut self.tables[usize::from(key.0[0])];
            if let Ok(listed) = table.find_entry(self.hasher.hash_one(key), |at| *at == place) {
                listed.remove();
            }
        }
        if let Some(parent) = self.parent(block) {
            self.change(parent, |entry| {
                entry.children -= 1;
                entry.child_xor ^= block.0;
                entry.worth = entry.worth.join(worth);
            });
        }
        self.keys[first + self.keys_per_block - 1]
    }

    pub fn touch(&mut self, block: BlockId, worth: Worth) {
        self.change(block, |entry| entry.worth = entry.worth.join(worth));
    }

    /// Keeps a block, and with it its whole prefix.
    pub fn pin(&mut self, block: BlockId) {
        self.entries[block.0 as usize].pins += 1;
    }

    pub fn unpin(&mut self, block: BlockId) {
        self.entries[block.0 as usize].pins -= 1;
    }

    /// The leaf that goes next.
    pub fn victim(&self) -> Option<(Worth, BlockId)> {
        self.leaves.iter().copied().find(|(_, block)| self.entry(*block).pins == 0)
    }

    /// The leaves of one standing that were used at `since` or later, the oldest first.
    pub fn leaves(
        &self,
        standing: Standing,
        since: Stamp,
    ) -> impl DoubleEndedIterator<Item = (Worth, BlockId)> {
        let worth = |used| Worth { standing, used };
        self.leaves.range((worth(since), BlockId(0))..(worth(Stamp::LATEST), BlockId(0))).copied()
    }

    /// The leaves that have not been handed on and were used at `since` or later, by falling worth.
    pub fn unhanded(&self, since: Stamp) -> impl Iterator<Item = (Worth, BlockId)> {
        self.leaves(Standing::Sole, since).rev().chain(self.leaves(Standing::Spare, since).rev())
    }

    pub fn last_use(&self) -> Option<Stamp> {
        let latest = |standing| self.leaves(standing, Stamp::EARLIEST).next_back();
        Standing::ALL.into_iter().filter_map(latest).map(|(worth, _)| worth.used).max()
    }

    pub fn demote(&mut self, block: BlockId, standing: Standing) {
        self.change(block, |entry| entry.worth.standing = entry.worth.standing.min(standing));
    }

    /// Makes a prefix spare as far back as it has not been used since `seen`.
    pub fn let_go(&mut self, block: BlockId, seen: Stamp) {
        let is_unused = |block: &BlockId| self.entry(*block).worth.used <= seen;
        let mut blocks: Vec<_> = self.ancestry(block).take_while(is_unused).collect();
        // A chat's next turn often leaves out the end of the last one, which would then hold all the
        // rest here. A tail that is longer than what it holds is more likely another prompt's.
        let only_child = |block: &BlockId| {
            let entry = self.entry(*block);
            (entry.children == 1).then_some(BlockId(entry.child_xor))
        };
        let held = blocks.iter().take_while(|block| only_child(block).is_some()).count();
        let tail: Vec<_> =
            std::iter::successors(only_child(&block), only_child).take(held).collect();
        if tail.last().is_some_and(|last| self.entry(*last).children == 0)
            && tail.iter().all(is_unused)
        {
            blocks.extend(tail);
        }
        blocks.into_iter().for_each(|block| self.demote(block, Standing::Spare));
    }

    fn unit(&self) -> u32 {
        self.grain * self.keys_per_block as u32
    }

    /// The block in which a prefix ends.
    fn get(&self, key: Key) -> Option<BlockId> {
        let table = &self.tables[usize::from(key.0[0])];
        let place = table.find(self.hasher.hash_one(key), |at| self.keys[*at as usize] == key)?;
        Some(BlockId(place / self.keys_per_block as u32))
    }

    fn entry(&self, BlockId(block): BlockId) -> &Entry {
        &self.entries[block as usize]
    }

    fn parent(&self, block: BlockId) -> Option<BlockId> {
        Some(self.entry(block).parent).filter(|parent| *parent != block)
    }

    /// Changes an entry, and keeps the leaves in step.
    fn change(&mut self, block: BlockId, change: impl FnOnce(&mut Entry)) {
        let entry = &mut self.entries[block.0 as usize];
        if entry.children == 0 {
            self.leaves.remove(&(entry.worth, block));
        }
        self.spare -= u64::from(!entry.worth.is_sole());
        change(entry);
        self.spare += u64::from(!entry.worth.is_sole());
        if entry.children == 0 {
            self.leaves.insert((entry.worth, block));
        }
    }
}

/// The highest count up to `most` that has a block, given that all lower ones then have one too.
fn last_present(most: usize, block: impl Fn(usize) -> Option<BlockId>) -> Option<(usize, BlockId)> {
    // Most prompts are not here at all, and one look shows that.
    let mut found = (1, (most > 0).then(|| block(1))??);
    let mut absent = most + 1;
    while absent - found.0 > 1 {
        let middle = found.0.midpoint(absent);
        match block(middle) {
            Some(block) => found = (middle, block),
            None => absent = middle,
        }
    }
    Some(found)
}
