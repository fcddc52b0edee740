//! What is remembered of tickets that have no lease.
//!
//! The oldest are forgotten first. Forgetting costs only time: a load of a forgotten ticket waits
//! for an offer that never comes, and an offer whose release was forgotten expires.

use std::collections::{BTreeMap, VecDeque};

use super::{Cause, Release, TicketId, limits};

pub(super) enum Memory {
    Ended(Cause),
    /// Releases that came before the offer. Each counts only if it fits what is then offered.
    Early(Vec<Release>),
}

#[derive(Default)]
pub(super) struct Spent {
    tickets: BTreeMap<TicketId, Memory>,
    order: VecDeque<TicketId>,
    early: usize,
}

impl Spent {
    pub fn get(&self, id: TicketId) -> Option<&Memory> {
        self.tickets.get(&id)
    }

    pub fn end(&mut self, id: TicketId, cause: Cause) {
        self.take_early(id);
        *self.entry(id) = Memory::Ended(cause);
    }

    pub fn remember(&mut self, id: TicketId, release: Release) {
        let room = self.early < limits::SPENT_TICKETS;
        if let Memory::Early(releases) = self.entry(id)
            && room
            && releases.len() < limits::RANKS
            && !releases.contains(&release)
        {
            releases.reserve_exact(1);
            releases.push(release);
            self.early += 1;
        }
    }

    pub fn take_early(&mut self, id: TicketId) -> Vec<Release> {
        let Some(Memory::Early(releases)) = self.tickets.get_mut(&id) else { return Vec::new() };
        self.early -= releases.len();
        std::mem::take(releases)
    }

    fn entry(&mut self, id: TicketId) -> &mut Memory {
        if !self.tickets.contains_key(&id) {
            if self.order.len() == limits::SPENT_TICKETS
                && let Some(oldest) = self.order.pop_front()
            {
                self.take_early(oldest);
                self.tickets.remove(&oldest);
            }
            self.order.push_back(id);
        }
        self.tickets.entry(id).or_insert(Memory::Early(Vec::new()))
    }
}
