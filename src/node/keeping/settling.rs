//! Tells the sidecars from which an engine has had its prefixes that this one keeps them now.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::{
    cache::{Contest, Origin, Origins, Settlement, Unsettled},
    node::{cache::Keeper, services::Services, shelves::Shelf},
    reuse::Key,
    session::{Reply, Request},
};

/// The prefixes of one engine that are settled at once.
const AT_ONCE: usize = 16;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Runs for ever.
pub(super) async fn run(services: &Services, shelf: &Shelf, keeper: &Keeper) {
    loop {
        if keeper.origins.lock().is_settled() {
            keeper.unsettled.notified().await;
        }
        let quiet = Origins::quiet(keeper.cache.with(|store, now| store.usage(now).oldest));
        sleep(quiet.min(LONGEST_SLEEP)).await;
        let due = keeper.origins.lock().take_due(Instant::now(), quiet);
        let settle = |(last, prefix)| settle(services, shelf, keeper, last, prefix);
        stream::iter(due).for_each_concurrent(AT_ONCE, settle).await;
    }
}

async fn settle(services: &Services, shelf: &Shelf, keeper: &Keeper, last: Key, prefix: Unsettled) {
    let Keeper { cache, shard, .. } = keeper;
    // A sidecar that drains will not keep it for long.
    let chain = services.is_ready().then(|| cache.with(|store, _| store.chain_to(shard, last)));
    let Some(chain) = chain.flatten().map(Arc::new) else { return };
    let (identity, settings) = (shard.identity(), &services.wiring().settings);
    let ranks = services.shelves.of(&shelf.who.engine);
    // Only a sidecar that has all shards can give the other end the rest of the prefix.
    let mut may_contest = ranks.len() == shelf.who.num_ranks as usize;
    for Origin { source, is_handoff } in &prefix.origins {
        for address in source.addresses() {
            if settings.is_own(address) {
                let own = ranks.iter().filter_map(|rank| Some(rank.keeper.as_ref()?.shard.id));
                let own: Vec<_> = own.collect();
                cache.with(|store, _| {
                    store.let_go(identity, &chain, store.stamp(prefix.since), &own)
                });
                continue;
            }
            let is_contested = may_contest && *is_handoff && source.sidecars.len() == 1;
            may_contest &= !is_contested;
            let contest = source.engine.clone().filter(|_| is_contested).map(|producer| Contest {
                from: settings.advertise.clone(),
                holder: keeper.place[0].holder.clone(),
                producer,
                horizon: cache.with(|store, now| store.horizon(now)),
            });
            let asked = Instant::now();
            let settlement =
                Settlement { identity, chain: chain.clone(), age: asked - prefix.since, contest };
            let reply =
                services.consumer.call(address.clone(), Request::Settle(Arc::new(settlement)));
            match reply.await {
                Ok(Reply::Taken(taken)) if is_contested && taken.prefixes > 0 => {
                    cache.with(|store, _| {
                        store.counts.handed_on += taken.blocks;
                        store.let_go(identity, &chain, store.stamp(asked), &[]);
                    })
                }
                // The other end may have told this one to let go of the same prefix a moment ago.
                _ if is_contested => {
                    for keeper in ranks.iter().flat_map(|rank| &rank.keeper) {
                        let keys = chain.keys_at(keeper.shard.shape.grain()).unwrap_or_default();
                        let wish = keeper.wish(&keys, prefix.since);
                        cache.with(|store, _| store.renew(wish)).ok();
                    }
                }
                _ => {}
            }
        }
    }
}
