//! Who holds which slot, and who gets the next.
//!
//! A slot with a read in flight is never handed out again, even after its load has ended: NIXL
//! cannot cancel, so the read may still land. Such a slot is *quarantined*, and keeps counting
//! against its peer. Here a write that a producer has been asked for counts as a read.

use std::collections::{BTreeMap, VecDeque};

use super::SidecarId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotId(pub u32);

struct Holding {
    peer: SidecarId,
    owned: bool,
    reading: bool,
}

/// One slot in so many is kept for peers that have none. Quarantined slots cannot be reclaimed, so
/// this decides how many peers can vanish in mid-read before the next has to wait.
const RESERVE: usize = 8;

pub struct Ledger {
    /// A stack, so that the slots in use stay few and stay in cache.
    free: Vec<SlotId>,
    taken: BTreeMap<SlotId, Holding>,
    held: BTreeMap<SidecarId, usize>,
    /// A peer gets a slot only while it holds fewer than this many for each that is free.
    per_free: usize,
}

impl Ledger {
    /// The account of slots that are held only for the sidecar's own copies. They come back whatever
    /// peers do, so they may be taken from the reserve.
    pub const OWN: SidecarId = SidecarId(1 << 63);

    /// One peer may hold half the slots, a second a quarter, and so on down to the reserve.
    pub fn new(slots: impl DoubleEndedIterator<Item = SlotId>) -> Self {
        let (taken, held) = Default::default();
        Self { free: slots.rev().collect(), taken, held, per_free: 1 }
    }

    /// The same with three quarters, for a GPU's slots. They are scarce, and a link needs all that it
    /// carries during the engine's time slice.
    pub fn for_gpu(slots: impl DoubleEndedIterator<Item = SlotId>) -> Self {
        Self { per_free: 3, ..Self::new(slots) }
    }

    /// The most that one peer can hold.
    pub fn share(&self) -> usize {
        (self.slots() * self.per_free).div_ceil(self.per_free + 1)
    }

    pub fn held_by(&self, peer: SidecarId) -> usize {
        self.held.get(&peer).copied().unwrap_or(0)
    }

    pub fn take(&mut self, peer: SidecarId) -> Option<SlotId> {
        if !self.allows(peer, self.held_by(peer), self.free.len()) {
            return None;
        }
        let slot = self.free.pop()?;
        *self.held.entry(peer).or_default() += 1;
        self.taken.insert(slot, Holding { peer, owned: true, reading: false });
        Some(slot)
    }

    pub fn begin_read(&mut self, slot: SlotId) {
        self.update(slot, |holding| holding.reading = true);
    }

    pub fn end_read(&mut self, slot: SlotId) {
        self.update(slot, |holding| holding.reading = false);
    }

    pub fn give_back(&mut self, slot: SlotId) {
        self.update(slot, |holding| holding.owned = false);
    }

    pub fn in_use(&self) -> usize {
        self.taken.values().filter(|holding| holding.owned).count()
    }

    pub fn quarantined(&self) -> usize {
        self.taken.len() - self.in_use()
    }

    /// Whether `peer` could get a slot once all that are in use have come back.
    pub fn can_serve(&self, peer: SidecarId) -> bool {
        let stuck = self.taken.values().filter(|h| !h.owned && h.peer == peer).count();
        self.allows(peer, stuck, self.free.len() + self.in_use())
    }

    fn slots(&self) -> usize {
        self.free.len() + self.taken.len()
    }

    /// Whether a peer that holds so many may have one more, when so many are free.
    fn allows(&self, peer: SidecarId, held: usize, free: usize) -> bool {
        let may_use_reserve = held == 0 || peer == Self::OWN;
        held < free * self.per_free && (may_use_reserve || free > self.slots() / RESERVE)
    }

    fn update(&mut self, slot: SlotId, change: impl FnOnce(&mut Holding)) {
        let Some(holding) = self.taken.get_mut(&slot) else { return };
        change(holding);
        if holding.owned || holding.reading {
            return;
        }
        match self.held.get_mut(&holding.peer) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.held.remove(&holding.peer)),
        }
        self.taken.remove(&slot);
        self.free.push(slot);
    }
}

/// Those who wait for a ledger's slots. The peer that holds the fewest is served first, peers that
/// hold equally many take turns, and each peer's waiters go in order of arrival.
pub struct Waiters<W> {
    /// Each has its turn, and none is empty.
    queues: BTreeMap<SidecarId, (u64, VecDeque<W>)>,
    last_turn: u64,
}

impl<W> Default for Waiters<W> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), last_turn: 0 }
    }
}

impl<W> Waiters<W> {
    pub fn push(&mut self, peer: SidecarId, waiter: W) {
        self.last_turn += 1;
        let (_, queue) = self.queues.entry(peer).or_insert((self.last_turn, VecDeque::new()));
        queue.push_back(waiter);
    }

    /// Drops those of a peer's waiters that are not to be kept.
    pub fn retain(&mut self, peer: SidecarId, keep: impl Fn(&W) -> bool) {
        let Some((_, queue)) = self.queues.get_mut(&peer) else { return };
        queue.retain(keep);
        if queue.is_empty() {
            self.queues.remove(&peer);
        }
    }

    /// Takes a slot for the next waiter, if that may have one.
    pub fn serve(&mut self, ledger: &mut Ledger) -> Option<(W, SidecarId, SlotId)> {
        let queues = self.queues.iter_mut();
        let (&peer, (turn, queue)) =
            queues.min_by_key(|(peer, one)| (ledger.held_by(**peer), one.0))?;
        let slot = ledger.take(peer)?;
        let waiter = queue.pop_front()?;
        self.last_turn += 1;
        *turn = self.last_turn;
        if queue.is_empty() {
            self.queues.remove(&peer);
        }
        Some((waiter, peer, slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_that_vanish_in_mid_read_leave_the_reserve_to_those_that_have_none() {
        let mut ledger = Ledger::for_gpu((0..48).map(SlotId));
        let mut take_all = |peer| std::iter::from_fn(|| ledger.take(SidecarId(peer))).count();
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7, 8].map(&mut take_all), [36, 6, 1, 1, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn two_busy_peers_leave_the_sidecars_own_copies_several_slots() {
        let mut ledger = Ledger::for_gpu((0..48).map(SlotId));
        let mut take_all = |peer| std::iter::from_fn(|| ledger.take(peer)).count();
        let accounts = [SidecarId(0), SidecarId(1), Ledger::OWN, SidecarId(2)];
        assert_eq!(accounts.map(&mut take_all), [36, 6, 5, 1]);
    }

    #[test]
    fn peers_take_turns_at_the_last_slot() {
        let (mut ledger, mut waiters) = (Ledger::new((0..1).map(SlotId)), Waiters::default());
        for peer in [3, 3, 1, 1, 2] {
            waiters.push(SidecarId(peer), ());
        }
        let serve = || {
            let ((), peer, slot) = waiters.serve(&mut ledger)?;
            ledger.give_back(slot);
            Some(peer.0)
        };
        assert_eq!(std::iter::from_fn(serve).collect::<Vec<_>>(), [3, 1, 2, 3, 1]);
    }
}
