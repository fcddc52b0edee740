//! What a store gives to other sidecars: prefixes that another keeps, and those that a drain hands on.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    messages::Offered,
    pool::Backing,
    shard::{Place, Shard, ShardId},
    store::Store,
    worth::{Stamp, Standing},
};
use crate::{
    handoff::IdentityId,
    reuse::{Chain, Key},
};

/// A prefix that a drain has yet to hand on.
pub struct Unhanded {
    pub offered: Offered,
    last: Key,
}

impl<B: Backing> Store<B> {
    /// How long a block stays here unused. It is `None` for as long as no block has had to go.
    pub fn horizon(&self, now: Instant) -> Option<Duration> {
        self.is_full.then(|| self.age_of_oldest(now, &[Standing::Sole]))
    }

    /// Makes a prefix the first to go, except where it has been used since `seen`, and in the shards
    /// that are `spared`.
    pub fn let_go(&mut self, identity: IdentityId, chain: &Chain, seen: Stamp, spared: &[ShardId]) {
        for pool in self.pools.values_mut() {
            if pool.shard.identity() == identity
                && !pool.shard.shape.has_ends()
                && !spared.contains(&pool.shard.id)
                && let Some(last) = pool.tree.last_whole_block(chain)
            {
                pool.tree.let_go(last, seen);
            }
        }
    }

    /// The shards that have prefixes to hand on which were used at `since` or later.
    pub fn unhanded_shards(&self, since: Stamp) -> Vec<(Arc<Shard>, Vec<Place>)> {
        let pools = self.pools.values().filter(|pool| pool.tree.unhanded(since).next().is_some());
        pools.map(|pool| (pool.shard.clone(), pool.places.iter().cloned().collect())).collect()
    }

    /// One shard's such prefixes, those of most worth first.
    pub fn unhanded(
        &self,
        now: Instant,
        shard: &Shard,
        since: Stamp,
    ) -> impl Iterator<Item = Unhanded> + use<'_, B> {
        let now = self.stamp(now);
        self.pool(shard).into_iter().flat_map(move |pool| {
            pool.tree.unhanded(since).filter_map(move |(worth, block)| {
                let offered = Offered {
                    chain: Arc::new(pool.shard.chain(pool.tree.keys_to(block))?),
                    age: now.since(worth.used),
                    is_spare: !worth.is_sole(),
                };
                Some(Unhanded { offered, last: *pool.tree.keys_of(block).last()? })
            })
        })
    }

    /// A peer has taken this prefix. It is offered again if an engine shares it again.
    pub fn handed_on(&mut self, shard: &Shard, prefix: &Unhanded) {
        if let Some(pool) = self.pool_mut(shard)
            && let Some(last) = pool.tree.ending_in(prefix.last)
        {
            pool.tree.demote(last, Standing::HandedOn);
        }
    }
}
