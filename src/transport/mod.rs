//! The ways that a range of a stream gets from a producer's pool into a consumer's.
//!
//! Dropping a fetch at any moment is safe: what it still has in flight lands in a quarantined slot
//! or a closed socket, or holds the loan until it is over.

pub mod local;
pub mod nixl;
pub mod relay;
pub mod tcp;
pub mod tls;

use std::{fmt, io, ops::Range, os::fd::OwnedFd, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{io::unix::AsyncFd, runtime::Handle};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    handoff::{Failure, Reason},
    layout::zip,
    memory::{self, Slot, Stream},
};

/// What physically carries the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fabric {
    /// A copy inside one sidecar.
    Memory,
    /// A copy between two processes of one machine.
    Shm,
    /// CUDA IPC between two GPUs: NVLink where there is one, else PCIe.
    Nvlink,
    Rdma,
    Tcp,
    /// UCX did not say.
    Unknown,
}

impl Fabric {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Shm => "shm",
            Self::Nvlink => "nvlink",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Unknown => "unknown",
        }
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

/// How a stream is best cut up.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub chunk_bytes: u64,
    /// Fetches in flight at once.
    pub depth: usize,
}

impl Pace {
    /// For a socket that the CPU feeds. Large chunks cost less, but a short stream is cut finer, so
    /// that its stages and connections still overlap.
    fn streamed(bytes: u64, largest: u64, depth: usize) -> Self {
        const SMALLEST: u64 = 512 << 10;
        Self { chunk_bytes: (bytes / 16).next_power_of_two().max(SMALLEST).min(largest), depth }
    }
}

/// Where a stream goes, and whom to tell of each range that is in place and known to be right.
#[derive(Clone)]
pub struct Sink {
    pub stream: Stream,
    pub landed: Arc<dyn Fn(Range<u64>) + Send + Sync>,
}

/// Moves one stream.
pub trait Transport: Send + Sync {
    fn route(&self) -> Route;

    /// For a stream of `bytes` bytes.
    fn pace(&self, bytes: u64) -> Pace;

    fn fetch<'a>(&'a self, range: Range<u64>, sink: &'a Sink)
    -> BoxFuture<'a, Result<(), Failure>>;
}

/// The threads that copy and stream bytes. Control messages never wait behind them.
#[derive(Clone)]
pub struct DataThreads {
    pub handle: Handle,
    /// How long a transfer may make no progress.
    pub stall: Duration,
}

impl DataThreads {
    pub fn count(&self) -> usize {
        self.handle.metrics().num_workers()
    }

    /// Runs a copy of `bytes` bytes: here, if it is over sooner than a data thread would wake.
    pub async fn copy(
        &self,
        bytes: u64,
        copy: impl Future<Output = Result<(), Failure>> + Send + 'static,
    ) -> Result<(), Failure> {
        const LARGEST_IN_LINE: u64 = 256 << 10;
        if bytes <= LARGEST_IN_LINE { copy.await } else { self.run(copy).await }
    }

    /// Runs `work` on a data thread. Dropping the future stops it at its next wait.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, Failure> {
        AbortOnDropHandle::new(self.handle.spawn(work))
            .await
            .unwrap_or_else(|error| Err(Reason::TransportError.because(error)))
    }
}

/// Registers a socket of a kind that tokio has no type for.
pub fn watch(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// Copies a range of a stream into a slot.
pub async fn gather(stream: &Stream, range: Range<u64>, slot: Arc<Slot>) -> Result<(), Failure> {
    let packed = slot.run(range.end.saturating_sub(range.start))?;
    let (pages, runs) = stream.enter(range)?;
    memory::copy(pages, slot, zip(&runs, &[packed])).await
}

/// Copies a slot into a range of a stream.
async fn scatter(slot: Arc<Slot>, range: Range<u64>, sink: &Sink) -> Result<(), Failure> {
    let packed = slot.run(range.end - range.start)?;
    let (pages, runs) = sink.stream.enter(range.clone())?;
    memory::copy(slot, pages, zip(&[packed], &runs)).await?;
    (sink.landed)(range);
    Ok(())
}
