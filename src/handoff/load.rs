//! One load's progress, and its outcome.
//!
//! A token counts as valid only once every stream has landed all its bytes up to that token. A
//! cached token counts for as long as no stream can write it.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{Failure, Policy};
use crate::layout::{Layout, Plan, Tokens};

/// Why a load stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Complete,
    Cancelled,
    Broken(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Loaded,
    Cancelled,
    Recompute,
    Failed,
    /// The request asked to be prefilled locally, so no load began.
    Bypassed,
    /// A fetch has ended, with however many tokens it could get.
    Fetched,
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Loaded => "loaded",
            Self::Cancelled => "cancelled",
            Self::Recompute => "recompute",
            Self::Failed => "failed",
            Self::Bypassed => "bypassed",
            Self::Fetched => "fetched",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: Status,
    pub valid_tokens: Tokens,
    pub failure: Option<Failure>,
}

struct Stream {
    plan: Arc<Plan>,
    /// Every byte before this has landed.
    prefix: u64,
    /// Later ranges that have landed, by their start: at most one for each fetch.
    ahead: BTreeMap<u64, u64>,
}

pub struct Load {
    policy: Policy,
    num_tokens: Tokens,
    /// The cached tokens that no stream can have written.
    cached: Tokens,
    /// What is left of those once there are streams.
    untouched: Tokens,
    keeps_prefixes: bool,
    streams: Vec<Stream>,
}

impl Load {
    pub fn new(policy: Policy, num_tokens: Tokens, cached: Tokens, layout: &Layout) -> Self {
        let cached = cached.min(num_tokens);
        let (untouched, keeps_prefixes) = (layout.untouched(cached), layout.keeps_prefixes());
        Self { policy, num_tokens, cached, untouched, keeps_prefixes, streams: Vec::new() }
    }

    /// Sets all the streams that the load consists of.
    pub fn plan(&mut self, plans: impl IntoIterator<Item = Arc<Plan>>) {
        let stream = |plan| Stream { plan, prefix: 0, ahead: BTreeMap::new() };
        self.cached = self.untouched;
        self.streams = plans.into_iter().map(stream).collect();
    }

    /// Records that a range of a stream is in the pool, and is known to be the offered bytes.
    pub fn landed(&mut self, stream: usize, range: Range<u64>) {
        let Some(Stream { prefix, ahead, .. }) = self.streams.get_mut(stream) else { return };
        let end = ahead.entry(range.start).or_default();
        *end = range.end.max(*end);
        while let Some(next) = ahead.first_entry().filter(|next| *next.key() <= *prefix) {
            *prefix = next.remove().max(*prefix);
        }
    }

    /// The bytes of all streams' intact prefixes.
    pub fn bytes_landed(&self) -> u64 {
        self.streams.iter().map(|stream| stream.prefix).sum()
    }

    pub fn num_tokens(&self) -> Tokens {
        self.num_tokens
    }

    /// What would be valid if the load broke now.
    pub fn valid_tokens(&self) -> Tokens {
        let landed = self.streams.iter().map(|stream| stream.plan.tokens_within(stream.prefix));
        // The last token stays missing until the load is complete. Its block's tail is not yet
        // zeroed, and an engine needs something to recompute, or to report as failed.
        let landed = landed.min().filter(|_| self.keeps_prefixes).unwrap_or_default();
        let last_step = self.streams.first().map(|stream| stream.plan.last_step());
        landed.min(last_step.unwrap_or_default()).max(self.cached)
    }

    pub fn outcome(&self, end: End) -> Outcome {
        let (status, valid_tokens, failure) = match (end, self.policy) {
            (End::Complete, _) => (Status::Loaded, self.num_tokens, None),
            (End::Cancelled, _) => (Status::Cancelled, self.valid_tokens(), None),
            (End::Broken(why), Policy::Fail) => (Status::Failed, self.valid_tokens(), Some(why)),
            (End::Broken(why), Policy::Recompute) => {
                (Status::Recompute, self.valid_tokens(), Some(why))
            }
        };
        Outcome { status, valid_tokens, failure }
    }
}
