//! The index of shared prefixes, against an oracle that compares the tokens themselves.

use std::sync::Arc;

use bytes::Bytes;
use kvferry::{
    client::{Dense, Order},
    handoff::Identity,
    layout::{BlockId, Tokens},
    reuse::{Census, Chain, Generation, Index, Prefix, Prompt, Shape, ShareError, Shared, Sharer},
    wire,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const BLOCKS: u32 = 400;
const BLOCK_SIZES: [u32; 8] = [1, 3, 4, 8, 16, 24, 32, 48];

fn shape(model: &str, block_tokens: u32) -> Shape {
    let dense = Dense {
        layers: 1,
        heads: 1,
        block_tokens,
        cell_bytes: 8,
        num_blocks: BLOCKS,
        order: Order::Lbhnc,
        tp_size: 1,
    };
    let identity = Identity::new(model.into(), Default::default()).unwrap();
    Shape::new(identity.id(), Arc::new(wire::layout(dense.describe(0, "raw")).unwrap())).unwrap()
}

fn prompt(tokens: &[u64], context: &'static [u8]) -> Prompt {
    let ids = tokens.iter().copied().flat_map(u64::to_le_bytes).collect();
    Prompt::new(ids, Bytes::from_static(context)).unwrap()
}

fn fresh(ids: std::ops::Range<u32>) -> Vec<Shared> {
    ids.map(|id| (BlockId(id), Generation(0))).collect()
}

/// One rank's index, with what feeds it and what counts it.
struct Shelf {
    sharer: Sharer,
    index: Index,
    census: Census,
}

impl Shelf {
    fn new(shape: Shape) -> Self {
        Self { index: Index::new(&shape), census: Census::new(&shape), sharer: Sharer::new(shape) }
    }

    fn share(
        &mut self,
        request: Option<&str>,
        first: Tokens,
        prompt: Prompt,
        lists: &[Vec<Shared>],
    ) -> Result<(), ShareError> {
        let share = self.sharer.hash(request, first, prompt, lists)?;
        self.census.record(&share);
        self.index.insert(share, |_| Generation(0));
        Ok(())
    }
}

fn find(shelf: &Shelf, asker: &Shape, tokens: &[u64], context: &'static [u8]) -> Prefix {
    longest_of(shelf, &asker.chain(&prompt(tokens, context)), |_| Generation(0))
}

fn longest_of(shelf: &Shelf, chain: &Chain, now: impl Fn(BlockId) -> Generation) -> Prefix {
    shelf.index.find_whole(chain, shelf.index.reach(chain, &now).tokens, now).unwrap()
}

/// The longest prefix that ends where both sides have a key.
fn on_both_grains(tokens: usize, ours: u32, theirs: u32) -> u32 {
    let grain = |block: u32| 1 << block.trailing_zeros().min(4);
    tokens as u32 - tokens as u32 % u32::max(grain(ours), grain(theirs))
}

#[test]
fn a_match_is_the_longest_prefix_that_is_shared_and_not_evicted() {
    for seed in 0..400 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let ours = *BLOCK_SIZES.choose(rng).unwrap();
        let theirs = *BLOCK_SIZES.choose(rng).unwrap();
        let span = ours as usize;
        let mut shelf = Shelf::new(shape("model", ours));
        let mut generations = [0; BLOCKS as usize];
        // For each block, all the tokens up to its end.
        let mut contents = vec![Vec::new(); BLOCKS as usize];
        let mut chat: Vec<u64> = (0..100).collect();
        let mut next_block = 0;
        // Each turn edits the chat somewhere, and is computed afresh.
        for turn in 1..=3 {
            chat[rng.random_range(0..100)] = 1000 * turn;
            let ids = next_block..next_block + 100 / ours;
            next_block = ids.end;
            for (place, id) in ids.clone().enumerate() {
                contents[id as usize] = chat[..(place + 1) * span].to_vec();
            }
            shelf.share(None, Tokens(0), prompt(&chat, b""), &[fresh(ids)]).unwrap();
        }
        for _ in 0..rng.random_range(0..4) {
            let id = rng.random_range(0..next_block) as usize;
            generations[id] += 1;
            contents[id].clear();
        }
        if rng.random() {
            chat[rng.random_range(0..100)] = 9999;
        }

        let mut longest = 0;
        while longest % span == 0 {
            let holders = contents.iter().filter(|held| held.len() == longest + span);
            let common =
                |held: &Vec<u64>| held.iter().zip(&chat).take_while(|(a, b)| a == b).count();
            match holders.map(common).max().filter(|common| *common > longest) {
                Some(common) => longest = common,
                None => break,
            }
        }
        let chain = shape("model", theirs).chain(&prompt(&chat, b""));
        let prefix = longest_of(&shelf, &chain, |block| Generation(generations[block.0 as usize]));
        assert_eq!(prefix.tokens.0, on_both_grains(longest, ours, theirs), "seed {seed}");
        for (place, id) in prefix.block_ids()[0].iter().enumerate() {
            let end = ((place + 1) * span).min(prefix.tokens.0 as usize);
            assert_eq!(contents[id.0 as usize].len(), (place + 1) * span, "seed {seed}");
            assert_eq!(contents[id.0 as usize][..end], chat[..end], "seed {seed}");
        }
    }
}

#[test]
fn another_model_or_context_matches_nothing() {
    let tokens: Vec<u64> = (0..64).collect();
    let ours = shape("model", 16);
    let mut shelf = Shelf::new(ours.clone());
    shelf.share(None, Tokens(0), prompt(&tokens, b"salt"), &[fresh(0..4)]).unwrap();
    assert_eq!(find(&shelf, &ours, &tokens, b"salt").tokens, Tokens(64));
    assert_eq!(find(&shelf, &ours, &tokens, b"").tokens, Tokens(0));
    assert_eq!(find(&shelf, &shape("models", 16), &tokens, b"alt").tokens, Tokens(0));
}

#[test]
fn a_share_continues_only_its_own_request_from_where_that_stopped() {
    let tokens: Vec<u64> = (0..96).collect();
    let ours = shape("model", 24);
    let mut shelf = Shelf::new(ours.clone());
    let mut share = |request, first: u32, end: u32| {
        let part = prompt(&tokens[first as usize..end as usize], b"");
        let shared = shelf.share(Some(request), Tokens(first), part, &[fresh(first / 24..4)]);
        (shared.is_ok(), find(&shelf, &ours, &tokens, b"").tokens.0)
    };
    assert_eq!(share("a", 0, 30), (true, 24));
    assert_eq!(share("b", 24, 48), (false, 24));
    assert_eq!(share("a", 24, 48), (true, 48));
    assert_eq!(share("a", 72, 96), (false, 48));
}

#[test]
fn the_pool_bounds_the_index_however_many_prompts_pass_through_it() {
    let ours = shape("model", 16);
    let mut shelf = Shelf::new(ours.clone());
    let tokens = |number: u64| Vec::from_iter((0..64).map(|token| number << 8 | token));
    for number in 0..100 {
        shelf.share(None, Tokens(0), prompt(&tokens(number), b""), &[fresh(0..4)]).unwrap();
    }
    assert_eq!(shelf.census.live_blocks(|_| Generation(0)), 4);
    assert_eq!(shelf.census.live_blocks(|block| Generation((block.0 == 2).into())), 3);
    assert_eq!(find(&shelf, &ours, &tokens(98), b"").tokens, Tokens(0));
    assert_eq!(find(&shelf, &ours, &tokens(99), b"").tokens, Tokens(64));
    assert!(shelf.share(None, Tokens(0), prompt(&tokens(0), b""), &[fresh(398..402)]).is_err());
}
