//! The part of a model that one rank holds, as the cache keeps it.
//!
//! Ranks whose shards are equal fill one pool, whichever engines they belong to. A rank's windows and
//! states are a shard of their own, in which each kept block is one end point.

use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use crate::{
    handoff::{EngineId, IdentityId, limits},
    layout::{BlockId, Compact, Kind, Layout, Tokens, lcm},
    reuse::{Chain, Key, MAX_KEYS, Shape},
};

/// The places that one pool stands for.
pub const MAX_PLACES: usize = 2 * limits::RANKS;

/// It is compared only within one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId([u8; 32]);

impl ShardId {
    /// A small number that differs between most shards.
    pub fn spread(self) -> usize {
        self.0[0].into()
    }
}

pub struct Shard {
    pub id: ShardId,
    /// That of the kept pool. A *kept block* is one unit of it.
    pub shape: Shape,
    pub compact: Compact,
    /// The tokens of a kept block. An end point moves between caches as a prompt that fills it.
    pub tokens: u32,
}

/// A rank that a shard can stand in for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Names the engines of one identity that split the model in the same way. Together their ranks
    /// hold a whole prefix, whatever their block sizes, and whichever sidecars keep them.
    pub holder: EngineId,
    pub num_ranks: u32,
    pub rank: u32,
}

impl Shard {
    /// Returns `None` if the pool has no attention, or if a block is too large to be kept.
    pub fn of_attention(pool: &Shape) -> Option<Self> {
        let attention = pool.groups().filter(|(_, group)| !group.marks_an_end());
        let unit = attention.map(|(_, group)| group.span()).try_fold(1, lcm);
        Self::new(pool, Compact::of_attention(pool.layout(), unit?)?)
    }

    /// The same for its windows and states.
    pub fn of_ends(pool: &Shape) -> Option<Self> {
        Self::new(pool, Compact::of_ends(pool.layout())?)
    }

    fn new(pool: &Shape, (compact, layout): (Compact, Layout)) -> Option<Self> {
        let id = ShardId(digest(pool.identity(), &layout));
        let shape = Shape::new(pool.identity(), Arc::new(layout)).ok()?;
        let windows = shape.groups().filter_map(|(_, group)| match group.kind {
            Kind::Window(window) => Some(window.0),
            Kind::Full | Kind::State => None,
        });
        let tokens = windows.max().unwrap_or(1).checked_next_multiple_of(shape.unit())?;
        (tokens / shape.grain() <= MAX_KEYS as u32).then_some(Self { id, shape, compact, tokens })
    }

    pub fn identity(&self) -> IdentityId {
        self.shape.identity()
    }

    pub fn keys_per_block(&self) -> usize {
        if self.shape.has_ends() { 1 } else { (self.tokens / self.shape.grain()) as usize }
    }

    /// The chain by which another cache asks for the kept blocks that have these keys.
    pub fn chain(&self, mut keys: Vec<Key>) -> Option<Chain> {
        if self.shape.has_ends() {
            keys = vec![keys.pop()?; (self.tokens / self.shape.grain()) as usize];
        }
        Chain::from_keys(self.shape.grain(), keys)
    }

    /// The reverse.
    pub fn keys(&self, chain: &Chain) -> Option<Vec<Key>> {
        match self.shape.has_ends() {
            true => Some(vec![chain.key_at(Tokens(self.tokens))?]),
            false => chain.keys_at(self.shape.grain()),
        }
    }

    /// Each group's block list for so many tokens, in these kept blocks.
    pub fn lists(&self, path: &[BlockId], tokens: Tokens) -> Vec<Vec<BlockId>> {
        match path.last().filter(|_| self.shape.has_ends()) {
            Some(end) => self.compact.end_ids(self.shape.layout(), *end, tokens),
            None => self.compact.block_ids(path),
        }
    }

    /// The place of a rank that has this shard in a pool of this shape.
    pub fn place(&self, pool: &Shape, rank: u32, num_ranks: u32) -> Place {
        let layout = pool.layout();
        // Under MLA each of an engine's ranks has everything, so any one of them is a whole source.
        let is_whole = layout.has_all_layers()
            && layout.groups().iter().all(|g| g.dcp.size == 1 && g.held == (0..g.heads));
        let (mut rank, mut num_ranks) = if is_whole { (0, 1) } else { (rank, num_ranks) };
        if pool.has_ends() && pool.attention().is_some() {
            // The end points count as further ranks, so they may be on another sidecar.
            rank += if self.shape.has_ends() { num_ranks } else { 0 };
            num_ranks *= 2;
        }
        let kind = Sha256::new_with_prefix(self.identity().0).chain_update(split(pool, num_ranks));
        let kind = kind.finalize();
        Place { holder: EngineId::of_cache(std::array::from_fn(|at| kind[at])), num_ranks, rank }
    }
}

fn digest(identity: IdentityId, layout: &Layout) -> [u8; 32] {
    Sha256::new_with_prefix(identity.0).chain_update(format!("{layout:?}")).finalize().into()
}

/// What all ranks of an engine have in common, and what decides who can read their pages.
fn split(pool: &Shape, num_ranks: u32) -> String {
    let layout = pool.layout();
    let group = pool.attention().map_or(&layout.groups()[0], |(_, group)| group);
    let numbers = [
        num_ranks,
        layout.has_all_layers().into(),
        pool.has_ends().into(),
        group.held.len() as u32,
        group.dcp.size,
        group.dcp.interleave,
        group.tokens_per_cell,
    ];
    serde_json::json!([numbers, group.format, group.packing, layout.made_with()]).to_string()
}
