//! One start of one producer's sidecar: its connection, its sessions and calls, and its scheduler.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    ops::Range,
    time::Instant,
};

use super::{
    action::{CallId, Context, Event, Notice, Owner, PeerAction, StreamId},
    control::{Change, Control},
    path::PathView,
    phases::Outage,
    scheduler::{Scheduler, Update},
    session::{Phase, Session},
    stream::Wanted,
};
use crate::{
    handoff::{Address, EngineId, Failure, Reason, Release, SessionId},
    layout::Tokens,
    session::{
        Devices, Envelope, Opened, Ready, Reply, Request, Roster, Route, SessionKey, Support,
        ToConsumer, ToProducer, channel::Gap, deadlines::Deadlines,
    },
};

/// Calls beyond these wait their turn, so that a burst of them does not crowd out the sessions.
const CALLS_IN_FLIGHT: usize = 256;

/// For each crowd of this many sessions, one of them may go unheard for one more stall timeout.
const SESSIONS_PER_STALL: usize = 512;

/// The engines whose rosters are remembered. A sidecar serves a few.
const ROSTERS: usize = 64;

/// A peer for `status`.
pub struct PeerView<'a> {
    pub address: &'a Address,
    pub paths: Vec<PathView<'a>>,
}

/// What a load has to hear of from one of its sessions.
pub(super) enum News {
    /// The session has been opened, and this was its engine's roster when it was last heard of.
    Guess(Roster),
    Opened(Box<Opened>),
    Ready(Ready),
    Heartbeat,
    Used(Route),
    /// Whether any of its ranges is on its way, each time that this changes.
    Transferring(bool),
    Landed {
        source: u32,
        range: Range<u64>,
    },
    Failed(Failure),
}

/// What the rest of the consumer has to act on.
pub(super) enum Outbox {
    News(Owner, News),
    Called(CallId, Result<Reply, Failure>),
    /// The producer may never have heard that a session ended, so it is to be told by a call.
    /// The flag is the session's [`Owner::is_wide`].
    Unheard(Request, bool),
    /// Another start has the address, so these belong to the peer that is made for it.
    Moved(Vec<Session>, Vec<Call>),
}

pub(super) struct Call {
    pub id: CallId,
    pub request: Request,
    pub since: Instant,
}

pub(super) struct Peer {
    pub control: Control,
    scheduler: Scheduler,
    sessions: BTreeMap<SessionId, Session>,
    by_stream: BTreeMap<StreamId, SessionId>,
    timers: Deadlines<SessionId>,
    rosters: BTreeMap<EngineId, Roster>,
    queued_calls: VecDeque<Call>,
    sent_calls: VecDeque<Call>,
    /// When a call was last answered, and when any session last had a message.
    last_answer: Instant,
    last_message: Instant,
    /// Whether new loads go to another peer. It is dropped once its own work has ended.
    pub is_retired: bool,
    pub last_used: Instant,
    pub outbox: VecDeque<Outbox>,
    pub outage: Outage,
    transferring: BTreeSet<SessionId>,
}

impl Peer {
    pub fn new(cx: &Context, address: Address) -> Self {
        Self {
            control: Control::new(address),
            scheduler: Scheduler::new(cx),
            sessions: BTreeMap::new(),
            by_stream: BTreeMap::new(),
            timers: Deadlines::default(),
            rosters: BTreeMap::new(),
            queued_calls: VecDeque::new(),
            sent_calls: VecDeque::new(),
            last_answer: cx.now,
            last_message: cx.now,
            is_retired: false,
            last_used: cx.now,
            outbox: VecDeque::new(),
            outage: Outage::new(cx.now),
            transferring: BTreeSet::new(),
        }
    }

    pub fn view(&self) -> PeerView<'_> {
        PeerView { address: self.control.address(), paths: self.scheduler.views().collect() }
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub fn is_in_use(&self) -> bool {
        !(self.sessions.is_empty() && self.queued_calls.is_empty() && self.sent_calls.is_empty())
    }

    pub fn add_session(&mut self, cx: &mut Context, session: Session) {
        let id = session.id;
        self.last_used = cx.now;
        self.timers.arm(id, session.deadline);
        self.control.asks_about.get_or_insert_with(|| session.opening.open.key.engine.clone());
        self.sessions.insert(id, session);
        self.attach(cx, id);
    }

    pub fn add_call(&mut self, cx: &Context, call: Call) {
        self.last_used = cx.now;
        if let Request::Describe(engine) = &call.request {
            self.control.asks_about.get_or_insert_with(|| engine.clone());
        }
        self.queued_calls.push_back(call);
    }

    pub fn roster(&self, engine: &EngineId) -> Option<&Roster> {
        self.rosters.get(engine)
    }

    /// Whether it is this sidecar itself, which has no roster to give.
    pub fn is_own(&self, cx: &Context) -> bool {
        let greeting = self.control.greeting.as_ref();
        greeting.is_some_and(|greeting| greeting.sidecar == cx.config.sidecar)
    }

    fn remember(&mut self, cx: &Context, engine: EngineId, roster: &Roster) {
        if self.is_own(cx) || roster.id().is_none() {
            return;
        }
        if self.rosters.len() >= ROSTERS && !self.rosters.contains_key(&engine) {
            self.rosters.clear();
        }
        self.rosters.insert(engine, roster.clone());
    }

    /// Connects the paths between two devices before any load needs them.
    pub fn prepare(&mut self, cx: &mut Context, devices: &Devices, support: Support) {
        self.scheduler.prepare(cx, &self.control, devices, support);
    }

    /// A session has been accepted with the roster that its early fetches were planned for.
    pub fn keep_guess(&mut self, cx: &mut Context, id: SessionId, ready: Tokens) {
        self.scheduler.accepted(cx, id, ready);
    }

    /// Drops a session's early fetches, of which the producer is known to serve none.
    pub fn drop_guess(&mut self, cx: &mut Context, id: SessionId) {
        self.scheduler.remove(cx, id);
        self.scheduler.settle(cx, id, true);
    }

    /// Starts fetching a session's streams, as far as `ready`.
    pub fn fetch(
        &mut self,
        cx: &mut Context,
        id: SessionId,
        support: Support,
        streams: Vec<Wanted>,
        ready: Tokens,
    ) {
        for wanted in streams {
            self.scheduler.add(cx, &self.control, id, support, wanted);
        }
        self.scheduler.ready(cx, id, ready);
    }

    /// Answers a heartbeat. Only a load that is not waiting for prefill renews its leases.
    pub fn answer_heartbeat(&mut self, cx: &mut Context, id: SessionId, renew: bool) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.send_once(cx, renew.then_some(ToProducer::Renew));
        }
    }

    /// The session's load has ended. Unless it is `done`, that gives its ticket up.
    pub fn close_session(&mut self, cx: &mut Context, id: SessionId, done: bool) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.streams() == 0 || !matches!(session.phase, Phase::Running) {
            return self.drop_session(cx, id, false);
        }
        self.scheduler.remove(cx, id);
        session.phase = Phase::Closing;
        session.deadline = cx.now + cx.config.timeouts.stall;
        session.send(cx, if done { ToProducer::Done } else { ToProducer::GiveUp });
        self.control.sent();
    }

    pub fn handle(&mut self, cx: &mut Context, event: Event) {
        let current = self.control.connection();
        match event {
            Event::Reached(_) => self.control.reached(),
            Event::Dialled(id, result) => match self.control.dialled(cx, id, result) {
                Some(Change::Connected) => self.connected(cx, current.is_some()),
                Some(Change::Confirmed) => self.end_doubts(cx),
                Some(Change::Restarted) => self.restarted(cx),
                Some(Change::Gone(failure)) => self.gone(cx, &failure),
                None => {}
            },
            Event::Broke(id) if current == Some(id) => self.broke(cx),
            Event::Pong(id) if current == Some(id) => {
                self.control.pong(cx);
                self.scheduler.heard(cx);
            }
            // A stream ends early only with its connection, or through damage to the connection.
            Event::StreamEnded(stream) if self.by_stream.contains_key(&stream) => self.broke(cx),
            Event::Broke(_) | Event::Pong(_) | Event::StreamEnded(_) => {}
            Event::Called(id, result) => {
                if let Some(at) = self.sent_calls.iter().position(|call| call.id == id) {
                    let request = self.sent_calls.remove(at).map(|call| call.request);
                    if let (Some(Request::Describe(engine)), Ok(Reply::Described(roster))) =
                        (request, &result)
                    {
                        self.remember(cx, engine, roster);
                    }
                    self.last_answer = cx.now;
                    self.control.heard(cx);
                    self.outbox.push_back(Outbox::Called(id, result));
                }
            }
            Event::Received(stream, envelope) => self.receive(cx, stream, envelope),
            Event::PathConnected(id, result) => self.scheduler.path_connected(cx, id, result),
            Event::Stepped(id, result) => self.scheduler.stepped(cx, id, result),
            Event::Progressed(id, progress) => self.scheduler.progressed(cx, id, progress),
            Event::Fenced(id) => self.scheduler.fenced(id),
        }
    }

    /// Does all that has become possible. Call it after every other call.
    pub fn flush(&mut self, cx: &mut Context) {
        self.deliver_updates(cx);
        // A load that is about to hear of its failure should begin nothing more.
        let has_failure = |one: &Outbox| matches!(one, Outbox::News(_, News::Failed(_)));
        if !self.outbox.iter().any(has_failure) {
            self.scheduler.dispatch(cx);
            self.deliver_updates(cx);
        }
        while let Some(connection) = self.control.connection()
            && self.sent_calls.len() < CALLS_IN_FLIGHT
            && let Some(call) = self.queued_calls.pop_front()
        {
            cx.act(PeerAction::Call(connection, call.id, call.request.clone()));
            self.control.sent();
            self.sent_calls.push_back(call);
        }
        self.control.tick(cx, self.is_in_use(), self.scheduler.is_moving());
        self.note_phases(cx);
    }

    fn note_phases(&mut self, cx: &Context) {
        let last_heard = self.scheduler.is_moving().then(|| self.scheduler.last_heard());
        let lacks_path = self.scheduler.lacks_path().then_some(cx.now);
        self.outage.set(cx.now, lacks_path.or(self.control.out_of_reach(cx, last_heard)));
        let transferring = self.scheduler.transferring(cx).collect();
        for id in self.transferring.symmetric_difference(&transferring) {
            let news = News::Transferring(transferring.contains(id));
            self.outbox.extend(self.sessions.get(id).map(|one| Outbox::News(one.owner, news)));
        }
        self.transferring = transferring;
    }

    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        let control = self.control.deadline(cx, self.is_in_use(), self.scheduler.is_moving());
        let deadlines =
            [control, self.scheduler.deadline(cx), self.timers.deadline(), self.call_deadline(cx)];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.timers.take_due(cx.now).into_iter().for_each(|id| self.tick_session(cx, id));
        while self.call_deadline(cx).is_some_and(|deadline| deadline <= cx.now)
            && let Some(call) =
                self.sent_calls.pop_front().or_else(|| self.queued_calls.pop_front())
        {
            self.outbox.push_back(Outbox::Called(call.id, Err(self.control.silence(cx))));
        }
        self.scheduler.tick(cx, &self.control);
    }

    /// Ends all its work with this failure, and closes all that it has open.
    pub fn gone(&mut self, cx: &mut Context, failure: &Failure) {
        self.is_retired = true;
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.fail(cx, id, failure.clone(), false);
        }
        for call in self.take_calls() {
            self.outbox.push_back(Outbox::Called(call.id, Err(failure.clone())));
        }
        self.close(cx);
    }

    pub fn close(&mut self, cx: &mut Context) {
        self.control.close(cx);
        self.scheduler.close(cx);
    }

    fn tick_session(&mut self, cx: &mut Context, id: SessionId) {
        let Some(session) = self.sessions.get(&id) else { return };
        // In a crowd, a session's messages queue behind the others'. That is not silence, for as long
        // as those are arriving.
        let slack = cx.config.timeouts.stall * (self.sessions.len() / SESSIONS_PER_STALL) as u32;
        let excused = (session.deadline + slack).min(self.last_message + cx.config.timeouts.stall);
        let deadline = session.deadline.max(excused);
        if cx.now < deadline {
            self.timers.arm(id, deadline);
            match session.stream_deadline(cx).map(|when| when + slack) {
                Some(when) if cx.now < when => self.timers.arm(id, when),
                Some(_) if self.control.searching_since().is_none() => self.attach(cx, id),
                Some(_) => self.timers.arm(id, cx.now + cx.config.timeouts.stream_recheck),
                None => {}
            }
        } else if let Phase::Doubting(failure) = &session.phase {
            self.fail(cx, id, failure.clone(), false);
        } else {
            self.fail(cx, id, self.control.silence(cx), false);
        }
    }

    /// Calls stall only when none of them is being answered.
    fn call_deadline(&self, cx: &Context) -> Option<Instant> {
        let oldest = self.sent_calls.front().or(self.queued_calls.front())?;
        Some(oldest.since.max(self.last_answer) + cx.config.timeouts.stall)
    }

    fn take_calls(&mut self) -> Vec<Call> {
        self.sent_calls.drain(..).chain(self.queued_calls.drain(..)).collect()
    }

    fn attach(&mut self, cx: &mut Context, id: SessionId) {
        let connected = self.control.connection().zip(self.control.greeting.as_ref());
        if let Some(((connection, greeting), session)) = connected.zip(self.sessions.get_mut(&id)) {
            if let Some(old) = session.stream {
                self.by_stream.remove(&old);
                cx.act(PeerAction::CloseStream(old));
            }
            self.by_stream.insert(session.attach(cx, connection, greeting), id);
            session.stream_deadline(cx).into_iter().for_each(|when| self.timers.arm(id, when));
            self.control.sent();
            let may_guess = session.opening.secret.is_some() && !session.is_answered;
            let roster = self.rosters.get(&session.opening.open.key.engine).filter(|_| may_guess);
            if let Some(roster) =
                roster.filter(|_| !std::mem::replace(&mut session.has_guessed, true))
            {
                self.outbox.push_back(Outbox::News(session.owner, News::Guess(roster.clone())));
            }
        }
    }

    fn connected(&mut self, cx: &mut Context, replaces: bool) {
        if replaces {
            self.detach_all();
        }
        self.scheduler.heard(cx);
        let greeted = self.control.greeting.as_mut().map(|one| std::mem::take(&mut one.roster));
        if let Some((engine, roster)) = self.control.asks_about.clone().zip(greeted) {
            self.remember(cx, engine, &roster);
        }
        let resumed = self.sessions.values().filter(|session| session.streams() > 0).count();
        if let Some(address) = self.control.connected_address().filter(|_| resumed > 0).cloned() {
            let peer = self.control.address().clone();
            cx.act(PeerAction::Notice(Notice::Reconnected { peer, address, sessions: resumed }));
        }
        let live = self.sessions.values().filter(|one| !matches!(one.phase, Phase::Doubting(_)));
        for id in live.map(|session| session.id).collect::<Vec<_>>() {
            self.attach(cx, id);
        }
    }

    fn broke(&mut self, cx: &mut Context) {
        self.control.disconnect(cx);
        self.detach_all();
        self.control.search(cx);
    }

    /// The connection has gone, with its streams and calls. They wait for the next one.
    fn detach_all(&mut self) {
        self.queued_calls = self.take_calls().into();
        for id in std::mem::take(&mut self.by_stream).into_values() {
            if let Some(session) = self.sessions.get_mut(&id) {
                session.stream = None;
            }
        }
    }

    fn went_away(&self, why: &str) -> Failure {
        let address = self.control.address();
        Reason::PeerLost.because(format!("the sidecar at {address} went away: {why}"))
    }

    fn restarted(&mut self, cx: &mut Context) {
        // A name can move to a new sidecar while the old one still serves what it has.
        let is_well = self.control.searching_since().is_none();
        let moves = |session: &Session| match session.phase {
            Phase::Doubting(_) => true,
            Phase::Running => !is_well && !session.is_answered,
            Phase::Closing => false,
        };
        let moved = self.sessions.extract_if(.., |_, session| moves(session));
        let moved: Vec<_> = moved.map(|(_, session)| session.restart()).collect();
        // None of their early fetches has been answered, so none has written anything.
        for session in &moved {
            self.scheduler.remove(cx, session.id);
            self.scheduler.settle(cx, session.id, false);
        }
        let calls = if is_well { Vec::new() } else { self.take_calls() };
        self.is_retired = true;
        self.outbox.push_back(Outbox::Moved(moved, calls));
        if !is_well {
            self.gone(cx, &self.went_away("it has restarted"));
        }
    }

    fn end_doubts(&mut self, cx: &mut Context) {
        let doubts = self.sessions.values().filter_map(|session| match &session.phase {
            Phase::Doubting(failure) => Some((session.id, failure.clone())),
            _ => None,
        });
        for (id, failure) in doubts.collect::<Vec<_>>() {
            self.fail(cx, id, failure, true);
        }
    }

    fn receive(&mut self, cx: &mut Context, stream: StreamId, envelope: Envelope<ToConsumer>) {
        let Some(&id) = self.by_stream.get(&stream) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        self.control.heard(cx);
        self.scheduler.heard(cx);
        self.last_message = cx.now;
        let is_first = !session.is_answered;
        let message = match session.receive(cx, envelope) {
            Ok(Some(message)) => message,
            Ok(None) => return,
            Err(Gap) => return self.broke(cx),
        };
        let is_running = matches!(session.phase, Phase::Running);
        let news = match message {
            ToConsumer::Opened(opened) => {
                session.is_accepted = true;
                let (owner, engine) = (session.owner, session.opening.open.key.engine.clone());
                self.remember(cx, engine, &opened.roster);
                return self
                    .outbox
                    .extend(is_running.then_some(Outbox::News(owner, News::Opened(opened))));
            }
            ToConsumer::Ready(ready) => {
                self.scheduler.ready(cx, id, ready.tokens);
                News::Ready(ready)
            }
            ToConsumer::Heartbeat => News::Heartbeat,
            ToConsumer::Staged { id: fetch, .. }
            | ToConsumer::Confirmed { id: fetch, .. }
            | ToConsumer::Connected(fetch)
            | ToConsumer::Declined(fetch)
            | ToConsumer::Queued { id: fetch, .. }
            | ToConsumer::Pushed { id: fetch, .. }
            | ToConsumer::FetchFailed { id: fetch, .. } => {
                return self.scheduler.answered(cx, id, fetch, message);
            }
            ToConsumer::Closed if is_running => {
                return self.fail(cx, id, self.went_away("it ended the session"), false);
            }
            ToConsumer::Closed => {
                self.scheduler.settle(cx, id, true);
                return self.drop_session(cx, id, true);
            }
            ToConsumer::Failure { mut failure, no_engine } => {
                if no_engine {
                    failure.message += &whose_address(self.control.address());
                }
                // This lets the producer drop the session.
                session.send(cx, ToProducer::GiveUp);
                if !session.is_accepted && session.streams() == 1 {
                    // No early push has been served, so no slot needs quarantine.
                    self.scheduler.remove(cx, id);
                    self.scheduler.settle(cx, id, true);
                }
                let is_kept = self.control.connected_since().is_some_and(|at| at < session.began);
                if !(no_engine && is_first && is_kept && is_running) {
                    return self.fail(cx, id, failure, true);
                }
                session.phase = Phase::Doubting(failure);
                session.stream = None;
                self.by_stream.remove(&stream);
                cx.act(PeerAction::CloseStream(stream));
                return self.control.check(cx);
            }
        };
        if is_running {
            self.outbox.push_back(Outbox::News(session.owner, news));
        }
    }

    fn deliver_updates(&mut self, cx: &mut Context) {
        while let Some((id, update)) = self.scheduler.updates.pop_front() {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            let news = match update {
                _ if !matches!(session.phase, Phase::Running) => continue,
                Update::Send(_) if session.is_ignored() => News::Failed(
                    Reason::TransportError.because("the producer's sidecar has stopped listening"),
                ),
                Update::Send(message) => {
                    session.send(cx, message);
                    self.control.sent();
                    continue;
                }
                Update::Used(route) => {
                    // The answer to an early fetch may come before any on the session's stream.
                    session.is_answered = true;
                    News::Used(route)
                }
                Update::Landed { source, range } => News::Landed { source, range },
                Update::Failed(failure) => News::Failed(failure),
            };
            self.outbox.push_back(Outbox::News(session.owner, news));
        }
    }

    /// Ends a session that can go no further. With `producer_knows`, it has ended there too.
    fn fail(
        &mut self,
        cx: &mut Context,
        id: SessionId,
        mut failure: Failure,
        producer_knows: bool,
    ) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.is_answered && failure.reason == Reason::PeerUnreachable {
            failure = Reason::PeerLost.because(failure.message);
        }
        if !matches!(session.phase, Phase::Closing) {
            self.outbox.push_back(Outbox::News(session.owner, News::Failed(failure)));
            if !producer_knows {
                session.send(cx, ToProducer::GiveUp);
            }
        }
        self.drop_session(cx, id, producer_knows);
    }

    fn drop_session(&mut self, cx: &mut Context, id: SessionId, producer_knows: bool) {
        let Some(session) = self.sessions.remove(&id) else { return };
        self.last_used = cx.now;
        self.timers.remove(id);
        self.scheduler.remove(cx, id);
        self.scheduler.settle(cx, id, false);
        if let Some(stream) = session.stream {
            self.by_stream.remove(&stream);
            cx.act(PeerAction::CloseStream(stream));
        }
        // A fetch pins nothing, so its producer can be left to drop the session in its own time.
        if !producer_knows && session.opening.chain.is_none() {
            let open = session.opening.open;
            let request = Request::Release {
                key: open.key,
                release: Release::GaveUp(open.digest, open.consumer),
                session: Some(SessionKey { consumer: cx.config.sidecar, session: id }),
            };
            self.outbox.push_back(Outbox::Unheard(request, session.owner.is_wide));
        }
    }
}

/// The producer cannot know by which address it was reached, so its refusal lacks that.
fn whose_address(address: &Address) -> String {
    let is_loopback = address.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let advice = match is_loopback {
        true => {
            ", a loopback address; if that engine is on another machine, mend its sidecar's --listen"
        }
        false => "",
    };
    format!(": {address}{advice}")
}
