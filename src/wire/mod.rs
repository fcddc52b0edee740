//! The generated messages, and their conversion to and from domain types.
//!
//! Whatever a worker or a peer sends is validated here, once. Only [`pb`] and [`http2::Channel`] are
//! part of the crate's API; the rest is the sidecar's insides.

mod cache;
mod codec;
mod events;
mod fields;
pub mod http2;
mod layout;
#[doc(hidden)]
pub mod lifeline;
pub mod pb;
mod peer;
mod phases;
mod reuse;
mod roster;
mod session;
mod status;
mod version;

#[doc(hidden)]
pub use cache::{bequest, settlement};
#[doc(hidden)]
pub use events::relay_config;
#[doc(hidden)]
pub use fields::{FieldError, clip, digest, text_for_logs, ticket_release};
#[doc(hidden)]
pub use layout::{blocks, layout};
#[doc(hidden)]
pub use peer::{REQUEST_CODEC, Unreadable, greeting, hello, release, share, slots, support};
#[doc(hidden)]
pub use reuse::{matched, prompt, query, shared_blocks};
#[doc(hidden)]
pub use version::{PEER_VERSION, check_version};
