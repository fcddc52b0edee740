//! What a rank asks of a load, and what it is told at the end.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    Roster, Route, Secret,
    phases::{Phase, Phases},
};
use crate::{
    handoff::{Address, Consumer, Device, Digest, Identity, Outcome, Policy, Ticket},
    layout::{self, Assignment, Incompatible, Layout, Need, Tokens},
    reuse::Chain,
};

/// What a rank asks for.
#[derive(Clone)]
pub struct LoadRequest {
    /// For logs.
    pub request_id: Arc<str>,
    pub ticket: Ticket,
    pub digest: Digest,
    pub cached: Tokens,
    pub consumer: Consumer,
    pub policy: Policy,
    pub identity: Arc<Identity>,
    pub layout: Arc<Layout>,
    pub device: Device,
    /// These two are as in [`crate::session::Opening`].
    pub chain: Option<Arc<Chain>>,
    pub shares_at: Option<Address>,
    /// Random. It names the load's session to early fetches.
    pub secret: Secret,
}

impl LoadRequest {
    /// Only a lease at one sidecar is fetched early. With more, one could serve its part of a plan
    /// that another's answer then overturns. A load that overwrites cached tokens waits too, so that
    /// a refusal is known to have left them alone.
    pub(super) fn may_guess(&self) -> bool {
        self.chain.is_none()
            && self.ticket.sidecars.len() == 1
            && self.layout.untouched(self.cached) == self.cached
    }

    /// Decides what comes from which rank, given the roster of each of the ticket's sidecars.
    pub(super) fn assign(&self, rosters: &[&Roster]) -> Result<Assignment, Incompatible> {
        let need = Need {
            layout: &self.layout,
            num_tokens: self.ticket.num_tokens,
            cached: self.cached,
            rank: self.consumer.rank,
            salt: self.ticket.key.id.salt(),
        };
        let described = rosters.iter().flat_map(|roster| &roster.0);
        let sources = described.map(|one| &*one.layout);
        layout::assign(&need, &sources.collect::<Vec<_>>())
    }
}

/// The end of a load.
#[derive(Clone, Debug)]
pub struct Report {
    pub outcome: Outcome,
    /// For each of the producer's sidecars, the slowest route that was used.
    pub routes: BTreeSet<Route>,
    pub extra: Bytes,
    pub num_tokens: Tokens,
    pub cached: Tokens,
    pub bytes: u64,
    pub phases: Phases,
    /// The sidecar that failed it, or else the one that it waited for longest in its longest phase.
    pub peer: Option<Address>,
    /// How long its first bytes took to land. As in [`Self::own_phases`], prefill's time is left out.
    pub queued: Option<Duration>,
    /// Whether its ticket is derived, so that it may have begun before its prefill did.
    pub overlaps: bool,
}

impl Report {
    /// For a load that ended before it began.
    pub fn immediate(outcome: Outcome) -> Self {
        Self {
            outcome,
            routes: BTreeSet::new(),
            extra: Bytes::new(),
            num_tokens: Tokens(0),
            cached: Tokens(0),
            bytes: 0,
            phases: Phases::default(),
            peer: None,
            queued: None,
            overlaps: false,
        }
    }

    /// Its time, without any that went on a prefill that it overlapped with.
    pub fn own_phases(&self) -> Phases {
        let mut phases = self.phases;
        if self.overlaps {
            phases[Phase::WaitForOffer] = Duration::ZERO;
        }
        phases
    }
}
