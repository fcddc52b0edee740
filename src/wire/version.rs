//! The peer protocol's version, and the refusal of any other.

use crate::handoff::{Failure, Reason};

pub const PEER_VERSION: u32 = 3;

pub fn check_version(version: u32) -> Result<(), Failure> {
    if version == PEER_VERSION {
        return Ok(());
    }
    Err(Reason::Incompatible.because(format!(
        "the peer protocol version differs: the producer's sidecar speaks {PEER_VERSION} and the \
         consumer's speaks {version}; upgrade the older one"
    )))
}
