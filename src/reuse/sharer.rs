//! Checks and hashes one rank's shares. It is apart from the index, so no lookup waits for hashing.

use std::{collections::HashMap, mem};

use super::{
    chain::{Hasher, MAX_TOKENS, Prompt},
    index::{Entry, Share, Shared},
    shape::Shape,
};
use crate::layout::{BlockId, Tokens};

/// The requests whose shares are sure to be continued. Up to twice as many are kept.
const REQUESTS: usize = 16_384;

/// A share that changes nothing.
#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    #[error("{given} block lists were given for the pool's {groups} groups; give one for each")]
    Groups { given: usize, groups: usize },
    #[error("block id {id} is outside group {group}'s blocks")]
    Outside { group: usize, id: u32 },
    #[error("its request is not known to have shared {0} tokens so far")]
    NothingToContinue(Tokens),
}

pub struct Sharer {
    shape: Shape,
    /// Where each request's chain has got to: the recent ones, and the older ones that go next.
    requests: [HashMap<String, Hasher>; 2],
}

impl Sharer {
    pub fn new(shape: Shape) -> Self {
        Self { shape, requests: Default::default() }
    }

    /// Names the whole blocks of a prefix. If `first` is not zero, the prompt and the lists begin
    /// there, and continue what `request` has shared.
    pub fn hash(
        &mut self,
        request: Option<&str>,
        first: Tokens,
        mut prompt: Prompt,
        lists: &[Vec<Shared>],
    ) -> Result<Share, ShareError> {
        let earlier = request.and_then(|request| self.forget(request));
        self.check(lists)?;
        let mut hasher = match first {
            Tokens(0) => Hasher::new(self.shape.identity, &prompt),
            _ => earlier
                .filter(|hasher| hasher.tokens() == first)
                .ok_or(ShareError::NothingToContinue(first))?,
        };
        let room = prompt.tokens().min(Tokens(MAX_TOKENS - first.0));
        prompt.truncate(self.shape.covered(room, lists.iter().map(Vec::len)));
        let before = hasher.last();
        let keys = hasher.extend(&prompt, self.shape.grain);
        if let Some(request) = request {
            self.remember(request, hasher);
        }
        let groups = self.shape.layout.groups().iter().zip(lists).map(|(group, list)| {
            let mut parent = before;
            let of_blocks = keys.chunks_exact((group.span() / self.shape.grain) as usize);
            let entries = of_blocks.zip(list).map(|(keys, &(block, generation))| {
                let parent = mem::replace(&mut parent, keys.last().copied());
                (block, Entry { generation, parent, keys: keys.into() })
            });
            entries.collect()
        });
        Ok(Share(groups.collect()))
    }

    fn check(&self, lists: &[Vec<Shared>]) -> Result<(), ShareError> {
        let groups = self.shape.layout.groups();
        if lists.len() != groups.len() {
            return Err(ShareError::Groups { given: lists.len(), groups: groups.len() });
        }
        for (group, (known, list)) in groups.iter().zip(lists).enumerate() {
            if let Some(&(BlockId(id), _)) = list.iter().find(|(id, _)| id.0 >= known.num_blocks) {
                return Err(ShareError::Outside { group, id });
            }
        }
        Ok(())
    }

    fn forget(&mut self, request: &str) -> Option<Hasher> {
        self.requests.iter_mut().find_map(|requests| requests.remove(request))
    }

    fn remember(&mut self, request: &str, hasher: Hasher) {
        let [recent, older] = &mut self.requests;
        if recent.len() >= REQUESTS {
            *older = mem::take(recent);
        }
        recent.insert(request.into(), hasher);
    }
}
