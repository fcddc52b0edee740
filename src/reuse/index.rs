//! What one rank shares: for each key, the blocks that hold its last tokens.
//!
//! A block has one entry, which its next share replaces, so the pool bounds the index. An eviction
//! sends no message. It shows as a generation that differs from the entry's.

use std::{collections::HashMap, ops::Range};

use super::{
    chain::{Chain, Key},
    ends::{End, Ends, MAX_ENDS},
    generation::{Generation, Shared},
    shape::Shape,
};
use crate::layout::{self, BlockId, Tokens};

/// The copies of one prefix that are kept track of. The latest are the least likely to be evicted.
const COPIES: usize = 4;

/// What a share adds, ready to be inserted.
pub struct Share {
    /// The key of the tokens before its blocks.
    pub(super) parent: Option<Key>,
    /// The entries of each attention group.
    pub(super) groups: Vec<Vec<(BlockId, Entry)>>,
    pub(super) end: Option<(Key, End)>,
}

impl Share {
    /// The key of the tokens before its blocks, and the keys of those.
    pub fn keys(&self) -> (Option<Key>, Vec<Key>) {
        (self.parent, self.first_group().flat_map(|(_, entry)| &entry.keys).copied().collect())
    }

    /// Its blocks in the first group of attention.
    pub fn blocks(&self) -> Vec<Shared> {
        self.first_group().map(|(block, entry)| (*block, entry.generation)).collect()
    }

    /// The key of its end point, if it makes one.
    pub fn end(&self) -> Option<Key> {
        self.end.as_ref().map(|(key, _)| *key)
    }

    fn first_group(&self) -> impl Iterator<Item = &(BlockId, Entry)> {
        self.groups.iter().take(1).flatten()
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
    /// Those of attention.
    groups: Vec<Group>,
    ends: Ends,
}

/// The blocks of a prefix, as they were found.
pub struct Prefix {
    pub tokens: Tokens,
    /// For each group.
    lists: Vec<List>,
}

struct List {
    /// The tokens of a block, unless the list is good only as a whole.
    span: Option<u32>,
    /// The places before these blocks, of which nothing is read.
    skipped: usize,
    /// The place of the group's first block in the table of generations.
    first: u32,
    blocks: Vec<Shared>,
}

impl Prefix {
    pub fn block_ids(&self) -> Vec<Vec<BlockId>> {
        let ids = |list: &List| {
            let listed = list.blocks.iter().map(|(id, _)| BlockId(id.0 - list.first));
            std::iter::repeat_n(BlockId(0), list.skipped).chain(listed).collect()
        };
        self.lists.iter().map(ids).collect()
    }

    /// Whether the blocks of these tokens, and all of its end point's, still have the generations that
    /// they were shared with.
    pub fn is_intact(&self, tokens: Range<Tokens>, now: impl Fn(BlockId) -> Generation) -> bool {
        self.lists.iter().all(|List { span, blocks, .. }| {
            let places = span.map_or(0..blocks.len(), |span| {
                (tokens.start.0 / span) as usize..tokens.end.0.div_ceil(span) as usize
            });
            blocks.get(places).is_some_and(|blocks| blocks.iter().all(|(id, was)| now(*id) == *was))
        })
    }
}

/// How much of a chain is shared.
pub struct Reach {
    pub tokens: Tokens,
    /// As in [`super::Holding`].
    pub ends: Vec<Tokens>,
}

impl Reach {
    /// What two ranks both have.
    pub fn and(self, other: Self) -> Self {
        let most = self.tokens.min(other.tokens);
        let (mut ends, others) =
            if self.ends.is_empty() { (other.ends, self.ends) } else { (self.ends, other.ends) };
        if ends.is_empty() {
            return Self { tokens: most, ends };
        }
        ends.retain(|end| *end <= most && (others.is_empty() || others.contains(end)));
        Self { tokens: ends.first().copied().unwrap_or_default(), ends }
    }
}

impl Index {
    pub fn new(shape: &Shape) -> Self {
        let attention = shape.layout.groups().iter().filter(|group| !group.marks_an_end());
        let groups = attention.map(|group| Group {
            span: group.span(),
            tokens_per_cell: group.tokens_per_cell,
            entries: HashMap::new(),
            holders: HashMap::new(),
        });
        Self { shape: shape.clone(), groups: groups.collect(), ends: Ends::new(shape) }
    }

    /// Here and below, `now` reads a block's generation.
    pub fn insert(&mut self, share: Share, now: impl Fn(BlockId) -> Generation) {
        for (group, entries) in self.groups.iter_mut().zip(share.groups) {
            entries.into_iter().for_each(|(block, entry)| group.insert(block, entry));
        }
        share.end.into_iter().for_each(|(key, end)| self.ends.insert(key, end, &now));
    }

    /// The prefixes of a chain that can be fetched.
    pub fn reach(&self, chain: &Chain, now: impl Fn(BlockId) -> Generation) -> Reach {
        let (most, _) = self.attention(chain, &now);
        if !self.shape.has_ends() {
            return Reach { tokens: most, ends: Vec::new() };
        }
        let stands =
            |(tokens, key): &(Tokens, Key)| *tokens <= most && self.ends.get(*key, &now).is_some();
        let ends = chain.backwards(self.shape.unit()).filter(stands).take(MAX_ENDS);
        let ends: Vec<_> = ends.map(|(tokens, _)| tokens).collect();
        Reach { tokens: ends.first().copied().unwrap_or_default(), ends }
    }

    /// All that a fetch of a chain's first `tokens` reads.
    pub fn find_whole(
        &self,
        chain: &Chain,
        tokens: Tokens,
        now: impl Fn(BlockId) -> Generation,
    ) -> Option<Prefix> {
        let (most, lists) = self.attention(chain, &now);
        let end = || self.ends.get(chain.key_at(tokens)?, &now).filter(|end| end.tokens == tokens);
        let end = if self.shape.has_ends() { Some(end()?) } else { None };
        (most >= tokens).then(|| self.prefix(tokens, Some(lists), end))
    }

    /// What is still shared of the kept blocks with these keys, in a kept pool of this shape, and how
    /// many of the first ones that is.
    pub fn to_keep(
        &self,
        kept: &Shape,
        keys: &[Key],
        now: impl Fn(BlockId) -> Generation,
    ) -> Option<(Prefix, usize)> {
        if kept.has_ends() {
            let end = self.ends.get(*keys.first()?, now)?;
            return Some((self.prefix(end.tokens, None, Some(end)), 1));
        }
        let prefix = self.stretch(keys, kept.grain, now);
        let blocks = (prefix.tokens.0 / kept.unit()) as usize;
        Some((prefix, blocks))
    }

    fn attention(
        &self,
        chain: &Chain,
        now: &impl Fn(BlockId) -> Generation,
    ) -> (Tokens, Vec<Vec<Shared>>) {
        let (tokens, lists): (Vec<_>, _) =
            self.groups.iter().map(|group| group.find(chain, now)).unzip();
        (tokens.into_iter().fold(chain.tokens(), Tokens::min), lists)
    }

    /// The groups of a part that is not given have lists of the right length, which must not be read.
    fn prefix(
        &self,
        tokens: Tokens,
        attention: Option<Vec<Vec<Shared>>>,
        end: Option<&End>,
    ) -> Prefix {
        let mut attention = attention.into_iter().flatten();
        let list = |(at, (g, group)): (usize, (usize, &layout::Group))| {
            let (places, first) =
                (group.kept_places(tokens), self.shape.table().place(g, BlockId(0)).0);
            let found = match group.marks_an_end() {
                true => end.map(|end| (None, end.lists[at].clone())),
                false => attention.next().map(|blocks| (Some(group.span()), blocks)),
            };
            match found {
                Some((span, blocks)) => List { span, skipped: places.start, first, blocks },
                None => List { span: None, skipped: places.end, first, blocks: Vec::new() },
            }
        };
        Prefix { tokens, lists: self.shape.groups().enumerate().map(list).collect() }
    }

    /// Whether a search may get as far as this key.
    pub fn knows(&self, key: Key) -> bool {
        self.groups.iter().any(|group| group.holders.contains_key(&key))
    }

    /// The blocks of a stretch of a prefix, up to the first that has been evicted, as if the stretch
    /// were a prompt by itself. It must begin where a block of every attention group does, and
    /// have a key for each `grain` tokens.
    fn stretch(&self, keys: &[Key], grain: u32, now: impl Fn(BlockId) -> Generation) -> Prefix {
        let of_group = |group: &Group| {
            let ends = keys.chunks_exact((group.span / grain) as usize).filter_map(<[Key]>::last);
            let blocks = ends.map_while(|key| group.holder(*key, &now));
            blocks.map(|(block, entry)| (block, entry.generation)).collect()
        };
        let lists: Vec<Vec<_>> = self.groups.iter().map(of_group).collect();
        let found =
            self.groups.iter().zip(&lists).map(|(group, list)| group.span * list.len() as u32);
        self.prefix(Tokens(found.min().unwrap_or(0)), Some(lists), None)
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
