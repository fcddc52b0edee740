//! Pools, slots, and executing a plan on them.
//!
//! Addresses stay inside this module, and every run is checked against its region before it is
//! touched. An engine's pages can be reached only through a [`Loan`] that has not been recalled.

mod buffer;
mod checksum;
mod copy;
pub mod cuda;
mod generations;
mod host;
mod loan;
mod regions;
mod room;
mod silence;
mod slots;
mod socket;
mod sparse;
mod staging;
mod stretch;
mod traffic;

pub use checksum::{check_and_copy, copy_and_sum};
pub use copy::{copy, zero};
pub use generations::{Generations, Guard};
pub use host::{Mapping, share_new};
pub use loan::{Loan, Pages, Stream};
pub use regions::{Holder, Memory, Pool};
pub use room::{Room, can_swap, proc_bytes};
pub use slots::{Reading, Slot, SlotPool, Staging};
pub use socket::Frame;
pub use sparse::SparsePool;
pub use staging::DeviceStaging;
pub use traffic::Traffic;

pub use crate::handoff::Device;
