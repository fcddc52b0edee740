//! The peer protocol's calls, and the parts that its messages share.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use clap::ValueEnum;
use prost::Message;

use super::{
    codec,
    fields::digest,
    pb,
    roster::roster,
    version::{self, PEER_VERSION, check_version},
};
use crate::{
    handoff::{
        Consumer, EngineId, Failure, Key, Reason, Release, SessionId, SidecarId, TicketId, limits,
    },
    layout::{Dcp, Section, Share, Tokens},
    session::{
        Checksums, Fetch, FetchId, Greeting, Request, RosterId, Secret, SessionKey, SlotTable,
        Support, TransferError,
    },
    transport::{DataRequest, RequestCodec},
};

/// Why a peer's message cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    /// It was changed on its way, so sending it again may help.
    #[error("a message was damaged on its way")]
    Damaged,
    /// It arrived as it was sent, so the peer is faulty or of another version.
    #[error("{0}")]
    Malformed(#[from] Failure),
}

pub(super) fn malformed(what: impl std::fmt::Display) -> Failure {
    Reason::TransportError.because(format!("a peer's message is malformed: {what}"))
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

pub fn hello(greeting: &Greeting, support: Support, ready: bool) -> pb::HelloReply {
    let checksum = greeting.checksums.to_possible_value();
    pb::HelloReply {
        version: PEER_VERSION,
        release: env!("CARGO_PKG_VERSION").into(),
        ready,
        sidecar: greeting.sidecar.0,
        tcp: support.tcp,
        nixl: support.nixl,
        libfabric: support.libfabric,
        rdma_only: support.rdma_only,
        checksum: checksum.map(|value| value.get_name().into()).unwrap_or_default(),
        addresses: greeting.addresses.iter().map(ToString::to_string).collect(),
        engine: (!greeting.roster.0.is_empty()).then(|| (&greeting.roster).into()),
    }
}

pub fn greeting(hello: &pb::HelloReply) -> Result<Greeting, Failure> {
    version::agree(hello.version, PEER_VERSION)?;
    let addresses = hello.addresses.iter().take(limits::ADDRESSES);
    Ok(Greeting {
        sidecar: SidecarId(hello.sidecar),
        checksums: Checksums::from_str(&hello.checksum, false)
            .map_err(|_| malformed("its --checksum"))?,
        addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
        // A roster is only a hint. If it cannot be understood, the session will say why.
        roster: hello.engine.clone().and_then(|engine| roster(engine).ok()).unwrap_or_default(),
    })
}

/// What the sidecar that said this serves for host pools.
pub fn support(hello: &pb::HelloReply) -> Support {
    let pb::HelloReply { tcp, nixl, libfabric, rdma_only, .. } = *hello;
    Support { tcp, nixl, libfabric, rdma_only, cuda_ipc: false }
}

impl pb::ReleaseRequest {
    pub fn new(key: &Key, release: &Release, session: Option<SessionKey>) -> Self {
        let (digest, consumer, engine) = match release {
            Release::Ticket(digest) => (*digest, None, ""),
            Release::Declined(digest, engine) => (*digest, None, engine.as_str()),
            Release::Rejected(engine) => (None, None, engine.as_str()),
            Release::GaveUp(digest, by) | Release::Unneeded(digest, by) => {
                (Some(*digest), Some(by), "")
            }
        };
        Self {
            ticket: Some(key.into()),
            digest: digest.map(|digest| Bytes::copy_from_slice(&digest.0)).unwrap_or_default(),
            consumer: consumer.map(Into::into),
            unneeded: matches!(release, Release::Unneeded(..)),
            rejected: matches!(release, Release::Rejected(_)),
            engine_id: engine.into(),
            session: session.map(|key| key.session.0),
            sidecar: session.map_or(0, |key| key.consumer.0),
        }
    }
}

pub fn release(request: pb::ReleaseRequest) -> Result<Request, Failure> {
    let key = request.ticket.try_into()?;
    let consumer = request.consumer.map(Consumer::try_from).transpose().map_err(malformed)?;
    let release = match (digest(&request.digest).map_err(malformed)?, consumer) {
        (digest, None) if request.engine_id.is_empty() => Release::Ticket(digest),
        (digest, None) => {
            let by = EngineId::new(&request.engine_id).map_err(malformed)?;
            if request.rejected { Release::Rejected(by) } else { Release::Declined(digest, by) }
        }
        (Some(digest), Some(by)) if request.unneeded => Release::Unneeded(digest, by),
        (Some(digest), Some(by)) => Release::GaveUp(digest, by),
        (None, Some(_)) => return Err(malformed("a load's release has no digest")),
    };
    let consumer = SidecarId(request.sidecar);
    let session = request.session.map(|number| SessionKey { consumer, session: SessionId(number) });
    Ok(Request::Release { key, release, session })
}

impl From<&Share> for pb::Share {
    fn from(share: &Share) -> Self {
        let section = |section: &Section| pb::share::Strand {
            group: section.group as u32,
            layers: section.layers.iter().map(|layer| *layer as u32).collect(),
            first_head: section.heads.start,
            heads: section.heads.len() as u32,
            first_cell: section.first_cell,
            dcp_size: section.other.size,
            dcp_rank: section.other.rank,
            dcp_interleave: section.other.interleave,
            head_major: section.head_major,
            pieces: section.pieces.clone(),
        };
        Self { step_tokens: share.step.0, strands: share.sections.iter().map(section).collect() }
    }
}

/// Decodes a share. [`crate::layout::Plan::new`] checks it against the pool.
pub fn share(encoded: &[u8]) -> Result<Share, Failure> {
    let share = pb::Share::decode(encoded).map_err(malformed)?;
    let section = |section: pb::share::Strand| Section {
        group: section.group as usize,
        layers: section.layers.into_iter().map(|layer| layer as usize).collect(),
        heads: section.first_head..section.first_head.saturating_add(section.heads),
        first_cell: section.first_cell,
        other: Dcp {
            size: section.dcp_size,
            rank: section.dcp_rank,
            interleave: section.dcp_interleave,
        },
        head_major: section.head_major,
        pieces: section.pieces,
    };
    let sections = share.strands.into_iter().map(section).collect();
    Ok(Share { step: Tokens(share.step_tokens), sections })
}

impl From<&Fetch> for pb::Fetch {
    fn from(fetch: &Fetch) -> Self {
        Self {
            id: fetch.id.0,
            source: fetch.source,
            share: pb::Share::from(&*fetch.share).encode_to_vec().into(),
            offset: fetch.range.start,
            bytes: fetch.bytes(),
            checksum: fetch.checksum,
            early: fetch.early.map(|roster| roster.0),
            mapped: fetch.is_mapped,
            ..Self::default()
        }
    }
}

pub(super) fn fetch(fetch: &pb::Fetch) -> Result<Fetch, Failure> {
    let end = fetch.offset.checked_add(fetch.bytes).filter(|end| *end < 1 << 62);
    Ok(Fetch {
        id: FetchId(fetch.id),
        source: fetch.source,
        share: Arc::new(share(&fetch.share)?),
        range: fetch.offset..end.ok_or_else(|| malformed("a range"))?,
        checksum: fetch.checksum,
        early: fetch.early.map(RosterId),
        is_mapped: fetch.mapped,
    })
}

pub(super) fn secret(bytes: &[u8]) -> Result<Secret, Failure> {
    bytes.try_into().map(Secret).map_err(|_| malformed("a session's name"))
}

pub const REQUEST_CODEC: RequestCodec =
    RequestCodec { encode: encode_request, decode: decode_request };

fn encode_request(request: &DataRequest) -> Bytes {
    let message =
        pb::Fetch { session: Bytes::copy_from_slice(&request.secret.0), ..(&request.fetch).into() };
    let mut bytes = BytesMut::new();
    codec::encode(&message, &mut bytes);
    bytes.freeze()
}

fn decode_request(bytes: Bytes) -> Result<DataRequest, TransferError> {
    let message: pb::Fetch = codec::decode(bytes).map_err(|_| TransferError::Damaged)?;
    Ok(DataRequest { secret: secret(&message.session)?, fetch: fetch(&message)? })
}

impl From<&SlotTable> for pb::SlotsReply {
    fn from(slots: &SlotTable) -> Self {
        let mut reply = Self {
            metadata: slots.metadata.clone(),
            base: slots.base,
            slot_bytes: slots.slot_bytes,
            slots: slots.count,
            gpu_ordinal: slots.gpu_ordinal,
            checksum: 0,
            machine: 0,
        };
        reply.checksum = crc32fast::hash(&reply.encode_to_vec());
        reply.machine = slots.machine;
        reply
    }
}

pub fn slots(reply: pb::SlotsReply) -> Result<SlotTable, Failure> {
    let pb::SlotsReply { metadata, base, slot_bytes, slots: count, gpu_ordinal, checksum, machine } =
        reply;
    let slots = SlotTable { metadata, base, slot_bytes, count, gpu_ordinal, machine };
    if pb::SlotsReply::from(&slots).checksum != checksum || slot_bytes < 4096 {
        return Err(malformed("the description of its slots is damaged"));
    }
    Ok(slots)
}
