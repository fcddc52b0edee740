//! Each GPU's NICs, whether they can reach its memory, and what that leaves as its limit.

use super::finding::{Finding, Verdict, ok};
use crate::{
    handoff::Device,
    memory::cuda::Place,
    node::Node,
    session::Fabric,
    transport::{
        NixlBackend,
        nixl::devices_on,
        topology::{Assignment, Distance, Nic, NicRule, PciDevice, Topology},
    },
};

pub(super) struct Gpu {
    pub place: Place,
    pci: Option<PciDevice>,
    pub assignment: Assignment,
    /// The GPUs that use its first NIC, itself among them.
    sharers: usize,
}

impl Gpu {
    /// `interfaces` are those that NIXL has opened for the host.
    pub fn all(visible: &[Place], interfaces: &[String], rules: &[NicRule]) -> Vec<Self> {
        let mut topology = Topology::of_this_machine();
        let mut opened = devices_on(Fabric::Rdma, interfaces);
        // libfabric names no port. And where UCX has opened none, this shows what it should have.
        opened.retain(|port| port.contains(':'));
        if !opened.is_empty() {
            topology = topology.among(&opened);
        }
        let all: Vec<_> = visible.iter().map(|gpu| topology.assign(gpu, visible, rules)).collect();
        let describe = |(place, assignment): (&Place, &Assignment)| {
            let first = assignment.nics.first();
            let shares = |other: &&Assignment| first.is_some_and(|nic| other.nics.contains(nic));
            Self {
                place: place.clone(),
                pci: topology.gpu(&place.pci).cloned(),
                assignment: assignment.clone(),
                sharers: all.iter().filter(shares).count().max(1),
            }
        };
        visible.iter().zip(&all).map(describe).collect()
    }

    /// Its row of the table.
    pub fn row(&self, backend: NixlBackend) -> Finding {
        let Place { ordinal, uuid, pci } = &self.place;
        let node = self.pci.as_ref().and_then(|pci| pci.numa_node);
        let node = node.map_or("-".into(), |node| node.to_string());
        let row = format!("{ordinal}  {uuid}  {pci}  NUMA {node}");
        let Assignment { nics, distance, is_named } = &self.assignment;
        let names = self.assignment.names().join("+");
        let by = match (backend, is_named) {
            (NixlBackend::Libfabric, _) => ", though libfabric makes its own choice",
            (_, true) => ", by --gpu-nics",
            (_, false) => "",
        };
        if nics.is_empty() && *is_named {
            let fix = "name ports that are up, in /dev/infiniband and within UCX_NET_DEVICES";
            Verdict::Warn.of("gpu", format!("{row}  no usable NIC{by}"), fix)
        } else if nics.is_empty() {
            ok("gpu", format!("{row}  no RDMA NIC"))
        } else if *distance == Distance::OtherNumaNode {
            let fix = "give the sidecar a NIC of that GPU's NUMA node";
            Verdict::Warn.of("gpu", format!("{row}  {names} {distance}{by}"), fix)
        } else {
            ok("gpu", format!("{row}  {names} {distance}{by}"))
        }
    }

    /// Opens it as its first pool would.
    pub fn gpudirect(&self, node: &Node, broken: Verdict) -> Finding {
        let name = format!("GPU {}", self.place.ordinal);
        let agent = match node.probe(&Device::Gpu(self.place.uuid.clone())) {
            Err(why) => return Verdict::Fail.explained("gpudirect", &format!("{name}: {why}")),
            Ok(Err(why)) => return broken.explained("gpudirect", &format!("{name}: {why}")),
            Ok(Ok(agent)) => agent,
        };
        match agent.no_gpudirect {
            Some(why) => Verdict::Warn
                .explained("gpudirect", &format!("{name} goes through pinned host slots: {why}")),
            None if devices_on(Fabric::Rdma, &agent.interfaces).is_empty() => {
                let found = format!("{name}: NIXL has no RDMA device to register its memory with");
                Verdict::Note.of("gpudirect", found, "see the rdma check")
            }
            None if agent.library.backend == NixlBackend::Libfabric => {
                ok("gpudirect", format!("{name}: its NICs have registered its memory"))
            }
            None => ok("gpudirect", format!("{name}: a NIC has read its memory")),
        }
    }

    /// What would limit its loads from another machine, if they went over this fabric.
    pub fn limit(&self, fabric: &str) -> String {
        let Assignment { nics, distance, .. } = &self.assignment;
        if fabric == Fabric::RdmaHost.as_str() {
            return "a copy through host memory at each end, for want of GPUDirect".into();
        }
        if fabric == Fabric::Rdma.as_str() && *distance == Distance::OtherNumaNode {
            return "the link between the CPUs, since its NIC is on another NUMA node".into();
        }
        let own_link = self.pci.as_ref().and_then(|pci| pci.gigabits);
        let network = nics.iter().map(carries).sum::<Option<u32>>();
        match own_link.zip(network).filter(|_| fabric == Fabric::Rdma.as_str()) {
            Some((own, network)) if own < network => format!("its own PCIe link, at {own} Gb/s"),
            _ if fabric == Fabric::Rdma.as_str() && self.sharers > 1 => {
                format!("{}, which {} GPUs share", limit(nics, fabric), self.sharers)
            }
            _ => limit(nics, fabric),
        }
    }
}

/// The lesser of a NIC's two links.
fn carries(nic: &Nic) -> Option<u32> {
    let slot = nic.pci.as_ref().and_then(|pci| pci.gigabits);
    Some(nic.gigabits?.min(slot.unwrap_or(u32::MAX)))
}

/// What would limit loads that go over this fabric, with these NICs at hand.
pub(super) fn limit(nics: &[Nic], fabric: &str) -> String {
    if fabric == Fabric::Tcp.as_str() {
        let why = if nics.is_empty() { "there is no RDMA NIC" } else { "RDMA did not carry it" };
        return format!("the CPU's copies and the network's speed over TCP, since {why}");
    }
    if fabric != Fabric::Rdma.as_str() {
        return format!("not known, since {fabric} has carried it within this one");
    }
    let names = nics.iter().map(Nic::name).collect::<Vec<_>>().join("+");
    match nics.iter().map(carries).sum::<Option<u32>>().filter(|rate| *rate > 0) {
        Some(rate) if nics.iter().any(|nic| carries(nic) < nic.gigabits) => {
            format!("the PCIe slot of {names}, at {rate} Gb/s")
        }
        Some(rate) => format!("{names}, at {rate} Gb/s"),
        None => "the speed of the NIC".into(),
    }
}

/// The rules that name a GPU which is not here.
pub(super) fn stray_rules(visible: &[Place], rules: &[NicRule]) -> Vec<Finding> {
    let stray = |rule: &NicRule| match rule {
        NicRule::Named { gpu, .. } if visible.iter().all(|one| rule.nics_of(one).is_none()) => {
            let found = format!("--gpu-nics names the GPU {gpu:?}, which is not visible here");
            Some(Verdict::Warn.of("gpu", found, "use a number, UUID or address of this table"))
        }
        _ => None,
    };
    rules.iter().filter_map(stray).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(own_link: u32, slot: u32, distance: Distance, sharers: usize) -> Gpu {
        let pci = |gigabits| {
            Some(PciDevice { address: String::new(), bridges: vec![], numa_node: None, gigabits })
        };
        let nic = Nic {
            device: "mlx5_0".into(),
            port: 1,
            is_up: true,
            is_granted: true,
            gigabits: Some(400),
            pci: pci(Some(slot)),
        };
        Gpu {
            place: Place { uuid: "GPU-0".into(), ordinal: 0, pci: String::new() },
            pci: pci(Some(own_link)),
            assignment: Assignment { nics: vec![nic], distance, is_named: false },
            sharers,
        }
    }

    #[test]
    fn the_limit_is_the_narrowest_part_of_the_way() {
        let near = Distance::Switch;
        for (gpu, fabric, words) in [
            (gpu(512, 512, near, 1), "rdma", "mlx5_0:1, at 400 Gb/s"),
            (gpu(512, 512, near, 2), "rdma", "2 GPUs share"),
            (gpu(512, 128, near, 1), "rdma", "PCIe slot of mlx5_0:1, at 128"),
            (gpu(256, 512, near, 1), "rdma", "its own PCIe link, at 256"),
            (gpu(512, 512, Distance::OtherNumaNode, 1), "rdma", "between the CPUs"),
            (gpu(512, 512, near, 1), "rdma_host", "GPUDirect"),
            (gpu(256, 512, near, 2), "tcp", "RDMA did not carry it"),
            (gpu(512, 512, near, 1), "cuda_ipc", "not known"),
        ] {
            assert!(gpu.limit(fabric).contains(words), "{}", gpu.limit(fabric));
        }
    }
}
