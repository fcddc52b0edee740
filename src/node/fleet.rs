//! Follows the addresses that `--reuse-from` stands for.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use tokio::{net::lookup_host, time::sleep};

use super::services::Services;
use crate::{handoff::Address, reuse::MAX_MEMBERS, wire::pb};

/// A pod that has joined a headless Service is asked within this time of its DNS record.
const PERIOD: Duration = Duration::from_secs(1);

/// Runs for ever, unless there is nothing to follow.
pub(super) async fn follow(services: &Services) {
    let settings = &services.wiring().settings;
    let mut known = BTreeMap::new();
    let mut was_crowded = false;
    while !settings.reuse_from.is_empty() {
        let has_tls = settings.dialler.tls.is_some();
        let all = join_all(settings.reuse_from.iter().map(|name| resolve(name, has_tls))).await;
        for (name, resolved) in settings.reuse_from.iter().zip(all) {
            // A name server that fails says nothing about the sidecars, so the last answer stands.
            match resolved {
                Ok(addresses) => drop(known.insert(name, addresses)),
                Err(_) if known.contains_key(name) => {}
                Err(why) => {
                    tracing::warn!("--reuse-from {name} has no address yet: {why}");
                    known.insert(name, Vec::new());
                }
            }
        }
        let members = known.values().flatten().filter(|address| !settings.is_own(address));
        let mut members: Vec<_> = members.cloned().collect();
        // The same ones are left out each time, in whatever order the name server lists them.
        members.sort();
        members.dedup();
        let is_crowded = members.len() > MAX_MEMBERS;
        if is_crowded && !was_crowded {
            tracing::warn!(
                "--reuse-from names {} sidecars, of which only {MAX_MEMBERS} are asked; give each \
                 group of engines a name of its own, or let the router name the source",
                members.len()
            );
        }
        was_crowded = is_crowded;
        services.lookups.with(|lookups, now| lookups.set_fleet(now, members));
        sleep(PERIOD).await;
    }
}

async fn resolve(name: &Address, has_tls: bool) -> std::io::Result<Vec<Address>> {
    let found = lookup_host(name.as_str()).await?;
    let found: Vec<_> = found.filter_map(|address| address.to_string().parse().ok()).collect();
    // The certificate of a single sidecar may have its name, and not its address.
    Ok(if has_tls && found.len() == 1 { vec![name.clone()] } else { found })
}

pub(super) fn status(services: &Services) -> Vec<pb::sidecar_status::Member> {
    services.lookups.with(|lookups, _| {
        let members =
            lookups.fleet().map(|(address, has_answered, failure)| pb::sidecar_status::Member {
                address: address.to_string(),
                answers: has_answered && failure.is_none(),
                failure: failure.map(|failure| failure.message.to_string()).unwrap_or_default(),
            });
        members.collect()
    })
}
