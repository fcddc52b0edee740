//! The blocks of an engine that the node's cache keeps, as events of host memory.
//!
//! Routers tie one tier to the next by the engine's own hashes. So a kept block is announced with a
//! copy of the event that stored it on the GPU, and is not announced without one.

use std::collections::{HashMap, HashSet};

use rmp::encode::ByteBuf;

use super::{
    format::{Blocks, Event, Place},
    limits,
    view::View,
};
use crate::{cache::ShardId, reuse::Key};

/// Blocks leave one at a time, and each time their event is read. So events are cut to this length,
/// or into this many pieces if that leaves them longer.
const PIECE: usize = 32;

/// Encoded events, and how many.
#[derive(Default)]
pub struct Events {
    pub count: u32,
    pub bytes: ByteBuf,
}

#[derive(Default)]
pub struct Mirror {
    /// The shard whose blocks stand for the engine's.
    pub shard: Option<ShardId>,
    /// Whether routers are told. They are not while no engine is there to use the blocks.
    pub is_shown: bool,
    pub view: View,
    hashes: HashMap<Key, u64>,
    /// Those whose events have yet to come from the engine.
    awaited: HashSet<u64>,
}

impl Mirror {
    pub fn of(shard: Option<ShardId>, is_shown: bool) -> Self {
        Self { shard, is_shown, ..Self::default() }
    }

    /// These blocks are kept, in the order of their prompt. `engine` has what the engine has stored.
    pub fn keep(&mut self, engine: &View, blocks: &[(Key, u64)]) -> Events {
        let mut new = Vec::new();
        for &(key, hash) in blocks {
            // An engine that has restarted may have another hash for a block. The first is still right.
            if self.hashes.len() < limits::KEPT_BLOCKS && !self.hashes.contains_key(&key) {
                self.hashes.insert(key, hash);
                self.awaited.insert(hash);
            }
            new.extend(self.awaited.contains(&hash).then_some(hash));
        }
        self.announce(engine, &new)
    }

    /// Those of an engine's newly stored blocks that are kept already.
    pub fn awaited_in<'a>(&self, event: &Blocks<'a>) -> impl Iterator<Item = u64> {
        let hashes = event.short_hashes().take_while(|_| !self.awaited.is_empty());
        hashes.filter(|hash| self.awaited.contains(hash))
    }

    pub fn announce(&mut self, engine: &View, hashes: &[u64]) -> Events {
        let mut events = Events::default();
        for (event, run) in engine.runs_of(hashes, Place::default()) {
            if !event.can_be_cut() {
                continue;
            }
            let length = PIECE.max(run.len() / PIECE);
            for piece in run.clone().step_by(length).map(|start| start..run.end.min(start + length))
            {
                let mut copy = ByteBuf::new();
                event.write_kept(&piece, &mut copy);
                // What the view has no room for could never be taken back.
                if let Ok(Event::Stored(kept)) = Event::read(copy.as_slice())
                    && self.view.store(&kept)
                {
                    for hash in kept.short_hashes() {
                        self.awaited.remove(&hash);
                    }
                    events.count += 1;
                    events.bytes.as_mut_vec().extend_from_slice(copy.as_slice());
                }
            }
        }
        events
    }

    /// These blocks have left the cache.
    pub fn drop_blocks(&mut self, keys: Vec<Key>) -> Events {
        let mut events = Events::default();
        for hash in keys.iter().filter_map(|key| self.hashes.remove(key)) {
            self.awaited.remove(&hash);
            let mut removal = ByteBuf::new();
            for (event, run) in self.view.runs_of(&[hash], Place::KEPT) {
                event.write_removal(&run, &mut removal);
            }
            if let Ok(Event::Removed(removed)) = Event::read(removal.as_slice()) {
                self.view.remove(&removed);
                events.count += 1;
                events.bytes.as_mut_vec().extend_from_slice(removal.as_slice());
            }
        }
        events
    }

    /// A clear would take the engine's own blocks from routers too, so each block is removed.
    pub fn drop_all(&mut self) -> Events {
        let mut events = Events::default();
        for event in self.view.events() {
            event.write_removal(&(0..event.hashes.len()), &mut events.bytes);
            events.count += 1;
        }
        *self = Self::of(self.shard, self.is_shown);
        events
    }

    /// Events that store all that routers should know of.
    pub fn snapshot(&self) -> Events {
        let (count, bytes) = if self.is_shown { self.view.snapshot() } else { (0, Vec::new()) };
        Events { count, bytes: bytes.into() }
    }
}
