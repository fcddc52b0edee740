//! Has peers fetch a draining sidecar's prefixes, the most recent first.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed},
        },
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    cache::{Bequest, Heirs, Place, Portion, Shard, Stamp, Taken},
    handoff::{Address, Reason},
    node::{cache::Cache, services::Services},
    session::{Reply, Request},
};

/// Requests that are still running add blocks, and those are handed on this often.
const POLL: Duration = Duration::from_millis(20);
const SHARDS_AT_ONCE: usize = 8;
/// No count of arrivals reaches this.
const NEVER: u64 = u64::MAX;

pub(in crate::node) struct HandingOn {
    is_running: AtomicBool,
    /// The cache's count of arrivals, as of when the last finished pass began.
    covered: AtomicU64,
}

/// One drain's passes over the cache.
struct Passes<'a> {
    services: &'a Services,
    cache: &'a Cache,
    began: Instant,
    /// The peers that could not be called. Each costs a stall timeout at most once.
    lost: Mutex<BTreeSet<Address>>,
}

impl Default for HandingOn {
    fn default() -> Self {
        Self { is_running: AtomicBool::new(false), covered: AtomicU64::new(NEVER) }
    }
}

impl HandingOn {
    /// Hands on for as long as the sidecar drains, unless that has begun.
    pub fn start(self: &Arc<Self>, services: &Arc<Services>) {
        let Some(cache) = services.cache.clone() else { return };
        if self.is_running.swap(true, Relaxed) {
            return;
        }
        let (state, services) = (self.clone(), services.clone());
        tokio::spawn(async move {
            let Self { is_running, covered } = &*state;
            let (began, lost) = (Instant::now(), Mutex::default());
            let passes = Passes { services: &services, cache: &cache, began, lost };
            while services.drain.has_begun() {
                let arrivals = cache.arrivals.load(Relaxed);
                if covered.load(Relaxed) != arrivals {
                    passes.run().await;
                    covered.store(arrivals, Relaxed);
                }
                sleep(POLL).await;
            }
            covered.store(NEVER, Relaxed);
            is_running.store(false, Relaxed);
        });
    }

    /// Whether peers have been offered all that is kept, and nothing more is on its way in.
    pub fn is_done(&self, services: &Services) -> bool {
        services.cache.as_ref().is_none_or(|cache| {
            cache.waiting.load(Acquire) == 0
                && cache.intakes.is_empty()
                && cache.arrivals.load(Relaxed) == self.covered.load(Relaxed)
        })
    }
}

impl Passes<'_> {
    async fn run(&self) {
        let since = self.since();
        let shards = self.cache.with(|store, _| store.unhanded_shards(since));
        let heirs = self.heirs();
        let hand_on =
            |(shard, places)| self.hand_on(shard, places, Heirs::new(heirs.iter().cloned()));
        stream::iter(shards).for_each_concurrent(SHARDS_AT_ONCE, hand_on).await;
    }

    /// Near the end of `--drain-timeout`, only what has been used during the drain still goes.
    fn since(&self) -> Stamp {
        let is_late =
            self.began.elapsed() >= self.services.wiring().settings.drain_timeout * 9 / 10;
        if is_late { self.cache.with(|store, _| store.stamp(self.began)) } else { Stamp::EARLIEST }
    }

    fn heirs(&self) -> BTreeSet<Address> {
        let mut heirs = self.services.shelves.all_partners();
        heirs.retain(|heir| !self.lost.lock().contains(heir));
        self.services.lookups.with(|lookups, _| {
            for (address, _, failure) in lookups.fleet() {
                // One that has refused a connection may have started since, and says so quickly.
                match failure.is_some_and(|failure| failure.reason == Reason::Stalled) {
                    true => heirs.remove(address),
                    false => heirs.insert(address.clone()),
                };
            }
        });
        heirs.retain(|heir| !self.services.wiring().settings.is_own(heir));
        heirs
    }

    async fn hand_on(&self, shard: Arc<Shard>, places: Vec<Place>, mut heirs: Heirs) {
        while self.services.drain.has_begun() {
            let since = self.since();
            let round = self
                .cache
                .with(|store, now| heirs.round(&shard, store.unhanded(now, &shard, since)));
            if round.is_empty() {
                return;
            }
            let answers =
                join_all(round.iter().map(|portion| self.offer(&shard, &places, portion)));
            for (portion, taken) in round.iter().zip(answers.await) {
                heirs.answered(portion, taken);
                self.cache.with(|store, _| {
                    store.counts.handed_on += taken.blocks;
                    let prefixes = portion.prefixes.iter().take(taken.prefixes as usize);
                    prefixes.for_each(|prefix| store.handed_on(&shard, prefix));
                });
            }
        }
    }

    async fn offer(&self, shard: &Arc<Shard>, places: &[Place], portion: &Portion) -> Taken {
        let bequest = Bequest {
            from: self.services.wiring().settings.advertise.clone(),
            shard: shard.clone(),
            places: places.to_vec(),
            prefixes: portion.prefixes.iter().map(|prefix| prefix.offered.clone()).collect(),
            displaces: portion.displaces,
        };
        let request = Request::HandOn(Arc::new(bequest));
        match self.services.consumer.call(portion.heir.clone(), request).await {
            Ok(Reply::Taken(taken)) => taken,
            Ok(_) => Taken::default(),
            Err(failure) => {
                if self.lost.lock().insert(portion.heir.clone()) {
                    let (peer, reason) = (&portion.heir, failure.reason);
                    tracing::info!(%peer, %reason, "cannot hand the cache on: {:?}", failure.message);
                }
                Taken::default()
            }
        }
    }
}
