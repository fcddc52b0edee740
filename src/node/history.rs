//! The last loads and fetches that have ended, for `status`, and which slow ones are logged.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

use crate::{
    handoff::{Address, Consumer, Reason, Status},
    layout::Tokens,
    session::consumer::{Phase, Phases, Report},
    wire::{self, pb::sidecar_status::Ended},
};

const RECENT: usize = 64;
/// Slow ones are kept apart, since a busy sidecar ends [`RECENT`] others within a second.
const SLOW: usize = 16;
/// One peer and phase get one line in this time, so that a common wait cannot hide a rare one.
const BETWEEN_LINES: Duration = Duration::from_secs(5);
/// The lines of all peers together, in that time.
const MOST_LINES: usize = 16;

struct Entry {
    who: Consumer,
    request_id: String,
    status: Status,
    reason: Option<Reason>,
    peer: Option<Address>,
    bytes: u64,
    num_tokens: Tokens,
    valid_tokens: Tokens,
    phases: Phases,
    ended: SystemTime,
}

#[derive(Default)]
struct Lists {
    recent: VecDeque<Arc<Entry>>,
    slow: VecDeque<Arc<Entry>>,
}

#[derive(Default)]
struct Lines {
    last: HashMap<(Option<Address>, Phase), Instant>,
    skipped: u64,
}

pub(super) struct History {
    slow_load: Duration,
    lists: Mutex<Lists>,
    lines: Mutex<Lines>,
}

impl History {
    pub fn new(slow_load: Duration) -> Self {
        Self { slow_load, lists: Mutex::default(), lines: Mutex::default() }
    }

    pub fn is_slow(&self, report: &Report) -> bool {
        report.own_phases().total() >= self.slow_load
    }

    pub fn record(&self, who: &Consumer, request_id: &str, report: &Report) {
        let entry = Arc::new(Entry {
            who: who.clone(),
            request_id: wire::text_for_logs(request_id).into(),
            status: report.outcome.status,
            reason: report.outcome.failure.as_ref().map(|why| why.reason),
            peer: report.peer.clone(),
            bytes: report.bytes,
            num_tokens: report.num_tokens,
            valid_tokens: report.outcome.valid_tokens,
            phases: report.phases,
            ended: SystemTime::now(),
        });
        let keep = |list: &mut VecDeque<Arc<Entry>>, most: usize| {
            list.truncate(most - 1);
            list.push_front(entry.clone());
        };
        let mut lists = self.lists.lock();
        keep(&mut lists.recent, RECENT);
        if self.is_slow(report) {
            keep(&mut lists.slow, SLOW);
        }
    }

    /// If this slow load may be logged, returns how many have been passed over since the last was.
    pub fn take_line(&self, now: Instant, report: &Report) -> Option<u64> {
        let mut lines = self.lines.lock();
        lines.last.retain(|_, when| now < *when + BETWEEN_LINES);
        let subject = (report.peer.clone(), report.own_phases().longest());
        if lines.last.len() >= MOST_LINES || lines.last.contains_key(&subject) {
            lines.skipped += 1;
            return None;
        }
        lines.last.insert(subject, now);
        Some(std::mem::take(&mut lines.skipped))
    }

    /// The recent ones and the slow ones, each with the newest first.
    pub fn status(&self) -> (Vec<Ended>, Vec<Ended>) {
        let lists = self.lists.lock();
        let show = |list: &VecDeque<Arc<Entry>>| list.iter().map(|one| one.status()).collect();
        (show(&lists.recent), show(&lists.slow))
    }
}

impl Entry {
    fn status(&self) -> Ended {
        let ended = self.ended.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Ended {
            engine_id: self.who.engine.as_str().into(),
            rank: self.who.rank,
            request_id: self.request_id.clone(),
            status: self.status.as_str().into(),
            reason: self.reason.map(Reason::as_str).unwrap_or_default().into(),
            peer: self.peer.as_ref().map(Address::to_string).unwrap_or_default(),
            bytes: self.bytes,
            num_tokens: self.num_tokens.0,
            valid_tokens: self.valid_tokens.0,
            seconds: Some(self.phases.into()),
            ended_unix_ms: ended.as_millis() as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handoff::Outcome;

    fn slow(port: usize, phase: Phase) -> Report {
        let outcome = Outcome { status: Status::Loaded, valid_tokens: Tokens(1), failure: None };
        let mut report = Report::immediate(outcome);
        report.peer = format!("node:{port}").parse().ok();
        report.phases[phase] = Duration::from_secs(2);
        report
    }

    #[test]
    fn lines_are_limited_for_each_peer_and_phase_and_in_all() {
        let history = History::new(Duration::from_secs(1));
        let now = Instant::now();
        assert_eq!(history.take_line(now, &slow(1, Phase::Queue)), Some(0));
        assert_eq!(history.take_line(now, &slow(1, Phase::Queue)), None);
        assert_eq!(history.take_line(now, &slow(1, Phase::Connect)), Some(1));
        let logged = (2..102).filter_map(|port| history.take_line(now, &slow(port, Phase::Queue)));
        assert_eq!(logged.count(), MOST_LINES - 2);
        let skipped = history.take_line(now + BETWEEN_LINES, &slow(1, Phase::Queue));
        assert_eq!(skipped, Some(102 - MOST_LINES as u64));
    }
}
