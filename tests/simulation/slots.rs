//! One end's slots, on the shipped ledger and queue, with its own record of which may be written.

use std::collections::{BTreeMap, BTreeSet};

use kvferry::handoff::{Ledger, SidecarId, SlotId, Waiters};

/// `K` names the transfer that holds a slot.
pub struct Slots<K> {
    pub bytes: Vec<Vec<u8>>,
    ledger: Ledger,
    waiting: Waiters<K>,
    /// The peer of each transfer that has asked.
    peers: BTreeMap<K, SidecarId>,
    held: BTreeMap<K, SlotId>,
    exposed: BTreeSet<SlotId>,
}

impl<K: Copy + Ord> Slots<K> {
    pub fn new(count: u32) -> Self {
        Self {
            bytes: vec![Vec::new(); count as usize],
            ledger: Ledger::new((0..count).map(SlotId)),
            waiting: Waiters::default(),
            peers: BTreeMap::new(),
            held: BTreeMap::new(),
            exposed: BTreeSet::new(),
        }
    }

    pub fn ask(&mut self, transfer: K, peer: SidecarId) {
        self.peers.insert(transfer, peer);
        self.waiting.push(peer, transfer);
    }

    /// The next waiting transfer that can have a slot.
    pub fn grant(&mut self) -> Option<(K, SlotId)> {
        let (transfer, peer, slot) = self.waiting.serve(&mut self.ledger)?;
        assert!(!self.exposed.contains(&slot), "a slot is reused under a transfer in flight");
        assert!(
            self.ledger.held_by(peer) <= self.bytes.len().div_ceil(2),
            "a peer holds over half"
        );
        self.held.insert(transfer, slot);
        Some((transfer, slot))
    }

    pub fn of(&self, transfer: K) -> SlotId {
        self.held[&transfer]
    }

    pub fn give_back(&mut self, transfer: K) {
        if let Some(peer) = self.peers.remove(&transfer) {
            self.waiting.retain(peer, |waiting| *waiting != transfer);
        }
        self.held.remove(&transfer).into_iter().for_each(|slot| self.ledger.give_back(slot));
    }

    /// A read or a write may land in the slot from now on.
    pub fn expose(&mut self, slot: SlotId) {
        self.ledger.begin_read(slot);
        self.exposed.insert(slot);
    }

    pub fn cover(&mut self, slot: SlotId) {
        self.ledger.end_read(slot);
        self.exposed.remove(&slot);
    }

    /// Returns whether the slot is in quarantine.
    pub fn land(&mut self, slot: SlotId, bytes: Vec<u8>) -> bool {
        assert!(self.exposed.contains(&slot), "bytes land in a slot that expects none");
        self.bytes[slot.0 as usize] = bytes;
        !self.held.values().any(|held| *held == slot)
    }

    pub fn check_idle(&self) {
        assert_eq!((self.ledger.in_use(), self.ledger.quarantined()), (0, 0), "a slot has leaked");
    }
}
