//! One rank, attached to one run of a sidecar.
//!
//! An offer or a load lends its blocks until its [`Answer`] resolves. If the stream breaks, the
//! answers that are still owed resolve as `sidecar_lost`, but only once the sidecar cannot touch the
//! pool. So do all later ones: to use a restarted sidecar, attach again.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Pool, calls::connect, link::Link};
use crate::{
    handoff::{Reason, Status, limits},
    layout::{BlockId, Layout, Tokens},
    memory::Generations,
    reuse::Table,
    wire::{
        self,
        http2::Channel,
        pb::{
            self, sidecar_message::Message as FromSidecar, worker_client::WorkerClient,
            worker_message::Message as ToSidecar,
        },
    },
};

/// Mapping a large pool takes seconds.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const OUTBOX: usize = 1024;

/// Resolves when the rank has its blocks back. Dropping it does not bring them back.
pub type Answer<T> = BoxFuture<'static, T>;

/// Requests by id. Dropping a sender tells its answer that the sidecar is lost.
type Owed<T> = HashMap<String, oneshot::Sender<T>>;

#[derive(Default)]
struct Ledger {
    leases: Owed<pb::Released>,
    loads: Owed<pb::Outcome>,
    lookups: Owed<pb::Found>,
    last_lookup: u64,
    /// Why the attachment is over, once it is.
    over: Option<String>,
}

/// Dropping it detaches the rank.
pub struct Rank {
    address: String,
    on_failure: Status,
    layout: Layout,
    /// Set if it has reuse.
    generations: Option<Generations>,
    table: Table,
    outbox: mpsc::Sender<pb::WorkerMessage>,
    ledger: Arc<Mutex<Ledger>>,
    listener: JoinHandle<()>,
}

impl Rank {
    /// Shares `pool` as region 0 and attaches it. The request's `token` is filled in here.
    pub async fn attach(
        socket: &Path,
        pool: Arc<dyn Pool>,
        request: pb::Attach,
    ) -> anyhow::Result<Self> {
        Self::connect(socket, pool, request, 0).await
    }

    /// As [`Self::attach`], and lets the rank share and fetch prefixes.
    pub async fn attach_with_reuse(
        socket: &Path,
        pool: Arc<dyn Pool>,
        request: pb::Attach,
    ) -> anyhow::Result<Self> {
        let blocks = table(&request).blocks;
        Self::connect(socket, pool, request, blocks).await
    }

    async fn connect(
        socket: &Path,
        pool: Arc<dyn Pool>,
        request: pb::Attach,
        shared_blocks: u32,
    ) -> anyhow::Result<Self> {
        let recomputes = request.on_load_failure == "recompute";
        let described = request.layout.clone().unwrap_or_default();
        let table = table(&request);
        let (outbox, sent) = mpsc::channel(OUTBOX);
        let attach = async {
            let channel = connect(socket).await?;
            let (link, token) = Link::share(socket, pool, shared_blocks).await?;
            let message = Some(ToSidecar::Attach(pb::Attach { token, ..request }));
            outbox.send(pb::WorkerMessage { message }).await?;
            let mut client = WorkerClient::with_origin(channel, Channel::origin())
                .max_decoding_message_size(limits::MESSAGE_BYTES);
            let refused = |status: tonic::Status| anyhow!("cannot attach: {}", status.message());
            let call = client.attach(ReceiverStream::new(sent)).await;
            let mut inbound = call.map_err(refused)?.into_inner();
            match inbound.message().await.map_err(refused)?.and_then(|first| first.message) {
                Some(FromSidecar::Attached(attached)) if attached.identity.is_empty() => {
                    bail!("the sidecar is too old to compare identities; upgrade it")
                }
                Some(FromSidecar::Attached(attached)) => Ok((link, inbound, attached.address)),
                _ => bail!("the sidecar ended the stream without attaching the rank"),
            }
        };
        let (mut link, inbound, address) =
            timeout(ATTACH_TIMEOUT, attach).await.with_context(|| {
                format!("the sidecar at {} was silent for {ATTACH_TIMEOUT:?}", socket.display())
            })??;
        let layout = wire::layout(described)?;
        let ledger = Arc::<Mutex<Ledger>>::default();
        let generations = link.generations.take();
        let listener = tokio::spawn(listen(inbound, link, ledger.clone()));
        let on_failure = if recomputes { Status::Recompute } else { Status::Failed };
        Ok(Self { address, on_failure, layout, generations, table, outbox, ledger, listener })
    }

    /// What tickets should name for this rank.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Fails only for a request id that is still active.
    pub async fn offer(&self, offer: pb::Offer) -> anyhow::Result<Answer<pb::Released>> {
        let request_id = offer.request_id.clone();
        let lost = |request_id, message| pb::Released {
            request_id,
            cause: Reason::SidecarLost.to_string(),
            message,
        };
        self.lend(request_id, ToSidecar::Offer(offer), |ledger| &mut ledger.leases, lost).await
    }

    /// Fails only for a request id that is still active.
    pub async fn load(&self, load: pb::Load) -> anyhow::Result<Answer<pb::Outcome>> {
        let lost = lost(self.on_failure, self.untouched(load.cached_tokens));
        self.lend(load.request_id.clone(), ToSidecar::Load(load), loads, lost).await
    }

    /// As [`Self::load`]. If the lease is gone, a rank with reuse and the policy `recompute` first
    /// takes what the ticket's engine still shares of the prompt.
    pub async fn load_or_fetch(
        &self,
        load: pb::Load,
        prompt: pb::Prompt,
    ) -> anyhow::Result<Answer<pb::Outcome>> {
        if self.generations.is_none() {
            return self.load(load).await;
        }
        let request_id = load.request_id.clone();
        let lost = lost(self.on_failure, self.untouched(load.cached_tokens));
        let both = pb::LoadOrFetch { load: Some(load), prompt: Some(prompt) };
        self.lend(request_id, ToSidecar::LoadOrFetch(both), loads, lost).await
    }

    /// Lets other engines fetch the whole blocks of a prefix, which are already written, until they
    /// are evicted. The request's `generations` are filled in here, before this returns.
    pub fn share(&self, mut share: pb::SharePrefix) -> impl Future<Output = ()> {
        let message = self.generations.as_ref().map(|generations| {
            let ids = |list: &pb::Blocks| list.ids.iter().copied().map(BlockId).collect();
            let lists: Vec<_> = share.blocks.iter().map(ids).collect();
            share.generations = self.table.places(&lists).map(|at| generations.get(at).0).collect();
            ToSidecar::Share(share)
        });
        async move {
            if let Some(message) = message {
                self.tell(message).await;
            }
        }
    }

    /// Ends the sharing of blocks, which may be overwritten once it has returned. It never waits.
    pub fn evict(&self, block_ids: impl IntoIterator<Item = u32>) {
        let ids: Vec<_> = block_ids.into_iter().collect();
        (0..self.table.groups()).for_each(|group| self.evict_in(group, ids.iter().copied()));
    }

    /// The same in one group's id space alone.
    pub fn evict_in(&self, group: usize, block_ids: impl IntoIterator<Item = u32>) {
        let blocks = self.layout.groups().get(group).map_or(0, |group| group.num_blocks);
        let ids = block_ids.into_iter().filter(|id| *id < blocks);
        if let Some(generations) = &self.generations {
            generations.evict(ids.map(|id| self.table.place(group, BlockId(id))));
        }
    }

    /// The longest prefix on offer, which is only a hint. The request's `id` is filled in here.
    pub async fn lookup(&self, mut lookup: pb::Lookup) -> pb::Found {
        if self.generations.is_none() {
            return pb::Found::default();
        }
        lookup.id = {
            let mut ledger = self.ledger.lock();
            ledger.last_lookup += 1;
            ledger.last_lookup
        };
        let name = lookup.id.to_string();
        let miss = |_, _| pb::Found::default();
        match self.lend(name, ToSidecar::Lookup(lookup), |ledger| &mut ledger.lookups, miss).await {
            Ok(answer) => answer.await,
            Err(_) => pb::Found::default(),
        }
    }

    /// Takes the longest prefix on offer. Fails only for a request id that is still active.
    pub async fn fetch(&self, fetch: pb::FetchPrefix) -> anyhow::Result<Answer<pb::Outcome>> {
        let request_id = fetch.request_id.clone();
        let lost = lost(Status::Fetched, self.untouched(fetch.cached_tokens));
        if self.generations.is_none() {
            let why = "this rank was attached without reuse";
            let failure = Some(Reason::Incompatible.because(why).into());
            let valid_tokens = fetch.cached_tokens;
            let outcome = pb::Outcome { failure, valid_tokens, ..lost(request_id, String::new()) };
            return Ok(Box::pin(std::future::ready(outcome)));
        }
        self.lend(request_id, ToSidecar::Fetch(fetch), loads, lost).await
    }

    pub async fn extend(&self, extend: pb::Extend) {
        self.tell(ToSidecar::Extend(extend)).await;
    }

    pub async fn hold(&self, hold: pb::Hold) {
        self.tell(ToSidecar::Hold(hold)).await;
    }

    /// The answer of the load or the fetch still resolves.
    pub async fn cancel(&self, request_id: String) {
        self.tell(ToSidecar::Cancel(pb::Cancel { request_id })).await;
    }

    pub async fn release(&self, release: pb::Release) {
        self.tell(ToSidecar::Release(release)).await;
    }

    /// Returns once the sidecar cannot touch the pool.
    pub async fn close(self) {
        drop(self.outbox);
        self.listener.await.ok();
    }

    /// The cached tokens that are valid although a lost sidecar may have been writing.
    fn untouched(&self, cached_tokens: u32) -> u32 {
        self.layout.untouched(Tokens(cached_tokens)).0
    }

    async fn tell(&self, message: ToSidecar) {
        self.outbox.send(pb::WorkerMessage { message: Some(message) }).await.ok();
    }

    async fn lend<T: Send + 'static>(
        &self,
        request_id: String,
        message: ToSidecar,
        owed: fn(&mut Ledger) -> &mut Owed<T>,
        lost: impl FnOnce(String, String) -> T + Send + 'static,
    ) -> anyhow::Result<Answer<T>> {
        // The only wait comes first, so that a caller who gives up leaves no request half made.
        let place = self.outbox.reserve().await;
        let (answer, answered) = oneshot::channel();
        let mut ledger = self.ledger.lock();
        ensure!(
            !owed(&mut ledger).contains_key(&request_id),
            "request {request_id:?} is still active; wait for its answer, or use another id"
        );
        if ledger.over.is_none() {
            owed(&mut ledger).insert(request_id.clone(), answer);
        }
        if let Ok(place) = place {
            place.send(pb::WorkerMessage { message: Some(message) });
        }
        let ledger = self.ledger.clone();
        Ok(Box::pin(async move {
            let why = || ledger.lock().over.clone().unwrap_or_default();
            answered.await.unwrap_or_else(|_| lost(request_id, why()))
        }))
    }
}

fn loads(ledger: &mut Ledger) -> &mut Owed<pb::Outcome> {
    &mut ledger.loads
}

/// Makes the outcome of a load or a fetch whose sidecar has been lost.
fn lost(status: Status, valid_tokens: u32) -> impl FnOnce(String, String) -> pb::Outcome {
    move |request_id, why| pb::Outcome {
        request_id,
        status: status.as_str().into(),
        valid_tokens,
        failure: Some(Reason::SidecarLost.because(why).into()),
        ..Default::default()
    }
}

async fn listen(
    mut inbound: Streaming<pb::SidecarMessage>,
    link: Link,
    ledger: Arc<Mutex<Ledger>>,
) {
    let why = loop {
        match inbound.message().await.map(|reply| reply.map(|reply| reply.message)) {
            Ok(Some(Some(FromSidecar::Released(released)))) => {
                if let Some(answer) = ledger.lock().leases.remove(&released.request_id) {
                    answer.send(released).ok();
                }
            }
            Ok(Some(Some(FromSidecar::Outcome(outcome)))) => {
                if let Some(answer) = ledger.lock().loads.remove(&outcome.request_id) {
                    answer.send(outcome).ok();
                }
            }
            Ok(Some(Some(FromSidecar::Found(found)))) => {
                if let Some(answer) = ledger.lock().lookups.remove(&found.id.to_string()) {
                    answer.send(found).ok();
                }
            }
            Ok(Some(_)) => {}
            Ok(None) => break "the rank is no longer attached to its sidecar".into(),
            Err(status) => break format!("the rank lost its sidecar: {}", status.message()),
        }
    };
    drop(inbound);
    link.detach().await;
    *ledger.lock() = Ledger { over: Some(why), ..Default::default() };
}

fn table(request: &pb::Attach) -> Table {
    let space = |group| request.reuse.get(group).map_or(0, |reuse: &pb::GroupReuse| reuse.id_space);
    let groups = request.layout.iter().flat_map(|layout| &layout.groups).enumerate();
    Table::new(groups.map(|(g, group)| (group.num_blocks, space(g))))
}
