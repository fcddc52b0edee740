//! Runs the lease machine, and carries out its effects on loans and sessions.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{SHOWN_ID_CHARS, rank::Rank};
use crate::{
    handoff::{
        Cause, Effect, Failure, LeaseId, Leases, Offer, Open, Reason, Release, SessionId,
        SidecarId, TicketId, Timing, limits,
    },
    layout::{Plan, Tokens},
    memory::{Loan, Stream},
    wire::{self, pb},
};

/// Tells a rank that its lease has ended.
pub type Report = Box<dyn FnOnce(Cause, &str) + Send>;

pub struct Lease {
    pub rank: Arc<Rank>,
    pub request_id: String,
    pub ticket: TicketId,
    pub num_tokens: Tokens,
    pub loan: Arc<Loan>,
    pub extra: Mutex<Bytes>,
}

/// What an accepted session may read.
pub struct Grant {
    /// Names the session on data connections.
    pub secret: Bytes,
    pub consumer: SidecarId,
    pub leases: Vec<Arc<Lease>>,
    /// For each lease, the share that the consumer asked for and its plan.
    plans: Vec<OnceLock<Planned>>,
}

type Planned = (Bytes, Result<Arc<Plan>, Failure>);

impl Grant {
    /// One source's stream. The first call fixes its share.
    pub fn stream(&self, source: u32, share: &Bytes) -> Result<(&Lease, Stream), Failure> {
        let refuse = |what| Reason::TransportError.because(format!("the peer asked for {what}"));
        let lease = self.leases.get(source as usize).ok_or_else(|| refuse("an unknown source"))?;
        let plan = || {
            let plan = Plan::new(lease.rank.layout.clone(), &wire::share(share)?, lease.num_tokens);
            plan.map(Arc::new).map_err(|error| Reason::TransportError.because(error))
        };
        let (first, plan) = self.plans[source as usize].get_or_init(|| (share.clone(), plan()));
        if first != share {
            return Err(refuse("a second share of one source"));
        }
        Ok((lease, Stream { loan: lease.loan.clone(), plan: plan.clone()? }))
    }
}

/// All that has been decided about a session.
#[derive(Clone, Default)]
pub struct Verdict {
    pub grant: Option<Arc<Grant>>,
    pub ready: Tokens,
    pub failure: Option<Failure>,
}

struct State {
    machine: Leases,
    next_id: u64,
    leases: HashMap<LeaseId, (Arc<Lease>, Report)>,
    sessions: HashMap<SessionId, (SidecarId, watch::Sender<Verdict>)>,
    sessions_by_peer: HashMap<SidecarId, usize>,
    grants: HashMap<Bytes, Arc<Grant>>,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

impl State {
    fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::End { lease, cause, message } => {
                if let Some((lease, report)) = self.leases.remove(&lease) {
                    lease.loan.recall(move || report(cause, message));
                }
            }
            Effect::Accept { session, leases, ready } => {
                let Some((consumer, verdict)) = self.sessions.get(&session) else { return };
                let leases = leases.iter().filter_map(|id| Some(self.leases.get(id)?.0.clone()));
                let leases: Vec<_> = leases.collect();
                let grant = Arc::new(Grant {
                    secret: Bytes::copy_from_slice(&rand::random::<[u8; 16]>()),
                    consumer: *consumer,
                    plans: leases.iter().map(|_| OnceLock::new()).collect(),
                    leases,
                });
                self.grants.insert(grant.secret.clone(), grant.clone());
                verdict
                    .send_modify(|verdict| (verdict.grant, verdict.ready) = (Some(grant), ready));
            }
            Effect::Ready { session, ready } => self.tell(session, |verdict| verdict.ready = ready),
            Effect::Fail { session, failure } => self.tell(session, |v| v.failure = Some(failure)),
        }
    }

    fn tell(&self, session: SessionId, change: impl FnOnce(&mut Verdict)) {
        if let Some((_, verdict)) = self.sessions.get(&session) {
            verdict.send_modify(change);
        }
    }
}

pub struct Producer {
    state: Mutex<State>,
    earlier_deadline: Notify,
}

impl Producer {
    pub fn new(timing: Timing) -> Self {
        let state = State {
            machine: Leases::new(timing, limits::SPENT_TICKETS),
            next_id: 0,
            leases: HashMap::new(),
            sessions: HashMap::new(),
            sessions_by_peer: HashMap::new(),
            grants: HashMap::new(),
            alarm: None,
        };
        Self { state: Mutex::new(state), earlier_deadline: Notify::new() }
    }

    /// Gives the machine an input, and carries out what follows.
    pub fn drive<T>(&self, input: impl FnOnce(&mut Leases, Instant) -> T) -> T {
        self.with(|state| input(&mut state.machine, Instant::now()))
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        while let Some(effect) = state.machine.poll() {
            state.apply(effect);
        }
        let deadline = state.machine.deadline();
        if deadline.is_some_and(|deadline| state.alarm.is_none_or(|alarm| deadline < alarm)) {
            state.alarm = deadline;
            self.earlier_deadline.notify_one();
        }
        result
    }

    pub async fn run_timers(&self) {
        loop {
            let alarm = self.with(|state| {
                state.machine.tick(Instant::now());
                state.alarm = state.machine.deadline();
                state.alarm
            });
            let woken = self.earlier_deadline.notified();
            match alarm {
                Some(alarm) => drop(tokio::time::timeout_at(alarm.into(), woken).await),
                None => woken.await,
            }
        }
    }

    pub fn offer(&self, offer: Offer, lease: Arc<Lease>, report: Report) {
        self.with(|state| {
            let id = LeaseId(state.next_id());
            state.leases.insert(id, (lease, report));
            state.machine.offer(Instant::now(), id, offer);
        });
    }

    pub fn renew(&self, ticket: TicketId) -> Option<Duration> {
        self.drive(|machine, now| machine.renew(now, ticket))
    }

    pub fn release(&self, ticket: TicketId, release: Release) {
        self.drive(|machine, _| machine.release(ticket, release));
    }

    pub fn open(&self, consumer: SidecarId, open: Open) -> Result<Opened<'_>, Failure> {
        self.with(|state| {
            let of_peer = state.sessions_by_peer.get(&consumer).copied().unwrap_or(0);
            if of_peer >= limits::SESSIONS_PER_PEER || state.sessions.len() >= limits::SESSIONS {
                state.machine.release(open.key.id, Release::GaveUp(open.digest, open.consumer));
                return Err(Reason::Overloaded.because(format!(
                    "the producer's sidecar is at its limit of {} loads from one peer or {} in all",
                    limits::SESSIONS_PER_PEER,
                    limits::SESSIONS
                )));
            }
            let (id, (sender, verdict)) =
                (SessionId(state.next_id()), watch::channel(Verdict::default()));
            state.sessions_by_peer.insert(consumer, of_peer + 1);
            state.sessions.insert(id, (consumer, sender));
            state.machine.open(Instant::now(), id, open);
            Ok(Opened { producer: self, id, verdict, done: false })
        })
    }

    pub fn grant(&self, secret: &[u8]) -> Result<Arc<Grant>, Failure> {
        let grant = self.state.lock().grants.get(secret).cloned();
        grant.ok_or_else(|| Reason::LeaseGone.because("the session has ended"))
    }

    pub fn status(&self) -> Vec<pb::sidecar_status::Lease> {
        let (state, now) = (self.state.lock(), Instant::now());
        let leases = state.machine.live().filter_map(|view| {
            let (lease, _) = state.leases.get(&view.lease)?;
            Some(pb::sidecar_status::Lease {
                engine_id: lease.rank.who.engine.as_str().into(),
                rank: lease.rank.who.rank,
                request_id: wire::clip(&lease.request_id, SHOWN_ID_CHARS).into(),
                num_tokens: view.num_tokens.0,
                ready_tokens: view.ready.0,
                consumer: view.consumer.map(|engine| engine.as_str().into()).unwrap_or_default(),
                expires_in_ms: view.expires.saturating_duration_since(now).as_millis() as u64,
            })
        });
        leases.collect()
    }
}

/// An open session. Dropping it closes it, which gives the ticket up unless it is `done`.
pub struct Opened<'a> {
    producer: &'a Producer,
    id: SessionId,
    pub verdict: watch::Receiver<Verdict>,
    pub done: bool,
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        self.producer.with(|state| {
            state.machine.close(self.id, self.done);
            let Some((peer, verdict)) = state.sessions.remove(&self.id) else { return };
            if let Some(grant) = &verdict.borrow().grant {
                state.grants.remove(&grant.secret);
            }
            match state.sessions_by_peer.get_mut(&peer) {
                Some(sessions @ 2..) => *sessions -= 1,
                _ => drop(state.sessions_by_peer.remove(&peer)),
            }
        });
    }
}
