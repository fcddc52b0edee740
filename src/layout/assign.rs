//! Decides which producer rank supplies each cell that a consumer rank needs.
//!
//! Every needed cell is assigned exactly once, or the pair is incompatible and nothing moves.

use std::{fmt::Display, ops::Range};

use super::{
    Blocks, Group, Kind, Layer, Layout, PlanError, Run, Section, Share, Tokens,
    plan::{MIN_STEP, cell_runs},
};

/// Two pools whose cells cannot be converted into each other.
#[derive(Debug, thiserror::Error)]
pub enum Incompatible {
    #[error(
        "{field} differs{place}: the producer has {producer} and the consumer has {consumer}; run \
         both engines with the same model and KV format"
    )]
    Differs { field: &'static str, place: String, producer: String, consumer: String },
    #[error(
        "no producer rank holds {0}; the ticket must name every rank of its engine, and together \
         they must hold the whole model"
    )]
    Missing(String),
}

/// What a consumer rank wants.
pub struct Need<'a> {
    pub layout: &'a Layout,
    pub num_tokens: Tokens,
    pub cached: Tokens,
    /// With `salt`, which all ranks of one load share, it spreads reads over replicas.
    pub rank: u32,
    pub salt: u32,
}

/// One stream, as each side sees it.
#[derive(Debug)]
pub struct Pairing {
    /// An index into the sources.
    pub source: usize,
    pub producer: Share,
    pub consumer: Share,
}

#[derive(Debug)]
pub struct Assignment {
    pub pairings: Vec<Pairing>,
    /// Cells of the load's blocks that no stream fills, by group.
    padding: Vec<(usize, Range<u32>)>,
}

impl Assignment {
    /// What the consumer zeroes, so that no stale bytes stay in its blocks.
    pub fn padding(&self, layout: &Layout, blocks: &Blocks) -> Result<Vec<Run>, PlanError> {
        let mut runs = Vec::new();
        for (group, cells) in &self.padding {
            runs.extend(cell_runs(layout, *group, blocks, cells.clone())?);
        }
        Ok(runs)
    }
}

/// One source's copy of a layer.
struct Holder<'a> {
    source: usize,
    place: (usize, usize),
    group: &'a Group,
    layer: &'a Layer,
}

/// `sources` are the producer's ranks.
pub fn assign(need: &Need, sources: &[&Layout]) -> Result<Assignment, Incompatible> {
    for source in sources {
        same("layers", None, source.layers(), need.layout.layers())?;
        for (name, ours) in need.layout.made_with() {
            if let Some(theirs) = source.made_with().get(name) {
                let named = |value| format!("{name} {value:?}");
                same("made_with", None, named(theirs), named(ours))?;
            }
        }
    }
    let groups = need.layout.groups();
    // Steps end on the consumer's block boundaries, so an intact prefix is whole blocks.
    let span = groups.iter().filter(|g| g.kind != Kind::State).map(Group::span).max();
    let step = span.map_or(Tokens::MAX, |span| Tokens(MIN_STEP.next_multiple_of(span)));
    let empty = || Share { step, sections: Vec::new() };
    let mut pairings: Vec<_> = (0..sources.len())
        .map(|source| Pairing { source, producer: empty(), consumer: empty() })
        .collect();
    let mut padding = Vec::new();
    for (g, group) in groups.iter().enumerate() {
        // Cached tokens are left alone, unless they share a cell with one that is not cached.
        let first = group.first_kept(need.num_tokens).max(group.cell_start(need.cached.0));
        let mut first_filled = first;
        for (l, layer) in group.layers.iter().enumerate() {
            let holders = holders(sources, group, layer)?;
            let turn = need.salt as usize + (need.rank / group.dcp.size) as usize;
            for (holder, heads) in cover(&holders, group, layer, turn)? {
                let from = first.max(holder.group.first_kept(need.num_tokens));
                first_filled = first_filled.max(from);
                let ours = Section {
                    group: g,
                    layers: Vec::new(),
                    heads,
                    first_cell: group.cells(from),
                    other: holder.group.dcp,
                    // The consumer's order: scattered reads cost less than scattered writes.
                    head_major: layer.parts[0].is_head_major(),
                    pieces: pieces(layer, holder.layer),
                };
                pairings[holder.source].add(ours, l, holder.place, group);
            }
        }
        let end = need.num_tokens.0;
        for tokens in
            [first.max(need.cached.0)..first_filled, end..end.next_multiple_of(group.span())]
        {
            let cells = group.cells(tokens.start)..group.cells(tokens.end);
            padding.extend((!cells.is_empty()).then_some((g, cells)));
        }
    }
    pairings.retain(|pairing| !pairing.consumer.sections.is_empty());
    Ok(Assignment { pairings, padding })
}

impl Pairing {
    /// Adds a layer to the section that is otherwise equal to `ours`, or to a new one.
    fn add(&mut self, ours: Section, layer: usize, theirs: (usize, usize), group: &Group) {
        let pairs = self.consumer.sections.iter().zip(&self.producer.sections);
        let found = pairs.into_iter().position(|(c, p)| {
            (c.group, p.group, c.head_major) == (ours.group, theirs.0, ours.head_major)
                && (&c.heads, &c.pieces) == (&ours.heads, &ours.pieces)
        });
        let at = found.unwrap_or_else(|| {
            self.producer.sections.push(Section {
                group: theirs.0,
                other: group.dcp,
                ..ours.clone()
            });
            self.consumer.sections.push(ours);
            self.consumer.sections.len() - 1
        });
        self.consumer.sections[at].layers.push(layer);
        self.producer.sections[at].layers.push(theirs.1);
    }
}

fn holders<'a>(
    sources: &[&'a Layout],
    ours: &Group,
    layer: &Layer,
) -> Result<Vec<Holder<'a>>, Incompatible> {
    let mut found = Vec::new();
    for (source, layout) in sources.iter().enumerate() {
        let Some(place) = layout.place(layer.id) else { continue };
        let group = &layout.groups()[place.0];
        let theirs = &group.layers[place.1];
        let at = Some(layer);
        same("kind", at, group.kind, ours.kind)?;
        same("format", at, &group.format, &ours.format)?;
        same("packing", at, or_none(&group.packing), or_none(&ours.packing))?;
        if !ours.packing.is_empty() {
            same("block_tokens of opaque pages", at, group.block_tokens, ours.block_tokens)?;
        }
        same("heads", at, group.heads, ours.heads)?;
        same("tokens_per_cell", at, group.tokens_per_cell, ours.tokens_per_cell)?;
        same("cell_bytes", at, theirs.cell_bytes(), layer.cell_bytes())?;
        found.push(Holder { source, place, group, layer: theirs });
    }
    Ok(found)
}

/// Picks one holder for each head and each of the producer's DCP ranks that has cells of ours.
fn cover<'a>(
    holders: &'a [Holder<'a>],
    ours: &Group,
    layer: &Layer,
    turn: usize,
) -> Result<Vec<(&'a Holder<'a>, Range<u32>)>, Incompatible> {
    let first = holders.first().ok_or_else(|| Incompatible::Missing(layer.id.to_string()))?;
    let mut chosen = Vec::new();
    for rank in 0..first.group.dcp.size {
        let dcp = super::Dcp { rank, ..first.group.dcp };
        let is_alike = (dcp.size, dcp.interleave) == (ours.dcp.size, ours.dcp.interleave);
        if is_alike && dcp != ours.dcp {
            continue;
        }
        let mut head = ours.held.start;
        while head < ours.held.end {
            let mut replicas =
                holders.iter().filter(|h| h.group.dcp == dcp && h.group.held.contains(&head));
            let holder = replicas.nth(turn % replicas.clone().count().max(1)).ok_or_else(|| {
                Incompatible::Missing(format!("head {head} of {} at DCP rank {rank}", layer.id))
            })?;
            let end = holder.group.held.end.min(ours.held.end);
            chosen.push((holder, head..end));
            head = end;
        }
    }
    Ok(chosen)
}

/// Cuts a cell wherever a part of either layer ends.
fn pieces(a: &Layer, b: &Layer) -> Vec<u64> {
    let mut ends = Vec::new();
    for layer in [a, b] {
        ends.extend(layer.parts.iter().scan(0, |end, part| {
            *end += part.bytes;
            Some(*end)
        }));
    }
    ends.sort_unstable();
    ends.dedup();
    for at in (1..ends.len()).rev() {
        ends[at] -= ends[at - 1];
    }
    ends
}

fn or_none(name: &str) -> &str {
    if name.is_empty() { "none" } else { name }
}

fn same<T: PartialEq + Display>(
    field: &'static str,
    layer: Option<&Layer>,
    producer: T,
    consumer: T,
) -> Result<(), Incompatible> {
    if producer == consumer {
        return Ok(());
    }
    Err(Incompatible::Differs {
        field,
        place: layer.map(|layer| format!(" in {}", layer.id)).unwrap_or_default(),
        producer: producer.to_string(),
        consumer: consumer.to_string(),
    })
}
