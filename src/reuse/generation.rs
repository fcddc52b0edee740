//! What stands in for a pin on a shared block.

use crate::layout::BlockId;

/// It changes whenever its block is about to be overwritten, and never comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(pub u64);

/// A block, by its place in the table of generations, with its generation as of its share.
pub type Shared = (BlockId, Generation);
