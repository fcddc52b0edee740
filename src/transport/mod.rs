//! The ways that a range of a stream gets from a producer's pool into a consumer's.
//!
//! Each implements [`Transport`], and `set` is the only place that lists them. A transport moves bytes
//! and reports what happened. What to fetch, when to give up and what to try next is for `session` to
//! decide. `docs/internals/development.md` says how to add one.

mod copies;
pub mod descriptors;
mod dial;
mod interface;
mod ipc;
mod local;
pub mod nixl;
mod pull;
mod set;
mod settings;
mod sink;
mod slots;
pub mod steps;
mod tcp;
mod threads;
mod timing;
pub mod tls;
pub mod topology;
mod unavailable;

pub use dial::{AllowList, Dialler, go_first, keep_alive};
pub use interface::{
    ConnectionState, DataRequest, Destination, Endpoint, Grants, Incoming, Introduce, Outgoing,
    RequestCodec, Server, SlotServer, StartError, StreamServer, Transport,
};
pub use local::copy_traits;
pub use nixl::AgentView;
pub use pull::pull_traits;
pub use set::{Description, ROUTES, Transports};
pub use settings::{Mode, NixlBackend, Settings};
pub use sink::Sink;
pub use tcp::stream_traits;
pub use threads::{DataThreads, watch};
pub use unavailable::Unavailable;
