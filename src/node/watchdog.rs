//! Liveness: every thread that a load depends on must keep coming back for more work.
//!
//! A thread that is stuck may hold an engine's pages, which only the end of the process gives back.
//! Slow or dead peers never count, since no thread waits for one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::sleep};

use super::Node;

const ROUND: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(20);

/// The thread whose answer is awaited, and since when.
#[derive(Default)]
pub(super) struct Awaited(Mutex<Option<(String, Instant)>>);

impl Node {
    /// Probes the threads in turn, for ever. Run it on a thread that does no other work.
    pub async fn watchdog(self: &Arc<Self>, control: &Handle) {
        loop {
            sleep(ROUND).await;
            let node = self.clone();
            let leases = control.spawn(async move { node.producer.drive(|_, _| ()) });
            self.probe("a control thread", leases).await;
            self.probe("a control thread", turns_over(control)).await;
            self.probe("a data thread", turns_over(&self.threads.handle)).await;
            for station in self.stations.all() {
                if let Ok(agent) = &station.agent {
                    self.probe(&format!("the NIXL thread of {}", station.device), agent.ping())
                        .await;
                }
            }
        }
    }

    async fn probe(&self, what: &str, answer: impl Future) {
        *self.awaited.0.lock() = Some((what.into(), Instant::now()));
        let mut answer = std::pin::pin!(answer);
        if tokio::time::timeout(self.wedge_limit(), &mut answer).await.is_err() {
            tracing::error!("{what} is wedged; the liveness probe fails until it moves again");
            answer.await;
            tracing::warn!("{what} moves again");
        }
        *self.awaited.0.lock() = None;
    }

    /// Peers have given up on us after one stall timeout. The second keeps a busy machine alive.
    fn wedge_limit(&self) -> Duration {
        2 * self.settings.stall
    }

    /// What is wedged, if anything is.
    pub fn wedged(&self) -> Option<String> {
        let (what, since) = self.awaited.0.lock().clone()?;
        let silence = since.elapsed();
        (silence > self.wedge_limit()).then(|| format!("{what} has been stuck for {silence:.0?}"))
    }
}

/// Resolves once the runtime has run a new task, and each of its threads has rested or moved on.
async fn turns_over(runtime: &Handle) {
    runtime.spawn(async {}).await.ok();
    let metrics = runtime.metrics();
    if metrics.num_workers() == 1 {
        return;
    }
    for thread in 0..metrics.num_workers() {
        let pulse = || {
            (metrics.worker_park_unpark_count(thread), metrics.worker_total_busy_duration(thread))
        };
        let before = pulse();
        // The count is odd while the thread is parked.
        while before.0 % 2 == 0 && pulse() == before {
            sleep(GLANCE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::{runtime::Builder, time::timeout};

    use super::*;

    #[tokio::test]
    async fn one_stuck_thread_is_noticed_though_another_takes_new_work() {
        let threads = Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let ((stuck, is_stuck), (free, is_free)) = (mpsc::channel(), mpsc::channel::<()>());
        threads.spawn(async move {
            stuck.send(()).unwrap();
            is_free.recv().ok();
        });
        is_stuck.recv().unwrap();
        let noticed = timeout(10 * GLANCE, turns_over(threads.handle())).await.is_err();
        drop(free);
        let recovered =
            timeout(Duration::from_secs(60), turns_over(threads.handle())).await.is_ok();
        threads.shutdown_background();
        assert_eq!((noticed, recovered), (true, true));
    }
}
