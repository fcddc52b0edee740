//! A sidecar's status, for people. Ids that users chose are quoted and escaped.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, Instant, SystemTime},
};

use crate::{
    tools::rig::show_size,
    wire::pb::{
        SidecarStatus,
        sidecar_status::{Ended, Peer, Seconds},
    },
};

/// Of each list of ended loads, so that a frame fits a screen. The JSON has them all.
const ENDED_SHOWN: usize = 5;

/// The frame before, which speeds are measured against.
pub struct Earlier {
    pub status: SidecarStatus,
    pub when: Instant,
}

pub fn describe(
    out: &mut impl Write,
    status: &SidecarStatus,
    earlier: Option<&Earlier>,
) -> io::Result<()> {
    let SidecarStatus { version, address, transport, nixl, .. } = status;
    let state = if status.ready { "ready" } else { "draining" };
    writeln!(out, "kvferry {version} at {address}: {state}")?;
    writeln!(out, "transport {transport}; NIXL: {nixl}")?;
    let SidecarStatus { slots_in_use, slots_quarantined, .. } = status;
    writeln!(out, "slots: {slots_in_use} in use, {slots_quarantined} quarantined")?;
    work(out, status)?;
    peers(out, &status.peers, earlier)?;
    ended(out, "recent", &status.recent)?;
    ended(out, "slow", &status.slow)?;
    relays(out, status)
}

fn work(out: &mut impl Write, status: &SidecarStatus) -> io::Result<()> {
    let SidecarStatus { ranks, leases, loads, holds, .. } = status;
    writeln!(out, "ranks: {}", ranks.len())?;
    for rank in ranks {
        write!(out, "  {:?} rank {}: {} of ", rank.engine_id, rank.rank, rank.role)?;
        write!(out, "{:?}, ", rank.model)?;
        writeln!(
            out,
            "{} on {}, identity {}",
            show_size(rank.pool_bytes),
            rank.device,
            rank.identity
        )?;
    }
    writeln!(out, "leases: {}", leases.len())?;
    for lease in leases {
        let left = lease.expires_in_ms as f64 / 1e3;
        write!(out, "  {:?} of {:?} rank {}: ", lease.request_id, lease.engine_id, lease.rank)?;
        write!(out, "{} of {} tokens ready, ", lease.ready_tokens, lease.num_tokens)?;
        writeln!(out, "expires in {left:.1} s")?;
    }
    writeln!(out, "loads: {}, and {holds} held", loads.len())?;
    for load in loads {
        let age = load.age_ms as f64 / 1e3;
        write!(out, "  {:?} of {:?} rank {}: ", load.request_id, load.engine_id, load.rank)?;
        write!(out, "{} of {} tokens after {age:.1} s", load.valid_tokens, load.num_tokens)?;
        time(out, &load.peer, load.seconds)?;
    }
    Ok(())
}

fn peers(out: &mut impl Write, peers: &[Peer], earlier: Option<&Earlier>) -> io::Result<()> {
    writeln!(out, "peers: {}", peers.len())?;
    let earlier = earlier.map(|one| (delivered(&one.status.peers), one.when.elapsed()));
    for peer in peers {
        writeln!(out, "  {}", peer.address)?;
        for (index, path) in peer.paths.iter().enumerate() {
            let size = show_size(path.bytes);
            write!(out, "    {} to {}: {}, {size}", path.transport, path.address, path.state)?;
            if let Some((before, time)) = &earlier {
                // A count that has fallen belongs to a new start of either sidecar.
                let before =
                    before.get(&(&*peer.address, index)).filter(|bytes| **bytes <= path.bytes);
                let added = path.bytes - before.unwrap_or(&0);
                write!(out, ", {}/s", show_size((added as f64 / time.as_secs_f64()) as u64))?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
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

fn ended(out: &mut impl Write, title: &str, list: &[Ended]) -> io::Result<()> {
    writeln!(out, "{title}: {}", list.len())?;
    for one in list.iter().take(ENDED_SHOWN) {
        write!(
            out,
            "  {:?} of {:?} rank {}: {}",
            one.request_id, one.engine_id, one.rank, one.status
        )?;
        if !one.reason.is_empty() {
            write!(out, " ({})", one.reason)?;
        }
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let ago = since_epoch.saturating_sub(Duration::from_millis(one.ended_unix_ms));
        write!(out, " {} s ago, {}", ago.as_secs(), show_size(one.bytes))?;
        time(out, &one.peer, one.seconds)?;
    }
    Ok(())
}

/// Ends a load's line with its peer and its phases, the longest first.
fn time(out: &mut impl Write, peer: &str, seconds: Option<Seconds>) -> io::Result<()> {
    if !peer.is_empty() {
        write!(out, " from {peer}")?;
    }
    let mut phases: Vec<_> = seconds.unwrap_or_default().by_phase().collect();
    phases.retain(|(_, seconds)| *seconds > 0.0);
    phases.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (index, (phase, seconds)) in phases.into_iter().enumerate() {
        let separator = if index == 0 { ':' } else { ',' };
        write!(
            out,
            "{separator} {phase} {:.1?}",
            Duration::try_from_secs_f64(seconds).unwrap_or_default()
        )?;
    }
    writeln!(out)
}

fn relays(out: &mut impl Write, status: &SidecarStatus) -> io::Result<()> {
    writeln!(out, "bypasses: {}\nevent relays: {}", status.bypasses, status.relays.len())?;
    for relay in &status.relays {
        let state = match (relay.attached, relay.source_connected || relay.source.is_empty()) {
            (false, _) => "its engine has left",
            (true, false) => "waiting for the engine's publisher",
            (true, true) => "relaying",
        };
        write!(out, "  {:?}: {state}, block size {}, ", relay.engine_id, relay.block_size)?;
        writeln!(out, "{} blocks stored", relay.stored_blocks)?;
        writeln!(
            out,
            "    {} batches, {} malformed, {} gaps not mended, {} events of another block size",
            relay.batches, relay.malformed_batches, relay.gaps_cleared, relay.block_size_mismatches
        )?;
    }
    Ok(())
}
