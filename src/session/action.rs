//! What a peer's machine asks of its driver, and what the driver tells it in return.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use super::{
    Checksums, ConnectError, Devices, Envelope, Fetch, FetchId, Greeting, Output, PathTraits,
    ReceiveStep, Reply, Request, Route, Secret, Support, Timeouts, ToConsumer, ToProducer,
    TransferError, TransportInfo, meter::Meter,
};
use crate::{
    handoff::{Address, EngineId, Failure, SidecarId, Timing},
    layout::Plan,
};

#[derive(Clone, Debug)]
pub struct Config {
    pub sidecar: SidecarId,
    /// What this sidecar advertises, if that is an IP address.
    pub address: Option<SocketAddr>,
    pub lease: Timing,
    pub timeouts: Timeouts,
    pub checksums: Checksums,
    /// From the most preferred to the least.
    pub transports: Vec<TransportInfo>,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);
    )+};
}

ids! {
    /// The driver numbers loads.
    LoadId,
    /// One hold or release of a ticket, or one query.
    JobId,
    /// What one job has to tell one of the ticket's sidecars.
    CallId,
    /// One start of one producer's sidecar, as reached through one ticket address.
    PeerId,
    /// One control connection, from the moment that it is dialled.
    ConnectionId,
    /// One gRPC stream of a session.
    StreamId,
    PathId,
}

#[derive(Debug)]
pub enum PeerAction {
    /// Connect, and ask who answers. With an engine, ask for its roster too, and expect a fetch.
    Dial(ConnectionId, Address, Option<EngineId>),
    /// Close a connection with all its streams and calls, or stop dialling it.
    Disconnect(ConnectionId),
    Ping(ConnectionId),
    Call(ConnectionId, CallId, Request),
    OpenStream(ConnectionId, StreamId),
    Send(StreamId, Envelope<ToProducer>),
    /// End our half of the stream, after what has been sent on it.
    CloseStream(StreamId),
    ConnectPath(PathId, PathOrder),
    /// Drop the path's idle connections, since they may have died like the one that was in use.
    RefreshPath(PathId),
    DropPath(PathId),
    Begin(FetchOrder),
    /// Run a step, and report how it ended.
    Run(FetchId, ReceiveStep),
    /// Stop a fetch and free its slot, and report once nothing of it can write to the pool.
    Fence(FetchId),
    /// Drop a fetch. Unless it is `settled`, the producer may still write to its slot.
    Forget {
        fetch: FetchId,
        settled: bool,
    },
    Notice(Notice),
}

#[derive(Debug)]
pub struct PathOrder {
    /// An index into [`Config::transports`].
    pub transport: usize,
    pub sidecar: SidecarId,
    pub address: Address,
    pub devices: Devices,
    pub support: Support,
    /// For questions to the producer.
    pub connection: Option<ConnectionId>,
    /// Whether the path must be shown to work, because it has failed or has never been used.
    pub verify: bool,
    /// Whether it is made for a hold, so that there is time to warm it up.
    pub is_ahead: bool,
}

pub struct FetchOrder {
    pub load: LoadId,
    pub path: PathId,
    pub secret: Secret,
    pub fetch: Fetch,
    /// Where the stream lies in the consumer's pool.
    pub plan: Arc<Plan>,
    /// Whether it is all of a short stream, and should queue behind nothing.
    pub is_urgent: bool,
    pub meter: Arc<Meter>,
}

impl std::fmt::Debug for FetchOrder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:?} of {:?} on {:?}: {:?}",
            self.fetch.id, self.load, self.path, self.fetch.range
        )
    }
}

/// What an operator should hear of.
#[derive(Debug)]
pub enum Notice {
    /// With why the more preferred transports are not used, if there are any.
    Chose {
        peer: Address,
        route: Route,
        why: String,
        is_fallback: bool,
    },
    PathDown {
        peer: Address,
        address: Address,
        transport: &'static str,
        why: String,
    },
    PathUp {
        peer: Address,
        address: Address,
        transport: &'static str,
    },
    Damaged {
        peer: Address,
        address: Address,
        transport: &'static str,
    },
    Reconnected {
        peer: Address,
        address: Address,
        sessions: usize,
    },
}

#[derive(Debug)]
pub enum Event {
    /// A dial has a TCP connection, and is waiting for the greeting.
    Reached(ConnectionId),
    Dialled(ConnectionId, Result<Greeting, DialError>),
    Broke(ConnectionId),
    Pong(ConnectionId),
    /// An error is the peer's refusal.
    Called(CallId, Result<Reply, Failure>),
    Received(StreamId, Envelope<ToConsumer>),
    /// The stream was closed or broke, or a message on it was damaged.
    StreamEnded(StreamId),
    PathConnected(PathId, Result<PathTraits, ConnectError>),
    Stepped(FetchId, Result<Output, TransferError>),
    /// The fetch's [`Meter`] has a reading that cannot wait.
    Progressed(FetchId),
    Fenced(FetchId),
}

/// Why an address gave no greeting.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DialError {
    /// It is outside `--peer-allow`, is not trusted, or speaks another version.
    #[error("{0}")]
    Forbidden(Failure),
    /// Nothing listens there.
    #[error("{0}")]
    Refused(Failure),
    /// It accepted the connection and then closed it, as a proxy for a dead sidecar does.
    #[error("{0}")]
    Closed(Failure),
    /// Its name does not resolve, or the network has no route to it.
    #[error("{0}")]
    NoRoute(Failure),
}

impl DialError {
    pub fn failure(&self) -> &Failure {
        let (Self::Forbidden(why) | Self::Refused(why) | Self::Closed(why) | Self::NoRoute(why)) =
            self;
        why
    }
}

/// What all parts of one machine share. `A` is what the machine asks of its driver.
pub struct Context<A = PeerAction> {
    pub config: Arc<Config>,
    pub now: Instant,
    pub actions: VecDeque<A>,
    /// All machines of a sidecar draw from it, so that no id is used twice.
    last_id: Arc<AtomicU64>,
}

impl<A> Context<A> {
    pub fn new(config: Config, now: Instant) -> Self {
        Self { config: Arc::new(config), now, actions: VecDeque::new(), last_id: Arc::default() }
    }

    /// The context of another machine of the same sidecar.
    pub fn fork<B>(&self) -> Context<B> {
        let (config, last_id) = (self.config.clone(), self.last_id.clone());
        Context { config, now: self.now, actions: VecDeque::new(), last_id }
    }

    /// A thread may have read the clock before another got the lock, so time is kept from going back.
    pub fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub fn act(&mut self, action: A) {
        self.actions.push_back(action);
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }
}
