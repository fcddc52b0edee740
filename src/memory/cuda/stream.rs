//! A stream of a GPU, and waiting for a point in it. Its handles live as long as their context.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUmemLocation, CUmemLocationType, CUmemcpyAttributes, CUmemcpyFlags,
    CUmemcpySrcAccessOrder, CUstream, CUstream_flags,
};

use super::{
    context::Context,
    driver::{self, Error, cu},
    tiles::Tile,
};

/// The most copies in one call. Driver 580 is reported to crash on 51,828 (vllm-project/vllm issue
/// 49276), and this many are at least 28 MiB, beside which a call costs nothing.
const BATCH_COPIES: usize = 1024;

pub(super) struct Stream {
    pub context: Arc<Context>,
    pub handle: CUstream,
}

// SAFETY: the driver's handles belong to a context, and any of its threads may use them at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

pub(super) struct Event {
    handle: CUevent,
    is_recorded: bool,
}

// SAFETY: as for a stream.
unsafe impl Send for Event {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        context.bind()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context: context.clone(), handle })
    }

    pub fn new_event(&self) -> Result<Event, Error> {
        self.context.bind()?;
        // A thread sleeps while it waits: on a busy GPU a spin would last milliseconds.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuEventCreate(&mut handle, flags)) }?;
        Ok(Event { handle, is_recorded: false })
    }

    /// Puts the event behind all that is in the stream. `wait` makes up for a failure.
    pub fn record(&self, event: &mut Event) {
        // SAFETY: both handles are of the bound context.
        let record = |()| unsafe { cu!(cuEventRecord(event.handle, self.handle)) };
        event.is_recorded = self.context.bind().and_then(record).is_ok();
    }

    /// Returns only once the GPU has finished all that came before the event.
    pub fn wait(&self, event: &Event) {
        // SAFETY: both handles are of the bound context.
        let waited = self.context.bind().and_then(|()| unsafe {
            match event.is_recorded && cu!(cuEventSynchronize(event.handle)).is_ok() {
                true => Ok(()),
                false => cu!(cuStreamSynchronize(self.handle)),
            }
        });
        if let Err(error) = waited {
            driver::fault(format_args!("{error}, so copies may still be running"));
        }
    }

    /// Enqueues DMA copies.
    ///
    /// # Safety
    /// The context is bound. The tiles lie in memory that its GPU can reach until they have run.
    pub unsafe fn copy_by_dma(&self, tiles: &[Tile], in_batches: bool) -> Result<(), Error> {
        let mut stretches = tiles.iter().flat_map(Tile::stretches).peekable();
        while in_batches && stretches.peek().is_some() {
            // SAFETY: the caller's promise.
            unsafe { self.copy_batch(stretches.by_ref().take(BATCH_COPIES)) }?;
        }
        // SAFETY: the caller's promise.
        stretches.try_for_each(|(from, to, bytes)| unsafe {
            cu!(cuMemcpyAsync(to, from, bytes, self.handle))
        })
    }

    unsafe fn copy_batch(
        &self,
        stretches: impl Iterator<Item = (u64, u64, usize)>,
    ) -> Result<(), Error> {
        let (mut sources, mut targets, mut sizes): (Vec<_>, Vec<_>, Vec<_>) = stretches.collect();
        let unused =
            CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
        let mut attributes = CUmemcpyAttributes {
            srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: unused,
            dstLocHint: unused,
            // Without it, the driver may copy within a GPU by a kernel of its own.
            flags: CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
        };
        let (mut first_with_attributes, mut failed_at) = (0, 0);
        // SAFETY: the three lists are of one length, and the driver reads them during the call.
        unsafe {
            cu!(cuMemcpyBatchAsync(
                targets.as_mut_ptr(),
                sources.as_mut_ptr(),
                sizes.as_mut_ptr(),
                sizes.len(),
                &mut attributes,
                &mut first_with_attributes,
                1,
                &mut failed_at,
                self.handle,
            ))
        }
    }
}
