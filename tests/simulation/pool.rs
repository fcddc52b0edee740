//! A rank's pool, and what a prompt's cells must hold. Cells are found without the planner.

use std::{ops::Range, sync::Arc};

use kvferry::{
    handoff::{Digest, EngineId, Key, TicketId},
    layout::{BlockId, Blocks, Dcp, Group, Kind, Layer, LayerId, Layout, Part, Run, Tokens},
};

use crate::clock::{Clock, mix};

pub const MOST_TOKENS: u32 = 48;
/// A hybrid has one layer of each kind, and all three have the same block list.
const HYBRID: [Kind; 3] = [Kind::Full, Kind::Window(Tokens(WINDOW)), Kind::State];
const WINDOW: u32 = 11;
const HEADS: u32 = 2;
const CELL: u64 = 4;
const NUM_BLOCKS: u32 = 160;
/// No cell of a prompt is this, nor zero.
const BLANK: u8 = 0xca;

#[derive(Clone, Copy, Debug)]
pub struct Prompt {
    pub ticket: u8,
    pub text: u8,
    pub tokens: u32,
}

impl Prompt {
    pub fn key(&self) -> Key {
        Key { engine: EngineId::new("prefill").unwrap(), id: TicketId([self.ticket; 16]) }
    }

    pub fn digest(&self) -> Digest {
        Digest([self.text; 32])
    }

    fn cell(&self, layer: usize, head: u32, token: u32) -> [u8; 4] {
        let place = u32::from_le_bytes([self.text, layer as u8, head as u8, token as u8]);
        (mix(place.into()) as u32 | 1).to_le_bytes()
    }
}

pub struct Pool {
    pub layout: Arc<Layout>,
    bytes: Vec<u8>,
    /// A stack, so that a freed block is the next to be used.
    free: Vec<u32>,
}

impl Pool {
    /// One of `ranks` equal shares of the heads, with a random block size and nesting. Opaque pages
    /// have only one of each.
    pub fn new(clock: &mut Clock, rank: u32, ranks: u32, is_opaque: bool, is_hybrid: bool) -> Self {
        let layers = if is_hybrid { 3 } else { 2 };
        let choices = if is_opaque { 1 } else { 2 };
        let (block_tokens, held) = (clock.pick(&[4, 8][..choices]), HEADS / ranks);
        let page = u64::from(block_tokens * held) * CELL;
        let (head_stride, token_stride) = clock.pick(
            &[(u64::from(block_tokens) * CELL, CELL), (CELL, u64::from(held) * CELL)][..choices],
        );
        let (layer_stride, block_stride) =
            clock.pick(&[(page * u64::from(NUM_BLOCKS), page), (page, page * u64::from(layers))]);
        let layer = |index| {
            let offset = u64::from(index) * layer_stride;
            let part =
                Part { region: 0, offset, bytes: CELL, block_stride, head_stride, token_stride };
            Layer { id: LayerId { index, cache: 0 }, parts: vec![part] }
        };
        let group = Group {
            kind: Kind::Full,
            num_blocks: NUM_BLOCKS,
            block_tokens,
            heads: HEADS,
            held: rank * held..(rank + 1) * held,
            dcp: Dcp::NONE,
            tokens_per_cell: 1,
            format: "raw".into(),
            packing: if is_opaque { "packed" } else { "" }.into(),
            layers: (0..layers).map(layer).collect(),
        };
        let of_kind = |(index, kind)| Group { kind, layers: vec![layer(index)], ..group.clone() };
        let groups = if is_hybrid { (0..).zip(HYBRID).map(of_kind).collect() } else { vec![group] };
        let mut free: Vec<_> = (0..NUM_BLOCKS).collect();
        free.sort_by_cached_key(|_| clock.draw(0..1 << 32));
        Self {
            layout: Arc::new(Layout::new(layers, groups).unwrap()),
            bytes: vec![BLANK; (page * u64::from(layers * NUM_BLOCKS)) as usize],
            free,
        }
    }

    pub fn block_tokens(&self) -> u32 {
        self.group().block_tokens
    }

    pub fn is_hybrid(&self) -> bool {
        !self.layout.keeps_prefixes()
    }

    pub fn num_ranks(&self) -> u32 {
        HEADS / self.group().held.len() as u32
    }

    /// The cached tokens that no load may write: all, but for those of a partly cached opaque page.
    pub fn spared(&self, cached: u32) -> u32 {
        if self.group().packing.is_empty() { cached } else { cached - cached % self.block_tokens() }
    }

    pub fn take(&mut self, tokens: u32) -> Vec<u32> {
        self.free.split_off(self.free.len() - tokens.div_ceil(self.block_tokens()) as usize)
    }

    /// Overwrites the blocks at once, as their next request would.
    pub fn give_back(&mut self, ids: Vec<u32>) {
        // Any of them may have held a state.
        ids.iter().for_each(|id| self.blank(&[*id], 0..self.block_tokens()));
        self.free.extend(ids);
    }

    pub fn blank(&mut self, ids: &[u32], tokens: Range<u32>) {
        self.fill(ids, tokens, |_, _, _| [BLANK; 4]);
    }

    pub fn is_all_free(&self) -> bool {
        self.free.len() == NUM_BLOCKS as usize && self.bytes.iter().all(|byte| *byte == BLANK)
    }

    pub fn blocks(&self, ids: &[u32], ready: u32, tokens: u32) -> Blocks {
        let lists = vec![ids.iter().copied().map(BlockId).collect(); self.layout.groups().len()];
        Blocks::new(&self.layout, lists, Tokens(ready), Tokens(tokens)).unwrap()
    }

    pub fn compute(&mut self, prompt: &Prompt, ids: &[u32], tokens: Range<u32>) {
        self.fill(ids, tokens, |layer, head, token| prompt.cell(layer, head, token));
    }

    /// Whether an engine could go on from this many tokens.
    pub fn is_right(&self, prompt: &Prompt, ids: &[u32], tokens: u32) -> bool {
        (0..tokens).all(|token| {
            let is_read = |layer: usize| match (self.is_hybrid(), HYBRID[layer]) {
                (true, Kind::Window(_)) => token + WINDOW >= tokens,
                (true, Kind::State) => token + 1 == tokens,
                _ => true,
            };
            let mut read = self.places(ids, token).filter(|(layer, ..)| is_read(*layer));
            read.all(|(layer, head, at)| self.bytes[at] == prompt.cell(layer, head, token))
        })
    }

    /// The first token that has a wrong cell, or the prompt's length.
    pub fn first_wrong(&self, prompt: &Prompt, ids: &[u32]) -> u32 {
        let is_wrong = |&token: &u32| {
            self.places(ids, token).any(|(l, h, at)| self.bytes[at] != prompt.cell(l, h, token))
        };
        (0..prompt.tokens).find(is_wrong).unwrap_or(prompt.tokens)
    }

    /// Reads runs, which must lie in the blocks `lent`.
    pub fn gather(&self, runs: &[Run], lent: &[u32]) -> Vec<u8> {
        self.offsets(runs, lent).into_iter().map(|at| self.bytes[at]).collect()
    }

    /// Writes runs, which must lie in the blocks `lent`.
    pub fn scatter(&mut self, runs: &[Run], lent: &[u32], bytes: impl IntoIterator<Item = u8>) {
        for (at, byte) in self.offsets(runs, lent).into_iter().zip(bytes) {
            self.bytes[at] = byte;
        }
    }

    fn group(&self) -> &Group {
        &self.layout.groups()[0]
    }

    fn offsets(&self, runs: &[Run], lent: &[u32]) -> Vec<usize> {
        let (stride, mut offsets) = (self.group().layers[0].parts[0].block_stride, Vec::new());
        for run in runs {
            for start in (0..run.count).map(|n| run.offset + n * run.stride) {
                offsets.extend(start as usize..(start + run.bytes) as usize);
            }
        }
        for at in &offsets {
            let block = (*at as u64 / stride) as u32 % NUM_BLOCKS;
            assert!(lent.contains(&block), "block {block} is touched, and it is not lent");
        }
        offsets
    }

    fn fill(&mut self, ids: &[u32], tokens: Range<u32>, cell: impl Fn(usize, u32, u32) -> [u8; 4]) {
        let mut bytes = std::mem::take(&mut self.bytes);
        for token in tokens {
            for (layer, head, at) in self.places(ids, token) {
                bytes[at].copy_from_slice(&cell(layer, head, token));
            }
        }
        self.bytes = bytes;
    }

    /// Each of a token's cells: its layer, its head and its bytes.
    fn places(&self, ids: &[u32], token: u32) -> impl Iterator<Item = (usize, u32, Range<usize>)> {
        let layers = self.layout.groups().iter().flat_map(|g| g.layers.iter().map(move |l| (g, l)));
        layers.enumerate().flat_map(move |(layer, (group, Layer { parts, .. }))| {
            // Each token's state takes the place of the one before.
            let (place, token) = match group.kind {
                Kind::State => (ids.len() - 1, 0),
                _ => ((token / group.block_tokens) as usize, token),
            };
            let block = u64::from(ids[place]);
            group.held.clone().map(move |head| {
                let at = parts[0].offset
                    + block * parts[0].block_stride
                    + u64::from(head - group.held.start) * parts[0].head_stride
                    + u64::from(token % group.block_tokens) * parts[0].token_stride;
                (layer, head, at as usize..(at + CELL) as usize)
            })
        })
    }
}
