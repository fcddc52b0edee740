//! An engine that is killed beside a sidecar with a cache, and the engine that follows it.

use std::{
    future::pending,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{
    EngineSpec, Loaded, Prompts, SidecarSpec,
    engine::Engine,
    process::Child,
    sidecar::{Network, Sidecar, socket_folder},
};

/// The hidden command that runs [`share_and_wait`].
pub const COMMAND: &str = "share-and-wait";

#[derive(clap::Args)]
pub struct Args {
    socket: PathBuf,
    /// The engine and its prompt, as JSON.
    work: String,
}

/// Runs in a process of its own, until it is killed.
pub async fn share_and_wait(Args { socket, work }: Args) -> anyhow::Result<()> {
    let (spec, prompts): (EngineSpec, Prompts) = serde_json::from_str(&work)?;
    spec.check()?;
    let mut engine = Engine::attach(&socket, false, spec).await?;
    engine.share(prompts).await?;
    pending().await
}

/// Returns the successor's fetch of what the killed engine had computed, and the bytes that were right.
pub async fn outlive(
    sidecar: &SidecarSpec,
    [killed, successor]: [EngineSpec; 2],
    prompts: Prompts,
) -> anyhow::Result<(Loaded, u64)> {
    let folder = socket_folder()?;
    let socket = folder.path().join("sock");
    let mut sidecar = Sidecar::start(&socket, sidecar, Network::LOOPBACK).await?;
    let child = start(&socket, killed, prompts)?;
    let blocks = u64::from(prompts.tokens / killed.dense.block_tokens * killed.dense.tp_size);
    sidecar
        .wait_for("the kept blocks", |all| all.cache.is_some_and(|cache| cache.blocks == blocks))
        .await?;
    drop(child);
    sidecar.wait_for("the engine's end", |status| status.ranks.is_empty()).await?;
    let mut engine = Engine::attach(&socket, false, successor).await?;
    drop(folder);
    Ok((engine.fetch(prompts).await?, engine.check(prompts).await?))
}

/// Dropping it sends SIGKILL.
fn start(socket: &Path, spec: EngineSpec, prompts: Prompts) -> anyhow::Result<Child> {
    Child::spawn(rustix::process::Signal::KILL, |command| {
        command.arg(COMMAND).arg(socket).arg(json!([spec, prompts]).to_string());
    })
}
