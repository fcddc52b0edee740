//! How many bytes a path needs in flight to stay full, from what it has delivered and how long that took.

use std::time::{Duration, Instant};

use super::action::Context;

/// A window that limits its path grows by this much each round trip, about as BBR's does at first.
const GAIN: f64 = 3.0;

/// The highest of the recent samples.
struct Peak {
    current: f64,
    previous: f64,
    since: Instant,
}

impl Peak {
    fn new(now: Instant) -> Self {
        Self { current: 0.0, previous: 0.0, since: now }
    }

    /// Older samples are forgotten only for one that `may_lower` the peak.
    fn record(&mut self, cx: &Context, sample: f64, may_lower: bool) {
        if may_lower && cx.now > self.since + cx.config.timeouts.peak_memory {
            self.previous = std::mem::take(&mut self.current);
            self.since = cx.now;
        }
        self.current = self.current.max(sample);
    }

    fn get(&self) -> f64 {
        self.current.max(self.previous)
    }
}

/// The state of a path when a fetch began on it.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    delivered: u64,
    /// Whether more was waiting. Otherwise the fetch shows how little was asked of the path, and not
    /// what that can do.
    is_busy: bool,
}

pub(super) struct Window {
    delivered: u64,
    /// In bytes a second.
    rate: Peak,
    /// The seconds that a producer takes to fill a slot, which on a busy GPU is a time slice.
    staging: Peak,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self { delivered: 0, rate: Peak::new(now), staging: Peak::new(now) }
    }

    pub fn mark(&self, is_busy: bool) -> Mark {
        Mark { delivered: self.delivered, is_busy }
    }

    pub fn received(&mut self, bytes: u64) {
        self.delivered += bytes;
    }

    pub fn staged(&mut self, cx: &Context, began: Instant) {
        self.staging.record(cx, (cx.now - began).as_secs_f64(), true);
    }

    /// All of a fetch has come across. The rate is that of the whole path in the fetch's lifetime.
    pub fn arrived(&mut self, cx: &Context, began: Instant, mark: Mark) {
        if cx.now > began {
            let rate = (self.delivered - mark.delivered) as f64 / (cx.now - began).as_secs_f64();
            self.rate.record(cx, rate, mark.is_busy);
        }
    }

    /// `round_trip` must leave out queues, or the window would grow to feed its own queue.
    pub fn bytes(&self, round_trip: Duration) -> f64 {
        GAIN * self.rate.get() * (round_trip.as_secs_f64() + self.staging.get())
    }
}
