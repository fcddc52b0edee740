//! Chunks from `cuMemCreate`, mapped end to end.
//!
//! A chunk's handle and descriptor are released as soon as it is mapped. The mapping alone then
//! keeps the memory allocated, so unmapping is all that a dead engine's memory waits for.

use std::{
    ffi::c_void,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
    sync::Arc,
};

use cudarc::driver::sys::{
    CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
    },
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemLocation, CUmemLocationType, CUresult,
};

use super::{
    context::Context,
    driver::{Error, cu},
};

/// One physical allocation, as its owner has exported it.
pub struct Chunk {
    pub bytes: u64,
    pub handle: SharedHandle,
}

pub enum SharedHandle {
    Fd(OwnedFd),
    Fabric([u8; 64]),
}

/// What the sizes of a GPU's chunks are multiples of.
pub(super) fn granularity(context: &Context) -> Result<u64, Error> {
    granularity_of(
        context,
        &properties(context, CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE),
    )
}

fn granularity_of(context: &Context, properties: &CUmemAllocationProp) -> Result<u64, Error> {
    context.bind()?;
    let which = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut bytes = 0;
    // SAFETY: the driver writes only to the local.
    unsafe { cu!(cuMemGetAllocationGranularity(&mut bytes, properties, which)) }?;
    Ok(bytes as u64)
}

fn properties(context: &Context, handles: CUmemAllocationHandleType) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handles,
        location: location(context),
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

fn location(context: &Context) -> CUmemLocation {
    let id = context.gpu.ordinal as i32;
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id }
}

/// A range of addresses, filled with chunks from its start. All of it is given back on drop.
pub(super) struct Reservation {
    context: Arc<Context>,
    pub address: u64,
    pub bytes: u64,
    /// The size of each mapping. The driver unmaps only whole ones.
    mappings: Vec<u64>,
    filled: u64,
}

impl Reservation {
    pub fn new(context: &Arc<Context>, bytes: u64, alignment: u64) -> Result<Self, Error> {
        context.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the driver picks the addresses.
        unsafe {
            cu!(cuMemAddressReserve(&mut address, bytes as usize, alignment as usize, 0, 0))
        }?;
        Ok(Self { context: context.clone(), address, bytes, mappings: Vec::new(), filled: 0 })
    }

    /// The bytes that no chunk is mapped to yet.
    pub fn room(&self) -> u64 {
        self.bytes - self.filled
    }

    /// The driver refuses a chunk that is smaller than its owner says.
    ///
    /// # Panics
    /// If there is no room for it.
    pub fn push(&mut self, chunk: &Chunk) -> Result<(), Error> {
        assert!(chunk.bytes <= self.room(), "a mapping must not leave its reservation");
        self.context.bind()?;
        let (shared, kind) = match &chunk.handle {
            // The driver takes a descriptor's number in the place of a pointer.
            SharedHandle::Fd(fd) => (
                ptr::without_provenance_mut(fd.as_raw_fd() as usize),
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            ),
            SharedHandle::Fabric(bytes) => (
                bytes.as_ptr().cast::<c_void>().cast_mut(),
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC,
            ),
        };
        let mut handle = 0;
        // SAFETY: the driver only reads the shared handle, and checks it.
        unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, shared, kind)) }?;
        self.map_and_release(handle, chunk.bytes)
    }

    /// At least `bytes` bytes of new memory that NICs can register, and their fabric handle. `None`
    /// means that the GPU has no such handles, or that this process has no IMEX channel.
    pub fn with_fabric_handle(
        context: &Arc<Context>,
        bytes: u64,
    ) -> Result<Option<(Self, [u8; 64])>, Error> {
        let has = |attribute| context.gpu.has(attribute).unwrap_or(false);
        if !has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
            return Ok(None);
        }
        let fabric = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
        let mut properties = properties(context, fabric);
        properties.allocFlags.gpuDirectRDMACapable =
            has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED).into();
        let create = || {
            let granularity = granularity_of(context, &properties)?;
            let bytes = bytes.checked_next_multiple_of(granularity).unwrap_or(bytes);
            let mut reservation = Self::new(context, bytes, granularity)?;
            let (mut handle, mut shared) = (0, [0u8; 64]);
            // SAFETY: the pointers are to locals, and a fabric handle has 64 bytes.
            let exported = unsafe {
                cu!(cuMemCreate(&mut handle, bytes as usize, &properties, 0))?;
                cu!(cuMemExportToShareableHandle(shared.as_mut_ptr().cast(), handle, fabric, 0))
            };
            reservation.map_and_release(handle, bytes).and(exported)?;
            reservation.grant_access(context).map(|()| (reservation, shared))
        };
        match create() {
            Err(error) if error.code != CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                tracing::debug!(gpu = %context.gpu.uuid, "no fabric handles: {error}");
                Ok(None)
            }
            created => created.map(Some),
        }
    }

    /// There must be room for the chunk.
    fn map_and_release(&mut self, handle: u64, bytes: u64) -> Result<(), Error> {
        let at = self.address + self.filled;
        // SAFETY: the range is an unmapped part of the reservation.
        let mapped = unsafe { cu!(cuMemMap(at, bytes as usize, 0, handle, 0)) };
        if mapped.is_ok() {
            self.mappings.push(bytes);
            self.filled += bytes;
        }
        // SAFETY: the handle is ours, and is not used again.
        mapped.and(unsafe { cu!(cuMemRelease(handle)) })
    }

    /// Lets a GPU read and write what has been mapped. A new mapping allows neither.
    pub fn grant_access(&self, to: &Context) -> Result<(), Error> {
        self.context.bind()?;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(to), flags };
        // SAFETY: the range is mapped throughout, and the pointer is to one local.
        unsafe { cu!(cuMemSetAccess(self.address, self.filled as usize, &access, 1)) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (mut result, mut at) = (self.context.bind(), self.address);
        // One mapping that cannot be undone must not keep the others allocated.
        for &bytes in &self.mappings {
            // SAFETY: the mapping is ours, and whoever gave its addresses to a GPU has kept it alive
            // until the GPU finished.
            result = result.and(unsafe { cu!(cuMemUnmap(at, bytes as usize)) });
            at += bytes;
        }
        // SAFETY: the reservation is ours, and nothing is mapped to it.
        let free = |()| unsafe { cu!(cuMemAddressFree(self.address, self.bytes as usize)) };
        if let Err(error) = result.and_then(free) {
            tracing::error!(gpu = %self.context.gpu.uuid, "memory stays in use until exit: {error}");
        }
    }
}
