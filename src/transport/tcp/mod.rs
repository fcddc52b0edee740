//! A byte stream over kept connections. Host pages are read and written in place.
//!
//! The kernel copies during each call and keeps no pointer, and each call is made inside the loan.
//! So every byte sent was read under a live lease, and no confirmation is needed.

mod connection;
mod framing;
mod patience;
mod receiver;
mod sealed;
mod sender;
mod spares;
mod transport;

pub use transport::{Tcp, stream_traits};
