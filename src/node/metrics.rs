//! Prometheus counters and histograms. `docs/reference/metrics.md` lists them.
//!
//! Every label's value is one of the program's own words, never a worker's or a peer's, so the
//! number of series is fixed. They start at zero, so that a rate sees the first failure.

use std::{
    collections::HashMap,
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::reuse_metrics::ReuseMetrics;
use crate::{
    handoff::{Cause, Outcome, Reason, Status},
    layout::Tokens,
    session::{
        Route,
        consumer::{Phase, Report},
    },
    transport::ROUTES,
    wire::pb::sidecar_status::Relay,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type RouteLabels = [(&'static str, String); 2];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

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

/// The locks of the state machines.
#[derive(Clone, Copy)]
pub enum Lock {
    Producer,
    Consumer,
    /// Each peer has its own, and they are counted together.
    Peers,
    Lookups,
}

impl Lock {
    fn labels(self) -> Labels<1> {
        [("lock", ["producer", "consumer", "peers", "lookups"][self as usize])]
    }
}

pub struct Metrics {
    registry: Registry,
    loads: Family<Labels<2>, Counter>,
    tokens: Family<Labels<1>, Counter>,
    bytes: Family<RouteLabels, Counter>,
    load_time: Family<RouteLabels, Histogram>,
    queue_time: Histogram,
    phase_time: Family<Labels<2>, Histogram>,
    slow: Family<Labels<2>, Counter>,
    leases: Family<Labels<1>, Counter>,
    lease_time: Histogram,
    refusals: Family<Labels<1>, Counter>,
    events: Family<Labels<1>, Counter>,
    damaged: Counter,
    path_failures: Family<Labels<1>, Counter>,
    reconnects: Counter,
    lock_time: Family<Labels<1>, Counter<f64, AtomicU64>>,
    pub(super) reuse: ReuseMetrics,
    dropped_lines: Counter,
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

fn phase_of(kind: &'static str, phase: Phase) -> Labels<2> {
    [("kind", kind), ("phase", phase.as_str())]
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
        let by_phase = Family::new_with_constructor(times as fn() -> Histogram);
        let metrics = Self {
            loads: add(r, "loads", "Loads that have ended", Family::default()),
            tokens: add(r, "load_tokens", "Tokens of loads, by their fate", Family::default()),
            bytes: add(r, "load_bytes", "Bytes that landed in pools", Family::default()),
            load_time: add(r, "load_seconds", "Time of loads that ended as loaded", by_route),
            queue_time: add(r, "load_queue_seconds", "Time until a load's first bytes", times()),
            phase_time: add(r, "phase_seconds", "Time of loads and fetches, by phase", by_phase),
            slow: add(r, "slow", "Slow loads and fetches, by longest phase", Family::default()),
            leases: add(r, "leases", "Leases that have ended", Family::default()),
            lease_time: add(r, "lease_seconds", "Time that leases pinned blocks", times()),
            refusals: add(r, "refused_connections", "Peers turned away", Family::default()),
            events: add(r, "events", "What the KV event relays have done", Family::default()),
            damaged: add(
                r,
                "checksum_failures",
                "Ranges and messages that arrived damaged",
                Counter::default(),
            ),
            path_failures: add(r, "path_failures", "Paths that have gone down", Family::default()),
            reconnects: add(
                r,
                "reconnects",
                "Connections replaced under loads",
                Counter::default(),
            ),
            lock_time: add(r, "lock_seconds", "Time under the machines' locks", Family::default()),
            reuse: ReuseMetrics::new(r),
            dropped_lines: add(
                r,
                "log_lines_dropped",
                "Lines that standard error did not take",
                Counter::default(),
            ),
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
        let is_of_loads =
            |reason: &&Reason| !matches!(reason, Reason::SidecarLost | Reason::Evicted);
        for status in [Status::Recompute, Status::Failed] {
            for reason in Reason::ALL.iter().filter(is_of_loads) {
                self.loads.get_or_create_owned(&ending(status, Some(*reason)));
            }
        }
        for fate in ["cached", "loaded", "recompute", "failed", "cancelled"] {
            self.tokens.get_or_create_owned(&[("fate", fate)]);
        }
        for Route { transport, fabric } in ROUTES {
            self.path_failures.get_or_create_owned(&[("transport", transport)]);
            self.bytes.get_or_create_owned(&route(transport, fabric.as_str()));
            self.load_time.get_or_create_owned(&route(transport, fabric.as_str()));
        }
        for labels in
            Phase::ALL.map(|phase| ["load", "fetch"].map(|kind| phase_of(kind, phase))).concat()
        {
            self.phase_time.get_or_create_owned(&labels);
            self.slow.get_or_create_owned(&labels);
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
        for lock in [Lock::Producer, Lock::Consumer, Lock::Peers, Lock::Lookups] {
            self.lock_time.get_or_create_owned(&lock.labels());
        }
    }

    pub fn held(&self, lock: Lock, time: Duration) {
        self.lock_time.get_or_create(&lock.labels()).inc_by(time.as_secs_f64());
    }

    /// `transport` and `fabric` are as in the outcome: empty if the load chose none.
    pub fn load_ended(&self, report: &Report, transport: &str, fabric: &str) {
        let Outcome { status, valid_tokens: Tokens(valid), failure } = &report.outcome;
        self.loads.get_or_create(&ending(*status, failure.as_ref().map(|f| f.reason))).inc();
        let cached =
            if report.num_tokens == Tokens(0) { *valid } else { report.cached.0.min(*valid) };
        let count = |fate, tokens: u32| {
            if tokens > 0 {
                self.tokens.get_or_create(&[("fate", fate)]).inc_by(tokens.into());
            }
        };
        count("cached", cached);
        count("loaded", valid.saturating_sub(cached));
        count(status.as_str(), report.num_tokens.0.saturating_sub(*valid));
        if let Some(queued) = report.queued {
            self.queue_time.observe(queued.as_secs_f64());
        }
        if !transport.is_empty() {
            let route = route(transport, fabric);
            self.bytes.get_or_create(&route).inc_by(report.bytes);
            if *status == Status::Loaded {
                self.load_time
                    .get_or_create(&route)
                    .observe(report.own_phases().total().as_secs_f64());
            }
        }
    }

    /// `kind` is `load` or `fetch`. One that ended before it began is left out.
    pub(super) fn time_spent(&self, kind: &'static str, report: &Report, is_slow: bool) {
        let phases = &report.phases;
        for phase in Phase::ALL.into_iter().filter(|_| !phases.total().is_zero()) {
            self.phase_time
                .get_or_create(&phase_of(kind, phase))
                .observe(phases[phase].as_secs_f64());
        }
        if is_slow {
            self.slow.get_or_create(&phase_of(kind, report.own_phases().longest())).inc();
        }
    }

    pub fn lease_ended(&self, cause: Cause, pinned: Duration) {
        self.leases.get_or_create(&[("cause", cause.as_str())]).inc();
        if cause != Cause::Refused {
            self.lease_time.observe(pinned.as_secs_f64());
        }
    }

    /// Adds what each relay has counted since the last scrape, so that the sums outlast the relays.
    pub(super) fn catch_up(&self, relays: &[Relay]) {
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

    pub(super) fn damaged(&self) {
        self.damaged.inc();
    }

    pub(super) fn path_failed(&self, transport: &'static str) {
        self.path_failures.get_or_create(&[("transport", transport)]).inc();
    }

    pub(super) fn reconnected(&self) {
        self.reconnects.inc();
    }

    /// The counters and these gauges, as OpenMetrics text.
    pub(super) fn encode(&self, gauges: &Registry) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        encode_registry(&mut text, &self.registry).and_then(|()| encode(&mut text, gauges)).ok();
        text
    }

    pub fn log_line_dropped(&self) {
        self.dropped_lines.inc();
    }

    pub fn refused(&self, refusal: Refusal) {
        self.refusals.get_or_create(&refusal.labels()).inc();
    }
}
