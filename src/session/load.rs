//! One load, from its ticket to its outcome: its plan, and what has landed from each of its peers.
//!
//! It has a lock of its own, which each peer takes under its own lock. It calls no peer.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Devices, Opened, Ready, Roster, RosterId, Route, Secret, Support,
    action::LoadId,
    phases::{Activity, Outage, Phase, Phases, Stopwatch},
    request::{LoadRequest, Report},
};
use crate::{
    cache::MAX_POOLS,
    handoff::{self, Address, End, Failure, Reason},
    layout::{Assignment, Incompatible, Plan, Share, Tokens},
};

/// A load for `status`.
pub struct LoadView {
    pub id: LoadId,
    pub request: Arc<LoadRequest>,
    pub valid_tokens: Tokens,
    pub began: Instant,
    /// These two are what it would report if it ended now.
    pub phases: Phases,
    pub peer: Option<Address>,
}

/// What one load wants of one producer rank.
pub struct Wanted {
    pub load: LoadId,
    pub source: u32,
    pub secret: Secret,
    pub devices: Devices,
    /// As the producer sees it.
    pub share: Arc<Share>,
    /// As it lies in our pool.
    pub plan: Arc<Plan>,
    /// Whether it is of a shared prefix, which gives way to handoffs.
    pub yields: bool,
    /// Set until the session is known to be accepted. It is the roster that the plan is for.
    pub early: Option<RosterId>,
}

/// What one of a load's sidecars serves, and the streams that are wanted of it.
pub struct Wants {
    pub support: Support,
    pub streams: Vec<Wanted>,
}

/// A session's load, and the place of the session's sidecar in the ticket.
#[derive(Clone)]
pub struct Owner {
    pub id: LoadId,
    pub load: Arc<Mutex<Load>>,
    pub index: usize,
    /// Whether the ticket names more sidecars than an engine usually has.
    pub is_wide: bool,
}

/// What follows from a session's acceptance.
pub enum Accepted {
    /// Another session has yet to be.
    Waiting,
    /// The plan of its early fetches holds.
    AsGuessed,
    /// This plan, by part, replaces any other.
    Planned(Vec<Wants>),
}

/// A load's dealings with one of its ticket's sidecars.
struct Part {
    outage: Outage,
    opened: Option<Box<Opened>>,
    ready: Ready,
    /// By source: the stream's place among the load's, and its plan.
    streams: BTreeMap<u32, (usize, Arc<Plan>)>,
    slowest: Option<Route>,
    is_transferring: bool,
    bytes_landed: u64,
}

impl Part {
    fn new(now: Instant) -> Self {
        Self {
            outage: Outage::new(now),
            opened: None,
            ready: Ready::default(),
            streams: BTreeMap::new(),
            slowest: None,
            is_transferring: false,
            bytes_landed: 0,
        }
    }

    fn bytes_ready(&self) -> u64 {
        self.streams.values().map(|(_, plan)| plan.bytes_ready(self.ready.tokens)).sum()
    }
}

pub struct Load {
    id: LoadId,
    request: Arc<LoadRequest>,
    parts: Vec<Part>,
    state: handoff::Load,
    /// Set from when it is planned until its padding is zeroed.
    assignment: Option<Assignment>,
    /// The roster that it was planned for before its session was accepted.
    guess: Option<RosterId>,
    /// Whether its plan is final.
    is_planned: bool,
    total_bytes: u64,
    began: Instant,
    queued: Option<Duration>,
    pub last_landed: Instant,
    stopwatch: Stopwatch,
}

impl Load {
    pub fn new(now: Instant, id: LoadId, request: Arc<LoadRequest>) -> Self {
        let state = handoff::Load::new(
            request.policy,
            request.ticket.num_tokens,
            request.cached,
            &request.layout,
        );
        Self {
            id,
            parts: request.ticket.sidecars.iter().map(|_| Part::new(now)).collect(),
            request,
            state,
            assignment: None,
            guess: None,
            is_planned: false,
            total_bytes: 0,
            began: now,
            queued: None,
            last_landed: now,
            stopwatch: Stopwatch::default(),
        }
    }

    pub fn view(&self, now: Instant) -> LoadView {
        let mut stopwatch = self.stopwatch.clone();
        stopwatch.switch(now, None);
        let (phases, part) = stopwatch.read();
        LoadView {
            id: self.id,
            request: self.request.clone(),
            valid_tokens: self.state.valid_tokens(),
            began: self.began,
            phases,
            peer: self.address(part),
        }
    }

    /// Books its time so far. Call it whenever its phase may have changed.
    pub fn keep_time(&mut self, now: Instant) {
        let first = |phase, is_it: &dyn Fn(&Part) -> bool| {
            let part = self.parts.iter().position(is_it)?;
            Some(Activity { phase, part, outage: self.parts[part].outage.clone() })
        };
        let num_tokens = self.request.ticket.num_tokens;
        let activity = first(Phase::WaitForOffer, &|part| part.opened.is_none())
            .or_else(|| first(Phase::Transfer, &|part| part.is_transferring))
            .or_else(|| first(Phase::Queue, &|part| part.bytes_landed < part.bytes_ready()))
            .or_else(|| first(Phase::WaitForOffer, &|part| part.ready.tokens < num_tokens))
            // Only its padding is left.
            .or_else(|| first(Phase::Transfer, &|_| true));
        self.stopwatch.switch(now, activity);
    }

    fn address(&self, part: usize) -> Option<Address> {
        self.request.ticket.sidecars.get(part).map(|(address, _)| address.clone())
    }

    /// A part's session has come to the peer with this clock. Any early fetches stayed at its last.
    pub fn joined(&mut self, index: usize, outage: Outage) {
        self.parts[index].outage = outage;
        self.guess = None;
    }

    pub fn ready(&mut self, index: usize, ready: Ready) {
        self.parts[index].ready = ready;
    }

    /// Says whether any of a part's ranges is on its way.
    pub fn transferring(&mut self, index: usize, is_so: bool) {
        self.parts[index].is_transferring = is_so;
    }

    /// Plans its early fetches. If the roster does not suit, the producer's answer will show why.
    pub fn guess(&mut self, roster: Roster) -> Option<Wants> {
        let is_whole = roster.0.len() == self.request.ticket.sidecars.first()?.1 as usize;
        let is_alike = roster.other_than(self.request.identity.id()).is_none();
        let id = roster.id().filter(|_| is_whole && is_alike && !self.is_planned)?;
        let mut wants = self.plan(&[(self.request.secret, roster)], Some(id)).ok()?;
        self.guess = Some(id);
        wants.pop()
    }

    pub fn opened(&mut self, index: usize, mut opened: Box<Opened>) -> Result<Accepted, Failure> {
        if self.parts[index].opened.is_some() {
            return Err(Reason::TransportError.because("the producer accepted a session twice"));
        }
        let identity = &self.request.identity;
        if opened.roster.other_than(identity.id()).is_some() {
            return Err(identity.mismatch(opened.other_identity.as_deref()));
        }
        let is_guessed = self.guess.is_some()
            && self.guess == opened.roster.id()
            && opened.secret == self.request.secret;
        let ticket = &self.request.ticket;
        let is_kept = ticket.key.engine.is_cache();
        opened.roster.0.truncate(if is_kept {
            MAX_POOLS
        } else {
            ticket.sidecars[index].1 as usize
        });
        self.parts[index].ready = opened.ready.clone();
        self.parts[index].opened = Some(opened);
        if self.parts.iter().any(|part| part.opened.is_none()) {
            return Ok(Accepted::Waiting);
        }
        self.is_planned = true;
        if is_guessed {
            return Ok(Accepted::AsGuessed);
        }
        let all = self.parts.iter().flat_map(|part| &part.opened);
        let all: Vec<_> = all.map(|opened| (opened.secret, opened.roster.clone())).collect();
        self.plan(&all, None).map(Accepted::Planned).map_err(|why| match why.downcast_ref() {
            Some(Incompatible::Missing(_)) if is_kept => {
                Reason::Evicted.because("the source no longer keeps all shards of the prefix")
            }
            _ => Reason::Incompatible.because(why),
        })
    }

    /// `sessions` are in the order of its parts.
    fn plan(
        &mut self,
        sessions: &[(Secret, Roster)],
        early: Option<RosterId>,
    ) -> Result<Vec<Wants>, Box<dyn std::error::Error>> {
        let request = &self.request;
        let num_tokens = request.ticket.num_tokens;
        let assignment =
            request.assign(&sessions.iter().map(|(_, roster)| roster).collect::<Vec<_>>())?;

        // The pairings are in the order of their sources.
        let mut pairings = assignment.pairings.iter().peekable();
        let mut places = 0..;
        let mut plans = Vec::new();
        let mut wants = Vec::new();
        for (part, (secret, roster)) in self.parts.iter_mut().zip(sessions) {
            part.streams.clear();
            let mut streams = Vec::new();
            for ((source, described), place) in (0..).zip(&roster.0).zip(&mut places) {
                // A rank that holds nothing for this one has no pairing.
                let Some(pairing) = pairings.next_if(|one| one.source == place) else { continue };
                let plan =
                    Arc::new(Plan::new(request.layout.clone(), &pairing.consumer, num_tokens)?);
                part.streams.insert(source, (plans.len(), plan.clone()));
                plans.push(plan.clone());
                if plan.bytes() > 0 {
                    let ours = request.device.clone();
                    streams.push(Wanted {
                        load: self.id,
                        source,
                        secret: *secret,
                        devices: Devices { ours, theirs: described.device.clone() },
                        share: Arc::new(pairing.producer.clone()),
                        plan,
                        yields: request.chain.is_some(),
                        early,
                    });
                }
            }
            wants.push(Wants { support: roster.support(), streams });
        }
        self.total_bytes = plans.iter().map(|plan| plan.bytes()).sum();
        self.state.plan(plans);
        self.assignment = Some(assignment);
        Ok(wants)
    }

    pub fn used(&mut self, index: usize, route: Route) {
        let slowest = &mut self.parts[index].slowest;
        if slowest.is_none_or(|slowest| slowest.fabric < route.fabric) {
            *slowest = Some(route);
        }
    }

    pub fn landed(&mut self, now: Instant, index: usize, source: u32, range: Range<u64>) {
        if self.queued.is_none() {
            let prefill = self.overlaps().then(|| self.stopwatch.read().0[Phase::WaitForOffer]);
            self.queued = Some((now - self.began).saturating_sub(prefill.unwrap_or_default()));
        }
        self.last_landed = now;
        self.parts[index].bytes_landed += range.end - range.start;
        if let Some((stream, _)) = self.parts[index].streams.get(&source) {
            self.state.landed(*stream, range);
        }
    }

    /// Whether it has all that prefill has made so far. It then renews no lease, so that a prefill
    /// that has stopped still lets them expire.
    pub fn is_waiting_for_prefill(&self) -> bool {
        let ready = self.parts.iter().map(Part::bytes_ready);
        self.is_planned && self.state.bytes_landed() >= ready.sum()
    }

    /// Once every byte has landed, returns what says which cells are left to zero.
    pub fn take_padding(&mut self) -> Option<Assignment> {
        let is_final = |part: &Part| part.ready.tokens >= self.request.ticket.num_tokens;
        let has_all = self.state.bytes_landed() == self.total_bytes;
        (self.is_planned && has_all && self.parts.iter().all(is_final))
            .then(|| self.assignment.take())?
    }

    /// `failed` is the part whose session has failed.
    pub fn report(&mut self, now: Instant, end: End, failed: Option<usize>) -> Report {
        self.stopwatch.switch(now, None);
        let (phases, part) = self.stopwatch.read();
        let extra = self.parts.first().filter(|_| end == End::Complete);
        Report {
            extra: extra.map(|part| part.ready.extra.clone()).unwrap_or_default(),
            outcome: self.state.outcome(end),
            routes: self.parts.iter().filter_map(|part| part.slowest).collect(),
            num_tokens: self.request.ticket.num_tokens,
            cached: self.request.cached,
            bytes: self.state.bytes_landed(),
            phases,
            peer: self.address(failed.unwrap_or(part)),
            queued: self.queued,
            overlaps: self.overlaps(),
        }
    }

    fn overlaps(&self) -> bool {
        self.request.chain.is_none() && self.request.ticket.key.id.is_derived()
    }
}
