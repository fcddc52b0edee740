//! Running estimates of how soon a peer answers, and of how much a path delivers.

use std::time::{Duration, Instant};

/// The smoothed time that an answer takes, kept as TCP keeps its round trip (RFC 6298).
#[derive(Default)]
pub struct Latency {
    mean: Option<Duration>,
    deviation: Duration,
    /// The quickest answer, which shows the round trip without any queue.
    pub least: Duration,
}

impl Latency {
    pub fn record(&mut self, sample: Duration) {
        let Some(mean) = self.mean else {
            self.mean = Some(sample);
            self.deviation = sample / 2;
            self.least = sample;
            return;
        };
        self.least = self.least.min(sample);
        self.deviation = (self.deviation * 3 + mean.abs_diff(sample)) / 4;
        self.mean = Some((mean * 7 + sample) / 8);
    }

    /// How long a wait can be before it is unusual.
    pub fn timeout(&self) -> Duration {
        self.mean.unwrap_or_default() * 2 + self.deviation * 4
    }
}

/// Bytes a second, over the recent time in which a path had something to carry.
pub struct Rate {
    bytes: f64,
    seconds: f64,
    updated: Instant,
    /// Older time fades with this time constant.
    memory: Duration,
}

impl Rate {
    pub fn new(now: Instant, memory: Duration) -> Self {
        Self { bytes: 0.0, seconds: 0.0, updated: now, memory }
    }

    /// Accounts for the time since the last call, and for the bytes that arrived at its end.
    pub fn advance(&mut self, now: Instant, was_busy: bool, bytes: u64) {
        let elapsed = now.saturating_duration_since(self.updated).as_secs_f64();
        self.updated = now;
        if was_busy {
            let kept = self.memory.as_secs_f64() / (self.memory.as_secs_f64() + elapsed);
            self.bytes *= kept;
            self.seconds = self.seconds * kept + elapsed;
        }
        self.bytes += bytes as f64;
    }

    /// A rate that the path has kept up for a while. A short burst, such as a shaper lets through,
    /// says little about it.
    pub fn sustained(&self) -> Option<f64> {
        self.get().map(|rate| rate * (self.seconds / self.memory.as_secs_f64()).min(1.0))
    }

    /// How long the path has carried nothing.
    pub fn idle(&self, now: Instant) -> Duration {
        now - self.updated
    }

    /// `None` until the path has delivered something.
    pub fn get(&self) -> Option<f64> {
        (self.bytes > 0.0 && self.seconds > 0.0).then(|| (self.bytes / self.seconds).max(1.0))
    }
}

/// The highest of the recent samples.
pub struct Peak {
    current: f64,
    previous: f64,
    since: Instant,
    /// A sample counts for one to two times this long.
    memory: Duration,
}

impl Peak {
    pub fn new(now: Instant, memory: Duration) -> Self {
        Self { current: 0.0, previous: 0.0, since: now, memory }
    }

    /// Older samples are forgotten only for one that `may_lower` the peak.
    pub fn record(&mut self, now: Instant, sample: f64, may_lower: bool) {
        if may_lower && now > self.since + self.memory {
            self.previous = std::mem::take(&mut self.current);
            self.since = now;
        }
        self.current = self.current.max(sample);
    }

    pub fn get(&self) -> f64 {
        self.current.max(self.previous)
    }
}
