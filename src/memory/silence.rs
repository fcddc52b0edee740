//! Whose slots are reclaimed, when a peer that has none finds none free.
//!
//! No share of a fixed memory leaves a slot for any number of peers. So the peer that has been silent
//! longest loses those that wait for it. Nothing is taken from under a holder: its fetch fails, as it
//! would on a broken link, and the slot comes back the usual way, through quarantine if need be.

use std::{
    collections::BTreeMap,
    task::Waker,
    time::{Duration, Instant},
};

use crate::handoff::SidecarId;

/// How long a peer must have been silent, with no slot coming back from any other, to lose its slots.
/// A healthy peer waits this long, and a shorter time would mistake more slow peers for stuck ones.
const SILENCE: Duration = Duration::from_millis(100);

/// A holder of a slot that can do nothing until its peer does.
struct Wait {
    peer: SidecarId,
    since: Instant,
    waker: Waker,
}

/// A peer that has lost its slots of late.
struct Suspect {
    /// It doubles with each loss, so that a crowd of slow peers cannot keep each other from finishing.
    allowed: Duration,
    until: Instant,
}

pub(super) struct Silences {
    waits: BTreeMap<u64, Wait>,
    suspects: BTreeMap<SidecarId, Suspect>,
    /// When each peer last had another's slots reclaimed, which take a moment to come back.
    claimants: BTreeMap<SidecarId, Instant>,
    last_return: Instant,
}

impl Silences {
    pub fn new(now: Instant) -> Self {
        let (waits, suspects, claimants) = Default::default();
        Self { waits, suspects, claimants, last_return: now }
    }

    /// Begins a wait, or begins it anew. Returns whether it had been going on.
    pub fn wait(&mut self, now: Instant, number: u64, peer: SidecarId, waker: Waker) -> bool {
        self.waits.insert(number, Wait { peer, since: now, waker }).is_some()
    }

    pub fn end_wait(&mut self, number: u64) {
        self.waits.remove(&number);
    }

    /// A peer has let go of a slot. One that was made to is no sign that the others are moving.
    pub fn returned(&mut self, now: Instant, peer: SidecarId) {
        if self.suspects.get(&peer).is_none_or(|suspect| suspect.until <= now) {
            self.last_return = now;
        }
    }

    /// Ends the waits of the peer that is most overdue, if any is, for the sake of `claimant`. That is
    /// held against it for `memory`.
    pub fn reclaim(
        &mut self,
        now: Instant,
        claimant: SidecarId,
        memory: Duration,
    ) -> Option<SidecarId> {
        self.claimants.retain(|_, when| now < *when + SILENCE);
        if now < self.last_return + SILENCE || self.claimants.contains_key(&claimant) {
            return None;
        }
        self.suspects.retain(|_, suspect| now < suspect.until);
        let allowed = |peer| self.suspects.get(&peer).map_or(SILENCE, |suspect| suspect.allowed);
        let mut due = BTreeMap::new();
        for Wait { peer, since, .. } in self.waits.values() {
            let latest = due.entry(*peer).or_insert(*since);
            *latest = (*since + allowed(*peer)).max(*latest);
        }
        let (peer, _) = due.into_iter().filter(|(_, due)| *due <= now).min_by_key(|one| one.1)?;
        let allowed = (allowed(peer) * 2).min(memory.max(SILENCE));
        self.suspects.insert(peer, Suspect { allowed, until: now + allowed + memory });
        self.claimants.insert(claimant, now);
        let ended = self.waits.extract_if(.., |_, wait| wait.peer == peer);
        ended.for_each(|(_, wait)| wait.waker.wake());
        Some(peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMORY: Duration = Duration::from_secs(5);
    const CLAIMANT: SidecarId = SidecarId(0);
    const PEERS: [SidecarId; 3] = [SidecarId(7), SidecarId(8), SidecarId(9)];

    /// Each peer begins a wait, a millisecond after the last.
    fn waiting(start: Instant) -> Silences {
        let mut silences = Silences::new(start);
        for (number, peer) in (0..).zip(PEERS) {
            let now = start + Duration::from_millis(number);
            silences.wait(now, number, peer, Waker::noop().clone());
        }
        silences
    }

    #[test]
    fn the_longest_silent_go_first_and_one_that_is_heard_on_any_slot_stays() {
        let start = Instant::now();
        let (mut silences, now) = (waiting(start), start + SILENCE * 2);
        silences.wait(now, 3, PEERS[0], Waker::noop().clone());
        assert_eq!(silences.reclaim(now, CLAIMANT, MEMORY), Some(PEERS[1]));
        silences.returned(now, PEERS[1]);
        assert_eq!(silences.reclaim(now, CLAIMANT, MEMORY), None, "one is enough for a claimant");
        assert_eq!(silences.reclaim(now, SidecarId(1), MEMORY), Some(PEERS[2]));
        assert_eq!(silences.reclaim(now, SidecarId(2), MEMORY), None);
    }

    #[test]
    fn nothing_is_reclaimed_while_slots_come_back() {
        let start = Instant::now();
        let (mut silences, now) = (waiting(start), start + SILENCE * 9);
        silences.returned(now, PEERS[2]);
        assert_eq!(silences.reclaim(now + SILENCE / 2, CLAIMANT, MEMORY), None);
        assert_eq!(silences.reclaim(now + SILENCE, CLAIMANT, MEMORY), Some(PEERS[0]));
    }

    #[test]
    fn a_peer_that_comes_back_is_given_twice_as_long() {
        let mut now = Instant::now();
        let mut silences = Silences::new(now);
        for allowed in [SILENCE, SILENCE * 2, SILENCE * 4] {
            silences.wait(now, 0, PEERS[0], Waker::noop().clone());
            now += allowed;
            assert_eq!(silences.reclaim(now - Duration::from_millis(1), CLAIMANT, MEMORY), None);
            assert_eq!(silences.reclaim(now, CLAIMANT, MEMORY), Some(PEERS[0]));
        }
    }
}
