//! A consumer rank's loads: checking what it asks, and giving it the outcome.

use std::sync::{Arc, atomic::Ordering};

use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, field::Empty};

use super::{
    fetches,
    outcomes::{Owed, finish_load},
    state::{Answer, Breach, Rank, Running, check_request_id},
};
use crate::{
    cache::Origin,
    handoff::{Digest, End, Failure, Load, Outcome, Policy, Reason, Release, Status, Ticket},
    layout::{Blocks, Tokens},
    memory::{Loan, Pool},
    node::services::Services,
    reuse::Shape,
    reuse::Source,
    session::consumer::{LoadId, LoadRequest, Report},
    wire::{self, pb},
};

/// Dynamo's name for a request that decode should prefill itself.
const BYPASS_REMOTE_PREFILL: &str = "x-bypass-remote-prefill";

/// With `prompt`, a load whose lease is gone takes what the ticket's engine still shares.
pub(super) fn load(
    services: &Arc<Services>,
    rank: &Arc<Rank>,
    pool: &Arc<Pool>,
    request: pb::Load,
    prompt: Option<pb::Prompt>,
    reply: Answer,
) -> Result<(), Breach> {
    let request_id = request.request_id.clone();
    if rank.loads.lock().contains_key(&request_id) {
        return Err(Breach::AlreadyActive(request_id));
    }
    rank.holds.lock().remove(&request_id);
    // At the level of errors, so that no filter leaves a warning without its request id.
    let span = tracing::error_span!(
        "load",
        engine = rank.who.engine.as_str(),
        rank = rank.who.rank,
        request_id = wire::text_for_logs(&request_id),
        trace_id = Empty
    );
    // The worker could not tell a shorter prefix, or one without some groups, from part of its load.
    let is_plain = |shape: &Shape| !shape.has_ends() && !shape.leaves_out_groups();
    let may_fetch = rank.shelf.as_ref().is_some_and(|shelf| is_plain(&shelf.shape))
        && rank.policy == Policy::Recompute;
    let fallback = prompt.filter(|_| may_fetch).map(|prompt| pb::FetchPrefix {
        request_id: request_id.clone(),
        prompt: Some(prompt),
        blocks: request.blocks.clone(),
        cached_tokens: 0,
        sources: vec![request.ticket.clone()],
        exact: false,
    });
    let keeps = rank.shelf.as_ref().filter(|shelf| shelf.keeper.is_some());
    let kept = keeps
        .cloned()
        .zip(keeps.and_then(|shelf| request.blocks.get(shelf.shape.attention()?.0).cloned()));
    let id = services.consumer.next_load();
    let (request, blocks) = match span.in_scope(|| admit(services, rank, id, request)) {
        Ok(admitted) => admitted,
        Err(outcome) => {
            let owed = Owed { history: &services.history, who: &rank.who, request_id, reply };
            span.in_scope(|| finish_load(owed, Report::immediate(outcome)));
            return Ok(());
        }
    };
    let cancelled = CancellationToken::new();
    let running = Running { load: Some(id), cancelled: cancelled.clone() };
    rank.loads.lock().insert(request_id.clone(), running);
    let pages = (
        Arc::new(Loan::for_handoff(pool.clone(), blocks, &services.handoffs)),
        rank.staging.clone(),
    );
    let claim = (request.ticket.key.id, request.digest);
    let partner = rank.shelf.as_ref().map(|_| Source::from(&request.ticket));
    let fallback = fallback.map(|fetch| (fetch, pool.clone()));
    let busy = rank.work.token();
    let parts = (services.clone(), rank.clone());
    let finish = move |report| {
        let (services, rank) = parts;
        rank.loads.lock().remove(&request_id);
        finish_load(Owed { history: &services.history, who: &rank.who, request_id, reply }, report);
        drop(busy);
    };
    let parts = (services.clone(), rank.clone());
    let tell = move |mut report: Report| {
        let (services, rank) = parts;
        rank.claims.lock().release(id.0, claim);
        if let Some(partner) = partner.filter(|_| report.outcome.status == Status::Loaded) {
            services.lookups.with(|lookups, _| lookups.delivered(&partner));
            if let Some((shelf, blocks)) = kept {
                let origin = Origin { source: partner.clone(), is_handoff: true };
                services.shelves.note_origin(&shelf, &blocks.ids, report.num_tokens, origin);
            }
            services.shelves.loaded_from(&rank.who.engine, partner);
        }
        let is_gone =
            report.outcome.failure.as_ref().is_some_and(|why| why.reason == Reason::LeaseGone);
        let Some((mut fetch, pool)) = fallback.filter(|_| is_gone) else {
            return span.in_scope(|| finish(report));
        };
        fetch.cached_tokens = report.outcome.valid_tokens.0;
        let fetching = fetches::start(&services, &rank, &pool, fetch, report.num_tokens, cancelled);
        drop(pool);
        let fetch_and_finish = async move {
            let fetched = fetching.await;
            report.outcome.valid_tokens = fetched.outcome.valid_tokens;
            report.routes.extend(fetched.routes);
            report.phases += fetched.phases;
            finish(report);
        };
        services.wiring().control.spawn(fetch_and_finish.instrument(span));
    };
    services.consumer.load(id, request, pages, Box::new(tell));
    Ok(())
}

/// Ends a load or a fetch.
pub(super) fn cancel(services: &Services, rank: &Rank, request_id: &str) {
    let Some(running) = rank.loads.lock().get(request_id).cloned() else { return };
    running.cancelled.cancel();
    running.load.into_iter().for_each(|load| services.consumer.cancel(load));
}

/// Returns a load that has bytes to move, with its blocks claimed, or else its outcome.
fn admit(
    services: &Services,
    rank: &Rank,
    id: LoadId,
    request: pb::Load,
) -> Result<(LoadRequest, Blocks), Outcome> {
    let cached = Tokens(request.cached_tokens);
    if request.annotations.iter().any(|name| name == BYPASS_REMOTE_PREFILL) {
        return Err(bypass(services, rank, &request));
    }
    let outcome = |tokens, end| Load::new(rank.policy, tokens, cached, &rank.layout).outcome(end);
    let (ticket, digest) =
        identify(rank, &request).map_err(|failure| outcome(cached, End::Broken(failure)))?;
    Span::current().record("trace_id", ticket.key.id.trace_id());
    let tokens = ticket.num_tokens;
    if cached >= tokens {
        services.consumer.release(&ticket, Release::Unneeded(digest, rank.who.clone()));
        return Err(outcome(tokens, End::Complete));
    }
    let shown_id = wire::text_for_logs(&request.request_id);
    let claim = || -> Result<Blocks, Box<dyn std::error::Error>> {
        let blocks = wire::blocks(&rank.layout, request.blocks, tokens, tokens)?;
        let written = blocks.written(&rank.layout, cached)?;
        rank.claim(id.0, (ticket.key.id, digest), shown_id, written)?;
        Ok(blocks)
    };
    let blocks = claim().map_err(|error| {
        services.consumer.release(&ticket, Release::GaveUp(digest, rank.who.clone()));
        outcome(tokens, End::Broken(Reason::InvalidRequest.because(error)))
    })?;
    let request = LoadRequest {
        shares_at: rank.shelf.as_ref().map(|_| services.wiring().settings.advertise.clone()),
        ..rank.load_request(shown_id.into(), ticket, digest, cached)
    };
    Ok((request, blocks))
}

/// The outcome of a load whose annotations ask for none. Nothing about its ticket can fail it.
fn bypass(services: &Services, rank: &Rank, request: &pb::Load) -> Outcome {
    if let Ok(ticket) = Ticket::parse(&request.ticket)
        && let Ok(Some(digest)) = wire::digest(&request.digest)
    {
        services.consumer.release(&ticket, Release::GaveUp(digest, rank.who.clone()));
    }
    services.bypasses.fetch_add(1, Ordering::Relaxed);
    Outcome { status: Status::Bypassed, valid_tokens: Tokens(request.cached_tokens), failure: None }
}

/// The ticket and prompt of a load that this rank may make.
fn identify(rank: &Rank, request: &pb::Load) -> Result<(Ticket, Digest), Failure> {
    if !rank.role.may_load() {
        return Err(Reason::WrongRole.because(
            "a kv_producer cannot load; send this request to a kv_consumer, or drop its ticket",
        ));
    }
    let ticket = Ticket::parse(&request.ticket)?;
    check_request_id(&request.request_id).map_err(|why| Reason::InvalidRequest.because(why))?;
    let digest =
        wire::digest(&request.digest).map_err(|why| Reason::InvalidRequest.because(why))?;
    let digest = digest.ok_or_else(|| {
        Reason::PromptMismatch.because(format!(
            "the ticket covers {} tokens, and this prompt is shorter; send each request the ticket \
             of its own prefill",
            ticket.num_tokens
        ))
    })?;
    Ok((ticket, digest))
}
