//! Looks at what a path has in flight, and says whether it has gone silent or only crawls.
//!
//! A path is blamed only for a silence during which the peer was heard in some other way. Otherwise
//! it is the peer that is frozen or cut off, and fetching again would help nothing.

use std::time::{Duration, Instant};

use super::attempt::Attempt;
use crate::session::{FetchId, Method, Timeouts, action::Context, path::Path};

/// A path that is this many times slower than another is taken out of use.
const CRAWL: f64 = 50.0;

/// When the peer has been heard, on any connection or path.
pub struct Liveness {
    pub last: Instant,
    /// When it was first heard after its last silence.
    pub since: Instant,
    /// The patience of its control connection.
    pub control: Duration,
}

pub enum Finding {
    /// Nothing has arrived on the path since this time, and its ranges should go elsewhere.
    Silent(Instant),
    /// The same, but there is nowhere else, and a second try on this path would queue behind the first.
    Stuck(Instant),
    /// These attempts' own connections have been silent since these times.
    SilentConnections(Vec<(FetchId, Instant)>),
    /// Another path would have its ranges much sooner.
    Overtaken { crawls: bool },
}

/// `unsettled` is when the oldest write of an ended load began to wait for the path. `rivals` are the
/// other paths that are up and could carry the same streams.
pub fn examine(
    cx: &Context,
    peer: &Liveness,
    path: &Path,
    attempts: &[&Attempt],
    unsettled: Option<Instant>,
    rivals: &[&Path],
) -> Option<Finding> {
    let method = path.traits()?.method;
    let waiting = attempts.iter().filter_map(|attempt| attempt.waiting_since).chain(unsettled);
    let since = waiting.min().filter(|_| method != Method::Copy)?.max(path.heard);
    let twins = || rivals.iter().filter(|rival| rival.tier == path.tier);
    let patience =
        path.patience(cx, twins().next().is_some(), peer.control).min(cx.config.timeouts.stall);
    // One connection may wait long behind the others of its path.
    let for_one =
        patience.max(path.patience(cx, false, peer.control)).min(cx.config.timeouts.stall);
    let is_overdue = |since: Instant, patience: Duration| {
        // After a pause of the peer, the path gets a while to catch up. On a busy machine such pauses
        // never cease, so they excuse only so much.
        let catch_up = Timeouts::catch_up(patience);
        let has_caught_up = peer.last >= peer.since + catch_up;
        peer.last >= since + patience + if has_caught_up { Duration::ZERO } else { catch_up }
    };
    if is_overdue(since, patience) {
        match method {
            _ if !rivals.is_empty() => return Some(Finding::Silent(since)),
            Method::Push => return Some(Finding::Silent(since)),
            Method::Pull => return Some(Finding::Stuck(since)),
            Method::Stream | Method::Copy => {}
        }
    }
    if method != Method::Stream {
        return None;
    }
    let silent = attempts.iter().filter_map(|attempt| {
        // A connection that has not answered may have died while it was idle.
        let patience = match attempt.is_answered {
            true => for_one.max(cx.config.timeouts.answer_silence),
            false => for_one,
        };
        let since = attempt.waiting_since.filter(|since| is_overdue(*since, patience))?;
        Some((attempt.fetch.id, since))
    });
    let silent: Vec<_> = silent.collect();
    if !silent.is_empty() {
        return Some(Finding::SilentConnections(silent));
    }
    let settled =
        attempts.iter().any(|attempt| cx.now >= attempt.mark.began + cx.config.timeouts.patience);
    let is_heard = cx.now < peer.last + cx.config.timeouts.patience
        && cx.now >= peer.since + Timeouts::catch_up(patience);
    let speedups = twins().filter_map(|twin| twin.controller.overtakes(cx, &path.controller));
    let speedup = speedups.reduce(f64::max).filter(|_| settled && is_heard)?;
    Some(Finding::Overtaken { crawls: speedup > CRAWL })
}
