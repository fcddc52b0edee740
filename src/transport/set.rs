//! A sidecar's transports, and the slots that they share.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};

use super::{
    dial::Dialler,
    interface::{RequestCodec, Server, SlotServer, StartError, StreamServer, Transport},
    ipc::Ipc,
    local::Local,
    nixl::{AgentView, Nixl},
    settings::{Mode, Settings},
    tcp::Tcp,
    threads::DataThreads,
    topology::Topology,
    unavailable::Unavailable,
};
use crate::{
    handoff::{Device, SidecarId},
    memory::{DeviceStaging, Staging, cuda::NearGpu},
    session::{Fabric, Route, Support},
};

/// Every route that a load is expected to take, for metrics that start at zero.
pub const ROUTES: [Route; 10] = [
    Route { transport: "local", fabric: Fabric::Memory },
    Route { transport: "tcp", fabric: Fabric::Tcp },
    Route { transport: "nixl", fabric: Fabric::Rdma },
    Route { transport: "nixl", fabric: Fabric::RdmaHost },
    Route { transport: "nixl", fabric: Fabric::Nvlink },
    Route { transport: "nixl", fabric: Fabric::Mnnvl },
    Route { transport: "nixl", fabric: Fabric::CudaIpc },
    Route { transport: "nixl", fabric: Fabric::Pcie },
    Route { transport: "nixl", fabric: Fabric::Shm },
    Route { transport: "nixl", fabric: Fabric::Tcp },
];

/// The transports, for `status` and `doctor`.
pub struct Description {
    pub mode: Mode,
    /// The host's NIXL agent, or why there is none.
    pub nixl: Result<AgentView, Unavailable>,
}

pub struct Transports {
    /// From the most preferred to the least.
    all: Vec<Arc<dyn Transport>>,
    ipc: Arc<Ipc>,
    nixl: Arc<Nixl>,
    slot_server: Arc<dyn SlotServer>,
    settings: Settings,
    stagings: RwLock<BTreeMap<Device, Arc<DeviceStaging>>>,
    opening: Mutex<()>,
}

impl Transports {
    /// Opens the host at once, so that a sidecar that cannot work does not start. Blocks meanwhile.
    pub fn new(
        sidecar: SidecarId,
        settings: Settings,
        dialler: &Dialler,
        threads: &DataThreads,
        codec: RequestCodec,
        preferred: Option<Arc<dyn Transport>>,
    ) -> Result<Self, StartError> {
        Topology::of_this_machine().check(&settings.gpu_nics)?;
        settings.numa.apply();
        let nixl = Arc::new(Nixl::new(sidecar, &settings, threads.clone()));
        let ipc = Arc::new(Ipc::new(&settings, threads.clone()));
        let local = Arc::new(Local { threads: threads.clone() });
        let tcp = Arc::new(Tcp::new(settings.mode, dialler.clone(), threads.clone(), codec));
        let mut all: Vec<Arc<dyn Transport>> = vec![local, ipc.clone(), nixl.clone(), tcp];
        let slot_server = match preferred.clone().map(Transport::server) {
            Some(Server::Slots(server)) => server,
            Some(Server::Local | Server::Streams(_)) | None => nixl.clone(),
        };
        all.splice(1..1, preferred);
        let (stagings, opening) = Default::default();
        let transports = Self { all, ipc, nixl, slot_server, settings, stagings, opening };
        transports.open(&Device::Host)?;
        Ok(transports)
    }

    pub fn all(&self) -> &[Arc<dyn Transport>] {
        &self.all
    }

    /// Pulls and pushes say only whether the consumer has mapped the slots by CUDA IPC. Those that it
    /// has not go to the most preferred of the other transports that have slots.
    pub fn slot_server(&self, is_mapped: bool) -> &dyn SlotServer {
        if is_mapped { &*self.ipc } else { &*self.slot_server }
    }

    /// The server whose connections begin with this byte.
    pub fn stream_server(&self, first_byte: u8) -> Option<Arc<dyn StreamServer>> {
        self.all.iter().find_map(|transport| match transport.clone().server() {
            Server::Streams(server) => (server.first_byte() == first_byte).then_some(server),
            Server::Local | Server::Slots(_) => None,
        })
    }

    pub fn describe(&self) -> Description {
        Description { mode: self.settings.mode, nixl: self.nixl.view(&Device::Host) }
    }

    /// Opens a device as its first pool would, which blocks, and describes its NIXL agent.
    pub fn probe(&self, device: &Device) -> Result<Result<AgentView, Unavailable>, StartError> {
        self.open(device).map(|_| self.nixl.view(device))
    }

    /// What this sidecar serves for pools on a device.
    pub fn support(&self, device: &Device) -> Support {
        let mut support = Support::default();
        self.all.iter().for_each(|transport| transport.declare(device, &mut support));
        support
    }

    pub fn staging(&self, device: &Device) -> Option<Arc<DeviceStaging>> {
        self.stagings.read().get(device).cloned()
    }

    /// The slots of all devices.
    pub fn stagings(&self) -> Vec<Arc<Staging>> {
        self.stagings.read().values().flat_map(|one| one.distinct()).cloned().collect()
    }

    /// The device's slots. Blocks while they are first made.
    pub fn open(&self, device: &Device) -> Result<Arc<DeviceStaging>, StartError> {
        let _alone = self.opening.lock();
        if let Some(staging) = self.staging(device) {
            return Ok(staging);
        }
        let _near = match device {
            Device::Host => None,
            Device::Gpu(uuid) => NearGpu::enter(uuid),
        };
        // `tcp` moves host pages in place.
        let is_used = self.settings.mode != Mode::Tcp;
        let staging = DeviceStaging::allocate(device, self.settings.staging_bytes, is_used);
        let staging = Arc::new(staging.map_err(StartError::Staging)?);
        self.all.iter().try_for_each(|transport| transport.open_device(&staging))?;
        self.stagings.write().insert(device.clone(), staging.clone());
        Ok(staging)
    }
}
