//! Pools and slots that the driver maps or allocates, and which GPU can reach them.

use std::sync::Arc;

use super::{
    buffer::{Buffer, Kind},
    context::Context,
    gpu::Gpu,
};
use crate::{
    layout::Run,
    memory::{Device, Memory, regions::Span},
};

pub(super) type Mark = [u8; 16];

/// What another process needs to map a GPU's slots.
#[derive(Clone, Copy, Debug)]
pub struct Lent {
    pub handle: [u8; 64],
    /// A fabric handle crosses PID namespaces and multi-node NVLink, and a legacy one neither.
    pub is_fabric: bool,
    /// Of the allocation, with the mark at its end.
    pub bytes: u64,
    pub mark: Mark,
}

/// What a [`Memory`] from this module stands on.
pub(super) struct Backing {
    pub(super) gpu: Arc<Gpu>,
    kind: Kind,
    pub(super) lent: Option<Lent>,
    /// Gives the memory back when it is dropped.
    _owner: Box<dyn Send + Sync>,
}

impl Backing {
    pub(super) fn new(gpu: Arc<Gpu>, kind: Kind, owner: impl Send + Sync + 'static) -> Self {
        Self { gpu, kind, lent: None, _owner: Box::new(owner) }
    }

    pub(super) fn kind(&self) -> Kind {
        self.kind
    }

    pub(super) fn into_memory(self, spans: Vec<Span>) -> Memory {
        let device = match self.kind() {
            Kind::Pinned => Device::Host,
            _ => Device::Gpu(self.gpu.context.gpu.uuid.clone()),
        };
        Memory { device, spans, backing: Box::new(self) }
    }

    /// Peer access is not promised to cover imported memory, so it is used for slots only.
    fn is_within_reach_of(&self, gpu: &Arc<Gpu>) -> bool {
        match self.kind() {
            Kind::Pinned => true,
            _ if Arc::ptr_eq(gpu, &self.gpu) => true,
            Kind::Allocated => gpu.is_peer_of(&self.gpu),
            Kind::Imported | Kind::Peer => false,
        }
    }
}

impl Memory {
    /// Memory for slots on the host, which every GPU can reach.
    pub(in crate::memory) fn pinned(uuid: &str, bytes: u64) -> Result<Self, String> {
        let gpu = Gpu::open(uuid)?;
        let buffer = Buffer::pin(&gpu.context, bytes).map_err(|error| {
            format!(
                "cannot pin {bytes} bytes of host memory for {uuid} ({error}); raise the sidecar's \
                 memory limit, or lower --staging-size"
            )
        })?;
        let span = Span { base: buffer.address as usize, bytes };
        Ok(Backing::new(gpu, Kind::Pinned, buffer).into_memory(vec![span]))
    }

    /// Writes to a GPU's slots before any is in use, and blocks meanwhile.
    pub fn upload(&self, offset: u64, data: &[u8]) -> Result<(), String> {
        let (context, to) = self.locate_on_gpu(offset, data.len())?;
        // SAFETY: the range has been checked against this memory.
        unsafe { context.upload(to, data) }.map_err(|error| error.to_string())
    }

    /// Reads from them on the same terms.
    pub fn download(&self, offset: u64, data: &mut [u8]) -> Result<(), String> {
        let (context, from) = self.locate_on_gpu(offset, data.len())?;
        // SAFETY: the range has been checked against this memory.
        unsafe { context.download(from, data) }.map_err(|error| error.to_string())
    }

    fn locate_on_gpu(&self, offset: u64, bytes: usize) -> Result<(&Context, u64), String> {
        let slots = self.cuda().filter(|backing| backing.kind == Kind::Allocated);
        let context = &slots.ok_or("these are no GPU's slots")?.gpu.context;
        let address = self.locate(&Run::contiguous(0, offset, bytes as u64));
        Ok((context, address.map_err(|failure| failure.to_string())? as u64))
    }

    /// If this is on a GPU, makes that GPU the calling thread's and returns its ordinal. UCX picks
    /// its NIC by the thread's GPU.
    pub fn bind_thread(&self) -> Result<Option<u32>, String> {
        let Some(Backing { gpu, .. }) = self.on_a_gpu() else { return Ok(None) };
        gpu.context.bind().map_err(|error| error.to_string())?;
        Ok(Some(gpu.context.gpu.ordinal))
    }

    /// Whether this is on a GPU that can reach `other`.
    pub fn reaches(&self, other: &Self) -> bool {
        let both = self.on_a_gpu().zip(other.cuda());
        both.is_some_and(|(ours, theirs)| theirs.is_within_reach_of(&ours.gpu))
    }

    pub(super) fn cuda(&self) -> Option<&Backing> {
        self.backing.downcast_ref()
    }

    pub(super) fn on_a_gpu(&self) -> Option<&Backing> {
        self.cuda().filter(|backing| backing.kind() != Kind::Pinned)
    }
}
