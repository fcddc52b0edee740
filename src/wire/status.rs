//! The parts of a sidecar's status that describe its transports and peers.

use super::pb::{
    self,
    sidecar_status::{Path, Peer},
};
use crate::{session::consumer::PeerView, transport::Description};

impl From<Description> for pb::SidecarStatus {
    fn from(Description { mode, nixl }: Description) -> Self {
        let nixl = nixl.map_or_else(|why| why.to_string(), |_| "available".into());
        Self { transport: mode.to_string(), nixl, ..Self::default() }
    }
}

impl From<PeerView> for Peer {
    fn from(peer: PeerView) -> Self {
        let paths = peer.paths.iter().map(|path| Path {
            address: path.address.to_string(),
            transport: path.transport.into(),
            state: if path.is_up { "up" } else { "down" }.into(),
            bytes: path.bytes,
        });
        Self { address: peer.address.to_string(), paths: paths.collect() }
    }
}
