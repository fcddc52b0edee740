//! The ranks that have reuse, each with its *shelf*: what it shares, and its engine's partners.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    cache::{Cache, Keeper},
    driver::for_prompt,
    lending::{Lender, Lending},
    savings::Savings,
};
use crate::{
    cache::{Origin, Shard},
    handoff::{Address, Consumer, EngineId, Failure, Open, Reason, limits},
    layout::{BlockId, Blocks, Tokens},
    memory::{DeviceStaging, Generations, Guard, Loan, Pool},
    reuse::{
        self, Census, Chain, Holding, Index, Key, Partners, Prefix, Query, Reach, Shape, Share,
        Sharer,
    },
    session::Source,
};

/// The engines with no rank attached whose partners are remembered.
const ABSENT_ENGINES: usize = 64;

pub(super) struct Shelf {
    pub who: Consumer,
    pub shape: Shape,
    pub source: Arc<Source>,
    pub staging: Arc<DeviceStaging>,
    pub generations: Arc<Generations>,
    /// Only the rank's shares take this lock, and they come one at a time.
    pub sharer: Mutex<Sharer>,
    index: RwLock<Index>,
    census: Census,
    /// Room for the lookups and fetches that this rank has running.
    pub searches: Arc<Semaphore>,
    pub savings: Savings,
    /// These keep its attention and its end points, if it has them and the node has a cache.
    pub keeper: Option<Keeper>,
    end_keeper: Option<Keeper>,
    /// Set while the rank is attached, with the tracker of the work that its detaching waits for.
    pool: Mutex<Option<(Arc<Pool>, TaskTracker)>>,
}

impl Shelf {
    pub fn new(
        who: Consumer,
        shape: Shape,
        source: Arc<Source>,
        staging: Arc<DeviceStaging>,
        generations: Generations,
        cache: Option<&Arc<Cache>>,
    ) -> Self {
        let keeper = |shard: fn(&Shape) -> Option<Shard>| {
            Some(Keeper::new(cache?, &who, &shape, shard(&shape)?))
        };
        Self {
            keeper: keeper(Shard::of_attention),
            end_keeper: keeper(Shard::of_ends),
            who,
            sharer: Mutex::new(Sharer::new(shape.clone())),
            index: RwLock::new(Index::new(&shape)),
            census: Census::new(&shape),
            shape,
            source,
            staging,
            generations: Arc::new(generations),
            searches: Arc::new(Semaphore::new(limits::SEARCHES_PER_RANK)),
            savings: Savings::default(),
            pool: Mutex::default(),
        }
    }

    pub fn keepers(&self) -> impl Iterator<Item = &Keeper> {
        self.keeper.iter().chain(&self.end_keeper)
    }

    pub fn insert(&self, share: Share) {
        // Whoever sees a block counted can then find it, since the lock is taken first.
        let mut index = self.index.write();
        self.census.record(&share);
        index.insert(share, |block| self.generations.get(block));
    }

    /// Lends the first `tokens` of a prefix that was found here, unless the rank has detached.
    pub fn lend(&self, prefix: Prefix, tokens: Tokens) -> Option<(Loan, TaskTrackerToken)> {
        let attached = self.pool.lock();
        let (pool, work) = attached.as_ref()?;
        let blocks = Blocks::new(self.shape.layout(), prefix.block_ids(), tokens, tokens).ok()?;
        let guard = Guard { generations: self.generations.clone(), prefix };
        Some((Loan::guarded(pool.clone(), blocks, guard), work.token()))
    }

    fn lending(&self, prefix: Prefix, tokens: Tokens) -> Option<Lending> {
        let (loan, busy) = self.lend(prefix, tokens)?;
        let (staging, source) = (self.staging.clone(), self.source.clone());
        Some(Lending { owner: self.who.clone(), loan, staging, source, held: Box::new(busy) })
    }

    /// As in [`Index::to_keep`].
    pub fn to_keep(&self, shard: &Shard, keys: &[Key]) -> Option<(Prefix, usize)> {
        self.index.read().to_keep(&shard.shape, keys, |block| self.generations.get(block))
    }

    /// As in [`Index::keys_to`].
    pub fn keys_to(&self, last: Key) -> Option<Vec<Key>> {
        self.index.read().keys_to(last, |block| self.generations.get(block))
    }

    fn reach(&self, chain: &Chain) -> Reach {
        self.index.read().reach(chain, |block| self.generations.get(block))
    }

    fn find(&self, chain: &Chain, tokens: Tokens) -> Option<Prefix> {
        self.index.read().find_whole(chain, tokens, |block| self.generations.get(block))
    }
}

#[derive(Default)]
struct Engine {
    shelves: BTreeMap<u32, Arc<Shelf>>,
    partners: Partners,
    /// When its last rank here detached. It keeps its partners, since it may only be asleep.
    left: Option<Instant>,
}

/// The drivers take its lock, so call no driver under it.
#[derive(Default)]
pub(super) struct Shelves {
    engines: Mutex<BTreeMap<EngineId, Engine>>,
}

impl Shelves {
    pub fn open(&self, shelf: &Arc<Shelf>, pool: Arc<Pool>, work: TaskTracker) {
        *shelf.pool.lock() = Some((pool, work));
        let mut engines = self.engines.lock();
        let engine = engines.entry(shelf.who.engine.clone()).or_default();
        engine.shelves.insert(shelf.who.rank, shelf.clone());
        engine.left = None;
    }

    /// No further loan is made of the shelf's pool.
    pub fn close(&self, shelf: &Shelf) {
        shelf.pool.lock().take();
        let mut engines = self.engines.lock();
        let Some(engine) = engines.get_mut(&shelf.who.engine) else { return };
        engine.shelves.remove(&shelf.who.rank);
        engine.left = engine.shelves.is_empty().then(Instant::now);
        let absent = || engines.iter().filter_map(|(id, engine)| Some((engine.left?, id)));
        if absent().count() > ABSENT_ENGINES
            && let Some(longest) = absent().min().map(|(_, id)| id.clone())
        {
            engines.remove(&longest);
        }
    }

    /// An engine's shelves on this sidecar, in order of rank.
    pub fn of(&self, engine: &EngineId) -> Vec<Arc<Shelf>> {
        let engines = self.engines.lock();
        engines.get(engine).into_iter().flat_map(|one| one.shelves.values().cloned()).collect()
    }

    pub fn partners(&self, engine: &EngineId) -> Vec<reuse::Source> {
        self.engines.lock().get(engine).map(|one| one.partners.sources()).unwrap_or_default()
    }

    pub fn log_savings(&self, shelf: &Shelf) {
        shelf.savings.log_if_due(&shelf.who, || self.partners(&shelf.who.engine));
    }

    pub fn loaded_from(&self, engine: &EngineId, source: reuse::Source) {
        if let Some(engine) = self.engines.lock().get_mut(engine) {
            engine.partners.add(source);
        }
    }

    /// A rank has loaded or fetched the first `tokens` of these blocks of its first attention
    /// group. The first of an engine's ranks here sees to it that only one sidecar goes on keeping them.
    pub fn note_origin(&self, shelf: &Shelf, blocks: &[u32], tokens: Tokens, origin: Origin) {
        let Some((keeper, (g, group))) = shelf.keeper.as_ref().zip(shelf.shape.attention()) else {
            return;
        };
        let is_first = |engine: &Engine| engine.shelves.keys().next() == Some(&shelf.who.rank);
        let whole = shelf.shape.whole(tokens).0 / group.span();
        if self.engines.lock().get(&shelf.who.engine).is_some_and(is_first)
            && let Some(&last) = blocks.get(..whole as usize).and_then(<[u32]>::last)
        {
            let last = shelf.shape.table().place(g, BlockId(last));
            keeper.loaded((last, shelf.generations.get(last)), origin);
        }
    }

    pub fn handed_off(&self, engine: &EngineId, to: &Consumer, address: Address) {
        if let Some(engine) = self.engines.lock().get_mut(engine) {
            engine.partners.add_rank(to, address);
        }
    }

    /// The addresses of all engines' partners.
    pub fn all_partners(&self) -> BTreeSet<Address> {
        let sources: Vec<_> =
            self.engines.lock().values().flat_map(|one| one.partners.sources()).collect();
        sources.iter().flat_map(reuse::Source::addresses).cloned().collect()
    }

    /// Whether any engine that a query is about may share its prompt up to this key.
    pub fn may_reach(&self, query: &Query, key: Key) -> bool {
        let mut asked = self.all().into_iter().flatten();
        asked.any(|shelf| query.engines.include(&shelf.who.engine) && shelf.index.read().knows(key))
    }

    /// How much of a chain all ranks here share, for each engine that a query is about.
    pub fn holdings(&self, query: &Query) -> Vec<Holding> {
        let holding = |shelves: Vec<Arc<Shelf>>| {
            let who =
                &shelves.first().filter(|first| query.engines.include(&first.who.engine))?.who;
            let Reach { tokens, ends } =
                shelves.iter().map(|shelf| shelf.reach(&query.chain)).reduce(Reach::and)?;
            Some(Holding {
                engine: who.engine.clone(),
                num_ranks: who.num_ranks,
                ranks: shelves.iter().map(|shelf| shelf.who.rank).collect(),
                tokens: Some(tokens).filter(|tokens| *tokens > Tokens(0))?,
                ends,
            })
        };
        self.all().into_iter().filter_map(holding).collect()
    }

    /// Finds, on each rank of its engine, the prefix that a peer wants to fetch.
    pub async fn find(&self, open: &Open, chain: Arc<Chain>) -> Result<Vec<Lender>, Failure> {
        let shelves = self.of(&open.key.engine);
        let (tokens, wanted) = (chain.tokens(), open.num_tokens);
        let find = move |shelf: Arc<Shelf>| {
            let prefix = shelf.find(&chain, wanted)?;
            Some(Box::new(move || shelf.lending(prefix, wanted)) as Lender)
        };
        let found: Option<Vec<_>> =
            for_prompt(tokens, || shelves.into_iter().map(find).collect()).await?;
        found
            .filter(|found| !found.is_empty() && found.len() == open.ranks as usize)
            .ok_or_else(|| Reason::Evicted.because("the source no longer shares all of the prefix"))
    }

    /// The shared blocks of all ranks that have not been evicted.
    pub fn live_blocks(&self) -> usize {
        let count =
            |shelf: Arc<Shelf>| shelf.census.live_blocks(|block| shelf.generations.get(block));
        self.all().into_iter().flatten().map(count).sum()
    }

    fn all(&self) -> Vec<Vec<Arc<Shelf>>> {
        self.engines.lock().values().map(|one| one.shelves.values().cloned().collect()).collect()
    }
}
