//! The thread that owns a device's NIXL agents: it posts transfers and polls them to their end.
//!
//! NIXL cannot cancel, and a dropped request or a forgotten peer loses the only sign of completion.
//! So a request is kept until it ends, and a peer is forgotten only after its transfers.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, TryRecvError},
    },
    thread,
    time::Instant,
};

use bytes::Bytes;
use nixl_sys::{
    NixlError, NotificationMap, OptArgs, XferDescList, XferOp, XferRequest, XferStatus,
};
use tokio::sync::oneshot;

use super::{
    backend::mem_type, environment::can_emulate_reads, library::Library, opening::Backends, ucx_log,
};
use crate::{
    handoff::{Failure, Reason},
    memory::{SlotPool, Staging},
    session::{Fabric, SlotTable, URGENT_BYTES},
    transport::{
        descriptors::{self, Shortage},
        settings::NixlBackend,
        timing::{self, BUSY_POLL, REST_AFTER_NO_ANSWER},
        unavailable::Unavailable,
    },
};

/// libfabric's plugin numbers an agent's peers with one byte, and never uses a number again.
pub(super) const MAX_LIBFABRIC_PEERS: usize = 255;

/// Each piece is one call into the kernel, which keeps the socket locked meanwhile.
const WRITE_PIECE_BYTES: usize = 1 << 20;

/// Why the agent could not do what was asked.
#[derive(Debug, thiserror::Error)]
pub(super) enum NixlFailure {
    /// UCX has no transport that reaches the peer.
    #[error(
        "NIXL cannot reach the peer: {0}; both ends need RDMA on one fabric, or --transport nixl \
         and --listen on one network, within UCX_TLS and UCX_NET_DEVICES"
    )]
    NoEndpoint(NixlError),
    /// libfabric's greeting was not answered.
    #[error(
        "the peer does not answer over libfabric; on AWS, both need one zone and a security group \
         that allows all traffic to and from itself, and a producer that has met \
         {MAX_LIBFABRIC_PEERS} peers needs a restart"
    )]
    NoAnswer,
    #[error("the peer's libfabric metadata is cut short; run one release at both ends")]
    NoScout,
    #[error(
        "this sidecar has met {MAX_LIBFABRIC_PEERS} peers, which is all that NIXL's libfabric \
         backend can tell apart; restart it"
    )]
    TooManyPeers,
    #[error(transparent)]
    Descriptors(#[from] Shortage),
    /// The slots that writes go from could not be registered, or a scout could not be started.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// An earlier endpoint to the peer has broken, and still has transfers in flight.
    #[error("NIXL cannot reach the peer: its endpoint is still closing")]
    Closing,
    /// The endpoint was made anew, and is not what the transfer was planned for.
    #[error("NIXL's connection to the peer has broken")]
    Replaced,
    /// The peer has died, a link is down, or UCX has picked a device that does not lead to the peer.
    #[error("NIXL cannot {action} through {devices}: {error}; if the peer lives, {fix}")]
    Transfer { action: &'static str, devices: Arc<str>, error: NixlError, fix: &'static str },
    #[error("the NIXL thread has died; restart the sidecar")]
    ThreadDied,
}

impl From<NixlFailure> for Failure {
    fn from(failure: NixlFailure) -> Self {
        match failure {
            NixlFailure::Descriptors(_) | NixlFailure::TooManyPeers => {
                Reason::Overloaded.because(failure)
            }
            _ => Reason::TransportError.because(failure),
        }
    }
}

type Reply<T> = oneshot::Sender<Result<T, NixlFailure>>;

pub(super) enum Command {
    Connect(Arc<Target>, Reply<Endpoint>),
    Transfer(Transfer),
    /// Undoes one `Connect`.
    Forget(Arc<Target>),
    Ping(oneshot::Sender<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    /// From a peer's send slots into the device's staging.
    Read,
    /// From host slots into a peer's inbox.
    Write,
}

/// A peer's slots, and what we do with them.
pub(super) struct Target {
    pub slots: SlotTable,
    pub direction: Direction,
}

/// One loading of a peer's metadata, and the connections that came of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub fabric: Fabric,
    pub number: u64,
}

pub(super) struct Transfer {
    pub peer: Arc<Target>,
    /// What the load was promised.
    pub endpoint: Endpoint,
    /// By default, the driver chooses.
    pub worker: Option<u8>,
    pub theirs: u64,
    pub ours: usize,
    pub bytes: u64,
    /// Dropped once the transfer has ended.
    pub guard: Box<dyn Send>,
    pub reply: Reply<()>,
}

impl Transfer {
    fn is_urgent(&self) -> bool {
        self.bytes <= URGENT_BYTES
    }
}

#[derive(Default)]
struct Peer {
    /// With its agent's name, while its metadata is loaded.
    loaded: Option<(String, Endpoint)>,
    /// The interfaces that UCX chose for it.
    devices: Arc<str>,
    users: usize,
    transfers: usize,
    broken: bool,
    /// When libfabric last gave up waiting for it.
    unanswered: Option<Instant>,
}

struct Posted {
    request: XferRequest,
    transfer: Transfer,
    worker: u8,
}

pub(super) struct Driver {
    backends: Backends,
    library: Library,
    /// Set if reads go to a GPU's own slots.
    gpu_ordinal: Option<u32>,
    /// The host slots that writes go from, until the first write has had them registered.
    unregistered: Option<Arc<Staging>>,
    /// Set while this thread waits inside libfabric for a peer, and so is not wedged.
    is_greeting: Arc<AtomicBool>,
    /// By metadata, which is unique to one run of one agent.
    peers: HashMap<Bytes, Peer>,
    /// Large transfers that are not yet posted. Over TCP a post is a copy, so they go one at a time.
    waiting: VecDeque<Transfer>,
    in_flight: Vec<Posted>,
    endpoints: u64,
}

impl Driver {
    pub fn new(
        backends: Backends,
        library: Library,
        gpu_ordinal: Option<u32>,
        on_host: Arc<Staging>,
        is_greeting: Arc<AtomicBool>,
    ) -> Self {
        let (peers, waiting, in_flight, endpoints) = Default::default();
        let unregistered = Some(on_host);
        Self {
            backends,
            library,
            gpu_ordinal,
            unregistered,
            is_greeting,
            peers,
            waiting,
            in_flight,
            endpoints,
        }
    }

    /// This thread polls UCX in the place of NIXL's own, which would fight it for UCX's locks, and
    /// would call CUDA with no context (ai-dynamo/nixl issue 2102).
    pub fn run(mut self, commands: &Receiver<Command>, send: &SlotPool) {
        // The default slack of 50 microseconds would be longer than most pauses.
        rustix::thread::set_current_timer_slack(1000.try_into().ok()).ok();
        let mut last_event = Instant::now();
        let mut notices = NotificationMap::new().ok();
        loop {
            let has_worked = match commands.try_recv() {
                Ok(Command::Transfer(transfer)) if !transfer.is_urgent() => {
                    self.waiting.push_back(transfer);
                    continue;
                }
                Ok(command) => {
                    self.handle(command);
                    true
                }
                Err(TryRecvError::Empty) => {
                    self.waiting.pop_front().map(|transfer| self.post(transfer)).is_some()
                }
                Err(TryRecvError::Disconnected) => break,
            };
            if has_worked {
                // A post can take a while, and what has ended meanwhile should not wait for more.
                self.poll();
                last_event = Instant::now();
                continue;
            }
            let mut pause = timing::poll_pause(self.in_flight.len(), last_event.elapsed());
            if let Some((notices, server)) = notices.as_mut().zip(self.backends.server.as_ref()) {
                // None is ever sent, but asking for them is what makes UCX answer peers.
                server.agent.get_notifications(notices, None).ok();
                self.backends.client.agent.get_notifications(notices, None).ok();
                if !send.is_idle() {
                    pause = pause.min(BUSY_POLL);
                }
            }
            // The channel's own timed wait would yield in a loop first.
            thread::park_timeout(pause);
            if self.poll() {
                last_event = Instant::now();
            }
        }
        // Unmapping registered memory under a peer's read would crash the process.
        std::mem::forget(self);
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Connect(peer, reply) => {
                self.peers.entry(peer.slots.metadata.clone()).or_default().users += 1;
                reply.send(self.load(&peer).map(|(_, endpoint)| endpoint)).ok();
            }
            Command::Ping(reply) => drop(reply.send(())),
            Command::Forget(peer) => self.update(&peer, |peer| peer.users -= 1),
            Command::Transfer(transfer) => self.post(transfer),
        }
    }

    fn post(&mut self, transfer: Transfer) {
        // Its load has ended while it queued, and its peer may have been forgotten since.
        if transfer.reply.is_closed() {
            return;
        }
        let to_peer = |one: &&Posted| Arc::ptr_eq(&one.transfer.peer, &transfer.peer);
        let to_peer = self.in_flight.iter().filter(to_peer);
        let load = |worker: &u8| to_peer.clone().filter(|one| one.worker == *worker).count();
        // Of several workers the first is kept for urgent transfers, so no chunk is ahead of them.
        let first = u8::from(!transfer.is_urgent());
        let least_busy = (first..self.backends.workers).min_by_key(load).unwrap_or(0);
        let worker = transfer.worker.unwrap_or(least_busy);
        let posted = match self.request(&transfer, worker) {
            Ok(request) => Posted { request, transfer, worker },
            Err(failure) => return drop(transfer.reply.send(Err(failure))),
        };
        self.update(&posted.transfer.peer, |peer| peer.transfers += 1);
        match self.backends.client.agent.post_xfer_req(&posted.request, None) {
            Ok(true) => self.in_flight.push(posted),
            ended => self.finish(posted, ended.map(drop)),
        }
    }

    /// The GPU that our end of a target's transfers is on.
    fn our_gpu(&self, target: &Target) -> Option<u32> {
        self.gpu_ordinal.filter(|_| target.direction == Direction::Read)
    }

    fn load(&mut self, target: &Target) -> Result<(String, Endpoint), NixlFailure> {
        let SlotTable { metadata, gpu_ordinal, .. } = &target.slots;
        let has_gpu = self.our_gpu(target).or(*gpu_ordinal).is_some();
        let peer = (self.peers.get_mut(metadata).filter(|peer| !peer.broken))
            .ok_or(NixlFailure::Closing)?;
        if let Some(loaded) = &peer.loaded {
            return Ok(loaded.clone());
        }
        if peer.unanswered.is_some_and(|when| when.elapsed() < REST_AFTER_NO_ANSWER) {
            return Err(NixlFailure::NoAnswer);
        }
        let client = &mut self.backends.client;
        if let Some(staging) =
            self.unregistered.as_ref().filter(|_| target.direction == Direction::Write)
        {
            client.register(staging.memory(), staging.send.bytes(), None)?;
            self.unregistered = None;
        }
        descriptors::promise(descriptors::FOR_A_PEER)?;
        self.endpoints += 1;
        let (name, fabric) = if self.library.backend == NixlBackend::Libfabric {
            // A scout has just had the peer's answer, so this waits only if it has gone silent since.
            self.is_greeting.store(true, Ordering::Relaxed);
            let name = client.greet(metadata);
            self.is_greeting.store(false, Ordering::Relaxed);
            peer.unanswered = name.is_err().then(Instant::now);
            let provider = self.library.provider.as_deref().unwrap_or("libfabric");
            peer.devices = provider.into();
            (name.map_err(|_| NixlFailure::NoAnswer)?, ucx_log::fabric_of(provider))
        } else {
            let (name, log) = ucx_log::capture(|| client.agent.load_remote_md(metadata));
            peer.devices = log.lanes().join(" ").into();
            (name.map_err(NixlFailure::NoEndpoint)?, log.fabric(has_gpu, can_emulate_reads()))
        };
        Ok(peer.loaded.insert((name, Endpoint { fabric, number: self.endpoints })).clone())
    }

    fn request(&mut self, transfer: &Transfer, worker: u8) -> Result<XferRequest, NixlFailure> {
        let Transfer { peer, .. } = transfer;
        let (name, endpoint) = self.load(peer)?;
        // Nobody has vouched for who is at the other end of a new connection to an inbox.
        let is_unvouched = peer.direction == Direction::Write && endpoint != transfer.endpoint;
        if is_unvouched || endpoint.fabric != transfer.endpoint.fabric {
            return Err(NixlFailure::Replaced);
        }
        let (operation, piece) = match peer.direction {
            Direction::Read => (XferOp::Read, usize::MAX),
            Direction::Write => (XferOp::Write, WRITE_PIECE_BYTES),
        };
        let bytes = transfer.bytes as usize;
        let one = |address: usize, gpu_ordinal: Option<u32>| {
            let mut list = XferDescList::new(mem_type(gpu_ordinal))?;
            for at in (0..bytes.max(1)).step_by(piece) {
                list.add_desc(address + at, piece.min(bytes - at), gpu_ordinal.unwrap_or(0).into());
            }
            Ok(list)
        };
        let create = || -> Result<XferRequest, NixlError> {
            let ours: Result<_, NixlError> = one(transfer.ours, self.our_gpu(peer));
            let theirs = one(transfer.theirs as usize, peer.slots.gpu_ordinal);
            let mut options = OptArgs::new()?;
            if self.backends.workers > 1 {
                options.set_custom_param(format!("worker_id={worker}").as_bytes())?;
            }
            self.backends.client.agent.create_xfer_req(
                operation,
                &ours?,
                &theirs?,
                &name,
                Some(&options),
            )
        };
        create().map_err(|error| {
            let failure = self.failure(peer, error);
            self.update(peer, |peer| peer.broken = true);
            failure
        })
    }

    /// Returns whether any transfer has ended.
    fn poll(&mut self) -> bool {
        let (before, mut at) = (self.in_flight.len(), 0);
        // Each question costs system calls, and the transfers on one connection end in order.
        let mut waiting_for = Vec::new();
        while let Some(Posted { request, transfer, worker }) = self.in_flight.get(at) {
            let connection = (Arc::as_ptr(&transfer.peer), *worker);
            if waiting_for.contains(&connection) {
                at += 1;
                continue;
            }
            match self.backends.client.agent.get_xfer_status(request) {
                Ok(XferStatus::InProgress) => waiting_for.push(connection),
                ended => {
                    let posted = self.in_flight.remove(at);
                    self.finish(posted, ended.map(drop));
                }
            }
        }
        self.in_flight.len() < before
    }

    fn finish(&mut self, Posted { request, transfer, .. }: Posted, result: Result<(), NixlError>) {
        drop(request);
        let Transfer { peer, guard, reply, .. } = transfer;
        let result = result.map_err(|error| self.failure(&peer, error));
        self.update(&peer, |peer| {
            peer.transfers -= 1;
            peer.broken |= result.is_err();
        });
        drop(guard);
        reply.send(result).ok();
    }

    fn failure(&self, target: &Target, error: NixlError) -> NixlFailure {
        let action = match target.direction {
            Direction::Read => "read from the producer",
            Direction::Write => "write to the consumer",
        };
        let peer = self.peers.get(&target.slots.metadata);
        let devices = peer.map(|peer| peer.devices.clone()).unwrap_or_default();
        let fix = match self.library.backend {
            NixlBackend::Ucx => {
                "narrow --listen or UCX_NET_DEVICES at both ends to devices that reach each other"
            }
            NixlBackend::Libfabric => "set FI_LOG_LEVEL=warn to see the provider's reason",
        };
        NixlFailure::Transfer { action, devices, error, fix }
    }

    /// Changes a peer's state, then unloads it if it is broken or unused and has nothing in flight.
    fn update(&mut self, target: &Target, change: impl FnOnce(&mut Peer)) {
        let Some(peer) = self.peers.get_mut(&target.slots.metadata) else { return };
        change(peer);
        if peer.transfers > 0 || (peer.users > 0 && !peer.broken) {
            return;
        }
        peer.broken = false;
        // A libfabric peer answers only the first greeting of each agent, so it is never unloaded.
        let was_greeted = peer.loaded.is_some() || peer.unanswered.is_some();
        if self.library.backend == NixlBackend::Libfabric && was_greeted {
            return;
        }
        if let Some((name, _)) = peer.loaded.take() {
            self.backends.client.agent.invalidate_remote_md(&name).ok();
        }
        if peer.users == 0 {
            self.peers.remove(&target.slots.metadata);
        }
    }
}
