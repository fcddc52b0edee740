//! Holds back the confirmations of a path's reads, so that several share one packet.
//!
//! A read keeps its place until its confirmation goes, so the fetches that replace a batch go in that
//! packet too, and the producer answers them together.

use crate::session::FetchId;

/// A batch is at most this part of a path's depth, which is what it takes from the window.
const DEPTH_PER_BATCH: usize = 8;

#[derive(Default)]
pub struct Confirmations {
    held: Vec<FetchId>,
    /// The reads that are running. Without any, nothing would join the batch soon.
    pub reads: usize,
    /// The size at which the batch goes.
    full: usize,
}

impl Confirmations {
    /// `depth` is the path's. With `is_awaited`, a load may be waiting for just this one.
    pub fn hold(&mut self, id: FetchId, depth: usize, is_awaited: bool) {
        self.held.push(id);
        self.full = if is_awaited { 0 } else { depth / DEPTH_PER_BATCH };
    }

    /// Returns the batch if it is due, or with `now` in any case.
    pub fn take(&mut self, now: bool) -> Vec<FetchId> {
        match now || self.reads == 0 || self.held.len() >= self.full {
            true => std::mem::take(&mut self.held),
            false => Vec::new(),
        }
    }
}
