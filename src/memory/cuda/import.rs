//! Mapping an engine's GPU pool, and saying why one cannot be mapped.

use std::error::Error as StdError;

use cudarc::driver::sys::CUresult;

use super::{
    backing::Backing,
    buffer::{Buffer, Kind},
    driver,
    gpu::Gpu,
    vmm::{self, Chunk, Reservation, SharedHandle},
};
use crate::memory::{Device, Memory, regions::Span};

/// A region of a pool. One pool may have both kinds.
pub enum Region<'a> {
    Ipc(Import<'a>),
    Vmm(VmmImport<'a>),
}

/// A piece of another process's allocation from `cudaMalloc`.
pub struct Import<'a> {
    pub gpu: &'a str,
    pub handle: &'a [u8],
    pub offset: u64,
    pub bytes: u64,
    /// The owner's, in its own namespace.
    pub pid: u32,
}

/// A piece of a run of chunks from `cuMemCreate`.
pub struct VmmImport<'a> {
    pub gpu: &'a str,
    /// The sum of the chunks' sizes.
    pub mapped_bytes: u64,
    pub offset: u64,
    pub bytes: u64,
}

/// The chunks of a pool's VMM regions, by region and then by address.
pub trait ChunkSource {
    type Error: StdError + Send + Sync + 'static;

    fn next_chunk(&mut self) -> Result<Chunk, Self::Error>;
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("a pool needs a region")]
    Empty,
    #[error("a pool must be on one GPU; attach a rank for each")]
    SeveralGpus,
    #[error("name a region's GPU by its UUID, as `nvidia-smi -L` shows it")]
    NotAUuid,
    #[error("the sidecar cannot use a GPU: {0}")]
    Gpu(String),
    #[error("cannot map region {0}: {1}")]
    Region(usize, RegionError),
}

#[derive(Debug, thiserror::Error)]
pub enum RegionError {
    #[error("it claims {bytes} bytes at {offset} of an allocation of {size}")]
    Outside { bytes: u64, offset: u64, size: u64 },
    #[error("a CUDA IPC handle has 64 bytes")]
    IpcHandle,
    #[error(
        "{0}: the engine and the sidecar both have PID {1}, which CUDA IPC takes for one process; \
         put them in one PID namespace (shareProcessNamespace: true, or hostPID: true)"
    )]
    SamePid(driver::Error, u32),
    #[error(
        "{error}: the engine runs as user {theirs} and the sidecar as user {ours}, and CUDA IPC may \
         not cross users; give both the same runAsUser. Otherwise, {IPC_NEEDS}"
    )]
    OtherUser { error: driver::Error, theirs: u32, ours: u32 },
    #[error("{0}; {IPC_NEEDS}")]
    Ipc(driver::Error),
    #[error("{bytes} bytes are not one or more of this GPU's granules of {granularity}")]
    Granularity { bytes: u64, granularity: u64 },
    #[error("a chunk has {bytes} bytes, but only {room} of the region's mapped_bytes are left")]
    Overrun { bytes: u64, room: u64 },
    #[error(transparent)]
    Source(Box<dyn StdError + Send + Sync>),
    #[error(
        "{0}: the chunk has a fabric handle, so the sidecar needs the engine's IMEX channel; give \
         its container and user that file of /dev/nvidia-caps-imex-channels (NVIDIA_IMEX_CHANNELS, \
         or the same ComputeDomain claim)"
    )]
    NoImexChannel(driver::Error),
    #[error("{0}; each chunk must be exported from cuMemCreate on that GPU, with its true size")]
    Chunk(driver::Error),
    #[error(transparent)]
    Driver(#[from] driver::Error),
}

const IPC_NEEDS: &str = "the memory must come from cudaMalloc and still be allocated, and \
                         containers may need hostIPC: true";

impl Region<'_> {
    fn gpu(&self) -> &str {
        let (Self::Ipc(Import { gpu, .. }) | Self::Vmm(VmmImport { gpu, .. })) = self;
        gpu
    }
}

impl Memory {
    /// Maps an engine's regions, and blocks meanwhile. `user` is the engine's, to explain a refusal.
    pub fn import(
        regions: &[Region],
        user: Option<u32>,
        chunks: &mut impl ChunkSource,
    ) -> Result<Self, ImportError> {
        let uuid = regions.first().ok_or(ImportError::Empty)?.gpu();
        if regions.iter().any(|region| region.gpu() != uuid) {
            return Err(ImportError::SeveralGpus);
        }
        if !matches!(uuid.parse(), Ok(Device::Gpu(_))) {
            return Err(ImportError::NotAUuid);
        }
        let gpu = Gpu::open(uuid).map_err(ImportError::Gpu)?;
        let (mut buffers, mut reservations) = (Vec::new(), Vec::new());
        let mut map = |region: &Region| match region {
            Region::Ipc(region) => {
                let buffer = open(&gpu, region, user)?;
                let span = span(buffer.address, buffer.bytes, region.offset, region.bytes);
                buffers.push(buffer);
                span
            }
            Region::Vmm(region) => {
                let reservation = assemble(&gpu, region.mapped_bytes, chunks)?;
                let span =
                    span(reservation.address, region.mapped_bytes, region.offset, region.bytes);
                reservations.push(reservation);
                span
            }
        };
        let spans = (regions.iter().enumerate())
            .map(|(index, region)| map(region).map_err(|why| ImportError::Region(index, why)))
            .collect::<Result<_, _>>()?;
        Ok(Backing::new(gpu, Kind::Imported, (buffers, reservations)).into_memory(spans))
    }
}

/// `bytes` bytes at `offset`, if they lie in the `size` bytes that the driver has mapped.
fn span(address: u64, size: u64, offset: u64, bytes: u64) -> Result<Span, RegionError> {
    if bytes == 0 || offset.checked_add(bytes).is_none_or(|end| end > size) {
        return Err(RegionError::Outside { bytes, offset, size });
    }
    Ok(Span { base: (address + offset) as usize, bytes })
}

fn open(gpu: &Gpu, region: &Import, user: Option<u32>) -> Result<Buffer, RegionError> {
    let handle = region.handle.try_into().map_err(|_| RegionError::IpcHandle)?;
    let ours = rustix::process::geteuid().as_raw();
    Buffer::import(&gpu.context, handle).map_err(|error| match user {
        _ if region.pid == std::process::id() => RegionError::SamePid(error, region.pid),
        Some(theirs) if theirs != ours => RegionError::OtherUser { error, theirs, ours },
        _ => RegionError::Ipc(error),
    })
}

fn assemble(
    gpu: &Gpu,
    bytes: u64,
    chunks: &mut impl ChunkSource,
) -> Result<Reservation, RegionError> {
    let granularity = vmm::granularity(&gpu.context)?;
    let whole = |bytes: u64| match bytes > 0 && bytes.is_multiple_of(granularity) {
        true => Ok(bytes),
        false => Err(RegionError::Granularity { bytes, granularity }),
    };
    let mut reservation = Reservation::new(&gpu.context, whole(bytes)?, granularity)?;
    while reservation.room() > 0 {
        let chunk = chunks.next_chunk().map_err(|error| RegionError::Source(error.into()))?;
        let (bytes, room) = (whole(chunk.bytes)?, reservation.room());
        if bytes > room {
            return Err(RegionError::Overrun { bytes, room });
        }
        reservation.push(&chunk).map_err(|error| match (&chunk.handle, error.code) {
            (
                SharedHandle::Fabric(_),
                CUresult::CUDA_ERROR_NOT_PERMITTED | CUresult::CUDA_ERROR_NOT_SUPPORTED,
            ) => RegionError::NoImexChannel(error),
            _ => RegionError::Chunk(error),
        })?;
    }
    reservation.grant_access(&gpu.context)?;
    Ok(reservation)
}
