//! Which new peers are being dialled, while there are more of them than there is room for.
//!
//! An address that swallows its dials must not keep a healthy one waiting. So the newest peer goes
//! first, and takes the place of a dial that has hung for a turn. That one queues again at the back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::session::action::PeerId;

/// How many turns a peer has had, and then its place among those that have had as many.
type Rank = (u32, i64);

#[derive(Clone, Copy)]
enum Status {
    Waiting(Rank),
    Dialling { since: Instant, turns: u32 },
}

pub(super) struct Admission {
    room: usize,
    turn: Duration,
    peers: BTreeMap<PeerId, Status>,
    waiting: BTreeMap<Rank, PeerId>,
    dialling: BTreeSet<(Instant, PeerId)>,
    arrivals: i64,
}

impl Admission {
    pub fn new(room: usize, turn: Duration) -> Self {
        let (peers, waiting, dialling) = Default::default();
        Self { room, turn, peers, waiting, dialling, arrivals: 0 }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn push(&mut self, id: PeerId) {
        self.queue(id, 0);
    }

    /// The peer has answered, or is no longer wanted. Returns whether it was here.
    pub fn remove(&mut self, id: PeerId) -> bool {
        match self.peers.remove(&id) {
            Some(Status::Waiting(rank)) => self.waiting.remove(&rank).is_some(),
            Some(Status::Dialling { since, .. }) => self.dialling.remove(&(since, id)),
            None => false,
        }
    }

    /// When the next peer can have the place of the oldest dial. Its wait doubles with each turn that
    /// it has had, so that slow but healthy peers do not cut each other off for ever.
    pub fn deadline(&self) -> Option<Instant> {
        let ((turns, _), _) = self.waiting.first_key_value()?;
        Some(self.dialling.first()?.0 + self.turn * (1 << turns.min(&8)))
    }

    /// The next peer to dial, with the one that must stop for it.
    pub fn admit(&mut self, now: Instant) -> Option<(PeerId, Option<PeerId>)> {
        let is_full = self.dialling.len() >= self.room;
        if is_full && now < self.deadline()? {
            return None;
        }
        let ((turns, _), id) = self.waiting.pop_first()?;
        let displaced = is_full.then(|| self.dialling.pop_first()).flatten().map(|(_, id)| id);
        if let Some(other) = displaced
            && let Some(Status::Dialling { turns, .. }) = self.peers.get(&other)
        {
            self.queue(other, turns + 1);
        }
        self.dialling.insert((now, id));
        self.peers.insert(id, Status::Dialling { since: now, turns });
        Some((id, displaced))
    }

    fn queue(&mut self, id: PeerId, turns: u32) {
        self.arrivals += 1;
        let rank = (turns, if turns == 0 { -self.arrivals } else { self.arrivals });
        self.waiting.insert(rank, id);
        self.peers.insert(id, Status::Waiting(rank));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: Duration = Duration::from_millis(200);

    #[test]
    fn peers_that_answer_slowly_all_get_a_long_enough_turn() {
        let (mut now, greeting) = (Instant::now(), 5 * TURN);
        let mut admission = Admission::new(2, TURN);
        (0..10).for_each(|id| admission.push(PeerId(id)));
        let mut dials = BTreeMap::new();
        for _ in 0..200 {
            for (id, _) in dials.extract_if(.., |_, began| now >= *began + greeting) {
                assert!(admission.remove(id));
            }
            while let Some((id, displaced)) = admission.admit(now) {
                dials.retain(|other, _| Some(*other) != displaced);
                dials.insert(id, now);
            }
            assert!(dials.len() <= 2);
            now += TURN / 2;
        }
        assert!(admission.peers.is_empty());
    }
}
