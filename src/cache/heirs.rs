//! The peers to which a drain hands on, and which of them gets each prefix.
//!
//! Room that costs nothing is used up on all of them before any drops a prefix of its own. The choice
//! depends on the prefix alone, so that its shards, which go separately, mostly meet again.

use std::collections::BTreeMap;

use sha2::{Digest as _, Sha256};

use super::{
    messages::{MAX_PREFIXES, Stop, Taken},
    moving::Unhanded,
    shard::Shard,
};
use crate::{
    handoff::Address,
    reuse::{Chain, MAX_KEYS},
};

/// Prefixes are added to a round until it has this many bytes, so that the newest move first.
const ROUND_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    /// It has room only where it drops older prefixes.
    Displacing,
    /// It has room that is unused, or that only spare blocks fill.
    Free,
}

/// What one heir is asked for in one round.
pub struct Portion {
    pub heir: Address,
    pub prefixes: Vec<Unhanded>,
    pub displaces: bool,
}

pub struct Heirs(BTreeMap<Address, Room>);

impl Heirs {
    pub fn new(addresses: impl IntoIterator<Item = Address>) -> Self {
        Self(addresses.into_iter().map(|address| (address, Room::Free)).collect())
    }

    /// Shares out the first of these prefixes. It returns nothing once no heir or no prefix is left.
    pub fn round(&self, shard: &Shard, prefixes: impl Iterator<Item = Unhanded>) -> Vec<Portion> {
        let mut portions = BTreeMap::new();
        let mut keys = 0;
        for prefix in prefixes.take(MAX_PREFIXES) {
            let chain = &prefix.offered.chain;
            let blocks = keys as u64 * u64::from(chain.grain()) / u64::from(shard.tokens);
            let bytes = blocks * shard.compact.bytes;
            keys += chain.keys().len();
            let choice = self.0.iter().max_by_key(|(heir, room)| (**room, affinity(heir, chain)));
            let Some((heir, room)) = choice.filter(|_| keys <= MAX_KEYS && bytes < ROUND_BYTES)
            else {
                break;
            };
            let displaces = *room == Room::Displacing;
            let empty = || Portion { heir: heir.clone(), prefixes: Vec::new(), displaces };
            portions.entry(heir).or_insert_with(empty).prefixes.push(prefix);
        }
        portions.into_values().collect()
    }

    /// Later prefixes are worth less, so an heir that has no room for one has none for the rest.
    pub fn answered(&mut self, portion: &Portion, taken: Taken) {
        let has_moved = taken.prefixes > 0 || taken.blocks > 0;
        match taken.stop {
            Stop::Done if has_moved => {}
            Stop::NoRoom if !portion.displaces => {
                self.0.insert(portion.heir.clone(), Room::Displacing);
            }
            _ => drop(self.0.remove(&portion.heir)),
        }
    }
}

/// It goes by a key from the middle: beyond a system prompt that all prefixes have, and before the
/// turns in which the branches of one chat differ.
fn affinity(heir: &Address, chain: &Chain) -> [u8; 32] {
    let depth = chain.keys().len().checked_ilog2().map_or(0, |bits| (1 << bits) - 1);
    let key = chain.keys().get(depth).map(|key| key.0).unwrap_or_default();
    Sha256::new_with_prefix(key).chain_update(heir.as_str()).finalize().into()
}
