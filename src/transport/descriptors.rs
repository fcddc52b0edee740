//! Keeps UCX from running out of file descriptors, which it does not survive.
//!
//! UCX opens most of a peer's sockets some time after the peer is admitted, on threads of its own. So
//! each admission promises descriptors for a while, and nobody else is given those.

use std::{collections::VecDeque, fs, time::Instant};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::timing::{PROMISE_GRAIN, PROMISE_TIME};
use crate::handoff::{Failure, Reason};

/// For a connection from or to each of a peer's five workers, on up to three devices.
pub(super) const FOR_A_PEER: u64 = 16;
/// Never promised. UCX reads sysfs as it connects, and known peers must be able to reconnect.
const MARGIN: u64 = 24;

static PROMISES: Mutex<VecDeque<(Instant, u64)>> = Mutex::new(VecDeque::new());

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "a sidecar is near its limit of {limit} open files, with {spare} to spare where NIXL needs \
     {needed} for a new peer; raise that sidecar's `ulimit -n` (LimitNOFILE for the container runtime)"
)]
pub struct Shortage {
    limit: u64,
    spare: u64,
    needed: u64,
}

impl From<Shortage> for Failure {
    fn from(shortage: Shortage) -> Self {
        Reason::Overloaded.because(shortage)
    }
}

/// Promises UCX `count` descriptors, if that leaves the margin.
pub(super) fn promise(count: u64) -> Result<(), Shortage> {
    let mut promises = PROMISES.lock();
    ensure_spare(promised(&mut promises) + count + MARGIN)?;
    match promises.back_mut().filter(|(since, _)| since.elapsed() < PROMISE_GRAIN) {
        Some((_, total)) => *total += count,
        None => promises.push_back((Instant::now(), count)),
    }
    Ok(())
}

/// Waits while a new connection could take a descriptor that UCX was promised. That is never for
/// long, since no more are promised meanwhile.
pub async fn wait_for_room() {
    let is_short = || match promised(&mut PROMISES.lock()) {
        0 => false,
        // Those that it has opened already are counted twice, so no more than the margin is kept.
        count => ensure_spare(count.min(MARGIN)).is_err(),
    };
    while is_short() {
        tokio::time::sleep(PROMISE_GRAIN).await;
    }
}

fn promised(promises: &mut VecDeque<(Instant, u64)>) -> u64 {
    promises.retain(|(since, _)| since.elapsed() < PROMISE_TIME);
    promises.iter().map(|(_, count)| count).sum()
}

fn ensure_spare(needed: u64) -> Result<(), Shortage> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    // Counting takes a while, and is needless while the whole table is far below the limit.
    if table_size().is_some_and(|size| size + needed <= limit) {
        return Ok(());
    }
    let spare = match fs::read_dir("/proc/self/fd") {
        Ok(entries) => {
            let numbers =
                entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            // The listing has one of its own. A limit that was lowered may leave some above it.
            limit + 1 - numbers.filter(|number: &u64| *number < limit).count() as u64
        }
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => 0,
        Err(_) => return Ok(()),
    };
    if spare < needed { Err(Shortage { limit, spare, needed }) } else { Ok(()) }
}

/// No open descriptor's number is as high as this.
fn table_size() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("FDSize:"))?.trim().parse().ok()
}
