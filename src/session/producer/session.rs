//! One session at the producer: what it has been granted, and the fetches that it is being served.
//!
//! A slot is taken back on a timeout, and nothing can stop a late read of it. So the consumer asks,
//! after its read has ended, whether the slot was still lent, and scatters only then. The order of
//! those two events is the proof, and no clocks are compared.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::action::{Action, Config, Grant, Service, StreamId, TransferId};
use crate::{
    handoff::{Failure, LeaseId, Reason, SessionId, SlotId},
    layout::{Plan, Share},
    session::{
        Envelope, Fetch, FetchId, Opening, Output, RosterId, Secret, SendStep, SlotTable, Source,
        ToConsumer, ToProducer, TransferError,
        channel::{Channel, Gap},
    },
};

/// Above what a consumer can have in flight: its depth for each of a sidecar's ranks.
const MAX_FETCHES: usize = 4096;

/// What all sessions share.
pub(super) struct Context {
    pub config: Config,
    pub now: Instant,
    pub actions: VecDeque<Action>,
    /// The fetch that each transfer belongs to.
    pub transfers: BTreeMap<TransferId, (SessionId, FetchId)>,
    pub last_transfer: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// The consumer has given up, and is waiting to hear that its pushes have ended.
    Closing,
    /// The failure is kept until the consumer has heard it, or until this time.
    Failed(Instant),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Staging,
    Lent,
    Connecting,
    AwaitingVouch,
    /// With whether the consumer has been told that it waits for a slot.
    Packing {
        reported: bool,
    },
    Writing {
        checksum: u32,
    },
}

struct Served {
    transfer: TransferId,
    state: State,
    since: Instant,
}

struct Granted {
    lease: LeaseId,
    source: Arc<Source>,
    /// The first fetch fixes the share.
    planned: Option<(Arc<Share>, Arc<Plan>)>,
}

pub(super) struct Session {
    id: SessionId,
    pub opening: Opening,
    pub secret: Secret,
    pub phase: Phase,
    /// Whether it fetches a shared prefix, and so is unknown to the table of leases.
    pub is_fetch: bool,
    /// Or when it broke.
    pub stream: Result<StreamId, Instant>,
    channel: Channel<ToConsumer>,
    /// Empty until the session has been accepted.
    granted: Vec<Granted>,
    /// What early fetches must name. It is set if the session was accepted with all tokens ready.
    pub early: Option<RosterId>,
    fetches: BTreeMap<FetchId, Served>,
    next_heartbeat: Instant,
}

impl Session {
    pub fn new(
        cx: &Context,
        id: SessionId,
        stream: StreamId,
        opening: Opening,
        secret: Secret,
    ) -> Self {
        Self {
            id,
            next_heartbeat: cx.now + heartbeat_period(cx, &opening),
            is_fetch: opening.chain.is_some(),
            opening: Opening { chain: None, ..opening },
            secret,
            phase: Phase::Running,
            stream: Ok(stream),
            channel: Channel::default(),
            granted: Vec::new(),
            early: None,
            fetches: BTreeMap::new(),
        }
    }

    pub fn accept(&mut self, sources: impl Iterator<Item = (LeaseId, Arc<Source>)>) {
        self.granted =
            sources.map(|(lease, source)| Granted { lease, source, planned: None }).collect();
    }

    /// The first rank's lease, once the session has been accepted.
    pub fn first_lease(&self) -> Option<LeaseId> {
        self.granted.first().map(|granted| granted.lease)
    }

    /// What has been lent to a fetch.
    pub fn loans(&self) -> impl Iterator<Item = LeaseId> {
        self.granted.iter().filter(|_| self.is_fetch).map(|granted| granted.lease)
    }

    /// Gives back what has been lent to a fetch.
    pub fn return_loans(&mut self, cx: &mut Context) {
        if self.is_fetch {
            cx.actions.extend(self.granted.drain(..).map(|granted| Action::Recall(granted.lease)));
        }
    }

    /// Moves the session to a new stream, and sends again what the consumer may have missed.
    pub fn resume(&mut self, cx: &mut Context, stream: StreamId, opening: Opening, ack: u64) {
        self.stream = Ok(stream);
        self.opening.resume = opening.resume;
        self.channel.acknowledge(ack);
        cx.actions.extend(self.channel.replay().map(|envelope| Action::Send(stream, envelope)));
        self.heartbeat(cx);
    }

    pub fn receive(&mut self, envelope: Envelope<ToProducer>) -> Result<Option<ToProducer>, Gap> {
        self.channel.receive(envelope)
    }

    pub fn send(&mut self, cx: &mut Context, message: ToConsumer) {
        let envelope = self.channel.send(message);
        cx.actions.extend(self.stream.map(|stream| Action::Send(stream, envelope)));
    }

    fn heartbeat(&mut self, cx: &mut Context) {
        let envelope = self.channel.send_once(Some(ToConsumer::Heartbeat));
        cx.actions.extend(self.stream.map(|stream| Action::Send(stream, envelope)));
        self.next_heartbeat = cx.now + heartbeat_period(cx, &self.opening);
    }

    pub fn declines(&self, fetch: &Fetch) -> bool {
        fetch.early.is_some() && fetch.early != self.early
    }

    /// Checks a fetch against what the session has been granted.
    pub fn grant(&mut self, fetch: &Fetch) -> Result<Grant, Failure> {
        let granted = self.granted.get_mut(fetch.source as usize);
        let granted = granted.ok_or_else(|| refuse("an unknown source"))?;
        let plan = match &granted.planned {
            Some((share, plan)) if *share == fetch.share => plan.clone(),
            Some(_) => return Err(refuse("a second share of one source")),
            None => {
                let layout = granted.source.layout.clone();
                let plan = Plan::new(layout, &fetch.share, self.opening.open.num_tokens);
                let plan = Arc::new(plan.map_err(|why| Reason::TransportError.because(why))?);
                granted.planned = Some((fetch.share.clone(), plan.clone()));
                plan
            }
        };
        let consumer = self.opening.sidecar;
        Ok(Grant { lease: granted.lease, plan, consumer, secret: self.secret })
    }

    /// Starts a pull, or a push if there is a target.
    pub fn begin(
        &mut self,
        cx: &mut Context,
        fetch: Fetch,
        target: Option<(SlotTable, SlotId)>,
    ) -> Result<(), Failure> {
        let stream = self.stream.map_err(|_| refuse("a fetch outside its stream"))?;
        if self.fetches.len() >= MAX_FETCHES || self.channel.is_full() {
            return Err(refuse("too many fetches at once"));
        }
        if self.fetches.contains_key(&fetch.id) {
            return Err(refuse("one fetch twice"));
        }
        if self.declines(&fetch) {
            self.send(cx, ToConsumer::Declined(fetch.id));
            return Ok(());
        }
        let grant = self.grant(&fetch)?;
        let (state, step) = match target {
            Some(_) => (State::Connecting, SendStep::Connect),
            None => (State::Staging, SendStep::Gather),
        };
        cx.last_transfer += 1;
        let transfer = TransferId(cx.last_transfer);
        cx.transfers.insert(transfer, (self.id, fetch.id));
        self.fetches.insert(fetch.id, Served { transfer, state, since: cx.now });
        cx.actions.push_back(Action::Begin(transfer, stream, Service { grant, fetch, target }));
        cx.actions.push_back(Action::Run(transfer, step));
        Ok(())
    }

    pub fn confirm(&mut self, cx: &mut Context, id: FetchId) -> Result<(), Failure> {
        if self.channel.is_full() {
            return Err(refuse("more than it listens to"));
        }
        let held = self.state(id) == Some(State::Lent);
        self.forget(cx, id);
        self.send(cx, ToConsumer::Confirmed { id, held });
        Ok(())
    }

    pub fn vouched(&mut self, cx: &mut Context, id: FetchId) {
        if self.state(id) == Some(State::AwaitingVouch) {
            self.advance(cx, id, State::Packing { reported: false }, Some(SendStep::Gather));
        }
    }

    /// Takes a fetch on from a step that has ended. Returns whether that was a write.
    pub fn stepped(
        &mut self,
        cx: &mut Context,
        id: FetchId,
        result: Result<Output, TransferError>,
    ) -> Result<bool, Failure> {
        let Some(state) = self.state(id) else { return Ok(false) };
        match (state, result) {
            (State::Staging, Ok(Output::Gathered { slot, checksum })) => {
                self.advance(cx, id, State::Lent, None);
                self.send(cx, ToConsumer::Staged { id, slot, checksum });
            }
            (State::Connecting, Ok(Output::Connected { vouched: true })) => {
                self.advance(cx, id, State::Packing { reported: false }, Some(SendStep::Gather));
            }
            (State::Connecting, Ok(Output::Connected { vouched: false })) => {
                self.advance(cx, id, State::AwaitingVouch, None);
                self.send(cx, ToConsumer::Connected(id));
            }
            (State::Packing { reported }, Ok(Output::Gathered { checksum, .. })) => {
                if reported {
                    self.send(cx, ToConsumer::Queued { id, waiting: false });
                }
                self.advance(cx, id, State::Writing { checksum }, Some(SendStep::Write));
            }
            (State::Writing { checksum }, Ok(Output::Done)) => {
                self.forget(cx, id);
                self.send(cx, ToConsumer::Pushed { id, checksum });
                return Ok(true);
            }
            (_, Err(TransferError::Broken(failure))) => self.fail_fetch(cx, id, failure)?,
            (_, Err(TransferError::Fatal(failure))) => return Err(failure),
            (_, other) => return Err(refuse(&format!("a step that ended as {other:?}"))),
        }
        Ok(false)
    }

    /// The consumer fetches the range again. A session that is closing fails instead, since it must
    /// not hear that its writes have all ended.
    fn fail_fetch(&mut self, cx: &mut Context, id: FetchId, why: Failure) -> Result<(), Failure> {
        if self.phase == Phase::Closing {
            return Err(why);
        }
        self.forget(cx, id);
        self.send(cx, ToConsumer::FetchFailed { id, failure: why });
        Ok(())
    }

    pub fn forget(&mut self, cx: &mut Context, id: FetchId) {
        if let Some(Served { transfer, .. }) = self.fetches.remove(&id) {
            cx.transfers.remove(&transfer);
            cx.actions.push_back(Action::Forget(transfer));
        }
    }

    /// Stops the fetches. A write cannot be called back, so with `keep_writes` its end is awaited.
    pub fn stop_fetches(&mut self, cx: &mut Context, keep_writes: bool) {
        let goes_on = |one: &Served| keep_writes && matches!(one.state, State::Writing { .. });
        let stopped = self.fetches.iter().filter(|(_, one)| !goes_on(one));
        for id in stopped.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.forget(cx, id);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.fetches.is_empty()
    }

    /// `last_write` is when any write to this consumer last ended. On a slow link a write queues
    /// behind those of other sessions, so only the silence of all of them is a stall.
    pub fn tick(&mut self, cx: &mut Context, last_write: Instant) -> Result<(), Failure> {
        if self.next_heartbeat <= cx.now {
            self.heartbeat(cx);
        }
        let is_due = |one: &Served| due(cx, one, last_write).is_some_and(|when| when <= cx.now);
        let overdue = self.fetches.iter().filter(|(_, one)| is_due(one));
        let overdue: Vec<_> = overdue.map(|(id, one)| (*id, one.state)).collect();
        let stall = cx.config.timeouts.stall;
        let reclaimed = overdue.iter().filter(|(_, state)| *state == State::Lent).count();
        if reclaimed > 0 {
            cx.actions.push_back(Action::Reclaimed(reclaimed));
        }
        for (id, state) in overdue {
            match state {
                State::Staging => {}
                State::Lent => self.forget(cx, id),
                State::Packing { .. } => {
                    self.advance(cx, id, State::Packing { reported: true }, None);
                    self.send(cx, ToConsumer::Queued { id, waiting: true });
                }
                State::AwaitingVouch => {
                    let why = format!("the consumer was silent for {stall:?}");
                    return Err(Reason::Stalled.because(why));
                }
                State::Connecting | State::Writing { .. } => {
                    let why = format!("no write to the consumer ended for {stall:?}");
                    self.fail_fetch(cx, id, Reason::Stalled.because(why))?;
                }
            }
        }
        Ok(())
    }

    /// When the session is to be dropped: it outlives its stream for the stall timeout.
    pub fn expiry(&self, cx: &Context) -> Option<Instant> {
        match self.phase {
            Phase::Failed(until) => Some(until),
            _ => self.stream.err().map(|broke| broke + cx.config.timeouts.stall),
        }
    }

    pub fn deadline(&self, cx: &Context, last_write: Instant) -> Instant {
        let fetches = self.fetches.values().filter_map(|one| due(cx, one, last_write));
        fetches.chain(self.expiry(cx)).fold(self.next_heartbeat, Instant::min)
    }

    fn state(&self, id: FetchId) -> Option<State> {
        self.fetches.get(&id).map(|served| served.state)
    }

    fn advance(&mut self, cx: &mut Context, id: FetchId, state: State, step: Option<SendStep>) {
        let Some(served) = self.fetches.get_mut(&id) else { return };
        served.state = state;
        served.since = cx.now;
        cx.actions.extend(step.map(|step| Action::Run(served.transfer, step)));
    }
}

fn due(cx: &Context, served: &Served, last_write: Instant) -> Option<Instant> {
    match served.state {
        State::Staging | State::Packing { reported: true } => None,
        State::Packing { reported: false } => Some(served.since + cx.config.timeouts.patience),
        State::Lent | State::AwaitingVouch => Some(served.since + cx.config.timeouts.stall),
        State::Connecting | State::Writing { .. } => {
            Some(served.since.max(last_write) + cx.config.timeouts.stall)
        }
    }
}

fn heartbeat_period(cx: &Context, opening: &Opening) -> Duration {
    let timeouts = &cx.config.timeouts;
    opening.heartbeat.clamp(timeouts.shortest_period, timeouts.renewal(cx.config.lease.ttl))
}

pub(super) fn refuse(what: &str) -> Failure {
    Reason::TransportError.because(format!("the peer asked for {what}"))
}
