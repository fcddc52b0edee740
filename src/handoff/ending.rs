//! Why a ticket is spent, by whom and since when, in the words that a later load of it is given.

use std::time::{Duration, Instant};

use super::{Cause, EngineId, Failure, Reason, Release};

/// An engine that is named here is the consumer.
#[derive(Clone, Debug)]
pub(super) enum Why {
    Loaded(EngineId),
    Expired,
    Refused,
    /// This rank of the producer has detached.
    Detached(u32),
    /// By the producer itself, or through the Admin service.
    Released,
    /// By the producer itself, which will not compute the prompt.
    Rejected,
    Declined(EngineId),
    GaveUp(EngineId),
    Unneeded(EngineId),
    Lost(EngineId, Loss),
}

/// How a consumer's sidecar left a load without a word.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// Its port refuses, or another start answers there.
    Died,
    /// It has had no connection for the stall timeout.
    CutOff,
}

impl From<&Release> for Why {
    fn from(release: &Release) -> Self {
        match release {
            Release::Ticket(_) => Self::Released,
            Release::Declined(_, engine) | Release::Rejected(engine) => {
                Self::Declined(engine.clone())
            }
            Release::GaveUp(_, by) => Self::GaveUp(by.engine.clone()),
            Release::Unneeded(_, by) => Self::Unneeded(by.engine.clone()),
        }
    }
}

impl Why {
    pub fn at(self, when: Instant) -> Ending {
        Ending { why: self, when }
    }

    pub fn engine_mut(&mut self) -> Option<&mut EngineId> {
        match self {
            Self::Loaded(engine)
            | Self::Declined(engine)
            | Self::GaveUp(engine)
            | Self::Unneeded(engine)
            | Self::Lost(engine, _) => Some(engine),
            Self::Expired | Self::Refused | Self::Detached(_) | Self::Released | Self::Rejected => {
                None
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Ending {
    pub why: Why,
    when: Instant,
}

impl Ending {
    pub fn cause(&self) -> Cause {
        match self.why {
            Why::Loaded(_) => Cause::Loaded,
            Why::Expired => Cause::Expired,
            Why::Refused => Cause::Refused,
            _ => Cause::Released,
        }
    }

    /// For a load of the ticket, whose own engine is `producer`.
    pub fn failure(&self, now: Instant, producer: &EngineId) -> Failure {
        let ago = ago(now - self.when);
        gone(match &self.why {
            Why::Loaded(by) => format!(
                "has already been loaded, {ago} by engine {by:?}; a ticket is good for one load"
            ),
            Why::Expired => {
                format!("expired {ago}; hold it while its request queues, or raise --lease-ttl")
            }
            Why::Refused => {
                format!("was refused {ago} by the producer's sidecar, whose log says why")
            }
            Why::Detached(rank) => {
                format!("ended {ago}, when rank {rank} of its engine {producer:?} detached")
            }
            Why::Released => format!(
                "was released {ago} by its own engine {producer:?}, or by a router or `kvferry release`"
            ),
            Why::Rejected => {
                format!(
                    "was given up {ago} by its own engine {producer:?}, which will not prefill it"
                )
            }
            Why::Declined(by) => format!(
                "was released {ago} by engine {by:?}, which had aborted or rejected its request; \
                 {PREFILL_AGAIN}"
            ),
            Why::GaveUp(by) => format!(
                "was released {ago} by engine {by:?}, whose load was cancelled or had failed; \
                 {PREFILL_AGAIN}"
            ),
            Why::Unneeded(by) => {
                format!("was released {ago} by engine {by:?}, which had the prompt cached")
            }
            Why::Lost(by, Loss::Died) => format!(
                "ended {ago}, because the sidecar of engine {by:?} died while loading it; \
                 {PREFILL_AGAIN}"
            ),
            Why::Lost(by, Loss::CutOff) => format!(
                "ended {ago}, because the sidecar of engine {by:?} lost its connection while \
                 loading it, and did not come back: it died or was cut off; {PREFILL_AGAIN}"
            ),
        })
    }
}

const PREFILL_AGAIN: &str = "a retry needs a new prefill";

pub(super) fn ago(time: Duration) -> String {
    format!("{:.1} s ago", time.as_secs_f64())
}

pub(super) fn gone(why: impl std::fmt::Display) -> Failure {
    Reason::LeaseGone.because(format!("the ticket {why}"))
}
