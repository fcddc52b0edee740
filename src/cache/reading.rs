//! What a store says of its prefixes, and how it lends them to fetches.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    pool::{Backing, Pool, PoolId},
    shard::Shard,
    store::Store,
    worth::{Stamp, Standing, Worth},
};
use crate::{
    handoff::EngineId,
    layout::{BlockId, Tokens},
    reuse::{Chain, Holding, Key, MAX_ENDS},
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

impl<B: Backing> Pool<B> {
    /// How much of a chain it has, and its end points there, as in [`Holding`].
    fn reach(&self, chain: &Chain) -> Option<(Tokens, Vec<Tokens>)> {
        let shape = &self.shard.shape;
        if !shape.has_ends() {
            return Some((shape.layout().untouched(self.tree.find(chain)?.0), Vec::new()));
        }
        let ends = chain.backwards(1).filter(|(_, key)| self.tree.ending_in(*key).is_some());
        let ends: Vec<_> = ends.take(MAX_ENDS).map(|(tokens, _)| tokens).collect();
        Some((*ends.first()?, ends))
    }

    /// The kept blocks that a fetch of a chain's first `tokens` reads.
    fn path(&self, chain: &Chain, tokens: Tokens) -> Option<Vec<BlockId>> {
        let shape = &self.shard.shape;
        if shape.has_ends() {
            return Some(vec![self.tree.ending_in(chain.key_at(tokens)?)?]);
        }
        let (found, last) = self.tree.find(chain)?;
        let mut path = (shape.layout().untouched(found) >= tokens).then(|| self.tree.path(last))?;
        let blocks = tokens.0.div_ceil(shape.unit()) as usize;
        path.truncate(blocks);
        // The chain of an end point that is handed on has its key in other places.
        Some(path).filter(|path| path.len() == blocks)
    }
}

impl<B: Backing> Store<B> {
    /// How much of a chain is kept, for each rank of each holder.
    pub fn holdings(&self, chain: &Chain) -> Vec<Holding> {
        let mut longest = BTreeMap::<_, (Tokens, Vec<Tokens>)>::new();
        for pool in self.pools.values() {
            let Some(reach) = pool.reach(chain) else { continue };
            for place in &pool.places {
                let most = longest.entry(place).or_default();
                if reach.0 > most.0 {
                    most.clone_from(&reach);
                }
            }
        }
        let mut alike = BTreeMap::<_, Vec<u32>>::new();
        for (place, reach) in longest {
            alike.entry((&place.holder, place.num_ranks, reach)).or_default().push(place.rank);
        }
        let holding = |((holder, num_ranks, (tokens, ends)), ranks): ((&EngineId, _, _), _)| {
            Holding { engine: holder.clone(), num_ranks, ranks, tokens, ends }
        };
        alike.into_iter().map(holding).collect()
    }

    pub fn has_ends(&self) -> bool {
        self.pools.values().any(|pool| pool.shard.shape.has_ends())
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
            let is_held = pool.places.iter().any(|place| place.holder == *holder);
            let path = is_held.then(|| pool.path(chain, tokens)).flatten().unwrap_or_default();
            let Some(&last) = path.last() else { continue };
            pool.tree.pin(last);
            if let Some(used) = used {
                // Whoever fetches it will keep it too, so a spare block stays spare.
                pool.tree.touch(last, Worth { standing: Standing::HandedOn, used });
                self.counts.hit += path.len() as u64;
            }
            let lists = pool.shard.lists(&path, tokens);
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
        shard.chain(tree.keys_to(tree.ending_in(key)?))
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
