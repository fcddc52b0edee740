//! Chooses the transport for one stream. The choice is made, and logged, once for each peer.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use prost::Message;

use super::{
    Mode, Node,
    peers::Peer,
    session::{Session, Supply},
    stations::Station,
};
use crate::{
    handoff::{Failure, Reason, SidecarId},
    memory::Device,
    transport::{
        DataThreads, Fabric, Route, Transport,
        local::Local,
        nixl::{Inboxes, Pulled, Pushed, Remote},
        relay::Relay,
        tcp::{Connection, Connections, Dial, Side, Tcp},
    },
    wire::{self, pb},
};

/// Pairs of one device here and one there. Two nodes of 16 GPUs have 289.
const MAX_CHOICES: usize = 1024;

/// The data paths to one run of one peer.
pub struct Paths {
    pub sidecar: SidecarId,
    connections: Arc<Connections>,
    choices: tokio::sync::Mutex<HashMap<(Device, Device), Choice>>,
}

#[derive(Clone)]
pub(super) enum Choice {
    Tcp,
    Pull(Arc<Remote>),
    /// With the size of the producer's slots.
    Push(Arc<Inboxes>, u64),
}

impl Choice {
    pub fn route(&self) -> Route {
        match self {
            Self::Tcp => Route { transport: "tcp", fabric: Fabric::Tcp },
            Self::Pull(remote) => Route { transport: "nixl", fabric: remote.fabric() },
            Self::Push(..) => Route { transport: "nixl", fabric: Fabric::Tcp },
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self, Self::Pull(remote) if remote.has_failed())
    }
}

impl Paths {
    fn new(sidecar: SidecarId, peer: &Peer, threads: &DataThreads) -> Self {
        let (dialler, address) = (peer.dialler.clone(), peer.address.clone());
        let dial: Dial = Box::new(move || {
            let (dialler, address) = (dialler.clone(), address.clone());
            Box::pin(async move {
                // The session has just been answered, so the peer was there.
                let lost = |failure: Failure| match failure.reason {
                    Reason::PeerUnreachable => Reason::PeerLost.because(failure.message),
                    _ => failure,
                };
                let socket = dialler.dial(&address).await.map_err(lost)?;
                Connection::dialled(socket, dialler.tls.as_deref(), &address, dialler.stall)
                    .await
                    .map_err(lost)
            })
        });
        let connections = Arc::new(Connections::new(threads, dial));
        Self { sidecar, connections, choices: Default::default() }
    }
}

/// One producer rank, and what is wanted of it.
pub struct Origin<'a> {
    pub session: &'a Arc<Session>,
    pub opened: &'a pb::Opened,
    pub source: u32,
    pub device: Device,
    pub share: Bytes,
}

impl Node {
    pub(super) async fn transport(
        &self,
        station: &Station,
        Origin { session, opened, source, device, share }: Origin<'_>,
    ) -> Result<Box<dyn Transport>, Failure> {
        let (sidecar, threads) = (SidecarId(opened.sidecar), self.threads.clone());
        if sidecar == self.id {
            let grant = self.producer.grant(&opened.session)?;
            let (lease, source) = grant.stream(source, &share)?;
            return Ok(match station.slots_from(&lease.rank.station) {
                Some(slots) => Box::new(Relay { source, slots, sidecar, threads }),
                None => Box::new(Local { source, device, threads }),
            });
        }
        let peer = &session.peer;
        let paths = peer.paths(sidecar, || Paths::new(sidecar, peer, &threads));
        let supply = Box::new(Supply { session: session.clone(), source, share });
        let on_host = station.device == Device::Host && device == Device::Host;
        let pair = (station.device.clone(), device);
        let mut choices = paths.choices.lock().await;
        let choice = match choices.get(&pair).filter(|known| !known.has_failed()).cloned() {
            Some(choice) => choice,
            None => {
                if choices.remove(&pair).is_none() && choices.len() >= MAX_CHOICES {
                    choices.clear();
                }
                let choice = self.choose(peer, opened, station, &pair.1).await?;
                choices.entry(pair).or_insert(choice).clone()
            }
        };
        let (producer, device, queueing) = (sidecar, station.device.clone(), Default::default());
        Ok(match choice {
            Choice::Pull(remote) => {
                let (stager, slots) = (supply, station.staging.receive.clone());
                Box::new(Pulled { remote, stager, producer, device, slots, threads, queueing })
            }
            Choice::Push(inboxes, producers_slot_bytes) => Box::new(Pushed {
                inboxes,
                pusher: supply,
                producer,
                producers_slot_bytes,
                on_host,
                threads,
                queueing,
            }),
            Choice::Tcp => {
                let secret = opened.session.clone();
                let ask = Box::new(move |range| {
                    let fetch = pb::Fetch { session: secret.clone(), ..supply.fetch(range) };
                    (fetch.encode_to_vec().into(), wire::data_header(&fetch))
                });
                let side = Side { device, slots: station.bounce.receive.clone(), peer: producer };
                Box::new(Tcp::new(paths.connections.clone(), ask, side, threads))
            }
        })
    }

    pub(super) async fn choose(
        &self,
        peer: &Peer,
        opened: &pb::Opened,
        station: &Station,
        theirs: &Device,
    ) -> Result<Choice, Failure> {
        let (mode, address) = (self.settings.mode, &peer.address);
        let tcp = mode.allows_tcp() && opened.tcp;
        // Our own TCP streams are faster than NIXL's, so NIXL over TCP is the last resort.
        let needs_fast = tcp || mode == Mode::Rdma || opened.rdma_only;
        let why_not = match &station.agent {
            Err(why) => format!("NIXL is not in use here ({why})"),
            Ok(_) if !opened.nixl => "the producer's sidecar does not use NIXL".into(),
            Ok(agent) if needs_fast && !agent.fabrics().any(|fabric| fabric.is_fast()) => {
                "UCX has nothing faster than TCP here, and no RDMA".into()
            }
            Ok(agent) => {
                let request =
                    pb::SlotsRequest { version: wire::PEER_VERSION, device: theirs.to_string() };
                let slots = wire::slots(peer.call(async |mut c| c.slots(request).await).await?)?;
                match agent.connect(slots).await {
                    Err(failure) => failure.message,
                    Ok(remote) if needs_fast && !remote.fabric().is_fast() => format!(
                        "no RDMA path reaches it, so NIXL's fabric would be {}",
                        remote.fabric().as_str()
                    ),
                    Ok(remote) => {
                        let fabric = remote.fabric().as_str();
                        tracing::info!(peer = %address, transport = "nixl", fabric, "chose a transport");
                        return Ok(match remote.fabric() {
                            Fabric::Tcp => {
                                Choice::Push(Arc::new(agent.inboxes()), remote.slots().slot_bytes)
                            }
                            _ => Choice::Pull(Arc::new(remote)),
                        });
                    }
                }
            }
        };
        if tcp {
            tracing::info!(peer = %address, transport = "tcp", fabric = "tcp", "chose a transport: {why_not}");
            return Ok(Choice::Tcp);
        }
        let theirs = match (opened.rdma_only, opened.nixl, opened.tcp) {
            (true, ..) => "only rdma",
            (_, true, true) => "nixl and tcp",
            (_, true, false) => "only nixl",
            (_, false, _) => "only tcp",
        };
        Err(Reason::TransportError.because(format!(
            "no transport suits both this sidecar (--transport {mode}) and the one at {address} \
             (which serves {theirs}): {why_not}; mend the fabric, or use --transport auto on both"
        )))
    }
}
