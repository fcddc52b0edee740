//! `kvferry drain`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow};
use tokio::{
    net::UnixStream,
    time::{sleep, timeout},
};

use super::output;
use crate::{client, node::GRACE_PERIODS, values, wire::pb};

/// An offer follows its ticket by one step of the engine, and a router lets go of a pod that is
/// being deleted in about as long.
pub const GRACE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// The sidecar's Unix socket
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: PathBuf,
    /// Return only when no request, lease or load is left
    #[arg(long)]
    wait: bool,
    /// First go on taking offers until none has come for this long, or for ten times as long in
    /// all, so that tickets already issued get their leases [default: 1s with --wait, or else 0s]
    #[arg(long, value_name = "TIME", value_parser = grace)]
    grace: Option<Duration>,
    /// Stop waiting after this long, and exit 1 [default: never]
    #[arg(long, requires = "wait", value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
}

fn grace(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ => values::duration(text),
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { socket, wait, grace, timeout: limit } = args;
    if wait {
        let limit = limit.unwrap_or(Duration::MAX);
        timeout(limit, until_empty(&socket, grace.unwrap_or(GRACE))).await.with_context(
            || format!("requests, leases or loads are left after {limit:?}; `kvferry status` lists them"),
        )??;
        output::print("drained: no request, lease or load is left\n")?;
    } else {
        let left = ask(&socket, grace.unwrap_or_default()).await?;
        output::print(format!("draining; requests, leases and loads left: {left}\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Drains the sidecar, and returns when no request, lease or load is left, or it has exited.
pub async fn until_empty(socket: &Path, grace: Duration) -> anyhow::Result<()> {
    let mut left = ask(socket, grace).await?;
    while left > 0 {
        sleep(POLL).await;
        left = match ask(socket, Duration::ZERO).await {
            Ok(left) => left,
            Err(_) if has_exited(socket).await => 0,
            Err(error) => return Err(error),
        };
    }
    Ok(())
}

/// A frozen sidecar's socket still takes connections, and so for a moment does a dying one's.
async fn has_exited(socket: &Path) -> bool {
    sleep(10 * POLL).await;
    UnixStream::connect(socket).await.is_err()
}

/// Returns how many requests, leases and loads are left.
async fn ask(socket: &Path, grace: Duration) -> anyhow::Result<u32> {
    let request = pb::DrainRequest { grace_ms: grace.as_millis().try_into().unwrap_or(u32::MAX) };
    client::patiently(socket, grace * GRACE_PERIODS + PATIENCE, async {
        let reply = client::admin(socket).await?.drain(request).await;
        Ok(reply.map_err(|status| anyhow!("{}", status.message()))?.get_ref().left)
    })
    .await
}
