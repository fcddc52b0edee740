//! A whole sidecar, as its doors in `api` see it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::Stream;
use tokio::{net::TcpStream, runtime::Handle, sync::mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{
    fleet, gauges,
    keeping::{self, HandingOn},
    metrics::METRICS,
    producer::{Caller, Inbound},
    rank::{AttachError, Attachment, Brought, Outbox, Ranks},
    services::Services,
    settings::Settings,
    survey::{self, Survey},
    watchdog::Watchdog,
};
use crate::{
    cache::{Bequest, Settlement, Taken},
    events::Relays,
    handoff::{Address, Device, Digest, EngineId, Failure, Release, Ticket},
    reuse::{Engines, Match, Query},
    session::{Envelope, Greeting, Reply, Request, SlotTable, ToConsumer, TransferError},
    transport::{AgentView, Description, StartError, StreamServer, Transport, Unavailable},
    wire::{self, pb},
};

pub struct Node {
    services: Arc<Services>,
    ranks: Arc<Ranks>,
    handing_on: Arc<HandingOn>,
    watchdog: Watchdog,
}

impl Node {
    /// Starts the transports and allocates the host's staging, which blocks. The `control` runtime
    /// runs the protocol, and the threads of `data` move bytes.
    pub fn new(settings: Settings, control: Handle, data: Handle) -> Result<Arc<Self>, StartError> {
        Self::with_transport(settings, control, data, None)
    }

    /// The same, with one more transport, which is preferred between sidecars.
    pub fn with_transport(
        settings: Settings,
        control: Handle,
        data: Handle,
        preferred: Option<Arc<dyn Transport>>,
    ) -> Result<Arc<Self>, StartError> {
        let watchdog = Watchdog::new(settings.stall());
        let services = Arc::new(Services::new(settings, control, data, preferred)?);
        Ok(Arc::new(Self { services, ranks: Arc::default(), handing_on: Arc::default(), watchdog }))
    }

    /// Runs the timers, for ever.
    pub async fn run(&self) {
        let producer = self.services.clone();
        let consumer = self.services.clone();
        let lookups = self.services.clone();
        let fleet = self.services.clone();
        let timers = [
            tokio::spawn(async move { fleet::follow(&fleet).await }),
            tokio::spawn(async move { producer.producer.run().await }),
            tokio::spawn(async move { consumer.consumer.run().await }),
            tokio::spawn(async move { lookups.lookups.run().await }),
        ];
        futures_util::future::join_all(timers.map(AbortOnDropHandle::new)).await;
    }

    /// Probes the threads in turn, for ever. Run it on a thread that does no other work.
    pub async fn watch(&self) {
        self.watchdog.run(&self.services).await;
    }

    /// What is wedged, if anything is.
    pub fn wedged(&self) -> Option<String> {
        self.watchdog.wedged()
    }

    pub fn settings(&self) -> &Settings {
        &self.services.wiring().settings
    }

    pub fn relays(&self) -> &Arc<Relays> {
        &self.services.relays
    }

    pub fn describe_transports(&self) -> Description {
        self.services.transports.describe()
    }

    /// Opens a device for `doctor`, which blocks.
    pub fn probe(&self, device: &Device) -> Result<Result<AgentView, Unavailable>, StartError> {
        self.services.transports.probe(device)
    }

    pub fn is_ready(&self) -> bool {
        self.services.is_ready()
    }

    /// Begins to drain once offers have paused for `grace`. Returns how many leases, loads and
    /// requests are then left, and one more until the cache has been handed on.
    pub async fn drain(&self, grace: Duration) -> usize {
        self.services.drain.begin_after(grace).await;
        self.handing_on.start(&self.services);
        let work = self.ranks.work() + self.ranks.requests_left();
        work + usize::from(!self.handing_on.is_done(&self.services))
    }

    /// Refuses new leases from now on, and returns once no lease or load is left, and the cache has
    /// been handed on.
    pub async fn drain_to_exit(&self) {
        self.services.drain.begin_to_exit();
        let loans = || self.services.cache.as_ref().map_or(0, |cache| cache.loans());
        while self.ranks.work() > 0 || !self.handing_on.is_done(&self.services) || loans() > 0 {
            self.handing_on.start(&self.services);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn clear_cache(&self) -> pb::Cleared {
        self.services.clear_cache(None)
    }

    pub async fn attach(
        &self,
        request: pb::Attach,
        brought: Brought,
        outbox: Outbox,
    ) -> Result<Attachment, AttachError> {
        if self.ranks.is_empty() {
            self.services.drain.end_for_new_engine();
        }
        let services = self.services.clone();
        Attachment::new(services, self.ranks.clone(), request, brought, outbox).await
    }

    /// A lookup by a process that is no rank, in the name of its engine's first rank here.
    pub async fn lookup(&self, request: pb::Lookup) -> pb::Found {
        let engine = EngineId::new(&request.engine_id);
        let shelves = engine.map(|engine| self.services.shelves.of(&engine)).unwrap_or_default();
        self.services.lookups.answer(shelves.first().map(|shelf| &**shelf), request).await
    }

    /// An operator's release, which ends the ticket's running loads too.
    pub async fn release(&self, ticket: &Ticket, digest: Option<Digest>) -> Result<(), Failure> {
        self.services.consumer.release_once(ticket, Release::Ticket(digest)).await
    }

    pub async fn survey(&self, address: &Address) -> Result<Survey, Failure> {
        survey::run(self.services.wiring(), address).await
    }

    /// Starts serving one stream of a session, and returns what is said on it.
    pub fn serve_session(
        &self,
        inbound: impl Stream<Item = Inbound> + Send + 'static,
        caller: Caller,
    ) -> mpsc::Receiver<Envelope<ToConsumer>> {
        self.services.producer.serve(inbound, caller)
    }

    pub fn serve_request(&self, request: Request) -> Reply {
        self.services.producer.request(request)
    }

    /// The engines of a sidecar that drains share nothing, so that no new fetch holds up their end.
    /// What it keeps is on offer until peers have it and only its exit is left.
    pub async fn serve_query(&self, mut query: Query) -> Match {
        if !self.is_ready() {
            query.engines = Engines::Named(Vec::new());
        }
        let mut answer = self.services.producer.query(query).await;
        if self.services.drain.is_exiting() && self.handing_on.is_done(&self.services) {
            answer.holdings.clear();
        }
        answer
    }

    pub async fn serve_bequest(&self, bequest: Bequest) -> Taken {
        keeping::take_bequest(&self.services, bequest).await
    }

    pub async fn serve_settlement(&self, settlement: Settlement) -> Taken {
        keeping::take_settlement(&self.services, settlement).await
    }

    /// With an `engine`, the answer describes its ranks.
    pub fn serve_hello(&self, engine: Option<EngineId>) -> pb::HelloReply {
        let support = self.services.transports.support(&Device::Host);
        let roster = engine.map(|engine| self.ranks.roster(&engine)).unwrap_or_default();
        let greeting = Greeting { roster, ..self.services.wiring().own_greeting.clone() };
        wire::hello(&greeting, support, self.is_ready())
    }

    /// Connects to a consumer's inbox. A failure is left for the first push to meet and to name.
    pub async fn serve_introduction(&self, device: &Device, inbox: &SlotTable, caller: &Caller) {
        let server = self.services.transports.slot_server(false);
        let reach = server.reach_inbox(device, inbox, &caller.state);
        tokio::time::timeout(self.settings().stall(), reach).await.ok();
    }

    pub fn serve_slots(&self, device: &Device, is_mapped: bool) -> Result<SlotTable, Failure> {
        self.services.transports.slot_server(is_mapped).slots(device)
    }

    /// The server whose own connections begin with this byte.
    pub fn stream_server(&self, first_byte: u8) -> Option<Arc<dyn StreamServer>> {
        self.services.transports.stream_server(first_byte)
    }

    /// Serves a transport's own connection until it closes or breaks.
    pub async fn serve_data(
        &self,
        server: Arc<dyn StreamServer>,
        socket: TcpStream,
    ) -> Result<(), TransferError> {
        let result = server.accept(socket, self.services.producer.clone()).await;
        if matches!(result, Err(TransferError::Damaged)) {
            METRICS.damaged();
        }
        result
    }

    pub fn describe_ranks(&self) -> pb::RankList {
        self.ranks.describe()
    }

    pub fn status(&self) -> pb::SidecarStatus {
        let services = &self.services;
        let counts = services.transports.stagings().into_iter().map(|staging| staging.counts());
        let (in_use, quarantined) = counts.fold((0, 0), |sum, n| (sum.0 + n.0, sum.1 + n.1));
        let (recent, slow) = services.history.status();
        pb::SidecarStatus {
            ready: self.is_ready(),
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.settings().advertise.to_string(),
            ranks: self.ranks.status(&services.shelves),
            leases: services.producer.status(),
            loads: services.consumer.load_status(),
            holds: self.ranks.holds() as u32,
            slots_in_use: in_use as u32,
            slots_quarantined: quarantined as u32,
            relays: services.relays.status().into_iter().map(Into::into).collect(),
            bypasses: services.bypasses.load(Ordering::Relaxed),
            peers: services.consumer.peer_status(),
            cache: Some(services.cache.as_ref().map(|cache| cache.status()).unwrap_or_default()),
            reuse_from: fleet::status(services),
            recent,
            slow,
            ..self.describe_transports().into()
        }
    }

    /// Every metric, as OpenMetrics text. It takes the node's locks.
    pub fn metrics(&self) -> String {
        let stagings = self.services.transports.stagings();
        let slots = stagings.iter().map(|one| one.send.slots() + one.receive.slots()).sum();
        let status = self.status();
        METRICS.catch_up(&status.relays);
        let shared_blocks = self.services.shelves.live_blocks();
        METRICS.encode(&gauges::of(&status, slots, shared_blocks, self.wedged().is_none()))
    }
}
