//! One device's NIXL agent, as the async side sees it. All NIXL calls run on the agent's thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use super::{
    Inboxes, Library,
    driver::{Command, Direction, Driver, Endpoint, POSTING_WORKERS, Target, Transfer},
    pulse::Pulse,
    ucx_log::fabric_of,
};
use crate::{
    handoff::{Failure, Reason, SidecarId, SlotId},
    layout::Run,
    memory::{Device, Holder, Slot, Staging},
    transport::Fabric,
};

/// What a peer needs to reach an agent's slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    pub metadata: Bytes,
    pub base: u64,
    pub slot_bytes: u64,
    pub count: u32,
    /// Set if the slots are on a GPU.
    pub gpu_ordinal: Option<u32>,
}

impl Slots {
    /// The first `count` slots of a staging.
    pub(super) fn of(
        staging: &Staging,
        count: u32,
        metadata: Vec<u8>,
        gpu_ordinal: Option<u32>,
    ) -> Result<Self, String> {
        let base = staging.memory().locate(&Run::contiguous(0, 0, 1)).map_err(|e| e.message)?;
        let (metadata, slot_bytes) = (metadata.into(), staging.send.slot_bytes());
        Ok(Self { metadata, base: base as u64, slot_bytes, count, gpu_ordinal })
    }

    /// Where `bytes` bytes of a slot are. NIXL's own check lets an overflow through.
    fn address(&self, slot: SlotId, bytes: u64) -> Option<u64> {
        self.base.checked_add(self.slot_bytes.checked_mul(self.count.into())?)?;
        let fits = slot.0 < self.count && bytes <= self.slot_bytes;
        fits.then(|| self.base + u64::from(slot.0) * self.slot_bytes)
    }
}

/// The way to the agent's thread. Its senders bound it: one transfer for each slot, and two
/// commands for each remote.
#[derive(Clone)]
struct Commands {
    queue: mpsc::Sender<Command>,
    driver: thread::Thread,
}

impl Commands {
    /// If the thread has died, the command's reply channel says so.
    fn send(&self, command: Command) {
        self.queue.send(command).ok();
        self.driver.unpark();
    }
}

pub struct Agent {
    library: Library,
    device: Device,
    bounce: Arc<Staging>,
    slots: Slots,
    interfaces: Vec<String>,
    commands: Commands,
}

impl Agent {
    /// Starts an agent and registers both stagings with it, for good. Blocks meanwhile.
    pub fn start(
        library: &Library,
        sidecar: SidecarId,
        staging: &Staging,
        bounce: &Arc<Staging>,
    ) -> Result<Self, String> {
        let (memory, on_host) = (staging.memory().clone(), bounce.memory().clone());
        let device = memory.device().clone();
        // NIXL refuses a restarted peer under its old name.
        let name = format!("kvferry-{:016x}-{device}", sidecar.0);
        let (queue, commands) = mpsc::channel();
        let (report, started) = mpsc::sync_channel(1);
        let (its_library, send) = (library.clone(), staging.send.clone());
        let run = move || match Driver::new(&its_library, &name, &memory, &on_host) {
            Ok((driver, facts)) => {
                report.send(Ok(facts)).ok();
                driver.run(&commands, &send);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let driver =
            thread::Builder::new().name("nixl".into()).spawn(run).map_err(|e| e.to_string())?;
        let commands = Commands { queue, driver: driver.thread().clone() };
        let facts = started.recv().map_err(|_| "the NIXL thread died while starting")??;
        let slots = Slots::of(staging, staging.send.slots(), facts.metadata, facts.gpu_ordinal)?;
        let (library, bounce) = (library.clone(), bounce.clone());
        Ok(Self { library, device, bounce, slots, interfaces: facts.interfaces, commands })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// For one producer to write to. Nothing is opened until it is asked to.
    pub fn inboxes(&self) -> Inboxes {
        Inboxes::new(self.library.clone(), self.bounce.clone())
    }

    /// The send slots.
    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Says that a send slot has been taken. While none is, the agent seldom looks for readers.
    pub fn expect_reads(&self) {
        self.commands.driver.unpark();
    }

    /// UCX's interfaces, such as `rc_mlx5/mlx5_0:1`.
    pub fn interfaces(&self) -> &[String] {
        &self.interfaces
    }

    pub fn fabrics(&self) -> impl Iterator<Item = Fabric> {
        self.interfaces.iter().map(|interface| fabric_of(interface))
    }

    /// Resolves once the agent's thread has come round, and never if it has died.
    pub async fn ping(&self) {
        let (reply, pong) = oneshot::channel();
        self.commands.send(Command::Ping(reply));
        if pong.await.is_err() {
            std::future::pending().await
        }
    }

    /// Loads a peer agent's metadata, and learns which fabric would carry reads of its slots.
    pub async fn connect(&self, slots: Slots) -> Result<Remote, Failure> {
        self.reach(Target { slots, direction: Direction::Read }).await
    }

    /// Returns once every connection to the inbox has been accepted. Nothing has been written.
    pub(super) async fn connect_to_inbox(
        &self,
        slots: Slots,
        guard: Arc<dyn Send + Sync>,
        stall: Duration,
    ) -> Result<Remote, Failure> {
        let remote = self.reach(Target { slots, direction: Direction::Write }).await?;
        let ours = self.bounce.memory().locate(&Run::contiguous(0, 0, 1))?;
        // An empty write sends nothing, and ends with a flush that waits for each connection.
        let ends = (remote.slots().base, ours, 0);
        let flush = |worker| remote.post(ends, Some(worker), Box::new(guard.clone()), stall);
        try_join_all(POSTING_WORKERS.map(flush)).await?;
        Ok(remote)
    }

    async fn reach(&self, target: Target) -> Result<Remote, Failure> {
        let (reply, endpoint) = oneshot::channel();
        let target = Arc::new(target);
        self.commands.send(Command::Connect(target.clone(), reply));
        // Made before the wait, so that giving up also makes the agent forget the peer.
        let mut remote = Remote {
            target,
            endpoint: Endpoint { fabric: Fabric::Unknown, number: 0 },
            commands: self.commands.clone(),
            pulse: Pulse::new(),
            failed: AtomicBool::new(false),
        };
        remote.endpoint = endpoint.await.unwrap_or_else(|_| Err(thread_died()))?;
        Ok(remote)
    }
}

/// A peer's slots. The agent forgets the peer once this is dropped and its transfers have ended.
pub struct Remote {
    target: Arc<Target>,
    endpoint: Endpoint,
    commands: Commands,
    pulse: Pulse,
    failed: AtomicBool,
}

impl Remote {
    pub fn fabric(&self) -> Fabric {
        self.endpoint.fabric
    }

    pub fn slots(&self) -> &Slots {
        &self.target.slots
    }

    /// Whether its endpoint has broken. Connect again for a new one.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// Copies between a peer's slot and ours. If this fails or is dropped, the transfer may go on,
    /// and `guard` is kept until it cannot.
    pub(super) async fn transfer(
        &self,
        theirs: SlotId,
        ours: &Slot,
        bytes: u64,
        guard: Box<dyn Send>,
        stall: Duration,
    ) -> Result<(), Failure> {
        let theirs = (self.slots().address(theirs, bytes))
            .ok_or_else(|| Reason::TransportError.because("the peer named a slot that it lacks"))?;
        let ours = ours.memory().locate(&ours.run(bytes)?)?;
        self.post((theirs, ours, bytes), None, guard, stall).await
    }

    async fn post(
        &self,
        (theirs, ours, bytes): (u64, usize, u64),
        worker: Option<u8>,
        guard: Box<dyn Send>,
        stall: Duration,
    ) -> Result<(), Failure> {
        let (reply, ended) = oneshot::channel();
        let (peer, endpoint) = (self.target.clone(), self.endpoint);
        let transfer = Transfer { peer, endpoint, worker, theirs, ours, bytes, guard, reply };
        self.commands.send(Command::Transfer(transfer));
        let result = self.pulse.wait(stall, ended).await?.unwrap_or_else(|_| Err(thread_died()));
        self.failed.fetch_or(result.is_err(), Ordering::Relaxed);
        result
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.commands.send(Command::Forget(self.target.clone()));
    }
}

fn thread_died() -> Failure {
    Reason::TransportError.because("the NIXL thread has died; restart the sidecar")
}
