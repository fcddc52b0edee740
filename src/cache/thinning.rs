//! Which of a prompt's end points are worth their room.
//!
//! A state may take as much as thousands of tokens of attention. The next turn of a chat goes on from
//! one of the last two end points, and an earlier one serves only an edit.

use super::{pool::Backing, shard::Shard, store::Store, worth::Standing};
use crate::reuse::Key;

/// The end of the last prompt, and that of its answer.
const LATEST: usize = 2;

impl<B: Backing> Store<B> {
    /// Makes spare each earlier end point of a prefix that saves fewer tokens than its bytes would hold
    /// as attention. One after which prompts part stays, since it serves them all.
    ///
    /// `keys` has one for each `grain` tokens of the prefix.
    pub fn thin_ends(&mut self, ends: &Shard, attention: &Shard, keys: &[Key], grain: u32) {
        let (Some(of_ends), Some(of_attention)) = (self.pool(ends), self.pool(attention)) else {
            return;
        };
        let kept = keys
            .iter()
            .enumerate()
            .filter_map(|(at, key)| Some((at, of_ends.tree.ending_in(*key)?)));
        let kept: Vec<_> = kept.collect();
        let worth_its_room =
            ends.compact.bytes * u64::from(attention.tokens) / attention.compact.bytes;
        let (mut served, mut spare) = (0, Vec::new());
        for pair in kept.windows(2).take(kept.len().saturating_sub(LATEST)) {
            let [(at, block), (next, _)] = *pair else { continue };
            let tokens = (at as u64 + 1) * u64::from(grain);
            let forks = || keys[at..next].iter().any(|key| of_attention.tree.forks_at(*key));
            match tokens - served >= worth_its_room || forks() {
                true => served = tokens,
                false => spare.push(block),
            }
        }
        if let Some(pool) = self.pool_mut(ends) {
            spare.into_iter().for_each(|block| pool.tree.demote(block, Standing::Spare));
        }
    }
}
