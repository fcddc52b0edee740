//! Other sidecars, by address. Every connection out is made here, and checked here.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpStream, lookup_host},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{AllowList, Settings, route::Paths};
use crate::{
    handoff::{Address, Failure, Reason, SidecarId, limits},
    transport::tls::{self, Tls},
    wire::{http2::Channel, pb::peer_client::PeerClient},
};

/// How long an unused peer keeps its connections and NIXL endpoints.
const IDLE_PEER: Duration = Duration::from_secs(300);

/// Connects to addresses that tickets name.
#[derive(Clone)]
pub struct Dialler {
    allow: Arc<AllowList>,
    pub tls: Option<Arc<Tls>>,
    pub stall: Duration,
}

impl Dialler {
    /// Connects to the very address that was checked, so a name cannot change in between.
    pub async fn dial(&self, address: &Address) -> Result<TcpStream, Failure> {
        let unreachable = |why: &dyn std::fmt::Display| {
            Reason::PeerUnreachable.because(format!(
                "cannot connect to {address}: {why}; check that the producer's sidecar runs, and \
                 its --advertise"
            ))
        };
        // A little inside the stall timeout, so that the failure gets this name and not that one.
        let limit = self.stall.mul_f32(0.9);
        let connect = async {
            let resolved = lookup_host(address.as_str()).await.map_err(|e| unreachable(&e))?;
            let (allowed, denied): (Vec<_>, Vec<_>) =
                resolved.partition(|a| self.allow.allows(a.ip()));
            if let ([], [first, ..]) = (&allowed[..], &denied[..]) {
                return Err(Reason::PeerNotAllowed.because(format!(
                    "the ticket names {address}, and {} is outside --peer-allow; add its network \
                     if it is one of your sidecars",
                    first.ip()
                )));
            }
            let socket = TcpStream::connect(&allowed[..]).await.map_err(|e| unreachable(&e))?;
            socket.set_nodelay(true).map_err(|e| unreachable(&e))?;
            Ok(socket)
        };
        timeout(limit, connect).await.unwrap_or_else(|_| Err(unreachable(&"no answer in time")))
    }
}

pub struct Peer {
    pub address: Address,
    pub dialler: Dialler,
    /// Sessions and calls in progress.
    room: Arc<Semaphore>,
    channel: Mutex<Option<Channel>>,
    connecting: tokio::sync::Mutex<()>,
    paths: Mutex<Option<Arc<Paths>>>,
}

impl Peer {
    pub async fn client(&self) -> Result<PeerClient<Channel>, Failure> {
        let _alone = self.connecting.lock().await;
        let kept = self.channel.lock().clone().filter(|channel| !channel.is_closed());
        let channel = match kept {
            Some(channel) => channel,
            None => {
                let Dialler { tls, stall, .. } = &self.dialler;
                let socket = self.dialler.dial(&self.address).await?;
                let link = tls::connect(tls.as_deref(), socket, &self.address, *stall).await?;
                let channel = Channel::over(link).await;
                let channel = channel.map_err(|error| self.not_answering(&error))?;
                self.channel.lock().insert(channel).clone()
            }
        };
        Ok(PeerClient::with_origin(channel, Channel::origin())
            .max_decoding_message_size(limits::MESSAGE_BYTES))
    }

    /// Makes one short call, within the stall timeout.
    pub async fn call<T, F>(
        &self,
        call: impl FnOnce(PeerClient<Channel>) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let call = async {
            let reply = call(self.client().await?).await;
            reply.map(tonic::Response::into_inner).map_err(|s| self.not_answering(&s.message()))
        };
        timeout(self.dialler.stall, call).await.unwrap_or_else(|_| Err(self.silent()))
    }

    /// The next load gets a new connection: after a partition, TCP may back off for minutes.
    pub fn silent(&self) -> Failure {
        self.channel.lock().take();
        Reason::Stalled.because(format!(
            "the sidecar at {} was silent for {:?}: it is frozen or cut off",
            self.address, self.dialler.stall
        ))
    }

    fn not_answering(&self, why: &dyn std::fmt::Display) -> Failure {
        Reason::PeerUnreachable.because(format!(
            "{} did not answer as a sidecar ({}); check that it is one, that its --peer-allow \
             covers this one, and that the two agree on TLS",
            self.address,
            crate::wire::clip(&why.to_string(), 256)
        ))
    }

    /// The data paths to this run of the peer. A restart discards those to the last one.
    pub fn paths(&self, sidecar: SidecarId, new: impl FnOnce() -> Paths) -> Arc<Paths> {
        let mut paths = self.paths.lock();
        let current = paths.take().filter(|paths| paths.sidecar == sidecar);
        paths.insert(current.unwrap_or_else(|| Arc::new(new()))).clone()
    }
}

/// Room for one session or call with a peer.
pub struct Visit {
    pub peer: Arc<Peer>,
    _room: [OwnedSemaphorePermit; 2],
}

pub struct Peers {
    dialler: Dialler,
    room: Arc<Semaphore>,
    /// Each with the time of its last visit.
    known: Mutex<HashMap<Address, (Arc<Peer>, Instant)>>,
}

impl Peers {
    pub fn new(settings: &Settings) -> Self {
        Self {
            dialler: Dialler {
                allow: Arc::new(settings.allow.clone()),
                tls: settings.tls.clone(),
                stall: settings.stall,
            },
            room: Arc::new(Semaphore::new(limits::SESSIONS)),
            known: Mutex::default(),
        }
    }

    pub fn visit(&self, address: &Address) -> Result<Visit, Failure> {
        let full = |limit, what| {
            Reason::Overloaded.because(format!(
                "this sidecar is at its limit of {limit} {what}; send less, or add decode sidecars"
            ))
        };
        let mut known = self.known.lock();
        if known.len() >= limits::PEERS && !known.contains_key(address) {
            let unused = known.iter().filter(|(_, (peer, _))| Arc::strong_count(peer) == 1);
            let oldest = unused.min_by_key(|(_, (_, used))| *used).map(|(a, _)| a.clone());
            known.remove(&oldest.ok_or_else(|| full(limits::PEERS, "peers"))?);
        }
        let (peer, used) = known.entry(address.clone()).or_insert_with(|| {
            let peer = Peer {
                address: address.clone(),
                dialler: self.dialler.clone(),
                room: Arc::new(Semaphore::new(limits::SESSIONS_PER_PEER)),
                channel: Mutex::default(),
                connecting: tokio::sync::Mutex::default(),
                paths: Mutex::default(),
            };
            (Arc::new(peer), Instant::now())
        });
        *used = Instant::now();
        let own = peer.room.clone().try_acquire_owned();
        let own = own.map_err(|_| full(limits::SESSIONS_PER_PEER, "loads from one peer"))?;
        let all =
            self.room.clone().try_acquire_owned().map_err(|_| full(limits::SESSIONS, "loads"))?;
        Ok(Visit { peer: peer.clone(), _room: [own, all] })
    }

    /// Forgets idle peers, for ever.
    pub async fn sweep(&self) {
        loop {
            tokio::time::sleep(IDLE_PEER / 5).await;
            let mut known = self.known.lock();
            known.retain(|_, (peer, used)| {
                Arc::strong_count(peer) > 1 || used.elapsed() < IDLE_PEER
            });
        }
    }
}
