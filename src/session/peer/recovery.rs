//! What the scheduler does when an attempt fails, or a path goes silent.
//!
//! **A range has one writer at a time:** when an attempt fails, its range returns to the queue only
//! after the driver has reported the attempt fenced.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    attempt::Phase,
    diagnosis::{self, Finding},
    scheduler::{Scheduler, Update},
    stream::Damage,
};
use crate::{
    handoff::{Failure, Reason, SessionId},
    session::{
        FetchId, Method, ToProducer,
        action::{Context, Notice, PathId, PeerAction},
        path::Path,
    },
};

/// A range that is damaged this often in a row is not going to arrive whole.
const MOST_DAMAGE: u32 = 4;

impl Scheduler {
    pub fn damaged(&mut self, cx: &mut Context, id: FetchId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let Some(path) = self.paths.get(attempt.path) else { return };
        let since = attempt.damage.since.unwrap_or(cx.now);
        let times = attempt.damage.times + 1;
        let [last, before, _] = attempt.damage.paths;
        attempt.damage = Damage { times, since: Some(since), paths: [Some(path.id), last, before] };
        // Another path is given a while to come back, and a try once it has.
        let is_suspect = |other: &Path| attempt.damage.paths.contains(&Some(other.id));
        let is_awaited = |other: &&Path| other.may_work() && !(other.is_up() && is_suspect(other));
        let has_hope = cx.now < since + cx.config.timeouts.better_path
            && self.paths.between(&path.target.devices).iter().any(is_awaited);
        let address = path.target.address.clone();
        let transport = path.transport.name;
        let failure = Reason::Corrupt.because(format!(
            "bytes from {address} over {transport} did not match their checksum, {times} times for one \
             range; check the links, the NICs and the memory of both machines"
        ));
        let peer = path.target.peer.clone();
        cx.act(PeerAction::Notice(Notice::Damaged { peer, address, transport }));
        if times >= MOST_DAMAGE && !has_hope {
            self.updates.push_back((attempt.stream.0, Update::Failed(failure)));
        } else {
            self.blame(cx, id, cx.now, failure);
        }
    }

    /// Fetches an attempt's range again, and holds its failure against its path.
    pub fn blame(&mut self, cx: &mut Context, id: FetchId, since: Instant, failure: Failure) {
        let Some(attempt) = self.attempts.get(&id) else { return };
        let path_id = attempt.path;
        let has_rival = !self.paths.rivals(path_id).is_empty();
        let Some(path) = self.paths.get_mut(path_id) else { return };
        let is_damage = failure.reason == Reason::Corrupt;
        let counted = path.strike(cx, attempt.mark.began, since, failure);
        let is_down = match attempt.method {
            _ if is_damage => has_rival && path.strikes > 1,
            // One connection may break by itself. The path is down if a fresh one fails too.
            Method::Stream | Method::Copy => path.strikes > 1,
            // All of a path's reads or writes share one endpoint.
            Method::Pull | Method::Push => true,
        };
        self.retry(cx, id);
        if is_down {
            self.take_down(cx, path_id, Duration::ZERO);
        } else if counted && !is_damage {
            cx.act(PeerAction::RefreshPath(path_id));
        }
    }

    /// Keeps a range that the producer will not serve early until its session has been accepted.
    pub fn declined(&mut self, cx: &mut Context, id: FetchId) {
        let Some(attempt) = self.withdraw(cx, id) else { return };
        cx.act(PeerAction::Fence(id));
        cx.act(PeerAction::Forget { fetch: id, settled: true });
        let stream = self.streams.get_mut(&attempt.stream);
        if let Some(stream) = stream.filter(|stream| stream.wanted.early.is_some()) {
            stream.clear_limit(cx.now);
        }
        self.fencing.insert(id, (attempt.stream, attempt.rest(), attempt.damage));
    }

    fn take_down(&mut self, cx: &mut Context, id: PathId, rest: Duration) {
        self.retry_all(cx, id);
        // The path's next endpoint is not to be blamed for this one's writes.
        for push in self.unsettled.values_mut() {
            push.wait.take_if(|(path, _)| *path == id);
        }
        self.paths.take_down(cx, id, rest);
    }

    /// Takes back the ranges that have yet to come across a path.
    fn retry_all(&mut self, cx: &mut Context, path: PathId) {
        let on_path = self.attempts.values().filter(|attempt| attempt.path == path);
        let pending = on_path.filter(|attempt| !attempt.has_arrived());
        for id in pending.map(|attempt| attempt.fetch.id).collect::<Vec<_>>() {
            self.retry(cx, id);
        }
    }

    fn retry(&mut self, cx: &mut Context, id: FetchId) {
        self.read_meter(cx, id);
        let Some(attempt) = self.withdraw(cx, id) else { return };
        cx.act(PeerAction::Fence(id));
        cx.act(PeerAction::Forget { fetch: id, settled: attempt.phase != Phase::Pushing });
        if attempt.is_known_to_producer() {
            self.updates.push_back((attempt.stream.0, Update::Send(ToProducer::Abandon(id))));
        }
        self.fencing.insert(id, (attempt.stream, attempt.rest(), attempt.damage));
    }

    pub fn examine_paths(&mut self, cx: &mut Context) {
        for id in self.paths.busy(cx) {
            let attempts: Vec<_> = self.attempts.values().filter(|one| one.path == id).collect();
            let Some(path) = self.paths.get(id) else { continue };
            let rivals = self.paths.rivals(id);
            let waits = self.unsettled.values().filter_map(|push| push.wait);
            let unsettled = waits.filter(|(path, _)| *path == id).map(|(_, since)| since).min();
            let finding = diagnosis::examine(cx, &self.peer, path, &attempts, unsettled, &rivals);
            let now = cx.now;
            let transport = path.transport.name;
            let address = path.target.address.clone();
            let silence = |since: Instant| {
                let time = now - since;
                let why = format!("no bytes came from {address} over {transport} for {time:.1?}");
                Reason::Stalled.because(why)
            };
            let Some(path) = self.paths.get_mut(id) else { continue };
            match finding {
                None => {}
                Some(Finding::Stuck(since)) => path.note_trouble(cx, since, silence(since)),
                Some(Finding::Silent(since)) => {
                    path.strike(cx, now, since, silence(since));
                    self.take_down(cx, id, Duration::ZERO);
                }
                Some(Finding::SilentConnections(silent)) => {
                    for (fetch, since) in silent {
                        self.blame(cx, fetch, since, silence(since));
                    }
                }
                Some(Finding::Overtaken { crawls: false }) => self.retry_all(cx, id),
                Some(Finding::Overtaken { crawls: true }) => {
                    let why =
                        format!("{address} delivers a small fraction of what another path does");
                    path.strike(cx, now, now, Reason::TransportError.because(why));
                    self.take_down(cx, id, cx.config.timeouts.longest_address_probe);
                }
            }
        }
    }

    /// Fails the streams, of one session or of all, that no path is going to serve.
    pub fn fail_hopeless(&mut self, cx: &mut Context, session: Option<SessionId>) {
        for (devices, time, failure) in self.paths.hopeless(cx) {
            let keys = match session {
                Some(session) => (session, 0)..=(session, u32::MAX),
                None => (SessionId(0), 0)..=(SessionId(u64::MAX), u32::MAX),
            };
            for ((session, _), stream) in self.streams.range(keys) {
                let has_waited = |time: &Range<Instant>| {
                    let since = time.start.max(stream.wanting_since);
                    stream.is_wanting() && time.end >= since + cx.config.timeouts.stall
                };
                // The producer's own answer comes first, and may take long.
                let is_accepted = stream.wanted.early.is_none();
                if is_accepted
                    && stream.wanted.devices == devices
                    && time.as_ref().is_none_or(has_waited)
                {
                    self.updates.push_back((*session, Update::Failed(failure.clone())));
                }
            }
        }
    }
}
