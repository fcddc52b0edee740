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
    queue: Mutex<Queue>,
    queued: Notify,
    pub origins: Mutex<Origins>,
    pub unsettled: Notify,
    pub closed: CancellationToken,
    /// Cancelled once all that was queued before the close has been seen to.
    pub ended: CancellationToken,
}

impl Keeper {
    pub fn new(cache: &Arc<Cache>, who: &Consumer, shape: &Shape) -> Option<Self> {
        let shard = Arc::new(Shard::new(shape)?);
        Some(Self {
            cache: cache.clone(),
            place: [shard.place(who.rank, who.num_ranks)],
            shard,
            queue: Mutex::default(),
            queued: Notify::new(),
            origins: Mutex::default(),
            unsettled: Notify::new(),
            closed: CancellationToken::new(),
            ended: CancellationToken::new(),
        })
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

    /// What there is to do for a share, whose blocks in the first group are given.
    pub fn job(&self, share: &Share, blocks: &[Shared], mut hashes: Vec<u64>) -> Job {
        let (parent, keys) = share.keys();
        let origins = self.origins.lock().shared(blocks);
        hashes.truncate(self.blocks(keys.len()) as usize);
        hashes.shrink_to_fit();
        Job { parent, keys, shared: Instant::now(), origins, hashes }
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
