//! The peers by address, and the order in which new ones are first dialled.
//!
//! A ticket is client input, and may name a thousand dead addresses. Such *wide* tickets get a few
//! first dials at a time, in a queue of their own, so that they cannot keep an honest one waiting.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    action::{Context, PeerId},
    peer::Peer,
};
use crate::handoff::{Address, limits};

/// The peers that are being dialled for the first time at once, for narrow and for wide tickets.
const FIRST_DIALS: [usize; 2] = [1024, 8];

#[derive(Default)]
struct Admission {
    waiting: VecDeque<PeerId>,
    dialling: BTreeSet<PeerId>,
}

#[derive(Default)]
pub(super) struct Directory {
    pub peers: BTreeMap<PeerId, Peer>,
    by_address: BTreeMap<Address, PeerId>,
    /// For narrow tickets, and for wide ones.
    admissions: [Admission; 2],
    /// The peers that wait for their first dial, with whether only wide tickets name them.
    undialled: BTreeMap<PeerId, bool>,
}

impl Directory {
    pub fn find(&self, address: &Address) -> Option<&Peer> {
        self.peers.get(self.by_address.get(address)?).filter(|peer| !peer.is_retired)
    }

    /// For how long in all a peer has been out of reach.
    pub fn outage(&self, now: Instant) -> impl Fn(PeerId) -> Duration {
        move |id| self.peers.get(&id).map(|peer| peer.outage.read(now)).unwrap_or_default()
    }

    /// The peer that new work for this address goes to.
    pub fn resolve(&mut self, cx: &mut Context, address: &Address, is_wide: bool) -> PeerId {
        let id = match self.by_address.get(address).filter(|_| self.find(address).is_some()) {
            Some(&id) if is_wide || self.undialled.get(&id) != Some(&true) => return id,
            Some(&id) => id,
            None => {
                let id = PeerId(cx.next_id());
                self.peers.insert(id, Peer::new(cx, address.clone()));
                self.by_address.insert(address.clone(), id);
                id
            }
        };
        self.undialled.insert(id, is_wide);
        let waiting = &mut self.admissions[usize::from(is_wide)].waiting;
        // Peers whose work has ended leave their places behind. Sweep those before the queue grows.
        if waiting.len() == waiting.capacity() {
            waiting.retain(|id| self.undialled.contains_key(id));
        }
        waiting.push_back(id);
        id
    }

    /// Starts the first dial of the next peer that has room, and returns it.
    pub fn admit(&mut self, cx: &Context) -> Option<PeerId> {
        for (admission, room) in self.admissions.iter_mut().zip(FIRST_DIALS) {
            while admission.dialling.len() < room
                && let Some(id) = admission.waiting.pop_front()
            {
                if let Some(peer) = self.undialled.remove(&id).and(self.peers.get_mut(&id)) {
                    admission.dialling.insert(id);
                    peer.control.search(cx);
                    return Some(id);
                }
            }
        }
        None
    }

    /// Drops the peer if nothing needs it. Otherwise returns when to ask again, if it is unused.
    pub fn review(&mut self, cx: &mut Context, id: PeerId) -> Option<Instant> {
        let is_crowded = self.peers.len() - self.undialled.len() > limits::PEERS;
        let peer = self.peers.get_mut(&id)?;
        let is_known = peer.control.greeting.is_some();
        if is_known {
            self.admissions.iter_mut().for_each(|one| _ = one.dialling.remove(&id));
        }
        if peer.is_in_use() {
            return None;
        }
        let until = match peer.control.searching_since() {
            _ if peer.is_retired || !is_known || is_crowded => cx.now,
            Some(since) => since + cx.config.timeouts.stall,
            None => peer.last_used + cx.config.timeouts.idle_peer,
        };
        if cx.now < until {
            return Some(until);
        }
        peer.close(cx);
        if self.by_address.get(peer.control.address()) == Some(&id) {
            self.by_address.remove(peer.control.address());
        }
        self.peers.remove(&id);
        self.undialled.remove(&id);
        self.admissions.iter_mut().for_each(|one| _ = one.dialling.remove(&id));
        None
    }
}
