//! A sidecar's relays, and the thread that they run on.
//!
//! A relay outlives its engine, so that routers hear the clear and stay connected for the next
//! engine that names the same endpoints.

use std::{
    future::pending,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    courier::Courier,
    endpoint::Endpoint,
    feed::{Batch, BlockSizes, Counts, Feed},
    limits,
    news::News,
    outlets::{self, Outlet},
    source,
};

/// A restarted engine may attach before its predecessor's death has been noticed.
const WAIT_FOR_PREDECESSOR: Duration = Duration::from_secs(2);
/// How long a relay keeps its endpoints with no engine.
const LINGER: Duration = Duration::from_secs(600);
/// What the inbox spends on a batch, besides its payload.
const LETTER_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub engine: String,
    /// The engine's publisher. Without one, its worker sends the batches.
    pub source: Option<Endpoint>,
    pub source_replay: Option<Endpoint>,
    /// Where the publisher binds, or else where it connects.
    pub publish: Option<Endpoint>,
    pub publish_to: Option<Endpoint>,
    pub replay: Option<Endpoint>,
    pub topic: Bytes,
}

impl Config {
    fn outlets(&self) -> impl Iterator<Item = (Outlet, &Endpoint)> {
        let publish = self.publish.iter().map(|endpoint| (Outlet::Publish, endpoint));
        publish.chain(self.replay.iter().map(|endpoint| (Outlet::Replay, endpoint)))
    }

    fn binds(&self, endpoint: &Endpoint) -> bool {
        self.outlets().any(|(_, bound)| bound == endpoint)
    }

    fn clashes(&self, other: &Self) -> bool {
        self.engine == other.engine || self.outlets().any(|(_, endpoint)| other.binds(endpoint))
    }

    /// Whether a subscriber that binds would take both for one engine.
    fn shares_a_name(&self, other: &Self) -> bool {
        self.publish_to.is_some()
            && (&self.publish_to, &self.topic) == (&other.publish_to, &other.topic)
    }

    fn has_outlets_of(&self, other: &Self) -> bool {
        (&self.publish, &self.publish_to, &self.replay)
            == (&other.publish, &other.publish_to, &other.replay)
    }

    fn check(&self) -> Result<(), String> {
        if self.topic.len() > limits::TOPIC_BYTES {
            return Err(format!("a topic may have {} bytes", limits::TOPIC_BYTES));
        }
        if self.source.is_none() && self.source_replay.is_some() {
            return Err("source_replay needs a source".into());
        }
        let all =
            [&self.source, &self.source_replay, &self.publish, &self.publish_to, &self.replay];
        let all: Vec<_> = all.into_iter().flatten().collect();
        match (1..all.len()).find(|&at| all[..at].contains(&all[at])) {
            Some(at) => Err(format!("{} is named twice; give each socket its own", all[at])),
            None => Ok(()),
        }
    }
}

pub struct RelayStatus {
    pub config: Config,
    pub attached: bool,
    pub block_size: u32,
    pub counts: Counts,
}

#[derive(Debug, thiserror::Error)]
pub enum SubscribeError {
    #[error(
        "no engine of that id has attached with events; `kvferry status` lists those that have"
    )]
    Unknown,
    #[error("this relay has its {} gRPC subscribers", limits::SUBSCRIBERS)]
    Full,
}

/// What a rank tells its relay's task.
enum Letter {
    Batch(Bytes, OwnedSemaphorePermit),
    Lost,
    Left,
}

struct Entry {
    config: Config,
    block_size: u32,
    feed: Arc<Feed>,
    /// Set while an engine is attached.
    inbox: Option<mpsc::WeakUnboundedSender<Letter>>,
    /// Tells one spell without an engine from the next.
    left_at: Instant,
    outlets: JoinSet<()>,
    streams: Arc<Semaphore>,
    closed: CancellationToken,
}

impl Entry {
    /// Returns once its endpoints are free.
    async fn close(mut self) {
        self.closed.cancel();
        self.outlets.shutdown().await;
    }
}

#[derive(Default)]
pub struct Relays {
    thread: OnceLock<Result<Handle, String>>,
    entries: Mutex<Vec<Entry>>,
    /// Held while endpoints are bound or freed.
    binding: tokio::sync::Mutex<()>,
    vacated: Notify,
    /// Set once an engine with a relay has attached beside a cache.
    courier: OnceLock<Courier>,
}

impl Relays {
    /// Starts relaying an engine's events, or joins its other ranks that gave the same config.
    pub async fn open(
        self: &Arc<Self>,
        config: Config,
        sizes: BlockSizes,
    ) -> Result<Relay, String> {
        config.check()?;
        let thread = self.thread.get_or_init(start_thread).as_ref()?;
        let (relays, from_worker) = (self.clone(), config.source.is_none());
        let opened = thread.spawn(async move { relays.enter(config, sizes).await }).await;
        Ok(Relay {
            inbox: opened.map_err(|error| error.to_string())??,
            room: from_worker.then(|| Arc::new(Semaphore::new(limits::INBOX_BYTES))),
            next: AtomicU64::new(0),
            lost: AtomicBool::new(true),
        })
    }

    async fn enter(
        self: Arc<Self>,
        config: Config,
        sizes: BlockSizes,
    ) -> Result<mpsc::UnboundedSender<Letter>, String> {
        let deadline = Instant::now() + WAIT_FOR_PREDECESSOR;
        let _binding = loop {
            let (binding, vacated) = (self.binding.lock().await, self.vacated.notified());
            let holder = {
                let entries = self.entries.lock();
                let mut attached = entries.iter().filter(|entry| entry.inbox.is_some());
                let Some(entry) = attached.find(|entry| entry.config.clashes(&config)) else {
                    break binding;
                };
                let inbox = entry.inbox.as_ref().filter(|_| entry.config == config);
                if let Some(inbox) = inbox.and_then(|inbox| inbox.upgrade()) {
                    return Ok(inbox);
                }
                entry.config.engine.clone()
            };
            drop(binding);
            timeout_at(deadline, vacated).await.map_err(|_| {
                format!(
                    "they clash with those of the attached engine {holder:?}; give each engine its \
                     own endpoints, and all ranks of one engine the same or none"
                )
            })?;
        };
        let mut entry = self.take_or_bind(&config).await?;
        let (inbox, letters) = mpsc::unbounded_channel();
        (entry.config, entry.block_size) = (config.clone(), sizes.advertised);
        entry.inbox = Some(inbox.downgrade());
        entry.feed.begin(&config.engine, sizes, config.topic.clone());
        tracing::info!(engine = config.engine, block_size = entry.block_size, "relaying KV events");
        tokio::spawn(self.clone().relay(entry.feed.clone(), config, letters));
        self.entries.lock().push(entry);
        Ok(inbox)
    }

    /// The relay that a predecessor left at these endpoints, or else a new one.
    async fn take_or_bind(&self, config: &Config) -> Result<Entry, String> {
        let precedes = |entry: &mut Entry| {
            entry.config.clashes(config)
                || (entry.inbox.is_none() && entry.config.shares_a_name(config))
        };
        let left: Vec<_> = self.entries.lock().extract_if(.., precedes).collect();
        let mut same = None;
        for entry in left {
            if same.is_none() && entry.config.has_outlets_of(config) {
                same = Some(entry);
            } else {
                entry.close().await;
            }
        }
        if let Some(entry) = same {
            return Ok(entry);
        }
        self.make_room().await?;
        let mut listeners = Vec::new();
        for (outlet, endpoint) in config.outlets() {
            let listener = endpoint.bind().await.map_err(|error| {
                format!("cannot bind {endpoint}: {error}; choose a free one on this machine")
            })?;
            listeners.push((outlet, listener));
        }
        let feed = Feed::new();
        let serve = |(outlet, listener)| outlets::serve(outlet, listener, feed.clone());
        let mut outlets: JoinSet<()> = listeners.into_iter().map(serve).collect();
        if let Some(endpoint) = &config.publish_to {
            outlets.spawn(outlets::dial(endpoint.clone(), feed.clone()));
        }
        Ok(Entry {
            config: config.clone(),
            block_size: 0,
            outlets,
            feed,
            inbox: None,
            left_at: Instant::now(),
            streams: Arc::new(Semaphore::new(limits::SUBSCRIBERS)),
            closed: CancellationToken::new(),
        })
    }

    async fn make_room(&self) -> Result<(), String> {
        let oldest = {
            let mut entries = self.entries.lock();
            if entries.len() < limits::RELAYS {
                return Ok(());
            }
            entries.extract_if(.., |entry| entry.inbox.is_none()).next()
        };
        oldest
            .ok_or_else(|| format!("a sidecar has at most {} relays", limits::RELAYS))?
            .close()
            .await;
        Ok(())
    }

    /// One engine's time on a relay, until its last rank has left.
    async fn relay(
        self: Arc<Self>,
        feed: Arc<Feed>,
        config: Config,
        mut letters: mpsc::UnboundedReceiver<Letter>,
    ) {
        let follow = async {
            match &config.source {
                Some(from) => source::follow(&feed, from, config.source_replay.as_ref()).await,
                None => pending().await,
            }
        };
        let read = async {
            while let Some(letter) = letters.recv().await {
                match letter {
                    Letter::Batch(payload, _room) => feed.publish(None, &payload),
                    Letter::Lost => feed.lose("the worker sent them faster than they were read"),
                    Letter::Left => feed.leave(),
                }
            }
        };
        tokio::select! {
            () = follow => {}
            () = read => {}
        }
        feed.leave();
        feed.counts.lock().source_connected = false;
        let (feed, now) = (Arc::downgrade(&feed), Instant::now());
        let is_ours = |entry: &Entry| Arc::as_ptr(&entry.feed) == feed.as_ptr();
        if let Some(entry) = self.entries.lock().iter_mut().find(|entry| is_ours(entry)) {
            (entry.inbox, entry.left_at) = (None, now);
        }
        self.vacated.notify_waiters();

        sleep(LINGER).await;
        let _binding = self.binding.lock().await;
        let unused = |e: &mut Entry| is_ours(e) && e.inbox.is_none() && e.left_at == now;
        let entry = self.entries.lock().extract_if(.., unused).next();
        if let Some(entry) = entry {
            entry.close().await;
        }
    }

    /// An engine's batches from a sequence on or, given none, from a snapshot on.
    pub fn subscribe(
        &self,
        engine: &str,
        from: Option<u64>,
    ) -> Result<mpsc::Receiver<Batch>, SubscribeError> {
        let entries = self.entries.lock();
        let entry = entries.iter().find(|entry| entry.config.engine == engine);
        let (Some(entry), Some(Ok(thread))) = (entry, self.thread.get()) else {
            return Err(SubscribeError::Unknown);
        };
        let room = entry.streams.clone().try_acquire_owned().map_err(|_| SubscribeError::Full)?;
        let ((sender, receiver), mut cursor) = (mpsc::channel(1), entry.feed.cursor(from));
        let pump = async move {
            let _room = room;
            loop {
                tokio::select! {
                    () = sender.closed() => return,
                    batches = cursor.wait() => for batch in batches {
                        sender.send(batch).await.ok();
                    },
                }
            }
        };
        thread.spawn(entry.closed.clone().run_until_cancelled_owned(pump));
        Ok(receiver)
    }

    /// For a sidecar that is about to exit, after which no router would hear of removals.
    pub fn end_all(&self) {
        self.feeds().iter().for_each(|feed| feed.end());
    }

    /// Passes on what the cache has to say, without waiting.
    pub fn tell(self: &Arc<Self>, news: News) {
        if let (News::Attached(..), Some(Ok(thread))) = (&news, self.thread.get()) {
            self.courier.get_or_init(|| {
                let relays = self.clone();
                let (courier, deliver) = Courier::new(move || relays.feeds());
                thread.spawn(deliver);
                courier
            });
        }
        if let Some(courier) = self.courier.get() {
            courier.send(news);
        }
    }

    fn feeds(&self) -> Vec<Arc<Feed>> {
        self.entries.lock().iter().map(|entry| entry.feed.clone()).collect()
    }

    pub fn status(&self) -> Vec<RelayStatus> {
        let status = |entry: &Entry| RelayStatus {
            config: entry.config.clone(),
            attached: entry.inbox.is_some(),
            block_size: entry.block_size,
            counts: *entry.feed.counts.lock(),
        };
        self.entries.lock().iter().map(status).collect()
    }
}

fn start_thread() -> Result<Handle, String> {
    let cannot = |error| format!("cannot start the relay's thread: {error}");
    let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot)?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(pending::<()>());
    thread::Builder::new().name("events".into()).spawn(run).map_err(cannot)?;
    Ok(handle)
}

/// A rank's hold on its engine's relay. Dropping it clears the view.
pub struct Relay {
    /// Bounded by `room`, and by `lost` allowing one `Lost` after each batch.
    inbox: mpsc::UnboundedSender<Letter>,
    /// None where the batches come from a source.
    room: Option<Arc<Semaphore>>,
    next: AtomicU64,
    /// Whether the view holds nothing from this rank since it was last cleared.
    lost: AtomicBool,
}

impl Relay {
    /// Takes a worker's batch without waiting. Its sequence shows whether the worker dropped any.
    pub fn publish(&self, sequence: u64, payload: Bytes) -> Result<(), String> {
        let room = self.room.clone().ok_or("this rank's events come from its source")?;
        let bytes = u32::try_from(payload.len() + LETTER_BYTES).unwrap_or(u32::MAX);
        let room = room.try_acquire_many_owned(bytes).ok();
        let skipped = self.next.swap(sequence.wrapping_add(1), Relaxed) != sequence;
        if (skipped || room.is_none()) && !self.lost.swap(true, Relaxed) {
            self.inbox.send(Letter::Lost).ok();
        }
        if let Some(room) = room {
            self.lost.store(false, Relaxed);
            self.inbox.send(Letter::Batch(payload, room)).ok();
        }
        Ok(())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.inbox.send(Letter::Left).ok();
    }
}
