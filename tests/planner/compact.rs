//! A pool that has been copied into the cache's compact form must serve any other as the pool would.

use kvferry::{
    cache::Shard,
    handoff::IdentityId,
    layout::{BlockId, zip},
    reuse::Shape,
    wire,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    NamesItsSeed,
    engine::{Engine, Model, Rank, UNWRITTEN},
    load, on_the_host,
};

/// The most tokens in a unit that is tried.
const LONGEST: u32 = 768;

fn shard(rank: &Rank) -> Option<Shard> {
    Shard::of_attention(
        &Shape::new(IdentityId([0; 32]), rank.layout()).ok().filter(|shape| !shape.has_ends())?,
    )
}

/// Keeps a rank's first tokens in scattered units.
fn keep(rank: &Rank, shard: &Shard, tokens: u32, rng: &mut StdRng) -> Rank {
    let (layout, count) = (rank.layout(), tokens.div_ceil(shard.shape.unit()));
    let mut units: Vec<_> = (0..count + 2).map(BlockId).collect();
    units.shuffle(rng);
    units.truncate(count as usize);
    let blocks = rank.blocks(&layout, count * shard.shape.unit());
    let from = shard.compact.gather(&layout, &blocks, count).unwrap();
    let to: Vec<_> = units.iter().map(|unit| shard.compact.run(*unit)).collect();
    let mut regions = vec![vec![UNWRITTEN; (u64::from(count + 2) * shard.compact.stride) as usize]];
    on_the_host(&rank.regions, &mut regions, &zip(&from, &to));
    let ids = |list: Vec<BlockId>| list.into_iter().map(|id| id.0).collect();
    let lists = shard.compact.block_ids(&units).into_iter().map(ids).collect();
    rank.moved((&**shard.shape.layout()).into(), lists, regions)
}

#[test]
fn kept_blocks_of_any_layout_move_to_any_other() {
    let (mut tried, mut with_unequal_blocks) = (0, 0);
    for seed in 0..500 {
        let (_named, rng) = (NamesItsSeed(seed), &mut StdRng::seed_from_u64(seed));
        let (model, tokens) = (Model::draw(rng), rng.random_range(1..=200));
        let mut engine = Engine::draw(&model, tokens + LONGEST, rng);
        let fits = |shard: &Shard| shard.shape.unit() <= LONGEST;
        let shards: Option<Vec<_>> =
            engine.ranks.iter().map(|rank| shard(rank).filter(fits)).collect();
        let Some(shards) = shards else { continue };
        engine.prefill(tokens);
        let kept =
            engine.ranks.iter().zip(&shards).map(|(rank, shard)| keep(rank, shard, tokens, rng));
        let kept = Engine { ranks: kept.collect() };
        for mut rank in Engine::draw(&model, tokens, rng).ranks {
            load(&kept, &mut rank, (tokens, 0), 1.0, rng, &on_the_host);
            assert!(rank.regions == rank.after_load(&engine, tokens, 0));
        }
        // A peer that is handed a shard must make the same pool of it.
        for shard in &shards {
            let layout = wire::layout((&**shard.shape.layout()).into()).unwrap();
            let again =
                Shard::of_attention(&Shape::new(shard.identity(), layout.into()).unwrap()).unwrap();
            assert_eq!(again.id, shard.id);
        }
        tried += 1;
        let groups = shards[0].shape.layout().groups();
        with_unequal_blocks +=
            u32::from(groups.iter().any(|group| group.span() != groups[0].span()));
    }
    assert!(tried > 200 && with_unequal_blocks > 10, "{tried} {with_unequal_blocks}");
}
