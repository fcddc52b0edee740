//! Layouts and block lists.

use super::pb::{self, group};
use crate::layout::{
    BlockId, Blocks, BlocksError, Dcp, Group, Kind, Layer, LayerId, Layout, LayoutError, Part,
    Tokens,
};

pub fn layout(layout: pb::Layout) -> Result<Layout, LayoutError> {
    let groups = layout.groups.into_iter().map(group).collect::<Result<_, _>>()?;
    Layout::new(layout.layers, groups)
}

fn group(group: pb::Group) -> Result<Group, LayoutError> {
    let kind = match group.kind() {
        group::Kind::Full => Kind::Full,
        group::Kind::Window => Kind::Window(Tokens(group.window_tokens)),
        group::Kind::State => Kind::State,
        group::Kind::Unspecified => {
            return Err(LayoutError("a group's kind must be full, window or state".into()));
        }
    };
    Ok(Group {
        kind,
        num_blocks: group.num_blocks,
        block_tokens: group.block_tokens,
        heads: group.heads,
        held: group.first_head..group.first_head.saturating_add(group.local_heads),
        dcp: Dcp {
            size: group.dcp_size.max(1),
            rank: group.dcp_rank,
            interleave: group.dcp_interleave.max(1),
        },
        tokens_per_cell: group.tokens_per_cell.max(1),
        format: group.format,
        packing: group.packing,
        layers: group.layers.into_iter().map(layer).collect(),
    })
}

fn layer(layer: pb::Layer) -> Layer {
    let part = |pb::Part { region, offset, bytes, block_stride, head_stride, token_stride }| Part {
        region,
        offset,
        bytes,
        block_stride,
        head_stride,
        token_stride,
    };
    Layer {
        id: LayerId { index: layer.index, cache: layer.cache },
        parts: layer.parts.into_iter().map(part).collect(),
    }
}

/// [`layout`] reads it back as it is, apart from what it was made with.
impl From<&Layout> for pb::Layout {
    fn from(layout: &Layout) -> Self {
        Self { layers: layout.layers(), groups: layout.groups().iter().map(Into::into).collect() }
    }
}

impl From<&Group> for pb::Group {
    fn from(group: &Group) -> Self {
        let (kind, window_tokens) = match group.kind {
            Kind::Full => (group::Kind::Full, 0),
            Kind::Window(tokens) => (group::Kind::Window, tokens.0),
            Kind::State => (group::Kind::State, 0),
        };
        let Dcp { size, rank, interleave } = group.dcp_in_tokens();
        Self {
            kind: kind.into(),
            window_tokens,
            num_blocks: group.num_blocks,
            block_tokens: group.block_tokens,
            heads: group.heads,
            first_head: group.held.start,
            local_heads: group.held.len() as u32,
            dcp_size: size,
            dcp_rank: rank,
            dcp_interleave: interleave,
            tokens_per_cell: group.tokens_per_cell,
            format: group.format.clone(),
            packing: group.packing.clone(),
            layers: group.layers.iter().map(Into::into).collect(),
        }
    }
}

impl From<&Layer> for pb::Layer {
    fn from(Layer { id, parts }: &Layer) -> Self {
        let part = |&Part { region, offset, bytes, block_stride, head_stride, token_stride }| {
            pb::Part { region, offset, bytes, block_stride, head_stride, token_stride }
        };
        Self { index: id.index, cache: id.cache, parts: parts.iter().map(part).collect() }
    }
}

pub fn blocks(
    layout: &Layout,
    lists: Vec<pb::Blocks>,
    ready: Tokens,
    num_tokens: Tokens,
) -> Result<Blocks, BlocksError> {
    let lists = lists.into_iter().map(|list| list.ids.into_iter().map(BlockId).collect()).collect();
    Blocks::new(layout, lists, ready, num_tokens)
}
