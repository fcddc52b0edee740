//! One attached rank, from attach to detach.
//!
//! Every offer and load reserves the place of its answer first, so answering never waits and never
//! fails. Each holds a token of the rank's tracker, so detaching waits until the pool is untouched.

mod events;
mod loads;
mod offers;

use std::{
    collections::{HashMap, btree_map::Entry},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::task::TaskTracker;

use self::loads::Hold;
use super::{Node, SHOWN_ID_CHARS, load::Progress, producer::Lease, stations::Station};
use crate::{
    events::Relay,
    handoff::{Consumer, Policy, Role, limits},
    layout::Layout,
    memory::{Memory, Pool},
    wire::{self, pb, pb::worker_message::Message as Said},
};

/// A restarted engine may attach before its predecessor's death has been noticed.
const WAIT_FOR_PREDECESSOR: Duration = Duration::from_secs(2);

pub type Outbox = mpsc::Sender<tonic::Result<pb::SidecarMessage>>;
type Answer = mpsc::OwnedPermit<tonic::Result<pb::SidecarMessage>>;

/// Room for an answer to every lease and load that a rank may have, and to some refusals. Beyond
/// that, a worker that does not read is no longer read from.
pub fn outbox() -> (Outbox, mpsc::Receiver<tonic::Result<pb::SidecarMessage>>) {
    mpsc::channel(limits::LEASES_PER_RANK + limits::SESSIONS + 1024)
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
    /// Too many ranks, or no memory for the device's staging.
    #[error("{0}")]
    NoRoom(String),
    #[error("the sidecar is draining")]
    Draining,
}

pub struct Rank {
    pub who: Consumer,
    pub role: Role,
    pub policy: Policy,
    pub model: String,
    pub layout: Arc<Layout>,
    /// As peers are sent it.
    pub encoded_layout: Bytes,
    pub station: Arc<Station>,
    pool_bytes: u64,
    /// By request id.
    leases: Mutex<HashMap<String, Arc<Lease>>>,
    loads: Mutex<HashMap<String, Arc<Progress>>>,
    holds: Mutex<HashMap<String, Hold>>,
    work: TaskTracker,
}

impl Rank {
    pub fn is_busy(&self) -> bool {
        !self.work.is_empty()
    }

    pub fn holds(&self) -> usize {
        self.holds.lock().len()
    }

    pub fn status(&self) -> pb::sidecar_status::Rank {
        pb::sidecar_status::Rank {
            engine_id: self.who.engine.as_str().into(),
            rank: self.who.rank,
            role: self.role.to_string(),
            model: self.model.clone(),
            on_load_failure: self.policy.to_string(),
            device: self.station.device.to_string(),
            pool_bytes: self.pool_bytes,
        }
    }

    pub fn load_status(&self) -> Vec<pb::sidecar_status::Load> {
        let status = |(request_id, progress): (&String, &Arc<Progress>)| {
            let state = progress.state.lock();
            pb::sidecar_status::Load {
                engine_id: self.who.engine.as_str().into(),
                rank: self.who.rank,
                request_id: wire::clip(request_id, SHOWN_ID_CHARS).into(),
                num_tokens: state.num_tokens().0,
                valid_tokens: state.valid_tokens().0,
                age_ms: progress.started.elapsed().as_millis() as u64,
            }
        };
        self.loads.lock().iter().map(status).collect()
    }
}

/// The owner of an attached rank's pool. End it with [`Attachment::detach`].
pub struct Attachment {
    node: Arc<Node>,
    rank: Arc<Rank>,
    pool: Arc<Pool>,
    outbox: Outbox,
    relay: Option<Relay>,
}

impl Node {
    pub async fn attach(
        self: &Arc<Self>,
        mut request: pb::Attach,
        memory: Memory,
        outbox: Outbox,
    ) -> Result<Attachment, AttachError> {
        if !self.is_ready() {
            return Err(AttachError::Draining);
        }
        let (node, events) = (self.clone(), request.events.take());
        let made = tokio::task::spawn_blocking(move || node.new_rank(request, memory)).await;
        let (rank, pool) = made.map_err(|error| AttachError::Invalid(error.to_string()))??;
        let rank = Arc::new(rank);
        let seated = timeout(WAIT_FOR_PREDECESSOR, self.seat(&rank)).await;
        seated.map_err(|_| self.why_unseated(rank.who.clone()))??;
        let Consumer { engine, rank: number, .. } = &rank.who;
        let relay = self.open_relay(&rank, events).await.inspect_err(|_| self.unseat(&rank))?;
        if rank.role.may_offer() {
            self.producer.drive(|machine, _| machine.attach(engine.clone()));
        }
        if rank.role == Role::Both {
            tracing::warn!(
                ?engine,
                "the role kv_both is deprecated; use kv_producer or kv_consumer"
            );
        }
        let (role, device, bytes) = (rank.role, &rank.station.device, rank.pool_bytes);
        tracing::info!(?engine, rank = number, %role, %device, bytes, "attached");
        Ok(Attachment { node: self.clone(), rank, pool: Arc::new(pool), outbox, relay })
    }

    fn new_rank(&self, request: pb::Attach, memory: Memory) -> Result<(Rank, Pool), AttachError> {
        let invalid = |error: &dyn std::error::Error| AttachError::Invalid(error.to_string());
        let pb::Attach { engine_id, role, model, on_load_failure, rank, num_ranks, layout, .. } =
            request;
        let role = role.parse().map_err(AttachError::Invalid)?;
        let policy = match on_load_failure.as_str() {
            "" => Policy::Fail,
            name => name.parse().map_err(AttachError::Invalid)?,
        };
        let who =
            pb::Consumer { engine_id, rank, num_ranks }.try_into().map_err(AttachError::Invalid)?;
        if !(1..=limits::NAME_BYTES).contains(&model.len()) {
            let most = limits::NAME_BYTES;
            return Err(AttachError::Invalid(format!(
                "model must name the weights, in 1 to {most} bytes"
            )));
        }
        let layout = layout.unwrap_or_default();
        let encoded_layout = layout.encode_to_vec().into();
        let layout = Arc::new(wire::layout(layout).map_err(|e| invalid(&e))?);
        let regions = memory.region_bytes();
        layout.check_fits(&regions).map_err(|e| invalid(&e))?;
        let rank = Rank {
            who,
            role,
            policy,
            model,
            layout: layout.clone(),
            encoded_layout,
            station: self.stations.open(memory.device()).map_err(AttachError::NoRoom)?,
            pool_bytes: regions.iter().sum(),
            leases: Mutex::default(),
            loads: Mutex::default(),
            holds: Mutex::default(),
            work: TaskTracker::new(),
        };
        Ok((rank, Pool { layout, memory }))
    }

    /// Enters a rank in the table, once its place is free.
    async fn seat(&self, rank: &Arc<Rank>) -> Result<(), AttachError> {
        let place = (rank.who.engine.clone(), rank.who.rank);
        loop {
            let left = pin!(self.rank_left.notified());
            {
                let mut ranks = self.ranks.lock();
                if ranks.len() >= limits::RANKS {
                    let most = limits::RANKS;
                    return Err(AttachError::NoRoom(format!(
                        "a sidecar serves at most {most} ranks"
                    )));
                }
                if let Entry::Vacant(seat) = ranks.entry(place.clone()) {
                    seat.insert(rank.clone());
                    return Ok(());
                }
            }
            left.await;
        }
    }

    fn why_unseated(&self, who: Consumer) -> AttachError {
        match self.ranks.lock().get(&(who.engine.clone(), who.rank)) {
            Some(seated) if !seated.work.is_closed() => AttachError::Taken(who),
            _ => AttachError::Detaching(who),
        }
    }

    fn unseat(&self, rank: &Rank) {
        self.ranks.lock().remove(&(rank.who.engine.clone(), rank.who.rank));
        self.rank_left.notify_waiters();
    }
}

impl Attachment {
    /// Acts on a worker's message. An error is a breach of the protocol, which ends the stream.
    pub async fn handle(&self, message: pb::WorkerMessage) -> Result<(), String> {
        match message.message {
            Some(Said::Offer(offer)) => self.offer(offer, self.reserve().await?)?,
            Some(Said::Extend(extend)) => self.extend(extend),
            Some(Said::Hold(hold)) => self.hold(hold),
            Some(Said::Load(load)) => self.load(load, self.reserve().await?)?,
            Some(Said::Cancel(cancel)) => self.cancel(&cancel.request_id),
            Some(Said::Release(release)) => match wire::ticket_release(&release) {
                Ok((ticket, release)) => self.node.release_later(&ticket, release),
                Err(failure) => tracing::info!("a release is ignored: {:?}", failure.message),
            },
            Some(Said::Publish(events)) => self.publish(events)?,
            Some(Said::Attach(_)) => return Err("this stream is already attached".into()),
            None => return Err("this sidecar does not know that message; upgrade it".into()),
        }
        Ok(())
    }

    async fn reserve(&self) -> Result<Answer, String> {
        self.outbox.clone().reserve_owned().await.map_err(|_| "the stream has closed".into())
    }

    /// Ends the rank's leases and loads, and returns once its pool is unmapped.
    pub async fn detach(self) {
        let Self { node, rank, pool, relay, .. } = self;
        drop(relay);
        let Consumer { engine, rank: number, .. } = &rank.who;
        if rank.role.may_offer() {
            node.producer.drive(|machine, _| machine.detach(engine, *number));
        }
        rank.holds.lock().clear();
        rank.loads.lock().values().for_each(|load| load.cancel.cancel());
        rank.work.close();
        rank.work.wait().await;
        // The last mapping of a dead engine's pool frees it, which takes a while.
        tokio::task::spawn_blocking(move || drop(pool)).await.ok();
        node.unseat(&rank);
        tracing::info!(?engine, rank = number, "detached");
    }
}

fn answer(answer: Answer, message: pb::sidecar_message::Message) {
    answer.send(Ok(pb::SidecarMessage { message: Some(message) }));
}

fn check_request_id(request_id: &str) -> Result<(), String> {
    match request_id.len() <= limits::REQUEST_ID_BYTES {
        true => Ok(()),
        false => Err(format!("a request id may have {} bytes", limits::REQUEST_ID_BYTES)),
    }
}

fn already_active(request_id: &str) -> String {
    format!("request id {:?} is already active", wire::clip(request_id, SHOWN_ID_CHARS))
}
