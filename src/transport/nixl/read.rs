//! NIXL where the fabric has a remote read.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::agent::Remote;
use crate::{
    handoff::SlotId,
    memory::Slot,
    session::TransferError,
    transport::{
        pull::{PeerSlots, PullPath},
        slots::Held,
    },
};

pub(super) struct Reads {
    remote: Remote,
    /// Set once each connection has carried a read.
    proven: OnceCell<()>,
}

impl Reads {
    pub fn new(remote: Remote) -> Self {
        Self { remote, proven: OnceCell::new() }
    }

    async fn prove(&self, slot: &Slot) -> Result<(), TransferError> {
        let proof = self.proven.get_or_try_init(|| self.remote.try_each_connection(slot));
        slot.wait_for_peer(proof).await.map_err(TransferError::Broken)?.copied()
    }
}

impl PeerSlots for Reads {
    fn slot_bytes(&self) -> u64 {
        self.remote.slots().slot_bytes
    }

    async fn read(&self, theirs: SlotId, ours: Arc<Slot>, bytes: u64) -> Result<(), TransferError> {
        // A connection needs the network until it is made, even to shared memory. One that was left
        // half made when the network lost it would hang later reads, on a path that seemed to work.
        if self.remote.has_several_connections() {
            self.prove(&ours).await?;
        }
        // A read that is given up may yet land, so it keeps our slot until it cannot.
        self.remote.transfer(theirs, &ours, bytes, Box::new(ours.begin_read())).await
    }
}

/// Reads a little, since loading a peer's metadata succeeds whether or not the fabric reaches it.
pub(super) async fn verify(path: &PullPath<Reads>) -> Result<(), TransferError> {
    let held = Held::new(&path.threads);
    let slot = held.take(&path.staging.receive, path.producer).await?;
    path.peer.prove(&slot).await
}
