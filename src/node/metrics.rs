//! Prometheus metrics. `docs/metrics.md` lists them.
//!
//! Every label's value is one of the program's own words, never a worker's or a peer's, so the
//! number of series is fixed. They start at zero, so that a rate sees the first failure.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::Node;
use crate::{
    handoff::{Cause, Outcome, Reason, Status},
    layout::Tokens,
    transport::Fabric,
    wire::{self, pb::sidecar_status::Relay},
};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type RouteLabels = [(&'static str, String); 2];

const ROUTES: [(&str, Fabric); 6] = [
    ("local", Fabric::Memory),
    ("tcp", Fabric::Tcp),
    ("nixl", Fabric::Rdma),
    ("nixl", Fabric::Nvlink),
    ("nixl", Fabric::Shm),
    ("nixl", Fabric::Tcp),
];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// What a load cost. All zero if it ended before it began.
#[derive(Default)]
pub struct Tally {
    pub num_tokens: Tokens,
    pub cached: Tokens,
    pub bytes: u64,
    pub took: Duration,
    /// Until its first bytes landed.
    pub queued: Option<Duration>,
}

/// Why a connection to the peers' port was closed unanswered.
#[derive(Clone, Copy)]
pub enum Refusal {
    Address,
    Tls,
}

impl Refusal {
    fn labels(self) -> Labels<1> {
        [("check", if matches!(self, Self::Tls) { "tls" } else { "address" })]
    }
}

pub struct Metrics {
    registry: Registry,
    loads: Family<Labels<2>, Counter>,
    tokens: Family<Labels<1>, Counter>,
    bytes: Family<RouteLabels, Counter>,
    load_time: Family<RouteLabels, Histogram>,
    queue_time: Histogram,
    leases: Family<Labels<1>, Counter>,
    lease_time: Histogram,
    refusals: Family<Labels<1>, Counter>,
    events: Family<Labels<1>, Counter>,
    /// As of the last scrape, by engine.
    relays: Mutex<HashMap<String, Relay>>,
}

/// From a quarter of a millisecond to half a minute.
fn times() -> Histogram {
    Histogram::new(exponential_buckets(0.00025, 2.0, 18))
}

fn route(transport: &str, fabric: &str) -> RouteLabels {
    [("transport", transport.into()), ("fabric", fabric.into())]
}

fn ending(status: Status, reason: Option<Reason>) -> Labels<2> {
    [("status", status.as_str()), ("reason", reason.map_or("none", Reason::as_str))]
}

fn counts(relay: &Relay) -> [(&'static str, u64); 8] {
    [
        ("batch", relay.batches),
        ("clear", relay.clears),
        ("snapshot", relay.snapshots),
        ("gap_mended", relay.gaps_mended),
        ("gap_cleared", relay.gaps_cleared),
        ("malformed_batch", relay.malformed_batches),
        ("block_size_mismatch", relay.block_size_mismatches),
        ("untracked_block", relay.untracked_blocks),
    ]
}

fn add<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("kvferry");
        let r = &mut registry;
        let by_route = Family::new_with_constructor(times as fn() -> Histogram);
        let metrics = Self {
            loads: add(r, "loads", "Loads that have ended", Family::default()),
            tokens: add(r, "load_tokens", "Tokens of loads, by their fate", Family::default()),
            bytes: add(r, "load_bytes", "Bytes that landed in pools", Family::default()),
            load_time: add(r, "load_seconds", "Time of loads that ended as loaded", by_route),
            queue_time: add(r, "load_queue_seconds", "Time until a load's first bytes", times()),
            leases: add(r, "leases", "Leases that have ended", Family::default()),
            lease_time: add(r, "lease_seconds", "Time that leases pinned blocks", times()),
            refusals: add(r, "refused_connections", "Peers turned away", Family::default()),
            events: add(r, "events", "What the KV event relays have done", Family::default()),
            relays: Mutex::default(),
            registry,
        };
        metrics.start_at_zero();
        metrics
    }

    fn start_at_zero(&self) {
        for status in [Status::Loaded, Status::Cancelled, Status::Bypassed] {
            self.loads.get_or_create_owned(&ending(status, None));
        }
        for status in [Status::Recompute, Status::Failed] {
            for reason in Reason::ALL.iter().filter(|reason| **reason != Reason::SidecarLost) {
                self.loads.get_or_create_owned(&ending(status, Some(*reason)));
            }
        }
        for fate in ["cached", "loaded", "recompute", "failed", "cancelled"] {
            self.tokens.get_or_create_owned(&[("fate", fate)]);
        }
        for (transport, fabric) in ROUTES {
            self.bytes.get_or_create_owned(&route(transport, fabric.as_str()));
            self.load_time.get_or_create_owned(&route(transport, fabric.as_str()));
        }
        for cause in Cause::ALL {
            self.leases.get_or_create_owned(&[("cause", cause.as_str())]);
        }
        for (kind, _) in counts(&Relay::default()) {
            self.events.get_or_create_owned(&[("kind", kind)]);
        }
        for refusal in [Refusal::Address, Refusal::Tls] {
            self.refusals.get_or_create_owned(&refusal.labels());
        }
    }

    /// `transport` and `fabric` are as in the outcome: empty if the load chose none.
    pub fn load_ended(&self, outcome: &Outcome, tally: &Tally, transport: &str, fabric: &str) {
        let Outcome { status, valid_tokens: Tokens(valid), failure } = outcome;
        self.loads.get_or_create(&ending(*status, failure.as_ref().map(|f| f.reason))).inc();
        let cached = if tally.num_tokens == Tokens(0) { *valid } else { tally.cached.0 };
        let count = |fate, tokens: u32| {
            if tokens > 0 {
                self.tokens.get_or_create(&[("fate", fate)]).inc_by(tokens.into());
            }
        };
        count("cached", cached);
        count("loaded", valid.saturating_sub(cached));
        count(status.as_str(), tally.num_tokens.0.saturating_sub(*valid));
        if let Some(queued) = tally.queued {
            self.queue_time.observe(queued.as_secs_f64());
        }
        if !transport.is_empty() {
            let route = route(transport, fabric);
            self.bytes.get_or_create(&route).inc_by(tally.bytes);
            if *status == Status::Loaded {
                self.load_time.get_or_create(&route).observe(tally.took.as_secs_f64());
            }
        }
    }

    pub fn lease_ended(&self, cause: Cause, pinned: Duration) {
        self.leases.get_or_create(&[("cause", cause.as_str())]).inc();
        if cause != Cause::Refused {
            self.lease_time.observe(pinned.as_secs_f64());
        }
    }

    /// Adds what each relay has counted since the last scrape, so that the sums outlast the relays.
    fn catch_up(&self, relays: &[Relay]) {
        let mut seen = self.relays.lock();
        for relay in relays {
            let before = counts(&seen.remove(&relay.engine_id).unwrap_or_default());
            for ((kind, now), (_, before)) in counts(relay).into_iter().zip(before) {
                let added = now.checked_sub(before).unwrap_or(now);
                self.events.get_or_create(&[("kind", kind)]).inc_by(added);
            }
        }
        *seen = relays.iter().map(|relay| (relay.engine_id.clone(), relay.clone())).collect();
    }

    pub fn refused(&self, refusal: Refusal) {
        self.refusals.get_or_create(&refusal.labels()).inc();
    }
}

impl Node {
    /// Every metric, as OpenMetrics text. It takes the node's locks.
    pub fn metrics(&self) -> String {
        let (status, mut now) = (self.status(), Registry::with_prefix("kvferry"));
        let slots = self.stations.all().into_iter().flat_map(|station| station.stagings());
        let slots: u32 = slots.map(|staging| staging.send.slots() + staging.receive.slots()).sum();
        METRICS.catch_up(&status.relays);
        let relays = |of: fn(&Relay) -> usize| status.relays.iter().map(of).sum();
        let unheard =
            relays(|r| (r.attached && !r.source_connected && !r.source.is_empty()).into());
        for (name, help, value) in [
            ("ready", "0 while draining", usize::from(status.ready)),
            ("live", "0 while a thread is wedged", usize::from(self.wedged().is_none())),
            ("ranks", "Attached ranks", status.ranks.len()),
            ("active_leases", "Leases that pin blocks now", status.leases.len()),
            ("active_loads", "Loads in progress", status.loads.len()),
            ("active_holds", "Tickets renewed while they queue", status.holds as usize),
            ("slots", "Slots of all stagings", slots as usize),
            ("slots_in_use", "Slots that carry a chunk", status.slots_in_use as usize),
            (
                "slots_quarantined",
                "Slots under abandoned transfers",
                status.slots_quarantined as usize,
            ),
            ("event_blocks", "Blocks known to be stored", relays(|r| r.stored_blocks as usize)),
            ("event_subscribers", "Connected routers", relays(|r| r.subscribers as usize)),
            ("event_sources_down", "Engines whose publisher is not connected", unheard),
        ] {
            now.register(name, help, ConstGauge::new(value as i64));
        }
        let build = Family::<RouteLabels, Gauge>::default();
        let labels = [("version", status.version), ("protocol", wire::PEER_VERSION.to_string())];
        build.get_or_create(&labels).set(1);
        now.register("build_info", "The release, and its peer protocol", build);
        let mut text = String::new();
        // Writing to a string cannot fail.
        encode_registry(&mut text, &METRICS.registry).and_then(|()| encode(&mut text, &now)).ok();
        text
    }
}
