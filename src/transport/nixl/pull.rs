//! NIXL where the fabric has a remote read: the consumer reads the producer's slot into its own.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::{
    agent::{Agent, Remote},
    slots::Held,
};
use crate::{
    handoff::{Device, SidecarId, SlotId},
    memory::{Slot, Staging},
    session::{Fabric, Method, PathTraits, TransferError},
    transport::{
        interface::{Endpoint, Incoming, Outgoing},
        steps::{Gathered, PullReceiver, PullSender, Receiver, Reclaimed, Step},
        threads::DataThreads,
    },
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

/// The consumer's end of the path.
pub(super) struct PullPath {
    pub remote: Remote,
    pub producer: SidecarId,
    pub fabric: Fabric,
    /// Of our pool.
    pub device: Device,
    /// The agent's.
    pub staging: Arc<Staging>,
    pub threads: DataThreads,
    /// Set once each connection has carried a read.
    pub proven: OnceCell<()>,
}

impl PullPath {
    /// Reads a little, since loading a peer's metadata succeeds whether or not the fabric reaches it.
    pub async fn verify(&self) -> Result<(), TransferError> {
        let held = Held::new(&self.threads);
        held.take(&self.staging.receive, self.producer).await?;
        self.prove(&*held.get()?).await
    }

    async fn prove(&self, slot: &Slot) -> Result<(), TransferError> {
        let proof = self.proven.get_or_try_init(|| self.remote.try_each_connection(slot));
        slot.wait_for_peer(proof).await.map_err(TransferError::Broken)?.copied()
    }

    async fn read(&self, ours: &Held, theirs: SlotId, bytes: u64) -> Result<(), TransferError> {
        let slot = ours.get()?;
        // A connection needs the network until it is made, even to shared memory. One that was left
        // half made when the network lost it would hang later reads, on a path that seemed to work.
        if self.remote.has_several_connections() {
            self.prove(&slot).await?;
        }
        // A read that is given up may yet land, so it keeps our slot until it cannot.
        self.remote.transfer(theirs, &slot, bytes, Box::new(slot.begin_read())).await
    }
}

impl Endpoint for PullPath {
    fn traits(&self) -> PathTraits {
        let slots = &self.staging.receive;
        let slot_bytes = slots.slot_bytes().min(self.remote.slots().slot_bytes);
        let devices = [&self.device, self.staging.memory().device()];
        pull_traits(self.fabric, devices, slot_bytes, slots.share())
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Pull(Arc::new(Reader { held: Held::new(&self.threads), path: self, incoming }))
    }
}

struct Reader {
    path: Arc<PullPath>,
    incoming: Incoming,
    held: Held,
}

impl PullReceiver for Reader {
    fn reserve(self: Arc<Self>) -> Step<SlotId> {
        Box::pin(async move {
            Ok(self.held.take(&self.path.staging.receive, self.path.producer).await?.id())
        })
    }

    fn read(self: Arc<Self>, theirs: SlotId) -> Step {
        let bytes = self.incoming.fetch.bytes();
        Box::pin(async move { self.path.read(&self.held, theirs, bytes).await })
    }

    fn scatter(self: Arc<Self>, checksum: u32) -> Step {
        Box::pin(async move { self.held.scatter(&self.incoming, checksum).await })
    }

    fn reclaimed(&self) -> Reclaimed {
        Box::pin(self.path.staging.receive.clone().reclaimed(self.path.producer))
    }
}

/// The producer's end of a fetch.
pub(super) struct Lender {
    pub agent: Arc<Agent>,
    pub outgoing: Outgoing,
    pub held: Held,
}

impl PullSender for Lender {
    fn gather(self: Arc<Self>) -> Step<Gathered> {
        Box::pin(async move {
            let pool = &self.agent.staging().send;
            let gathered = self.held.gather(pool, &self.outgoing).await?;
            self.agent.expect_reads();
            Ok(gathered)
        })
    }

    /// The consumer may still read the slot, but it scatters nothing that is not confirmed.
    fn reclaimed(&self) -> Reclaimed {
        Box::pin(self.agent.staging().send.clone().reclaimed(self.outgoing.consumer))
    }
}
