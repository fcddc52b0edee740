//! What the model assumes. Times are in seconds, and rates in bytes a second.

use rand::{RngExt, rngs::StdRng};

pub const GB: f64 = 1e9;

#[derive(Clone, Copy)]
pub struct Hardware {
    /// The link serves reads in order, at this rate.
    pub link_rate: f64,
    /// A read's round trip, and the NIXL thread's pause before it sees the end.
    pub read_delay: f64,
    /// One way for a control message, with the wake-ups at both ends.
    pub control_delay: f64,
    /// The engine keeps its GPU for this long on average, a quarter more or less. Zero is idle.
    pub slice: f64,
    /// From the end of the engine's slice to the sidecar's first copy. The way back takes as long.
    pub switch: f64,
    pub copy_rate: f64,
    /// DMA, which needs no turn: within the GPU, and to or from the host.
    pub dma_rate: f64,
    pub pcie_rate: f64,
    /// From driver 590 on, long pages go by DMA within the GPU too.
    pub has_dma_within: bool,
    /// What each run of a copy adds on the GPU.
    pub gpu_per_run: f64,
    /// The host's time to plan and enqueue a copy: for the copy, and for each of its runs.
    pub launch: f64,
    pub host_per_run: f64,
}

impl Hardware {
    /// Round figures for an H100 that is decoding, and a 400 Gb/s NIC.
    pub const BUSY: Self = Self {
        link_rate: 50.0 * GB,
        read_delay: 100e-6,
        control_delay: 50e-6,
        slice: 2e-3,
        switch: 50e-6,
        copy_rate: 1000.0 * GB,
        dma_rate: 90.0 * GB,
        pcie_rate: 50.0 * GB,
        has_dma_within: true,
        gpu_per_run: 2e-9,
        launch: 10e-6,
        host_per_run: 30e-9,
    };
}

/// A GPU that the engine and the sidecar have in turns. The sidecar's turn runs the copies that were
/// enqueued before it began, and they are all seen to end when the last of them does.
pub struct Gpu<T> {
    queued: Vec<(T, f64)>,
    /// The end of one of the engine's slices.
    boundary: f64,
    /// Whether a turn is coming or running.
    is_active: bool,
    /// When its DMA engine has done all that it was given.
    dma_free: f64,
    /// The time that the engine has lost to the sidecar, and in how many turns.
    pub lost: f64,
    pub turns: u64,
}

impl<T> Gpu<T> {
    pub fn new(hardware: &Hardware, chance: &mut StdRng) -> Self {
        let boundary = hardware.slice * chance.random::<f64>();
        Self { queued: Vec::new(), boundary, is_active: false, dma_free: 0.0, lost: 0.0, turns: 0 }
    }

    /// Queues a copy that takes this long.
    pub fn enqueue(&mut self, copy: T, time: f64) {
        self.queued.push((copy, time));
    }

    /// Queues a DMA that takes this long, and returns when it ends.
    pub fn dma(&mut self, now: f64, time: f64) -> f64 {
        self.dma_free = self.dma_free.max(now) + time;
        self.dma_free
    }

    /// When the sidecar's next turn begins, if one is needed and none is under way.
    pub fn next_turn(&mut self, hardware: &Hardware, chance: &mut StdRng, now: f64) -> Option<f64> {
        if self.is_active || self.queued.is_empty() {
            return None;
        }
        self.is_active = true;
        if hardware.slice == 0.0 {
            return Some(now);
        }
        while self.boundary <= now {
            self.boundary += hardware.slice * chance.random_range(0.75..1.25);
        }
        Some(self.boundary + hardware.switch)
    }

    /// Returns the turn's copies, and how long they take together.
    pub fn begin_turn(&mut self, hardware: &Hardware) -> (Vec<T>, f64) {
        let time = self.queued.iter().map(|(_, time)| time).sum();
        self.lost += time + 2.0 * hardware.switch;
        self.turns += 1;
        (self.queued.drain(..).map(|(copy, _)| copy).collect(), time)
    }

    pub fn end_turn(&mut self, now: f64) {
        self.is_active = false;
        self.boundary = now;
    }
}
