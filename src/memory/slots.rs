//! The sidecar's own staging memory, cut into slots.
//!
//! A slot returns to its pool by being dropped, and a read in flight keeps it out. Send and receive
//! slots are separate, so two sidecars that load from each other cannot deadlock. A holder waits
//! for its peer only through [`SlotPool::wait_for_peer`], so that stuck peers cannot keep all the slots.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    future::{pending, poll_fn},
    ops::Range,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::{
    Device, Holder, Mapping, Memory,
    silence::{SILENCE, Silences},
};
use crate::{
    handoff::{Failure, Ledger, Reason, SidecarId, SlotId},
    layout::Run,
};

/// At 400 Gb/s a slot of this size is read in 80 microseconds, which keeps the control messages
/// near 12,000 chunks a second. Larger slots would only coarsen the pipeline.
const LARGEST_SLOT: u64 = 4 << 20;
const SMALLEST_SLOT: u64 = 64 << 10;
/// Small stagings get smaller slots rather than fewer, so that several peers can share them.
const SLOTS_WANTED: u64 = 64;

/// What one peer uses where the CPU moves the bytes. RDMA's registration faults in all of them.
const TOUCHED_SLOTS: u32 = 10;

/// How often one who waits for a slot looks for silent peers. It adds to [`SILENCE`].
const REVIEW: Duration = Duration::from_millis(25);

/// One device's slots.
pub struct Staging {
    pub send: Arc<SlotPool>,
    pub receive: Arc<SlotPool>,
}

impl Staging {
    /// The least staging that works.
    pub const MIN_BYTES: u64 = 16 * SMALLEST_SLOT;
    /// One peer's part of a GPU's is 144 MiB each way, which is 3 ms at 400 Gb/s. That covers a copy's
    /// wait for a busy GPU.
    pub const DEFAULT_SIZE: &str = "384MiB";

    /// Slots for pools on `device`. `is_used` says whether host loads will usually pass through them.
    pub fn allocate(device: &Device, bytes: u64, is_used: bool) -> Result<Self, String> {
        match device {
            Device::Host => Mapping::private(bytes)
                .inspect(|mapping| {
                    if is_used {
                        Self::touch(mapping, bytes)
                    }
                })
                .map(|mapping| Self::over(Memory::host(vec![mapping])))
                .map_err(|e| {
                    format!("cannot allocate {bytes} bytes of staging ({e}); lower --staging-size")
                }),
            Device::Gpu(uuid) => Memory::on_gpu(uuid, bytes).map(Self::over),
        }
    }

    /// Faults in the slots that are handed out first, so that the first load does not.
    fn touch(mapping: &Mapping, bytes: u64) {
        let (slot_bytes, half) = Self::cut(bytes);
        let touched = u64::from(half.min(TOUCHED_SLOTS)) * slot_bytes;
        for start in [0, u64::from(half) * slot_bytes] {
            mapping.populate(start..start + touched).ok();
        }
    }

    /// Host slots that `gpu` can reach. Pinned memory is dear, so no more than fills out the slots.
    pub fn pin(gpu: &str, bytes: u64) -> Result<Self, String> {
        Memory::pinned(gpu, bytes.min(SLOTS_WANTED * LARGEST_SLOT)).map(Self::over)
    }

    /// The size of the slots of a staging, and how many it has for each direction.
    pub fn cut(bytes: u64) -> (u64, u32) {
        let slot_bytes = 1 << (bytes / SLOTS_WANTED).clamp(SMALLEST_SLOT, LARGEST_SLOT).ilog2();
        (slot_bytes, (bytes / slot_bytes / 2) as u32)
    }

    /// Cuts the first region of `memory` into slots.
    fn over(memory: Memory) -> Self {
        let (slot_bytes, half) = Self::cut(memory.spans[0].bytes);
        let memory = Arc::new(memory);
        let pool = |slots: Range<u32>| {
            let ids = slots.clone().map(SlotId);
            let on_host = *memory.device() == Device::Host;
            let ledger = if on_host { Ledger::new(ids) } else { Ledger::for_gpu(ids) };
            let silences = Silences::new(Instant::now());
            let state = Mutex::new(State { ledger, queues: BTreeMap::new(), silences, count: 0 });
            Arc::new(SlotPool { memory: memory.clone(), slot_bytes, slots, state })
        };
        Self { send: pool(0..half), receive: pool(half..2 * half) }
    }

    /// Send slots come first, so send slot `n` starts `n` slots into it.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.send.memory
    }

    /// Slots in use, and slots quarantined.
    pub fn counts(&self) -> (usize, usize) {
        [&self.send, &self.receive].into_iter().fold((0, 0), |(used, quarantined), pool| {
            let state = pool.state.lock();
            (used + state.ledger.in_use(), quarantined + state.ledger.quarantined())
        })
    }
}

struct State {
    ledger: Ledger,
    queues: BTreeMap<SidecarId, Queue>,
    silences: Silences,
    /// Numbers the turns and the waits.
    count: u64,
}

/// Those who wait for a slot on one peer's account.
#[derive(Default)]
struct Queue {
    waiters: VecDeque<oneshot::Sender<Slot>>,
    /// Of peers that hold equally many, the one with the lowest is served first.
    turn: u64,
    /// When it last had a silent peer's slots reclaimed, which take a moment to come back.
    reclaimed: Option<Instant>,
}

impl State {
    fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    /// If `peer` waits and has no slot at all, ends a silent peer's fetches. Returns whether it has.
    fn make_room(&mut self, peer: SidecarId, stall: Duration) -> bool {
        let now = Instant::now();
        let Some(queue) = self.queues.get_mut(&peer) else { return false };
        if self.ledger.held_by(peer) > 0 || queue.reclaimed.is_some_and(|at| now < at + SILENCE) {
            return false;
        }
        let Some(silent) = self.silences.reclaim(now, stall) else { return false };
        queue.reclaimed = Some(now);
        // Its fetches that have yet to get a slot would only take those that it gives up.
        self.queues.remove(&silent);
        true
    }
}

pub struct SlotPool {
    memory: Arc<Memory>,
    slot_bytes: u64,
    slots: Range<u32>,
    state: Mutex<State>,
}

impl SlotPool {
    pub fn slot_bytes(&self) -> u64 {
        self.slot_bytes
    }

    pub fn slots(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Where its slots lie in the staging's memory.
    pub fn bytes(&self) -> Range<u64> {
        u64::from(self.slots.start) * self.slot_bytes..u64::from(self.slots.end) * self.slot_bytes
    }

    /// The most that one peer can hold.
    pub fn share(&self) -> usize {
        self.state.lock().ledger.share()
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().ledger.in_use() == 0
    }

    /// Waits for a slot, in order of arrival for each peer. Gives up after `stall` if quarantine leaves
    /// none that could come back.
    pub async fn take(self: &Arc<Self>, peer: SidecarId, stall: Duration) -> Result<Slot, Failure> {
        let (sender, receiver) = oneshot::channel();
        self.update(|state| {
            let turn = state.next_number();
            let queue = state.queues.entry(peer).or_insert(Queue { turn, ..Queue::default() });
            // Abandoned waits pile up while a peer is stuck. Sweep them before the queue grows.
            if queue.waiters.len() == queue.waiters.capacity() {
                queue.waiters.retain(|waiter| !waiter.is_closed());
            }
            queue.waiters.push_back(sender);
        });
        let mut served = pin!(async {
            let mut receiver = pin!(receiver);
            loop {
                if let Ok(slot) = timeout(REVIEW, &mut receiver).await {
                    return slot.map_err(|_| reclaimed());
                }
                if self.state.lock().make_room(peer, stall) {
                    tracing::warn!("no slot was free, so a silent peer's were reclaimed");
                }
            }
        });
        loop {
            match timeout(stall, &mut served).await {
                Ok(result) => return result,
                Err(_) if self.state.lock().ledger.can_serve(peer) => {}
                Err(_) => {
                    return Err(Reason::Stalled.because(
                        "every slot that this peer may use is quarantined: its earlier transfers \
                         have not ended",
                    ));
                }
            }
        }
    }

    /// Waits for something that only `peer` can bring about, while holding a slot on its account. Each
    /// time that `event` is woken counts as a sign of life. After a failure, let go of the slot.
    pub async fn wait_for_peer<T>(
        &self,
        peer: SidecarId,
        event: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let mut event = pin!(event);
        let mut wait = Wait { pool: self, number: None };
        poll_fn(|cx| {
            if let Poll::Ready(output) = event.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            let mut state = self.state.lock();
            let is_first = wait.number.is_none();
            let number = *wait.number.get_or_insert_with(|| state.next_number());
            let goes_on = state.silences.wait(Instant::now(), number, peer, cx.waker().clone());
            if is_first || goes_on { Poll::Pending } else { Poll::Ready(Err(reclaimed())) }
        })
        .await
    }

    /// The same for a wait that is ended by dropping it, so it resolves only to the failure.
    pub async fn reclaimed(self: Arc<Self>, peer: SidecarId) -> Failure {
        let Err(failure) = self.wait_for_peer(peer, pending::<Infallible>()).await;
        failure
    }

    /// Changes the state, then serves waiters, those of the peer with the fewest slots first.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut served = Vec::new();
        {
            let mut guard = self.state.lock();
            change(&mut guard);
            let State { ledger, queues, count, .. } = &mut *guard;
            while let Some((&peer, queue)) =
                queues.iter_mut().min_by_key(|(peer, queue)| (ledger.held_by(**peer), queue.turn))
            {
                while queue.waiters.front().is_some_and(oneshot::Sender::is_closed) {
                    queue.waiters.pop_front();
                }
                if queue.waiters.is_empty() {
                    queues.remove(&peer);
                    continue;
                }
                let Some(id) = ledger.take(peer) else { break };
                *count += 1;
                queue.turn = *count;
                served.extend(queue.waiters.pop_front().map(|waiter| (waiter, id, peer)));
            }
        }
        // Outside the lock: a waiter that has just left drops its slot here.
        for (waiter, id, peer) in served {
            waiter.send(Slot { pool: self.clone(), id, peer }).ok();
        }
    }
}

fn reclaimed() -> Failure {
    Reason::Stalled.because(
        "the peer was silent while another found no slot free, so its slots were reclaimed; if it \
         was only slow, raise --staging-size",
    )
}

/// Ends a wait for a peer when its future is dropped.
struct Wait<'a> {
    pool: &'a SlotPool,
    number: Option<u64>,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.pool.state.lock().silences.end_wait(number);
        }
    }
}

pub struct Slot {
    pool: Arc<SlotPool>,
    id: SlotId,
    peer: SidecarId,
}

impl Slot {
    pub fn id(&self) -> SlotId {
        self.id
    }

    pub fn capacity(&self) -> u64 {
        self.pool.slot_bytes
    }

    /// The slot's first `bytes` bytes.
    pub fn run(&self, bytes: u64) -> Result<Run, Failure> {
        let capacity = self.capacity();
        if !(1..=capacity).contains(&bytes) {
            let message = format!("a chunk of {bytes} bytes does not fit a slot of {capacity}");
            return Err(Reason::TransportError.because(message));
        }
        Ok(Run::contiguous(0, u64::from(self.id.0) * capacity, bytes))
    }

    /// As [`SlotPool::wait_for_peer`], for the peer that this slot was taken for.
    pub async fn wait_for_peer<T>(&self, event: impl Future<Output = T>) -> Result<T, Failure> {
        self.pool.wait_for_peer(self.peer, event).await
    }

    /// Keeps the slot from being handed out again until the result is dropped too.
    pub fn begin_read(&self) -> Reading {
        self.pool.state.lock().ledger.begin_read(self.id);
        Reading { pool: self.pool.clone(), id: self.id }
    }
}

impl Holder for Slot {
    fn memory(&self) -> &Memory {
        &self.pool.memory
    }

    fn is_transient(&self) -> bool {
        true
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.update(|state| {
            state.ledger.give_back(self.id);
            state.silences.returned(Instant::now(), self.peer);
        });
    }
}

/// A read into a slot that may still land. Drop it only once it cannot.
pub struct Reading {
    pool: Arc<SlotPool>,
    id: SlotId,
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.pool.update(|state| state.ledger.end_read(self.id));
    }
}
