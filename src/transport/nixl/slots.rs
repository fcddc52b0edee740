//! What pulls and pushes share: a transfer's slot, and the copies into and out of it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::fabric::MACHINE;
use crate::{
    handoff::{Failure, Reason, SidecarId, SlotId},
    layout::Run,
    memory::{Slot, SlotPool, Staging},
    session::{SlotTable, TransferError},
    transport::{
        interface::{Incoming, Outgoing},
        sink::{gather, gather_and_sum},
        steps::Gathered,
        threads::DataThreads,
    },
};

/// The first `count` slots of a staging, for the agent that has this metadata.
pub(super) fn table(
    staging: &Staging,
    count: u32,
    metadata: Vec<u8>,
    gpu_ordinal: Option<u32>,
) -> Result<SlotTable, Failure> {
    let base = staging.memory().locate(&Run::contiguous(0, 0, 1))? as u64;
    let slot_bytes = staging.send.slot_bytes();
    Ok(SlotTable {
        metadata: metadata.into(),
        base,
        slot_bytes,
        count,
        gpu_ordinal,
        machine: *MACHINE,
    })
}

/// Where `bytes` bytes of a peer's slot are. NIXL's own check lets an overflow through.
pub(super) fn address(table: &SlotTable, slot: SlotId, bytes: u64) -> Option<u64> {
    table.base.checked_add(table.slot_bytes.checked_mul(table.count.into())?)?;
    let fits = slot.0 < table.count && bytes <= table.slot_bytes;
    fits.then(|| table.base + u64::from(slot.0) * table.slot_bytes)
}

/// The slot that one transfer holds between its steps.
pub(super) struct Held {
    slot: Mutex<Option<Arc<Slot>>>,
    threads: DataThreads,
}

impl Held {
    pub fn new(threads: &DataThreads) -> Self {
        Self { slot: Mutex::default(), threads: threads.clone() }
    }

    pub async fn take(
        &self,
        pool: &Arc<SlotPool>,
        peer: SidecarId,
    ) -> Result<Arc<Slot>, TransferError> {
        let slot = pool.take(peer, self.threads.stall).await.map_err(TransferError::Broken)?;
        Ok(self.slot.lock().insert(Arc::new(slot)).clone())
    }

    pub fn get(&self) -> Result<Arc<Slot>, Failure> {
        self.slot
            .lock()
            .clone()
            .ok_or_else(|| Reason::TransportError.because("a fetch has no slot"))
    }

    pub fn give_back(&self) {
        self.slot.lock().take();
    }

    /// Takes a slot, and copies the range into it.
    pub async fn gather(
        &self,
        pool: &Arc<SlotPool>,
        outgoing: &Outgoing,
    ) -> Result<Gathered, TransferError> {
        let slot = self.take(pool, outgoing.consumer).await?;
        let Outgoing { secret, fetch, stream, .. } = outgoing.clone();
        let bytes = fetch.bytes();
        let copy = async move {
            let range = fetch.range.clone();
            let checksum = match fetch.checksum {
                true => gather_and_sum(&stream, range, slot.clone()).await? ^ fetch.seed(secret),
                false => gather(&stream, range, slot.clone()).await.map(|()| 0)?,
            };
            Ok(Gathered { slot: slot.id(), checksum })
        };
        self.threads.copy(bytes, copy).await
    }

    /// Checks the slot, and copies it into the pool.
    pub async fn scatter(&self, incoming: &Incoming, theirs: u32) -> Result<(), TransferError> {
        let slot = self.get()?;
        let sink = incoming.sink.clone();
        let fetch = incoming.fetch.clone();
        let secret = incoming.secret;
        let copy = async move {
            let range = fetch.range.clone();
            if !fetch.checksum {
                sink.scatter(slot, range).await?;
            } else if !sink.check_and_scatter(slot, range, theirs ^ fetch.seed(secret)).await? {
                return Err(TransferError::Damaged);
            }
            Ok(())
        };
        self.threads.copy(incoming.fetch.bytes(), copy).await
    }
}
