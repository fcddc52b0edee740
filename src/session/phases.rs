//! Where a load's time goes. Each moment is put down to one phase and one of the ticket's sidecars,
//! so the phases add up to the whole. Nothing here affects what a load does.

use std::{
    ops::{AddAssign, Index, IndexMut},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// The peer is not answering, or no path to it is up. This can interrupt any other phase.
    Connect,
    /// The producer has not offered the ticket, or the next part of it.
    WaitForOffer,
    /// There are bytes to fetch, and other loads have the paths or the slots.
    Queue,
    Transfer,
}

impl Phase {
    pub const ALL: [Self; 4] = [Self::Connect, Self::WaitForOffer, Self::Queue, Self::Transfer];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::WaitForOffer => "wait_for_offer",
            Self::Queue => "queue",
            Self::Transfer => "transfer",
        }
    }
}

/// The time spent in each phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Phases([Duration; 4]);

impl Phases {
    pub fn total(&self) -> Duration {
        self.0.iter().sum()
    }

    pub fn longest(&self) -> Phase {
        Phase::ALL.into_iter().max_by_key(|phase| self[*phase]).unwrap_or(Phase::Transfer)
    }
}

impl Index<Phase> for Phases {
    type Output = Duration;

    fn index(&self, phase: Phase) -> &Duration {
        &self.0[phase as usize]
    }
}

impl IndexMut<Phase> for Phases {
    fn index_mut(&mut self, phase: Phase) -> &mut Duration {
        &mut self.0[phase as usize]
    }
}

impl AddAssign for Phases {
    fn add_assign(&mut self, other: Self) {
        Phase::ALL.into_iter().for_each(|phase| self[phase] += other[phase]);
    }
}

/// A clock that runs while one peer is out of reach. Its loads share it and read it at each change
/// of phase, so that an outage need not visit every one of them.
#[derive(Clone)]
pub struct Outage(Arc<Mutex<OutageState>>);

struct OutageState {
    ended: Duration,
    runs_from: Option<Instant>,
}

impl OutageState {
    fn read(&self, now: Instant) -> Duration {
        self.ended + self.runs_from.map_or(Duration::ZERO, |from| now - from)
    }
}

impl Outage {
    /// A new peer has yet to be reached.
    pub fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(OutageState { ended: Duration::ZERO, runs_from: Some(now) })))
    }

    /// Stops the clock, or has it run from a time that may be still to come.
    pub fn set(&self, now: Instant, runs_from: Option<Instant>) {
        let mut state = self.0.lock();
        state.ended = state.read(now);
        state.runs_from = runs_from.map(|from| from.max(now));
    }

    fn read(&self, now: Instant) -> Duration {
        self.0.lock().read(now)
    }
}

/// What a load is doing, which of its parts that depends on, and the clock of that part's peer.
#[derive(Clone)]
pub struct Activity {
    pub phase: Phase,
    pub part: usize,
    pub outage: Outage,
}

#[derive(Clone, Default)]
pub struct Stopwatch {
    by_part: Vec<Phases>,
    /// With when it began, and what its outage read then.
    current: Option<(Activity, Instant, Duration)>,
}

impl Stopwatch {
    /// Books the time since the last call, and begins on `next`.
    pub fn switch(&mut self, mut now: Instant, next: Option<Activity>) {
        if let Some((Activity { phase, part, outage }, since, before)) = self.current.take() {
            // Two peers' threads may come in another order than they read the clock.
            now = now.max(since);
            let lost = outage.read(now).saturating_sub(before).min(now - since);
            self.by_part.resize(self.by_part.len().max(part + 1), Phases::default());
            self.by_part[part][Phase::Connect] += lost;
            self.by_part[part][phase] += now - since - lost;
        }
        self.current = next.map(|next| {
            let before = next.outage.read(now);
            (next, now, before)
        });
    }

    /// What has been booked, and the part that accounts for most of the longest phase.
    pub fn read(&self) -> (Phases, usize) {
        let mut all = Phases::default();
        self.by_part.iter().for_each(|part| all += *part);
        let longest = all.longest();
        let part = (0..self.by_part.len()).max_by_key(|part| self.by_part[*part][longest]);
        (all, part.unwrap_or_default())
    }
}
