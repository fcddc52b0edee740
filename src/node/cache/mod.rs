//! The node's cache, with its memory and its threads. `keeping` fills it.

mod copiers;
mod copying;
mod keeper;
mod shared;

pub(super) use copying::Copy;
pub(super) use keeper::Keeper;
pub(super) use shared::{Cache, Reserved};
