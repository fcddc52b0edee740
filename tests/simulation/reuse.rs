//! Ranks that share prefixes and evict them, and engines that look them up and fetch them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvferry::{
    handoff::{EngineId, Failure, LeaseId, Open, Reason, SessionId, SidecarId},
    layout::{BlockId, Tokens},
    reuse::{
        self, Action, Chain, Fetch, Found, Generation, Holding, Index, Lookup, LookupId, Lookups,
        Match, Own, Prefix, Query, QuestionId, Reach, Review, Round, Shape, Sharer, Source, Timing,
    },
    session::{
        self, Reply,
        consumer::{JobId, LoadId, Report},
        producer::Grant,
    },
};

use crate::{
    clock::{Clock, PATIENCE, STALL},
    consumer::Request,
    net,
    pool::{MOST_TOKENS, Pool, Prompt},
    producer::{self, Producer},
    world::{Weather, World},
};

/// One rank's side of reuse.
pub struct Shelf {
    pub index: Index,
    generations: BTreeMap<u32, u64>,
    /// The blocks that hold each shared text, recorded apart from the index.
    pub held: BTreeMap<u8, Vec<u32>>,
}

pub struct Loan {
    pub rank: u32,
    prefix: Prefix,
    tokens: u32,
}

/// A consumer's side of reuse, around the shipped lookups and fetches.
pub struct Asker {
    lookups: Lookups,
    /// Whether its timers outlast the sessions', so that it gets all that a load would.
    is_patient: bool,
    questions: BTreeMap<JobId, QuestionId>,
    asking: BTreeMap<LookupId, Search>,
    loading: BTreeMap<LoadId, (Search, Round)>,
    alarms: BTreeSet<u64>,
}

/// One rank's fetch.
struct Search {
    request: Request,
    chain: Arc<Chain>,
    fetch: Fetch,
    /// The tokens that are known to be right, from the cache or from the check of its last round.
    checked: Tokens,
}

impl Asker {
    pub fn new(sidecar: SidecarId) -> Self {
        let is_patient = sidecar.0.is_multiple_of(2);
        let timeout = if is_patient { 10 * STALL } else { 3 * PATIENCE };
        let own = Own { sidecar, address: "127.0.0.1:2".parse().unwrap(), has_cache: false };
        Self {
            lookups: Lookups::new(Timing::new(Duration::from_millis(timeout)), own),
            is_patient,
            questions: BTreeMap::new(),
            asking: BTreeMap::new(),
            loading: BTreeMap::new(),
            alarms: BTreeSet::new(),
        }
    }

    pub fn check_idle(&self) {
        assert!(
            self.lookups.is_idle() && self.lookups.deadline().is_none(),
            "a lookup never ended"
        );
        assert!(self.asking.is_empty() && self.loading.is_empty(), "a fetch never ended");
    }
}

pub fn shape(pool: &Pool) -> Shape {
    Shape::new(producer::identity().id(), pool.layout.clone()).unwrap()
}

pub fn token_ids(prompt: Prompt) -> reuse::Prompt {
    let ids = (0..prompt.tokens).map(|token| u64::from(prompt.text) << 32 | u64::from(token));
    reuse::Prompt::new(ids.flat_map(u64::to_le_bytes).collect(), Bytes::new()).unwrap()
}

impl Shelf {
    pub fn new(pool: &Pool) -> Self {
        Self {
            index: Index::new(&shape(pool)),
            generations: BTreeMap::new(),
            held: BTreeMap::new(),
        }
    }

    pub fn generation(&self, block: BlockId) -> Generation {
        Generation(self.generations.get(&block.0).copied().unwrap_or(0))
    }

    fn reach(&self, chain: &Chain) -> Reach {
        self.index.reach(chain, |block| self.generation(block))
    }

    fn find(&self, chain: &Chain, tokens: Tokens) -> Option<Prefix> {
        self.index.find_whole(chain, tokens, |block| self.generation(block))
    }
}

impl Producer {
    fn share(&mut self, rank: u32, prompt: Prompt) {
        let pool = self.pools.get_mut(&rank).unwrap();
        let ids = pool.take(prompt.tokens);
        pool.compute(&prompt, &ids, 0..prompt.tokens);
        let shelf = self.shelves.get_mut(&rank).unwrap();
        let list: Vec<_> =
            ids.iter().map(|id| (BlockId(*id), shelf.generation(BlockId(*id)))).collect();
        let share = Sharer::new(shape(pool)).hash(
            None,
            Tokens(0),
            token_ids(prompt),
            &vec![list.clone(); pool.layout.groups().len()],
        );
        let now =
            |block: BlockId| Generation(shelf.generations.get(&block.0).copied().unwrap_or(0));
        shelf.index.insert(share.unwrap(), now);
        shelf.held.insert(prompt.text, ids);
    }

    /// Evicts a text's blocks from this token on, and overwrites them at once.
    fn evict(&mut self, rank: u32, text: u8, from: u32) {
        let pool = self.pools.get_mut(&rank).unwrap();
        let shelf = self.shelves.get_mut(&rank).unwrap();
        let Some(held) = shelf.held.get_mut(&text) else { return };
        let ids = held.split_off(held.len().min((from / pool.block_tokens()) as usize));
        ids.iter().for_each(|id| *shelf.generations.entry(*id).or_default() += 1);
        pool.give_back(ids);
    }

    pub fn answer(&self, query: &Query) -> Reply {
        let reaches = self.shelves.values().map(|shelf| shelf.reach(&query.chain));
        let Reach { tokens, ends } = reaches.reduce(Reach::and).unwrap();
        let num_ranks = self.pools.values().next().unwrap().num_ranks();
        let ranks = self.shelves.keys().copied().collect();
        let mut holdings = self.cache.store.holdings(&query.chain);
        holdings.push(Holding { engine: producer::engine(), num_ranks, ranks, tokens, ends });
        Reply::Matched(Match { sidecar: self.id, holdings })
    }

    /// Copies a range out of shared blocks, and then takes the second look.
    pub fn gather_shared(
        &self,
        clock: &mut Clock,
        grant: &Grant,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Failure> {
        let loan = &self.loans[&grant.lease];
        let pool = &self.pools[&loan.rank];
        let shelf = &self.shelves[&loan.rank];
        let ids: Vec<_> = loan.prefix.block_ids()[0].iter().map(|id| id.0).collect();
        let blocks = pool.blocks(&ids, loan.tokens, loan.tokens);
        let runs = grant.plan.runs(&blocks, range.clone()).unwrap();
        let bytes = pool.gather(&runs, &ids);
        if !loan.prefix.is_intact(grant.plan.tokens_of(&range), |block| shelf.generation(block)) {
            clock.note("fetch: caught by the second look");
            return Err(Reason::Evicted.because("it was evicted"));
        }
        // Promise 8: no byte leaves a block that the engine has taken for something else.
        let held: Vec<_> = shelf.held.values().flatten().copied().collect();
        assert_eq!(bytes, pool.gather(&runs, &held));
        Ok(bytes)
    }
}

impl World {
    /// Plans the sharing of a text, its eviction, and one engine's fetch of a longer or shorter one.
    pub fn plan_fetch(&mut self, text: u8, start: u64) {
        let mut lengths = || self.clock.draw(8..u64::from(MOST_TOKENS) + 1) as u32;
        let mut shared = Prompt { ticket: text, text, tokens: lengths() };
        let wanted = Prompt { tokens: lengths(), ..shared };
        if self.consumers[0].pools[0].is_hybrid() {
            // There is an end point only where a block ends.
            shared.tokens = shared.tokens.min(wanted.tokens) / 8 * 8;
        }
        let evicts_early = self.clock.chance(600);
        for at in 0..self.producers.len() {
            for rank in self.producers[at].pools.keys().copied().collect::<Vec<_>>() {
                self.at_producer(0, at, move |world| world.producers[at].share(rank, shared));
                if self.setup.cache_bytes.is_some() {
                    self.plan_keeping(at, rank, shared, start);
                }
                let from = self.clock.draw(0..shared.tokens.into()) as u32;
                let soon = if self.setup.cache_bytes.is_some() { start - 30 } else { start };
                let early = evicts_early.then(|| (soon + self.clock.draw(0..60), from));
                for (time, from) in early.into_iter().chain([(start + 40 * STALL, 0)]) {
                    // An engine evicts without its sidecar, whatever state that is in.
                    self.clock.at(time, move |world| world.producers[at].evict(rank, text, from));
                }
            }
        }
        let at = self.clock.pick(&[0, 1]);
        let must_load = !evicts_early && self.weather != Weather::Hostile;
        for rank in 0..self.consumers[at].pools.len() as u32 {
            // Each of its rounds gets an id of its own.
            let id = LoadId(0);
            let cached = self.clock.pick(&[0, 0, 3, 8]);
            let request = Request { id, rank, prompt: wanted, cached, must_load };
            self.at_consumer(start, at, move |world| world.fetch(at, request));
        }
    }

    fn fetch(&mut self, at: usize, mut request: Request) {
        let consumer = &self.consumers[at];
        let shape = shape(&consumer.pools[request.rank as usize]);
        let chain = Arc::new(shape.chain(&token_ids(request.prompt)));
        request.must_load &= consumer.asker.is_patient;
        // The engine's other address is a second source, with faults and rests of its own.
        let addresses = if request.must_load { 1 } else { self.setup.addresses };
        let sources = (0..addresses).map(|number| {
            let mut source = Source::from(&self.ticket(request.prompt));
            for (producer, (address, _)) in source.sidecars.iter_mut().enumerate() {
                *address = net::address(producer, number);
            }
            source
        });
        let lookup = Lookup {
            shape,
            chain: chain.clone(),
            asker: EngineId::new("decode").unwrap(),
            sources: sources.collect(),
            asks_neighbours: false,
            asks_fleet: false,
            is_exact: false,
            excluded: Vec::new(),
        };
        let fetch = Fetch::new(lookup, Tokens(request.cached), None);
        self.look_up(at, Search { request, chain, fetch, checked: Tokens(request.cached) });
    }

    fn look_up(&mut self, at: usize, search: Search) {
        let Some(lookup) = search.fetch.lookup() else { return self.end_fetch(search) };
        self.drive_asker(at, |asker, now| {
            asker.asking.insert(asker.lookups.start(now, lookup), search);
        });
    }

    fn drive_asker(&mut self, at: usize, input: impl FnOnce(&mut Asker, Instant)) {
        let now = self.clock.instant(self.clock.now);
        input(&mut self.consumers[at].asker, now);
        self.act_for_asker(at, now);
    }

    fn act_for_asker(&mut self, at: usize, now: Instant) {
        while let Some(action) = self.consumers[at].asker.lookups.poll(now) {
            match action {
                Action::Ask(id, address, query) => {
                    let job = self.drive_consumer(at, |one, now| {
                        one.call(now, address, session::Request::Match(query))
                    });
                    self.consumers[at].asker.questions.insert(job, id);
                }
                Action::End(id, found) => self.begin_round(at, id, found),
            }
        }
        let consumer = &mut self.consumers[at];
        let alarm = consumer.asker.lookups.deadline().map(|when| self.clock.time(when));
        if let Some(alarm) = alarm.filter(|alarm| consumer.asker.alarms.insert(*alarm)) {
            self.clock.at_sidecar(alarm, consumer.id, move |world| {
                world.consumers[at].asker.alarms.remove(&alarm);
                world.drive_asker(at, |asker, now| asker.lookups.tick(now));
            });
        }
    }

    /// Reuse hears from the consumer's machine in a step of its own, as it does in a task of its own.
    fn soon(&mut self, at: usize, step: impl FnOnce(&mut World) + 'static) {
        self.clock.at_sidecar(self.clock.now, self.consumers[at].id, step);
    }

    /// A job has ended, which may be a lookup's question.
    pub fn answered(&mut self, at: usize, job: JobId, reply: Result<Reply, Failure>) {
        let answer = reply.map(|reply| match reply {
            Reply::Matched(found) => Some(found),
            _ => None,
        });
        self.soon(at, move |world| {
            if let Some(id) = world.consumers[at].asker.questions.remove(&job) {
                world.drive_asker(at, |asker, now| asker.lookups.answered(now, id, answer));
            }
        });
    }

    fn begin_round(&mut self, at: usize, lookup: LookupId, found: Found) {
        let asker = &mut self.consumers[at].asker;
        let mut search = asker.asking.remove(&lookup).expect("a lookup ended twice");
        if found.failure.is_some() {
            assert!(!search.request.must_load, "a path was open, yet a lookup ended as {found:?}");
            self.clock.note("lookup: went without a source");
        }
        let (now, longest) = (self.clock.instant(self.clock.now), search.fetch.longest());
        let Some((round, review)) = search.fetch.found(now, &mut asker.lookups, found) else {
            return self.look_up(at, search);
        };
        if longest.0 > search.request.cached {
            self.clock.note("fetch: went on in another round");
        }
        self.loads += 1;
        let id = LoadId(self.loads);
        let prompt = Prompt { tokens: round.tokens.0, ..search.request.prompt };
        let request = Request { id, prompt, cached: round.cached.0, ..search.request };
        let shared = (search.chain.clone(), round.source.clone());
        asker.loading.insert(id, (search, round));
        self.review_at(review, at, id);
        self.load(at, request, Some(shared));
    }

    fn review_at(&mut self, when: Instant, at: usize, id: LoadId) {
        self.clock.at_sidecar(self.clock.time(when), self.consumers[at].id, move |world| {
            let (now, consumer) = (world.clock.instant(world.clock.now), &mut world.consumers[at]);
            let Some(progress) = consumer.machine.progress(now, id) else { return };
            let (_, round) = consumer.asker.loading.get_mut(&id).unwrap();
            match round.review(now, &consumer.asker.lookups, progress) {
                Review::Again(when) => world.review_at(when, at, id),
                Review::Done => {}
                Review::GiveUp => {
                    world.clock.note("fetch: given up");
                    world.drive_consumer(at, |machine, now| machine.cancel(now, id));
                }
            }
        });
    }

    /// A load has ended, which may be a fetch's round.
    pub fn round_ended(&mut self, at: usize, id: LoadId, report: Report) {
        let Some((mut search, round)) = self.consumers[at].asker.loading.remove(&id) else {
            return;
        };
        self.soon(at, move |world| {
            let Report { outcome, peer, .. } = report;
            let (now, checked) = (world.clock.instant(world.clock.now), outcome.valid_tokens);
            search.fetch.ended(now, &mut world.consumers[at].asker.lookups, round, outcome, peer);
            search.checked = checked;
            world.look_up(at, search);
        });
    }

    fn end_fetch(&mut self, search: Search) {
        let longest = search.fetch.longest();
        let outcome = search.fetch.outcome(false);
        self.clock.log(|| format!("the fetch of {:?} ends: {outcome:?}", search.request));
        // Promise 8: it calls no more tokens valid than its last round was seen to leave right.
        assert!(outcome.valid_tokens <= search.checked, "{outcome:?}");
        let is_short = outcome.valid_tokens < longest;
        assert!(!is_short || outcome.failure.is_some(), "a fetch fell short with no reason");
        assert!(!is_short || !search.request.must_load, "a path was open, yet {outcome:?}");
    }

    /// The driver's search of the indexes takes a while, in which the session may end.
    pub fn find(&mut self, at: usize, session: SessionId, open: Open, chain: Arc<Chain>) {
        let producer = &self.producers[at];
        let find = |(rank, one): (&u32, &Shelf)| Some((*rank, one.find(&chain, open.num_tokens)?));
        let found: Option<Vec<_>> = producer.shelves.iter().map(find).collect();
        let time = self.clock.now + self.clock.draw(0..4);
        self.clock.at_sidecar(time, producer.id, move |world| {
            world.drive_producer(at, |producer, now| {
                let Some(found) = found else {
                    let failure = Reason::Evicted.because("it is no longer shared");
                    return producer.machine.found(now, session, Err(failure));
                };
                let mut loans = Vec::new();
                for (rank, prefix) in found {
                    let id = LeaseId(1 << 32 | session.0 << 8 | u64::from(rank));
                    producer.loans.insert(id, Loan { rank, prefix, tokens: open.num_tokens.0 });
                    loans.push((id, producer.sources[&rank].clone()));
                }
                producer.machine.found(now, session, Ok(loans));
            });
        });
    }
}
