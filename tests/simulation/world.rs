//! One seed's cluster, requests and faults, and the loop that plays them out.

use std::{collections::BTreeMap, ops::Range};

use kvferry::handoff::Release;

use crate::{
    consumer::{self, Consumer, Request},
    net::{Event, Net, STALL, TTL},
    pool::{MOST_TOKENS, Pool, Prompt},
    producer::{self, Producer},
};

/// Requests and faults begin within this.
const BUSY: Range<u64> = TTL..4 * TTL;
/// Everything has ended by this long after the maximum age.
const AFTERMATH: u64 = 16 * TTL;

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Producer(usize),
    Consumer(usize),
}

pub struct World {
    net: Net,
    /// Nothing goes wrong, so every load must succeed.
    calm: bool,
    max_age: u64,
    /// The sidecars of one prefill engine.
    producers: Vec<Producer>,
    /// Two decode engines, each with a sidecar.
    consumers: Vec<Consumer>,
    freezes: Vec<(Node, Range<u64>)>,
    loads: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut net = Net::new(seed);
        let calm = net.chance(100);
        let max_age = if calm { 100 * TTL } else { net.pick(&[2 * TTL, 5 * TTL]) };
        let placement = net.pick::<&[&[u32]]>(&[&[&[0]], &[&[0, 1]], &[&[0], &[1]]]);
        let counts: Vec<_> = placement.iter().map(|ranks| ranks.len() as u32).collect();
        let (mut producers, mut consumers) = (Vec::new(), Vec::new());
        for (index, ranks) in placement.iter().enumerate() {
            let pools = ranks.iter().map(|&r| (r, Pool::new(&mut net, r, counts.iter().sum())));
            let pools = pools.collect();
            producers.push(Producer::new(&mut net, index, pools, max_age));
        }
        for index in 0..2 {
            let ranks = net.pick(&[1, 2]);
            let pools = (0..ranks).map(|rank| Pool::new(&mut net, rank, ranks)).collect();
            consumers.push(Consumer::new(&mut net, index, pools, counts.clone()));
        }
        let freezes = Vec::new();
        let mut world = Self { net, calm, max_age, producers, consumers, freezes, loads: 0 };
        for ticket in 0..world.net.draw(1..7) {
            world.plan_request(ticket as u8);
        }
        if !calm {
            world.plan_faults();
        }
        world
    }

    /// Plays the seed out, and returns how often each thing happened.
    pub fn run(mut self, trace: bool) -> BTreeMap<String, u64> {
        let mut steps = 0;
        while let Some(event) = self.net.advance() {
            assert!(self.net.now < self.max_age + AFTERMATH, "something never ends: {event:?}");
            if let Some(thaw) = self.frozen_until(&event) {
                self.net.at(thaw, event);
                continue;
            }
            if trace {
                println!("{:5} {event:?}", self.net.now);
            }
            steps += 1;
            match event {
                Event::Producer(at, input) => self.producers[at].handle(&mut self.net, input),
                Event::Consumer(at, input) => self.consumers[at].handle(&mut self.net, input),
                Event::Sample(read) => {
                    let producer = &self.producers[read.producer];
                    let alive = producer.id == read.from.0;
                    let slot = alive.then(|| &producer.slots[read.from.1.0 as usize]);
                    if slot.is_some_and(|slot| (slot.1, slot.2) != (read.load, read.fetch)) {
                        self.net.note("read: saw another fetch's bytes");
                    }
                    let landed = consumer::Input::Landed(read, slot.map(|slot| slot.0.clone()));
                    self.net.carry(read.consumer, Event::Consumer(read.consumer, landed));
                }
            }
        }
        self.producers.iter().for_each(Producer::check_idle);
        self.consumers.iter().for_each(Consumer::check_idle);
        assert!(!self.calm || !self.net.seen.contains_key("lease: expired"), "a needless expiry");
        self.net.seen.insert("steps".into(), steps);
        self.net.seen
    }

    fn frozen_until(&self, event: &Event) -> Option<u64> {
        let node = match *event {
            Event::Producer(at, _) => Node::Producer(at),
            Event::Consumer(at, _) => Node::Consumer(at),
            Event::Sample(_) => return None,
        };
        let freeze = self.freezes.iter().find(|(n, t)| *n == node && t.contains(&self.net.now));
        freeze.map(|(_, during)| during.end)
    }

    fn plan_request(&mut self, ticket: u8) {
        let tokens = self.net.draw(1..u64::from(MOST_TOKENS) + 1) as u32;
        let (prompt, start) = (Prompt { ticket, text: ticket, tokens }, self.net.draw(BUSY));
        self.plan_prefill(prompt, start);
        let (net, home) = (&mut self.net, ticket as usize % 2);
        let mut arrival = start - STALL + net.draw(0..2 * STALL);
        if net.chance(150) {
            // It queues for longer than the TTL.
            let wait = net.draw(TTL..3 * TTL);
            for time in (arrival..arrival + wait).step_by(TTL as usize / 3) {
                net.at(time, Event::Consumer(home, consumer::Input::Hold(prompt)));
            }
            arrival += wait;
        }
        self.plan_load(home, prompt, arrival);
        let foreign = Prompt { text: ticket + 100, ..prompt };
        let time = start - STALL + self.net.draw(0..2 * TTL);
        // The first two must not disturb the rightful load.
        match self.net.draw(0..if self.calm { 2 } else { 10 }) {
            0 => self.plan_load(1 - home, foreign, time),
            1 => self.plan_release(home, prompt, Release::Ticket(Some(foreign.digest())), time),
            2 => self.plan_load(home, prompt, time),
            3 => self.plan_load(1 - home, prompt, time),
            4 => self.plan_release(home, prompt, Release::Ticket(Some(prompt.digest())), time),
            5 => self.plan_release(home, prompt, Release::Ticket(None), time),
            _ => {}
        }
    }

    /// Each rank computes at its own pace, and now and then stops for too long, or for good.
    fn plan_prefill(&mut self, prompt: Prompt, start: u64) {
        let net = &mut self.net;
        let mut steps: Vec<_> = (0..net.pick(&[0, 0, 1, 3]))
            .map(|_| net.draw(0..prompt.tokens.into()) as u32)
            .chain([prompt.tokens])
            .collect();
        steps.sort_unstable();
        for (at, producer) in self.producers.iter().enumerate() {
            for &rank in producer.pools.keys() {
                let mut time = start;
                for (step, &ready) in steps.iter().enumerate() {
                    let slow = !self.calm && net.chance(30);
                    if slow && net.chance(300) {
                        break;
                    }
                    time += net.draw(0..if slow { 2 * TTL } else { TTL / 6 });
                    let input = producer::Input::Prefill { rank, prompt, ready, first: step == 0 };
                    net.at(time, Event::Producer(at, input));
                }
            }
        }
    }

    fn plan_load(&mut self, node: usize, prompt: Prompt, time: u64) {
        let net = &mut self.net;
        for rank in 0..self.consumers[node].pools.len() as u32 {
            self.loads += 1;
            let (id, time) = (self.loads, time + net.draw(0..10));
            let some = net.draw(0..prompt.tokens.into()) as u32;
            let cached = net.pick(&[0, 0, 0, 0, 0, 0, 0, some, some, prompt.tokens]);
            let must_load = self.calm && prompt.text == prompt.ticket;
            let request = Request { id, rank, prompt, cached, must_load };
            net.at(time, Event::Consumer(node, consumer::Input::Load(request)));
            if !self.calm && net.chance(100) {
                let time = time + net.draw(0..TTL);
                net.at(time, Event::Consumer(node, consumer::Input::Cancel(id)));
            }
        }
    }

    fn plan_release(&mut self, node: usize, prompt: Prompt, release: Release, time: u64) {
        self.net.at(time, Event::Consumer(node, consumer::Input::Release(prompt, release)));
    }

    fn plan_faults(&mut self) {
        let net = &mut self.net;
        net.lost = net.pick(&[0, 0, 2, 30]);
        net.late = net.pick(&[0, 0, 10, 100]);
        net.late_reads = net.pick(&[0, 20, 100]);
        for _ in 0..net.draw(0..4) {
            let (time, consumer) = (net.draw(BUSY), net.pick(&[0, 1]));
            let during = time..time + net.draw(1..2 * TTL);
            let at = net.draw(0..self.producers.len() as u64) as usize;
            let rank = net.pick(&self.producers[at].pools.keys().copied().collect::<Vec<_>>());
            match net.draw(0..6) {
                0 => net.at(time, Event::Producer(at, producer::Input::Crash)),
                1 => net.at(time, Event::Producer(at, producer::Input::Reattach(rank))),
                2 => net.at(time, Event::Consumer(consumer, consumer::Input::Crash)),
                3 => net.partitions.push((consumer, during)),
                4 => self.freezes.push((Node::Producer(at), during)),
                _ => self.freezes.push((Node::Consumer(consumer), during)),
            }
        }
    }
}
