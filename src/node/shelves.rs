//! The ranks that have reuse, each with its *shelf*: what it shares, and its engine's partners.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::Semaphore, task::spawn_blocking};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{driver::panicked, savings::Savings};
use crate::{
    handoff::{Address, Consumer, EngineId, Failure, Open, Reason, limits},
    layout::{Blocks, Tokens},
    memory::{DeviceStaging, Generations, Guard, Loan, Pool},
    reuse::{self, Census, Chain, Index, Match, Partners, Prefix, Query, Shape, Share, Sharer},
    session::Source,
};

/// Work on fewer tokens than this takes less time than handing it to another thread.
const SHORT_PROMPT: Tokens = Tokens(4096);
/// The engines with no rank attached whose partners are remembered.
const ABSENT_ENGINES: usize = 64;

/// Does work whose time grows with a prompt, and keeps a long one's off the control threads.
pub(super) async fn for_prompt<T: Send + 'static>(
    tokens: Tokens,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    if tokens < SHORT_PROMPT {
        return Ok(work());
    }
    spawn_blocking(work).await.map_err(|_| panicked())
}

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
    ) -> Self {
        Self {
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

    pub fn insert(&self, share: Share) {
        // Whoever sees a block counted can then find it, since the lock is taken first.
        let mut index = self.index.write();
        self.census.record(&share);
        index.insert(share);
    }

    /// Lends the first `tokens` of a prefix that was found here, unless the rank has detached.
    pub fn lend(&self, prefix: Prefix, tokens: Tokens) -> Option<(Loan, TaskTrackerToken)> {
        let attached = self.pool.lock();
        let (pool, work) = attached.as_ref()?;
        let blocks = Blocks::new(&pool.layout, prefix.block_ids(), tokens, tokens).ok()?;
        let guard = Guard { generations: self.generations.clone(), prefix };
        Some((Loan::guarded(pool.clone(), blocks, guard), work.token()))
    }

    fn find(&self, chain: &Chain) -> Prefix {
        self.index.read().find(chain, |block| self.generations.get(block))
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

    pub fn handed_off(&self, engine: &EngineId, to: &Consumer, address: Address) {
        if let Some(engine) = self.engines.lock().get_mut(engine) {
            engine.partners.add_rank(to, address);
        }
    }

    /// Answers a peer's lookup.
    pub async fn answer(&self, query: Query) -> Option<Match> {
        let is_here = |shelves: &Vec<Arc<Shelf>>| {
            let named = query.engine.as_ref().map(|_| query.ranks);
            let wanted = shelves.first().map(|shelf| named.unwrap_or(shelf.who.num_ranks));
            wanted == Some(shelves.len() as u32)
        };
        let mut engines = match &query.engine {
            Some(engine) => vec![self.of(engine)],
            None => self.all(),
        };
        engines.retain(is_here);
        let chain = query.chain;
        let tokens = chain.tokens();
        let matched = move |shelves: Vec<Arc<Shelf>>| {
            let tokens = shelves.iter().map(|shelf| shelf.find(&chain).tokens).min()?;
            Some(Match {
                engine: shelves[0].who.engine.clone(),
                ranks: shelves.len() as u32,
                tokens,
            })
        };
        let best = || engines.into_iter().filter_map(matched).max_by_key(|one| one.tokens);
        for_prompt(tokens, best).await.ok()?.filter(|best| best.tokens > Tokens(0))
    }

    /// Finds, on each rank of its engine, the prefix that a peer wants to fetch.
    pub async fn find(
        &self,
        open: &Open,
        chain: Arc<Chain>,
    ) -> Result<Vec<(Arc<Shelf>, Prefix)>, Failure> {
        let shelves = self.of(&open.key.engine);
        let tokens = chain.tokens();
        let find = move |shelf: Arc<Shelf>| {
            let prefix = shelf.find(&chain);
            (shelf, prefix)
        };
        let found: Vec<_> = for_prompt(tokens, || shelves.into_iter().map(find).collect()).await?;
        let is_whole = found.iter().all(|(_, prefix)| prefix.tokens >= open.num_tokens);
        match is_whole && !found.is_empty() && found.len() == open.ranks as usize {
            true => Ok(found),
            false => Err(Reason::Evicted.because("the source no longer shares all of the prefix")),
        }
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
