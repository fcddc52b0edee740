//! What a sidecar is told at start.

use std::time::Duration;

use crate::{
    handoff::{Address, Timing},
    session::{Checksums, Timeouts},
    transport::{self, Dialler},
};

#[derive(Clone, Debug)]
pub struct Settings {
    /// What tickets name.
    pub advertise: Address,
    /// Further addresses, which peers are told when they connect.
    pub also_advertise: Vec<Address>,
    pub lease: Timing,
    /// How long a lookup waits for a source.
    pub lookup_timeout: Duration,
    /// A load or a fetch that takes this long is logged.
    pub slow_load: Duration,
    /// The size of the node's cache. Zero keeps nothing.
    pub cache_bytes: u64,
    /// The sidecars that every lookup asks. A name stands for all its addresses.
    pub reuse_from: Vec<Address>,
    /// How long a drain has to hand the cache on.
    pub drain_timeout: Duration,
    pub checksums: Checksums,
    pub dialler: Dialler,
    pub transports: transport::Settings,
}

impl Settings {
    pub fn stall(&self) -> Duration {
        self.dialler.stall
    }

    pub fn timeouts(&self) -> Timeouts {
        Timeouts::new(self.stall())
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        [&self.advertise].into_iter().chain(&self.also_advertise)
    }

    /// Whether the operator has asked for reuse between engines that are not partners.
    pub fn shares_widely(&self) -> bool {
        self.cache_bytes > 0 || !self.reuse_from.is_empty()
    }

    pub fn is_own(&self, address: &Address) -> bool {
        self.addresses().any(|own| own == address)
    }
}
