//! The cache's store under random work, against an oracle that keeps the tokens of each block.

mod peers;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvferry::{
    cache::{Backing, Lent, Place, Reservation, Shard, Store, Wish, Worth},
    client::{Dense, Order},
    handoff::IdentityId,
    layout::Tokens,
    reuse::{Chain, Holding, Prompt, Shape},
    wire,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const PAGE: u64 = 4096;

/// By block: the whole prefix that ends in it, and its bytes.
type Written = BTreeMap<u32, (Vec<u64>, Range<u64>)>;

#[derive(Clone, Default)]
struct Memory {
    written: Rc<RefCell<Written>>,
    resident: Rc<RefCell<BTreeSet<u64>>>,
}

impl Backing for Memory {
    fn discard(&self, bytes: Range<u64>) {
        assert!(bytes.start.is_multiple_of(PAGE) && bytes.end.is_multiple_of(PAGE));
        self.written
            .borrow_mut()
            .retain(|_, (_, at)| at.end <= bytes.start || at.start >= bytes.end);
        self.resident.borrow_mut().retain(|page| !bytes.contains(&(page * PAGE)));
    }
}

struct Rank {
    shard: Arc<Shard>,
    place: [Place; 1],
}

fn rank(identity: u8, block_tokens: u32, cell_bytes: u32) -> Rank {
    let dense = Dense {
        layers: 1,
        heads: 1,
        block_tokens,
        cell_bytes,
        num_blocks: 1,
        order: Order::Lbhnc,
        tp_size: 1,
    };
    let layout = Arc::new(wire::layout(dense.describe(0, "raw")).unwrap());
    let shard =
        Shard::of_attention(&Shape::new(IdentityId([identity; 32]), layout).unwrap()).unwrap();
    Rank { place: [shard.place(&shard.shape, 0, 1)], shard: Arc::new(shard) }
}

impl Rank {
    fn chain(&self, tokens: &[u64]) -> Chain {
        let ids = tokens.iter().copied().flat_map(u64::to_le_bytes).collect();
        self.shard.shape.chain(&Prompt::new(ids, Bytes::new()).unwrap())
    }
}

struct Node {
    store: Store<Memory>,
    now: Instant,
    memories: Vec<Memory>,
}

impl Node {
    fn new(limit: u64) -> Self {
        let now = Instant::now();
        Self { store: Store::new(limit, PAGE, now), now, memories: Vec::new() }
    }

    /// Reserves and writes the blocks of a prompt that are not kept yet.
    fn begin(&mut self, rank: &Rank, tokens: &[u64]) -> Option<Reservation<Memory>> {
        self.now += Duration::from_millis(1);
        let (chain, worth) = (rank.chain(tokens), Worth::sole(self.store.stamp(self.now)));
        let Rank { shard, place } = rank;
        let wish = Wish {
            shard,
            places: place,
            parent: None,
            keys: chain.keys(),
            worth,
            displaces: worth,
        };
        let kept = self.store.renew(wish).unwrap();
        let open = |_| {
            self.memories.push(Memory::default());
            self.memories.last().cloned()
        };
        let reserved =
            self.store.reserve(self.now, wish.part(kept, wish.blocks() - kept), open).ok()?;
        for (count, block) in (kept + 1..).zip(&reserved.blocks) {
            let (prefix, run) =
                (tokens[..count * shard.shape.unit() as usize].to_vec(), shard.compact.run(*block));
            let bytes = run.offset..run.offset + run.bytes;
            reserved
                .backing
                .resident
                .borrow_mut()
                .extend(bytes.start / PAGE..bytes.end.div_ceil(PAGE));
            reserved.backing.written.borrow_mut().insert(block.0, (prefix, bytes));
        }
        Some(reserved)
    }

    fn keep(&mut self, rank: &Rank, tokens: &[u64]) {
        if let Some(reserved) = self.begin(rank, tokens) {
            self.store.commit(reserved, usize::MAX);
        }
    }

    fn found(&self, rank: &Rank, tokens: &[u64]) -> u32 {
        let holdings = self.store.holdings(&rank.chain(tokens));
        holdings.iter().map(|holding| holding.tokens.0).max().unwrap_or(0)
    }

    /// The memory of the pools that the store, or a reader, still has.
    fn resident(&mut self) -> u64 {
        self.memories.retain(|memory| Rc::strong_count(&memory.resident) > 1);
        self.memories.iter().map(|memory| memory.resident.borrow().len() as u64 * PAGE).sum()
    }
}

fn check(lent: &Lent<Memory>, tokens: &[u64]) {
    let written = lent.backing.written.borrow();
    let mut reach = 0;
    for block in &lent.lists[0] {
        let (prefix, _) = written.get(&block.0).expect("a lent block's memory was given back");
        assert!(prefix.len() > reach, "the blocks are out of order");
        reach = prefix.len().min(tokens.len());
        assert_eq!(prefix[..reach], tokens[..reach]);
    }
    assert_eq!(reach, tokens.len());
}

#[test]
fn what_is_lent_is_right_and_stays_so_and_memory_is_within_the_size() {
    let (mut hits, mut evicted) = (0, 0);
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let draw = |rng: &mut StdRng| {
            let block = *[1, 4, 16, 24, 48].choose(rng).unwrap();
            rank(rng.random_range(0..2), block, *[8, 100, 256, 700].choose(rng).unwrap())
        };
        let ranks: Vec<_> = (0..4).map(|_| draw(rng)).collect();
        let limit = rng.random_range(20_000..600_000);
        let (mut node, mut prompts) = (Node::new(limit), vec![Vec::new()]);
        let (mut filling, mut reading) = (Vec::new(), Vec::new());
        for _ in 0..400 {
            let (rank, mut tokens) =
                (ranks.choose(rng).unwrap(), prompts.choose(rng).unwrap().clone());
            tokens.truncate(rng.random_range(0..400));
            tokens.extend((0..rng.random_range(0..100)).map(|_| rng.random_range(0..3u64)));
            match rng.random_range(0..9) {
                0..3 => filling.extend(node.begin(rank, &tokens)),
                3..6 if !filling.is_empty() => {
                    let reserved = filling.swap_remove(rng.random_range(0..filling.len()));
                    node.store.commit(reserved, *[1, usize::MAX, usize::MAX].choose(rng).unwrap());
                }
                6 => {
                    let (chain, seen) = (rank.chain(&tokens), node.store.stamp(node.now));
                    node.store.let_go(rank.shard.identity(), &chain, seen, &[]);
                }
                _ => {
                    let found = Tokens(node.found(rank, &tokens));
                    let lent = node.store.lend(
                        &rank.place[0].holder,
                        &rank.chain(&tokens),
                        found,
                        Some(node.now),
                    );
                    let is_ours = |holding: &Holding| holding.engine == rank.place[0].holder;
                    assert!(node.store.holdings(&rank.chain(&tokens)).iter().all(is_ours));
                    assert_eq!(lent.is_empty(), found == Tokens(0), "seed {seed}");
                    hits += lent.len();
                    reading.extend(
                        lent.into_iter().map(|one| (one, tokens[..found.0 as usize].to_vec())),
                    );
                }
            }
            prompts.push(tokens);
            reading.iter().for_each(|(lent, tokens)| check(lent, tokens));
            while reading.len() > 2 {
                node.store.unpin(reading.swap_remove(rng.random_range(0..3)).0.pin);
            }
            assert!(
                node.resident() <= node.store.bytes() && node.store.bytes() <= limit,
                "seed {seed}"
            );
        }
        evicted += node.store.counts.evicted;
        // Once nothing is pinned, one prompt can have all of the cache.
        reading.into_iter().for_each(|(lent, _)| node.store.unpin(lent.pin));
        for reserved in filling {
            node.store.commit(reserved, 0);
        }
        let (last, tokens) = (rank(9, 16, 256), vec![0; 4096]);
        node.keep(&last, &tokens);
        assert_eq!(
            u64::from(node.found(&last, &tokens)) / 16,
            limit / (PAGE + 8 + 128),
            "seed {seed}"
        );
    }
    assert!(hits > 1000 && evicted > 10_000, "{hits} {evicted}");
}

fn blocks(names: &[u64]) -> Vec<u64> {
    names.iter().flat_map(|name| [*name; 16]).collect()
}

/// What is left of each prompt, in blocks, once so many new blocks have come into a full cache.
fn left_after(kept: &[&[u64]], let_go: &[u64], used_since: Option<&[u64]>, new: u64) -> Vec<u32> {
    let (rank, mut sizing) = (rank(0, 16, 256), Node::new(1 << 20));
    kept.iter().for_each(|names| sizing.keep(&rank, &blocks(names)));
    let mut node = Node::new(sizing.store.bytes());
    kept.iter().for_each(|names| node.keep(&rank, &blocks(names)));
    let seen = node.store.stamp(node.now);
    used_since.into_iter().for_each(|names| node.keep(&rank, &blocks(names)));
    node.store.let_go(rank.shard.identity(), &rank.chain(&blocks(let_go)), seen, &[]);
    node.keep(&rank, &blocks(&Vec::from_iter(100..100 + new)));
    kept.iter().map(|names| node.found(&rank, &blocks(names)) / 16).collect()
}

#[test]
fn letting_go_spares_the_beginning_that_another_prefix_needs() {
    assert_eq!(left_after(&[&[9, 9], &[1, 2, 3], &[1, 4, 5]], &[1, 4, 5], None, 3), [1, 3, 1]);
}

#[test]
fn letting_go_takes_a_short_tail_along_and_leaves_a_long_one() {
    assert_eq!(left_after(&[&[9, 9], &[1, 2, 3]], &[1, 2], None, 3), [2, 0]);
    assert_eq!(left_after(&[&[9, 9], &[1, 2, 3]], &[1], None, 2), [0, 3]);
}

#[test]
fn what_has_been_used_since_is_not_let_go() {
    assert_eq!(left_after(&[&[9, 9], &[1, 2]], &[1, 2], Some(&[1, 2]), 2), [0, 2]);
}
