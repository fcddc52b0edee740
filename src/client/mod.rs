//! The Rust client of a sidecar, used by the command line and by tests.

mod calls;
mod dense;
mod link;
mod pool;
mod rank;
mod ticket;

pub use calls::{admin, connect, patiently, ranks, status};
pub use dense::{Cell, Dense, Order};
pub use pool::{Pool, PoolKind};
pub use rank::{Answer, Rank};
pub use ticket::{digest, new_source, new_ticket, prompt};
