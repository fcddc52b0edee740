//! The ways between two GPUs, each with the traits that the sidecar gives its path.

use kvferry::{
    handoff::{Device, Ledger, SlotId},
    memory::Staging,
    session::{Fabric, PathTraits},
    transport::{copy_traits, pull_traits, stream_traits},
};

/// The sidecar's data threads, on a GPU node.
const THREADS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Local,
    Nvlink,
    Rdma,
    /// RDMA with a fixed window of 24 slots, and the consumer's slot taken first.
    FixedWindow,
    RdmaHost,
    Tcp,
}

pub fn gpu() -> Device {
    "GPU-00000000-0000-0000-0000-000000000000".parse().unwrap()
}

impl Route {
    pub fn has_host_slots(self) -> bool {
        matches!(self, Self::RdmaHost | Self::Tcp)
    }

    /// The size of its slots, and how many it has each way.
    fn slots(self) -> (u64, u32) {
        let bytes = parse_size::parse_size(Staging::DEFAULT_SIZE).unwrap();
        Staging::cut(if self.has_host_slots() { bytes.min(Staging::MOST_PINNED) } else { bytes })
    }

    pub fn ledger(self) -> Ledger {
        let slots = (0..self.slots().1).map(SlotId);
        match self.has_host_slots() || self == Self::FixedWindow {
            true => Ledger::new(slots),
            false => Ledger::for_gpu(slots),
        }
    }

    pub fn traits(self) -> PathTraits {
        let (chunk, share) = (self.slots().0, self.ledger().share());
        let pull = |fabric, slots| pull_traits(fabric, [&gpu(), &slots], chunk, share);
        match self {
            Self::Local => copy_traits([&gpu(); 2], chunk, THREADS),
            Self::Nvlink => pull(Fabric::Nvlink, gpu()),
            Self::Rdma => pull(Fabric::Rdma, gpu()),
            Self::FixedWindow => {
                PathTraits { depth: 24..=24, stages_first: false, ..pull(Fabric::Rdma, gpu()) }
            }
            Self::RdmaHost => pull(Fabric::RdmaHost, Device::Host),
            Self::Tcp => stream_traits(chunk, THREADS, false),
        }
    }
}
