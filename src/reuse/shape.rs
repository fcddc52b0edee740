//! What reuse needs to know of a pool: where its blocks end.

use std::sync::Arc;

use super::chain::{Chain, LINK_TOKENS, MAX_TOKENS, Prompt};
use crate::{
    handoff::IdentityId,
    layout::{Kind, Layout, Tokens, gcd, lcm},
};

/// A pool whose blocks do not each stand for their own tokens.
#[derive(Debug, thiserror::Error)]
pub enum Unshareable {
    #[error(
        "reuse needs full attention or MLA, and group {group} is {what}; turn reuse off for this \
         model"
    )]
    Kind { group: usize, what: &'static str },
    #[error("the groups' blocks never end together within {MAX_TOKENS} tokens; turn reuse off")]
    Unaligned,
}

#[derive(Clone)]
pub struct Shape {
    pub(super) identity: IdentityId,
    pub(super) layout: Arc<Layout>,
    /// The fewest tokens that are whole blocks in every group.
    unit: u32,
    /// The tokens between two keys. Every block ends on one, and so does every link.
    pub(super) grain: u32,
}

impl Shape {
    pub fn new(identity: IdentityId, layout: Arc<Layout>) -> Result<Self, Unshareable> {
        let mut unit = 1;
        let mut grain = LINK_TOKENS;
        for (group, shape) in layout.groups().iter().enumerate() {
            match shape.kind {
                Kind::Full => {}
                Kind::Window(_) => Err(Unshareable::Kind { group, what: "a sliding window" })?,
                Kind::State => Err(Unshareable::Kind { group, what: "a state, as Mamba keeps" })?,
            }
            let span = shape.span();
            unit =
                lcm(unit, span).filter(|unit| *unit <= MAX_TOKENS).ok_or(Unshareable::Unaligned)?;
            grain = gcd(grain, span);
        }
        Ok(Self { identity, layout, unit, grain })
    }

    pub fn identity(&self) -> IdentityId {
        self.identity
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn unit(&self) -> u32 {
        self.unit
    }

    pub fn grain(&self) -> u32 {
        self.grain
    }

    /// Rounds down to whole blocks.
    pub fn whole(&self, tokens: Tokens) -> Tokens {
        Tokens(tokens.0 - tokens.0 % self.unit)
    }

    /// The whole blocks that both the tokens and lists of these lengths cover.
    pub fn covered(&self, tokens: Tokens, lists: impl IntoIterator<Item = usize>) -> Tokens {
        let groups = self.layout.groups().iter().zip(lists);
        let room = groups.map(|(group, blocks)| u64::from(group.span()) * blocks as u64);
        self.whole(Tokens(room.fold(tokens.0.into(), u64::min) as u32))
    }

    /// What this pool asks others with.
    pub fn chain(&self, prompt: &Prompt) -> Chain {
        Chain::of(self.identity, prompt, self.grain)
    }
}
