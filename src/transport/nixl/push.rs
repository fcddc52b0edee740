//! NIXL over TCP, where the producer writes into the consumer's slot.
//!
//! TCP has no remote read. UCX emulates one with messages, which costs a copy at each end, and
//! aborts the producer if the consumer dies before it is answered. Its write has neither fault.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use super::{
    agent::{Agent, Remote},
    inbox::{ExpectedWrite, Inboxes},
};
use crate::{
    handoff::{Device, Failure, Reason, SidecarId, SlotId},
    session::{Fabric, Method, PathTraits, SlotTable, TransferError},
    transport::{
        interface::{Endpoint, Incoming, Outgoing},
        slots::Held,
        steps::{Gathered, PushReceiver, PushSender, Receiver, Reclaimed, Step},
        threads::DataThreads,
    },
};

/// Gives each of the agent's connections a second chunk.
const DEPTH: usize = 8;
const SMALLEST_CHUNK: u64 = 512 << 10;
/// Pairs of one device here and one there.
const MAX_TARGETS: usize = 1024;
/// Above what a consumer asks for at once. A write to a stuck one counts until TCP gives it up.
const MAX_WRITES: usize = 256;

/// The consumer's end of the path.
pub(super) struct PushPath {
    pub inboxes: Inboxes,
    pub producer: SidecarId,
    pub producers_slot_bytes: u64,
    pub threads: DataThreads,
}

impl Endpoint for PushPath {
    fn traits(&self) -> PathTraits {
        let largest = self.inboxes.staging.receive.slot_bytes().min(self.producers_slot_bytes);
        PathTraits {
            method: Method::Push,
            fabric: Fabric::Tcp,
            authenticated: false,
            depth: DEPTH..=DEPTH,
            stages_first: false,
            host_chunks: SMALLEST_CHUNK.min(largest)..=largest,
            // Each copy on a GPU has a delay of its own, so there a chunk fills a slot.
            gpu_chunks: largest..=largest,
        }
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Push(Arc::new(Recipient {
            held: Held::new(&self.threads),
            path: self,
            incoming,
            expected: Arc::default(),
            abandoned: OnceLock::new(),
            is_settled: AtomicBool::new(false),
        }))
    }
}

struct Recipient {
    path: Arc<PushPath>,
    incoming: Incoming,
    held: Held,
    expected: Arc<Mutex<Option<ExpectedWrite>>>,
    /// Waits for the slot to be reclaimed, once no step does.
    abandoned: OnceLock<AbortOnDropHandle<()>>,
    is_settled: AtomicBool,
}

impl PushReceiver for Recipient {
    fn reserve(self: Arc<Self>) -> Step<(SlotId, SlotTable)> {
        Box::pin(async move {
            let inboxes = &self.path.inboxes;
            let slot = self.held.take(&inboxes.staging.receive, self.path.producer).await?;
            let expected = inboxes.expect(&slot).await?;
            Ok((slot.id(), self.expected.lock().insert(expected).inbox().clone()))
        })
    }

    fn scatter(self: Arc<Self>, checksum: u32) -> Step {
        Box::pin(async move { self.held.scatter(&self.incoming, checksum).await })
    }

    fn reclaimed(&self) -> Reclaimed {
        Box::pin(self.path.inboxes.staging.receive.clone().reclaimed(self.path.producer))
    }

    /// The write is still expected, so that a producer that says how it ended keeps its inbox.
    fn abandon(&self) {
        self.held.give_back();
        let (reclaimed, expected) = (self.reclaimed(), self.expected.clone());
        let shut_out = async move {
            reclaimed.await;
            expected.lock().take();
        };
        self.abandoned.set(AbortOnDropHandle::new(self.path.threads.handle.spawn(shut_out))).ok();
    }

    fn settle(&self) {
        self.is_settled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Recipient {
    fn drop(&mut self) {
        let expected = self.expected.lock().take();
        if *self.is_settled.get_mut() {
            expected.into_iter().for_each(ExpectedWrite::settle);
        }
    }
}

/// The producer's connections to an inbox.
///
/// UCX writes to an address in whatever process now has the inbox's port, and that may be a later
/// inbox, or a later sidecar. An inbox that is still open after connecting was the one reached, so
/// nothing is written until the consumer has vouched for that.
pub(super) struct Target {
    remote: Remote,
    is_vouched: AtomicBool,
}

type TargetCell = Arc<tokio::sync::OnceCell<Arc<Target>>>;

/// The producer's connections to one consumer's inboxes.
pub(super) struct Targets {
    /// By our device, and where the consumer's slots are. A new inbox replaces the last one there.
    known: Mutex<HashMap<(Device, u64), (SlotTable, TargetCell)>>,
    writes: Arc<Semaphore>,
}

impl Default for Targets {
    fn default() -> Self {
        Self { known: Mutex::default(), writes: Arc::new(Semaphore::new(MAX_WRITES)) }
    }
}

impl Targets {
    fn cell(&self, device: &Device, inbox: &SlotTable) -> TargetCell {
        let mut known = self.known.lock();
        let key = (device.clone(), inbox.base);
        let is_broken = |cell: &TargetCell| cell.get().is_some_and(|one| one.remote.has_failed());
        match known.get(&key) {
            Some((slots, cell)) if slots == inbox && !is_broken(cell) => return cell.clone(),
            None if known.len() >= MAX_TARGETS => known.clear(),
            _ => {}
        }
        let cell = TargetCell::default();
        known.insert(key, (inbox.clone(), cell.clone()));
        cell
    }

    /// Connects to an inbox, unless that has been done.
    pub async fn reach(
        &self,
        agent: &Agent,
        inbox: &SlotTable,
    ) -> Result<Arc<Target>, TransferError> {
        let connect = async || {
            let remote = agent.connect_to_inbox(inbox.clone(), Arc::new(self.turn().await)).await?;
            // Any other fabric could write behind the back of a closed inbox.
            if remote.fabric() != Fabric::Tcp {
                return Err(TransferError::Fatal(Reason::TransportError.because(format!(
                    "NIXL would write to the consumer over {}, though it reads over tcp; unset \
                     UCX_TLS there, or use --transport auto",
                    remote.fabric().as_str()
                ))));
            }
            Ok(Arc::new(Target { remote, is_vouched: AtomicBool::new(false) }))
        };
        self.cell(agent.device(), inbox).get_or_try_init(connect).await.cloned()
    }

    /// The semaphore is never closed, so this is never `None`.
    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.writes.clone().acquire_owned().await.ok()
    }
}

/// The producer's end of a fetch. If its write fails or is dropped, that may yet land, with whatever
/// our slot holds by then. The consumer is told only of a success.
pub(super) struct Writer {
    agent: Arc<Agent>,
    targets: Arc<Targets>,
    outgoing: Outgoing,
    inbox: SlotTable,
    slot: SlotId,
    target: OnceLock<Arc<Target>>,
    held: Held,
}

impl Writer {
    pub fn new(
        agent: Arc<Agent>,
        targets: Arc<Targets>,
        outgoing: Outgoing,
        (inbox, slot): (SlotTable, SlotId),
        held: Held,
    ) -> Self {
        Self { agent, targets, outgoing, inbox, slot, target: OnceLock::new(), held }
    }

    fn target(&self) -> Result<&Target, Failure> {
        let target = self.target.get().map(|target| &**target);
        target.ok_or_else(|| Reason::TransportError.because("a push has no connection"))
    }
}

impl PushSender for Writer {
    fn connect(self: Arc<Self>) -> Step<bool> {
        Box::pin(async move {
            let target = self.targets.reach(&self.agent, &self.inbox).await?;
            Ok(self.target.get_or_init(|| target).is_vouched.load(Ordering::Relaxed))
        })
    }

    fn gather(self: Arc<Self>) -> Step<Gathered> {
        Box::pin(async move {
            self.target()?.is_vouched.store(true, Ordering::Relaxed);
            self.held.gather(&self.outgoing.staging.on_host.send, &self.outgoing).await
        })
    }

    fn write(self: Arc<Self>) -> Step {
        Box::pin(async move {
            let (ours, bytes) = (self.held.get()?, self.outgoing.fetch.bytes());
            let write = async {
                let turn = Box::new(self.targets.turn().await);
                self.target()?.remote.transfer(self.slot, &ours, bytes, turn).await
            };
            ours.wait_for_peer(write).await.map_err(TransferError::Broken)?
        })
    }
}
