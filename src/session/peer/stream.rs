//! The ranges of one stream that still have to be fetched, in token order.

use std::{collections::BTreeMap, ops::Range, time::Instant};

use crate::{
    handoff::SessionId,
    session::{
        Devices, URGENT_BYTES,
        action::PathId,
        load::Wanted,
        path::{Demand, Place},
    },
};

/// A stream that yields still takes the turn after these, since a request is waiting for it too.
const YIELDED_TURNS: u32 = 7;

/// A few blocks of a large model: about what a path has in flight at the least.
const SMALL_BYTES: u64 = 8 << 20;

/// A session, and the place of a producer rank among its sources.
pub type StreamKey = (SessionId, u32);

/// How often the start of a range has arrived damaged, since when, and on which paths.
#[derive(Clone, Copy, Default)]
pub struct Damage {
    pub times: u32,
    pub since: Option<Instant>,
    /// The latest first. Two may share a bad link, so going back and forth would miss a sound third.
    pub paths: [Option<PathId>; 3],
}

pub struct Stream {
    pub wanted: Wanted,
    /// Everything before this has been given to a path at least once.
    next: u64,
    /// The producer has this much ready, or is guessed to have.
    limit: u64,
    /// Ranges that have come back from a failed attempt, by their start.
    returned: BTreeMap<u64, (u64, Damage)>,
    /// Its attempts, including those that are being fenced.
    pub attempts: usize,
    /// When it last went from having nothing to fetch to having something.
    pub wanting_since: Instant,
    /// Whether it is in each line of its queue.
    pub is_queued: [bool; 2],
    /// The turns that it has let pass since it last took one.
    passed: u32,
}

impl Stream {
    pub fn new(now: Instant, wanted: Wanted) -> Self {
        Self {
            wanted,
            next: 0,
            limit: 0,
            returned: BTreeMap::new(),
            attempts: 0,
            wanting_since: now,
            is_queued: [false; 2],
            passed: 0,
        }
    }

    pub fn raise_limit(&mut self, now: Instant, limit: u64) {
        if !self.is_wanting() {
            self.wanting_since = now;
        }
        self.limit = self.limit.max(limit);
    }

    /// Takes back the guess that all is ready.
    pub fn clear_limit(&mut self, now: Instant) {
        self.limit = 0;
        self.wanting_since = now;
    }

    /// A stream that yields is never put ahead of others.
    pub fn is_small(&self) -> bool {
        self.wanted.plan.bytes() <= SMALL_BYTES && !self.wanted.yields
    }

    pub fn is_urgent(&self) -> bool {
        self.wanted.plan.bytes() <= URGENT_BYTES
    }

    /// The bytes that could be given to a path now.
    fn backlog(&self) -> u64 {
        let returned = self.returned.range(..self.limit);
        let returned: u64 = returned.map(|(start, (end, _))| self.limit.min(*end) - start).sum();
        returned + self.limit.saturating_sub(self.next)
    }

    pub fn has_backlog(&self) -> bool {
        self.returned.first_key_value().map_or(self.next, |(start, _)| *start) < self.limit
    }

    pub fn is_wanting(&self) -> bool {
        self.has_backlog() || self.attempts > 0
    }

    /// Whether it lets this turn pass.
    pub fn passes(&mut self) -> bool {
        let passes = self.wanted.yields && self.passed < YIELDED_TURNS;
        self.passed += u32::from(passes);
        passes
    }

    /// What its next range asks of a path.
    pub fn demand(&self, place: Place) -> Demand {
        let damage = self.returned.values().next().map(|(_, damage)| *damage);
        Demand {
            bytes: self.wanted.plan.bytes(),
            backlog: self.backlog(),
            is_on_host: self.wanted.devices == Devices::HOST,
            suspects: damage.unwrap_or_default().paths,
            place,
        }
    }

    /// Takes up to `most` bytes, the earliest first.
    pub fn take(&mut self, most: u64) -> (Range<u64>, Damage) {
        self.passed = 0;
        let Some((start, (end, damage))) = self.returned.pop_first() else {
            let range = self.next..self.limit.min(self.next + most);
            self.next = range.end;
            return (range, Damage::default());
        };
        let cut = end.min(start + most).min(self.limit);
        if cut < end {
            self.returned.insert(cut, (end, damage));
        }
        (start..cut, damage)
    }

    /// Call it only once the attempt that had the range can no longer write to it.
    pub fn give_back(&mut self, range: Range<u64>, damage: Damage) {
        self.returned.insert(range.start, (range.end, damage));
    }
}
