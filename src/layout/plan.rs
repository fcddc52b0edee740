//! Maps a share's byte stream onto one side's pool.
//!
//! The stream's order depends on neither side's block size or strides, so each side plans alone and
//! any range can be planned without the ranges before it. The order is: the full groups, one step
//! of tokens at a time, then window and state groups likewise; within a step by section, layer and
//! piece; then by head and cell.

use std::{ops::Range, sync::Arc};

use super::{Blocks, Dcp, Group, Kind, Layout, Part, Run, Tokens, runs::Clip};

/// Keeps the table of steps small, however small the blocks.
pub(super) const MIN_STEP: u32 = 8;
const MAX_TILES: usize = 1 << 16;
/// Bounds the planning that one share can ask for, in tokens times sections.
const MAX_WORK: u64 = 1 << 28;

/// Some heads of some layers of one group, as one side sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub group: usize,
    /// Positions in the group.
    pub layers: Vec<usize>,
    /// Model-wide.
    pub heads: Range<u32>,
    pub first_cell: u32,
    /// Only cells that the other side holds too are in the stream.
    pub other: Dcp,
    pub head_major: bool,
    /// A cell is cut wherever either side's parts end. These are the pieces' sizes.
    pub pieces: Vec<u64>,
}

/// What one consumer rank takes from one producer rank, as one side sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    pub step: Tokens,
    pub sections: Vec<Section>,
}

/// A share or a range that does not fit this side. Only a faulty peer sends one.
#[derive(Debug, thiserror::Error)]
#[error("the peer asked for {0}")]
pub struct PlanError(&'static str);

/// Cells of one block at evenly spaced positions.
#[derive(Clone, Copy)]
struct Segment {
    /// An index into the block list.
    block: u32,
    position: u32,
    cells: u32,
    spacing: u32,
}

/// A section, with each piece of each layer located in the pool.
struct Located {
    group: usize,
    heads: u64,
    first_cell: u32,
    other: Dcp,
    head_major: bool,
    tiles: Vec<Part>,
    /// The bytes of one cell position, over all heads and tiles.
    column_bytes: u64,
}

pub struct Plan {
    layout: Arc<Layout>,
    num_tokens: Tokens,
    step: u32,
    /// The full groups' sections, and the others.
    passes: [Vec<Located>; 2],
    steps_per_pass: usize,
    /// The stream offset at which each step ends.
    ends: Vec<u64>,
}

impl Plan {
    pub fn new(layout: Arc<Layout>, share: &Share, num_tokens: Tokens) -> Result<Self, PlanError> {
        let tiles: usize = share.sections.iter().map(|s| s.layers.len() * s.pieces.len()).sum();
        let work = u64::from(num_tokens.0) * share.sections.len() as u64;
        if tiles > MAX_TILES || work > MAX_WORK || num_tokens > Tokens::MAX {
            return Err(PlanError("too large a share"));
        }
        if !(MIN_STEP..=Tokens::MAX.0).contains(&share.step.0) {
            return Err(PlanError("a step out of range"));
        }
        let mut passes = [Vec::new(), Vec::new()];
        for section in &share.sections {
            let located = locate(&layout, section).ok_or(PlanError("cells that are not here"))?;
            passes[usize::from(layout.groups()[section.group].kind != Kind::Full)].push(located);
        }
        let steps_per_pass = num_tokens.0.div_ceil(share.step.0) as usize;
        let steps = steps_per_pass * if passes[1].is_empty() { 1 } else { 2 };
        let ends = Vec::with_capacity(steps);
        let mut plan =
            Self { layout, num_tokens, step: share.step.0, passes, steps_per_pass, ends };
        let (mut end, mut segments) = (0u64, Vec::new());
        for step in 0..steps {
            for section in plan.sections(step) {
                let cells = plan.segments(section, step, &mut segments);
                end = (cells.checked_mul(section.column_bytes))
                    .and_then(|bytes| end.checked_add(bytes))
                    .filter(|end| *end < 1 << 60)
                    .ok_or(PlanError("too large a share"))?;
            }
            plan.ends.push(end);
        }
        Ok(plan)
    }

    /// The stream's length.
    pub fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// How much of the stream may be read once `ready` tokens are written.
    pub fn bytes_ready(&self, ready: Tokens) -> u64 {
        if ready >= self.num_tokens {
            return self.bytes();
        }
        let whole_cells = |section: &Located| {
            ready.0 - ready.0 % self.layout.groups()[section.group].tokens_per_cell
        };
        let steps = self.passes[0].iter().map(whole_cells).min().unwrap_or(0) / self.step;
        self.start(steps as usize)
    }

    /// The tokens whose full-attention cells all lie in the stream's first `bytes` bytes.
    pub fn tokens_within(&self, bytes: u64) -> Tokens {
        let steps = self.ends[..self.steps_per_pass].partition_point(|end| *end <= bytes);
        Tokens(steps as u32 * self.step).min(self.num_tokens)
    }

    /// The tokens of all the steps that a range of a stream of full-attention cells touches.
    pub fn tokens_of(&self, range: &Range<u64>) -> Range<Tokens> {
        let last = self.tokens_within(range.end.saturating_sub(1));
        self.tokens_within(range.start)..Tokens(last.0 + self.step).min(self.num_tokens)
    }

    /// The first token of the last step.
    pub fn last_step(&self) -> Tokens {
        Tokens(self.steps_per_pass.saturating_sub(1) as u32 * self.step)
    }

    /// Where a range of the stream lies in the pool.
    pub fn runs(&self, blocks: &Blocks, range: Range<u64>) -> Result<Vec<Run>, PlanError> {
        if range.is_empty() || range.end > self.bytes_ready(blocks.ready()) {
            return Err(PlanError("bytes beyond those that are ready"));
        }
        let mut step = self.ends.partition_point(|end| *end <= range.start);
        let mut clip = Clip::new(self.start(step), range);
        let mut segments = Vec::new();
        while !clip.is_full() {
            for section in self.sections(step) {
                let cells = self.segments(section, step, &mut segments);
                if !clip.skip(cells * section.column_bytes) {
                    section.emit(blocks, &segments, cells, &mut clip)?;
                }
            }
            step += 1;
        }
        Ok(clip.runs)
    }

    fn start(&self, step: usize) -> u64 {
        step.checked_sub(1).map_or(0, |before| self.ends[before])
    }

    fn sections(&self, step: usize) -> &[Located] {
        &self.passes[usize::from(step >= self.steps_per_pass)]
    }

    fn segments(&self, section: &Located, step: usize, out: &mut Vec<Segment>) -> u64 {
        let group = &self.layout.groups()[section.group];
        let first = (step % self.steps_per_pass) as u32 * self.step;
        let end = (first + self.step).min(self.num_tokens.0);
        let cells = group.cells(first).max(section.first_cell)..group.cells(end);
        segments(group, section.other, cells, out)
    }
}

/// Where all heads and layers of some cells of a group lie in the pool.
pub(super) fn cell_runs(
    layout: &Layout,
    group: usize,
    blocks: &Blocks,
    cells: Range<u32>,
) -> Result<Vec<Run>, PlanError> {
    let shape = &layout.groups()[group];
    let tiles: Vec<Part> = shape.layers.iter().flat_map(|l| l.parts.iter().copied()).collect();
    let all = Located {
        group,
        heads: shape.held.len() as u64,
        first_cell: 0,
        other: Dcp::NONE,
        head_major: tiles[0].is_head_major(),
        tiles,
        column_bytes: 0,
    };
    let (mut found, mut clip) = (Vec::new(), Clip::new(0, 0..u64::MAX));
    let count = segments(shape, Dcp::NONE, cells, &mut found);
    all.emit(blocks, &found, count, &mut clip)?;
    Ok(clip.runs)
}

fn locate(layout: &Layout, section: &Section) -> Option<Located> {
    let group = layout.groups().get(section.group)?;
    let Section { first_cell, other, head_major, ref heads, .. } = *section;
    let held = group.held.start <= heads.start && heads.end <= group.held.end;
    if heads.is_empty() || !held || !other.is_valid() || section.pieces.contains(&0) {
        return None;
    }
    let skipped_heads = u64::from(heads.start - group.held.start);
    let mut tiles = Vec::with_capacity(section.layers.len() * section.pieces.len());
    for layer in &section.layers {
        let mut pieces = section.pieces.iter();
        for part in &group.layers.get(*layer)?.parts {
            let mut within = 0;
            while within < part.bytes {
                let bytes = *pieces.next().filter(|bytes| **bytes <= part.bytes - within)?;
                let offset = part.offset + skipped_heads * part.head_stride + within;
                tiles.push(Part { offset, bytes, ..*part });
                within += bytes;
            }
        }
        if pieces.next().is_some() {
            return None;
        }
    }
    let heads = heads.len() as u64;
    let column_bytes = tiles.iter().map(|tile| tile.bytes).sum::<u64>().checked_mul(heads)?;
    Some(Located {
        group: section.group,
        heads,
        first_cell,
        other,
        head_major,
        tiles,
        column_bytes,
    })
}

/// Fills `out` with those of `cells` that both sides hold, and returns their number.
fn segments(group: &Group, other: Dcp, cells: Range<u32>, out: &mut Vec<Segment>) -> u64 {
    out.clear();
    let (block_cells, mut cell, mut total) = (group.block_cells(), cells.start, 0);
    while cell < cells.end {
        let (own, theirs) = (group.dcp.stretch_from(cell), other.stretch_from(cell));
        if own.start.max(theirs.start) > cell {
            cell = own.start.max(theirs.start);
            continue;
        }
        let local = group.dcp.position(cell);
        let (block, position) = (local / block_cells, local % block_cells);
        let count = (own.end.min(theirs.end).min(cells.end) - cell).min(block_cells - position);
        match out.last_mut().filter(|last| last.block == block) {
            Some(last) if last.cells == 1 && count == 1 => {
                (last.cells, last.spacing) = (2, position - last.position);
            }
            Some(last)
                if position == last.position + last.cells * last.spacing
                    && (count == 1 || last.spacing == 1) =>
            {
                last.cells += count;
            }
            _ => out.push(Segment { block, position, cells: count, spacing: 1 }),
        }
        cell += count;
        total += u64::from(count);
    }
    total
}

impl Located {
    fn emit(
        &self,
        blocks: &Blocks,
        segments: &[Segment],
        cells: u64,
        clip: &mut Clip,
    ) -> Result<(), PlanError> {
        let (list, heads) = (blocks.list(self.group), self.heads);
        if segments.last().is_some_and(|last| last.block as usize >= list.len()) {
            return Err(PlanError("blocks beyond the list"));
        }
        for tile in &self.tiles {
            if cells == 0 || clip.skip(cells * heads * tile.bytes) {
                continue;
            }
            let first_head = |segment: &Segment| Run {
                region: tile.region,
                offset: tile.offset
                    + u64::from(list[segment.block as usize].0) * tile.block_stride
                    + u64::from(segment.position) * tile.token_stride,
                bytes: tile.bytes,
                count: segment.cells.into(),
                stride: u64::from(segment.spacing) * tile.token_stride,
            };
            let across_heads = |run: Run| Run { count: heads, stride: tile.head_stride, ..run };
            if let ([only], true) = (segments, self.head_major) {
                // The usual case, in one run: a contiguous page for each head.
                let run = first_head(only);
                if run.count == 1 || run.stride == run.bytes {
                    clip.push(across_heads(Run { bytes: run.total(), ..run }));
                    continue;
                }
            }
            if self.head_major || heads == 1 {
                for head in 0..heads {
                    for run in segments.iter().map(first_head) {
                        clip.push(Run { offset: run.offset + head * tile.head_stride, ..run });
                    }
                }
                continue;
            }
            for run in segments.iter().map(first_head) {
                if tile.head_stride == tile.bytes {
                    clip.push(Run { bytes: heads * tile.bytes, ..run });
                    continue;
                }
                for cell in 0..run.count {
                    clip.push(across_heads(Run { offset: run.offset + cell * run.stride, ..run }));
                }
            }
        }
        Ok(())
    }
}
