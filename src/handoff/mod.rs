//! The rules of a handoff, as state machines with no sockets, threads or clock.
//!
//! Time is passed in, and what must happen next is handed back, so the simulation in `tests/` runs
//! the same code as the sidecar.

mod claims;
mod ending;
mod identity;
mod leases;
mod ledger;
pub mod limits;
mod load;
mod names;
mod pace;
mod spent;
mod terms;
mod ticket;

pub use claims::{Claims, Conflict};
pub use ending::Loss;
pub use identity::{Identity, IdentityError, IdentityId};
pub use leases::{Effect, LeaseId, LeaseView, Leases, Offer, Open, SessionId, Timing};
pub use ledger::{Ledger, SlotId, Waiters};
pub use load::{End, Load, Outcome, Status};
pub use names::{Address, Device, Digest, EngineId, Key, NameError, SidecarId, TicketId};
pub use terms::{Cause, Consumer, Failure, Policy, Reason, Release, Role};
pub use ticket::{Ticket, tally};
