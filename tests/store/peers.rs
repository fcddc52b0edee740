//! A peer names both the shard and the keys of what it hands on, and neither need make sense.

use std::{sync::Arc, time::Instant};

use kvferry::{
    cache::{Backing, Bequest, Offered, Stamp, Store, Wish},
    reuse::{Chain, Key},
    wire::{self, pb},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{PAGE, rank};

#[derive(Clone)]
struct Unmapped;

impl Backing for Unmapped {
    fn discard(&self, _: std::ops::Range<u64>) {}
}

fn bequest(rng: &mut StdRng) -> pb::Bequest {
    let rank = rank(0, 16, 8);
    // So few keys come again within a chain, at other depths, and inside blocks.
    let keys = (0..rng.random_range(0..40)).map(|_| Key([rng.random_range(0..12); 16])).collect();
    let chain = Arc::new(Chain::from_keys(*[1, 4, 16].choose(rng).unwrap(), keys).unwrap());
    let prefixes = vec![Offered { chain, age: Default::default(), is_spare: rng.random() }];
    let from = "127.0.0.1:1".parse().unwrap();
    let sound =
        Bequest { from, shard: rank.shard, places: rank.place.into(), prefixes, displaces: true };
    let mut request = pb::Bequest::from(&sound);
    request.prefixes[0].age_us = *[0, 5, u64::MAX].choose(rng).unwrap();
    let group = &mut request.layout.as_mut().unwrap().groups[0];
    let part = &mut group.layers[0].parts[0];
    (group.num_blocks, part.head_stride, part.token_stride) = (1, 0, 0);
    if rng.random_ratio(1, 4) {
        part.bytes = *[0, 3, 1 << 30, 1 << 46, u64::MAX].choose(rng).unwrap();
    }
    let pb::Group { block_tokens, heads, local_heads, dcp_size, tokens_per_cell, .. } = group;
    for number in [block_tokens, heads, local_heads, dcp_size, tokens_per_cell] {
        if rng.random_ratio(1, 6) {
            *number = *[0, 1, 3, 32, 1 << 16, 1 << 20, u32::MAX].choose(rng).unwrap();
        }
    }
    request
}

#[test]
fn no_bequest_breaks_the_store() {
    let (mut refused, mut added) = (0, 0);
    for seed in 0..100 {
        let (rng, now) = (&mut StdRng::seed_from_u64(seed), Instant::now());
        let mut store = Store::new(2 * PAGE, PAGE, now);
        for _ in 0..200 {
            let Ok(Bequest { shard, places, prefixes, .. }) = wire::bequest(bequest(rng)) else {
                refused += 1;
                continue;
            };
            let (chain, worth) = (&prefixes[0].chain, prefixes[0].worth(store.stamp(now)));
            let keys = chain.keys_at(shard.shape.grain()).unwrap_or_default();
            let wish = Wish {
                shard: &shard,
                places: &places,
                parent: None,
                keys: &keys,
                worth,
                displaces: worth,
            };
            let kept = store.renew(wish).unwrap();
            if let Ok(reserved) = store.reserve(now, wish.part(kept, 8), |_| Some(Unmapped)) {
                added += store.commit(reserved, rng.random_range(0..9));
            }
            for holding in store.holdings(chain) {
                let lent = store.lend(&holding.engine, chain, holding.tokens, Some(now));
                lent.into_iter().for_each(|one| store.unpin(one.pin));
            }
            store.let_go(shard.identity(), chain, store.stamp(now), &[]);
            let unhanded: Vec<_> = store.unhanded(now, &shard, Stamp::EARLIEST).take(2).collect();
            unhanded.iter().for_each(|prefix| store.handed_on(&shard, prefix));
            assert!(store.bytes() <= 2 * PAGE, "seed {seed}");
        }
    }
    assert!(refused > 1000 && added > 1000, "{refused} {added}");
}
