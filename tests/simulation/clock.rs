//! Virtual time and chance, and the queue of all that is going to happen.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use kvferry::{handoff::SidecarId, session::Timeouts};

use crate::world::World;

/// Times are in milliseconds.
pub const PATIENCE: u64 = 10;
pub const STALL: u64 = 240;
pub const TTL: u64 = 600;

pub fn timeouts() -> Timeouts {
    Timeouts::with_patience(Duration::from_millis(STALL), Duration::from_millis(PATIENCE))
}

pub type Step = Box<dyn FnOnce(&mut World)>;

pub struct Clock {
    pub now: u64,
    pub seen: BTreeMap<String, u64>,
    pub trace: bool,
    /// When each start of a sidecar is frozen.
    pub freezes: Vec<(SidecarId, Range<u64>)>,
    epoch: Instant,
    state: u64,
    /// By when they are due, when they were first due, and the order in which they were made.
    queue: BTreeMap<(u64, u64, u64), (Option<SidecarId>, Step)>,
    made: u64,
}

/// SplitMix64's mixer. A library's generator may change, and old seeds' meaning with it.
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

impl Clock {
    pub fn new(seed: u64) -> Self {
        Self {
            now: 0,
            seen: BTreeMap::new(),
            trace: false,
            freezes: Vec::new(),
            epoch: Instant::now(),
            state: mix(seed),
            queue: BTreeMap::new(),
            made: 0,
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
        (instant - self.epoch).as_nanos().div_ceil(1_000_000) as u64
    }

    pub fn log(&self, what: impl FnOnce() -> String) {
        if self.trace {
            println!("{:5} {:.220}", self.now, what());
        }
    }

    /// Something that happens outside any sidecar.
    pub fn at(&mut self, time: u64, step: impl FnOnce(&mut World) + 'static) {
        self.push(time, None, Box::new(step));
    }

    /// Something that a sidecar does. It waits while that is frozen, and is lost if that has died.
    pub fn at_sidecar(
        &mut self,
        time: u64,
        id: SidecarId,
        step: impl FnOnce(&mut World) + 'static,
    ) {
        self.push(time, Some(id), Box::new(step));
    }

    pub fn advance(&mut self) -> Option<(Option<SidecarId>, Step)> {
        loop {
            let ((time, first_due, order), (sidecar, step)) = self.queue.pop_first()?;
            self.now = time;
            let mut freezes = self.freezes.iter();
            match freezes.find(|(id, during)| Some(*id) == sidecar && during.contains(&time)) {
                Some((_, during)) => {
                    self.queue.insert((during.end, first_due, order), (sidecar, step))
                }
                None => return Some((sidecar, step)),
            };
        }
    }

    fn push(&mut self, time: u64, sidecar: Option<SidecarId>, step: Step) {
        let time = time.max(self.now);
        self.made += 1;
        self.queue.insert((time, time, self.made), (sidecar, step));
    }
}
