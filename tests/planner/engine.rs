//! Random engines, and the oracle: it visits a pool cell by cell, straight from the definitions in
//! `layout.proto`, and knows what each cell should hold from its coordinates alone.

use std::{ops::Range, sync::Arc};

use kvferry::{
    layout::{Blocks, Layout, Tokens},
    wire::{
        self,
        pb::{self, group::Kind},
    },
};
use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

/// No cell ever holds this byte, or zero.
pub const UNWRITTEN: u8 = 0xFF;
const ORDERS: [&str; 6] = ["LBHN", "LBNH", "LHBN", "BLHN", "BLNH", "BHLN"];

fn pick<T: Copy>(rng: &mut StdRng, options: &[T]) -> T {
    *options.choose(rng).unwrap()
}

/// One kind of cache. Both engines of a pair agree on this much.
#[derive(Clone)]
struct Cache {
    kind: Kind,
    window: u32,
    heads: u32,
    cell_bytes: u64,
    tokens_per_cell: u32,
    /// The block size, if pages are opaque.
    opaque: Option<u32>,
}

pub struct Model {
    caches: Vec<Cache>,
    /// Each layer's cache.
    layers: Vec<usize>,
}

impl Model {
    pub fn draw(rng: &mut StdRng) -> Self {
        let heads = pick(rng, &[1, 2, 8, 12]);
        let cache = |rng: &mut StdRng, kind| Cache {
            kind,
            window: rng.random_range(1..200),
            heads: if rng.random_ratio(1, 5) { 1 } else { heads },
            cell_bytes: pick(rng, &[2, 4, 6, 6, 32, 70]),
            tokens_per_cell: if kind != Kind::State && rng.random_ratio(1, 6) { 4 } else { 1 },
            opaque: (kind != Kind::State && rng.random_ratio(1, 8)).then(|| pick(rng, &[8, 16])),
        };
        let mut caches = vec![cache(rng, Kind::Full)];
        for kind in [Kind::Full, Kind::Window, Kind::State] {
            if rng.random_ratio(1, 4) {
                caches.push(cache(rng, kind));
            }
        }
        let layers =
            (0..rng.random_range(1..=5)).map(|_| rng.random_range(0..caches.len())).collect();
        Self { caches, layers }
    }
}

pub struct Engine {
    pub ranks: Vec<Rank>,
}

impl Engine {
    pub fn draw(model: &Model, tokens: u32, rng: &mut StdRng) -> Self {
        let heads = model.caches.iter().map(|cache| cache.heads).max().unwrap();
        let sizes: Vec<u32> = (1..=8).filter(|tp| heads % tp == 0 || tp % heads == 0).collect();
        let (tp, pp) = (pick(rng, &sizes), rng.random_range(1..=model.layers.len().min(3)));
        // DCP splits the tokens among the ranks that would otherwise hold the same head.
        let shapes: Vec<_> = (model.caches.iter())
            .map(|cache| {
                let replicas = (tp / cache.heads).max(1);
                let dcp = pick(rng, &(1..=4).filter(|d| replicas % d == 0).collect::<Vec<_>>());
                let block = cache.opaque.unwrap_or_else(|| pick(rng, &[4, 8, 12, 16, 48, 64]));
                let unit = cache.opaque.unwrap_or(cache.tokens_per_cell);
                let interleaves: Vec<_> =
                    (1..=block).filter(|i| block % i == 0 && i % unit == 0).collect();
                let interleave = if rng.random() { unit } else { pick(rng, &interleaves) };
                (block, if cache.kind == Kind::State { 1 } else { dcp }, interleave)
            })
            .collect();
        let mut ranks = Vec::new();
        for (stage, tp_rank) in (0..pp).flat_map(|stage| (0..tp).map(move |rank| (stage, rank))) {
            let held = stage * model.layers.len() / pp..(stage + 1) * model.layers.len() / pp;
            let mut rank = Rank {
                number: ranks.len() as u32,
                layers: model.layers.len() as u32,
                ..Rank::default()
            };
            for (index, (cache, &(block_tokens, dcp_size, dcp_interleave))) in
                model.caches.iter().zip(&shapes).enumerate()
            {
                let layers: Vec<_> = held.clone().filter(|l| model.layers[*l] == index).collect();
                let group = pb::Group {
                    kind: cache.kind.into(),
                    num_blocks: tokens.div_ceil(block_tokens * dcp_size) + 3,
                    block_tokens,
                    heads: cache.heads,
                    first_head: tp_rank * cache.heads / tp,
                    local_heads: (cache.heads / tp).max(1),
                    dcp_size,
                    dcp_rank: tp_rank % dcp_size,
                    dcp_interleave,
                    tokens_per_cell: cache.tokens_per_cell,
                    window_tokens: cache.window,
                    format: "bytes".into(),
                    packing: cache.opaque.map(|_| "packed".into()).unwrap_or_default(),
                    layers: Vec::new(),
                };
                // Engines group layers differently, too.
                for layers in layers.chunks(pick(rng, &[2, 5])) {
                    rank.add_group(group.clone(), layers, cache.cell_bytes, rng);
                }
            }
            ranks.push(rank);
        }
        Self { ranks }
    }

    /// Writes a whole prompt, but not the blocks that a window has left behind.
    pub fn prefill(&mut self, tokens: u32) {
        self.write(|group, cell| {
            cell.tokens.end > first_kept(group, tokens) && is_used(group, cell, tokens)
        });
    }

    /// Writes only the full-attention cells, or opaque pages, that `ready` tokens complete.
    pub fn prefill_part(&mut self, ready: u32) {
        self.write(|group, cell| {
            let end = if group.packing.is_empty() {
                cell.tokens.end
            } else {
                cell.tokens.end.next_multiple_of(group.block_tokens)
            };
            group.kind() == Kind::Full && end <= ready
        });
    }

    fn write(&mut self, wanted: impl Fn(&pb::Group, &Cell) -> bool) {
        for rank in &mut self.ranks {
            rank.regions = rank.painted(|group, cell| wanted(group, cell).then_some(Paint::Value));
        }
    }

    fn group_of(&self, layer: u32) -> &pb::Group {
        let mut groups = self.ranks.iter().flat_map(|rank| &rank.groups);
        groups.find(|group| group.layers.iter().any(|one| one.index == layer)).unwrap()
    }
}

pub struct Cell<'a> {
    layer: &'a pb::Layer,
    head: u32,
    /// The tokens that it stands for.
    tokens: Range<u32>,
    /// Its block's id, its head on this rank, and its position in the block.
    place: [u64; 3],
}

impl Cell<'_> {
    /// Each byte's region, offset and right value.
    fn bytes(&self) -> impl Iterator<Item = (usize, usize, u8)> {
        let [block, head, position] = self.place;
        let places = self.layer.parts.iter().flat_map(move |part| {
            let start = part.offset
                + block * part.block_stride
                + head * part.head_stride
                + position * part.token_stride;
            (start..start + part.bytes).map(|offset| (part.region as usize, offset as usize))
        });
        let name = u64::from(self.layer.index) << 48
            | u64::from(self.head) << 36
            | u64::from(self.tokens.start) << 12;
        places.zip(0..).map(move |((region, offset), byte)| {
            let mixed = (name | byte).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            (region, offset, ((mixed >> 32) % 254 + 1) as u8)
        })
    }
}

enum Paint {
    Value,
    Zero,
}

fn span(group: &pb::Group) -> u32 {
    group.block_tokens * group.dcp_size
}

fn first_kept(group: &pb::Group, tokens: u32) -> u32 {
    match group.kind() {
        Kind::Window => tokens.saturating_sub(group.window_tokens) / span(group) * span(group),
        _ => 0,
    }
}

/// Whether a cell, or the opaque page around it, has a token of the prompt.
fn is_used(group: &pb::Group, cell: &Cell, tokens: u32) -> bool {
    let unit = if group.packing.is_empty() { 1 } else { group.block_tokens };
    cell.tokens.start / unit * unit < tokens
}

#[derive(Default)]
pub struct Rank {
    pub number: u32,
    layers: u32,
    pub groups: Vec<pb::Group>,
    lists: Vec<Vec<u32>>,
    pub regions: Vec<Vec<u8>>,
    /// Whether it lies in a kept pool, which names more blocks than it has.
    is_moved: bool,
}

impl Rank {
    /// Lays a group out in a random order with random padding, K and V together or apart.
    fn add_group(
        &mut self,
        mut group: pb::Group,
        layers: &[usize],
        cell_bytes: u64,
        rng: &mut StdRng,
    ) {
        let opaque = !group.packing.is_empty();
        let cells = if group.kind() == Kind::State {
            1
        } else {
            group.block_tokens / group.tokens_per_cell
        };
        let sizes = match rng.random_range(0..4) {
            0 if !opaque => vec![cell_bytes / 2; 2],
            1 if !opaque => vec![1, cell_bytes - 1],
            _ => vec![cell_bytes],
        };
        group.layers = layers
            .iter()
            .map(|l| pb::Layer { index: *l as u32, cache: 0, parts: Vec::new() })
            .collect();
        for bytes in sizes {
            let order = if opaque {
                pick(rng, &["LBHN", "LHBN", "BLHN", "BHLN"])
            } else {
                pick(rng, &ORDERS)
            };
            let (mut strides, mut size) = ([0; 4], bytes);
            for axis in order.chars().rev().map(|axis| "LBHN".find(axis).unwrap()) {
                if rng.random_ratio(1, 6) && !(opaque && axis == 3) {
                    size += rng.random_range(1..9);
                }
                strides[axis] = size;
                size *= u64::from(
                    [layers.len() as u32, group.num_blocks, group.local_heads, cells][axis],
                );
            }
            let ([layer_stride, block_stride, head_stride, token_stride], start) =
                (strides, rng.random_range(0..70));
            for (at, layer) in (0..).zip(&mut group.layers) {
                let (region, offset) = (self.regions.len() as u32, start + at * layer_stride);
                layer.parts.push(pb::Part {
                    region,
                    offset,
                    bytes,
                    block_stride,
                    head_stride,
                    token_stride,
                });
            }
            self.regions.push(vec![UNWRITTEN; (start + size) as usize]);
        }
        let mut list: Vec<_> = (0..group.num_blocks).collect();
        list.shuffle(rng);
        list.truncate(list.len() - 2);
        self.lists.push(list);
        self.groups.push(group);
    }

    pub fn layout(&self) -> Arc<Layout> {
        let layout =
            wire::layout(pb::Layout { layers: self.layers, groups: self.groups.clone() }).unwrap();
        if !self.is_moved {
            let sizes: Vec<_> = self.regions.iter().map(|r| r.len() as u64).collect();
            layout.check_fits(&sizes).unwrap();
        }
        Arc::new(layout)
    }

    pub fn blocks(&self, layout: &Layout, tokens: u32) -> Blocks {
        self.blocks_ready(layout, tokens, tokens)
    }

    pub fn blocks_ready(&self, layout: &Layout, ready: u32, tokens: u32) -> Blocks {
        let lists = self.lists.iter().map(|ids| pb::Blocks { ids: ids.clone() }).collect();
        wire::blocks(layout, lists, Tokens(ready), Tokens(tokens)).unwrap()
    }

    /// The same rank in another pool.
    pub fn moved(&self, layout: pb::Layout, lists: Vec<Vec<u32>>, regions: Vec<Vec<u8>>) -> Self {
        Self {
            number: self.number,
            layers: self.layers,
            groups: layout.groups,
            lists,
            regions,
            is_moved: true,
        }
    }

    /// Every cell of the listed blocks.
    fn visit(&self, mut visit: impl FnMut(&pb::Group, &Cell)) {
        for (group, list) in self.groups.iter().zip(&self.lists) {
            let (step, cells) = (group.tokens_per_cell, group.block_tokens / group.tokens_per_cell);
            let is_here =
                |token: &u32| token / group.dcp_interleave % group.dcp_size == group.dcp_rank;
            let held = (0..span(group) * list.len() as u32).step_by(step as usize).filter(is_here);
            let places: Vec<_> = match group.kind() {
                Kind::State => vec![(0..u32::MAX / 2, *list.last().unwrap(), 0)],
                _ => held
                    .zip(0..)
                    .map(|(t, n)| (t..t + step, list[(n / cells) as usize], n % cells))
                    .collect(),
            };
            for (layer, local) in
                group.layers.iter().flat_map(|l| (0..group.local_heads).map(move |h| (l, h)))
            {
                for (tokens, block, position) in places.iter().cloned() {
                    let place = [block, local, position].map(u64::from);
                    visit(group, &Cell { layer, head: group.first_head + local, tokens, place });
                }
            }
        }
    }

    fn painted(&self, paint: impl Fn(&pb::Group, &Cell) -> Option<Paint>) -> Vec<Vec<u8>> {
        let mut regions: Vec<_> = self.regions.iter().map(|r| vec![UNWRITTEN; r.len()]).collect();
        self.visit(|group, cell| {
            let Some(paint) = paint(group, cell) else { return };
            for (region, offset, value) in cell.bytes() {
                regions[region][offset] = if matches!(paint, Paint::Value) { value } else { 0 };
            }
        });
        regions
    }

    /// What a whole load must leave in the pool, to the byte.
    pub fn after_load(&self, producer: &Engine, tokens: u32, cached: u32) -> Vec<Vec<u8>> {
        self.painted(|group, cell| fate(producer, group, cell, tokens, cached))
    }

    pub fn bytes_needed(&self, producer: &Engine, tokens: u32, cached: u32) -> u64 {
        let mut total = 0;
        self.visit(|group, cell| {
            if matches!(fate(producer, group, cell, tokens, cached), Some(Paint::Value)) {
                total += cell.layer.parts.iter().map(|part| part.bytes).sum::<u64>();
            }
        });
        total
    }

    /// Whether no byte of any of the first `tokens` tokens has been written.
    pub fn is_untouched(&self, tokens: u32) -> bool {
        let mut untouched = true;
        self.visit(|_, cell| {
            let is_blank =
                |(region, offset, _): (usize, usize, u8)| self.regions[region][offset] == UNWRITTEN;
            untouched &= cell.tokens.start >= tokens || cell.bytes().all(is_blank);
        });
        untouched
    }

    pub fn holds_prefix(&self, tokens: Range<u32>) -> bool {
        let mut holds = true;
        self.visit(|group, cell| {
            if group.kind() == Kind::Full && tokens.contains(&cell.tokens.start) {
                holds &= cell
                    .bytes()
                    .all(|(region, offset, value)| self.regions[region][offset] == value);
            }
        });
        holds
    }
}

/// What a load does to one of the consumer's cells.
fn fate(
    producer: &Engine,
    group: &pb::Group,
    cell: &Cell,
    tokens: u32,
    cached: u32,
) -> Option<Paint> {
    if group.kind() == Kind::State {
        return Some(Paint::Value);
    }
    // An opaque page is written whole, as a cell is.
    let size = if group.packing.is_empty() { group.tokens_per_cell } else { group.block_tokens };
    let unit = cell.tokens.start / size * size..(cell.tokens.start / size + 1) * size;
    let block = cell.tokens.start / span(group) * span(group);
    if block >= tokens || unit.end <= cached || block < first_kept(group, tokens) {
        return None;
    }
    let offered = cell.tokens.end > first_kept(producer.group_of(cell.layer.index), tokens);
    match offered && is_used(group, cell, tokens) {
        true => Some(Paint::Value),
        false => (unit.start >= cached).then_some(Paint::Zero),
    }
}
