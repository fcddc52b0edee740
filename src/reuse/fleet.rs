//! The sidecars of `--reuse-from`, which every lookup asks unless it names others.
//!
//! With so many, one is always starting, ending or stuck. So requests never try one that has failed.
//! Probes do, and they also find a silent one while no request is there to wait for it.

use std::{collections::BTreeMap, time::Instant};

use super::{rests::Rests, timing::Timing};
use crate::handoff::Address;

/// The most sidecars that `--reuse-from` stands for.
pub const MAX_MEMBERS: usize = 256;

#[derive(Default)]
struct Member {
    /// When it last answered.
    heard: Option<Instant>,
    is_probed: bool,
    /// Whether it has turned out to be this sidecar.
    is_own: bool,
}

#[derive(Default)]
pub(super) struct Fleet {
    members: BTreeMap<Address, Member>,
    /// When to look for members that need a probe.
    pub due: Option<Instant>,
}

impl Fleet {
    pub fn set(&mut self, now: Instant, addresses: impl IntoIterator<Item = Address>) {
        let mut old = std::mem::take(&mut self.members);
        for address in addresses.into_iter().take(MAX_MEMBERS) {
            let member = old.remove(&address);
            self.members.entry(address).or_insert(member.unwrap_or_default());
        }
        let has_new = self.members.values().any(|one| one.heard.is_none() && !one.is_probed);
        self.due = if has_new { Some(now) } else { self.due };
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.members.contains_key(address)
    }

    /// All but this sidecar, each with whether it has ever answered.
    pub fn others(&self) -> impl Iterator<Item = (&Address, bool)> {
        let others = self.members.iter().filter(|(_, member)| !member.is_own);
        others.map(|(address, member)| (address, member.heard.is_some()))
    }

    pub fn heard(&mut self, now: Instant, address: &Address, is_own: bool) {
        if let Some(member) = self.members.get_mut(address) {
            (member.heard, member.is_own) = (Some(now), is_own);
        }
    }

    pub fn probe_ended(&mut self, address: &Address) {
        self.members.get_mut(address).into_iter().for_each(|member| member.is_probed = false);
    }

    /// The members to probe now. Each has one probe out at most.
    pub fn take_due(&mut self, now: Instant, timing: Timing, silent: &Rests) -> Vec<Address> {
        if self.due.is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.due = (!self.members.is_empty()).then(|| now + timing.probe_of_failed);
        let mut due = Vec::new();
        for (address, member) in &mut self.members {
            let is_known = member.heard.is_some_and(|heard| now < heard + timing.probe);
            if !(member.is_own || member.is_probed || is_known && silent.failure(address).is_none())
            {
                member.is_probed = true;
                due.push(address.clone());
            }
        }
        due
    }
}
