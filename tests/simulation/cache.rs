//! A producer's cache, around the shipped store: blocks are kept while their engine evicts them, and
//! are fetched while the cache evicts them.
//!
//! Memory that the store gives back or hands out again is poisoned at once, so the consumers' checks
//! see any block that is read after its time.

use std::{cell::RefCell, collections::BTreeMap, ops::Range, rc::Rc, sync::Arc, time::Instant};

use bytes::Bytes;
use kvferry::{
    cache::{Backing, Lent, Pin, Reservation, Shard, Store, Wish, Worth},
    handoff::{Device, LeaseId, Open, Reason, SessionId},
    layout::{Blocks, Run, Tokens},
    reuse::{Chain, Prefix},
    session::{Source, Support, producer::Grant},
};

use crate::{
    pool::Prompt,
    reuse::{shape, token_ids},
    world::{Weather, World},
};

const POISON: u8 = 0xde;
/// Some blocks share a page, and some lie across two.
const PAGE: u64 = 96;

#[derive(Clone)]
pub struct Memory {
    bytes: Rc<RefCell<Vec<u8>>>,
    source: Arc<Source>,
}

impl Backing for Memory {
    fn discard(&self, range: Range<u64>) {
        self.bytes.borrow_mut()[range.start as usize..range.end as usize].fill(POISON);
    }
}

pub struct Cache {
    pub store: Store<Memory>,
    limit: u64,
    loans: BTreeMap<LeaseId, (Memory, Blocks, Pin)>,
}

impl Cache {
    pub fn new(limit: u64, began: Instant) -> Self {
        Self { store: Store::new(limit, PAGE, began), limit, loans: BTreeMap::new() }
    }

    pub fn has_lent(&self, lease: LeaseId) -> bool {
        self.loans.contains_key(&lease)
    }

    pub fn gather(&self, grant: &Grant, range: Range<u64>) -> Vec<u8> {
        let (memory, blocks, _) = &self.loans[&grant.lease];
        let bytes = memory.bytes.borrow();
        let stretches = |run: Run| {
            (0..run.count)
                .map(move |at| (run.offset + at * run.stride) as usize)
                .map(move |at| at..at + run.bytes as usize)
        };
        let runs = grant.plan.runs(blocks, range).unwrap();
        runs.into_iter().flat_map(stretches).flat_map(|range| bytes[range].to_vec()).collect()
    }

    pub fn recall(&mut self, lease: LeaseId) {
        let (.., pin) = self.loans.remove(&lease).unwrap();
        self.store.unpin(pin);
    }

    pub fn check_idle(&self) {
        assert!(self.loans.is_empty(), "a kept prefix is still pinned");
    }
}

fn open(shard: &Shard, bytes: u64) -> Option<Memory> {
    let source = Source {
        rank: 0,
        attachment: 1,
        identity: shard.identity(),
        whole_identity: None,
        layout: shard.shape.layout().clone(),
        encoded_layout: Bytes::new(),
        device: Device::Host,
        support: Support::default(),
    };
    Some(Memory {
        bytes: Rc::new(RefCell::new(vec![POISON; bytes as usize])),
        source: Arc::new(source),
    })
}

impl World {
    /// Plans that a rank's share is kept, about when it is evicted and fetched.
    pub fn plan_keeping(&mut self, at: usize, rank: u32, prompt: Prompt, fetched: u64) {
        let time = fetched - self.clock.draw(0..50);
        let pool = shape(&self.producers[at].pools[&rank]);
        for shard in [Shard::of_attention(&pool), Shard::of_ends(&pool)].into_iter().flatten() {
            let shard = Arc::new(shard);
            self.at_producer(time, at, move |world| world.begin_keeping(at, rank, prompt, shard));
        }
        if self.weather == Weather::Hostile && self.clock.chance(60) {
            let time = fetched + self.clock.draw(0..60);
            self.at_producer(time, at, move |world| world.clear_cache(at));
        }
    }

    fn begin_keeping(&mut self, at: usize, rank: u32, prompt: Prompt, shard: Arc<Shard>) {
        let (now, producer) = (self.clock.instant(self.clock.now), &mut self.producers[at]);
        let (pool, shelf, cache) =
            (&producer.pools[&rank], &producer.shelves[&rank], &mut producer.cache);
        let chain = shape(pool).chain(&token_ids(prompt));
        let keys = &chain.keys()[if shard.shape.has_ends() { chain.keys().len() - 1 } else { 0 }..];
        let found = shelf.index.to_keep(&shard.shape, keys, |block| shelf.generation(block));
        let Some((prefix, blocks)) = found else { return };
        let worth = Worth::sole(cache.store.stamp(now));
        let places = [shard.place(&shape(pool), rank, pool.num_ranks())];
        let wish =
            Wish { shard: &shard, places: &places, parent: None, keys, worth, displaces: worth };
        let wish = wish.part(0, blocks);
        let evicted = cache.store.counts.evicted;
        let reserved = cache.store.reserve(now, wish, |bytes| open(&shard, bytes));
        assert!(cache.store.bytes() <= cache.limit, "the cache is over its size");
        if cache.store.counts.evicted > evicted {
            let is_read = !cache.loans.is_empty();
            self.clock.note(if is_read {
                "cache: pinned against an eviction"
            } else {
                "cache: evicted"
            });
        }
        let Ok(reserved) = reserved else { return };
        for run in reserved.blocks.iter().map(|block| shard.compact.run(*block)) {
            reserved.backing.discard(run.offset..run.offset + run.bytes);
        }
        let time = self.clock.now + self.clock.draw(0..20);
        self.clock.at_sidecar(time, producer.id, move |world| {
            world.finish_keeping(at, rank, &shard, &prefix, reserved);
        });
    }

    /// Copies whatever the blocks hold by now, and then takes the second look.
    fn finish_keeping(
        &mut self,
        at: usize,
        rank: u32,
        shard: &Shard,
        prefix: &Prefix,
        reserved: Reservation<Memory>,
    ) {
        let producer = &mut self.producers[at];
        let (pool, shelf) = (&producer.pools[&rank], &producer.shelves[&rank]);
        let ids: Vec<_> = prefix.block_ids().concat().iter().map(|id| id.0).collect();
        let blocks = Blocks::new(&pool.layout, prefix.block_ids(), prefix.tokens, prefix.tokens);
        let (blocks, count) = (blocks.unwrap(), reserved.blocks.len());
        let bytes =
            pool.gather(&shard.compact.gather(&pool.layout, &blocks, count as u32).unwrap(), &ids);
        for (block, bytes) in reserved.blocks.iter().zip(bytes.chunks(shard.compact.bytes as usize))
        {
            let start = shard.compact.run(*block).offset as usize;
            reserved.backing.bytes.borrow_mut()[start..][..bytes.len()].copy_from_slice(bytes);
        }
        let unit = shard.tokens;
        let tokens = |at: u32| Tokens(at * unit)..Tokens((at + 1) * unit);
        let is_intact = |at: &u32| prefix.is_intact(tokens(*at), |block| shelf.generation(block));
        let intact = (0..count as u32).take_while(is_intact).count();
        let what = if shard.shape.has_ends() { "end point" } else { "cache" };
        let how = if intact < count { "caught by the second look" } else { "kept" };
        self.clock.note(format!("{what}: {how}"));
        producer.cache.store.commit(reserved, intact);
    }

    fn clear_cache(&mut self, at: usize) {
        if !self.producers[at].cache.loans.is_empty() {
            self.clock.note("cache: cleared under a fetch");
        }
        self.drive_producer(at, |producer, now| {
            producer.cache.store.clear(now, None);
            producer.machine.withdraw(now, "cleared", |id| producer.cache.has_lent(id));
        });
        self.producers[at].cache.check_idle();
    }

    /// The prefix is pinned at once, and its session hears of that a while later.
    pub fn find_kept(&mut self, at: usize, session: SessionId, open: Open, chain: Arc<Chain>) {
        let (now, tokens, producer) =
            (self.clock.instant(self.clock.now), open.num_tokens, &mut self.producers[at]);
        let lent = producer.cache.store.lend(&open.key.engine, &chain, tokens, Some(now));
        let time = self.clock.now + self.clock.draw(0..4);
        self.clock.at_sidecar(time, producer.id, move |world| {
            world.drive_producer(at, |producer, now| {
                let cache = &mut producer.cache;
                if lent.is_empty() || !lent.iter().all(|one| cache.store.is_open(&one.pin)) {
                    lent.into_iter().for_each(|one| cache.store.unpin(one.pin));
                    let failure = Reason::Evicted.because("it is no longer kept");
                    return producer.machine.found(now, session, Err(failure));
                }
                let enter = |(number, Lent { backing, lists, pin }): (u64, Lent<Memory>)| {
                    let (id, source) =
                        (LeaseId(2 << 32 | session.0 << 8 | number), backing.source.clone());
                    let blocks = Blocks::new(&source.layout, lists, tokens, tokens).unwrap();
                    cache.loans.insert(id, (backing, blocks, pin));
                    (id, source)
                };
                producer.machine.found(now, session, Ok((0..).zip(lent).map(enter).collect()));
            });
        });
    }
}
