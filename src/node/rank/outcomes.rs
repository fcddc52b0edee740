//! Counts, records and logs the end of a load or a fetch, and tells its rank.
//!
//! A span's last line decides whether its trace shows an error, so the line with the outcome comes last.

use std::{collections::BTreeSet, time::Instant};

use tracing::field::display;

use super::state::{Answer, answer};
use crate::{
    handoff::{Consumer, Failure, Reason},
    node::{history::History, metrics::METRICS},
    session::{
        Route,
        consumer::{Phase, Report},
    },
    wire::{pb, pb::sidecar_message::Message},
};

/// A request that is owed an outcome.
pub(super) struct Owed<'a> {
    pub history: &'a History,
    pub who: &'a Consumer,
    pub request_id: String,
    pub reply: Answer,
}

pub(super) fn finish_load(owed: Owed, report: Report) {
    // The line of a failure names the peer and the phase too, so it needs no other.
    account(&owed, "load", &report, report.outcome.failure.is_some());
    let outcome = outcome(owed.request_id, &report);
    let pb::Outcome { status, valid_tokens, transport, fabric, .. } = &outcome;
    METRICS.load_ended(&report, transport, fabric);
    let Report { bytes, queued, phases, .. } = report;
    let took = phases.total();
    match &report.outcome.failure {
        None => {
            let queued = queued.unwrap_or(took);
            tracing::debug!(
                status,
                valid_tokens,
                transport,
                fabric,
                bytes,
                ?took,
                ?queued,
                "a load ended"
            );
        }
        Some(Failure { reason, message }) => {
            let peer = report.peer.as_ref().map(display);
            let phase = (!took.is_zero()).then(|| display(phases.longest().as_str()));
            tracing::warn!(status, %reason, valid_tokens, transport, fabric, bytes, ?took, peer, phase, "a load broke: {message:?}");
        }
    }
    answer(owed.reply, Message::Outcome(outcome));
}

pub(super) fn finish_fetch(owed: Owed, report: Report) {
    // A busy source evicts all the time.
    let cut = report.outcome.failure.as_ref().filter(|why| why.reason != Reason::Evicted);
    account(&owed, "fetch", &report, cut.is_some());
    let outcome = outcome(owed.request_id, &report);
    let pb::Outcome { status, valid_tokens, transport, fabric, .. } = &outcome;
    let Report { bytes, phases, .. } = report;
    let took = phases.total();
    match cut {
        Some(Failure { reason, message }) => {
            let peer = report.peer.as_ref().map(display);
            let phase = display(phases.longest().as_str());
            tracing::info!(%reason, valid_tokens, transport, fabric, bytes, ?took, peer, phase, "a fetch was cut short: {message:?}");
        }
        None => {
            tracing::debug!(status, valid_tokens, transport, fabric, bytes, ?took, "a fetch ended")
        }
    }
    answer(owed.reply, Message::Outcome(outcome));
}

/// Tells `status`, the metrics, the trace and the log where the time went.
fn account(owed: &Owed, kind: &'static str, report: &Report, is_logged_anyway: bool) {
    let Owed { history, who, request_id, .. } = owed;
    let phases = &report.phases;
    let is_slow = history.is_slow(report);
    history.record(who, request_id, report);
    METRICS.time_spent(kind, report, is_slow);
    let peer = report.peer.as_ref().map(display);
    tracing::debug!(
        peer,
        seconds.connect = phases[Phase::Connect].as_secs_f64(),
        seconds.wait_for_offer = phases[Phase::WaitForOffer].as_secs_f64(),
        seconds.queue = phases[Phase::Queue].as_secs_f64(),
        seconds.transfer = phases[Phase::Transfer].as_secs_f64(),
        "where its time went"
    );
    if is_slow
        && !is_logged_anyway
        && let Some(skipped) = history.take_line(Instant::now(), report)
    {
        let phases = report.own_phases();
        let phase = phases.longest();
        tracing::warn!(
            peer,
            phase = %phase.as_str(),
            bytes = report.bytes,
            skipped = (skipped > 0).then_some(skipped),
            "a {kind} was slow: {:.2?} of {:.2?} went on {}",
            phases[phase],
            phases.total(),
            match phase {
                Phase::Connect => "a peer that was not answering, or had no path",
                Phase::WaitForOffer => "waiting for the other engine",
                Phase::Queue => "waiting behind other loads",
                Phase::Transfer => "moving bytes",
            }
        );
    }
}

fn outcome(request_id: String, report: &Report) -> pb::Outcome {
    let join = |name: fn(&Route) -> &'static str| {
        Vec::from_iter(report.routes.iter().map(name).collect::<BTreeSet<_>>()).join("+")
    };
    pb::Outcome {
        request_id,
        status: report.outcome.status.as_str().into(),
        valid_tokens: report.outcome.valid_tokens.0,
        failure: report.outcome.failure.clone().map(Into::into),
        transport: join(|route| route.transport),
        fabric: join(|route| route.fabric.as_str()),
        extra: report.extra.clone(),
        nanoseconds: Some(report.phases.into()),
    }
}
