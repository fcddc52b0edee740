//! The peer protocol's version, and the refusal of any other.

use crate::handoff::{Failure, Reason};

pub const PEER_VERSION: u32 = 4;

/// Refuses a consumer of another version.
pub fn check_version(consumer: u32) -> Result<(), Failure> {
    agree(PEER_VERSION, consumer)
}

pub(super) fn agree(producer: u32, consumer: u32) -> Result<(), Failure> {
    if producer == consumer {
        return Ok(());
    }
    Err(Reason::Incompatible.because(format!(
        "the peer protocol version differs: the producer's sidecar speaks {producer} and the \
         consumer's speaks {consumer}; upgrade the older one"
    )))
}
