//! What reuse needs to know of a pool: which of its groups take part, and where their blocks end.

use std::{collections::BTreeMap, sync::Arc};

use super::chain::{Chain, LINK_TOKENS, MAX_TOKENS, Prompt};
use crate::{
    handoff::IdentityId,
    layout::{BlockId, Group, Kind, Layout, Tokens, gcd, lcm},
};

#[derive(Debug, thiserror::Error)]
pub enum Unshareable {
    #[error("the groups' blocks never end together within {MAX_TOKENS} tokens; turn reuse off")]
    Unaligned,
    #[error("reuse is described for {given} groups, and the layout has {groups}; describe each")]
    Groups { given: usize, groups: usize },
    #[error("reuse leaves out every group; turn it off, or let one take part")]
    Empty,
}

/// How one of a pool's groups takes part.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupReuse {
    pub is_left_out: bool,
    pub id_space: u32,
}

/// Where the generations of a pool's blocks are.
#[derive(Clone, Debug)]
pub struct Table {
    /// For each group, the place of its first block.
    firsts: Vec<u32>,
    pub blocks: u32,
}

impl Table {
    /// Each group is given by its number of blocks and its id space.
    pub fn new(groups: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let mut spaces = BTreeMap::<u32, u32>::new();
        for (blocks, space) in groups.clone() {
            spaces.entry(space).and_modify(|most| *most = blocks.max(*most)).or_insert(blocks);
        }
        let mut blocks = 0u32;
        for space in spaces.values_mut() {
            (*space, blocks) = (blocks, blocks.saturating_add(*space));
        }
        Self { firsts: groups.map(|(_, space)| spaces[&space]).collect(), blocks }
    }

    /// Where a block of a group is. A group that the pool lacks has no place.
    pub fn place(&self, group: usize, BlockId(id): BlockId) -> BlockId {
        BlockId(self.firsts.get(group).map_or(u32::MAX, |first| first.saturating_add(id)))
    }

    /// The same for one list of each group.
    pub fn places<'a>(&'a self, lists: &'a [Vec<BlockId>]) -> impl Iterator<Item = BlockId> {
        let of_group =
            move |(g, list): (usize, &'a Vec<_>)| list.iter().map(move |id| self.place(g, *id));
        lists.iter().enumerate().flat_map(of_group)
    }

    pub fn groups(&self) -> usize {
        self.firsts.len()
    }
}

#[derive(Clone)]
pub struct Shape {
    pub(super) identity: IdentityId,
    /// It has only the groups that take part.
    pub(super) layout: Arc<Layout>,
    /// Their places among the pool's groups.
    taking_part: Arc<[usize]>,
    table: Arc<Table>,
    /// The fewest tokens that are whole blocks in every group.
    unit: u32,
    /// The tokens between two keys. Every block ends on one, and so does every link.
    pub(super) grain: u32,
}

impl Shape {
    pub fn new(identity: IdentityId, layout: Arc<Layout>) -> Result<Self, Unshareable> {
        Self::with(identity, layout, &[])
    }

    /// `reuse` has an entry for each group, or none.
    pub fn with(
        identity: IdentityId,
        pool: Arc<Layout>,
        reuse: &[GroupReuse],
    ) -> Result<Self, Unshareable> {
        let groups = pool.groups().len();
        if ![0, groups].contains(&reuse.len()) {
            return Err(Unshareable::Groups { given: reuse.len(), groups });
        }
        let reuse = |g: usize| reuse.get(g).copied().unwrap_or_default();
        let table =
            Table::new((0..groups).map(|g| (pool.groups()[g].num_blocks, reuse(g).id_space)));
        let taking_part: Arc<[_]> = (0..groups).filter(|g| !reuse(*g).is_left_out).collect();
        let layout = match taking_part.len() == groups {
            true => pool,
            false => Arc::new(pool.only(&taking_part).map_err(|_| Unshareable::Empty)?),
        };
        // A state has no blocks of tokens, so with nothing else a prefix may end on any link.
        let paged = layout.groups().iter().filter(|group| group.kind != Kind::State);
        let mut spans = paged.map(Group::span);
        let first = spans.next().unwrap_or(LINK_TOKENS);
        let grain = spans.clone().fold(gcd(LINK_TOKENS, first), gcd);
        let unit = spans.try_fold(first, lcm).filter(|unit| *unit <= MAX_TOKENS);
        let unit = unit.ok_or(Unshareable::Unaligned)?;
        Ok(Self { identity, layout, taking_part, table: Arc::new(table), unit, grain })
    }

    pub fn identity(&self) -> IdentityId {
        self.identity
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn unit(&self) -> u32 {
        self.unit
    }

    pub fn grain(&self) -> u32 {
        self.grain
    }

    /// Whether its prefixes can end only at end points.
    pub fn has_ends(&self) -> bool {
        !self.layout.keeps_prefixes()
    }

    pub fn leaves_out_groups(&self) -> bool {
        self.taking_part.len() < self.table.groups()
    }

    /// Each group that takes part, with its place among the pool's.
    pub fn groups(&self) -> impl Iterator<Item = (usize, &Group)> + Clone {
        self.taking_part.iter().copied().zip(self.layout.groups())
    }

    /// The first group of attention that takes part.
    pub fn attention(&self) -> Option<(usize, &Group)> {
        self.groups().find(|(_, group)| !group.marks_an_end())
    }

    /// Those that take part, of lists for each of the pool's groups.
    pub fn select<T: Clone>(&self, lists: &[T]) -> Vec<T> {
        self.taking_part.iter().filter_map(|g| lists.get(*g).cloned()).collect()
    }

    /// The reverse, with empty lists for the others.
    pub fn spread<T>(&self, lists: Vec<Vec<T>>) -> Vec<Vec<T>> {
        let mut all: Vec<_> = (0..self.table.groups()).map(|_| Vec::new()).collect();
        self.taking_part.iter().zip(lists).for_each(|(g, list)| all[*g] = list);
        all
    }

    /// Rounds down to whole blocks.
    pub fn whole(&self, tokens: Tokens) -> Tokens {
        Tokens(tokens.0 - tokens.0 % self.unit)
    }

    /// The whole blocks that both the tokens and these groups' lists of these lengths cover.
    pub fn covered<'a>(
        &self,
        tokens: Tokens,
        lists: impl IntoIterator<Item = (&'a Group, usize)>,
    ) -> Tokens {
        let room = lists.into_iter().map(|(group, blocks)| u64::from(group.span()) * blocks as u64);
        self.whole(Tokens(room.fold(tokens.0.into(), u64::min) as u32))
    }

    /// What this pool asks others with.
    pub fn chain(&self, prompt: &Prompt) -> Chain {
        Chain::of(self.identity, prompt, self.grain)
    }
}
