//! The parts of a sidecar that its ranks use.

use std::sync::{Arc, atomic::AtomicU64};

use tokio::runtime::Handle;

use super::{
    cache::Cache, consumer::ConsumerDriver, drain::Drain, history::History, holders::Holders,
    links::Wiring, lookup::LookupDriver, producer::ProducerDriver, settings::Settings,
    shelves::Shelves,
};
use crate::{
    events::Relays,
    handoff::{Device, IdentityId, SidecarId},
    memory::Traffic,
    reuse::{Lookups, Own, Timing},
    session::{Greeting, Roster},
    transport::{DataThreads, StartError, Transport, Transports},
    wire::{self, pb},
};

pub(super) struct Services {
    pub transports: Arc<Transports>,
    pub producer: Arc<ProducerDriver>,
    pub consumer: Arc<ConsumerDriver>,
    pub lookups: LookupDriver,
    pub shelves: Arc<Shelves>,
    pub cache: Option<Arc<Cache>>,
    pub handoffs: Arc<Traffic>,
    pub relays: Arc<Relays>,
    pub drain: Drain,
    pub history: History,
    pub bypasses: AtomicU64,
}

impl Services {
    pub fn new(
        settings: Settings,
        control: Handle,
        data: Handle,
        preferred: Option<Arc<dyn Transport>>,
    ) -> Result<Self, StartError> {
        let sidecar = SidecarId(rand::random());
        let transports = Arc::new(Transports::new(
            sidecar,
            settings.transports.clone(),
            &settings.dialler,
            &DataThreads { handle: data.clone(), stall: settings.stall() },
            wire::REQUEST_CODEC,
            preferred,
        )?);
        let shelves = Arc::new(Shelves::default());
        let relays = Arc::<Relays>::default();
        let open_cache = || {
            let (staging, support) =
                (transports.open(&Device::Host)?, transports.support(&Device::Host));
            let cache = Cache::new(settings.cache_bytes, staging, support, relays.clone());
            cache.map(Arc::new).map_err(|why| StartError::Cache(why.to_string()))
        };
        let cache = (settings.cache_bytes > 0).then(open_cache).transpose()?;
        let own = Own { sidecar, address: settings.advertise.clone(), has_cache: cache.is_some() };
        let timing = Timing::new(settings.lookup_timeout);
        let asks_neighbours = settings.shares_widely();
        let producer = Arc::new(ProducerDriver::new(
            sidecar,
            &settings,
            transports.clone(),
            Holders { sidecar, shelves: shelves.clone(), cache: cache.clone() },
            control.clone(),
        ));
        let history = History::new(settings.slow_load);
        let own_greeting = Greeting {
            sidecar,
            checksums: settings.checksums,
            addresses: settings.addresses().cloned().collect(),
            roster: Roster::default(),
        };
        let consumer = Arc::new(ConsumerDriver::new(Wiring {
            settings,
            own_greeting,
            producer: producer.clone(),
            transports: transports.clone(),
            control: control.clone(),
            data,
        }));
        let lookups = LookupDriver::new(
            Lookups::new(timing, own),
            consumer.clone(),
            shelves.clone(),
            asks_neighbours,
            control,
        );
        Ok(Self {
            transports,
            producer,
            consumer,
            lookups,
            shelves,
            cache,
            handoffs: Arc::default(),
            relays,
            drain: Drain::default(),
            history,
            bypasses: AtomicU64::new(0),
        })
    }

    pub fn wiring(&self) -> &Wiring {
        &self.consumer.wiring
    }

    /// Empties the cache of one identity, or of all, and ends the fetches that were reading that.
    pub fn clear_cache(&self, identity: Option<IdentityId>) -> pb::Cleared {
        let cleared = self.cache.as_ref().map(|cache| cache.clear(identity)).unwrap_or_default();
        self.producer.withdraw_kept(identity);
        if cleared.blocks > 0 {
            let identity = identity.map(tracing::field::display);
            tracing::info!(identity, blocks = cleared.blocks, "cleared the cache");
        }
        cleared
    }

    pub fn is_ready(&self) -> bool {
        !self.drain.has_begun()
    }
}
