//! What is kept for a rank, and how it is answered.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    handoff::{
        Claims, Conflict, Consumer, Digest, EngineId, Identity, IdentityError, IdentityId, LeaseId,
        Policy, Role, Ticket, TicketId, limits,
    },
    layout::{BlockId, Layout, LayoutError, MadeWith, Tokens},
    memory::{DeviceStaging, Generations, Loan, Memory, Pool},
    node::{consumer::Renewal, drain::Backlog, services::Services, shelves::Shelf},
    reuse::Shape,
    session::{
        Secret, Source,
        consumer::{LoadId, LoadRequest},
    },
    transport::StartError,
    wire::{self, FieldError, pb},
};

pub type Outbox = mpsc::Sender<tonic::Result<pb::SidecarMessage>>;
pub(super) type Answer = mpsc::OwnedPermit<tonic::Result<pb::SidecarMessage>>;

/// Room for an answer to every lease and load that a rank may have, and to some refusals. Beyond
/// that, a worker that does not read is no longer read from.
pub fn outbox() -> (Outbox, mpsc::Receiver<tonic::Result<pb::SidecarMessage>>) {
    mpsc::channel(limits::LEASES_PER_RANK + limits::SESSIONS + 1024)
}

/// What a rank's lifeline brings before its `Attach`.
pub struct Brought {
    pub memory: Memory,
    /// Set if the rank has asked for reuse.
    pub generations: Option<Generations>,
    pub made_with: MadeWith,
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    /// The worker's request is wrong.
    #[error("{0}")]
    Invalid(String),
    /// Two workers claim one place: two engines share an id, or a worker attached twice.
    #[error(
        "rank {} of engine {:?} is already attached; give each engine its own id, and attach each \
         worker once", .0.rank, .0.engine
    )]
    Taken(Consumer),
    /// A rank in that place has gone, and its copies are ending or its pool is being unmapped.
    #[error("rank {} of engine {:?} is still detaching; attach again", .0.rank, .0.engine)]
    Detaching(Consumer),
    #[error("a sidecar serves at most {} ranks", limits::RANKS)]
    TooMany,
    /// The pool's device has no room for slots, or the transport does not work on it.
    #[error(transparent)]
    Device(#[from] StartError),
    #[error("the sidecar is draining")]
    Draining,
}

impl From<FieldError> for AttachError {
    fn from(error: FieldError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<IdentityError> for AttachError {
    fn from(error: IdentityError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<LayoutError> for AttachError {
    fn from(error: LayoutError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// A worker has broken the protocol, which ends its stream.
#[derive(Debug, thiserror::Error)]
pub enum Breach {
    #[error("request id {:?} is already active", wire::text_for_logs(.0))]
    AlreadyActive(String),
    #[error("this stream is already attached")]
    AlreadyAttached,
    #[error("this sidecar does not know that message; upgrade it")]
    UnknownMessage,
    #[error("to publish events, attach with events")]
    NoRelay,
    #[error("to share or fetch, attach with reuse")]
    NoReuse,
    /// The relay has refused a batch.
    #[error("{0}")]
    Events(String),
    #[error("the stream has closed")]
    Closed,
}

#[derive(Debug, thiserror::Error)]
#[error("a request id may have {} bytes", limits::REQUEST_ID_BYTES)]
pub(super) struct LongRequestId;

/// What an extension needs of its lease.
#[derive(Clone)]
pub(super) struct Offered {
    pub id: LeaseId,
    pub ticket: TicketId,
    pub num_tokens: Tokens,
    pub loan: Arc<Loan>,
}

/// A load or a fetch, for whoever cancels it.
#[derive(Clone)]
pub(super) struct Running {
    pub load: Option<LoadId>,
    /// Ends a fetch, and the one that may follow a load.
    pub cancelled: CancellationToken,
}

pub(super) struct Hold {
    pub ticket: Arc<Ticket>,
    pub digest: Option<Digest>,
    pub _renewal: Renewal,
}

/// The drivers take the locks of `leases`, `loads` and `claims`, so call no driver under those.
pub(super) struct Rank {
    pub who: Consumer,
    pub role: Role,
    pub policy: Policy,
    pub identity: Arc<Identity>,
    pub layout: Arc<Layout>,
    /// As peers are told of it.
    pub source: Arc<Source>,
    pub staging: Arc<DeviceStaging>,
    pub pool_bytes: u64,
    /// Set if it has reuse.
    pub shelf: Option<Arc<Shelf>>,
    /// These three are by request id.
    pub leases: Mutex<HashMap<String, Offered>>,
    pub loads: Mutex<HashMap<String, Running>>,
    pub holds: Mutex<HashMap<String, Hold>>,
    pub claims: Mutex<Claims>,
    pub work: TaskTracker,
    pub backlog: Backlog,
}

impl Rank {
    /// Validates a request. It blocks while the pool's device is first opened.
    pub fn new(
        services: &Services,
        request: pb::Attach,
        Brought { memory, generations, made_with }: Brought,
    ) -> Result<(Self, Pool), AttachError> {
        let pb::Attach {
            engine_id,
            role,
            model,
            settings,
            on_load_failure,
            rank,
            num_ranks,
            layout,
            reuse,
            ..
        } = request;
        let role = role.parse().map_err(AttachError::Invalid)?;
        let policy = match on_load_failure.as_str() {
            "" => Policy::Fail,
            name => name.parse().map_err(AttachError::Invalid)?,
        };
        let who: Consumer = pb::Consumer { engine_id, rank, num_ranks }.try_into()?;
        if who.engine.is_cache() {
            return Err(AttachError::Invalid(format!(
                "engine ids that begin with {:?} name the node's cache; choose another",
                EngineId::CACHE_PREFIX
            )));
        }
        let identity = Arc::new(Identity::new(model, settings)?);
        let layout = layout.unwrap_or_default();
        let encoded_layout = layout.encode_to_vec().into();
        let layout = Arc::new(wire::layout(layout)?.and_made_with(made_with)?);
        let regions = memory.region_bytes();
        layout.check_fits(&regions)?;
        let shape = generations
            .as_ref()
            .map(|table| shape(identity.id(), &layout, reuse, table))
            .transpose()?;
        let staging = services.transports.open(memory.device())?;
        let source = Arc::new(Source {
            rank: who.rank,
            attachment: rand::random_range(1..=u64::MAX),
            identity: identity.id(),
            whole_identity: Some(identity.clone()),
            layout: layout.clone(),
            encoded_layout,
            device: staging.device.clone(),
            support: services.transports.support(&staging.device),
        });
        let shelf = shape.zip(generations).map(|(shape, generations)| {
            let (source, cache) = (for_fetches(&source, &shape), services.cache.as_ref());
            Arc::new(Shelf::new(who.clone(), shape, source, staging.clone(), generations, cache))
        });
        let rank = Self {
            role,
            policy,
            identity,
            layout: layout.clone(),
            source,
            shelf,
            who,
            staging,
            pool_bytes: regions.iter().sum(),
            leases: Mutex::default(),
            loads: Mutex::default(),
            holds: Mutex::default(),
            claims: Mutex::new(Claims::new(&layout)),
            work: TaskTracker::new(),
            backlog: Backlog::default(),
        };
        Ok((rank, Pool { layout, memory }))
    }

    /// Takes blocks for a load or a fetch to write, which also ends their sharing.
    pub fn claim(
        &self,
        load: u64,
        prompt: (TicketId, Digest),
        request_id: &str,
        blocks: Vec<Vec<BlockId>>,
    ) -> Result<(), Conflict> {
        if let Some(shelf) = &self.shelf {
            shelf.generations.evict(shelf.shape.table().places(&blocks));
        }
        self.claims.lock().claim(load, prompt, request_id, blocks)
    }

    pub fn load_request(
        &self,
        request_id: Arc<str>,
        ticket: Ticket,
        digest: Digest,
        cached: Tokens,
    ) -> LoadRequest {
        LoadRequest {
            request_id,
            ticket,
            digest,
            cached,
            consumer: self.who.clone(),
            policy: self.policy,
            identity: self.identity.clone(),
            layout: self.layout.clone(),
            device: self.staging.device.clone(),
            chain: None,
            shares_at: None,
            secret: Secret(rand::random()),
        }
    }
}

fn shape(
    identity: IdentityId,
    layout: &Arc<Layout>,
    reuse: Vec<pb::GroupReuse>,
    table: &Generations,
) -> Result<Shape, AttachError> {
    let reuse: Vec<_> = reuse.into_iter().map(Into::into).collect();
    let shape = Shape::with(identity, layout.clone(), &reuse);
    let shape = shape.map_err(|why| AttachError::Invalid(why.to_string()))?;
    if shape.table().blocks > table.blocks() {
        let why = "ShareMemory.generations must be the largest num_blocks of the pool's groups, \
                   added up over their id spaces";
        return Err(AttachError::Invalid(why.into()));
    }
    Ok(shape)
}

/// Fetches see only the groups that take part in reuse. Peers remember a layout by its attachment.
fn for_fetches(source: &Arc<Source>, shape: &Shape) -> Arc<Source> {
    if !shape.leaves_out_groups() {
        return source.clone();
    }
    Arc::new(Source {
        attachment: rand::random_range(1..=u64::MAX),
        layout: shape.layout().clone(),
        encoded_layout: pb::Layout::from(&**shape.layout()).encode_to_vec().into(),
        ..Source::clone(source)
    })
}

pub(super) fn answer(answer: Answer, message: pb::sidecar_message::Message) {
    answer.send(Ok(pb::SidecarMessage { message: Some(message) }));
}

pub(super) fn check_request_id(request_id: &str) -> Result<(), LongRequestId> {
    (request_id.len() <= limits::REQUEST_ID_BYTES).then_some(()).ok_or(LongRequestId)
}
