//! The shipped scheduler between two modelled GPUs, over a modelled link, on virtual time.
//!
//! Nothing here is measured on hardware. `hardware` has the assumptions, and
//! `cargo test --release --test model -- --nocapture` prints the figures.

mod hardware;
mod route;
mod world;

use std::time::{Duration, Instant};

use hardware::{GB, Hardware};
use kvferry::cache::Pace;
use route::Route;
use world::World;

const PAGES: [u64; 4] = [4 << 10, 8 << 10, 32 << 10, 256 << 10];
const LOAD: u64 = 4 << 30;
/// Each seed has other time slices, and another offset between those of the two GPUs.
const SEEDS: u64 = 12;
/// Before driver 590 the kernel makes every copy within a GPU, so each waits for a turn.
const BY_KERNEL: Hardware = Hardware { has_dma_within: false, ..Hardware::BUSY };

/// The part of the link's rate that a first load gets: the mean and the worst of the seeds.
fn fill(hardware: Hardware, route: Route, page: u64) -> (f64, f64) {
    let run = |seed| {
        let mut world = World::new(hardware, route, page, LOAD, seed);
        let load = world.load(LOAD);
        LOAD as f64 / world.wait_for(load) / hardware.link_rate
    };
    let parts: Vec<f64> = (0..SEEDS).map(run).collect();
    (parts.iter().sum::<f64>() / SEEDS as f64, parts.into_iter().fold(1.0, f64::min))
}

#[test]
fn a_large_load_fills_the_link_behind_busy_gpus() {
    println!("\n| Modelled part of the link: mean (worst) | 4 KiB | 8 KiB | 32 KiB | 256 KiB |");
    let busy = BY_KERNEL;
    for (name, hardware, route, least) in [
        ("Busy GPUs", busy, Route::Rdma, 0.9),
        ("Idle GPUs", Hardware { slice: 0.0, ..busy }, Route::Rdma, 0.9),
        ("Busy GPUs, 100 Gb/s", Hardware { link_rate: 12.5 * GB, ..busy }, Route::Rdma, 0.9),
        ("Time slices of 4 ms", Hardware { slice: 4e-3, ..busy }, Route::Rdma, 0.5),
        ("Busy GPUs, a fixed window", busy, Route::FixedWindow, 0.3),
    ] {
        let row = PAGES.map(|page| fill(hardware, route, page));
        let cells = row.map(|(mean, worst)| format!("{mean:.2} ({worst:.2})"));
        println!("| {name} | {} |", cells.join(" | "));
        assert!(row.iter().all(|(mean, _)| *mean >= least), "{name}: {cells:?}");
    }
}

/// The part of its time that the engine of the busier GPU loses to a second of loads of 256 MiB, at
/// 5 GB/s in all, and the sidecar's turns in that second.
fn loss(hardware: Hardware, route: Route, page: u64) -> (f64, f64) {
    const PROMPT: u64 = 256 << 20;
    let period = PROMPT as f64 / (5.0 * GB);
    let (mut world, mut time) = (World::new(hardware, route, page, PROMPT, 0), 0.0);
    for count in 1..=(1.0 / period) as u32 {
        let load = world.load(PROMPT);
        world.wait_for(load);
        time = world.rest_until(f64::from(count) * period);
        assert_eq!(time, f64::from(count) * period, "{route:?} falls behind 5 GB/s");
    }
    let gpu = world.gpus.iter().max_by(|a, b| a.lost.total_cmp(&b.lost)).unwrap();
    (gpu.lost / time, gpu.turns as f64 / time)
}

#[test]
fn the_engine_loses_little_of_its_time_on_any_route() {
    println!("\n| Modelled loss at 5 GB/s (turns a second) | 4 KiB | 8 KiB | 32 KiB | 256 KiB |");
    let link = |rate| Hardware { link_rate: rate * GB, ..Hardware::BUSY };
    // The limits, for short pages and for long ones, keep what is reached. The target is 1%.
    for (name, hardware, route, most) in [
        ("local", Hardware::BUSY, Route::Local, [0.01, 0.01]),
        ("nvlink", link(300.0), Route::Nvlink, [0.015, 0.0]),
        ("rdma", Hardware::BUSY, Route::Rdma, [0.015, 0.0]),
        ("rdma, before driver 590", BY_KERNEL, Route::Rdma, [0.015, 0.015]),
        ("rdma_host", Hardware::BUSY, Route::RdmaHost, [0.025, 0.0]),
        ("tcp", link(12.5), Route::Tcp, [0.035, 0.0]),
    ] {
        let row = PAGES.map(|page| loss(hardware, route, page));
        let cells = row.map(|(part, turns)| format!("{:.2}% ({turns:.0})", part * 100.0));
        println!("| {name} | {} |", cells.join(" | "));
        let is_low =
            |(page, (part, _)): (&u64, (f64, f64))| part <= most[usize::from(*page >= 32 << 10)];
        assert!(PAGES.iter().zip(row).all(is_low), "{name}: {cells:?}");
    }
}

/// Keeping copies by DMA, which takes no turn. So the engine loses at most the part of its memory's
/// bandwidth that is read, and handoffs the part of the time for which the DMA engine is taken.
#[test]
fn keeping_without_a_pause_costs_the_engine_under_a_hundredth() {
    const BATCH: u64 = 4 << 20;
    let hardware = Hardware::BUSY;
    println!("\n| Modelled keeping | GB/s | The engine's loss | DMA busy |");
    for page in PAGES {
        // Batched DMA is reported to move 7 GB/s in short stretches.
        let rate = if page < 28 << 10 { 7.0 * GB } else { hardware.pcie_rate };
        let took =
            hardware.launch + (BATCH / page) as f64 * hardware.host_per_run + BATCH as f64 / rate;
        let (start, mut batches) = (Instant::now(), 0.0);
        let (mut pace, mut now) = (Pace::new(start), start);
        while now - start < Duration::from_secs(1) {
            let ended = now + Duration::from_secs_f64(took);
            now = pace.copied(now, ended, BATCH).max(ended);
            batches += 1.0;
        }
        let (kept, busy) = (batches * BATCH as f64, batches * took);
        let loss = kept / hardware.copy_rate;
        println!(
            "| {} KiB | {:.1} | {:.2}% | {:.0}% |",
            page >> 10,
            kept / GB,
            loss * 100.0,
            busy * 100.0
        );
        assert!(loss < 0.01 && busy < 0.51 && kept > 3.0 * GB, "{page}: {kept} {busy}");
    }
}

#[test]
fn confirmations_and_requests_share_packets() {
    let mut world = World::new(BY_KERNEL, Route::Rdma, 32 << 10, LOAD, 0);
    let load = world.load(LOAD);
    world.wait_for(load);
    let chunks = LOAD / (4 << 20);
    println!("\n{} control packets for {chunks} chunks", world.packets);
    assert!(world.packets < chunks, "{} packets for {chunks} chunks", world.packets);
}

#[test]
fn small_loads_pass_a_large_one_and_do_not_starve_it() {
    const SMALL: u64 = 2 << 20;
    // On a slower link and idle GPUs, it is the queue that a small load would wait for.
    let hardware = Hardware { link_rate: 12.5 * GB, slice: 0.0, ..Hardware::BUSY };
    let mut world = World::new(hardware, Route::Rdma, 32 << 10, LOAD, 0);
    let large: Vec<_> = (0..64).map(|_| world.load(64 << 20)).collect();
    let mut waits = Vec::new();
    while large.iter().any(|load| !world.has_ended(*load)) {
        let small = world.load(SMALL);
        waits.push(world.wait_for(small));
    }
    // Taking turns with 64 others would cost a chunk of each.
    let round_of_turns = 64.0 * (4 << 20) as f64 / hardware.link_rate;
    let longest = waits.iter().copied().fold(0.0, f64::max);
    assert!(longest < round_of_turns / 2.0, "a small load waited for {longest} s");
    let part = LOAD as f64 / world.wait_for(large[63]) / hardware.link_rate;
    assert!(part > 0.85, "the large loads got {part} of the link");
}

#[test]
fn the_loads_of_a_burst_end_one_after_another() {
    let hardware = Hardware { link_rate: 12.5 * GB, slice: 0.0, ..Hardware::BUSY };
    let mut world = World::new(hardware, Route::Rdma, 32 << 10, LOAD, 0);
    let burst: Vec<_> = (0..16).map(|_| world.load(64 << 20)).collect();
    let waits: Vec<_> = burst.iter().map(|load| world.wait_for(*load)).collect();
    // Even shares would end them all together, and perfect turns at 17/32 of the last on average.
    let mean = waits.iter().sum::<f64>() / 16.0 / waits[15];
    assert!(mean < 0.65, "{waits:?}");
}
