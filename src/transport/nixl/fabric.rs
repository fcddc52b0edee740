//! Names what carries a path's bytes, from UCX's lane and where the memory is at each end.

use std::{fs, sync::LazyLock};

use crate::{
    handoff::Device,
    memory::cuda,
    session::{Fabric, SlotTable},
};

/// The same in every container of this machine, and another on any other. Zero if it is unknown.
pub(super) static MACHINE: LazyLock<u32> = LazyLock::new(|| {
    fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| crc32fast::hash(&id))
});

/// One end of a path: where its pool is, and the slots that NIXL reads or fills for it.
pub(super) struct End<'a> {
    pub device: &'a Device,
    pub slots: &'a SlotTable,
}

impl End<'_> {
    fn lacks_gpudirect(&self) -> bool {
        *self.device != Device::Host && self.slots.gpu_ordinal.is_none()
    }
}

/// It may block, for NVML.
pub(super) fn name(lane: Fabric, ours: End, theirs: End) -> Fabric {
    let machines = [ours.slots.machine, theirs.slots.machine];
    match (lane, ours.device, theirs.device) {
        (Fabric::Rdma, ..) if ours.lacks_gpudirect() || theirs.lacks_gpudirect() => {
            Fabric::RdmaHost
        }
        // Nothing else takes CUDA IPC from one machine to another.
        (Fabric::CudaIpc, ..) if !machines.contains(&0) && machines[0] != machines[1] => {
            Fabric::Mnnvl
        }
        (Fabric::CudaIpc, Device::Gpu(one), Device::Gpu(other)) if one != other => {
            match cuda::has_nvlink(one, other) {
                Some(true) => Fabric::Nvlink,
                Some(false) => Fabric::Pcie,
                None => Fabric::CudaIpc,
            }
        }
        _ => lane,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_is_named_by_the_machines_and_the_slots_at_its_ends() {
        let gpu = Device::Gpu("GPU-0".into());
        let slots = |machine, gpu_ordinal| SlotTable {
            metadata: Default::default(),
            base: 0,
            slot_bytes: 0,
            count: 0,
            gpu_ordinal,
            machine,
        };
        let ours = slots(1, Some(0));
        for (lane, device, theirs, fabric) in [
            (Fabric::CudaIpc, &gpu, slots(2, Some(0)), Fabric::Mnnvl),
            // A peer that cannot read its boot id names no machine.
            (Fabric::CudaIpc, &gpu, slots(0, Some(0)), Fabric::CudaIpc),
            (Fabric::Rdma, &gpu, slots(2, Some(0)), Fabric::Rdma),
            (Fabric::Rdma, &gpu, slots(2, None), Fabric::RdmaHost),
            (Fabric::Rdma, &Device::Host, slots(2, None), Fabric::Rdma),
        ] {
            let ours = End { device: &gpu, slots: &ours };
            assert_eq!(name(lane, ours, End { device, slots: &theirs }), fabric);
        }
    }
}
