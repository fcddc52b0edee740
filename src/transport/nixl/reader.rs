//! The thread that owns a NIXL agent: it posts reads and polls them to their end.
//!
//! NIXL cannot cancel, and a dropped request or a forgotten peer loses the only sign of completion.
//! So a request is kept, with its slot, until it ends, and a peer is forgotten only after its reads.

use std::{
    collections::HashMap,
    fmt,
    ops::RangeInclusive,
    sync::{
        Arc,
        mpsc::{Receiver, TryRecvError},
    },
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use nixl_sys::{
    AgentConfig, MemType, MemoryRegion, NixlDescriptor, NixlError, NotificationMap, OptArgs,
    RegistrationHandle, ThreadSync, XferDescList, XferOp, XferRequest, XferStatus,
};
use tokio::sync::oneshot;

use super::{Library, Slots, ucx_log};
use crate::{
    handoff::{Failure, Reason},
    layout::Run,
    memory::{Memory, Reading, SlotPool},
    transport::Fabric,
};

/// NIXL's progress thread wakes on events. This is only its fallback, and 0 would make it spin.
const PROGRESS_FALLBACK_US: u64 = 100_000;
/// NIXL has no completion event, so UCX is polled. A lone read is somebody's latency, and is polled
/// at the first of these. With several in flight, a longer pause lets each call do more.
const SHORTEST_PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_micros(100)];
/// The pause grows to this while no read ends. A GPU's idle agent is polled at this pace.
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

/// Peers connect to UCX worker 0, and we read through these. On worker 0, UCX would hand us the
/// endpoint of a peer that connected first: it logs no lanes for that, so the fabric would be
/// unknown, and the peer could close it under our reads. Each worker has a connection of its own to
/// a peer, and over TCP four of them are a quarter faster than one.
const READING_WORKERS: RangeInclusive<u8> = 1..=4;

type Reply<T> = oneshot::Sender<Result<T, Failure>>;

pub(super) enum Command {
    Connect(Arc<Slots>, Reply<Fabric>),
    Read(Read),
    /// Undoes one `Connect`.
    Forget(Arc<Slots>),
    Ping(oneshot::Sender<()>),
}

pub(super) struct Read {
    pub peer: Arc<Slots>,
    /// What the load was promised.
    pub fabric: Fabric,
    pub source: u64,
    pub target: usize,
    pub bytes: u64,
    pub slot: Reading,
    pub reply: Reply<()>,
}

pub(super) struct Facts {
    pub metadata: Vec<u8>,
    pub interfaces: Vec<String>,
    pub gpu_ordinal: Option<u32>,
}

/// The staging, as NIXL wants it described.
struct Registered {
    memory: Arc<Memory>,
    base: usize,
    bytes: usize,
    gpu_ordinal: Option<u32>,
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of staging on {}", self.bytes, self.memory.device())
    }
}

impl MemoryRegion for Registered {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.base as *const u8
    }

    fn size(&self) -> usize {
        self.bytes
    }
}

impl NixlDescriptor for Registered {
    fn mem_type(&self) -> MemType {
        mem_type(self.gpu_ordinal)
    }

    fn device_id(&self) -> u64 {
        self.gpu_ordinal.unwrap_or(0).into()
    }
}

fn mem_type(gpu_ordinal: Option<u32>) -> MemType {
    if gpu_ordinal.is_some() { MemType::Vram } else { MemType::Dram }
}

#[derive(Default)]
struct Peer {
    /// Its agent's name and its fabric, while its metadata is loaded.
    loaded: Option<(String, Fabric)>,
    users: usize,
    reads: usize,
    broken: bool,
}

struct Posted {
    request: XferRequest,
    read: Read,
    worker: u8,
}

pub(super) struct Reader {
    agent: nixl_sys::Agent,
    staging: Registered,
    _registration: RegistrationHandle,
    /// By metadata, which is unique to one run of one agent.
    peers: HashMap<Bytes, Peer>,
    in_flight: Vec<Posted>,
}

impl Reader {
    pub fn new(
        library: &Library,
        name: &str,
        memory: Arc<Memory>,
    ) -> Result<(Self, Facts), String> {
        let gpu_ordinal = memory.bind_thread()?;
        let config = AgentConfig {
            // UCX aborts the process if it answers a read over TCP from a peer that has died
            // meanwhile, so reads must be answered at once, which takes NIXL's event-driven thread.
            // That thread would call CUDA with no context (ai-dynamo/nixl issue 2102), so for a GPU
            // this one polls in its place.
            enable_prog_thread: gpu_ordinal.is_none(),
            pthr_delay_us: PROGRESS_FALLBACK_US,
            thread_sync: ThreadSync::None,
            ..AgentConfig::default()
        };
        let agent = nixl_sys::Agent::new_configured(name, &config)
            .map_err(|error| format!("NIXL cannot create an agent ({error})"))?;
        let (_, mut params) = agent.get_plugin_params("UCX").map_err(|error| {
            format!("NIXL has no UCX plugin ({error}); install the makers' wheel, or set NIXL_PLUGIN_DIR")
        })?;
        params
            .set("num_workers", &(READING_WORKERS.end() + 1).to_string())
            .map_err(|e| format!("NIXL cannot be set up ({e})"))?;
        library.watch_ucx();
        let (backend, log) = ucx_log::capture(|| agent.create_backend("UCX", &params));
        backend.map_err(|error| {
            format!("UCX cannot start ({error}); check UCX_TLS and UCX_NET_DEVICES against this machine's devices")
        })?;
        let bytes = memory.region_bytes()[0];
        let base = memory.locate(&Run::contiguous(0, 0, bytes)).map_err(|e| e.message)?;
        let staging = Registered { memory, base, bytes: bytes as usize, gpu_ordinal };
        let registration = agent.register_memory(&staging, None).map_err(|error| {
            let fix = match gpu_ordinal {
                Some(_) => "UCX needs its CUDA module, libnvidia-ml.so.1, and cuda_copy in UCX_TLS",
                None => "raise the locked-memory limit (ulimit -l, or CAP_IPC_LOCK), or lower --staging-size",
            };
            format!("NIXL cannot register {staging:?} ({error}); {fix}")
        })?;
        let metadata = agent.get_local_md().map_err(|e| format!("NIXL has no metadata ({e})"))?;
        let facts =
            Facts { metadata, interfaces: log.interfaces(), gpu_ordinal: staging.gpu_ordinal };
        let (peers, in_flight) = Default::default();
        Ok((Self { agent, staging, _registration: registration, peers, in_flight }, facts))
    }

    pub fn run(mut self, inbox: &Receiver<Command>, send: &SlotPool) {
        // The default slack of 50 microseconds would be longer than most pauses.
        rustix::thread::set_current_timer_slack(1000.try_into().ok()).ok();
        let mut last_event = Instant::now();
        let mut notices = self.staging.gpu_ordinal.and_then(|_| NotificationMap::new().ok());
        loop {
            match inbox.try_recv() {
                Ok(command) => {
                    self.handle(command);
                    last_event = Instant::now();
                    continue;
                }
                Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => {}
            }
            let mut pause = match self.in_flight.len() {
                0 => Duration::MAX,
                reads => (last_event.elapsed() / 8)
                    .clamp(SHORTEST_PAUSES[usize::from(reads > 1)], LONGEST_PAUSE),
            };
            if let Some(notices) = &mut notices {
                // None is ever sent, but asking for them is what makes UCX answer peers' reads.
                self.agent.get_notifications(notices, None).ok();
                pause = pause.min(if send.is_idle() { LONGEST_PAUSE } else { SHORTEST_PAUSES[1] });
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
                self.peers.entry(peer.metadata.clone()).or_default().users += 1;
                reply.send(self.load(&peer).map(|(_, fabric)| fabric)).ok();
            }
            Command::Ping(reply) => drop(reply.send(())),
            Command::Forget(peer) => self.update(&peer, |peer| peer.users -= 1),
            // Its load has ended while it queued, and nothing has been posted.
            Command::Read(read) if read.reply.is_closed() => {}
            Command::Read(read) => self.post(read),
        }
    }

    fn post(&mut self, read: Read) {
        let to_peer = self.in_flight.iter().filter(|one| Arc::ptr_eq(&one.read.peer, &read.peer));
        let load = |worker: &u8| to_peer.clone().filter(|one| one.worker == *worker).count();
        let worker = READING_WORKERS.min_by_key(load).unwrap_or(*READING_WORKERS.start());
        let posted = match self.request(&read, worker) {
            Ok(request) => Posted { request, read, worker },
            Err(failure) => return drop(read.reply.send(Err(failure))),
        };
        self.update(&posted.read.peer, |peer| peer.reads += 1);
        match self.agent.post_xfer_req(&posted.request, None) {
            Ok(true) => self.in_flight.push(posted),
            ended => self.finish(posted, ended.map(drop)),
        }
    }

    fn load(&mut self, slots: &Slots) -> Result<(String, Fabric), Failure> {
        let peer = (self.peers.get_mut(&slots.metadata).filter(|peer| !peer.broken))
            .ok_or_else(|| failed("reach the peer", "its endpoint is still closing"))?;
        if let Some(loaded) = &peer.loaded {
            return Ok(loaded.clone());
        }
        let (name, log) = ucx_log::capture(|| self.agent.load_remote_md(&slots.metadata));
        let name = name.map_err(|error| {
            failed(
                "reach the peer",
                format!("{error}; check UCX_TLS and UCX_NET_DEVICES at both ends"),
            )
        })?;
        let gpu_ends = [self.staging.gpu_ordinal, slots.gpu_ordinal].iter().flatten().count();
        Ok(peer.loaded.insert((name, log.fabric(gpu_ends))).clone())
    }

    fn request(&mut self, read: &Read, worker: u8) -> Result<XferRequest, Failure> {
        let (name, fabric) = self.load(&read.peer)?;
        if fabric != read.fabric {
            return Err(failed("keep its fabric", format!("it is now {}", fabric.as_str())));
        }
        let one = |address: usize, gpu_ordinal: Option<u32>| {
            let mut list = XferDescList::new(mem_type(gpu_ordinal))?;
            list.add_desc(address, read.bytes as usize, gpu_ordinal.unwrap_or(0).into());
            Ok(list)
        };
        let create = || -> Result<XferRequest, NixlError> {
            let ours: Result<_, NixlError> = one(read.target, self.staging.gpu_ordinal);
            let theirs = one(read.source as usize, read.peer.gpu_ordinal);
            let mut options = OptArgs::new()?;
            options.set_custom_param(format!("worker_id={worker}").as_bytes())?;
            self.agent.create_xfer_req(XferOp::Read, &ours?, &theirs?, &name, Some(&options))
        };
        create().map_err(|error| {
            self.update(&read.peer, |peer| peer.broken = true);
            failed("prepare a read", error)
        })
    }

    /// Returns whether any read has ended.
    fn poll(&mut self) -> bool {
        let (before, mut at) = (self.in_flight.len(), 0);
        // Each question costs system calls, and the reads on one connection end in order.
        let mut waiting_for = Vec::new();
        while let Some(Posted { request, read, worker }) = self.in_flight.get(at) {
            let connection = (Arc::as_ptr(&read.peer), *worker);
            if waiting_for.contains(&connection) {
                at += 1;
                continue;
            }
            match self.agent.get_xfer_status(request) {
                Ok(XferStatus::InProgress) => waiting_for.push(connection),
                ended => {
                    let posted = self.in_flight.remove(at);
                    self.finish(posted, ended.map(drop));
                }
            }
        }
        self.in_flight.len() < before
    }

    fn finish(&mut self, Posted { request, read, .. }: Posted, result: Result<(), NixlError>) {
        drop(request);
        self.update(&read.peer, |peer| {
            peer.reads -= 1;
            peer.broken |= result.is_err();
        });
        drop(read.slot);
        read.reply.send(result.map_err(|error| failed("read from the peer", error))).ok();
    }

    /// Changes a peer's state, then unloads it if it is broken or unused and has no read in flight.
    fn update(&mut self, slots: &Slots, change: impl FnOnce(&mut Peer)) {
        let Some(peer) = self.peers.get_mut(&slots.metadata) else { return };
        change(peer);
        if peer.reads > 0 || (peer.users > 0 && !peer.broken) {
            return;
        }
        peer.broken = false;
        if let Some((name, _)) = peer.loaded.take() {
            self.agent.invalidate_remote_md(&name).ok();
        }
        if peer.users == 0 {
            self.peers.remove(&slots.metadata);
        }
    }
}

fn failed(what: &str, why: impl fmt::Display) -> Failure {
    Reason::TransportError.because(format!("NIXL cannot {what}: {why}"))
}
