//! Ranks that share prefixes and evict them, and engines that look them up and fetch them.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use kvferry::{
    handoff::{Failure, LeaseId, Open, Reason, SessionId},
    layout::{BlockId, Tokens},
    reuse::{self, Chain, Generation, Index, Match, Prefix, Query, Shape, Source},
    session::{
        Reply,
        consumer::{JobId, LoadId},
        producer::Grant,
    },
};

use crate::{
    clock::{Clock, STALL},
    consumer::Request,
    pool::{MOST_TOKENS, Pool, Prompt},
    producer::{self, Producer},
    world::{Weather, World},
};

/// One rank's side of reuse.
pub struct Shelf {
    index: Index,
    generations: BTreeMap<u32, u64>,
    /// The blocks that hold each shared text, recorded apart from the index.
    pub held: BTreeMap<u8, Vec<u32>>,
}

pub struct Loan {
    pub rank: u32,
    prefix: Prefix,
    tokens: u32,
}

/// One rank's lookup, which becomes a fetch once every sidecar has answered.
pub struct Search {
    request: Request,
    chain: Arc<Chain>,
    answers: BTreeMap<JobId, Option<Option<Match>>>,
}

fn shape(pool: &Pool) -> Shape {
    Shape::new(producer::identity().id(), pool.layout.clone()).unwrap()
}

fn token_ids(prompt: Prompt) -> reuse::Prompt {
    let ids = (0..prompt.tokens).map(|token| u64::from(prompt.text) << 32 | u64::from(token));
    reuse::Prompt::new(ids.flat_map(u64::to_le_bytes).collect(), Bytes::new()).unwrap()
}

impl Shelf {
    pub fn new(pool: &Pool) -> Self {
        Self { index: Index::new(shape(pool)), generations: BTreeMap::new(), held: BTreeMap::new() }
    }

    fn generation(&self, block: BlockId) -> Generation {
        Generation(self.generations.get(&block.0).copied().unwrap_or(0))
    }

    fn find(&self, chain: &Chain) -> Prefix {
        self.index.find(chain, |block| self.generation(block))
    }
}

impl Producer {
    fn share(&mut self, rank: u32, prompt: Prompt) {
        let pool = self.pools.get_mut(&rank).unwrap();
        let ids = pool.take(prompt.tokens);
        pool.compute(&prompt, &ids, 0..prompt.tokens);
        let shelf = self.shelves.get_mut(&rank).unwrap();
        let list = ids.iter().map(|id| (BlockId(*id), shelf.generation(BlockId(*id)))).collect();
        shelf.index.share(None, Tokens(0), token_ids(prompt), &[list]).unwrap();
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
        let tokens = self.shelves.values().map(|shelf| shelf.find(&query.chain).tokens).min();
        let ranks = self.shelves.len() as u32;
        Reply::Matched(Match { engine: producer::engine(), ranks, tokens: tokens.unwrap() })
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
        let shared = Prompt { ticket: text, text, tokens: lengths() };
        let wanted = Prompt { tokens: lengths(), ..shared };
        let evicts_early = self.clock.chance(600);
        for at in 0..self.producers.len() {
            for rank in self.producers[at].pools.keys().copied().collect::<Vec<_>>() {
                self.at_producer(0, at, move |world| world.producers[at].share(rank, shared));
                let from = self.clock.draw(0..shared.tokens.into()) as u32;
                let early = evicts_early.then(|| (start + self.clock.draw(0..60), from));
                for (time, from) in early.into_iter().chain([(start + 40 * STALL, 0)]) {
                    // An engine evicts without its sidecar, whatever state that is in.
                    self.clock.at(time, move |world| world.producers[at].evict(rank, text, from));
                }
            }
        }
        let at = self.clock.pick(&[0, 1]);
        let must_load = !evicts_early && self.weather != Weather::Hostile;
        for rank in 0..self.consumers[at].pools.len() as u32 {
            self.loads += 1;
            let cached = self.clock.pick(&[0, 0, 3, 8]);
            let request =
                Request { id: LoadId(self.loads), rank, prompt: wanted, cached, must_load };
            self.at_consumer(start, at, move |world| world.look_up(at, request));
        }
    }

    fn source(&self, prompt: Prompt) -> Source {
        Source::from(&self.ticket(prompt))
    }

    fn look_up(&mut self, at: usize, request: Request) {
        let pool = &self.consumers[at].pools[request.rank as usize];
        let chain = Arc::new(shape(pool).chain(&token_ids(request.prompt)));
        let mut answers = BTreeMap::new();
        for (address, query) in self.source(request.prompt).queries(&chain) {
            let job = self.drive_consumer(at, |machine, now| machine.query(now, address, query));
            answers.insert(job, None);
        }
        self.consumers[at].searches.push(Search { request, chain, answers });
    }

    /// A job has ended, which may be the last answer to a lookup.
    pub fn answered(&mut self, at: usize, job: JobId, reply: Result<Reply, Failure>) {
        let searches = &mut self.consumers[at].searches;
        let Some(place) = searches.iter().position(|one| one.answers.contains_key(&job)) else {
            return;
        };
        let answer = if let Ok(Reply::Matched(found)) = reply { Some(found) } else { None };
        searches[place].answers.insert(job, Some(answer));
        let Some(answers) = searches[place].answers.values().cloned().collect() else { return };
        let Search { mut request, chain, .. } = searches.remove(place);
        let found = self.source(request.prompt).combine(answers);
        assert!(found.is_some() || !request.must_load, "a path was open, yet a lookup failed");
        let shape = shape(&self.consumers[at].pools[request.rank as usize]);
        request.prompt.tokens = found.map_or(0, |(_, tokens)| shape.whole(tokens).0);
        if request.prompt.tokens > request.cached {
            self.clock.at_sidecar(self.clock.now, self.consumers[at].id, move |world| {
                world.load(at, request, Some(chain));
            });
        }
    }

    /// The driver's search of the indexes takes a while, in which the session may end.
    pub fn find(&mut self, at: usize, session: SessionId, open: Open, chain: Arc<Chain>) {
        let producer = &self.producers[at];
        let found: Vec<_> =
            producer.shelves.iter().map(|(r, one)| (*r, one.find(&chain))).collect();
        let time = self.clock.now + self.clock.draw(0..4);
        self.clock.at_sidecar(time, producer.id, move |world| {
            world.drive_producer(at, |producer, now| {
                if found.iter().any(|(_, prefix)| prefix.tokens < open.num_tokens) {
                    let failure = Reason::Evicted.because("it is no longer shared");
                    return producer.machine.found(now, session, Err(failure));
                }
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
