//! A pool of the sidecar's own, which takes memory only where it has been written.
//!
//! It holds users' prompts for long, so it is locked out of swap wherever that is allowed.

use std::{
    io,
    ops::Range,
    sync::{Arc, LazyLock},
    thread,
};

use rustix::process::{Resource, getrlimit};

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
    /// Whether pools are locked. Each counts against the limit with all that it could hold, so under
    /// any limit at all they would leave none for RDMA. A capability may count only in its own
    /// namespace, so this tries to pass the limit.
    pub fn are_locked() -> bool {
        static ARE_LOCKED: LazyLock<bool> = LazyLock::new(|| {
            let page = rustix::param::page_size() as u64;
            let limit = getrlimit(Resource::Memlock).current.unwrap_or(0);
            Mapping::sparse(limit.saturating_add(page))
                .is_ok_and(|mut trial| trial.lock().is_ok() && trial.discard(0..page).is_ok())
        });
        *ARE_LOCKED
    }

    /// The layout may name more blocks than the bytes hold, since every run is checked.
    pub fn new(layout: Arc<Layout>, bytes: u64) -> io::Result<Self> {
        let mut mapping = Mapping::sparse(bytes)?;
        if Self::are_locked() {
            mapping.lock()?;
        }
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
        if let Some(mapping) = &self.mapping.0 {
            mapping.discard(bytes).ok();
        }
    }
}

impl Holder for SparsePool {
    fn memory(&self) -> &Memory {
        &self.pool.memory
    }
}
