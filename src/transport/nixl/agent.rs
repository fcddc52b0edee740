//! One device's NIXL agent, as the async side sees it. All NIXL calls run on the agent's thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
};

use futures_util::future::try_join_all;
use tokio::{sync::oneshot, time::timeout};

use super::{
    backend::Setup,
    driver::{Command, Direction, Driver, Endpoint, NixlFailure, Target, Transfer},
    library::Library,
    opening::{self, Facts},
    scouts::Scouts,
    ucx_log::fabric_of,
};
use crate::{
    handoff::{Device, SidecarId, SlotId},
    layout::Run,
    memory::{DeviceStaging, Holder, Slot, Staging},
    session::{ConnectError, Fabric, SlotTable, TransferError},
    transport::{
        settings::NixlBackend,
        slots,
        timing::{GREETING_CHECK, START_TIME},
        unavailable::Unavailable,
    },
};

/// A transfer's address at the peer, its address here, and its bytes.
type Ends = (u64, usize, u64);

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
    on_host: Arc<Staging>,
    slots: SlotTable,
    facts: Facts,
    /// Only libfabric has them, since UCX connects without waiting.
    scouts: Option<Arc<Scouts>>,
    workers: u8,
    is_greeting: Arc<AtomicBool>,
    commands: Commands,
}

impl Agent {
    /// Starts an agent on these network devices, or with none on all, and registers slots with it
    /// for good. Blocks meanwhile.
    pub fn start(
        library: &Library,
        sidecar: SidecarId,
        staging: &Arc<DeviceStaging>,
        devices: Vec<String>,
    ) -> Result<Self, Unavailable> {
        let name = format!("kvferry-{:016x}-{}", sidecar.0, staging.device);
        let setup = Setup { name: name.clone(), devices, ..Setup::default() };
        let (queue, commands) = mpsc::channel();
        let (report, started) = mpsc::sync_channel(1);
        let is_greeting = Arc::new(AtomicBool::new(false));
        let run = {
            let (library, staging, flag) = (library.clone(), staging.clone(), is_greeting.clone());
            move || match opening::open(&library, setup, &staging) {
                Ok((backends, facts)) => {
                    let (send, workers) = (facts.staging.send.clone(), backends.workers);
                    let on_host = staging.on_host.clone();
                    let driver = Driver::new(backends, library, facts.gpu_ordinal, on_host, flag);
                    report.send(Ok((facts, workers))).ok();
                    driver.run(&commands, &send);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let driver = thread::Builder::new().name("nixl".into()).spawn(run);
        let driver = driver.map_err(Unavailable::call("start a thread"))?;
        let (facts, workers) =
            started.recv_timeout(START_TIME).map_err(|error| match error {
                mpsc::RecvTimeoutError::Timeout => Unavailable::Hung(START_TIME),
                mpsc::RecvTimeoutError::Disconnected => {
                    Unavailable::call("start")("its thread died")
                }
            })??;
        let count = facts.staging.send.slots();
        let scouts = match library.backend {
            NixlBackend::Ucx => None,
            NixlBackend::Libfabric => Some(Arc::new(Scouts::start(library, &name)?)),
        };
        let metadata = match &scouts {
            Some(scouts) => scouts.introduce(&facts.metadata),
            None => facts.metadata.clone(),
        };
        let slots = slots::table(&facts.staging, count, metadata, facts.gpu_ordinal);
        Ok(Self {
            library: library.clone(),
            device: staging.device.clone(),
            on_host: staging.on_host.clone(),
            slots: slots.map_err(Unavailable::call("find the slots"))?,
            facts,
            scouts,
            workers,
            is_greeting,
            commands: Commands { queue, driver: driver.thread().clone() },
        })
    }

    /// The slots that reads go from and to: the device's own, if the NIC can use those.
    pub fn staging(&self) -> &Arc<Staging> {
        &self.facts.staging
    }

    /// Why those are a GPU's host slots, if they are.
    pub fn no_gpudirect(&self) -> Option<&Unavailable> {
        self.facts.no_gpudirect.as_ref()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn library(&self) -> &Library {
        &self.library
    }

    /// The send slots.
    pub fn slots(&self) -> &SlotTable {
        &self.slots
    }

    /// Says that a send slot has been taken. While none is, the agent seldom looks for readers.
    pub fn expect_reads(&self) {
        self.commands.driver.unpark();
    }

    /// Such as `rc_mlx5/mlx5_0:1`, or `efa/libfabric`.
    pub fn interfaces(&self) -> &[String] {
        &self.facts.interfaces
    }

    pub fn fabrics(&self) -> impl Iterator<Item = Fabric> {
        self.interfaces().iter().map(|interface| fabric_of(interface))
    }

    /// Resolves once the agent's thread has come round, and never if it has died.
    pub async fn ping(&self) {
        let (reply, mut pong) = oneshot::channel();
        self.commands.send(Command::Ping(reply));
        // A wait for a peer's greeting has its own limit, and a restart would mend nothing.
        while !self.is_greeting.load(Ordering::Relaxed) {
            match timeout(GREETING_CHECK, &mut pong).await {
                Ok(Ok(())) => return,
                Ok(Err(_)) => std::future::pending().await,
                Err(_) => {}
            }
        }
    }

    /// Loads a peer agent's metadata, and learns which fabric would carry reads of its slots.
    pub async fn connect(&self, mut slots: SlotTable) -> Result<Remote, ConnectError> {
        let remote = async {
            if let Some(scouts) = &self.scouts {
                slots.metadata = scouts.try_peer(slots.metadata).await?;
            }
            self.reach(Target { slots, direction: Direction::Read }).await
        };
        remote.await.map_err(|error| match error {
            NixlFailure::NoEndpoint(_) | NixlFailure::NoAnswer => {
                ConnectError::Unreachable(error.to_string())
            }
            _ => ConnectError::Broken(error.into()),
        })
    }

    /// Returns once every connection to the inbox has been accepted. Nothing has been written.
    pub async fn connect_to_inbox(
        &self,
        slots: SlotTable,
        guard: Arc<dyn Send + Sync>,
    ) -> Result<Remote, TransferError> {
        let remote = self.reach(Target { slots, direction: Direction::Write }).await;
        let remote = remote.map_err(broken)?;
        let ours = self.on_host.memory().locate(&Run::contiguous(0, 0, 1))?;
        // An empty write sends nothing, and ends with a flush that waits for each connection.
        let ends = (remote.slots().base, ours, 0);
        let flush = |worker| remote.post(ends, Some(worker), Box::new(guard.clone()));
        try_join_all((0..self.workers).map(flush)).await?;
        Ok(remote)
    }

    async fn reach(&self, target: Target) -> Result<Remote, NixlFailure> {
        let (reply, endpoint) = oneshot::channel();
        let target = Arc::new(target);
        self.commands.send(Command::Connect(target.clone(), reply));
        // Made before the wait, so that giving up also makes the agent forget the peer.
        let mut remote = Remote {
            target,
            endpoint: Endpoint { fabric: Fabric::Unknown, number: 0 },
            workers: self.workers,
            commands: self.commands.clone(),
            failed: AtomicBool::new(false),
        };
        remote.endpoint = endpoint.await.unwrap_or(Err(NixlFailure::ThreadDied))?;
        Ok(remote)
    }
}

/// A peer's slots. The agent forgets the peer once this is dropped and its transfers have ended.
pub struct Remote {
    target: Arc<Target>,
    endpoint: Endpoint,
    workers: u8,
    commands: Commands,
    failed: AtomicBool,
}

impl Remote {
    pub fn fabric(&self) -> Fabric {
        self.endpoint.fabric
    }

    pub fn slots(&self) -> &SlotTable {
        &self.target.slots
    }

    /// Whether transfers to the peer are spread over more than one connection.
    pub fn has_several_connections(&self) -> bool {
        self.workers > 1
    }

    /// Whether its endpoint has broken. Connect again for a new one.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// Copies between a peer's slot and ours. If this fails or is dropped, the transfer may go on,
    /// and `guard` is kept until it cannot.
    pub async fn transfer(
        &self,
        theirs: SlotId,
        ours: &Slot,
        bytes: u64,
        guard: Box<dyn Send>,
    ) -> Result<(), TransferError> {
        self.post(self.ends(theirs, ours, bytes)?, None, guard).await
    }

    /// Reads one byte into our slot over each connection in turn.
    pub async fn try_each_connection(&self, ours: &Slot) -> Result<(), TransferError> {
        let ends = self.ends(SlotId(0), ours, 1)?;
        for worker in 0..self.workers {
            self.post(ends, Some(worker), Box::new(ours.begin_read())).await?;
        }
        Ok(())
    }

    fn ends(&self, theirs: SlotId, ours: &Slot, bytes: u64) -> Result<Ends, TransferError> {
        let theirs = slots::address(self.slots(), theirs, bytes)?;
        Ok((theirs, ours.memory().locate(&ours.run(bytes)?)?, bytes))
    }

    async fn post(
        &self,
        (theirs, ours, bytes): Ends,
        worker: Option<u8>,
        guard: Box<dyn Send>,
    ) -> Result<(), TransferError> {
        let (reply, ended) = oneshot::channel();
        let peer = self.target.clone();
        let endpoint = self.endpoint;
        let transfer = Transfer { peer, endpoint, worker, theirs, ours, bytes, guard, reply };
        self.commands.send(Command::Transfer(transfer));
        let result = ended.await.unwrap_or(Err(NixlFailure::ThreadDied));
        self.failed.fetch_or(result.is_err(), Ordering::Relaxed);
        result.map_err(broken)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.commands.send(Command::Forget(self.target.clone()));
    }
}

fn broken(error: NixlFailure) -> TransferError {
    TransferError::Broken(error.into())
}
