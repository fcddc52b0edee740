//! A consumer's sidecar and its engine, around the shipped machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::repeat,
    ops::Range,
    sync::Arc,
    time::Instant,
};

use kvferry::{
    handoff::{self, Device, EngineId, Policy, Release, SidecarId, Status, Ticket},
    layout::{Plan, Tokens},
    reuse::{Chain, Source},
    session::{
        Checksums, FetchId, Method, Scope, Secret, TransportInfo,
        consumer::{
            self, Action, Config, ConnectionId, Event, LoadId, LoadRequest, Notice, PathId, Peer,
            PeerAction, PeerId, Report,
        },
    },
};

use crate::{
    clock::{Clock, timeouts},
    net::{self, Break},
    pool::{Pool, Prompt},
    producer,
    reuse::Asker,
    slots::Slots,
    transports::{Inbox, Path, Receiving},
    world::World,
};

/// The planner's step, with the block sizes that pools have here.
const STEP: u32 = 8;

/// One rank's load.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub id: LoadId,
    pub rank: u32,
    pub prompt: Prompt,
    pub cached: u32,
    pub must_load: bool,
}

struct Load {
    request: Request,
    ids: Vec<u32>,
    is_fetch: bool,
    is_written: bool,
    began: u64,
}

impl Load {
    /// The blocks that it may write.
    fn lent(&self, pool: &Pool) -> &[u32] {
        &self.ids[(self.request.cached / pool.block_tokens()) as usize..]
    }

    /// Promise 1: all that is called valid is right, cached tokens too.
    fn check(&self, pool: &Pool, valid: u32) {
        let is_right = pool.is_right(&self.request.prompt, &self.ids, valid);
        assert!(is_right, "{valid} tokens are called valid, and they are not");
    }

    /// Promise 5: no whole step that is right is left uncounted.
    fn check_all_counted(&self, pool: &Pool, valid: u32) {
        let Request { prompt, cached, .. } = self.request;
        let right = pool.first_wrong(&prompt, &self.ids);
        let intact = right.min(prompt.tokens - 1) / STEP * STEP;
        assert!(
            valid >= intact.max(pool.spared(cached)),
            "{right} tokens are intact, and only {valid} valid"
        );
    }
}

pub struct Consumer {
    pub id: SidecarId,
    pub machine: consumer::Consumer,
    peers: BTreeMap<PeerId, Peer>,
    pub pools: Vec<Pool>,
    pub slots: Slots<FetchId>,
    pub connections: BTreeSet<ConnectionId>,
    /// The start that has answered on each connection.
    pub greeted: BTreeMap<ConnectionId, SidecarId>,
    pub paths: BTreeMap<PathId, Path>,
    pub fetches: BTreeMap<FetchId, Receiving>,
    pub inboxes: BTreeMap<u64, Inbox>,
    /// The loads into whose pages bytes have been written that were never reported as landed.
    pub disturbed: BTreeSet<LoadId>,
    pub asker: Asker,
    policy: Policy,
    loads: BTreeMap<LoadId, Load>,
    /// For a peer, or for the consumer itself.
    alarms: BTreeSet<(u64, Option<PeerId>)>,
}

impl Consumer {
    /// `methods` are in order of preference.
    pub fn new(clock: &mut Clock, pools: Vec<Pool>, methods: &[Method], max_age: u64) -> Self {
        let id = SidecarId(clock.draw(0..u64::MAX));
        let info = |method: &Method| match method {
            Method::Pull => TransportInfo { name: "pulled", scope: Scope::Devices },
            Method::Push => TransportInfo { name: "pushed", scope: Scope::Devices },
            _ => TransportInfo { name: "streamed", scope: Scope::Address },
        };
        let config = Config {
            sidecar: id,
            address: "127.0.0.1:2".parse().ok().filter(|_| clock.chance(500)),
            lease: producer::timing(max_age),
            timeouts: timeouts(),
            checksums: Checksums::Always,
            transports: methods.iter().map(info).collect(),
        };
        Self {
            id,
            machine: consumer::Consumer::new(config, clock.instant(clock.now)),
            peers: BTreeMap::new(),
            pools,
            slots: Slots::new(clock.draw(2..9) as u32),
            connections: BTreeSet::new(),
            greeted: BTreeMap::new(),
            paths: BTreeMap::new(),
            fetches: BTreeMap::new(),
            inboxes: BTreeMap::new(),
            disturbed: BTreeSet::new(),
            asker: Asker::new(id),
            policy: clock.pick(&[Policy::Fail, Policy::Recompute]),
            loads: BTreeMap::new(),
            alarms: BTreeSet::new(),
        }
    }

    /// Writes a range of a stream. Once the load has ended its loan is recalled, and nothing is written.
    pub fn write(&mut self, id: LoadId, plan: &Plan, range: Range<u64>, bytes: &[u8]) {
        let Some(load) = self.loads.get_mut(&id) else { return };
        let pool = &mut self.pools[load.request.rank as usize];
        // An opaque page has no token that outlasts a write, wherever in it that falls.
        if !std::mem::replace(&mut load.is_written, true) {
            pool.blank(&load.ids, pool.spared(load.request.cached)..load.request.cached);
        }
        let tokens = load.request.prompt.tokens;
        let runs = plan.runs(&pool.blocks(&load.ids, tokens, tokens), range).unwrap();
        pool.scatter(&runs, load.lent(pool), bytes.iter().copied());
        let valid =
            self.machine.loads(Instant::now()).find(|view| view.id == id).unwrap().valid_tokens;
        load.check(pool, valid.0);
    }

    pub fn check_idle(&self) {
        assert!(self.loads.is_empty() && self.machine.is_idle(), "a load or a call never ended");
        assert!(self.machine.deadline().is_none() && self.peers.is_empty());
        self.asker.check_idle();
        assert!(self.connections.is_empty(), "a connection has leaked");
        assert!(self.paths.is_empty() && self.fetches.is_empty() && self.inboxes.is_empty());
        self.slots.check_idle();
        assert!(self.pools.iter().all(Pool::is_all_free), "a canary has died");
    }

    fn end_load(&mut self, clock: &mut Clock, id: LoadId, report: Report) {
        let Report { outcome, routes, phases, .. } = report;
        clock.log(|| format!("{id:?} ends: {outcome:?}"));
        let load = self.loads.remove(&id).expect("a load ended twice");
        assert_eq!(phases.total().as_millis(), (clock.now - load.began).into(), "{phases:?}");
        let Request { rank, prompt, cached, must_load, .. } = load.request;
        let pool = &mut self.pools[rank as usize];
        let valid = outcome.valid_tokens.0;
        let is_loaded = outcome.status == Status::Loaded;
        load.check(pool, valid);
        if !self.disturbed.contains(&id) && !pool.is_hybrid() {
            load.check_all_counted(pool, valid);
        }
        assert_eq!(is_loaded, valid == prompt.tokens, "{outcome:?}");
        assert!(is_loaded || !must_load, "a path was open, yet a load ended as {outcome:?}");
        let end = outcome.failure.map_or(outcome.status.as_str(), |why| why.reason.as_str());
        let what = if load.is_fetch { "fetch" } else { "load" };
        clock.note(format!("{what}: {end}"));
        for route in routes.iter().filter(|_| is_loaded) {
            clock.note(format!("{what}: {}", route.transport));
        }
        if !is_loaded && valid > cached {
            clock.note(format!("{what}: kept an intact prefix"));
        }
        if load.is_fetch && pool.is_hybrid() {
            clock.note(format!("end point: {end}"));
        }
        if valid < cached {
            clock.note(format!("{what}: lost cached tokens"));
        }
        pool.give_back(load.ids);
    }
}

impl World {
    /// Gives a consumer's machine an input, and carries out what follows.
    pub fn drive_consumer<T>(
        &mut self,
        at: usize,
        input: impl FnOnce(&mut consumer::Consumer, Instant) -> T,
    ) -> T {
        let now = self.clock.instant(self.clock.now);
        let result = input(&mut self.consumers[at].machine, now);
        while let Some(action) = self.consumers[at].machine.poll() {
            let consumer = &mut self.consumers[at];
            match action {
                Action::Drive(peer) => {
                    consumer.peers.insert(peer.id, peer.clone());
                    self.drive_peer(at, &peer);
                }
                Action::Drop(id) => drop(consumer.peers.remove(&id)),
                Action::Pad(id, assignment) => {
                    let Some(load) = consumer.loads.get(&id) else { continue };
                    let pool = &mut consumer.pools[load.request.rank as usize];
                    let tokens = load.request.prompt.tokens;
                    let blocks = pool.blocks(&load.ids, tokens, tokens);
                    let runs = assignment.padding(&pool.layout, &blocks).unwrap();
                    pool.scatter(&runs, load.lent(pool), repeat(0));
                    consumer.machine.padded(now, id, Ok(()));
                }
                Action::EndLoad(id, report) => {
                    consumer.end_load(&mut self.clock, id, report.clone());
                    self.round_ended(at, id, report);
                }
                Action::EndJob(job, reply) => self.answered(at, job, reply),
            }
        }
        self.set_alarm(at, None, self.consumers[at].machine.deadline());
        result
    }

    fn drive_peer(&mut self, at: usize, peer: &Peer) {
        while let Some(action) = peer.poll() {
            self.act_for_peer(at, peer.id, action);
        }
        self.lend_receive_slots(at);
        self.set_alarm(at, Some(peer.id), peer.deadline());
    }

    /// Gives a peer's machine an input, unless it has been dropped.
    fn tell_peer(&mut self, at: usize, id: PeerId, input: impl FnOnce(&Peer, Instant)) {
        let Some(peer) = self.consumers[at].peers.get(&id).cloned() else { return };
        input(&peer, self.clock.instant(self.clock.now));
        self.drive_peer(at, &peer);
        if !peer.has_mail() {
            return;
        }
        let visit = move |world: &mut World| world.drive_consumer(at, |c, now| c.visit(now, id));
        // Between the two locks, other threads may do anything at all.
        if self.clock.chance(300) {
            self.clock.note("peer: mail waited");
            let time = self.clock.now + self.clock.draw(0..3);
            self.clock.at_sidecar(time, self.consumers[at].id, visit);
        } else {
            visit(self);
        }
    }

    fn set_alarm(&mut self, at: usize, peer: Option<PeerId>, deadline: Option<Instant>) {
        let consumer = &mut self.consumers[at];
        let alarm = deadline.map(|when| self.clock.time(when));
        if let Some(alarm) = alarm.filter(|alarm| consumer.alarms.insert((*alarm, peer))) {
            self.clock.at_sidecar(alarm, consumer.id, move |world| {
                world.consumers[at].alarms.remove(&(alarm, peer));
                match peer {
                    Some(id) => world.tell_peer(at, id, Peer::tick),
                    None => world.drive_consumer(at, consumer::Consumer::tick),
                }
            });
        }
    }

    pub fn tell_consumer(&mut self, at: usize, peer: PeerId, event: Event) {
        let event = self.as_dial_error(at, event);
        self.clock.log(|| format!("consumer {at} hears {event:?}"));
        self.tell_peer(at, peer, |peer, now| peer.handle(now, event));
    }

    fn act_for_peer(&mut self, at: usize, peer: PeerId, action: PeerAction) {
        self.clock.log(|| format!("consumer {at} does {action:?}"));
        match action {
            PeerAction::Dial(id, address, _) => self.dial(at, peer, id, &address),
            PeerAction::Disconnect(id) => self.disconnect(at, id),
            PeerAction::Ping(id) => self.ping(at, id),
            PeerAction::Call(id, call, request) => self.call(at, id, call, request),
            PeerAction::OpenStream(connection, stream) => {
                self.check_start(at, peer, self.consumers[at].greeted[&connection]);
                self.open_stream(at, connection, stream);
            }
            PeerAction::Send(stream, envelope) => self.send_to_producer(at, stream, Some(envelope)),
            PeerAction::CloseStream(stream) => self.send_to_producer(at, stream, None),
            PeerAction::ConnectPath(id, order) => self.connect_path(at, peer, id, order),
            PeerAction::RefreshPath(id) => self.refresh_path(at, id),
            PeerAction::DropPath(id) => self.drop_path(at, id),
            PeerAction::Begin(order) => self.begin_fetch(at, peer, order),
            PeerAction::Run(id, step) => self.run_for_consumer(at, id, step),
            PeerAction::Fence(id) => self.fence(at, id),
            PeerAction::Forget { fetch, settled } => self.forget_fetch(at, fetch, settled),
            PeerAction::Notice(notice) => self.clock.note(match notice {
                Notice::Chose { is_fallback: true, .. } => "path: fell back",
                Notice::Chose { .. } => "path: chosen",
                Notice::PathDown { .. } => "path: down",
                Notice::PathUp { .. } => "path: up again",
                Notice::Damaged { .. } => "range: damaged",
                Notice::Reconnected { .. } => "session: resumed",
            }),
        }
    }

    /// All of a peer's sessions and paths belong to one start of the producer.
    fn check_start(&mut self, at: usize, peer: PeerId, start: SidecarId) {
        let first = *self.starts.entry((self.consumers[at].id, peer)).or_insert(start);
        assert_eq!(first, start, "a peer's sessions go to another start of the producer");
    }

    pub fn ticket(&self, prompt: Prompt) -> Ticket {
        let producers = self.producers.iter().enumerate();
        let sidecars = producers.map(|(at, one)| (net::address(at, 0), one.pools.len() as u32));
        Ticket {
            key: prompt.key(),
            sidecars: sidecars.collect(),
            num_tokens: Tokens(prompt.tokens),
        }
    }

    fn request(&mut self, at: usize, rank: u32, prompt: Prompt) -> LoadRequest {
        let consumer = &self.consumers[at];
        let num_ranks = consumer.pools.len() as u32;
        LoadRequest {
            request_id: "request".into(),
            ticket: self.ticket(prompt),
            digest: prompt.digest(),
            cached: Tokens(0),
            consumer: handoff::Consumer { engine: engine(at), rank, num_ranks },
            policy: consumer.policy,
            identity: producer::identity(),
            layout: consumer.pools[rank as usize].layout.clone(),
            device: Device::Host,
            chain: None,
            shares_at: None,
            secret: Secret(u128::from(self.clock.draw(0..u64::MAX)).to_le_bytes()),
        }
    }

    /// With a chain and its source, it is a round of a fetch.
    pub fn load(&mut self, at: usize, request: Request, shared: Option<(Arc<Chain>, Source)>) {
        let (chain, source) = shared.unzip();
        let Request { id, rank, prompt, cached, .. } = request;
        let consumer = &mut self.consumers[at];
        let num_ranks = consumer.pools.len() as u32;
        let who = handoff::Consumer { engine: engine(at), rank, num_ranks };
        if cached == prompt.tokens {
            return self.release(at, prompt, Release::Unneeded(prompt.digest(), who));
        }
        let pool = &mut consumer.pools[rank as usize];
        let ids = pool.take(prompt.tokens);
        pool.compute(&prompt, &ids, 0..cached);
        let (is_fetch, began) = (chain.is_some(), self.clock.now);
        consumer.loads.insert(id, Load { request, ids, is_fetch, is_written: false, began });
        let mut request =
            LoadRequest { cached: Tokens(cached), chain, ..self.request(at, rank, prompt) };
        if let Some(Source { engine: Some(engine), sidecars }) = source {
            (request.ticket.key.engine, request.ticket.sidecars) = (engine, sidecars);
        }
        self.clock.log(|| format!("consumer {at} begins {id:?} of {prompt:?}"));
        self.drive_consumer(at, |machine, now| machine.load(now, id, request));
    }

    pub fn hold(&mut self, at: usize, prompt: Prompt, until: u64) {
        let addresses = self.ticket(prompt).sidecars.into_iter().map(|(at, _)| at).collect();
        let job =
            self.drive_consumer(at, |machine, now| machine.hold(now, prompt.key(), addresses));
        let request = self.request(at, 0, prompt);
        self.drive_consumer(at, |machine, now| machine.prepare(now, request));
        self.clock.at_sidecar(until, self.consumers[at].id, move |world| {
            world.drive_consumer(at, |machine, _| machine.end_hold(job));
        });
    }

    pub fn release(&mut self, at: usize, prompt: Prompt, release: Release) {
        let addresses = self.ticket(prompt).sidecars.into_iter().map(|(at, _)| at).collect();
        self.drive_consumer(at, |machine, now| {
            machine.release(now, prompt.key(), release, addresses, false);
        });
    }

    pub fn crash_consumer(&mut self, at: usize, how: Break) {
        self.clock.log(|| format!("consumer {at} crashes"));
        self.break_sidecar(self.consumers[at].id, how);
        let mut pools = std::mem::take(&mut self.consumers[at].pools);
        for load in std::mem::take(&mut self.consumers[at].loads).into_values() {
            self.clock.note("load: sidecar_lost");
            let pool = &mut pools[load.request.rank as usize];
            // This is what the rank's client then calls valid.
            load.check(pool, pool.layout.untouched(Tokens(load.request.cached)).0);
            pool.give_back(load.ids);
        }
        self.consumers[at] =
            Consumer::new(&mut self.clock, pools, self.methods, self.setup.max_age);
    }
}

pub fn engine(consumer: usize) -> EngineId {
    EngineId::new(&format!("decode-{consumer}")).unwrap()
}
