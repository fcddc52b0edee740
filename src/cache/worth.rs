//! The order in which kept blocks go.

use std::time::{Duration, Instant};

/// Microseconds since the cache began. What a peer hands on may have been used before that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(i64);

impl Stamp {
    pub const EARLIEST: Self = Self(i64::MIN);
    pub const LATEST: Self = Self(i64::MAX);

    pub fn new(began: Instant, now: Instant) -> Self {
        Self(micros(now.saturating_duration_since(began)))
    }

    pub fn before(self, age: Duration) -> Self {
        Self(self.0.saturating_sub(micros(age)))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

fn micros(time: Duration) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

/// Whether another sidecar has a block too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// A drain has given it to a peer.
    HandedOn,
    /// Another sidecar has said that it keeps it, or it is an end point that saves little.
    Spare,
    Sole,
}

impl Standing {
    pub(super) const ALL: [Self; 3] = [Self::HandedOn, Self::Spare, Self::Sole];
}

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worth {
    pub standing: Standing,
    /// When it was last shared or fetched.
    pub used: Stamp,
}

impl Worth {
    pub fn sole(used: Stamp) -> Self {
        Self { standing: Standing::Sole, used }
    }

    pub fn is_sole(self) -> bool {
        self.standing == Standing::Sole
    }

    /// The worth of a block that is needed for both reasons.
    pub(super) fn join(self, other: Self) -> Self {
        Self { standing: self.standing.max(other.standing), used: self.used.max(other.used) }
    }
}
