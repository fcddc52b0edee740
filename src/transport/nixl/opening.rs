//! Opens a device's NIXL agents, and finds out whether the NIC can use its memory.
//!
//! With UCX a device has two: a *server*, which peers read from and which loads no peer, and a
//! *client*, which no peer is told of. NIXL connects every worker of an agent to each peer that it
//! loads, so one agent for both would open a queue pair that nothing uses. It would also be handed
//! the endpoint of a peer that connected first, whose lanes UCX does not log, and which that peer
//! could close under our transfers.

use std::sync::Arc;

use super::{
    backend::{Backend, Setup},
    environment, gpudirect,
    library::Library,
    ucx_log::has_rdma,
};
use crate::{
    memory::{DeviceStaging, Staging},
    transport::{settings::NixlBackend, unavailable::Unavailable},
};

/// Each worker has a connection of its own to a peer, so that over TCP one's wait for its window or
/// its pacing does not hold up the next. One queue pair fills an RDMA link.
const WORKERS_FOR_TCP: u8 = 4;

pub(super) struct Backends {
    pub client: Backend,
    /// libfabric's client is its server too, since each agent pins 32 MiB for each of its NICs.
    pub server: Option<Backend>,
    /// The client's.
    pub workers: u8,
}

pub(super) struct Facts {
    /// The server's.
    pub metadata: Vec<u8>,
    pub interfaces: Vec<String>,
    /// The slots that reads go from and to.
    pub staging: Arc<Staging>,
    /// Set if those are on a GPU.
    pub gpu_ordinal: Option<u32>,
    /// Set if they are a GPU's host slots, because its own could not be used.
    pub no_gpudirect: Option<Unavailable>,
}

/// Runs on the thread that will use the agents. `setup` has their name and their devices.
pub(super) fn open(
    library: &Library,
    setup: Setup,
    staging: &DeviceStaging,
) -> Result<(Backends, Facts), Unavailable> {
    let gpu = staging.on_device.memory().bind_thread().map_err(Unavailable::call("use the GPU"))?;
    let (mut backends, interfaces, unable) = Backends::start(library, &setup)?;
    let ruled_out = match gpu {
        Some(_) if library.backend == NixlBackend::Ucx && !environment::allows_gpu_memory() => {
            Some("UCX_TLS leaves out cuda_copy".into())
        }
        Some(_) if !unable.is_empty() => Some(format!("{} cannot reach it", unable.join(" "))),
        _ => None,
    };
    let on_device = match ruled_out.clone() {
        Some(why) => Err(Unavailable::GpuMemory(why)),
        None => (backends.register(&staging.on_device, gpu))
            .and_then(|()| backends.try_gpudirect(&staging.on_device, gpu, &interfaces)),
    };
    let (staging, gpu_ordinal, no_gpudirect) = match on_device {
        Ok(()) => (staging.on_device.clone(), gpu, None),
        Err(why @ Unavailable::GpuMemory(_)) => {
            if ruled_out.is_none() {
                // A failed registration leaves an empty section in an agent's metadata, for which
                // every peer would refuse it. A failed read may still be in flight.
                drop(backends);
                (backends, _, _) = Backends::start(library, &setup)?;
            }
            backends.register(&staging.on_host, None)?;
            (staging.on_host.clone(), None, Some(why))
        }
        Err(why) => return Err(why),
    };
    let metadata = backends.server.as_ref().unwrap_or(&backends.client).metadata()?;
    Ok((backends, Facts { metadata, interfaces, staging, gpu_ordinal, no_gpudirect }))
}

impl Backends {
    /// Also returns the interfaces, and the NICs that are known to have no GPUDirect.
    fn start(
        library: &Library,
        setup: &Setup,
    ) -> Result<(Self, Vec<String>, Vec<String>), Unavailable> {
        let (first, log) = Backend::start(library, &Setup { workers: 1, ..setup.clone() })?;
        if library.backend == NixlBackend::Libfabric {
            let provider = library.provider.as_deref().unwrap_or("unknown");
            let backends = Self { client: first, server: None, workers: 1 };
            return Ok((backends, vec![format!("{provider}/libfabric")], Vec::new()));
        }
        let interfaces = log.interfaces();
        let workers =
            if has_rdma(&interfaces) || !library.can_choose_worker { 1 } else { WORKERS_FOR_TCP };
        let setup = Setup { name: format!("{}-client", setup.name), workers, ..setup.clone() };
        let (client, _) = Backend::start(library, &setup)?;
        Ok((
            Self { client, server: Some(first), workers },
            interfaces,
            log.nics_without_gpudirect(),
        ))
    }

    fn register(&mut self, staging: &Staging, gpu: Option<u32>) -> Result<(), Unavailable> {
        let server = self.server.as_mut().unwrap_or(&mut self.client);
        server.register(staging.memory(), staging.send.bytes(), gpu)?;
        self.client.register(staging.memory(), staging.receive.bytes(), gpu)
    }

    /// libfabric's plugin needs no trial, since it fails a registration that a NIC refuses.
    fn try_gpudirect(
        &self,
        staging: &Staging,
        gpu: Option<u32>,
        interfaces: &[String],
    ) -> Result<(), Unavailable> {
        match self.server.as_ref().zip(gpu).filter(|_| has_rdma(interfaces)) {
            Some((server, gpu)) => gpudirect::try_read(server, &self.client, staging, gpu),
            None => Ok(()),
        }
    }
}
