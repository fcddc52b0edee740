//! Virtual time, chance, and what travels between the nodes.
//!
//! Each message has a fate of its own, which is worse than what gRPC's ordered streams can do.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use kvferry::handoff::{FetchId, SidecarId, SlotId};

use crate::{consumer, producer};

/// Times are in milliseconds.
pub const STALL: u64 = 50;
pub const TTL: u64 = 120;
pub const HEARTBEAT: u64 = STALL / 4;

#[derive(Debug)]
pub enum Event {
    Producer(usize, producer::Input),
    Consumer(usize, consumer::Input),
    /// A read reaches the producer's memory. It needs no help from a frozen producer.
    Sample(Read),
}

/// A one-sided read. Nothing can cancel it.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub producer: usize,
    pub from: (SidecarId, SlotId),
    pub consumer: usize,
    pub to: (SidecarId, SlotId),
    pub load: u64,
    pub fetch: FetchId,
}

pub struct Net {
    pub now: u64,
    /// Per thousand messages.
    pub lost: u64,
    pub late: u64,
    pub late_reads: u64,
    /// When a consumer is cut off.
    pub partitions: Vec<(usize, Range<u64>)>,
    pub seen: BTreeMap<String, u64>,
    epoch: Instant,
    state: u64,
    queue: BTreeMap<(u64, u64), Event>,
    sent: u64,
}

/// SplitMix64's mixer. A library's generator may change, and old seeds' meaning with it.
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

impl Net {
    pub fn new(seed: u64) -> Self {
        Self {
            now: 0,
            lost: 0,
            late: 0,
            late_reads: 0,
            partitions: Vec::new(),
            seen: BTreeMap::new(),
            epoch: Instant::now(),
            state: mix(seed),
            queue: BTreeMap::new(),
            sent: 0,
        }
    }

    pub fn draw(&mut self, range: Range<u64>) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        range.start + mix(self.state) % (range.end - range.start)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.draw(0..choices.len() as u64) as usize]
    }

    pub fn chance(&mut self, per_thousand: u64) -> bool {
        self.draw(0..1000) < per_thousand
    }

    pub fn note(&mut self, what: impl Into<String>) {
        *self.seen.entry(what.into()).or_default() += 1;
    }

    pub fn instant(&self, time: u64) -> Instant {
        self.epoch + Duration::from_millis(time)
    }

    pub fn time(&self, instant: Instant) -> u64 {
        (instant - self.epoch).as_millis() as u64
    }

    /// A timer, or a step inside one node: it always happens.
    pub fn at(&mut self, time: u64, event: Event) {
        self.sent += 1;
        self.queue.insert((time.max(self.now), self.sent), event);
    }

    /// A message to or from `consumer`'s node.
    pub fn send(&mut self, consumer: usize, event: Event) {
        if self.mended(consumer) == self.now && !self.chance(self.lost) {
            let delay = self.delay(self.late);
            self.at(self.now + delay, event);
        }
    }

    /// Half of a read's trip. It may take very long, but it is never lost.
    pub fn carry(&mut self, consumer: usize, event: Event) {
        let delay = self.delay(self.late_reads);
        self.at(self.mended(consumer) + delay, event);
    }

    pub fn advance(&mut self) -> Option<Event> {
        let ((time, _), event) = self.queue.pop_first()?;
        self.now = time;
        Some(event)
    }

    fn delay(&mut self, late: u64) -> u64 {
        let longest = if self.chance(late) { 3 * STALL } else { 4 };
        self.draw(0..longest)
    }

    fn mended(&self, consumer: usize) -> u64 {
        let cuts = self.partitions.iter().filter(|(c, t)| *c == consumer && t.contains(&self.now));
        cuts.map(|(_, during)| during.end).max().unwrap_or(self.now)
    }
}
