//! Joins the leases to the sessions, and keeps each session across its streams.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;

use super::{
    action::{Action, Config, Grant, StreamId, TransferId, Ungranted},
    session::{Context, Phase, Session, refuse},
};
use crate::{
    handoff::{
        Effect, Failure, LeaseId, LeaseView, Leases, Loss, Offer, Reason, Release, SessionId,
        SidecarId, limits,
    },
    layout::Tokens,
    session::{
        Envelope, Fetch, Opened, Opening, Output, Ready, Reply, Request, Roster, Secret,
        SessionKey, Source, ToConsumer, ToProducer, TransferError, deadlines::Deadlines,
    },
};

struct Lease {
    source: Arc<Source>,
    extra: Bytes,
}

/// One start of one consumer's sidecar, for as long as it has sessions here.
struct Peer {
    sessions: usize,
    /// Its sessions that have no stream.
    detached: BTreeSet<SessionId>,
    address: Option<SocketAddr>,
    last_write: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Session(SessionId),
    Probe(SidecarId),
}

pub struct Producer {
    cx: Context,
    table: Leases,
    leases: BTreeMap<LeaseId, Lease>,
    sessions: BTreeMap<SessionId, Session>,
    /// Those of the sessions that fetch a shared prefix.
    fetches: BTreeSet<SessionId>,
    by_stream: BTreeMap<StreamId, SessionId>,
    by_key: BTreeMap<SessionKey, SessionId>,
    by_secret: BTreeMap<Secret, SessionId>,
    peers: BTreeMap<SidecarId, Peer>,
    timers: Deadlines<Timer>,
    last_session: u64,
}

impl Producer {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            cx: Context {
                config,
                now,
                actions: VecDeque::new(),
                transfers: BTreeMap::new(),
                last_transfer: 0,
            },
            table: Leases::new(config.lease, config.remembered),
            leases: BTreeMap::new(),
            sessions: BTreeMap::new(),
            fetches: BTreeSet::new(),
            by_stream: BTreeMap::new(),
            by_key: BTreeMap::new(),
            by_secret: BTreeMap::new(),
            peers: BTreeMap::new(),
            timers: Deadlines::default(),
            last_session: 0,
        }
    }

    /// The next thing to do. Drain it after every other call.
    pub fn poll(&mut self) -> Option<Action> {
        while let Some(effect) = self.table.poll() {
            self.apply(effect);
        }
        self.cx.actions.pop_front()
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline().into_iter().chain(self.table.deadline()).min()
    }

    pub fn live_leases(&self) -> impl Iterator<Item = LeaseView<'_>> {
        self.table.live()
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// The table of leases, for what a rank does to it.
    pub fn table(&mut self, now: Instant) -> &mut Leases {
        self.cx.now = now;
        &mut self.table
    }

    pub fn offer(
        &mut self,
        now: Instant,
        id: LeaseId,
        offer: Offer,
        source: Arc<Source>,
        extra: Bytes,
    ) {
        self.leases.insert(id, Lease { source, extra });
        self.table(now).offer(now, id, offer);
    }

    /// Replaces what is sent along with the lease's final part.
    pub fn set_extra(&mut self, id: LeaseId, extra: Bytes) {
        if let Some(lease) = self.leases.get_mut(&id) {
            lease.extra = extra;
        }
    }

    /// Answers a call about a lease.
    pub fn request(&mut self, now: Instant, request: Request) -> Reply {
        match request {
            Request::Renew(key) => {
                return self.table(now).renew(now, key.id).map_or(Reply::Nothing, Reply::Renewed);
            }
            Request::Release { key, release, session } => {
                self.table(now).release(now, key.id, release);
                let id = session.and_then(|session| self.by_key.get(&session).copied());
                let is_its = |session: &Session| session.opening.open.key == key;
                if let Some(id) = id.filter(|id| self.sessions.get(id).is_some_and(is_its)) {
                    self.remove(id);
                }
            }
            Request::Match(_) | Request::Describe(_) | Request::HandOn(_) | Request::Settle(_) => {}
        }
        Reply::Nothing
    }

    /// The driver has lent a fetch the blocks of each rank, in order, or has not found them.
    pub fn found(
        &mut self,
        now: Instant,
        id: SessionId,
        loans: Result<Vec<(LeaseId, Arc<Source>)>, Failure>,
    ) {
        self.cx.now = now;
        let session = self.sessions.get(&id).filter(|session| session.phase == Phase::Running);
        match (session.map(|session| session.opening.open.num_tokens), loans) {
            (Some(tokens), Ok(loans)) => self.accept(id, loans, tokens),
            (Some(_), Err(failure)) => self.settle(id, Err(failure)),
            (None, loans) => {
                let leases = loans.into_iter().flatten().map(|(lease, _)| lease);
                self.cx.actions.extend(leases.map(Action::Recall));
            }
        }
    }

    /// Ends the fetches that read any of these loans, and tells them why.
    pub fn withdraw(&mut self, now: Instant, why: &str, is_withdrawn: impl Fn(LeaseId) -> bool) {
        self.cx.now = now;
        let reads_one = |id: &&SessionId| {
            self.sessions.get(id).is_some_and(|session| session.loans().any(&is_withdrawn))
        };
        for id in self.fetches.iter().filter(reads_one).copied().collect::<Vec<_>>() {
            self.settle(id, Err(Reason::Evicted.because(why)));
        }
    }

    /// A stream has begun with this message. `secret` is random, for a new session that proposes none.
    pub fn open(
        &mut self,
        now: Instant,
        stream: StreamId,
        opening: Opening,
        ack: u64,
        secret: Secret,
    ) {
        self.cx.now = now;
        let key = session_key(&opening);
        if let Some(&id) = self.by_key.get(&key) {
            return self.resume(id, stream, opening, ack);
        }
        if let Some(failure) = self.refusal(&opening) {
            let envelope = Envelope::refusal(failure);
            return self.cx.actions.extend([Action::Send(stream, envelope), Action::Close(stream)]);
        }
        self.last_session += 1;
        let id = SessionId(self.last_session);
        let peer = self.peers.entry(opening.sidecar).or_insert_with(|| Peer {
            sessions: 0,
            detached: BTreeSet::new(),
            address: None,
            last_write: now,
        });
        peer.sessions += 1;
        let secret =
            opening.secret.filter(|theirs| !self.by_secret.contains_key(theirs)).unwrap_or(secret);
        self.by_secret.insert(secret, id);
        self.by_stream.insert(stream, id);
        self.by_key.insert(key, id);
        match opening.chain.clone() {
            None => self.table.open(now, id, opening.open.clone()),
            Some(chain) => {
                self.fetches.insert(id);
                self.cx.actions.push_back(Action::Find(id, opening.open.clone(), chain));
            }
        }
        self.sessions.insert(id, Session::new(&self.cx, id, stream, opening, secret));
        self.settle(id, Ok(()));
    }

    fn refusal(&mut self, opening: &Opening) -> Option<Failure> {
        if let Some(producer) = opening.resume.producer {
            let stall = self.cx.config.timeouts.stall;
            return Some(Reason::PeerLost.because(match producer == self.cx.config.sidecar {
                true => format!(
                    "the producer's sidecar has ended the session, which had no connection for its \
                     --stall-timeout of {stall:?}"
                ),
                false => "the producer's sidecar has restarted".into(),
            }));
        }
        if opening.chain.is_some() && self.fetches.len() >= limits::FETCH_SESSIONS {
            let limit = limits::FETCH_SESSIONS;
            let why = format!("the source's sidecar is at its limit of {limit} fetches");
            return Some(Reason::Overloaded.because(why));
        }
        let of_peer = self.peers.get(&opening.sidecar).map_or(0, |peer| peer.sessions);
        if of_peer < limits::SESSIONS_PER_PEER && self.sessions.len() < limits::SESSIONS {
            return None;
        }
        let open = &opening.open;
        let release = Release::GaveUp(open.digest, open.consumer.clone());
        self.table.release(self.cx.now, open.key.id, release);
        Some(Reason::Overloaded.because(format!(
            "the producer's sidecar is at its limit of {} loads from one peer or {} in all",
            limits::SESSIONS_PER_PEER,
            limits::SESSIONS
        )))
    }

    fn resume(&mut self, id: SessionId, stream: StreamId, opening: Opening, ack: u64) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let number = |opening: &Opening| opening.resume.stream;
        // A session's number can be guessed, so only one who knows its ticket may take it over.
        if opening.open != session.opening.open || number(&opening) <= number(&session.opening) {
            return self.cx.actions.push_back(Action::Close(stream));
        }
        if let Ok(old) = session.stream {
            self.by_stream.remove(&old);
            self.cx.actions.push_back(Action::Close(old));
        }
        if let Some(peer) = self.peers.get_mut(&opening.sidecar) {
            peer.detached.remove(&id);
        }
        self.by_stream.insert(stream, id);
        session.resume(&mut self.cx, stream, opening, ack);
    }

    pub fn receive(&mut self, now: Instant, stream: StreamId, envelope: Envelope<ToProducer>) {
        self.cx.now = now;
        let Some(&id) = self.by_stream.get(&stream) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let message = match session.receive(envelope) {
            Ok(Some(message)) => message,
            Ok(None) => return,
            Err(_) => return self.stream_ended(now, stream),
        };
        let cx = &mut self.cx;
        let accepted = session.first_lease().is_some();
        let mut result = Ok(());
        match (session.phase, message) {
            (Phase::Failed(_), ToProducer::Done | ToProducer::GiveUp) => return self.remove(id),
            (Phase::Running, ToProducer::Done) => return self.close(id, accepted),
            (Phase::Running, ToProducer::GiveUp) => return self.close(id, false),
            (Phase::Running, ToProducer::Renew) if accepted => {
                self.table.renew(now, session.opening.open.key.id);
            }
            (Phase::Running, ToProducer::Stage(fetch)) => result = session.begin(cx, fetch, None),
            (Phase::Running, ToProducer::Push { fetch, inbox, slot }) => {
                result = session.begin(cx, fetch, Some((inbox, slot)));
            }
            (Phase::Running, ToProducer::Confirm(fetch)) => result = session.confirm(cx, fetch),
            (Phase::Running, ToProducer::StillOpen(fetch)) => session.vouched(cx, fetch),
            (Phase::Running, ToProducer::Abandon(fetch)) => session.forget(cx, fetch),
            (Phase::Running, ToProducer::Open(_)) => result = Err(refuse("a second open")),
            _ => {}
        }
        self.settle(id, result);
    }

    /// The consumer has sent a message that is intact, and that cannot be understood.
    pub fn malformed(&mut self, now: Instant, stream: StreamId, failure: Failure) {
        self.cx.now = now;
        if let Some(&id) = self.by_stream.get(&stream) {
            self.settle(id, Err(failure));
        }
    }

    /// Nothing more comes on this stream: it was closed, it broke, or a message was damaged.
    pub fn stream_ended(&mut self, now: Instant, stream: StreamId) {
        self.cx.now = now;
        let Some(&id) = self.by_stream.get(&stream) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.stream = Err(now);
        self.by_stream.remove(&stream);
        self.cx.actions.push_back(Action::Close(stream));
        let consumer = session.opening.sidecar;
        if let Some(peer) = self.peers.get_mut(&consumer) {
            peer.detached.insert(id);
            peer.address = session.opening.resume.address;
            self.timers.arm(Timer::Probe(consumer), now + self.cx.config.timeouts.consumer_probe);
        }
        self.settle(id, Ok(()));
    }

    /// A probe has found that this consumer's sidecar has died, so its sessions will not resume.
    pub fn consumer_gone(&mut self, now: Instant, consumer: SidecarId) {
        self.cx.now = now;
        let detached = self.peers.get(&consumer).map(|peer| peer.detached.clone());
        for id in detached.into_iter().flatten() {
            self.table.lose(now, id, Loss::Died);
            self.remove(id);
        }
    }

    pub fn stepped(
        &mut self,
        now: Instant,
        transfer: TransferId,
        result: Result<Output, TransferError>,
    ) {
        self.cx.now = now;
        let Some(&(id, fetch)) = self.cx.transfers.get(&transfer) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let wrote = session.stepped(&mut self.cx, fetch, result);
        if let (Ok(true), Some(peer)) = (&wrote, self.peers.get_mut(&session.opening.sidecar)) {
            peer.last_write = now;
        }
        self.settle(id, wrote.map(drop));
    }

    /// Checks a fetch that has come on a data connection.
    pub fn grant(
        &mut self,
        now: Instant,
        secret: Secret,
        fetch: &Fetch,
    ) -> Result<Grant, Ungranted> {
        let session = self.by_secret.get(&secret).and_then(|id| self.sessions.get_mut(id));
        let session = session.ok_or(Ungranted::NoSession)?;
        if session.declines(fetch) {
            return Err(Ungranted::Declined);
        }
        session.grant(fetch).map_err(|failure| {
            self.fail(now, secret, failure);
            Ungranted::NoSession
        })
    }

    /// Ends a session whose fetch on a data connection cannot be served, and tells it why.
    pub fn fail(&mut self, now: Instant, secret: Secret, failure: Failure) {
        self.cx.now = now;
        if let Some(&id) = self.by_secret.get(&secret) {
            self.settle(id, Err(failure));
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.table(now).tick(now);
        for timer in self.timers.take_due(now) {
            match timer {
                Timer::Session(id) => self.tick_session(id),
                Timer::Probe(consumer) => {
                    let peer = self.peers.get(&consumer).filter(|peer| !peer.detached.is_empty());
                    if let Some(address) = peer.and_then(|peer| peer.address) {
                        self.cx.actions.push_back(Action::Probe(consumer, address));
                        self.timers.arm(timer, now + self.cx.config.timeouts.consumer_probe);
                    }
                }
            }
        }
    }

    fn tick_session(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.expiry(&self.cx).is_some_and(|expiry| expiry <= self.cx.now) {
            self.table.lose(self.cx.now, id, Loss::CutOff);
            return self.remove(id);
        }
        let Some(peer) = self.peers.get(&session.opening.sidecar) else { return };
        let result = session.tick(&mut self.cx, peer.last_write);
        self.settle(id, result);
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::End { lease, cause, message } => {
                self.leases.remove(&lease);
                self.cx.actions.push_back(Action::EndLease { lease, cause, message });
            }
            Effect::Accept { session, leases, ready } => {
                let with_source = |id| Some((id, self.leases.get(&id)?.source.clone()));
                self.accept(session, leases.into_iter().filter_map(with_source).collect(), ready);
            }
            Effect::Ready { session: id, ready } => {
                let Some(session) = self.sessions.get_mut(&id) else { return };
                let ready = part(&self.leases, session, ready);
                session.send(&mut self.cx, ToConsumer::Ready(ready));
            }
            Effect::Fail { session, failure, no_engine } => {
                self.end_with(session, failure, no_engine);
            }
        }
    }

    fn accept(&mut self, id: SessionId, leases: Vec<(LeaseId, Arc<Source>)>, ready: Tokens) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let roster = Roster(leases.iter().map(|(_, source)| source.clone()).collect());
        let is_whole = ready >= session.opening.open.num_tokens;
        let is_as_proposed = session.opening.secret == Some(session.secret);
        let other = roster.other_than(session.opening.identity);
        session.early = roster.id().filter(|_| is_whole && is_as_proposed && other.is_none());
        session.accept(leases.into_iter());
        if let Some(address) = session.opening.shares_at.clone().filter(|_| !session.is_fetch) {
            self.cx.actions.push_back(Action::Met(session.opening.open.clone(), address));
        }
        let opened = Opened {
            secret: session.secret,
            sidecar: self.cx.config.sidecar,
            other_identity: other.and_then(|source| source.whole_identity.clone()),
            roster,
            ready: part(&self.leases, session, ready),
        };
        session.send(&mut self.cx, ToConsumer::Opened(Box::new(opened)));
    }

    /// Follows up on whatever has just happened to a session.
    fn settle(&mut self, id: SessionId, result: Result<(), Failure>) {
        if let Err(failure) = result {
            self.table.close(self.cx.now, id, false);
            return self.end_with(id, failure, false);
        }
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.phase == Phase::Closing && session.is_idle() {
            session.send(&mut self.cx, ToConsumer::Closed);
            return self.remove(id);
        }
        if let Some(peer) = self.peers.get(&session.opening.sidecar) {
            self.timers.arm(Timer::Session(id), session.deadline(&self.cx, peer.last_write));
        }
    }

    /// The consumer has ended its load. The lease need not wait for writes, which read only slots.
    fn close(&mut self, id: SessionId, done: bool) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        self.table.close(self.cx.now, id, done);
        self.by_secret.remove(&session.secret);
        session.phase = Phase::Closing;
        session.stop_fetches(&mut self.cx, true);
        session.return_loans(&mut self.cx);
        self.settle(id, Ok(()));
    }

    fn end_with(&mut self, id: SessionId, failure: Failure, no_engine: bool) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if matches!(session.phase, Phase::Failed(_)) {
            return;
        }
        self.by_secret.remove(&session.secret);
        session.phase = Phase::Failed(self.cx.now + self.cx.config.timeouts.stall);
        session.stop_fetches(&mut self.cx, false);
        session.return_loans(&mut self.cx);
        session.send(&mut self.cx, ToConsumer::Failure { failure, no_engine });
        self.settle(id, Ok(()));
    }

    /// Drops a session, which gives its ticket up unless it has been closed already.
    fn remove(&mut self, id: SessionId) {
        let Some(mut session) = self.sessions.remove(&id) else { return };
        self.table.close(self.cx.now, id, false);
        session.stop_fetches(&mut self.cx, false);
        session.return_loans(&mut self.cx);
        self.fetches.remove(&id);
        self.timers.remove(Timer::Session(id));
        if self.by_secret.get(&session.secret) == Some(&id) {
            self.by_secret.remove(&session.secret);
        }
        self.by_key.remove(&session_key(&session.opening));
        if let Ok(stream) = session.stream {
            self.by_stream.remove(&stream);
            self.cx.actions.push_back(Action::Close(stream));
        }
        let consumer = session.opening.sidecar;
        let Some(peer) = self.peers.get_mut(&consumer) else { return };
        peer.sessions -= 1;
        peer.detached.remove(&id);
        if peer.sessions == 0 {
            self.peers.remove(&consumer);
            self.timers.remove(Timer::Probe(consumer));
        }
    }
}

fn session_key(opening: &Opening) -> SessionKey {
    SessionKey { consumer: opening.sidecar, session: opening.resume.session }
}

/// The first rank's extra bytes travel with the final part.
fn part(leases: &BTreeMap<LeaseId, Lease>, session: &Session, tokens: Tokens) -> Ready {
    let first = session.first_lease().filter(|_| tokens >= session.opening.open.num_tokens);
    let extra = first.and_then(|id| leases.get(&id)).map(|lease| lease.extra.clone());
    Ready { tokens, extra: extra.unwrap_or_default() }
}
