//! A producer sidecar's leases, and the sessions that load them.
//!
//! Offers, opens and releases meet in any order. Each offer yields exactly one [`Effect::End`].
//! Each open yields a [`Effect::Fail`], or an [`Effect::Accept`] that one `Fail` may follow. All
//! leases of one ticket on this sidecar end together: a ticket that lacks a rank is useless.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Cause, Consumer, Digest, EngineId, Failure, Key, Reason, Release, TicketId,
    ending::{Ending, Loss, Why, ago, gone},
    pace::{GLANCE, PATIENCE, Pace},
    spent::{Record, Spent},
};
use crate::layout::Tokens;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub ttl: Duration,
    pub max_age: Duration,
}

#[derive(Clone, Debug)]
pub struct Offer {
    pub key: Key,
    pub rank: u32,
    pub digest: Digest,
    pub num_tokens: Tokens,
    pub ready: Tokens,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    pub key: Key,
    pub digest: Digest,
    pub num_tokens: Tokens,
    /// How many leases to wait for.
    pub ranks: u32,
    pub consumer: Consumer,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    /// Stop reading the lease's blocks, then tell its rank.
    End { lease: LeaseId, cause: Cause, message: &'static str },
    /// The session may read these leases, which are in order of rank.
    Accept { session: SessionId, leases: Vec<LeaseId>, ready: Tokens },
    /// Every lease of the session now has this many tokens ready.
    Ready { session: SessionId, ready: Tokens },
    Fail {
        session: SessionId,
        failure: Failure,
        /// Whether it failed because its engine is not attached here.
        no_engine: bool,
    },
}

/// A live lease, for `status`.
pub struct LeaseView<'a> {
    pub lease: LeaseId,
    pub num_tokens: Tokens,
    pub ready: Tokens,
    pub consumer: Option<&'a EngineId>,
    pub expires: Instant,
}

/// One ticket's leases on this sidecar.
struct Handoff {
    engine: EngineId,
    digest: Digest,
    num_tokens: Tokens,
    /// By rank, each with its ready tokens.
    leases: BTreeMap<u32, (LeaseId, Tokens)>,
    expires: Instant,
    /// No renewal reaches past this.
    limit: Instant,
    /// The one engine that may load, and its number of ranks.
    consumer: Option<(EngineId, u32)>,
    /// Consumer ranks that have had their one turn, and when each took it.
    started: BTreeMap<u32, Instant>,
    running: BTreeSet<SessionId>,
    unneeded: bool,
    given_up: Option<Ending>,
}

impl Handoff {
    fn ready(&self) -> Tokens {
        self.leases.values().map(|(_, ready)| *ready).min().unwrap_or_default()
    }

    fn is_bound_elsewhere(&self, consumer: &Consumer) -> bool {
        self.consumer.as_ref().is_some_and(|(engine, _)| *engine != consumer.engine)
    }

    /// Gives a consumer rank its turn, unless it has had it.
    fn start(&mut self, now: Instant, consumer: &Consumer) -> bool {
        self.consumer.get_or_insert_with(|| (consumer.engine.clone(), consumer.num_ranks));
        let is_first = !self.started.contains_key(&consumer.rank);
        self.started.entry(consumer.rank).or_insert(now);
        is_first
    }

    /// For a load that comes second. The first may still run, or have lost its sidecar unnoticed.
    fn taken(&self, now: Instant) -> Failure {
        let by = self.consumer.as_ref().map(|(engine, _)| engine.as_str()).unwrap_or_default();
        let ago = ago(now - self.started.values().copied().min().unwrap_or(now));
        gone(format!(
            "belongs to a load that engine {by:?} began {ago}; a ticket is good for one load"
        ))
    }

    fn finished(&self, now: Instant) -> Option<Ending> {
        let all_came = self.consumer.as_ref().filter(|c| self.started.len() >= c.1 as usize);
        let why = if self.unneeded { Why::Unneeded } else { Why::Loaded };
        let completed = || all_came.map(|(engine, _)| why(engine.clone()).at(now));
        self.running.is_empty().then(|| self.given_up.clone().or_else(completed))?
    }
}

struct Session {
    open: Open,
    /// Set while it waits for the offer: when that is next looked into.
    deadline: Option<Instant>,
    began: Instant,
    /// Its engine's when it began, if its ticket is one that the engine offers on arrival.
    pace: Option<Pace>,
}

#[derive(Default)]
struct Engine {
    /// Those that are attached, and may offer.
    ranks: usize,
    pace: Option<Pace>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Expiry(TicketId),
    Wait(SessionId),
}

pub struct Leases {
    timing: Timing,
    engines: BTreeMap<EngineId, Engine>,
    handoffs: BTreeMap<TicketId, Handoff>,
    sessions: BTreeMap<SessionId, Session>,
    waiting: BTreeSet<(TicketId, SessionId)>,
    timers: BTreeSet<(Instant, Timer)>,
    spent: Spent,
    effects: VecDeque<Effect>,
}

impl Leases {
    /// `remembered` is the size of the table of spent tickets.
    pub fn new(timing: Timing, remembered: usize) -> Self {
        Self {
            timing,
            engines: BTreeMap::new(),
            handoffs: BTreeMap::new(),
            sessions: BTreeMap::new(),
            waiting: BTreeSet::new(),
            timers: BTreeSet::new(),
            spent: Spent::new(remembered),
            effects: VecDeque::new(),
        }
    }

    /// The next thing to do. Drain it after every other call.
    pub fn poll(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(when, _)| *when)
    }

    pub fn tick(&mut self, now: Instant) {
        while let Some(&(_, timer)) = self.timers.first().filter(|(when, _)| *when <= now) {
            match timer {
                Timer::Expiry(id) => self.end(now, id, Why::Expired.at(now)),
                Timer::Wait(session) => self.wait_or_abandon(now, session),
            }
        }
    }

    fn wait_or_abandon(&mut self, now: Instant, id: SessionId) {
        let Some(Session { open, deadline: Some(deadline), began, pace }) =
            self.sessions.get_mut(&id)
        else {
            return;
        };
        let (ttl, name) = (self.timing.ttl, &open.key.engine);
        let has_caught_up = |engine: &Engine| {
            let both = engine.pace.zip(*pace);
            both.is_some_and(|(pace, then)| pace.has_caught_up(now, &then, engine.ranks))
        };
        let failure = if now >= *began + ttl {
            gone(format!("was not offered by all its ranks within {ttl:?}"))
        } else if !self.handoffs.contains_key(&open.key.id)
            && self.engines.get(name).is_some_and(has_caught_up)
        {
            gone(format!(
                "was not offered within {PATIENCE:?}, so engine {name:?} has rejected its request \
                 or never got it"
            ))
        } else {
            self.timers.remove(&(*deadline, Timer::Wait(id)));
            *deadline = (now + GLANCE).min(*began + ttl);
            self.timers.insert((*deadline, Timer::Wait(id)));
            return;
        };
        self.abandon(now, id, failure);
    }

    /// A rank of an engine that offers each derived ticket on arrival has begun a step.
    pub fn step(&mut self, now: Instant, engine: &EngineId, is_idle: bool) {
        if let Some(engine) = self.engines.get_mut(engine) {
            engine.pace.get_or_insert_default().report(now, is_idle);
        }
    }

    pub fn attach(&mut self, engine: EngineId) {
        self.engines.entry(engine).or_default().ranks += 1;
    }

    pub fn detach(&mut self, now: Instant, engine: &EngineId, rank: u32) {
        let held =
            |handoff: &Handoff| handoff.engine == *engine && handoff.leases.contains_key(&rank);
        let ids: Vec<_> =
            self.handoffs.iter().filter(|(_, h)| held(h)).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.end(now, id, Why::Detached(rank).at(now)));
        match self.engines.get_mut(engine) {
            Some(Engine { ranks: ranks @ 2.., .. }) => *ranks -= 1,
            _ => drop(self.engines.remove(engine)),
        }
        // An open that waits for this rank's offer would wait in vain.
        let waiting = self.sessions.iter().filter(|(_, s)| s.deadline.is_some());
        let orphans = waiting.filter(|(_, s)| s.open.key.engine == *engine).map(|(id, _)| *id);
        for session in orphans.collect::<Vec<_>>() {
            let failure = gone(format!("names engine {engine:?}, whose rank {rank} has detached"));
            self.abandon(now, session, failure);
        }
    }

    pub fn offer(&mut self, now: Instant, lease: LeaseId, offer: Offer) {
        self.tick(now);
        let id = offer.key.id;
        let refusal = match (self.spent.get(id), self.handoffs.get(&id)) {
            (Some(Record::Ended(ending)), _) if ending.cause() == Cause::Released => {
                Some((Cause::Released, ""))
            }
            (Some(Record::Ended(_)), _) => {
                Some((Cause::Refused, "the ticket is spent; mint another"))
            }
            (_, Some(known)) if known.leases.contains_key(&offer.rank) => {
                Some((Cause::Refused, "this rank has already offered the ticket"))
            }
            (_, Some(known))
                if (known.digest, known.num_tokens) != (offer.digest, offer.num_tokens) =>
            {
                Some((Cause::Refused, "another rank has offered the ticket for another prompt"))
            }
            _ => None,
        };
        if let Some((cause, message)) = refusal {
            return self.effects.push_back(Effect::End { lease, cause, message });
        }
        let handoff = self.handoffs.entry(id).or_insert_with(|| Handoff {
            engine: offer.key.engine,
            digest: offer.digest,
            num_tokens: offer.num_tokens,
            leases: BTreeMap::new(),
            expires: now,
            limit: now,
            consumer: None,
            started: BTreeMap::new(),
            running: BTreeSet::new(),
            unneeded: false,
            given_up: None,
        });
        handoff.leases.insert(offer.rank, (lease, offer.ready));
        handoff.limit = now + self.timing.max_age;
        self.restart_ttl(now, id);
        self.waiters(id).into_iter().for_each(|session| self.decide(now, session));
        for (release, ending) in self.spent.take_early(id) {
            self.release_as(now, id, release, ending);
        }
    }

    /// An offer of this ticket could not become a lease, so nobody need wait for one.
    pub fn refuse(&mut self, now: Instant, id: TicketId, rank: u32) {
        if !self.handoffs.get(&id).is_some_and(|handoff| handoff.leases.contains_key(&rank)) {
            self.withdraw(now, id);
        }
    }

    /// Ends a ticket's leases as refused, because one of its ranks has broken the rules.
    pub fn withdraw(&mut self, now: Instant, id: TicketId) {
        self.end(now, id, Why::Refused.at(now));
    }

    /// The ticket's own engine will not compute its prompt.
    pub fn reject(&mut self, now: Instant, id: TicketId) {
        self.end(now, id, Why::Rejected.at(now));
    }

    /// Grows a rank's lease, which restarts both its TTL and its age.
    pub fn extend(&mut self, now: Instant, id: TicketId, rank: u32, ready: Tokens) {
        self.tick(now);
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        let before = handoff.ready();
        let Some(lease) = handoff.leases.get_mut(&rank) else { return };
        lease.1 = ready;
        handoff.limit = now + self.timing.max_age;
        let ready = handoff.ready();
        if ready > before {
            self.effects
                .extend(handoff.running.iter().map(|&session| Effect::Ready { session, ready }));
        }
        self.restart_ttl(now, id);
    }

    pub fn open(&mut self, now: Instant, session: SessionId, open: Open) {
        self.tick(now);
        let engine = self.engines.get(&open.key.engine).filter(|_| open.key.id.is_derived());
        let pace = engine.and_then(|engine| engine.pace);
        let deadline = now + pace.map_or(self.timing.ttl, |_| self.timing.ttl.min(PATIENCE));
        self.waiting.insert((open.key.id, session));
        self.timers.insert((deadline, Timer::Wait(session)));
        self.sessions.insert(session, Session { open, deadline: Some(deadline), began: now, pace });
        self.decide(now, session);
    }

    /// Ends a session from the consumer's side. One that is not `done` gives its ticket up.
    pub fn close(&mut self, now: Instant, session: SessionId, done: bool) {
        self.close_as(now, session, done, Why::GaveUp);
    }

    /// Gives up the ticket of a session whose consumer will not come back.
    pub fn lose(&mut self, now: Instant, session: SessionId, loss: Loss) {
        self.close_as(now, session, false, |engine| Why::Lost(engine, loss));
    }

    fn close_as(
        &mut self,
        now: Instant,
        session: SessionId,
        done: bool,
        why: impl FnOnce(EngineId) -> Why,
    ) {
        let Some(Session { open, deadline, .. }) = self.forget(session) else { return };
        let ending = why(open.consumer.engine.clone()).at(now);
        let id = open.key.id;
        match self.handoffs.get_mut(&id) {
            Some(handoff) if deadline.is_none() => {
                // An engine that has lost its sidecar may have declined the ticket since, and the
                // loss is the better explanation.
                if !done && (handoff.given_up.is_none() || matches!(ending.why, Why::Lost(..))) {
                    handoff.given_up = Some(ending);
                }
                self.settle(now, id);
            }
            _ => self.release_as(now, id, Release::GaveUp(open.digest, open.consumer), ending),
        }
    }

    /// Restarts the TTL. Returns it, or `None` if the ticket is spent.
    pub fn renew(&mut self, now: Instant, id: TicketId) -> Option<Duration> {
        self.tick(now);
        self.restart_ttl(now, id);
        let spent = matches!(self.spent.get(id), Some(Record::Ended(_)));
        (!spent).then_some(self.timing.ttl)
    }

    pub fn release(&mut self, now: Instant, id: TicketId, release: Release) {
        let ending = Why::from(&release).at(now);
        self.release_as(now, id, release, ending);
    }

    /// `ending` is what later loads are told, if this release ends the ticket.
    fn release_as(&mut self, now: Instant, id: TicketId, release: Release, ending: Ending) {
        if matches!(release, Release::Rejected(_)) && !self.waiters(id).is_empty() {
            return;
        }
        match (release, self.handoffs.get_mut(&id)) {
            (Release::Rejected(_), Some(handoff)) => {
                if handoff.consumer.is_none() {
                    self.end(now, id, ending);
                }
            }
            (Release::Declined(digest, by), _) => self.decline(now, id, digest, &by, ending),
            (Release::Ticket(None), _) if id.is_derived() => {}
            (Release::Ticket(None), _) => self.end(now, id, ending),
            (release, None) => {
                let ends_waits = matches!(release, Release::Ticket(_));
                self.spent.remember(id, release, ending);
                for session in if ends_waits { self.waiters(id) } else { Vec::new() } {
                    self.fail_if_released_early(now, session);
                }
            }
            (Release::Ticket(Some(digest)), Some(handoff)) => {
                if digest == handoff.digest {
                    self.end(now, id, ending);
                }
            }
            (Release::GaveUp(digest, by) | Release::Unneeded(digest, by), Some(handoff))
                if digest != handoff.digest
                    || handoff.is_bound_elsewhere(&by)
                    || handoff.started.contains_key(&by.rank) => {}
            (Release::GaveUp(..), Some(handoff)) => {
                handoff.given_up.get_or_insert(ending);
                self.settle(now, id);
            }
            (Release::Unneeded(_, by), Some(handoff)) => {
                handoff.unneeded |= handoff.start(now, &by);
                self.settle(now, id);
            }
        }
    }

    fn decline(
        &mut self,
        now: Instant,
        id: TicketId,
        digest: Option<Digest>,
        by: &EngineId,
        ending: Ending,
    ) {
        let loading = self.handoffs.get_mut(&id).filter(|handoff| handoff.consumer.is_some());
        if let Some(handoff) = loading {
            let is_its_own = handoff.consumer.as_ref().is_some_and(|(engine, _)| engine == by);
            let fits = digest.map_or(!id.is_derived(), |digest| digest == handoff.digest);
            if is_its_own && fits {
                handoff.given_up.get_or_insert(ending);
            }
            return self.settle(now, id);
        }
        let waiting = self.waiters(id);
        let mut opens = waiting.iter().filter_map(|id| self.sessions.get(id)).map(|s| &s.open);
        if !opens.any(|open| open.consumer.engine != *by) {
            self.release_as(now, id, Release::Ticket(digest), ending);
        }
    }

    pub fn live(&self) -> impl Iterator<Item = LeaseView<'_>> {
        self.handoffs.values().flat_map(|handoff| {
            handoff.leases.values().map(|&(lease, ready)| LeaseView {
                lease,
                num_tokens: handoff.num_tokens,
                ready,
                consumer: handoff.consumer.as_ref().map(|(engine, _)| engine),
                expires: handoff.expires,
            })
        })
    }

    /// Accepts or fails a waiting session, unless an offer is still to come.
    fn decide(&mut self, now: Instant, session: SessionId) {
        let Some(Session { open, deadline, .. }) = self.sessions.get_mut(&session) else { return };
        let (id, engine) = (open.key.id, &open.key.engine);
        let failure = match (self.spent.get(id), self.handoffs.get_mut(&id)) {
            (Some(Record::Ended(ending)), _) => ending.failure(now, engine),
            _ if !self.engines.contains_key(engine) => {
                let failure = gone(format!(
                    "names engine {engine:?}, which is not attached as a producer at that address"
                ));
                self.forget(session);
                return self.effects.push_back(Effect::Fail { session, failure, no_engine: true });
            }
            (_, None) => return self.fail_if_released_early(now, session),
            (_, Some(h)) if (h.digest, h.num_tokens) != (open.digest, open.num_tokens) => {
                Reason::PromptMismatch.because(
                    "the ticket was made for another prompt, LoRA, cache salt or image; send each \
                     request the ticket of its own prefill",
                )
            }
            (_, Some(Handoff { given_up: Some(ending), .. })) => ending.failure(now, engine),
            (_, Some(h)) if h.is_bound_elsewhere(&open.consumer) => h.taken(now),
            (_, Some(h)) if h.leases.len() < open.ranks as usize => return,
            (_, Some(handoff)) => {
                if !handoff.start(now, &open.consumer) {
                    let failure = handoff.taken(now);
                    return self.fail(session, failure);
                }
                handoff.running.insert(session);
                self.waiting.remove(&(id, session));
                if let Some(deadline) = deadline.take() {
                    self.timers.remove(&(deadline, Timer::Wait(session)));
                }
                let leases = handoff.leases.values().map(|(lease, _)| *lease).collect();
                self.effects.push_back(Effect::Accept { session, leases, ready: handoff.ready() });
                return self.restart_ttl(now, id);
            }
        };
        self.fail(session, failure);
    }

    fn fail_if_released_early(&mut self, now: Instant, session: SessionId) {
        let Some(Session { open, .. }) = self.sessions.get(&session) else { return };
        let Some(Record::Early(releases)) = self.spent.get(open.key.id) else { return };
        let ends_it = |(release, _): &&(Release, Ending)| match release {
            Release::Ticket(digest) => *digest == Some(open.digest),
            Release::GaveUp(digest, _) => *digest == open.digest,
            Release::Unneeded(..) | Release::Declined(..) | Release::Rejected(_) => false,
        };
        if let Some((_, ending)) = releases.iter().find(ends_it) {
            let failure = ending.failure(now, &open.key.engine);
            self.fail(session, failure);
        }
    }

    fn restart_ttl(&mut self, now: Instant, id: TicketId) {
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        self.timers.remove(&(handoff.expires, Timer::Expiry(id)));
        handoff.expires = (now + self.timing.ttl).min(handoff.limit);
        self.timers.insert((handoff.expires, Timer::Expiry(id)));
    }

    fn settle(&mut self, now: Instant, id: TicketId) {
        if let Some(ending) = self.handoffs.get(&id).and_then(|handoff| handoff.finished(now)) {
            self.end(now, id, ending);
        }
    }

    fn end(&mut self, now: Instant, id: TicketId, ending: Ending) {
        if matches!(self.spent.get(id), Some(Record::Ended(_))) {
            return;
        }
        let cause = ending.cause();
        let mut sessions = self.waiters(id);
        if let Some(handoff) = self.handoffs.remove(&id) {
            self.timers.remove(&(handoff.expires, Timer::Expiry(id)));
            sessions.extend(handoff.running);
            let message = if cause == Cause::Refused {
                "an offer or extension of it was refused"
            } else {
                ""
            };
            let leases = handoff.leases.into_values();
            self.effects.extend(leases.map(|(lease, _)| Effect::End { lease, cause, message }));
        }
        for session in sessions {
            if let Some(Session { open, .. }) = self.sessions.get(&session) {
                self.fail(session, ending.failure(now, &open.key.engine));
            }
        }
        self.spent.end(id, ending);
    }

    /// Fails a session and gives its ticket up, which may fail the ticket's other sessions.
    fn abandon(&mut self, now: Instant, session: SessionId, failure: Failure) {
        if self.sessions.contains_key(&session) {
            self.close(now, session, false);
            self.effects.push_back(Effect::Fail { session, failure, no_engine: false });
        }
    }

    fn fail(&mut self, session: SessionId, failure: Failure) {
        self.forget(session);
        self.effects.push_back(Effect::Fail { session, failure, no_engine: false });
    }

    fn forget(&mut self, id: SessionId) -> Option<Session> {
        let session = self.sessions.remove(&id)?;
        if let Some(deadline) = session.deadline {
            self.waiting.remove(&(session.open.key.id, id));
            self.timers.remove(&(deadline, Timer::Wait(id)));
        } else if let Some(handoff) = self.handoffs.get_mut(&session.open.key.id) {
            handoff.running.remove(&id);
        }
        Some(session)
    }

    fn waiters(&self, id: TicketId) -> Vec<SessionId> {
        let sessions = (id, SessionId(0))..=(id, SessionId(u64::MAX));
        self.waiting.range(sessions).map(|(_, session)| *session).collect()
    }
}
