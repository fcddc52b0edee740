//! What the consumer's end asks of its driver, and what the driver tells it in return.

use std::{
    collections::{BTreeSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::phases::{Phase, Phases};
use crate::{
    handoff::{Address, EngineId, Failure, Outcome, SessionId, SidecarId, Timing},
    layout::{Assignment, Plan, Tokens},
    session::{
        Checksums, ConnectError, Devices, Envelope, Fetch, FetchId, Greeting, Output, PathTraits,
        Progress, ReceiveStep, Reply, Request, Route, Secret, Support, Timeouts, ToConsumer,
        ToProducer, TransferError, TransportInfo,
    },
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

pub enum Action {
    /// Answer with [`Event`]s for the same peer.
    Peer(PeerId, PeerAction),
    /// Zero the cells that no stream fills, and report the result.
    Pad(LoadId, Assignment),
    /// Recall the load's pages, and give its rank this outcome once they are back.
    EndLoad(LoadId, Report),
    /// A hold, a release or a query is over, with the first failure that it met or its last reply.
    EndJob(JobId, Result<Reply, Failure>),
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
    Progressed(FetchId, Progress),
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

/// The end of a load.
#[derive(Clone, Debug)]
pub struct Report {
    pub outcome: Outcome,
    /// For each of the producer's sidecars, the slowest route that was used.
    pub routes: BTreeSet<Route>,
    pub extra: Bytes,
    pub num_tokens: Tokens,
    pub cached: Tokens,
    pub bytes: u64,
    pub phases: Phases,
    /// The sidecar that failed it, or else the one that it waited for longest in its longest phase.
    pub peer: Option<Address>,
    /// How long its first bytes took to land. As in [`Self::own_phases`], prefill's time is left out.
    pub queued: Option<Duration>,
    /// Whether its ticket is derived, so that it may have begun before its prefill did.
    pub overlaps: bool,
}

impl Report {
    /// For a load that ended before it began.
    pub fn immediate(outcome: Outcome) -> Self {
        Self {
            outcome,
            routes: BTreeSet::new(),
            extra: Bytes::new(),
            num_tokens: Tokens(0),
            cached: Tokens(0),
            bytes: 0,
            phases: Phases::default(),
            peer: None,
            queued: None,
            overlaps: false,
        }
    }

    /// Its time, without any that went on a prefill that it overlapped with.
    pub fn own_phases(&self) -> Phases {
        let mut phases = self.phases;
        if self.overlaps {
            phases[Phase::WaitForOffer] = Duration::ZERO;
        }
        phases
    }
}

/// Which load, and which of its ticket's sidecars, a session belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    pub load: LoadId,
    pub index: usize,
    /// Whether the ticket names more sidecars than an engine usually has.
    pub is_wide: bool,
}

/// What all parts of the consumer share.
pub(super) struct Context {
    pub config: Config,
    pub now: Instant,
    /// The peer that is being worked on.
    pub peer: PeerId,
    pub actions: VecDeque<Action>,
    pub last_id: u64,
}

impl Context {
    pub fn act(&mut self, action: PeerAction) {
        self.actions.push_back(Action::Peer(self.peer, action));
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn next_session(&mut self) -> SessionId {
        SessionId(self.next_id())
    }
}
