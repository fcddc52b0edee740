//! The links between a consumer and a producer, what goes wrong on them, and control connections.

use std::{collections::BTreeMap, ops::Range};

use kvferry::{
    handoff::{Address, Reason, SidecarId},
    session::{
        Envelope, Greeting, Request, ToConsumer, ToProducer,
        consumer::{CallId, ConnectionId, DialError, Event, PeerId, StreamId},
        producer,
    },
};

use crate::{clock::STALL, world::World};

/// The link that reads and writes go over. The others are numbered like the producer's addresses.
pub const FABRIC: usize = 9;
/// How long keep-alives take to end a connection that has gone silent.
const KEEP_ALIVE: u64 = 3 * STALL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub consumer: usize,
    pub producer: usize,
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing gets through, and what is sent waits.
    Cut,
    /// New connections are refused.
    Refusing,
    Slow,
    Corrupting,
}

/// How the connections of a link end, all at one moment. New ones still work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    Reset,
    Silence,
}

#[derive(Default)]
pub struct Link {
    pub faults: Vec<(Fault, Range<u64>)>,
    /// A connection belongs to the time before one of these, and shares its fate.
    pub breaks: Vec<Break>,
    /// Until when it is busy with bulk data.
    pub busy_until: u64,
}

struct Connection {
    link: LinkId,
    consumer: (SidecarId, PeerId, ConnectionId),
    producer: SidecarId,
    is_alive: bool,
    /// Messages arrive in order, so these are the last arrivals at the producer and at the consumer.
    last_arrival: [u64; 2],
    /// The producer's name for each stream.
    streams: BTreeMap<StreamId, producer::StreamId>,
}

#[derive(Default)]
pub struct Net {
    pub links: BTreeMap<LinkId, Link>,
    /// Of a thousand messages, this many are very late.
    pub late: u64,
    connections: Vec<Connection>,
    by_consumer: BTreeMap<(SidecarId, ConnectionId), usize>,
    by_stream: BTreeMap<(SidecarId, StreamId), usize>,
    /// By the producer's name for a stream.
    streams: Vec<(usize, StreamId)>,
}

pub fn address(producer: usize, number: usize) -> Address {
    format!("127.0.{number}.{producer}:1").parse().unwrap()
}

pub fn link_to(consumer: usize, address: &Address) -> LinkId {
    let digit = |at: usize| usize::from(address.as_str().as_bytes()[at] - b'0');
    LinkId { consumer, producer: digit(8), number: digit(6) }
}

impl World {
    pub fn link(&mut self, id: LinkId) -> &mut Link {
        self.net.links.entry(id).or_default()
    }

    /// When the fault ends, if the link has it now.
    pub fn fault(&mut self, id: LinkId, fault: Fault) -> Option<u64> {
        let now = self.clock.now;
        let faults = self.link(id).faults.iter();
        faults.filter(|(kind, time)| *kind == fault && time.contains(&now)).map(|f| f.1.end).max()
    }

    /// When something that is sent now arrives.
    pub fn arrival(&mut self, id: LinkId) -> u64 {
        let longest = if self.clock.chance(self.net.late) { 2 * STALL } else { 4 };
        self.fault(id, Fault::Cut).unwrap_or(self.clock.now) + self.clock.draw(0..longest)
    }

    /// Whether what is crossing the link now gets damaged.
    pub fn damages(&mut self, id: LinkId, per_thousand: u64) -> bool {
        self.fault(id, Fault::Corrupting).is_some() && self.clock.chance(per_thousand)
    }

    pub fn break_link(&mut self, id: LinkId, how: Break) {
        self.clock.log(|| format!("{how:?} of {id:?}"));
        self.link(id).breaks.push(how);
        self.break_connections(how, |one| one.link == id);
    }

    /// A sidecar has died. With `Silence` its host has vanished too.
    pub fn break_sidecar(&mut self, id: SidecarId, how: Break) {
        self.break_connections(how, |one| one.producer == id || one.consumer.0 == id);
    }

    fn break_connections(&mut self, how: Break, is_hit: impl Fn(&Connection) -> bool) {
        for at in 0..self.net.connections.len() {
            if is_hit(&self.net.connections[at]) {
                self.end_connection(at, how);
            }
        }
    }

    fn end_connection(&mut self, at: usize, how: Break) {
        if !std::mem::take(&mut self.net.connections[at].is_alive) {
            return;
        }
        let Connection { link, consumer: (consumer, peer, id), producer, .. } =
            self.net.connections[at];
        let wait = if how == Break::Silence { KEEP_ALIVE } else { 0 };
        let time = self.arrival(link) + wait;
        self.clock.at_sidecar(time, consumer, move |world| {
            world.tell_consumer(link.consumer, peer, Event::Broke(id));
        });
        let time = self.arrival(link) + wait;
        self.clock.at_sidecar(time, producer, move |world| {
            for stream in std::mem::take(&mut world.net.connections[at].streams).into_values() {
                world.drive_producer(link.producer, |p, now| p.machine.stream_ended(now, stream));
            }
        });
    }

    /// Sends something on a connection. A damaged message is caught by its CRC, which ends that.
    fn carry(&mut self, at: usize, to_consumer: bool, step: impl FnOnce(&mut World) + 'static) {
        let link = self.net.connections[at].link;
        let arrival = self.arrival(link);
        let is_damaged = self.damages(link, 30);
        let connection = &mut self.net.connections[at];
        let last = &mut connection.last_arrival[usize::from(to_consumer)];
        *last = arrival.max(*last);
        let receiver = if to_consumer { connection.consumer.0 } else { connection.producer };
        self.clock.at_sidecar(*last, receiver, move |world| {
            if is_damaged {
                world.end_connection(at, Break::Reset);
            } else if world.net.connections[at].is_alive {
                step(world);
            }
        });
    }

    fn answer(&mut self, at: usize, event: Event) {
        let Connection { link, consumer: (_, peer, _), .. } = self.net.connections[at];
        self.carry(at, true, move |world| world.tell_consumer(link.consumer, peer, event));
    }

    pub fn dial(&mut self, consumer: usize, peer: PeerId, id: ConnectionId, address: &Address) {
        let link = link_to(consumer, address);
        let sidecar = self.consumers[consumer].id;
        let arrival = self.arrival(link);
        self.consumers[consumer].connections.insert(id);
        self.clock.at_sidecar(arrival, sidecar, move |world| {
            if !world.consumers[consumer].connections.contains(&id) {
                return;
            }
            let is_down = world.clock.now < world.producers[link.producer].up_from;
            if is_down || world.fault(link, Fault::Refusing).is_some() {
                let error = DialError::Refused(Reason::PeerUnreachable.because("it refuses"));
                return world.tell_consumer(consumer, peer, Event::Dialled(id, Err(error)));
            }
            let at = world.net.connections.len();
            world.net.by_consumer.insert((sidecar, id), at);
            world.net.connections.push(Connection {
                link,
                consumer: (sidecar, peer, id),
                producer: world.producers[link.producer].id,
                is_alive: true,
                last_arrival: [0; 2],
                streams: BTreeMap::new(),
            });
            world.tell_consumer(consumer, peer, Event::Reached(id));
            world.carry(at, false, move |world| {
                let producer = &world.producers[link.producer];
                let greeting = Greeting { roster: producer.roster(), ..producer.greeting.clone() };
                world.carry(at, true, move |world| {
                    world.consumers[consumer].greeted.insert(id, greeting.sidecar);
                    world.tell_consumer(consumer, peer, Event::Dialled(id, Ok(greeting)));
                });
            });
        });
    }

    /// A connection that breaks before its greeting has come fails its dial.
    pub fn as_dial_error(&self, consumer: usize, event: Event) -> Event {
        match event {
            Event::Broke(id) if !self.consumers[consumer].greeted.contains_key(&id) => {
                Event::Dialled(
                    id,
                    Err(DialError::Closed(Reason::PeerUnreachable.because("it broke"))),
                )
            }
            event => event,
        }
    }

    pub fn disconnect(&mut self, consumer: usize, id: ConnectionId) {
        assert!(self.consumers[consumer].connections.remove(&id), "a connection is closed twice");
        if let Some(&at) = self.net.by_consumer.get(&(self.consumers[consumer].id, id)) {
            self.end_connection(at, Break::Reset);
        }
    }

    fn connection(&self, consumer: usize, id: ConnectionId) -> usize {
        assert!(self.consumers[consumer].connections.contains(&id), "a closed connection is used");
        self.net.by_consumer[&(self.consumers[consumer].id, id)]
    }

    pub fn ping(&mut self, consumer: usize, id: ConnectionId) {
        let at = self.connection(consumer, id);
        self.carry(at, false, move |world| world.answer(at, Event::Pong(id)));
    }

    pub fn call(&mut self, consumer: usize, id: ConnectionId, call: CallId, request: Request) {
        let at = self.connection(consumer, id);
        let producer = self.net.connections[at].link.producer;
        self.carry(at, false, move |world| {
            let reply = world.serve_request(producer, request);
            world.answer(at, Event::Called(call, Ok(reply)));
        });
    }

    pub fn open_stream(&mut self, consumer: usize, id: ConnectionId, stream: StreamId) {
        let at = self.connection(consumer, id);
        self.net.by_stream.insert((self.consumers[consumer].id, stream), at);
        let theirs = producer::StreamId(self.net.streams.len() as u64);
        self.net.streams.push((at, stream));
        self.net.connections[at].streams.insert(stream, theirs);
    }

    /// Sends a message on a stream, or with `None` the end of the consumer's half.
    pub fn send_to_producer(
        &mut self,
        consumer: usize,
        stream: StreamId,
        envelope: Option<Envelope<ToProducer>>,
    ) {
        let at = self.net.by_stream[&(self.consumers[consumer].id, stream)];
        self.carry(at, false, move |world| {
            let connection = &world.net.connections[at];
            let theirs = connection.streams[&stream];
            world.serve_message(connection.link, theirs, envelope);
        });
    }

    /// Sends a message on a stream, or with `None` its end.
    pub fn send_to_consumer(
        &mut self,
        stream: producer::StreamId,
        envelope: Option<Envelope<ToConsumer>>,
    ) {
        let (at, stream) = self.net.streams[stream.0 as usize];
        let ended = || Event::StreamEnded(stream);
        self.answer(at, envelope.map_or_else(ended, |envelope| Event::Received(stream, envelope)));
    }
}
