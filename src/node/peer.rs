//! Drives one peer's machine, under that peer's own lock and on its own timer.

use std::{sync::Arc, time::Instant};

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{
    driver::{Driver, Machine},
    links::{Links, Reporter},
    metrics::Lock,
};
use crate::session::consumer::{Event, Peer};

/// Has the consumer read the peer's mail.
pub(super) type Doorbell = Arc<dyn Fn() + Send + Sync>;

struct State {
    machine: Peer,
    links: Links,
    doorbell: Doorbell,
}

impl Reporter for Arc<Driver<State>> {
    fn report_with(&self, make: impl FnOnce(&mut Links) -> Option<Event>) {
        self.drive(|state, now| {
            if let Some(event) = make(&mut state.links) {
                state.machine.handle(now, event);
            }
        });
    }
}

impl Machine for State {
    const LOCK: Lock = Lock::Peers;

    fn deadline(&self) -> Option<Instant> {
        self.machine.deadline()
    }

    fn tick(&mut self, now: Instant) {
        self.machine.tick(now);
    }

    fn act(&mut self, driver: &Arc<Driver<Self>>) {
        while let Some(action) = self.machine.poll() {
            self.links.act(action, driver.clone());
        }
    }

    fn afterwards(&mut self) -> impl FnOnce() + use<> {
        let doorbell = self.machine.has_mail().then(|| self.doorbell.clone());
        move || doorbell.into_iter().for_each(|ring| ring())
    }
}

/// Its timer stops when it is dropped.
pub(super) struct PeerDriver {
    driver: Arc<Driver<State>>,
    _timer: AbortOnDropHandle<()>,
}

impl PeerDriver {
    pub fn new(machine: Peer, links: Links, doorbell: Doorbell, control: &Handle) -> Self {
        let driver = Driver::new(State { machine, links, doorbell });
        let timed = driver.clone();
        let timer = control.spawn(async move { timed.run().await });
        Self { driver, _timer: AbortOnDropHandle::new(timer) }
    }

    /// Carries out the actions that the machine has waiting.
    pub fn drive(&self) {
        self.driver.drive(|_, _| ());
    }
}
