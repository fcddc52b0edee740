//! A peer's machine behind its lock.
//!
//! Locks are taken in one order: the consumer's, then a peer's, then a load's. So a peer never calls
//! the consumer or another peer. It leaves mail, and its driver has the consumer visit it.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::machine::{Machine, Mail, Use};
use crate::{
    handoff::Address,
    session::action::{Context, Event, PeerAction, PeerId},
};

#[derive(Clone)]
pub struct Peer {
    pub id: PeerId,
    locked: Arc<Mutex<(Machine, Context)>>,
}

impl Peer {
    pub(in crate::session) fn new(cx: Context, address: Address) -> Self {
        let id = PeerId(cx.next_id());
        Self { id, locked: Arc::new(Mutex::new((Machine::new(&cx, address), cx))) }
    }

    pub fn handle(&self, now: Instant, event: Event) {
        self.change(now, |machine, cx| machine.handle(cx, event));
    }

    pub fn tick(&self, now: Instant) {
        self.change(now, Machine::tick);
    }

    /// The next thing to do. Drain it after every other call, and when the consumer says so.
    pub fn poll(&self) -> Option<PeerAction> {
        self.locked.lock().1.actions.pop_front()
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        let (machine, cx) = &*self.locked.lock();
        machine.deadline(cx)
    }

    /// Whether the consumer must visit it. Ask after [`Self::handle`] and [`Self::tick`].
    pub fn has_mail(&self) -> bool {
        self.look(Machine::has_mail)
    }

    pub(in crate::session) fn take_mail(&self) -> (Vec<Mail>, Use) {
        self.locked.lock().0.take_mail()
    }

    /// Changes the machine, and has it do all that has become possible.
    pub(in crate::session) fn change(
        &self,
        now: Instant,
        change: impl FnOnce(&mut Machine, &mut Context),
    ) {
        let (machine, cx) = &mut *self.locked.lock();
        cx.advance(now);
        change(machine, cx);
        machine.flush(cx);
    }

    pub(in crate::session) fn look<T>(&self, look: impl FnOnce(&Machine) -> T) -> T {
        look(&self.locked.lock().0)
    }
}
