//! The Prometheus metrics that are read off the sidecar's status at each scrape.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use crate::{
    transport::ROUTES,
    wire::{
        self,
        pb::{SidecarStatus, sidecar_status::Relay},
    },
};

type Labelled = Family<[(&'static str, String); 2], Gauge>;

pub(super) fn of(
    status: &SidecarStatus,
    slots: u32,
    shared_blocks: usize,
    is_live: bool,
) -> Registry {
    let mut gauges = Registry::with_prefix("kvferry");
    let relays = |of: fn(&Relay) -> usize| status.relays.iter().map(of).sum();
    let unheard = relays(|r| (r.attached && !r.source_connected && !r.source.is_empty()).into());
    for (name, help, value) in [
        ("ready", "0 while draining", usize::from(status.ready)),
        ("live", "0 while a thread is wedged", usize::from(is_live)),
        ("ranks", "Attached ranks", status.ranks.len()),
        ("peers", "Sidecars that this one loads from", status.peers.len()),
        ("active_leases", "Leases that pin blocks now", status.leases.len()),
        ("active_loads", "Loads in progress", status.loads.len()),
        ("active_holds", "Tickets renewed while they queue", status.holds as usize),
        ("slots", "Slots of all stagings", slots as usize),
        ("slots_in_use", "Slots that carry a chunk", status.slots_in_use as usize),
        ("slots_quarantined", "Slots under abandoned transfers", status.slots_quarantined as usize),
        ("shared_blocks", "Blocks that other engines may fetch", shared_blocks),
        ("event_blocks", "Blocks known to be stored", relays(|r| r.stored_blocks as usize)),
        ("event_subscribers", "Connected routers", relays(|r| r.subscribers as usize)),
        ("event_sources_down", "Engines whose publisher is not connected", unheard),
    ] {
        gauges.register(name, help, ConstGauge::new(value as i64));
    }

    of_cache(&mut gauges, status);

    let paths = Labelled::default();
    let labels = |transport: &str, state: &str| {
        [("transport", transport.to_owned()), ("state", state.to_owned())]
    };
    for (route, state) in ROUTES.iter().flat_map(|route| [(route, "up"), (route, "down")]) {
        paths.get_or_create_owned(&labels(route.transport, state));
    }
    for path in status.peers.iter().flat_map(|peer| &peer.paths) {
        paths.get_or_create(&labels(&path.transport, &path.state)).inc();
    }
    gauges.register("paths", "Paths to those sidecars", paths);

    let build = Labelled::default();
    let labels =
        [("version", status.version.clone()), ("protocol", wire::PEER_VERSION.to_string())];
    build.get_or_create(&labels).set(1);
    gauges.register("build_info", "The release, and its peer protocol", build);
    gauges
}

fn of_cache(metrics: &mut Registry, status: &SidecarStatus) {
    let cache = status.cache.unwrap_or_default();
    for (name, help, value) in [
        ("cache_bytes", "Memory that the cache takes, with its index", cache.bytes),
        ("cache_limit_bytes", "--cache-size", cache.limit),
        ("cache_blocks", "Blocks that are kept", cache.blocks),
        ("cache_spare_blocks", "Those that another sidecar keeps too", cache.spare_blocks),
        ("cache_waiting_blocks", "Shared blocks that wait to be kept", cache.waiting_blocks),
    ] {
        metrics.register(name, help, ConstGauge::new(value as i64));
    }
    let oldest = ConstGauge::new(cache.oldest_ms as f64 / 1e3);
    metrics.register("cache_oldest_seconds", "Time since the oldest kept block was used", oldest);

    let activity = Family::<[(&str, &str); 1], Counter>::default();
    for (kind, blocks) in [
        ("kept", cache.kept_blocks),
        ("received", cache.received_blocks),
        ("hit", cache.hit_blocks),
        ("handed_on", cache.handed_on_blocks),
        ("let_go", cache.let_go_blocks),
        ("evicted", cache.evicted_blocks),
        ("missed", cache.missed_blocks),
        ("cleared", cache.cleared_blocks),
    ] {
        activity.get_or_create(&[("kind", kind)]).inc_by(blocks);
    }
    metrics.register("cache_activity_blocks", "Blocks that have entered, served or left", activity);

    let members = Family::<[(&str, &str); 1], Gauge>::default();
    for (state, answers) in [("up", true), ("down", false)] {
        let count = status.reuse_from.iter().filter(|member| member.answers == answers).count();
        members.get_or_create(&[("state", state)]).set(count as i64);
    }
    metrics.register("reuse_from_sidecars", "The sidecars of --reuse-from", members);
}
