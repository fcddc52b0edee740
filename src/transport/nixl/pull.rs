//! NIXL where the fabric has a remote read: the consumer reads the producer's slot into its own.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::OnceCell;

use super::{
    agent::{Agent, Remote},
    slots::Held,
};
use crate::{
    handoff::{Device, SidecarId, SlotId},
    memory::{Slot, Staging},
    session::{Fabric, Method, Output, PathTraits, Step, TransferError},
    transport::{
        interface::{Endpoint, Incoming, Outgoing, Transfer, no_such_step},
        threads::DataThreads,
    },
};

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
        self.proven.get_or_try_init(|| self.remote.try_each_connection(slot)).await.copied()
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
        let fabric = self.fabric;
        let slot_bytes = self.staging.receive.slot_bytes();
        let largest = slot_bytes.min(self.remote.slots().slot_bytes);
        let is_offloaded = fabric < Fabric::Shm;
        let (chunk, depth) = match is_offloaded || self.device != Device::Host {
            true => (largest, PathTraits::offloaded_depth(self.staging.receive.share())),
            // Here the CPU does the moving, and these slots stay in its cache.
            false => (largest.min(2 << 20), 8..=8),
        };
        PathTraits {
            method: Method::Pull,
            fabric,
            authenticated: false,
            depth,
            stages_first: *self.staging.memory().device() != Device::Host,
            host_chunks: chunk..=chunk,
            gpu_chunks: chunk..=chunk,
        }
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Arc<dyn Transfer> {
        Arc::new(Reader { held: Held::new(&self.threads), path: self, incoming })
    }
}

struct Reader {
    path: Arc<PullPath>,
    incoming: Incoming,
    held: Held,
}

impl Transfer for Reader {
    fn run(self: Arc<Self>, step: Step) -> BoxFuture<'static, Result<Output, TransferError>> {
        Box::pin(async move {
            let Self { path, incoming, held } = &*self;
            match step {
                Step::Reserve => {
                    let slot = held.take(&path.staging.receive, path.producer).await?;
                    Ok(Output::Reserved { slot: slot.id(), inbox: None })
                }
                Step::Read(theirs) => {
                    path.read(held, theirs, incoming.fetch.bytes()).await.map(|()| Output::Done)
                }
                Step::Scatter { checksum } => held.scatter(incoming, checksum).await,
                _ => Err(no_such_step(step)),
            }
        })
    }
}

/// The producer's end of a fetch. It lends its slot for as long as it lives.
pub(super) struct Lender {
    pub agent: Arc<Agent>,
    pub outgoing: Outgoing,
    pub held: Held,
}

impl Transfer for Lender {
    fn run(self: Arc<Self>, step: Step) -> BoxFuture<'static, Result<Output, TransferError>> {
        Box::pin(async move {
            if step != Step::Gather {
                return Err(no_such_step(step));
            }
            let pool = &self.agent.staging().send;
            let gathered = self.held.gather(pool, &self.outgoing).await?;
            self.agent.expect_reads();
            Ok(gathered)
        })
    }
}
