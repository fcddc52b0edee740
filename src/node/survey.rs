//! What `doctor` learns of a peer, by the very steps that a load would take, with no ticket.

use std::time::{Duration, Instant};

use super::{Mode, Node};
use crate::{
    handoff::{Address, Failure, Reason},
    memory::Device,
    transport::Route,
    wire::{self, pb},
};

pub struct Survey {
    pub release: String,
    pub ready: bool,
    pub round_trip: Duration,
    /// What would carry host pages from it.
    pub route: Result<Route, Failure>,
}

impl Node {
    pub fn serve_hello(&self) -> pb::HelloReply {
        pb::HelloReply {
            version: wire::PEER_VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            ready: self.is_ready(),
            sidecar: self.id.0,
            tcp: self.settings.mode.allows_tcp(),
            nixl: self.ucx_interfaces().is_ok(),
            rdma_only: self.settings.mode == Mode::Rdma,
        }
    }

    /// The interfaces of the host's NIXL agent, or why there is none.
    pub fn ucx_interfaces(&self) -> Result<Vec<String>, String> {
        let station = self.stations.get(&Device::Host).ok_or("the host has no staging")?;
        station.agent.as_ref().map(|agent| agent.interfaces().to_vec()).map_err(Clone::clone)
    }

    pub async fn survey(&self, address: &Address) -> Result<Survey, Failure> {
        let visit = self.peers.visit(address)?;
        let hello = || visit.peer.call(async |mut client| client.hello(pb::HelloRequest {}).await);
        // The first call also connects.
        hello().await?;
        let asked = Instant::now();
        let pb::HelloReply { version, release, ready, sidecar, tcp, nixl, rdma_only } =
            hello().await?;
        let round_trip = asked.elapsed();
        if version != wire::PEER_VERSION {
            return Err(Reason::Incompatible.because(format!(
                "it speaks peer protocol {version} and this sidecar {}; upgrade the older one",
                wire::PEER_VERSION
            )));
        }
        let station = self.stations.open(&Device::Host);
        let station = station.map_err(|why| Reason::TransportError.because(why))?;
        let opened = pb::Opened { sidecar, tcp, nixl, rdma_only, ..Default::default() };
        let choice = self.choose(&visit.peer, &opened, &station, &Device::Host).await;
        let route = choice.map(|choice| choice.route());
        Ok(Survey { release: wire::clip(&release, 64).into(), ready, round_trip, route })
    }
}
