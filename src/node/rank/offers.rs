//! A producer rank's offers, and their growth.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use tracing::field::Empty;

use super::state::{Answer, Breach, LongRequestId, Offered, Rank, answer, check_request_id};
use crate::{
    handoff::{Cause, EngineId, Failure, LeaseId, Offer, Role, Ticket, limits},
    layout::{Blocks, BlocksError, Tokens},
    memory::{Loan, Pool},
    node::{metrics::METRICS, producer::Lease, services::Services},
    wire::{self, FieldError, pb, pb::sidecar_message::Message},
};

/// Why an offer does not become a lease, or an extension ends one.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("a {0} cannot offer; attach with role kv_producer")]
    Role(Role),
    #[error("{}", .0.message)]
    Ticket(#[from] Failure),
    #[error("the ticket names engine {named:?}, and this is {own:?}")]
    OtherEngine { named: EngineId, own: EngineId },
    #[error("the sidecar is draining")]
    Draining,
    #[error("this rank is at its limit of {} leases", limits::LEASES_PER_RANK)]
    Full,
    #[error(transparent)]
    RequestId(#[from] LongRequestId),
    #[error(transparent)]
    Field(#[from] FieldError),
    #[error("an offer needs its prompt's digest")]
    NoDigest,
    #[error("ready_tokens {ready} is more than the ticket's {num_tokens}")]
    TooManyTokens { ready: Tokens, num_tokens: Tokens },
    #[error("extra may have {} bytes", limits::EXTRA_BYTES)]
    LongExtra,
    #[error(transparent)]
    Blocks(#[from] BlocksError),
}

pub(super) fn offer(
    services: &Services,
    rank: &Arc<Rank>,
    pool: &Arc<Pool>,
    mut request: pb::Offer,
    reply: Answer,
) -> Result<(), Breach> {
    let request_id = request.request_id.clone();
    if rank.leases.lock().contains_key(&request_id) {
        return Err(Breach::AlreadyActive(request_id));
    }
    let shown_id = wire::text_for_logs(&request_id).to_owned();
    let span = tracing::error_span!(
        "lease",
        engine = rank.who.engine.as_str(),
        rank = rank.who.rank,
        request_id = shown_id,
        trace_id = Empty
    );
    let since = Instant::now();
    let (offer, blocks) = match admit(services, rank, &mut request) {
        Ok(admitted) => admitted,
        Err(why) => {
            span.in_scope(|| released(request_id, Cause::Refused, &why.to_string(), since, reply));
            return Ok(());
        }
    };
    span.record("trace_id", offer.key.id.trace_id());
    let id = LeaseId(services.producer.next_id());
    let loan = Arc::new(Loan::for_handoff(pool.clone(), blocks, &services.handoffs));
    let offered =
        Offered { id, ticket: offer.key.id, num_tokens: offer.num_tokens, loan: loan.clone() };
    rank.leases.lock().insert(request_id.clone(), offered);
    let busy = rank.work.token();
    let owner = rank.clone();
    let report = Box::new(move |cause, message: &str| {
        owner.leases.lock().remove(&request_id);
        span.in_scope(|| released(request_id, cause, message, since, reply));
        drop(busy);
    });
    let staging = rank.staging.clone();
    let (owner, identity) = (rank.who.clone(), rank.identity.id());
    let lease = Lease { owner, identity, request_id: shown_id, loan, staging, report };
    // This is a copy, so that it does not keep the whole message alive.
    let extra = Bytes::copy_from_slice(&request.extra);
    services.producer.offer(id, offer, lease, rank.source.clone(), extra);
    Ok(())
}

pub(super) fn extend(services: &Services, rank: &Rank, request: pb::Extend) {
    let Some(lease) = rank.leases.lock().get(&request.request_id).cloned() else { return };
    let ready = Tokens(request.ready_tokens);
    let blocks = part(rank, request.blocks, ready, lease.num_tokens, &request.extra);
    if blocks.is_ok_and(|blocks| lease.loan.extend(blocks)) {
        let extra = Bytes::copy_from_slice(&request.extra);
        services.producer.extend(lease.id, lease.ticket, rank.who.rank, ready, extra);
    } else {
        tracing::warn!(
            request_id = wire::text_for_logs(&request.request_id),
            "an extension must keep the lease's blocks and add valid ones; ending it"
        );
        services.producer.with_leases(|leases, now| leases.withdraw(now, lease.ticket));
    }
}

fn admit(
    services: &Services,
    rank: &Rank,
    request: &mut pb::Offer,
) -> Result<(Offer, Blocks), Refusal> {
    if !rank.role.may_offer() {
        return Err(Refusal::Role(rank.role));
    }
    let Ticket { key, num_tokens, .. } = Ticket::parse(&request.ticket)?;
    if key.engine != rank.who.engine {
        return Err(Refusal::OtherEngine { named: key.engine, own: rank.who.engine.clone() });
    }
    let ready = request.ready_tokens.map_or(num_tokens, Tokens);
    let mut check = || {
        if !services.drain.admits_offer(&rank.backlog) {
            return Err(Refusal::Draining);
        }
        if rank.leases.lock().len() >= limits::LEASES_PER_RANK {
            return Err(Refusal::Full);
        }
        check_request_id(&request.request_id)?;
        let digest = wire::digest(&request.digest)?.ok_or(Refusal::NoDigest)?;
        let lists = std::mem::take(&mut request.blocks);
        Ok((digest, part(rank, lists, ready, num_tokens, &request.extra)?))
    };
    let (digest, blocks) = check().inspect_err(|_| {
        services.producer.with_leases(|leases, now| leases.refuse(now, key.id, rank.who.rank));
    })?;
    Ok((Offer { key, rank: rank.who.rank, digest, num_tokens, ready }, blocks))
}

/// The blocks of the part of a prompt that is ready.
fn part(
    rank: &Rank,
    lists: Vec<pb::Blocks>,
    ready: Tokens,
    num_tokens: Tokens,
    extra: &[u8],
) -> Result<Blocks, Refusal> {
    if ready > num_tokens {
        return Err(Refusal::TooManyTokens { ready, num_tokens });
    }
    if extra.len() > limits::EXTRA_BYTES {
        return Err(Refusal::LongExtra);
    }
    Ok(wire::blocks(&rank.layout, lists, ready, num_tokens)?)
}

fn released(request_id: String, cause: Cause, message: &str, since: Instant, reply: Answer) {
    METRICS.lease_ended(cause, since.elapsed());
    match cause {
        Cause::Loaded | Cause::Released => tracing::debug!(%cause, "a lease ended"),
        Cause::Expired => tracing::warn!(%cause, "a lease was not loaded in time"),
        Cause::Refused => tracing::warn!(%cause, "an offer was refused: {message:?}"),
    }
    let released = pb::Released { request_id, cause: cause.to_string(), message: message.into() };
    answer(reply, Message::Released(released));
}
