//! Where an engine's prefixes came from, so that only one of the two sidecars goes on keeping each.
//!
//! A load has no keys. It is tied to its prefix by its last block, when the engine shares that.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::{
    layout::BlockId,
    reuse::{Generation, Key, Shared, Source},
};

/// The prefixes of one engine that may wait to be settled. Further ones stay at both ends.
const MAX_UNSETTLED: usize = 16_384;
/// A request has a handoff and a fetch at most, and a few requests may share a prefix.
const MAX_ORIGINS: usize = 8;
const SHORTEST_QUIET: Duration = Duration::from_millis(5);
const LONGEST_QUIET: Duration = Duration::from_secs(10);
/// For this part of the time that blocks stay, a prefix is kept at both ends.
const QUIET_PART: u32 = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub source: Source,
    pub is_handoff: bool,
}

/// A prefix that is kept both here and at its origins.
#[derive(Clone)]
pub struct Unsettled {
    pub origins: Vec<Origin>,
    /// When it was first shared here, by which time all of the engine's ranks had read it.
    pub since: Instant,
    /// When it last grew.
    grown: Instant,
}

#[derive(Default)]
pub struct Origins {
    /// A block has one entry, so the pool bounds them.
    loaded: HashMap<BlockId, (Generation, Origin)>,
    /// By their last keys.
    unsettled: HashMap<Key, Unsettled>,
}

impl Origins {
    /// How long a prefix must have stopped growing before it is settled, if the oldest kept block has
    /// this age. An answer that is still being written would otherwise be split between two sidecars.
    pub fn quiet(oldest: Duration) -> Duration {
        (oldest / QUIET_PART).clamp(SHORTEST_QUIET, LONGEST_QUIET)
    }

    /// A load or a fetch has ended in this block of the first group.
    pub fn loaded(&mut self, (block, generation): Shared, origin: Origin) {
        self.loaded.insert(block, (generation, origin));
    }

    /// Takes the origins of the loads that ended in any of these blocks of the first group.
    pub fn shared(&mut self, blocks: &[Shared]) -> Vec<Origin> {
        let take =
            |(block, now): &Shared| self.loaded.remove(block).filter(|(then, _)| then == now);
        blocks.iter().filter_map(take).map(|(_, origin)| origin).take(MAX_ORIGINS).collect()
    }

    /// A prefix is kept up to the last of these keys, which continues all the others. It was shared
    /// `at` that time, with these origins.
    pub fn kept(&mut self, keys: impl Iterator<Item = Key>, at: Instant, origins: Vec<Origin>) {
        if origins.is_empty() && self.unsettled.is_empty() {
            return;
        }
        let mut all = Unsettled { origins, since: at, grown: at };
        let is_new = !all.origins.is_empty();
        let mut last = None;
        for key in keys {
            let Some(earlier) = self.unsettled.remove(last.insert(key)) else { continue };
            all.since = if is_new { all.since } else { all.since.min(earlier.since) };
            for origin in earlier.origins {
                if all.origins.len() < MAX_ORIGINS && !all.origins.contains(&origin) {
                    all.origins.push(origin);
                }
            }
        }
        if let Some(last) = last.filter(|_| !all.origins.is_empty())
            && self.unsettled.len() < MAX_UNSETTLED
        {
            self.unsettled.insert(last, all);
        }
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Takes the prefixes that have not grown for this long.
    pub fn take_due(&mut self, now: Instant, quiet: Duration) -> Vec<(Key, Unsettled)> {
        self.unsettled.extract_if(|_, prefix| prefix.grown + quiet <= now).collect()
    }
}
