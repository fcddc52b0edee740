//! The part of a model that one rank holds, as the cache keeps it.
//!
//! Ranks whose shards are equal fill one pool, whichever engines they belong to.

use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use crate::{
    handoff::{EngineId, IdentityId, limits},
    layout::{Compact, Layout},
    reuse::Shape,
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
    /// Returns `None` if a block is too large to be kept.
    pub fn new(pool: &Shape) -> Option<Self> {
        let (compact, layout) = Compact::new(pool.layout(), pool.unit())?;
        let id = ShardId(digest(pool.identity(), &layout));
        Some(Self { id, shape: Shape::new(pool.identity(), Arc::new(layout)).ok()?, compact })
    }

    pub fn identity(&self) -> IdentityId {
        self.shape.identity()
    }

    pub fn keys_per_block(&self) -> usize {
        (self.shape.unit() / self.shape.grain()) as usize
    }

    /// The place of a rank that has this shard.
    pub fn place(&self, rank: u32, num_ranks: u32) -> Place {
        let layout = self.shape.layout();
        // Under MLA each of an engine's ranks has everything, so any one of them is a whole source.
        let is_whole = layout.has_all_layers()
            && layout.groups().iter().all(|g| g.dcp.size == 1 && g.held == (0..g.heads));
        let (rank, num_ranks) = if is_whole { (0, 1) } else { (rank, num_ranks) };
        let kind =
            Sha256::new_with_prefix(self.identity().0).chain_update(split(layout, num_ranks));
        let kind = kind.finalize();
        Place { holder: EngineId::of_cache(std::array::from_fn(|at| kind[at])), num_ranks, rank }
    }
}

fn digest(identity: IdentityId, layout: &Layout) -> [u8; 32] {
    Sha256::new_with_prefix(identity.0).chain_update(format!("{layout:?}")).finalize().into()
}

/// What all ranks of an engine have in common, and what decides who can read their pages.
fn split(layout: &Layout, num_ranks: u32) -> String {
    let group = &layout.groups()[0];
    let numbers = [
        num_ranks,
        layout.has_all_layers().into(),
        group.held.len() as u32,
        group.dcp.size,
        group.dcp.interleave,
        group.tokens_per_cell,
    ];
    serde_json::json!([numbers, group.format, group.packing, layout.made_with()]).to_string()
}
