//! A pool that has been copied into the cache's compact form must serve any other as the pool would.

use kvferry::{
    cache::Shard,
    handoff::IdentityId,
    layout::{BlockId, Tokens, zip},
    reuse::Shape,
    wire::{self, pb::group::Kind},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    NamesItsSeed,
    engine::{Engine, Model, Rank, UNWRITTEN},
    load, on_the_host,
};

/// The most tokens in a unit that is tried.
const LONGEST: u32 = 768;

/// A rank's attention, and its windows and states.
fn shards(rank: &Rank) -> Option<Vec<Shard>> {
    let shape = Shape::new(IdentityId([0; 32]), rank.layout()).ok()?;
    let all: Vec<_> =
        Shard::of_attention(&shape).into_iter().chain(Shard::of_ends(&shape)).collect();
    all.iter().all(|shard| shard.shape.has_ends() || shard.tokens <= LONGEST).then_some(all)
}

/// Keeps a rank's first tokens in scattered units, or their end point in one.
fn keep(rank: &Rank, shard: &Shard, tokens: u32, rng: &mut StdRng) -> Rank {
    let (layout, is_end) = (rank.layout(), shard.shape.has_ends());
    let count = if is_end { 1 } else { tokens.div_ceil(shard.tokens) };
    let mut units: Vec<_> = (0..count + 2).map(BlockId).collect();
    units.shuffle(rng);
    units.truncate(count as usize);
    let blocks = rank.blocks(&layout, if is_end { tokens } else { count * shard.tokens });
    let from = shard.compact.gather(&layout, &blocks, count).unwrap();
    let to: Vec<_> = units.iter().map(|unit| shard.compact.run(*unit)).collect();
    let mut regions = vec![vec![UNWRITTEN; (u64::from(count + 2) * shard.compact.stride) as usize]];
    on_the_host(&rank.regions, &mut regions, &zip(&from, &to));
    let ids = |list: Vec<BlockId>| list.into_iter().map(|id| id.0).collect();
    let lists = shard.lists(&units, Tokens(tokens)).into_iter().map(ids).collect();
    rank.moved((&**shard.shape.layout()).into(), lists, regions)
}

/// The first place from here on at which all of an engine's windows have a whole block.
fn end_point(engine: &Engine, tokens: u32) -> u32 {
    let groups = engine.ranks.iter().flat_map(|rank| &rank.groups);
    let windows = groups.filter(|group| group.kind() == Kind::Window);
    let spans = windows.map(|group| group.block_tokens * group.dcp_size);
    tokens.next_multiple_of(spans.max().unwrap_or(1))
}

#[test]
fn kept_blocks_of_any_layout_move_to_any_other() {
    let (mut tried, mut with_unequal_blocks, mut with_ends) = (0, 0, 0);
    for seed in 0..500 {
        let (_named, rng) = (NamesItsSeed(seed), &mut StdRng::seed_from_u64(seed));
        let (model, tokens) = (Model::draw(rng), rng.random_range(1..=200));
        let mut engine = Engine::draw(&model, tokens + 2 * LONGEST, rng);
        let tokens = end_point(&engine, tokens);
        let shards: Option<Vec<_>> = engine.ranks.iter().map(shards).collect();
        let Some(shards) = shards else { continue };
        engine.prefill(tokens);
        let mut kept = Engine { ranks: Vec::new() };
        for (rank, of_rank) in engine.ranks.iter().zip(&shards) {
            kept.ranks.extend(of_rank.iter().map(|shard| keep(rank, shard, tokens, rng)));
        }
        for mut rank in Engine::draw(&model, tokens, rng).ranks {
            load(&kept, &mut rank, (tokens, 0), 1.0, rng, &on_the_host);
            assert!(rank.regions == rank.after_load(&engine, tokens, 0));
        }
        // A peer that is handed a shard must make the same pool of it.
        for shard in shards.iter().flatten() {
            let layout = wire::layout((&**shard.shape.layout()).into()).unwrap();
            let shape = Shape::new(shard.identity(), layout.into()).unwrap();
            let again = Shard::of_attention(&shape).or_else(|| Shard::of_ends(&shape));
            assert_eq!(again.unwrap().id, shard.id);
        }
        tried += 1;
        with_ends += u32::from(shards.iter().flatten().any(|shard| shard.shape.has_ends()));
        let groups = shards[0][0].shape.layout().groups();
        with_unequal_blocks +=
            u32::from(groups.iter().any(|group| group.span() != groups[0].span()));
    }
    let counts = [tried, with_unequal_blocks, with_ends];
    assert!(tried > 200 && with_unequal_blocks > 10 && with_ends > 50, "{counts:?}");
}
