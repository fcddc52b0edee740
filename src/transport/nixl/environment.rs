//! The variables of NIXL, UCX and libfabric, which are set once, before any of them is loaded.

use std::{
    env, fs,
    path::Path,
    sync::{LazyLock, OnceLock},
};

use super::{names::Names, reach::Reach};
use crate::transport::{
    settings::NixlBackend,
    timing,
    topology::{Nic, Topology, shows_gpu},
    unavailable::Unavailable,
};

/// What the environment holds NIXL to, or why it must not be loaded.
static REACH: OnceLock<Result<Reach, Unavailable>> = OnceLock::new();

pub(super) fn reach() -> Result<&'static Reach, Unavailable> {
    REACH.get().ok_or(Unavailable::Unconfined)?.as_ref().map_err(Clone::clone)
}

/// `UCX_TLS`, as the user has set it.
static GIVEN_TLS: LazyLock<Names> = LazyLock::new(|| Names::of_variable("UCX_TLS"));

/// UCX reads `cuda` as all of its CUDA transports.
fn allows_cuda(transport: &str) -> bool {
    let verdicts = ["cuda", transport].map(|name| GIVEN_TLS.allows(name));
    match *GIVEN_TLS {
        Names::Only(_) => verdicts.contains(&true),
        Names::Except(_) => !verdicts.contains(&false),
    }
}

pub(super) fn allows_gpu_memory() -> bool {
    allows_cuda("cuda_copy")
}

/// The sidecar does CUDA IPC itself, but UCX's variables narrow that too.
pub fn allows_cuda_ipc() -> bool {
    allows_cuda("cuda_ipc")
}

pub fn allows_mnnvl() -> bool {
    let given = env::var("UCX_CUDA_IPC_ENABLE_MNNVL").unwrap_or_default().to_lowercase();
    !["n", "no", "off", "0"].contains(&given.as_str())
}

/// Whether `UCX_PROTOS` lets messages stand in for reads.
pub(super) fn can_emulate_reads() -> bool {
    Names::of_variable("UCX_PROTOS").allows("get/am/bcopy")
}

/// Whether it lets a read of GPU memory be served by the peer's thread in any way.
pub(super) fn can_aid_reads() -> bool {
    can_emulate_reads() || Names::of_variable("UCX_PROTOS").allows("get/rndv")
}

/// Call it while the process has one thread. Otherwise NIXL is not loaded.
pub fn prepare_environment(backend: NixlBackend, reach: Reach) {
    let tuning = tuning();
    LazyLock::force(&GIVEN_TLS);
    if !fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        return;
    }
    // SAFETY: this is the only thread.
    let set = |(name, value): (&str, String)| unsafe { env::set_var(name, value) };
    tuning.into_iter().filter(|(name, _)| env::var_os(name).is_none()).for_each(set);
    // An exporter that was meant for an engine's own NIXL would open a port here too.
    set(("NIXL_TELEMETRY_ENABLE", "n".into()));
    // NIXL needs a lane for messages that reports failures, and without TCP or RDMA only shared memory
    // has one. All sidecars must agree: one without it can crash when one with it connects.
    set(("UCX_MM_ERROR_HANDLING", "y".into()));
    let confined = reach.variables(backend).map(|variables| variables.into_iter().for_each(set));
    if env::var_os("UCX_SHM_DEVICES").is_some() {
        // It wins over each agent's own setting, which keeps UCX off CUDA IPC.
        set(("UCX_SHM_DEVICES", Names::of_variable("UCX_SHM_DEVICES").among(["memory"]).join(",")));
    }
    if !allows_gpu_memory() && shows_gpu() {
        // NIXL would refuse to start. It opens nothing, and GPU memory is still not registered.
        let mut names = Names::of_variable("UCX_TLS");
        match &mut names {
            Names::Only(names) => names.push("cuda_copy".into()),
            Names::Except(names) => names.retain(|name| !name.contains("cuda")),
        }
        set(("UCX_TLS", names.to_string()));
    }
    REACH.set(confined.map(|()| reach)).ok();
}

/// A variable that the user has set wins over each of these.
fn tuning() -> Vec<(&'static str, String)> {
    let idle = format!("{}s", timing::UCX_FIRST_PROBE.as_secs());
    let interval = format!("{}s", timing::UCX_NEXT_PROBE.as_secs());
    let probes = timing::KERNEL_PROBES.to_string();
    let mut settings = vec![
        ("UCX_TCP_KEEPIDLE", idle.as_str()),
        ("UCX_TCP_KEEPINTVL", &interval),
        ("UCX_TCP_KEEPCNT", &probes),
        // UCX's emulated reads and writes are slow, and abort the process that answers one if its
        // sender has died meanwhile. The last would hide that GPUDirect does not work.
        ("UCX_PROTOS", "^get/am/bcopy,put/am/bcopy,get/rndv"),
        // UCX would otherwise allocate these by the hundred, for each worker.
        ("UCX_TCP_TX_BUFS_GROW", "4"),
        ("UCX_TCP_RX_BUFS_GROW", "4"),
        // A blocking connect to a dead peer would hold up every other peer's transfers.
        ("UCX_TCP_CONN_NB", "y"),
        // NIXL would register a GPU's slots only on its nearest NICs. An agent is given only those
        // that `--gpu-nics` chooses, and needs them all.
        ("UCX_MAX_HCA_PER_GPU", "inf"),
        ("UCX_LOG_FILE", "stderr"),
        // These tables bypass the log handler, and would appear whenever we ask UCX for its fabric.
        ("UCX_PROTO_INFO", "n"),
        ("UCX_PRINT_TRANSPORT_TABLES", "n"),
        ("UCX_WARN_UNUSED_ENV_VARS", "n"),
        // UCX would otherwise take over SIGHUP, and freeze on a fault instead of exiting.
        ("UCX_DEBUG_SIGNO", "0"),
        ("UCX_HANDLE_ERRORS", "none"),
    ];
    if !Path::new("/sys/module/efa").exists() {
        // With the system's verbs providers installed, this module loads a second libnl and crashes.
        settings.push(("UCX_MODULES", "^efa"));
    }
    if !Topology::of_this_machine().nics.iter().any(Nic::is_usable) {
        // TCP's keep-alive does not run while bytes are unacknowledged, and UCX's own would leave some
        // for a quarter of an hour. RDMA has no other way to notice a dead peer, so there it stays.
        settings.push(("UCX_KEEPALIVE_INTERVAL", "inf"));
    }
    if crate::memory::cuda::has_driver() {
        // The cache takes for host memory whatever UCX's hooks did not see allocated, and the hooks
        // load only where the CUDA runtime is installed too. Ask the driver instead.
        settings.push(("UCX_MEMTYPE_CACHE", "n"));
    }
    settings.into_iter().map(|(name, value)| (name, value.into())).collect()
}
