//! Joins loads, holds and releases to their peers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    action::{Action, Context},
    calls::{Calls, Kind},
    directory::Directory,
};
use crate::{
    handoff::{Address, End, Failure, Key, Open, Reason, Release, SessionId, Ticket, limits},
    reuse,
    session::{
        Devices, Opening, Request, Resume,
        action::{Config, JobId, LoadId, PeerId},
        deadlines::Deadlines,
        load::{Load, LoadView, Owner},
        peer::{Call, Machine, Mail, PeerView, Session},
        phases::Phase,
        request::LoadRequest,
    },
};

/// The holds that may wait for rosters at once. Others leave the connecting to their loads.
const PREPARING: usize = 256;

struct Running {
    load: Arc<Mutex<Load>>,
    /// Where the session of each of its parts is.
    parts: Vec<(PeerId, SessionId)>,
}

pub struct Consumer {
    cx: Context,
    loads: BTreeMap<LoadId, Running>,
    /// The sessions of those loads.
    sessions: usize,
    directory: Directory,
    calls: Calls,
    /// The loads to come, by the job that asks for their rosters.
    preparing: BTreeMap<JobId, LoadRequest>,
    timers: Deadlines<LoadId>,
}

impl Consumer {
    pub fn new(config: Config, now: Instant) -> Self {
        let cx = Context::new(config, now);
        Self {
            directory: Directory::new(&cx),
            cx,
            loads: BTreeMap::new(),
            sessions: 0,
            calls: Calls::default(),
            preparing: BTreeMap::new(),
            timers: Deadlines::default(),
        }
    }

    /// The next thing to do. Drain it after every other call.
    pub fn poll(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When [`Self::tick`] next has work. Each peer has a deadline of its own.
    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [self.timers.deadline(), self.calls.deadline(), self.directory.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Has every load hear of all that has landed, so that [`Self::loads`] is up to date.
    pub fn count_progress(&mut self, now: Instant) {
        self.cx.now = now;
        let parts = self.loads.values().flat_map(|running| &running.parts);
        for peer in parts.map(|(peer, _)| *peer).collect::<BTreeSet<_>>() {
            self.directory.change(&self.cx, peer, Machine::count_progress);
        }
        self.flush();
    }

    pub fn loads(&self, now: Instant) -> impl Iterator<Item = LoadView> {
        self.loads.values().map(move |running| running.load.lock().view(now))
    }

    /// How a running load is doing, for the fetch whose round it is.
    pub fn progress(&self, now: Instant, id: LoadId) -> Option<reuse::Progress> {
        let LoadView { phases, peer, valid_tokens, .. } =
            self.loads.get(&id)?.load.lock().view(now);
        let peer = peer?;
        let paths = self.directory.look(&peer, Machine::view).into_iter().flat_map(|one| one.paths);
        Some(reuse::Progress {
            valid: valid_tokens,
            waited: phases.total() - phases[Phase::Queue],
            peer,
            heard: paths.map(|path| path.heard).max(),
        })
    }

    /// The other sidecars that have answered.
    pub fn peers(&self) -> impl Iterator<Item = PeerView> {
        let view = |peer: &Machine| {
            peer.sidecar().filter(|id| *id != self.cx.config.sidecar).map(|_| peer.view())
        };
        self.directory.peers().filter_map(move |peer| peer.look(view))
    }

    /// Whether no load, session or call is left.
    pub fn is_idle(&self) -> bool {
        self.loads.is_empty()
            && self.calls.is_idle()
            && !self.directory.peers().any(|peer| peer.look(Machine::is_in_use))
    }

    /// Opens a session with every sidecar of the ticket, read or not, so that every lease ends.
    pub fn load(&mut self, now: Instant, id: LoadId, request: LoadRequest) {
        self.cx.now = now;
        let request = Arc::new(request);
        let load = Arc::new(Mutex::new(Load::new(now, id, request.clone())));
        let ticket = &request.ticket;
        if let Err(failure) = self.check_room(ticket) {
            self.cx.act(Action::EndLoad(id, load.lock().report(now, End::Broken(failure), None)));
            if request.chain.is_none() {
                let release = Release::GaveUp(request.digest, request.consumer.clone());
                let request = Request::Release { key: ticket.key.clone(), release, session: None };
                self.start(Kind::Farewell, request, addresses(ticket));
            }
            return;
        }
        load.lock().keep_time(now);
        let is_wide = is_wide(ticket.sidecars.len());
        let mut parts = Vec::new();
        for (index, (address, ranks)) in ticket.sidecars.iter().enumerate() {
            let owner = Owner { id, load: load.clone(), index, is_wide };
            let session = Session::new(&self.cx, owner, self.opening(&request, *ranks));
            let peer = self.directory.resolve(&self.cx, address, is_wide);
            parts.push((peer, session.id));
            self.directory.change(&self.cx, peer, |peer, cx| peer.add_session(cx, session));
        }
        self.sessions += parts.len();
        self.loads.insert(id, Running { load, parts });
        self.timers.arm(id, now + self.longest_wait());
        self.flush();
    }

    fn opening(&self, request: &LoadRequest, ranks: u32) -> Opening {
        let config = &self.cx.config;
        let session = SessionId(self.cx.next_id());
        Opening {
            open: Open {
                key: request.ticket.key.clone(),
                digest: request.digest,
                num_tokens: request.ticket.num_tokens,
                ranks,
                consumer: request.consumer.clone(),
            },
            identity: request.identity.id(),
            sidecar: config.sidecar,
            heartbeat: config.timeouts.heartbeat,
            request_id: request.request_id.clone(),
            resume: Resume { session, stream: 0, producer: None, address: config.address },
            chain: request.chain.clone(),
            shares_at: request.shares_at.clone(),
            secret: request.may_guess().then_some(request.secret),
        }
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
        let start = |(at, _): &(Address, u32)| self.directory.look(at, Machine::sidecar)?;
        let mut starts = ticket.sidecars.iter().filter_map(start);
        if is_wide(ticket.sidecars.len()) || starts.any(|id| id == self.cx.config.sidecar) {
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
            self.directory.look(address, |peer| peer.roster(&ticket.key.engine).cloned())?
        };
        let rosters: Vec<_> = ticket.sidecars.iter().map(roster).collect::<Option<_>>()?;
        let mut sources = Vec::new();
        for ((address, _), roster) in ticket.sidecars.iter().zip(&rosters) {
            sources
                .extend(roster.0.iter().map(|one| (address, one.device.clone(), roster.support())));
        }
        // Only the ranks that it would read, since each path may cost a queue pair.
        let pairings = request
            .assign(&rosters.iter().collect::<Vec<_>>())
            .map(|one| one.pairings)
            .unwrap_or_default();
        for (address, theirs, support) in pairings.iter().map(|one| sources[one.source].clone()) {
            let devices = Devices { ours: request.device.clone(), theirs };
            let peer = self.directory.resolve(&self.cx, address, false);
            self.directory.change(&self.cx, peer, |peer, cx| peer.prepare(cx, &devices, support));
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

    /// Makes one call to one sidecar, once.
    pub fn call(&mut self, now: Instant, address: Address, request: Request) -> JobId {
        self.cx.now = now;
        self.start(Kind::Once, request, vec![address])
    }

    /// Reads the mail that a peer has.
    pub fn visit(&mut self, now: Instant, peer: PeerId) {
        self.cx.now = now;
        self.directory.unvisited.insert(peer);
        self.flush();
    }

    pub fn tick(&mut self, now: Instant) {
        self.cx.now = now;
        self.calls.tick(&self.cx);
        self.directory.tick(&self.cx);
        let limit = self.longest_wait();
        for id in self.timers.take_due(now) {
            let Some(running) = self.loads.get(&id) else { continue };
            let until = running.load.lock().last_landed + limit;
            if now < until {
                self.timers.arm(id, until);
            } else {
                let why = format!("the producer sent no bytes for {limit:?}");
                self.end_load(id, End::Broken(Reason::Stalled.because(why)), None);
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
        let count = |(at, _): &(Address, u32)| self.directory.look(at, Machine::session_count);
        if ticket.sidecars.iter().filter_map(count).any(|n| n >= limits::SESSIONS_PER_PEER) {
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
        self.end_load(id, end, None);
        self.flush();
    }

    /// `failed` is the part whose session has failed.
    fn end_load(&mut self, id: LoadId, end: End, failed: Option<usize>) {
        let Some(Running { load, parts }) = self.loads.remove(&id) else { return };
        self.sessions -= parts.len();
        self.timers.remove(id);
        let done = end == End::Complete;
        // The sessions close first, or one could plan writes to tokens that the report calls valid.
        for (peer, session) in parts {
            self.directory.change(&self.cx, peer, |peer, cx| peer.close_session(cx, session, done));
        }
        let report = load.lock().report(self.cx.now, end, failed);
        self.cx.act(Action::EndLoad(id, report));
    }

    /// Follows every consequence of what has just happened. The peers are driven last, since an
    /// outcome is what an engine is waiting for.
    fn flush(&mut self) {
        loop {
            if let Some(id) = self.directory.unvisited.pop_first() {
                if let Some((address, mail)) = self.directory.visit(&self.cx, id) {
                    mail.into_iter().for_each(|mail| self.read(&address, mail));
                }
            } else if let Some(due) = self.calls.due.pop_front() {
                let peer = self.directory.resolve(&self.cx, &due.address, due.is_wide);
                let call = Call { id: due.id, request: due.request, since: self.cx.now };
                self.directory.change(&self.cx, peer, |peer, cx| peer.add_call(cx, call));
            } else if !self.directory.admit(&self.cx) {
                return self.directory.drive_changed(&mut self.cx);
            }
        }
    }

    fn read(&mut self, address: &Address, mail: Mail) {
        match mail {
            Mail::Planned(id, index, wants) => {
                let Some(running) = self.loads.get(&id) else { return };
                let (peer, session) = running.parts[index];
                self.directory
                    .change(&self.cx, peer, |peer, cx| peer.fetch(cx, session, wants, None));
            }
            Mail::Landed(id, assignment) if self.loads.contains_key(&id) => {
                self.cx.act(Action::Pad(id, assignment));
            }
            Mail::Landed(..) => {}
            Mail::Failed(owner, why) => {
                self.end_load(owner.id, End::Broken(why), Some(owner.index))
            }
            Mail::Called(id, result) => {
                let job = self.calls.answered(&mut self.cx, id, result);
                if let Some(request) = job.and_then(|job| self.preparing.remove(&job)) {
                    self.connect_ahead(&request);
                }
            }
            Mail::Unheard { request, is_wide } => {
                let addresses = vec![address.clone()];
                self.calls.start(&mut self.cx, Kind::Farewell, request, addresses, is_wide);
            }
            Mail::Moved(sessions, calls) => self.adopt(address, sessions, calls),
        }
    }

    /// Gives the work of a retired peer to the next one at its address.
    fn adopt(&mut self, address: &Address, sessions: Vec<Session>, calls: Vec<Call>) {
        let next = self.directory.resolve(&self.cx, address, false);
        self.directory.change(&self.cx, next, |peer, cx| {
            calls.into_iter().for_each(|call| peer.add_call(cx, call));
        });
        for session in sessions {
            let id = session.id;
            let running = self.loads.get_mut(&session.owner.id);
            let has_ended = running.is_none();
            running.into_iter().for_each(|running| running.parts[session.owner.index].0 = next);
            self.directory.change(&self.cx, next, |peer, cx| {
                peer.add_session(cx, session);
                // Its load ended while it was in the mail, and its ticket has yet to be given up.
                if has_ended {
                    peer.close_session(cx, id, false);
                }
            });
        }
    }
}

fn addresses(ticket: &Ticket) -> Vec<Address> {
    ticket.sidecars.iter().map(|(address, _)| address.clone()).collect()
}

fn is_wide(sidecars: usize) -> bool {
    sidecars > limits::NARROW_TICKET
}
