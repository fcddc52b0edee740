//! A rank's fetches. Each looks for the longest prefix on offer and loads it, and after a cut looks
//! again for the rest. However it goes, the rank is told only how many tokens it now has.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    outcomes::{Owed, finish_fetch},
    state::{Answer, Breach, Rank, Running, check_request_id},
};
use crate::{
    handoff::{Digest, Failure, Key, Outcome, Policy, Reason, Status, Ticket, TicketId, limits},
    layout::{Blocks, Tokens},
    memory::{Loan, Pool},
    node::{
        driver::panicked, lookup::Search, metrics::METRICS, services::Services, shelves::Shelf,
    },
    reuse::{Prompt, Source},
    session::consumer::{LoadRequest, Phase, Report},
    wire::{self, pb},
};

/// A source that keeps evicting is not worth more tries than these.
const ROUNDS: usize = 3;
/// A fetch proves its prompt by its keys, so it has no digest.
const NO_DIGEST: Digest = Digest([0; 32]);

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
    let admitted = Fetch::admit(services, rank, pool, request, most, cancelled);
    let (services, shelf) = (services.clone(), rank.shelf.clone());
    async move {
        let began = Instant::now();
        let outcome = Outcome { status: Status::Fetched, valid_tokens: cached, failure: None };
        let mut report = Report { cached, num_tokens: cached, ..Report::immediate(outcome) };
        let result = match admitted {
            Ok(fetch) => fetch.run(&sources, &mut report).await,
            Err(failure) => Err(failure),
        };
        report.outcome.failure = result.err().filter(|_| report.outcome.status == Status::Fetched);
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

/// Its blocks are claimed for as long as it lives.
struct Fetch {
    services: Arc<Services>,
    rank: Arc<Rank>,
    shelf: Arc<Shelf>,
    pool: Arc<Pool>,
    request_id: Arc<str>,
    prompt: Prompt,
    blocks: Vec<pb::Blocks>,
    claim: TicketId,
    cancelled: CancellationToken,
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.rank.claims.lock().release(0, (self.claim, NO_DIGEST));
    }
}

impl Fetch {
    fn admit(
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
        let lengths = request.blocks.iter().map(|list| list.ids.len());
        prompt.truncate(shelf.shape.covered(prompt.tokens().min(most), lengths));
        let fetch = Self {
            services: services.clone(),
            rank: rank.clone(),
            shelf,
            pool: pool.clone(),
            request_id: wire::text_for_logs(&request.request_id).into(),
            prompt,
            blocks: request.blocks,
            claim: TicketId(rand::random()),
            cancelled,
        };
        let blocks = fetch.blocks(fetch.prompt.tokens())?;
        let written =
            blocks.written(&rank.layout, Tokens(request.cached_tokens)).map_err(invalid)?;
        rank.claim(0, (fetch.claim, NO_DIGEST), &fetch.request_id, written).map_err(invalid)?;
        Ok(fetch)
    }

    fn blocks(&self, tokens: Tokens) -> Result<Blocks, Failure> {
        wire::blocks(&self.rank.layout, self.blocks.clone(), tokens, tokens).map_err(invalid)
    }

    /// An error says why there are fewer tokens than there might have been.
    async fn run(self, named: &[Bytes], report: &mut Report) -> Result<(), Failure> {
        let Self { services, shelf, cancelled, .. } = &self;
        if report.cached >= self.prompt.tokens() {
            return Ok(());
        }
        let _room = shelf.searches.try_acquire().map_err(|_| {
            let limit = limits::SEARCHES_PER_RANK;
            Reason::Overloaded.because(format!("this rank has {limit} lookups and fetches running"))
        })?;
        let mut search = Search::new(services, shelf, self.prompt.clone(), named).await?;
        let mut cut = None;
        for _ in 0..ROUNDS {
            let Some(best) = cancelled.run_until_cancelled(search.best(services, shelf)).await
            else {
                break;
            };
            if let Some((address, time)) = search.unanswered.take() {
                report.phases[Phase::Connect] += time;
                report.peer = Some(address);
            }
            let valid = report.outcome.valid_tokens;
            let Some((place, source, tokens)) = best.filter(|best| best.2 > valid) else { break };
            report.num_tokens = report.num_tokens.max(tokens);
            // This is all that is sure if the round gives no report.
            report.outcome.valid_tokens = self.rank.layout.untouched(valid);
            let round = self.load(&search, &source, valid, tokens).await?;
            // It is below `valid` if the round may have overwritten some of those.
            let left = round.outcome.valid_tokens;
            report.outcome.valid_tokens = left.min(valid).max(shelf.shape.whole(left));
            report.routes.extend(round.routes);
            report.bytes += round.bytes;
            if round.phases.total() >= report.phases.total() {
                report.peer = round.peer;
            }
            report.phases += round.phases;
            report.queued = report.queued.or(round.queued);
            let Some(failure) = round.outcome.failure else { break };
            if failure.reason != Reason::Evicted {
                search.sources.remove(place);
            }
            if matches!(failure.reason, Reason::Stalled | Reason::TransportError | Reason::Corrupt)
            {
                services.shelves.with_backoff(|backoff, now| {
                    source.addresses().for_each(|at| backoff.failed(now, at, failure.clone()));
                });
            }
            cut = Some(failure);
        }
        let valid = report.outcome.valid_tokens;
        if cancelled.is_cancelled() && (valid < report.num_tokens || valid <= report.cached) {
            report.outcome.status = Status::Cancelled;
        }
        let why = cut.filter(|_| valid < report.num_tokens);
        why.or(search.failure.filter(|_| valid <= report.cached)).map_or(Ok(()), Err)
    }

    async fn load(
        &self,
        search: &Search,
        source: &Source,
        cached: Tokens,
        num_tokens: Tokens,
    ) -> Result<Report, Failure> {
        let Self { services, rank, .. } = self;
        let engine = source.engine.clone().ok_or_else(panicked)?;
        let key = Key { engine, id: TicketId(rand::random()) };
        let ticket = Ticket { key, sidecars: source.sidecars.clone(), num_tokens };
        let request = LoadRequest {
            policy: Policy::Recompute,
            chain: Some(search.chain.clone()),
            ..rank.load_request(self.request_id.clone(), ticket, NO_DIGEST, cached)
        };
        let loan = Arc::new(Loan::new(self.pool.clone(), self.blocks(num_tokens)?));
        let id = services.consumer.next_load();
        let (tell, mut told) = oneshot::channel();
        let tell = Box::new(move |report| drop(tell.send(report)));
        services.consumer.load(id, request, (loan, rank.staging.clone()), tell);
        let report = match self.cancelled.run_until_cancelled(&mut told).await {
            Some(report) => report,
            None => {
                services.consumer.cancel(id);
                told.await
            }
        };
        report.map_err(|_| panicked())
    }
}

fn invalid(why: impl std::fmt::Display) -> Failure {
    Reason::InvalidRequest.because(why)
}
