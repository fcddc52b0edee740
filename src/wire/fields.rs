//! Fields that workers and peers both send.

use super::pb;
use crate::handoff::{
    Consumer, Digest, EngineId, Failure, IdentityId, NameError, Reason, Ticket, limits,
};

/// A field whose value cannot be right.
#[derive(Debug, thiserror::Error)]
pub enum FieldError {
    #[error("a digest has 32 bytes, not {0}")]
    Digest(usize),
    #[error(
        "rank {rank} of {num_ranks} is out of range; an engine has 1 to {} ranks, counted from 0",
        limits::RANKS
    )]
    Rank { rank: u32, num_ranks: u32 },
    #[error(transparent)]
    Name(#[from] NameError),
}

/// The most that is kept of a message from a peer.
const MAX_MESSAGE_CHARS: usize = 2048;

impl From<Failure> for pb::Failure {
    fn from(failure: Failure) -> Self {
        Self { reason: failure.reason.to_string(), message: failure.message }
    }
}

impl From<pb::Failure> for Failure {
    fn from(failure: pb::Failure) -> Self {
        let reason = failure.reason.parse().unwrap_or(Reason::TransportError);
        reason.because(clip(&failure.message, MAX_MESSAGE_CHARS))
    }
}

/// The first `chars` characters.
pub fn clip(text: &str, chars: usize) -> &str {
    text.char_indices().nth(chars).map_or(text, |(at, _)| &text[..at])
}

/// As much of a request id as logs and `status` show.
pub fn text_for_logs(request_id: &str) -> &str {
    clip(request_id, 128)
}

/// A digest, or `None` for an empty field.
pub fn digest(bytes: &[u8]) -> Result<Option<Digest>, FieldError> {
    match bytes.try_into() {
        Ok(bytes) => Ok(Some(Digest(bytes))),
        Err(_) if bytes.is_empty() => Ok(None),
        Err(_) => Err(FieldError::Digest(bytes.len())),
    }
}

pub(super) fn identity_id(bytes: &[u8]) -> Result<IdentityId, FieldError> {
    bytes.try_into().map(IdentityId).map_err(|_| FieldError::Digest(bytes.len()))
}

/// A release that a worker or an operator asks for.
pub fn ticket_release(release: &pb::Release) -> Result<(Ticket, Option<Digest>), Failure> {
    let ticket = Ticket::parse(&release.ticket)?;
    let digest = digest(&release.digest).map_err(|why| Reason::InvalidRequest.because(why))?;
    if ticket.key.id.is_derived() && digest.is_none() {
        return Err(Reason::InvalidRequest.because(
            "this ticket is derived from a request id, so releasing it needs its prompt",
        ));
    }
    Ok((ticket, digest))
}

impl From<&Consumer> for pb::Consumer {
    fn from(Consumer { engine, rank, num_ranks }: &Consumer) -> Self {
        Self { engine_id: engine.as_str().into(), rank: *rank, num_ranks: *num_ranks }
    }
}

impl TryFrom<pb::Consumer> for Consumer {
    type Error = FieldError;

    fn try_from(
        pb::Consumer { engine_id, rank, num_ranks }: pb::Consumer,
    ) -> Result<Self, FieldError> {
        if rank >= num_ranks || num_ranks as usize > limits::RANKS {
            return Err(FieldError::Rank { rank, num_ranks });
        }
        Ok(Self { engine: EngineId::new(&engine_id)?, rank, num_ranks })
    }
}
