//! The control connection to one peer: making it, doubting it, and replacing it.
//!
//! A kept connection is a guess. One that leaves a ping unanswered for a few round trips gets rivals
//! at all of the peer's addresses, and whichever is heard from first is the connection from then on.

use std::time::{Duration, Instant};

use crate::{
    handoff::{Address, EngineId, Failure, Reason},
    session::{
        Greeting,
        action::{ConnectionId, Context, DialError, PeerAction},
        path::Latency,
    },
};

/// The kernel sends a lost SYN again only after a second, so a dial that hangs gets company.
const DIALS_PER_ADDRESS: usize = 4;

/// What the peer has to act on.
pub enum Change {
    /// There is a new connection, and the old one, if there was one, has been closed.
    Connected,
    /// The connection is the right one, as far as a fresh dial could tell.
    Confirmed,
    /// Another start answers at the ticket's address.
    Restarted,
    /// No address will give a connection.
    Gone(Failure),
}

struct Connection {
    id: ConnectionId,
    address: usize,
    since: Instant,
    heard: Instant,
    /// When the ping that is still unanswered was sent.
    pinged: Option<Instant>,
    /// Whether anything has been sent that the peer is not yet known to have had.
    in_doubt: bool,
}

struct Dial {
    id: ConnectionId,
    address: usize,
    since: Instant,
    /// Whether it is only to see who answers now, while the connection is well.
    is_check: bool,
}

struct Candidate {
    address: Address,
    /// The failure of its last dial, and since when every dial has been turned away.
    failure: Option<(DialError, Instant)>,
}

struct Search {
    since: Instant,
    next_round: Instant,
}

pub struct Control {
    /// The ticket's address comes first.
    candidates: Vec<Candidate>,
    pub greeting: Option<Greeting>,
    /// The engine whose roster the first greeting is asked for.
    pub asks_about: Option<EngineId>,
    connection: Option<Connection>,
    dials: Vec<Dial>,
    search: Option<Search>,
    /// Rounds of dials since a connection last proved itself.
    rounds: u32,
    /// The connections that have lost to a rival since a ping was last answered.
    outrun: u32,
    /// Whether any dial has got as far as a TCP connection.
    reached: bool,
    latency: Latency,
}

impl Control {
    pub fn new(address: Address) -> Self {
        Self {
            candidates: vec![Candidate { address, failure: None }],
            greeting: None,
            asks_about: None,
            connection: None,
            dials: Vec::new(),
            search: None,
            rounds: 0,
            outrun: 0,
            reached: false,
            latency: Latency::default(),
        }
    }

    pub fn address(&self) -> &Address {
        &self.candidates[0].address
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.candidates.iter().map(|candidate| &candidate.address)
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        self.connection.as_ref().map(|connection| connection.id)
    }

    pub fn connected_address(&self) -> Option<&Address> {
        self.connection.as_ref().map(|connection| &self.candidates[connection.address].address)
    }

    pub fn connected_since(&self) -> Option<Instant> {
        self.connection.as_ref().map(|connection| connection.since)
    }

    /// Since when it has been without a connection that answers.
    pub fn searching_since(&self) -> Option<Instant> {
        self.search.as_ref().map(|search| search.since)
    }

    /// From when the peer counts as out of reach, unless it is heard before. `last_heard` covers the
    /// paths too, since on a slow link an answer queues behind the bytes.
    pub fn out_of_reach(&self, cx: &Context, last_heard: Option<Instant>) -> Option<Instant> {
        let grace = self.patience(cx) + cx.config.timeouts.patience;
        let from = match &self.connection {
            Some(connection) => connection.pinged?.max(connection.heard) + grace,
            None => cx.now,
        };
        Some(last_heard.map_or(from, |heard| from.max(heard + grace)))
    }

    /// How long the peer may take over an answer.
    pub fn patience(&self, cx: &Context) -> Duration {
        self.latency.timeout().max(cx.config.timeouts.patience)
    }

    /// Starts dialling, unless it has begun.
    pub fn search(&mut self, cx: &Context) {
        let wait = self.rounds.checked_sub(1).map_or(Duration::ZERO, |last| after_round(cx, last));
        self.search.get_or_insert(Search { since: cx.now, next_round: cx.now + wait });
    }

    /// Dials the ticket's address afresh, to see whether it still leads to this start.
    pub fn check(&mut self, cx: &mut Context) {
        if !self.dials.iter().any(|dial| dial.is_check) {
            self.dial(cx, 0, true);
        }
    }

    pub fn sent(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.in_doubt = true;
        }
    }

    /// Something has arrived on the connection, so its rivals are not needed.
    pub fn heard(&mut self, cx: &mut Context) {
        let Some(connection) = &mut self.connection else { return };
        connection.heard = cx.now;
        if cx.now - connection.since > cx.config.timeouts.connection_trial {
            self.rounds = 0;
        }
        self.end_search(cx);
    }

    pub fn pong(&mut self, cx: &mut Context) {
        let Some(connection) = &mut self.connection else { return };
        self.outrun = 0;
        if let Some(pinged) = connection.pinged.take() {
            self.latency.record((cx.now - pinged).min(cx.config.timeouts.longest_round_trip));
        }
        self.heard(cx);
    }

    pub fn reached(&mut self) {
        self.reached = true;
    }

    /// Closes the connection.
    pub fn disconnect(&mut self, cx: &mut Context) {
        if let Some(connection) = self.connection.take() {
            cx.act(PeerAction::Disconnect(connection.id));
        }
    }

    pub fn close(&mut self, cx: &mut Context) {
        self.disconnect(cx);
        self.search = None;
        self.dials.drain(..).for_each(|dial| cx.act(PeerAction::Disconnect(dial.id)));
    }

    pub fn dialled(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        result: Result<Greeting, DialError>,
    ) -> Option<Change> {
        let dial = self.dials.remove(self.dials.iter().position(|dial| dial.id == id)?);
        let known = self.greeting.as_ref().map(|greeting| greeting.sidecar);
        let is_other = |new: &Greeting| known.is_some_and(|known| known != new.sidecar);
        let error = match result {
            Ok(greeting) if !is_other(&greeting) && !dial.is_check => {
                self.adopt(cx, &dial, greeting);
                return Some(Change::Connected);
            }
            Ok(greeting) if is_other(&greeting) && dial.address == 0 => {
                cx.act(PeerAction::Disconnect(id));
                return Some(Change::Restarted);
            }
            Ok(_) => DialError::Refused(Reason::PeerUnreachable.because(format!(
                "another sidecar answers at {}",
                self.candidates[dial.address].address
            ))),
            Err(error) => error,
        };
        cx.act(PeerAction::Disconnect(id));
        if dial.is_check {
            return Some(Change::Confirmed);
        }
        // A first contact that is turned away has nothing to resume, so it is named at once.
        if known.is_none() && !matches!(error, DialError::Closed(_)) {
            return Some(Change::Gone(error.failure().clone()));
        }
        let candidate = &mut self.candidates[dial.address];
        let earlier = candidate.failure.take().filter(|(earlier, _)| is_refusal(earlier));
        candidate.failure = Some((error, earlier.map_or(cx.now, |(_, since)| since)));
        let (failure, since) = self.refusal()?;
        (cx.now - since >= cx.config.timeouts.refusal).then(|| Change::Gone(failure.clone()))
    }

    /// If every address is turning us away: what the ticket's says, and since when they all have.
    pub fn refusal(&self) -> Option<(&Failure, Instant)> {
        let mut latest = None;
        for candidate in &self.candidates {
            let (_, since) = candidate.failure.as_ref().filter(|(error, _)| is_refusal(error))?;
            latest = latest.max(Some(*since));
        }
        Some((self.candidates[0].failure.as_ref()?.0.failure(), latest?))
    }

    /// What to say of a peer that has not been heard from for the stall timeout.
    pub fn silence(&self, cx: &Context) -> Failure {
        let address = self.address();
        if let Some((failure, _)) = self.refusal() {
            failure.clone()
        } else if self.reached {
            Reason::Stalled.because(format!(
                "the sidecar at {address} was silent for {:?}: it is frozen or cut off",
                cx.config.timeouts.stall
            ))
        } else {
            Reason::PeerUnreachable.because(format!(
                "cannot connect to {address}: no answer in time; check that the producer's sidecar \
                 runs, and its --advertise"
            ))
        }
    }

    /// With `in_use`, some session or call depends on the connection. With `moving`, bytes are in
    /// flight, and the paths need to know at all times whether the peer lives.
    pub fn tick(&mut self, cx: &mut Context, in_use: bool, moving: bool) {
        if self.watch_deadline(cx, in_use, moving).is_some_and(|when| when <= cx.now) {
            match &mut self.connection {
                Some(connection) if connection.pinged.is_none() => {
                    connection.pinged = Some(cx.now);
                    connection.in_doubt = false;
                    cx.act(PeerAction::Ping(connection.id));
                }
                _ => self.search(cx),
            }
        }
        if let Some(search) = self.search.as_mut().filter(|search| search.next_round <= cx.now) {
            search.next_round = cx.now + after_round(cx, self.rounds);
            self.rounds += 1;
            (0..self.candidates.len()).for_each(|address| self.redial(cx, address));
        }
    }

    pub fn deadline(&self, cx: &Context, in_use: bool, moving: bool) -> Option<Instant> {
        let round = self.search.as_ref().map(|search| search.next_round);
        round.or_else(|| self.watch_deadline(cx, in_use, moving))
    }

    /// When the connection is next to be pinged, or to get rivals.
    fn watch_deadline(&self, cx: &Context, in_use: bool, moving: bool) -> Option<Instant> {
        let connection = self.connection.as_ref().filter(|_| in_use && self.search.is_none())?;
        Some(match connection.pinged {
            None if connection.in_doubt || moving => connection.heard + cx.config.timeouts.patience,
            None => connection.heard + cx.config.timeouts.idle_ping,
            Some(pinged) => {
                pinged.max(connection.heard)
                    + cx.config.timeouts.pong(self.patience(cx), self.outrun)
            }
        })
    }

    fn redial(&mut self, cx: &mut Context, address: usize) {
        let is_pending = |dial: &&Dial| dial.address == address && !dial.is_check;
        let pending: Vec<_> = self.dials.iter().filter(is_pending).collect();
        let spacing = cx.config.timeouts.hung_dial(self.patience(cx)) * pending.len() as u32;
        if pending.last().is_some_and(|newest| cx.now < newest.since + spacing) {
            return;
        }
        if pending.len() >= DIALS_PER_ADDRESS {
            let oldest = pending[0].id;
            self.dials.retain(|dial| dial.id != oldest);
            cx.act(PeerAction::Disconnect(oldest));
        }
        if self.dials.iter().any(|dial| dial.address == address && !dial.is_check) {
            // An address that lets a dial hang has stopped refusing.
            self.candidates[address].failure = None;
        }
        self.dial(cx, address, false);
    }

    fn dial(&mut self, cx: &mut Context, address: usize, is_check: bool) {
        let id = ConnectionId(cx.next_id());
        self.dials.push(Dial { id, address, since: cx.now, is_check });
        let engine = self.asks_about.clone().filter(|_| self.greeting.is_none());
        cx.act(PeerAction::Dial(id, self.candidates[address].address.clone(), engine));
    }

    fn adopt(&mut self, cx: &mut Context, dial: &Dial, greeting: Greeting) {
        self.outrun += u32::from(self.connection.is_some());
        self.disconnect(cx);
        self.end_search(cx);
        // A dial takes two round trips.
        self.latency.record(((cx.now - dial.since) / 2).min(cx.config.timeouts.longest_round_trip));
        self.reached = true;
        self.connection = Some(Connection {
            id: dial.id,
            address: dial.address,
            since: cx.now,
            heard: cx.now,
            pinged: None,
            in_doubt: false,
        });
        if self.greeting.is_some() {
            return;
        }
        let others = greeting.addresses_from(self.address()).into_iter().skip(1);
        self.candidates.extend(others.map(|address| Candidate { address, failure: None }));
        self.greeting = Some(greeting);
    }

    fn end_search(&mut self, cx: &mut Context) {
        if self.search.take().is_none() {
            return;
        }
        self.candidates.iter_mut().for_each(|candidate| candidate.failure = None);
        for dial in self.dials.extract_if(.., |dial| !dial.is_check) {
            cx.act(PeerAction::Disconnect(dial.id));
        }
    }
}

fn after_round(cx: &Context, round: u32) -> Duration {
    cx.config.timeouts.backoff(round, cx.config.timeouts.longest_redial)
}

fn is_refusal(error: &DialError) -> bool {
    !matches!(error, DialError::NoRoute(_))
}
