//! How the answer to a fetch is cut up, at both ends alike.
//!
//! An answer is a header and the range. If checksums were asked for, each *segment* of the range is
//! followed by its own. An end that cannot use its pages in place moves the range through a slot, a
//! *piece* at a time. A *span* is what lies in one segment and one piece.

use std::ops::Range;

use crate::{
    handoff::{Device, SidecarId},
    layout::Run,
    memory::SlotPool,
    session::{Fetch, Secret},
};

/// What a data connection begins with. gRPC's connections begin otherwise.
pub(super) const MAGIC: &[u8; 8] = b"KVFERRY1";
/// The same, for a connection that carries only urgent fetches.
pub(super) const URGENT_MAGIC: &[u8; 8] = b"KVFERRYU";
/// This is part of the protocol. A segment is still in the core's own cache when its checksum is
/// taken, and it is the most that a broken connection loses of what had arrived.
const SEGMENT_BYTES: u64 = 256 << 10;
/// Packed host bytes are sent while they are still in the core's own cache.
const HOST_PIECE_BYTES: u64 = 256 << 10;
/// Below this, the kernel's cost for each stretch is more than that of packing them first.
const SHORTEST_IN_PLACE: u64 = 1024;

pub(super) type Header = [u8; 24];

/// What the answer begins with.
pub(super) fn header(secret: Secret, fetch: &Fetch) -> Header {
    let mut header = [0; 24];
    header[..16].copy_from_slice(&secret.0);
    header[16..].copy_from_slice(&fetch.id.0.to_le_bytes());
    header
}

/// Sent before the header, for as long as the answer waits for a slot.
pub(super) fn keep_alive(header: Header) -> Header {
    header.map(|byte| !byte)
}

/// The whole answer to an early fetch that is not served.
pub(super) fn declined(header: Header) -> Header {
    header.map(|byte| byte ^ 0x55)
}

/// The start of a range, from which its layout is judged.
pub(super) fn sample(range: &Range<u64>) -> Range<u64> {
    range.start..range.end.min(range.start.saturating_add(SEGMENT_BYTES))
}

pub(super) fn works_in_place(device: &Device, runs: &[Run]) -> bool {
    let bytes: u64 = runs.iter().map(Run::total).sum();
    let stretches: u64 = runs.iter().map(|run| run.count).sum();
    *device == Device::Host && (stretches <= 64 || bytes / stretches >= SHORTEST_IN_PLACE)
}

/// The size of the pieces that go through these slots.
pub(super) fn piece_bytes(device: &Device, slots: &SlotPool) -> u64 {
    let most = if *device == Device::Host { HOST_PIECE_BYTES } else { u64::MAX };
    slots.slot_bytes().min(most)
}

/// Whom this transport's slots are counted against. They are counted apart from the same peer's NIXL
/// transfers, whose slots may all be in quarantine at the moment when `auto` falls back.
pub(super) fn account(peer: SidecarId) -> SidecarId {
    SidecarId(!peer.0)
}

pub(super) struct Span {
    pub range: Range<u64>,
    pub piece: Range<u64>,
    /// Set if a checksum follows. It is what that is mixed with.
    pub seed: Option<u32>,
}

impl Span {
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Its place in a slot that holds its piece at `packed`.
    pub fn within(&self, packed: Run) -> Run {
        let offset = packed.offset + (self.range.start - self.piece.start);
        Run::contiguous(packed.region, offset, self.bytes())
    }
}

/// `piece_bytes` is `None` at an end that works in place.
pub(super) fn spans(
    secret: Secret,
    fetch: &Fetch,
    piece_bytes: Option<u64>,
) -> impl Iterator<Item = Span> + use<> {
    let Range { start, end } = fetch.range;
    let seed = fetch.checksum.then(|| fetch.seed(secret));
    let segment_bytes = seed.map(|_| SEGMENT_BYTES);
    let around = move |at: u64, size: Option<u64>| match size {
        Some(size) => {
            let first = at - (at - start) % size;
            first..end.min(first + size)
        }
        None => start..end,
    };
    let mut at = start;
    std::iter::from_fn(move || {
        if at >= end {
            return None;
        }
        let piece = around(at, piece_bytes);
        let segment = around(at, segment_bytes);
        let range = at..piece.end.min(segment.end);
        at = range.end;
        let number = ((segment.start - start) / SEGMENT_BYTES) as u32;
        let seed = seed.filter(|_| at == segment.end).map(|seed| seed.wrapping_add(number));
        Some(Span { range, piece, seed })
    })
}
