//! Where each GPU is in the machine.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
};

use super::{context, driver::Error};

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Place {
    pub uuid: Arc<str>,
    pub ordinal: u32,
    /// As sysfs writes it: `0000:18:00.0`.
    pub pci: String,
}

/// The visible GPUs, or why there are none. This makes no context.
pub fn places() -> Result<Vec<Place>, String> {
    let locate = |gpu: context::Visible| {
        let domain = gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let bus = gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        let slot = gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
        let pci = format!("{domain:04x}:{bus:02x}:{slot:02x}.0");
        Ok(Place { uuid: gpu.uuid, ordinal: gpu.ordinal, pci })
    };
    let places: Result<_, Error> = context::visible()?.into_iter().map(locate).collect();
    places.map_err(|error| format!("the GPUs cannot be listed: {error}"))
}
