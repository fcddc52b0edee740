//! One attempt at one range, from its first step to its last, by each method.
//!
//! | Method | Steps |
//! |---|---|
//! | copy, stream | receive |
//! | pull | reserve, *stage*, read, *confirm*, scatter |
//! | pull, into a GPU's slots | *stage*, reserve, read, *confirm*, scatter |
//! | push | reserve, *push*, scatter |
//!
//! Those in italics are messages to the producer. Our slot is reserved first, so that a producer's
//! slot never waits for one of ours and two sidecars that load from each other cannot deadlock.
//! A GPU's own slots serve nothing but pulls, so there the opposite order is as safe.

use std::{ops::Range, sync::Arc, time::Instant};

use super::stream::{Damage, StreamKey};
use crate::{
    handoff::{Reason, SlotId},
    session::{
        Fetch, Method, Output, PathTraits, ReceiveStep, Route, ToConsumer, ToProducer,
        TransferError,
        action::{Context, PathId},
        meter::Meter,
        path::{Mark, Place},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Receiving,
    /// With the producer's slot and its checksum, if that was filled first.
    Reserving {
        staged: Option<(SlotId, u32)>,
    },
    Staging {
        is_reserved: bool,
    },
    Reading {
        checksum: u32,
    },
    Confirming {
        checksum: u32,
    },
    Pushing,
    Scattering,
}

/// What an attempt needs next.
pub enum Next {
    Run(ReceiveStep),
    Send(ToProducer),
    Wait,
    Landed,
    Failed(TransferError),
}

/// Where an attempt runs.
pub struct Assigned {
    pub path: PathId,
    pub route: Route,
    pub place: Place,
    pub mark: Mark,
}

pub struct Attempt {
    pub stream: StreamKey,
    pub path: PathId,
    /// Its route, until its load has been told of that.
    pub unreported: Option<Route>,
    /// It may give this up before it ends.
    pub place: Option<Place>,
    pub mark: Mark,
    pub method: Method,
    pub fetch: Fetch,
    pub damage: Damage,
    pub phase: Phase,
    pub meter: Arc<Meter>,
    /// Set while it waits for the path itself, and not for a slot, a copy or a control message. It is
    /// when that wait began, or was last answered.
    pub waiting_since: Option<Instant>,
    /// Whether the first byte of a stream has come.
    pub is_answered: bool,
    pub received: u64,
    pub landed: u64,
}

impl Attempt {
    /// Returns it with its first step.
    pub fn new(
        stream: StreamKey,
        Assigned { path, route, place, mark }: Assigned,
        traits: &PathTraits,
        fetch: Fetch,
        damage: Damage,
    ) -> (Self, Next) {
        let method = traits.method;
        let (phase, next) = match method {
            Method::Copy | Method::Stream => (Phase::Receiving, Next::Run(ReceiveStep::Receive)),
            Method::Pull if traits.stages_first => (
                Phase::Staging { is_reserved: false },
                Next::Send(ToProducer::Stage(fetch.clone())),
            ),
            Method::Pull | Method::Push => {
                (Phase::Reserving { staged: None }, Next::Run(ReceiveStep::Reserve))
            }
        };
        let attempt = Self {
            stream,
            path,
            unreported: Some(route),
            place: Some(place),
            mark,
            method,
            fetch,
            damage,
            phase,
            meter: Arc::default(),
            waiting_since: None,
            is_answered: false,
            received: 0,
            landed: 0,
        };
        (attempt, next)
    }

    /// The part of its range that has not landed.
    pub fn rest(&self) -> Range<u64> {
        self.fetch.range.start + self.landed..self.fetch.range.end
    }

    /// Whether the producer has, or will have, something to drop if the attempt is given up.
    pub fn is_known_to_producer(&self) -> bool {
        matches!(
            self.phase,
            Phase::Reserving { staged: Some(_) }
                | Phase::Staging { .. }
                | Phase::Reading { .. }
                | Phase::Pushing
        )
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.phase, Phase::Reading { .. })
    }

    /// Whether its bytes have all come across.
    pub fn has_arrived(&self) -> bool {
        matches!(self.phase, Phase::Confirming { .. } | Phase::Scattering)
    }

    /// Whether it is waiting for a slot at either end, as far as can be told here.
    pub fn is_queued(&self, cx: &Context) -> bool {
        match self.phase {
            Phase::Reserving { .. } => true,
            // The producer does not say that it has no slot.
            Phase::Staging { .. } => cx.now >= self.mark.began + cx.config.timeouts.slot_wait,
            Phase::Receiving if self.method == Method::Stream => {
                self.waiting_since.is_none() || (self.is_answered && self.received == 0)
            }
            Phase::Pushing => self.waiting_since.is_none(),
            _ => false,
        }
    }

    pub fn stepped(&mut self, now: Instant, result: Result<Output, TransferError>) -> Next {
        let id = self.fetch.id;
        match (self.phase, result) {
            (_, Err(error)) => Next::Failed(error),
            (Phase::Receiving | Phase::Scattering, Ok(Output::Done)) => Next::Landed,
            (Phase::Reserving { staged: Some((slot, checksum)) }, Ok(Output::Reserved { .. })) => {
                self.enter(Phase::Reading { checksum }, Some(now));
                Next::Run(ReceiveStep::Read(slot))
            }
            (Phase::Reserving { .. }, Ok(Output::Reserved { inbox: None, .. })) => {
                self.enter(Phase::Staging { is_reserved: true }, None);
                Next::Send(ToProducer::Stage(self.fetch.clone()))
            }
            (Phase::Reserving { .. }, Ok(Output::Reserved { slot, inbox: Some(inbox) })) => {
                self.enter(Phase::Pushing, Some(now));
                Next::Send(ToProducer::Push { fetch: self.fetch.clone(), inbox, slot })
            }
            (Phase::Reading { checksum }, Ok(Output::Done)) => {
                self.enter(Phase::Confirming { checksum }, None);
                Next::Send(ToProducer::Confirm(id))
            }
            (phase, Ok(output)) => out_of_turn(phase, &output),
        }
    }

    pub fn answered(&mut self, now: Instant, message: ToConsumer) -> Next {
        match (self.phase, message) {
            (Phase::Staging { is_reserved: false }, ToConsumer::Staged { slot, checksum, .. }) => {
                self.enter(Phase::Reserving { staged: Some((slot, checksum)) }, None);
                Next::Run(ReceiveStep::Reserve)
            }
            (Phase::Staging { .. } | Phase::Pushing, ToConsumer::Declined(_))
                if self.fetch.early.is_some() =>
            {
                Next::Failed(TransferError::Declined)
            }
            (Phase::Staging { .. }, ToConsumer::Staged { slot, checksum, .. }) => {
                self.enter(Phase::Reading { checksum }, Some(now));
                Next::Run(ReceiveStep::Read(slot))
            }
            (Phase::Confirming { checksum }, ToConsumer::Confirmed { held: true, .. })
            | (Phase::Pushing, ToConsumer::Pushed { checksum, .. }) => {
                self.enter(Phase::Scattering, None);
                Next::Run(ReceiveStep::Scatter { checksum })
            }
            (Phase::Confirming { .. }, ToConsumer::Confirmed { held: false, .. }) => {
                Next::Failed(TransferError::Broken(Reason::Stalled.because(
                    "a read outlasted the producer's --stall-timeout, so it took its slot back",
                )))
            }
            // The inbox stays open for as long as this attempt lives.
            (Phase::Pushing, ToConsumer::Connected(id)) => {
                self.waiting_since = Some(now);
                Next::Send(ToProducer::StillOpen(id))
            }
            (Phase::Pushing, ToConsumer::Queued { waiting, .. }) => {
                self.waiting_since = (!waiting).then_some(now);
                Next::Wait
            }
            (_, ToConsumer::FetchFailed { failure, .. }) => {
                Next::Failed(TransferError::Broken(failure))
            }
            (phase, message) => out_of_turn(phase, &message),
        }
    }

    fn enter(&mut self, phase: Phase, waiting_since: Option<Instant>) {
        self.phase = phase;
        self.waiting_since = waiting_since;
    }
}

fn out_of_turn(phase: Phase, answer: &dyn std::fmt::Debug) -> Next {
    let why = format!("a fetch that was {phase:?} was answered with {answer:?}");
    Next::Failed(TransferError::Fatal(Reason::TransportError.because(why)))
}
