//! A rank's fetches: claiming their blocks, running the rounds that `reuse` asks for, and adding up
//! their reports.

use std::{future::pending, sync::Arc, time::Instant};

use bytes::Bytes;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    outcomes::{Owed, finish_fetch},
    state::{Answer, Breach, Rank, Running, check_request_id},
};
use crate::{
    cache::Origin,
    handoff::{Digest, Failure, Key, Outcome, Policy, Reason, Status, Ticket, TicketId, limits},
    layout::{Blocks, BlocksError, Tokens},
    memory::{Loan, Pool},
    node::{driver::panicked, metrics::METRICS, services::Services, shelves::Shelf},
    reuse::{Chain, Fetch, Lookup, Prompt, Review, Round},
    session::consumer::{LoadId, LoadRequest, Phase, Report},
    wire::{self, pb},
};

pub(super) fn fetch(
    services: &Arc<Services>,
    rank: &Arc<Rank>,
    pool: &Arc<Pool>,
    request: pb::FetchPrefix,
    reply: Answer,
) -> Result<(), Breach> {
    let request_id = request.request_id.clone();
    if rank.loads.lock().contains_key(&request_id) {
        return Err(Breach::AlreadyActive(request_id));
    }
    let span = tracing::error_span!(
        "fetch",
        engine = rank.who.engine.as_str(),
        rank = rank.who.rank,
        request_id = wire::text_for_logs(&request_id),
    );
    let cancelled = CancellationToken::new();
    let running = Running { load: None, cancelled: cancelled.clone() };
    rank.loads.lock().insert(request_id.clone(), running);
    let fetching = start(services, rank, pool, request, Tokens::MAX, cancelled);
    let busy = rank.work.token();
    let rank = rank.clone();
    let services = services.clone();
    let tell = async move {
        let report = fetching.await;
        rank.loads.lock().remove(&request_id);
        finish_fetch(
            Owed { history: &services.history, who: &rank.who, request_id, reply },
            report,
        );
        drop(busy);
    };
    tokio::spawn(tell.instrument(span));
    Ok(())
}

/// Claims the blocks of up to `most` tokens at once. The result resolves when nothing writes to them
/// any more, and it has let go of the pool by then.
pub(super) fn start(
    services: &Arc<Services>,
    rank: &Arc<Rank>,
    pool: &Arc<Pool>,
    mut request: pb::FetchPrefix,
    most: Tokens,
    cancelled: CancellationToken,
) -> impl Future<Output = Report> + use<> {
    let cached = Tokens(request.cached_tokens);
    let sources = std::mem::take(&mut request.sources);
    let admitted = Admitted::new(services, rank, pool, request, most, cancelled);
    let (services, shelf) = (services.clone(), rank.shelf.clone());
    async move {
        let began = Instant::now();
        let outcome = Outcome { status: Status::Fetched, valid_tokens: cached, failure: None };
        let mut report = Report { cached, num_tokens: cached, ..Report::immediate(outcome) };
        let result = match admitted {
            Ok(fetch) => fetch.run(&sources, &mut report).await,
            Err(failure) => Err(failure),
        };
        report.outcome.failure = result.err().or(report.outcome.failure);
        // The rest went on asking sources what they have on offer.
        let asking = began.elapsed().saturating_sub(report.phases.total());
        report.phases[Phase::WaitForOffer] += asking;
        METRICS.reuse.fetch_ended(&report);
        if let Some(shelf) = shelf {
            shelf.savings.fetched(cached, report.outcome.valid_tokens);
            services.shelves.log_savings(&shelf);
        }
        report
    }
}

/// A fetch, whose blocks are claimed for as long as it lives.
struct Admitted {
    services: Arc<Services>,
    rank: Arc<Rank>,
    shelf: Arc<Shelf>,
    pool: Arc<Pool>,
    request_id: Arc<str>,
    prompt: Prompt,
    /// For each group that takes part.
    blocks: Vec<pb::Blocks>,
    is_exact: bool,
    claim: TicketId,
    cancelled: CancellationToken,
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.rank.claims.lock().release(0, (self.claim, Digest::NONE));
    }
}

impl Admitted {
    fn new(
        services: &Arc<Services>,
        rank: &Arc<Rank>,
        pool: &Arc<Pool>,
        request: pb::FetchPrefix,
        most: Tokens,
        cancelled: CancellationToken,
    ) -> Result<Self, Failure> {
        let shelf = rank.shelf.clone().ok_or_else(|| invalid(Breach::NoReuse))?;
        check_request_id(&request.request_id).map_err(invalid)?;
        let mut prompt = wire::prompt(request.prompt)?;
        let (shape, given) = (shelf.shape.clone(), request.blocks.len());
        if given != shape.table().groups() {
            return Err(invalid(BlocksError::Groups { given, groups: shape.table().groups() }));
        }
        let lengths = shape.groups().map(|(g, group)| (group, request.blocks[g].ids.len()));
        let covered = shape.covered(prompt.tokens().min(most), lengths);
        if request.exact && (covered != prompt.tokens() || prompt.is_cut()) {
            return Err(invalid(format!(
                "an exact fetch needs whole blocks of {} tokens, and ids for all; these cover {covered}",
                shape.unit()
            )));
        }
        prompt.truncate(covered);
        let fetch = Self {
            services: services.clone(),
            rank: rank.clone(),
            shelf,
            pool: pool.clone(),
            request_id: wire::text_for_logs(&request.request_id).into(),
            prompt,
            blocks: shape.select(&request.blocks),
            is_exact: request.exact,
            claim: TicketId(rand::random()),
            cancelled,
        };
        let blocks = fetch.blocks(fetch.prompt.tokens())?;
        let soonest = if request.exact { covered } else { Tokens(0) };
        let written = blocks.written_if(shape.layout(), Tokens(request.cached_tokens), soonest);
        let written = shape.spread(written.map_err(invalid)?);
        rank.claim(0, (fetch.claim, Digest::NONE), &fetch.request_id, written).map_err(invalid)?;
        Ok(fetch)
    }

    fn blocks(&self, tokens: Tokens) -> Result<Blocks, Failure> {
        let layout = self.shelf.shape.layout();
        wire::blocks(layout, self.blocks.clone(), tokens, tokens).map_err(invalid)
    }

    /// An error says why it could not be seen through.
    async fn run(self, named: &[Bytes], report: &mut Report) -> Result<(), Failure> {
        let Self { services, shelf, cancelled, .. } = &self;
        if report.cached >= self.prompt.tokens() {
            return Ok(());
        }
        let _room = shelf.searches.try_acquire().map_err(|_| {
            let limit = limits::SEARCHES_PER_RANK;
            Reason::Overloaded.because(format!("this rank has {limit} lookups and fetches running"))
        })?;
        let lookups = &services.lookups;
        let (lookup, left_out) = lookups.prepare(shelf, self.prompt.clone(), named).await?;
        let chain = lookup.chain.clone();
        let mut fetch =
            Fetch::new(Lookup { is_exact: self.is_exact, ..lookup }, report.cached, left_out);
        let mut result = Ok(());
        while let Some(lookup) = fetch.lookup()
            && let Some(mut found) = lookups.find(lookup, cancelled.cancelled()).await
        {
            if let Some((address, time)) = found.unanswered.take() {
                report.phases[Phase::Connect] += time;
                report.peer = Some(address);
            }
            let Some((mut round, review)) = lookups.with(|all, now| fetch.found(now, all, found))
            else {
                continue;
            };
            let load = match self.load(&chain, &mut round, review).await {
                Ok(load) => load,
                Err(failure) => {
                    result = Err(failure);
                    break;
                }
            };
            if load.phases.total() >= report.phases.total() {
                report.peer = load.peer.clone();
            }
            let mut lists = shelf.shape.layout().groups().iter().zip(&self.blocks);
            if let Some((_, blocks)) = lists
                .find(|(group, _)| !group.marks_an_end())
                .filter(|_| load.outcome.valid_tokens > round.cached)
            {
                let origin = Origin { source: round.source.clone(), is_handoff: false };
                services.shelves.note_origin(shelf, &blocks.ids, load.outcome.valid_tokens, origin);
            }
            report.routes.extend(load.routes);
            report.bytes += load.bytes;
            report.phases += load.phases;
            report.queued = report.queued.or(load.queued);
            lookups.with(|all, now| fetch.ended(now, all, round, load.outcome, load.peer));
        }
        report.num_tokens = fetch.longest();
        report.outcome = fetch.outcome(cancelled.is_cancelled());
        result
    }

    async fn load(
        &self,
        chain: &Arc<Chain>,
        round: &mut Round,
        review: Instant,
    ) -> Result<Report, Failure> {
        let Self { services, rank, .. } = self;
        let Round { ref source, cached, tokens: num_tokens, .. } = *round;
        let engine = source.engine.clone().ok_or_else(panicked)?;
        let key = Key { engine, id: TicketId(rand::random()) };
        let ticket = Ticket { key, sidecars: source.sidecars.clone(), num_tokens };
        let request = LoadRequest {
            policy: Policy::Recompute,
            chain: Some(chain.clone()),
            layout: self.shelf.shape.layout().clone(),
            ..rank.load_request(self.request_id.clone(), ticket, Digest::NONE, cached)
        };
        let loan = Arc::new(Loan::new(self.pool.clone(), self.blocks(num_tokens)?));
        let id = services.consumer.next_load();
        let stop = async {
            self.cancelled.run_until_cancelled(self.given_up(id, round, review)).await;
        };
        let pages = (loan, rank.staging.clone());
        let ((), report) = services.consumer.load_until(id, request, pages, (), stop).await?;
        Ok(report)
    }

    /// Resolves only if the round is given up.
    async fn given_up(&self, id: LoadId, round: &mut Round, mut review: Instant) {
        let Services { consumer, lookups, .. } = &*self.services;
        loop {
            sleep_until(review.into()).await;
            let verdict = consumer.progress(id).map_or(Review::Done, |progress| {
                lookups.with(|all, now| round.review(now, all, progress))
            });
            match verdict {
                Review::Again(when) => review = when,
                Review::Done => return pending().await,
                Review::GiveUp => return,
            }
        }
    }
}

fn invalid(why: impl std::fmt::Display) -> Failure {
    Reason::InvalidRequest.because(why)
}
