//! A pool's cells laid out again without gaps, in units that each hold the same tokens of all groups.
//!
//! A unit is one stretch of memory, in the order in which [`Compact::gather`] reads the pool. So it is
//! filled by one copy, and its memory can be given back by itself. A unit is either whole blocks of all
//! attention groups, or one end point: the blocks that the windows and states have there.

use super::{
    BlockId, Blocks, Dcp, Group, Kind, Layout, Part, PlanError, Run, Tokens, gcd, plan::cell_runs,
};

/// Units begin on cache lines.
const ALIGN: u64 = 64;
const MAX_UNIT_BYTES: u64 = 1 << 40;
const MAX_BYTES: u64 = 1 << 46;

/// How a group's block ids are spread over the units.
#[derive(Debug)]
struct Numbering {
    /// Its place in the pool that this was made from.
    group: usize,
    per_unit: u32,
    /// From one unit's first block to the next unit's.
    unit_step: u32,
    block_step: u32,
}

#[derive(Debug)]
pub struct Compact {
    /// The bytes of a unit's cells.
    pub bytes: u64,
    /// From one unit to the next.
    pub stride: u64,
    /// The most units that its layout can name.
    pub units: u32,
    groups: Vec<Numbering>,
}

impl Compact {
    /// For the attention groups, in each of which `unit` must be whole blocks. Returns `None` if there
    /// are none, or if a unit is too large to be real.
    ///
    /// The layout has one region. Compacting it again gives the same.
    pub fn of_attention(pool: &Layout, unit: u32) -> Option<(Self, Layout)> {
        Self::new(pool, |group| (!group.marks_an_end()).then(|| unit / group.span()))
    }

    /// The same for the other groups.
    pub fn of_ends(pool: &Layout) -> Option<(Self, Layout)> {
        Self::new(pool, |group| match group.kind {
            Kind::Full => None,
            Kind::Window(window) => Some(window.0.div_ceil(group.span())),
            Kind::State => Some(1),
        })
    }

    fn new(pool: &Layout, per_unit: impl Fn(&Group) -> Option<u32>) -> Option<(Self, Layout)> {
        let all = pool.groups().iter().enumerate();
        let chosen: Vec<_> = all.filter_map(|(g, group)| Some((g, per_unit(group)?))).collect();
        let mut groups: Vec<_> = chosen.iter().map(|(g, _)| pool.groups()[*g].clone()).collect();
        let mut block_bytes = Vec::new();
        let mut bytes = 0u64;
        for (group, (_, per_unit)) in groups.iter_mut().zip(&chosen) {
            let block = pack(group, bytes)?;
            bytes = bytes.checked_add(block.checked_mul((*per_unit).into())?)?;
            block_bytes.push(block);
        }
        let stride = Some(bytes).filter(|bytes| *bytes <= MAX_UNIT_BYTES)?.next_multiple_of(ALIGN);
        let mut numberings = Vec::new();
        for ((group, block), (g, per_unit)) in groups.iter_mut().zip(block_bytes).zip(chosen) {
            // Blocks lie at multiples of one stride, so several to a unit leave some ids unused.
            let block_stride = if per_unit == 1 { stride } else { gcd(stride, block) };
            parts(group).for_each(|part| part.block_stride = block_stride);
            let steps = |bytes: u64| u32::try_from(bytes / block_stride).ok();
            let (unit_step, block_step) = (steps(stride)?, steps(block)?);
            numberings.push(Numbering { group: g, per_unit, unit_step, block_step });
        }
        let by_ids = numberings.iter().map(|group| u32::MAX / group.unit_step).min()?;
        let units = u64::from(by_ids).min(MAX_BYTES / stride) as u32;
        for (group, numbering) in groups.iter_mut().zip(&numberings) {
            group.num_blocks = units * numbering.unit_step;
            group.dcp = group.dcp_in_tokens();
        }
        let layout = Layout::new(pool.layers(), groups).ok()?;
        let layout = layout.and_made_with(pool.made_with().clone()).ok()?;
        Some((Self { bytes, stride, units, groups: numberings }, layout))
    }

    /// Each group's blocks in these units.
    pub fn block_ids(&self, units: &[BlockId]) -> Vec<Vec<BlockId>> {
        let of_group = |&Numbering { per_unit, unit_step, block_step, .. }| {
            let of_unit = move |&BlockId(unit)| {
                (0..per_unit).map(move |at| BlockId(unit * unit_step + at * block_step))
            };
            units.iter().flat_map(of_unit).collect()
        };
        self.groups.iter().map(of_group).collect()
    }

    /// Each group's block list for a prompt that ends at this unit's end point.
    pub fn end_ids(&self, layout: &Layout, unit: BlockId, tokens: Tokens) -> Vec<Vec<BlockId>> {
        let of_group = |(group, ids): (&Group, Vec<BlockId>)| {
            let places = group.kept_places(tokens);
            std::iter::repeat_n(ids[0], places.start).chain(ids).take(places.end).collect()
        };
        layout.groups().iter().zip(self.block_ids(&[unit])).map(of_group).collect()
    }

    /// Where a unit lies in the compact pool.
    pub fn run(&self, BlockId(unit): BlockId) -> Run {
        Run::contiguous(0, u64::from(unit) * self.stride, self.bytes)
    }

    /// Where the first `units` units of a prompt lie in the pool that this was made from. For an end
    /// point, that is the one where the blocks are ready.
    pub fn gather(
        &self,
        pool: &Layout,
        blocks: &Blocks,
        units: u32,
    ) -> Result<Vec<Run>, PlanError> {
        let mut runs = Vec::new();
        for unit in 0..units {
            for &Numbering { group: g, per_unit, .. } in &self.groups {
                let group = &pool.groups()[g];
                let (cells, kept) = (group.cells(group.span()), group.kept_places(blocks.ready()));
                for at in unit * per_unit..(unit + 1) * per_unit {
                    // A prompt that is shorter than the window fills the unit with its last block.
                    let last = kept.end.saturating_sub(1) as u32;
                    let block = (kept.start as u32 + at).min(last);
                    runs.extend(cell_runs(pool, g, blocks, block * cells..(block + 1) * cells)?);
                }
            }
        }
        Ok(runs)
    }
}

impl Group {
    /// Its DCP as [`Layout::new`] takes it.
    pub fn dcp_in_tokens(&self) -> Dcp {
        match self.dcp.size {
            1 => Dcp::NONE,
            _ => Dcp { interleave: self.dcp.interleave * self.tokens_per_cell, ..self.dcp },
        }
    }
}

/// Puts a block's parts one after another from `start`, and returns their size.
fn pack(group: &mut Group, start: u64) -> Option<u64> {
    let (heads, cells) = (group.held.len() as u64, u64::from(group.block_cells()));
    let by_head = heads == 1 || cells == 1 || group.layers[0].parts[0].is_head_major();
    let mut offset = start;
    for part in parts(group) {
        let bytes = part.bytes;
        let end = offset.checked_add(bytes.checked_mul(heads * cells)?)?;
        let (head_stride, token_stride) =
            if by_head { (cells * bytes, bytes) } else { (bytes, heads * bytes) };
        *part = Part { region: 0, offset, bytes, block_stride: 0, head_stride, token_stride };
        offset = end;
    }
    Some(offset - start)
}

fn parts(group: &mut Group) -> impl Iterator<Item = &mut Part> {
    group.layers.iter_mut().flat_map(|layer| &mut layer.parts)
}
