//! Bounds on what workers, peers and tickets can make a sidecar hold.
//! `docs/reference/failures.md` lists them.

pub const TICKET_BYTES: usize = 256 << 10;
pub const TICKET_DEPTH: usize = 32;
pub const MESSAGE_BYTES: usize = 16 << 20;
pub const NAME_BYTES: usize = 1024;
/// The settings of one rank's identity, and the most for the name and for the value of each.
pub const SETTINGS: usize = 4096;
pub const SETTING_BYTES: usize = 256;
pub const REQUEST_ID_BYTES: usize = 64 << 10;
pub const EXTRA_BYTES: usize = 1 << 20;
/// Of one engine, and on one sidecar.
pub const RANKS: usize = 1024;
pub const LEASES_PER_RANK: usize = 16_384;
pub const HOLDS_PER_RANK: usize = 16_384;
/// Loads, counted once for each producer sidecar that they draw from.
pub const SESSIONS: usize = 65_536;
/// This is 2,048 requests of an engine with eight ranks.
pub const SESSIONS_PER_PEER: usize = 16_384;
/// The sessions that a producer serves for fetches, which leaves the rest to handoffs.
pub const FETCH_SESSIONS: usize = 4096;
/// Lookups and fetches.
pub const SEARCHES_PER_RANK: usize = 1024;
/// Renewals, and apart from them releases, counted once for each sidecar that they go to.
pub const CALLS: usize = 262_144;
/// A ticket that names more sidecars than this gets only a part of each of the consumer's tables.
pub const NARROW_TICKET: usize = 32;
/// Beyond this many, a peer is forgotten as soon as it is unused.
pub const PEERS: usize = 4096;
/// The addresses that one sidecar may listen on, and advertise.
pub const ADDRESSES: usize = 32;
/// Room for tickets remembered as spent or released. The latest quarter of that all fit.
pub const SPENT_TICKETS: usize = 131_072;
