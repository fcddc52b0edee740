//! A pool of the sidecar's own, which takes memory only where it has been written.

use std::{io, ops::Range, sync::Arc, thread};

use super::{Device, Holder, Mapping, Memory, Pool};
use crate::layout::{Layout, Run};

pub struct SparsePool {
    pub pool: Arc<Pool>,
    mapping: Arc<Detached>,
}

/// Unmapping gigabytes takes long, and whoever lets go last may hold a lock or serve the protocol.
struct Detached(Option<Mapping>);

impl Drop for Detached {
    fn drop(&mut self) {
        let mapping = self.0.take();
        thread::Builder::new().name("unmap".into()).spawn(move || drop(mapping)).ok();
    }
}

impl SparsePool {
    /// The layout may name more blocks than the bytes hold, since every run is checked.
    pub fn new(layout: Arc<Layout>, bytes: u64) -> io::Result<Self> {
        let mapping = Mapping::sparse(bytes)?;
        let spans = vec![mapping.span()];
        let mapping = Arc::new(Detached(Some(mapping)));
        let memory = Memory { device: Device::Host, spans, backing: Box::new(mapping.clone()) };
        Ok(Self { pool: Arc::new(Pool { layout, memory }), mapping })
    }

    /// Gets the memory of a run in one call, which costs half as much as a fault for each page.
    pub fn populate(&self, run: &Run) {
        let page = rustix::param::page_size() as u64;
        if let (Some(mapping), Ok(_)) = (&self.mapping.0, self.pool.memory.locate(run)) {
            mapping.populate(run.offset / page * page..run.offset + run.bytes).ok();
        }
    }

    /// Gives whole pages back to the system. They read as zeroes afterwards.
    pub fn discard(&self, bytes: Range<u64>) {
        self.mapping.0.iter().for_each(|mapping| mapping.discard(bytes.clone()));
    }
}

impl Holder for SparsePool {
    fn memory(&self) -> &Memory {
        &self.pool.memory
    }
}
