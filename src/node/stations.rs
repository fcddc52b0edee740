//! What serves the pools of one device: its slots, and its NIXL agent.
//!
//! A station is made once and kept for good, because a peer may read its slots at any time.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};

use super::{Mode, Settings};
use crate::{
    handoff::SidecarId,
    memory::{Device, SlotPool, Staging},
    transport::{
        Fabric,
        nixl::{Agent, Library},
    },
};

pub struct Station {
    pub device: Device,
    pub staging: Arc<Staging>,
    /// Host slots, for what cannot be sent or copied in place. A GPU's are pinned.
    pub bounce: Arc<Staging>,
    /// Or why there is none.
    pub agent: Result<Agent, String>,
}

impl Station {
    /// The slots through which a `local` load from `source` must pass, if it is another device's.
    pub fn slots_from(&self, source: &Self) -> Option<Arc<SlotPool>> {
        let slots = if source.device == self.device {
            return None;
        } else if source.device == Device::Host {
            &self.bounce.receive
        } else if self.staging.memory().reaches(source.staging.memory()) {
            &source.staging.send
        } else {
            &source.bounce.send
        };
        Some(slots.clone())
    }

    pub fn stagings(&self) -> Vec<Arc<Staging>> {
        let own_bounce = Some(&self.bounce).filter(|bounce| !Arc::ptr_eq(&self.staging, bounce));
        own_bounce.into_iter().chain([&self.staging]).cloned().collect()
    }
}

pub struct Stations {
    sidecar: SidecarId,
    mode: Mode,
    staging_bytes: u64,
    library: Result<Library, String>,
    by_device: RwLock<BTreeMap<Device, Arc<Station>>>,
    opening: Mutex<()>,
}

impl Stations {
    /// Opens the host's station at once, so that a sidecar that cannot work does not start.
    pub fn new(sidecar: SidecarId, settings: &Settings) -> Result<Self, String> {
        let library = match settings.mode {
            Mode::Tcp => Err("not loaded, because of --transport tcp".into()),
            _ => Library::load(settings.nixl_library.as_deref()),
        };
        let Settings { mode, staging_bytes, .. } = *settings;
        let (by_device, opening) = Default::default();
        let stations = Self { sidecar, mode, staging_bytes, library, by_device, opening };
        stations.open(&Device::Host)?;
        Ok(stations)
    }

    pub fn get(&self, device: &Device) -> Option<Arc<Station>> {
        self.by_device.read().get(device).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Station>> {
        self.by_device.read().values().cloned().collect()
    }

    /// The device's station. Blocks while it is first made.
    pub fn open(&self, device: &Device) -> Result<Arc<Station>, String> {
        let _alone = self.opening.lock();
        if let Some(station) = self.get(device) {
            return Ok(station);
        }
        let staging = Arc::new(Staging::allocate(device, self.staging_bytes)?);
        let bounce = match device {
            Device::Host => staging.clone(),
            Device::Gpu(uuid) => Arc::new(Staging::pin(uuid, self.staging_bytes)?),
        };
        let agent = self.start_agent(device, &staging, &bounce);
        match (&agent, self.mode) {
            (Ok(_), _) | (_, Mode::Tcp) => {}
            (Err(why), Mode::Auto) => tracing::warn!(%device, "using tcp between sidecars: {why}"),
            (Err(why), mode) => return Err(format!("--transport {mode} cannot work: {why}")),
        }
        let station = Arc::new(Station { device: device.clone(), staging, bounce, agent });
        self.by_device.write().insert(device.clone(), station.clone());
        Ok(station)
    }

    fn start_agent(
        &self,
        device: &Device,
        staging: &Staging,
        bounce: &Arc<Staging>,
    ) -> Result<Agent, String> {
        let library = self.library.as_ref().map_err(Clone::clone)?;
        let strict = |why: String| match self.mode {
            Mode::Rdma => format!(
                "there is no usable RDMA device, so the data would go over TCP ({why}); give the \
                 sidecar /dev/infiniband and the vendor's verbs provider, or use --transport auto"
            ),
            _ => why,
        };
        let agent = Agent::start(library, self.sidecar, staging, bounce).map_err(strict)?;
        let interfaces = agent.interfaces().join(" ");
        let is_rdma = |fabric| matches!(fabric, Fabric::Rdma | Fabric::Nvlink);
        if self.mode == Mode::Rdma && !agent.fabrics().any(is_rdma) {
            return Err(strict(format!("UCX has only: {interfaces}")));
        }
        tracing::info!(%device, library = %library.path().display(), interfaces, "NIXL is ready");
        Ok(agent)
    }

    /// Slots in use, and slots quarantined.
    pub fn slot_counts(&self) -> (usize, usize) {
        let stagings = self.all().into_iter().flat_map(|station| station.stagings());
        stagings.map(|s| s.counts()).fold((0, 0), |sum, n| (sum.0 + n.0, sum.1 + n.1))
    }
}
