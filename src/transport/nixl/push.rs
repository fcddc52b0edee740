//! NIXL over TCP, where the producer writes into the consumer's slot.
//!
//! TCP has no remote read. UCX emulates one with messages, which costs a copy at each end, and
//! aborts the producer if the consumer dies before it is answered. Its write has neither fault.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{Agent, Inboxes, Landing, Remote, Slots, take_in_turn};
use crate::{
    handoff::{Failure, Reason, SidecarId, SlotId},
    memory::{Device, Slot},
    transport::{DataThreads, Fabric, Pace, Route, Sink, Transport, scatter},
};

/// Gives each of the agent's connections a second chunk.
const DEPTH: usize = 8;
/// Pairs of one device here and one there.
const MAX_OUTLETS: usize = 1024;
/// Above what a consumer asks for at once. A write to a stuck one counts until TCP gives it up.
const MAX_WRITES: usize = 256;

/// The producer's half of a chunk, reached over the session.
pub trait Pusher: Send + Sync {
    /// Resolves once the range is in the slot. The landing must outlive a caller that gives up.
    fn push(
        &self,
        range: Range<u64>,
        slot: SlotId,
        landing: Landing,
    ) -> BoxFuture<'_, Result<(), Failure>>;
}

/// The consumer's side.
pub struct Pushed {
    pub inboxes: Arc<Inboxes>,
    pub pusher: Box<dyn Pusher>,
    pub producer: SidecarId,
    pub producers_slot_bytes: u64,
    /// Whether both pools are in host memory.
    pub on_host: bool,
    pub threads: DataThreads,
    pub queueing: tokio::sync::Mutex<()>,
}

impl Transport for Pushed {
    fn route(&self) -> Route {
        Route { transport: "nixl", fabric: Fabric::Tcp }
    }

    fn pace(&self, bytes: u64) -> Pace {
        let largest = self.inboxes.staging.receive.slot_bytes().min(self.producers_slot_bytes);
        // Each copy on a GPU has a delay of its own, so there a chunk fills a slot.
        match self.on_host {
            true => Pace::streamed(bytes, largest, DEPTH),
            false => Pace { chunk_bytes: largest, depth: DEPTH },
        }
    }

    fn fetch<'a>(
        &'a self,
        range: Range<u64>,
        sink: &'a Sink,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            let Self { inboxes, threads, .. } = self;
            let slots = &inboxes.staging.receive;
            let slot = take_in_turn(&self.queueing, slots, self.producer, threads.stall).await?;
            let landing = inboxes.lend(&slot).await?;
            let written = self.pusher.push(range.clone(), slot.id(), landing);
            inboxes.pulse.wait(threads.stall, written).await??;
            let (bytes, sink) = (range.end - range.start, sink.clone());
            threads.copy(bytes, async move { scatter(slot, range, &sink).await }).await
        })
    }
}

/// The producer's side: its connections to one consumer's inboxes.
pub struct Outlets {
    /// By our device, and where the consumer's slots are. A new inbox replaces the last one there.
    known: tokio::sync::Mutex<HashMap<(Device, u64), Arc<Remote>>>,
    writes: Arc<Semaphore>,
}

impl Default for Outlets {
    fn default() -> Self {
        Self { known: Default::default(), writes: Arc::new(Semaphore::new(MAX_WRITES)) }
    }
}

impl Outlets {
    /// The connections to an inbox. `still_open` asks the consumer whether it has kept it open.
    ///
    /// UCX writes to an address in whatever process now has the inbox's port, and that may be a
    /// later inbox, or a later sidecar. An inbox that is open after connecting was the one reached.
    pub async fn reach(
        &self,
        agent: &Agent,
        inbox: Slots,
        still_open: impl Future<Output = Result<(), Failure>>,
        stall: Duration,
    ) -> Result<Arc<Remote>, Failure> {
        let (mut known, key) = (self.known.lock().await, (agent.device().clone(), inbox.base));
        match known.get(&key) {
            Some(remote) if *remote.slots() == inbox && !remote.has_failed() => {
                return Ok(remote.clone());
            }
            None if known.len() >= MAX_OUTLETS => known.clear(),
            _ => drop(known.remove(&key)),
        }
        let turn = self.turn(stall).await?;
        let remote = agent.connect_to_inbox(inbox, Arc::new(turn), stall).await?;
        // Any other fabric could write behind the back of a closed inbox.
        if remote.fabric() != Fabric::Tcp {
            return Err(Reason::TransportError.because(format!(
                "NIXL would write to the consumer over {}, though it reads over tcp; unset \
                 UCX_TLS there, or use --transport auto",
                remote.fabric().as_str()
            )));
        }
        timeout(stall, still_open).await.unwrap_or_else(|_| {
            Err(Reason::Stalled.because(format!("the consumer was silent for {stall:?}")))
        })?;
        Ok(known.entry(key).or_insert(Arc::new(remote)).clone())
    }

    /// Writes a slot of ours into one of an inbox's. If this fails or is dropped, the write may
    /// yet land, with whatever our slot holds by then. The consumer is told only of a success.
    pub async fn write(
        &self,
        from: &Slot,
        (inbox, to): (&Remote, SlotId),
        bytes: u64,
        stall: Duration,
    ) -> Result<(), Failure> {
        inbox.transfer(to, from, bytes, Box::new(self.turn(stall).await?), stall).await
    }

    async fn turn(&self, stall: Duration) -> Result<OwnedSemaphorePermit, Failure> {
        match timeout(stall, self.writes.clone().acquire_owned()).await {
            Ok(Ok(turn)) => Ok(turn),
            _ => Err(Reason::Stalled.because("earlier writes to this consumer have not ended")),
        }
    }
}
