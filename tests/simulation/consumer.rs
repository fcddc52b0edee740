//! A consumer's sidecar and its engine: `Load`, `Chunk` and `Ledger`, driven as `node` drives them.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::repeat,
    ops::Range,
    sync::Arc,
};

use kvferry::{
    handoff::{
        self, Action, Chunk, End, EngineId, Failure, FetchId, Ledger, Load, Open, Policy, Reason,
        Release, SidecarId, SlotId, Status,
    },
    layout::{self, Assignment, Layout, Need, Plan, Source, Tokens},
};

use crate::{
    net::{Event, HEARTBEAT, Net, Read, STALL},
    pool::{Pool, Prompt},
    producer::{self, Ask, Stage},
};

/// The planner's step, with the block sizes that pools have here.
const STEP: u32 = 8;
const DEPTH: usize = 3;

/// One rank's load.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub id: u64,
    pub rank: u32,
    pub prompt: Prompt,
    pub cached: u32,
    pub must_load: bool,
}

#[derive(Debug)]
pub enum Input {
    Load(Request),
    Cancel(u64),
    Crash,
    /// One renewal of a hold.
    Hold(Prompt),
    Release(Prompt, Release),
    Session {
        load: u64,
        from: usize,
        said: Said,
    },
    /// A read's bytes arrive, or its error.
    Landed(Read, Option<Vec<u8>>),
    Scatter(u64, FetchId),
    Watch(u64),
}

#[derive(Debug)]
pub enum Said {
    Opened { sidecar: SidecarId, layouts: Vec<Arc<Layout>>, ready: Tokens },
    Ready(Tokens),
    Staged(FetchId, SlotId),
    Confirmed(FetchId, bool),
    Heartbeat,
    Failure(Failure),
}

struct Session {
    heard: u64,
    opened: Option<(SidecarId, Vec<Arc<Layout>>)>,
    ready: Tokens,
}

struct Stream {
    session: usize,
    peer: SidecarId,
    source: usize,
    plan: Arc<Plan>,
    next: u64,
}

struct Fetch {
    stream: usize,
    range: Range<u64>,
    slot: SlotId,
    chunk: Chunk,
}

struct Job {
    request: Request,
    ids: Vec<u32>,
    state: Load,
    /// One for each producer sidecar.
    sessions: Vec<Session>,
    assignment: Option<Assignment>,
    streams: Vec<Stream>,
    fetches: BTreeMap<FetchId, Fetch>,
    next_fetch: u64,
}

impl Job {
    /// The blocks that it may write.
    fn lent(&self, pool: &Pool) -> &[u32] {
        &self.ids[(self.request.cached / pool.block_tokens()) as usize..]
    }

    fn has_all(&self) -> bool {
        self.assignment.is_some()
            && self.fetches.is_empty()
            && self.streams.iter().all(|stream| stream.next == stream.plan.bytes())
            && self.sessions.iter().all(|session| session.ready.0 >= self.request.prompt.tokens)
    }

    /// Promises 1 and 5: all that is called valid is right, and no whole step is left uncounted.
    fn check(&self, pool: &Pool, valid: u32) {
        let Request { prompt, cached, .. } = self.request;
        let right = pool.first_wrong(&prompt, &self.ids, cached);
        assert!(valid <= right, "{valid} tokens are called valid, and token {right} is wrong");
        // A block that is partly cached is loaded whole.
        let right = pool.first_wrong(&prompt, &self.ids, cached - cached % pool.block_tokens());
        let intact = right.min(prompt.tokens - 1) / STEP * STEP;
        assert!(valid >= intact.max(cached), "{right} tokens are intact, and only {valid} valid");
    }
}

pub struct Consumer {
    pub pools: Vec<Pool>,
    index: usize,
    id: SidecarId,
    policy: Policy,
    /// The number of the producer's ranks on each of its sidecars.
    producers: Vec<u32>,
    slot_bytes: u64,
    slots: Vec<Vec<u8>>,
    ledger: Ledger,
    /// Slots that a read may yet land in, recorded apart from the ledger.
    reading: BTreeSet<SlotId>,
    jobs: BTreeMap<u64, Job>,
}

impl Consumer {
    pub fn new(net: &mut Net, index: usize, pools: Vec<Pool>, producers: Vec<u32>) -> Self {
        let slots = net.draw(2..9) as u32;
        Self {
            pools,
            index,
            id: SidecarId(net.draw(0..u64::MAX)),
            policy: net.pick(&[Policy::Fail, Policy::Recompute]),
            producers,
            slot_bytes: net.draw(40..200),
            slots: vec![Vec::new(); slots as usize],
            ledger: Ledger::new((0..slots).map(SlotId)),
            reading: BTreeSet::new(),
            jobs: BTreeMap::new(),
        }
    }

    pub fn handle(&mut self, net: &mut Net, input: Input) {
        match input {
            Input::Load(request) => self.begin(net, request),
            Input::Cancel(load) => self.end(net, load, End::Cancelled),
            Input::Crash => {
                while let Some(&load) = self.jobs.keys().next() {
                    self.end(net, load, End::Broken(Reason::SidecarLost.because("it crashed")));
                }
                let pools = std::mem::take(&mut self.pools);
                *self = Self::new(net, self.index, pools, self.producers.clone());
            }
            Input::Hold(prompt) => self.tell_all(net, |_| producer::Input::Renew(prompt.key().id)),
            Input::Release(prompt, release) => self.release(net, prompt, &release),
            Input::Session { load, from, said } => self.hear(net, load, from, said),
            Input::Landed(read, bytes) if read.to.0 == self.id => self.land(net, read, bytes),
            Input::Landed(..) => {}
            Input::Scatter(load, fetch) => self.scatter(load, fetch),
            Input::Watch(load) => self.watch(net, load),
        }
        for load in self.jobs.keys().copied().collect::<Vec<_>>() {
            self.pump(net, load);
        }
        let held: usize = self.jobs.values().map(|job| job.fetches.len()).sum();
        assert_eq!(self.ledger.in_use(), held, "a receive slot has leaked");
        for job in self.jobs.values() {
            job.check(&self.pools[job.request.rank as usize], job.state.valid_tokens().0);
        }
    }

    pub fn check_idle(&self) {
        assert!(self.jobs.is_empty(), "a load never ended");
        assert_eq!((self.ledger.in_use(), self.ledger.quarantined()), (0, 0));
        assert!(self.pools.iter().all(Pool::is_all_free), "a canary has died");
    }

    fn begin(&mut self, net: &mut Net, request: Request) {
        let Request { id, rank, prompt, cached, .. } = request;
        let engine = EngineId::new(&format!("decode-{}", self.index)).unwrap();
        let consumer = handoff::Consumer { engine, rank, num_ranks: self.pools.len() as u32 };
        let (key, digest, num_tokens) = (prompt.key(), prompt.digest(), Tokens(prompt.tokens));
        if cached == prompt.tokens {
            return self.release(net, prompt, &Release::Unneeded(digest, consumer));
        }
        self.tell_all(net, |ranks| {
            let open =
                Open { key: key.clone(), digest, num_tokens, ranks, consumer: consumer.clone() };
            producer::Input::Open { load: id, node: self.index, peer: self.id, open }
        });
        let session = |_| Session { heard: net.now, opened: None, ready: Tokens(0) };
        let job = Job {
            request,
            ids: self.pools[rank as usize].take(prompt.tokens),
            state: Load::new(self.policy, num_tokens, Tokens(cached), true),
            sessions: self.producers.iter().map(session).collect(),
            assignment: None,
            streams: Vec::new(),
            fetches: BTreeMap::new(),
            next_fetch: 0,
        };
        self.jobs.insert(id, job);
        self.watch(net, id);
    }

    fn watch(&mut self, net: &mut Net, load: u64) {
        let Some(job) = self.jobs.get(&load) else { return };
        if job.sessions.iter().any(|session| session.heard + STALL <= net.now) {
            return self.end(net, load, End::Broken(Reason::Stalled.because("it was silent")));
        }
        net.at(net.now + HEARTBEAT, Event::Consumer(self.index, Input::Watch(load)));
    }

    fn hear(&mut self, net: &mut Net, load: u64, from: usize, said: Said) {
        let Some(job) = self.jobs.get_mut(&load) else { return };
        let session = &mut job.sessions[from];
        session.heard = net.now;
        match said {
            Said::Opened { sidecar, layouts, ready } => {
                (session.opened, session.ready) =
                    (Some((sidecar, layouts)), ready.max(session.ready));
                plan(job, &self.pools[job.request.rank as usize]);
            }
            Said::Ready(ready) => session.ready = ready.max(session.ready),
            Said::Staged(fetch, slot) => self.step(net, load, fetch, handoff::Event::Staged(slot)),
            Said::Confirmed(fetch, held) => {
                self.step(net, load, fetch, handoff::Event::Confirmed { held });
            }
            Said::Heartbeat => {
                let is_behind =
                    |s: &Stream| s.next < s.plan.bytes_ready(job.sessions[s.session].ready);
                if job.assignment.is_none()
                    || !job.fetches.is_empty()
                    || job.streams.iter().any(is_behind)
                {
                    ask(net, self.index, from, load, Ask::Renew);
                }
            }
            Said::Failure(failure) => self.end(net, load, End::Broken(failure)),
        }
    }

    /// Starts the fetches that have tokens ready and a slot, and ends a load that has it all.
    fn pump(&mut self, net: &mut Net, load: u64) {
        let job = self.jobs.get_mut(&load).unwrap();
        let Some(assignment) = &job.assignment else { return };
        for (at, stream) in job.streams.iter_mut().enumerate() {
            let limit = stream.plan.bytes_ready(job.sessions[stream.session].ready);
            while stream.next < limit
                && job.fetches.values().filter(|fetch| fetch.stream == at).count() < DEPTH
                && let Some(slot) = self.ledger.take(stream.peer)
            {
                assert!(!self.reading.contains(&slot), "a slot is reused under a read in flight");
                let range = stream.next..limit.min(stream.next + self.slot_bytes);
                let (fetch, share) =
                    (FetchId(job.next_fetch), assignment.pairings[at].producer.clone());
                (stream.next, job.next_fetch) = (range.end, fetch.0 + 1);
                let stage = Stage { fetch, source: stream.source, share, range: range.clone() };
                ask(net, self.index, stream.session, load, Ask::Stage(stage));
                job.fetches
                    .insert(fetch, Fetch { stream: at, range, slot, chunk: Chunk::default() });
            }
        }
        if job.has_all() {
            let (pool, tokens) =
                (&mut self.pools[job.request.rank as usize], job.request.prompt.tokens);
            let runs = assignment.padding(&pool.layout, &pool.blocks(&job.ids, tokens, tokens));
            pool.scatter(&runs.unwrap(), job.lent(pool), repeat(0));
            self.end(net, load, End::Complete);
        }
    }

    /// Tells a chunk how its last action ended, and takes its next.
    fn step(&mut self, net: &mut Net, load: u64, id: FetchId, event: handoff::Event) {
        let Some(job) = self.jobs.get_mut(&load) else { return };
        let fetch = job.fetches.get_mut(&id).expect("an answer to nothing");
        let Stream { session: producer, peer, .. } = job.streams[fetch.stream];
        fetch.chunk.handle(event);
        match fetch.chunk.action().clone() {
            Action::Stage => unreachable!("a chunk is staged once"),
            Action::Read(theirs) => {
                self.ledger.begin_read(fetch.slot);
                self.reading.insert(fetch.slot);
                let (from, to, consumer) = ((peer, theirs), (self.id, fetch.slot), self.index);
                let read = Read { producer, from, consumer, to, load, fetch: id };
                net.carry(consumer, Event::Sample(read));
            }
            Action::Confirm => ask(net, self.index, producer, load, Ask::Confirm(id)),
            Action::Scatter => {
                let time = net.now + net.draw(0..3);
                net.at(time, Event::Consumer(self.index, Input::Scatter(load, id)));
            }
            Action::Fail(failure) => self.end(net, load, End::Broken(failure)),
        }
    }

    fn land(&mut self, net: &mut Net, read: Read, bytes: Option<Vec<u8>>) {
        self.reading.remove(&read.to.1);
        self.ledger.end_read(read.to.1);
        let Some(bytes) = bytes else {
            return self.end(
                net,
                read.load,
                End::Broken(Reason::PeerLost.because("a read failed")),
            );
        };
        self.slots[read.to.1.0 as usize] = bytes;
        if !self.jobs.contains_key(&read.load) {
            net.note("read: landed in a quarantined slot");
        }
        self.step(net, read.load, read.fetch, handoff::Event::ReadEnded);
    }

    fn scatter(&mut self, load: u64, fetch: FetchId) {
        let Some(job) = self.jobs.get_mut(&load) else { return };
        let Fetch { stream, range, slot, .. } = job.fetches.remove(&fetch).unwrap();
        let (pool, tokens) =
            (&mut self.pools[job.request.rank as usize], job.request.prompt.tokens);
        let runs =
            job.streams[stream].plan.runs(&pool.blocks(&job.ids, tokens, tokens), range.clone());
        pool.scatter(&runs.unwrap(), job.lent(pool), self.slots[slot.0 as usize].iter().copied());
        job.state.landed(stream, range);
        self.ledger.give_back(slot);
    }

    fn end(&mut self, net: &mut Net, load: u64, end: End) {
        let Some(job) = self.jobs.remove(&load) else { return };
        let Request { rank, prompt, cached, must_load, .. } = job.request;
        let (pool, outcome) = (&mut self.pools[rank as usize], job.state.outcome(end));
        let (valid, done) = (outcome.valid_tokens.0, outcome.status == Status::Loaded);
        job.check(pool, valid);
        assert_eq!(done, valid == prompt.tokens, "{outcome:?}");
        assert!(done || !must_load, "nothing went wrong, yet a load ended as {outcome:?}");
        let end = outcome.failure.map_or(outcome.status.as_str(), |why| why.reason.as_str());
        net.note(format!("load: {end}"));
        if !done && valid > cached {
            net.note("load: kept an intact prefix");
        }
        job.fetches.values().for_each(|fetch| self.ledger.give_back(fetch.slot));
        pool.give_back(job.ids);
        self.tell_all(net, |_| producer::Input::Session(load, Ask::Close { done }));
    }

    fn release(&self, net: &mut Net, prompt: Prompt, release: &Release) {
        self.tell_all(net, |_| producer::Input::Release(prompt.key().id, release.clone()));
    }

    /// Sends each producer sidecar a message, made from its number of ranks.
    fn tell_all(&self, net: &mut Net, message: impl Fn(u32) -> producer::Input) {
        for (producer, ranks) in self.producers.iter().enumerate() {
            net.send(self.index, Event::Producer(producer, message(*ranks)));
        }
    }
}

fn ask(net: &mut Net, consumer: usize, producer: usize, load: u64, ask: Ask) {
    net.send(consumer, Event::Producer(producer, producer::Input::Session(load, ask)));
}

/// Plans the streams, once every session has been accepted.
fn plan(job: &mut Job, pool: &Pool) {
    let (mut places, mut sources) = (Vec::new(), Vec::new());
    for (at, session) in job.sessions.iter().enumerate() {
        let Some((peer, layouts)) = &session.opened else { return };
        places.extend((0..layouts.len()).map(|source| (at, *peer, source)));
        sources.extend(layouts.iter().map(|layout| Source { model: "model", layout }));
    }
    let Request { rank, prompt, cached, .. } = job.request;
    let (num_tokens, cached, salt) =
        (Tokens(prompt.tokens), Tokens(cached), prompt.key().id.salt());
    let need = Need { model: "model", layout: &pool.layout, num_tokens, cached, rank, salt };
    let assignment = layout::assign(&need, &sources).unwrap();
    for pairing in &assignment.pairings {
        let (session, peer, source) = places[pairing.source];
        let plan = Arc::new(Plan::new(pool.layout.clone(), &pairing.consumer, num_tokens).unwrap());
        job.streams.push(Stream { session, peer, source, plan, next: 0 });
    }
    job.state.plan(job.streams.iter().map(|stream| stream.plan.clone()));
    job.assignment = Some(assignment);
}
