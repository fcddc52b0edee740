//! What one rank shares: for each key, the blocks that hold its last tokens.
//!
//! A block has one entry, which its next share replaces, so the pool bounds the index. An eviction
//! sends no message. It shows as a generation that differs from the entry's.

use std::{collections::HashMap, mem, ops::Range};

use super::{
    chain::{Chain, Hasher, Key, MAX_TOKENS, Prompt},
    shape::Shape,
};
use crate::layout::{BlockId, Tokens};

/// The copies of one prefix that are kept track of. The latest are the least likely to be evicted.
const COPIES: usize = 4;
/// The requests whose shares are sure to be continued. Up to twice as many are kept.
const REQUESTS: usize = 16_384;

/// It changes whenever its block is about to be overwritten, and never comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(pub u64);

/// A block, with its generation as of its share.
pub type Shared = (BlockId, Generation);

/// A share that changes nothing.
#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    #[error("{given} block lists were given for the pool's {groups} groups; give one for each")]
    Groups { given: usize, groups: usize },
    #[error("block id {id} is outside group {group}'s blocks")]
    Outside { group: usize, id: u32 },
    #[error("its request is not known to have shared {0} tokens so far")]
    NothingToContinue(Tokens),
}

struct Entry {
    generation: Generation,
    /// The key of all the tokens before the block.
    parent: Option<Key>,
    /// One for each of its grains.
    keys: Box<[Key]>,
}

struct Group {
    span: u32,
    tokens_per_cell: u32,
    num_blocks: u32,
    entries: HashMap<BlockId, Entry>,
    /// The latest share comes first.
    holders: HashMap<Key, [Option<BlockId>; COPIES]>,
}

pub struct Index {
    shape: Shape,
    groups: Vec<Group>,
    /// Where each request's chain has got to: the recent ones, and the older ones that go next.
    requests: [HashMap<String, Hasher>; 2],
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
    pub fn new(shape: Shape) -> Self {
        let groups = shape.layout.groups().iter().map(|group| Group {
            span: group.span(),
            tokens_per_cell: group.tokens_per_cell,
            num_blocks: group.num_blocks,
            entries: HashMap::new(),
            holders: HashMap::new(),
        });
        Self { groups: groups.collect(), shape, requests: Default::default() }
    }

    /// Enters the whole blocks of a prefix. If `first` is not zero, the prompt and the lists begin
    /// there, and continue what `request` has shared.
    pub fn share(
        &mut self,
        request: Option<&str>,
        first: Tokens,
        mut prompt: Prompt,
        lists: &[Vec<Shared>],
    ) -> Result<(), ShareError> {
        let earlier = request.and_then(|request| self.forget(request));
        self.check(lists)?;
        let mut hasher = match first {
            Tokens(0) => Hasher::new(self.shape.identity, &prompt),
            _ => earlier
                .filter(|hasher| hasher.tokens() == first)
                .ok_or(ShareError::NothingToContinue(first))?,
        };
        let room = prompt.tokens().min(Tokens(MAX_TOKENS - first.0));
        prompt.truncate(self.shape.covered(room, lists.iter().map(Vec::len)));
        let before = hasher.last();
        let keys = hasher.extend(&prompt, self.shape.grain);
        for (group, list) in self.groups.iter_mut().zip(lists) {
            let mut parent = before;
            let of_blocks = keys.chunks_exact((group.span / self.shape.grain) as usize);
            for (keys, &(block, generation)) in of_blocks.zip(list) {
                group.insert(block, Entry { generation, parent, keys: keys.into() });
                parent = keys.last().copied();
            }
        }
        if let Some(request) = request {
            self.remember(request, hasher);
        }
        Ok(())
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

    /// The shared blocks that have not been evicted. This visits every entry.
    pub fn live_blocks(&self, now: impl Fn(BlockId) -> Generation) -> usize {
        let entries = self.groups.iter().flat_map(|group| &group.entries);
        entries.filter(|(block, entry)| now(**block) == entry.generation).count()
    }

    fn check(&self, lists: &[Vec<Shared>]) -> Result<(), ShareError> {
        if lists.len() != self.groups.len() {
            return Err(ShareError::Groups { given: lists.len(), groups: self.groups.len() });
        }
        for (group, (known, list)) in self.groups.iter().zip(lists).enumerate() {
            if let Some(&(BlockId(id), _)) = list.iter().find(|(id, _)| id.0 >= known.num_blocks) {
                return Err(ShareError::Outside { group, id });
            }
        }
        Ok(())
    }

    fn forget(&mut self, request: &str) -> Option<Hasher> {
        self.requests.iter_mut().find_map(|requests| requests.remove(request))
    }

    fn remember(&mut self, request: &str, hasher: Hasher) {
        let [recent, older] = &mut self.requests;
        if recent.len() >= REQUESTS {
            *older = mem::take(recent);
        }
        recent.insert(request.into(), hasher);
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
