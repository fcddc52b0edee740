//! What one rank has shared and the cache has yet to keep, and where its prefixes came from.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use super::shared::Cache;
use crate::{
    cache::{Job, Origin, Origins, Place, Queue, Shard, Wish, Worth},
    handoff::Consumer,
    reuse::{Key, Shape, Share, Shared},
};

/// How long a rank's pool stays mapped after its end, for what it had shared last.
const LAST_COPIES: Duration = Duration::from_secs(1);

pub(in crate::node) struct Keeper {
    pub cache: Arc<Cache>,
    pub shard: Arc<Shard>,
    pub place: [Place; 1],
    /// Of so many of the rank's keys, the shard has one. A window may have shorter blocks than it.
    stride: usize,
    /// Whether a share has a hash for each kept block, and not one for several.
    is_hashed: bool,
    queue: Mutex<Queue>,
    queued: Notify,
    pub origins: Mutex<Origins>,
    pub unsettled: Notify,
    pub closed: CancellationToken,
    /// Cancelled once all that was queued before the close has been seen to.
    pub ended: CancellationToken,
}

impl Keeper {
    /// For one of the shards of a pool that has this shape.
    pub fn new(cache: &Arc<Cache>, who: &Consumer, shape: &Shape, shard: Shard) -> Self {
        let shard = Arc::new(shard);
        Self {
            cache: cache.clone(),
            place: [shard.place(shape, who.rank, who.num_ranks)],
            is_hashed: shard.tokens == shape.unit(),
            stride: (shard.shape.grain() / shape.grain()) as usize,
            shard,
            queue: Mutex::default(),
            queued: Notify::new(),
            origins: Mutex::default(),
            unsettled: Notify::new(),
            closed: CancellationToken::new(),
            ended: CancellationToken::new(),
        }
    }

    /// Takes no more shares, and gives those that wait a moment to be kept.
    pub async fn close(&self) {
        self.closed.cancel();
        timeout(LAST_COPIES, self.ended.cancelled()).await.ok();
    }

    /// A load or a fetch has ended in this block of the first group.
    pub fn loaded(&self, block: Shared, origin: Origin) {
        self.origins.lock().loaded(block, origin);
    }

    /// What there is to do for a share.
    pub fn job(&self, share: &Share, hashes: &[u64]) -> Job {
        if self.shard.shape.has_ends() {
            let (keys, shared) = (share.end().into_iter().collect(), Instant::now());
            return Job { parent: None, keys, shared, origins: Vec::new(), hashes: Vec::new() };
        }
        let (parent, keys) = share.keys();
        let keys = self.own_keys(keys);
        let origins = self.origins.lock().shared(&share.blocks());
        let hashes = if self.is_hashed { hashes } else { &[] };
        let hashes = hashes.iter().copied().take(self.blocks(keys.len()) as usize).collect();
        Job { parent, keys, shared: Instant::now(), origins, hashes }
    }

    /// The shard's keys, out of the rank's for whole kept blocks.
    pub fn own_keys(&self, keys: Vec<Key>) -> Vec<Key> {
        keys.into_iter().skip(self.stride - 1).step_by(self.stride).collect()
    }

    pub fn push(&self, job: Job) {
        if job.keys.is_empty() {
            return;
        }
        self.cache.waiting.fetch_add(self.blocks(job.keys.len()), Relaxed);
        let dropped = self.blocks(self.queue.lock().push(job));
        if dropped > 0 {
            self.cache.with(|store, _| store.counts.missed += dropped);
            self.cache.waiting.fetch_sub(dropped, Release);
        }
        self.queued.notify_one();
    }

    pub fn wish<'a>(&'a self, keys: &'a [Key], used: Instant) -> Wish<'a> {
        let worth = Worth::sole(self.cache.with(|store, _| store.stamp(used)));
        Wish {
            shard: &self.shard,
            places: &self.place,
            parent: None,
            keys,
            worth,
            displaces: worth,
        }
    }

    pub fn blocks(&self, keys: usize) -> u64 {
        (keys / self.shard.keys_per_block()) as u64
    }

    /// Returns `None` once it is closed and has nothing left.
    pub async fn next(&self) -> Option<Job> {
        loop {
            let job = self.queue.lock().pop();
            if job.is_some() || self.closed.is_cancelled() {
                return job;
            }
            self.closed.run_until_cancelled(self.queued.notified()).await;
        }
    }
}
