//! A pool's shape, as data.
//!
//! A [`Layout`] exists only once validated, so the planner's arithmetic cannot overflow on it.
//! Validation also folds two special cases into the general one: an opaque page is one large cell,
//! and a state is one cell that stands for every token.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::{Range, Rem},
};

use super::Tokens;

const MAX_GROUPS: usize = 256;
const MAX_PARTS: usize = 4096;
const MAX_HEADS: u32 = 1 << 16;
const MAX_MADE_WITH: usize = 16;
const MAX_NAME_BYTES: usize = 1024;
const MAX_REGION_BYTES: u64 = 1 << 47;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Full,
    Window(Tokens),
    State,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("full"),
            Self::Window(tokens) => write!(f, "window of {tokens}"),
            Self::State => f.write_str("state"),
        }
    }
}

/// Decode context parallelism: which of a prompt's cells a rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dcp {
    pub size: u32,
    pub rank: u32,
    /// Tokens as given to [`Layout::new`], cells from then on.
    pub interleave: u32,
}

impl Dcp {
    /// A rank that holds every cell.
    pub const NONE: Self = Self { size: 1, rank: 0, interleave: 1 };

    pub(super) fn is_valid(self) -> bool {
        let round = u64::from(self.size) * u64::from(self.interleave);
        self.rank < self.size && (1..=u64::from(Tokens::MAX.0)).contains(&round)
    }

    /// The first unbroken stretch of held cells at or after `cell`.
    pub(super) fn stretch_from(self, cell: u32) -> Range<u32> {
        if self.size == 1 {
            return cell..u32::MAX;
        }
        let round = self.size * self.interleave;
        let mut start = cell - cell % round + self.rank * self.interleave;
        if cell >= start + self.interleave {
            start += round;
        }
        start.max(cell)..start + self.interleave
    }

    /// How many held cells come before the held cell `cell`.
    pub(super) fn position(self, cell: u32) -> u32 {
        cell / (self.size * self.interleave) * self.interleave + cell % self.interleave
    }
}

/// Where `bytes` bytes of every cell of a layer lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub region: u32,
    pub offset: u64,
    pub bytes: u64,
    pub block_stride: u64,
    pub head_stride: u64,
    pub token_stride: u64,
}

impl Part {
    /// Whether a head's cells lie closer together than a cell's heads.
    pub(super) fn is_head_major(&self) -> bool {
        self.head_stride >= self.token_stride
    }
}

/// What the two sides of a handoff are matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerId {
    pub index: u32,
    pub cache: u32,
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cache {
            0 => write!(f, "layer {}", self.index),
            cache => write!(f, "layer {} (cache {cache})", self.index),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub id: LayerId,
    pub parts: Vec<Part>,
}

impl Layer {
    pub fn cell_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }
}

/// Layers that share one block list.
#[derive(Clone, Debug)]
pub struct Group {
    pub kind: Kind,
    pub num_blocks: u32,
    pub block_tokens: u32,
    /// The model's total.
    pub heads: u32,
    /// This rank's share of them.
    pub held: Range<u32>,
    pub dcp: Dcp,
    pub tokens_per_cell: u32,
    pub format: String,
    /// Not empty where pages are opaque.
    pub packing: String,
    pub layers: Vec<Layer>,
}

impl Group {
    /// The tokens that one block id covers, over all DCP ranks.
    pub fn span(&self) -> u32 {
        self.block_tokens * self.dcp.size
    }

    /// Whether it describes one point in a prompt, as a window and a state do.
    pub fn marks_an_end(&self) -> bool {
        self.kind != Kind::Full
    }

    /// The places in its block list that it keeps of a prompt.
    pub fn kept_places(&self, num_tokens: Tokens) -> Range<usize> {
        let span = self.span();
        (self.first_kept(num_tokens) / span) as usize..num_tokens.0.div_ceil(span) as usize
    }

    pub(super) fn block_cells(&self) -> u32 {
        self.block_tokens / self.tokens_per_cell
    }

    /// The number of cells that the first `tokens` tokens touch.
    pub(super) fn cells(&self, tokens: u32) -> u32 {
        tokens.div_ceil(self.tokens_per_cell)
    }

    /// The first token of the first block that this group keeps of a prompt.
    pub(super) fn first_kept(&self, num_tokens: Tokens) -> u32 {
        match self.kind {
            Kind::Window(window) => self.block_start(num_tokens.0.saturating_sub(window.0)),
            Kind::Full | Kind::State => 0,
        }
    }

    /// The first token of the cell that holds a token.
    pub(super) fn cell_start(&self, token: u32) -> u32 {
        token - token % self.tokens_per_cell
    }

    fn block_start(&self, token: u32) -> u32 {
        token - token % self.span()
    }

    /// A part's axes as (count, stride): block, head and cell.
    pub(super) fn axes(&self, part: &Part) -> [(u64, u64); 3] {
        [
            (self.num_blocks.into(), part.block_stride),
            (self.held.len() as u64, part.head_stride),
            (self.block_cells().into(), part.token_stride),
        ]
    }

    /// One past a part's last byte.
    pub(super) fn end(&self, part: &Part) -> Option<u64> {
        self.axes(part).iter().try_fold(part.offset.checked_add(part.bytes)?, |end, axis| {
            end.checked_add((axis.0 - 1).checked_mul(axis.1)?)
        })
    }

    fn check_counts(&self) -> Result<(), String> {
        let Self { heads, block_tokens, tokens_per_cell, dcp, .. } = *self;
        if self.num_blocks == 0 || block_tokens == 0 || self.layers.is_empty() {
            return Err(
                "num_blocks, block_tokens and its number of layers must be at least 1".into()
            );
        }
        if self.held.is_empty() || self.held.end > heads || heads > MAX_HEADS {
            return Err(format!(
                "it holds heads {:?} of {heads}; it needs one or more, inside a total of at most \
                 {MAX_HEADS}",
                self.held
            ));
        }
        if self.format.is_empty() || self.format.len().max(self.packing.len()) > MAX_NAME_BYTES {
            return Err(format!(
                "format must name the cells' contents, such as \"bfloat16\"; it and packing may \
                 have {MAX_NAME_BYTES} bytes"
            ));
        }
        if self.kind == Kind::Window(Tokens(0)) {
            return Err("a window needs window_tokens".into());
        }
        if !dcp.is_valid() || u64::from(block_tokens) * u64::from(dcp.size) > Tokens::MAX.0.into() {
            return Err(format!(
                "dcp_rank {} must be below dcp_size {}, and one block id may cover at most {} tokens",
                dcp.rank,
                dcp.size,
                Tokens::MAX
            ));
        }
        if !block_tokens.is_multiple_of(tokens_per_cell) {
            return Err(format!(
                "tokens_per_cell {tokens_per_cell} does not divide block_tokens {block_tokens}"
            ));
        }
        Ok(())
    }

    fn normalize(&mut self) -> Result<(), String> {
        self.check_counts()?;
        if self.kind == Kind::State {
            (self.block_tokens, self.tokens_per_cell) = (Tokens::MAX.0, Tokens::MAX.0);
            self.dcp = Dcp::NONE;
        }
        for layer in &self.layers {
            let fits = |part: &Part| {
                let strides = part.block_stride.max(part.head_stride).max(part.token_stride);
                part.bytes > 0 && self.end(part).is_some_and(|e| e.max(strides) <= MAX_REGION_BYTES)
            };
            if layer.parts.is_empty() || !layer.parts.iter().all(fits) {
                return Err(format!("{} is empty, or its offsets and strides overflow", layer.id));
            }
        }
        if !self.packing.is_empty() && self.block_cells() > 1 {
            let cells = u64::from(self.block_cells());
            for part in self.layers.iter_mut().flat_map(|layer| &mut layer.parts) {
                if part.token_stride != part.bytes {
                    return Err("an opaque page must be contiguous: token_stride = bytes".into());
                }
                part.bytes *= cells;
            }
            self.tokens_per_cell = self.block_tokens;
        }
        let Self { block_tokens, tokens_per_cell, dcp: Dcp { size, interleave, .. }, .. } = *self;
        if size == 1 {
            self.dcp = Dcp::NONE;
        } else if block_tokens.is_multiple_of(interleave)
            && interleave.is_multiple_of(tokens_per_cell)
        {
            self.dcp.interleave /= tokens_per_cell;
        } else {
            return Err(format!(
                "dcp_interleave {interleave} must divide block_tokens {block_tokens}, and must not \
                 split a cell or opaque page of {tokens_per_cell} tokens"
            ));
        }
        Ok(())
    }
}

/// A layout that describes no real pool.
#[derive(Debug, thiserror::Error)]
#[error("invalid layout: {0}")]
pub struct LayoutError(pub String);

/// What else decides the cells' contents, by name.
pub type MadeWith = BTreeMap<String, String>;

#[derive(Debug)]
pub struct Layout {
    layers: u32,
    groups: Vec<Group>,
    /// Each layer's group, and its position there.
    places: BTreeMap<LayerId, (usize, usize)>,
    made_with: MadeWith,
}

impl Layout {
    /// `layers` is the model's total, over all pipeline stages.
    pub fn new(layers: u32, mut groups: Vec<Group>) -> Result<Self, LayoutError> {
        let parts: usize = groups.iter().flat_map(|g| &g.layers).map(|l| l.parts.len()).sum();
        if !(1..=MAX_GROUPS).contains(&groups.len()) || parts > MAX_PARTS {
            return Err(LayoutError(format!(
                "it has {} groups and {parts} parts; a pool has 1 to {MAX_GROUPS} groups and at \
                 most {MAX_PARTS} parts",
                groups.len()
            )));
        }
        let mut places = BTreeMap::new();
        for (g, group) in groups.iter_mut().enumerate() {
            group.normalize().map_err(|why| LayoutError(format!("group {g}: {why}")))?;
            for (l, Layer { id, .. }) in group.layers.iter().enumerate() {
                if id.index >= layers {
                    return Err(LayoutError(format!(
                        "{id} is outside the model's {layers} layers"
                    )));
                }
                if places.insert(*id, (g, l)).is_some() {
                    return Err(LayoutError(format!("{id} is listed twice")));
                }
            }
        }
        Ok(Self { layers, groups, places, made_with: BTreeMap::new() })
    }

    /// Adds names and values that a peer must share, unless it leaves the name out.
    pub fn and_made_with(mut self, made_with: MadeWith) -> Result<Self, LayoutError> {
        let longest = made_with.iter().map(|(name, value)| name.len().max(value.len())).max();
        if made_with.len() > MAX_MADE_WITH || longest > Some(MAX_NAME_BYTES) {
            return Err(LayoutError(format!(
                "made_with may have {MAX_MADE_WITH} entries, whose names and values may have \
                 {MAX_NAME_BYTES} bytes"
            )));
        }
        self.made_with = made_with;
        Ok(self)
    }

    /// The same pool with only some of its groups, which must not be none.
    pub fn only(&self, groups: &[usize]) -> Result<Self, LayoutError> {
        let group =
            |g: &usize| Group { dcp: self.groups[*g].dcp_in_tokens(), ..self.groups[*g].clone() };
        Self::new(self.layers, groups.iter().map(group).collect())?
            .and_made_with(self.made_with.clone())
    }

    pub fn made_with(&self) -> &MadeWith {
        &self.made_with
    }

    pub fn layers(&self) -> u32 {
        self.layers
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// Whether part of a load is worth anything. Windows and states load whole or not at all.
    pub fn keeps_prefixes(&self) -> bool {
        !self.groups.iter().any(Group::marks_an_end)
    }

    /// How many of a load's cached tokens stay right, whatever it writes.
    ///
    /// A cell is written whole, so one that also has later tokens puts its cached ones at risk. An
    /// opaque page is such a cell, and so is a state. The answer ends where a cell of every group
    /// does, so that a further load from there risks no more.
    pub fn untouched(&self, cached: Tokens) -> Tokens {
        let unit = self.groups.iter().map(|group| group.tokens_per_cell).try_fold(1, lcm);
        let whole_cells = unit.map_or(0, |unit| cached.0 - cached.0 % unit);
        // An engine has a window only for where its cache ends, and not for any earlier token.
        Tokens(if whole_cells == cached.0 || self.keeps_prefixes() { whole_cells } else { 0 })
    }

    /// Whether it has a part of each of the model's layers.
    pub fn has_all_layers(&self) -> bool {
        let indices: BTreeSet<_> = self.places.keys().map(|id| id.index).collect();
        indices.len() == self.layers as usize
    }

    pub(super) fn place(&self, id: LayerId) -> Option<(usize, usize)> {
        self.places.get(&id).copied()
    }
}

pub(crate) fn gcd<T: Copy + Default + Eq + Rem<Output = T>>(a: T, b: T) -> T {
    if b == T::default() { a } else { gcd(b, a % b) }
}

/// The least common multiple, unless it overflows.
pub(crate) fn lcm(a: u32, b: u32) -> Option<u32> {
    (b / gcd(a, b)).checked_mul(a)
}
