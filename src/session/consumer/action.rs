//! What the consumer asks of its driver.

use crate::{
    handoff::Failure,
    layout::Assignment,
    session::{
        Reply,
        action::{self, JobId, LoadId, PeerId},
        peer::Peer,
        request::Report,
    },
};

pub enum Action {
    /// Carry out this peer's actions, and keep its timer. It may be a new one.
    Drive(Peer),
    /// The peer is closed, and has been driven for the last time.
    Drop(PeerId),
    /// Zero the cells that no stream fills, and report the result.
    Pad(LoadId, Assignment),
    /// Recall the load's pages, and give its rank this outcome once they are back.
    EndLoad(LoadId, Report),
    /// A hold, a release or a query is over, with the first failure that it met or its last reply.
    EndJob(JobId, Result<Reply, Failure>),
}

pub(super) type Context = action::Context<Action>;
