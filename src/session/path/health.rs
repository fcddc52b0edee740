//! One way to a peer: how healthy it is, how long it may be silent, and when it is probed again.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{confirmations::Confirmations, controller::Controller};
use crate::{
    handoff::{Address, Failure, Reason, SidecarId},
    session::{
        ConnectError, Devices, Method, PathTraits, Route, Scope, Support, TransportInfo,
        action::{ConnectionId, Context, Notice, PathId, PathOrder, PeerAction},
    },
};

/// A fabric that has never reached its peer is probed as seldom as one that has failed this often.
const UNREACHABLE_STRIKES: u32 = 5;

/// A stream's path has no more fetches than these until it has shown that it is fast. More would crowd
/// a slow link, and would leave nothing of a first load for the paths that are still connecting.
const FIRST_CONNECTIONS: usize = 8;

/// A path for `status`.
pub struct PathView {
    pub address: Address,
    pub transport: &'static str,
    pub is_up: bool,
    pub bytes: u64,
    pub heard: Instant,
}

/// The kinds of place that a path has for fetches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Ordinary,
    Small,
}

pub enum State {
    /// Its first connect has not ended.
    New,
    Up(PathTraits),
    /// It has failed, and loads that have no other path wait for it.
    Down,
    /// Loads do not wait for it, though it is probed.
    Unreachable(String),
    Unsuitable(String),
}

/// The failures since a path last delivered anything.
struct Trouble {
    since: Instant,
    last: Instant,
    failure: Failure,
}

/// Where a path leads.
pub struct Target {
    pub sidecar: SidecarId,
    /// The ticket's address, which names the peer in logs.
    pub peer: Address,
    pub address: Address,
    pub devices: Devices,
    pub support: Support,
}

pub struct Path {
    pub id: PathId,
    /// The place of its transport in the order of preference.
    pub tier: usize,
    pub transport: TransportInfo,
    pub target: Target,
    pub state: State,
    /// Set while a connect is in progress.
    pub connecting: Option<Instant>,
    next_probe: Instant,
    /// Failures since it last delivered anything. They lengthen its backoff and narrow its window.
    pub strikes: u32,
    struck: Option<Instant>,
    /// Each silence that it is blamed for doubles its patience for a while, in case it was only slow.
    caution: u32,
    trouble: Option<Trouble>,
    /// Whether it has delivered anything since it was last connected.
    is_proven: bool,
    /// When something last arrived on it.
    pub heard: Instant,
    /// How many of its fetches have a place, by [`Place`].
    places: [usize; 2],
    pub controller: Controller,
    pub confirmations: Confirmations,
    bytes: u64,
}

impl Path {
    pub fn new(cx: &mut Context, tier: usize, target: Target) -> Self {
        Self {
            id: PathId(cx.next_id()),
            tier,
            transport: cx.config.transports[tier],
            target,
            state: State::New,
            connecting: None,
            next_probe: cx.now,
            strikes: 0,
            struck: None,
            caution: 0,
            trouble: None,
            is_proven: false,
            heard: cx.now,
            places: [0; 2],
            controller: Controller::new(cx),
            confirmations: Confirmations::default(),
            bytes: 0,
        }
    }

    pub fn traits(&self) -> Option<&PathTraits> {
        match &self.state {
            State::Up(traits) => Some(traits),
            _ => None,
        }
    }

    pub fn is_up(&self) -> bool {
        self.traits().is_some()
    }

    /// The fetches of this size that it needs at once.
    pub fn depth(&self, cx: &Context, chunk: u64) -> usize {
        let Some(PathTraits { depth, method, .. }) = self.traits() else { return 0 };
        let chunks = |bytes: f64| (bytes / chunk as f64).ceil() as usize;
        let mut least = *depth.start();
        if *method == Method::Stream {
            let earned = self.controller.short_queue(cx).map_or(0, chunks);
            least = least.min(earned.max(FIRST_CONNECTIONS));
        }
        chunks(self.controller.window()).min(*depth.end()).max(least)
    }

    pub fn taken(&self, place: Place) -> usize {
        self.places[place as usize]
    }

    pub fn take_place(&mut self, place: Place) {
        self.places[place as usize] += 1;
    }

    pub fn free_place(&mut self, place: Option<Place>) {
        place.into_iter().for_each(|place| self.places[place as usize] -= 1);
    }

    pub fn route(&self) -> Option<Route> {
        Some(Route { transport: self.transport.name, fabric: self.traits()?.fabric })
    }

    /// `None` if it could never be used.
    pub fn view(&self) -> Option<PathView> {
        (!matches!(self.state, State::Unsuitable(_))).then(|| PathView {
            address: self.target.address.clone(),
            transport: self.transport.name,
            is_up: self.is_up(),
            bytes: self.bytes,
            heard: self.heard,
        })
    }

    /// Why it is not in use.
    pub fn excuse(&self) -> &str {
        match (&self.state, &self.trouble) {
            (State::Unreachable(why) | State::Unsuitable(why), _) => why,
            (_, Some(trouble)) => &trouble.failure.message,
            (_, None) => "it is slow to connect",
        }
    }

    /// Whether a load has any reason to wait for it.
    pub fn may_work(&self) -> bool {
        match self.state {
            State::Unsuitable(_) => false,
            State::Unreachable(_) => self.connecting.is_some(),
            _ => true,
        }
    }

    pub fn connect(
        &mut self,
        cx: &mut Context,
        connection: Option<ConnectionId>,
        verify: bool,
        is_ahead: bool,
    ) {
        self.connecting = Some(cx.now);
        let order = PathOrder {
            transport: self.tier,
            sidecar: self.target.sidecar,
            address: self.target.address.clone(),
            devices: self.target.devices.clone(),
            support: self.target.support,
            connection,
            verify,
            is_ahead,
        };
        cx.act(PeerAction::ConnectPath(self.id, order));
    }

    pub fn connected(&mut self, cx: &mut Context, result: Result<PathTraits, ConnectError>) {
        let Some(began) = self.connecting.take() else { return };
        let was_new = matches!(self.state, State::New);
        match result {
            Ok(traits) => {
                self.state = State::Up(traits);
                self.is_proven = false;
                self.controller.reconnected(cx);
                if !was_new {
                    cx.act(PeerAction::Notice(Notice::PathUp {
                        peer: self.target.peer.clone(),
                        address: self.target.address.clone(),
                        transport: self.transport.name,
                    }));
                }
                return;
            }
            Err(ConnectError::Unsuitable(why)) => return self.state = State::Unsuitable(why),
            // A path that has worked may only be flapping, so its loads wait for it.
            Err(ConnectError::Unreachable(why)) if self.bytes > 0 => {
                self.note_trouble(cx, began, Reason::TransportError.because(why));
                self.state = State::Down;
            }
            Err(ConnectError::Unreachable(why)) => {
                self.strikes = self.strikes.max(UNREACHABLE_STRIKES);
                self.state = State::Unreachable(why);
            }
            Err(ConnectError::Broken(failure)) => {
                self.note_trouble(cx, began, failure);
                self.state = State::Down;
            }
        }
        self.strikes += 1;
        self.next_probe = cx.now + self.backoff(cx);
        if was_new {
            self.announce_down(cx);
        }
    }

    /// When it is to be probed, if it is down. Without `has_rival` it is all that its loads have.
    pub fn probe_deadline(&self, cx: &Context, has_rival: bool) -> Option<Instant> {
        let when = match self.state {
            _ if self.connecting.is_some() => return None,
            State::Down if !has_rival => {
                let last = self.trouble.as_ref().map_or(self.next_probe, |trouble| trouble.last);
                self.next_probe.min(last + cx.config.timeouts.longest_lone_probe)
            }
            State::Down | State::Unreachable(_) => self.next_probe,
            _ => return None,
        };
        Some(when)
    }

    fn backoff(&self, cx: &Context) -> Duration {
        let timeouts = &cx.config.timeouts;
        let longest = match self.transport.scope {
            Scope::Address => timeouts.longest_address_probe,
            Scope::Devices | Scope::Gpus | Scope::Local => timeouts.longest_fabric_probe,
        };
        timeouts.backoff(self.strikes, longest)
    }

    /// How long it may be silent. With `has_twin`, another path of its tier can take its ranges at
    /// once. `control` is the patience of the control connection.
    pub fn patience(&self, cx: &Context, has_twin: bool, control: Duration) -> Duration {
        let timeouts = &cx.config.timeouts;
        let least = match self.traits().map(|traits| traits.method) {
            Some(Method::Stream) if has_twin => {
                return timeouts.beside_twin(self.controller.latency.least, self.caution);
            }
            Some(Method::Stream) => timeouts.lone_silence,
            Some(Method::Push) if !self.is_proven => {
                return if self.strikes > 1 {
                    timeouts.stall
                } else {
                    timeouts.first_write_silence
                };
            }
            Some(Method::Pull) if !self.is_proven => timeouts.first_read_silence,
            _ => timeouts.chunk_silence,
        };
        timeouts.stretched(least, self.controller.latency.timeout(), control, self.caution)
    }

    /// Counts bytes that had arrived by `when`, or with none a sign of life.
    pub fn received(&mut self, cx: &Context, when: Instant, bytes: u64) {
        self.heard = self.heard.max(when);
        self.controller.received(cx, bytes);
    }

    /// Counts bytes that are in the pool and checked, which is the proof that the path works.
    pub fn landed(&mut self, cx: &Context, bytes: u64) {
        self.bytes += bytes;
        self.is_proven = true;
        self.strikes = 0;
        self.trouble = None;
        if self.caution > 0
            && self.struck.is_some_and(|when| cx.now > when + cx.config.timeouts.stall)
        {
            self.caution -= 1;
            self.struck = Some(cx.now);
        }
    }

    pub fn note_trouble(&mut self, cx: &Context, since: Instant, failure: Failure) {
        let since = self.trouble.as_ref().map_or(since, |trouble| trouble.since);
        self.trouble = Some(Trouble { since, last: cx.now, failure });
    }

    /// Blames the path for an attempt that began at `began`. Attempts that fail together count once.
    /// Returns whether this one counted.
    pub fn strike(&mut self, cx: &Context, began: Instant, since: Instant, why: Failure) -> bool {
        let is_silence = why.reason == Reason::Stalled;
        self.note_trouble(cx, since, why);
        if self.struck.is_some_and(|struck| began < struck) {
            return false;
        }
        self.struck = Some(cx.now);
        self.strikes += 1;
        self.caution += u32::from(is_silence);
        true
    }

    /// Takes it out of use for its backoff, or for `rest` if that is longer.
    pub fn go_down(&mut self, cx: &mut Context, rest: Duration) {
        if self.is_up() {
            self.state = State::Down;
            self.next_probe = cx.now + self.backoff(cx).max(rest);
            cx.act(PeerAction::DropPath(self.id));
            self.announce_down(cx);
        }
    }

    fn announce_down(&self, cx: &mut Context) {
        cx.act(PeerAction::Notice(Notice::PathDown {
            peer: self.target.peer.clone(),
            address: self.target.address.clone(),
            transport: self.transport.name,
            why: self.excuse().into(),
        }));
    }

    /// The time in which it is known to have done nothing but fail, and the latest failure. A path
    /// that is up is given until its next failure, since what it has in flight may yet arrive.
    pub fn failing(&self, cx: &Context) -> Option<(Range<Instant>, Failure)> {
        match (&self.trouble, self.connecting) {
            (Some(trouble), _) => {
                let until = if self.is_up() { trouble.last } else { cx.now };
                Some((trouble.since..until, trouble.failure.clone()))
            }
            (None, Some(since)) => {
                let why = format!("{} did not connect in time", self.transport.name);
                Some((since..cx.now, Reason::Stalled.because(why)))
            }
            (None, None) => None,
        }
    }
}
