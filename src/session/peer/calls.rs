//! The calls to one peer, which wait for its connection and are repeated on the next.

use std::{collections::VecDeque, time::Instant};

use super::control::Control;
use crate::session::{
    Request,
    action::{CallId, Context, PeerAction},
};

/// Calls beyond these wait their turn, so that a burst of them does not crowd out the sessions.
const IN_FLIGHT: usize = 256;

pub struct Call {
    pub id: CallId,
    pub request: Request,
    pub since: Instant,
}

#[derive(Default)]
pub struct Calls {
    queued: VecDeque<Call>,
    sent: VecDeque<Call>,
    last_answer: Option<Instant>,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.sent.is_empty()
    }

    pub fn push(&mut self, call: Call) {
        self.queued.push_back(call);
    }

    pub fn send(&mut self, cx: &mut Context, control: &mut Control) {
        while let Some(connection) = control.connection()
            && self.sent.len() < IN_FLIGHT
            && let Some(call) = self.queued.pop_front()
        {
            cx.act(PeerAction::Call(connection, call.id, call.request.clone()));
            control.sent();
            self.sent.push_back(call);
        }
    }

    /// Returns the call, unless it has been given up.
    pub fn answered(&mut self, cx: &Context, id: CallId) -> Option<Call> {
        let at = self.sent.iter().position(|call| call.id == id)?;
        self.last_answer = Some(cx.now);
        self.sent.remove(at)
    }

    /// Calls stall only when none of them is being answered.
    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        let oldest = self.sent.front().or(self.queued.front())?;
        Some(Some(oldest.since).max(self.last_answer)? + cx.config.timeouts.stall)
    }

    pub fn take_stalled(&mut self, cx: &Context) -> Option<Call> {
        self.deadline(cx).filter(|deadline| *deadline <= cx.now)?;
        self.sent.pop_front().or_else(|| self.queued.pop_front())
    }

    pub fn take_all(&mut self) -> Vec<Call> {
        self.sent.drain(..).chain(self.queued.drain(..)).collect()
    }

    /// The connection has gone, so those that were sent on it wait for the next.
    pub fn requeue(&mut self) {
        self.queued = self.take_all().into();
    }
}
