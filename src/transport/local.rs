//! Two ranks on one sidecar: one copy, pool to pool.

use std::ops::Range;

use futures_util::future::BoxFuture;

use super::{DataThreads, Fabric, Pace, Route, Sink, Transport};
use crate::{
    handoff::Failure,
    layout::zip,
    memory::{self, Device, Stream},
};

/// Long enough that handing it to a thread costs little, and short enough that another load, or a
/// cancel, waits only a fraction of a millisecond for it.
const CHUNK_BYTES: u64 = 2 << 20;
/// A GPU copies such a chunk in 50 microseconds, about what it takes to hand it one. On a busy GPU
/// all that are in flight go in one time slice.
const GPU_PACE: Pace = Pace { chunk_bytes: 64 << 20, depth: 16 };

pub struct Local {
    pub source: Stream,
    /// Of both pools.
    pub device: Device,
    pub threads: DataThreads,
}

impl Transport for Local {
    fn route(&self) -> Route {
        Route { transport: "local", fabric: Fabric::Memory }
    }

    fn pace(&self, _: u64) -> Pace {
        if self.device != Device::Host {
            return GPU_PACE;
        }
        // Each thread has its next chunk waiting.
        Pace { chunk_bytes: CHUNK_BYTES, depth: 2 * self.threads.count() }
    }

    fn fetch<'a>(
        &'a self,
        range: Range<u64>,
        sink: &'a Sink,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        let (source, sink) = (self.source.clone(), sink.clone());
        Box::pin(self.threads.run(async move {
            let (from, from_runs) = source.enter(range.clone())?;
            let (to, to_runs) = sink.stream.enter(range.clone())?;
            memory::copy(from, to, zip(&from_runs, &to_runs)).await?;
            (sink.landed)(range);
            Ok(())
        }))
    }
}
