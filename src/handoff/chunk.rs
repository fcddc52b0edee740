//! One chunk's way through two slots.
//!
//! The producer takes a slot back on a timeout, and cannot stop a late read of it. So the consumer
//! asks, after its read has ended, whether the slot was still lent to this fetch, and scatters only
//! then. The order of those two events is the proof: no clocks are compared.

use std::{collections::BTreeMap, time::Instant};

use super::{Failure, Reason, SlotId};

/// Never used twice in a session, so it is also the generation of the slot that it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FetchId(pub u64);

/// The producer's side: the slots that one session has been lent. Dropping an `S` frees its slot.
pub struct Lent<S> {
    slots: BTreeMap<FetchId, (S, Instant)>,
}

impl<S> Default for Lent<S> {
    fn default() -> Self {
        Self { slots: BTreeMap::new() }
    }
}

impl<S> Lent<S> {
    pub fn lend(&mut self, fetch: FetchId, slot: S, until: Instant) {
        self.slots.insert(fetch, (slot, until));
    }

    /// Ends the loan. `Some` means that the slot has held this fetch's bytes throughout.
    pub fn confirm(&mut self, fetch: FetchId) -> Option<S> {
        self.slots.remove(&fetch).map(|(slot, _)| slot)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.slots.values().map(|(_, until)| *until).min()
    }

    /// Takes back the slots that are overdue.
    pub fn reclaim(&mut self, now: Instant) -> Vec<S> {
        let overdue = self.slots.extract_if(.., |_, (_, until)| *until <= now);
        overdue.map(|(_, (slot, _))| slot).collect()
    }
}

/// What the consumer does next for a chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Ask the producer to gather the chunk.
    Stage,
    /// Read the producer's slot into ours.
    Read(SlotId),
    /// Ask whether the producer's slot was held throughout.
    Confirm,
    /// Copy our slot into the pool. This is the last step.
    Scatter,
    Fail(Failure),
}

/// How the last action ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Staged(SlotId),
    ReadEnded,
    Confirmed { held: bool },
}

/// The consumer's side.
pub struct Chunk {
    action: Action,
}

impl Default for Chunk {
    fn default() -> Self {
        Self { action: Action::Stage }
    }
}

impl Chunk {
    pub fn action(&self) -> &Action {
        &self.action
    }

    pub fn handle(&mut self, event: Event) {
        self.action = match (&self.action, event) {
            (Action::Stage, Event::Staged(slot)) => Action::Read(slot),
            (Action::Read(_), Event::ReadEnded) => Action::Confirm,
            (Action::Confirm, Event::Confirmed { held: true }) => Action::Scatter,
            (Action::Confirm, Event::Confirmed { held: false }) => {
                Action::Fail(Reason::Stalled.because(
                    "a read outlasted the producer's --stall-timeout, so it took its slot back",
                ))
            }
            (action, event) => Action::Fail(
                Reason::TransportError
                    .because(format!("the peer answered {action:?} with {event:?}")),
            ),
        };
    }
}
