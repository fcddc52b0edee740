//! Noticing a sidecar that is frozen or wedged, by the rule of the pods' liveness probe.
//!
//! Its engine gets its pages back only when it exits, and it cannot drain, so it must be killed.

use std::{path::Path, time::Duration};

use tokio::time::{sleep, timeout};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{client, wire::http2::Channel};

/// So many probes must fail in a row.
const FAILURES: u32 = 3;
/// A sidecar has this long for its first answer.
const START: Duration = Duration::from_secs(60);
/// A busy machine must not pass for a frozen sidecar, however short the stall timeout is.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// Probes once in each `stall` timeout, and returns when the sidecar must be replaced.
pub async fn until_frozen(socket: &Path, stall: Duration) {
    let period = stall.max(SHORTEST_PERIOD);
    let started = async {
        while !is_live(socket).await {
            sleep(period / 10).await;
        }
    };
    if timeout(START, started).await.is_err() {
        return;
    }
    let mut failures = 0;
    while failures < FAILURES {
        let (answer, ()) = tokio::join!(timeout(period, is_live(socket)), sleep(period));
        failures = if answer == Ok(true) { 0 } else { failures + 1 };
    }
}

async fn is_live(socket: &Path) -> bool {
    let Ok(channel) = client::connect(socket).await else { return false };
    let request = HealthCheckRequest { service: "liveness".into() };
    let answer = HealthClient::with_origin(channel, Channel::origin()).check(request).await;
    answer.is_ok_and(|answer| answer.get_ref().status() == ServingStatus::Serving)
}
