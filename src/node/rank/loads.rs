//! What a consumer rank asks: holds, loads and cancels.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{Instrument, Span, field::Empty};

use super::{Answer, Attachment, Rank, already_active, answer, check_request_id};
use crate::{
    handoff::{Digest, End, Failure, Load, Outcome, Reason, Release, Ticket, limits},
    layout::Tokens,
    memory::Loan,
    node::{
        SHOWN_ID_CHARS,
        load::{Job, Progress, Report},
        metrics::{METRICS, Tally},
    },
    transport::Route,
    wire::{self, pb, pb::sidecar_message::Message as Say},
};

pub(super) struct Hold {
    ticket: Arc<Ticket>,
    digest: Option<Digest>,
    _renewing: AbortOnDropHandle<()>,
}

impl Attachment {
    /// A hold that cannot be made is dropped: its load will name the cause.
    pub(super) fn hold(&self, request: pb::Hold) {
        let (node, rank) = (self.node.clone(), self.rank.clone());
        let pb::Hold { request_id, ticket, digest } = request;
        let (Ok(ticket), Ok(digest)) = (Ticket::parse(&ticket), wire::digest(&digest)) else {
            return;
        };
        let mut holds = self.rank.holds.lock();
        if holds.len() >= limits::HOLDS_PER_RANK {
            return tracing::warn!("a rank is at its limit of {} holds", limits::HOLDS_PER_RANK);
        }
        if !rank.role.may_load() || check_request_id(&request_id).is_err() {
            return;
        }
        let ticket = Arc::new(ticket);
        let (held, id) = (ticket.clone(), request_id.clone());
        let renewing = AbortOnDropHandle::new(tokio::spawn(async move {
            node.hold(&held).await;
            let mut holds = rank.holds.lock();
            if holds.get(&id).is_some_and(|hold| Arc::ptr_eq(&hold.ticket, &held)) {
                holds.remove(&id);
            }
        }));
        holds.insert(request_id, Hold { ticket, digest, _renewing: renewing });
    }

    pub(super) fn cancel(&self, request_id: &str) {
        if let Some(load) = self.rank.loads.lock().get(request_id) {
            load.cancel.cancel();
        }
        let hold = self.rank.holds.lock().remove(request_id);
        if let Some(Hold { ticket, digest: Some(digest), .. }) = hold {
            self.node.release_later(&ticket, Release::GaveUp(digest, self.rank.who.clone()));
        }
    }

    pub(super) fn load(&self, request: pb::Load, reply: Answer) -> Result<(), String> {
        let (rank, request_id) = (self.rank.clone(), request.request_id.clone());
        if rank.loads.lock().contains_key(&request_id) {
            return Err(already_active(&request_id));
        }
        rank.holds.lock().remove(&request_id);
        let shown = wire::clip(&request_id, SHOWN_ID_CHARS);
        let (engine, number) = (rank.who.engine.as_str(), rank.who.rank);
        // At the level of errors, so that no filter leaves a warning without its request id.
        let span = tracing::error_span!(
            "load",
            engine,
            rank = number,
            request_id = shown,
            trace_id = Empty
        );
        let _entered = span.enter();
        let job = match self.new_job(request) {
            Ok(job) => job,
            Err(outcome) => {
                let report = Report {
                    outcome,
                    routes: BTreeSet::new(),
                    extra: Bytes::new(),
                    tally: Tally::default(),
                };
                finish(request_id, report, reply);
                return Ok(());
            }
        };
        rank.loads.lock().insert(request_id.clone(), job.progress.clone());
        let run = async move {
            let report = job.run().await;
            rank.loads.lock().remove(&request_id);
            finish(request_id, report, reply);
        };
        self.rank.work.spawn(run.instrument(span.clone()));
        Ok(())
    }

    /// A load that has bytes to move, or else its outcome.
    fn new_job(&self, request: pb::Load) -> Result<Job, Outcome> {
        if let Some(outcome) = self.bypass(&request) {
            return Err(outcome);
        }
        let Self { node, rank, pool, .. } = self;
        let cached = Tokens(request.cached_tokens);
        let new_state =
            |tokens| Load::new(rank.policy, tokens, cached, rank.layout.keeps_prefixes());
        let (ticket, digest) = identify(rank, &request)
            .map_err(|failure| new_state(cached).outcome(End::Broken(failure)))?;
        Span::current().record("trace_id", ticket.key.id.trace_id());
        let (state, tokens) = (new_state(ticket.num_tokens), ticket.num_tokens);
        if cached >= tokens {
            node.release_later(&ticket, Release::Unneeded(digest, rank.who.clone()));
            return Err(state.outcome(End::Complete));
        }
        let blocks = wire::blocks(&rank.layout, request.blocks, tokens, tokens)
            .and_then(|blocks| blocks.check_distinct(&rank.layout, cached).map(|()| blocks))
            .map_err(|error| {
                node.release_later(&ticket, Release::GaveUp(digest, rank.who.clone()));
                state.outcome(End::Broken(Reason::InvalidRequest.because(error)))
            })?;
        let (state, cancel) = (Mutex::new(state), CancellationToken::new());
        Ok(Job {
            node: node.clone(),
            rank: rank.clone(),
            request_id: request.request_id,
            ticket,
            digest,
            cached,
            loan: Arc::new(Loan::new(pool.clone(), blocks)),
            progress: Arc::new(Progress {
                state,
                started: Instant::now(),
                queued: Default::default(),
                cancel,
            }),
        })
    }
}

/// The ticket and prompt of a load that this rank may make.
fn identify(rank: &Rank, request: &pb::Load) -> Result<(Ticket, Digest), Failure> {
    if !rank.role.may_load() {
        return Err(Reason::WrongRole.because(
            "a kv_producer cannot load; send this request to a kv_consumer, or drop its ticket",
        ));
    }
    let ticket = Ticket::parse(&request.ticket)?;
    let digest = check_request_id(&request.request_id).and_then(|()| wire::digest(&request.digest));
    let digest = digest.map_err(|why| Reason::InvalidRequest.because(why))?.ok_or_else(|| {
        Reason::PromptMismatch.because(format!(
            "the ticket covers {} tokens, and this prompt is shorter; send each request the ticket \
             of its own prefill",
            ticket.num_tokens
        ))
    })?;
    Ok((ticket, digest))
}

fn finish(request_id: String, Report { outcome, routes, extra, tally }: Report, reply: Answer) {
    let join = |name: fn(&Route) -> &'static str| {
        routes.iter().map(name).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join("+")
    };
    let (transport, fabric) = (join(|route| route.transport), join(|route| route.fabric.as_str()));
    METRICS.load_ended(&outcome, &tally, &transport, &fabric);
    let Outcome { status, valid_tokens: Tokens(valid_tokens), failure } = outcome;
    let (status, Tally { bytes, took, queued, .. }) = (status.as_str(), tally);
    match &failure {
        None => {
            tracing::debug!(status, valid_tokens, transport, fabric, bytes, ?took, queued = ?queued.unwrap_or(took), "a load ended")
        }
        Some(Failure { reason, message }) => {
            tracing::warn!(status, %reason, valid_tokens, transport, fabric, bytes, ?took, "a load broke: {message:?}");
        }
    }
    let (status, failure) = (status.into(), failure.map(Into::into));
    let outcome =
        pb::Outcome { request_id, status, valid_tokens, failure, transport, fabric, extra };
    answer(reply, Say::Outcome(outcome));
}
