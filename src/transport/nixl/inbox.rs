//! Where one producer writes over TCP: a NIXL agent for that producer alone.
//!
//! Over TCP it is our own agent that copies a write into the slot. So when a producer never says
//! that a write has ended, closing its agent is the fence, and the slot comes back after that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
};

use tokio::sync::{Semaphore, oneshot};

use super::{
    backend::{Backend, Setup},
    library::Library,
};
use crate::{
    handoff::{Failure, Reason},
    memory::{Reading, Slot, Staging},
    session::SlotTable,
    transport::slots,
    transport::{descriptors, unavailable::Unavailable},
};

/// Each has two threads, some buffers of UCX's, and a port on each of its devices.
const MAX_INBOXES: usize = 256;
/// For an agent's own events and a few devices, besides its producer's connections.
const DESCRIPTORS: u64 = 24;
static ROOM: Semaphore = Semaphore::const_new(MAX_INBOXES);

/// It closes once it has been dropped by all that expect a write.
struct Inbox {
    slots: SlotTable,
    /// Slots of writes whose end is unknown. The ledger bounds them.
    doubtful: mpsc::Sender<Reading>,
    retired: AtomicBool,
}

impl Inbox {
    async fn open(library: Library, staging: &Staging) -> Result<Self, Failure> {
        let room = ROOM.try_acquire().map_err(|_| {
            Reason::Overloaded.because(format!(
                "this sidecar is at its limit of {MAX_INBOXES} producers over NIXL's TCP; use \
                 --transport auto"
            ))
        })?;
        descriptors::promise(DESCRIPTORS + descriptors::FOR_A_PEER)?;
        let failed = |why: String| Reason::TransportError.because(why);
        let (report, opened) = oneshot::channel();
        let (doubtful, quarantine) = mpsc::channel();
        let memory = staging.memory().clone();
        let bytes = staging.receive.bytes();
        let run = move || {
            let name = format!("kvferry-inbox-{:016x}", rand::random::<u64>());
            let setup = Setup { name, workers: 1, is_inbox: true, devices: Vec::new() };
            let open = || -> Result<_, Unavailable> {
                let (mut backend, _) = Backend::start(&library, &setup)?;
                backend.register(&memory, 0..bytes.end, None)?;
                Ok((backend.metadata()?, backend))
            };
            match open() {
                Ok((metadata, backend)) => {
                    report.send(Ok(metadata)).ok();
                    let slots: Vec<Reading> = quarantine.iter().collect();
                    drop(backend);
                    drop(slots);
                }
                Err(why) => drop(report.send(Err(why))),
            }
            drop(room);
        };
        (thread::Builder::new().name("nixl-inbox".into()).spawn(run))
            .map_err(|error| failed(format!("cannot start a thread for NIXL: {error}")))?;
        let metadata = opened.await.map_err(|_| failed("NIXL's thread died".into()))??;
        let count = staging.send.slots() + staging.receive.slots();
        let slots = slots::table(staging, count, metadata, None)?;
        Ok(Self { slots, doubtful, retired: AtomicBool::new(false) })
    }
}

/// One producer's inbox, and those that replace it.
pub struct Inboxes {
    library: Library,
    /// In host memory.
    pub(super) staging: Arc<Staging>,
    current: Arc<Current>,
    opening: tokio::sync::Mutex<()>,
}

type Current = parking_lot::Mutex<Option<Arc<Inbox>>>;

impl Inboxes {
    pub(super) fn new(library: Library, staging: Arc<Staging>) -> Self {
        Self { library, staging, current: Arc::default(), opening: Default::default() }
    }

    /// Opens an inbox ahead of the first write, and returns how to reach it.
    pub(super) async fn open(&self) -> Result<SlotTable, Failure> {
        Ok(self.current().await?.slots.clone())
    }

    async fn current(&self) -> Result<Arc<Inbox>, Failure> {
        let _alone = self.opening.lock().await;
        if let Some(inbox) = self.current.lock().clone() {
            return Ok(inbox);
        }
        let inbox = Inbox::open(self.library.clone(), &self.staging).await?;
        Ok(self.current.lock().insert(Arc::new(inbox)).clone())
    }

    /// Makes ready for the producer to write to one of the staging's slots.
    pub(super) async fn expect(&self, slot: &Slot) -> Result<ExpectedWrite, Failure> {
        let inbox = self.current().await?;
        Ok(ExpectedWrite { inbox, current: self.current.clone(), slot: Some(slot.begin_read()) })
    }
}

/// A write that a producer has been asked for. Unless it is settled, dropping it retires its inbox
/// and quarantines its slot until that has closed.
pub struct ExpectedWrite {
    inbox: Arc<Inbox>,
    current: Arc<Current>,
    slot: Option<Reading>,
}

impl ExpectedWrite {
    pub fn inbox(&self) -> &SlotTable {
        &self.inbox.slots
    }

    /// The producer has said that the write has ended, or will never start.
    pub fn settle(mut self) {
        self.slot = None;
    }
}

impl Drop for ExpectedWrite {
    fn drop(&mut self) {
        let Some(slot) = self.slot.take() else { return };
        // This fails only if the inbox's thread has died, and its agent with it.
        self.inbox.doubtful.send(slot).ok();
        if !self.inbox.retired.swap(true, Ordering::Relaxed) {
            self.current.lock().take();
        }
    }
}
