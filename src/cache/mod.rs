//! The rules of the node's cache, with no socket, thread, clock or memory: what is kept, what goes
//! first, and which sidecar keeps a prefix that two have.
//!
//! A kept block is right or absent. It enters only once its bytes are in place, never changes, and
//! stays for as long as a reader has pinned it or a longer prefix needs it.

mod heirs;
mod messages;
mod moving;
mod origins;
mod pool;
mod queue;
mod reading;
mod shard;
mod space;
mod store;
mod thinning;
mod tree;
mod worth;

pub use heirs::{Heirs, Portion};
pub use messages::{Bequest, Contest, MAX_PREFIXES, Offered, Settlement, Stop, Taken};
pub use origins::{Origin, Origins, Unsettled};
pub use pool::Backing;
pub use queue::{Job, Pace, Queue, next_lull};
pub use reading::{Lent, Pin, Usage};
pub use shard::{MAX_PLACES, Place, Shard, ShardId};
pub use store::{Counts, Dropped, MAX_POOLS, Refusal, Reservation, Store, Wish};
pub use worth::{Stamp, Standing, Worth};
