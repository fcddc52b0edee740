//! Connecting to a sidecar's socket, and the calls that need no rank.

use std::{path::Path, time::Duration};

use anyhow::Context;
use tokio::{net::UnixStream, time::timeout};

use crate::wire::{http2::Channel, pb, pb::admin_client::AdminClient};

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn connect(socket: &Path) -> anyhow::Result<Channel> {
    let stream = UnixStream::connect(socket).await.with_context(|| {
        format!("no sidecar answers at {}; start one with `kvferry serve`", socket.display())
    })?;
    Ok(Channel::over(stream).await?)
}

pub async fn admin(socket: &Path) -> anyhow::Result<AdminClient<Channel>> {
    let client = AdminClient::with_origin(connect(socket).await?, Channel::origin());
    Ok(client.max_decoding_message_size(usize::MAX))
}

pub async fn status(socket: &Path) -> anyhow::Result<pb::SidecarStatus> {
    let ask = async { Ok(admin(socket).await?.status(pb::Empty {}).await?.into_inner()) };
    patiently(socket, PATIENCE, ask).await
}

pub async fn ranks(socket: &Path) -> anyhow::Result<pb::RankList> {
    let ask = async { Ok(admin(socket).await?.ranks(pb::Empty {}).await?.into_inner()) };
    patiently(socket, PATIENCE, ask).await
}

/// Gives a call to the sidecar at `socket` this long.
pub async fn patiently<T>(
    socket: &Path,
    patience: Duration,
    call: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    timeout(patience, call).await.with_context(|| {
        format!("the sidecar at {} was silent for {patience:?}; it may be frozen", socket.display())
    })?
}
