//! The store, with its memory and its lock.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use prost::Message;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::copiers::Copiers;
use crate::{
    cache::{Backing, Counts, Lent, Pin, Refusal, Reservation, Shard, Store, Usage, Wish},
    events::{News, Relays},
    handoff::{Consumer, Device, Failure, IdentityId, Open, Reason},
    layout::{BlockId, Blocks},
    memory::{DeviceStaging, Loan, SparsePool},
    node::{
        driver::for_prompt,
        lending::{Lender, Lending},
    },
    reuse::{Chain, Holding},
    session::{Source, Support},
    wire::pb,
};

/// A kept pool's memory, and how fetches are told of it.
#[derive(Clone)]
pub(in crate::node) struct Kept {
    pub memory: Arc<SparsePool>,
    source: Arc<Source>,
}

impl Backing for Kept {
    fn discard(&self, bytes: Range<u64>) {
        self.memory.discard(bytes);
    }
}

/// The drivers take its lock, so call no driver under it.
pub(in crate::node) struct Cache {
    store: Mutex<Store<Kept>>,
    relays: Arc<Relays>,
    pub staging: Arc<DeviceStaging>,
    support: Support,
    pub copiers: Copiers,
    /// The blocks that wait to be copied from ranks.
    pub waiting: AtomicU64,
    /// Counts the times that a prefix has entered, or has been used again by an engine here.
    pub arrivals: AtomicU64,
    /// Has a token for each prefix that a peer's call is bringing.
    pub intakes: TaskTracker,
    /// Has one for each loan to a fetch.
    loans: TaskTracker,
}

/// Blocks that are being filled. Whatever writes to them must own this until it has finished, since
/// dropping it frees them.
pub(in crate::node) struct Reserved {
    cache: Arc<Cache>,
    reservation: Option<Reservation<Kept>>,
    pub memory: Arc<SparsePool>,
    pub blocks: Vec<BlockId>,
    /// As in [`Reservation`].
    pub fresh: usize,
}

/// A lent prefix, which stays for as long as this lives.
struct Pinned {
    cache: Arc<Cache>,
    pin: Option<Pin>,
    _busy: TaskTrackerToken,
}

impl Cache {
    /// `staging` and `support` are the host's.
    pub fn new(
        limit: u64,
        staging: Arc<DeviceStaging>,
        support: Support,
        relays: Arc<Relays>,
    ) -> std::io::Result<Self> {
        let page = rustix::param::page_size() as u64;
        Ok(Self {
            store: Mutex::new(Store::new(limit, page, Instant::now())),
            relays,
            staging,
            support,
            copiers: Copiers::start()?,
            waiting: AtomicU64::new(0),
            arrivals: AtomicU64::new(0),
            intakes: TaskTracker::new(),
            loans: TaskTracker::new(),
        })
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Store<Kept>, Instant) -> T) -> T {
        let mut store = self.store.lock();
        let result = work(&mut store, Instant::now());
        // Routers are told under the lock, so that they hear of things in the order of their happening.
        if !store.dropped.is_empty() {
            self.relays.tell(News::Dropped(std::mem::take(&mut store.dropped)));
        }
        result
    }

    pub fn reserve(self: &Arc<Self>, wish: Wish) -> Result<Reserved, Refusal> {
        let reservation =
            self.with(|store, now| store.reserve(now, wish, |bytes| self.open(wish.shard, bytes)))?;
        Ok(Reserved {
            cache: self.clone(),
            memory: reservation.backing.memory.clone(),
            blocks: reservation.blocks.clone(),
            fresh: reservation.fresh,
            reservation: Some(reservation),
        })
    }

    fn open(&self, shard: &Shard, bytes: u64) -> Option<Kept> {
        let layout = shard.shape.layout();
        let memory = SparsePool::new(layout.clone(), bytes).inspect_err(|why| {
            tracing::warn!(
                "a shard is not kept, since {bytes} bytes of address space cannot be had for it: \
                 {why}; check `ulimit -v` and vm.overcommit_memory"
            );
        });
        let source = Source {
            rank: 0,
            attachment: rand::random_range(1..=u64::MAX),
            identity: shard.identity(),
            whole_identity: None,
            layout: layout.clone(),
            encoded_layout: pb::Layout::from(&**layout).encode_to_vec().into(),
            device: Device::Host,
            support: self.support,
        };
        Some(Kept { memory: Arc::new(memory.ok()?), source: Arc::new(source) })
    }

    /// Whether it keeps end points, for which a lookup tries every key.
    pub fn has_ends(&self) -> bool {
        self.with(|store, _| store.has_ends())
    }

    pub fn holdings(&self, chain: &Chain) -> Vec<Holding> {
        self.with(|store, _| store.holdings(chain))
    }

    /// Finds the shards of the prefix that a peer wants to fetch.
    pub async fn find(
        self: &Arc<Self>,
        open: &Open,
        chain: Arc<Chain>,
    ) -> Result<Vec<Lender>, Failure> {
        let (cache, open) = (self.clone(), open.clone());
        let lenders = for_prompt(open.num_tokens, move || {
            // A sidecar that takes a prefix over is not using it.
            let is_use = !open.consumer.engine.is_cache();
            let lent = cache.with(|store, now| {
                store.lend(&open.key.engine, &chain, open.num_tokens, is_use.then_some(now))
            });
            lent.into_iter().map(|lent| cache.lender(&open, lent)).collect::<Vec<_>>()
        });
        let gone = || Reason::Evicted.because("the source no longer keeps all of the prefix");
        Some(lenders.await?).filter(|lenders| !lenders.is_empty()).ok_or_else(gone)
    }

    fn lender(self: &Arc<Self>, open: &Open, Lent { backing, lists, pin }: Lent<Kept>) -> Lender {
        let pinned = Pinned { cache: self.clone(), pin: Some(pin), _busy: self.loans.token() };
        let owner = Consumer { engine: open.key.engine.clone(), rank: 0, num_ranks: 1 };
        let pool = backing.memory.pool.clone();
        let blocks = Blocks::new(&pool.layout, lists, open.num_tokens, open.num_tokens);
        Box::new(move || {
            let pin = pinned.pin.as_ref()?;
            pinned.cache.with(|store, _| store.is_open(pin)).then_some(())?;
            Some(Lending {
                owner,
                loan: Loan::new(pool, blocks.ok()?),
                staging: pinned.cache.staging.clone(),
                source: backing.source,
                held: Box::new(pinned),
            })
        })
    }

    /// How many fetches read kept blocks now.
    pub fn loans(&self) -> usize {
        self.loans.len()
    }

    /// Fetches that are reading go on until they are withdrawn.
    pub fn clear(&self, identity: Option<IdentityId>) -> pb::Cleared {
        self.with(|store, now| {
            let (blocks, bytes) = (store.counts.cleared, store.bytes());
            store.clear(now, identity);
            pb::Cleared { blocks: store.counts.cleared - blocks, bytes: bytes - store.bytes() }
        })
    }

    pub fn status(&self) -> pb::sidecar_status::Cache {
        // It is read first, so that a block that has ceased to wait is seen where it went.
        let waiting_blocks = self.waiting.load(Relaxed);
        let (usage, counts) = self.with(|store, now| (store.usage(now), store.counts));
        let Usage { bytes, limit, blocks, spare, oldest } = usage;
        let Counts { kept, received, hit, handed_on, evicted, let_go, missed, cleared } = counts;
        pb::sidecar_status::Cache {
            bytes,
            limit,
            blocks,
            spare_blocks: spare,
            waiting_blocks,
            oldest_ms: oldest.as_millis() as u64,
            kept_blocks: kept,
            received_blocks: received,
            hit_blocks: hit,
            handed_on_blocks: handed_on,
            evicted_blocks: evicted,
            let_go_blocks: let_go,
            missed_blocks: missed,
            cleared_blocks: cleared,
        }
    }
}

impl Reserved {
    /// The kept blocks before these, unless the cache has been cleared.
    pub fn path(&self) -> Option<Vec<BlockId>> {
        self.cache.with(|store, _| store.path_to(self.reservation.as_ref()?))
    }

    /// Keeps the first `filled` blocks, and adds those that are new to a count.
    pub fn commit(mut self, filled: usize, count: impl FnOnce(&mut Counts) -> &mut u64) -> u64 {
        let Some(reservation) = self.reservation.take() else { return 0 };
        self.cache.with(|store, _| {
            let added = store.commit(reservation, filled);
            *count(&mut store.counts) += added;
            added
        })
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            self.cache.with(|store, _| store.commit(reservation, 0));
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(pin) = self.pin.take() {
            self.cache.with(|store, _| store.unpin(pin));
        }
    }
}
