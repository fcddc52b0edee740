//! Telling a stalled transfer from one that queues behind others on a slow link.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::timeout_at;

use crate::handoff::{Failure, Reason};

/// When a transfer with one peer last ended.
pub(super) struct Pulse(Mutex<Instant>);

impl Pulse {
    pub fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    /// Waits for one transfer, for as long as some transfer ends within each `stall`.
    pub async fn wait<T>(
        &self,
        stall: Duration,
        transfer: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let (mut transfer, mut since) = (pin!(transfer), Instant::now());
        loop {
            if let Ok(result) = timeout_at((since + stall).into(), &mut transfer).await {
                *self.0.lock() = Instant::now();
                return Ok(result);
            }
            let latest = *self.0.lock();
            if latest <= since {
                let why = format!("no NIXL transfer ended for {stall:?}");
                return Err(Reason::Stalled.because(why));
            }
            since = latest;
        }
    }
}
