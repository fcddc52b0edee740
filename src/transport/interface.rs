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

use super::{settings::Mode, sink::Sink, topology::UnknownNic, unavailable::Unavailable};
use crate::{
    handoff::{Address, Device, Failure, Reason, SidecarId, SlotId},
    memory::{DeviceStaging, Stream},
    session::{
        ConnectError, Fetch, Output, PathTraits, Secret, SlotTable, Step, Support, TransferError,
        TransportInfo, producer::Ungranted,
    },
};

/// Dropping any of the futures that these traits return is safe at any moment. What it still has in
/// flight lands in a quarantined slot or a closed socket, or holds the pages until it is over.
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

    /// The producer's end of a pull: what a consumer needs to read a device's slots, or why it
    /// cannot be taken on now.
    fn slots(&self, _: &Device) -> Option<Result<SlotTable, Failure>> {
        None
    }

    /// The producer's end of a pull, or with a `target` of a push.
    fn serve(
        &self,
        _: &Outgoing,
        _target: Option<&(SlotTable, SlotId)>,
        _: &ConnectionState,
    ) -> Option<Arc<dyn Transfer>> {
        None
    }

    /// The producer's end of a push, ahead of the first: connects to the consumer's inbox.
    fn reach_inbox<'a>(
        &'a self,
        _: &'a Device,
        _: &'a SlotTable,
        _: &'a ConnectionState,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Whether a connection to the peers' port that begins with this byte is for [`Self::accept`].
    fn claims(&self, _first_byte: u8) -> bool {
        false
    }

    /// The producer's end of a stream: serves a connection until it closes. It begins on a control
    /// thread.
    fn accept(&self, _: TcpStream, _: Arc<dyn Grants>) -> BoxFuture<'_, Result<(), TransferError>> {
        Box::pin(async { Ok(()) })
    }

    /// For each of its own threads, a name and a future that resolves once that has come round.
    fn threads(&self) -> Vec<(String, BoxFuture<'static, ()>)> {
        Vec::new()
    }
}

/// The consumer's end of a path. Dropping it closes the path, once its transfers have gone too.
pub trait Endpoint: Send + Sync {
    fn traits(&self) -> PathTraits;

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Arc<dyn Transfer>;

    /// Drops whatever connections it keeps idle.
    fn refresh(&self) {}
}

/// Either end of one fetch. It owns its slot, if it has one.
pub trait Transfer: Send + Sync {
    fn run(self: Arc<Self>, step: Step) -> BoxFuture<'static, Result<Output, TransferError>>;

    /// No further step will be run, so the slot is to go back, or into quarantine.
    fn abandon(&self) {}

    /// The producer will not write to the slot again.
    fn settle(&self) {}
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
    /// Asks the producer for its slots.
    pub slots: BoxFuture<'static, Result<SlotTable, Failure>>,
    /// This sidecar's own leases, for a path to itself.
    pub grants: Arc<dyn Grants>,
}

/// A range that the consumer wants.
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

/// The error for a step that a transfer's method does not have.
pub(super) fn no_such_step(step: Step) -> TransferError {
    let why = format!("a transfer cannot {step:?} at this point");
    Reason::TransportError.because(why).into()
}
