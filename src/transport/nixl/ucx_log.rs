//! Learns which fabric UCX chose, from UCX's own log.
//!
//! NIXL does not say, and guessing from the devices would hide the very case that matters: RDMA is
//! present, cannot reach the peer, and UCX falls back to TCP. UCX does log each interface and each
//! endpoint's lanes at debug level, so that level is switched on around the calls that make them.
//! If a later UCX words these lines otherwise, the fabric is `unknown`, and `rdma` refuses it.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::{
        OnceLock,
        atomic::{AtomicI32, Ordering},
    },
};

use libloading::os::unix::{Library, RTLD_NOW};
use parking_lot::Mutex;

use super::library::mapped;
use crate::session::Fabric;

const LEVEL_ERROR: c_int = 1;
const LEVEL_WARN: c_int = 2;
const LEVEL_DEBUG: c_int = 5;
const HANDLED: c_int = 0;
const PASS_ON: c_int = 1;

/// The last parameter is a `va_list`, which x86-64 and AArch64 both pass as a pointer.
type Handler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_int,
    *const c_void,
    *const c_char,
    *mut c_void,
) -> c_int;

unsafe extern "C" {
    fn vsnprintf(out: *mut c_char, size: usize, format: *const c_char, args: *mut c_void) -> c_int;
}

/// UCX's log level, and the level that the user asked for.
static LEVEL: OnceLock<Option<(&'static AtomicI32, c_int)>> = OnceLock::new();
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

thread_local! {
    static CAPTURED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Sends UCX's log through ours. UCX is loaded with NIXL's plugin, so call this after that.
pub(super) fn install() {
    LEVEL.get_or_init(|| {
        let path = mapped("libucs-").or_else(|| mapped("libucs."))?;
        // SAFETY: the library is already loaded, and is never unloaded. The signature is that of
        // ucs/debug/log_def.h, and the options begin with the log level (ucs/config/global_opts.h).
        unsafe {
            let ucs = Library::open(Some(path), RTLD_NOW).ok()?;
            let push = *ucs.get::<unsafe extern "C" fn(Handler)>("ucs_log_push_handler").ok()?;
            let level = AtomicI32::from_ptr(*ucs.get::<*mut c_int>("ucs_global_opts").ok()?);
            std::mem::forget(ucs);
            push(handle);
            Some((level, level.load(Ordering::Relaxed)))
        }
    });
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_int,
    _component: *const c_void,
    format: *const c_char,
    args: *mut c_void,
) -> c_int {
    let wanted = LEVEL.get().copied().flatten().map_or(LEVEL_WARN, |(_, wanted)| wanted);
    let capturing = CAPTURED.try_with(|lines| lines.borrow().is_some()).unwrap_or(false);
    if level < LEVEL_ERROR {
        return PASS_ON;
    }
    if level > wanted && !capturing {
        return HANDLED;
    }
    let mut buffer = [0u8; 1024];
    // SAFETY: UCX passes a format with its arguments, and the buffer's size is given.
    unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, args) };
    let line = CStr::from_bytes_until_nul(&buffer).map(CStr::to_string_lossy).unwrap_or_default();
    match level {
        _ if level > wanted => {}
        // While it is captured, UCX ignores the setting that turns this off. Those for TCP are
        // unused wherever there is no TCP.
        _ if capturing && line.starts_with("unused environment variable") => {}
        LEVEL_ERROR | LEVEL_WARN => tracing::warn!(target: "ucx", "{line}"),
        _ => tracing::info!(target: "ucx", "{line}"),
    }
    if capturing {
        CAPTURED.with_borrow_mut(|lines| lines.get_or_insert_default().push(line.into_owned()));
    }
    HANDLED
}

/// What UCX logged on this thread during a call.
#[derive(Default)]
pub(super) struct Log(Vec<String>);

pub(super) fn capture<T>(call: impl FnOnce() -> T) -> (T, Log) {
    let Some((level, wanted)) = LEVEL.get().copied().flatten() else {
        return (call(), Log(Vec::new()));
    };
    let _alone = ONE_AT_A_TIME.lock();
    CAPTURED.set(Some(Vec::new()));
    level.store(wanted.max(LEVEL_DEBUG), Ordering::Relaxed);
    let result = call();
    level.store(wanted, Ordering::Relaxed);
    (result, Log(CAPTURED.take().unwrap_or_default()))
}

impl Log {
    /// The interfaces that were opened, such as `rc_mlx5/mlx5_0:1`.
    pub fn interfaces(&self) -> Vec<String> {
        let created = self.0.iter().filter(|line| line.starts_with("created interface["));
        let names = created.filter_map(|l| l.split_once(" using ")?.1.split(' ').next());
        // Each worker opens them all.
        names.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect()
    }

    /// The RDMA devices that cannot register GPU memory. UCX passes over them without an error.
    pub fn nics_without_gpudirect(&self) -> Vec<String> {
        let line = self.0.iter().find_map(|line| line.strip_prefix("register cuda memory on: "));
        let Some(able) = line else { return Vec::new() };
        let ports = devices_on(Fabric::Rdma, &self.interfaces());
        let devices = ports.iter().filter_map(|port| port.split(':').next());
        devices
            .filter(|device| !able.split(", ").any(|one| one == *device))
            .map(String::from)
            .collect()
    }

    /// The interfaces of the endpoint that was made.
    pub fn lanes(&self) -> Vec<&str> {
        let lanes = self.0.iter().filter_map(|line| line.split_once(": lane[")?.1.split_once("->"));
        let names = lanes.filter_map(|(lane, _)| lane.splitn(3, ':').nth(2)?.split(' ').next());
        // Each name ends in the number of its path on that interface.
        let names = names.filter_map(|name| Some(name.rsplit_once('.')?.0));
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The fabric of reads on the endpoint that was made. `has_gpu` says that a GPU has the slots at
    /// either end, and `can_emulate` that `UCX_PROTOS` lets messages stand in for reads.
    pub fn fabric(&self, has_gpu: bool, can_emulate: bool) -> Fabric {
        let (mut bulk, mut messages) = (Vec::new(), None);
        // ep 0x7f..: lane[1]:  4:cma/memory.0 md[4]  -> addr[4].md[4]/cma/sysdev[255] rma_bw#0
        for (lane, uses) in
            self.0.iter().filter_map(|l| l.split_once(": lane[")?.1.split_once("->"))
        {
            let Some(interface) = lane.splitn(3, ':').nth(2) else { continue };
            let fabric = fabric_of(interface);
            let reaches = match fabric {
                // These two reach only memory that UCX has allocated, which slots are not.
                _ if interface.starts_with("posix/") || interface.starts_with("sysv/") => false,
                Fabric::Shm => !has_gpu,
                Fabric::Rdma | Fabric::Tcp => true,
                _ => false,
            };
            if reaches && uses.split_whitespace().any(|word| word.starts_with("rma")) {
                bulk.push(fabric);
            }
            if uses.split_whitespace().any(|word| word == "am") {
                messages = Some(fabric);
            }
        }
        // UCX takes its fastest lane. Messages over shared memory may carry no page, which leaves TCP.
        if messages == Some(Fabric::Shm) && !can_emulate {
            messages = Some(Fabric::Tcp);
        }
        bulk.into_iter().min().or(messages).unwrap_or(Fabric::Unknown)
    }
}

/// The fabric of an interface, named as `TRANSPORT/DEVICE`.
pub fn fabric_of(interface: &str) -> Fabric {
    match interface.split('/').next().unwrap_or_default() {
        "tcp" | "sockets" => Fabric::Tcp,
        "cma" | "knem" | "xpmem" | "posix" | "sysv" => Fabric::Shm,
        // These two are libfabric's providers.
        "efa" | "cxi" => Fabric::Rdma,
        name if ["rc_", "dc_", "ud_", "srd", "gga_"].iter().any(|p| name.starts_with(p)) => {
            Fabric::Rdma
        }
        _ => Fabric::Unknown,
    }
}

/// Whether any of these interfaces is an RDMA NIC's.
pub fn has_rdma(interfaces: &[String]) -> bool {
    interfaces.iter().any(|interface| fabric_of(interface) == Fabric::Rdma)
}

/// The devices, such as `mlx5_0:1` or `eth0`, of those interfaces that are on a fabric.
pub fn devices_on(fabric: Fabric, interfaces: &[String]) -> Vec<String> {
    let on_it = interfaces.iter().filter(|interface| fabric_of(interface) == fabric);
    let devices: BTreeSet<_> = on_it.filter_map(|one| Some(one.split_once('/')?.1)).collect();
    devices.into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(lanes: &[(&str, &str)]) -> Log {
        let line = |(n, (interface, uses)): (usize, &(&str, &str))| {
            format!(
                "ep 0x7f43: lane[{n}]:  4:{interface}.0 md[4]   -> addr[4].md[4]/x/sysdev[255] {uses}"
            )
        };
        Log(lanes.iter().enumerate().map(line).collect())
    }

    #[test]
    fn the_fabric_is_the_fastest_lane_that_reaches_the_memory() {
        let one_host = log(&[("tcp/lo", "am keepalive"), ("cma/memory", "rma_bw#0")]);
        assert_eq!(one_host.fabric(false, false), Fabric::Shm);
        assert_eq!(one_host.fabric(true, false), Fabric::Tcp);
        let no_tcp = log(&[("sysv/memory", "rma#0 am")]);
        assert_eq!([no_tcp.fabric(false, false), no_tcp.fabric(true, false)], [Fabric::Tcp; 2]);
        assert_eq!(no_tcp.fabric(true, true), Fabric::Shm);
        let nic = log(&[("rc_mlx5/mlx5_0:1", "rma#0 am rma_bw#0"), ("cma/memory", "rma_bw#1")]);
        assert_eq!(nic.fabric(true, false), Fabric::Rdma);
    }

    #[test]
    fn a_nic_that_ucx_does_not_list_for_gpu_memory_has_no_gpudirect() {
        let started = |able: &str| {
            let opened = ["rc_mlx5/mlx5_1:1", "ud_mlx5/mlx5_1:1", "tcp/eth0"];
            let opened =
                opened.map(|name| format!("created interface[0]=0x1 using {name} on worker"));
            Log([opened.to_vec(), vec![format!("register cuda memory on: {able}")]].concat())
        };
        assert_eq!(started("cuda_cpy, mlx5_10").nics_without_gpudirect(), ["mlx5_1"]);
        assert!(started("cuda_cpy, mlx5_1").nics_without_gpudirect().is_empty());
    }

    #[test]
    fn lines_that_are_not_understood_never_pass_for_a_fast_fabric() {
        assert_eq!(log(&[]).fabric(false, false), Fabric::Unknown);
        assert_eq!(log(&[("new/thing", "am rma_bw#0")]).fabric(false, false), Fabric::Unknown);
    }
}
