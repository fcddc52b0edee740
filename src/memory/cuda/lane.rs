//! Puts batches of work into one stream, without waiting for those before them.
//!
//! A busy GPU gives the sidecar a time slice every few milliseconds, and ends it when the sidecar
//! has nothing ready to run. So a kernel lane holds nothing but kernels: a transfer between two of
//! them would be done by another part of the GPU, and could cost the second one its slice. The copy
//! kernel reads its tiles from pinned memory, and also carries the extents there and back.

use std::{
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::{
    buffer::Buffer,
    context::Context,
    driver::Error,
    extent::Extent,
    kernels::Kernels,
    stream::{Event, Stream},
    tiles::{Engine, Tile},
};

/// The batches that a lane may have in its stream. At three launches each, they stay below the
/// thousand or so at which the driver makes a launch wait.
const DEPTH: usize = 256;
/// The tiles that a kernel lane may have in its stream: 512 MiB of 4 KiB pages, or more.
const TABLE_TILES: usize = 128 << 10;
/// The most checksums in a batch.
pub(super) const BATCH_EXTENTS: usize = 64;

/// One chunk's copy, and its checksum.
pub(super) struct Work {
    pub tiles: Vec<Tile>,
    /// Only the kernel takes this.
    pub checksum: Option<(When, Extent)>,
}

/// When a checksum is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum When {
    /// The copy is then made only if the extent's result is 0.
    BeforeCopy,
    AfterCopy,
}

/// What a lane shares with its batches.
struct Shared {
    stream: Stream,
    extents_on_host: Buffer,
    extents_on_gpu: Buffer,
    /// How many of the tiles ever written to the table the GPU has finished with.
    tiles_done: AtomicUsize,
}

/// The right to have one batch in a lane: an event, and room for its extents.
pub(super) struct Permit {
    shared: Arc<Shared>,
    event: Event,
    offset: u64,
}

/// Work that the GPU may be doing.
pub(super) struct Batch {
    permit: Permit,
    tiles_written: usize,
    /// The number of its extents, or the call that failed.
    enqueued: Result<usize, Error>,
}

pub(super) struct Lane {
    shared: Arc<Shared>,
    kernels: Kernels,
    /// A ring of tiles in pinned memory. A DMA lane has none.
    table: Option<Buffer>,
    tiles_written: usize,
    /// For the wait when the table is full.
    drained: Event,
    /// Otherwise DMA takes a call for each stretch.
    pub has_batches: bool,
}

// SAFETY: the kernels' handles belong to a context, not to a thread.
unsafe impl Send for Lane {}

impl Lane {
    pub fn new(
        context: &Arc<Context>,
        kernels: Kernels,
        engine: Engine,
    ) -> Result<(Self, Vec<Permit>), Error> {
        let extent_bytes = BATCH_EXTENTS * size_of::<Extent>();
        let shared = Arc::new(Shared {
            stream: Stream::new(context)?,
            extents_on_host: Buffer::pin(context, (DEPTH * extent_bytes) as u64)?,
            extents_on_gpu: Buffer::allocate(context, (DEPTH * extent_bytes) as u64)?,
            tiles_done: AtomicUsize::new(0),
        });
        let permit = |index| {
            let offset = (index * extent_bytes) as u64;
            Ok(Permit { shared: shared.clone(), event: shared.stream.new_event()?, offset })
        };
        let permits = (0..DEPTH).map(permit).collect::<Result<_, Error>>()?;
        let table = (engine == Engine::Kernel)
            .then(|| Buffer::pin(context, (TABLE_TILES * size_of::<Tile>()) as u64))
            .transpose()?;
        let drained = shared.stream.new_event()?;
        Ok((Self { shared, kernels, table, tiles_written: 0, drained, has_batches: true }, permits))
    }

    /// Waits only if the table is full. A call that fails may have enqueued a part of the work.
    ///
    /// # Safety
    /// The permit is this lane's. The works lie in memory that this GPU can reach, and that stays
    /// mapped until [`Batch::finish`] has returned.
    ///
    /// # Panics
    /// If they have more than [`BATCH_EXTENTS`] checksums, or any in a DMA lane.
    pub unsafe fn enqueue(&mut self, mut permit: Permit, works: Vec<Work>) -> Batch {
        let bound = self.shared.stream.context.bind();
        // SAFETY: the caller's promise.
        let enqueued = bound.and_then(|()| unsafe { self.enqueue_works(permit.offset, works) });
        self.shared.stream.record(&mut permit.event);
        Batch { permit, tiles_written: self.tiles_written, enqueued }
    }

    unsafe fn enqueue_works(&mut self, offset: u64, works: Vec<Work>) -> Result<usize, Error> {
        let on_host = self.shared.extents_on_host.address + offset;
        let on_gpu = self.shared.extents_on_gpu.address + offset;
        let (mut first, mut last, mut extents) = (Vec::new(), Vec::new(), Vec::new());
        for Work { tiles, checksum } in works {
            if let Some((When::BeforeCopy, _)) = checksum {
                let veto = Extent::result_address(on_gpu, extents.len());
                last.extend(tiles.into_iter().map(|tile| Tile { veto, ..tile }));
            } else {
                first.extend(tiles);
            }
            extents.extend(checksum.map(|(_, extent)| extent));
        }
        if extents.is_empty() {
            // SAFETY: promised to `enqueue`.
            return unsafe { self.copy(&first) }.map(|()| 0);
        }
        assert!(self.table.is_some() && extents.len() <= BATCH_EXTENTS);
        let bytes = size_of_val(&extents[..]) as u32;
        first.push(Tile::contiguous(on_host, on_gpu, bytes));
        last.push(Tile::contiguous(on_gpu, on_host, bytes));
        // SAFETY: the extents fit the permit's room, which no other batch uses. The rest was
        // promised to `enqueue`.
        unsafe {
            ptr::copy_nonoverlapping(extents.as_ptr(), on_host as *mut Extent, extents.len());
            self.copy(&first)?;
            self.kernels.checksum(self.shared.stream.handle, on_gpu, extents.len())?;
            self.copy(&last)?;
        }
        Ok(extents.len())
    }

    /// One call, unless the tiles go past the end of the table.
    unsafe fn copy(&mut self, mut tiles: &[Tile]) -> Result<(), Error> {
        let Shared { stream, tiles_done, .. } = &*self.shared;
        while !tiles.is_empty() {
            let Some(table) = &self.table else {
                // SAFETY: promised to `enqueue`.
                return unsafe { stream.copy_by_dma(tiles, self.has_batches) };
            };
            let at = self.tiles_written % TABLE_TILES;
            let now;
            (now, tiles) = tiles.split_at(tiles.len().min(TABLE_TILES - at));
            if self.tiles_written + now.len() > tiles_done.load(Ordering::Acquire) + TABLE_TILES {
                stream.record(&mut self.drained);
                stream.wait(&self.drained);
                tiles_done.fetch_max(self.tiles_written, Ordering::Release);
            }
            self.tiles_written += now.len();
            let address = table.address + (at * size_of::<Tile>()) as u64;
            // SAFETY: this part of the table is free, and is not written again until the kernel has
            // run. What the tiles name was promised to `enqueue`.
            unsafe {
                ptr::copy_nonoverlapping(now.as_ptr(), address as *mut Tile, now.len());
                self.kernels.copy(stream.handle, address, now.len())?;
            }
        }
        Ok(())
    }
}

impl Batch {
    /// Waits until the GPU no longer touches the works, with an error or not. Gives the result of
    /// each of their extents, in order.
    pub fn finish(self) -> (Permit, Result<Vec<u32>, Error>) {
        let Permit { shared, event, offset } = &self.permit;
        shared.stream.wait(event);
        shared.tiles_done.fetch_max(self.tiles_written, Ordering::Release);
        let results = self.enqueued.map(|count| {
            let extents = (shared.extents_on_host.address + offset) as *const Extent;
            // SAFETY: the batch's last kernel has written this many extents to the permit's room.
            unsafe { slice::from_raw_parts(extents, count) }.iter().map(|one| one.crc).collect()
        });
        (self.permit, results)
    }
}
