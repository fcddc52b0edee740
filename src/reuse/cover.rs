//! Puts sidecars' answers together into sources. An engine has a prefix if each of its ranks does,
//! on whichever sidecars.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ends::MAX_ENDS,
    query::{Holding, Source},
};
use crate::{
    handoff::{Address, EngineId, limits},
    layout::Tokens,
};

/// What has been heard so far, by engine and its number of ranks.
#[derive(Default)]
pub(super) struct Heard(BTreeMap<(EngineId, u32), Answers>);

#[derive(Default)]
struct Answers {
    all: Vec<(Address, Holding)>,
    /// The end points that any of them has, and that the asker can use.
    ends: BTreeSet<Tokens>,
}

impl Heard {
    /// Returns the longest prefix that the holding's engine is now known to have, and where. `round`
    /// rounds down to what the asker can use.
    pub fn add(
        &mut self,
        address: &Address,
        mut holding: Holding,
        round: impl Fn(Tokens) -> Tokens,
    ) -> Option<(Source, Tokens)> {
        holding.tokens = round(holding.tokens);
        let (engine, num_ranks) = (holding.engine.clone(), holding.num_ranks);
        let Answers { all, ends } = self.0.entry((engine.clone(), num_ranks)).or_default();
        ends.extend(holding.ends.iter().filter(|end| round(**end) == **end));
        all.push((address.clone(), holding));
        let mut longest = vec![Tokens(0); num_ranks as usize];
        for (_, holding) in &*all {
            for rank in &holding.ranks {
                let most = longest.get_mut(*rank as usize)?;
                *most = holding.tokens.max(*most);
            }
        }
        let most = longest.into_iter().min().filter(|tokens| *tokens > Tokens(0))?;
        let earlier = ends.range(Tokens(1)..most).rev().take(MAX_ENDS).copied();
        let cover = |tokens| Some((fewest_sidecars(all, tokens, num_ranks)?, tokens));
        let (mut sidecars, tokens) = [most].into_iter().chain(earlier).find_map(cover)?;
        if engine.is_cache() {
            // A sidecar lends whichever of a holder's shards it has, so there is nothing to count.
            sidecars.iter_mut().for_each(|(_, ranks)| *ranks = 1);
        }
        Some((Source { engine: Some(engine), sidecars }, tokens))
    }
}

/// Each sidecar comes with the number of ranks that have these tokens there. Of equal ones, the first
/// to answer is taken, since it is the nearest or the least busy.
fn fewest_sidecars(
    all: &[(Address, Holding)],
    tokens: Tokens,
    num_ranks: u32,
) -> Option<Vec<(Address, u32)>> {
    let mut offers: Vec<(&Address, BTreeSet<u32>)> = Vec::new();
    for (address, holding) in all.iter().filter(|(_, holding)| holding.has(tokens)) {
        match offers.last_mut().filter(|(last, _)| *last == address) {
            Some((_, ranks)) => ranks.extend(&holding.ranks),
            None => offers.push((address, holding.ranks.iter().copied().collect())),
        }
    }
    let mut missing: BTreeSet<u32> = (0..num_ranks).collect();
    let mut chosen = Vec::new();
    while !missing.is_empty() && chosen.len() < limits::NARROW_TICKET {
        let gain = |(_, ranks): &&(_, BTreeSet<u32>)| ranks.intersection(&missing).count();
        let (address, ranks) =
            offers.iter().rev().max_by_key(gain).filter(|best| gain(best) > 0)?;
        missing.retain(|rank| !ranks.contains(rank));
        chosen.push(((*address).clone(), ranks.len() as u32));
    }
    missing.is_empty().then_some(chosen)
}
