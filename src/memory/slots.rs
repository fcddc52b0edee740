//! The sidecar's own staging memory, cut into slots.
//!
//! A slot returns to its pool by being dropped, and a read in flight keeps it out. Send and receive
//! slots are separate, so two sidecars that load from each other cannot deadlock. A holder waits
//! for its peer only through [`SlotPool::wait_for_peer`], so that stuck peers cannot keep all the slots.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    iter,
    ops::Range,
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::{Device, Holder, Mapping, Memory, silence::Silences};
use crate::{
    handoff::{Failure, Ledger, Reason, SidecarId, SlotId, Waiters},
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

/// How often one who waits for a slot looks for silent peers. It adds to their silence.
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
    /// Pinned memory is dear, so a GPU has no more than fills out the slots.
    pub const MOST_PINNED: u64 = SLOTS_WANTED * LARGEST_SLOT;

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

    /// Host slots that `gpu` can reach.
    pub fn pin(gpu: &str, bytes: u64) -> Result<Self, String> {
        Memory::pinned(gpu, bytes.min(Self::MOST_PINNED)).map(Self::over)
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
            let state =
                Mutex::new(State { ledger, waiters: Waiters::default(), silences, count: 0 });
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
    /// Each has a number, by which it leaves.
    waiters: Waiters<(u64, oneshot::Sender<Slot>)>,
    silences: Silences,
    count: u64,
}

impl State {
    fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count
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
        let (sender, mut receiver) = oneshot::channel();
        let number = self.update(|state| {
            let number = state.next_number();
            state.waiters.push(peer, (number, sender));
            number
        });
        if let Ok(slot) = receiver.try_recv() {
            return Ok(slot);
        }
        let _leave = OnDrop(|| self.state.lock().waiters.retain(peer, |one| one.0 != number));
        let mut served = pin!(async {
            loop {
                match timeout(REVIEW, &mut receiver).await {
                    Ok(slot) => return slot.map_err(|_| reclaimed()),
                    Err(_) => self.make_room(peer, stall),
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

    /// If `peer` has no slot at all, ends the fetches of a silent one.
    fn make_room(&self, peer: SidecarId, stall: Duration) {
        let mut state = self.state.lock();
        if state.ledger.held_by(peer) == 0
            && let Some(silent) = state.silences.reclaim(Instant::now(), peer, stall)
        {
            // Its fetches that have yet to get a slot would only take those that it gives up.
            state.waiters.retain(silent, |_| false);
            drop(state);
            tracing::warn!("no slot was free, so a silent peer's were reclaimed");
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
        let number = OnceLock::new();
        let _end = OnDrop(|| {
            number.get().into_iter().for_each(|n| self.state.lock().silences.end_wait(*n))
        });
        poll_fn(|cx| {
            if let Poll::Ready(output) = event.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            let mut state = self.state.lock();
            let is_first = number.get().is_none();
            let number = *number.get_or_init(|| state.next_number());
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

    /// Changes the state, then serves the waiters that can have a slot.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let State { ledger, waiters, .. } = &mut *state;
        let served: Vec<_> = iter::from_fn(|| waiters.serve(ledger)).collect();
        // A waiter that has just left drops its slot below, which takes the lock.
        drop(state);
        for ((_, waiter), peer, id) in served {
            waiter.send(Slot { pool: self.clone(), id, peer }).ok();
        }
        result
    }
}

fn reclaimed() -> Failure {
    Reason::Stalled.because(
        "the peer was silent while another found no slot free, so its slots were reclaimed; if it \
         was only slow, raise --staging-size",
    )
}

/// Tidies up after a future, which may be dropped at any moment.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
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
