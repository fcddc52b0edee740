//! Attaching a rank, acting on its messages, and detaching it.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use super::{
    fetches, holds, loads, offers, sharing,
    state::{Answer, AttachError, Breach, Brought, Outbox, Rank},
    table::Ranks,
};
use crate::{
    events::{BlockSizes, News, Relay},
    handoff::{Consumer, IdentityId, Release, Role, Ticket},
    memory::Pool,
    node::{cache::Keeper, keeping::keep_shares, services::Services},
    wire::{self, pb, pb::worker_message::Message},
};

/// The owner of an attached rank's pool. End it with [`Attachment::detach`].
pub struct Attachment {
    services: Arc<Services>,
    ranks: Arc<Ranks>,
    rank: Arc<Rank>,
    pool: Arc<Pool>,
    outbox: Outbox,
    relay: Option<Relay>,
}

impl Attachment {
    pub(in crate::node) async fn new(
        services: Arc<Services>,
        ranks: Arc<Ranks>,
        mut request: pb::Attach,
        brought: Brought,
        outbox: Outbox,
    ) -> Result<Self, AttachError> {
        if !services.is_ready() {
            unmap(brought).await;
            return Err(AttachError::Draining);
        }
        let events = request.events.take();
        let for_rank = services.clone();
        let made = spawn_blocking(move || Rank::new(&for_rank, request, brought)).await;
        let (rank, pool) = made.map_err(|error| AttachError::Invalid(error.to_string()))??;
        let rank = Arc::new(rank);
        let admit = async {
            ranks.insert(&rank).await?;
            open_relay(&services, &rank, events).await.inspect_err(|_| ranks.remove(&rank))
        };
        let relay = match admit.await {
            Ok(relay) => relay,
            Err(error) => {
                unmap(pool).await;
                return Err(error);
            }
        };
        let engine = &rank.who.engine;
        if rank.role.may_offer() {
            services.producer.with_leases(|leases, _| leases.attach(engine.clone()));
        }
        if rank.role == Role::Both {
            tracing::warn!(
                engine = engine.as_str(),
                "the role kv_both is deprecated; use kv_producer or kv_consumer"
            );
        }
        tracing::info!(
            engine = engine.as_str(),
            rank = rank.who.rank,
            role = %rank.role,
            identity = %rank.identity.id(),
            device = %rank.staging.device,
            bytes = rank.pool_bytes,
            reuse = rank.shelf.is_some(),
            "attached"
        );
        let pool = Arc::new(pool);
        if let Some(shelf) = &rank.shelf {
            services.shelves.open(shelf, pool.clone(), rank.work.clone());
            tokio::spawn(keep_shares(services.clone(), shelf.clone()));
        }
        let first = services.shelves.of(engine).into_iter().find(|shelf| shelf.who.rank == 0);
        if let Some(keeper) = first.as_ref().and_then(|first| first.keeper.as_ref()) {
            services.relays.tell(News::Attached(engine.clone(), keeper.shard.id));
        }
        Ok(Self { services, ranks, rank, pool, outbox, relay })
    }

    pub fn identity(&self) -> IdentityId {
        self.rank.identity.id()
    }

    /// Acts on a worker's message.
    pub async fn handle(&self, message: pb::WorkerMessage) -> Result<(), Breach> {
        let Self { services, rank, pool, .. } = self;
        match message.message.ok_or(Breach::UnknownMessage)? {
            Message::Offer(offer) => {
                offers::offer(services, rank, pool, offer, self.reserve().await?)?
            }
            Message::Extend(extend) => offers::extend(services, rank, extend),
            Message::Hold(hold) => holds::hold(services, rank, hold),
            Message::Load(load) => {
                loads::load(services, rank, pool, load, None, self.reserve().await?)?
            }
            Message::LoadOrFetch(pb::LoadOrFetch { load, prompt }) => {
                let load = load.unwrap_or_default();
                loads::load(services, rank, pool, load, prompt, self.reserve().await?)?
            }
            Message::Share(share) => sharing::share(rank, share).await?,
            Message::Lookup(lookup) => {
                sharing::lookup(services, rank, lookup, self.reserve().await?)
            }
            Message::Fetch(fetch) => {
                fetches::fetch(services, rank, pool, fetch, self.reserve().await?)?
            }
            Message::Cancel(pb::Cancel { request_id }) => {
                loads::cancel(services, rank, &request_id);
                holds::cancel(services, rank, &request_id);
            }
            Message::Release(release) => self.release(&release),
            Message::Reject(reject) => self.reject(&reject),
            Message::Progress(progress) => self.progress(progress),
            Message::ClearCache(_) => drop(services.clear_cache(Some(rank.identity.id()))),
            Message::Publish(events) => {
                let relay = self.relay.as_ref().ok_or(Breach::NoRelay)?;
                relay.publish(events.sequence, events.payload).map_err(Breach::Events)?;
            }
            Message::Attach(_) => return Err(Breach::AlreadyAttached),
        }
        Ok(())
    }

    /// Ends the rank's leases and loads, and returns once its pool is unmapped.
    pub async fn detach(self) {
        let Self { services, ranks, rank, pool, relay, .. } = self;
        drop(relay);
        let Consumer { engine, rank: number, .. } = &rank.who;
        if rank.role.may_offer() {
            services.producer.with_leases(|leases, now| leases.detach(now, engine, *number));
        }
        rank.holds.lock().clear();
        let running: Vec<_> = rank.loads.lock().keys().cloned().collect();
        running.iter().for_each(|request_id| loads::cancel(&services, &rank, request_id));
        if let Some(shelf) = &rank.shelf {
            join_all(shelf.keepers().map(Keeper::close)).await;
            services.producer.close_shelf(shelf);
        }
        rank.work.close();
        rank.work.wait().await;
        unmap(pool).await;
        ranks.remove(&rank);
        tracing::info!(engine = engine.as_str(), rank = number, "detached");
    }

    async fn reserve(&self) -> Result<Answer, Breach> {
        self.outbox.clone().reserve_owned().await.map_err(|_| Breach::Closed)
    }

    fn release(&self, request: &pb::Release) {
        let (ticket, digest) = match wire::ticket_release(request) {
            Ok(release) => release,
            Err(failure) => return tracing::info!("a release is ignored: {:?}", failure.message),
        };
        let engine = &self.rank.who.engine;
        let release = match ticket.key.engine == *engine {
            true => Release::Ticket(digest),
            false => Release::Declined(digest, engine.clone()),
        };
        self.services.consumer.release(&ticket, release);
    }

    fn reject(&self, request: &pb::Reject) {
        let Self { services, rank, .. } = self;
        match Ticket::parse(&request.ticket) {
            Err(failure) => tracing::info!("a rejection is ignored: {:?}", failure.message),
            Ok(Ticket { key, .. }) if key.engine == rank.who.engine => {
                services.producer.with_leases(|leases, now| leases.reject(now, key.id));
            }
            Ok(ticket) => {
                services.consumer.release(&ticket, Release::Rejected(rank.who.engine.clone()));
            }
        }
    }

    fn progress(&self, pb::Progress { requests, offers_on_arrival }: pb::Progress) {
        let Self { services, rank, .. } = self;
        rank.backlog.report(requests);
        if offers_on_arrival && rank.role.may_offer() {
            let engine = &rank.who.engine;
            services.producer.with_leases(|leases, now| leases.step(now, engine, requests == 0));
        }
    }
}

async fn open_relay(
    services: &Services,
    rank: &Rank,
    config: Option<pb::EventsConfig>,
) -> Result<Option<Relay>, AttachError> {
    let Some(config) = config else { return Ok(None) };
    let invalid = |why| AttachError::Invalid(format!("the events settings: {why}"));
    let config = wire::relay_config(rank.who.engine.as_str(), config).map_err(invalid)?;
    services.relays.open(config, BlockSizes::of(&rank.layout)).await.map(Some).map_err(invalid)
}

/// The last mapping of a dead engine's pool frees it, which takes too long for a control thread.
async fn unmap(memory: impl Send + 'static) {
    spawn_blocking(move || drop(memory)).await.ok();
}
