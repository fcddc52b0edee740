//! Keeps a sidecar that has failed from delaying every request.
//!
//! It is left alone for a while and then tried. A try counts as failed until it has worked, so that
//! only one request at a time pays for it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::handoff::{Address, Failure, limits};

struct Rest {
    failure: Failure,
    failed: Instant,
    tries: u32,
    length: Duration,
    until: Instant,
}

pub(super) struct Rests {
    first: Duration,
    longest: Duration,
    resting: BTreeMap<Address, Rest>,
}

impl Rests {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, resting: BTreeMap::new() }
    }

    /// Fails with the reason why the sidecar is left alone now, if it is.
    pub fn check(&self, now: Instant, address: &Address) -> Result<(), Failure> {
        let rest = self.resting.get(address).filter(|rest| now < rest.until);
        rest.map_or(Ok(()), |rest| Err(rest.failure.clone()))
    }

    /// Why a sidecar last failed, unless it has worked since.
    pub fn failure(&self, address: &Address) -> Option<&Failure> {
        self.resting.get(address).map(|rest| &rest.failure)
    }

    /// Uses a sidecar unless it is left alone, and returns which try this is since it last worked.
    pub fn begin_try(&mut self, now: Instant, address: &Address) -> Result<u32, Failure> {
        self.check(now, address)?;
        let Some(rest) = self.resting.get_mut(address) else { return Ok(0) };
        rest.tries = rest.tries.saturating_add(1);
        rest.length = (rest.length * 2).min(self.longest);
        rest.until = now + rest.length;
        Ok(rest.tries)
    }

    pub fn has_failed_since(&self, address: &Address, since: Instant) -> bool {
        self.resting.get(address).is_some_and(|rest| rest.failed >= since)
    }

    pub fn failed(&mut self, now: Instant, address: &Address, failure: Failure) {
        let earlier = self.resting.remove(address);
        let (tries, length) = earlier.map_or((0, self.first), |rest| (rest.tries, rest.length));
        if self.resting.len() >= limits::PEERS {
            // Requests can name any address. Those that were named once have rested and go first.
            let soonest = self.resting.iter().min_by_key(|(_, rest)| rest.until);
            let soonest = soonest.map(|(address, _)| address.clone());
            soonest.iter().for_each(|address| self.worked(address));
        }
        let rest = Rest { failure, failed: now, tries, length, until: now + length };
        self.resting.insert(address.clone(), rest);
    }

    pub fn worked(&mut self, address: &Address) {
        self.resting.remove(address);
    }

    /// Allows the next try at once, and forgives none of the earlier ones.
    pub fn wake(&mut self, now: Instant, address: &Address) {
        if let Some(rest) = self.resting.get_mut(address) {
            rest.until = now;
        }
    }
}
