//! All of a node's pools, within one size, and what enters and leaves them.
//!
//! Blocks enter in two steps. They are reserved, which makes room, and they are committed once their
//! bytes are in place. Nobody can find them in between.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{
    pool::{Backing, Pool, PoolId},
    shard::{Place, Shard, ShardId},
    worth::{Stamp, Worth},
};
use crate::{handoff::IdentityId, layout::BlockId, reuse::Key};

/// The shards that one node keeps at once.
pub const MAX_POOLS: usize = 256;
/// The identities whose clears are told apart. An older clear then counts as one of everything.
const MAX_CLEARS: usize = 256;
/// A pool reuses its own oldest block, which saves the kernel's work, if that is younger than the
/// node's oldest by at most this part of its age.
const NEARLY_AS_OLD: u32 = 32;

/// What has become of blocks, since the sidecar began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Copied from this node's engines.
    pub kept: u64,
    /// Fetched from other sidecars, to be kept here.
    pub received: u64,
    /// Lent to fetches.
    pub hit: u64,
    pub handed_on: u64,
    /// Dropped for room, though no other sidecar is known to keep them.
    pub evicted: u64,
    /// Dropped for room, since another sidecar keeps them.
    pub let_go: u64,
    /// Shared, and gone from their engine before they could be kept.
    pub missed: u64,
    pub cleared: u64,
}

/// Whole blocks that should be kept.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub shard: &'a Arc<Shard>,
    pub places: &'a [Place],
    /// The key of the tokens before them.
    pub parent: Option<Key>,
    pub keys: &'a [Key],
    pub worth: Worth,
    /// Nothing that is worth more makes way for them.
    pub displaces: Worth,
}

impl<'a> Wish<'a> {
    pub fn blocks(&self) -> usize {
        self.keys.len() / self.shard.keys_per_block()
    }

    /// The last key of each block.
    pub fn ends(&self) -> impl Iterator<Item = Key> + use<'a> {
        self.keys.chunks_exact(self.shard.keys_per_block()).filter_map(<[Key]>::last).copied()
    }

    /// The same for `count` of its blocks, from the one at `first` on.
    pub fn part(&self, first: usize, count: usize) -> Self {
        let keys_per_block = self.shard.keys_per_block();
        let (before, rest) = self.keys.split_at(first * keys_per_block);
        let keys = &rest[..count.saturating_mul(keys_per_block).min(rest.len())];
        Self { parent: before.last().copied().or(self.parent), keys, ..*self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The tokens before them are not kept.
    NoParent,
    NoRoom,
    /// The cache has been cleared since they were used.
    Cleared,
}

/// Blocks to be filled. It must be committed, even if none of them was.
#[must_use]
pub struct Reservation<B> {
    pub backing: B,
    /// They are for the wish's first blocks.
    pub blocks: Vec<BlockId>,
    /// How many of the first ones have no memory yet.
    pub fresh: usize,
    pool: PoolId,
    parent: Option<BlockId>,
    keys: Vec<Key>,
    worth: Worth,
}

/// What has left the cache.
#[derive(Clone, Copy)]
pub enum Dropped {
    /// It is named by its last key.
    Block(ShardId, Key),
    All(ShardId),
}

pub struct Store<B> {
    pub(super) limit: u64,
    page: u64,
    began: Instant,
    pub(super) pools: BTreeMap<PoolId, Pool<B>>,
    by_shard: BTreeMap<ShardId, PoolId>,
    last_pool: u64,
    cleared: Stamp,
    clears: BTreeMap<IdentityId, Stamp>,
    /// Whether it has had to drop a block that nobody else keeps.
    pub(super) is_full: bool,
    pub counts: Counts,
    /// The driver takes these after each call.
    pub dropped: Vec<Dropped>,
}

impl<B: Backing> Store<B> {
    /// `page` is the size of the machine's pages.
    pub fn new(limit: u64, page: u64, now: Instant) -> Self {
        Self {
            limit,
            page,
            began: now,
            pools: BTreeMap::new(),
            by_shard: BTreeMap::new(),
            last_pool: 0,
            cleared: Stamp::EARLIEST,
            clears: BTreeMap::new(),
            is_full: false,
            counts: Counts::default(),
            dropped: Vec::new(),
        }
    }

    pub fn stamp(&self, time: Instant) -> Stamp {
        Stamp::new(self.began, time)
    }

    pub fn bytes(&self) -> u64 {
        self.pools.values().map(|pool| pool.bytes).sum()
    }

    /// How many of a wish's first blocks are kept.
    pub fn reach(&self, wish: Wish) -> usize {
        let reach = self.pool(wish.shard).and_then(|pool| pool.tree.reach(wish.keys));
        reach.map_or(0, |(blocks, _)| blocks)
    }

    /// Counts as a use of as much of a wish as is kept already, and returns how many blocks that is.
    pub fn renew(&mut self, wish: Wish) -> Result<usize, Refusal> {
        let parent = self.parent(wish)?;
        let Some(pool) = self.pool_mut(wish.shard) else { return Ok(0) };
        let reach = pool.tree.reach(wish.keys);
        if let Some(last) = reach.map(|(_, last)| last).or(parent) {
            pool.tree.touch(last, wish.worth);
            pool.stand_in_for(wish.places);
        }
        Ok(reach.map_or(0, |(blocks, _)| blocks))
    }

    /// Makes room for as much of a wish as it can. `open` maps so many bytes for a new pool.
    pub fn reserve(
        &mut self,
        now: Instant,
        wish: Wish,
        open: impl FnOnce(u64) -> Option<B>,
    ) -> Result<Reservation<B>, Refusal> {
        let parent = self.parent(wish)?;
        let id = self.open(wish.shard, open).ok_or(Refusal::NoRoom)?;
        let pool = self.pools.get_mut(&id).ok_or(Refusal::NoRoom)?;
        pool.stand_in_for(wish.places);
        parent.into_iter().for_each(|parent| pool.tree.pin(parent));
        let backing = pool.backing.clone();
        let (mut blocks, mut reused) = (Vec::new(), Vec::new());
        while blocks.len() + reused.len() < wish.blocks()
            && let Some((block, is_fresh)) = self.take(self.stamp(now), id, wish.displaces)
        {
            if is_fresh { &mut blocks } else { &mut reused }.push(block);
        }
        let fresh = blocks.len();
        blocks.extend(reused);
        let keys = wish.part(0, blocks.len()).keys.to_vec();
        let reserved =
            Reservation { backing, blocks, fresh, pool: id, parent, keys, worth: wish.worth };
        if reserved.blocks.is_empty() {
            self.commit(reserved, 0);
            return Err(Refusal::NoRoom);
        }
        Ok(reserved)
    }

    /// The kept blocks that come before a reservation's.
    pub fn path_to(&self, reserved: &Reservation<B>) -> Option<Vec<BlockId>> {
        let tree = &self.pools.get(&reserved.pool)?.tree;
        Some(reserved.parent.map(|parent| tree.path(parent)).unwrap_or_default())
    }

    /// Keeps the first `filled` blocks and frees the rest. Returns how many were not here yet.
    pub fn commit(&mut self, reserved: Reservation<B>, filled: usize) -> u64 {
        let Reservation { pool: id, mut parent, blocks, keys, worth, .. } = reserved;
        let Some(pool) = self.pools.get_mut(&id) else { return 0 };
        parent.into_iter().for_each(|parent| pool.tree.unpin(parent));
        let mut keys = keys.chunks_exact(pool.shard.keys_per_block()).take(filled);
        let mut added = 0;
        for block in blocks {
            let next =
                keys.next().and_then(|keys| Some((keys, pool.tree.ending_in(*keys.last()?))));
            match next {
                Some((keys, None)) => {
                    pool.tree.insert(block, parent.replace(block), keys, worth);
                    added += 1;
                }
                Some((_, Some(earlier))) => {
                    pool.tree.touch(*parent.insert(earlier), worth);
                    pool.give_back(block);
                }
                None => pool.give_back(block),
            }
        }
        self.close_if_empty(id);
        added
    }

    /// Forgets all that is kept of one identity, or of all, and refuses whatever was used before now.
    pub fn clear(&mut self, now: Instant, identity: Option<IdentityId>) {
        let now = self.stamp(now);
        match identity {
            Some(identity) => drop(self.clears.insert(identity, now)),
            None => self.cleared = now,
        }
        if self.clears.len() > MAX_CLEARS {
            self.cleared = self.clears.values().copied().min().unwrap_or(now).max(self.cleared);
        }
        self.clears.retain(|_, when| *when > self.cleared);
        let is_cleared = |shard: &Shard| identity.is_none_or(|one| one == shard.identity());
        let cleared = self.pools.iter().filter(|(_, pool)| is_cleared(&pool.shard));
        for id in cleared.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.counts.cleared += self.close(id);
            self.is_full = false;
        }
    }

    pub(super) fn pool(&self, shard: &Shard) -> Option<&Pool<B>> {
        self.pools.get(self.by_shard.get(&shard.id)?)
    }

    pub(super) fn pool_mut(&mut self, shard: &Shard) -> Option<&mut Pool<B>> {
        self.pools.get_mut(self.by_shard.get(&shard.id)?)
    }

    /// The block that a wish continues, if it is to be had at all.
    fn parent(&self, wish: Wish) -> Result<Option<BlockId>, Refusal> {
        let cleared = self.clears.get(&wish.shard.identity()).copied().unwrap_or(self.cleared);
        if wish.worth.used <= cleared {
            return Err(Refusal::Cleared);
        }
        let block = |key| self.pool(wish.shard)?.tree.ending_in(key);
        wish.parent.map(|key| block(key).ok_or(Refusal::NoParent)).transpose()
    }

    fn open(&mut self, shard: &Arc<Shard>, open: impl FnOnce(u64) -> Option<B>) -> Option<PoolId> {
        if let Some(id) = self.by_shard.get(&shard.id) {
            return Some(*id);
        }
        let capacity = Pool::<B>::capacity(shard, self.limit);
        if capacity == 0 {
            return None;
        }
        if self.pools.len() >= MAX_POOLS {
            self.drop_stalest_pool()?;
        }
        let backing =
            open((u64::from(capacity) * shard.compact.stride).next_multiple_of(self.page))?;
        self.last_pool += 1;
        let id = PoolId(self.last_pool);
        self.pools.insert(id, Pool::new(shard.clone(), backing, capacity, self.page));
        self.by_shard.insert(shard.id, id);
        Some(id)
    }

    /// Each change of weights leaves pools behind, and in a large cache those must not shut out the
    /// next weights' pools.
    fn drop_stalest_pool(&mut self) -> Option<()> {
        let last_use = |(id, pool): (&PoolId, &Pool<B>)| Some((pool.tree.last_use()?, *id));
        let (_, id) = self.pools.iter().filter_map(last_use).min()?;
        self.counts.evicted += self.close(id);
        Some(())
    }

    /// Finds one block for a pool, and says whether it has no memory yet.
    fn take(&mut self, now: Stamp, id: PoolId, displaces: Worth) -> Option<(BlockId, bool)> {
        loop {
            let cost = self.pools.get(&id)?.cost_of_next();
            if cost.is_some_and(|cost| self.bytes() + cost <= self.limit) {
                return Some((self.pools.get_mut(&id)?.take()?, true));
            }
            let victim = |(id, pool): (&PoolId, &Pool<B>)| {
                let (worth, block) = pool.tree.victim().filter(|(worth, _)| *worth <= displaces)?;
                Some((worth, *id, block))
            };
            let own = self.pools.get_key_value(&id).and_then(victim);
            let least = cost.and_then(|_| self.pools.iter().filter_map(victim).min()).or(own)?;
            let is_nearly_least = |(worth, ..): &(Worth, _, _)| {
                worth.standing == least.0.standing
                    && worth.used.since(least.0.used) <= now.since(least.0.used) / NEARLY_AS_OLD
            };
            let (worth, from, block) = own.filter(is_nearly_least).unwrap_or(least);
            let pool = self.pools.get_mut(&from)?;
            let key = pool.tree.remove(block);
            self.dropped.push(Dropped::Block(pool.shard.id, key));
            self.is_full |= worth.is_sole();
            *if worth.is_sole() { &mut self.counts.evicted } else { &mut self.counts.let_go } += 1;
            if from == id {
                return Some((block, false));
            }
            pool.give_back(block);
            self.close_if_empty(from);
        }
    }

    fn close_if_empty(&mut self, id: PoolId) {
        if self.pools.get(&id).is_some_and(Pool::is_empty) {
            self.close(id);
        }
    }

    /// Returns how many blocks the pool had.
    fn close(&mut self, id: PoolId) -> u64 {
        let Some(pool) = self.pools.remove(&id) else { return 0 };
        self.by_shard.remove(&pool.shard.id);
        self.dropped.push(Dropped::All(pool.shard.id));
        pool.tree.blocks
    }
}
