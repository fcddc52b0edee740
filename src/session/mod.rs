//! Both ends of the peer protocol, as state machines with no socket, clock or thread.
//!
//! A driver hands [`consumer::Consumer`], each [`consumer::Peer`] and [`producer::Producer`] their
//! events with the time, and carries out the actions that they return. The sidecar and the simulation
//! in `tests/` are two such drivers. `docs/internals/protocol.md` has what the two ends say.

mod action;
mod channel;
pub mod consumer;
mod deadlines;
mod load;
mod messages;
mod meter;
mod path;
mod peer;
mod phases;
pub mod producer;
mod request;
mod timing;
mod transfer;

pub use messages::{
    Checksums, Envelope, Fetch, FetchId, Greeting, Opened, Opening, Ready, Reply, Request, Resume,
    Roster, RosterId, Secret, SessionKey, SlotTable, Source, Support, ToConsumer, ToProducer,
};
pub use timing::Timeouts;
pub use transfer::{
    ChunkSizes, ConnectError, Devices, Fabric, Method, Output, PathTraits, Progress, ReceiveStep,
    Route, SMALL_PLACES, Scope, SendStep, TransferError, TransportInfo, URGENT_BYTES,
};
