//! What pulls and pushes share: a transfer's slot, and the copies into and out of it.

use std::{
    fs,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;

use super::{
    interface::{Incoming, Outgoing},
    steps::Gathered,
    threads::DataThreads,
};
use crate::{
    handoff::{Failure, Reason, SidecarId, SlotId},
    layout::Run,
    memory::{Slot, SlotPool, Staging},
    session::{SlotTable, TransferError},
};

/// The same in every container of this machine, and another on any other. Zero if it is unknown.
pub(super) static MACHINE: LazyLock<u32> = LazyLock::new(|| {
    fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| crc32fast::hash(&id))
});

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
pub(super) fn address(table: &SlotTable, slot: SlotId, bytes: u64) -> Result<u64, Failure> {
    let all = table.slot_bytes.checked_mul(table.count.into());
    let has_end = all.and_then(|all| table.base.checked_add(all)).is_some();
    match has_end && slot.0 < table.count && bytes <= table.slot_bytes {
        true => Ok(table.base + u64::from(slot.0) * table.slot_bytes),
        false => Err(Reason::TransportError.because("the peer named a slot that it lacks")),
    }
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
        let (bytes, outgoing) = (outgoing.fetch.bytes(), outgoing.clone());
        let copy = async move {
            let Outgoing { secret, fetch, .. } = &outgoing;
            let crc = outgoing.gather(fetch.range.clone(), slot.clone(), fetch.checksum).await?;
            let checksum = crc.map_or(0, |crc| crc ^ fetch.seed(*secret));
            Ok(Gathered { slot: slot.id(), checksum })
        };
        self.threads.copy(bytes, copy).await
    }

    /// Checks the slot, and copies it into the pool.
    pub async fn scatter(&self, incoming: &Incoming, theirs: u32) -> Result<(), TransferError> {
        let (bytes, slot, incoming) = (incoming.fetch.bytes(), self.get()?, incoming.clone());
        let copy = async move {
            let Incoming { secret, fetch, .. } = &incoming;
            let crc = fetch.checksum.then(|| theirs ^ fetch.seed(*secret));
            match incoming.scatter(slot, fetch.range.clone(), crc).await? {
                true => Ok(()),
                false => Err(TransferError::Damaged),
            }
        };
        self.threads.copy(bytes, copy).await
    }
}
