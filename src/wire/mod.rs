//! The generated messages, and their conversion to and from domain types.
//!
//! Whatever a worker or a peer sends is validated here, once.

mod events;
pub mod http2;
mod layout;
pub mod lifeline;
mod peer;

pub use events::relay_config;
pub use layout::{blocks, layout};
pub use peer::{PEER_VERSION, check_version, data_header, open, release, share, slots};

use crate::handoff::{Digest, Failure, Reason, Release, Ticket};

#[allow(clippy::all, clippy::pedantic)]
pub mod pb {
    tonic::include_proto!("kvferry.v1");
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

/// A digest, or `None` for an empty field.
pub fn digest(bytes: &[u8]) -> Result<Option<Digest>, String> {
    match bytes.try_into() {
        Ok(bytes) => Ok(Some(Digest(bytes))),
        Err(_) if bytes.is_empty() => Ok(None),
        Err(_) => Err(format!("a digest has 32 bytes, not {}", bytes.len())),
    }
}

/// A release that a worker or an operator asks for.
pub fn ticket_release(release: &pb::Release) -> Result<(Ticket, Release), Failure> {
    let ticket = Ticket::parse(&release.ticket)?;
    let digest = digest(&release.digest).map_err(|why| Reason::InvalidRequest.because(why))?;
    if ticket.key.id.is_derived() && digest.is_none() {
        return Err(Reason::InvalidRequest.because(
            "this ticket is derived from a request id, so releasing it needs its prompt",
        ));
    }
    Ok((ticket, Release::Ticket(digest)))
}
