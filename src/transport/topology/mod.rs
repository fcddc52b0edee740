//! Which NICs each GPU uses: the nearest on the PCI tree, unless the operator says otherwise.

mod choice;
mod rule;
mod sysfs;
#[cfg(test)]
mod tests;

pub use choice::{Assignment, Distance};
pub use rule::{NicRule, UnknownNic};
pub use sysfs::{Nic, PciDevice, Topology, shows_gpu};
