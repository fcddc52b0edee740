//! What a transport does, at both ends.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::{
    settings::Mode,
    sink::Sink,
    steps::{Receiver, Sender},
    topology::UnknownNic,
    unavailable::Unavailable,
};
use crate::{
    handoff::{Address, Device, Failure, SidecarId, SlotId},
    memory::{DeviceStaging, Stream},
    session::{
        ConnectError, Fetch, PathTraits, Secret, SlotTable, Support, TransferError, TransportInfo,
        producer::Ungranted,
    },
};

/// Any future that these traits return may be dropped at any moment, as a step may.
pub trait Transport: Send + Sync {
    fn info(&self) -> TransportInfo;

    /// Makes ready to serve the pools of a device. It may block.
    fn open_device(&self, _: &Arc<DeviceStaging>) -> Result<(), StartError> {
        Ok(())
    }

    /// Adds itself to what this sidecar tells peers that it serves for pools on a device.
    fn declare(&self, _: &Device, _: &mut Support) {}

    /// A new peer is being greeted at this address, and a path to it will be wanted a round trip later.
    fn expect(&self, _: &Address) {}

    /// The consumer's end: makes a path to a peer.
    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>>;

    /// The producer's end.
    fn server(self: Arc<Self>) -> Server;

    /// For each of its own threads, a name and a future that resolves once that has come round.
    fn threads(&self) -> Vec<(String, BoxFuture<'static, ()>)> {
        Vec::new()
    }
}

/// How a transport's fetches reach the producer.
pub enum Server {
    /// The consumer is this very sidecar, and takes its grants itself.
    Local,
    /// On their session's stream, as pulls and pushes.
    Slots(Arc<dyn SlotServer>),
    /// On connections of the transport's own, to the peers' port.
    Streams(Arc<dyn StreamServer>),
}

pub trait SlotServer: Send + Sync {
    /// What a consumer needs to read a device's slots, or why it cannot be taken on now.
    fn slots(&self, device: &Device) -> Result<SlotTable, Failure>;

    /// Begins a pull, or with a `target` a push.
    fn serve(
        &self,
        outgoing: Outgoing,
        target: Option<(SlotTable, SlotId)>,
        state: &ConnectionState,
    ) -> Result<Sender, Failure>;

    /// Connects to the consumer's inbox ahead of the first push, if it pushes.
    fn reach_inbox<'a>(
        &'a self,
        _: &'a Device,
        _inbox: &'a SlotTable,
        _: &'a ConnectionState,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }
}

pub trait StreamServer: Send + Sync {
    /// What its connections begin with.
    fn first_byte(&self) -> u8;

    /// Serves a connection until it closes. It begins on a control thread.
    fn accept(
        &self,
        socket: TcpStream,
        grants: Arc<dyn Grants>,
    ) -> BoxFuture<'_, Result<(), TransferError>>;
}

/// The consumer's end of a path. Dropping it closes the path, once its transfers have gone too.
pub trait Endpoint: Send + Sync {
    fn traits(&self) -> PathTraits;

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver;

    /// Drops whatever connections it keeps idle.
    fn refresh(&self) {}
}

/// Why a sidecar cannot serve a device.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StartError {
    /// Its slots could not be allocated.
    #[error("{0}")]
    Staging(String),
    /// The transport that was asked for by name does not work here.
    #[error("--transport {mode} cannot work: {why}")]
    Unusable { mode: Mode, why: Unavailable },
    #[error("cannot start the cache's threads: {0}")]
    Cache(String),
    #[error(transparent)]
    Nics(#[from] UnknownNic),
}

/// Has the producer connect to an inbox.
pub type Introduce = Box<dyn FnOnce(SlotTable) -> BoxFuture<'static, ()> + Send>;

/// The other end of a path.
pub struct Destination {
    pub sidecar: SidecarId,
    pub address: Address,
    /// Of its pool.
    pub device: Device,
    /// What it says that it serves.
    pub support: Support,
    /// Of our pool's device.
    pub staging: Arc<DeviceStaging>,
    /// Whether to show that bytes get across before calling the path connected.
    pub verify: bool,
    /// Set if no load is waiting yet, so the path should now do what would slow its first fetch.
    pub ahead: Option<Introduce>,
    /// Asks the producer for the slots that this transport reads.
    pub slots: BoxFuture<'static, Result<SlotTable, Failure>>,
    /// This sidecar's own leases, for a path to itself.
    pub grants: Arc<dyn Grants>,
}

/// A range that the consumer wants.
#[derive(Clone)]
pub struct Incoming {
    pub secret: Secret,
    pub fetch: Fetch,
    /// Whether it is short, and should queue behind nothing. It then runs on a control thread.
    pub is_urgent: bool,
    pub sink: Arc<Sink>,
    pub staging: Arc<DeviceStaging>,
}

/// A range that the producer has agreed to send.
#[derive(Clone)]
pub struct Outgoing {
    pub secret: Secret,
    pub fetch: Fetch,
    pub consumer: SidecarId,
    pub stream: Stream,
    pub staging: Arc<DeviceStaging>,
}

/// The producer's sessions, for fetches that do not come on their streams.
pub trait Grants: Send + Sync {
    fn grant(&self, secret: Secret, fetch: Fetch) -> Result<Outgoing, Ungranted>;

    /// Resolves once any session has been opened after this call.
    fn next_session(&self) -> BoxFuture<'static, ()>;

    /// Ends a session whose fetch can never be served.
    fn fail(&self, secret: Secret, failure: Failure);
}

/// A fetch as it is sent on a data connection.
pub struct DataRequest {
    pub secret: Secret,
    pub fetch: Fetch,
}

/// The encoding of a [`DataRequest`], which belongs to `wire`.
#[derive(Clone, Copy)]
pub struct RequestCodec {
    pub encode: fn(&DataRequest) -> Bytes,
    pub decode: fn(Bytes) -> Result<DataRequest, TransferError>,
}

/// What transports keep for a consumer, for as long as its control connection lasts.
#[derive(Default)]
pub struct ConnectionState(Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>);

impl ConnectionState {
    pub fn get<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut kept = self.0.lock();
        let value = kept.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().unwrap_or_default()
    }
}
