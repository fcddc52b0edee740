//! What two sidecars say to each other, after `wire` has validated it.

use std::{net::SocketAddr, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    cache::{Bequest, Settlement, Taken},
    handoff::{
        Address, Device, EngineId, Failure, Identity, IdentityId, Key, Open, Release, SessionId,
        SidecarId, SlotId,
    },
    layout::{Layout, Share, Tokens},
    reuse::{Chain, Match, Query},
};

/// Names one attempt at a range. It is never used twice in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FetchId(pub u64);

/// Names a session on data connections. It is enough to read the session's pages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Secret(pub [u8; 16]);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Names a session across its connections: the consumer's start, and its number for the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey {
    pub consumer: SidecarId,
    pub session: SessionId,
}

/// A message with its place in the session.
#[derive(Clone, Debug)]
pub struct Envelope<M> {
    /// Counts from 1. Zero marks a message that is not sent again after a break.
    pub sequence: u64,
    /// On a message with no number: the last that the sender has used, so that a loss is noticed.
    pub sent: u64,
    /// The last sequence number that the sender has received.
    pub ack: u64,
    /// A bare acknowledgement has none.
    pub message: Option<M>,
}

impl Envelope<ToConsumer> {
    /// The only message of a stream that is given no session.
    pub fn refusal(failure: Failure) -> Self {
        let message = Some(ToConsumer::Failure { failure, no_engine: false });
        Self { sequence: 0, sent: 0, ack: 0, message }
    }
}

#[derive(Clone, Debug)]
pub enum ToProducer {
    /// The first message of every stream.
    Open(Box<Opening>),
    /// Asks for a range to be gathered into a slot, which the consumer will read.
    Stage(Fetch),
    /// Says that the read has ended, and asks whether the slot was lent throughout.
    Confirm(FetchId),
    /// Asks for a range to be written into a slot of the consumer's.
    Push {
        fetch: Fetch,
        inbox: SlotTable,
        slot: SlotId,
    },
    /// Says that the inbox of this push has been open since the push was asked for.
    StillOpen(FetchId),
    /// Says that the consumer has fenced this fetch, and wants no answer to it.
    Abandon(FetchId),
    Renew,
    Done,
    GiveUp,
}

#[derive(Clone, Debug)]
pub enum ToConsumer {
    Opened(Box<Opened>),
    Ready(Ready),
    Staged {
        id: FetchId,
        slot: SlotId,
        checksum: u32,
    },
    Confirmed {
        id: FetchId,
        held: bool,
    },
    /// Asks for [`ToProducer::StillOpen`], since new connections could have reached another process.
    Connected(FetchId),
    /// Says that a push has begun or ceased to wait for a slot, which is not the path's silence.
    Queued {
        id: FetchId,
        waiting: bool,
    },
    Pushed {
        id: FetchId,
        checksum: u32,
    },
    /// Says that the path broke under one fetch. The session goes on.
    FetchFailed {
        id: FetchId,
        failure: Failure,
    },
    /// Says that an early fetch will not be served. The session goes on.
    Declined(FetchId),
    Heartbeat,
    /// Ends the session. With `no_engine`, the consumer may have reached the wrong sidecar.
    Failure {
        failure: Failure,
        no_engine: bool,
    },
    /// Ends a session that the consumer has closed: none of its writes can still land.
    Closed,
}

#[derive(Clone, Debug)]
pub struct Opening {
    pub open: Open,
    /// The loading rank's.
    pub identity: IdentityId,
    pub sidecar: SidecarId,
    pub heartbeat: Duration,
    /// The consumer's, for logs.
    pub request_id: Arc<str>,
    pub resume: Resume,
    /// Set for a fetch of a shared prefix, whose ticket is made up and has no lease.
    pub chain: Option<Arc<Chain>>,
    /// Where the loading rank shares its own blocks, if it has reuse.
    pub shares_at: Option<Address>,
    /// What the consumer would have the session called on data connections.
    pub secret: Option<Secret>,
}

/// What lets a session outlive its stream.
#[derive(Clone, Copy, Debug)]
pub struct Resume {
    pub session: SessionId,
    /// Counts the session's streams, so that one that was delayed cannot replace a later one.
    pub stream: u32,
    /// The start that has answered the session, if any has. No other may take it up.
    pub producer: Option<SidecarId>,
    /// Where the consumer's own sidecar listens, so that the producer can tell when it has died.
    pub address: Option<SocketAddr>,
}

#[derive(Clone, Debug)]
pub struct Opened {
    pub secret: Secret,
    pub sidecar: SidecarId,
    pub roster: Roster,
    /// That of the first rank whose identity is not the consumer's.
    pub other_identity: Option<Arc<Identity>>,
    pub ready: Ready,
}

/// The ranks that one engine has at one sidecar, in order.
#[derive(Clone, Debug, Default)]
pub struct Roster(pub Vec<Arc<Source>>);

/// It differs once any of a roster's ranks has attached again, and so may have another pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RosterId(pub u64);

impl Roster {
    /// `None` if it has no rank.
    pub fn id(&self) -> Option<RosterId> {
        let attachments = self.0.iter().map(|source| source.attachment);
        attachments.reduce(|id, next| id.wrapping_mul(3).wrapping_add(next)).map(RosterId)
    }

    /// The first of its ranks that has another identity than this.
    pub fn other_than(&self, identity: IdentityId) -> Option<&Source> {
        self.0.iter().map(|source| &**source).find(|source| source.identity != identity)
    }

    /// What serves all of its devices.
    pub fn support(&self) -> Support {
        self.0.iter().map(|source| source.support).reduce(Support::common).unwrap_or_default()
    }
}

/// A producer rank.
#[derive(Clone, Debug)]
pub struct Source {
    pub rank: u32,
    /// Random, and new each time that it attaches.
    pub attachment: u64,
    pub identity: IdentityId,
    /// What that is the digest of. Only the rank's own sidecar has it.
    pub whole_identity: Option<Arc<Identity>>,
    pub layout: Arc<Layout>,
    /// The layout as the rank sent it, which is how peers get it.
    pub encoded_layout: Bytes,
    pub device: Device,
    /// What its sidecar can do for pools on that device.
    pub support: Support,
}

/// The transports that a producer serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Support {
    pub tcp: bool,
    /// NIXL with UCX.
    pub nixl: bool,
    /// NIXL with libfabric.
    pub libfabric: bool,
    /// Its NIXL has no TCP, as under `auto` and `rdma`.
    pub rdma_only: bool,
    pub cuda_ipc: bool,
}

impl Support {
    /// What serves both of two devices.
    pub fn common(self, other: Self) -> Self {
        Self {
            tcp: self.tcp && other.tcp,
            nixl: self.nixl && other.nixl,
            libfabric: self.libfabric && other.libfabric,
            rdma_only: self.rdma_only || other.rdma_only,
            cuda_ipc: self.cuda_ipc && other.cuda_ipc,
        }
    }
}

/// How many tokens every source of a session has ready.
#[derive(Clone, Debug, Default)]
pub struct Ready {
    pub tokens: Tokens,
    pub extra: Bytes,
}

/// A request for a range of one source's stream.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub id: FetchId,
    pub source: u32,
    pub share: Arc<Share>,
    pub range: Range<u64>,
    pub checksum: bool,
    /// Set if it is sent before the session is known to be accepted. It is then served only if the
    /// session has been, with all of its tokens ready, and has the roster that it was planned for.
    pub early: Option<RosterId>,
    /// Whether the consumer will read the GPU's own slot by CUDA IPC, and not NIXL's.
    pub is_mapped: bool,
}

impl Fetch {
    pub fn bytes(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }

    /// A CRC-32 of what was asked for. It is mixed into each checksum, so that the right bytes of
    /// another session, share or range do not pass.
    pub fn seed(&self, secret: Secret) -> u32 {
        let mut numbers = vec![self.source.into(), self.range.start, self.range.end];
        numbers.push(self.share.step.0.into());
        for section in &self.share.sections {
            let dcp = section.other;
            let heads = &section.heads;
            let small = [heads.start, heads.end, section.first_cell, dcp.size, dcp.rank];
            numbers.extend(small.map(u64::from));
            numbers.extend([
                dcp.interleave.into(),
                section.head_major.into(),
                section.group as u64,
            ]);
            numbers.extend(section.layers.iter().map(|layer| *layer as u64));
            numbers.extend(&section.pieces);
        }
        let bytes = numbers.into_iter().flat_map(u64::to_le_bytes);
        crc32fast::hash(&secret.0.into_iter().chain(bytes).collect::<Vec<u8>>())
    }
}

/// What a peer needs to reach a sidecar's slots. Only the transport that made it looks inside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotTable {
    pub metadata: Bytes,
    pub base: u64,
    pub slot_bytes: u64,
    pub count: u32,
    /// Set if the slots are on a GPU.
    pub gpu_ordinal: Option<u32>,
    /// The same for all sidecars of one machine. Zero if it is not known.
    pub machine: u32,
}

/// When a sidecar asks for checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Checksums {
    /// Wherever TCP without TLS carries the bytes
    Auto,
    /// On every fabric between two sidecars
    Always,
    /// Only if the other sidecar asks for them
    Never,
}

/// What a producer's sidecar answers on a new connection.
#[derive(Clone, Debug)]
pub struct Greeting {
    pub sidecar: SidecarId,
    pub checksums: Checksums,
    /// All that it advertises. Tickets name the first.
    pub addresses: Vec<Address>,
    /// The ranks of the engine that it was asked about.
    pub roster: Roster,
}

impl Greeting {
    /// All the ways to a sidecar that has answered at `reached`, which comes first.
    pub fn addresses_from(&self, reached: &Address) -> Vec<Address> {
        // An address that the sidecar does not advertise stands for its first, through a proxy or
        // under another name. Traffic for that one must not bypass it.
        let stands_for_first = !self.addresses.contains(reached);
        let mut all = vec![reached.clone()];
        for address in self.addresses.iter().skip(stands_for_first.into()) {
            if !all.contains(address) {
                all.push(address.clone());
            }
        }
        all
    }
}

/// A call outside any session. Sending one twice does no harm.
#[derive(Clone, Debug)]
pub enum Request {
    Renew(Key),
    /// With `session`, it also closes that session, whose own last message may have been lost.
    Release {
        key: Key,
        release: Release,
        session: Option<SessionKey>,
    },
    /// The driver answers this one from its ranks' indexes, without the producer's machine.
    Match(Query),
    /// Asks for an engine's roster. The driver answers this one too.
    Describe(EngineId),
    /// These two are for the node's cache, which the driver gives them to.
    HandOn(Arc<Bequest>),
    Settle(Arc<Settlement>),
}

impl Request {
    /// Whether a lease would last too long, or too short, if this were lost.
    pub(super) fn is_about_a_lease(&self) -> bool {
        matches!(self, Self::Renew(_) | Self::Release { .. })
    }
}

/// The answer to a [`Request`].
#[derive(Clone, Debug)]
pub enum Reply {
    /// The ticket's TTL has been restarted.
    Renewed(Duration),
    Matched(Match),
    Described(Roster),
    Taken(Taken),
    /// The ticket is spent, or the answer cannot be right.
    Nothing,
}
