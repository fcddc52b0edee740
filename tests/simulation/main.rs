//! The sidecar's own state machines and planner, on virtual time and a hostile network.
//!
//! A seed decides the engines' shapes, the transports, the requests, the faults and the delay of every
//! message. `SIMULATION_SEEDS=N` runs the first N, and `SIMULATION_SEED=S` replays one with a trace.

mod cache;
mod clock;
mod consumer;
mod net;
mod pool;
mod producer;
mod reuse;
mod slots;
mod transports;
mod world;

use std::{collections::BTreeMap, env, panic};

use net::Break;
use world::{Weather, World};

/// A run in which one of these never happens proves less than it seems to.
const MUST_BE_SEEN: [&str; 49] = [
    "end point: loaded",
    "end point: evicted",
    "end point: kept",
    "end point: caught by the second look",
    "load: loaded",
    "load: streamed",
    "load: pulled",
    "load: pushed",
    "load: cancelled",
    "load: lease_gone",
    "load: prompt_mismatch",
    "load: stalled",
    "load: peer_lost",
    "load: peer_unreachable",
    "load: corrupt",
    "load: sidecar_lost",
    "load: kept an intact prefix",
    "load: lost cached tokens",
    "fetch: lost cached tokens",
    "fetch: loaded",
    "fetch: evicted",
    "fetch: kept an intact prefix",
    "fetch: caught by the second look",
    "fetch: given up",
    "fetch: went on in another round",
    "cache: kept",
    "cache: caught by the second look",
    "cache: evicted",
    "cache: pinned against an eviction",
    "cache: read",
    "cache: cleared under a fetch",
    "lookup: went without a source",
    "lease: loaded",
    "lease: released",
    "lease: expired",
    "lease: read while it grew",
    "session: resumed",
    "peer: mail waited",
    "early fetch: served",
    "early fetch: declined",
    "path: connected ahead",
    "path: down",
    "path: up again",
    "path: fell back",
    "range: damaged",
    "slot: taken back",
    "slot: reclaimed",
    "read: landed in a quarantined slot",
    "write: landed in a quarantined slot",
];

/// In the first four, a range is damaged four times, though a sound path is there or has just come back.
/// In the fifth, an opaque page lacks only bytes of its cached tokens. In the last, a fetch is given up
/// on a silent path before that has been found out, and a load waits behind it.
const RARE_SEEDS: [u64; 6] = [42893, 44664, 63937, 78030, 20767, 87399];

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect("a whole number"))
}

#[test]
fn the_promises_hold_after_every_step() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        let mut world = World::new(seed, None);
        world.clock.trace = true;
        return drop(world.run(None));
    }
    let seeds = setting("SIMULATION_SEEDS").unwrap_or(5000);
    let mut seen = BTreeMap::new();
    let mut broken = Vec::new();
    for seed in (0..seeds).chain(RARE_SEEDS) {
        match panic::catch_unwind(|| World::new(seed, None).run(None)) {
            Ok(counts) => {
                counts.into_iter().for_each(|(what, n)| *seen.entry(what).or_insert(0) += n)
            }
            Err(_) => broken.push(seed),
        }
        if broken.len() == 10 {
            break;
        }
    }
    assert!(broken.is_empty(), "seeds {broken:?} break a promise; replay one with SIMULATION_SEED");
    println!("{seeds} seeds: {seen:#?}");
    for what in MUST_BE_SEEN {
        assert!(seen.contains_key(what), "in {seeds} seeds, this never happened: {what}");
    }
}

#[test]
fn every_load_outlives_a_break_of_all_connections_at_any_step() {
    for seed in 0..setting("SIMULATION_SEEDS").unwrap_or(5000) / 400 {
        let world = || World::new(seed, Some(Weather::Calm));
        for step in 0..world().run(None)["steps"] {
            for how in [Break::Reset, Break::Silence] {
                let result = panic::catch_unwind(|| world().run(Some((step, how))));
                assert!(
                    result.is_ok(),
                    "seed {seed} breaks a promise after a {how:?} at step {step}"
                );
            }
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        assert_eq!(World::new(seed, None).run(None), World::new(seed, None).run(None));
    }
}
