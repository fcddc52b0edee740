//! `kvferry cache`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::anyhow;

use super::output;
use crate::{client, tools::rig::show_size, wire::pb};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// What to do
    action: Action,
    /// The sidecar's Unix socket
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Forget all that this sidecar keeps, and take nothing older from a peer that drains
    Clear,
}

pub async fn run(Args { action: Action::Clear, socket }: Args) -> anyhow::Result<ExitCode> {
    let pb::Cleared { blocks, bytes } = client::patiently(&socket, PATIENCE, async {
        let reply = client::admin(&socket).await?.clear_cache(pb::Empty {}).await;
        Ok(reply.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
    })
    .await?;
    output::print(format!("cleared {blocks} blocks, {}\n", show_size(bytes)))?;
    Ok(ExitCode::SUCCESS)
}
