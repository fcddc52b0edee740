//! The slots that serve the pools of one device.
//!
//! They are made once and kept for good, because a peer may read them at any time.

use std::sync::Arc;

use super::{Device, Holder, Slot, SlotPool, Staging, cuda};
use crate::{
    handoff::{Failure, Ledger},
    layout::Run,
};

pub struct DeviceStaging {
    pub device: Device,
    pub on_device: Arc<Staging>,
    /// For what cannot be sent or copied in place. A GPU's is pinned, and the host's is `on_device`.
    pub on_host: Arc<Staging>,
}

impl DeviceStaging {
    pub fn allocate(device: &Device, bytes: u64, is_used: bool) -> Result<Self, String> {
        let on_device = Arc::new(Staging::allocate(device, bytes, is_used)?);
        let on_host = match device {
            Device::Host => on_device.clone(),
            Device::Gpu(uuid) => Arc::new(Staging::pin(uuid, bytes)?),
        };
        Ok(Self { device: device.clone(), on_device, on_host })
    }

    /// The slots through which a `local` load from `source` must pass, if it is another device's.
    pub fn slots_from(&self, source: &Self) -> Option<Arc<SlotPool>> {
        let slots = if source.device == self.device {
            return None;
        } else if source.device == Device::Host {
            &self.on_host.receive
        } else if self.on_device.memory().reaches(source.on_device.memory()) {
            &source.on_device.send
        } else {
            &source.on_host.send
        };
        Some(slots.clone())
    }

    /// A slot on the GPU, if these runs of a pool must pass through one on their way to or from `slot`.
    /// The kernel packs or unpacks them there, and they cross PCIe or NVLink in one DMA.
    ///
    /// Hold it only for those two copies. It is a send slot either way, since those are never
    /// quarantined, and so always come back.
    pub async fn relay(&self, slot: &Slot, runs: &[Run]) -> Result<Option<Arc<Slot>>, Failure> {
        let is_near = *slot.memory().device() == self.device;
        if is_near || cuda::crosses_directly(self.on_device.memory(), runs) {
            return Ok(None);
        }
        Ok(Some(Arc::new(self.on_device.send.take(Ledger::OWN, cuda::options().stall).await?)))
    }

    /// Each of its stagings, once.
    pub fn distinct(&self) -> impl Iterator<Item = &Arc<Staging>> {
        let on_host = Some(&self.on_host).filter(|host| !Arc::ptr_eq(&self.on_device, host));
        on_host.into_iter().chain([&self.on_device])
    }
}
