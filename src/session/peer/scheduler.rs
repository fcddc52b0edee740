//! Decides which range of which load goes next to one peer, and on which path.
//!
//! Streams take turns, as `queue` has it. What follows a failure is in `recovery`.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    attempt::{Assigned, Attempt, Next, Phase},
    control::Control,
    diagnosis::Liveness,
    paths::Paths,
    queue::Queue,
    stream::{Damage, Stream, StreamKey},
};
use crate::{
    handoff::{Failure, SessionId},
    layout::Tokens,
    session::{
        Checksums, ConnectError, Fetch, FetchId, Method, Output, PathTraits, Route, Support,
        ToConsumer, ToProducer, TransferError,
        action::{Context, FetchOrder, PathId, PeerAction},
        load::Wanted,
        path::{self, Path, Place},
    },
};

/// What a session or its load has to hear of.
pub enum Update {
    Send(ToProducer),
    Used(Route),
    Landed { source: u32, range: Range<u64> },
    Failed(Failure),
}

/// A push of an ended load, whose write may still land.
pub struct Unsettled {
    session: SessionId,
    /// Its path, and since when it has waited for that. It shows the path's silence as an attempt does.
    pub wait: Option<(PathId, Instant)>,
}

pub struct Scheduler {
    pub paths: Paths,
    pub streams: BTreeMap<StreamKey, Stream>,
    /// One for each pair of devices that has ranges waiting.
    queues: VecDeque<Queue>,
    pub attempts: BTreeMap<FetchId, Attempt>,
    pub fencing: BTreeMap<FetchId, (StreamKey, Range<u64>, Damage)>,
    pub unsettled: BTreeMap<FetchId, Unsettled>,
    pub peer: Liveness,
    /// The peer's setting.
    checksums: Checksums,
    next_check: Option<Instant>,
    meters_read: Instant,
    pub updates: VecDeque<(SessionId, Update)>,
}

impl Scheduler {
    pub fn new(cx: &Context) -> Self {
        Self {
            paths: Paths::new(cx.now),
            streams: BTreeMap::new(),
            queues: VecDeque::new(),
            attempts: BTreeMap::new(),
            fencing: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            peer: Liveness { last: cx.now, since: cx.now, control: Duration::ZERO },
            checksums: Checksums::Auto,
            next_check: None,
            meters_read: cx.now,
            updates: VecDeque::new(),
        }
    }

    pub fn is_moving(&self) -> bool {
        !self.attempts.is_empty()
    }

    /// The session of each range that is on its way.
    pub fn transferring(&self, cx: &Context) -> impl Iterator<Item = SessionId> {
        self.attempts.values().filter(|one| !one.is_queued(cx)).map(|one| one.stream.0)
    }

    /// Whether ranges are waiting, and no path has taken any.
    pub fn lacks_path(&self) -> bool {
        self.attempts.is_empty() && !self.queues.is_empty()
    }

    pub fn last_heard(&self) -> Instant {
        self.peer.last
    }

    /// The peer was heard from at this time.
    pub fn heard(&mut self, cx: &Context, when: Instant) {
        if when > self.peer.last + cx.config.timeouts.pause + self.peer.control {
            self.peer.since = when;
        }
        self.peer.last = self.peer.last.max(when);
    }

    pub fn add(
        &mut self,
        cx: &mut Context,
        control: &Control,
        session: SessionId,
        support: Support,
        wanted: Wanted,
    ) {
        if let Some(greeting) = &control.greeting {
            self.checksums = greeting.checksums;
        }
        if let Err(failure) = self.paths.prepare(cx, control, &wanted.devices, support, false) {
            return self.updates.push_back((session, Update::Failed(failure)));
        }
        self.streams.insert((session, wanted.source), Stream::new(cx.now, wanted));
        self.fail_hopeless(cx, Some(session));
    }

    /// A session has been accepted with the roster that its early streams were planned for.
    pub fn accepted(&mut self, cx: &mut Context, session: SessionId, tokens: Tokens) {
        for (_, stream) in self.streams.range_mut((session, 0)..=(session, u32::MAX)) {
            stream.wanted.early = None;
            stream.clear_limit(cx.now);
        }
        self.ready(cx, session, tokens);
        self.fail_hopeless(cx, Some(session));
    }

    /// The producer has this many of the session's tokens ready.
    pub fn ready(&mut self, cx: &Context, session: SessionId, tokens: Tokens) {
        for key in self.keys(session) {
            let Some(stream) = self.streams.get_mut(&key) else { continue };
            stream.raise_limit(cx.now, stream.wanted.plan.bytes_ready(tokens));
            self.enqueue(key);
        }
    }

    /// Stops all that is being fetched for a session. Its pushes are kept until [`Self::forget`].
    pub fn remove(&mut self, cx: &mut Context, session: SessionId) {
        for key in self.keys(session) {
            self.streams.remove(&key);
        }
        self.fencing.retain(|_, (stream, ..)| stream.0 != session);
        let of_session = self.attempts.values().filter(|attempt| attempt.stream.0 == session);
        for id in of_session.map(|attempt| attempt.fetch.id).collect::<Vec<_>>() {
            let Some(attempt) = self.withdraw(cx, id) else { continue };
            cx.act(PeerAction::Fence(id));
            if attempt.phase == Phase::Pushing {
                let wait = attempt.waiting_since.map(|since| (attempt.path, since));
                self.unsettled.insert(id, Unsettled { session, wait });
            } else {
                cx.act(PeerAction::Forget { fetch: id, settled: true });
            }
        }
    }

    /// The same, and drops its pushes too. They are `settled` if the producer is known to have ended
    /// them, or never to have begun them.
    pub fn forget(&mut self, cx: &mut Context, session: SessionId, settled: bool) {
        self.remove(cx, session);
        for (fetch, _) in self.unsettled.extract_if(.., |_, push| push.session == session) {
            cx.act(PeerAction::Forget { fetch, settled });
        }
    }

    pub fn path_connected(
        &mut self,
        cx: &mut Context,
        id: PathId,
        result: Result<PathTraits, ConnectError>,
    ) {
        self.paths.connected(cx, id, result);
        self.fail_hopeless(cx, None);
    }

    /// The producer has said something about a fetch of this session's.
    pub fn answered(
        &mut self,
        cx: &mut Context,
        session: SessionId,
        id: FetchId,
        message: ToConsumer,
    ) {
        // A write that has failed may still land, and the session's last word will not cover it.
        let settled = matches!(message, ToConsumer::Pushed { .. } | ToConsumer::Declined(_));
        let is_over = settled || matches!(message, ToConsumer::FetchFailed { .. });
        if is_over && self.unsettled.get(&id).is_some_and(|push| push.session == session) {
            let wait = self.unsettled.remove(&id).and_then(|push| push.wait);
            if let (Some((path, _)), ToConsumer::Pushed { .. }) = (wait, &message) {
                self.paths.get_mut(path).into_iter().for_each(|path| path.received(cx, cx.now, 0));
            }
            return cx.act(PeerAction::Forget { fetch: id, settled });
        }
        self.advance(cx, id, |attempt, now| match attempt.stream.0 == session {
            true => attempt.answered(now, message),
            false => Next::Wait,
        });
    }

    pub fn stepped(
        &mut self,
        cx: &mut Context,
        id: FetchId,
        result: Result<Output, TransferError>,
    ) {
        self.read_meter(cx, id);
        self.advance(cx, id, |attempt, now| attempt.stepped(now, result));
    }

    /// Counts what every streamed fetch has received. Unless it is `needed`, it may be put off.
    pub fn read_meters(&mut self, cx: &Context, needed: bool) {
        if needed || cx.now >= self.meters_read + cx.config.timeouts.meter_reading {
            self.meters_read = cx.now;
            let streamed = self.attempts.values().filter(|one| one.method == Method::Stream);
            for id in streamed.map(|attempt| attempt.fetch.id).collect::<Vec<_>>() {
                self.read_meter(cx, id);
            }
        }
    }

    pub fn read_meter(&mut self, cx: &Context, id: FetchId) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let Some((when, progress)) = attempt.meter.read() else { return };
        let Some(path) = self.paths.get_mut(attempt.path) else { return };
        let Some(waiting_since) = attempt.waiting_since.replace(when) else { return };
        if !std::mem::replace(&mut attempt.is_answered, true) {
            path.controller.latency.record(when - waiting_since);
        }
        self.updates
            .extend(attempt.unreported.take().map(|route| (attempt.stream.0, Update::Used(route))));
        let received = progress.received.clamp(attempt.received, attempt.fetch.bytes());
        path.received(cx, when, received - attempt.received);
        attempt.received = received;
        // The last bytes count only when the step ends, so that the load does not end under it.
        if (attempt.landed + 1..attempt.fetch.bytes()).contains(&progress.landed) {
            path.landed(cx, progress.landed - attempt.landed);
            let range = attempt.rest().start..attempt.fetch.range.start + progress.landed;
            attempt.landed = progress.landed;
            attempt.damage = Damage::default();
            let (session, source) = attempt.stream;
            self.updates.push_back((session, Update::Landed { source, range }));
        }
        self.heard(cx, when);
    }

    /// Nothing of this attempt can write to the pool any more, so its range may be fetched again.
    pub fn fenced(&mut self, id: FetchId) {
        let Some((key, range, damage)) = self.fencing.remove(&id) else { return };
        let Some(stream) = self.streams.get_mut(&key) else { return };
        stream.attempts -= 1;
        stream.give_back(range, damage);
        self.enqueue(key);
    }

    /// Gives ranges to paths for as long as any has room. Call it after every other call.
    pub fn dispatch(&mut self, cx: &mut Context) {
        self.confirm(false);
        let mut queues = std::mem::take(&mut self.queues);
        for queue in &mut queues {
            while let Some(key) = queue.front(Place::Small, &mut self.streams)
                && self.begin(cx, key, Place::Small).is_some()
            {}
        }
        let mut blocked = 0;
        while blocked < queues.len() {
            let Some(mut queue) = queues.pop_front() else { break };
            let Some(key) = queue.front(Place::Ordinary, &mut self.streams) else {
                // Nothing is waiting, so this only takes the small streams out of their line.
                queue.front(Place::Small, &mut self.streams);
                continue;
            };
            match self.begin(cx, key, Place::Ordinary) {
                None => blocked += 1,
                Some(()) => {
                    blocked = 0;
                    queue.served(cx, key);
                }
            }
            queues.push_back(queue);
        }
        self.queues = queues;
        if !self.attempts.is_empty() || !self.queues.is_empty() {
            self.next_check.get_or_insert(cx.now + cx.config.timeouts.path_review);
        }
    }

    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        self.next_check.or_else(|| self.paths.probe_deadline(cx))
    }

    pub fn tick(&mut self, cx: &mut Context, control: &Control) {
        if self.next_check.take_if(|when| *when <= cx.now).is_some() {
            self.peer.control = control.patience(cx);
            self.read_meters(cx, true);
            self.confirm(true);
            self.paths.keep_probing(cx);
            self.examine_paths(cx);
            self.fail_hopeless(cx, None);
        }
        self.paths.probe(cx, control);
    }

    fn keys(&self, session: SessionId) -> Vec<StreamKey> {
        self.streams.range((session, 0)..=(session, u32::MAX)).map(|(key, _)| *key).collect()
    }

    fn enqueue(&mut self, key: StreamKey) {
        let Some(stream) = self.streams.get_mut(&key).filter(|one| one.has_backlog()) else {
            return;
        };
        let devices = &stream.wanted.devices;
        let at =
            self.queues.iter().position(|queue| queue.devices == *devices).unwrap_or_else(|| {
                self.queues.push_back(Queue::new(devices.clone()));
                self.queues.len() - 1
            });
        self.queues[at].push(key, stream);
    }

    /// Sends the confirmations that are due, or with `all` every one that is held.
    fn confirm(&mut self, all: bool) {
        for id in self.paths.take_confirmations(all) {
            let Some(attempt) = self.attempts.get_mut(&id) else { continue };
            // What is left of such a pull is bounded by our own slots.
            let stages_first = |path: &&mut Path| path.traits().is_some_and(|one| one.stages_first);
            if let Some(path) = self.paths.get_mut(attempt.path).filter(stages_first) {
                path.free_place(attempt.place.take());
            }
            self.updates.push_back((attempt.stream.0, Update::Send(ToProducer::Confirm(id))));
        }
    }

    /// Starts an attempt at a stream's next range, if a path has such a place free.
    fn begin(&mut self, cx: &mut Context, key: StreamKey, place: Place) -> Option<()> {
        let stream = self.streams.get_mut(&key)?;
        let paths = self.paths.between(&stream.wanted.devices);
        let (id, most) = path::choose(cx, &paths, &stream.demand(place))?;
        let path = self.paths.get_mut(id)?;
        let route = path.route()?;
        let traits = path.traits()?;
        let (range, damage) = stream.take(most);
        stream.attempts += 1;
        let wanted = &stream.wanted;
        let fetch = Fetch {
            id: FetchId(cx.next_id()),
            source: wanted.source,
            share: wanted.share.clone(),
            range,
            checksum: wants_checksum(cx.config.checksums, self.checksums, traits),
            early: wanted.early,
            is_mapped: traits.fabric.is_mapped(),
        };
        let is_busy = stream.has_backlog() && !stream.is_small();
        let mark = path.controller.began(cx, fetch.bytes(), is_busy);
        path.take_place(place);
        let assigned = Assigned { path: id, route, place, mark };
        let (mut attempt, first) = Attempt::new(key, assigned, path.traits()?, fetch, damage);
        cx.act(PeerAction::Begin(FetchOrder {
            load: wanted.load,
            path: id,
            secret: wanted.secret,
            fetch: attempt.fetch.clone(),
            plan: wanted.plan.clone(),
            is_urgent: place == Place::Small && stream.is_urgent(),
            meter: attempt.meter.clone(),
        }));
        // An early fetch may be declined, so its route counts only once it has been answered.
        let used = attempt.unreported.take_if(|_| wanted.early.is_none());
        self.updates.extend(used.map(|route| (key.0, Update::Used(route))));
        let id = attempt.fetch.id;
        self.attempts.insert(id, attempt);
        self.advance(cx, id, |_, _| first);
        Some(())
    }

    fn advance(
        &mut self,
        cx: &mut Context,
        id: FetchId,
        event: impl FnOnce(&mut Attempt, Instant) -> Next,
    ) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let Some(path) = self.paths.get_mut(attempt.path) else { return };
        let waiting_since = attempt.waiting_since;
        let was_staging = matches!(attempt.phase, Phase::Staging { .. });
        path.confirmations.reads -= usize::from(attempt.is_reading());
        let next = event(attempt, cx.now);
        path.confirmations.reads += usize::from(attempt.is_reading());
        let (session, source) = attempt.stream;
        let is_staged = was_staging && !matches!(attempt.phase, Phase::Staging { .. });
        if is_staged {
            path.controller.staged(cx, attempt.mark);
        }
        if is_staged || attempt.has_arrived() {
            self.updates
                .extend(attempt.unreported.take().map(|route| (session, Update::Used(route))));
        }
        let missing = attempt.fetch.bytes() - attempt.received;
        if missing > 0 && (attempt.has_arrived() || matches!(next, Next::Landed)) {
            if let Some(since) = waiting_since.filter(|_| !attempt.is_answered) {
                path.controller.latency.record(cx.now - since);
            }
            path.received(cx, cx.now, missing);
            attempt.received += missing;
            path.controller.arrived(cx, attempt.mark);
        }
        match next {
            Next::Wait => {}
            Next::Run(step) => cx.act(PeerAction::Run(id, step)),
            Next::Send(ToProducer::Confirm(_)) => {
                let has_more = self.streams.get(&attempt.stream).is_some_and(Stream::has_backlog);
                let is_awaited = !has_more || attempt.place == Some(Place::Small);
                path.confirmations.hold(id, path.depth(cx, attempt.fetch.bytes()), is_awaited);
            }
            Next::Send(message) => self.updates.push_back((session, Update::Send(message))),
            Next::Landed => {
                let range = attempt.rest();
                path.landed(cx, range.end - range.start);
                if let Some(stream) = self.streams.get_mut(&attempt.stream) {
                    stream.attempts -= 1;
                }
                self.withdraw(cx, id);
                cx.act(PeerAction::Forget { fetch: id, settled: true });
                self.updates.push_back((session, Update::Landed { source, range }));
            }
            Next::Failed(TransferError::Fatal(failure)) => {
                self.updates.push_back((session, Update::Failed(failure)));
            }
            Next::Failed(TransferError::Broken(failure)) => self.blame(cx, id, cx.now, failure),
            Next::Failed(TransferError::Damaged) => self.damaged(cx, id),
            Next::Failed(TransferError::Declined) => self.declined(cx, id),
        }
    }

    /// Takes an attempt off its path.
    pub fn withdraw(&mut self, cx: &Context, id: FetchId) -> Option<Attempt> {
        let attempt = self.attempts.remove(&id)?;
        let path = self.paths.get_mut(attempt.path)?;
        path.controller.ended(cx, attempt.fetch.bytes() - attempt.received);
        path.free_place(attempt.place);
        path.confirmations.reads -= usize::from(attempt.is_reading());
        Some(attempt)
    }
}

/// Checksums are on if either end asks for them.
fn wants_checksum(ours: Checksums, theirs: Checksums, path: &PathTraits) -> bool {
    let asks = |setting| match setting {
        Checksums::Always => true,
        Checksums::Auto => !path.fabric.is_fast() && !path.authenticated,
        Checksums::Never => false,
    };
    path.method != Method::Copy && (asks(ours) || asks(theirs))
}
