//! What NVML knows of NVLink. Each call may block.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
    sync::LazyLock,
};

use libloading::Library;

/// `NVML_P2P_CAPS_INDEX_NVLINK`, `NVML_P2P_STATUS_OK` and `NVML_GPU_FABRIC_STATE_COMPLETED`.
const NVLINK_CAPABILITY: c_int = 2;
const CAPABLE: c_int = 0;
const REGISTERED: u8 = 3;

type Handle = *mut c_void;

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    version: u32,
    cluster: [u8; 16],
    status: c_int,
    clique: u32,
    state: u8,
    health: u32,
}

// SAFETY: loading runs the driver's initialisers, which we trust. The signature is nvml.h's.
static NVML: LazyLock<Option<Library>> = LazyLock::new(|| unsafe {
    let nvml = Library::new("libnvidia-ml.so.1").ok()?;
    let started = nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?() == 0;
    started.then_some(nvml)
});

fn handle(uuid: &str) -> Option<Handle> {
    type ByUuid = unsafe extern "C" fn(*const c_char, *mut Handle) -> c_int;
    let (uuid, mut handle) = (CString::new(uuid).ok()?, ptr::null_mut());
    // SAFETY: the signature is nvml.h's, and the pointers are to locals.
    let status = unsafe {
        NVML.as_ref()?.get::<ByUuid>("nvmlDeviceGetHandleByUUID").ok()?(uuid.as_ptr(), &mut handle)
    };
    (status == 0).then_some(handle)
}

/// Whether NVLink joins two GPUs of this machine, or `None` if NVML cannot say.
pub fn has_nvlink(one: &str, other: &str) -> Option<bool> {
    type Status = unsafe extern "C" fn(Handle, Handle, c_int, *mut c_int) -> c_int;
    let (one, other, mut status) = (handle(one)?, handle(other)?, 0);
    // SAFETY: the signature is nvml.h's, the handles are NVML's own, and the pointer is to a local.
    let answered = unsafe {
        let ask = NVML.as_ref()?.get::<Status>("nvmlDeviceGetP2PStatus").ok()?;
        ask(one, other, NVLINK_CAPABILITY, &mut status) == 0
    };
    answered.then_some(status == CAPABLE)
}

/// The same for all GPUs that multi-node NVLink joins: their cluster, and their clique in it.
pub fn nvlink_domain(uuid: &str) -> Option<Vec<u8>> {
    type Ask = unsafe extern "C" fn(Handle, *mut FabricInfo) -> c_int;
    let version = size_of::<FabricInfo>() as u32 | 2 << 24;
    let (gpu, mut info) = (handle(uuid)?, FabricInfo { version, ..FabricInfo::default() });
    // SAFETY: as above, and the version tells NVML the structure's size.
    let answered = unsafe {
        NVML.as_ref()?.get::<Ask>("nvmlDeviceGetGpuFabricInfoV").ok()?(gpu, &mut info) == 0
    };
    // A single machine with NVSwitches is registered too, in no cluster.
    let is_member = info.state == REGISTERED && info.status == 0 && info.cluster != [0; 16];
    (answered && is_member).then(|| [&info.cluster[..], &info.clique.to_le_bytes()].concat())
}
