//! The peers by address: when each is made, first dialled, and dropped.
//!
//! A ticket is client input, and may name a thousand dead addresses. Such *wide* tickets get a few
//! first dials at a time, in a queue of their own, so that they cannot keep an honest one waiting.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    action::{Action, Context},
    admission::Admission,
};
use crate::{
    handoff::{Address, limits},
    session::{
        action::{self, PeerId},
        deadlines::Deadlines,
        peer::{Machine, Mail, Peer, Use},
    },
};

/// The peers that are being dialled for the first time at once, for narrow and for wide tickets.
const FIRST_DIALS: [usize; 2] = [1024, 8];

pub(super) struct Directory {
    peers: BTreeMap<PeerId, (Peer, Address)>,
    by_address: BTreeMap<Address, PeerId>,
    /// For narrow tickets, and for wide ones.
    admissions: [Admission; 2],
    /// When unused peers are dropped.
    expiries: Deadlines<PeerId>,
    /// The peers whose mail is to be read.
    pub unvisited: BTreeSet<PeerId>,
    /// The peers that have been changed from here, so that their drivers do not know of it.
    changed: BTreeMap<PeerId, Peer>,
}

impl Directory {
    pub fn new(cx: &Context) -> Self {
        let turn = cx.config.timeouts.first_dial_turn;
        Self {
            peers: BTreeMap::new(),
            by_address: BTreeMap::new(),
            admissions: FIRST_DIALS.map(|room| Admission::new(room, turn)),
            expiries: Deadlines::default(),
            unvisited: BTreeSet::new(),
            changed: BTreeMap::new(),
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values().map(|(peer, _)| peer)
    }

    /// Looks at the peer that new work for this address would go to.
    pub fn look<T>(&self, address: &Address, look: impl FnOnce(&Machine) -> T) -> Option<T> {
        let (peer, _) = self.peers.get(self.by_address.get(address)?)?;
        peer.look(|machine| (!machine.is_retired).then(|| look(machine)))
    }

    /// The peer that new work for this address goes to. It is made if there is none.
    pub fn resolve(&mut self, cx: &Context, address: &Address, is_wide: bool) -> PeerId {
        let [narrow, wide] = &mut self.admissions;
        if let Some(&id) = self.by_address.get(address)
            && self.peers[&id].0.look(|machine| !machine.is_retired)
        {
            if !is_wide && wide.remove(id) {
                narrow.push(id);
            }
            return id;
        }
        let peer = Peer::new(cx.fork(), address.clone());
        let id = peer.id;
        if is_wide { wide } else { narrow }.push(id);
        self.by_address.insert(address.clone(), id);
        self.peers.insert(id, (peer, address.clone()));
        id
    }

    /// Changes a peer under its lock.
    pub fn change(
        &mut self,
        cx: &Context,
        id: PeerId,
        change: impl FnOnce(&mut Machine, &mut action::Context),
    ) {
        if let Some((peer, _)) = self.peers.get(&id) {
            peer.change(cx.now, change);
            self.changed.insert(id, peer.clone());
            self.unvisited.insert(id);
        }
    }

    /// Has the driver carry out what the changes have led to.
    pub fn drive_changed(&mut self, cx: &mut Context) {
        for (id, peer) in std::mem::take(&mut self.changed) {
            cx.act(Action::Drive(peer));
            if !self.peers.contains_key(&id) {
                cx.act(Action::Drop(id));
            }
        }
    }

    /// Starts the first dial of the next peer that has room. Returns whether there was one.
    pub fn admit(&mut self, cx: &Context) -> bool {
        let Some((id, displaced)) = self.admissions.iter_mut().find_map(|one| one.admit(cx.now))
        else {
            return false;
        };
        // Either may have answered since it was last visited.
        if let Some(displaced) = displaced {
            self.change(cx, displaced, |peer, cx| {
                if peer.sidecar().is_none() {
                    peer.control.close(cx);
                }
            });
        }
        self.change(cx, id, |peer, cx| {
            if peer.sidecar().is_none() && !peer.is_retired {
                peer.control.search(cx);
            }
        });
        true
    }

    /// Takes a peer's mail, with the peer's address. One that has none is dropped if its time is up.
    pub fn visit(&mut self, cx: &Context, id: PeerId) -> Option<(Address, Vec<Mail>)> {
        let (peer, address) = self.peers.get(&id)?;
        let (mail, usage) = peer.take_mail();
        if !mail.is_empty() {
            // What follows from the mail may give it work again.
            self.unvisited.insert(id);
            return Some((address.clone(), mail));
        }
        if usage != Use::Dialling {
            self.admissions.iter_mut().for_each(|admission| _ = admission.remove(id));
        }
        let undialled: usize = self.admissions.iter().map(Admission::waiting).sum();
        let is_crowded = self.peers.len() - undialled > limits::PEERS;
        match usage {
            Use::Dialling | Use::Working => {}
            Use::Idle(until) if cx.now < until && !is_crowded => self.expiries.arm(id, until),
            // Only the consumer gives a peer work, so it is still unused.
            Use::Idle(_) | Use::Worthless => self.remove(cx, id),
        }
        None
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.admissions.iter().filter_map(Admission::deadline).chain(self.expiries.deadline()).min()
    }

    pub fn tick(&mut self, cx: &Context) {
        self.unvisited.extend(self.expiries.take_due(cx.now));
    }

    fn remove(&mut self, cx: &Context, id: PeerId) {
        self.change(cx, id, Machine::close);
        self.expiries.remove(id);
        if let Some((_, address)) = self.peers.remove(&id)
            && self.by_address.get(&address) == Some(&id)
        {
            self.by_address.remove(&address);
        }
    }
}
