//! The relay of an engine's KV events to its routers.
//!
//! A router may believe that an engine has fewer blocks than it does, and never more: whenever the
//! relay cannot be sure, it clears the view. Everything here runs on one thread of its own, so no
//! engine or subscriber can delay a transfer.

mod courier;
mod endpoint;
mod feed;
mod format;
mod limits;
mod mirror;
mod news;
mod numbering;
mod outlets;
mod relays;
mod source;
mod view;
mod zmtp;

pub use endpoint::Endpoint;
pub use feed::{Batch, BlockSizes, Counts};
pub use news::News;
pub use relays::{Config, Relay, RelayStatus, Relays, SubscribeError};
