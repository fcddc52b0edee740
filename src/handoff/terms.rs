//! The fixed words of the worker API: roles, policies, reasons and causes.

use std::{fmt, str::FromStr};

use super::{Digest, EngineId};

/// An enum whose variants are spelled out on the wire, in logs and in metrics.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$vdoc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$vdoc])* $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                Self::ALL.iter().copied().find(|one| one.as_str() == word).ok_or_else(|| {
                    let valid = [$($word,)+].join(", ");
                    match word.chars().take(64).collect::<String>().as_str() {
                        "" => format!("the {} is missing; use one of {valid}", $what),
                        word => format!("{word:?} is not a {}; use one of {valid}", $what),
                    }
                })
            }
        }
    };
}

words! {
    Role, "role" {
        Producer = "kv_producer",
        Consumer = "kv_consumer",
        /// Deprecated.
        Both = "kv_both",
    }
}

impl Role {
    pub fn may_offer(self) -> bool {
        self != Self::Consumer
    }

    pub fn may_load(self) -> bool {
        self != Self::Producer
    }
}

words! {
    /// What a broken load asks of its engine.
    Policy, "load failure policy" {
        Fail = "fail",
        Recompute = "recompute",
    }
}

words! {
    /// Why a load broke.
    Reason, "reason" {
        /// Not a ticket: a router dropped or mangled it.
        BadTicket = "bad_ticket",
        /// A `kv_producer` tried to load.
        WrongRole = "wrong_role",
        /// The ticket is spent, expired, never offered, or names an engine that is not there.
        LeaseGone = "lease_gone",
        /// The ticket was made for another prompt or context.
        PromptMismatch = "prompt_mismatch",
        /// The two engines differ in identity or KV format.
        Incompatible = "incompatible",
        /// The ticket names an address outside `--peer-allow`.
        PeerNotAllowed = "peer_not_allowed",
        /// No connection could be made.
        PeerUnreachable = "peer_unreachable",
        /// The producer's sidecar died or restarted.
        PeerLost = "peer_lost",
        /// Nothing moved for `--stall-timeout`.
        Stalled = "stalled",
        /// The two sidecars have no transport in common, or the transport failed.
        TransportError = "transport_error",
        /// A limit was reached.
        Overloaded = "overloaded",
        /// The rank's own sidecar died. Only clients report this.
        SidecarLost = "sidecar_lost",
        /// The worker's own mistake, such as a block id outside its pool.
        InvalidRequest = "invalid_request",
        /// A copy failed on a GPU.
        DeviceError = "device_error",
        /// A range kept arriving damaged.
        Corrupt = "corrupt",
        /// The source of a fetch took its blocks for another prompt.
        Evicted = "evicted",
    }
}

words! {
    /// Why a lease ended.
    Cause, "cause" {
        Loaded = "loaded",
        Released = "released",
        Expired = "expired",
        /// The offer never became a lease.
        Refused = "refused",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl fmt::Display) -> Failure {
        Failure { reason: self, message: message.to_string() }
    }
}

/// The rank that is loading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer {
    pub engine: EngineId,
    pub rank: u32,
    pub num_ranks: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Release {
    /// Somebody holding the ticket ends it, if the digest (where given) matches.
    Ticket(Option<Digest>),
    /// A rank of this engine, which is not the ticket's, has no use for it. Unlike `Ticket`, this ends
    /// no load that has been accepted, nor another engine's that waits: a rejected retry of a
    /// request carries the ticket that the first try is loading.
    Declined(Option<Digest>, EngineId),
    /// This engine, which is not the ticket's, has rejected the request without reading its prompt.
    /// Anyone could say so of a derived ticket, so it counts only if no load has come.
    Rejected(EngineId),
    /// A load failed or was cancelled. Loads of its engine that are running may finish.
    GaveUp(Digest, Consumer),
    /// A rank had it all cached. The other ranks of its engine may still come.
    Unneeded(Digest, Consumer),
}
