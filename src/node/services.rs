//! The parts of a sidecar that its ranks use.

use std::sync::{Arc, atomic::AtomicU64};

use tokio::runtime::Handle;

use super::{
    consumer::ConsumerDriver, drain::Drain, history::History, links::Wiring, lookup::LookupDriver,
    producer::ProducerDriver, settings::Settings, shelves::Shelves,
};
use crate::{
    events::Relays,
    handoff::SidecarId,
    reuse::Timing,
    session::{Greeting, Roster},
    transport::{DataThreads, StartError, Transport, Transports},
    wire,
};

pub(super) struct Services {
    pub transports: Arc<Transports>,
    pub producer: Arc<ProducerDriver>,
    pub consumer: Arc<ConsumerDriver>,
    pub lookups: LookupDriver,
    pub shelves: Arc<Shelves>,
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
        let timing = Timing::new(settings.lookup_timeout);
        let producer = Arc::new(ProducerDriver::new(
            sidecar,
            &settings,
            transports.clone(),
            shelves.clone(),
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
        let lookups = LookupDriver::new(timing, consumer.clone(), shelves.clone(), control);
        Ok(Self {
            transports,
            producer,
            consumer,
            lookups,
            shelves,
            relays: Arc::default(),
            drain: Drain::default(),
            history,
            bypasses: AtomicU64::new(0),
        })
    }

    pub fn wiring(&self) -> &Wiring {
        &self.consumer.wiring
    }

    pub fn is_ready(&self) -> bool {
        !self.drain.has_begun()
    }
}
