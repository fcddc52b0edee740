//! Seeded pairs of layouts, moved by the product's planner and checked byte by byte against an
//! oracle that shares no code with it. A failure names its seed.

mod checksum;
mod compact;
mod engine;
mod kernel;
mod overlap;

use std::{cell::RefCell, sync::Arc};

use engine::{Engine, Model, Rank};
use futures_util::FutureExt;
use kvferry::{
    layout::{self, Move, Need, Plan, Run, Tokens, zip},
    memory::{self, Holder, Mapping, Memory},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// Carries out moves between two pools, each a list of regions.
type Executor = dyn Fn(&[Vec<u8>], &mut [Vec<u8>], &[Move]);

struct Mapped(Memory);

impl Holder for Mapped {
    fn memory(&self) -> &Memory {
        &self.0
    }
}

fn on_the_host(from: &[Vec<u8>], to: &mut [Vec<u8>], moves: &[Move]) {
    let map = |regions: &[Vec<u8>]| {
        let (theirs, ours): (Vec<_>, Vec<_>) = (regions.iter())
            .map(|bytes| {
                let (fd, ours) = memory::share_new(bytes.len() as u64).unwrap();
                ours.write(0, bytes);
                (Mapping::shared(fd, bytes.len() as u64).unwrap(), ours)
            })
            .unzip();
        (Arc::new(Mapped(Memory::host(theirs))), ours)
    };
    let ((from, _), (mapped, written)) = (map(from), map(to));
    memory::copy(from, mapped, moves.to_vec()).now_or_never().unwrap().unwrap();
    written.iter().zip(to).for_each(|(mapping, bytes)| mapping.read(0, bytes));
}

/// Loads one consumer rank, stopping each stream at `fraction` of its bytes. Returns the tokens
/// that the plans then call valid.
fn load(
    producer: &Engine,
    consumer: &mut Rank,
    (tokens, cached): (u32, u32),
    fraction: f64,
    rng: &mut StdRng,
    execute: &Executor,
) -> u32 {
    let (num_tokens, layout) = (Tokens(tokens), consumer.layout());
    let layouts: Vec<_> = producer.ranks.iter().map(Rank::layout).collect();
    let sources: Vec<_> = layouts.iter().map(|layout| &**layout).collect();
    let (rank, salt) = (consumer.number, rng.random_range(0..100));
    let need = Need { layout: &layout, num_tokens, cached: Tokens(cached), rank, salt };
    let assignment = layout::assign(&need, &sources).unwrap();
    let blocks = consumer.blocks(&layout, tokens);
    let (mut valid, mut crossed) = (tokens, 0);
    for pairing in &assignment.pairings {
        let (source, theirs) = (&producer.ranks[pairing.source], &layouts[pairing.source]);
        let from = Plan::new(theirs.clone(), &pairing.producer, num_tokens).unwrap();
        let to = Plan::new(layout.clone(), &pairing.consumer, num_tokens).unwrap();
        assert_eq!(from.bytes(), to.bytes());
        crossed += to.bytes();
        let (offered, end) = (source.blocks(theirs, tokens), (to.bytes() as f64 * fraction) as u64);
        valid = valid.min(to.tokens_within(end).0);
        // Each side cuts the stream where it likes: no range may depend on another.
        let mut cut = |plan: &Plan, blocks| {
            let mut cuts: Vec<_> =
                (0..5).map(|_| rng.random_range(0..=end)).chain([0, end]).collect();
            cuts.sort_unstable();
            cuts.dedup();
            cuts.windows(2).flat_map(|c| plan.runs(blocks, c[0]..c[1]).unwrap()).collect::<Vec<_>>()
        };
        let (from, to) = (cut(&from, &offered), cut(&to, &blocks));
        if end > 0 && rng.random() {
            let (mut slot, packed) = ([vec![0; end as usize]], [Run::contiguous(0, 0, end)]);
            execute(&source.regions, &mut slot, &zip(&from, &packed));
            execute(&slot, &mut consumer.regions, &zip(&packed, &to));
        } else {
            execute(&source.regions, &mut consumer.regions, &zip(&from, &to));
        }
    }
    assert_eq!(crossed, consumer.bytes_needed(producer, tokens, cached), "each byte crosses once");
    if fraction == 1.0 {
        for run in assignment.padding(&layout, &blocks).unwrap() {
            for start in (0..run.count).map(|at| (run.offset + at * run.stride) as usize) {
                consumer.regions[run.region as usize][start..start + run.bytes as usize].fill(0);
            }
        }
    }
    valid
}

struct NamesItsSeed(u64);

impl Drop for NamesItsSeed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed with seed {}", self.0);
        }
    }
}

fn for_pairs(count: u64, check: impl Fn(Engine, Engine, (u32, u32), &mut StdRng)) {
    for seed in 0..count {
        let (_named, rng) = (NamesItsSeed(seed), &mut StdRng::seed_from_u64(seed));
        let (model, tokens) = (Model::draw(rng), rng.random_range(1..=300));
        let cached = if rng.random() { 0 } else { rng.random_range(0..tokens) };
        let mut producer = Engine::draw(&model, tokens, rng);
        producer.prefill(tokens);
        check(producer, Engine::draw(&model, tokens, rng), (tokens, cached), rng);
    }
}

fn every_cell_arrives_and_nothing_else_is_written(execute: &Executor) {
    for_pairs(600, |producer, consumer, (tokens, cached), rng| {
        for mut rank in consumer.ranks {
            load(&producer, &mut rank, (tokens, cached), 1.0, rng, execute);
            assert!(
                rank.regions == rank.after_load(&producer, tokens, cached),
                "{:?}",
                rank.groups
            );
            assert!(rank.is_untouched(rank.layout().untouched(Tokens(cached)).0));
        }
    });
}

#[test]
fn the_host_executor_moves_any_layout_to_any_other() {
    every_cell_arrives_and_nothing_else_is_written(&on_the_host);
}

#[test]
fn the_gpu_kernel_run_on_the_cpu_moves_any_layout_to_any_other() {
    let kernel = RefCell::new(kernel::Kernel::start());
    every_cell_arrives_and_nothing_else_is_written(&move |from, to, moves| {
        kernel.borrow_mut().execute(from, to, moves);
    });
}

#[test]
fn a_load_cut_anywhere_leaves_the_prefix_that_it_reports() {
    for_pairs(300, |producer, consumer, (tokens, cached), rng| {
        for mut rank in consumer.ranks {
            let fraction = rng.random_range(0.0..1.0);
            let valid = load(&producer, &mut rank, (tokens, cached), fraction, rng, &on_the_host);
            assert!(rank.holds_prefix(cached..valid));
        }
    });
}

#[test]
fn a_growing_lease_is_read_no_further_than_it_is_ready() {
    for_pairs(300, |mut producer, consumer, (tokens, _), rng| {
        let (ready, ours) = (rng.random_range(0..tokens), consumer.ranks[0].layout());
        producer.prefill_part(ready);
        let layouts: Vec<_> = producer.ranks.iter().map(Rank::layout).collect();
        let sources: Vec<_> = layouts.iter().map(|layout| &**layout).collect();
        let num_tokens = Tokens(tokens);
        let need = Need { layout: &ours, num_tokens, cached: Tokens(0), rank: 0, salt: 0 };
        for pairing in layout::assign(&need, &sources).unwrap().pairings {
            let (rank, theirs) = (&producer.ranks[pairing.source], &layouts[pairing.source]);
            let plan = Plan::new(theirs.clone(), &pairing.producer, num_tokens).unwrap();
            let (blocks, end) =
                (rank.blocks_ready(theirs, ready, tokens), plan.bytes_ready(Tokens(ready)));
            assert!(plan.runs(&blocks, 0..end + 1).is_err());
            for run in plan.runs(&blocks, 0..end).unwrap_or_default() {
                for start in (0..run.count).map(|at| (run.offset + at * run.stride) as usize) {
                    let read =
                        &rank.regions[run.region as usize][start..start + run.bytes as usize];
                    assert!(!read.contains(&engine::UNWRITTEN));
                }
            }
        }
    });
}
