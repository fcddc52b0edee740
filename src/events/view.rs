//! The blocks that an engine has stored, kept as the events that stored them.
//!
//! A snapshot may leave out a block that the engine has. It never names one that was removed.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    ops::Range,
};

use rmp::encode::ByteBuf;

use super::{
    format::{BlockHash, Blocks, Event, Place, Raw},
    limits,
};

/// What the tables spend on one entry, slack included.
const ENTRY_BYTES: usize = 64;
/// Each run repeats its event's other fields, so an event in more pieces is left out of snapshots.
const MAX_RUNS_PER_EVENT: usize = 16;

/// A block's event, and its position there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Origin(u64, usize);

struct Kept {
    raw: Box<[u8]>,
    live_blocks: usize,
}

/// Neighbouring blocks of one event that are all still stored.
struct Run<'a> {
    event: u64,
    blocks: Range<usize>,
    parent: Option<Raw<'a>>,
    parent_origin: Option<Origin>,
}

#[derive(Default)]
pub struct View {
    hasher: RandomState,
    blocks: HashMap<u64, Origin>,
    events: BTreeMap<u64, Kept>,
    next_event: u64,
    event_bytes: usize,
}

impl View {
    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn key<'a>(&self, hash: impl Into<BlockHash<'a>>, place: Place) -> u64 {
        self.hasher.hash_one((hash.into(), place))
    }

    /// The events that stored those of these blocks that are here, each with the blocks' positions.
    pub fn runs_of(&self, hashes: &[u64], place: Place) -> Vec<(Blocks<'_>, Range<usize>)> {
        let mut runs = Vec::<(u64, Range<usize>)>::new();
        for hash in hashes {
            match (self.blocks.get(&self.key(BlockHash::Integer(*hash), place)), runs.last_mut()) {
                (Some(Origin(id, at)), Some((last, run))) if (*id, *at) == (*last, run.end) => {
                    run.end += 1
                }
                (Some(&Origin(id, at)), _) => runs.push((id, at..at + 1)),
                (None, _) => {}
            }
        }
        runs.into_iter().filter_map(|(id, run)| Some((self.event(id)?, run))).collect()
    }

    /// Returns false if there is no room. Older blocks stay, since they are the parents.
    pub fn store(&mut self, event: &Blocks) -> bool {
        let entries = self.blocks.len() + event.hashes.len() + self.events.len();
        if self.event_bytes + event.raw.len() + entries * ENTRY_BYTES > limits::VIEW_BYTES {
            return false;
        }
        let mut live_blocks = 0;
        for (position, hash) in event.hashes.clone().enumerate() {
            if let Entry::Vacant(entry) = self.blocks.entry(self.key(hash, event.place)) {
                entry.insert(Origin(self.next_event, position));
                live_blocks += 1;
            }
        }
        if live_blocks > 0 {
            self.events.insert(self.next_event, Kept { raw: event.raw.into(), live_blocks });
            self.event_bytes += event.raw.len();
            self.next_event += 1;
        }
        true
    }

    pub fn remove(&mut self, event: &Blocks) {
        for hash in event.hashes.clone() {
            if let Some(Origin(id, _)) = self.blocks.remove(&self.key(hash, event.place))
                && let Some(kept) = self.events.get_mut(&id)
            {
                kept.live_blocks -= 1;
                if kept.live_blocks == 0 {
                    self.event_bytes -= kept.raw.len();
                    self.events.remove(&id);
                }
            }
        }
    }

    /// Events that store every block, parents first: how many, and their bytes.
    pub fn snapshot(&self) -> (u32, Vec<u8>) {
        let mut runs: Vec<_> = self.events.keys().flat_map(|&id| self.runs(id)).map(Some).collect();
        let starts: Vec<_> =
            runs.iter().flatten().map(|run| Origin(run.event, run.blocks.start)).collect();
        let holding = |block| starts.partition_point(|&start| start <= block).checked_sub(1);
        let (mut out, mut line) = (ByteBuf::with_capacity(self.event_bytes), Vec::new());
        // A parent that was removed and stored again is newer than its children.
        for first in 0..runs.len() {
            let mut at = Some(first);
            while let Some(run) = at.and_then(|index| runs[index].take()) {
                at = run.parent_origin.and_then(holding);
                line.push(run);
            }
            while let Some(run) = line.pop() {
                if let Some(event) = self.event(run.event) {
                    event.write_run(&run.blocks, run.parent, &mut out);
                }
            }
        }
        (runs.len() as u32, out.into_vec())
    }

    /// Those that still have a block here, oldest first.
    pub fn events(&self) -> impl Iterator<Item = Blocks<'_>> {
        self.events.keys().filter_map(|id| self.event(*id))
    }

    fn event(&self, id: u64) -> Option<Blocks<'_>> {
        match Event::read(&self.events.get(&id)?.raw) {
            Ok(Event::Stored(event)) => Some(event),
            _ => None,
        }
    }

    fn runs(&self, id: u64) -> Vec<Run<'_>> {
        let Some(event) = self.event(id) else { return Vec::new() };
        let find = |hash, place| self.blocks.get(&self.key(hash, place)).copied();
        let (mut runs, mut parent) = (Vec::<Run>::new(), event.parent);
        for (position, hash) in event.hashes.clone().enumerate() {
            if find(hash, event.place) == Some(Origin(id, position)) {
                match runs.last_mut() {
                    Some(run) if run.blocks.end == position => run.blocks.end += 1,
                    _ => runs.push(Run {
                        event: id,
                        blocks: position..position + 1,
                        parent,
                        parent_origin: parent.and_then(|parent| {
                            find(parent, event.place).or_else(|| find(parent, Place::default()))
                        }),
                    }),
                }
            }
            parent = Some(hash);
        }
        let whole = runs.first().is_some_and(|run| run.blocks.len() == event.hashes.len());
        let fit = whole || (event.can_be_cut() && runs.len() <= MAX_RUNS_PER_EVENT);
        if fit { runs } else { Vec::new() }
    }
}
