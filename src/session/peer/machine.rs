//! One start of one producer's sidecar: its connection, and the work that depends on that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    calls::{Call, Calls},
    control::{Change, Control},
    scheduler::Scheduler,
    session::{Phase, Session},
};
use crate::{
    handoff::{Address, EngineId, Failure, Reason, SessionId, SidecarId},
    layout::Assignment,
    session::{
        Devices, Reply, Request, Roster, Support,
        action::{CallId, Context, Event, LoadId, Notice, PeerAction, StreamId},
        deadlines::Deadlines,
        load::{Owner, Wants},
        path::PathView,
        phases::Outage,
    },
};

/// The engines whose rosters are remembered. A sidecar serves a few.
const ROSTERS: usize = 64;

/// A peer for `status`.
pub struct PeerView {
    pub address: Address,
    pub paths: Vec<PathView>,
}

/// What a peer cannot do under its own lock, and leaves to the consumer.
pub enum Mail {
    /// A load has been planned, and wants this of the part with that index, at another peer.
    Planned(LoadId, usize, Wants),
    /// Every byte of a load has landed, so the cells that no stream fills can be zeroed.
    Landed(LoadId, Assignment),
    Failed(Owner, Failure),
    Called(CallId, Result<Reply, Failure>),
    /// The producer may never have heard that a session ended, so it is to be told by a call.
    Unheard {
        request: Request,
        is_wide: bool,
    },
    /// This peer is retired, so these belong to the next one at its address.
    Moved(Vec<Session>, Vec<Call>),
}

/// What decides how long a peer is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// It has work, and has yet to answer.
    Dialling,
    Working,
    /// It is unused, and worth keeping until this time.
    Idle(Instant),
    /// It is unused, and either retired or unknown.
    Worthless,
}

pub struct Machine {
    pub control: Control,
    pub(super) scheduler: Scheduler,
    pub(super) sessions: BTreeMap<SessionId, Session>,
    pub(super) by_stream: BTreeMap<StreamId, SessionId>,
    pub(super) timers: Deadlines<SessionId>,
    /// The sessions that have a range on its way.
    pub(super) transferring: BTreeSet<SessionId>,
    /// When any session last had a message.
    pub(super) last_message: Instant,
    pub(super) last_used: Instant,
    pub(super) outage: Outage,
    rosters: BTreeMap<EngineId, Roster>,
    calls: Calls,
    /// Whether new work goes to another peer. It is dropped once its own work has ended.
    pub is_retired: bool,
    pub(super) mail: Vec<Mail>,
    /// As it is, and as the consumer last saw it.
    uses: [Use; 2],
}

impl Machine {
    pub fn new(cx: &Context, address: Address) -> Self {
        Self {
            control: Control::new(address),
            scheduler: Scheduler::new(cx),
            sessions: BTreeMap::new(),
            by_stream: BTreeMap::new(),
            timers: Deadlines::default(),
            transferring: BTreeSet::new(),
            last_message: cx.now,
            last_used: cx.now,
            outage: Outage::new(cx.now),
            rosters: BTreeMap::new(),
            calls: Calls::default(),
            is_retired: false,
            mail: Vec::new(),
            uses: [Use::Worthless; 2],
        }
    }

    pub fn view(&self) -> PeerView {
        let paths = self.scheduler.paths.views().collect();
        PeerView { address: self.control.address().clone(), paths }
    }

    /// The start that has answered.
    pub fn sidecar(&self) -> Option<SidecarId> {
        self.control.greeting.as_ref().map(|greeting| greeting.sidecar)
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub fn is_in_use(&self) -> bool {
        !(self.sessions.is_empty() && self.calls.is_empty())
    }

    pub(super) fn has_mail(&self) -> bool {
        !self.mail.is_empty() || self.uses[0] != self.uses[1]
    }

    pub(super) fn take_mail(&mut self) -> (Vec<Mail>, Use) {
        self.uses[1] = self.uses[0];
        (std::mem::take(&mut self.mail), self.uses[0])
    }

    pub fn add_call(&mut self, cx: &Context, call: Call) {
        // It may have retired since the consumer chose it.
        if self.is_retired {
            return self.mail.push(Mail::Moved(Vec::new(), vec![call]));
        }
        self.last_used = cx.now;
        if let Request::Describe(engine) = &call.request {
            self.control.asks_about.get_or_insert_with(|| engine.clone());
        }
        self.calls.push(call);
    }

    pub fn roster(&self, engine: &EngineId) -> Option<&Roster> {
        self.rosters.get(engine)
    }

    /// This sidecar itself has no roster to give.
    pub(super) fn remember(&mut self, cx: &Context, engine: EngineId, roster: &Roster) {
        if self.sidecar() == Some(cx.config.sidecar) || roster.id().is_none() {
            return;
        }
        if self.rosters.len() >= ROSTERS && !self.rosters.contains_key(&engine) {
            self.rosters.clear();
        }
        self.rosters.insert(engine, roster.clone());
    }

    /// Connects the paths between two devices before any load needs them. If they cannot be had, the
    /// load will say why.
    pub fn prepare(&mut self, cx: &mut Context, devices: &Devices, support: Support) {
        if !self.is_retired {
            self.scheduler.paths.prepare(cx, &self.control, devices, support, true).ok();
        }
    }

    pub(super) fn handle(&mut self, cx: &mut Context, event: Event) {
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
                self.scheduler.heard(cx, cx.now);
            }
            // A stream ends early only with its connection, or through damage to the connection.
            Event::StreamEnded(stream) if self.by_stream.contains_key(&stream) => self.broke(cx),
            Event::Broke(_) | Event::Pong(_) | Event::StreamEnded(_) => {}
            Event::Called(id, result) => {
                let Some(call) = self.calls.answered(cx, id) else { return };
                if let (Request::Describe(engine), Ok(Reply::Described(roster))) =
                    (call.request, &result)
                {
                    self.remember(cx, engine, roster);
                }
                self.control.heard(cx);
                self.mail.push(Mail::Called(id, result));
            }
            Event::Received(stream, envelope) => self.receive(cx, stream, envelope),
            Event::PathConnected(id, result) => self.scheduler.path_connected(cx, id, result),
            Event::Stepped(id, result) => self.scheduler.stepped(cx, id, result),
            Event::Progressed(id) => self.scheduler.read_meter(cx, id),
            Event::Fenced(id) => self.scheduler.fenced(id),
        }
    }

    /// Does all that has become possible.
    pub(super) fn flush(&mut self, cx: &mut Context) {
        self.scheduler.read_meters(cx, false);
        self.deliver_updates(cx);
        self.scheduler.dispatch(cx);
        self.deliver_updates(cx);
        self.calls.send(cx, &mut self.control);
        self.control.tick(cx, self.is_in_use(), self.scheduler.is_moving());
        self.note_phases(cx);
        let timeouts = &cx.config.timeouts;
        self.uses[0] = match (self.is_in_use(), self.sidecar(), self.control.searching_since()) {
            (true, None, _) => Use::Dialling,
            (true, Some(_), _) => Use::Working,
            (false, None, _) => Use::Worthless,
            (false, ..) if self.is_retired => Use::Worthless,
            (false, _, Some(since)) => Use::Idle(since + timeouts.stall),
            (false, _, None) => Use::Idle(self.last_used + timeouts.idle_peer),
        };
    }

    pub(super) fn deadline(&self, cx: &Context) -> Option<Instant> {
        let control = self.control.deadline(cx, self.is_in_use(), self.scheduler.is_moving());
        let deadlines =
            [control, self.scheduler.deadline(cx), self.timers.deadline(), self.calls.deadline(cx)];
        deadlines.into_iter().flatten().min()
    }

    pub(super) fn tick(&mut self, cx: &mut Context) {
        self.timers.take_due(cx.now).into_iter().for_each(|id| self.tick_session(cx, id));
        while let Some(call) = self.calls.take_stalled(cx) {
            self.mail.push(Mail::Called(call.id, Err(self.control.silence(cx))));
        }
        self.scheduler.tick(cx, &self.control);
    }

    /// Ends all its work with this failure.
    fn gone(&mut self, cx: &mut Context, failure: &Failure) {
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.fail(cx, id, failure.clone(), false);
        }
        for call in self.calls.take_all() {
            self.mail.push(Mail::Called(call.id, Err(failure.clone())));
        }
        self.close(cx);
    }

    /// Retires it, and closes all that it has open. It must have no work.
    pub fn close(&mut self, cx: &mut Context) {
        self.is_retired = true;
        self.control.close(cx);
        self.scheduler.paths.close(cx);
    }

    fn connected(&mut self, cx: &mut Context, replaces: bool) {
        if replaces {
            self.detach_all();
        }
        self.scheduler.heard(cx, cx.now);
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

    pub(super) fn broke(&mut self, cx: &mut Context) {
        self.control.disconnect(cx);
        self.detach_all();
        self.control.search(cx);
    }

    /// The connection has gone, with its streams and calls. They wait for the next one.
    fn detach_all(&mut self) {
        self.calls.requeue();
        for id in std::mem::take(&mut self.by_stream).into_values() {
            if let Some(session) = self.sessions.get_mut(&id) {
                session.stream = None;
            }
        }
    }

    pub(super) fn went_away(&self, why: &str) -> Failure {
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
            self.scheduler.forget(cx, session.id, false);
        }
        let calls = if is_well { Vec::new() } else { self.calls.take_all() };
        self.is_retired = true;
        self.mail.push(Mail::Moved(moved, calls));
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
}
