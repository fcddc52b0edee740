//! One load, from its ticket to its outcome.
//!
//! However the transfer stops, it is dropped whole, the loan is recalled, and only then is the
//! intact prefix read off and reported.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{join_all, select_all, try_join_all},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Node, SHOWN_ID_CHARS,
    metrics::Tally,
    rank::Rank,
    route::Origin,
    session::{Activity, Session},
};
use crate::{
    handoff::{Digest, End, Failure, Load, Outcome, Reason, Release, Ticket},
    layout::{self, Assignment, Layout, Need, Plan, Source, Tokens},
    memory::{self, Device, Loan, Stream},
    transport::{Route, Sink, Transport},
    wire::{self, pb},
};

/// A broken data path is usually a symptom. This is how long its session has to name the cause.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(250);

/// What `status` and `cancel` see of a load.
pub struct Progress {
    pub state: Mutex<Load>,
    pub started: Instant,
    /// How long its first bytes took to land.
    pub queued: OnceLock<Duration>,
    pub cancel: CancellationToken,
}

pub struct Job {
    pub node: Arc<Node>,
    pub rank: Arc<Rank>,
    pub request_id: String,
    pub ticket: Ticket,
    pub digest: Digest,
    pub cached: Tokens,
    pub loan: Arc<Loan>,
    pub progress: Arc<Progress>,
}

/// The end of a load.
pub struct Report {
    pub outcome: Outcome,
    pub routes: BTreeSet<Route>,
    pub extra: Bytes,
    pub tally: Tally,
}

/// A producer rank, as its session described it.
struct Supplier {
    session: usize,
    source: u32,
    layout: Layout,
    device: Device,
}

impl Job {
    pub async fn run(&self) -> Report {
        let (routes, activity) = (Mutex::default(), Activity::default());
        let result = match self.open(&activity) {
            Err(failure) => Some(Err(failure)),
            Ok(sessions) => tokio::select! {
                biased;
                () = self.progress.cancel.cancelled() => None,
                result = self.transfer(&sessions, &activity, &routes) => Some(result),
                failure = self.lose_patience() => Some(Err(failure)),
            },
        };
        let (returned, pages_are_back) = oneshot::channel::<()>();
        self.loan.recall(move || drop(returned));
        pages_are_back.await.ok();
        let (end, extra) = match result {
            None => (End::Cancelled, Bytes::new()),
            Some(Ok(extra)) => (End::Complete, extra),
            Some(Err(failure)) => {
                if failure.reason == Reason::Stalled {
                    // A frozen sidecar may never see the open, nor so the end of its session.
                    let release = Release::GaveUp(self.digest, self.rank.who.clone());
                    self.node.release_later(&self.ticket, release);
                }
                (End::Broken(failure), Bytes::new())
            }
        };
        let state = self.progress.state.lock();
        let tally = Tally {
            num_tokens: self.ticket.num_tokens,
            cached: self.cached,
            bytes: state.bytes_landed(),
            took: self.progress.started.elapsed(),
            queued: self.progress.queued.get().copied(),
        };
        Report { outcome: state.outcome(end), routes: routes.into_inner(), extra, tally }
    }

    /// Opens a session with every sidecar of the ticket, read or not, so that every lease ends.
    fn open(&self, activity: &Activity) -> Result<Vec<Arc<Session>>, Failure> {
        let Self { node, ticket, rank, .. } = self;
        let visits = ticket.sidecars.iter().map(|(address, _)| node.peers.visit(address));
        let visits = visits.collect::<Result<Vec<_>, _>>().inspect_err(|_| {
            node.release_later(ticket, Release::GaveUp(self.digest, rank.who.clone()));
        })?;
        let sessions = visits.into_iter().zip(&ticket.sidecars).map(|(visit, (_, ranks))| {
            let open = pb::Open {
                ticket: Some((&ticket.key).into()),
                digest: Bytes::copy_from_slice(&self.digest.0),
                num_tokens: ticket.num_tokens.0,
                ranks: *ranks,
                consumer: Some((&rank.who).into()),
                sidecar: node.id.0,
                heartbeat_ms: (node.settings.stall / 4).as_millis().try_into().unwrap_or(u32::MAX),
                request_id: wire::clip(&self.request_id, SHOWN_ID_CHARS).into(),
            };
            Arc::new(Session::open(node, visit, open, activity.clone()))
        });
        Ok(sessions.collect())
    }

    /// A producer ends every wait by its own limits. This is the bound for one that does not.
    async fn lose_patience(&self) -> Failure {
        let settings = &self.node.settings;
        let (limit, mut before) = (settings.lease.max_age + settings.lease.ttl + settings.stall, 0);
        loop {
            tokio::time::sleep(limit).await;
            let landed = self.progress.state.lock().bytes_landed();
            if landed == std::mem::replace(&mut before, landed) {
                return Reason::Stalled
                    .because(format!("the producer sent no bytes for {limit:?}"));
            }
        }
    }

    async fn transfer(
        &self,
        sessions: &[Arc<Session>],
        activity: &Activity,
        routes: &Mutex<BTreeSet<Route>>,
    ) -> Result<Bytes, Failure> {
        let opening = activity.begin();
        let opened = tokio::select! {
            biased;
            opened = join_all(sessions.iter().map(|session| session.opened())) => opened,
            (failure, ..) = select_all(sessions.iter().map(|s| Box::pin(s.failure()))) => {
                return Err(failure);
            }
        };
        let (suppliers, assignment) = self.assign(&opened)?;
        let sinks = self.sinks(&assignment)?;
        let from_session = async |at: usize| {
            let (session, opened) = (&sessions[at], &*opened[at]);
            let streams = assignment.pairings.iter().zip(&sinks).filter(|(pairing, sink)| {
                suppliers[pairing.source].session == at && sink.stream.plan.bytes() > 0
            });
            let streams = streams.map(async |(pairing, sink)| {
                let Supplier { source, ref device, .. } = suppliers[pairing.source];
                let share = pb::Share::from(&pairing.producer).encode_to_vec().into();
                let origin = Origin { session, opened, source, device: device.clone(), share };
                let choosing = activity.begin();
                let transport = self.node.transport(&self.rank.station, origin).await?;
                routes.lock().insert(transport.route());
                drop(choosing);
                pump(&*transport, sink, session, activity).await
            });
            let all = async {
                try_join_all(streams).await?;
                Ok(session.ready(self.ticket.num_tokens.0).await.extra)
            };
            unless_failed(session, all).await
        };
        drop(opening);
        let extras = try_join_all((0..sessions.len()).map(from_session)).await?;
        self.zero_padding(&assignment).await?;
        sessions.iter().for_each(|session| session.done());
        Ok(extras.into_iter().next().unwrap_or_default())
    }

    fn assign(&self, opened: &[Arc<pb::Opened>]) -> Result<(Vec<Supplier>, Assignment), Failure> {
        let unreadable = |why: &dyn std::fmt::Display| {
            Reason::Incompatible.because(format!("the producer's pool cannot be understood: {why}"))
        };
        let mut suppliers = Vec::new();
        for (session, (opened, (_, ranks))) in opened.iter().zip(&self.ticket.sidecars).enumerate()
        {
            for (source, described) in (0..*ranks).zip(&opened.sources) {
                let layout =
                    pb::Layout::decode(&described.layout[..]).map_err(|e| unreadable(&e))?;
                let layout = wire::layout(layout).map_err(|e| unreadable(&e))?;
                let device = described.device.parse().map_err(|e| unreadable(&e))?;
                suppliers.push(Supplier { session, source, layout, device });
            }
        }
        let sources = suppliers.iter().map(|Supplier { session, source, layout, .. }| Source {
            model: wire::clip(&opened[*session].sources[*source as usize].model, 2048),
            layout,
        });
        let need = Need {
            model: &self.rank.model,
            layout: &self.rank.layout,
            num_tokens: self.ticket.num_tokens,
            cached: self.cached,
            rank: self.rank.who.rank,
            salt: self.ticket.key.id.salt(),
        };
        let assignment = layout::assign(&need, &sources.collect::<Vec<_>>());
        Ok((suppliers, assignment.map_err(|why| Reason::Incompatible.because(why))?))
    }

    fn sinks(&self, assignment: &Assignment) -> Result<Vec<Sink>, Failure> {
        let sinks = assignment.pairings.iter().enumerate().map(|(stream, pairing)| {
            let plan =
                Plan::new(self.rank.layout.clone(), &pairing.consumer, self.ticket.num_tokens);
            let plan = Arc::new(plan.map_err(|why| Reason::Incompatible.because(why))?);
            let progress = self.progress.clone();
            let landed = Arc::new(move |range| {
                progress.queued.get_or_init(|| progress.started.elapsed());
                progress.state.lock().landed(stream, range);
            });
            Ok(Sink { stream: Stream { loan: self.loan.clone(), plan }, landed })
        });
        let sinks = sinks.collect::<Result<Vec<_>, Failure>>()?;
        self.progress.state.lock().plan(sinks.iter().map(|sink| sink.stream.plan.clone()));
        Ok(sinks)
    }

    async fn zero_padding(&self, assignment: &Assignment) -> Result<(), Failure> {
        let pages = self.loan.enter()?;
        let runs = pages.runs(|blocks| assignment.padding(&self.rank.layout, blocks))?;
        if runs.is_empty() {
            return Ok(());
        }
        self.node.threads.run(memory::zero(pages, runs)).await
    }
}

/// Runs `work` until it ends or its session fails.
async fn unless_failed<T>(
    session: &Session,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        result = work => match result {
            Err(symptom) if matches!(symptom.reason, Reason::PeerLost | Reason::TransportError) => {
                Err(timeout(WAIT_FOR_CAUSE, session.failure()).await.unwrap_or(symptom))
            }
            result => result,
        },
        failure = session.failure() => Err(failure),
    }
}

/// Fetches a stream in order, as it becomes ready, with several chunks in flight.
async fn pump(
    transport: &dyn Transport,
    sink: &Sink,
    session: &Session,
    activity: &Activity,
) -> Result<(), Failure> {
    let plan = &sink.stream.plan;
    let pace = transport.pace(plan.bytes());
    let (mut next, mut limit, mut tokens) = (0, 0, 0u32);
    let mut fetching = FuturesUnordered::new();
    while next < plan.bytes() || !fetching.is_empty() {
        while next < limit && fetching.len() < pace.depth {
            let range = next..limit.min(next + pace.chunk_bytes);
            next = range.end;
            fetching.push(async move {
                let _active = activity.begin();
                transport.fetch(range, sink).await
            });
        }
        tokio::select! {
            Some(result) = fetching.next() => result?,
            ready = session.ready(tokens + 1), if limit < plan.bytes() => {
                tokens = ready.tokens.min(Tokens::MAX.0);
                limit = plan.bytes_ready(Tokens(tokens));
            }
        }
    }
    Ok(())
}
