//! The consumer's side of a session: one load's dealings with one producer sidecar.
//!
//! Dropping a [`Session`] ends its stream, which tells the producer that the load has given up.
//! Its task lingers to deliver that and to hear how its pushes end, for at most the stall timeout.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Node,
    peers::{Peer, Visit},
    serving::MAX_FETCHES,
};
use crate::{
    handoff::{Failure, FetchId, Reason, SlotId},
    transport::nixl::{Landing, Pusher, Stager},
    wire::pb::{self, consumer_message::Message as Say, producer_message::Message as Said},
};

/// All that the producer has said about the session as a whole.
#[derive(Default)]
struct Heard {
    opened: Option<Arc<pb::Opened>>,
    ready: pb::Ready,
    failure: Option<Failure>,
}

#[derive(Default)]
struct Shared {
    heard: watch::Sender<Heard>,
    /// Fetches that wait for an answer.
    asked: Mutex<HashMap<u64, Question>>,
}

struct Question {
    reply: oneshot::Sender<Said>,
    /// Kept here, so that a push's answer still settles it after its load has ended.
    landing: Option<Landing>,
}

/// Counts the parts of a load that are doing something other than waiting for prefill. Leases are
/// renewed only while there is one, so a prefill that stops still lets them expire.
#[derive(Clone, Default)]
pub struct Activity(Arc<AtomicUsize>);

pub struct Active(Activity);

impl Activity {
    pub fn begin(&self) -> Active {
        self.0.fetch_add(1, Ordering::Relaxed);
        Active(self.clone())
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Session {
    pub peer: Arc<Peer>,
    outbound: mpsc::Sender<pb::ConsumerMessage>,
    shared: Arc<Shared>,
    next_fetch: AtomicU64,
}

impl Session {
    pub fn open(node: &Arc<Node>, visit: Visit, open: pb::Open, activity: Activity) -> Self {
        let (outbound, to_send) = mpsc::channel(2 * MAX_FETCHES);
        let (peer, shared) = (visit.peer.clone(), Arc::<Shared>::default());
        let session =
            Self { peer, outbound, shared: shared.clone(), next_fetch: AtomicU64::new(0) };
        session.say(Say::Open(open)).ok();
        let (node, outbound) = (node.clone(), session.outbound.downgrade());
        tokio::spawn(async move {
            let failure = match connect(&node, &visit.peer, to_send).await {
                Ok(inbound) => shared.listen(inbound, &visit.peer, &outbound, &activity).await,
                Err(failure) => failure,
            };
            shared.heard.send_modify(|heard| heard.failure = Some(failure));
            drop(visit);
        });
        session
    }

    /// Waits until `pick` finds something in what has been heard. A failed session may never.
    async fn hear<T>(&self, pick: impl Fn(&Heard) -> Option<T>) -> T {
        let mut heard = self.shared.heard.subscribe();
        loop {
            if let Some(found) = pick(&heard.borrow_and_update()) {
                return found;
            }
            heard.changed().await.ok();
        }
    }

    /// Resolves when the session is over. Every other wait here must be raced against this one.
    pub async fn failure(&self) -> Failure {
        self.hear(|heard| heard.failure.clone()).await
    }

    pub async fn opened(&self) -> Arc<pb::Opened> {
        self.hear(|heard| heard.opened.clone()).await
    }

    /// Waits until at least `tokens` tokens are ready.
    pub async fn ready(&self, tokens: u32) -> pb::Ready {
        self.hear(|heard| (heard.ready.tokens >= tokens).then(|| heard.ready.clone())).await
    }

    pub fn done(&self) {
        self.say(Say::Done(true)).ok();
    }

    fn say(&self, message: Say) -> Result<(), Failure> {
        self.outbound.try_send(pb::ConsumerMessage { message: Some(message) }).map_err(|_| {
            Reason::PeerLost
                .because(format!("the sidecar at {} has stopped listening", self.peer.address))
        })
    }

    async fn ask(&self, id: u64, message: Say, landing: Option<Landing>) -> Result<Said, Failure> {
        let (reply, answer) = oneshot::channel();
        self.shared.asked.lock().insert(id, Question { reply, landing });
        self.say(message)?;
        answer.await.map_err(|_| out_of_turn())
    }
}

async fn connect(
    node: &Arc<Node>,
    peer: &Peer,
    to_send: mpsc::Receiver<pb::ConsumerMessage>,
) -> Result<BoxStream<'static, tonic::Result<pb::ProducerMessage>>, Failure> {
    let to_send = ReceiverStream::new(to_send);
    if peer.address == node.settings.advertise {
        return Ok(ReceiverStream::new(node.serve_session(to_send, Arc::default()))
            .map(Ok)
            .boxed());
    }
    Ok(peer.call(async |mut client| client.session(to_send).await).await?.boxed())
}

impl Shared {
    async fn listen(
        &self,
        mut inbound: BoxStream<'static, tonic::Result<pb::ProducerMessage>>,
        peer: &Peer,
        outbound: &mpsc::WeakSender<pb::ConsumerMessage>,
        activity: &Activity,
    ) -> Failure {
        let lost = |why: &str| {
            let why = crate::wire::clip(why, 256);
            Reason::PeerLost.because(format!("the sidecar at {} went away: {why}", peer.address))
        };
        let mut dropped_at = None;
        loop {
            let said = match timeout(peer.dialler.stall, inbound.next()).await {
                Err(_) => return peer.silent(),
                Ok(None) => return lost("it ended the session"),
                Ok(Some(Err(status))) => return lost(status.message()),
                Ok(Some(Ok(said))) => said.message,
            };
            match said {
                Some(Said::Pushed(id)) => self.settle(|asked| asked == id),
                Some(Said::Closed(_)) => self.settle(|_| true),
                _ => {}
            }
            let Some(outbound) = outbound.upgrade() else {
                if dropped_at.get_or_insert_with(std::time::Instant::now).elapsed()
                    > peer.dialler.stall
                {
                    return out_of_turn();
                }
                continue;
            };
            match said {
                Some(Said::Opened(mut opened)) => self.heard.send_modify(|heard| {
                    heard.ready = opened.ready.take().unwrap_or_default();
                    heard.opened = Some(Arc::new(opened));
                }),
                Some(Said::Ready(ready)) => self.heard.send_modify(|heard| heard.ready = ready),
                Some(
                    said @ (Said::Staged(pb::Staged { id, .. })
                    | Said::Confirmed(pb::Confirmed { id, .. })
                    | Said::Pushed(id)),
                ) => {
                    let Some(asked) = self.asked.lock().remove(&id) else { return out_of_turn() };
                    asked.reply.send(said).ok();
                }
                Some(Said::Heartbeat(_)) if activity.0.load(Ordering::Relaxed) > 0 => {
                    outbound.try_send(pb::ConsumerMessage { message: Some(Say::Renew(true)) }).ok();
                }
                Some(Said::Connected(id)) => {
                    if self.asked.lock().get(&id).is_none_or(|asked| asked.landing.is_none()) {
                        return out_of_turn();
                    }
                    let message = Some(Say::StillOpen(id));
                    outbound.try_send(pb::ConsumerMessage { message }).ok();
                }
                Some(Said::Failure(failure)) => return failure.into(),
                // A later version may say more.
                Some(Said::Heartbeat(_) | Said::Closed(_)) | None => {}
            }
        }
    }

    fn settle(&self, has_ended: impl Fn(u64) -> bool) {
        let mut asked = self.asked.lock();
        let ended = asked.iter_mut().filter(|(id, _)| has_ended(**id));
        ended.filter_map(|(_, question)| question.landing.take()).for_each(Landing::settle);
    }
}

fn out_of_turn() -> Failure {
    Reason::TransportError.because("the producer's sidecar answered out of turn")
}

/// One source of a session, and the share that is wanted of it.
pub struct Supply {
    pub session: Arc<Session>,
    pub source: u32,
    pub share: Bytes,
}

impl Supply {
    pub fn fetch(&self, range: Range<u64>) -> pb::Fetch {
        pb::Fetch {
            session: Bytes::new(),
            id: self.session.next_fetch.fetch_add(1, Ordering::Relaxed),
            source: self.source,
            share: self.share.clone(),
            offset: range.start,
            bytes: range.end - range.start,
        }
    }
}

impl Pusher for Supply {
    fn push(
        &self,
        range: Range<u64>,
        SlotId(slot): SlotId,
        landing: Landing,
    ) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let (fetch, inbox) = (self.fetch(range), Some(landing.inbox().into()));
            let (id, push) = (fetch.id, pb::Push { fetch: Some(fetch), inbox, slot });
            match self.session.ask(id, Say::Push(push), Some(landing)).await? {
                Said::Pushed(_) => Ok(()),
                _ => Err(out_of_turn()),
            }
        })
    }
}

impl Stager for Supply {
    fn stage(&self, range: Range<u64>) -> BoxFuture<'_, Result<(FetchId, SlotId), Failure>> {
        Box::pin(async move {
            let fetch = self.fetch(range);
            match self.session.ask(fetch.id, Say::Stage(fetch), None).await? {
                Said::Staged(pb::Staged { id, slot }) => Ok((FetchId(id), SlotId(slot))),
                _ => Err(out_of_turn()),
            }
        })
    }

    fn confirm(&self, FetchId(id): FetchId) -> BoxFuture<'_, Result<bool, Failure>> {
        Box::pin(async move {
            match self.session.ask(id, Say::Confirm(id), None).await? {
                Said::Confirmed(confirmed) => Ok(confirmed.held),
                _ => Err(out_of_turn()),
            }
        })
    }
}
