//! What the kernel says of this machine, and what follows for a sidecar.

use std::fs;

use rustix::{
    process::{PidfdFlags, Resource, getpid, getrlimit, pidfd_open},
    thread::{CapabilitySet, capabilities},
};

use super::finding::{Finding, Verdict, ok};
use crate::{
    memory::cuda::{self, Place},
    transport::{AgentView, Mode, NixlBackend, nixl, topology::Topology},
};

pub(super) struct Machine {
    has_pidfd: bool,
    /// Each RDMA port, and whether its link is up.
    ports: Vec<(String, bool)>,
    has_verbs_files: bool,
    /// The GPUs that can be used, or why none can.
    gpus: Result<Vec<Place>, String>,
    /// The first line of NVIDIA's kernel module's version, if it is loaded.
    kernel_driver: Option<String>,
    has_efa: bool,
    /// `None` is unlimited.
    lockable_bytes: Option<u64>,
}

impl Machine {
    pub fn read() -> Self {
        let nics = Topology::of_this_machine().nics;
        let may_lock =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        let version = fs::read_to_string("/proc/driver/nvidia/version").ok();
        Self {
            has_pidfd: pidfd_open(getpid(), PidfdFlags::empty()).is_ok(),
            ports: nics.iter().map(|nic| (nic.name(), nic.is_up)).collect(),
            has_verbs_files: nics.iter().any(|nic| nic.is_granted),
            gpus: cuda::places().and_then(|gpus| match gpus.is_empty() {
                true => Err("CUDA sees no GPU".into()),
                false => Ok(gpus),
            }),
            kernel_driver: version.and_then(|text| text.lines().next().map(String::from)),
            has_efa: fs::exists("/sys/module/efa").unwrap_or(false),
            lockable_bytes: getrlimit(Resource::Memlock).current.filter(|_| !may_lock),
        }
    }

    pub fn has_rdma(&self) -> bool {
        self.ports.iter().any(|(_, up)| *up)
    }

    pub fn gpus(&self) -> Result<&[Place], &str> {
        self.gpus.as_deref().map_err(String::as_str)
    }

    pub fn findings(&self, mode: Mode, staging_bytes: u64) -> [Finding; 4] {
        [self.rdma(mode), self.driver(), self.memlock(mode, staging_bytes), self.kernel()]
    }

    /// What NIXL's backend has opened. The check is named after the backend.
    pub fn backend(&self, agent: &AgentView) -> Finding {
        self.interfaces(agent.library.backend, &agent.interfaces)
    }

    fn interfaces(&self, backend: NixlBackend, interfaces: &[String]) -> Finding {
        let (check, found) = (backend.name(), interfaces.join(" "));
        if !self.has_rdma() || nixl::has_rdma(interfaces) {
            return ok(check, found);
        }
        let fix = match backend {
            NixlBackend::Ucx if self.has_efa => {
                "this machine has EFA: use --nixl-backend libfabric"
            }
            NixlBackend::Ucx => {
                "install libibverbs1 and ibverbs-providers; check UCX_TLS and UCX_NET_DEVICES"
            }
            NixlBackend::Libfabric => "check `fi_info -p efa`; without EFA, use --nixl-backend ucx",
        };
        Verdict::Warn.of(
            check,
            format!("{} uses no RDMA device, only: {found}", backend.plugin()),
            fix,
        )
    }

    fn rdma(&self, mode: Mode) -> Finding {
        let unless_needed = |verdict| if mode == Mode::Rdma { Verdict::Fail } else { verdict };
        let list = |up| {
            let ports = self.ports.iter().filter(|port| port.1 == up).map(|port| port.0.as_str());
            ports.collect::<Vec<_>>().join(" ")
        };
        let fix = "if the machine has one, load its driver and give it to the container";
        if self.ports.is_empty() && mode == Mode::Rdma && self.gpus.is_ok() {
            Verdict::Warn.of("rdma", "no RDMA device, so only CUDA IPC reaches other GPUs", fix)
        } else if self.ports.is_empty() {
            let found = "no RDMA device, so bytes between machines go over TCP";
            unless_needed(Verdict::Note).of("rdma", found, fix)
        } else if !self.has_rdma() {
            let fix = "check the cable, the switch and the subnet manager, with `rdma link`";
            unless_needed(Verdict::Warn).of("rdma", format!("down: {}", list(false)), fix)
        } else if !self.has_verbs_files {
            let fix = "request the RDMA device plugin's resource, or pass --device /dev/infiniband";
            unless_needed(Verdict::Warn).of("rdma", "/dev/infiniband has no uverbs device", fix)
        } else {
            ok("rdma", format!("up: {}", list(true)))
        }
    }

    fn driver(&self) -> Finding {
        match (&self.gpus, &self.kernel_driver) {
            (Ok(gpus), version) => {
                let version =
                    version.as_deref().unwrap_or("its kernel module's version is unknown");
                ok("driver", format!("GPUs that CUDA reaches: {}; {version}", gpus.len()))
            }
            (Err(why), Some(_)) => Verdict::Warn.of(
                "driver",
                format!(
                    "NVIDIA's kernel module is loaded, but {}",
                    why.split(';').next().unwrap_or(why)
                ),
                "give the sidecar the engine's GPUs and the driver's libcuda.so.1",
            ),
            (Err(_), None) => Verdict::Note.of(
                "driver",
                "no NVIDIA driver, so only host pools can attach",
                "for GPU pools, install the driver and give the sidecar the engine's GPUs",
            ),
        }
    }

    fn memlock(&self, mode: Mode, staging_bytes: u64) -> Finding {
        let Some(limit) = self.lockable_bytes else { return ok("memlock", "unlimited") };
        let found = format!("{} KiB may be locked", limit >> 10);
        if limit > staging_bytes {
            return ok("memlock", found);
        }
        let verdict = match mode {
            Mode::Rdma => Verdict::Fail,
            Mode::Nixl if self.has_rdma() => Verdict::Fail,
            Mode::Auto if self.has_rdma() => Verdict::Warn,
            _ => Verdict::Note,
        };
        verdict.of(
            "memlock",
            format!("{found}, and RDMA would lock {} KiB of staging", staging_bytes >> 10),
            "raise `ulimit -l` (LimitMEMLOCK=infinity for the container runtime), or grant IPC_LOCK",
        )
    }

    fn kernel(&self) -> Finding {
        match self.has_pidfd {
            true => ok("kernel", "pidfd_open works"),
            false => Verdict::Fail.of(
                "kernel",
                "pidfd_open fails, so no rank can attach",
                "use Linux 5.3 or later, and a seccomp profile that allows the call",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sound() -> Machine {
        Machine {
            has_pidfd: true,
            ports: vec![("mlx5_0:1".into(), true), ("mlx5_1:1".into(), false)],
            has_verbs_files: true,
            gpus: Ok(vec![Place { uuid: "GPU-0".into(), ordinal: 0, pci: String::new() }]),
            kernel_driver: Some("NVRM version: NVIDIA UNIX x86_64 Kernel Module".into()),
            has_efa: false,
            lockable_bytes: None,
        }
    }

    #[test]
    fn each_fault_of_a_gpu_node_is_found_first_and_has_a_fix() {
        let findings = |machine: &Machine| machine.findings(Mode::Rdma, 1 << 30);
        assert!(findings(&sound()).iter().all(|finding| finding.verdict == Verdict::Ok));
        for (machine, check, verdict) in [
            (Machine { ports: vec![("mlx5_0:1".into(), false)], ..sound() }, "rdma", Verdict::Fail),
            (Machine { has_verbs_files: false, ..sound() }, "rdma", Verdict::Fail),
            (Machine { gpus: Err("no libcuda".into()), ..sound() }, "driver", Verdict::Warn),
            (Machine { lockable_bytes: Some(64 << 10), ..sound() }, "memlock", Verdict::Fail),
            (Machine { has_pidfd: false, ..sound() }, "kernel", Verdict::Fail),
        ] {
            let first = findings(&machine).into_iter().find(|f| f.verdict != Verdict::Ok).unwrap();
            assert_eq!((first.check, first.verdict), (check, verdict));
            assert!(!first.fix.is_empty());
        }
    }

    #[test]
    fn ucx_that_misses_the_rdma_device_is_a_warning() {
        let ucx =
            |machine: Machine, name: &str| machine.interfaces(NixlBackend::Ucx, &[name.into()]);
        assert_eq!(ucx(sound(), "tcp/eth0").verdict, Verdict::Warn);
        assert_eq!(ucx(sound(), "rc_mlx5/mlx5_0:1").verdict, Verdict::Ok);
        assert!(ucx(Machine { has_efa: true, ..sound() }, "tcp/eth0").fix.contains("libfabric"));
    }
}
