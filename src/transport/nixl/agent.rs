//! One device's NIXL agent, as the async side sees it. All NIXL calls run on the agent's thread.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout_at};

use super::{
    Library,
    reader::{Command, Read, Reader},
    ucx_log::fabric_of,
};
use crate::{
    handoff::{Failure, Reason, SidecarId, SlotId},
    layout::Run,
    memory::{Device, Holder, Slot, Staging},
    transport::Fabric,
};

/// What a peer needs to read an agent's send slots.
#[derive(Clone, Debug)]
pub struct Slots {
    pub metadata: Bytes,
    pub base: u64,
    pub slot_bytes: u64,
    pub count: u32,
    /// Set if the slots are on a GPU.
    pub gpu_ordinal: Option<u32>,
}

impl Slots {
    /// Where `bytes` bytes of a slot are. NIXL's own check lets an overflow through.
    pub(super) fn address(&self, slot: SlotId, bytes: u64) -> Option<u64> {
        self.base.checked_add(self.slot_bytes.checked_mul(self.count.into())?)?;
        let fits = slot.0 < self.count && bytes <= self.slot_bytes;
        fits.then(|| self.base + u64::from(slot.0) * self.slot_bytes)
    }
}

/// The way to the agent's thread. Its senders bound it: one read for each receive slot, and two
/// commands for each remote.
#[derive(Clone)]
struct Commands {
    queue: mpsc::Sender<Command>,
    reader: thread::Thread,
}

impl Commands {
    /// If the thread has died, the command's reply channel says so.
    fn send(&self, command: Command) {
        self.queue.send(command).ok();
        self.reader.unpark();
    }
}

pub struct Agent {
    device: Device,
    slots: Slots,
    interfaces: Vec<String>,
    commands: Commands,
}

impl Agent {
    /// Starts an agent and registers the staging with it, for good. Blocks meanwhile.
    pub fn start(library: &Library, sidecar: SidecarId, staging: &Staging) -> Result<Self, String> {
        let memory = staging.memory().clone();
        let device = memory.device().clone();
        let (slot_bytes, count) = (staging.send.slot_bytes(), staging.send.slots());
        let base = memory.locate(&Run::contiguous(0, 0, 1)).map_err(|e| e.message)? as u64;
        // NIXL refuses a restarted peer under its old name.
        let name = format!("kvferry-{:016x}-{device}", sidecar.0);
        let (queue, inbox) = mpsc::channel();
        let (report, started) = mpsc::sync_channel(1);
        let (library, send) = (library.clone(), staging.send.clone());
        let run = move || match Reader::new(&library, &name, memory) {
            Ok((reader, facts)) => {
                report.send(Ok(facts)).ok();
                reader.run(&inbox, &send);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let reader =
            thread::Builder::new().name("nixl".into()).spawn(run).map_err(|e| e.to_string())?;
        let commands = Commands { queue, reader: reader.thread().clone() };
        let facts = started.recv().map_err(|_| "the NIXL thread died while starting")??;
        let (metadata, gpu_ordinal) = (facts.metadata.into(), facts.gpu_ordinal);
        let slots = Slots { metadata, base, slot_bytes, count, gpu_ordinal };
        Ok(Self { device, slots, interfaces: facts.interfaces, commands })
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Says that a send slot has been taken. While none is, a GPU's agent seldom looks for readers.
    pub fn expect_reads(&self) {
        if self.device != Device::Host {
            self.commands.reader.unpark();
        }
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

    /// Loads a peer agent's metadata, and learns which fabric reaches it.
    pub async fn connect(&self, sidecar: SidecarId, slots: Slots) -> Result<Remote, Failure> {
        let (reply, fabric) = oneshot::channel();
        let slots = Arc::new(slots);
        self.commands.send(Command::Connect(slots.clone(), reply));
        // Made before the wait, so that giving up also makes the agent forget the peer.
        let mut remote = Remote {
            sidecar,
            slots,
            device: self.device.clone(),
            fabric: Fabric::Unknown,
            commands: self.commands.clone(),
            last_progress: Mutex::new(Instant::now()),
            failed: AtomicBool::new(false),
        };
        remote.fabric = fabric.await.unwrap_or_else(|_| Err(thread_died()))?;
        Ok(remote)
    }
}

/// A peer's send slots. The agent forgets the peer once this is dropped and its reads have ended.
pub struct Remote {
    sidecar: SidecarId,
    slots: Arc<Slots>,
    device: Device,
    fabric: Fabric,
    commands: Commands,
    last_progress: Mutex<Instant>,
    failed: AtomicBool,
}

impl Remote {
    pub fn sidecar(&self) -> SidecarId {
        self.sidecar
    }

    /// The device at our end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn fabric(&self) -> Fabric {
        self.fabric
    }

    pub fn slot_bytes(&self) -> u64 {
        self.slots.slot_bytes
    }

    /// Whether its endpoint has broken. Connect again for a new one.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// Reads a peer's slot into ours. If this fails or is dropped, the read may yet land, and keeps
    /// our slot quarantined until it cannot.
    pub(super) async fn read(
        &self,
        from: SlotId,
        to: &Slot,
        bytes: u64,
        stall: Duration,
    ) -> Result<(), Failure> {
        let source = (self.slots.address(from, bytes))
            .ok_or_else(|| Reason::TransportError.because("the peer named a slot that it lacks"))?;
        let target = to.memory().locate(&to.run(bytes)?)?;
        let (reply, ended) = oneshot::channel();
        let (peer, fabric, slot) = (self.slots.clone(), self.fabric, to.begin_read());
        self.commands.send(Command::Read(Read {
            peer,
            fabric,
            source,
            target,
            bytes,
            slot,
            reply,
        }));
        let (mut ended, mut since) = (pin!(ended), Instant::now());
        loop {
            if let Ok(result) = timeout_at((since + stall).into(), &mut ended).await {
                let result = result.unwrap_or_else(|_| Err(thread_died()));
                self.failed.fetch_or(result.is_err(), Ordering::Relaxed);
                *self.last_progress.lock() = Instant::now();
                return result;
            }
            // A read that queues behind others on a slow link is not stalled while they end.
            let latest = *self.last_progress.lock();
            if latest <= since {
                return Err(Reason::Stalled.because(format!("no NIXL read ended for {stall:?}")));
            }
            since = latest;
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.commands.send(Command::Forget(self.slots.clone()));
    }
}

fn thread_died() -> Failure {
    Reason::TransportError.because("the NIXL thread has died; restart the sidecar")
}
