//! GPU pools and slots, and executing a plan on them. The driver is loaded at run time.
//!
//! A GPU is given only addresses that it can reach: its own memory, pinned host slots, and the
//! slots of a GPU to which it has peer access. Everything else passes through a slot. A kernel moves
//! pages only within its own GPU, since it keeps the engine waiting for as long as it runs.

mod backing;
mod buffer;
mod context;
mod driver;
mod execute;
mod exported;
pub mod extent;
mod gpu;
mod import;
mod kernels;
mod lane;
mod lent;
mod library;
mod mps;
mod numa;
mod nvml;
mod options;
mod place;
mod queue;
mod stream;
pub mod tiles;
mod vmm;

pub use backing::Lent;
pub(super) use execute::{check_and_copy, copy, copy_and_sum, crosses_directly, zero};
pub use exported::Exported;
pub use import::{ChunkSource, Import, ImportError, Region, VmmImport};
pub use lent::MapError;
pub use library::has_driver;
pub use numa::{NearGpu, Numa};
pub use nvml::{has_nvlink, nvlink_domain};
pub(super) use options::options;
pub use options::{Copier, Options, configure};
pub use place::{Place, places};
pub use vmm::{Chunk, SharedHandle};
