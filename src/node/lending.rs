//! Blocks that have been found for a fetch, on their way to its session.

use std::sync::Arc;

use crate::{
    handoff::Consumer,
    memory::{DeviceStaging, Loan},
    session::Source,
};

/// One rank's or one shard's blocks of a prefix.
pub(super) struct Lending {
    pub owner: Consumer,
    pub loan: Loan,
    pub staging: Arc<DeviceStaging>,
    pub source: Arc<Source>,
    /// It is dropped once nothing reads the blocks any more.
    pub held: Box<dyn Send>,
}

/// Lends blocks that have been found, unless their pool has gone since.
pub(super) type Lender = Box<dyn FnOnce() -> Option<Lending> + Send>;
