//! Whether a sidecar takes new leases, and what a drain waits for besides them.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(10);
/// Under offers that never pause, a drain begins after this many grace periods.
pub const GRACE_PERIODS: u32 = 10;

/// An engine's last tokens take a moment to get from its scheduler to its clients.
const LAST_TOKENS: Duration = Duration::from_millis(500);

/// The requests that a rank's engine has accepted, if the rank reports them.
#[derive(Default)]
pub(super) struct Backlog(Mutex<Option<Reported>>);

#[derive(Clone, Copy)]
struct Reported {
    requests: u32,
    /// When the engine was last known to have any.
    busy: Option<Instant>,
}

impl Backlog {
    pub fn report(&self, requests: u32) {
        let mut last = self.0.lock();
        let has_had_any = requests > 0 || last.is_some_and(|last| last.requests > 0);
        let busy = has_had_any.then(Instant::now).or(last.and_then(|last| last.busy));
        *last = Some(Reported { requests, busy });
    }

    pub fn requests(&self) -> u32 {
        self.0.lock().map_or(0, |last| last.requests)
    }

    /// The same, with one for the answers that may still be on their way out.
    pub fn left(&self) -> u32 {
        let Some(Reported { requests, busy }) = *self.0.lock() else { return 0 };
        requests.max(busy.is_some_and(|when| when.elapsed() < LAST_TOKENS).into())
    }
}

/// It has no lock, because probes read it.
#[derive(Default)]
pub(super) struct Drain {
    asked: AtomicBool,
    exiting: AtomicBool,
    offers: AtomicU64,
}

impl Drain {
    pub fn has_begun(&self) -> bool {
        self.asked.load(Relaxed) || self.exiting.load(Relaxed)
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.load(Relaxed)
    }

    /// Counts an offer, and says whether it may become a lease.
    ///
    /// An engine that reports its requests is waited for, so refusing it would only fail a request
    /// that it has accepted. A sidecar that is exiting cannot wait for engines that live on.
    pub fn admits_offer(&self, backlog: &Backlog) -> bool {
        self.offers.fetch_add(1, Relaxed);
        !self.has_begun() || (!self.exiting.load(Relaxed) && backlog.0.lock().is_some())
    }

    /// Begins once no offer has come for `grace`.
    ///
    /// An engine hands out a ticket before its workers offer it, and goes on answering requests
    /// that it has already taken. Only a pause shows that no ticket is still on its way.
    pub async fn begin_after(&self, grace: Duration) {
        let start = Instant::now();
        let (mut offers, mut last_offer) = (self.offers.load(Relaxed), start);
        while !self.has_begun()
            && last_offer.elapsed() < grace
            && start.elapsed() < grace * GRACE_PERIODS
        {
            sleep(POLL).await;
            if std::mem::replace(&mut offers, self.offers.load(Relaxed)) != offers {
                last_offer = Instant::now();
            }
        }
        if !self.asked.swap(true, Relaxed) {
            tracing::info!("draining, as asked");
        }
    }

    /// Begins at once and for good.
    pub fn begin_to_exit(&self) {
        self.exiting.store(true, Relaxed);
    }

    /// Kubernetes also runs an engine's preStop hook when it restarts only that container. The
    /// engine that follows must not find its sidecar drained for ever.
    pub fn end_for_new_engine(&self) {
        if !self.exiting.load(Relaxed) && self.asked.swap(false, Relaxed) {
            tracing::info!("the drain is over: its engines have left, and a new one attaches");
        }
    }
}
