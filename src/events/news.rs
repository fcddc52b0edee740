//! What the node's cache tells the relays.

use crate::{
    cache::{Dropped, ShardId},
    handoff::EngineId,
    reuse::Key,
};

pub enum News {
    /// A rank of this engine has attached, and its first rank has this shard.
    Attached(EngineId, ShardId),
    /// These blocks of that rank are kept. Each has its last key, and its hash in the engine's events.
    Kept(EngineId, ShardId, Vec<(Key, u64)>),
    Dropped(Vec<Dropped>),
}

impl News {
    pub(super) fn blocks(&self) -> usize {
        match self {
            Self::Attached(..) => 0,
            Self::Kept(.., blocks) => blocks.len(),
            Self::Dropped(blocks) => blocks.len(),
        }
    }
}
