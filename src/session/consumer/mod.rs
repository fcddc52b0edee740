//! The consumer's end: it starts and ends loads, holds and releases, and finds each its peers.
//!
//! All that happens in between is the work of each [`Peer`], under that peer's lock.

mod action;
mod admission;
mod calls;
mod directory;
mod machine;

pub use action::Action;
pub use machine::Consumer;

pub use super::{
    action::{
        CallId, Config, ConnectionId, DialError, Event, FetchOrder, JobId, LoadId, Notice, PathId,
        PathOrder, PeerAction, PeerId, StreamId,
    },
    load::LoadView,
    meter::Meter,
    path::PathView,
    peer::{Peer, PeerView, no_transport},
    phases::{Phase, Phases},
    request::{LoadRequest, Report},
};
