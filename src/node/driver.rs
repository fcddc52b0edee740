//! Runs a state machine on the real clock, for whichever thread has an event for it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::spawn_blocking,
    time::{sleep, timeout_at},
};

use super::metrics::{Lock, METRICS};
use crate::{
    handoff::{Failure, Reason},
    layout::Tokens,
    session::{Output, TransferError},
};

/// A timer that fires this late shows that the process was paused.
const PAUSE: Duration = Duration::from_millis(200);
/// After a pause, what peers have sent meanwhile gets this long to be read before they are judged.
const CATCH_UP: Duration = Duration::from_millis(50);

/// Time under a lock is counted in such lumps, so that the peers seldom meet at the counter.
const LUMP: Duration = Duration::from_millis(1);

/// Work on fewer tokens than this takes less time than handing it to another thread.
pub(super) const SHORT_PROMPT: Tokens = Tokens(4096);

/// A machine, with all that its actions need.
pub(super) trait Machine: Send + Sized + 'static {
    const LOCK: Lock;

    fn deadline(&self) -> Option<Instant>;

    fn tick(&mut self, now: Instant);

    /// Carries out the pending actions. It runs under the driver's lock, so it must not block, and
    /// may use `driver` only from tasks that it spawns.
    fn act(&mut self, driver: &Arc<Driver<Self>>);

    /// What is left to do once the lock has been let go, because it takes another machine's.
    fn afterwards(&mut self) -> impl FnOnce() + use<Self> {
        || ()
    }
}

struct Locked<M> {
    machine: M,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
    /// Time under this lock that has yet to be counted.
    held: Duration,
}

pub(super) struct Driver<M> {
    locked: Mutex<Locked<M>>,
    earlier_deadline: Notify,
}

impl<M: Machine> Driver<M> {
    pub fn new(machine: M) -> Arc<Self> {
        let locked = Mutex::new(Locked { machine, alarm: None, held: Duration::ZERO });
        Arc::new(Self { locked, earlier_deadline: Notify::new() })
    }

    /// Gives the machine an input, and carries out what follows.
    pub fn drive<T>(self: &Arc<Self>, input: impl FnOnce(&mut M, Instant) -> T) -> T {
        let mut locked = self.locked.lock();
        let now = Instant::now();
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = input(&mut locked.machine, now);
            locked.machine.act(self);
            result
        }));
        // A machine that has panicked may never end its loads and leases. The end of the process
        // gives every rank its outcomes and its pages.
        let result = result.unwrap_or_else(|_| std::process::abort());
        let deadline = locked.machine.deadline();
        if deadline.is_some_and(|deadline| locked.alarm.is_none_or(|alarm| deadline < alarm)) {
            locked.alarm = deadline;
            self.earlier_deadline.notify_one();
        }
        let afterwards = locked.machine.afterwards();
        locked.held += now.elapsed();
        if locked.held >= LUMP {
            METRICS.held(M::LOCK, std::mem::take(&mut locked.held));
        }
        drop(locked);
        afterwards();
        result
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&M) -> T) -> T {
        look(&self.locked.lock().machine)
    }

    /// Runs the timers, for ever.
    pub async fn run(self: &Arc<Self>) {
        loop {
            let alarm = {
                let mut locked = self.locked.lock();
                locked.alarm = locked.machine.deadline();
                locked.alarm
            };
            let woken = self.earlier_deadline.notified();
            let Some(alarm) = alarm else {
                woken.await;
                continue;
            };
            if timeout_at(alarm.into(), woken).await.is_ok() && Instant::now() < alarm {
                continue;
            }
            if alarm.elapsed() > PAUSE {
                sleep(CATCH_UP).await;
            }
            self.drive(M::tick);
            // With thousands of sessions something is always due, and the sockets must have a turn.
            tokio::task::yield_now().await;
        }
    }
}

/// Does work whose time grows with a prompt, and keeps a long one's off the control threads.
pub(super) async fn for_prompt<T: Send + 'static>(
    tokens: Tokens,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    if tokens < SHORT_PROMPT {
        return Ok(work());
    }
    spawn_blocking(work).await.map_err(|_| panicked())
}

/// Runs a step. One that panics fails its load, which would otherwise wait for it in vain.
pub(super) async fn run_step(
    step: impl Future<Output = Result<Output, TransferError>>,
) -> Result<Output, TransferError> {
    AssertUnwindSafe(step).catch_unwind().await.unwrap_or_else(|_| Err(panicked().into()))
}

pub(super) fn panicked() -> Failure {
    Reason::TransportError.because("a transfer failed through a bug; report the sidecar's log")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_step_that_panics_fails_its_load() {
        let result = run_step(async { panic!("a bug in a transport") }).await;
        assert!(matches!(result, Err(TransferError::Fatal(why)) if why == panicked()));
    }
}
