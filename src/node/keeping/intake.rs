//! Fetches prefixes from another sidecar's cache into this one's, as that sidecar asks.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use tokio::time::sleep_until;

use crate::{
    cache::{Bequest, Refusal, Settlement, Stamp, Stop, Taken, Wish, Worth},
    handoff::{
        Address, Consumer, Device, Digest, EngineId, Identity, Key, Outcome, Policy, Reason,
        Status, Ticket, TicketId,
    },
    layout::{Blocks, Tokens},
    memory::Loan,
    node::{
        cache::{Cache, Reserved},
        services::Services,
    },
    reuse::Chain,
    session::{Secret, consumer::LoadRequest},
};

/// The calls that are served at once.
const MAX_INTAKES: usize = 1024;
/// What one load brings at most, unless one block is larger. Making room for it holds the cache's lock.
const ROUND_BYTES: u64 = 32 << 20;
const ROUND_BLOCKS: u64 = 4096;

/// One call's fetches.
struct Intake<'a> {
    services: &'a Services,
    cache: &'a Arc<Cache>,
    from: &'a Address,
    holder: &'a EngineId,
    /// The caller gives up after one stall timeout, so it is answered well before.
    deadline: Instant,
    blocks: u64,
}

/// Why a prefix is not kept whole.
enum Short {
    /// The caller no longer has it.
    Gone,
    Stopped(Stop),
}

pub(in crate::node) async fn take_bequest(services: &Services, bequest: Bequest) -> Taken {
    let Bequest { from, shard, places, prefixes, displaces } = &bequest;
    let intake = places.first().and_then(|first| Intake::new(services, from, &first.holder));
    let Some(mut intake) = intake else { return Taken::default() };
    let _busy = intake.cache.intakes.token();
    let arrived = intake.cache.with(|store, now| store.stamp(now));
    let mut taken = Taken { stop: Stop::Done, ..Taken::default() };
    for prefix in prefixes {
        let Some(keys) = shard.keys(&prefix.chain) else { return Taken::default() };
        let worth = prefix.worth(arrived);
        let displaces = if *displaces { worth } else { worth.min(Worth::sole(Stamp::EARLIEST)) };
        let wish = Wish { shard, places, parent: None, keys: &keys, worth, displaces };
        if let Err(Short::Stopped(stop)) = intake.take(wish, &prefix.chain).await {
            taken.stop = stop;
            break;
        }
        taken.prefixes += 1;
    }
    Taken { blocks: intake.blocks, ..taken }
}

pub(in crate::node) async fn take_settlement(services: &Services, settlement: Settlement) -> Taken {
    let Some(cache) = &services.cache else { return Taken::default() };
    let since = cache.with(|store, now| store.stamp(now).before(settlement.age));
    match win(services, &settlement, since).await {
        Some(blocks) => Taken { prefixes: 1, blocks, stop: Stop::Done },
        None => {
            cache.with(|store, _| store.let_go(settlement.identity, &settlement.chain, since, &[]));
            Taken { stop: Stop::Done, ..Taken::default() }
        }
    }
}

/// Takes over a prefix that this sidecar would keep for longer, and returns the blocks that it lacked.
async fn win(services: &Services, settlement: &Settlement, since: Stamp) -> Option<u64> {
    let contest = settlement.contest.as_ref()?;
    let mut intake = Intake::new(services, &contest.from, &contest.holder)?;
    let _busy = intake.cache.intakes.token();
    let ranks = services.shelves.of(&contest.producer);
    let first = ranks.first().filter(|first| first.shape.identity() == settlement.identity)?;
    let horizon = intake.cache.with(|store, now| store.horizon(now));
    (ranks.len() == first.who.num_ranks as usize && contest.is_won_by(horizon)).then_some(())?;
    for rank in &ranks {
        let keeper = rank.keeper.as_ref()?;
        let keys = settlement.chain.keys_at(keeper.shard.shape.grain())?;
        let wish = Wish { worth: Worth::sole(since), ..keeper.wish(&keys, Instant::now()) };
        intake.take(wish, &settlement.chain).await.ok()?;
    }
    Some(intake.blocks)
}

impl<'a> Intake<'a> {
    fn new(services: &'a Services, from: &'a Address, holder: &'a EngineId) -> Option<Self> {
        let cache = services.cache.as_ref().filter(|cache| cache.intakes.len() < MAX_INTAKES)?;
        let deadline = Instant::now() + services.wiring().settings.stall() / 2;
        services.is_ready().then_some(Self { services, cache, from, holder, deadline, blocks: 0 })
    }

    async fn take(&mut self, wish: Wish<'_>, chain: &Arc<Chain>) -> Result<(), Short> {
        let refused = |why| match why {
            Refusal::Cleared => Short::Stopped(Stop::Refused),
            Refusal::NoRoom | Refusal::NoParent => Short::Stopped(Stop::NoRoom),
        };
        let unit = wish.shard.tokens;
        let round = (ROUND_BYTES / wish.shard.compact.bytes).clamp(1, ROUND_BLOCKS) as usize;
        let mut kept = self.cache.with(|store, _| store.renew(wish)).map_err(refused)?;
        self.cache.arrivals.fetch_add(1, Relaxed);
        while kept < wish.blocks() {
            if Instant::now() >= self.deadline {
                return Err(Short::Stopped(Stop::Done));
            }
            let reserved = self.cache.reserve(wish.part(kept, round)).map_err(refused)?;
            let loaded = self.load(wish, chain, kept, reserved).await;
            let (reserved, outcome) = loaded.ok_or(Short::Stopped(Stop::Refused))?;
            let filled = ((outcome.valid_tokens.0 / unit) as usize).saturating_sub(kept);
            self.blocks += reserved.commit(filled, |counts| &mut counts.received);
            self.cache.arrivals.fetch_add(1, Relaxed);
            kept += filled;
            match (outcome.status, outcome.failure) {
                (Status::Loaded | Status::Cancelled, _) => {}
                (_, Some(failure)) if failure.reason == Reason::Evicted => return Err(Short::Gone),
                (_, failure) => {
                    let why = failure.map(|failure| failure.message).unwrap_or_default();
                    tracing::info!(peer = %self.from, "cannot take over a prefix: {why:?}");
                    return Err(Short::Stopped(Stop::Refused));
                }
            }
        }
        Ok(())
    }

    async fn load(
        &self,
        wish: Wish<'_>,
        chain: &Arc<Chain>,
        kept: usize,
        reserved: Reserved,
    ) -> Option<(Reserved, Outcome)> {
        let (shape, consumer) = (&wish.shard.shape, &self.services.consumer);
        // A peer's keys cannot be checked, and could continue a prefix of any length.
        let mut path = reserved.path().filter(|path| path.len() == kept)?;
        let cached = Tokens(path.len() as u32 * wish.shard.tokens);
        path.extend(&reserved.blocks);
        let num_tokens = Tokens(path.len() as u32 * wish.shard.tokens);
        let lists = wish.shard.lists(&path, num_tokens);
        let blocks = Blocks::new(shape.layout(), lists, num_tokens, num_tokens).ok()?;
        let key = Key { engine: self.holder.clone(), id: TicketId(rand::random()) };
        let request = LoadRequest {
            request_id: "".into(),
            ticket: Ticket { key, sidecars: vec![(self.from.clone(), 1)], num_tokens },
            digest: Digest::NONE,
            cached,
            consumer: Consumer { engine: self.holder.clone(), rank: 0, num_ranks: 1 },
            policy: Policy::Recompute,
            identity: Arc::new(Identity::of_id(shape.identity())),
            layout: shape.layout().clone(),
            device: Device::Host,
            chain: Some(chain.clone()),
            shares_at: None,
            secret: Secret(rand::random()),
        };
        let loan = Arc::new(Loan::new(reserved.memory.pool.clone(), blocks));
        let (pages, stop) = ((loan, self.cache.staging.clone()), sleep_until(self.deadline.into()));
        let ended = consumer.load_until(consumer.next_load(), request, pages, reserved, stop).await;
        ended.ok().map(|(reserved, report)| (reserved, report.outcome))
    }
}
