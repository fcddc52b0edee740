//! One producer and one consumer, with the shipped machines, planner and slot ledger.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvferry::{
    client::{Dense, Order},
    handoff::{
        self, Digest, EngineId, Identity, Key, LeaseId, Ledger, Offer, Policy, SidecarId, SlotId,
        Status, Ticket, TicketId, Timing, Waiters,
    },
    layout::{BlockId, Blocks, Layout, Plan, Tokens},
    memory::cuda::tiles::is_long,
    session::{
        Checksums, Envelope, FetchId, Greeting, Output, ReceiveStep, Roster, Scope, Secret, Source,
        Support, Timeouts, ToProducer, TransportInfo,
        consumer::{self, Consumer, Event, LoadId, LoadRequest, Peer, PeerAction},
        producer::{self, Producer, TransferId},
    },
    wire,
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    hardware::{Gpu, Hardware},
    route::{Route, gpu},
};

const LAYERS: u32 = 8;
const BLOCK_TOKENS: u32 = 16;
const PRODUCER: SidecarId = SidecarId(1);
const CONSUMER: SidecarId = SidecarId(2);
const STALL: Duration = Duration::from_secs(5);
const LEASE: Timing = Timing { ttl: Duration::from_secs(30), max_age: Duration::from_secs(600) };

/// One direction's slots.
struct Slots<K> {
    ledger: Ledger,
    waiting: Waiters<K>,
    held: BTreeMap<K, SlotId>,
}

impl<K: Copy + Ord> Slots<K> {
    fn new(ledger: Ledger) -> Self {
        Self { ledger, waiting: Waiters::default(), held: BTreeMap::new() }
    }

    fn grant(&mut self) -> Option<(K, SlotId)> {
        let (key, _, slot) = self.waiting.serve(&mut self.ledger)?;
        self.held.insert(key, slot);
        Some((key, slot))
    }

    /// Nothing fails in the model, so whoever ends has had its slot.
    fn give_back(&mut self, key: K) {
        self.held.remove(&key).into_iter().for_each(|slot| self.ledger.give_back(slot));
    }
}

pub type Happening = Box<dyn FnOnce(&mut World)>;
type Chunk = (Arc<Plan>, Range<u64>);

pub struct World {
    hardware: Hardware,
    chance: StdRng,
    epoch: Instant,
    now: f64,
    /// By nanosecond, and then in the order in which they were made.
    agenda: BTreeMap<(u64, u64), Happening>,
    made: u64,
    /// The moments at which either end has sent anything. What is sent at one goes in one packet.
    pub packets: u64,
    last_sent: [f64; 2],
    link_free: f64,
    route: Route,
    source: Arc<Source>,
    /// Of the largest load. Both pools have this layout, and shorter loads use the first blocks.
    blocks: Blocks,
    producer: Producer,
    consumer: Consumer,
    peer: Option<Peer>,
    /// The producer's, and the consumer's.
    pub gpus: [Gpu<Happening>; 2],
    send: Slots<TransferId>,
    receive: Slots<FetchId>,
    transfers: BTreeMap<TransferId, Chunk>,
    fetches: BTreeMap<FetchId, Chunk>,
    /// When each load began, and how long it took.
    loads: BTreeMap<LoadId, (f64, Option<f64>)>,
}

fn engine(name: &str) -> EngineId {
    EngineId::new(name).unwrap()
}

impl World {
    pub fn new(hardware: Hardware, route: Route, page: u64, most: u64, seed: u64) -> Self {
        let mut chance = StdRng::seed_from_u64(seed);
        let num_blocks = (most / page) as u32 / LAYERS;
        let dense = Dense {
            layers: LAYERS,
            heads: 1,
            block_tokens: BLOCK_TOKENS,
            cell_bytes: page as u32 / BLOCK_TOKENS,
            num_blocks,
            order: Order::Lbhnc,
            tp_size: 1,
        };
        let layout: Arc<Layout> = Arc::new(wire::layout(dense.describe(0, "raw")).unwrap());
        let mut ids: Vec<_> = (0..num_blocks).map(BlockId).collect();
        ids.shuffle(&mut chance);
        let tokens = Tokens(num_blocks * BLOCK_TOKENS);
        let blocks = Blocks::new(&layout, vec![ids], tokens, tokens).unwrap();

        let epoch = Instant::now();
        let config = producer::Config {
            sidecar: PRODUCER,
            lease: LEASE,
            timeouts: Timeouts::new(STALL),
            remembered: 4096,
        };
        let mut producer = Producer::new(config, epoch);
        producer.table(epoch).attach(engine("prefill"));
        let config = consumer::Config {
            sidecar: CONSUMER,
            address: None,
            lease: LEASE,
            timeouts: Timeouts::new(STALL),
            checksums: Checksums::Auto,
            transports: vec![TransportInfo { name: "modelled", scope: Scope::Devices }],
        };
        let source = Source {
            rank: 0,
            attachment: 1,
            identity: identity().id(),
            whole_identity: None,
            layout,
            encoded_layout: Bytes::new(),
            device: gpu(),
            support: Support::default(),
        };
        Self {
            gpus: [(); 2].map(|()| Gpu::new(&hardware, &mut chance)),
            hardware,
            chance,
            epoch,
            now: 0.0,
            agenda: BTreeMap::new(),
            made: 0,
            packets: 0,
            last_sent: [-1.0; 2],
            link_free: 0.0,
            route,
            source: Arc::new(source),
            blocks,
            producer,
            consumer: Consumer::new(config, epoch),
            peer: None,
            send: Slots::new(route.ledger()),
            receive: Slots::new(route.ledger()),
            transfers: BTreeMap::new(),
            fetches: BTreeMap::new(),
            loads: BTreeMap::new(),
        }
    }

    /// Offers a prompt of this size, and starts its load.
    pub fn load(&mut self, bytes: u64) -> LoadId {
        let id = LoadId(self.loads.len() as u64);
        let name = u128::from(id.0).to_le_bytes();
        let cell_bytes = self.source.layout.groups()[0].layers[0].parts[0].bytes;
        let num_tokens = Tokens((bytes / cell_bytes) as u32 / LAYERS);
        let key = Key { engine: engine("prefill"), id: TicketId(name) };
        let digest = Digest([0; 32]);
        let offer = Offer { key: key.clone(), rank: 0, digest, num_tokens, ready: num_tokens };
        let source = self.source.clone();
        self.drive_producer(|one, now| one.offer(now, LeaseId(id.0), offer, source, Bytes::new()));
        let request = LoadRequest {
            request_id: "request".into(),
            ticket: Ticket { key, sidecars: vec![("127.0.0.1:1".parse().unwrap(), 1)], num_tokens },
            digest,
            cached: Tokens(0),
            consumer: handoff::Consumer { engine: engine("decode"), rank: 0, num_ranks: 1 },
            policy: Policy::Fail,
            identity: identity(),
            layout: self.source.layout.clone(),
            device: gpu(),
            chain: None,
            shares_at: None,
            secret: Secret(name),
        };
        self.loads.insert(id, (self.now, None));
        self.drive_consumer(|consumer, now| consumer.load(now, id, request));
        id
    }

    /// Lets time pass with no load, unless it is that late already. Returns the time.
    pub fn rest_until(&mut self, time: f64) -> f64 {
        self.now = self.now.max(time);
        self.now
    }

    pub fn has_ended(&self, id: LoadId) -> bool {
        self.loads[&id].1.is_some()
    }

    /// Runs until a load has ended, and returns how long it took.
    pub fn wait_for(&mut self, id: LoadId) -> f64 {
        loop {
            if let Some(took) = self.loads[&id].1 {
                return took;
            }
            let ((time, _), happening) = self.agenda.pop_first().expect("a load hangs");
            self.now = self.now.max(time as f64 / 1e9);
            happening(self);
            // Something happens many times in each period of the timers, so they need no alarms.
            let now = self.instant();
            if self.consumer.deadline().is_some_and(|when| when <= now) {
                self.drive_consumer(Consumer::tick);
            }
            if self.peer.as_ref().and_then(Peer::deadline).is_some_and(|when| when <= now) {
                self.drive_peer(Peer::tick);
            }
            if self.producer.deadline().is_some_and(|when| when <= now) {
                self.drive_producer(Producer::tick);
            }
        }
    }

    fn instant(&self) -> Instant {
        self.epoch + Duration::from_secs_f64(self.now)
    }

    fn after(&mut self, delay: f64, happening: impl FnOnce(&mut World) + 'static) {
        self.made += 1;
        let time = ((self.now + delay) * 1e9).round() as u64;
        self.agenda.insert((time, self.made), Box::new(happening));
    }

    /// Sends a control message from the producer (0) or the consumer (1).
    fn send(&mut self, from: usize, arrival: impl FnOnce(&mut World) + 'static) {
        self.packets +=
            u64::from(std::mem::replace(&mut self.last_sent[from], self.now) < self.now);
        self.after(self.hardware.control_delay, arrival);
    }

    fn tell(&mut self, event: Event) {
        self.drive_peer(|peer, now| peer.handle(now, event));
    }

    fn drive_peer(&mut self, input: impl FnOnce(&Peer, Instant)) {
        let peer = self.peer.clone().unwrap();
        input(&peer, self.instant());
        while let Some(action) = peer.poll() {
            self.act_for_peer(action);
        }
        self.drive_consumer(|consumer, now| consumer.visit(now, peer.id));
    }

    fn drive_consumer(&mut self, input: impl FnOnce(&mut Consumer, Instant)) {
        let now = self.instant();
        input(&mut self.consumer, now);
        while let Some(action) = self.consumer.poll() {
            match action {
                consumer::Action::Drive(peer) => {
                    while let Some(action) = peer.poll() {
                        self.act_for_peer(action);
                    }
                    self.peer = Some(peer);
                }
                consumer::Action::Pad(id, _) => self.consumer.padded(now, id, Ok(())),
                consumer::Action::EndLoad(id, report) => {
                    assert_eq!(report.outcome.status, Status::Loaded, "{report:?}");
                    self.loads
                        .entry(id)
                        .and_modify(|(began, took)| *took = Some(self.now - *began));
                }
                consumer::Action::EndJob(..) | consumer::Action::Drop(_) => {}
            }
        }
        while let Some((id, slot)) = self.receive.grant() {
            self.after(0.0, move |world| match world.route {
                Route::Tcp => world.stream(id),
                _ => world.tell(Event::Stepped(id, Ok(Output::Reserved { slot, inbox: None }))),
            });
        }
    }

    fn act_for_peer(&mut self, action: PeerAction) {
        let round_trip = 2.0 * self.hardware.control_delay;
        match action {
            PeerAction::Dial(id, ..) => {
                let greeting = Greeting {
                    sidecar: PRODUCER,
                    checksums: Checksums::Auto,
                    addresses: Vec::new(),
                    roster: Roster(vec![self.source.clone()]),
                };
                self.after(2.0 * round_trip, move |world| {
                    world.tell(Event::Dialled(id, Ok(greeting)))
                });
            }
            PeerAction::Ping(id) => {
                self.after(round_trip, move |world| world.tell(Event::Pong(id)))
            }
            PeerAction::ConnectPath(id, _) => {
                let connected = Event::PathConnected(id, Ok(self.route.traits()));
                self.after(round_trip, |world| world.tell(connected));
            }
            PeerAction::Send(stream, envelope) => {
                self.send(1, move |world| world.serve(producer::StreamId(stream.0), envelope));
            }
            PeerAction::Begin(order) => {
                self.fetches.insert(order.fetch.id, (order.plan, order.fetch.range));
            }
            PeerAction::Run(id, ReceiveStep::Receive) if self.route == Route::Local => {
                self.scatter(id)
            }
            PeerAction::Run(id, ReceiveStep::Reserve | ReceiveStep::Receive) => {
                self.receive.waiting.push(PRODUCER, id)
            }
            PeerAction::Run(id, ReceiveStep::Read(_)) => {
                self.cross(id, move |world| world.done(id))
            }
            PeerAction::Run(id, ReceiveStep::Scatter { .. }) => self.scatter(id),
            PeerAction::Forget { fetch, .. } => {
                self.fetches.remove(&fetch);
                self.receive.give_back(fetch);
            }
            PeerAction::OpenStream(..) | PeerAction::CloseStream(_) | PeerAction::Notice(_) => {}
            other => panic!("nothing goes wrong in the model, yet the consumer does {other:?}"),
        }
    }

    fn serve(&mut self, stream: producer::StreamId, envelope: Envelope<ToProducer>) {
        self.drive_producer(|producer, now| match envelope.message {
            Some(ToProducer::Open(opening)) => {
                producer.open(now, stream, *opening, 0, Secret([0; 16]))
            }
            _ => producer.receive(now, stream, envelope),
        });
    }

    fn drive_producer(&mut self, input: impl FnOnce(&mut Producer, Instant)) {
        let now = self.instant();
        input(&mut self.producer, now);
        while let Some(action) = self.producer.poll() {
            match action {
                producer::Action::Send(stream, envelope) => {
                    let received = Event::Received(consumer::StreamId(stream.0), envelope);
                    self.send(0, |world| world.tell(received));
                }
                producer::Action::Begin(id, _, service) => {
                    self.transfers.insert(id, (service.grant.plan, service.fetch.range));
                }
                producer::Action::Run(id, _) => self.send.waiting.push(CONSUMER, id),
                producer::Action::Forget(id) => {
                    self.transfers.remove(&id);
                    self.send.give_back(id);
                }
                _ => {}
            }
        }
        while let Some((id, slot)) = self.send.grant() {
            self.gather(id, slot);
        }
    }

    /// Sends a range over the link, which serves them in order.
    fn cross(&mut self, id: FetchId, then: impl FnOnce(&mut World) + 'static) {
        let range = &self.fetches[&id].1;
        let time = (range.end - range.start) as f64 / self.hardware.link_rate;
        self.link_free = self.link_free.max(self.now) + time;
        self.after(self.link_free - self.now + self.hardware.read_delay, then);
    }

    /// The rest of a streamed fetch that has its slot. The producer's slots keep step with ours.
    fn stream(&mut self, id: FetchId) {
        self.send(1, move |world| {
            let send = move |world: &mut World| world.cross(id, move |world| world.scatter(id));
            world.copy(0, world.fetches[&id].clone(), Box::new(send))
        });
    }

    fn gather(&mut self, id: TransferId, slot: SlotId) {
        let report = move |world: &mut World| {
            let gathered = Ok(Output::Gathered { slot, checksum: 0 });
            world.drive_producer(|producer, now| producer.stepped(now, id, gathered));
        };
        self.copy(0, self.transfers[&id].clone(), Box::new(report));
    }

    fn scatter(&mut self, id: FetchId) {
        self.copy(1, self.fetches[&id].clone(), Box::new(move |world| world.done(id)));
    }

    fn done(&mut self, id: FetchId) {
        self.tell(Event::Stepped(id, Ok(Output::Done)));
    }

    /// A gather on the producer's GPU (0), or a scatter on the consumer's (1).
    fn copy(&mut self, at: usize, (plan, range): Chunk, then: Happening) {
        let Hardware { copy_rate, gpu_per_run, launch, host_per_run, .. } = self.hardware;
        let runs = plan.runs(&self.blocks, range.clone()).unwrap();
        let (bytes, count) = ((range.end - range.start) as f64, runs.len() as f64);
        let crosses = self.route.has_host_slots();
        let rate = if crosses { self.hardware.pcie_rate } else { self.hardware.dma_rate };
        let dma = move |world: &mut World, then: Happening| {
            let ends = world.gpus[at].dma(world.now, bytes / rate);
            world.after(ends - world.now, then);
        };
        let kernel = move |world: &mut World, then: Happening| {
            world.gpus[at].enqueue(then, bytes / copy_rate + count * gpu_per_run);
            world.await_turn(at);
        };
        let may_use_dma = self.route != Route::Local && (crosses || self.hardware.has_dma_within);
        let by_dma = may_use_dma && is_long(runs.iter());
        self.after(launch + count * host_per_run, move |world| match (by_dma, crosses, at) {
            (true, ..) => dma(world, then),
            (false, false, _) => kernel(world, then),
            (false, true, 0) => kernel(world, Box::new(move |world| dma(world, then))),
            (false, true, _) => dma(world, Box::new(move |world| kernel(world, then))),
        });
    }

    fn await_turn(&mut self, at: usize) {
        let Some(begins) = self.gpus[at].next_turn(&self.hardware, &mut self.chance, self.now)
        else {
            return;
        };
        self.after(begins - self.now, move |world| {
            let (done, time) = world.gpus[at].begin_turn(&world.hardware);
            world.after(time, move |world| {
                world.gpus[at].end_turn(world.now);
                world.await_turn(at);
                done.into_iter().for_each(|then| then(world));
            });
        });
    }
}

fn identity() -> Arc<Identity> {
    Arc::new(Identity::new("model".into(), BTreeMap::new()).unwrap())
}
