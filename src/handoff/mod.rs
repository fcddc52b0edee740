//! The rules of a handoff, as state machines with no sockets, threads or clock.
//!
//! Time is passed in, and what must happen next is handed back, so the simulation in `tests/` runs
//! the same code as the sidecar.

mod chunk;
mod leases;
mod ledger;
mod load;
mod spent;
mod terms;
mod ticket;

pub use chunk::{Action, Chunk, Event, FetchId, Lent};
pub use leases::{Effect, LeaseId, LeaseView, Leases, Offer, Open, Release, SessionId, Timing};
pub use ledger::{Ledger, SidecarId, SlotId};
pub use load::{End, Load, Outcome, Status};
pub use terms::{Cause, Consumer, Failure, Policy, Reason, Role};
pub use ticket::{Address, Digest, EngineId, Key, Ticket, TicketId};

/// Bounds on what workers, peers and tickets can make a sidecar hold. `docs/failures.md` lists them.
pub mod limits {
    pub const TICKET_BYTES: usize = 256 << 10;
    pub const TICKET_DEPTH: usize = 32;
    pub const MESSAGE_BYTES: usize = 16 << 20;
    pub const NAME_BYTES: usize = 1024;
    pub const REQUEST_ID_BYTES: usize = 64 << 10;
    pub const EXTRA_BYTES: usize = 1 << 20;
    /// Of one engine, and on one sidecar.
    pub const RANKS: usize = 1024;
    pub const LEASES_PER_RANK: usize = 16_384;
    pub const HOLDS_PER_RANK: usize = 16_384;
    /// Loads, counted once for each producer sidecar that they draw from.
    pub const SESSIONS: usize = 16_384;
    pub const SESSIONS_PER_PEER: usize = 4096;
    pub const PEERS: usize = 4096;
    /// Room for tickets remembered as spent or released. The latest quarter of that all fit.
    pub const SPENT_TICKETS: usize = 131_072;
}
