//! What one relay has published: the latest batches, and the view that they add up to.
//!
//! A subscriber is only a position in this log, so a slow one holds nothing up and costs no queue.
//! One that the log has left behind gets a snapshot, and never a hole.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    format::{self, Blocks, Event, Malformed, Style},
    limits,
    mirror::{Events, Mirror},
    news::News,
    numbering::{Laps, is_for_llm_d},
    view::View,
};
use crate::{
    cache::Dropped,
    layout::{Kind, Layout},
};

/// The most that a subscriber takes from the log at once, besides the batch that crosses it.
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct Batch {
    pub sequence: u64,
    pub topic: Bytes,
    pub payload: Bytes,
    /// The engine's logical block size, when this was published.
    pub block_size: u32,
    /// Whether this stands for every batch up to its sequence.
    pub snapshot: bool,
}

impl Batch {
    fn bytes(&self) -> usize {
        self.topic.len() + self.payload.len()
    }
}

/// The tokens that one block id covers in an engine's attention groups.
#[derive(Clone, Debug, Default)]
pub struct BlockSizes {
    /// That of full attention, which is what routers index.
    pub advertised: u32,
    all: Vec<u32>,
}

impl BlockSizes {
    pub fn of(layout: &Layout) -> Self {
        let mut groups: Vec<_> = layout.groups().iter().collect();
        groups.retain(|group| group.kind != Kind::State);
        groups.sort_by_key(|group| group.kind != Kind::Full);
        let all: Vec<_> = groups.iter().map(|group| group.span()).collect();
        Self { advertised: all.first().copied().unwrap_or(0), all }
    }

    fn agree_with(&self, event: &Blocks) -> bool {
        let is = |size: &u32| event.block_size == Some((*size).into());
        match event.kind {
            // A layout does not say how often a state is saved.
            Some("mamba") => true,
            Some(_) => self.all.iter().any(is),
            None => is(&self.advertised),
        }
    }
}

/// `SidecarStatus.Relay` in `admin.proto` describes each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub source_connected: bool,
    pub sequence: u64,
    pub stored_blocks: u64,
    pub subscribers: u32,
    pub batches: u64,
    pub clears: u64,
    pub snapshots: u64,
    pub gaps_mended: u64,
    pub gaps_cleared: u64,
    pub malformed_batches: u64,
    pub block_size_mismatches: u64,
    pub untracked_blocks: u64,
}

#[derive(Default)]
struct State {
    engine: String,
    sizes: BlockSizes,
    topic: Bytes,
    style: Style,
    view: View,
    mirror: Mirror,
    log: VecDeque<Batch>,
    log_bytes: usize,
    /// The sequence of the latest batch.
    head: u64,
    /// Whether the log has lost its first batch, which cleared the view.
    trimmed: bool,
    /// Whether the engine has had no batch since the relay's own clear.
    cleared: bool,
    ended: bool,
    snapshot: Option<Batch>,
}

pub struct Feed {
    state: Mutex<State>,
    /// Apart from the state, so that `status` never waits for a snapshot.
    pub counts: Mutex<Counts>,
    pub laps: Laps,
    published: watch::Sender<()>,
}

impl Feed {
    /// Sequences start at the time in microseconds. No engine publishes that fast, so a restarted
    /// sidecar starts above its predecessor's last, with nothing kept on disk.
    pub fn new() -> Arc<Self> {
        let state = State { head: now().as_micros() as u64, ..State::default() };
        let (laps, published) = (Laps { first: state.head + 1 }, watch::Sender::new(()));
        Arc::new(Self { state: Mutex::new(state), counts: Mutex::default(), laps, published })
    }

    /// Starts on an engine, from an empty view.
    pub fn begin(&self, engine: &str, sizes: BlockSizes, topic: Bytes) {
        let mut state = self.state.lock();
        (state.engine, state.sizes, state.cleared) = (engine.into(), sizes, false);
        if !topic.is_empty() {
            state.topic = topic;
        }
        // Arrays are the one style that all of llm-d's decoders read.
        state.style.arrays |= is_for_llm_d(&state.topic);
        self.reset(&mut state);
    }

    pub fn engine(&self) -> String {
        self.state.lock().engine.clone()
    }

    pub fn topic(&self) -> Bytes {
        self.state.lock().topic.clone()
    }

    /// The payload of a clear that only one subscriber is to hear.
    pub fn clear_payload(&self) -> Bytes {
        format::write_reset(self.state.lock().style, now().as_secs_f64(), 0, &[]).into()
    }

    pub fn clear(&self) {
        self.reset(&mut self.state.lock());
    }

    /// A rank has left. What the node keeps is of no use to routers until the engine is back.
    pub fn leave(&self) {
        self.hide(&mut self.state.lock());
    }

    /// Clears the view, and passes nothing more on.
    pub fn end(&self) {
        let state = &mut *self.state.lock();
        state.ended = true;
        self.hide(state);
    }

    fn hide(&self, state: &mut State) {
        self.change_mirror(state, |mirror| mirror.is_shown = false);
        self.reset(state);
    }

    pub fn hear(&self, news: &News) {
        let state = &mut *self.state.lock();
        let State { engine, view, mirror, ended, .. } = state;
        let events = match news {
            News::Attached(attached, shard) if attached.as_str() == engine && !*ended => {
                return self.change_mirror(state, |mirror| {
                    if mirror.shard != Some(*shard) {
                        *mirror = Mirror::of(Some(*shard), true);
                    }
                    mirror.is_shown = true;
                });
            }
            News::Kept(keeper, shard, blocks)
                if keeper.as_str() == engine && mirror.shard == Some(*shard) =>
            {
                mirror.keep(view, blocks)
            }
            News::Dropped(dropped) => {
                let ours = |shard| mirror.shard == Some(shard);
                let keys = dropped.iter().filter_map(|one| match *one {
                    Dropped::Block(shard, key) => ours(shard).then_some(key),
                    Dropped::All(_) => None,
                });
                let keys: Vec<_> = keys.collect();
                let has_ended =
                    dropped.iter().any(|one| matches!(*one, Dropped::All(shard) if ours(shard)));
                if has_ended { mirror.drop_all() } else { mirror.drop_blocks(keys) }
            }
            _ => return,
        };
        self.append_kept(state, events);
    }

    /// Takes back all that it has said of kept blocks.
    pub fn forget_kept(&self) {
        let state = &mut *self.state.lock();
        let events = state.mirror.drop_all();
        self.append_kept(state, events);
    }

    /// Makes a change after which routers must be told afresh what is kept.
    fn change_mirror(&self, state: &mut State, change: impl FnOnce(&mut Mirror)) {
        let told =
            |mirror: &Mirror| (mirror.is_shown && mirror.view.blocks() > 0).then_some(mirror.shard);
        let before = told(&state.mirror);
        change(&mut state.mirror);
        if told(&state.mirror) != before {
            self.append_snapshot(state);
        }
    }

    fn append_kept(&self, state: &mut State, Events { count, bytes }: Events) {
        if count > 0 && state.mirror.is_shown {
            let payload =
                format::write_batch(state.style, now().as_secs_f64(), count, bytes.as_slice());
            self.append(state, payload.into());
        }
    }

    /// Batches are missing for good, and any of them may have removed a block.
    pub fn lose(&self, why: &str) {
        let mut state = self.state.lock();
        if self.count(|counts| &mut counts.gaps_cleared, 1) {
            tracing::warn!(
                engine = state.engine,
                "KV events were lost, so the view is cleared: {why}"
            );
        }
        self.reset(&mut state);
    }

    pub fn reject(&self, why: &Malformed) {
        if self.count(|counts| &mut counts.malformed_batches, 1) {
            tracing::error!(engine = self.engine(), "a batch of KV events is dropped: {why}");
        }
    }

    /// Passes an engine's batch on. Without a topic, it gets the latest.
    pub fn publish(&self, topic: Option<&[u8]>, payload: &[u8]) {
        let mut state = self.state.lock();
        if state.ended {
            return;
        }
        if let Some(topic) = topic.filter(|topic| **topic != *state.topic) {
            state.topic = Bytes::copy_from_slice(topic);
            // Those who subscribe to this topic alone have not heard the clear.
            if std::mem::take(&mut state.cleared) {
                self.reset(&mut state);
            }
        }
        let kept = match self.apply(&mut state, payload) {
            Ok(kept) => kept,
            Err(why) => {
                self.reset(&mut state);
                drop(state);
                return self.reject(&why);
            }
        };
        state.cleared = false;
        self.counts.lock().batches += 1;
        // A copy, so that the log does not pin the buffers that it was read into.
        self.append(&mut state, Bytes::copy_from_slice(payload));
        self.append_kept(&mut state, kept);
    }

    /// Returns what routers must be told of kept blocks afterwards.
    fn apply(&self, state: &mut State, payload: &[u8]) -> Result<Events, Malformed> {
        let (events, dp_rank) = format::read_batch(payload)?;
        state.style.dp_rank = dp_rank;
        let (mut awaited, mut has_cleared) = (Vec::new(), false);
        for raw in events {
            match Event::read(raw)? {
                Event::Stored(event) => {
                    self.store(state, &event);
                    awaited.extend(state.mirror.awaited_in(&event));
                }
                Event::Removed(event) => state.view.remove(&event),
                Event::Cleared => (state.view, has_cleared) = (View::default(), true),
                Event::Unknown => continue,
            }
            state.style.arrays = format::is_array(raw);
        }
        let announced = state.mirror.announce(&state.view, &awaited);
        // Routers take an engine's clear for one of all tiers.
        Ok(if has_cleared { state.mirror.snapshot() } else { announced })
    }

    fn store(&self, State { engine, sizes, view, .. }: &mut State, event: &Blocks) {
        if !sizes.agree_with(event) && self.count(|counts| &mut counts.block_size_mismatches, 1) {
            tracing::error!(
                engine,
                "KV events have the block size {}, but the engine's layout gives {}; they are \
                 passed on, and a router that expects {1} will drop them. Make the engine's \
                 events use block_tokens * dcp_size",
                event.block_size.unwrap_or_default(),
                sizes.advertised,
            );
        }
        let blocks = event.hashes.len() as u64;
        if !view.store(event) && self.count(|counts| &mut counts.untracked_blocks, blocks) {
            let most = limits::VIEW_BYTES >> 20;
            tracing::warn!(engine, "snapshots leave out new blocks: the view has its {most} MiB");
        }
    }

    /// Adds to a count. True at first and whenever it has doubled, which is when to log.
    fn count(&self, which: impl Fn(&mut Counts) -> &mut u64, more: u64) -> bool {
        let mut counts = self.counts.lock();
        let count = which(&mut counts);
        *count += more;
        (*count - more).leading_zeros() != count.leading_zeros()
    }

    fn reset(&self, state: &mut State) {
        state.view = View::default();
        if !std::mem::replace(&mut state.cleared, true) {
            self.counts.lock().clears += 1;
            self.append_snapshot(state);
        }
    }

    fn append_snapshot(&self, state: &mut State) {
        state.snapshot = None;
        let payload = state.snapshot().payload;
        self.append(state, payload);
    }

    fn append(&self, state: &mut State, payload: Bytes) {
        state.head += 1;
        state.snapshot = None;
        let batch = state.batch(payload, false);
        state.log_bytes += batch.bytes();
        state.log.push_back(batch);
        while state.log.len() > limits::LOG_BATCHES
            || (state.log_bytes > limits::LOG_BYTES && state.log.len() > 1)
        {
            state.log_bytes -= state.log.pop_front().map_or(0, |batch| batch.bytes());
            state.trimmed = true;
        }
        let mut counts = self.counts.lock();
        (counts.sequence, counts.stored_blocks) = (state.head, state.view.blocks() as u64);
        self.published.send_replace(());
    }

    /// Reads from a sequence on or, given none, from a snapshot on.
    pub fn cursor(self: &Arc<Self>, from: Option<u64>) -> Cursor {
        self.counts.lock().subscribers += 1;
        Cursor { feed: self.clone(), next: from, published: self.published.subscribe() }
    }

    fn read(&self, from: Option<u64>) -> Vec<Batch> {
        let mut state = self.state.lock();
        let oldest = state.head + 1 - state.log.len() as u64;
        let Some(from) =
            from.filter(|&at| at <= state.head + 1 && (at >= oldest || !state.trimmed))
        else {
            self.counts.lock().snapshots += 1;
            return vec![state.snapshot()];
        };
        let mut bytes = 0;
        let fits = |batch: &&Batch| {
            bytes += batch.bytes();
            bytes - batch.bytes() < READ_BYTES
        };
        state.log.range(from.saturating_sub(oldest) as usize..).take_while(fits).cloned().collect()
    }
}

impl State {
    fn batch(&self, payload: Bytes, snapshot: bool) -> Batch {
        let (topic, block_size) = (self.topic.clone(), self.sizes.advertised);
        Batch { sequence: self.head, topic, payload, block_size, snapshot }
    }

    /// One batch, numbered as the latest, so that it fits any subscriber's place in the sequence.
    fn snapshot(&mut self) -> Batch {
        let snapshot = self.snapshot.take().unwrap_or_else(|| {
            let ((count, mut events), kept) = (self.view.snapshot(), self.mirror.snapshot());
            events.extend_from_slice(kept.bytes.as_slice());
            let payload =
                format::write_reset(self.style, now().as_secs_f64(), count + kept.count, &events);
            self.batch(payload.into(), true)
        });
        self.snapshot.insert(snapshot).clone()
    }
}

pub struct Cursor {
    feed: Arc<Feed>,
    next: Option<u64>,
    published: watch::Receiver<()>,
}

impl Cursor {
    /// The next few batches, or none if it has had them all.
    pub fn read(&mut self) -> Vec<Batch> {
        let batches = self.feed.read(self.next);
        self.next = batches.last().map(|batch| batch.sequence + 1).or(self.next);
        batches
    }

    /// Waits for the next few batches. Cancelling it loses none.
    pub async fn wait(&mut self) -> Vec<Batch> {
        loop {
            let batches = self.read();
            if !batches.is_empty() {
                return batches;
            }
            // The sender lives in the feed that this holds.
            self.published.changed().await.ok();
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.feed.counts.lock().subscribers -= 1;
    }
}

pub(super) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
