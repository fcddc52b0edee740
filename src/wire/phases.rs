//! Where the time of a load or a fetch went, for outcomes and for `status`.

use std::collections::BTreeMap;

use super::pb::{self, sidecar_status::Seconds};
use crate::session::consumer::{Phase, Phases};

impl From<Phases> for pb::Nanoseconds {
    fn from(phases: Phases) -> Self {
        let [connect, wait_for_offer, queue, transfer] =
            Phase::ALL.map(|phase| phases[phase].as_nanos() as u64);
        Self { connect, wait_for_offer, queue, transfer }
    }
}

impl From<Phases> for Seconds {
    fn from(phases: Phases) -> Self {
        let [connect, wait_for_offer, queue, transfer] =
            Phase::ALL.map(|phase| phases[phase].as_nanos() as f64 / 1e9);
        Self { connect, wait_for_offer, queue, transfer }
    }
}

impl Seconds {
    /// Each phase's name and time, in the order in which a load first meets them.
    pub fn by_phase(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let Self { connect, wait_for_offer, queue, transfer } = *self;
        Phase::ALL.map(Phase::as_str).into_iter().zip([connect, wait_for_offer, queue, transfer])
    }
}

impl pb::Outcome {
    /// The time spent in `connect`, `wait_for_offer`, `queue` and `transfer`. All are zero if the
    /// sidecar was lost.
    pub fn seconds(&self) -> BTreeMap<&'static str, f64> {
        let pb::Nanoseconds { connect, wait_for_offer, queue, transfer } =
            self.nanoseconds.unwrap_or_default();
        let seconds = [connect, wait_for_offer, queue, transfer].map(|time| time as f64 / 1e9);
        Phase::ALL.map(Phase::as_str).into_iter().zip(seconds).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_outcome_gives_each_phase_under_its_name() {
        let mut phases = Phases::default();
        phases[Phase::WaitForOffer] = Duration::from_millis(1500);
        phases[Phase::Queue] = Duration::from_millis(250);
        let outcome = pb::Outcome { nanoseconds: Some(phases.into()), ..Default::default() };
        let expected =
            [("connect", 0.0), ("wait_for_offer", 1.5), ("queue", 0.25), ("transfer", 0.0)];
        assert_eq!(outcome.seconds(), expected.into());
        assert_eq!(pb::Outcome::default().seconds(), expected.map(|(name, _)| (name, 0.0)).into());
    }
}
