//! kvferry moves KV-cache pages from prefill engines to decode engines.
//!
//! This crate's API is [`client`], with the types that it uses: [`wire::pb`] and
//! [`wire::http2::Channel`]. Every other module is the sidecar's insides: it is public only for the
//! binary, the tests and the fuzzers, and may change in any release.
//!
//! Each module is a room, and imports only from those after it.
//! See `docs/internals/architecture.md`.
//!
//! 1. `cli`: flags, configuration, and the wiring of each command
//! 2. `tools`: the demo and the benchmark
//! 3. `values`: the parsers of the flags of both
//! 4. `client`: the Rust client
//! 5. `api`: the gRPC and HTTP services
//! 6. `node`: the driver of the state machines
//! 7. `wire`: the generated messages, and their conversion to domain types
//! 8. `transport`: the ways that bytes move
//! 9. `memory`: pools, slots, loans, and executing a plan
//! 10. `events`: the KV event relay
//! 11. `session`: both ends of the peer protocol, the scheduler and paths
//! 12. `cache`: what the node keeps, what goes first, and who keeps a prefix
//! 13. `reuse`: the index of shared prefixes, and whom to ask for one
//! 14. `handoff`: tickets, leases and loads
//! 15. `layout`: geometry and the planner

#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod cache;
#[doc(hidden)]
pub mod cli;
pub mod client;
#[doc(hidden)]
pub mod events;
#[doc(hidden)]
pub mod handoff;
#[doc(hidden)]
pub mod layout;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod memory;
#[doc(hidden)]
pub mod node;
#[doc(hidden)]
pub mod reuse;
#[doc(hidden)]
pub mod session;
mod tools;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod transport;
mod values;
pub mod wire;
