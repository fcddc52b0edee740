//! The async driver: it runs the state machines of `handoff` against ranks, peers and the clock.

mod errands;
mod load;
mod metrics;
mod peers;
mod producer;
mod rank;
mod route;
mod serving;
mod session;
mod settings;
mod stations;
mod survey;
mod watchdog;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

pub use metrics::{METRICS, Refusal};
use parking_lot::Mutex;
pub use rank::{AttachError, Attachment, Outbox, outbox};
pub use settings::{AllowList, Mode, Settings};
use tokio::{runtime::Handle, sync::Notify};

use self::{peers::Peers, producer::Producer, rank::Rank, stations::Stations};
use crate::{
    events::Relays,
    handoff::{EngineId, SidecarId},
    memory::Device,
    transport::DataThreads,
    wire::pb,
};

/// The characters of a request id that logs and `status` show.
const SHOWN_ID_CHARS: usize = 128;

pub struct Node {
    id: SidecarId,
    settings: Settings,
    threads: DataThreads,
    stations: Stations,
    producer: Producer,
    peers: Peers,
    ranks: Mutex<BTreeMap<(EngineId, u32), Arc<Rank>>>,
    rank_left: Notify,
    draining: AtomicBool,
    pub relays: Arc<Relays>,
    bypasses: AtomicU64,
    awaited: watchdog::Awaited,
}

impl Node {
    /// Loads NIXL and allocates the host's staging, which blocks. `data` is the runtime whose
    /// threads move bytes.
    pub fn new(settings: Settings, data: Handle) -> Result<Arc<Self>, String> {
        let id = SidecarId(rand::random());
        Ok(Arc::new(Self {
            id,
            threads: DataThreads { handle: data, stall: settings.stall },
            stations: Stations::new(id, &settings)?,
            producer: Producer::new(settings.lease),
            peers: Peers::new(&settings),
            ranks: Mutex::default(),
            rank_left: Notify::new(),
            draining: AtomicBool::new(false),
            relays: Arc::default(),
            bypasses: AtomicU64::new(0),
            awaited: watchdog::Awaited::default(),
            settings,
        }))
    }

    /// Runs the timers, for ever.
    pub async fn run(&self) {
        tokio::join!(self.producer.run_timers(), self.peers.sweep());
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn data_threads(&self) -> &Handle {
        &self.threads.handle
    }

    pub fn is_ready(&self) -> bool {
        !self.draining.load(Ordering::Relaxed)
    }

    /// Refuses new leases from now on, and returns once no lease or load is left.
    pub async fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
        while self.ranks.lock().values().any(|rank| rank.is_busy()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn status(&self) -> pb::SidecarStatus {
        let ranks: Vec<_> = self.ranks.lock().values().cloned().collect();
        let (in_use, quarantined) = self.stations.slot_counts();
        let host = self.stations.get(&Device::Host);
        let no_nixl = host.and_then(|station| station.agent.as_ref().err().cloned());
        pb::SidecarStatus {
            ready: self.is_ready(),
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.settings.advertise.to_string(),
            transport: self.settings.mode.to_string(),
            nixl: no_nixl.unwrap_or_else(|| "available".into()),
            ranks: ranks.iter().map(|rank| rank.status()).collect(),
            leases: self.producer.status(),
            loads: ranks.iter().flat_map(|rank| rank.load_status()).collect(),
            holds: ranks.iter().map(|rank| rank.holds() as u32).sum(),
            slots_in_use: in_use as u32,
            slots_quarantined: quarantined as u32,
            relays: self.relays.status().into_iter().map(Into::into).collect(),
            bypasses: self.bypasses.load(Ordering::Relaxed),
        }
    }
}
