//! The engines that one engine has most recently handed off to or loaded from.
//!
//! They are whom it asks when a request names nobody, so reuse needs no help from the router.

use std::collections::{BTreeMap, VecDeque};

use super::query::{MAX_SOURCES, Source};
use crate::handoff::{Address, Consumer, EngineId, limits, tally};

#[derive(Default)]
pub struct Partners {
    /// The latest comes first.
    known: VecDeque<Source>,
    /// Engines of which only some ranks have come so far, with the address of each.
    partial: VecDeque<(EngineId, BTreeMap<u32, Address>)>,
}

impl Partners {
    pub fn sources(&self) -> Vec<Source> {
        self.known.iter().cloned().collect()
    }

    pub fn add(&mut self, source: Source) {
        if source.sidecars.len() <= limits::NARROW_TICKET {
            self.known.retain(|known| known.engine != source.engine);
            self.known.truncate(MAX_SOURCES - 1);
            self.known.push_front(source);
        }
    }

    /// A rank has loaded from this engine. Its own becomes a partner once all its ranks have.
    pub fn add_rank(&mut self, rank: &Consumer, address: Address) {
        let place = self.partial.iter().position(|(engine, _)| *engine == rank.engine);
        let earlier = place.and_then(|place| self.partial.remove(place));
        let mut addresses = earlier.map(|(_, addresses)| addresses).unwrap_or_default();
        addresses.insert(rank.rank, address);
        addresses.split_off(&rank.num_ranks);
        if addresses.len() == rank.num_ranks as usize {
            let sidecars = tally(addresses.into_values());
            self.add(Source { engine: Some(rank.engine.clone()), sidecars });
        } else {
            // Ranks of many engines arrive side by side, so more of these are kept than are asked.
            self.partial.truncate(8 * MAX_SOURCES - 1);
            self.partial.push_front((rank.engine.clone(), addresses));
        }
    }
}
