//! The ranks that are attached, each in the place of its engine and its number.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::state::{AttachError, Rank};
use crate::{
    handoff::{EngineId, limits},
    node::shelves::Shelves,
    session::Roster,
    wire::pb,
};

/// A restarted engine may attach before its predecessor's death has been noticed.
const WAIT_FOR_PREDECESSOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Ranks {
    by_place: Mutex<BTreeMap<(EngineId, u32), Arc<Rank>>>,
    left: Notify,
}

impl Ranks {
    pub fn is_empty(&self) -> bool {
        self.by_place.lock().is_empty()
    }

    /// How many leases and loads have not ended.
    pub fn work(&self) -> usize {
        self.by_place.lock().values().map(|rank| rank.work.len()).sum()
    }

    /// How many requests the engines have yet to answer.
    pub fn requests_left(&self) -> usize {
        self.by_place.lock().values().map(|rank| rank.backlog.left() as usize).sum()
    }

    pub fn holds(&self) -> usize {
        self.by_place.lock().values().map(|rank| rank.holds.lock().len()).sum()
    }

    /// Those of an engine's ranks that may offer.
    pub fn roster(&self, engine: &EngineId) -> Roster {
        let ranks = self.by_place.lock();
        let ranks = ranks.range((engine.clone(), 0)..=(engine.clone(), u32::MAX));
        let offering = ranks.map(|(_, rank)| rank).filter(|rank| rank.role.may_offer());
        Roster(offering.map(|rank| rank.source.clone()).collect())
    }

    pub fn describe(&self) -> pb::RankList {
        let describe = |rank: &Arc<Rank>| pb::rank_list::Rank {
            engine_id: rank.who.engine.as_str().into(),
            rank: rank.who.rank,
            num_ranks: rank.who.num_ranks,
            role: rank.role.to_string(),
            model: rank.identity.model().into(),
            settings: rank.identity.settings().clone(),
            layout: rank.source.encoded_layout.clone(),
            made_with: rank.layout.made_with().clone(),
        };
        pb::RankList { ranks: self.by_place.lock().values().map(describe).collect() }
    }

    pub(in crate::node) fn status(&self, shelves: &Shelves) -> Vec<pb::sidecar_status::Rank> {
        let status = |rank: &Arc<Rank>| pb::sidecar_status::Rank {
            engine_id: rank.who.engine.as_str().into(),
            rank: rank.who.rank,
            role: rank.role.to_string(),
            model: rank.identity.model().into(),
            identity: rank.identity.id().to_string(),
            settings: rank.identity.settings().clone(),
            on_load_failure: rank.policy.to_string(),
            device: rank.staging.device.to_string(),
            pool_bytes: rank.pool_bytes,
            requests: rank.backlog.requests(),
            reuse: (rank.shelf.as_ref())
                .map(|shelf| shelf.savings.status(&shelves.partners(&rank.who.engine))),
        };
        self.by_place.lock().values().map(status).collect()
    }

    /// Enters a rank in the table, once its place is free.
    pub(super) async fn insert(&self, rank: &Arc<Rank>) -> Result<(), AttachError> {
        let inserted = timeout(WAIT_FOR_PREDECESSOR, self.wait_and_insert(rank)).await;
        inserted.map_err(|_| match self.by_place.lock().get(&place(rank)) {
            Some(other) if !other.work.is_closed() => AttachError::Taken(rank.who.clone()),
            _ => AttachError::Detaching(rank.who.clone()),
        })?
    }

    pub(super) fn remove(&self, rank: &Rank) {
        self.by_place.lock().remove(&place(rank));
        self.left.notify_waiters();
    }

    async fn wait_and_insert(&self, rank: &Arc<Rank>) -> Result<(), AttachError> {
        loop {
            let left = pin!(self.left.notified());
            {
                let mut ranks = self.by_place.lock();
                if ranks.len() >= limits::RANKS {
                    return Err(AttachError::TooMany);
                }
                if let Entry::Vacant(entry) = ranks.entry(place(rank)) {
                    entry.insert(rank.clone());
                    return Ok(());
                }
            }
            left.await;
        }
    }
}

fn place(rank: &Rank) -> (EngineId, u32) {
    (rank.who.engine.clone(), rank.who.rank)
}
