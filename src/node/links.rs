//! Carries out what one peer's machine asks for: connections, streams, paths and fetches.

use std::{collections::HashMap, sync::Arc, time::Instant};

use futures_util::{FutureExt, StreamExt};
use parking_lot::RwLock;
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    connection::{CallError, Connection},
    driver::run_step,
    greeting, notices,
    producer::ProducerDriver,
    settings::Settings,
};
use crate::{
    handoff::{Address, EngineId, Reason},
    memory::{self, DeviceStaging, Loan},
    session::{
        ConnectError, Envelope, FetchId, Greeting, Method, ReceiveStep, Scope, ToProducer,
        consumer::{
            ConnectionId, Event, FetchOrder, LoadId, PathId, PathOrder, PeerAction, StreamId,
        },
    },
    transport::{Destination, Endpoint, Incoming, Introduce, Sink, Transports, steps::Receiver},
};

/// Above all that a session keeps unacknowledged.
const STREAM_QUEUE: usize = 32_768;

type OpenPath = (Arc<dyn Endpoint>, Method);

/// The pages of each running load, and the slots of their device.
pub(super) type Loans = RwLock<HashMap<LoadId, (Arc<Loan>, Arc<DeviceStaging>)>>;

/// The way back from a task to the machine, for one peer.
pub(super) trait Reporter: Clone + Send + Sync + 'static {
    /// Gives the machine the event that `make` returns, all under the driver's lock.
    fn report_with(&self, make: impl FnOnce(&mut Links) -> Option<Event>);

    fn report(&self, event: Event) {
        self.report_with(|_| Some(event));
    }
}

/// What never changes.
pub(super) struct Wiring {
    pub settings: Settings,
    pub own_greeting: Greeting,
    pub producer: Arc<ProducerDriver>,
    pub transports: Arc<Transports>,
    pub control: Handle,
    pub data: Handle,
}

/// Something that a task is making, or has made. Dropping it stops the task.
struct Pending<T> {
    made: Option<T>,
    _task: AbortOnDropHandle<()>,
}

struct OpenStream {
    outbound: mpsc::Sender<Envelope<ToProducer>>,
    /// Its drop tells the stream's task that nothing more is expected of it.
    _wanted: oneshot::Sender<()>,
}

struct Running {
    transfer: Receiver,
    sink: Arc<Sink>,
    /// Whether its step is one long copy, which belongs on a data thread.
    is_bulk: bool,
    step: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Links {
    wiring: Arc<Wiring>,
    loans: Arc<Loans>,
    connections: HashMap<ConnectionId, Pending<Connection>>,
    streams: HashMap<StreamId, OpenStream>,
    paths: HashMap<PathId, Pending<OpenPath>>,
    fetches: HashMap<FetchId, Running>,
}

impl Links {
    pub fn new(wiring: Arc<Wiring>, loans: Arc<Loans>) -> Self {
        Self {
            wiring,
            loans,
            connections: HashMap::new(),
            streams: HashMap::new(),
            paths: HashMap::new(),
            fetches: HashMap::new(),
        }
    }

    pub fn act(&mut self, action: PeerAction, reporter: impl Reporter) {
        match action {
            PeerAction::Dial(id, address, engine) => {
                let dial = dial(self.wiring.clone(), id, address, engine, reporter);
                self.connections.insert(id, self.pending(dial));
            }
            PeerAction::Disconnect(id) => drop(self.connections.remove(&id)),
            PeerAction::Ping(id) => self.call(id, reporter, async move |connection| {
                connection.ping().await.map(|()| Event::Pong(id))
            }),
            PeerAction::Call(id, call, request) => {
                self.call(id, reporter, async move |connection| {
                    match connection.call(request).await {
                        Err(CallError::Refused(failure)) => Ok(Event::Called(call, Err(failure))),
                        result => result.map(|reply| Event::Called(call, Ok(reply))),
                    }
                })
            }
            PeerAction::OpenStream(connection, stream) => {
                self.open_stream(connection, stream, reporter);
            }
            PeerAction::Send(id, envelope) => {
                // A stream that takes no more has ended, and its task reports that.
                if let Some(stream) = self.streams.get(&id) {
                    stream.outbound.try_send(envelope).ok();
                }
            }
            PeerAction::CloseStream(id) => drop(self.streams.remove(&id)),
            PeerAction::ConnectPath(id, order) => self.connect_path(id, order, reporter),
            PeerAction::RefreshPath(id) => self.endpoint(id).iter().for_each(|(e, _)| e.refresh()),
            PeerAction::DropPath(id) => drop(self.paths.remove(&id)),
            PeerAction::Begin(order) => self.begin(order, reporter),
            PeerAction::Run(id, step) => self.run(id, step, reporter),
            PeerAction::Fence(id) => {
                let Some(running) = self.fetches.get_mut(&id) else { return };
                running.step = None;
                running.transfer.abandon();
                let fenced = running.sink.fence();
                self.wiring.control.spawn(async move {
                    fenced.await;
                    reporter.report(Event::Fenced(id));
                });
            }
            PeerAction::Forget { fetch, settled } => {
                let running = self.fetches.remove(&fetch).filter(|_| settled);
                running.into_iter().for_each(|running| running.transfer.settle());
            }
            PeerAction::Notice(notice) => notices::record(notice),
        }
    }

    fn pending<T>(&self, task: impl Future<Output = ()> + Send + 'static) -> Pending<T> {
        Pending { made: None, _task: AbortOnDropHandle::new(self.wiring.control.spawn(task)) }
    }

    fn connection(&self, id: ConnectionId) -> Option<Connection> {
        self.connections.get(&id)?.made.clone()
    }

    fn endpoint(&self, id: PathId) -> Option<OpenPath> {
        self.paths.get(&id)?.made.clone()
    }

    /// The call ends with its connection at the latest, so its task needs no handle.
    fn call<F>(&self, id: ConnectionId, reporter: impl Reporter, call: impl FnOnce(Connection) -> F)
    where
        F: Future<Output = Result<Event, CallError>> + Send + 'static,
    {
        let Some(answer) = self.connection(id).map(call) else { return };
        self.wiring.control.spawn(async move {
            reporter.report(answer.await.unwrap_or_else(|why| broke(id, &why.to_string())));
        });
    }

    fn open_stream(&mut self, connection: ConnectionId, id: StreamId, reporter: impl Reporter) {
        let Some(connection) = self.connection(connection) else { return };
        let (outbound, to_send) = mpsc::channel(STREAM_QUEUE);
        let (wanted, unwanted) = oneshot::channel();
        self.streams.insert(id, OpenStream { outbound, _wanted: wanted });
        let stall = self.wiring.settings.stall();
        self.wiring.control.spawn(async move {
            let listen = async {
                let mut inbound = connection.stream(to_send).await?;
                while let Some(envelope) = inbound.next().await {
                    reporter.report(Event::Received(id, envelope?));
                }
                Ok::<_, CallError>(())
            };
            // Dropping the stream resets it, which could lose our last message. So it gets a while.
            let linger = async {
                unwanted.await.ok();
                sleep(stall).await;
            };
            tokio::select! {
                result = listen => if let Err(why) = result {
                    tracing::debug!("a session's stream broke: {:?}", why.to_string());
                },
                () = linger => {}
            }
            reporter.report_with(|links| {
                links.streams.remove(&id);
                Some(Event::StreamEnded(id))
            });
        });
    }

    fn connect_path(&mut self, id: PathId, order: PathOrder, reporter: impl Reporter) {
        let wiring = self.wiring.clone();
        let connection = order.connection.and_then(|id| self.connection(id));
        let task = async move {
            let result = connect(&wiring, order, connection).await;
            reporter.report_with(|links| {
                let path = links.paths.get_mut(&id)?;
                let traits = result.map(|endpoint| {
                    let traits = endpoint.traits();
                    path.made = Some((endpoint, traits.method));
                    traits
                });
                Some(Event::PathConnected(id, traits))
            });
        };
        self.paths.insert(id, self.pending(task));
    }

    fn begin(&mut self, order: FetchOrder, reporter: impl Reporter) {
        let FetchOrder { load, path, secret, fetch, plan, is_urgent, meter } = order;
        let Some((endpoint, method)) = self.endpoint(path) else { return };
        let Some((loan, staging)) = self.loans.read().get(&load).cloned() else { return };
        let id = fetch.id;
        let progress = move |progress| {
            if meter.record(Instant::now(), progress) {
                reporter.report(Event::Progressed(id));
            }
        };
        let sink = Arc::new(Sink::new(memory::Stream { loan, plan }, progress));
        let transfer =
            endpoint.fetch(Incoming { secret, fetch, is_urgent, sink: sink.clone(), staging });
        let is_bulk = !is_urgent && matches!(method, Method::Copy | Method::Stream);
        self.fetches.insert(id, Running { transfer, sink, is_bulk, step: None });
    }

    fn run(&mut self, id: FetchId, step: ReceiveStep, reporter: impl Reporter) {
        let Some(running) = self.fetches.get_mut(&id) else { return };
        let threads = if running.is_bulk { &self.wiring.data } else { &self.wiring.control };
        let result = run_step(running.transfer.clone().run(step));
        let reclaimed = running.transfer.reclaimed();
        let task = threads.spawn(async move {
            reporter.report(Event::Stepped(id, result.await));
            reporter.report(Event::Stepped(id, Err(reclaimed.await)));
        });
        running.step = Some(AbortOnDropHandle::new(task));
    }
}

/// Makes a control connection, and keeps it open until the task is stopped or the connection ends.
async fn dial(
    wiring: Arc<Wiring>,
    id: ConnectionId,
    address: Address,
    engine: Option<EngineId>,
    reporter: impl Reporter,
) {
    let connected = |connection, greeting| {
        reporter.report_with(|links| {
            links.connections.get_mut(&id)?.made = Some(connection);
            Some(Event::Dialled(id, Ok(greeting)))
        });
    };
    if wiring.settings.is_own(&address) {
        return connected(Connection::Own(wiring.producer.clone()), wiring.own_greeting.clone());
    }
    let reached = || {
        if engine.is_some() {
            wiring.transports.all().iter().for_each(|transport| transport.expect(&address));
        }
        reporter.report(Event::Reached(id));
    };
    match greeting::connect(&wiring.settings.dialler, &address, engine.as_ref(), reached).await {
        Err(error) => reporter.report(Event::Dialled(id, Err(error))),
        Ok(greeted) => {
            connected(Connection::Remote(greeted.client), greeted.greeting);
            let why = greeted.ended.await.err().map(|error| error.to_string());
            reporter.report(broke(id, why.as_deref().unwrap_or("it hung up")));
        }
    }
}

/// Makes a path, within the stall timeout.
pub(super) async fn connect(
    wiring: &Wiring,
    order: PathOrder,
    connection: Option<Connection>,
) -> Result<Arc<dyn Endpoint>, ConnectError> {
    let PathOrder { transport, sidecar, address, devices, support, verify, is_ahead, .. } = order;
    let transport = &wiring.transports.all()[transport];
    let stall = wiring.settings.stall();
    let late = |_| {
        let name = transport.info().name;
        ConnectError::Broken(
            Reason::Stalled.because(format!("{address} gave no answer over {name}")),
        )
    };
    let staging = wiring.transports.staging(&devices.ours);
    let introduce = connection.clone().filter(|_| is_ahead).map(|connection| {
        let device = devices.theirs.clone();
        Box::new(move |inbox| connection.introduce(device, inbox).boxed()) as Introduce
    });
    let is_mapped = transport.info().scope == Scope::Gpus;
    let destination = Destination {
        sidecar,
        address: address.clone(),
        device: devices.theirs.clone(),
        support,
        staging: staging.ok_or(ConnectError::Unsuitable("its device has no slots".into()))?,
        verify,
        ahead: introduce,
        slots: Box::pin(Connection::slots(connection, devices.theirs, is_mapped)),
        grants: wiring.producer.clone(),
    };
    let endpoint = timeout(stall, transport.connect(destination)).await.map_err(late)??;
    if verify && transport.info().scope == Scope::Address {
        let patience = wiring.settings.timeouts().greeting_probe;
        let asked = timeout(patience, greeting::ask(&wiring.settings.dialler, &address)).await;
        match asked.map_err(late)? {
            Ok(greeting) if greeting.sidecar == sidecar => {}
            Ok(_) => {
                let why = format!("another sidecar answers at {address}");
                return Err(ConnectError::Broken(Reason::PeerLost.because(why)));
            }
            Err(error) if error.failure().reason == Reason::PeerNotAllowed => {
                return Err(ConnectError::Unreachable(error.failure().message.clone()));
            }
            Err(error) => {
                return Err(ConnectError::Broken(
                    Reason::PeerLost.because(&error.failure().message),
                ));
            }
        }
    }
    Ok(endpoint)
}

/// Sessions resume whatever broke their connection, so only the log needs the cause.
fn broke(id: ConnectionId, why: &str) -> Event {
    tracing::debug!("a control connection broke: {why:?}");
    Event::Broke(id)
}
