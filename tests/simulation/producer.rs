//! A producer's sidecar and its ranks, around the shipped machine.
//!
//! The sidecar has a second guard on a lease's pages, the loan. Here a gather of an ended lease is a
//! failure of the test instead, so that the loan cannot hide a fault of the machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvferry::{
    handoff::{
        Cause, Device, EngineId, Failure, Identity, LeaseId, Offer, Open, Release, SidecarId,
        TicketId, Timing,
    },
    layout::Tokens,
    session::{
        Checksums, Envelope, Greeting, Reply, Request, Roster, Secret, Source, Support, ToConsumer,
        ToProducer,
        producer::{self, Action, Config, Grant, StreamId, TransferId},
    },
};

use crate::{
    cache::Cache,
    clock::{Clock, TTL, timeouts},
    net::{self, Break, LinkId},
    pool::{Pool, Prompt},
    reuse::{Loan, Shelf},
    slots::Slots,
    transports::Sending,
    world::World,
};

struct Lease {
    rank: u32,
    prompt: Prompt,
    ids: Vec<u32>,
    ready: u32,
}

/// What has happened to a ticket here, recorded apart from the machine.
#[derive(Default)]
struct History {
    grown: u64,
    /// The last event that must have renewed it, and the last that may have.
    surely_renewed: u64,
    maybe_renewed: u64,
    /// The session that each consumer rank was accepted in.
    accepted: BTreeMap<(EngineId, u32), Secret>,
    done: BTreeSet<u32>,
    wanted: u32,
}

pub struct Producer {
    pub id: SidecarId,
    pub machine: producer::Producer,
    pub greeting: Greeting,
    /// Until this time its port refuses.
    pub up_from: u64,
    pub pools: BTreeMap<u32, Pool>,
    pub sources: BTreeMap<u32, Arc<Source>>,
    pub shelves: BTreeMap<u32, Shelf>,
    pub loans: BTreeMap<LeaseId, Loan>,
    pub cache: Cache,
    pub slots: Slots<TransferId>,
    pub transfers: BTreeMap<TransferId, Sending>,
    /// The inboxes that their consumers have vouched for.
    pub vouched: BTreeSet<u64>,
    max_age: u64,
    leases: BTreeMap<LeaseId, Lease>,
    /// Each with whether it is a fetch's.
    streams: BTreeMap<StreamId, (LinkId, Open, bool)>,
    histories: BTreeMap<TicketId, History>,
    alarms: BTreeSet<u64>,
}

/// What stays the same when a producer's sidecar restarts.
#[derive(Clone, Copy)]
pub struct Setup {
    pub cache_bytes: Option<u64>,
    pub addresses: usize,
    /// Whether pulls go as they do into a GPU's slots.
    pub stages_first: bool,
    pub max_age: u64,
}

pub fn timing(max_age: u64) -> Timing {
    Timing { ttl: Duration::from_millis(TTL), max_age: Duration::from_millis(max_age) }
}

pub fn engine() -> EngineId {
    Prompt { ticket: 0, text: 0, tokens: 0 }.key().engine
}

pub fn identity() -> Arc<Identity> {
    Arc::new(Identity::new("model".into(), BTreeMap::new()).unwrap())
}

fn attach(clock: &mut Clock, rank: u32, pool: &Pool) -> Arc<Source> {
    Arc::new(Source {
        rank,
        attachment: clock.draw(1..u64::MAX),
        identity: identity().id(),
        whole_identity: Some(identity()),
        layout: pool.layout.clone(),
        encoded_layout: Bytes::new(),
        device: Device::Host,
        support: Support::default(),
    })
}

impl Producer {
    pub fn new(clock: &mut Clock, index: usize, pools: BTreeMap<u32, Pool>, setup: Setup) -> Self {
        let id = SidecarId(clock.draw(0..u64::MAX));
        let now = clock.instant(clock.now);
        let config = Config {
            sidecar: id,
            lease: timing(setup.max_age),
            timeouts: timeouts(),
            remembered: 256,
        };
        let mut machine = producer::Producer::new(config, now);
        pools.keys().for_each(|_| machine.table(now).attach(engine()));
        let greeting = Greeting {
            sidecar: id,
            checksums: Checksums::Auto,
            addresses: (0..setup.addresses).map(|number| net::address(index, number)).collect(),
            roster: Roster::default(),
        };
        Self {
            id,
            machine,
            greeting,
            up_from: 0,
            sources: pools.iter().map(|(rank, pool)| (*rank, attach(clock, *rank, pool))).collect(),
            shelves: pools.iter().map(|(rank, pool)| (*rank, Shelf::new(pool))).collect(),
            loans: BTreeMap::new(),
            cache: Cache::new(setup.cache_bytes.unwrap_or(0), clock.instant(0)),
            pools,
            slots: Slots::new(clock.draw(2..9) as u32),
            transfers: BTreeMap::new(),
            vouched: BTreeSet::new(),
            max_age: setup.max_age,
            leases: BTreeMap::new(),
            streams: BTreeMap::new(),
            histories: BTreeMap::new(),
            alarms: BTreeSet::new(),
        }
    }

    pub fn roster(&self) -> Roster {
        Roster(self.sources.values().cloned().collect())
    }

    /// An alarm needs no input, since every turn begins with the timers.
    fn wake(&mut self, _: Instant) {}

    pub fn has_lease(&self, grant: &Grant) -> bool {
        self.leases.contains_key(&grant.lease)
            || self.loans.contains_key(&grant.lease)
            || self.cache.has_lent(grant.lease)
    }

    pub fn gather(
        &self,
        clock: &mut Clock,
        grant: &Grant,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Failure> {
        if self.loans.contains_key(&grant.lease) {
            return self.gather_shared(clock, grant, range);
        }
        if self.cache.has_lent(grant.lease) {
            clock.note("cache: read");
            return Ok(self.cache.gather(grant, range));
        }
        let lease = self.leases.get(&grant.lease).expect("an ended lease is read");
        if lease.ready < lease.prompt.tokens {
            clock.note("lease: read while it grew");
        }
        let pool = &self.pools[&lease.rank];
        let blocks = pool.blocks(&lease.ids, lease.ready, lease.prompt.tokens);
        Ok(pool.gather(&grant.plan.runs(&blocks, range).unwrap(), &lease.ids))
    }

    pub fn check_idle(&self) {
        assert!(self.leases.is_empty() && self.loans.is_empty(), "a lease never ended");
        assert_eq!(self.machine.session_count(), 0, "a session is left");
        assert!(self.machine.deadline().is_none() && self.transfers.is_empty());
        self.slots.check_idle();
        self.cache.check_idle();
        assert!(self.pools.values().all(Pool::is_all_free));
    }

    fn check(&self, now: u64) {
        let mut live: Vec<_> = self.machine.live_leases().map(|view| view.lease).collect();
        live.sort();
        assert!(live.iter().eq(self.leases.keys()), "the machine and the ranks disagree on leases");
        for lease in self.leases.values() {
            let history = &self.histories[&lease.prompt.key().id];
            let expiry = (history.maybe_renewed + TTL).min(history.grown + self.max_age);
            assert!(now < expiry, "a lease that was to expire at {expiry} lives");
        }
    }

    fn end_lease(&mut self, clock: &mut Clock, id: LeaseId, cause: Cause) {
        let lease = self.leases.remove(&id).expect("a lease ended twice");
        let history = &self.histories[&lease.prompt.key().id];
        let expiry = (history.surely_renewed + TTL).min(history.grown + self.max_age);
        let done = history.done.len() as u32;
        match cause {
            Cause::Loaded => assert!(done > 0 && done == history.wanted, "loaded too soon"),
            Cause::Expired => assert!(clock.now >= expiry, "expired early"),
            Cause::Released | Cause::Refused => {}
        }
        clock.note(format!("lease: {cause}"));
        self.pools.get_mut(&lease.rank).unwrap().give_back(lease.ids);
    }

    fn check_acceptance(&mut self, stream: StreamId, secret: Secret) {
        let (_, Open { key, consumer, digest, .. }, is_fetch) = &self.streams[&stream];
        if *is_fetch {
            return;
        }
        assert_eq!(digest.0[0], key.id.0[0], "another prompt's load is accepted");
        let history = self.histories.get_mut(&key.id).unwrap();
        let earlier = history.accepted.insert((consumer.engine.clone(), consumer.rank), secret);
        assert!(earlier.is_none_or(|earlier| earlier == secret), "a replay");
        assert!(history.accepted.keys().all(|(e, _)| *e == consumer.engine), "two engines load");
        history.wanted = consumer.num_ranks;
    }
}

impl World {
    /// Gives a producer's machine an input, and carries out what follows.
    pub fn drive_producer<T>(
        &mut self,
        at: usize,
        input: impl FnOnce(&mut Producer, Instant) -> T,
    ) -> T {
        let now = self.clock.instant(self.clock.now);
        // Timers that are due go first, so that the histories see an expiry before a renewal.
        self.producers[at].machine.tick(now);
        self.act_for_producer(at);
        let result = input(&mut self.producers[at], now);
        self.act_for_producer(at);
        self.lend_send_slots(at);
        let producer = &mut self.producers[at];
        producer.check(self.clock.now);
        let alarm = producer.machine.deadline().map(|when| self.clock.time(when));
        if let Some(alarm) = alarm.filter(|alarm| producer.alarms.insert(*alarm)) {
            self.clock.at_sidecar(alarm, producer.id, move |world| {
                world.producers[at].alarms.remove(&alarm);
                world.drive_producer(at, Producer::wake);
            });
        }
        result
    }

    fn act_for_producer(&mut self, at: usize) {
        while let Some(action) = self.producers[at].machine.poll() {
            let producer = &mut self.producers[at];
            match action {
                Action::Send(stream, envelope) => {
                    self.clock.log(|| format!("producer {at} sends {stream:?} {envelope:?}"));
                    if let Some(ToConsumer::Opened(opened)) = &envelope.message {
                        producer.check_acceptance(stream, opened.secret);
                    }
                    self.send_to_consumer(stream, Some(envelope));
                }
                Action::Close(stream) => self.send_to_consumer(stream, None),
                Action::Begin(id, stream, service) => {
                    let link = LinkId { number: net::FABRIC, ..producer.streams[&stream].0 };
                    producer.transfers.insert(id, Sending::new(link, service));
                }
                Action::Run(id, step) => self.run_for_producer(at, id, step),
                Action::Forget(id) => {
                    producer.transfers.remove(&id).expect("a transfer is dropped twice");
                    producer.slots.give_back(id);
                }
                Action::EndLease { lease, cause, .. } => {
                    self.clock.log(|| format!("producer {at} ends {lease:?}: {cause}"));
                    producer.end_lease(&mut self.clock, lease, cause);
                }
                Action::Find(session, open, chain) if open.key.engine.is_cache() => {
                    self.find_kept(at, session, open, chain)
                }
                Action::Find(session, open, chain) => self.find(at, session, open, chain),
                Action::Recall(lease) if producer.cache.has_lent(lease) => {
                    producer.cache.recall(lease)
                }
                Action::Recall(lease) => {
                    producer.loans.remove(&lease).expect("a loan is recalled twice");
                }
                Action::Met(..) => {}
                Action::Probe(consumer, _) => {
                    if self.consumers.iter().all(|one| one.id != consumer) {
                        self.clock.at_sidecar(self.clock.now + 2, producer.id, move |world| {
                            world.drive_producer(at, |p, now| {
                                p.machine.consumer_gone(now, consumer)
                            });
                        });
                    }
                }
                Action::Reclaimed(_) => self.clock.note("slot: taken back"),
            }
        }
    }

    pub fn serve_request(&mut self, at: usize, request: Request) -> Reply {
        if let Request::Match(query) = &request {
            return self.producers[at].answer(query);
        }
        if let Request::Describe(_) = request {
            return Reply::Described(self.producers[at].roster());
        }
        let time = self.clock.now;
        self.drive_producer(at, |producer, now| {
            if let Request::Renew(key) = &request {
                let history = producer.histories.entry(key.id).or_default();
                history.surely_renewed = time;
                history.maybe_renewed = time;
            }
            producer.machine.request(now, request)
        })
    }

    /// A message has come on a stream, or with `None` the end of the consumer's half.
    pub fn serve_message(
        &mut self,
        link: LinkId,
        stream: StreamId,
        envelope: Option<Envelope<ToProducer>>,
    ) {
        let time = self.clock.now;
        let secret = Secret(u128::from(self.clock.draw(0..u64::MAX)).to_le_bytes());
        self.drive_producer(link.producer, |producer, now| {
            let Some(envelope) = envelope else {
                return producer.machine.stream_ended(now, stream);
            };
            if let Some(ToProducer::Open(opening)) = envelope.message {
                producer.histories.entry(opening.open.key.id).or_default().maybe_renewed = time;
                producer
                    .streams
                    .insert(stream, (link, opening.open.clone(), opening.chain.is_some()));
                return producer.machine.open(now, stream, *opening, envelope.ack, secret);
            }
            let open = &producer.streams[&stream].1;
            let history = producer.histories.entry(open.key.id).or_default();
            match envelope.message {
                Some(ToProducer::Renew) => history.maybe_renewed = time,
                Some(ToProducer::Done) => drop(history.done.insert(open.consumer.rank)),
                _ => {}
            }
            producer.machine.receive(now, stream, envelope);
        });
    }

    /// A rank has computed this many tokens: it offers them, or extends its lease.
    pub fn prefill(&mut self, at: usize, rank: u32, prompt: Prompt, ready: u32, is_first: bool) {
        let time = self.clock.now;
        self.drive_producer(at, |producer, now| {
            let id = LeaseId(u64::from(prompt.ticket) << 8 | u64::from(rank));
            let pool = producer.pools.get_mut(&rank).unwrap();
            if is_first {
                let ids = pool.take(prompt.tokens);
                producer.leases.insert(id, Lease { rank, prompt, ids, ready: 0 });
            }
            let Some(lease) = producer.leases.get_mut(&id) else { return };
            pool.compute(&prompt, &lease.ids, lease.ready..ready);
            lease.ready = ready;
            let key = prompt.key();
            let history = producer.histories.entry(key.id).or_default();
            history.grown = time;
            history.surely_renewed = time;
            history.maybe_renewed = time;
            let ready = Tokens(ready);
            if !is_first {
                return producer.machine.table(now).extend(now, key.id, rank, ready);
            }
            let source = producer.sources[&rank].clone();
            let num_tokens = Tokens(prompt.tokens);
            let offer = Offer { key, rank, digest: prompt.digest(), num_tokens, ready };
            producer.machine.offer(now, id, offer, source, Bytes::new());
        });
    }

    /// A rank's worker dies, and its successor attaches.
    pub fn reattach(&mut self, at: usize, rank: u32) {
        self.drive_producer(at, |Producer { machine, loans, .. }, now| {
            machine.table(now).detach(now, &engine(), rank);
            machine
                .withdraw(now, "detached", |id| loans.get(&id).is_some_and(|one| one.rank == rank));
        });
        let source = attach(&mut self.clock, rank, &self.producers[at].pools[&rank]);
        self.producers[at].sources.insert(rank, source);
        let leases = &self.producers[at].leases;
        assert!(leases.values().all(|lease| lease.rank != rank), "a dead rank's lease");
        assert!(
            self.producers[at].loans.values().all(|loan| loan.rank != rank),
            "a dead rank's loan"
        );
        self.drive_producer(at, |producer, now| producer.machine.table(now).attach(engine()));
    }

    /// The ranks take their blocks back, attach to the next sidecar, and tell it what was lost.
    pub fn crash_producer(&mut self, at: usize, how: Break, down_for: u64) {
        self.clock.log(|| format!("producer {at} crashes"));
        self.break_sidecar(self.producers[at].id, how);
        let lost = std::mem::take(&mut self.producers[at].leases);
        let mut pools = std::mem::take(&mut self.producers[at].pools);
        for (rank, shelf) in std::mem::take(&mut self.producers[at].shelves) {
            shelf.held.into_values().for_each(|ids| pools.get_mut(&rank).unwrap().give_back(ids));
        }
        let mut next = Producer::new(&mut self.clock, at, pools, self.setup);
        next.up_from = self.clock.now + down_for;
        let now = self.clock.instant(self.clock.now);
        for Lease { rank, prompt, ids, .. } in lost.into_values() {
            next.pools.get_mut(&rank).unwrap().give_back(ids);
            next.machine.table(now).release(
                now,
                prompt.key().id,
                Release::Ticket(Some(prompt.digest())),
            );
        }
        self.producers[at] = next;
    }
}
