//! Where a data thread notes how far a streamed fetch has got, without the lock of its peer.
//!
//! The peer's machine reads it whenever it runs anyway, and always before it gives the fetch up.

use std::time::Instant;

use parking_lot::Mutex;

use super::Progress;

#[derive(Default)]
pub struct Meter(Mutex<State>);

#[derive(Default)]
struct State {
    unread: Option<(Instant, Progress)>,
    has_bytes: bool,
}

impl Meter {
    /// Returns whether the machine must be told at once. That is so up to the first bytes, because
    /// it times the answer, and must know that an early fetch is served before that writes anything.
    #[must_use]
    pub fn record(&self, now: Instant, progress: Progress) -> bool {
        let mut state = self.0.lock();
        state.unread = Some((now, progress));
        !std::mem::replace(&mut state.has_bytes, progress.received > 0)
    }

    /// The latest progress with its time, unless that has been read.
    pub(super) fn read(&self) -> Option<(Instant, Progress)> {
        self.0.lock().unread.take()
    }
}
