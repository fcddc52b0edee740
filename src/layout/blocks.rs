//! A request's block lists. Every id in one lies inside its pool.

use super::{Kind, Layout, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

/// Block lists that do not fit their pool or their prompt: the worker's mistake.
#[derive(Debug, thiserror::Error)]
pub enum BlocksError {
    #[error("{given} block lists were given for the pool's {groups} groups; give one for each")]
    Groups { given: usize, groups: usize },
    #[error("{tokens} tokens need {needed} block ids in group {group}, but {given} were given")]
    TooFew { group: usize, tokens: Tokens, needed: usize, given: usize },
    #[error("block id {id} is outside group {group}'s {num_blocks} blocks")]
    Outside { group: usize, id: u32, num_blocks: u32 },
    #[error("block id {id} is given twice in group {group}; each needs a block of its own")]
    Twice { group: usize, id: u32 },
}

/// One list per group, holding the first `ready` tokens of a prompt.
#[derive(Debug)]
pub struct Blocks {
    lists: Vec<Vec<BlockId>>,
    ready: Tokens,
}

impl Blocks {
    /// Window and state groups count only once `ready` has reached `num_tokens`.
    pub fn new(
        layout: &Layout,
        mut lists: Vec<Vec<BlockId>>,
        ready: Tokens,
        num_tokens: Tokens,
    ) -> Result<Self, BlocksError> {
        let groups = layout.groups();
        if lists.len() != groups.len() {
            return Err(BlocksError::Groups { given: lists.len(), groups: groups.len() });
        }
        for (group, (shape, list)) in groups.iter().zip(&mut lists).enumerate() {
            let counts = shape.kind == Kind::Full || ready >= num_tokens;
            let needed = if counts { ready.0.div_ceil(shape.span()) as usize } else { 0 };
            if list.len() < needed {
                return Err(BlocksError::TooFew {
                    group,
                    tokens: ready,
                    needed,
                    given: list.len(),
                });
            }
            if shape.kind == Kind::State {
                list.reverse();
            }
            list.truncate(needed);
            list.shrink_to_fit();
            let num_blocks = shape.num_blocks;
            if let Some(&BlockId(id)) = list.iter().find(|id| id.0 >= num_blocks) {
                return Err(BlocksError::Outside { group, id, num_blocks });
            }
        }
        Ok(Self { lists, ready })
    }

    /// For each group, the blocks that a load writes. None may be written twice.
    pub fn written(
        &self,
        layout: &Layout,
        cached: Tokens,
    ) -> Result<Vec<Vec<BlockId>>, BlocksError> {
        self.written_if(layout, cached, self.ready)
    }

    /// The same for a load that may end as early as `soonest`, with its windows there.
    pub fn written_if(
        &self,
        layout: &Layout,
        cached: Tokens,
        soonest: Tokens,
    ) -> Result<Vec<Vec<BlockId>>, BlocksError> {
        let mut lists = Vec::new();
        for (group, (shape, list)) in layout.groups().iter().zip(&self.lists).enumerate() {
            let first = shape.first_kept(soonest).max(cached.0) / shape.span();
            let mut written = list.get(first as usize..).unwrap_or_default().to_vec();
            written.sort_unstable();
            if let Some(pair) = written.windows(2).find(|pair| pair[0] == pair[1]) {
                return Err(BlocksError::Twice { group, id: pair[0].0 });
            }
            lists.push(written);
        }
        Ok(lists)
    }

    /// Whether these lists only add to `earlier` ones.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.ready >= earlier.ready
            && self.lists.iter().zip(&earlier.lists).all(|(new, old)| new.starts_with(old))
    }

    pub fn ready(&self) -> Tokens {
        self.ready
    }

    pub(super) fn list(&self, group: usize) -> &[BlockId] {
        self.lists.get(group).map_or(&[], Vec::as_slice)
    }
}
