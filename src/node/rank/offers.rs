//! What a producer rank asks: offers, and their growth.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tracing::field::Empty;

use super::{Answer, Attachment, Rank, already_active, answer, check_request_id};
use crate::{
    handoff::{Cause, Offer, Ticket, limits},
    layout::{Blocks, Tokens},
    memory::Loan,
    node::{METRICS, SHOWN_ID_CHARS, producer::Lease},
    wire::{self, pb, pb::sidecar_message::Message as Say},
};

impl Attachment {
    pub(super) fn offer(&self, mut request: pb::Offer, reply: Answer) -> Result<(), String> {
        let (rank, request_id) = (self.rank.clone(), std::mem::take(&mut request.request_id));
        if rank.leases.lock().contains_key(&request_id) {
            return Err(already_active(&request_id));
        }
        let (engine, shown) = (rank.who.engine.as_str(), wire::clip(&request_id, SHOWN_ID_CHARS));
        let span = tracing::error_span!(
            "lease",
            engine,
            rank = rank.who.rank,
            request_id = shown,
            trace_id = Empty
        );
        let since = Instant::now();
        let (offer, lease) = match self.new_lease(&request_id, request) {
            Ok(made) => made,
            Err(why) => {
                span.in_scope(|| released(request_id, Cause::Refused, &why, since, reply));
                return Ok(());
            }
        };
        span.record("trace_id", lease.ticket.trace_id());
        rank.leases.lock().insert(request_id.clone(), lease.clone());
        let busy = rank.work.token();
        let report = Box::new(move |cause, message: &str| {
            rank.leases.lock().remove(&request_id);
            span.in_scope(|| released(request_id, cause, message, since, reply));
            drop(busy);
        });
        self.node.producer.offer(offer, lease, report);
        Ok(())
    }

    fn new_lease(
        &self,
        request_id: &str,
        request: pb::Offer,
    ) -> Result<(Offer, Arc<Lease>), String> {
        let Self { node, rank, pool, .. } = self;
        if !rank.role.may_offer() {
            return Err(format!("a {} cannot offer; attach with role kv_producer", rank.role));
        }
        let Ticket { key, num_tokens, .. } =
            Ticket::parse(&request.ticket).map_err(|f| f.message)?;
        if key.engine != rank.who.engine {
            return Err(format!(
                "the ticket names engine {:?}, and this is {:?}",
                key.engine, rank.who.engine
            ));
        }
        let (ticket, ready) = (key.id, request.ready_tokens.map_or(num_tokens, Tokens));
        let check = || {
            if !node.is_ready() {
                return Err("the sidecar is draining".into());
            }
            if rank.leases.lock().len() >= limits::LEASES_PER_RANK {
                return Err(format!(
                    "this rank is at its limit of {} leases",
                    limits::LEASES_PER_RANK
                ));
            }
            check_request_id(request_id)?;
            let digest =
                wire::digest(&request.digest)?.ok_or("an offer needs its prompt's digest")?;
            Ok((digest, part(rank, request.blocks, ready, num_tokens, &request.extra)?))
        };
        let (digest, blocks) = check().inspect_err(|_: &String| {
            node.producer.drive(|machine, _| machine.refuse(ticket, rank.who.rank));
        })?;
        let lease = Lease {
            rank: rank.clone(),
            request_id: request_id.into(),
            ticket,
            num_tokens,
            loan: Arc::new(Loan::new(pool.clone(), blocks)),
            // A copy, so that it does not keep the whole message alive.
            extra: Mutex::new(Bytes::copy_from_slice(&request.extra)),
        };
        Ok((Offer { key, rank: rank.who.rank, digest, num_tokens, ready }, Arc::new(lease)))
    }

    pub(super) fn extend(&self, request: pb::Extend) {
        let Self { node, rank, .. } = self;
        let Some(lease) = rank.leases.lock().get(&request.request_id).cloned() else { return };
        let ready = Tokens(request.ready_tokens);
        let blocks = part(rank, request.blocks, ready, lease.num_tokens, &request.extra);
        if blocks.is_ok_and(|blocks| lease.loan.extend(blocks)) {
            if !request.extra.is_empty() {
                *lease.extra.lock() = Bytes::copy_from_slice(&request.extra);
            }
            node.producer
                .drive(|machine, now| machine.extend(now, lease.ticket, rank.who.rank, ready));
        } else {
            let request_id = wire::clip(&request.request_id, SHOWN_ID_CHARS);
            tracing::warn!(
                ?request_id,
                "an extension must keep the lease's blocks and add valid ones; ending it"
            );
            node.producer.drive(|machine, _| machine.withdraw(lease.ticket));
        }
    }
}

/// The blocks of the part of a prompt that is ready.
fn part(
    rank: &Rank,
    lists: Vec<pb::Blocks>,
    ready: Tokens,
    num_tokens: Tokens,
    extra: &[u8],
) -> Result<Blocks, String> {
    if ready > num_tokens {
        return Err(format!("ready_tokens {ready} is more than the ticket's {num_tokens}"));
    }
    if extra.len() > limits::EXTRA_BYTES {
        return Err(format!("extra may have {} bytes", limits::EXTRA_BYTES));
    }
    wire::blocks(&rank.layout, lists, ready, num_tokens).map_err(|error| error.to_string())
}

fn released(request_id: String, cause: Cause, message: &str, since: Instant, reply: Answer) {
    METRICS.lease_ended(cause, since.elapsed());
    match cause {
        Cause::Loaded | Cause::Released => tracing::debug!(%cause, "a lease ended"),
        Cause::Expired => tracing::warn!(%cause, "a lease was not loaded in time"),
        Cause::Refused => tracing::warn!(%cause, "an offer was refused: {message:?}"),
    }
    let (cause, message) = (cause.to_string(), message.into());
    answer(reply, Say::Released(pb::Released { request_id, cause, message }));
}
