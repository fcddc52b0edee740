//! All that a peer may fetch here: what ranks share, and what the cache keeps.

use std::sync::Arc;

use super::{
    cache::Cache,
    driver::{SHORT_PROMPT, for_prompt},
    lending::Lender,
    shelves::Shelves,
};
use crate::{
    handoff::{Failure, Open, SidecarId},
    layout::Tokens,
    reuse::{Chain, Match, Query},
};

#[derive(Clone)]
pub(super) struct Holders {
    pub sidecar: SidecarId,
    pub shelves: Arc<Shelves>,
    pub cache: Option<Arc<Cache>>,
}

impl Holders {
    /// Answers a lookup.
    pub async fn answer(&self, query: Query) -> Match {
        let Self { sidecar, shelves, cache } = self.clone();
        // The search takes as long as the match is, and most of a fleet's answers are misses.
        let is_long =
            query.chain.key_of(SHORT_PROMPT).is_some_and(|key| shelves.may_reach(&query, key));
        let is_long = is_long || cache.as_ref().is_some_and(|cache| cache.has_ends());
        let work = if is_long { query.chain.tokens() } else { Tokens(0) };
        let holdings = for_prompt(work, move || {
            let kept = cache.iter().flat_map(|cache| cache.holdings(&query.chain));
            kept.chain(shelves.holdings(&query)).collect()
        });
        Match { sidecar, holdings: holdings.await.unwrap_or_default() }
    }

    /// Finds the prefix that a peer wants to fetch.
    pub async fn find(&self, open: &Open, chain: Arc<Chain>) -> Result<Vec<Lender>, Failure> {
        match self.cache.as_ref().filter(|_| open.key.engine.is_cache()) {
            Some(cache) => cache.find(open, chain).await,
            None => self.shelves.find(open, chain).await,
        }
    }
}
