//! Keeps what one rank shares, behind its engine: no share waits for it, and it pins nothing.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Instant,
};

use futures_util::future::join_all;
use tokio::{task::yield_now, time::sleep_until};

use super::settling;
use crate::{
    cache::{Job, Pace, Refusal, Wish, next_lull},
    events::News,
    handoff::{Device, Failure, Reason},
    node::{
        cache::{Copy, Keeper},
        services::Services,
        shelves::Shelf,
    },
    session::URGENT_BYTES,
};

/// What one copy takes at most, unless one block is larger. It bounds how long a copy holds the rank's
/// pool, and how long making room for it holds the cache's lock.
const BATCH_BYTES: u64 = 4 << 20;
const BATCH_BLOCKS: u64 = 512;

/// Runs until the shelf's keepers are closed.
pub(in crate::node) async fn keep_shares(services: Arc<Services>, shelf: Arc<Shelf>) {
    join_all(shelf.keepers().map(|keeper| run(&services, &shelf, keeper))).await;
}

async fn run(services: &Services, shelf: &Shelf, keeper: &Keeper) {
    let _ended = keeper.ended.drop_guard_ref();
    let copy_all = async {
        let mut pace = Pace::new(Instant::now());
        while let Some(job) = keeper.next().await {
            let blocks = keeper.blocks(job.keys.len());
            keep(services, shelf, keeper, job, &mut pace).await;
            keeper.cache.arrivals.fetch_add(1, Relaxed);
            keeper.cache.waiting.fetch_sub(blocks, Release);
            yield_now().await;
        }
    };
    tokio::select! {
        () = copy_all => {}
        () = settling::run(services, shelf, keeper) => {}
    }
}

async fn keep(services: &Services, shelf: &Shelf, keeper: &Keeper, job: Job, pace: &mut Pace) {
    let Job { mut parent, mut keys, shared, origins, hashes } = job;
    let Some(&last) = keys.last() else { return };
    let _turn = keeper.cache.copiers.turn(&keeper.shard, last).await;
    let shared_blocks = keeper.blocks(keys.len()) as usize;
    // The cache may have lost the prefix's beginning while its request ran, and the engine has not.
    if let Some(key) = parent
        && !keeper.cache.with(|store, _| store.has(&keeper.shard, key))
        && let Some(earlier) = shelf.keys_to(key)
    {
        (parent, keys) = (None, [keeper.own_keys(earlier), keys].concat());
    }
    let wish = Wish { parent, ..keeper.wish(&keys, shared) };
    let mut kept = match keeper.cache.with(|store, _| store.renew(wish)) {
        Ok(kept) => kept,
        Err(Refusal::Cleared) => return,
        Err(_) => {
            return keeper.cache.with(|store, _| store.counts.missed += shared_blocks as u64);
        }
    };
    let batch = (BATCH_BYTES / keeper.shard.compact.bytes).clamp(1, BATCH_BLOCKS) as usize;
    while kept < wish.blocks() {
        let next = wish.part(kept, batch);
        if next.blocks() as u64 * keeper.shard.compact.bytes > URGENT_BYTES {
            keeper.closed.run_until_cancelled(lull(services, shared)).await;
        }
        match copy(services, shelf, keeper, next, pace).await {
            Ok(0) => break,
            Ok(blocks) => kept += blocks,
            Err(Failure { reason, message }) => {
                tracing::debug!(%reason, "a share is not kept: {message:?}");
                break;
            }
        }
    }
    let missed = (wish.blocks() - kept).min(shared_blocks);
    let newly_shared = wish.part(wish.blocks() - shared_blocks, shared_blocks - missed);
    keeper.cache.with(|store, _| {
        store.counts.missed += missed as u64;
        // This is under the lock, so that a block that has gone again is not announced.
        if shelf.who.rank == 0 && !hashes.is_empty() {
            let ends = newly_shared.part(0, store.reach(newly_shared)).ends();
            let blocks = ends.zip(hashes).collect();
            services.relays.tell(News::Kept(shelf.who.engine.clone(), keeper.shard.id, blocks));
        }
    });
    if keeper.shard.shape.has_ends()
        && let Some((attention, keys)) = shelf.keeper.as_ref().zip(shelf.keys_to(last))
    {
        let grain = shelf.shape.grain();
        keeper
            .cache
            .with(|store, _| store.thin_ends(&keeper.shard, &attention.shard, &keys, grain));
    }
    let ends = parent.into_iter().chain(wish.part(0, kept).ends());
    let mut all = keeper.origins.lock();
    all.kept(ends, shared, origins);
    if !all.is_settled() {
        keeper.unsettled.notify_one();
    }
}

async fn lull(services: &Services, shared: Instant) {
    let due = || next_lull(shared, services.handoffs.last());
    while due() > Instant::now() {
        sleep_until(due().into()).await;
    }
}

/// Keeps as many of a wish's first blocks as it can, and returns how many that is.
async fn copy(
    services: &Services,
    shelf: &Shelf,
    keeper: &Keeper,
    wish: Wish<'_>,
    pace: &mut Pace,
) -> Result<usize, Failure> {
    // The first look at the generations, so that nothing makes way for blocks that have gone.
    let Some((prefix, blocks)) = shelf.to_keep(&keeper.shard, wish.keys) else { return Ok(0) };
    let (tokens, wish) = (prefix.tokens, wish.part(0, blocks));
    let Some((loan, busy)) = shelf.lend(prefix, tokens).filter(|_| wish.blocks() > 0) else {
        return Ok(0);
    };
    let reserved = keeper.cache.reserve(wish);
    let copy = Copy {
        layout: shelf.shape.layout().clone(),
        loan,
        staging: shelf.staging.clone(),
        shard: keeper.shard.clone(),
        reserved: reserved.map_err(|why| Reason::Overloaded.because(format!("{why:?}")))?,
        stall: services.wiring().settings.stall(),
    };
    let (began, bytes) = (Instant::now(), copy.bytes());
    let (reserved, intact) = copy.run(&keeper.cache.copiers).await?;
    reserved.commit(intact, |counts| &mut counts.kept);
    drop(busy);
    match shelf.staging.device {
        Device::Host => yield_now().await,
        Device::Gpu(_) => sleep_until(pace.copied(began, Instant::now(), bytes).into()).await,
    }
    Ok(intact)
}
