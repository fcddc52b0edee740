//! Drives reuse's lookups, and answers a worker's.

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Instant};

use bytes::Bytes;
use tokio::{runtime::Handle, sync::oneshot};

use super::{
    consumer::ConsumerDriver,
    driver::{Driver, Machine, for_prompt},
    metrics::{Lock, METRICS},
    shelves::{Shelf, Shelves},
};
use crate::{
    handoff::Failure,
    reuse::{Action, Found, Lookup, LookupId, Lookups, Prompt, Source},
    wire::{self, pb},
};

struct State {
    machine: Lookups,
    callers: BTreeMap<LookupId, oneshot::Sender<Found>>,
    consumer: Arc<ConsumerDriver>,
    control: Handle,
}

impl Machine for State {
    const LOCK: Lock = Lock::Lookups;

    fn deadline(&self) -> Option<Instant> {
        self.machine.deadline()
    }

    fn tick(&mut self, now: Instant) {
        self.machine.tick(now);
    }

    fn act(&mut self, driver: &Arc<Driver<Self>>) {
        while let Some(action) = self.machine.poll(Instant::now()) {
            match action {
                Action::Ask(id, address, query) => {
                    let (driver, consumer) = (driver.clone(), self.consumer.clone());
                    self.control.spawn(async move {
                        let answer = consumer.query(address, query).await;
                        driver.drive(|state, now| state.machine.answered(now, id, answer));
                    });
                }
                Action::End(id, found) => {
                    self.callers.remove(&id).and_then(|caller| caller.send(found).ok());
                }
            }
        }
    }
}

/// The consumer's driver takes this one's lock, so that driver is called only from tasks.
pub(super) struct LookupDriver {
    driver: Arc<Driver<State>>,
    shelves: Arc<Shelves>,
    asks_neighbours: bool,
}

impl LookupDriver {
    pub fn new(
        machine: Lookups,
        consumer: Arc<ConsumerDriver>,
        shelves: Arc<Shelves>,
        asks_neighbours: bool,
        control: Handle,
    ) -> Self {
        let driver = Driver::new(State { machine, callers: BTreeMap::new(), consumer, control });
        Self { driver, shelves, asks_neighbours }
    }

    /// Runs the timers, for ever.
    pub async fn run(&self) {
        self.driver.run().await;
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Lookups, Instant) -> T) -> T {
        self.driver.drive(|state, now| work(&mut state.machine, now))
    }

    /// Hashes a prompt, for the sources that are named or else for all that the engine knows of. The
    /// inner failure says why a source is left out.
    pub async fn prepare(
        &self,
        shelf: &Shelf,
        prompt: Prompt,
        named: &[Bytes],
    ) -> Result<(Lookup, Option<Failure>), Failure> {
        let (sources, left_out) = match named {
            [] => (self.shelves.partners(&shelf.who.engine), None),
            _ => Source::parse_all(named),
        };
        let (shape, tokens) = (shelf.shape.clone(), prompt.tokens());
        let (asker, is_open) = (shelf.who.engine.clone(), named.is_empty());
        let asks_neighbours = is_open && self.asks_neighbours;
        let hash = move || Lookup {
            chain: Arc::new(shape.chain(&prompt)),
            shape,
            asker,
            sources,
            asks_neighbours,
            asks_fleet: is_open,
            is_exact: false,
            excluded: Vec::new(),
        };
        Ok((for_prompt(tokens, hash).await?, left_out))
    }

    /// Returns `None` if `cancelled` resolves first.
    pub async fn find(&self, lookup: Lookup, cancelled: impl Future<Output = ()>) -> Option<Found> {
        let (caller, found) = oneshot::channel();
        let id = self.driver.drive(|state, now| {
            let id = state.machine.start(now, lookup);
            state.callers.insert(id, caller);
            id
        });
        tokio::select! {
            biased;
            () = cancelled => {}
            found = found => return found.ok(),
        }
        self.driver.drive(|state, _| {
            state.callers.remove(&id);
            state.machine.stop(id);
        });
        None
    }

    /// Answers a worker's lookup. Whatever goes wrong is a miss.
    pub async fn answer(&self, shelf: Option<&Shelf>, request: pb::Lookup) -> pb::Found {
        let began = Instant::now();
        let pb::Lookup { id, prompt, sources, .. } = request;
        let search = async {
            let shelf = shelf?;
            let _room = shelf.searches.try_acquire().ok()?;
            let prompt = wire::prompt(prompt).ok()?;
            let (lookup, left_out) = self.prepare(shelf, prompt, &sources).await.ok()?;
            let found = self.find(Lookup { asks_fleet: true, ..lookup }, pending()).await?;
            if let Some(failure) = found.failure.or(left_out) {
                let Failure { reason, message } = &failure;
                tracing::debug!(%reason, "a lookup went without a source: {message:?}");
                shelf.savings.went_without(failure);
            }
            found.hit
        };
        let hit = search.await;
        METRICS.reuse.looked_up(hit.is_some(), began.elapsed());
        if let Some(shelf) = shelf {
            shelf.savings.looked_up(hit.is_some());
            self.shelves.log_savings(shelf);
        }
        match hit {
            Some(hit) => {
                pb::Found { id, tokens: hit.tokens.0, source: hit.source.to_json().into() }
            }
            None => pb::Found { id, ..Default::default() },
        }
    }
}
