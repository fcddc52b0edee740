//! Picks the path for a stream's next range, and the size of that range.
//!
//! Only the most preferred transport that works is used. Among its paths, each gets a window in
//! proportion to what it delivers, so that all take about equally long over what they have in flight.

use super::health::{Path, Place, State};
use crate::session::{
    PathTraits, SMALL_PLACES, URGENT_BYTES,
    action::{Context, PathId},
};

/// A path's window is this much above its part, so that one that only its window limits earns more.
const HEADROOM: f64 = 1.5;
/// What is left of the window of a path that has been failing, until it delivers.
const ON_TRIAL: f64 = 1.0 / 16.0;
/// A path below this part of the best rate is left out where it would only delay a stream's end.
const SLOW: f64 = 0.5;
/// A stream is cut into about this many chunks, as far as its path allows, so that its stages overlap.
const CHUNKS_PER_STREAM: u64 = 16;

/// What is left of a stream is cut into at least this many chunks for each of its paths. More would
/// crowd a slow link with connections, which then lose packets.
const LAST_CHUNKS: u64 = 8;

/// The stream whose next range wants a path.
pub struct Demand {
    /// Of the whole stream.
    pub bytes: u64,
    /// The bytes that could be given to a path now.
    pub backlog: u64,
    pub is_on_host: bool,
    /// The paths that the range should not take, the worst first.
    pub suspects: [Option<PathId>; 3],
    pub place: Place,
}

/// The tier whose paths are to be used. `None` means that loads must wait.
pub fn tier(cx: &Context, paths: &[&Path]) -> Option<usize> {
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
pub fn choose(cx: &Context, paths: &[&Path], demand: &Demand) -> Option<(PathId, u64)> {
    tier(cx, paths)?;
    let mut usable: Vec<&Path> = paths.iter().copied().filter(|path| path.is_up()).collect();
    for suspect in demand.suspects.into_iter().flatten() {
        if usable.iter().any(|path| path.id != suspect) {
            usable.retain(|path| path.id != suspect);
        }
    }
    let in_use = usable.first()?.tier;
    usable.retain(|path| path.tier == in_use);

    let Demand { backlog, place, .. } = *demand;
    // An urgent fetch is over at once, so it need not wait for the chunks of other small streams.
    let small_places = if demand.bytes <= URGENT_BYTES { 2 * SMALL_PLACES } else { SMALL_PLACES };
    let is_shared = usable.len() > 1;
    let best_rate = usable.iter().filter_map(|path| path.controller.rate()).fold(1.0, f64::max);
    // The time in which some path could do all the rest alone.
    let alone = usable.iter().map(|path| path.controller.time_for(backlog, best_rate));
    let alone = alone.fold(f64::INFINITY, f64::min);

    let offer = |path: &&Path| {
        let controller = &path.controller;
        let (mut chunk, smallest) = chunk_bytes(path.traits()?, demand);
        if is_shared {
            // Chunks shrink towards the end of a stream, so that its paths finish together.
            chunk = chunk.min(backlog / (LAST_CHUNKS * usable.len() as u64)).max(smallest);
        }
        let speed = controller.rate().map_or(1.0, |rate| rate / best_rate);
        let mut part = (HEADROOM * speed).min(1.0);
        if path.strikes > 1 || (path.strikes > 0 && controller.rate().is_none()) {
            part *= ON_TRIAL;
        }
        let deepest = path.depth(cx, chunk);
        let mut window = (chunk * deepest as u64) as f64 * part;
        if let Some(most) = controller.short_queue(cx).filter(|_| is_shared) {
            window = window.min(most);
        }
        // With two chunks in its window, a path has the next one while the last is asked for again.
        let chunk = chunk.min(window as u64 / 2).max(smallest);
        let depth = match place {
            Place::Ordinary => ((window / chunk as f64).ceil() as usize).min(deepest).max(1),
            Place::Small => (small_places as f64 * part) as usize,
        };
        let done_in = controller.time_for(chunk.min(backlog), best_rate);
        // A path that was slow is measured again now and then, or it would never be seen to mend.
        let only_delays = speed < SLOW && !controller.is_stale(cx) && done_in > alone;
        (path.taken(place) < depth && !only_delays).then_some((done_in, path.id, chunk))
    };
    let (_, path, chunk) = usable.iter().filter_map(offer).min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((path, chunk))
}

/// The usual chunk for a stream on a path, and the smallest that is worth a fetch.
fn chunk_bytes(traits: &PathTraits, demand: &Demand) -> (u64, u64) {
    let sizes = if demand.is_on_host { &traits.host_chunks } else { &traits.gpu_chunks };
    let largest = (*sizes.end()).max(1);
    let least = (*sizes.start()).clamp(1, largest);
    let chunk = (demand.bytes / CHUNKS_PER_STREAM).next_power_of_two().clamp(least, largest);
    (chunk, least.div_ceil(4))
}
