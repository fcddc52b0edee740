//! A producer's sidecar and its ranks: `Leases`, `Lent` and `Ledger`, driven as `node` drives them.
//!
//! It gathers for any session that the machine has accepted and not failed. The sidecar has a second
//! guard there, the loan, which is left out so that it cannot hide a fault of the machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use kvferry::{
    handoff::{
        Cause, Effect, EngineId, FetchId, LeaseId, Leases, Ledger, Lent, Offer, Open, Reason,
        Release, SessionId, SidecarId, SlotId, TicketId, Timing,
    },
    layout::{Plan, Share, Tokens},
};

use crate::{
    consumer::{self, Said},
    net::{Event, HEARTBEAT, Net, STALL, TTL},
    pool::{Pool, Prompt},
};

#[derive(Debug)]
pub enum Input {
    /// A rank has computed this many tokens: it offers them, or extends its lease.
    Prefill {
        rank: u32,
        prompt: Prompt,
        ready: u32,
        first: bool,
    },
    /// A rank's worker dies, and its successor attaches.
    Reattach(u32),
    Crash,
    Renew(TicketId),
    Release(TicketId, Release),
    Open {
        load: u64,
        node: usize,
        peer: SidecarId,
        open: Open,
    },
    Session(u64, Ask),
    Heartbeat(u64),
    Alarm,
}

#[derive(Debug)]
pub enum Ask {
    Stage(Stage),
    Confirm(FetchId),
    Renew,
    Close { done: bool },
}

#[derive(Debug)]
pub struct Stage {
    pub fetch: FetchId,
    pub source: usize,
    pub share: Share,
    pub range: Range<u64>,
}

struct Lease {
    rank: u32,
    prompt: Prompt,
    ids: Vec<u32>,
    ready: u32,
}

struct Session {
    node: usize,
    peer: SidecarId,
    open: Open,
    granted: Option<Vec<LeaseId>>,
    waiting: Vec<Stage>,
    lent: Lent<SlotId>,
}

/// What has happened to a ticket here, recorded apart from the machine.
#[derive(Default)]
struct History {
    grown: u64,
    renewed: u64,
    accepted: BTreeSet<(EngineId, u32)>,
    done: u32,
    wanted: u32,
}

pub struct Producer {
    pub id: SidecarId,
    pub pools: BTreeMap<u32, Pool>,
    /// Each slot's bytes, and the load and fetch that they were gathered for.
    pub slots: Vec<(Vec<u8>, u64, FetchId)>,
    index: usize,
    max_age: u64,
    machine: Leases,
    ledger: Ledger,
    leases: BTreeMap<LeaseId, Lease>,
    sessions: BTreeMap<u64, Session>,
    histories: BTreeMap<TicketId, History>,
    alarms: BTreeSet<u64>,
}

fn engine() -> EngineId {
    Prompt { ticket: 0, text: 0, tokens: 0 }.key().engine
}

impl Producer {
    pub fn new(net: &mut Net, index: usize, pools: BTreeMap<u32, Pool>, max_age: u64) -> Self {
        let slots = net.draw(2..7) as u32;
        let ms = Duration::from_millis;
        let mut machine = Leases::new(Timing { ttl: ms(TTL), max_age: ms(max_age) }, 256);
        pools.keys().for_each(|_| machine.attach(engine()));
        Self {
            id: SidecarId(net.draw(0..u64::MAX)),
            pools,
            slots: vec![(Vec::new(), 0, FetchId(0)); slots as usize],
            index,
            max_age,
            machine,
            ledger: Ledger::new((0..slots).map(SlotId)),
            leases: BTreeMap::new(),
            sessions: BTreeMap::new(),
            histories: BTreeMap::new(),
            alarms: BTreeSet::new(),
        }
    }

    pub fn handle(&mut self, net: &mut Net, input: Input) {
        let now = net.instant(net.now);
        // Timers that are due go first, so that the histories see an expiry before a renewal.
        self.machine.tick(now);
        self.apply_effects(net);
        match input {
            Input::Prefill { rank, prompt, ready, first } => {
                self.prefill(net, rank, prompt, ready, first);
            }
            Input::Reattach(rank) => {
                self.machine.detach(&engine(), rank);
                self.apply_effects(net);
                assert!(
                    self.leases.values().all(|lease| lease.rank != rank),
                    "a dead rank's lease"
                );
                self.machine.attach(engine());
            }
            Input::Crash => self.crash(net),
            Input::Renew(ticket) => self.renew(net, ticket),
            Input::Release(ticket, release) => self.machine.release(ticket, release),
            Input::Open { load, node, peer, open } => {
                self.machine.open(now, SessionId(load), open.clone());
                let (waiting, lent) = Default::default();
                self.sessions
                    .insert(load, Session { node, peer, open, granted: None, waiting, lent });
                self.handle_later(net, HEARTBEAT, Input::Heartbeat(load));
            }
            Input::Session(load, ask) => self.answer(net, load, ask),
            Input::Heartbeat(load) if self.sessions.contains_key(&load) => {
                self.say(net, load, Said::Heartbeat);
                self.handle_later(net, HEARTBEAT, Input::Heartbeat(load));
            }
            Input::Heartbeat(_) | Input::Alarm => {}
        }
        self.apply_effects(net);
        self.lend_slots(net);
        let loans = self.sessions.values().filter_map(|session| session.lent.deadline());
        let alarm = loans.chain(self.machine.deadline()).min().map(|when| net.time(when));
        if let Some(alarm) = alarm.filter(|alarm| self.alarms.insert(*alarm)) {
            net.at(alarm, Event::Producer(self.index, Input::Alarm));
        }
        self.check(net);
    }

    pub fn check_idle(&self) {
        assert!(self.leases.is_empty(), "a lease never ended");
        assert!(self.sessions.is_empty() && self.machine.deadline().is_none(), "a session is left");
        assert_eq!(self.ledger.in_use(), 0, "a send slot has leaked");
        assert!(self.pools.values().all(Pool::is_all_free));
    }

    fn check(&self, net: &Net) {
        let mut live: Vec<_> = self.machine.live().map(|view| view.lease).collect();
        live.sort();
        assert!(live.iter().eq(self.leases.keys()), "the machine and the ranks disagree on leases");
        for lease in self.leases.values() {
            let expiry = self.expiry(lease.prompt.key().id);
            assert!(net.now < expiry, "a lease that was to expire at {expiry} lives");
        }
        for lease in self.sessions.values().flat_map(|session| session.granted.iter().flatten()) {
            assert!(self.leases.contains_key(lease), "a session outlives its lease");
        }
    }

    fn expiry(&self, ticket: TicketId) -> u64 {
        let History { grown, renewed, .. } = self.histories[&ticket];
        (renewed + TTL).min(grown + self.max_age)
    }

    fn prefill(&mut self, net: &mut Net, rank: u32, prompt: Prompt, ready: u32, first: bool) {
        let (id, key) = (LeaseId(u64::from(prompt.ticket) << 8 | u64::from(rank)), prompt.key());
        let (now, pool) = (net.instant(net.now), self.pools.get_mut(&rank).unwrap());
        if first {
            self.leases.insert(id, Lease { rank, prompt, ids: pool.take(prompt.tokens), ready: 0 });
        }
        // A thaw can reorder a rank's steps here. Its real stream cannot.
        let Some(lease) = self.leases.get_mut(&id).filter(|l| l.ready <= ready) else { return };
        pool.compute(&prompt, &lease.ids, lease.ready..ready);
        lease.ready = ready;
        let history = self.histories.entry(key.id).or_default();
        (history.grown, history.renewed) = (net.now, net.now);
        let (digest, num_tokens, ready) = (prompt.digest(), Tokens(prompt.tokens), Tokens(ready));
        match first {
            true => self.machine.offer(now, id, Offer { key, rank, digest, num_tokens, ready }),
            false => self.machine.extend(now, key.id, rank, ready),
        }
    }

    fn renew(&mut self, net: &Net, ticket: TicketId) {
        self.histories.entry(ticket).or_default().renewed = net.now;
        self.machine.renew(net.instant(net.now), ticket);
    }

    /// The ranks take their blocks back, attach to the next sidecar, and tell it what was lost.
    fn crash(&mut self, net: &mut Net) {
        for &load in self.sessions.keys() {
            self.say(net, load, Said::Failure(Reason::PeerLost.because("it crashed")));
        }
        let (lost, pools) = (std::mem::take(&mut self.leases), std::mem::take(&mut self.pools));
        let histories = std::mem::take(&mut self.histories);
        *self = Self { histories, ..Self::new(net, self.index, pools, self.max_age) };
        for Lease { rank, prompt, ids, .. } in lost.into_values() {
            self.pools.get_mut(&rank).unwrap().give_back(ids);
            self.machine.release(prompt.key().id, Release::Ticket(Some(prompt.digest())));
        }
    }

    fn answer(&mut self, net: &mut Net, load: u64, ask: Ask) {
        let Some(session) = self.sessions.get_mut(&load) else { return };
        let (ticket, granted) = (session.open.key.id, session.granted.is_some());
        match ask {
            Ask::Stage(stage) => session.waiting.push(stage),
            Ask::Confirm(fetch) => {
                let slot = session.lent.confirm(fetch);
                slot.into_iter().for_each(|slot| self.ledger.give_back(slot));
                self.say(net, load, Said::Confirmed(fetch, slot.is_some()));
            }
            Ask::Renew if granted => self.renew(net, ticket),
            Ask::Renew => {}
            Ask::Close { done } => {
                self.histories.entry(ticket).or_default().done += u32::from(done);
                self.machine.close(SessionId(load), done);
                self.end_session(net, load);
            }
        }
    }

    fn apply_effects(&mut self, net: &mut Net) {
        while let Some(effect) = self.machine.poll() {
            match effect {
                Effect::End { lease, cause, .. } => {
                    let lease = self.leases.remove(&lease).expect("a lease ended twice");
                    let ticket = lease.prompt.key().id;
                    let History { done, wanted, .. } = self.histories[&ticket];
                    match cause {
                        Cause::Loaded => assert!(done > 0 && done == wanted, "loaded too soon"),
                        Cause::Expired => assert!(net.now >= self.expiry(ticket), "expired early"),
                        Cause::Released | Cause::Refused => {}
                    }
                    net.note(format!("lease: {cause}"));
                    self.pools.get_mut(&lease.rank).unwrap().give_back(lease.ids);
                }
                Effect::Accept { session: SessionId(load), leases, ready } => {
                    self.accept(net, load, leases, ready);
                }
                Effect::Ready { session, ready } => self.say(net, session.0, Said::Ready(ready)),
                Effect::Fail { session: SessionId(load), failure } => {
                    self.say(net, load, Said::Failure(failure));
                    self.end_session(net, load);
                }
            }
        }
    }

    fn accept(&mut self, net: &mut Net, load: u64, leases: Vec<LeaseId>, ready: Tokens) {
        let session = self.sessions.get_mut(&load).expect("a closed session was accepted");
        let Open { key, consumer, .. } = &session.open;
        let history = self.histories.get_mut(&key.id).unwrap();
        assert!(history.accepted.insert((consumer.engine.clone(), consumer.rank)), "a replay");
        assert!(history.accepted.iter().all(|(e, _)| *e == consumer.engine), "two engines load");
        (history.renewed, history.wanted) = (net.now, consumer.num_ranks);
        let layouts = leases.iter().map(|id| self.pools[&self.leases[id].rank].layout.clone());
        let opened = Said::Opened { sidecar: self.id, layouts: layouts.collect(), ready };
        assert!(session.granted.replace(leases).is_none(), "a session was accepted twice");
        self.say(net, load, opened);
    }

    fn end_session(&mut self, net: &Net, load: u64) {
        let mut session = self.sessions.remove(&load).expect("a session ended twice");
        let slots = session.lent.reclaim(net.instant(net.now + STALL));
        slots.into_iter().for_each(|slot| self.ledger.give_back(slot));
    }

    fn lend_slots(&mut self, net: &mut Net) {
        let mut staged = Vec::new();
        for session in self.sessions.values_mut() {
            let overdue = session.lent.reclaim(net.instant(net.now));
            overdue.into_iter().for_each(|slot| self.ledger.give_back(slot));
        }
        for (&load, session) in &mut self.sessions {
            while !session.waiting.is_empty()
                && let Some(slot) = self.ledger.take(session.peer)
            {
                let share = self.ledger.share(session.peer);
                assert!(share <= self.slots.len().div_ceil(2), "a peer holds over half the slots");
                let Stage { fetch, source, share, range } = session.waiting.remove(0);
                let lease = &self.leases[&session.granted.as_ref().unwrap()[source]];
                let (pool, tokens) = (&self.pools[&lease.rank], lease.prompt.tokens);
                let plan = Plan::new(pool.layout.clone(), &share, Tokens(tokens)).unwrap();
                let runs = plan.runs(&pool.blocks(&lease.ids, lease.ready, tokens), range).unwrap();
                self.slots[slot.0 as usize] = (pool.gather(&runs, &lease.ids), load, fetch);
                session.lent.lend(fetch, slot, net.instant(net.now + STALL));
                staged.push((load, Said::Staged(fetch, slot)));
                if lease.ready < tokens {
                    net.note("lease: read while it grew");
                }
            }
        }
        staged.into_iter().for_each(|(load, said)| self.say(net, load, said));
    }

    fn say(&self, net: &mut Net, load: u64, said: Said) {
        let node = self.sessions.get(&load).expect("an effect for a session that has ended").node;
        let input = consumer::Input::Session { load, from: self.index, said };
        net.send(node, Event::Consumer(node, input));
    }

    fn handle_later(&self, net: &mut Net, delay: u64, input: Input) {
        net.at(net.now + delay, Event::Producer(self.index, input));
    }
}
