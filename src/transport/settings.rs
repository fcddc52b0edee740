//! What the transports are told at start.

use std::{fmt, path::PathBuf};

use super::topology::NicRule;
use crate::{memory::cuda::Numa, session::Support};

/// How bytes move between sidecars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// NIXL where it has a faster fabric than TCP, else tcp; opens no port of NIXL's
    Auto,
    /// NIXL, also over TCP, for which it opens unguarded ports on the interfaces of --listen
    Nixl,
    /// NIXL, and never over TCP: RDMA, or CUDA IPC or shared memory where those reach the peer
    Rdma,
    /// kvferry's own TCP streams; NIXL is not loaded
    Tcp,
}

impl Mode {
    pub fn allows_tcp(self) -> bool {
        matches!(self, Self::Auto | Self::Tcp)
    }

    /// The mode of a producer that declares this. `rdma_only` says that its NIXL has no TCP.
    pub(super) fn of(support: Support) -> Self {
        match (support.tcp, support.rdma_only) {
            (true, true) => Self::Auto,
            (true, false) => Self::Tcp,
            (false, true) => Self::Rdma,
            (false, false) => Self::Nixl,
        }
    }

    /// Whether it uses the `tcp` transport with such a peer. `nixl` does with `auto`, whose NIXL has
    /// no TCP to meet it on.
    pub(super) fn streams_with(self, peer: Self) -> bool {
        self.allows_tcp() || (self, peer) == (Self::Nixl, Self::Auto)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Nixl => "nixl",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

/// The library under NIXL. Two sidecars need the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NixlBackend {
    /// For InfiniBand, RoCE, shared memory and TCP
    Ucx,
    /// For AWS's EFA
    Libfabric,
}

impl NixlBackend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Libfabric => "libfabric",
        }
    }

    /// NIXL's name for it.
    pub fn plugin(self) -> &'static str {
        match self {
            Self::Ucx => "UCX",
            Self::Libfabric => "LIBFABRIC",
        }
    }
}

impl fmt::Display for NixlBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    /// Whether TLS keeps every fabric but `tcp` within this host.
    pub is_within_host: bool,
    /// For each device.
    pub staging_bytes: u64,
    pub nixl_library: Option<PathBuf>,
    pub nixl_backend: NixlBackend,
    pub gpu_nics: Vec<NicRule>,
    pub numa: Numa,
}
