//! NIXL reads between the two sidecars' slots. NIXL never touches an engine's pages.

mod agent;
mod library;
mod reader;
mod ucx_log;

use std::{ops::Range, sync::Arc};

pub use agent::{Agent, Remote, Slots};
use futures_util::future::BoxFuture;
pub use library::{Library, exit_now, prepare_environment};
pub use ucx_log::fabric_of;

use super::{DataThreads, Fabric, Pace, Route, Sink, Transport, scatter};
use crate::{
    handoff::{Action, Chunk, Event, Failure, FetchId, SlotId},
    memory::{Device, SlotPool},
};

/// The producer's half of a chunk, reached over the session.
pub trait Stager: Send + Sync {
    fn stage(&self, range: Range<u64>) -> BoxFuture<'_, Result<(FetchId, SlotId), Failure>>;

    /// Whether the slot has held this fetch's bytes until now.
    fn confirm(&self, fetch: FetchId) -> BoxFuture<'_, Result<bool, Failure>>;
}

pub struct Nixl {
    remote: Arc<Remote>,
    stager: Box<dyn Stager>,
    slots: Arc<SlotPool>,
    threads: DataThreads,
    /// A stream has one place in the queue for a slot, however many fetches it has ready.
    queueing: tokio::sync::Mutex<()>,
}

impl Nixl {
    pub fn new(
        remote: Arc<Remote>,
        stager: Box<dyn Stager>,
        slots: Arc<SlotPool>,
        threads: DataThreads,
    ) -> Self {
        Self { remote, stager, slots, threads, queueing: tokio::sync::Mutex::new(()) }
    }

    async fn fetch_chunk(&self, range: Range<u64>, sink: &Sink) -> Result<(), Failure> {
        // Our slot comes first, so that a send slot never waits for a receive slot.
        let slot = {
            let _place = self.queueing.lock().await;
            Arc::new(self.slots.take(self.remote.sidecar(), self.threads.stall).await?)
        };
        let (mut chunk, mut fetch) = (Chunk::default(), FetchId(0));
        loop {
            let event = match chunk.action().clone() {
                Action::Stage => {
                    let theirs;
                    (fetch, theirs) = self.stager.stage(range.clone()).await?;
                    Event::Staged(theirs)
                }
                Action::Read(theirs) => {
                    let bytes = range.end - range.start;
                    self.remote.read(theirs, &slot, bytes, self.threads.stall).await?;
                    Event::ReadEnded
                }
                Action::Confirm => Event::Confirmed { held: self.stager.confirm(fetch).await? },
                Action::Scatter => {
                    let sink = sink.clone();
                    return self
                        .threads
                        .run(async move { scatter(slot, range, &sink).await })
                        .await;
                }
                Action::Fail(failure) => return Err(failure),
            };
            chunk.handle(event);
        }
    }
}

impl Transport for Nixl {
    fn route(&self) -> Route {
        Route { transport: "nixl", fabric: self.remote.fabric() }
    }

    fn pace(&self) -> Pace {
        let (chunk_bytes, depth) = match self.remote.fabric() {
            // A chunk's slot is taken for a gather, two control round trips, a read and a scatter:
            // about 0.5 ms, or 2 ms where a busy GPU makes a copy wait for its time slice. At
            // 400 Gb/s that is 25 to 100 MB in flight, and 24 full slots hold 100.
            _ if *self.remote.device() != Device::Host => (u64::MAX, 24),
            Fabric::Rdma | Fabric::Nvlink => (u64::MAX, 24),
            // Here the CPU does the moving. These slots stay in its cache, and give each of the
            // agent's connections a second chunk.
            _ => (2 << 20, 8),
        };
        let largest = self.slots.slot_bytes().min(self.remote.slot_bytes());
        Pace { chunk_bytes: chunk_bytes.min(largest), depth }
    }

    fn fetch<'a>(
        &'a self,
        range: Range<u64>,
        sink: &'a Sink,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(self.fetch_chunk(range, sink))
    }
}
