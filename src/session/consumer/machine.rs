//! Joins loads, holds and releases to their peers.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    action::{Action, Config, Context, Event, JobId, LoadId, Owner, PeerId},
    calls::{Calls, Kind},
    directory::Directory,
    load::{Accepted, Load, LoadRequest, LoadView, Wants},
    peer::{Call, News, Outbox, Peer, PeerView},
    phases::Phases,
    session::Session,
};
use crate::{
    handoff::{Address, End, Failure, Key, Open, Reason, Release, Ticket, limits},
    layout::Tokens,
    reuse::Query,
    session::{Devices, Opening, Request, Resume, deadlines::Deadlines},
};

/// The holds that may wait for rosters at once. Others leave the connecting to their loads.
const PREPARING: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Peer(PeerId),
    Load(LoadId),
}

pub struct Consumer {
    cx: Context,
    loads: BTreeMap<LoadId, Load>,
    /// The sessions of those loads.
    sessions: usize,
    directory: Directory,
    calls: Calls,
    /// The loads to come, by the job that asks for their rosters.
    preparing: BTreeMap<JobId, LoadRequest>,
    timers: Deadlines<Timer>,
    /// The peers that something has happened to since they were last flushed.
    touched: BTreeSet<PeerId>,
}

impl Consumer {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            cx: Context { config, now, peer: PeerId(0), actions: VecDeque::new(), last_id: 0 },
            loads: BTreeMap::new(),
            sessions: 0,
            directory: Directory::default(),
            calls: Calls::default(),
            preparing: BTreeMap::new(),
            timers: Deadlines::default(),
            touched: BTreeSet::new(),
        }
    }

    /// The next thing to do. Drain it after every other call.
    pub fn poll(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline().into_iter().chain(self.calls.deadline()).min()
    }

    pub fn loads(&self) -> impl Iterator<Item = LoadView<'_>> {
        self.loads.values().map(Load::view)
    }

    /// The phases and the peer that a running load would report if it ended now.
    pub fn time_of(&self, now: Instant, id: LoadId) -> (Phases, Option<&Address>) {
        let load = self.loads.get(&id);
        load.map(|load| load.time_so_far(now, self.directory.outage(now))).unwrap_or_default()
    }

    /// The other sidecars that have answered.
    pub fn peers(&self) -> impl Iterator<Item = PeerView<'_>> {
        let is_other = |peer: &&Peer| {
            let greeting = peer.control.greeting.as_ref();
            greeting.is_some_and(|greeting| greeting.sidecar != self.cx.config.sidecar)
        };
        self.directory.peers.values().filter(is_other).map(Peer::view)
    }

    /// Whether no load, session or call is left.
    pub fn is_idle(&self) -> bool {
        self.loads.is_empty()
            && self.calls.is_idle()
            && !self.directory.peers.values().any(Peer::is_in_use)
    }

    /// Opens a session with every sidecar of the ticket, read or not, so that every lease ends.
    pub fn load(&mut self, now: Instant, id: LoadId, request: LoadRequest) {
        self.cx.now = now;
        let mut load = Load::new(now, id, request.clone());
        let ticket = &request.ticket;
        if let Err(failure) = self.check_room(ticket) {
            let report = load.report(End::Broken(failure));
            self.cx.actions.push_back(Action::EndLoad(id, report));
            if request.chain.is_none() {
                let release = Release::GaveUp(request.digest, request.consumer);
                let request = Request::Release { key: ticket.key.clone(), release, session: None };
                self.start(Kind::Farewell, request, addresses(ticket));
            }
            return;
        }
        for (index, (address, ranks)) in ticket.sidecars.iter().enumerate() {
            let session = self.cx.next_session();
            let opening = Opening {
                open: Open {
                    key: ticket.key.clone(),
                    digest: request.digest,
                    num_tokens: ticket.num_tokens,
                    ranks: *ranks,
                    consumer: request.consumer.clone(),
                },
                identity: request.identity.id(),
                sidecar: self.cx.config.sidecar,
                heartbeat: self.cx.config.timeouts.heartbeat,
                request_id: request.request_id.clone(),
                resume: Resume {
                    session,
                    stream: 0,
                    producer: None,
                    address: self.cx.config.address,
                },
                chain: request.chain.clone(),
                shares_at: request.shares_at.clone(),
                secret: request.may_guess().then_some(request.secret),
            };
            let owner = Owner { load: id, index, is_wide: is_wide(ticket.sidecars.len()) };
            let peer = self.directory.resolve(&mut self.cx, address, owner.is_wide);
            load.add_part(peer, session);
            let session = Session::new(&self.cx, session, owner, opening);
            self.with_peer(peer, |peer, cx| peer.add_session(cx, session));
        }
        load.keep_time(now, self.directory.outage(now));
        self.sessions += load.parts.len();
        self.loads.insert(id, load);
        self.timers.arm(Timer::Load(id), now + self.longest_wait());
        self.flush();
    }

    pub fn cancel(&mut self, now: Instant, id: LoadId) {
        self.finish(now, id, End::Cancelled);
    }

    /// The driver has zeroed a load's padding, or has failed to.
    pub fn padded(&mut self, now: Instant, id: LoadId, result: Result<(), Failure>) {
        self.finish(now, id, result.map_or_else(End::Broken, |()| End::Complete));
    }

    /// Renews a ticket's leases at these addresses until they have ended, or for the maximum age.
    pub fn hold(&mut self, now: Instant, key: Key, addresses: Vec<Address>) -> JobId {
        self.cx.now = now;
        self.start(Kind::Hold, Request::Renew(key), addresses)
    }

    /// Connects the paths that such a load would take, while its request still queues.
    pub fn prepare(&mut self, now: Instant, request: LoadRequest) {
        self.cx.now = now;
        let ticket = &request.ticket;
        let mut known = ticket.sidecars.iter().filter_map(|(at, _)| self.directory.find(at));
        if is_wide(ticket.sidecars.len()) || known.any(|peer| peer.is_own(&self.cx)) {
            return;
        }
        if self.connect_ahead(&request).is_none() && self.preparing.len() < PREPARING {
            let describe = Request::Describe(ticket.key.engine.clone());
            let job =
                self.calls.start(&mut self.cx, Kind::Once, describe, addresses(ticket), false);
            if self.calls.is_running(job) {
                self.preparing.insert(job, request);
            }
        }
        self.flush();
    }

    /// Returns `None` if a roster is not known.
    fn connect_ahead(&mut self, request: &LoadRequest) -> Option<()> {
        let ticket = &request.ticket;
        let roster = |(address, _): &(Address, u32)| {
            self.directory.find(address)?.roster(&ticket.key.engine)
        };
        let rosters: Vec<_> = ticket.sidecars.iter().map(roster).collect::<Option<_>>()?;
        let mut sources = Vec::new();
        for ((address, _), roster) in ticket.sidecars.iter().zip(&rosters) {
            sources
                .extend(roster.0.iter().map(|one| (address, one.device.clone(), roster.support())));
        }
        // Only the ranks that it would read, since each path may cost a queue pair.
        let pairings = request.assign(&rosters).map(|one| one.pairings).unwrap_or_default();
        for (address, theirs, support) in pairings.iter().map(|one| sources[one.source].clone()) {
            let devices = Devices { ours: request.device.clone(), theirs };
            let peer = self.directory.resolve(&mut self.cx, address, false);
            self.with_peer(peer, |peer, cx| peer.prepare(cx, &devices, support));
        }
        Some(())
    }

    pub fn end_hold(&mut self, id: JobId) {
        self.calls.cancel(id);
    }

    /// Releases a ticket at these addresses. Unless it is `once`, a failure is tried again.
    pub fn release(
        &mut self,
        now: Instant,
        key: Key,
        release: Release,
        addresses: Vec<Address>,
        once: bool,
    ) -> JobId {
        self.cx.now = now;
        let kind = if once { Kind::Once } else { Kind::Release };
        self.start(kind, Request::Release { key, release, session: None }, addresses)
    }

    /// Asks one sidecar, once, how much of a prompt is shared there.
    pub fn query(&mut self, now: Instant, address: Address, query: Query) -> JobId {
        self.cx.now = now;
        self.start(Kind::Once, Request::Match(query), vec![address])
    }

    pub fn handle(&mut self, now: Instant, peer: PeerId, event: Event) {
        self.cx.now = now;
        self.with_peer(peer, |peer, cx| peer.handle(cx, event));
        self.flush();
    }

    pub fn tick(&mut self, now: Instant) {
        self.cx.now = now;
        self.calls.tick(&self.cx);
        for timer in self.timers.take_due(now) {
            match timer {
                Timer::Peer(id) => self.with_peer(id, Peer::tick),
                Timer::Load(id) => {
                    let Some(load) = self.loads.get(&id) else { continue };
                    let limit = self.longest_wait();
                    if now < load.last_landed + limit {
                        self.timers.arm(timer, load.last_landed + limit);
                    } else {
                        let why = format!("the producer sent no bytes for {limit:?}");
                        self.end_load(id, End::Broken(Reason::Stalled.because(why)));
                    }
                }
            }
        }
        self.flush();
    }

    /// A producer ends every wait by its own limits. This is the bound for one that does not.
    fn longest_wait(&self) -> Duration {
        let config = &self.cx.config;
        config.lease.max_age + config.lease.ttl + config.timeouts.stall
    }

    fn check_room(&self, ticket: &Ticket) -> Result<(), Failure> {
        let full = |limit, what| {
            Err(Reason::Overloaded.because(format!(
                "this sidecar is at its limit of {limit} {what}; send less, or add decode sidecars"
            )))
        };
        let wanted = ticket.sidecars.len();
        if is_wide(wanted) && self.sessions + wanted > limits::SESSIONS / 2 {
            return full(limits::SESSIONS / 2, "loads for tickets that name so many sidecars");
        }
        if self.sessions + wanted > limits::SESSIONS {
            return full(limits::SESSIONS, "loads");
        }
        let mut peers = ticket.sidecars.iter().filter_map(|(at, _)| self.directory.find(at));
        if peers.any(|peer| peer.session_count() >= limits::SESSIONS_PER_PEER) {
            return full(limits::SESSIONS_PER_PEER, "loads from one peer");
        }
        Ok(())
    }

    fn start(&mut self, kind: Kind, request: Request, addresses: Vec<Address>) -> JobId {
        let is_wide = is_wide(addresses.len());
        let id = self.calls.start(&mut self.cx, kind, request, addresses, is_wide);
        self.flush();
        id
    }

    fn finish(&mut self, now: Instant, id: LoadId, end: End) {
        self.cx.now = now;
        self.end_load(id, end);
        self.flush();
    }

    fn end_load(&mut self, id: LoadId, end: End) {
        self.keep_time(id);
        let Some(load) = self.loads.remove(&id) else { return };
        self.sessions -= load.parts.len();
        self.timers.remove(Timer::Load(id));
        let done = end == End::Complete;
        // The outcome goes first, since it is what an engine is waiting for.
        self.cx.actions.push_back(Action::EndLoad(id, load.report(end)));
        for part in &load.parts {
            self.with_peer(part.peer, |peer, cx| peer.close_session(cx, part.session, done));
        }
    }

    fn keep_time(&mut self, id: LoadId) {
        if let Some(load) = self.loads.get_mut(&id) {
            load.keep_time(self.cx.now, self.directory.outage(self.cx.now));
        }
    }

    fn with_peer(&mut self, id: PeerId, work: impl FnOnce(&mut Peer, &mut Context)) {
        if let Some(peer) = self.directory.peers.get_mut(&id) {
            self.cx.peer = id;
            work(peer, &mut self.cx);
            self.touched.insert(id);
        }
    }

    /// Follows every consequence of what has just happened.
    fn flush(&mut self) {
        loop {
            if let Some(id) = self.touched.pop_first() {
                self.flush_peer(id);
            } else if let Some(due) = self.calls.due.pop_front() {
                let peer = self.directory.resolve(&mut self.cx, &due.address, due.is_wide);
                let call = Call { id: due.id, request: due.request, since: self.cx.now };
                self.with_peer(peer, |peer, cx| peer.add_call(cx, call));
            } else if let Some(id) = self.directory.admit(&self.cx) {
                self.touched.insert(id);
            } else {
                return;
            }
        }
    }

    fn flush_peer(&mut self, id: PeerId) {
        let Some(peer) = self.directory.peers.get_mut(&id) else { return };
        self.cx.peer = id;
        peer.flush(&mut self.cx);
        if !peer.outbox.is_empty() {
            let address = peer.control.address().clone();
            for item in std::mem::take(&mut peer.outbox) {
                self.deliver(&address, item);
            }
            self.touched.insert(id);
            return;
        }
        let deadline = peer.deadline(&self.cx);
        let review = self.directory.review(&mut self.cx, id);
        if !self.directory.peers.contains_key(&id) {
            self.timers.remove(Timer::Peer(id));
        } else if let Some(when) = deadline.into_iter().chain(review).min() {
            self.timers.arm(Timer::Peer(id), when);
        }
    }

    fn deliver(&mut self, address: &Address, item: Outbox) {
        match item {
            Outbox::News(owner, news) => self.hear(owner, news),
            Outbox::Called(id, result) => {
                let job = self.calls.answered(&mut self.cx, id, result);
                if let Some(request) = job.and_then(|job| self.preparing.remove(&job)) {
                    self.connect_ahead(&request);
                }
            }
            Outbox::Unheard(request, is_wide) => {
                let addresses = vec![address.clone()];
                self.calls.start(&mut self.cx, Kind::Farewell, request, addresses, is_wide);
            }
            Outbox::Moved(sessions, calls) => {
                let id = self.directory.resolve(&mut self.cx, address, false);
                for session in sessions {
                    if let Some(load) = self.loads.get_mut(&session.owner.load) {
                        load.parts[session.owner.index].peer = id;
                        load.drop_guess();
                        self.keep_time(session.owner.load);
                        self.with_peer(id, |peer, cx| peer.add_session(cx, session));
                    }
                }
                self.with_peer(id, |peer, cx| calls.into_iter().for_each(|c| peer.add_call(cx, c)));
            }
        }
    }

    /// Starts a load's streams, as far as each part is ready or is `guessed` to be.
    fn fetch(&mut self, id: LoadId, wants: Wants, guessed: Option<Tokens>) {
        let parts = self.loads.get(&id).into_iter().flat_map(|load| &load.parts);
        let parts: Vec<_> =
            parts.map(|p| (p.peer, p.session, guessed.unwrap_or(p.ready.tokens))).collect();
        for ((peer, session, ready), (support, streams)) in parts.into_iter().zip(wants) {
            self.with_peer(peer, |peer, cx| peer.fetch(cx, session, support, streams, ready));
        }
    }

    fn hear(&mut self, Owner { load: id, index, .. }: Owner, news: News) {
        let Some(load) = self.loads.get_mut(&id) else { return };
        match news {
            News::Failed(failure) => {
                load.failed = Some(index);
                return self.end_load(id, End::Broken(failure));
            }
            News::Heartbeat => {
                let renew = !load.is_waiting_for_prefill();
                let session = load.parts[index].session;
                let peer = load.parts[index].peer;
                return self.with_peer(peer, |peer, cx| peer.answer_heartbeat(cx, session, renew));
            }
            News::Used(route) => return load.used(index, route),
            News::Transferring(is_so) => load.parts[index].is_transferring = is_so,
            News::Ready(ready) => load.parts[index].ready = ready,
            News::Landed { source, range } => load.landed(self.cx.now, index, source, range),
            News::Guess(roster) => {
                let tokens = load.request.ticket.num_tokens;
                if let Some(wants) = load.guess(roster) {
                    self.fetch(id, wants, Some(tokens));
                }
            }
            News::Opened(opened) => {
                let accepted = load.opened(index, opened);
                let part = &load.parts[index];
                let (peer, session, ready) = (part.peer, part.session, part.ready.tokens);
                match accepted {
                    Ok(Accepted::Waiting) => {}
                    Ok(Accepted::AsGuessed) => {
                        self.with_peer(peer, |peer, cx| peer.keep_guess(cx, session, ready));
                    }
                    Ok(Accepted::Planned(wants)) => {
                        self.with_peer(peer, |peer, cx| peer.drop_guess(cx, session));
                        self.fetch(id, wants, None);
                    }
                    Err(failure) => return self.end_load(id, End::Broken(failure)),
                }
            }
        }
        self.keep_time(id);
        if let Some(assignment) = self.loads.get_mut(&id).and_then(Load::take_padding) {
            self.cx.actions.push_back(Action::Pad(id, assignment));
        }
    }
}

fn addresses(ticket: &Ticket) -> Vec<Address> {
    ticket.sidecars.iter().map(|(address, _)| address.clone()).collect()
}

fn is_wide(sidecars: usize) -> bool {
    sidecars > limits::NARROW_TICKET
}
