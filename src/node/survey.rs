//! What `doctor` learns of a peer, by the very steps that a load would take, with no ticket.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    connection::Connection,
    greeting,
    links::{self, Wiring},
};
use crate::{
    handoff::{Address, Failure, Reason},
    session::{
        ConnectError, Devices, Route, Scope,
        consumer::{PathOrder, no_transport},
    },
    wire::{self, pb},
};

pub struct Survey {
    pub release: String,
    pub ready: bool,
    pub round_trip: Duration,
    /// What would carry host pages from it.
    pub route: Result<Route, Failure>,
    /// Every path that the two sidecars' settings allow.
    pub paths: Vec<SurveyedPath>,
    /// Its attached ranks, or why it has not described them.
    pub ranks: Result<pb::RankList, String>,
}

pub struct SurveyedPath {
    pub address: Address,
    pub transport: &'static str,
    pub result: Result<Route, ConnectError>,
}

pub(super) async fn run(wiring: &Wiring, address: &Address) -> Result<Survey, Failure> {
    let stall = wiring.settings.stall();
    let silent = || {
        Reason::PeerUnreachable.because(format!(
            "{address} gave no answer for {stall:?}; check that its sidecar runs, and network policies"
        ))
    };
    let greeted =
        timeout(stall, greeting::connect(&wiring.settings.dialler, address, None, || ())).await;
    let greeted = greeted.map_err(|_| silent())?.map_err(|error| error.failure().clone())?;
    tokio::spawn(greeted.ended);
    let ranks = timeout(stall, greeted.client.clone().ranks(pb::Empty {})).await;
    let ranks = (ranks.map_err(|_| silent())?.map(tonic::Response::into_inner))
        .map_err(|status| wire::clip(status.message(), 256).into());
    let connection = Connection::Remote(greeted.client);
    let asked = Instant::now();
    timeout(stall, connection.clone().ping()).await.ok().and_then(Result::ok).ok_or_else(silent)?;
    let round_trip = asked.elapsed();

    let addresses = greeted.greeting.addresses_from(address);
    let mut orders = Vec::new();
    for (transport, info) in wiring.transports.all().iter().map(|one| one.info()).enumerate() {
        let count = match info.scope {
            Scope::Local | Scope::Gpus => 0,
            Scope::Devices => 1,
            Scope::Address => addresses.len(),
        };
        orders.extend(addresses[..count].iter().map(|address| PathOrder {
            transport,
            sidecar: greeted.greeting.sidecar,
            address: address.clone(),
            devices: Devices::HOST,
            support: wire::support(&greeted.hello),
            connection: None,
            verify: true,
            is_ahead: false,
        }));
    }
    let try_path = async |order: PathOrder| {
        let address = order.address.clone();
        let transport = wiring.transports.all()[order.transport].info().name;
        let endpoint = links::connect(wiring, order, Some(connection.clone())).await;
        let result = endpoint.map(|endpoint| Route { transport, fabric: endpoint.traits().fabric });
        SurveyedPath { address, transport, result }
    };
    let mut paths = join_all(orders.into_iter().map(try_path)).await;
    let route = paths.iter().find_map(|path| path.result.clone().ok()).ok_or_else(|| {
        let errors = paths.iter().filter_map(|path| path.result.as_ref().err());
        let mut excuses: Vec<_> = errors.map(ToString::to_string).collect();
        excuses.dedup();
        no_transport(address, &excuses.join(", and "))
    });
    paths.retain(|path| !matches!(path.result, Err(ConnectError::Unsuitable(_))));
    let release = wire::clip(&greeted.hello.release, 64).into();
    Ok(Survey { release, ready: greeted.hello.ready, round_trip, route, paths, ranks })
}
