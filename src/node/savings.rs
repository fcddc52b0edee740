//! What reuse has done for one rank, for `status` and the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{
    handoff::{Consumer, Failure},
    layout::Tokens,
    reuse::Source,
    wire::pb::sidecar_status::{Partner, Reuse},
};

/// A rank's first lookup, saving and failure are logged at once, and the rest this seldom.
const BETWEEN_LINES: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Counts {
    lookups: u64,
    hits: u64,
    fetched_tokens: u64,
    last_failure: Option<Failure>,
    logged: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Savings(Mutex<Counts>);

impl Savings {
    pub fn looked_up(&self, is_hit: bool) {
        let mut counts = self.0.lock();
        counts.lookups += 1;
        counts.hits += u64::from(is_hit);
    }

    /// A source could not be asked, or did not answer.
    pub fn went_without(&self, failure: Failure) {
        let mut counts = self.0.lock();
        if counts.last_failure.replace(failure).is_none() {
            counts.logged = None;
        }
    }

    pub fn fetched(&self, Tokens(cached): Tokens, Tokens(valid): Tokens) {
        let mut counts = self.0.lock();
        if counts.fetched_tokens == 0 && valid > cached {
            counts.logged = None;
        }
        counts.fetched_tokens += u64::from(valid.saturating_sub(cached));
    }

    pub fn status(&self, partners: &[Source]) -> Reuse {
        let counts = self.0.lock();
        let Counts { lookups, hits, fetched_tokens, .. } = *counts;
        let last_failure = counts.last_failure.as_ref().map(Failure::to_string).unwrap_or_default();
        let partner = |source: &Source| Partner {
            engine_id: source.engine.as_ref().map(|id| id.as_str().into()).unwrap_or_default(),
            addresses: source.addresses().map(ToString::to_string).collect(),
        };
        let partners = partners.iter().map(partner).collect();
        Reuse { partners, lookups, hits, fetched_tokens, last_failure }
    }

    pub fn log_if_due(&self, who: &Consumer, partners: impl FnOnce() -> Vec<Source>) {
        {
            let mut counts = self.0.lock();
            if counts.logged.is_some_and(|when| when.elapsed() < BETWEEN_LINES) {
                return;
            }
            counts.logged = Some(Instant::now());
        }
        let Reuse { partners, lookups, hits, fetched_tokens, last_failure } =
            self.status(&partners());
        let last_failure = Some(last_failure).filter(|text| !text.is_empty());
        let asks: Vec<_> = partners.iter().map(|partner| &partner.engine_id).collect();
        let (engine, rank) = (who.engine.as_str(), who.rank);
        tracing::info!(parent: None, engine, rank, lookups, hits, fetched_tokens, ?asks, last_failure, "reuse so far");
    }
}
