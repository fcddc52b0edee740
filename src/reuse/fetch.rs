//! One fetch, as a series of *rounds*. Each loads the longest prefix that a lookup has found, and one
//! that is cut short is followed by another lookup for the rest.

use std::time::{Duration, Instant};

use super::{
    lookups::{Found, Hit, Lookup, Lookups},
    query::Source,
};
use crate::{
    handoff::{Address, Failure, Outcome, Reason, Status},
    layout::Tokens,
};

/// A source that keeps evicting is not worth more tries than these.
const ROUNDS: u32 = 3;

pub struct Fetch {
    lookup: Lookup,
    rounds_left: u32,
    cached: Tokens,
    valid: Tokens,
    /// The most that any source had.
    longest: Tokens,
    /// Why the last round that fell short did so.
    cut: Option<Failure>,
    /// Why some source was passed over.
    passed_over: Option<Failure>,
}

/// A load of `tokens` from one source, of which the pool already has `cached`.
pub struct Round {
    pub source: Source,
    pub cached: Tokens,
    pub tokens: Tokens,
    /// What was valid before it.
    valid: Tokens,
    began: Instant,
    /// The sidecar for which it was given up, and why.
    given_up: Option<(Address, Failure)>,
}

/// How a round's load is doing.
pub struct Progress {
    pub valid: Tokens,
    /// Its time so far, less what it has spent behind other loads.
    pub waited: Duration,
    /// The sidecar that it has waited for longest.
    pub peer: Address,
    /// When bytes of any load last came from that sidecar, or word that they wait for a slot.
    pub heard: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Review {
    Again(Instant),
    /// The source delivers, so the load's own timers are enough from here on.
    Done,
    /// The driver must cancel the load.
    GiveUp,
}

impl Fetch {
    /// `left_out` says why a source that was named is not in the lookup.
    pub fn new(lookup: Lookup, cached: Tokens, left_out: Option<Failure>) -> Self {
        let (valid, longest) = (cached, cached);
        Self {
            lookup,
            rounds_left: ROUNDS,
            cached,
            valid,
            longest,
            cut: None,
            passed_over: left_out,
        }
    }

    /// What to look up next, unless the fetch is over.
    pub fn lookup(&self) -> Option<Lookup> {
        (self.rounds_left > 0).then(|| self.lookup.clone())
    }

    /// Returns the round to run, if there is one, with the time of its first review.
    pub fn found(
        &mut self,
        now: Instant,
        lookups: &mut Lookups,
        found: Found,
    ) -> Option<(Round, Instant)> {
        self.passed_over = found.failure.or(self.passed_over.take());
        // A round that broke may have left no state. The cached blocks are whole, and were not lent.
        let cached = if self.lookup.shape.has_ends() { self.cached } else { self.valid };
        let Some(Hit { source, tokens }) = found.hit.filter(|hit| hit.tokens > cached) else {
            // What was named may have moved to another sidecar since the lookup that named it.
            if !self.lookup.widen(lookups) {
                self.rounds_left = 0;
            }
            return None;
        };
        self.rounds_left = self.rounds_left.checked_sub(1)?;
        for address in source.addresses() {
            // Another fetch may have begun a try since the lookup, and a second one does no harm.
            lookups.barren.begin_try(now, address).ok();
        }
        let round = Round { source, cached, tokens, valid: self.valid, began: now, given_up: None };
        self.longest = self.longest.max(tokens);
        // This is all that is sure if the round gives no outcome.
        self.valid = self.lookup.shape.layout.untouched(self.valid);
        Some((round, now + lookups.timing.first_byte))
    }

    /// A round's load has ended. If it failed, `peer` is the sidecar that failed it.
    pub fn ended(
        &mut self,
        now: Instant,
        lookups: &mut Lookups,
        round: Round,
        outcome: Outcome,
        peer: Option<Address>,
    ) {
        // It is below the cached tokens if the round may have overwritten some of those.
        let left = outcome.valid_tokens;
        self.valid = match self.lookup.shape.has_ends() && outcome.status != Status::Loaded {
            true => left.min(round.valid),
            false => left.min(round.cached).max(self.lookup.shape.whole(left)),
        };
        let (peer, failure) = match (outcome.failure, round.given_up) {
            (Some(failure), _) => (peer, failure),
            (None, Some((peer, failure))) if outcome.status == Status::Cancelled => {
                (Some(peer), failure)
            }
            (None, _) => {
                if outcome.status == Status::Loaded {
                    lookups.delivered(&round.source);
                }
                self.rounds_left = 0;
                return;
            }
        };
        match (failure.reason, peer) {
            (Reason::Evicted, _) if left > round.cached => lookups.delivered(&round.source),
            (
                Reason::Stalled
                | Reason::TransportError
                | Reason::Corrupt
                | Reason::PeerUnreachable,
                Some(peer),
            ) => lookups.barren.failed(now, &peer, failure.clone()),
            _ => {}
        }
        if failure.reason != Reason::Evicted {
            self.lookup.exclude(round.source);
        }
        self.lookup.widen(lookups);
        self.cut = Some(failure);
    }

    pub fn longest(&self) -> Tokens {
        self.longest
    }

    /// Its failure says why there are fewer tokens than there might have been.
    pub fn outcome(self, is_cancelled: bool) -> Outcome {
        let (is_short, is_empty) = (self.valid < self.longest, self.valid <= self.cached);
        if is_cancelled && (is_short || is_empty) {
            return Outcome { status: Status::Cancelled, valid_tokens: self.valid, failure: None };
        }
        let failure = self.cut.filter(|_| is_short).or(self.passed_over.filter(|_| is_empty));
        Outcome { status: Status::Fetched, valid_tokens: self.valid, failure }
    }
}

impl Round {
    /// Gives up a round that has brought nothing, once its source has long sent no bytes to any load.
    /// A slow link keeps sending some, and time in a queue is not held against the source.
    pub fn review(&mut self, now: Instant, lookups: &Lookups, progress: Progress) -> Review {
        let Progress { valid, waited, peer, heard } = progress;
        if valid > self.cached {
            return Review::Done;
        }
        let timing = lookups.timing;
        let silence = now - heard.unwrap_or(self.began).max(self.began);
        // Rounds that queue behind one that has failed would otherwise each find that out in turn.
        let is_known = lookups.barren.has_failed_since(&peer, self.began);
        let in_vain = if is_known { silence } else { silence.min(waited) };
        if in_vain < timing.first_byte {
            return Review::Again(now + (timing.first_byte - in_vain).max(timing.review));
        }
        let failure = Reason::Stalled.because(format!(
            "the sidecar at {peer} answered a lookup and then sent no bytes for {silence:.1?}; check \
             that its links carry large packets, or raise --lookup-timeout if it is only far away"
        ));
        self.given_up = Some((peer, failure));
        Review::GiveUp
    }
}
