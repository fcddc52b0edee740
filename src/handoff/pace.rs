//! How long a load waits for the offer of a derived ticket.
//!
//! Decode derives such a ticket without hearing from prefill, which may have rejected the request or
//! never got it. Time alone cannot tell that from a long step, during which an engine takes in no
//! request. So the engine must also have been idle, or have begun several steps.

use std::time::{Duration, Instant};

/// For the request to reach prefill and be tokenized there, after it has been on decode.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);
/// How often the engine's pace is looked at after that.
pub(super) const GLANCE: Duration = Duration::from_millis(250);
/// More than an engine schedules ahead of the step that it runs.
const STEPS: u64 = 8;
/// A step that was scheduled ahead may report no request, with the offer right behind it.
const IDLE: Duration = Duration::from_secs(1);

/// That of an engine that offers each derived ticket as its request arrives.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    /// Of all its ranks on this sidecar.
    reports: u64,
    idle_since: Option<Instant>,
}

impl Pace {
    pub fn report(&mut self, now: Instant, is_idle: bool) {
        self.reports += 1;
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));
    }

    /// Whether the engine has taken in every request that it had when its pace was `then`.
    pub fn has_caught_up(&self, now: Instant, then: &Self, ranks: usize) -> bool {
        self.reports.saturating_sub(then.reports) >= STEPS * ranks as u64
            || self.idle_since.is_some_and(|since| now >= since + IDLE)
    }
}
