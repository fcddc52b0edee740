//! Two ranks on one sidecar whose pools are on different devices: two copies, through a slot that
//! both devices reach.

use std::{ops::Range, sync::Arc};

use futures_util::future::BoxFuture;

use super::{DataThreads, Fabric, Pace, Route, Sink, Transport, gather, scatter};
use crate::{
    handoff::{Failure, SidecarId},
    memory::{SlotPool, Stream},
};

pub struct Relay {
    pub source: Stream,
    pub slots: Arc<SlotPool>,
    /// This sidecar, which gets a share of the slots as any peer does.
    pub sidecar: SidecarId,
    pub threads: DataThreads,
}

impl Transport for Relay {
    fn route(&self) -> Route {
        Route { transport: "local", fabric: Fabric::Memory }
    }

    fn pace(&self, _: u64) -> Pace {
        // As for NIXL between GPUs: enough to cover a copy's wait for a busy one.
        Pace { chunk_bytes: self.slots.slot_bytes(), depth: 24 }
    }

    fn fetch<'a>(
        &'a self,
        range: Range<u64>,
        sink: &'a Sink,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            let slot = Arc::new(self.slots.take(self.sidecar, self.threads.stall).await?);
            let (source, sink) = (self.source.clone(), sink.clone());
            let both = async move {
                gather(&source, range.clone(), slot.clone()).await?;
                scatter(slot, range, &sink).await
            };
            self.threads.run(both).await
        })
    }
}
