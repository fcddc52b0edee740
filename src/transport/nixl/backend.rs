//! Making a NIXL agent with one backend, and registering staging with it.

use std::{fmt, ops::Range, sync::Arc};

use nixl_sys::{
    AgentConfig, MemType, MemoryRegion, NixlDescriptor, NixlError, RegistrationHandle, ThreadSync,
};

use super::{
    library::Library,
    listeners, ports,
    ucx_log::{self, Log},
};
use crate::{
    layout::Run,
    memory::Memory,
    transport::{settings::NixlBackend, timing, unavailable::Unavailable},
};

#[derive(Clone, Default)]
pub(super) struct Setup {
    /// NIXL refuses a restarted peer under its old name, so none is used twice.
    pub name: String,
    /// UCX's. Each has a port on every device, and a connection to every peer that is loaded.
    pub workers: u8,
    /// It has only TCP, and NIXL's own thread answers its peers.
    pub is_inbox: bool,
    /// The network devices that UCX may use. None means all that `UCX_NET_DEVICES` allows.
    pub devices: Vec<String>,
}

impl Setup {
    fn ucx_settings(&self) -> Vec<(&'static str, String)> {
        let mut settings = vec![("num_workers", self.workers.to_string())];
        // NIXL drops each of these whose variable is set. CUDA IPC, which the sidecar does itself, is
        // the one transport within a host whose device is not `memory`.
        let config = if self.is_inbox { "TLS=tcp,SHM_DEVICES=" } else { "SHM_DEVICES=memory" };
        settings.push(("engine_config", config.into()));
        if !self.devices.is_empty() {
            // NIXL splits this at ", " and adds ":1" to each part. So the list goes as one part,
            // and ends in a name that is right with that ending, or else is harmless with it.
            let mut devices = self.devices.clone();
            devices.sort_by_key(|device| device.ends_with(":1"));
            let list = devices.join(",");
            let list = list.strip_suffix(":1").map_or(format!("{list},none"), String::from);
            settings.push(("device_list", list));
        }
        settings
    }
}

/// Dropping it closes its connections, and returns once its progress thread has ended.
pub(super) struct Backend {
    // In the order in which they must be dropped.
    registered: Vec<(RegistrationHandle, Arc<Memory>)>,
    pub agent: nixl_sys::Agent,
}

impl Backend {
    /// Opens the interfaces, and returns what UCX has said of them.
    pub fn start(library: &Library, setup: &Setup) -> Result<(Self, Log), Unavailable> {
        let is_ucx = library.backend == NixlBackend::Ucx;
        let progress = if is_ucx { timing::UCX_PROGRESS } else { timing::LIBFABRIC_PROGRESS };
        let config = AgentConfig {
            // Polled by us, libfabric's plugin would report one transfer's error as that of another
            // that is still in flight, whose slot would then be used again too early.
            enable_prog_thread: setup.is_inbox || !is_ucx,
            pthr_delay_us: progress.as_micros() as u64,
            thread_sync: ThreadSync::None,
            ..AgentConfig::default()
        };
        let agent = nixl_sys::Agent::new_configured(&setup.name, &config)
            .map_err(Unavailable::call("create an agent"))?;
        let plugin = library.backend.plugin();
        let (_, mut params) =
            agent.get_plugin_params(plugin).map_err(|_| library.why_no_plugin())?;
        if !is_ucx {
            let created = agent.create_backend(plugin, &params);
            created.map_err(|error| Unavailable::Libfabric(error.to_string()))?;
            return Ok((Self { registered: Vec::new(), agent }, Log::default()));
        }
        for (key, value) in setup.ucx_settings() {
            params.set(key, &value).map_err(Unavailable::call("be set up"))?;
        }
        ucx_log::install();
        let _turn = ports::reserve(setup.workers.into())?;
        let create = || listeners::with_keep_alive(|| agent.create_backend(plugin, &params));
        // Only one thread captures at a time, and an inbox must not hold up others' connecting.
        let (created, log) =
            if setup.is_inbox { (create(), Log::default()) } else { ucx_log::capture(create) };
        created.map_err(|error| Unavailable::Ucx(error.to_string()))?;
        Ok((Self { registered: Vec::new(), agent }, log))
    }

    /// Registers a range of bytes. `gpu_ordinal` is set if the memory is on a GPU.
    pub fn register(
        &mut self,
        memory: &Arc<Memory>,
        range: Range<u64>,
        gpu_ordinal: Option<u32>,
    ) -> Result<(), Unavailable> {
        let bytes = range.end - range.start;
        let base = memory.locate(&Run::contiguous(0, range.start, bytes));
        let base = base.map_err(Unavailable::call("find the slots"))?;
        let region = Region { base, bytes: bytes as usize, gpu_ordinal };
        let registration = self.agent.register_memory(&region, None);
        let registration = registration.map_err(|error| match gpu_ordinal {
            Some(_) => Unavailable::GpuMemory(error.to_string()),
            None => Unavailable::HostMemory { bytes, why: error.to_string() },
        })?;
        self.registered.push((registration, memory.clone()));
        Ok(())
    }

    /// Loads a libfabric peer, waits for its answer, and returns its name. The first post would wait
    /// for that answer anyway, and then blame a transfer.
    pub fn greet(&self, metadata: &[u8]) -> Result<String, NixlError> {
        let name = self.agent.load_remote_md(metadata)?;
        self.agent.make_connection(&name, None).map(|()| name)
    }

    pub fn metadata(&self) -> Result<Vec<u8>, Unavailable> {
        self.agent.get_local_md().map_err(Unavailable::call("describe its agent"))
    }
}

pub(super) fn mem_type(gpu_ordinal: Option<u32>) -> MemType {
    if gpu_ordinal.is_some() { MemType::Vram } else { MemType::Dram }
}

/// Staging, as NIXL wants it described.
struct Region {
    base: usize,
    bytes: usize,
    gpu_ordinal: Option<u32>,
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of staging", self.bytes)
    }
}

impl MemoryRegion for Region {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.base as *const u8
    }

    fn size(&self) -> usize {
        self.bytes
    }
}

impl NixlDescriptor for Region {
    fn mem_type(&self) -> MemType {
        mem_type(self.gpu_ordinal)
    }

    fn device_id(&self) -> u64 {
        self.gpu_ordinal.unwrap_or(0).into()
    }
}
