//! `kvferry bench --serve`: a worker for drivers on other machines, one at a time.

use std::time::Duration;

use anyhow::Context;
use tokio::{
    net::TcpListener,
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    protocol::{Lines, Reply},
    sidecar::Network,
    worker::work,
};
use crate::{tools::nixl_exposure, transport::AllowList};

/// Lets the last driver's sidecars stop before the next driver is turned away.
const TIDYING: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub async fn serve(address: &str, allow: AllowList) -> anyhow::Result<()> {
    let listener = (TcpListener::bind(address).await)
        .with_context(|| format!("cannot listen on {address:?}; give --serve a free HOST:PORT"))?;
    note!("Serving on {} until interrupted.", listener.local_addr()?);
    note!("On the other machine, run `kvferry bench --connect HOST:PORT`.");
    note!("{}", nixl_exposure("the interface that it connects to"));
    let turn = tokio::sync::Mutex::new(());
    let (admit, mut admitted) = mpsc::channel(1);
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(network) = stream.set_nodelay(true).and(Network::of(&stream)) else { continue };
            let (mut lines, driver) = (Lines::new(stream), network.there);
            let refusal = if !allow.allows(driver) {
                format!("{driver} is not allowed; restart --serve with --peer-allow {driver}")
            } else if let Ok(turn) = timeout(TIDYING, turn.lock()).await {
                admit.send((lines, network, turn)).await.ok();
                continue;
            } else {
                "another run is in progress; try again when it has ended".into()
            };
            note!("{driver}: refused: {refusal}");
            lines.send(&Reply::<()>::Err(refusal)).await.ok();
        }
    };
    let run = async {
        while let Some((lines, network, _turn)) = admitted.recv().await {
            note!("{}: started", network.there);
            match work(lines, network).await {
                Ok(()) => note!("{}: finished", network.there),
                Err(error) => note!("{}: dropped: {error:#}", network.there),
            }
        }
    };
    tokio::select! {
        () = accept => Ok(()),
        () = run => Ok(()),
    }
}
