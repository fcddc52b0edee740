//! What the producer's end asks of its driver.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    handoff::{Address, Cause, LeaseId, Open, SessionId, SidecarId, SlotId, Timing},
    layout::Plan,
    reuse::Chain,
    session::{Envelope, Fetch, Secret, SendStep, SlotTable, Timeouts, ToConsumer},
};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub sidecar: SidecarId,
    pub lease: Timing,
    pub timeouts: Timeouts,
    /// The size of the table of spent tickets.
    pub remembered: usize,
}

/// One gRPC stream of a session. The driver numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

/// The producer's half of one fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId(pub u64);

/// The right to read one source's stream.
#[derive(Clone)]
pub struct Grant {
    pub lease: LeaseId,
    pub plan: Arc<Plan>,
    pub consumer: SidecarId,
    pub secret: Secret,
}

/// Why a fetch on a data connection is not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ungranted {
    /// Its session has ended, and has been told why. That of an early fetch may be yet to come.
    NoSession,
    /// It is early, and its session is not what it was planned for.
    Declined,
}

/// A pull or a push that a consumer has asked for.
pub struct Service {
    pub grant: Grant,
    pub fetch: Fetch,
    /// Where to write, if it is a push.
    pub target: Option<(SlotTable, SlotId)>,
}

pub enum Action {
    Send(StreamId, Envelope<ToConsumer>),
    /// End the stream, after what has been sent on it.
    Close(StreamId),
    /// Make a transfer. The stream is the one that asked for it.
    Begin(TransferId, StreamId, Service),
    /// Run a step, and report how it ended.
    Run(TransferId, SendStep),
    /// Stop a transfer and free its slot.
    Forget(TransferId),
    /// Stop reading the lease's blocks, then tell its rank.
    EndLease {
        lease: LeaseId,
        cause: Cause,
        message: &'static str,
    },
    /// Find this prefix on the ranks that the open names, and report what they lend.
    Find(SessionId, Open, Arc<Chain>),
    /// Stop reading the blocks that were lent for a prefix.
    Recall(LeaseId),
    /// Note that a rank whose load has been accepted shares its own blocks at this address.
    Met(Open, Address),
    /// Report the consumer as gone if this port refuses, or if another start answers there.
    Probe(SidecarId, SocketAddr),
    /// Log that slots were taken back from a consumer that did not read them in time.
    Reclaimed(usize),
}
