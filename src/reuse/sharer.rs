//! Checks and hashes one rank's shares. It is apart from the index, so no lookup waits for hashing.

use std::{collections::HashMap, mem};

use super::{
    chain::{Hasher, MAX_TOKENS, Prompt},
    ends::End,
    generation::Shared,
    index::{Entry, Share},
    shape::Shape,
};
use crate::layout::{BlockId, Group, Tokens};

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
    /// there, and continue what `request` has shared. There is a list for each of the pool's groups,
    /// with the group's own ids.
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
        let attention = self.shape.groups().filter(|(_, group)| !group.marks_an_end());
        let covered = self.shape.covered(room, attention.map(|(g, group)| (group, lists[g].len())));
        // A window or a state is of the last token that was given, and of no earlier one.
        let is_end = self.shape.has_ends() && covered == prompt.tokens() && !prompt.is_cut();
        prompt.truncate(covered);
        let before = hasher.last();
        let keys = hasher.extend(&prompt, self.shape.grain);
        let last = hasher.last().filter(|_| is_end);
        let end = last.and_then(|key| Some((key, self.end(hasher.tokens(), lists)?)));
        if let Some(request) = request {
            self.remember(request, hasher);
        }
        let attention = self.shape.groups().filter(|(_, group)| !group.marks_an_end());
        let groups = attention.map(|(g, group)| {
            let mut parent = before;
            let of_blocks = keys.chunks_exact((group.span() / self.shape.grain) as usize);
            let entries =
                of_blocks.zip(self.placed(g, &lists[g])).map(|(keys, (block, generation))| {
                    let parent = mem::replace(&mut parent, keys.last().copied());
                    (block, Entry { generation, parent, keys: keys.into() })
                });
            entries.collect()
        });
        Ok(Share { parent: before, groups: groups.collect(), end })
    }

    /// Returns `None` if a list lacks any block that is needed there.
    fn end(&self, tokens: Tokens, lists: &[Vec<Shared>]) -> Option<End> {
        let list = |(g, group): (usize, &Group)| {
            let needed = if group.marks_an_end() { group.kept_places(tokens).len() } else { 0 };
            Some(self.placed(g, &lists[g][lists[g].len().checked_sub(needed)?..]).collect())
        };
        Some(End { tokens, lists: self.shape.groups().map(list).collect::<Option<_>>()? })
    }

    fn placed(&self, group: usize, list: &[Shared]) -> impl Iterator<Item = Shared> {
        list.iter().map(move |(id, generation)| (self.shape.table().place(group, *id), *generation))
    }

    fn check(&self, lists: &[Vec<Shared>]) -> Result<(), ShareError> {
        let groups = self.shape.table().groups();
        if lists.len() != groups {
            return Err(ShareError::Groups { given: lists.len(), groups });
        }
        for (group, known) in self.shape.groups() {
            if let Some(&(BlockId(id), _)) =
                lists[group].iter().find(|(id, _)| id.0 >= known.num_blocks)
            {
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
