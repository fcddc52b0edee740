//! How the whole process uses its GPUs.

use std::{sync::OnceLock, time::Duration};

/// What copies long runs. The kernel always copies short ones, and only DMA ever leaves a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Copier {
    /// DMA, except from pool to pool, and before driver 590 for any copy within one GPU
    Auto,
    /// DMA, which takes no time from the engine's kernels
    Dma,
    /// The copy kernel
    Kernel,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub copier: Copier,
    pub stall: Duration,
}

static OPTIONS: OnceLock<Options> = OnceLock::new();

/// Sets the options of the whole process, as the driver is. Call it before any GPU is used.
pub fn configure(options: Options) {
    OPTIONS.get_or_init(|| options);
}

pub(in crate::memory) fn options() -> Options {
    *OPTIONS.get_or_init(|| Options { copier: Copier::Auto, stall: Duration::from_secs(5) })
}
