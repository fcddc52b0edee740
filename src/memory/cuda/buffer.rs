//! Memory that the driver hands out, given back on drop.

use std::{ffi::c_void, ptr, sync::Arc};

use cudarc::driver::sys::{self, CUipcMem_flags, CUipcMemHandle};

use super::{
    context::Context,
    driver::{Error, cu},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// This process's own, on a GPU.
    Allocated,
    /// Another process's, on a GPU. A [`Buffer`] of this kind is mapped by CUDA IPC.
    Imported,
    /// Another sidecar's slots, which may be on any GPU.
    Peer,
    /// Host memory that every GPU can reach, at the same address.
    Pinned,
}

pub(super) struct Buffer {
    pub context: Arc<Context>,
    pub kind: Kind,
    pub address: u64,
    pub bytes: u64,
}

impl Buffer {
    pub fn allocate(context: &Arc<Context>, bytes: u64) -> Result<Self, Error> {
        context.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuMemAlloc_v2(&mut address, bytes as usize)) }?;
        Ok(Self { context: context.clone(), kind: Kind::Allocated, address, bytes })
    }

    pub fn pin(context: &Arc<Context>, bytes: u64) -> Result<Self, Error> {
        context.bind()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut address = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuMemHostAlloc(&mut address, bytes as usize, flags)) }?;
        Ok(Self { context: context.clone(), kind: Kind::Pinned, address: address as u64, bytes })
    }

    /// The handle by which another process imports an allocation.
    pub fn export(&self) -> Result<[u8; 64], Error> {
        self.context.bind()?;
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local, and the address is the buffer's.
        unsafe { cu!(cuIpcGetMemHandle(&mut handle, self.address)) }?;
        Ok(handle.reserved.map(|byte| byte as _))
    }

    /// Its size is the driver's word, not the engine's. The driver counts repeated imports.
    pub fn import(context: &Arc<Context>, handle: [u8; 64]) -> Result<Self, Error> {
        context.bind()?;
        let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let (mut address, mut base, mut size) = (0, 0, 0);
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        unsafe { cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        let mut buffer = Self { context: context.clone(), kind: Kind::Imported, address, bytes: 0 };
        // SAFETY: the pointers are to locals.
        unsafe { cu!(cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
        buffer.bytes = (base + size as u64).saturating_sub(address);
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and whoever gave its addresses to a GPU has kept it alive
        // until the GPU finished.
        let freed = self.context.bind().and_then(|()| unsafe {
            match self.kind {
                Kind::Allocated => cu!(cuMemFree_v2(self.address)),
                Kind::Imported | Kind::Peer => cu!(cuIpcCloseMemHandle(self.address)),
                Kind::Pinned => cu!(cuMemFreeHost(self.address as *mut c_void)),
            }
        });
        if let Err(error) = freed {
            tracing::error!(gpu = %self.context.gpu.uuid, "memory stays in use until exit: {error}");
        }
    }
}
