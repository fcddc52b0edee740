//! Pulls between two sidecars' GPUs by CUDA IPC: the consumer maps the producer's slots, and reads
//! them by DMA. Users know these paths as `nixl` over `nvlink`, `mnnvl`, `cuda_ipc` or `pcie`.
//!
//! UCX could do the same, but it never unmaps a dead peer's memory, remembers one failed mapping for
//! good, and does not say whether it then used something slower. Here a mapping lasts as long as its
//! path, and a path that has failed is probed like any other.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    sync::{Arc, LazyLock},
};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use prost::Message;
use tokio::{runtime::Handle, task::spawn_blocking};

use super::{
    interface::{
        ConnectionState, Destination, Endpoint, Outgoing, Server, SlotServer, StartError, Transport,
    },
    nixl::{allows_cuda_ipc, allows_mnnvl},
    pull::{Lender, PeerSlots, PullPath},
    settings::{Mode, Settings},
    slots::{self, MACHINE},
    steps::Sender,
    threads::DataThreads,
};
use crate::{
    handoff::{Device, Failure, Reason, SlotId},
    layout::{Run, zip},
    memory::{
        self, DeviceStaging, Holder, Memory, Slot,
        cuda::{self, Lent},
    },
    session::{ConnectError, Fabric, Scope, SlotTable, Support, TransferError, TransportInfo},
};

/// Zero if it is unknown.
static PID_NAMESPACE: LazyLock<u64> =
    LazyLock::new(|| fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()));

/// The `metadata` of this transport's [`SlotTable`]. The first four fields are those of [`Lent`].
#[derive(Clone, Message)]
struct Metadata {
    #[prost(bytes, tag = "1")]
    handle: Vec<u8>,
    #[prost(bool, tag = "2")]
    is_fabric: bool,
    #[prost(uint64, tag = "3")]
    bytes: u64,
    #[prost(bytes, tag = "4")]
    mark: Vec<u8>,
    #[prost(uint64, tag = "5")]
    pid_namespace: u64,
    /// Empty unless the GPU is on multi-node NVLink, and its sidecar may use that.
    #[prost(bytes, tag = "6")]
    domain: Vec<u8>,
}

impl Metadata {
    fn lent(&self) -> Option<Lent> {
        let (handle, mark) = (self.handle[..].try_into().ok()?, self.mark[..].try_into().ok()?);
        Some(Lent { handle, is_fabric: self.is_fabric, bytes: self.bytes, mark })
    }
}

/// What one of our GPUs lends.
#[derive(Clone)]
struct Lending {
    table: SlotTable,
    domain: Vec<u8>,
}

pub struct Ipc {
    is_allowed: bool,
    may_leave_host: bool,
    threads: DataThreads,
    gpus: RwLock<BTreeMap<Device, Lending>>,
}

impl Ipc {
    pub fn new(settings: &Settings, threads: DataThreads) -> Self {
        Self {
            is_allowed: settings.mode != Mode::Tcp && allows_cuda_ipc(),
            may_leave_host: !settings.is_within_host && allows_mnnvl(),
            threads,
            gpus: RwLock::default(),
        }
    }

    async fn endpoint(&self, to: Destination) -> Result<Arc<dyn Endpoint>, ConnectError> {
        let unsuitable = |why: &str| ConnectError::Unsuitable(why.into());
        let own = self.gpus.read().get(&to.staging.device).cloned();
        let (Some(own), Device::Gpu(ours), Device::Gpu(theirs)) =
            (own, to.staging.device.clone(), to.device)
        else {
            return Err(unsuitable("CUDA IPC is not in use here"));
        };
        if !to.support.cuda_ipc {
            return Err(unsuitable("the producer's sidecar does not use CUDA IPC"));
        }
        let table = to.slots.await.map_err(ConnectError::Broken)?;
        let metadata = Metadata::decode(&table.metadata[..]).unwrap_or_default();
        let lent = metadata.lent().ok_or_else(|| unsuitable("its CUDA IPC handle is malformed"))?;
        let is_here = table.machine == *MACHINE;
        let is_joined = lent.is_fabric && !own.domain.is_empty() && own.domain == metadata.domain;
        if !is_here && !is_joined {
            return Err(unsuitable("no multi-node NVLink that both may use reaches it"));
        }
        if !lent.is_fabric && metadata.pid_namespace != *PID_NAMESPACE {
            return Err(unsuitable(
                "CUDA IPC needs one PID namespace (hostPID) or an IMEX channel at both ends",
            ));
        }
        let map = move || {
            let fabric = if is_here { link_between(&ours, &theirs) } else { Fabric::Mnnvl };
            let mapping = |memory| Mapping { memory: Some(memory), runtime: Handle::current() };
            Memory::map_lent(&ours, &lent).map(|memory| (Arc::new(mapping(memory)), fabric))
        };
        let broken = |why: String| ConnectError::Broken(Reason::TransportError.because(why));
        let mapped = spawn_blocking(map).await.map_err(|error| broken(error.to_string()))?;
        let (mapping, fabric) = mapped.map_err(|error| {
            let why = format!(
                "CUDA IPC cannot map the producer's slots ({error}): it needs peer access between \
                 the GPUs, and sidecars that share their IPC namespace or their IMEX channel"
            );
            if error.is_lasting() { ConnectError::Unreachable(why) } else { broken(why) }
        })?;
        Ok(Arc::new(PullPath {
            peer: Mapped { mapping, table },
            producer: to.sidecar,
            fabric,
            device: to.staging.device.clone(),
            staging: to.staging.on_device.clone(),
            threads: self.threads.clone(),
        }))
    }
}

/// Between two GPUs of this machine.
fn link_between(one: &str, other: &str) -> Fabric {
    match (one != other).then(|| cuda::has_nvlink(one, other)).flatten() {
        Some(true) => Fabric::Nvlink,
        Some(false) => Fabric::Pcie,
        None => Fabric::CudaIpc,
    }
}

impl Transport for Ipc {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "nixl", scope: Scope::Gpus }
    }

    fn open_device(&self, staging: &Arc<DeviceStaging>) -> Result<(), StartError> {
        let lent = staging.on_device.memory().lent().filter(|_| self.is_allowed);
        let (Some(lent), Device::Gpu(uuid)) = (lent, &staging.device) else { return Ok(()) };
        let domain = cuda::nvlink_domain(uuid).filter(|_| self.may_leave_host).unwrap_or_default();
        if !domain.is_empty() && !lent.is_fabric {
            tracing::warn!(
                gpu = %uuid,
                "multi-node NVLink is unused, since the sidecar has no IMEX channel; give it one of \
                 /dev/nvidia-caps-imex-channels"
            );
        }
        let metadata = Metadata {
            handle: lent.handle.into(),
            is_fabric: lent.is_fabric,
            bytes: lent.bytes,
            mark: lent.mark.into(),
            pid_namespace: *PID_NAMESPACE,
            domain: domain.clone(),
        };
        let send = &staging.on_device.send;
        let table = SlotTable {
            metadata: metadata.encode_to_vec().into(),
            base: 0,
            slot_bytes: send.slot_bytes(),
            count: send.slots(),
            gpu_ordinal: None,
            machine: *MACHINE,
        };
        self.gpus.write().insert(staging.device.clone(), Lending { table, domain });
        Ok(())
    }

    fn declare(&self, device: &Device, support: &mut Support) {
        support.cuda_ipc = self.gpus.read().contains_key(device);
    }

    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        Box::pin(self.endpoint(to))
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Slots(self)
    }
}

impl SlotServer for Ipc {
    fn slots(&self, device: &Device) -> Result<SlotTable, Failure> {
        self.gpus.read().get(device).map(|own| own.table.clone()).ok_or_else(not_lent)
    }

    fn serve(
        &self,
        outgoing: Outgoing,
        target: Option<(SlotTable, SlotId)>,
        _: &ConnectionState,
    ) -> Result<Sender, Failure> {
        if target.is_some() || !self.gpus.read().contains_key(&outgoing.staging.device) {
            return Err(not_lent());
        }
        let slots = outgoing.staging.on_device.send.clone();
        Ok(Sender::Pull(Arc::new(Lender::new(slots, outgoing, &self.threads, || ()))))
    }
}

fn not_lent() -> Failure {
    Reason::TransportError.because("the producer lends that device no slots by CUDA IPC")
}

/// A producer's slots. Its GPU cannot free them until this has gone.
struct Mapping {
    /// Taken only on drop.
    memory: Option<Memory>,
    runtime: Handle,
}

impl Holder for Mapping {
    fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("it is there until the drop")
    }
}

impl Drop for Mapping {
    /// Unmapping may wait for the GPU, and paths are dropped on control threads.
    fn drop(&mut self) {
        let memory = self.memory.take();
        self.runtime.spawn_blocking(move || drop(memory));
    }
}

struct Mapped {
    mapping: Arc<Mapping>,
    table: SlotTable,
}

impl PeerSlots for Mapped {
    fn slot_bytes(&self) -> u64 {
        self.table.slot_bytes
    }

    /// The GPU's queue keeps our slot and the mapping until the copy has ended.
    async fn read(&self, theirs: SlotId, ours: Arc<Slot>, bytes: u64) -> Result<(), TransferError> {
        let from = Run::contiguous(0, slots::address(&self.table, theirs, bytes)?, bytes);
        let moves = zip(&[from], &[ours.run(bytes)?]);
        memory::copy(self.mapping.clone(), ours, moves).await.map_err(TransferError::Broken)
    }
}
