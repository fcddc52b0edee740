//! What NIXL has opened that `--peer-allow` and TLS do not guard, in words for the log and `doctor`.

use std::{collections::BTreeSet, net::IpAddr};

use super::ucx_log::devices_on;
use crate::{session::Fabric, transport::settings::Mode};

/// Each message ends in its fix, after a semicolon.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Exposure {
    #[error(
        "NIXL listens on ports of its own at {0}, which --peer-allow and TLS do not guard, and \
         whoever reaches them can read and write every pool; firewall them, or use --transport auto"
    )]
    Ports(String),
    #[error(
        "NIXL reaches no other host, since it has no RDMA and its TCP may use \
         only the interfaces of --listen; to use one, give --listen an address on it, and let \
         UCX_NET_DEVICES and UCX_TLS allow it"
    )]
    NoTcp,
    #[error(
        "NIXL has opened RDMA devices ({0}), which --peer-allow and TLS do not guard, and whoever \
         is on that fabric can read and write every pool; confine the fabric, or use --transport tcp"
    )]
    Rdma(String),
}

impl Exposure {
    /// `listening` has the addresses of the ports that the host's agents have opened.
    pub(super) fn all(
        mode: Mode,
        interfaces: &[String],
        listening: &BTreeSet<IpAddr>,
    ) -> Vec<Self> {
        let mut all = Vec::new();
        let nics = devices_on(Fabric::Rdma, interfaces);
        if !listening.is_empty() {
            let addresses: Vec<_> = listening.iter().map(IpAddr::to_string).collect();
            all.push(Self::Ports(addresses.join(" ")));
        } else if mode == Mode::Nixl && nics.is_empty() {
            all.push(Self::NoTcp);
        }
        all.extend((!nics.is_empty()).then(|| Self::Rdma(nics.join(" "))));
        all
    }
}
