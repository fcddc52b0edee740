//! NIXL where the fabric has a remote read: the consumer reads the producer's slot, and scatters it
//! only once the producer has confirmed it.

use std::{ops::Range, sync::Arc};

use futures_util::future::BoxFuture;

use super::{Remote, take_in_turn};
use crate::{
    handoff::{Action, Chunk, Event, Failure, FetchId, SidecarId, SlotId},
    memory::{Device, SlotPool},
    transport::{DataThreads, Fabric, Pace, Route, Sink, Transport, scatter},
};

/// The producer's half of a chunk, reached over the session.
pub trait Stager: Send + Sync {
    fn stage(&self, range: Range<u64>) -> BoxFuture<'_, Result<(FetchId, SlotId), Failure>>;

    /// Whether the slot has held this fetch's bytes until now.
    fn confirm(&self, fetch: FetchId) -> BoxFuture<'_, Result<bool, Failure>>;
}

pub struct Pulled {
    pub remote: Arc<Remote>,
    pub stager: Box<dyn Stager>,
    pub producer: SidecarId,
    /// Ours, and its receive slots.
    pub device: Device,
    pub slots: Arc<SlotPool>,
    pub threads: DataThreads,
    pub queueing: tokio::sync::Mutex<()>,
}

impl Pulled {
    async fn fetch_chunk(&self, range: Range<u64>, sink: &Sink) -> Result<(), Failure> {
        let (stall, bytes) = (self.threads.stall, range.end - range.start);
        let slot = take_in_turn(&self.queueing, &self.slots, self.producer, stall).await?;
        let (mut chunk, mut fetch) = (Chunk::default(), FetchId(0));
        loop {
            let event = match chunk.action().clone() {
                Action::Stage => {
                    let theirs;
                    (fetch, theirs) = self.stager.stage(range.clone()).await?;
                    Event::Staged(theirs)
                }
                Action::Read(theirs) => {
                    // A read that is given up may yet land, so it keeps our slot until it cannot.
                    let quarantine = slot.begin_read();
                    self.remote.transfer(theirs, &slot, bytes, Box::new(quarantine), stall).await?;
                    Event::ReadEnded
                }
                Action::Confirm => Event::Confirmed { held: self.stager.confirm(fetch).await? },
                Action::Scatter => {
                    let sink = sink.clone();
                    return self
                        .threads
                        .copy(bytes, async move { scatter(slot, range, &sink).await })
                        .await;
                }
                Action::Fail(failure) => return Err(failure),
            };
            chunk.handle(event);
        }
    }
}

impl Transport for Pulled {
    fn route(&self) -> Route {
        Route { transport: "nixl", fabric: self.remote.fabric() }
    }

    fn pace(&self, _: u64) -> Pace {
        let (chunk_bytes, depth) = match self.remote.fabric() {
            // A chunk's slot is taken for a gather, two control round trips, a read and a scatter:
            // about 0.5 ms, or 2 ms where a busy GPU makes a copy wait for its time slice. At
            // 400 Gb/s that is 25 to 100 MB in flight, and 24 full slots hold 100.
            _ if self.device != Device::Host => (u64::MAX, 24),
            Fabric::Rdma | Fabric::Nvlink => (u64::MAX, 24),
            // Here the CPU does the moving, and these slots stay in its cache.
            _ => (2 << 20, 8),
        };
        let largest = self.slots.slot_bytes().min(self.remote.slots().slot_bytes);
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
