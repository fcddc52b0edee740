//! Streamed, pulled and pushed transfers, with the worst that real ones can do.
//!
//! A read or a write cannot be called back, and may land very late. A fence takes time, during which
//! a copy that has begun still writes to the pool. The steps are all that is modelled here, and the
//! shipped machines decide which step comes next.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use kvferry::{
    handoff::{Reason, SidecarId, SlotId},
    layout::Plan,
    session::{
        ConnectError, Fabric, Fetch, FetchId, Method, Output, PathTraits, Progress, ReceiveStep,
        Secret, SendStep, SlotTable, TransferError,
        consumer::{Event, FetchOrder, LoadId, Meter, PathId, PathOrder, PeerId},
        producer::{Grant, Service, TransferId},
    },
};

use crate::{
    clock::{PATIENCE, STALL},
    net::{self, Break, Fault, LinkId},
    world::World,
};

/// What a stream delivers, and checks, at a time.
const SEGMENT: u64 = 32;

#[derive(Clone, Copy)]
pub struct Path {
    link: LinkId,
    method: Method,
    producer: SidecarId,
    /// How many breaks of the link its kept connections are later than.
    breaks: usize,
    inbox: Option<u64>,
}

/// It closes once it takes no new writes and expects none, which frees its doubtful slots.
#[derive(Default)]
pub struct Inbox {
    expected: usize,
    doubtful: Vec<SlotId>,
    is_retired: bool,
    breaks: usize,
}

/// The consumer's half of a fetch.
#[derive(Clone)]
pub struct Receiving {
    peer: PeerId,
    load: LoadId,
    path_id: PathId,
    path: Path,
    secret: Secret,
    fetch: Fetch,
    plan: Arc<Plan>,
    /// What it may still write to.
    unwritten: Range<u64>,
    meter: Arc<Meter>,
    /// The checksum of the producer's slot, as it was when it was read.
    read: Option<u32>,
    expected: Option<(u64, SlotId)>,
    /// Whether a fence has begun. It is removed once it is also fenced and forgotten.
    is_stopped: bool,
    can_write: bool,
    /// Whether it is an early fetch of a plan that has been dropped, so that it must never write.
    is_replaced: bool,
    is_forgotten: bool,
}

/// The producer's half of a pull or a push.
pub struct Sending {
    link: LinkId,
    service: Service,
}

impl Sending {
    pub fn new(link: LinkId, service: Service) -> Self {
        Self { link, service }
    }
}

fn broken() -> TransferError {
    TransferError::Broken(Reason::TransportError.because("the link broke"))
}

fn checksum(bytes: &[u8], secret: Secret, fetch: &Fetch) -> u32 {
    if fetch.checksum { crc32fast::hash(bytes) ^ fetch.seed(secret) } else { 0 }
}

impl World {
    /// What has become of a connection that was made after this many breaks of its link.
    fn fate(&mut self, link: LinkId, breaks: usize) -> Option<Break> {
        self.link(link).breaks.get(breaks).copied()
    }

    /// When these bytes, sent now, arrive. They may be changed on the way.
    fn transmit(&mut self, link: LinkId, bytes: &mut [u8]) -> u64 {
        if !bytes.is_empty() && self.damages(link, 400) {
            bytes[self.clock.draw(0..bytes.len() as u64) as usize] ^= 0x10;
        }
        let start = self.clock.now.max(self.link(link).busy_until);
        let time = match self.fault(link, Fault::Slow) {
            Some(until) => (start + self.clock.draw(0..6 * PATIENCE)).min(until.max(start)),
            None => start,
        };
        self.link(link).busy_until = time;
        self.arrival(link).max(time)
    }

    pub fn connect_path(&mut self, at: usize, peer: PeerId, id: PathId, order: PathOrder) {
        let method = self.methods[order.transport];
        let mut link = net::link_to(at, &order.address);
        if method != Method::Stream {
            link.number = net::FABRIC;
        }
        let path = Path { link, method, producer: order.sidecar, breaks: 0, inbox: None };
        self.consumers[at].paths.insert(id, path);
        if order.is_ahead {
            self.clock.note("path: connected ahead");
        }
        let time = if order.verify { self.arrival(link) } else { self.clock.now };
        let is_late = time > self.clock.now + STALL;
        let chunk = self.clock.draw(40..200);
        let (least, most) = self.clock.pick(&[(1, 1), (1, 3), (16, 24)]);
        let traits = PathTraits {
            method,
            fabric: if method == Method::Pull { Fabric::Rdma } else { Fabric::Tcp },
            authenticated: false,
            depth: least..=most,
            stages_first: self.setup.stages_first,
            host_chunks: chunk..=chunk,
            gpu_chunks: chunk..=chunk,
        };
        let time = time.min(self.clock.now + STALL);
        self.clock.at_sidecar(time, self.consumers[at].id, move |world| {
            let is_gone = world.producers[link.producer].id != order.sidecar;
            let is_refused = world.fault(link, Fault::Refusing).is_some();
            let result = match order.verify && (is_late || is_gone || is_refused) {
                true => Err(ConnectError::Broken(Reason::PeerLost.because("a probe failed"))),
                false => Ok(traits),
            };
            if world.consumers[at].paths.contains_key(&id) {
                world.refresh_path(at, id);
                world.tell_consumer(at, peer, Event::PathConnected(id, result));
            }
        });
    }

    pub fn refresh_path(&mut self, at: usize, id: PathId) {
        let Some(link) = self.consumers[at].paths.get(&id).map(|path| path.link) else { return };
        let breaks = self.link(link).breaks.len();
        self.consumers[at].paths.get_mut(&id).unwrap().breaks = breaks;
    }

    pub fn drop_path(&mut self, at: usize, id: PathId) {
        if let Some(inbox) = self.consumers[at].paths.remove(&id).and_then(|path| path.inbox) {
            self.retire_inbox(at, inbox);
        }
    }

    fn retire_inbox(&mut self, at: usize, id: u64) {
        let consumer = &mut self.consumers[at];
        let Some(inbox) = consumer.inboxes.get_mut(&id) else { return };
        inbox.is_retired = true;
        if inbox.expected == 0 {
            let doubtful = consumer.inboxes.remove(&id).unwrap().doubtful;
            doubtful.into_iter().for_each(|slot| consumer.slots.cover(slot));
        }
    }

    pub fn begin_fetch(&mut self, at: usize, peer: PeerId, order: FetchOrder) {
        let FetchOrder { load, path: path_id, secret, fetch, plan, meter, .. } = order;
        let consumer = &mut self.consumers[at];
        for other in consumer.fetches.values_mut().filter(|other| other.can_write) {
            let is_early = other.load == load && other.fetch.early.is_some();
            if is_early && other.fetch.source == fetch.source && !Arc::ptr_eq(&other.plan, &plan) {
                other.is_replaced = true;
                continue;
            }
            let shared = other.unwritten.start.max(fetch.range.start)
                ..other.unwritten.end.min(fetch.range.end);
            let is_same = (other.secret, other.fetch.source) == (secret, fetch.source);
            assert!(!is_same || shared.is_empty(), "the range {shared:?} has two writers");
        }
        let receiving = Receiving {
            peer,
            load,
            path_id,
            path: consumer.paths[&path_id],
            secret,
            unwritten: fetch.range.clone(),
            fetch,
            plan,
            meter,
            read: None,
            expected: None,
            is_stopped: false,
            can_write: true,
            is_replaced: false,
            is_forgotten: false,
        };
        consumer.fetches.insert(receiving.fetch.id, receiving);
    }

    pub fn fence(&mut self, at: usize, id: FetchId) {
        let consumer = &mut self.consumers[at];
        let receiving = consumer.fetches.get_mut(&id).expect("a forgotten fetch is fenced");
        let peer = receiving.peer;
        receiving.is_stopped = true;
        let time = self.clock.now + self.clock.draw(0..PATIENCE / 2);
        self.clock.at_sidecar(time, consumer.id, move |world| {
            let consumer = &mut world.consumers[at];
            consumer.slots.give_back(id);
            consumer.fetches.get_mut(&id).unwrap().can_write = false;
            consumer.fetches.retain(|_, one| one.can_write || !one.is_forgotten);
            world.tell_consumer(at, peer, Event::Fenced(id));
        });
    }

    pub fn forget_fetch(&mut self, at: usize, id: FetchId, settled: bool) {
        let consumer = &mut self.consumers[at];
        let receiving = consumer.fetches.get_mut(&id).expect("a fetch is forgotten twice");
        receiving.is_forgotten = true;
        let expected = receiving.expected.take();
        if !receiving.is_stopped {
            assert!(receiving.unwritten.is_empty(), "an unfinished fetch is dropped unfenced");
            consumer.slots.give_back(id);
        }
        if !receiving.is_stopped || !receiving.can_write {
            consumer.fetches.remove(&id);
        }
        let Some((inbox_id, slot)) = expected else { return };
        let inbox = consumer.inboxes.get_mut(&inbox_id).unwrap();
        inbox.expected -= 1;
        match settled {
            true => consumer.slots.cover(slot),
            false => inbox.doubtful.push(slot),
        }
        if !settled || inbox.is_retired {
            self.retire_inbox(at, inbox_id);
        }
    }

    /// Tells the consumer's machine of a fetch, unless that has been stopped.
    fn report(&mut self, at: usize, id: FetchId, event: Event) {
        if let Some(one) = self.consumers[at].fetches.get(&id).filter(|one| !one.is_stopped) {
            self.tell_consumer(at, one.peer, event);
        }
    }

    /// Notes a stream's progress in its meter, as a data thread does.
    fn progress(&mut self, at: usize, id: FetchId, received: u64) {
        let now = self.clock.instant(self.clock.now);
        let one = self.consumers[at].fetches.get(&id);
        if one.is_some_and(|one| one.meter.record(now, Progress { received, landed: received })) {
            self.report(at, id, Event::Progressed(id));
        }
    }

    fn report_at(&mut self, time: u64, at: usize, id: FetchId, event: Event) {
        self.clock
            .at_sidecar(time, self.consumers[at].id, move |world| world.report(at, id, event));
    }

    /// Writes to the pool, if the fetch still can.
    fn write(&mut self, at: usize, id: FetchId, range: Range<u64>, bytes: &[u8], is_right: bool) {
        let consumer = &mut self.consumers[at];
        let Some(one) = consumer.fetches.get_mut(&id).filter(|one| one.can_write) else { return };
        assert!(!one.is_replaced, "an early fetch writes under the plan that has replaced its own");
        if one.is_stopped || !is_right {
            consumer.disturbed.insert(one.load);
        } else {
            one.unwritten.start = range.end;
        }
        let (load, plan) = (one.load, one.plan.clone());
        consumer.write(load, &plan, range, bytes);
    }

    pub fn run_for_consumer(&mut self, at: usize, id: FetchId, step: ReceiveStep) {
        let consumer = &mut self.consumers[at];
        let one = consumer.fetches[&id].clone();
        match step {
            ReceiveStep::Reserve => consumer.slots.ask(id, one.path.producer),
            ReceiveStep::Read(theirs) => self.read(at, &one, theirs),
            ReceiveStep::Receive => self.request_stream(at, one),
            ReceiveStep::Scatter { checksum: theirs } => {
                // Pulls have no checksum on RDMA, so they must not depend on one for this.
                assert!(one.read.is_none_or(|read| read == theirs), "a reused slot is scattered");
                let bytes = consumer.slots.bytes[consumer.slots.of(id).0 as usize].clone();
                let time = self.clock.now + self.clock.draw(0..3);
                self.clock.at_sidecar(time, consumer.id, move |world| {
                    let mut result = Err(TransferError::Damaged);
                    if checksum(&bytes, one.secret, &one.fetch) == theirs {
                        world.write(at, id, one.fetch.range, &bytes, true);
                        result = Ok(Output::Done);
                    }
                    world.report(at, id, Event::Stepped(id, result));
                });
            }
        }
    }

    pub fn lend_receive_slots(&mut self, at: usize) {
        while let Some((id, slot)) = self.consumers[at].slots.grant() {
            let one = &self.consumers[at].fetches[&id];
            let is_push = one.path.method == Method::Push && !one.is_stopped;
            let inbox = is_push.then(|| self.expect_write(at, id, slot));
            let output = Output::Reserved { slot, inbox };
            self.report_at(self.clock.now, at, id, Event::Stepped(id, Ok(output)));
            if let Some(time) = self.time_of_reclaim() {
                self.report_at(time, at, id, Event::Stepped(id, Err(broken())));
            }
        }
    }

    /// Where messages are late, a fetch that has just got its slot may lose it, in or between its steps.
    fn time_of_reclaim(&mut self) -> Option<u64> {
        let is_reclaimed = self.net.late > 0 && self.clock.chance(10);
        is_reclaimed.then(|| {
            self.clock.note("slot: reclaimed");
            self.clock.now + 1 + self.clock.draw(0..8)
        })
    }

    fn expect_write(&mut self, at: usize, id: FetchId, slot: SlotId) -> SlotTable {
        let breaks = self.link(self.consumers[at].fetches[&id].path.link).breaks.len();
        let consumer = &mut self.consumers[at];
        let one = consumer.fetches.get_mut(&id).unwrap();
        let path = consumer.paths.get_mut(&one.path_id).unwrap();
        let is_open = |id: &u64| consumer.inboxes.get(id).is_some_and(|inbox| !inbox.is_retired);
        let base = path.inbox.filter(is_open).unwrap_or_else(|| self.clock.draw(0..u64::MAX));
        path.inbox = Some(base);
        one.expected = Some((base, slot));
        consumer.inboxes.entry(base).or_insert(Inbox { breaks, ..Inbox::default() }).expected += 1;
        consumer.slots.expose(slot);
        SlotTable {
            metadata: Bytes::new(),
            base,
            slot_bytes: 0,
            count: 0,
            gpu_ordinal: None,
            machine: 0,
        }
    }

    /// A one-sided read. It needs no help from a frozen producer, and nothing can cancel it.
    fn read(&mut self, at: usize, one: &Receiving, theirs: SlotId) {
        let Path { link, producer, breaks, .. } = one.path;
        let id = one.fetch.id;
        let sidecar = self.consumers[at].id;
        let ours = self.consumers[at].slots.of(id);
        self.consumers[at].slots.expose(ours);
        let arrival = self.arrival(link);
        self.clock.at(arrival, move |world| {
            let source = &world.producers[link.producer];
            let mut bytes = source.slots.bytes.get(theirs.0 as usize).cloned().unwrap_or_default();
            if let Some(one) = world.consumers[at].fetches.get_mut(&id) {
                one.read = Some(checksum(&bytes, one.secret, &one.fetch));
            }
            // A fabric sends again by itself, so silence only delays a read.
            let works = source.id == producer && world.fate(link, breaks) != Some(Break::Reset);
            let arrival = world.transmit(link, &mut bytes);
            world.clock.at_sidecar(arrival, sidecar, move |world| {
                let slots = &mut world.consumers[at].slots;
                if works && slots.land(ours, bytes) {
                    world.clock.note("read: landed in a quarantined slot");
                }
                slots.cover(ours);
                let result = if works { Ok(Output::Done) } else { Err(broken()) };
                world.report(at, id, Event::Stepped(id, result));
                world.lend_receive_slots(at);
            });
        });
    }

    fn request_stream(&mut self, at: usize, mut one: Receiving) {
        let id = one.fetch.id;
        let link = one.path.link;
        self.clock
            .at_sidecar(self.clock.now, self.consumers[at].id, move |w| w.progress(at, id, 0));
        match self.fate(link, one.path.breaks) {
            Some(Break::Silence) => return,
            Some(Break::Reset) => self.refresh_path(at, one.path_id),
            None => {}
        }
        one.path.breaks = self.link(link).breaks.len();
        let consumer = self.consumers[at].id;
        let arrival = self.arrival(link);
        let is_refused = self.fault(link, Fault::Refusing).is_some();
        self.clock.at_sidecar(arrival, self.producers[link.producer].id, move |world| {
            let grant = world.drive_producer(link.producer, |producer, now| {
                producer.machine.grant(now, one.secret, &one.fetch).ok()
            });
            if grant.is_none() && one.fetch.early.is_some() && !is_refused {
                let arrival = world.arrival(link);
                let declined = Event::Stepped(id, Err(TransferError::Declined));
                world.clock.note("early fetch: declined");
                return world
                    .clock
                    .at_sidecar(arrival, consumer, move |world| world.report(at, id, declined));
            }
            world.send_segment(consumer, one, grant.filter(|_| !is_refused), 0);
        });
    }

    /// Sends the segment at this offset into the range, and the next once that has arrived.
    fn send_segment(&mut self, consumer: SidecarId, one: Receiving, grant: Option<Grant>, at: u64) {
        let link = one.path.link;
        let id = one.fetch.id;
        let start = one.fetch.range.start + at;
        let range = start..one.fetch.range.end.min(start + SEGMENT);
        let source = &self.producers[link.producer];
        // A data connection's only guard is the loan.
        let grant = grant.filter(|grant| source.has_lease(grant));
        let sent = grant.as_ref().map(|grant| source.gather(&mut self.clock, grant, range.clone()));
        let producer = source.id;
        let sent = sent.transpose().unwrap_or_else(|failure| {
            self.drive_producer(link.producer, |p, now| p.machine.fail(now, one.secret, failure));
            None
        });
        let mut bytes = sent.clone().unwrap_or_default();
        let arrival = self.transmit(link, &mut bytes);
        self.clock.at_sidecar(arrival, consumer, move |world| {
            let to = link.consumer;
            let fate = world.fate(link, one.path.breaks);
            if fate == Some(Break::Silence) || !world.consumers[to].fetches.contains_key(&id) {
                return;
            }
            let Some(sent) = sent.filter(|_| fate.is_none()) else {
                return world.report(to, id, Event::Stepped(id, Err(broken())));
            };
            if one.fetch.early.is_some() && at == 0 {
                // The answer's header is reported before the sink is entered.
                if world.consumers[to].fetches[&id].is_stopped {
                    return;
                }
                world.clock.note("early fetch: served");
                world.progress(to, id, 0);
            }
            let is_right = sent == bytes || !one.fetch.checksum;
            world.write(to, id, range.clone(), &bytes, is_right);
            let received = range.end - one.fetch.range.start;
            if !is_right {
                world.report(to, id, Event::Stepped(id, Err(TransferError::Damaged)));
            } else if range.end == one.fetch.range.end {
                world.report(to, id, Event::Stepped(id, Ok(Output::Done)));
            } else {
                world.progress(to, id, received);
                world.clock.at_sidecar(world.clock.now, producer, move |world| {
                    world.send_segment(consumer, one, grant, received);
                });
            }
        });
    }

    fn stepped_at(
        &mut self,
        time: u64,
        at: usize,
        id: TransferId,
        result: Result<Output, TransferError>,
    ) {
        self.clock.at_sidecar(time, self.producers[at].id, move |world| {
            world.drive_producer(at, |producer, now| producer.machine.stepped(now, id, result));
        });
    }

    pub fn run_for_producer(&mut self, at: usize, id: TransferId, step: SendStep) {
        let producer = &mut self.producers[at];
        let Sending { link, service } = &producer.transfers[&id];
        let link = *link;
        let target = service.target.as_ref().map(|(inbox, slot)| (inbox.base, *slot));
        match (step, target) {
            (SendStep::Gather, _) => {
                producer.vouched.extend(target.map(|(inbox, _)| inbox));
                producer.slots.ask(id, service.grant.consumer);
            }
            (SendStep::Connect, Some((inbox, _))) => {
                let vouched = producer.vouched.contains(&inbox);
                let time = if vouched { self.clock.now } else { self.arrival(link) };
                self.stepped_at(time, at, id, Ok(Output::Connected { vouched }));
            }
            (SendStep::Write, Some(target)) => self.push(link, id, target),
            _ => unreachable!("a pull has no {step:?}"),
        }
    }

    pub fn lend_send_slots(&mut self, at: usize) {
        while let Some((id, slot)) = self.producers[at].slots.grant() {
            let producer = &mut self.producers[at];
            let Service { grant, fetch, .. } = &producer.transfers[&id].service;
            let gathered =
                producer.gather(&mut self.clock, grant, fetch.range.clone()).map(|bytes| {
                    let checksum = checksum(&bytes, grant.secret, fetch);
                    producer.slots.bytes[slot.0 as usize] = bytes;
                    Output::Gathered { slot, checksum }
                });
            self.stepped_at(self.clock.now, at, id, gathered.map_err(Into::into));
            if let Some(time) = self.time_of_reclaim() {
                self.stepped_at(time, at, id, Err(broken()));
            }
        }
    }

    /// A write lands for as long as its inbox is open, whatever has become of its fetch.
    fn push(&mut self, link: LinkId, id: TransferId, (inbox, slot): (u64, SlotId)) {
        let source = &self.producers[link.producer];
        let producer = source.id;
        let mut bytes = source.slots.bytes[source.slots.of(id).0 as usize].clone();
        let arrival = self.transmit(link, &mut bytes);
        self.clock.at_sidecar(arrival, self.consumers[link.consumer].id, move |world| {
            let breaks = world.consumers[link.consumer].inboxes.get(&inbox).map(|one| one.breaks);
            let result = match breaks.map_or(Some(Break::Reset), |breaks| world.fate(link, breaks))
            {
                Some(Break::Silence) => return,
                Some(Break::Reset) => Err(broken()),
                None => Ok(Output::Done),
            };
            if result.is_ok() && world.consumers[link.consumer].slots.land(slot, bytes) {
                world.clock.note("write: landed in a quarantined slot");
            }
            if world.producers[link.producer].id == producer {
                let time = world.arrival(link);
                world.stepped_at(time, link.producer, id, result);
            }
        });
    }
}
