//! The rules of reuse, with no socket, thread or clock: how prefixes are named, what a rank shares,
//! whom an engine asks, and when a fetch tries again or gives up.
//!
//! Nothing is pinned. A shared block is good only while its generation is the one that it was shared
//! with, and whoever reads it must look at that again afterwards.

mod census;
mod chain;
mod cover;
mod ends;
mod fetch;
mod fleet;
mod generation;
mod index;
mod lookups;
mod partners;
mod query;
mod questions;
mod rests;
mod shape;
mod sharer;
mod timing;

pub use census::Census;
pub use chain::{Chain, Hasher, Key, MAX_KEYS, Prompt, PromptError};
pub use ends::MAX_ENDS;
pub use fetch::{Fetch, Progress, Review, Round};
pub use fleet::MAX_MEMBERS;
pub use generation::{Generation, Shared};
pub use index::{Index, Prefix, Reach, Share};
pub use lookups::{Action, Found, Hit, Lookup, LookupId, Lookups, Own};
pub use partners::Partners;
pub use query::{Engines, Holding, MAX_HELD_RANKS, MAX_SOURCES, Match, Query, Source};
pub use questions::QuestionId;
pub use shape::{GroupReuse, Shape, Table, Unshareable};
pub use sharer::{ShareError, Sharer};
pub use timing::Timing;
