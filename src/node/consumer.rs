//! Drives the consumer's end: its loads' loans and outcomes, and its holds and releases.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::{
    driver::{Driver, Machine, panicked},
    links::{Links, Loans, Wiring},
    metrics::Lock,
    peer::PeerDriver,
};
use crate::{
    handoff::{Address, Failure, Release, Ticket},
    layout::{Assignment, Layout},
    memory::{self, DeviceStaging, Loan},
    reuse::{Match, Progress, Query},
    session::{
        Reply, Request,
        consumer::{Action, Config, Consumer, JobId, LoadId, LoadRequest, Peer, PeerId, Report},
    },
    wire::pb,
};

/// Gives a rank its outcome. It may be called under the driver's lock.
pub(super) type LoadReport = Box<dyn FnOnce(Report) + Send>;

/// Who hears how a hold, a release or a query has ended.
enum Listener {
    Caller(oneshot::Sender<Result<Reply, Failure>>),
    Log,
}

struct State {
    machine: Consumer,
    wiring: Arc<Wiring>,
    loans: Arc<Loans>,
    peers: HashMap<PeerId, Arc<PeerDriver>>,
    /// The peers that have actions waiting.
    due: Vec<Arc<PeerDriver>>,
    loads: HashMap<LoadId, (Arc<Layout>, LoadReport)>,
    jobs: HashMap<JobId, Listener>,
}

impl Machine for State {
    const LOCK: Lock = Lock::Consumer;

    fn deadline(&self) -> Option<Instant> {
        self.machine.deadline()
    }

    fn tick(&mut self, now: Instant) {
        self.machine.tick(now);
    }

    fn afterwards(&mut self) -> impl FnOnce() + use<> {
        let due = std::mem::take(&mut self.due);
        move || due.iter().for_each(|peer| peer.drive())
    }

    fn act(&mut self, driver: &Arc<Driver<Self>>) {
        while let Some(action) = self.machine.poll() {
            match action {
                Action::Drive(peer) => {
                    let peer = self.driver_of(driver, peer);
                    self.due.push(peer);
                }
                Action::Drop(id) => drop(self.peers.remove(&id)),
                Action::Pad(id, assignment) => {
                    if let Some(result) = self.pad(driver, id, &assignment).transpose() {
                        self.machine.padded(Instant::now(), id, result);
                    }
                }
                Action::EndLoad(id, report) => {
                    let load = self.loans.write().remove(&id).zip(self.loads.remove(&id));
                    if let Some(((loan, _), (_, tell))) = load {
                        loan.recall(move || tell(report));
                    }
                }
                Action::EndJob(id, result) => match (self.jobs.remove(&id), result) {
                    (Some(Listener::Caller(caller)), result) => drop(caller.send(result)),
                    (Some(Listener::Log), Err(Failure { reason, message })) => {
                        tracing::info!(%reason, "a release was not delivered: {message:?}");
                    }
                    _ => {}
                },
            }
        }
    }
}

impl State {
    fn driver_of(&mut self, consumer: &Arc<Driver<Self>>, peer: Peer) -> Arc<PeerDriver> {
        let id = peer.id;
        let start = || {
            let consumer = consumer.clone();
            let doorbell = move || consumer.drive(|state, now| state.machine.visit(now, id));
            let links = Links::new(self.wiring.clone(), self.loans.clone());
            Arc::new(PeerDriver::new(peer, links, Arc::new(doorbell), &self.wiring.control))
        };
        self.peers.entry(id).or_insert_with(start).clone()
    }

    /// Zeroes a load's padding. Returns `None` if a task has taken that on, and will report it.
    fn pad(
        &self,
        driver: &Arc<Driver<Self>>,
        id: LoadId,
        assignment: &Assignment,
    ) -> Result<Option<()>, Failure> {
        let load = self.loans.read().get(&id).cloned().zip(self.loads.get(&id));
        let Some(((loan, _), (layout, _))) = load else { return Ok(None) };
        let pages = loan.enter()?;
        let runs = pages.runs(|blocks| assignment.padding(layout, blocks))?;
        if runs.is_empty() {
            return Ok(Some(()));
        }
        let driver = driver.clone();
        self.wiring.data.spawn(async move {
            let result = AssertUnwindSafe(memory::zero(pages, runs)).catch_unwind().await;
            let result = result.unwrap_or_else(|_| Err(panicked()));
            driver.drive(|state, now| state.machine.padded(now, id, result));
        });
        Ok(None)
    }
}

pub(super) struct ConsumerDriver {
    driver: Arc<Driver<State>>,
    pub wiring: Arc<Wiring>,
    last_load: AtomicU64,
}

/// Renews a ticket's leases for as long as it lives. Do not drop it under a lock that an outcome takes.
pub(super) struct Renewal {
    driver: Arc<Driver<State>>,
    id: JobId,
}

impl Drop for Renewal {
    fn drop(&mut self) {
        self.driver.drive(|state, _| {
            state.jobs.remove(&self.id);
            state.machine.end_hold(self.id);
        });
    }
}

impl ConsumerDriver {
    pub fn new(wiring: Wiring) -> Self {
        let settings = &wiring.settings;
        let config = Config {
            sidecar: wiring.own_greeting.sidecar,
            address: settings.advertise.as_str().parse().ok(),
            lease: settings.lease,
            timeouts: settings.timeouts(),
            checksums: settings.checksums,
            transports: wiring.transports.all().iter().map(|one| one.info()).collect(),
        };
        let wiring = Arc::new(wiring);
        let state = State {
            machine: Consumer::new(config, Instant::now()),
            wiring: wiring.clone(),
            loans: Arc::default(),
            peers: HashMap::new(),
            due: Vec::new(),
            loads: HashMap::new(),
            jobs: HashMap::new(),
        };
        Self { driver: Driver::new(state), wiring, last_load: AtomicU64::new(0) }
    }

    /// Runs the timers, for ever.
    pub async fn run(&self) {
        self.driver.run().await;
    }

    /// Returns once its lock and that of every peer have been had.
    pub fn touch(&self) {
        self.driver.drive(|state, _| state.due.extend(state.peers.values().cloned()));
    }

    pub fn next_load(&self) -> LoadId {
        LoadId(self.last_load.fetch_add(1, Ordering::Relaxed))
    }

    /// `tell` is called once, when nothing writes to the pages any more.
    pub fn load(
        &self,
        id: LoadId,
        request: LoadRequest,
        pages: (Arc<Loan>, Arc<DeviceStaging>),
        tell: LoadReport,
    ) {
        self.driver.drive(|state, now| {
            state.loans.write().insert(id, pages);
            state.loads.insert(id, (request.layout.clone(), tell));
            state.machine.load(now, id, request);
        });
    }

    /// Runs a load, and cancels it if `stop` resolves first. The load owns `held` until nothing
    /// writes to the pages any more, even if this future is dropped.
    pub async fn load_until<T: Send + Sync + 'static>(
        &self,
        id: LoadId,
        request: LoadRequest,
        pages: (Arc<Loan>, Arc<DeviceStaging>),
        held: T,
        stop: impl Future<Output = ()>,
    ) -> Result<(T, Report), Failure> {
        let (tell, mut told) = oneshot::channel();
        self.load(id, request, pages, Box::new(move |report| drop(tell.send((held, report)))));
        tokio::select! {
            biased;
            ended = &mut told => return ended.map_err(|_| panicked()),
            () = stop => self.cancel(id),
        }
        told.await.map_err(|_| panicked())
    }

    pub fn cancel(&self, id: LoadId) {
        self.driver.drive(|state, now| state.machine.cancel(now, id));
    }

    pub fn progress(&self, id: LoadId) -> Option<Progress> {
        self.driver.inspect(|state| state.machine.progress(Instant::now(), id))
    }

    /// Connects the paths that a load like this one will take.
    pub fn prepare(&self, request: LoadRequest) {
        self.driver.drive(|state, now| state.machine.prepare(now, request));
    }

    /// Starts renewing a ticket. The future resolves when that has stopped.
    pub fn hold(&self, ticket: &Ticket) -> (Renewal, impl Future<Output = ()> + use<>) {
        let (caller, ended) = oneshot::channel();
        let addresses = ticket.sidecars.iter().map(|(address, _)| address.clone()).collect();
        let id = self.driver.drive(|state, now| {
            let id = state.machine.hold(now, ticket.key.clone(), addresses);
            state.jobs.insert(id, Listener::Caller(caller));
            id
        });
        (Renewal { driver: self.driver.clone(), id }, ended.map(drop))
    }

    /// Releases a ticket on each of its sidecars, and keeps trying those that cannot be told.
    pub fn release(&self, ticket: &Ticket, release: Release) {
        self.start_release(ticket, release, Listener::Log);
    }

    /// Releases a ticket on each of its sidecars, and fails if one cannot be told.
    pub async fn release_once(&self, ticket: &Ticket, release: Release) -> Result<(), Failure> {
        let (caller, ended) = oneshot::channel();
        self.start_release(ticket, release, Listener::Caller(caller));
        ended.await.map_or(Ok(()), |result| result.map(drop))
    }

    /// Calls one sidecar once. It ends within the stall timeout.
    pub async fn call(&self, address: Address, request: Request) -> Result<Reply, Failure> {
        let (caller, ended) = oneshot::channel();
        self.driver.drive(|state, now| {
            let id = state.machine.call(now, address, request);
            state.jobs.insert(id, Listener::Caller(caller));
        });
        ended.await.unwrap_or(Ok(Reply::Nothing))
    }

    /// Asks one sidecar how much of a prompt it has.
    pub async fn query(&self, address: Address, query: Query) -> Result<Option<Match>, Failure> {
        match self.call(address, Request::Match(query)).await? {
            Reply::Matched(found) => Ok(Some(found)),
            _ => Ok(None),
        }
    }

    fn start_release(&self, ticket: &Ticket, release: Release, listener: Listener) {
        let addresses = ticket.sidecars.iter().map(|(address, _)| address.clone());
        let (own, others): (Vec<Address>, _) =
            addresses.partition(|address| self.wiring.settings.is_own(address));
        if !own.is_empty() {
            // This is done before returning, so that it keeps its order with the rank's next message.
            let key = ticket.key.clone();
            let request = Request::Release { key, release: release.clone(), session: None };
            self.wiring.producer.request(request);
        }
        let once = matches!(listener, Listener::Caller(_));
        self.driver.drive(|state, now| {
            let id = state.machine.release(now, ticket.key.clone(), release, others, once);
            state.jobs.insert(id, listener);
        });
    }

    pub fn load_status(&self) -> Vec<pb::sidecar_status::Load> {
        self.driver.drive(|state, now| {
            state.machine.count_progress(now);
            let loads = state.machine.loads(now).map(|load| pb::sidecar_status::Load {
                engine_id: load.request.consumer.engine.as_str().into(),
                rank: load.request.consumer.rank,
                request_id: load.request.request_id.to_string(),
                num_tokens: load.request.ticket.num_tokens.0,
                valid_tokens: load.valid_tokens.0,
                age_ms: load.began.elapsed().as_millis() as u64,
                peer: load.peer.as_ref().map(Address::to_string).unwrap_or_default(),
                seconds: Some(load.phases.into()),
            });
            loads.collect()
        })
    }

    pub fn peer_status(&self) -> Vec<pb::sidecar_status::Peer> {
        self.driver.inspect(|state| state.machine.peers().map(Into::into).collect())
    }
}
