//! Renewing and releasing tickets that are not being loaded.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Node, peers::Visit};
use crate::{
    handoff::{Address, Failure, Key, Reason, Release, Ticket},
    wire::pb,
};

const SHORTEST_RENEWAL: Duration = Duration::from_millis(10);
/// The wait after a renewal that got no answer.
const RETRY: Duration = Duration::from_millis(250);

impl Node {
    /// Releases a ticket on each of its sidecars. A lease that this does not reach expires.
    pub fn release(
        self: &Arc<Self>,
        ticket: &Ticket,
        release: Release,
    ) -> impl Future<Output = Result<(), Failure>> + use<> {
        let request = pb::ReleaseRequest::new(&ticket.key, &release);
        let mut visits = Vec::new();
        for (address, _) in &ticket.sidecars {
            // Done before returning, so that it keeps its order with the rank's next message.
            match *address == self.settings.advertise {
                true => self.producer.release(ticket.key.id, release.clone()),
                false => visits.push(self.peers.visit(address)),
            }
        }
        async move {
            let tell = async |visit: Result<Visit, Failure>| {
                let request = request.clone();
                visit?.peer.call(async |mut client| client.release(request).await).await.map(drop)
            };
            join_all(visits.into_iter().map(tell)).await.into_iter().collect()
        }
    }

    /// Keeps trying a frozen sidecar for a TTL, after which its lease has expired anyway.
    pub(super) fn release_later(self: &Arc<Self>, ticket: &Ticket, release: Release) {
        let (mut attempt, since) = (self.release(ticket, release.clone()), Instant::now());
        let (node, ticket) = (self.clone(), ticket.clone());
        tokio::spawn(async move {
            while let Err(Failure { reason, message }) = attempt.await {
                if reason != Reason::Stalled || since.elapsed() >= node.settings.lease.ttl {
                    return tracing::info!(%reason, "a release was not delivered: {message:?}");
                }
                attempt = node.release(&ticket, release.clone());
            }
        });
    }

    /// Renews a ticket's leases until they have ended, or for the maximum age.
    pub(super) async fn hold(&self, ticket: &Ticket) {
        let each = ticket.sidecars.iter().map(async |(address, _)| {
            loop {
                match self.renew(address, &ticket.key).await {
                    Ok(Some(ttl)) => sleep((ttl / 3).max(SHORTEST_RENEWAL)).await,
                    Ok(None) | Err(Failure { reason: Reason::PeerNotAllowed, .. }) => return,
                    Err(_) => sleep(RETRY).await,
                }
            }
        });
        timeout(self.settings.lease.max_age + self.settings.lease.ttl, join_all(each)).await.ok();
    }

    async fn renew(&self, address: &Address, key: &Key) -> Result<Option<Duration>, Failure> {
        if *address == self.settings.advertise {
            return Ok(self.producer.renew(key.id));
        }
        let (visit, request) =
            (self.peers.visit(address)?, pb::RenewRequest { ticket: Some(key.into()) });
        let reply = visit.peer.call(async |mut client| client.renew(request).await).await?;
        Ok((reply.ttl_ms > 0).then(|| Duration::from_millis(reply.ttl_ms)))
    }
}
