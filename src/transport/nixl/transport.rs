//! The `nixl` transport: an agent for each device, and whether a peer is read from or writes to us.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use tokio::time::timeout;

use super::{
    agent::Agent,
    environment,
    exposure::Exposure,
    inbox::Inboxes,
    library::Library,
    listeners,
    push::{PushPath, Targets, Writer},
    read::{self, Reads},
    trial,
    ucx_log::{devices_on, has_rdma},
};
use crate::{
    handoff::{Device, Failure, Reason, SidecarId, SlotId},
    memory::{DeviceStaging, cuda},
    session::{ConnectError, Fabric, Scope, SlotTable, Support, TransferError, TransportInfo},
    transport::{
        descriptors,
        interface::{
            ConnectionState, Destination, Endpoint, Outgoing, Server, SlotServer, StartError,
            Transport,
        },
        pull::{Lender, PullPath},
        settings::{Mode, NixlBackend, Settings},
        slots::{Held, MACHINE},
        steps::Sender,
        threads::DataThreads,
        timing,
        topology::{NicRule, Topology},
        unavailable::Unavailable,
    },
};

/// What a GPU's two agents open at their start, on a node with some ten network devices.
const DESCRIPTORS_FOR_A_GPU: u64 = 128;

pub struct Nixl {
    sidecar: SidecarId,
    mode: Mode,
    backend: NixlBackend,
    gpu_nics: Vec<NicRule>,
    threads: DataThreads,
    /// Whether TLS keeps it within this host.
    is_within_host: bool,
    /// Known once the host has been opened.
    exposure: OnceLock<Vec<Exposure>>,
    /// Each of these is, or else says why there is none.
    library: Result<Library, Unavailable>,
    agents: RwLock<BTreeMap<Device, Result<Arc<Agent>, Unavailable>>>,
}

/// A device's agent, for `status` and `doctor`.
pub struct AgentView {
    pub library: Library,
    pub interfaces: Vec<String>,
    /// Why a GPU's bytes pass through host slots, if they do.
    pub no_gpudirect: Option<Unavailable>,
    /// What the host's agents have opened. A GPU's open no other device.
    pub exposure: Vec<Exposure>,
}

impl Nixl {
    pub fn new(sidecar: SidecarId, settings: &Settings, threads: DataThreads) -> Self {
        let Settings { mode, nixl_backend: backend, is_within_host, .. } = *settings;
        let library = match mode {
            Mode::Tcp => Err(Unavailable::NotWanted),
            _ => environment::reach()
                .and_then(|_| trial::load(settings.nixl_library.as_deref(), backend)),
        };
        let gpu_nics = settings.gpu_nics.clone();
        let (exposure, agents) = Default::default();
        Self {
            sidecar,
            mode,
            backend,
            gpu_nics,
            threads,
            is_within_host,
            exposure,
            library,
            agents,
        }
    }

    pub fn view(&self, device: &Device) -> Result<AgentView, Unavailable> {
        let agent = self.agent(device)?;
        Ok(AgentView {
            library: agent.library().clone(),
            interfaces: agent.interfaces().to_vec(),
            no_gpudirect: agent.no_gpudirect().cloned(),
            exposure: self.exposure.get().cloned().unwrap_or_default(),
        })
    }

    fn pushes(&self) -> bool {
        self.mode == Mode::Nixl && self.backend == NixlBackend::Ucx
    }

    fn agent(&self, device: &Device) -> Result<Arc<Agent>, Unavailable> {
        let agent = self.agents.read().get(device).cloned();
        agent.unwrap_or_else(|| Err(Unavailable::NoPool(device.clone())))
    }

    /// A GPU's NICs, with the devices that TCP may use. None leaves the choice to the backend.
    fn devices_for(&self, device: &Device) -> Result<Vec<String>, Unavailable> {
        // libfabric's plugin reads the PCI topology itself, and takes no list.
        let (Device::Gpu(uuid), NixlBackend::Ucx) = (device, self.backend) else {
            return Ok(Vec::new());
        };
        if self.is_within_host {
            return Ok(Vec::new());
        }
        let host = self.agent(&Device::Host);
        let opened = host.as_ref().map_or(&[][..], |host| host.interfaces());
        let topology = Topology::of_this_machine().among(&devices_on(Fabric::Rdma, opened));
        let visible = cuda::places().unwrap_or_default();
        let Some(gpu) = visible.iter().find(|gpu| gpu.uuid == *uuid) else { return Ok(Vec::new()) };
        let assignment = topology.assign(gpu, &visible, &self.gpu_nics);
        match (assignment.names(), assignment.is_named) {
            (nics, true) if nics.is_empty() => Err(Unavailable::NoNamedNic(device.clone())),
            (nics, false) if nics.is_empty() => Ok(nics),
            (nics, _) => {
                tracing::info!(%device, nics = nics.join(" "), "a GPU uses NICs {}", assignment.distance);
                Ok([nics, devices_on(Fabric::Tcp, opened)].concat())
            }
        }
    }

    fn start_agent(&self, staging: &Arc<DeviceStaging>) -> Result<Arc<Agent>, Unavailable> {
        let library = self.library.as_ref().map_err(Clone::clone)?;
        let device = &staging.device;
        if *device != Device::Host {
            descriptors::promise(DESCRIPTORS_FOR_A_GPU)?;
        }
        let agent = Agent::start(library, self.sidecar, staging, self.devices_for(device)?)?;
        let interfaces = agent.interfaces().join(" ");
        let has_rdma = has_rdma(agent.interfaces());
        let has_cuda_ipc =
            || environment::allows_cuda_ipc() && cuda::places().is_ok_and(|gpus| !gpus.is_empty());
        if self.mode == Mode::Rdma && !has_rdma && !has_cuda_ipc() {
            return Err(Unavailable::NoRdma(format!("NIXL has only: {interfaces}")));
        }
        tracing::info!(%device, library = %library.path.display(), interfaces, "NIXL is ready");
        if let Some(why) = agent.no_gpudirect() {
            tracing::warn!(%device, "no GPUDirect, so NIXL goes through pinned host slots: {why}");
        }
        Ok(Arc::new(agent))
    }

    async fn endpoint(&self, to: Destination) -> Result<Arc<dyn Endpoint>, ConnectError> {
        let unsuitable = |why: &str| ConnectError::Unsuitable(why.into());
        let agent = self.agent(&to.staging.device);
        let agent = agent.map_err(|why| unsuitable(&format!("NIXL is not in use here ({why})")))?;
        let theirs = match to.support {
            Support { libfabric: true, .. } => NixlBackend::Libfabric,
            Support { nixl: true, .. } => NixlBackend::Ucx,
            _ => return Err(unsuitable("the producer's sidecar does not use NIXL")),
        };
        if theirs != self.backend {
            return Err(ConnectError::Unsuitable(format!(
                "the producer's sidecar has --nixl-backend {theirs} and this one has {}, and NIXL \
                 needs the same at both ends",
                self.backend
            )));
        }
        // Only between two sidecars with `--transport nixl` does NIXL have TCP.
        let needs_fast = self.mode != Mode::Nixl || to.support.rdma_only;
        if needs_fast && !agent.fabrics().any(Fabric::is_fast) {
            return Err(unsuitable("NIXL has nothing faster than TCP here, and no RDMA"));
        }
        let slots = to.slots.await.map_err(ConnectError::Broken)?;
        let has_rdma = has_rdma(agent.interfaces());
        let no_rdma_path = |detail: &str| {
            let why = format!("no RDMA path reaches it{detail}");
            // With an RDMA device here, it may only be that a link is down.
            match (has_rdma, self.is_within_host) {
                (true, _) => ConnectError::Unreachable(why),
                (_, true) => unsuitable("with TLS, RDMA is used only if --trust-fabric is given"),
                _ => ConnectError::Unsuitable(why),
            }
        };
        if needs_fast && !has_rdma && slots.machine != *MACHINE {
            return Err(no_rdma_path(", and it is on another machine"));
        }
        let remote = match agent.connect(slots).await {
            Err(ConnectError::Unreachable(_)) if needs_fast && self.backend == NixlBackend::Ucx => {
                return Err(no_rdma_path(
                    ", nor shared memory (with TLS, its `auto` has RDMA only by --trust-fabric)",
                ));
            }
            remote => remote?,
        };
        let fabric = remote.fabric();
        if needs_fast && !fabric.is_fast() {
            return Err(no_rdma_path(&format!(", so NIXL's fabric would be {}", fabric.as_str())));
        }
        let threads = self.threads.clone();
        if fabric == Fabric::Tcp && self.backend == NixlBackend::Ucx {
            let inboxes = Inboxes::new(agent.library().clone(), to.staging.on_host.clone());
            if let Some(introduce) = to.ahead
                && let Ok(inbox) = inboxes.open().await
            {
                timeout(timing::preparation(threads.stall), introduce(inbox)).await.ok();
            }
            return Ok(Arc::new(PushPath {
                inboxes,
                producer: to.sidecar,
                producers_slot_bytes: remote.slots().slot_bytes,
                threads,
            }));
        }
        let lacks_gpudirect = |device: &Device, slots: &SlotTable| {
            *device != Device::Host && slots.gpu_ordinal.is_none()
        };
        let is_through_host = lacks_gpudirect(agent.device(), agent.slots())
            || lacks_gpudirect(&to.device, remote.slots());
        let path = PullPath {
            peer: Reads::new(remote),
            producer: to.sidecar,
            fabric: if fabric == Fabric::Rdma && is_through_host {
                Fabric::RdmaHost
            } else {
                fabric
            },
            device: agent.device().clone(),
            staging: agent.staging().clone(),
            threads,
        };
        if to.verify || to.ahead.is_some() {
            read::verify(&path).await.map_err(|error| match error {
                TransferError::Broken(failure) => ConnectError::Broken(failure),
                other => ConnectError::Unreachable(other.to_string()),
            })?;
        }
        Ok(Arc::new(path))
    }
}

impl Transport for Nixl {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "nixl", scope: Scope::Devices }
    }

    fn open_device(&self, staging: &Arc<DeviceStaging>) -> Result<(), StartError> {
        let device = &staging.device;
        let (agent, listening) = listeners::opened_by(|| self.start_agent(staging));
        if let (Device::Host, Ok(agent)) = (device, &agent) {
            self.exposure.set(Exposure::all(self.mode, agent.interfaces(), &listening)).ok();
        }
        match (&agent, self.mode) {
            (Ok(_), _) | (_, Mode::Tcp) => {}
            (Err(why), Mode::Auto) => tracing::warn!(%device, "using tcp between sidecars: {why}"),
            // UCX does not start at all if TCP, which this mode forbids, was all that it had.
            (Err(why @ (Unavailable::Ucx(_) | Unavailable::OnlyTcp(_))), mode @ Mode::Rdma) => {
                return Err(StartError::Unusable {
                    mode,
                    why: Unavailable::NoRdma(why.to_string()),
                });
            }
            (Err(why), mode) => return Err(StartError::Unusable { mode, why: why.clone() }),
        }
        self.agents.write().insert(device.clone(), agent);
        Ok(())
    }

    fn declare(&self, device: &Device, support: &mut Support) {
        let backend = self.agent(device).ok().map(|_| self.backend);
        support.nixl = backend == Some(NixlBackend::Ucx);
        support.libfabric = backend == Some(NixlBackend::Libfabric);
        support.rdma_only = matches!(self.mode, Mode::Auto | Mode::Rdma);
    }

    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        Box::pin(self.endpoint(to))
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Slots(self)
    }

    fn threads(&self) -> Vec<(String, BoxFuture<'static, ()>)> {
        let ping = |agent: Arc<Agent>| {
            let name = format!("the NIXL thread of {}", agent.device());
            (name, Box::pin(async move { agent.ping().await }) as _)
        };
        self.agents.read().values().flatten().cloned().map(ping).collect()
    }
}

impl SlotServer for Nixl {
    fn slots(&self, device: &Device) -> Result<SlotTable, Failure> {
        let none = |_| Reason::TransportError.because("no NIXL agent serves that device");
        let agent = self.agent(device).map_err(none)?;
        // Whoever has the table connects to UCX, which cannot refuse.
        descriptors::promise(descriptors::FOR_A_PEER)?;
        Ok(agent.slots().clone())
    }

    fn serve(
        &self,
        outgoing: Outgoing,
        target: Option<(SlotTable, SlotId)>,
        state: &ConnectionState,
    ) -> Result<Sender, Failure> {
        match (self.agent(&outgoing.staging.device), target) {
            (Ok(agent), None) => {
                let (slots, wake) = (agent.staging().send.clone(), move || agent.expect_reads());
                Ok(Sender::Pull(Arc::new(Lender::new(slots, outgoing, &self.threads, wake))))
            }
            (Ok(agent), Some(target)) if self.pushes() => {
                let held = Held::new(&self.threads);
                Ok(Sender::Push(Arc::new(Writer::new(agent, state.get(), outgoing, target, held))))
            }
            _ => Err(Reason::TransportError
                .because("the producer's --transport rules out what the consumer has asked for")),
        }
    }

    fn reach_inbox<'a>(
        &'a self,
        device: &'a Device,
        inbox: &'a SlotTable,
        state: &'a ConnectionState,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if let Some(agent) = self.agent(device).ok().filter(|_| self.pushes()) {
                state.get::<Targets>().reach(&agent, inbox).await.ok();
            }
        })
    }
}
