//! Drives the producer's end: its leases' loans, its sessions' streams, and their transfers.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::BoxFuture};
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Span;

use super::{
    driver::{Driver, Machine, run_step},
    greeting,
    holders::Holders,
    lending::{Lender, Lending},
    metrics::{Lock, METRICS},
    settings::Settings,
    shelves::Shelf,
};
use crate::{
    handoff::{
        Cause, Consumer, Failure, IdentityId, LeaseId, Leases, Offer, Reason, SessionId, SidecarId,
        TicketId, limits,
    },
    layout::Tokens,
    memory::{self, DeviceStaging, Loan},
    reuse::{Match, Query},
    session::{
        Envelope, Fetch, Opening, Reply, Request, Secret, Source, Timeouts, ToConsumer, ToProducer,
        consumer::DialError,
        producer::{Action, Config, Grant, Producer, Service, StreamId, TransferId, Ungranted},
    },
    transport::{ConnectionState, Dialler, Grants, Outgoing, Transports, steps::Sender},
    wire::{Unreadable, pb},
};

/// A consumer that lets this many messages queue on one stream has stopped reading it.
const STREAM_QUEUE: usize = 32_768;

pub type Inbound = Result<Envelope<ToProducer>, Unreadable>;

/// The connection that a session's stream has come on.
#[derive(Clone, Default)]
pub struct Caller {
    /// `None` for this sidecar's own loads.
    pub address: Option<IpAddr>,
    pub state: Arc<ConnectionState>,
}

/// Tells a rank that its lease has ended.
pub(super) type LeaseReport = Box<dyn FnOnce(Cause, &str) + Send>;

pub(super) struct Lease {
    pub owner: Consumer,
    pub identity: IdentityId,
    /// As much as logs show of it.
    pub request_id: String,
    pub loan: Arc<Loan>,
    pub staging: Arc<DeviceStaging>,
    pub report: LeaseReport,
}

struct OpenStream {
    outbound: mpsc::Sender<Envelope<ToConsumer>>,
    caller: Caller,
    span: Span,
}

struct Running {
    transfer: Sender,
    step: Option<AbortOnDropHandle<()>>,
}

struct State {
    machine: Producer,
    transports: Arc<Transports>,
    holders: Holders,
    last_id: Arc<AtomicU64>,
    dialler: Dialler,
    control: Handle,
    leases: HashMap<LeaseId, Lease>,
    streams: HashMap<StreamId, OpenStream>,
    transfers: HashMap<TransferId, Running>,
}

impl Machine for State {
    const LOCK: Lock = Lock::Producer;

    fn deadline(&self) -> Option<Instant> {
        self.machine.deadline()
    }

    fn tick(&mut self, now: Instant) {
        self.machine.tick(now);
    }

    fn act(&mut self, driver: &Arc<Driver<Self>>) {
        while let Some(action) = self.machine.poll() {
            match action {
                Action::Send(stream, envelope) => self.send(stream, envelope),
                Action::Close(stream) => drop(self.streams.remove(&stream)),
                Action::Begin(id, stream, service) => self.begin(id, stream, service),
                Action::Run(id, step) => {
                    let Some(running) = self.transfers.get_mut(&id) else { continue };
                    let result = run_step(running.transfer.clone().run(step));
                    let reclaimed = running.transfer.reclaimed();
                    let driver = driver.clone();
                    running.step = Some(AbortOnDropHandle::new(self.control.spawn(async move {
                        let result = result.await;
                        driver.drive(|state, now| state.machine.stepped(now, id, result));
                        let error = reclaimed.await;
                        driver.drive(|state, now| state.machine.stepped(now, id, Err(error)));
                    })));
                }
                Action::Forget(id) => drop(self.transfers.remove(&id)),
                Action::EndLease { lease, cause, message } => self.end(lease, cause, message),
                Action::Recall(lease) => self.end(lease, Cause::Released, ""),
                Action::Find(session, open, chain) => {
                    let holders = self.holders.clone();
                    let driver = driver.clone();
                    self.control.spawn(async move {
                        let found = holders.find(&open, chain).await;
                        driver.drive(|state, now| state.lend(now, session, found));
                    });
                }
                Action::Met(open, address) => {
                    self.holders.shelves.handed_off(&open.key.engine, &open.consumer, address);
                }
                Action::Probe(consumer, address) => {
                    self.control.spawn(probe(
                        driver.clone(),
                        self.dialler.clone(),
                        consumer,
                        address,
                    ));
                }
                Action::Reclaimed(slots) => {
                    tracing::warn!(slots, "took back slots that a peer did not read in time");
                }
            }
        }
    }
}

impl State {
    fn end(&mut self, id: LeaseId, cause: Cause, message: &'static str) {
        if let Some(Lease { loan, report, .. }) = self.leases.remove(&id) {
            loan.recall(move || report(cause, message));
        }
    }

    /// Lends a fetch what has been found for it. This is done under the driver's lock, so that a
    /// rank that detaches, or a cache that is cleared, either is seen to have gone or sees the loan.
    fn lend(&mut self, now: Instant, session: SessionId, found: Result<Vec<Lender>, Failure>) {
        let lend = |lender: Lender| {
            lender().ok_or_else(|| Reason::Evicted.because("the source has just lost the prefix"))
        };
        let lent =
            found.and_then(|found| found.into_iter().map(lend).collect::<Result<Vec<_>, _>>());
        let enter = |Lending { owner, loan, staging, source, held }| {
            let id = LeaseId(self.last_id.fetch_add(1, Ordering::Relaxed));
            let lease = Lease {
                owner,
                identity: source.identity,
                request_id: String::new(),
                loan: Arc::new(loan),
                staging,
                report: Box::new(move |_, _| drop(held)),
            };
            self.leases.insert(id, lease);
            (id, source)
        };
        let loans = lent.map(|lent| lent.into_iter().map(enter).collect());
        self.machine.found(now, session, loans);
    }

    fn send(&mut self, id: StreamId, envelope: Envelope<ToConsumer>) {
        let Some(stream) = self.streams.get(&id) else { return };
        match &envelope.message {
            // A busy source evicts all the time.
            Some(ToConsumer::Failure { failure, .. }) if failure.reason == Reason::Evicted => {}
            Some(ToConsumer::Failure { failure: Failure { reason, message }, .. }) => {
                tracing::info!(parent: &stream.span, %reason, "a peer's load ends: {message:?}");
            }
            Some(ToConsumer::Closed) => {
                tracing::debug!(parent: &stream.span, "a peer's load is over")
            }
            _ => {}
        }
        if stream.outbound.try_send(envelope).is_err() {
            self.streams.remove(&id);
            self.machine.stream_ended(Instant::now(), id);
        }
    }

    fn outgoing(&self, grant: Grant, fetch: Fetch) -> Option<Outgoing> {
        let lease = self.leases.get(&grant.lease)?;
        Some(Outgoing {
            secret: grant.secret,
            fetch,
            consumer: grant.consumer,
            stream: memory::Stream { loan: lease.loan.clone(), plan: grant.plan },
            staging: lease.staging.clone(),
        })
    }

    fn begin(&mut self, id: TransferId, stream: StreamId, service: Service) {
        let Service { grant, fetch, target } = service;
        let Some(outgoing) = self.outgoing(grant, fetch) else { return };
        let caller = self.streams.get(&stream).map(|stream| stream.caller.clone());
        let state = caller.unwrap_or_default().state;
        match self.transports.slot_server(outgoing.fetch.is_mapped).serve(outgoing, target, &state)
        {
            Ok(transfer) => drop(self.transfers.insert(id, Running { transfer, step: None })),
            Err(failure) => self.machine.stepped(Instant::now(), id, Err(failure.into())),
        }
    }
}

/// Finds out whether a consumer whose streams have broken is dead.
async fn probe(
    driver: Arc<Driver<State>>,
    dialler: Dialler,
    consumer: SidecarId,
    address: SocketAddr,
) {
    let Ok(address) = address.to_string().parse() else { return };
    let patience = Timeouts::new(dialler.stall).greeting_probe;
    let is_gone = match timeout(patience, greeting::ask(&dialler, &address)).await {
        Ok(Ok(greeting)) => greeting.sidecar != consumer,
        Ok(Err(error)) => matches!(error, DialError::Refused(_)),
        Err(_) => false,
    };
    if is_gone {
        driver.drive(|state, now| state.machine.consumer_gone(now, consumer));
    }
}

pub(super) struct ProducerDriver {
    driver: Arc<Driver<State>>,
    holders: Holders,
    stall: Duration,
    /// Wakes the early fetches that have overtaken their sessions.
    opened: Arc<Notify>,
    last_id: Arc<AtomicU64>,
}

impl ProducerDriver {
    pub fn new(
        sidecar: SidecarId,
        settings: &Settings,
        transports: Arc<Transports>,
        holders: Holders,
        control: Handle,
    ) -> Self {
        let config = Config {
            sidecar,
            lease: settings.lease,
            timeouts: settings.timeouts(),
            remembered: limits::SPENT_TICKETS,
        };
        let last_id = Arc::<AtomicU64>::default();
        let state = State {
            machine: Producer::new(config, Instant::now()),
            transports,
            holders: holders.clone(),
            last_id: last_id.clone(),
            dialler: settings.dialler.clone(),
            control,
            leases: HashMap::new(),
            streams: HashMap::new(),
            transfers: HashMap::new(),
        };
        Self {
            driver: Driver::new(state),
            holders,
            stall: settings.stall(),
            opened: Arc::default(),
            last_id,
        }
    }

    /// Runs the timers, for ever.
    pub async fn run(&self) {
        self.driver.run().await;
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Does something to the table of leases.
    pub fn with_leases(&self, change: impl FnOnce(&mut Leases, Instant)) {
        self.driver.drive(|state, now| change(state.machine.table(now), now));
    }

    pub fn offer(
        &self,
        id: LeaseId,
        offer: Offer,
        lease: Lease,
        source: Arc<Source>,
        extra: Bytes,
    ) {
        self.driver.drive(|state, now| {
            state.leases.insert(id, lease);
            state.machine.offer(now, id, offer, source, extra);
        });
    }

    pub fn extend(&self, id: LeaseId, ticket: TicketId, rank: u32, ready: Tokens, extra: Bytes) {
        self.driver.drive(|state, now| {
            if !extra.is_empty() {
                state.machine.set_extra(id, extra);
            }
            state.machine.table(now).extend(now, ticket, rank, ready);
        });
    }

    /// Answers a call about a lease.
    pub fn request(&self, request: Request) -> Reply {
        self.driver.drive(|state, now| state.machine.request(now, request))
    }

    pub async fn query(&self, query: Query) -> Match {
        self.holders.answer(query).await
    }

    /// Ends all sharing by a rank, and the fetches that are reading its blocks.
    pub fn close_shelf(&self, shelf: &Shelf) {
        self.holders.shelves.close(shelf);
        self.withdraw("the source's engine has detached", |lease| lease.owner == shelf.who);
    }

    /// Ends the fetches that are reading kept blocks of one identity, or of any.
    pub fn withdraw_kept(&self, identity: Option<IdentityId>) {
        self.withdraw("the source's cache has been cleared", |lease| {
            lease.owner.engine.is_cache() && identity.is_none_or(|one| one == lease.identity)
        });
    }

    fn withdraw(&self, why: &str, is_withdrawn: impl Fn(&Lease) -> bool) {
        self.driver.drive(|State { machine, leases, .. }, now| {
            machine.withdraw(now, why, |id| leases.get(&id).is_some_and(&is_withdrawn));
        });
    }

    /// Starts serving one stream of a session, and returns what is said on it.
    pub fn serve(
        &self,
        inbound: impl Stream<Item = Inbound> + Send + 'static,
        caller: Caller,
    ) -> mpsc::Receiver<Envelope<ToConsumer>> {
        let (outbound, said) = mpsc::channel(STREAM_QUEUE);
        let id = StreamId(self.next_id());
        let driver = self.driver.clone();
        let stall = self.stall;
        let opened = self.opened.clone();
        tokio::spawn(async move {
            let mut inbound = pin!(inbound);
            match timeout(stall, inbound.next()).await.ok().flatten() {
                Some(Ok(Envelope { ack, message: Some(ToProducer::Open(opening)), .. })) => {
                    let opening = trusted(*opening, &caller);
                    let stream = OpenStream { outbound, caller, span: span(&opening) };
                    driver.drive(|state, now| {
                        state.streams.insert(id, stream);
                        state.machine.open(now, id, opening, ack, Secret(rand::random()));
                    });
                    opened.notify_waiters();
                }
                Some(Err(Unreadable::Malformed(failure))) => {
                    return drop(outbound.try_send(Envelope::refusal(failure)));
                }
                Some(Err(Unreadable::Damaged)) => return METRICS.damaged(),
                Some(Ok(_)) | None => return,
            }
            listen(&driver, id, inbound).await;
            driver.drive(|state, now| state.machine.stream_ended(now, id));
        });
        said
    }

    pub fn status(&self) -> Vec<pb::sidecar_status::Lease> {
        let now = Instant::now();
        self.driver.inspect(|state| {
            let leases = state.machine.live_leases().filter_map(|view| {
                let lease = state.leases.get(&view.lease)?;
                Some(pb::sidecar_status::Lease {
                    engine_id: lease.owner.engine.as_str().into(),
                    rank: lease.owner.rank,
                    request_id: lease.request_id.clone(),
                    num_tokens: view.num_tokens.0,
                    ready_tokens: view.ready.0,
                    consumer: view
                        .consumer
                        .map(|engine| engine.as_str().into())
                        .unwrap_or_default(),
                    expires_in_ms: view.expires.saturating_duration_since(now).as_millis() as u64,
                })
            });
            leases.collect()
        })
    }
}

impl Grants for ProducerDriver {
    fn grant(&self, secret: Secret, fetch: Fetch) -> Result<Outgoing, Ungranted> {
        self.driver.drive(|state, now| {
            let grant = state.machine.grant(now, secret, &fetch)?;
            state.outgoing(grant, fetch).ok_or(Ungranted::NoSession)
        })
    }

    fn next_session(&self) -> BoxFuture<'static, ()> {
        Box::pin(self.opened.clone().notified_owned())
    }

    fn fail(&self, secret: Secret, failure: Failure) {
        self.driver.drive(|state, now| state.machine.fail(now, secret, failure));
    }
}

async fn listen(
    driver: &Arc<Driver<State>>,
    id: StreamId,
    mut inbound: impl Stream<Item = Inbound> + Unpin,
) {
    while let Some(item) = inbound.next().await {
        match item {
            Ok(envelope) => driver.drive(|state, now| state.machine.receive(now, id, envelope)),
            Err(Unreadable::Damaged) => return METRICS.damaged(),
            Err(Unreadable::Malformed(failure)) => {
                return driver.drive(|state, now| state.machine.malformed(now, id, failure));
            }
        }
    }
}

/// A consumer's word on where it listens counts only if its connection comes from there. Otherwise a
/// refusal at that address, which may be our own loopback or a NAT, would prove nothing about it.
fn trusted(mut opening: Opening, caller: &Caller) -> Opening {
    let from = caller.address.map(|address| address.to_canonical());
    opening.resume.address.take_if(|address| Some(address.ip().to_canonical()) != from);
    opening
}

fn span(opening: &Opening) -> Span {
    let rank = opening.open.consumer.rank;
    let trace_id = opening.open.key.id.trace_id();
    tracing::error_span!("serve", rank, request_id = &*opening.request_id, trace_id)
}
