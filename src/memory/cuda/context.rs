//! GPUs by UUID, and their primary contexts.
//!
//! A driver call acts on its thread's current context, and threads are shared between GPUs. So
//! every sequence of calls begins with [`Context::bind`].

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult, CUuuid};

use super::driver::{self, Error, LEAVE_ROOM, cu};

/// A GPU that this process can see.
#[derive(Clone)]
pub(super) struct Visible {
    pub uuid: Arc<str>,
    pub ordinal: u32,
    device: CUdevice,
}

impl Visible {
    /// It fails if the driver is older than the attribute.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32, Error> {
        let mut value = 0;
        // SAFETY: listing the GPUs has loaded the driver, and the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }.map(|()| value)
    }

    pub fn has(&self, attribute: CUdevice_attribute) -> Result<bool, Error> {
        Ok(self.attribute(attribute)? != 0)
    }
}

pub(super) fn visible() -> Result<Vec<Visible>, String> {
    driver::load().map_err(|error| error.to_string())?;
    let describe = |ordinal| {
        let (mut device, mut uuid) = (0, CUuuid { bytes: [0; 16] });
        // SAFETY: the pointers are to locals.
        unsafe {
            cu!(cuDeviceGet(&mut device, ordinal))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let parts = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        let uuid = format!("GPU-{}", parts.join("-")).into();
        Ok(Visible { uuid, ordinal: ordinal as u32, device })
    };
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuDeviceGetCount(&mut count)) }
        .and_then(|()| (0..count).map(describe).collect())
        .map_err(|error| format!("the GPUs cannot be listed: {error}"))
}

/// A GPU's primary context, which is the one that UCX uses too.
pub(super) struct Context {
    pub gpu: Visible,
    handle: CUcontext,
}

// SAFETY: the driver lets any number of threads use one context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(gpu: Visible) -> Result<Arc<Self>, String> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut handle, gpu.device)) }.map_err(|error| {
            let fix = match error.code {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => LEAVE_ROOM,
                _ => "two processes must be able to share it: nvidia-smi --compute-mode=DEFAULT",
            };
            format!("cannot create a context on {} ({error}); {fix}", gpu.uuid)
        })?;
        Ok(Arc::new(Self { gpu, handle }))
    }

    /// Makes this the calling thread's context.
    pub fn bind(&self) -> Result<(), Error> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { cu!(cuCtxSetCurrent(self.handle)) }
    }

    /// Returns once the bytes have landed.
    ///
    /// # Safety
    /// The range at `to` is mapped for this GPU.
    pub unsafe fn upload(&self, to: u64, data: &[u8]) -> Result<(), Error> {
        self.bind()?;
        // SAFETY: the caller's promise. The first call may return before its bytes have landed.
        unsafe {
            cu!(cuMemcpyHtoD_v2(to, data.as_ptr().cast(), data.len()))?;
            cu!(cuCtxSynchronize())
        }
    }

    /// # Safety
    /// The range at `from` is mapped for this GPU.
    pub unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<(), Error> {
        self.bind()?;
        // SAFETY: the caller's promise, and the driver has filled `data` when it returns.
        unsafe { cu!(cuMemcpyDtoH_v2(data.as_mut_ptr().cast(), from, data.len())) }
    }

    /// Lets this GPU reach what the process allocates on `other`, if the hardware can.
    pub fn enable_peer(&self, other: &Self) -> bool {
        // SAFETY: both contexts are retained.
        match self.bind().and_then(|()| unsafe { cu!(cuCtxEnablePeerAccess(other.handle, 0)) }) {
            Ok(()) => true,
            Err(error) => error.code == CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes `retain`, and whatever was made in the context held it alive.
        unsafe { cu!(cuDevicePrimaryCtxRelease_v2(self.gpu.device)) }.ok();
    }
}
