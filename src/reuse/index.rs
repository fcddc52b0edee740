//! What one rank shares: for each key, the blocks that hold its last tokens.
//!
//! A block has one entry, which its next share replaces, so the pool bounds the index. An eviction
//! sends no message. It shows as a generation that differs from the entry's.

use std::{collections::HashMap, ops::Range};

use super::{
    chain::{Chain, Key},
    shape::Shape,
};
use crate::layout::{BlockId, Tokens};

/// The copies of one prefix that are kept track of. The latest are the least likely to be evicted.
const COPIES: usize = 4;

/// It changes whenever its block is about to be overwritten, and never comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(pub u64);

/// A block, with its generation as of its share.
pub type Shared = (BlockId, Generation);

/// The entries that a share makes in each group, ready to be inserted.
pub struct Share(pub(super) Vec<Vec<(BlockId, Entry)>>);

impl Share {
    /// The key of the tokens before its blocks, and the keys of those.
    pub fn keys(&self) -> (Option<Key>, Vec<Key>) {
        let entries = || self.0.iter().take(1).flatten().map(|(_, entry)| entry);
        let keys = entries().flat_map(|entry| &entry.keys).copied().collect();
        (entries().next().and_then(|first| first.parent), keys)
    }
}

pub(super) struct Entry {
    pub generation: Generation,
    /// The key of all the tokens before the block.
    pub parent: Option<Key>,
    /// One for each of its grains.
    pub keys: Box<[Key]>,
}

struct Group {
    span: u32,
    tokens_per_cell: u32,
    entries: HashMap<BlockId, Entry>,
    /// The latest share comes first.
    holders: HashMap<Key, [Option<BlockId>; COPIES]>,
}

pub struct Index {
    shape: Shape,
    groups: Vec<Group>,
}

/// The blocks of a prefix, as they were found.
pub struct Prefix {
    pub tokens: Tokens,
    /// For each group, the tokens of a block and the blocks.
    lists: Vec<(u32, Vec<Shared>)>,
}

impl Prefix {
    pub fn block_ids(&self) -> Vec<Vec<BlockId>> {
        self.lists.iter().map(|(_, list)| list.iter().map(|(id, _)| *id).collect()).collect()
    }

    /// Whether the blocks of these tokens still have the generations that they were shared with.
    pub fn is_intact(&self, tokens: Range<Tokens>, now: impl Fn(BlockId) -> Generation) -> bool {
        self.lists.iter().all(|(span, list)| {
            let places = (tokens.start.0 / span) as usize..tokens.end.0.div_ceil(*span) as usize;
            list.get(places).is_some_and(|blocks| blocks.iter().all(|(id, was)| now(*id) == *was))
        })
    }
}

impl Index {
    pub fn new(shape: &Shape) -> Self {
        let groups = shape.layout.groups().iter().map(|group| Group {
            span: group.span(),
            tokens_per_cell: group.tokens_per_cell,
            entries: HashMap::new(),
            holders: HashMap::new(),
        });
        Self { shape: shape.clone(), groups: groups.collect() }
    }

    pub fn insert(&mut self, share: Share) {
        for (group, entries) in self.groups.iter_mut().zip(share.0) {
            entries.into_iter().for_each(|(block, entry)| group.insert(block, entry));
        }
    }

    /// The longest prefix of a chain that has not been evicted. `now` reads a block's generation.
    pub fn find(&self, chain: &Chain, now: impl Fn(BlockId) -> Generation) -> Prefix {
        let mut prefix = Prefix { tokens: chain.tokens(), lists: Vec::new() };
        for group in &self.groups {
            let (tokens, list) = group.find(chain, &now);
            prefix.tokens = prefix.tokens.min(tokens);
            prefix.lists.push((group.span, list));
        }
        prefix
    }

    /// Whether a search may get as far as this key.
    pub fn knows(&self, key: Key) -> bool {
        self.groups.iter().any(|group| group.holders.contains_key(&key))
    }

    /// The blocks of a stretch of a prefix, up to the first that has been evicted, as if the stretch
    /// were a prompt by itself. It must begin where a block of every group does.
    pub fn stretch(&self, keys: &[Key], now: impl Fn(BlockId) -> Generation) -> Prefix {
        let grain = self.shape.grain;
        let of_group = |group: &Group| {
            let ends = keys.chunks_exact((group.span / grain) as usize).filter_map(<[Key]>::last);
            let blocks = ends.map_while(|key| group.holder(*key, &now));
            (group.span, blocks.map(|(block, entry)| (block, entry.generation)).collect())
        };
        let lists: Vec<(u32, Vec<_>)> = self.groups.iter().map(of_group).collect();
        let lengths = lists.iter().map(|(_, list)| list.len());
        Prefix { tokens: self.shape.covered(Tokens(grain * keys.len() as u32), lengths), lists }
    }

    /// All keys of the prefix that ends in this one, unless some of it has been evicted.
    pub fn keys_to(&self, last: Key, now: impl Fn(BlockId) -> Generation) -> Option<Vec<Key>> {
        let (mut keys, mut next) = (Vec::new(), Some(last));
        while let Some(key) = next {
            let (_, entry) = self.groups.first()?.holder(key, &now)?;
            keys.extend(entry.keys.iter().rev());
            next = entry.parent;
        }
        keys.reverse();
        Some(keys)
    }
}

impl Group {
    fn insert(&mut self, block: BlockId, entry: Entry) {
        for key in self.entries.remove(&block).iter().flat_map(|old| &old.keys) {
            let Some(holders) = self.holders.get_mut(key) else { continue };
            if let Some(place) = holders.iter().position(|one| *one == Some(block)) {
                holders[place] = None;
                holders[place..].rotate_left(1);
            }
            if holders[0].is_none() {
                self.holders.remove(key);
            }
        }
        for key in &entry.keys {
            let holders = self.holders.entry(*key).or_default();
            holders.rotate_right(1);
            holders[0] = Some(block);
        }
        self.entries.insert(block, entry);
    }

    fn holder(&self, key: Key, now: impl Fn(BlockId) -> Generation) -> Option<(BlockId, &Entry)> {
        let blocks = self.holders.get(&key)?.iter().flatten();
        let mut entries = blocks.filter_map(|block| Some((*block, self.entries.get(block)?)));
        entries.find(|(block, entry)| now(*block) == entry.generation)
    }

    fn find(&self, chain: &Chain, now: &impl Fn(BlockId) -> Generation) -> (Tokens, Vec<Shared>) {
        let mut found = 0;
        let mut list = Vec::new();
        let mut added = Vec::new();
        for (grains, key) in (1..).zip(chain.keys()) {
            let tokens = grains * chain.grain();
            // A block that has matched only in part may give way to one that matches further.
            let whole = (found / self.span) as usize;
            let wanted = tokens.div_ceil(self.span) as usize - whole;
            // Where blocks are shorter than the asker's grain, those between two keys are found
            // through their children.
            added.clear();
            let mut next = Some(*key);
            while added.len() < wanted
                && let Some((block, entry)) = next.and_then(|key| self.holder(key, now))
            {
                added.push((block, entry.generation));
                next = entry.parent;
            }
            if added.len() == wanted {
                list.truncate(whole);
                list.extend(added.iter().rev());
                found = tokens;
            } else if tokens.is_multiple_of(self.span) {
                break;
            }
        }
        // A cell is read whole, so all its tokens must be known to whoever asks.
        (Tokens(found - found % self.tokens_per_cell), list)
    }
}
