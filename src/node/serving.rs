//! The producer's side of sessions and data connections.
//!
//! Nothing here waits for a consumer while it holds pages, or without a deadline while it holds a
//! slot.

use std::{
    ops::Range,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use prost::Message;
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval_at, sleep_until, timeout},
};
use tracing::Instrument;

use super::{
    Mode, Node, SHOWN_ID_CHARS,
    producer::{Grant, Verdict},
    stations::Station,
};
use crate::{
    handoff::{Failure, FetchId, Key, Lent, Reason, SidecarId, SlotId},
    memory::{Slot, SlotPool},
    transport::{
        gather,
        nixl::{Outlets, Remote},
        tcp::{Connection, Side},
    },
    wire::{
        self, pb,
        pb::{consumer_message::Message as Said, producer_message::Message as Say},
    },
};

/// Above what a consumer can have in flight: its depth for each of a sidecar's ranks.
pub(super) const MAX_FETCHES: usize = 4096;
/// Above any chunk that a consumer asks for. It bounds the plan of one fetch on a data connection.
const MAX_FETCH_BYTES: u64 = 16 << 20;
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(5);
/// Longer than consumers keep an idle peer, so that they close first.
const IDLE_CONNECTION: Duration = Duration::from_secs(900);

type Outbound = mpsc::Sender<pb::ProducerMessage>;

/// A push that has been gathered, and not yet written.
struct Packed {
    id: u64,
    bytes: u64,
    ours: Arc<Slot>,
    inbox: Arc<Remote>,
    theirs: SlotId,
}

/// What a session's pushes share.
struct Pushes<'a> {
    outlets: &'a Outlets,
    outbound: &'a Outbound,
    /// The last fetch id whose inbox the consumer has said is still open.
    vouched: watch::Sender<Option<u64>>,
}

impl Node {
    /// Starts serving one session, and returns what it says.
    pub fn serve_session(
        self: &Arc<Self>,
        inbound: impl Stream<Item = pb::ConsumerMessage> + Send + 'static,
        outlets: Arc<Outlets>,
    ) -> mpsc::Receiver<pb::ProducerMessage> {
        let (outbound, said) = mpsc::channel(2 * MAX_FETCHES);
        let node = self.clone();
        tokio::spawn(async move {
            let mut inbound = pin!(inbound.filter_map(|said| std::future::ready(said.message)));
            let Ok(Some(Said::Open(open))) = timeout(node.settings.stall, inbound.next()).await
            else {
                return;
            };
            let request_id = wire::clip(&open.request_id, SHOWN_ID_CHARS);
            let rank = open.consumer.as_ref().map_or(0, |consumer| consumer.rank);
            let trace_id = Key::try_from(open.ticket.clone()).ok().map(|key| key.id.trace_id());
            let span = tracing::error_span!("serve", rank, request_id, trace_id);
            if let Err(failure) =
                node.session(open, inbound, &outbound, &outlets).instrument(span.clone()).await
            {
                tracing::info!(parent: &span, reason = %failure.reason, "a peer's load ends: {:?}", failure.message);
                say(&outbound, Say::Failure(failure.into())).ok();
            }
        });
        said
    }

    async fn session(
        &self,
        open: pb::Open,
        mut inbound: impl Stream<Item = Said> + Unpin,
        outbound: &Outbound,
        outlets: &Outlets,
    ) -> Result<(), Failure> {
        let period = Duration::from_millis(open.heartbeat_ms.into())
            .min(self.settings.lease.ttl / 3)
            .max(SHORTEST_HEARTBEAT);
        let (consumer, open) = (SidecarId(open.sidecar), wire::open(open)?);
        let ticket = open.key.id;
        let mut session = self.producer.open(consumer, open)?;
        let mut heartbeat = interval_at((Instant::now() + period).into(), period);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut granted, mut lent, mut gathering) =
            (None, Lent::default(), FuturesUnordered::new());
        let pushes = Pushes { outlets, outbound, vouched: Default::default() };
        let (mut packing, mut writing) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            let reclaim = lent.deadline();
            tokio::select! {
                Ok(()) = session.verdict.changed() => {
                    let verdict = session.verdict.borrow_and_update().clone();
                    self.announce(&verdict, granted.is_none(), outbound)?;
                    granted = verdict.grant;
                }
                said = inbound.next() => match (said, &granted) {
                    (None, _) => break,
                    (Some(Said::Done(_)), Some(_)) => {
                        session.done = true;
                        tracing::debug!("a peer's load is done");
                        return Ok(());
                    }
                    (Some(Said::Renew(_)), Some(_)) => drop(self.producer.renew(ticket)),
                    (Some(Said::Renew(_)), None) => {}
                    (Some(Said::Stage(fetch)), Some(grant)) if gathering.len() < MAX_FETCHES => {
                        gathering.push(self.stage(grant.clone(), fetch));
                    }
                    (Some(Said::Push(push)), Some(grant)) if packing.len() < MAX_FETCHES => {
                        packing.push(self.pack(grant.clone(), push, &pushes));
                    }
                    (Some(Said::StillOpen(id)), _) => drop(pushes.vouched.send_replace(Some(id))),
                    (Some(Said::Confirm(id)), _) => {
                        let held = lent.confirm(FetchId(id)).is_some();
                        say(outbound, Say::Confirmed(pb::Confirmed { id, held }))?;
                    }
                    _ => return Err(Reason::TransportError.because("a message came out of turn")),
                },
                Some(staged) = gathering.next() => {
                    let (id, slot): (u64, Arc<Slot>) = staged?;
                    say(outbound, Say::Staged(pb::Staged { id, slot: slot.id().0 }))?;
                    lent.lend(FetchId(id), slot, Instant::now() + self.settings.stall);
                }
                Some(packed) = packing.next() => writing.push(self.write(packed?, outlets)),
                Some(id) = writing.next() => say(outbound, Say::Pushed(id?))?,
                () = async { sleep_until(reclaim.unwrap_or_else(Instant::now).into()).await }, if reclaim.is_some() => {
                    let slots = lent.reclaim(Instant::now()).len();
                    tracing::warn!(slots, "took back slots that a peer did not read in time");
                }
                _ = heartbeat.tick() => say(outbound, Say::Heartbeat(pb::Heartbeat {}))?,
            }
        }
        // The load has given up. Its sidecar must close an inbox unless it hears that all is quiet.
        drop((session, granted, lent, gathering, packing));
        while let Some(written) = writing.next().await {
            written?;
        }
        say(outbound, Say::Closed(true))
    }

    fn announce(&self, verdict: &Verdict, first: bool, outbound: &Outbound) -> Result<(), Failure> {
        if let Some(failure) = &verdict.failure {
            return Err(failure.clone());
        }
        let Some(grant) = &verdict.grant else { return Ok(()) };
        let is_final = grant.leases.first().filter(|lease| verdict.ready >= lease.num_tokens);
        let extra = is_final.map(|lease| lease.extra.lock().clone()).unwrap_or_default();
        let ready = pb::Ready { tokens: verdict.ready.0, extra };
        if !first {
            return say(outbound, Say::Ready(ready));
        }
        let ranks = || grant.leases.iter().map(|lease| &lease.rank);
        let sources = ranks().map(|rank| pb::opened::Source {
            rank: rank.who.rank,
            model: rank.model.clone(),
            layout: rank.encoded_layout.clone(),
            device: rank.station.device.to_string(),
        });
        let opened = pb::Opened {
            session: grant.secret.clone(),
            sidecar: self.id.0,
            sources: sources.collect(),
            ready: Some(ready),
            tcp: self.settings.mode.allows_tcp(),
            nixl: ranks().all(|rank| rank.station.agent.is_ok()),
            rdma_only: self.settings.mode == Mode::Rdma,
        };
        say(outbound, Say::Opened(opened))
    }

    async fn stage(
        &self,
        grant: Arc<Grant>,
        fetch: pb::Fetch,
    ) -> Result<(u64, Arc<Slot>), Failure> {
        let (station, slot) = self.gather(&grant, &fetch, |s| &s.staging.send).await?;
        if let Ok(agent) = &station.agent {
            agent.expect_reads();
        }
        Ok((fetch.id, slot))
    }

    async fn pack(
        &self,
        grant: Arc<Grant>,
        push: pb::Push,
        pushes: &Pushes<'_>,
    ) -> Result<Packed, Failure> {
        let (fetch, inbox) = (push.fetch.unwrap_or_default(), push.inbox.unwrap_or_default());
        let station = &grant.stream(fetch.source, &fetch.share)?.0.rank.station;
        let agent = station.agent.as_ref().ok().filter(|_| self.settings.mode != Mode::Rdma);
        let agent = agent
            .ok_or_else(|| Reason::TransportError.because("--transport rules NIXL over TCP out"))?;
        let still_open = async {
            let mut vouched = pushes.vouched.subscribe();
            say(pushes.outbound, Say::Connected(fetch.id))?;
            while vouched.changed().await.is_ok() && *vouched.borrow() != Some(fetch.id) {}
            Ok(())
        };
        let inbox =
            pushes.outlets.reach(agent, wire::slots(inbox)?, still_open, self.settings.stall);
        let inbox = inbox.await?;
        let (_, ours) = self.gather(&grant, &fetch, |s| &s.bounce.send).await?;
        Ok(Packed { id: fetch.id, bytes: fetch.bytes, ours, inbox, theirs: SlotId(push.slot) })
    }

    async fn gather(
        &self,
        grant: &Grant,
        fetch: &pb::Fetch,
        slots: fn(&Station) -> &Arc<SlotPool>,
    ) -> Result<(Arc<Station>, Arc<Slot>), Failure> {
        let (lease, stream) = grant.stream(fetch.source, &fetch.share)?;
        let station = lease.rank.station.clone();
        let slot = Arc::new(slots(&station).take(grant.consumer, self.settings.stall).await?);
        let (range, target) = (range(fetch), slot.clone());
        self.threads.copy(fetch.bytes, async move { gather(&stream, range, target).await }).await?;
        Ok((station, slot))
    }

    async fn write(&self, packed: Packed, outlets: &Outlets) -> Result<u64, Failure> {
        let Packed { id, bytes, ours, inbox, theirs } = packed;
        outlets.write(&ours, (&inbox, theirs), bytes, self.settings.stall).await?;
        Ok(id)
    }

    /// Serves a data connection until it closes or breaks. Run it on a data thread.
    pub async fn serve_data(&self, mut connection: Connection) -> Result<(), Failure> {
        if !self.settings.mode.allows_tcp() {
            return Err(Reason::TransportError.because("--transport rules tcp out"));
        }
        while let Some(request) = connection.next_request(IDLE_CONNECTION).await {
            let fetch =
                pb::Fetch::decode(request).map_err(|e| Reason::TransportError.because(e))?;
            if fetch.bytes > MAX_FETCH_BYTES {
                return Err(Reason::TransportError.because("the peer asked for too large a chunk"));
            }
            let grant = self.producer.grant(&fetch.session)?;
            let (lease, stream) = grant.stream(fetch.source, &fetch.share)?;
            let station = &lease.rank.station;
            let slots = station.bounce.send.clone();
            let side = Side { device: station.device.clone(), slots, peer: grant.consumer };
            connection.send(&wire::data_header(&fetch), range(&fetch), &stream, &side).await?;
        }
        Ok(())
    }

    pub fn serve_renew(&self, request: pb::RenewRequest) -> Result<pb::RenewReply, Failure> {
        let ttl = self.producer.renew(Key::try_from(request.ticket)?.id);
        Ok(pb::RenewReply { ttl_ms: ttl.map_or(0, |ttl| (ttl.as_millis() as u64).max(1)) })
    }

    pub fn serve_release(&self, request: pb::ReleaseRequest) -> Result<pb::ReleaseReply, Failure> {
        let (key, release) = wire::release(request)?;
        self.producer.release(key.id, release);
        Ok(pb::ReleaseReply {})
    }

    pub fn serve_slots(&self, request: &pb::SlotsRequest) -> Result<pb::SlotsReply, Failure> {
        wire::check_version(request.version)?;
        let station = request.device.parse().ok().and_then(|device| self.stations.get(&device));
        let agent = station.as_ref().and_then(|station| station.agent.as_ref().ok());
        let agent = agent
            .ok_or_else(|| Reason::TransportError.because("no NIXL agent serves that device"))?;
        Ok(agent.slots().into())
    }
}

fn range(fetch: &pb::Fetch) -> Range<u64> {
    fetch.offset..fetch.offset.saturating_add(fetch.bytes)
}

/// Never waits: a consumer that lets this queue fill has stopped reading.
fn say(outbound: &Outbound, message: Say) -> Result<(), Failure> {
    (outbound.try_send(pb::ProducerMessage { message: Some(message) }))
        .map_err(|_| Reason::PeerLost.because("the consumer's sidecar has stopped listening"))
}
