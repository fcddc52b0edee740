//! What the sessions know of a transport: the traits of a path, and the steps of a transfer.

use std::{fmt, ops::RangeInclusive};

use super::messages::SlotTable;
use crate::handoff::{Device, Failure, SlotId};

/// What physically carries the bytes, from the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fabric {
    /// A copy inside one sidecar.
    Memory,
    /// CUDA IPC between two GPUs of one machine that NVLink joins.
    Nvlink,
    /// CUDA IPC between two machines, over multi-node NVLink.
    Mnnvl,
    /// CUDA IPC within one GPU, or between two whose link is not known.
    CudaIpc,
    /// CUDA IPC between two GPUs of one machine that have no NVLink.
    Pcie,
    Rdma,
    /// RDMA through a GPU's pinned host slots, at an end that has no GPUDirect.
    RdmaHost,
    /// A copy between two processes of one machine.
    Shm,
    /// UCX did not say.
    Unknown,
    Tcp,
}

impl Fabric {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Shm => "shm",
            Self::Nvlink => "nvlink",
            Self::Mnnvl => "mnnvl",
            Self::CudaIpc => "cuda_ipc",
            Self::Pcie => "pcie",
            Self::Rdma => "rdma",
            Self::RdmaHost => "rdma_host",
            Self::Tcp => "tcp",
            Self::Unknown => "unknown",
        }
    }

    /// Whether the consumer has the producer's slots mapped.
    pub fn is_mapped(self) -> bool {
        matches!(self, Self::Nvlink | Self::Mnnvl | Self::CudaIpc | Self::Pcie)
    }

    /// Whether it is known not to be TCP.
    pub fn is_fast(self) -> bool {
        !matches!(self, Self::Tcp | Self::Unknown)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub transport: &'static str,
    pub fabric: Fabric,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.transport, self.fabric.as_str())
    }
}

/// The devices at the two ends of a stream.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Devices {
    pub ours: Device,
    pub theirs: Device,
}

impl Devices {
    pub const HOST: Self = Self { ours: Device::Host, theirs: Device::Host };
}

#[derive(Clone, Copy, Debug)]
pub struct TransportInfo {
    pub name: &'static str,
    pub scope: Scope,
}

/// Which paths a transport has to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// One for each pair of devices, and only if the peer is this very sidecar.
    Local,
    /// One for each pair of devices. The transport picks its own links.
    Devices,
    /// One for each pair of GPUs, which maps the producer's slots by CUDA IPC.
    Gpus,
    /// One for each of the peer's addresses, which all devices share.
    Address,
}

/// How a range gets across.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The sidecar copies it between two of its own pools.
    Copy,
    /// The transport asks for it and receives it on a connection of its own.
    Stream,
    /// The producer gathers it into a slot, and the consumer reads that.
    Pull,
    /// The producer gathers it, and writes it into a slot of the consumer's.
    Push,
}

/// The bytes of a chunk. A short stream is cut finer, so that its stages still overlap.
pub type ChunkSizes = RangeInclusive<u64>;

/// The fetches of small streams that a path takes beyond its depth.
pub const SMALL_PLACES: usize = 2;
/// The largest copy that is over sooner than a data thread would wake.
pub const URGENT_BYTES: u64 = 256 << 10;

/// What a transport says of a path that it has connected.
#[derive(Clone, Debug)]
pub struct PathTraits {
    pub method: Method,
    pub fabric: Fabric,
    /// Whether the path detects damage by itself, as TLS does.
    pub authenticated: bool,
    /// The fetches that it takes at once. Within this range, its rate and its delay decide.
    pub depth: RangeInclusive<usize>,
    /// Whether a pull takes our slot only once the producer's is full, so that each end's slots wait
    /// for one GPU and not for both. No other method may use those slots, or two could deadlock.
    pub stages_first: bool,
    /// Between two host pools.
    pub host_chunks: ChunkSizes,
    /// With a GPU at either end.
    pub gpu_chunks: ChunkSizes,
}

impl PathTraits {
    /// The depth of a path whose NIC does the moving, where a peer may hold `slots` slots.
    pub fn offloaded_depth(slots: usize) -> RangeInclusive<usize> {
        let most = slots.saturating_sub(SMALL_PLACES).max(2);
        most.min(16)..=most
    }
}

/// Why a path could not be connected.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    /// The settings or the hardware of one end rule it out, so it is not tried again.
    #[error("{0}")]
    Unsuitable(String),
    /// The fabric does not reach the peer at present. Loads do not wait for it, but it is probed.
    #[error("{0}")]
    Unreachable(String),
    /// The attempt broke, and the next may work. Loads wait for that if they have no other path.
    #[error("{}", .0.message)]
    Broken(Failure),
}

/// One thing that a transport does for a fetch at the consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveStep {
    /// Takes a slot for a pull or a push.
    Reserve,
    /// Reads this slot of the producer's into ours.
    Read(SlotId),
    /// Checks our slot against the checksum, if one was asked for, and copies it into the pool.
    Scatter { checksum: u32 },
    /// Does all of a copy or a stream, and reports its progress meanwhile.
    Receive,
}

/// The same at the producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStep {
    /// Connects to the consumer's inbox.
    Connect,
    /// Takes a slot, and copies the range into it.
    Gather,
    /// Writes that slot into the consumer's.
    Write,
}

/// How a step ended well.
#[derive(Clone, Debug)]
pub enum Output {
    /// With the inbox that the slot belongs to, if the producer is to write it.
    Reserved {
        slot: SlotId,
        inbox: Option<SlotTable>,
    },
    /// Unless `vouched`, the connections are new, and may have reached another process.
    Connected {
        vouched: bool,
    },
    Gathered {
        slot: SlotId,
        checksum: u32,
    },
    Done,
}

/// How far [`ReceiveStep::Receive`] has got, in bytes from the start of its range. The first report says
/// that the wait for the peer has begun, and each later one that the peer has been heard.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub received: u64,
    /// In the pool, and checked.
    pub landed: u64,
}

/// Why a step failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TransferError {
    /// The path is at fault, so the range is fetched again.
    #[error("{0}")]
    Broken(Failure),
    /// The bytes did not match their checksum, so the range is fetched again.
    #[error("a range did not match its checksum")]
    Damaged,
    /// The producer will not serve an early fetch, so the range waits for the session's acceptance.
    #[error("an early fetch was declined")]
    Declined,
    /// No other attempt would fare better, so the load ends.
    #[error("{0}")]
    Fatal(#[from] Failure),
}
