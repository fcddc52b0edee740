//! What a store says of its prefixes, and how it lends them to fetches.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    pool::{Backing, PoolId},
    shard::Shard,
    store::Store,
    worth::{Stamp, Standing, Worth},
};
use crate::{
    handoff::EngineId,
    layout::{BlockId, Tokens},
    reuse::{Chain, Holding, Key},
};

/// Keeps a prefix until it is given to [`Store::unpin`].
#[must_use]
pub struct Pin(PoolId, BlockId);

/// One shard of a prefix.
pub struct Lent<B> {
    pub backing: B,
    /// For each group.
    pub lists: Vec<Vec<BlockId>>,
    pub pin: Pin,
}

pub struct Usage {
    pub bytes: u64,
    pub limit: u64,
    pub blocks: u64,
    pub spare: u64,
    /// How long ago the block was used that has gone unused for longest.
    pub oldest: Duration,
}

impl<B: Backing> Store<B> {
    /// How much of a chain is kept, for each rank of each holder.
    pub fn holdings(&self, chain: &Chain) -> Vec<Holding> {
        let mut longest = BTreeMap::new();
        for pool in self.pools.values() {
            let Some((found, _)) = pool.tree.find(chain) else { continue };
            let tokens = pool.shard.shape.layout().untouched(found);
            for place in &pool.places {
                let most = longest.entry(place).or_insert(tokens);
                *most = tokens.max(*most);
            }
        }
        let mut alike = BTreeMap::<_, Vec<u32>>::new();
        for (place, tokens) in longest {
            alike.entry((&place.holder, place.num_ranks, tokens)).or_default().push(place.rank);
        }
        let holding = |((holder, num_ranks, tokens), ranks): ((&EngineId, _, _), _)| Holding {
            engine: holder.clone(),
            num_ranks,
            ranks,
            tokens,
        };
        alike.into_iter().map(holding).collect()
    }

    /// Pins a chain's first `tokens` in each of a holder's pools that has them. Unless `used` is
    /// `None`, that is a hit.
    pub fn lend(
        &mut self,
        holder: &EngineId,
        chain: &Chain,
        tokens: Tokens,
        used: Option<Instant>,
    ) -> Vec<Lent<B>> {
        let used = used.map(|now| self.stamp(now));
        let mut lent = Vec::new();
        for (id, pool) in &mut self.pools {
            let shape = &pool.shard.shape;
            let is_enough = |(found, _): &(Tokens, _)| shape.layout().untouched(*found) >= tokens;
            let is_held = pool.places.iter().any(|place| place.holder == *holder);
            let found = is_held.then(|| pool.tree.find(chain)).flatten().filter(is_enough);
            let mut path = found.map(|(_, last)| pool.tree.path(last)).unwrap_or_default();
            path.truncate(tokens.0.div_ceil(shape.unit()) as usize);
            let Some(&last) = path.last() else { continue };
            pool.tree.pin(last);
            if let Some(used) = used {
                // Whoever fetches it will keep it too, so a spare block stays spare.
                pool.tree.touch(last, Worth { standing: Standing::HandedOn, used });
                self.counts.hit += path.len() as u64;
            }
            let lists = pool.shard.compact.block_ids(&path);
            lent.push(Lent { backing: pool.backing.clone(), lists, pin: Pin(*id, last) });
        }
        lent
    }

    /// Whether the pin's pool is still there. A clear closes it.
    pub fn is_open(&self, Pin(pool, _): &Pin) -> bool {
        self.pools.contains_key(pool)
    }

    pub fn unpin(&mut self, Pin(pool, block): Pin) {
        self.pools.get_mut(&pool).into_iter().for_each(|pool| pool.tree.unpin(block));
    }

    /// Whether a kept block ends in this key.
    pub fn has(&self, shard: &Shard, key: Key) -> bool {
        self.pool(shard).is_some_and(|pool| pool.tree.ending_in(key).is_some())
    }

    /// The keys of the kept prefix that ends in this one.
    pub fn chain_to(&self, shard: &Shard, key: Key) -> Option<Chain> {
        let tree = &self.pool(shard)?.tree;
        tree.chain_to(tree.ending_in(key)?)
    }

    pub fn usage(&self, now: Instant) -> Usage {
        Usage {
            bytes: self.bytes(),
            limit: self.limit,
            blocks: self.pools.values().map(|pool| pool.tree.blocks).sum(),
            spare: self.pools.values().map(|pool| pool.tree.spare).sum(),
            oldest: self.age_of_oldest(now, &Standing::ALL),
        }
    }

    pub(super) fn age_of_oldest(&self, now: Instant, standings: &[Standing]) -> Duration {
        let trees = self.pools.values().map(|pool| &pool.tree);
        let oldest = trees.flat_map(|tree| {
            standings.iter().filter_map(|standing| tree.leaves(*standing, Stamp::EARLIEST).next())
        });
        let used = oldest.map(|(worth, _)| worth.used).min();
        used.map(|used| self.stamp(now).since(used)).unwrap_or_default()
    }
}
