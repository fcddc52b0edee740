//! The peer protocol's messages.

use bytes::Bytes;
use prost::Message;

use super::{digest, pb};
use crate::{
    handoff::{Consumer, EngineId, Failure, Key, Open, Reason, Release, TicketId, limits},
    layout::{Dcp, Share, Strand, Tokens},
    transport::nixl::Slots,
};

pub const PEER_VERSION: u32 = 1;

fn malformed(what: impl std::fmt::Display) -> Failure {
    Reason::TransportError.because(format!("a peer's message is malformed: {what}"))
}

pub fn check_version(version: u32) -> Result<(), Failure> {
    if version == PEER_VERSION {
        return Ok(());
    }
    Err(Reason::Incompatible.because(format!(
        "the peer protocol version differs: the producer's sidecar speaks {PEER_VERSION} and the \
         consumer's speaks {version}; upgrade the older one"
    )))
}

impl From<&Key> for pb::TicketKey {
    fn from(key: &Key) -> Self {
        let id = Bytes::copy_from_slice(&key.id.0);
        Self { version: PEER_VERSION, engine_id: key.engine.as_str().into(), id }
    }
}

impl TryFrom<Option<pb::TicketKey>> for Key {
    type Error = Failure;

    fn try_from(key: Option<pb::TicketKey>) -> Result<Self, Failure> {
        let key = key.ok_or_else(|| malformed("no ticket"))?;
        check_version(key.version)?;
        Ok(Self {
            engine: EngineId::new(&key.engine_id).map_err(malformed)?,
            id: TicketId(key.id[..].try_into().map_err(|_| malformed("a ticket id"))?),
        })
    }
}

impl From<&Consumer> for pb::Consumer {
    fn from(Consumer { engine, rank, num_ranks }: &Consumer) -> Self {
        Self { engine_id: engine.as_str().into(), rank: *rank, num_ranks: *num_ranks }
    }
}

impl TryFrom<pb::Consumer> for Consumer {
    type Error = String;

    fn try_from(pb::Consumer { engine_id, rank, num_ranks }: pb::Consumer) -> Result<Self, String> {
        if rank >= num_ranks || num_ranks as usize > limits::RANKS {
            return Err(format!(
                "rank {rank} of {num_ranks} is out of range; an engine has 1 to {} ranks, counted \
                 from 0",
                limits::RANKS
            ));
        }
        Ok(Self { engine: EngineId::new(&engine_id)?, rank, num_ranks })
    }
}

pub fn open(open: pb::Open) -> Result<Open, Failure> {
    Ok(Open {
        key: open.ticket.try_into()?,
        digest: digest(&open.digest).ok().flatten().ok_or_else(|| malformed("a digest"))?,
        num_tokens: Tokens(open.num_tokens),
        ranks: open.ranks,
        consumer: open.consumer.unwrap_or_default().try_into().map_err(malformed)?,
    })
}

impl pb::ReleaseRequest {
    pub fn new(key: &Key, release: &Release) -> Self {
        let (digest, consumer) = match release {
            Release::Ticket(digest) => (*digest, None),
            Release::GaveUp(digest, by) | Release::Unneeded(digest, by) => {
                (Some(*digest), Some(by))
            }
        };
        Self {
            ticket: Some(key.into()),
            digest: digest.map(|digest| Bytes::copy_from_slice(&digest.0)).unwrap_or_default(),
            consumer: consumer.map(Into::into),
            unneeded: matches!(release, Release::Unneeded(..)),
        }
    }
}

pub fn release(request: pb::ReleaseRequest) -> Result<(Key, Release), Failure> {
    let key = request.ticket.try_into()?;
    let consumer = request.consumer.map(Consumer::try_from).transpose().map_err(malformed)?;
    let release = match (digest(&request.digest).map_err(malformed)?, consumer) {
        (digest, None) => Release::Ticket(digest),
        (Some(digest), Some(by)) if request.unneeded => Release::Unneeded(digest, by),
        (Some(digest), Some(by)) => Release::GaveUp(digest, by),
        (None, Some(_)) => return Err(malformed("a load's release has no digest")),
    };
    Ok((key, release))
}

impl From<&Share> for pb::Share {
    fn from(share: &Share) -> Self {
        let strand = |strand: &Strand| pb::share::Strand {
            group: strand.group as u32,
            layers: strand.layers.iter().map(|layer| *layer as u32).collect(),
            first_head: strand.heads.start,
            heads: strand.heads.len() as u32,
            first_cell: strand.first_cell,
            dcp_size: strand.other.size,
            dcp_rank: strand.other.rank,
            dcp_interleave: strand.other.interleave,
            head_major: strand.head_major,
            pieces: strand.pieces.clone(),
        };
        Self { step_tokens: share.step.0, strands: share.strands.iter().map(strand).collect() }
    }
}

/// Decodes a share. [`crate::layout::Plan::new`] checks it against the pool.
pub fn share(encoded: &[u8]) -> Result<Share, Failure> {
    let share = pb::Share::decode(encoded).map_err(malformed)?;
    let strand = |strand: pb::share::Strand| Strand {
        group: strand.group as usize,
        layers: strand.layers.into_iter().map(|layer| layer as usize).collect(),
        heads: strand.first_head..strand.first_head.saturating_add(strand.heads),
        first_cell: strand.first_cell,
        other: Dcp {
            size: strand.dcp_size,
            rank: strand.dcp_rank,
            interleave: strand.dcp_interleave,
        },
        head_major: strand.head_major,
        pieces: strand.pieces,
    };
    let strands = share.strands.into_iter().map(strand).collect();
    Ok(Share { step: Tokens(share.step_tokens), strands })
}

/// What the answer to a fetch on a data connection begins with.
pub fn data_header(fetch: &pb::Fetch) -> Bytes {
    [&fetch.session[..], &fetch.id.to_le_bytes()].concat().into()
}

impl From<&Slots> for pb::SlotsReply {
    fn from(slots: &Slots) -> Self {
        let mut reply = Self {
            metadata: slots.metadata.clone(),
            base: slots.base,
            slot_bytes: slots.slot_bytes,
            slots: slots.count,
            gpu_ordinal: slots.gpu_ordinal,
            checksum: 0,
        };
        reply.checksum = crc32fast::hash(&reply.encode_to_vec());
        reply
    }
}

pub fn slots(reply: pb::SlotsReply) -> Result<Slots, Failure> {
    let pb::SlotsReply { metadata, base, slot_bytes, slots: count, gpu_ordinal, checksum } = reply;
    let slots = Slots { metadata, base, slot_bytes, count, gpu_ordinal };
    if pb::SlotsReply::from(&slots).checksum != checksum || slot_bytes < 4096 {
        return Err(malformed("its NIXL metadata is damaged"));
    }
    Ok(slots)
}
