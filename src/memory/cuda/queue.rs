//! The work that waits for one GPU, and the threads that run it.
//!
//! Each lane has two threads. One enqueues all that is ready as one batch, at once. The other waits
//! for the batches in turn, and only then drops their holders. So no lease ends, no outcome is sent
//! and no pool is unmapped under a running copy, whoever stops waiting.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{
    driver::{self, Error},
    lane::{BATCH_EXTENTS, Batch, Lane, Permit, Work},
    tiles::Engine,
};
use crate::{
    handoff::{Failure, Reason},
    memory::Holder,
};

/// A stream runs in order, so each direction has its own, and none waits behind another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Gather,
    /// From a slot into a pool, or zeroes.
    Scatter,
    PoolToPool,
    /// From another sidecar's slot into ours.
    Read,
}

pub(super) type Purpose = (Engine, Direction);

/// The driver gives a context eight hardware queues, and only `--gpu-copy dma` uses the last lane. DMA
/// costs its thread time for each stretch, so the directions that feed a link have two lanes of it.
pub(super) const LANES: [Purpose; 9] = [
    (Engine::Kernel, Direction::Gather),
    (Engine::Kernel, Direction::Scatter),
    (Engine::Kernel, Direction::PoolToPool),
    (Engine::Dma, Direction::Gather),
    (Engine::Dma, Direction::Gather),
    (Engine::Dma, Direction::Scatter),
    (Engine::Dma, Direction::Scatter),
    (Engine::Dma, Direction::Read),
    (Engine::Dma, Direction::PoolToPool),
];
/// A batch is answered as a whole, so it takes no further job once it has this many tiles.
const BATCH_TILES: usize = 32 << 10;
/// A copy that lasts this many stall timeouts has hung.
const HUNG_AFTER: u32 = 12;

/// What stays of a job while the GPU has its work.
struct Waiter {
    holders: Vec<Arc<dyn Holder>>,
    has_checksum: bool,
    reply: oneshot::Sender<Result<Option<u32>, Failure>>,
}

/// The jobs of one purpose that no lane has taken yet.
#[derive(Default)]
struct Backlog {
    /// Bounded by the fetches that transports keep in flight.
    jobs: Mutex<VecDeque<(Work, Waiter)>>,
    arrived: Condvar,
}

/// 0 while a thread is outside the driver, or else 1 and the watchdog's rounds since it went in.
#[derive(Default)]
struct Age(AtomicU32);

pub(super) struct Queue {
    gpu: Arc<str>,
    backlogs: HashMap<Purpose, Backlog>,
    ages: [[Age; 2]; LANES.len()],
}

impl Queue {
    /// Starts the threads of [`LANES`], for the rest of the process's life.
    pub fn start(
        gpu: Arc<str>,
        lanes: Vec<(Lane, Vec<Permit>)>,
        stall: Duration,
    ) -> io::Result<Arc<Self>> {
        let backlogs = LANES.into_iter().map(|purpose| (purpose, Backlog::default())).collect();
        let queue = Arc::new(Self { gpu, backlogs, ages: Default::default() });
        let named = |name: &str| thread::Builder::new().name(name.into());
        for (index, (lane, permits)) in lanes.into_iter().enumerate() {
            // The permits bound both channels.
            let ((give_back, free), (launched, running)) = (mpsc::channel(), mpsc::channel());
            for permit in permits {
                give_back.send(permit).ok();
            }
            let (one, other) = (queue.clone(), queue.clone());
            named("gpu-launch").spawn(move || one.launch(index, lane, free, launched))?;
            named("gpu-finish").spawn(move || other.finish(index, running, give_back))?;
        }
        let watched = queue.clone();
        named("gpu-watch").spawn(move || watched.watch(stall))?;
        Ok(queue)
    }

    /// Gives the result of the work's extent, if it has one.
    ///
    /// # Safety
    /// The work must lie in the holders' memory, and this GPU must be able to reach it.
    pub async unsafe fn run(
        &self,
        purpose: Purpose,
        work: Work,
        holders: Vec<Arc<dyn Holder>>,
    ) -> Result<Option<u32>, Failure> {
        let (reply, ended) = oneshot::channel();
        let waiter = Waiter { holders, has_checksum: work.checksum.is_some(), reply };
        let backlog = &self.backlogs[&purpose];
        backlog.jobs.lock().push_back((work, waiter));
        backlog.arrived.notify_one();
        ended.await.unwrap_or_else(|_| driver::fault("a GPU thread has died"))
    }

    fn launch(
        &self,
        index: usize,
        mut lane: Lane,
        free: Receiver<Permit>,
        launched: Sender<(Batch, Vec<Waiter>)>,
    ) {
        for permit in free {
            let (works, waiters) = self.backlogs[&LANES[index]].next_batch();
            // SAFETY: `run` was promised this of each work, and the waiters keep their holders.
            let batch = self.ages[index][0].during(|| unsafe { lane.enqueue(permit, works) });
            if let Err(_still_held) = launched.send((batch, waiters)) {
                break;
            }
        }
        driver::fault("a GPU thread has died")
    }

    fn finish(&self, index: usize, running: Receiver<(Batch, Vec<Waiter>)>, free: Sender<Permit>) {
        for (batch, waiters) in running {
            let (permit, results) = self.ages[index][1].during(|| batch.finish());
            free.send(permit).ok();
            let mut results = results.map(Vec::into_iter).map_err(|error| self.report(error));
            for Waiter { holders, has_checksum, reply } in waiters {
                drop(holders);
                let results = results.as_mut().map_err(|failure| failure.clone());
                reply.send(results.map(|all| if has_checksum { all.next() } else { None })).ok();
            }
        }
    }

    fn report(&self, error: Error) -> Failure {
        tracing::error!(gpu = %self.gpu, "a copy failed: {error}");
        Reason::DeviceError.because(format!("a copy on {} failed: {error}", self.gpu))
    }

    /// A copy cannot be taken back, so a hung one would hold its pages for ever. This counts rounds
    /// and reads no clock, so that a sidecar that was frozen does not blame its GPU.
    fn watch(&self, stall: Duration) {
        loop {
            thread::sleep(stall);
            for Age(age) in self.ages.as_flattened() {
                let older = |age| (age > 0).then_some(age + 1);
                let age = age.fetch_update(Ordering::Relaxed, Ordering::Relaxed, older);
                if age.is_ok_and(|age| age > HUNG_AFTER) {
                    let limit = stall * HUNG_AFTER;
                    driver::fault(format_args!("a copy on {} has hung for {limit:?}", self.gpu));
                }
            }
        }
    }
}

impl Backlog {
    /// Waits for a job, and takes as many of the oldest as one batch holds.
    fn next_batch(&self) -> (Vec<Work>, Vec<Waiter>) {
        let mut jobs = self.jobs.lock();
        self.arrived.wait_while(&mut jobs, |jobs| jobs.is_empty());
        let (mut batch, mut tiles, mut extents) = (Vec::new(), 0, 0);
        while tiles < BATCH_TILES && extents < BATCH_EXTENTS {
            let Some((work, waiter)) = jobs.pop_front() else { break };
            tiles += work.tiles.len();
            extents += usize::from(waiter.has_checksum);
            batch.push((work, waiter));
        }
        // Dropping a holder may unmap a pool, which must not keep others from the backlog.
        drop(jobs);
        // A closed reply means that the job's load has ended while it waited.
        batch.into_iter().filter(|(_, waiter)| !waiter.reply.is_closed()).unzip()
    }
}

impl Age {
    fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.store(1, Ordering::Relaxed);
        let result = call();
        self.0.store(0, Ordering::Relaxed);
        result
    }
}
