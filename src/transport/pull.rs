//! Pulls: the producer gathers a range into a slot, and the consumer reads that into its own.

use std::sync::Arc;

use super::{
    interface::{Endpoint, Incoming, Outgoing},
    slots::Held,
    steps::{Gathered, PullReceiver, PullSender, Receiver, Reclaimed, Step},
    threads::DataThreads,
};
use crate::{
    handoff::{Device, SidecarId, SlotId},
    memory::{Slot, SlotPool, Staging},
    session::{Fabric, Method, PathTraits, TransferError},
};

/// The traits of a path that reads over `fabric`, where the producer may hold `share` of our slots.
/// The devices are those of our pool and of those slots.
pub fn pull_traits(
    fabric: Fabric,
    [pool, slots]: [&Device; 2],
    slot_bytes: u64,
    share: usize,
) -> PathTraits {
    let is_offloaded = fabric < Fabric::Shm;
    let (chunk, depth) = match is_offloaded || *pool != Device::Host {
        true => (slot_bytes, PathTraits::offloaded_depth(share)),
        // Here the CPU does the moving, and these slots stay in its cache.
        false => (slot_bytes.min(2 << 20), 8..=8),
    };
    PathTraits {
        method: Method::Pull,
        fabric,
        authenticated: false,
        depth,
        stages_first: *slots != Device::Host,
        host_chunks: chunk..=chunk,
        gpu_chunks: chunk..=chunk,
    }
}

/// A producer's send slots, as a consumer reaches them.
pub(super) trait PeerSlots: Send + Sync + 'static {
    fn slot_bytes(&self) -> u64;

    /// If this is dropped, it must keep `ours` from other fetches for as long as bytes may land.
    fn read(
        &self,
        theirs: SlotId,
        ours: Arc<Slot>,
        bytes: u64,
    ) -> impl Future<Output = Result<(), TransferError>> + Send;
}

/// The consumer's end of the path.
pub(super) struct PullPath<P> {
    pub peer: P,
    pub producer: SidecarId,
    pub fabric: Fabric,
    /// Of our pool.
    pub device: Device,
    /// What reads go to.
    pub staging: Arc<Staging>,
    pub threads: DataThreads,
}

impl<P: PeerSlots> Endpoint for PullPath<P> {
    fn traits(&self) -> PathTraits {
        let slots = &self.staging.receive;
        let slot_bytes = slots.slot_bytes().min(self.peer.slot_bytes());
        let devices = [&self.device, self.staging.memory().device()];
        pull_traits(self.fabric, devices, slot_bytes, slots.share())
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Pull(Arc::new(Reader { held: Held::new(&self.threads), path: self, incoming }))
    }
}

struct Reader<P> {
    path: Arc<PullPath<P>>,
    incoming: Incoming,
    held: Held,
}

impl<P: PeerSlots> PullReceiver for Reader<P> {
    fn reserve(self: Arc<Self>) -> Step<SlotId> {
        Box::pin(async move {
            Ok(self.held.take(&self.path.staging.receive, self.path.producer).await?.id())
        })
    }

    fn read(self: Arc<Self>, theirs: SlotId) -> Step {
        let bytes = self.incoming.fetch.bytes();
        Box::pin(async move { self.path.peer.read(theirs, self.held.get()?, bytes).await })
    }

    fn scatter(self: Arc<Self>, checksum: u32) -> Step {
        Box::pin(async move { self.held.scatter(&self.incoming, checksum).await })
    }

    fn reclaimed(&self) -> Reclaimed {
        Box::pin(self.path.staging.receive.clone().reclaimed(self.path.producer))
    }
}

/// The producer's end of a fetch.
pub(super) struct Lender<F> {
    slots: Arc<SlotPool>,
    outgoing: Outgoing,
    held: Held,
    /// Called once the slot is ready to be read.
    on_ready: F,
}

impl<F> Lender<F> {
    pub fn new(
        slots: Arc<SlotPool>,
        outgoing: Outgoing,
        threads: &DataThreads,
        on_ready: F,
    ) -> Self {
        Self { slots, outgoing, held: Held::new(threads), on_ready }
    }
}

impl<F: Fn() + Send + Sync + 'static> PullSender for Lender<F> {
    fn gather(self: Arc<Self>) -> Step<Gathered> {
        Box::pin(async move {
            let gathered = self.held.gather(&self.slots, &self.outgoing).await?;
            (self.on_ready)();
            Ok(gathered)
        })
    }

    /// The consumer may still read the slot, but it scatters nothing that is not confirmed.
    fn reclaimed(&self) -> Reclaimed {
        Box::pin(self.slots.clone().reclaimed(self.outgoing.consumer))
    }
}
