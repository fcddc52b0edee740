//! A sidecar's status, for people. Ids that users chose are quoted and escaped.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::{
    cache::{cache, fleet},
    page::{Page, short},
};
use crate::{
    tools::rig::show_size,
    wire::pb::{
        SidecarStatus,
        sidecar_status::{Ended, Peer, Rank, Reuse, Seconds},
    },
};

/// Of each list of ended loads, so that a frame fits a screen. The JSON has them all.
const ENDED_SHOWN: usize = 5;

/// The frame before, which speeds are measured against.
pub struct Earlier<'a> {
    pub status: &'a SidecarStatus,
    pub ago: Duration,
}

pub fn describe(status: &SidecarStatus, earlier: Option<Earlier>) -> String {
    let mut page = Page::default();
    let SidecarStatus { version, address, transport, nixl, .. } = status;
    let state = if status.ready { "ready" } else { "draining" };
    page.row(0, format!("kvferry {version} at {address}: {state}"));
    page.row(0, format!("transport {transport}; NIXL: {nixl}"));
    let SidecarStatus { slots_in_use, slots_quarantined, .. } = status;
    page.row(0, format!("slots: {slots_in_use} in use, {slots_quarantined} quarantined"));
    ranks(&mut page, &status.ranks);
    cache(&mut page, status.cache.as_ref());
    fleet(&mut page, &status.reuse_from);
    work(&mut page, status);
    peers(&mut page, &status.peers, earlier);
    ended(&mut page, "recent", &status.recent);
    ended(&mut page, "slow", &status.slow);
    relays(&mut page, status);
    page.0
}

fn ranks(page: &mut Page, ranks: &[Rank]) {
    page.row(0, format!("ranks: {}", ranks.len()));
    for one in ranks {
        let Rank { rank, role, device, identity, requests, .. } = one;
        let (engine, size) = (short(&one.engine_id), show_size(one.pool_bytes));
        page.row(2, format!("{engine} rank {rank}: {role}, {size} on {device}"));
        page.row(4, format!("model {}, identity {identity}", short(&one.model)));
        if *requests > 0 {
            page.row(4, format!("requests: {requests}"));
        }
        let Some(Reuse { partners, lookups, hits, fetched_tokens, last_failure }) = &one.reuse
        else {
            page.row(4, "reuse is off");
            continue;
        };
        let found = format!("{hits} of {lookups} lookups hit");
        page.row(4, format!("reuse is on: {fetched_tokens} tokens saved, {found}"));
        if !last_failure.is_empty() {
            page.row(6, format!("last went without a source: {}", last_failure.escape_debug()));
        }
        if partners.is_empty() {
            page.row(6, "has no partner until its first handoff");
        }
        for partner in partners {
            let (engine, addresses) = (short(&partner.engine_id), partner.addresses.join(", "));
            page.row(6, format!("asks {engine} at {addresses}"));
        }
    }
}

fn work(page: &mut Page, status: &SidecarStatus) {
    let SidecarStatus { leases, loads, holds, .. } = status;
    page.row(0, format!("leases: {}", leases.len()));
    for lease in leases {
        let (request, left) = (short(&lease.request_id), lease.expires_in_ms as f64 / 1e3);
        let ready = format!("{} of {} tokens ready", lease.ready_tokens, lease.num_tokens);
        page.row(2, format!("{request}: {ready}, expires in {left:.1} s"));
        page.row(4, format!("of {} rank {}", short(&lease.engine_id), lease.rank));
    }
    page.row(0, format!("loads: {}, and {holds} held", loads.len()));
    for load in loads {
        let (request, age) = (short(&load.request_id), load.age_ms as f64 / 1e3);
        let tokens = format!("{} of {} tokens", load.valid_tokens, load.num_tokens);
        page.row(2, format!("{request}: {tokens} after {age:.1} s"));
        whose_and_time(page, &load.engine_id, load.rank, &load.peer, load.seconds);
    }
}

fn peers(page: &mut Page, peers: &[Peer], earlier: Option<Earlier>) {
    page.row(0, format!("peers: {}", peers.len()));
    let earlier = earlier.map(|one| (delivered(&one.status.peers), one.ago));
    for peer in peers {
        page.row(2, &peer.address);
        for (index, path) in peer.paths.iter().enumerate() {
            let size = show_size(path.bytes);
            let mut row = format!("{} to {}: {}, {size}", path.transport, path.address, path.state);
            if let Some((before, time)) = &earlier {
                // A count that has fallen belongs to a new start of either sidecar.
                let before =
                    before.get(&(&*peer.address, index)).filter(|bytes| **bytes <= path.bytes);
                let added = path.bytes - before.unwrap_or(&0);
                row += &format!(", {}/s", show_size((added as f64 / time.as_secs_f64()) as u64));
            }
            page.row(4, row);
        }
    }
}

/// Bytes by peer and path. A peer's paths keep their order, and only their place tells those of
/// different devices apart.
fn delivered(peers: &[Peer]) -> BTreeMap<(&str, usize), u64> {
    let mut bytes = BTreeMap::new();
    for peer in peers {
        let paths = peer.paths.iter().enumerate();
        bytes.extend(paths.map(|(index, path)| ((&*peer.address, index), path.bytes)));
    }
    bytes
}

fn ended(page: &mut Page, title: &str, list: &[Ended]) {
    page.row(0, format!("{title}: {}", list.len()));
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    for one in list.iter().take(ENDED_SHOWN) {
        let Ended { status, reason, valid_tokens, num_tokens, .. } = one;
        let why = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
        let ago = since_epoch.saturating_sub(Duration::from_millis(one.ended_unix_ms)).as_secs();
        let tokens = format!("{valid_tokens} of {num_tokens} tokens");
        page.row(2, format!("{}: {status}{why} {ago} s ago, {tokens}", short(&one.request_id)));
        whose_and_time(page, &one.engine_id, one.rank, &one.peer, one.seconds);
    }
}

/// A load's rank and its peer, and then its phases, the longest first.
fn whose_and_time(page: &mut Page, engine: &str, rank: u32, peer: &str, seconds: Option<Seconds>) {
    let mut row = format!("for {} rank {rank}", short(engine));
    if !peer.is_empty() {
        row += &format!(" from {peer}");
    }
    page.row(4, row);
    let mut phases: Vec<_> = seconds.unwrap_or_default().by_phase().collect();
    phases.retain(|(_, seconds)| *seconds > 0.0);
    phases.sort_by(|a, b| b.1.total_cmp(&a.1));
    let show = |(phase, seconds)| {
        format!("{phase} {:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default())
    };
    if !phases.is_empty() {
        page.row(4, phases.into_iter().map(show).collect::<Vec<_>>().join(", "));
    }
}

fn relays(page: &mut Page, status: &SidecarStatus) {
    page.row(0, format!("bypasses: {}", status.bypasses));
    page.row(0, format!("event relays: {}", status.relays.len()));
    for relay in &status.relays {
        let state = match (relay.attached, relay.source_connected || relay.source.is_empty()) {
            (false, _) => "its engine has left",
            (true, false) => "waiting for the engine's publisher",
            (true, true) => "relaying",
        };
        let blocks =
            format!("block size {}, {} blocks stored", relay.block_size, relay.stored_blocks);
        page.row(2, format!("{}: {state}, {blocks}", short(&relay.engine_id)));
        let counts = format!(
            "{} batches, {} malformed, {} gaps not mended, {} events of another block size",
            relay.batches, relay.malformed_batches, relay.gaps_cleared, relay.block_size_mismatches
        );
        page.row(4, counts);
    }
}
