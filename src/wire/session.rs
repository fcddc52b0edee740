//! The messages of a session's streams.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    fields::{digest, identity_id, text_for_logs},
    pb::{
        self, consumer_message::Message as FromConsumer, producer_message::Message as FromProducer,
    },
    peer::{fetch, malformed, secret, slots},
    reuse::chain,
    roster::roster,
};
use crate::{
    handoff::{Failure, Identity, Open, Reason, SessionId, SidecarId, SlotId},
    layout::Tokens,
    session::{Envelope, FetchId, Opened, Opening, Ready, Resume, ToConsumer, ToProducer},
};

impl From<Envelope<ToProducer>> for pb::ConsumerMessage {
    fn from(Envelope { sequence, sent, ack, message }: Envelope<ToProducer>) -> Self {
        let message = message.map(|message| match message {
            ToProducer::Open(opening) => FromConsumer::Open((&*opening).into()),
            ToProducer::Stage(fetch) => FromConsumer::Stage((&fetch).into()),
            ToProducer::Confirm(id) => FromConsumer::Confirm(id.0),
            ToProducer::Push { fetch, inbox, slot } => FromConsumer::Push(pb::Push {
                fetch: Some((&fetch).into()),
                inbox: Some((&inbox).into()),
                slot: slot.0,
            }),
            ToProducer::StillOpen(id) => FromConsumer::StillOpen(id.0),
            ToProducer::Abandon(id) => FromConsumer::Abandon(id.0),
            ToProducer::Renew => FromConsumer::Renew(true),
            ToProducer::Done => FromConsumer::Done(true),
            ToProducer::GiveUp => FromConsumer::GiveUp(true),
        });
        Self { message, sequence, sent, ack }
    }
}

impl TryFrom<pb::ConsumerMessage> for Envelope<ToProducer> {
    type Error = Failure;

    fn try_from(message: pb::ConsumerMessage) -> Result<Self, Failure> {
        let pb::ConsumerMessage { message, sequence, sent, ack } = message;
        let convert = |message| {
            Ok::<_, Failure>(match message {
                FromConsumer::Open(open) => ToProducer::Open(Box::new(opening(open)?)),
                FromConsumer::Stage(asked) => ToProducer::Stage(fetch(&asked)?),
                FromConsumer::Confirm(id) => ToProducer::Confirm(FetchId(id)),
                FromConsumer::Push(push) => ToProducer::Push {
                    fetch: fetch(&push.fetch.unwrap_or_default())?,
                    inbox: slots(push.inbox.unwrap_or_default())?,
                    slot: SlotId(push.slot),
                },
                FromConsumer::StillOpen(id) => ToProducer::StillOpen(FetchId(id)),
                FromConsumer::Abandon(id) => ToProducer::Abandon(FetchId(id)),
                FromConsumer::Renew(_) => ToProducer::Renew,
                FromConsumer::Done(_) => ToProducer::Done,
                FromConsumer::GiveUp(_) => ToProducer::GiveUp,
            })
        };
        Ok(Self { sequence, sent, ack, message: message.map(convert).transpose()? })
    }
}

impl From<Envelope<ToConsumer>> for pb::ProducerMessage {
    fn from(Envelope { sequence, sent, ack, message }: Envelope<ToConsumer>) -> Self {
        let mut out = Self { sequence, sent, ack, ..Self::default() };
        out.message = message.map(|message| match message {
            ToConsumer::Opened(opened) => FromProducer::Opened((&*opened).into()),
            ToConsumer::Ready(ready) => FromProducer::Ready((&ready).into()),
            ToConsumer::Staged { id, slot, checksum } => {
                out.checksum = checksum;
                FromProducer::Staged(pb::Staged { id: id.0, slot: slot.0 })
            }
            ToConsumer::Confirmed { id, held } => {
                FromProducer::Confirmed(pb::Confirmed { id: id.0, held })
            }
            ToConsumer::Connected(id) => FromProducer::Connected(id.0),
            ToConsumer::Queued { id, waiting } => {
                FromProducer::Queued(pb::Queued { id: id.0, waiting })
            }
            ToConsumer::Pushed { id, checksum } => {
                out.checksum = checksum;
                FromProducer::Pushed(id.0)
            }
            ToConsumer::FetchFailed { id, failure } => FromProducer::FetchFailed(pb::FetchFailed {
                id: id.0,
                failure: Some(failure.into()),
            }),
            ToConsumer::Declined(id) => FromProducer::Declined(id.0),
            ToConsumer::Heartbeat => FromProducer::Heartbeat(pb::Heartbeat {}),
            ToConsumer::Failure { failure, no_engine } => {
                out.no_engine = no_engine;
                FromProducer::Failure(failure.into())
            }
            ToConsumer::Closed => FromProducer::Closed(true),
        });
        out
    }
}

/// An acceptance that cannot be understood becomes the session's failure.
impl From<pb::ProducerMessage> for Envelope<ToConsumer> {
    fn from(message: pb::ProducerMessage) -> Self {
        let pb::ProducerMessage { message, checksum, no_engine, sequence, sent, ack } = message;
        let message = message.map(|message| match message {
            FromProducer::Opened(accepted) => match opened(accepted) {
                Ok(opened) => ToConsumer::Opened(Box::new(opened)),
                Err(why) => {
                    let why = format!("the producer's pool cannot be understood: {why}");
                    ToConsumer::Failure {
                        failure: Reason::Incompatible.because(why),
                        no_engine: false,
                    }
                }
            },
            FromProducer::Ready(part) => ToConsumer::Ready(ready(part)),
            FromProducer::Staged(pb::Staged { id, slot }) => {
                ToConsumer::Staged { id: FetchId(id), slot: SlotId(slot), checksum }
            }
            FromProducer::Confirmed(pb::Confirmed { id, held }) => {
                ToConsumer::Confirmed { id: FetchId(id), held }
            }
            FromProducer::Connected(id) => ToConsumer::Connected(FetchId(id)),
            FromProducer::Queued(pb::Queued { id, waiting }) => {
                ToConsumer::Queued { id: FetchId(id), waiting }
            }
            FromProducer::Pushed(id) => ToConsumer::Pushed { id: FetchId(id), checksum },
            FromProducer::FetchFailed(pb::FetchFailed { id, failure }) => ToConsumer::FetchFailed {
                id: FetchId(id),
                failure: failure.unwrap_or_default().into(),
            },
            FromProducer::Declined(id) => ToConsumer::Declined(FetchId(id)),
            FromProducer::Heartbeat(_) => ToConsumer::Heartbeat,
            FromProducer::Failure(failure) => {
                ToConsumer::Failure { failure: failure.into(), no_engine }
            }
            FromProducer::Closed(_) => ToConsumer::Closed,
        });
        Self { sequence, sent, ack, message }
    }
}

impl From<&Opening> for pb::Open {
    fn from(opening: &Opening) -> Self {
        let Opening {
            open,
            identity,
            sidecar,
            heartbeat,
            request_id,
            resume,
            chain,
            shares_at,
            secret,
        } = opening;
        Self {
            ticket: Some((&open.key).into()),
            digest: Bytes::copy_from_slice(&open.digest.0),
            num_tokens: open.num_tokens.0,
            ranks: open.ranks,
            consumer: Some((&open.consumer).into()),
            identity: Bytes::copy_from_slice(&identity.0),
            sidecar: sidecar.0,
            heartbeat_ms: heartbeat.as_millis().try_into().unwrap_or(u32::MAX),
            request_id: request_id.to_string(),
            resume: Some(pb::Resume {
                session: resume.session.0,
                stream: resume.stream,
                producer: resume.producer.map(|producer| producer.0),
                address: resume.address.map(|address| address.to_string()).unwrap_or_default(),
            }),
            chain: chain.as_deref().map(Into::into),
            session: secret.map(|secret| Bytes::copy_from_slice(&secret.0)).unwrap_or_default(),
            shares_at: shares_at.as_ref().map(ToString::to_string).unwrap_or_default(),
        }
    }
}

fn opening(open: pb::Open) -> Result<Opening, Failure> {
    Ok(Opening {
        open: Open {
            key: open.ticket.try_into()?,
            digest: digest(&open.digest).ok().flatten().ok_or_else(|| malformed("a digest"))?,
            num_tokens: Tokens(open.num_tokens),
            ranks: open.ranks,
            consumer: open.consumer.unwrap_or_default().try_into().map_err(malformed)?,
        },
        identity: identity_id(&open.identity).map_err(malformed)?,
        sidecar: SidecarId(open.sidecar),
        heartbeat: Duration::from_millis(open.heartbeat_ms.into()),
        request_id: text_for_logs(&open.request_id).into(),
        resume: open.resume.map(resume).ok_or_else(|| malformed("no session's number"))?,
        chain: open.chain.as_ref().map(chain).transpose()?,
        shares_at: open.shares_at.parse().ok(),
        secret: secret(&open.session).ok(),
    })
}

fn resume(resume: pb::Resume) -> Resume {
    Resume {
        session: SessionId(resume.session),
        stream: resume.stream,
        producer: resume.producer.map(SidecarId),
        address: resume.address.parse().ok(),
    }
}

impl From<&Opened> for pb::Opened {
    fn from(opened: &Opened) -> Self {
        Self {
            session: Bytes::copy_from_slice(&opened.secret.0),
            sidecar: opened.sidecar.0,
            ready: Some((&opened.ready).into()),
            other_identity: opened.other_identity.as_ref().map(|identity| pb::Identity {
                model: identity.model().into(),
                settings: identity.settings().clone(),
            }),
            ..(&opened.roster).into()
        }
    }
}

fn opened(mut opened: pb::Opened) -> Result<Opened, Box<dyn std::error::Error>> {
    let other = opened.other_identity.take().map(|one| Identity::new(one.model, one.settings));
    Ok(Opened {
        other_identity: other.transpose()?.map(Arc::new),
        secret: secret(&opened.session)?,
        sidecar: SidecarId(opened.sidecar),
        ready: ready(opened.ready.take().unwrap_or_default()),
        roster: roster(opened)?,
    })
}

impl From<&Ready> for pb::Ready {
    fn from(ready: &Ready) -> Self {
        Self { tokens: ready.tokens.0, extra: ready.extra.clone() }
    }
}

fn ready(ready: pb::Ready) -> Ready {
    Ready { tokens: Tokens(ready.tokens).min(Tokens::MAX), extra: ready.extra }
}
