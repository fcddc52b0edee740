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
        self, Device, Digest, EngineId, Identity, Key, LeaseId, Ledger, Offer, Policy, SidecarId,
        SlotId, Status, Ticket, TicketId, Timing, Waiters,
    },
    layout::{BlockId, Blocks, Layout, Plan, Tokens},
    memory::Staging,
    session::{
        Checksums, Envelope, Fabric, FetchId, Greeting, Output, PathTraits, ReceiveStep, Roster,
        Scope, Secret, Source, Support, Timeouts, ToProducer, TransportInfo,
        consumer::{self, Consumer, Event, LoadId, LoadRequest, Peer, PeerAction},
        producer::{self, Producer, TransferId},
    },
    transport::pull_traits,
    wire,
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::hardware::{Gpu, Hardware};

const LAYERS: u32 = 8;
const BLOCK_TOKENS: u32 = 16;
const PRODUCER: SidecarId = SidecarId(1);
const CONSUMER: SidecarId = SidecarId(2);
const STALL: Duration = Duration::from_secs(5);
const LEASE: Timing = Timing { ttl: Duration::from_secs(30), max_age: Duration::from_secs(600) };

#[derive(Clone, Copy, PartialEq)]
pub enum Pipeline {
    Shipped,
    /// A fixed window of 24 slots, with the consumer's slot taken first.
    Fixed,
}

/// A copy on a GPU.
#[derive(Clone, Copy)]
enum Work {
    Gather(TransferId, SlotId),
    Scatter(FetchId),
}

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

type Happening = Box<dyn FnOnce(&mut World)>;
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
    traits: PathTraits,
    source: Arc<Source>,
    /// Of the largest load. Both pools have this layout, and shorter loads use the first blocks.
    blocks: Blocks,
    producer: Producer,
    consumer: Consumer,
    peer: Option<Peer>,
    /// The producer's, and the consumer's.
    gpus: [Gpu<Work>; 2],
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

fn gpu() -> Device {
    "GPU-00000000-0000-0000-0000-000000000000".parse().unwrap()
}

impl World {
    pub fn new(hardware: Hardware, pipeline: Pipeline, page: u64, most: u64, seed: u64) -> Self {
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

        let (chunk, slots) = Staging::cut(parse_size::parse_size(Staging::DEFAULT_SIZE).unwrap());
        let is_shipped = pipeline == Pipeline::Shipped;
        let ledger = || match is_shipped {
            true => Ledger::for_gpu((0..slots).map(SlotId)),
            false => Ledger::new((0..slots).map(SlotId)),
        };
        let mut traits = pull_traits(Fabric::Rdma, [&gpu(); 2], chunk, ledger().share());
        if !is_shipped {
            traits = PathTraits { depth: 24..=24, stages_first: false, ..traits };
        }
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
            traits,
            source: Arc::new(source),
            blocks,
            producer,
            consumer: Consumer::new(config, epoch),
            peer: None,
            send: Slots::new(ledger()),
            receive: Slots::new(ledger()),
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
            let reserved = Event::Stepped(id, Ok(Output::Reserved { slot, inbox: None }));
            self.after(0.0, |world| world.tell(reserved));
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
                let connected = Event::PathConnected(id, Ok(self.traits.clone()));
                self.after(round_trip, |world| world.tell(connected));
            }
            PeerAction::Send(stream, envelope) => {
                self.send(1, move |world| world.serve(producer::StreamId(stream.0), envelope));
            }
            PeerAction::Begin(order) => {
                self.fetches.insert(order.fetch.id, (order.plan, order.fetch.range));
            }
            PeerAction::Run(id, ReceiveStep::Reserve) => self.receive.waiting.push(PRODUCER, id),
            PeerAction::Run(id, ReceiveStep::Read(_)) => {
                let range = &self.fetches[&id].1;
                let time = (range.end - range.start) as f64 / self.hardware.link_rate;
                self.link_free = self.link_free.max(self.now) + time;
                let delay = self.link_free - self.now + self.hardware.read_delay;
                self.after(delay, move |world| world.tell(Event::Stepped(id, Ok(Output::Done))));
            }
            PeerAction::Run(id, ReceiveStep::Scatter { .. }) => {
                self.copy(1, Work::Scatter(id), self.fetches[&id].clone());
            }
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
            self.copy(0, Work::Gather(id, slot), self.transfers[&id].clone());
        }
    }

    fn copy(&mut self, at: usize, work: Work, (plan, range): Chunk) {
        let Hardware { copy_rate, gpu_per_run, launch, host_per_run, .. } = self.hardware;
        let runs = plan.runs(&self.blocks, range.clone()).unwrap().len() as f64;
        let time = (range.end - range.start) as f64 / copy_rate + runs * gpu_per_run;
        self.after(launch + runs * host_per_run, move |world| {
            world.gpus[at].enqueue(work, time);
            world.await_turn(at);
        });
    }

    fn await_turn(&mut self, at: usize) {
        let Some(begins) = self.gpus[at].next_turn(&self.hardware, &mut self.chance, self.now)
        else {
            return;
        };
        self.after(begins - self.now, move |world| {
            let (done, time) = world.gpus[at].begin_turn();
            world.after(time, move |world| {
                world.gpus[at].end_turn(world.now);
                world.await_turn(at);
                done.into_iter().for_each(|work| world.copied(work));
            });
        });
    }

    fn copied(&mut self, work: Work) {
        match work {
            Work::Gather(id, slot) => {
                let gathered = Ok(Output::Gathered { slot, checksum: 0 });
                self.drive_producer(|producer, now| producer.stepped(now, id, gathered));
            }
            Work::Scatter(id) => self.tell(Event::Stepped(id, Ok(Output::Done))),
        }
    }
}

fn identity() -> Arc<Identity> {
    Arc::new(Identity::new("model".into(), BTreeMap::new()).unwrap())
}
