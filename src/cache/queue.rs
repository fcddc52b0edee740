//! The shares of one rank that wait to be kept, and when each may be copied.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::origins::Origin;
use crate::reuse::Key;

/// The keys that may wait for one rank: 4 MiB, or four million tokens. The oldest then go, since their
/// engine is the likeliest to have evicted them.
const MAX_WAITING_KEYS: usize = 1 << 18;
/// In bytes a second. It is above what one GPU computes, and a two-hundredth of what it can read.
const GPU_RATE: f64 = 5e9;
/// Time that has gone unused makes up for so much of a pause, since timers are coarse.
const CREDIT: Duration = Duration::from_millis(4);

/// Handoffs have ended once none has touched its pages for this long. A chunk takes less.
const LULL: Duration = Duration::from_millis(5);
/// A share waits this long at most for a lull, so that a sidecar that is never idle still keeps.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// When a share's next copy may begin. Even on a core of its own, it would take memory bandwidth from a
/// handoff, for which a request is waiting.
pub fn next_lull(shared: Instant, last_handoff: Instant) -> Instant {
    (last_handoff + LULL).min(shared + LONGEST_WAIT)
}

/// The whole blocks of one share.
pub struct Job {
    /// The key of the tokens before them.
    pub parent: Option<Key>,
    pub keys: Vec<Key>,
    pub shared: Instant,
    pub origins: Vec<Origin>,
    /// What the engine's KV events call the blocks, if it has said.
    pub hashes: Vec<u64>,
}

#[derive(Default)]
pub struct Queue {
    jobs: VecDeque<Job>,
    keys: usize,
}

impl Queue {
    /// Returns how many keys it has dropped for room.
    pub fn push(&mut self, job: Job) -> usize {
        self.keys += job.keys.len();
        self.jobs.push_back(job);
        let before = self.keys;
        while self.keys > MAX_WAITING_KEYS && self.jobs.len() > 1 {
            self.pop();
        }
        before - self.keys
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.jobs.pop_front().inspect(|job| self.keys -= job.keys.len())
    }
}

/// Spaces out the copies from one GPU, so that they take little of its memory's bandwidth, and leave
/// its DMA engine to handoffs for at least half of the time.
pub struct Pace {
    due: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { due: now }
    }

    /// A copy has run from `began` until `now`. Returns when the next may begin.
    pub fn copied(&mut self, began: Instant, now: Instant, bytes: u64) -> Instant {
        let cost = Duration::from_secs_f64(bytes as f64 / GPU_RATE).max((now - began) * 2);
        self.due = self.due.max(began.checked_sub(CREDIT).unwrap_or(began)) + cost;
        self.due
    }
}
