//! The GPUs that the sidecar uses. Each is opened for its first pool, and kept for good.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::CUresult;
use parking_lot::{Mutex, RwLock};

use super::{
    buffer::Buffer,
    context::{self, Context},
    driver::{self, Error, LEAVE_ROOM},
    extent::Extent,
    kernels::Kernels,
    lane::{Lane, Permit, When, Work},
    library::{GIVE_EVERY_GPU, has_symbol},
    mps,
    options::options,
    queue::{Direction, LANES, Queue},
    tiles::{Engine, Tile},
    vmm::Reservation,
};

/// CUDA 13.1. Before it, a discrete GPU ignores the request to copy without its multiprocessors.
const HEEDS_OVERLAP_FROM: i32 = 13_010;

static OPEN: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());

pub(super) struct Gpu {
    pub context: Arc<Context>,
    pub queue: Arc<Queue>,
    /// Whether the driver has batched copies.
    pub has_batches: bool,
    /// Whether those need no time slice even within this GPU.
    pub has_dma_within: bool,
    /// The ordinals of the GPUs whose slots this one can reach.
    peers: RwLock<BTreeSet<u32>>,
    vmm_slots: Mutex<Weak<Reservation>>,
}

impl Gpu {
    /// Blocks while the GPU is first opened.
    pub fn open(uuid: &str) -> Result<Arc<Self>, String> {
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| &*gpu.context.gpu.uuid == uuid) {
            return Ok(gpu.clone());
        }
        let visible = context::visible()?;
        let Some(found) = visible.iter().find(|gpu| &*gpu.uuid == uuid) else {
            let seen: Vec<_> = visible.iter().map(|gpu| &*gpu.uuid).collect();
            return Err(format!(
                "it cannot see {uuid}, only {seen:?}; add that GPU to the sidecar's \
                 CUDA_VISIBLE_DEVICES, or {GIVE_EVERY_GPU}"
            ));
        };
        mps::refuse(found)?;
        let _near = super::numa::NearGpu::enter(uuid);
        let gpu = Arc::new(Self::start(Context::retain(found.clone())?)?);
        for other in open.iter() {
            gpu.meet(other);
            other.meet(&gpu);
        }
        open.push(gpu.clone());
        Ok(gpu)
    }

    fn start(context: Arc<Context>) -> Result<Self, String> {
        let uuid = context.gpu.uuid.clone();
        let broken = |error: Error| {
            let fix = match error.code {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => LEAVE_ROOM,
                _ => "it needs compute capability 7.0, and the driver's PTX compiler",
            };
            format!("the sidecar's kernels cannot run on {uuid} ({error}); {fix}")
        };
        let kernels = Kernels::load(&context).map_err(broken)?;
        let lanes = LANES.into_iter().map(|(engine, _)| Lane::new(&context, kernels, engine));
        let mut lanes = lanes.collect::<Result<Vec<_>, _>>().map_err(broken)?;
        let [kernel_lane, .., dma_lane] = &mut lanes[..] else { unreachable!("there are nine") };
        rehearse(&context, kernel_lane, Engine::Kernel).map_err(broken)?;
        let batches = match has_symbol("cuMemcpyBatchAsync") {
            true => rehearse(&context, dma_lane, Engine::Dma).map_err(|error| error.to_string()),
            false => Err("the driver is older than 570".into()),
        };
        if let Err(why) = &batches {
            tracing::warn!(gpu = %uuid, "no batched DMA, so the kernel gathers every page: {why}");
        }
        for ((lane, _), (_, direction)) in lanes.iter_mut().zip(LANES) {
            // A peer's GPU may be one that this process cannot see. Plain copies are known to work then.
            lane.has_batches = batches.is_ok() && direction != Direction::Read;
        }
        let queue = Queue::start(uuid, lanes, options().stall)
            .map_err(|error| format!("cannot start a GPU's threads: {error}"))?;
        let has_dma_within = driver::version().is_ok_and(|version| version >= HEEDS_OVERLAP_FROM);
        Ok(Self {
            context,
            queue,
            has_batches: batches.is_ok(),
            has_dma_within,
            peers: RwLock::default(),
            vmm_slots: Mutex::default(),
        })
    }

    /// Peer access does not cover slots from `cuMemCreate`, so each peer is let in by name.
    pub fn open_to_peers(&self, slots: &Arc<Reservation>) {
        let open = OPEN.lock();
        *self.vmm_slots.lock() = Arc::downgrade(slots);
        open.iter().filter(|other| other.is_peer_of(self)).for_each(|other| other.meet(self));
    }

    fn meet(&self, other: &Self) {
        let (ours, theirs) = (&self.context.gpu, &other.context.gpu);
        let slots = other.vmm_slots.lock().upgrade();
        let is_peer = self.context.enable_peer(&other.context)
            && slots.is_none_or(|slots| slots.grant_access(&self.context).is_ok());
        if is_peer {
            self.peers.write().insert(theirs.ordinal);
        } else {
            self.peers.write().remove(&theirs.ordinal);
            tracing::warn!(
                "{} has no peer access to {}, so local loads from it pass through host memory",
                ours.uuid,
                theirs.uuid
            );
        }
    }

    /// Whether this GPU can reach the sidecar's own allocations on `other`.
    pub fn is_peer_of(&self, other: &Self) -> bool {
        self.peers.read().contains(&other.context.gpu.ordinal)
    }
}

/// Tries a lane on memory of its own, so that a GPU that cannot work refuses its ranks.
fn rehearse(
    context: &Arc<Context>,
    (lane, permits): &mut (Lane, Vec<Permit>),
    engine: Engine,
) -> Result<(), Error> {
    const BYTES: u32 = 4096;
    let buffer = Buffer::allocate(context, 2 * u64::from(BYTES))?;
    let (from, to) = (buffer.address, buffer.address + u64::from(BYTES));
    let checksum = (engine == Engine::Kernel).then(|| (When::AfterCopy, Extent::new(to, BYTES, 0)));
    let work = Work { tiles: vec![Tile::contiguous(from, to, BYTES)], checksum };
    let permit = permits.pop().expect("a new lane has all its permits");
    // SAFETY: the work lies in the buffer, which outlives the batch.
    let (permit, result) = unsafe { lane.enqueue(permit, vec![work]) }.finish();
    permits.push(permit);
    result.map(drop)
}
