//! Serving a feed on ZMQ as an engine would: a publisher, and a replay socket.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use omq_proto::SocketType;
use tokio::task::JoinSet;

use super::{
    endpoint::{Listener, Stream},
    feed::{Batch, Cursor, Feed},
    limits,
    zmtp::{self, Socket},
};

#[derive(Clone, Copy)]
pub enum Outlet {
    Publish,
    Replay,
}

/// Serves for ever. Dropping this closes every connection.
pub async fn serve(outlet: Outlet, listener: Listener, feed: Arc<Feed>) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok(_) if connections.len() >= limits::SUBSCRIBERS => {
                tracing::debug!("refused a subscriber: {} are connected", limits::SUBSCRIBERS);
            }
            Ok(stream) => {
                let feed = feed.clone();
                connections.spawn(async move {
                    let result = match outlet {
                        Outlet::Publish => publish(stream, &feed).await,
                        Outlet::Replay => replay(stream, &feed).await,
                    };
                    tracing::debug!("a subscriber has gone: {result:?}");
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a subscriber: {error}");
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A subscription starts with a snapshot, since its router may be new, or may have missed a clear.
async fn publish(stream: Stream, feed: &Arc<Feed>) -> io::Result<()> {
    let mut socket = Socket::accept(stream, SocketType::Pub).await?;
    let (mut prefixes, mut cursor) = (Vec::<Vec<u8>>::new(), None::<Cursor>);
    let wants = |prefixes: &[Vec<u8>], topic: &[u8]| prefixes.iter().any(|p| topic.starts_with(p));
    loop {
        tokio::select! {
            message = socket.receive() => match message?.get(0).unwrap_or_default() {
                [zmtp::SUBSCRIBE, prefix @ ..] => {
                    if prefixes.len() >= limits::TOPICS_PER_SUBSCRIBER {
                        return Err(io::Error::other("it subscribes to too many topics"));
                    }
                    if !wants(&prefixes, &feed.topic()) {
                        cursor = Some(feed.cursor(None));
                    }
                    prefixes.push(prefix.into());
                }
                [zmtp::CANCEL, prefix @ ..] => prefixes.retain(|held| held != prefix),
                _ => {}
            },
            Some(batches) = OptionFuture::from(cursor.as_mut().map(Cursor::wait)) => {
                for Batch { topic, sequence, payload, .. } in batches {
                    if wants(&prefixes, &topic) {
                        socket.queue([topic, zmtp::sequence_frame(sequence), payload])?;
                    }
                }
                socket.flush().await?;
            }
        }
    }
}

async fn replay(stream: Stream, feed: &Arc<Feed>) -> io::Result<()> {
    let mut socket = Socket::accept(stream, SocketType::Router).await?;
    let empty = Bytes::new;
    loop {
        let request = socket.receive().await?;
        let Some(from) = request.get(1).and_then(zmtp::read_sequence) else { continue };
        // It ends at what is the latest now, however fast the engine publishes meanwhile.
        let (mut cursor, last) = (feed.cursor(Some(from)), feed.counts.lock().sequence);
        loop {
            let batches = cursor.read();
            let done = batches.last().is_none_or(|batch| batch.sequence >= last);
            for Batch { topic, sequence, payload, .. } in batches {
                socket.queue([empty(), topic, zmtp::sequence_frame(sequence), payload])?;
            }
            if done {
                break;
            }
            socket.flush().await?;
        }
        socket.queue([empty(), empty(), zmtp::sequence_frame(zmtp::END), empty()])?;
        socket.flush().await?;
    }
}
