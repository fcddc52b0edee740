//! Names each prefix of a prompt by a digest of the identity, the context and all its tokens.
//!
//! A prefix's key does not depend on anyone's block size, so engines with unequal blocks meet.

use std::fmt;

use bytes::Bytes;
use sha2::{Digest as _, Sha256};

use crate::{
    handoff::IdentityId,
    layout::{Tokens, lcm},
};

/// The tokens between two links of the chain.
pub(super) const LINK_TOKENS: u32 = 16;
/// The most keys in one question. It also makes for the longest prompt that is reused.
pub const MAX_KEYS: usize = 1 << 16;
pub(super) const MAX_TOKENS: u32 = MAX_KEYS as u32 * LINK_TOKENS;
const TOKEN_BYTES: usize = 8;

/// Half of a link. It is enough to fetch its prefix, so it is never printed, and it is not enough
/// to work out the key of a longer one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

/// Token ids, and whatever else decides their pages.
#[derive(Clone)]
pub struct Prompt {
    token_ids: Bytes,
    context: Bytes,
    is_cut: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("token ids have {TOKEN_BYTES} bytes each, and {0} bytes were given")]
pub struct PromptError(usize);

impl Prompt {
    /// The ids are little-endian. Those beyond the longest prompt that is reused are dropped.
    pub fn new(mut token_ids: Bytes, context: Bytes) -> Result<Self, PromptError> {
        if !token_ids.len().is_multiple_of(TOKEN_BYTES) {
            return Err(PromptError(token_ids.len()));
        }
        let is_cut = token_ids.len() > MAX_TOKENS as usize * TOKEN_BYTES;
        token_ids.truncate(MAX_TOKENS as usize * TOKEN_BYTES);
        Ok(Self { token_ids, context, is_cut })
    }

    /// Whether it was given more tokens than are reused.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    pub fn tokens(&self) -> Tokens {
        Tokens((self.token_ids.len() / TOKEN_BYTES) as u32)
    }

    /// Keeps at most this many tokens.
    pub fn truncate(&mut self, tokens: Tokens) {
        self.token_ids.truncate(tokens.0 as usize * TOKEN_BYTES);
    }
}

/// The end of a chain, to which more tokens can be added.
#[derive(Clone)]
pub struct Hasher {
    /// It has been given the last link, and the tokens since.
    open: Sha256,
    tokens: u32,
    last: Option<Key>,
}

impl Hasher {
    /// Begins the chain of a prompt, before its first token.
    pub fn new(identity: IdentityId, prompt: &Prompt) -> Self {
        let root = Sha256::new()
            .chain_update("kvferry prefix")
            .chain_update(identity.0)
            .chain_update(&prompt.context)
            .finalize();
        Self { open: Sha256::new_with_prefix(root), tokens: 0, last: None }
    }

    pub fn tokens(&self) -> Tokens {
        Tokens(self.tokens)
    }

    /// The key of all the tokens so far, unless there are none.
    pub(super) fn last(&self) -> Option<Key> {
        self.last
    }

    /// Adds the prompt's whole grains, and returns the key after each. The grain must divide both a
    /// link and the tokens so far.
    pub(super) fn extend(&mut self, prompt: &Prompt, grain: u32) -> Vec<Key> {
        let add = |tokens: &[u8]| {
            self.open.update(tokens);
            self.tokens += grain;
            let digest = self.open.clone().finalize();
            if self.tokens.is_multiple_of(LINK_TOKENS) {
                self.open = Sha256::new_with_prefix(digest);
            }
            *self.last.insert(Key(std::array::from_fn(|at| digest[at])))
        };
        prompt.token_ids.chunks_exact(grain as usize * TOKEN_BYTES).map(add).collect()
    }
}

/// The keys of a prompt's prefixes of one, two, and so on grains.
#[derive(Clone, PartialEq, Eq)]
pub struct Chain {
    grain: u32,
    keys: Vec<Key>,
}

impl Chain {
    pub(super) const EMPTY: Self = Self { grain: LINK_TOKENS, keys: Vec::new() };

    /// A prompt that would have too many keys gets a coarser grain.
    pub(super) fn of(identity: IdentityId, prompt: &Prompt, grain: u32) -> Self {
        let is_long = (prompt.tokens().0 / grain) as usize > MAX_KEYS;
        let grain = if is_long { LINK_TOKENS } else { grain };
        Self { grain, keys: Hasher::new(identity, prompt).extend(prompt, grain) }
    }

    /// A chain that a peer has sent, unless it cannot be one.
    pub fn from_keys(grain: u32, keys: Vec<Key>) -> Option<Self> {
        let is_valid = grain > 0 && LINK_TOKENS.is_multiple_of(grain) && keys.len() <= MAX_KEYS;
        is_valid.then_some(Self { grain, keys })
    }

    pub fn grain(&self) -> u32 {
        self.grain
    }

    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// The key of its first `tokens`, which must be whole links, if it has so many.
    pub fn key_of(&self, tokens: Tokens) -> Option<Key> {
        self.keys.get((tokens.0 / self.grain).checked_sub(1)? as usize).copied()
    }

    /// The prefixes that are whole units and have a key here, the longest first.
    pub fn backwards(&self, unit: u32) -> impl Iterator<Item = (Tokens, Key)> {
        let step =
            lcm(unit, self.grain).map_or(usize::MAX, |tokens| (tokens / self.grain) as usize);
        let at = move |count: usize| {
            (Tokens((count * step) as u32 * self.grain), self.keys[count * step - 1])
        };
        (1..=self.keys.len() / step).rev().map(at)
    }

    /// The key of exactly these tokens, if it has one.
    pub fn key_at(&self, tokens: Tokens) -> Option<Key> {
        self.key_of(tokens).filter(|_| tokens.0.is_multiple_of(self.grain))
    }

    pub(super) fn first(&self, tokens: Tokens) -> Self {
        let keys = self.keys.iter().take((tokens.0 / self.grain) as usize);
        Self { grain: self.grain, keys: keys.copied().collect() }
    }

    /// Its keys at a coarser grain, or `None` for a finer one.
    pub fn keys_at(&self, grain: u32) -> Option<Vec<Key>> {
        let step = (grain >= self.grain).then(|| (grain / self.grain) as usize)?;
        Some(self.keys.iter().skip(step - 1).step_by(step).copied().collect())
    }

    pub fn tokens(&self) -> Tokens {
        Tokens(self.grain * self.keys.len() as u32)
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chain({} tokens)", self.tokens())
    }
}
