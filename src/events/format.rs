//! The engines' format: msgpack `[timestamp, events, dp_rank]`, each event a tagged map or array.
//!
//! Values stay as the bytes that they came in, so what is not understood is not changed.

use std::ops::Range;

use rmp::{
    Marker, decode,
    encode::{self, ByteBuf},
};

/// One encoded msgpack value.
pub type Raw<'a> = &'a [u8];

const NIL: Raw = &[0xc0];
const MEDIUM_KEY: Raw = b"\xa6medium";
/// The one name for host memory that both Dynamo and llm-d know.
const HOST: Raw = b"\xa3CPU";
const REMOVED: Raw = b"\xacBlockRemoved";
const CLEARED: &str = "AllBlocksCleared";
/// The order of the fields in an event that is an array.
const STORED_FIELDS: &[&str] = &[
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
    "locality",
    "ownership",
];
const REMOVED_FIELDS: &[&str] =
    &["type", "block_hashes", "medium", "group_idx", "locality", "ownership"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// Takes one whole value off the front. rmp's own `MessageLen` panics on extension types.
fn take<'a>(rest: &mut &'a [u8]) -> Option<Raw<'a>> {
    let (mut at, mut values) = (0, 1usize);
    while values > 0 {
        let marker = Marker::from_u8(*rest.get(at)?);
        let mut length = |width| {
            let digits = rest.get(at + 1..=at + width)?;
            at += width;
            Some(digits.iter().fold(0, |sum, &digit| sum << 8 | usize::from(digit)))
        };
        let (bytes, children) = match marker {
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
                (0, 0)
            }
            Marker::U8 | Marker::I8 => (1, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (2, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
            Marker::FixStr(bytes) => (bytes.into(), 0),
            Marker::Str8 | Marker::Bin8 => (length(1)?, 0),
            Marker::Str16 | Marker::Bin16 => (length(2)?, 0),
            Marker::Str32 | Marker::Bin32 => (length(4)?, 0),
            Marker::FixExt2 => (3, 0),
            Marker::FixExt4 => (5, 0),
            Marker::FixExt8 => (9, 0),
            Marker::FixExt16 => (17, 0),
            Marker::Ext8 => (length(1)? + 1, 0),
            Marker::Ext16 => (length(2)? + 1, 0),
            Marker::Ext32 => (length(4)? + 1, 0),
            Marker::FixArray(items) => (0, items.into()),
            Marker::Array16 => (0, length(2)?),
            Marker::Array32 => (0, length(4)?),
            Marker::FixMap(pairs) => (0, 2 * usize::from(pairs)),
            Marker::Map16 => (0, 2 * length(2)?),
            Marker::Map32 => (0, 2 * length(4)?),
            Marker::Reserved => return None,
        };
        at += 1 + bytes;
        values = values - 1 + children;
    }
    let (value, after) = rest.split_at_checked(at)?;
    *rest = after;
    Some(value)
}

/// The items of an array that [`take`] has found whole.
#[derive(Clone, Default)]
pub struct Items<'a> {
    left: usize,
    rest: &'a [u8],
}

impl<'a> Items<'a> {
    fn of_array(mut rest: Raw<'a>) -> Option<Self> {
        Some(Self { left: decode::read_array_len(&mut rest).ok()? as usize, rest })
    }

    /// Keys and values in turn.
    fn of_map(mut rest: Raw<'a>) -> Option<Self> {
        Some(Self { left: 2 * decode::read_map_len(&mut rest).ok()? as usize, rest })
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Raw<'a>;

    fn next(&mut self) -> Option<Raw<'a>> {
        self.left = self.left.checked_sub(1)?;
        // The last item is often a long list, whose end is known without reading it.
        if self.left == 0 { Some(self.rest) } else { take(&mut self.rest) }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Items<'_> {}

fn text(raw: Raw<'_>) -> Option<&str> {
    decode::read_str_from_slice(raw).ok().map(|(text, _)| text)
}

fn integer(mut raw: Raw) -> Option<i128> {
    decode::read_int(&mut raw).ok()
}

/// What the relay's own batches copy from the engine's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub arrays: bool,
    pub dp_rank: Option<i64>,
}

/// A batch's events, and its data-parallel rank.
pub fn read_batch(payload: &[u8]) -> Result<(Items<'_>, Option<i64>), Malformed> {
    if take(&mut &*payload).is_none_or(|value| value.len() != payload.len()) {
        return Err(Malformed("it is not one whole msgpack value"));
    }
    let shape = || Malformed("it is not an array [timestamp, events, dp_rank]");
    let mut items = Items::of_array(payload).ok_or_else(shape)?;
    let events = items.nth(1).and_then(Items::of_array).ok_or_else(shape)?;
    Ok((events, items.next().and_then(integer).and_then(|rank| rank.try_into().ok())))
}

/// A batch that clears the view and then has `count` more events, already encoded.
pub fn write_reset(style: Style, timestamp: f64, count: u32, events: &[u8]) -> Vec<u8> {
    let mut out = ByteBuf::with_capacity(events.len() + 32);
    if style.arrays {
        let Ok(_) = encode::write_array_len(&mut out, 1);
    } else {
        let Ok(_) = encode::write_map_len(&mut out, 1);
        let Ok(()) = encode::write_str(&mut out, "type");
    }
    let Ok(()) = encode::write_str(&mut out, CLEARED);
    out.as_mut_vec().extend_from_slice(events);
    write_batch(style, timestamp, count + 1, out.as_slice())
}

/// A batch of `count` events, already encoded.
pub fn write_batch(style: Style, timestamp: f64, count: u32, events: &[u8]) -> Vec<u8> {
    let mut out = ByteBuf::with_capacity(events.len() + 32);
    let Ok(_) = encode::write_array_len(&mut out, 3);
    let Ok(()) = encode::write_f64(&mut out, timestamp);
    let Ok(_) = encode::write_array_len(&mut out, count);
    out.as_mut_vec().extend_from_slice(events);
    match style.dp_rank {
        Some(rank) => {
            let Ok(_) = encode::write_sint(&mut out, rank);
        }
        None => out.as_mut_vec().extend_from_slice(NIL),
    }
    out.into_vec()
}

/// A batch with no events.
pub fn write_empty(timestamp: f64) -> Vec<u8> {
    write_batch(Style::default(), timestamp, 0, &[])
}

pub enum Event<'a> {
    Stored(Blocks<'a>),
    Removed(Blocks<'a>),
    Cleared,
    Unknown,
}

impl<'a> Event<'a> {
    pub fn read(raw: Raw<'a>) -> Result<Self, Malformed> {
        let tag = fields(raw, &["type"]).find(|field| field.name == Some("type"));
        Ok(match tag.and_then(|tag| text(tag.value)) {
            Some("BlockStored") => Self::Stored(Blocks::read(raw, STORED_FIELDS)?),
            Some("BlockRemoved") => Self::Removed(Blocks::read(raw, REMOVED_FIELDS)?),
            Some(CLEARED) => Self::Cleared,
            _ => Self::Unknown,
        })
    }
}

pub fn is_array(event: Raw) -> bool {
    Items::of_array(event).is_some()
}

struct Field<'a> {
    /// Empty in an array.
    key: Raw<'a>,
    name: Option<&'a str>,
    value: Raw<'a>,
}

fn fields<'a>(event: Raw<'a>, order: &'static [&str]) -> impl Iterator<Item = Field<'a>> {
    let (array, mut order) = (is_array(event), order.iter().copied());
    let mut items = Items::of_array(event).or_else(|| Items::of_map(event)).unwrap_or_default();
    std::iter::from_fn(move || {
        let key = if array { &[] } else { items.next()? };
        Some(Field {
            key,
            name: if array { order.next() } else { text(key) },
            value: items.next()?,
        })
    })
}

/// Where a block is kept. One hash may be stored in several places, and leaves each on its own.
#[derive(Clone, Copy, Hash)]
pub struct Place<'a> {
    medium: &'a str,
    group: i128,
    locality: Option<&'a str>,
    ownership: Option<&'a str>,
}

impl Place<'_> {
    /// Where the node's cache has the blocks of [`Self::default`].
    pub const KEPT: Self = Self { medium: "CPU", group: 0, locality: None, ownership: None };
}

impl Default for Place<'_> {
    fn default() -> Self {
        Self { medium: "GPU", group: 0, locality: None, ownership: None }
    }
}

/// A block's hash. Integers of the same 64 bits are one hash, however they were encoded. Routers take
/// the last eight bytes of a longer digest as such an integer.
#[derive(Hash)]
pub enum BlockHash<'a> {
    Integer(u64),
    Other(Raw<'a>),
}

impl<'a> From<Raw<'a>> for BlockHash<'a> {
    fn from(raw: Raw<'a>) -> Self {
        let digest = || {
            let mut bytes = raw;
            decode::read_bin_len(&mut bytes).ok()?;
            bytes.last_chunk().copied().map(u64::from_be_bytes)
        };
        integer(raw)
            .map(|value| value as u64)
            .or_else(digest)
            .map_or(Self::Other(raw), Self::Integer)
    }
}

/// A `BlockStored` or a `BlockRemoved`.
#[derive(Default)]
pub struct Blocks<'a> {
    pub raw: Raw<'a>,
    pub hashes: Items<'a>,
    pub parent: Option<Raw<'a>>,
    pub place: Place<'a>,
    pub block_size: Option<i128>,
    /// vLLM's name for the kind of cache group.
    pub kind: Option<&'a str>,
    tokens: usize,
}

impl<'a> Blocks<'a> {
    fn read(raw: Raw<'a>, order: &'static [&str]) -> Result<Self, Malformed> {
        let (mut event, mut hashes) = (Self { raw, ..Self::default() }, None);
        for Field { name, value, .. } in fields(raw, order).filter(|field| field.value != NIL) {
            match name.unwrap_or_default() {
                "block_hashes" => hashes = Items::of_array(value),
                "parent_block_hash" => event.parent = Some(value),
                "token_ids" => event.tokens = Items::of_array(value).map_or(0, |ids| ids.len()),
                "block_size" => event.block_size = integer(value),
                "kv_cache_spec_kind" => event.kind = text(value),
                "medium" => event.place.medium = text(value).unwrap_or_default(),
                "group_idx" => event.place.group = integer(value).unwrap_or_default(),
                "locality" => event.place.locality = text(value),
                "ownership" => event.place.ownership = text(value),
                _ => {}
            }
        }
        event.hashes = hashes.ok_or(Malformed("an event has no list of block_hashes"))?;
        Ok(event)
    }

    /// Whether each block's tokens are known. vLLM omits the hashes, but not the tokens, of blocks
    /// that have left a window.
    pub fn can_be_cut(&self) -> bool {
        let expected = self.block_size.map(|size| size * self.hashes.len() as i128);
        self.tokens == 0 || expected == Some(self.tokens as i128)
    }

    /// Its hashes as routers index them.
    pub fn short_hashes(&self) -> impl Iterator<Item = u64> + use<'a> {
        self.hashes.clone().filter_map(|hash| match hash.into() {
            BlockHash::Integer(hash) => Some(hash),
            BlockHash::Other(_) => None,
        })
    }

    /// Appends this `BlockStored` with only a run of its blocks, which follow `parent`.
    pub fn write_run(&self, run: &Range<usize>, parent: Option<Raw>, out: &mut ByteBuf) {
        if run.len() == self.hashes.len() {
            return out.as_mut_vec().extend_from_slice(self.raw);
        }
        self.write_fields(fields(self.raw, STORED_FIELDS).collect(), run, parent, out);
    }

    /// Appends a run of this `BlockStored` as blocks in host memory.
    pub fn write_kept(&self, run: &Range<usize>, out: &mut ByteBuf) {
        let mut all: Vec<_> = fields(self.raw, STORED_FIELDS).collect();
        while !all.iter().any(|field| field.name == Some("medium")) {
            // An array has each field at its place, so those before it must be there too.
            let next = STORED_FIELDS.get(all.len()).copied().filter(|_| is_array(self.raw));
            let key = if is_array(self.raw) { &[] } else { MEDIUM_KEY };
            all.push(Field { key, name: next.or(Some("medium")), value: NIL });
        }
        all.iter_mut()
            .filter(|field| field.name == Some("medium"))
            .for_each(|one| one.value = HOST);
        let before = run.start.checked_sub(1).and_then(|at| self.hashes.clone().nth(at));
        self.write_fields(all, run, before.or(self.parent), out);
    }

    /// Appends the `BlockRemoved` of a run of this `BlockStored`.
    pub fn write_removal(&self, run: &Range<usize>, out: &mut ByteBuf) {
        let field =
            |name: &&str| fields(self.raw, STORED_FIELDS).find(|one| one.name == Some(name));
        let mut all: Vec<_> = REMOVED_FIELDS.iter().filter_map(field).collect();
        all.iter_mut().take(1).for_each(|tag| tag.value = REMOVED);
        self.write_fields(all, run, None, out);
    }

    fn write_fields(
        &self,
        all: Vec<Field>,
        run: &Range<usize>,
        parent: Option<Raw>,
        out: &mut ByteBuf,
    ) {
        let Ok(_) = match is_array(self.raw) {
            true => encode::write_array_len(out, all.len() as u32),
            false => encode::write_map_len(out, all.len() as u32),
        };
        for Field { key, name, value } in all {
            out.as_mut_vec().extend_from_slice(key);
            match (name.unwrap_or_default(), Items::of_array(value)) {
                ("parent_block_hash", _) => {
                    out.as_mut_vec().extend_from_slice(parent.unwrap_or(NIL));
                }
                ("block_hashes" | "token_ids" | "extra_keys", Some(items)) => {
                    let each = items.len() / self.hashes.len();
                    let Ok(_) = encode::write_array_len(out, (run.len() * each) as u32);
                    for item in items.skip(run.start * each).take(run.len() * each) {
                        out.as_mut_vec().extend_from_slice(item);
                    }
                }
                _ => out.as_mut_vec().extend_from_slice(value),
            }
        }
    }
}
