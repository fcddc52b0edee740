//! A path's rate controller: from what the path has delivered, how much it should have in flight.
//!
//! It is told of each fetch's life, from `began` to `ended`. Like BBR, it aims at a multiple of the
//! highest recent rate times the shortest round trip.

use std::time::Instant;

use super::estimate::{Latency, Peak, Rate};
use crate::session::action::Context;

/// A window that limits its path grows by this much each round trip, about as BBR's does at first.
const GAIN: f64 = 3.0;
/// A path gives up its ranges only to one that would have them this many times sooner.
const OVERTAKING: f64 = 2.0;

/// The state of a path when a fetch began on it.
#[derive(Clone, Copy)]
pub struct Mark {
    pub began: Instant,
    delivered: u64,
    /// Whether more was waiting. Otherwise the fetch shows how little was asked of the path, and not
    /// what that can do.
    is_busy: bool,
}

pub struct Controller {
    in_flight: usize,
    /// The bytes that those fetches have yet to receive.
    outstanding: u64,
    delivered: u64,
    rate: Rate,
    /// In bytes a second.
    peak_rate: Peak,
    /// The seconds that a producer takes to fill a slot, which on a busy GPU is a time slice.
    staging: Peak,
    /// Until the first byte of a stream, or the end of a read or a write.
    pub latency: Latency,
}

impl Controller {
    pub fn new(cx: &Context) -> Self {
        let timeouts = &cx.config.timeouts;
        Self {
            in_flight: 0,
            outstanding: 0,
            delivered: 0,
            rate: Rate::new(cx.now, timeouts.rate_memory),
            peak_rate: Peak::new(cx.now, timeouts.peak_memory),
            staging: Peak::new(cx.now, timeouts.peak_memory),
            latency: Latency::default(),
        }
    }

    /// The path has been connected anew, so its old rate says little.
    pub fn reconnected(&mut self, cx: &Context) {
        self.rate = Rate::new(cx.now, cx.config.timeouts.rate_memory);
    }

    pub fn began(&mut self, cx: &Context, bytes: u64, is_busy: bool) -> Mark {
        self.received(cx, 0);
        self.in_flight += 1;
        self.outstanding += bytes;
        Mark { began: cx.now, delivered: self.delivered, is_busy }
    }

    /// The producer has filled a fetch's slot.
    pub fn staged(&mut self, cx: &Context, mark: Mark) {
        self.staging.record(cx.now, (cx.now - mark.began).as_secs_f64(), true);
    }

    /// With no bytes, it only brings the rate up to date.
    pub fn received(&mut self, cx: &Context, bytes: u64) {
        self.rate.advance(cx.now, self.is_busy(), bytes);
        self.outstanding -= bytes;
        self.delivered += bytes;
    }

    /// All of a fetch has come across. The sample is the whole path's rate in the fetch's lifetime.
    pub fn arrived(&mut self, cx: &Context, mark: Mark) {
        if cx.now > mark.began {
            let seconds = (cx.now - mark.began).as_secs_f64();
            let rate = (self.delivered - mark.delivered) as f64 / seconds;
            self.peak_rate.record(cx.now, rate, mark.is_busy);
        }
    }

    /// A fetch has left the path, with `missing` bytes not received.
    pub fn ended(&mut self, cx: &Context, missing: u64) {
        self.received(cx, 0);
        self.in_flight -= 1;
        self.outstanding -= missing;
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    /// In bytes a second. It is `None` until the path has delivered something.
    pub fn rate(&self) -> Option<f64> {
        self.rate.get()
    }

    /// Whether it has been idle for so long that its rate should be measured again.
    pub fn is_stale(&self, cx: &Context) -> bool {
        self.rate.idle(cx.now) > cx.config.timeouts.stale_rate
    }

    /// The seconds until it would have delivered `more` bytes. `assumed` stands for an unknown rate.
    pub fn time_for(&self, more: u64, assumed: f64) -> f64 {
        (self.outstanding + more) as f64 / self.rate().unwrap_or(assumed)
    }

    /// The bytes that it needs in flight to stay full. The round trip leaves out queues, or the
    /// window would grow to feed its own queue.
    pub fn window(&self) -> f64 {
        GAIN * self.peak_rate.get() * (self.latency.least.as_secs_f64() + self.staging.get())
    }

    /// The bytes in flight that make only a short queue, if its rate is known. More would be dropped
    /// on a slow link, and be lost with it.
    pub fn short_queue(&self, cx: &Context) -> Option<f64> {
        let horizon = cx.config.timeouts.short_queue(self.latency.least);
        self.rate().map(|rate| rate * horizon.as_secs_f64())
    }

    /// How many times faster than `slow` it is, if it would have that one's ranges much sooner even
    /// after its own.
    pub fn overtakes(&self, cx: &Context, slow: &Self) -> Option<f64> {
        let (rate, slow_rate) = self.rate().zip(slow.rate())?;
        let margin = cx.config.timeouts.patience.as_secs_f64();
        let is_sooner = slow.time_for(0, slow_rate)
            > OVERTAKING * self.time_for(slow.outstanding, rate) + margin;
        Some(self.rate.sustained()? / slow_rate).filter(|_| is_sooner)
    }
}
