//! One load, from its ticket to its outcome: its sessions, its plan, and what has landed.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    action::{LoadId, PeerId, Report},
    phases::{Activity, Phase, Phases, Stopwatch},
    stream::Wanted,
};
use crate::{
    handoff::{
        self, Address, Consumer, Device, Digest, End, Failure, Identity, Policy, Reason, SessionId,
        Ticket,
    },
    layout::{self, Assignment, Incompatible, Layout, Need, Plan, Tokens},
    reuse::Chain,
    session::{Devices, Opened, Ready, Roster, RosterId, Route, Secret, Support},
};

/// What a rank asks for.
#[derive(Clone)]
pub struct LoadRequest {
    /// For logs.
    pub request_id: Arc<str>,
    pub ticket: Ticket,
    pub digest: Digest,
    pub cached: Tokens,
    pub consumer: Consumer,
    pub policy: Policy,
    pub identity: Arc<Identity>,
    pub layout: Arc<Layout>,
    pub device: Device,
    /// These two are as in [`crate::session::Opening`].
    pub chain: Option<Arc<Chain>>,
    pub shares_at: Option<Address>,
    /// Random. It names the load's session to early fetches.
    pub secret: Secret,
}

impl LoadRequest {
    /// Only a lease at one sidecar is fetched early. With more, one could serve its part of a plan
    /// that another's answer then overturns. A load that overwrites cached tokens waits too, so that
    /// a refusal is known to have left them alone.
    pub(super) fn may_guess(&self) -> bool {
        self.chain.is_none()
            && self.ticket.sidecars.len() == 1
            && self.layout.untouched(self.cached) == self.cached
    }

    /// Decides what comes from which rank, given the roster of each of the ticket's sidecars.
    pub(super) fn assign(&self, rosters: &[&Roster]) -> Result<Assignment, Incompatible> {
        let need = Need {
            layout: &self.layout,
            num_tokens: self.ticket.num_tokens,
            cached: self.cached,
            rank: self.consumer.rank,
            salt: self.ticket.key.id.salt(),
        };
        let described = rosters.iter().flat_map(|roster| &roster.0);
        let sources = described.map(|one| &*one.layout);
        layout::assign(&need, &sources.collect::<Vec<_>>())
    }
}

/// A load for `status`.
pub struct LoadView<'a> {
    pub id: LoadId,
    pub request: &'a LoadRequest,
    pub valid_tokens: Tokens,
    pub began: Instant,
}

/// For each of a load's sessions, what its sidecar serves and the streams that are wanted of it.
pub(super) type Wants = Vec<(Support, Vec<Wanted>)>;

/// What follows from a session's acceptance.
pub(super) enum Accepted {
    /// Another session has yet to be.
    Waiting,
    /// The plan of its early fetches holds.
    AsGuessed,
    /// This plan replaces any other.
    Planned(Wants),
}

/// A load's dealings with one of its ticket's sidecars.
pub(super) struct Part {
    pub peer: PeerId,
    pub session: SessionId,
    opened: Option<Box<Opened>>,
    pub ready: Ready,
    /// By source: the stream's place among the load's, and its plan.
    streams: BTreeMap<u32, (usize, Arc<Plan>)>,
    slowest: Option<Route>,
    pub is_transferring: bool,
    bytes_landed: u64,
}

impl Part {
    fn bytes_ready(&self) -> u64 {
        self.streams.values().map(|(_, plan)| plan.bytes_ready(self.ready.tokens)).sum()
    }
}

pub(super) struct Load {
    id: LoadId,
    pub request: LoadRequest,
    pub parts: Vec<Part>,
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
    stopwatch: Stopwatch<PeerId>,
    /// The part whose session has failed.
    pub failed: Option<usize>,
}

impl Load {
    pub fn new(now: Instant, id: LoadId, request: LoadRequest) -> Self {
        let state = handoff::Load::new(
            request.policy,
            request.ticket.num_tokens,
            request.cached,
            &request.layout,
        );
        Self {
            id,
            request,
            parts: Vec::new(),
            state,
            assignment: None,
            guess: None,
            is_planned: false,
            total_bytes: 0,
            began: now,
            queued: None,
            last_landed: now,
            stopwatch: Stopwatch::new(),
            failed: None,
        }
    }

    pub fn view(&self) -> LoadView<'_> {
        let valid_tokens = self.state.valid_tokens();
        LoadView { id: self.id, request: &self.request, valid_tokens, began: self.began }
    }

    pub fn time_so_far(
        &self,
        now: Instant,
        outage: impl Fn(PeerId) -> Duration,
    ) -> (Phases, Option<&Address>) {
        let mut stopwatch = self.stopwatch.clone();
        stopwatch.switch(now, None, outage);
        let (phases, part) = stopwatch.read();
        (phases, self.address(part))
    }

    /// Books its time so far. Call it whenever its phase may have changed, and before its report.
    pub fn keep_time(&mut self, now: Instant, outage: impl Fn(PeerId) -> Duration) {
        let first = |phase, is_it: &dyn Fn(&Part) -> bool| {
            let part = self.parts.iter().position(is_it)?;
            Some(Activity { phase, part, peer: self.parts[part].peer })
        };
        let num_tokens = self.request.ticket.num_tokens;
        let activity = first(Phase::WaitForOffer, &|part| part.opened.is_none())
            .or_else(|| first(Phase::Transfer, &|part| part.is_transferring))
            .or_else(|| first(Phase::Queue, &|part| part.bytes_landed < part.bytes_ready()))
            .or_else(|| first(Phase::WaitForOffer, &|part| part.ready.tokens < num_tokens))
            // Only its padding is left.
            .or_else(|| first(Phase::Transfer, &|_| true));
        self.stopwatch.switch(now, activity, outage);
    }

    fn address(&self, part: usize) -> Option<&Address> {
        self.request.ticket.sidecars.get(part).map(|(address, _)| address)
    }

    pub fn add_part(&mut self, peer: PeerId, session: SessionId) {
        self.parts.push(Part {
            peer,
            session,
            opened: None,
            ready: Ready::default(),
            streams: BTreeMap::new(),
            slowest: None,
            is_transferring: false,
            bytes_landed: 0,
        });
    }

    /// Plans its early fetches. If the roster does not suit, the producer's answer will show why.
    pub fn guess(&mut self, roster: Roster) -> Option<Wants> {
        let is_whole = roster.0.len() == self.request.ticket.sidecars.first()?.1 as usize;
        let is_alike = roster.other_than(self.request.identity.id()).is_none();
        let id = roster.id().filter(|_| is_whole && is_alike && !self.is_planned)?;
        let wants = self.plan(&[(self.request.secret, roster)], Some(id)).ok()?;
        self.guess = Some(id);
        Some(wants)
    }

    /// Its session has moved to another peer, and its early fetches have been dropped.
    pub fn drop_guess(&mut self) {
        self.guess = None;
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
        opened.roster.0.truncate(self.request.ticket.sidecars[index].1 as usize);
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
        self.plan(&all, None)
            .map(Accepted::Planned)
            .map_err(|why| Reason::Incompatible.because(why))
    }

    /// `sessions` are in the order of its parts.
    fn plan(
        &mut self,
        sessions: &[(Secret, Roster)],
        early: Option<RosterId>,
    ) -> Result<Wants, Box<dyn std::error::Error>> {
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
            wants.push((roster.support(), streams));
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

    pub fn report(&self, end: End) -> Report {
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
            peer: self.address(self.failed.unwrap_or(part)).cloned(),
            queued: self.queued,
            overlaps: self.overlaps(),
        }
    }

    fn overlaps(&self) -> bool {
        self.request.chain.is_none() && self.request.ticket.key.id.is_derived()
    }
}
