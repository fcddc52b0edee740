//! The sidecar's state machines and planner, on virtual time and a hostile network.
//!
//! A seed decides the engines' shapes, the requests, the faults and the fate of every message.
//! `SIMULATION_SEEDS=N` runs the first N, and `SIMULATION_SEED=S` replays one with a trace.

mod consumer;
mod net;
mod pool;
mod producer;
mod world;

use std::{collections::BTreeMap, env, panic};

use world::World;

/// A run in which one of these never happens proves less than it seems to.
const MUST_BE_SEEN: [&str; 14] = [
    "load: loaded",
    "load: cancelled",
    "load: lease_gone",
    "load: prompt_mismatch",
    "load: stalled",
    "load: peer_lost",
    "load: sidecar_lost",
    "load: kept an intact prefix",
    "lease: loaded",
    "lease: released",
    "lease: expired",
    "lease: read while it grew",
    "read: landed in a quarantined slot",
    "read: saw another fetch's bytes",
];

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect("a whole number"))
}

#[test]
fn the_promises_hold_after_every_step() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        return drop(World::new(seed).run(true));
    }
    let (seeds, mut seen) = (setting("SIMULATION_SEEDS").unwrap_or(5000), BTreeMap::new());
    for seed in 0..seeds {
        let Ok(counts) = panic::catch_unwind(|| World::new(seed).run(false)) else {
            panic!("seed {seed} breaks a promise; replay it with SIMULATION_SEED={seed}");
        };
        counts.into_iter().for_each(|(what, count)| *seen.entry(what).or_insert(0) += count);
    }
    println!("{seeds} seeds: {seen:#?}");
    for what in MUST_BE_SEEN {
        assert!(seen.contains_key(what), "in {seeds} seeds, this never happened: {what}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        assert_eq!(World::new(seed).run(false), World::new(seed).run(false));
    }
}
