//! Picks the path for a stream's next range, and the size of that range.
//!
//! Only the most preferred transport that works is used. Among its paths, each gets a window in
//! proportion to what it delivers, so that all take about equally long over what they have in flight.

use super::{
    action::{Context, PathId},
    path::{Path, State},
    queue::Place,
    stream::Stream,
};
use crate::session::{Devices, PathTraits, SMALL_PLACES};

/// The tier whose paths are to be used. `None` means that loads must wait.
pub(super) fn tier(cx: &Context, paths: &[&Path]) -> Option<usize> {
    let best = paths.iter().find(|path| path.is_up())?.tier;
    // A faster transport is worth a wait while it first connects, but not a wait without end.
    let is_awaited = |path: &&Path| {
        let connecting = path.connecting.filter(|_| matches!(path.state, State::New));
        path.tier < best
            && connecting.is_some_and(|since| cx.now < since + cx.config.timeouts.better_path)
    };
    (!paths.iter().any(is_awaited)).then_some(best)
}

/// `paths` are in order of preference. Returns the path and the most bytes to give it.
pub(super) fn choose(
    cx: &Context,
    paths: &[&Path],
    stream: &Stream,
    place: Place,
) -> Option<(PathId, u64)> {
    let mut in_use = tier(cx, paths)?;
    let mut usable: Vec<&Path> = paths.iter().copied().filter(|path| path.is_up()).collect();
    for suspect in stream.suspects() {
        if usable.iter().any(|path| path.id != suspect) {
            usable.retain(|path| path.id != suspect);
        }
    }
    if let Some(first) = usable.first() {
        in_use = first.tier;
    }
    usable.retain(|path| path.tier == in_use);

    let best_rate = usable.iter().filter_map(|path| path.rate.get()).fold(1.0, f64::max);
    let rate = |path: &Path| path.rate.get().unwrap_or(best_rate);
    let backlog = stream.backlog();
    let places: usize = usable.iter().filter_map(|path| Some(path.traits()?.depth.start())).sum();
    // The time in which some path could do all the rest alone.
    let alone = usable.iter().map(|path| (path.outstanding + backlog) as f64 / rate(path));
    let alone = alone.fold(f64::INFINITY, f64::min);

    let offer = |path: &&Path| {
        let traits = path.traits()?;
        let (mut chunk, smallest) = chunk_bytes(traits, stream);
        if usable.len() > 1 {
            // Chunks shrink towards the end of a stream, so that its paths finish together.
            chunk = chunk.min(backlog / places as u64).max(smallest);
        }
        // The headroom lets a path that is only limited by its window earn a wider one.
        let mut part = (1.5 * rate(path) / best_rate).min(1.0);
        if path.strikes > 1 || (path.strikes > 0 && path.rate.get().is_none()) {
            part /= 16.0;
        }
        let deepest = path.depth(chunk);
        let mut window = (chunk * deepest as u64) as f64 * part;
        if let Some(rate) = path.rate.get().filter(|_| usable.len() > 1) {
            // More than this would only queue and be dropped on a slow link, and be lost with it.
            let horizon = cx.config.timeouts.path_queue + path.latency.least * 2;
            window = window.min(rate * horizon.as_secs_f64());
        }
        let chunk = chunk.min(window as u64 / 2).max(smallest);
        let depth = match place {
            Place::Ordinary => ((window / chunk as f64).ceil() as usize).min(deepest).max(1),
            Place::Small => (SMALL_PLACES as f64 * part) as usize,
        };
        let done_in = (path.outstanding + chunk.min(backlog)) as f64 / rate(path);
        // A path that was slow is measured again now and then, or it would never be seen to mend.
        let is_slow =
            rate(path) < best_rate / 2.0 && path.rate.idle(cx.now) <= cx.config.timeouts.stale_rate;
        let only_delays = is_slow && done_in > alone;
        (path.taken(place) < depth && !only_delays).then_some((done_in, path.id, chunk))
    };
    let (_, path, chunk) = usable.iter().filter_map(offer).min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((path, chunk))
}

/// The usual chunk for a stream on a path, and the smallest that is worth a fetch.
fn chunk_bytes(traits: &PathTraits, stream: &Stream) -> (u64, u64) {
    let on_host = stream.wanted.devices == Devices::HOST;
    let sizes = if on_host { &traits.host_chunks } else { &traits.gpu_chunks };
    let largest = (*sizes.end()).max(1);
    let least = (*sizes.start()).clamp(1, largest);
    let chunk = (stream.wanted.plan.bytes() / 16).next_power_of_two().clamp(least, largest);
    (chunk, least.div_ceil(4))
}

/// Whether `rival` would have `slow`'s ranges much sooner, even after its own. The result is how many
/// times faster it is.
pub(super) fn overtakes(cx: &Context, rival: &Path, slow: &Path) -> Option<f64> {
    let rival_rate = rival.rate.get()?;
    let slow_rate = slow.rate.get()?;
    let theirs = (rival.outstanding + slow.outstanding) as f64 / rival_rate;
    let ours = slow.outstanding as f64 / slow_rate;
    let speedup = rival.rate.sustained()? / slow_rate;
    (ours > 2.0 * theirs + cx.config.timeouts.patience.as_secs_f64()).then_some(speedup)
}
