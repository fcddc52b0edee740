//! Keeps a sidecar that has failed from costing every request its lookup's deadline.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::handoff::{Address, Failure, limits};

const FIRST_REST: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// After this many tries in vain, a try is waited for only an eighth as long.
const PATIENT_TRIES: u32 = 2;

struct Resting {
    failure: Failure,
    tries: u32,
    until: Instant,
}

pub struct Backoff {
    timeout: Duration,
    resting: BTreeMap<Address, Resting>,
}

impl Backoff {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, resting: BTreeMap::new() }
    }

    /// How long to wait for this sidecar's answer, or why it is not asked now. A try counts as
    /// failed until it is answered, so that only one lookup at a time pays for it.
    pub fn ask(&mut self, now: Instant, address: &Address) -> Result<Duration, Failure> {
        let Some(resting) = self.resting.get_mut(address) else { return Ok(self.timeout) };
        if now < resting.until {
            return Err(resting.failure.clone());
        }
        resting.tries = resting.tries.saturating_add(1);
        resting.until = now + (FIRST_REST * (1 << resting.tries.min(8))).min(LONGEST_REST);
        Ok(if resting.tries <= PATIENT_TRIES { self.timeout } else { self.timeout / 8 })
    }

    /// It has answered in time, or has completed a handoff.
    pub fn works(&mut self, address: &Address) {
        self.resting.remove(address);
    }

    /// It has answered a question of `asked` after the lookup had stopped waiting. Within the whole
    /// timeout, that was only our impatience. Otherwise it lives, and is asked again.
    pub fn answered_late(&mut self, now: Instant, address: &Address, asked: Instant) {
        if now <= asked + self.timeout {
            self.works(address);
        } else if let Some(resting) = self.resting.get_mut(address) {
            resting.until = now;
        }
    }

    pub fn failed(&mut self, now: Instant, address: &Address, failure: Failure) {
        if let Some(resting) = self.resting.get_mut(address) {
            resting.failure = failure;
            return;
        }
        if self.resting.len() >= limits::PEERS {
            // Requests can name any address. Those that were named once have rested and go first.
            let soonest = self.resting.iter().min_by_key(|(_, resting)| resting.until);
            let soonest = soonest.map(|(address, _)| address.clone());
            soonest.into_iter().for_each(|address| self.works(&address));
        }
        self.resting
            .insert(address.clone(), Resting { failure, tries: 0, until: now + FIRST_REST });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handoff::Reason;

    const TIMEOUT: Duration = Duration::from_millis(200);

    /// How long a sidecar is waited for after a long silence, and then one answer that took so long.
    fn wait_after_an_answer_in(took: Duration) -> Duration {
        let address = "127.0.0.1:1".parse().unwrap();
        let mut backoff = Backoff::new(TIMEOUT);
        let mut now = Instant::now();
        for _ in 0..5 {
            now += LONGEST_REST;
            backoff.ask(now, &address).unwrap();
            backoff.failed(now, &address, Reason::Stalled.because("it is silent"));
        }
        backoff.answered_late(now + took, &address, now);
        backoff.ask(now + took, &address).unwrap()
    }

    #[test]
    fn a_far_sidecar_gets_the_whole_timeout_back_once_it_answers_within_that() {
        assert_eq!(wait_after_an_answer_in(Duration::from_millis(30)), TIMEOUT);
    }

    #[test]
    fn a_sidecar_that_stays_too_slow_is_not_waited_for_in_full() {
        assert_eq!(wait_after_an_answer_in(2 * TIMEOUT), TIMEOUT / 8);
    }
}
