//! One seed's cluster, requests and faults, and the loop that plays them out.

use std::{collections::BTreeMap, ops::Range};

use kvferry::{
    handoff::{Release, SidecarId},
    session::{
        Method,
        consumer::{LoadId, PeerId},
    },
};

use crate::{
    clock::{Clock, PATIENCE, STALL, TTL},
    consumer::{self, Consumer, Request},
    net::{Break, FABRIC, Fault, LinkId, Net},
    pool::{MOST_TOKENS, Pool, Prompt},
    producer::{Producer, Setup},
};

/// Requests begin within this.
const BUSY: Range<u64> = TTL..3 * TTL;
/// Everything has ended by then, idle peers included.
const END_OF_TIME: u64 = 400_000;
const MOST_STEPS: u64 = 200_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    /// Nothing goes wrong, so every load must succeed.
    Calm,
    /// Connections break and links fail, but some path stays open, so every load must still succeed.
    Rough,
    /// Anything goes wrong, so only the other promises hold.
    Hostile,
}

pub struct World {
    pub clock: Clock,
    pub net: Net,
    pub setup: Setup,
    /// The transports, in order of preference.
    pub methods: &'static [Method],
    /// The sidecars of one prefill engine.
    pub producers: Vec<Producer>,
    /// Two decode engines, each with a sidecar.
    pub consumers: Vec<Consumer>,
    /// The start that each consumer's peer was first used with.
    pub starts: BTreeMap<(SidecarId, PeerId), SidecarId>,
    pub weather: Weather,
    /// When each request's bytes can begin to move. Faults are aimed at these times.
    transfers: Vec<u64>,
    pub loads: u64,
}

impl World {
    pub fn new(seed: u64, weather: Option<Weather>) -> Self {
        let mut clock = Clock::new(seed);
        let drawn = [Weather::Calm, Weather::Rough, Weather::Hostile]
            [clock.pick(&[0, 1, 1, 1, 2, 2, 2, 2, 2, 2])];
        let weather = weather.unwrap_or(drawn);
        let is_hostile = weather == Weather::Hostile;
        // No rare seed is among these.
        let is_hybrid = matches!(seed % 8, 2 | 3);
        let is_opaque = is_hostile && clock.chance(150) && !is_hybrid;
        // This draws nothing, and leaves out the rare seeds, so that those keep their meaning.
        let has_cache = seed % 4 == 3;
        let setup = Setup {
            // A prefix that the cache evicts just after its lookup fails a round, if only that one.
            cache_bytes: has_cache
                .then(|| if is_hostile { clock.draw(1500..6000) } else { 1 << 16 }),
            addresses: clock.pick(&[1, 2]),
            stages_first: clock.chance(500),
            max_age: if is_hostile { clock.pick(&[2 * TTL, 5 * TTL]) } else { 100 * TTL },
        };
        let methods = clock.pick::<&[Method]>(&[
            &[Method::Stream],
            &[Method::Pull],
            &[Method::Push],
            &[Method::Pull, Method::Stream],
        ]);
        let placement = clock.pick::<&[&[u32]]>(&[&[&[0]], &[&[0, 1]], &[&[0], &[1]]]);
        let total = placement.concat().len() as u32;
        let mut producers = Vec::new();
        for (index, ranks) in placement.iter().enumerate() {
            let pools = ranks
                .iter()
                .map(|&rank| (rank, Pool::new(&mut clock, rank, total, is_opaque, is_hybrid)));
            let pools = pools.collect();
            producers.push(Producer::new(&mut clock, index, pools, setup));
        }
        let mut consumers = Vec::new();
        for _ in 0..2 {
            let ranks = clock.pick(&[1, 2]);
            let pools = (0..ranks)
                .map(|rank| Pool::new(&mut clock, rank, ranks, is_opaque, is_hybrid))
                .collect();
            consumers.push(Consumer::new(&mut clock, pools, methods, setup.max_age));
        }
        let mut world = Self {
            clock,
            net: Net::default(),
            setup,
            methods,
            producers,
            consumers,
            starts: BTreeMap::new(),
            weather,
            transfers: Vec::new(),
            loads: 0,
        };
        for ticket in 0..world.clock.draw(1..5) {
            world.plan_request(ticket as u8);
        }
        for text in 200..200 + world.clock.draw(if has_cache { 2..6 } else { 0..3 }) as u8 {
            // Texts contend for the cache only if they come close together.
            let start = world.clock.draw(if has_cache { TTL..TTL + 80 } else { BUSY });
            world.transfers.push(start);
            world.plan_fetch(text, start);
        }
        match weather {
            Weather::Calm => {}
            Weather::Rough => world.plan_survivable_faults(),
            Weather::Hostile => world.plan_any_faults(),
        }
        world
    }

    /// Plays the seed out, and returns how often each thing happened. With `break_at`, every
    /// connection is broken in that way before that step.
    pub fn run(mut self, break_at: Option<(u64, Break)>) -> BTreeMap<String, u64> {
        let mut steps = 0;
        while let Some((sidecar, step)) = self.clock.advance() {
            assert!(self.clock.now < END_OF_TIME && steps < MOST_STEPS, "something never ends");
            if let Some((_, how)) = break_at.filter(|(at, _)| *at == steps) {
                self.links().into_iter().for_each(|link| self.break_link(link, how));
            }
            steps += 1;
            let producers = self.producers.iter().map(|one| one.id);
            let mut living = producers.chain(self.consumers.iter().map(|one| one.id));
            if sidecar.is_none_or(|sidecar| living.any(|id| id == sidecar)) {
                step(&mut self);
            }
        }
        self.producers.iter().for_each(Producer::check_idle);
        self.consumers.iter().for_each(Consumer::check_idle);
        let has_expired = self.clock.seen.contains_key("lease: expired");
        assert!(self.weather == Weather::Hostile || !has_expired, "a needless expiry");
        self.clock.seen.insert("steps".into(), steps);
        self.clock.seen
    }

    fn links(&self) -> Vec<LinkId> {
        let mut links = Vec::new();
        for consumer in 0..self.consumers.len() {
            for producer in 0..self.producers.len() {
                let numbers = (0..self.setup.addresses).chain([FABRIC]);
                links.extend(numbers.map(|number| LinkId { consumer, producer, number }));
            }
        }
        links
    }

    /// An engine's call goes to whichever sidecar it has at the time.
    pub fn at_consumer(&mut self, time: u64, at: usize, step: impl FnOnce(&mut World) + 'static) {
        self.clock
            .at(time, move |world| world.clock.at_sidecar(time, world.consumers[at].id, step));
    }

    pub fn at_producer(&mut self, time: u64, at: usize, step: impl FnOnce(&mut World) + 'static) {
        self.clock
            .at(time, move |world| world.clock.at_sidecar(time, world.producers[at].id, step));
    }

    fn plan_request(&mut self, ticket: u8) {
        let tokens = self.clock.draw(1..u64::from(MOST_TOKENS) + 1) as u32;
        let prompt = Prompt { ticket, text: ticket, tokens };
        let start = self.clock.draw(BUSY);
        let home = ticket as usize % 2;
        let offered = self.plan_prefill(prompt, start);
        let mut arrival = start - TTL / 6 + self.clock.draw(0..TTL / 3);
        if self.clock.chance(150) {
            // It queues for longer than the TTL.
            let until = arrival + self.clock.draw(TTL..3 * TTL);
            self.at_consumer(arrival, home, move |world| world.hold(home, prompt, until));
            arrival = until;
        }
        self.transfers.push(arrival.max(offered));
        self.plan_load(home, prompt, arrival);
        let foreign = Prompt { text: ticket + 100, ..prompt };
        let time = start - STALL + self.clock.draw(0..TTL);
        let release =
            match self.clock.draw(0..if self.weather == Weather::Hostile { 12 } else { 2 }) {
                // The first two must not disturb the rightful load.
                0 => return self.plan_load(1 - home, foreign, time),
                1 => Release::Ticket(Some(foreign.digest())),
                2 => return self.plan_load(home, prompt, time),
                3 => return self.plan_load(1 - home, prompt, time),
                4 => Release::Ticket(Some(prompt.digest())),
                5 => Release::Ticket(None),
                6 => Release::Declined(None, consumer::engine(self.clock.pick(&[0, 1]))),
                7 => Release::Rejected(consumer::engine(self.clock.pick(&[0, 1]))),
                _ => return,
            };
        self.at_consumer(time, home, move |world| world.release(home, prompt, release));
    }

    /// Each rank computes at its own pace, and now and then stops for too long, or for good. Returns
    /// when the last rank makes its offer.
    fn plan_prefill(&mut self, prompt: Prompt, start: u64) -> u64 {
        let mut steps: Vec<_> = (0..self.clock.pick(&[0, 0, 1, 3]))
            .map(|_| self.clock.draw(0..prompt.tokens.into()) as u32)
            .chain([prompt.tokens])
            .collect();
        steps.sort_unstable();
        let mut offered = start;
        for at in 0..self.producers.len() {
            for rank in self.producers[at].pools.keys().copied().collect::<Vec<_>>() {
                let mut time = start;
                for (step, &ready) in steps.iter().enumerate() {
                    let is_slow = self.weather == Weather::Hostile && self.clock.chance(30);
                    if is_slow && self.clock.chance(300) {
                        break;
                    }
                    time += self.clock.draw(0..if is_slow { 2 * TTL } else { TTL / 12 });
                    offered = if step == 0 { offered.max(time) } else { offered };
                    self.at_producer(time, at, move |world| {
                        world.prefill(at, rank, prompt, ready, step == 0);
                    });
                }
            }
        }
        offered
    }

    fn plan_load(&mut self, at: usize, prompt: Prompt, time: u64) {
        let is_hostile = self.weather == Weather::Hostile;
        for rank in 0..self.consumers[at].pools.len() as u32 {
            self.loads += 1;
            let id = LoadId(self.loads);
            let time = time + self.clock.draw(0..10);
            let some = self.clock.draw(0..prompt.tokens.into()) as u32;
            let cached = self.clock.pick(&[0, 0, 0, 0, 0, 0, 0, some, some, prompt.tokens]);
            let must_load = !is_hostile && prompt.text == prompt.ticket;
            let request = Request { id, rank, prompt, cached, must_load };
            self.at_consumer(time, at, move |world| world.load(at, request, None));
            if is_hostile && self.clock.chance(150) {
                let time = time + self.clock.draw(0..TTL / 4);
                self.at_consumer(time, at, move |world| {
                    world.drive_consumer(at, |machine, now| machine.cancel(now, id));
                });
            }
        }
    }

    fn time_of_a_fault(&mut self) -> u64 {
        self.clock.pick(&self.transfers) - 2 * PATIENCE + self.clock.draw(0..8 * PATIENCE)
    }

    fn plan_breaks(&mut self, most: u64) {
        for _ in 0..self.clock.draw(0..most + 1) {
            let time = self.time_of_a_fault();
            let how = self.clock.pick(&[Break::Reset, Break::Silence]);
            let mut links = self.links();
            links.retain(|_| self.clock.chance(700));
            self.clock
                .at(time, move |world| links.into_iter().for_each(|l| world.break_link(l, how)));
        }
    }

    /// Starts a fault on a link, or several in a row so that the link flaps.
    fn afflict(&mut self, link: LinkId) {
        let faults = [Fault::Cut, Fault::Refusing, Fault::Slow, Fault::Corrupting];
        let fault = self.clock.pick(&faults);
        let flaps = self.clock.pick(&[1, 1, 6]);
        let mut start = self.clock.now;
        for _ in 0..flaps {
            let end = start + self.clock.draw(1..2 * TTL / flaps / flaps);
            self.clock.log(|| format!("{link:?} is {fault:?} during {:?}", start..end));
            self.link(link).faults.push((fault, start..end));
            if fault == Fault::Refusing {
                self.clock.at(start, move |world| world.break_link(link, Break::Reset));
            }
            start = end + self.clock.draw(1..3 * PATIENCE);
        }
    }

    /// Breaks connections, and takes away a link that there is a way around.
    fn plan_survivable_faults(&mut self) {
        self.plan_breaks(2);
        let mut spare = Vec::new();
        spare.extend((self.setup.addresses > 1).then(|| self.clock.pick(&[0, 1])));
        spare.extend((self.methods.len() > 1).then_some(FABRIC));
        let mut links = self.links();
        links.retain(|link| spare.contains(&link.number));
        for link in links {
            let time = self.time_of_a_fault();
            self.clock.at(time, move |world| {
                // The ticket's address can be spared only once the peer has named its other one.
                let address = crate::net::address(link.producer, 0);
                let machine = &world.consumers[link.consumer].machine;
                if link.number > 0 || machine.peers().any(|peer| peer.address == address) {
                    world.afflict(link);
                }
            });
        }
    }

    fn plan_any_faults(&mut self) {
        self.net.late = self.clock.pick(&[0, 0, 0, 5, 50]);
        self.plan_breaks(3);
        for _ in 0..self.clock.draw(0..4) {
            let time = self.time_of_a_fault();
            let during = time..time + self.clock.draw(1..2 * TTL);
            let consumer = self.clock.pick(&[0, 1]);
            let at = self.clock.draw(0..self.producers.len() as u64) as usize;
            let ranks: Vec<_> = self.producers[at].pools.keys().copied().collect();
            let rank = self.clock.pick(&ranks);
            let how = self.clock.pick(&[Break::Reset, Break::Silence]);
            let down_for = self.clock.pick(&[0, PATIENCE, STALL]);
            let mut links = self.links();
            links.retain(|link| link.consumer == consumer && self.clock.chance(800));
            match self.clock.draw(0..8) {
                0 => self.clock.at(time, move |world| world.crash_producer(at, how, down_for)),
                1 => self.at_producer(time, at, move |world| world.reattach(at, rank)),
                2 => self.clock.at(time, move |world| world.crash_consumer(consumer, how)),
                3 => self.clock.freezes.push((self.producers[at].id, during)),
                4 => self.clock.freezes.push((self.consumers[consumer].id, during)),
                _ => self.clock.at(time, |world| links.into_iter().for_each(|l| world.afflict(l))),
            }
        }
    }
}
