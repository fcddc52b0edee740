//! When a handoff last touched its pages, so that work that can wait stays out of its way.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

pub struct Traffic {
    began: Instant,
    /// In microseconds since then.
    last: AtomicU64,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { began: Instant::now(), last: AtomicU64::new(0) }
    }
}

impl Traffic {
    pub(super) fn note(&self) {
        self.last.store(self.began.elapsed().as_micros() as u64, Relaxed);
    }

    pub fn last(&self) -> Instant {
        self.began + Duration::from_micros(self.last.load(Relaxed))
    }
}
