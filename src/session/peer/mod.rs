//! The consumer's machine for one peer, behind its own lock.
//!
//! A `machine` has one `control` connection, the `session`s and `calls` on it, and a `scheduler`,
//! which cuts each `stream` into `attempt`s and gives them to its `paths`. `shared` is the lock.

mod attempt;
mod calls;
mod control;
mod diagnosis;
mod machine;
mod paths;
mod queue;
mod recovery;
mod scheduler;
mod session;
mod sessions;
mod shared;
mod stream;

pub use calls::Call;
pub use machine::{Machine, Mail, PeerView, Use};
pub use paths::no_transport;
pub use session::Session;
pub use shared::Peer;
