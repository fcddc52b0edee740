//! What a sidecar is told at start.

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use ipnet::IpNet;

use crate::{
    handoff::{Address, Timing},
    transport::tls::Tls,
};

/// How bytes move between sidecars. A named transport is strict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// NIXL where it has a faster fabric than TCP, else tcp
    Auto,
    /// NIXL, on whatever fabric UCX picks
    Nixl,
    /// NIXL, and never over TCP
    Rdma,
    /// kvferry's own TCP streams; NIXL is not loaded
    Tcp,
}

impl Mode {
    pub fn allows_tcp(self) -> bool {
        matches!(self, Self::Auto | Self::Tcp)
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

/// The addresses that other sidecars may have.
#[derive(Clone, Debug)]
pub struct AllowList(pub Vec<IpNet>);

impl AllowList {
    pub fn allows(&self, address: IpAddr) -> bool {
        // Linux takes the unspecified address to mean this machine, whatever network holds it.
        let address = address.to_canonical();
        !address.is_unspecified() && self.0.iter().any(|net| net.contains(&address))
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub advertise: Address,
    pub mode: Mode,
    pub lease: Timing,
    pub stall: Duration,
    /// For each device.
    pub staging_bytes: u64,
    pub allow: AllowList,
    pub nixl_library: Option<PathBuf>,
    /// Set if peers must prove who they are.
    pub tls: Option<Arc<Tls>>,
}
