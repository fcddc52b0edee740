//! A byte stream over kept connections. Host pages are read and written in place.
//!
//! The kernel copies during each call and keeps no pointer, and each call is made inside the loan.
//! So every byte sent was read under a live lease, and closing the connection is the fence: no
//! confirmation is needed.

mod connection;
mod patience;
mod sealed;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
pub use connection::{Connection, MAGIC, Side};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{DataThreads, Fabric, Pace, Route, Sink, Transport};
use crate::{
    handoff::{Failure, Reason},
    memory::Device,
};

/// One thread streams about 25 Gb/s, so a chunk is 670 microseconds of data, against a round trip of
/// some 50 in a data centre. It is the most that a short load waits for on each connection.
const CHUNK_BYTES: u64 = 2 << 20;
/// While one connection waits out its round trip or the kernel's pacing, the thread has others.
const CONNECTIONS_PER_THREAD: usize = 4;
/// At 25 Gb/s each, twice what fills a 400 Gb/s link.
const MAX_CONNECTIONS: usize = 32;

/// Makes a data connection to one peer. It is called on a data thread.
pub type Dial = Box<dyn Fn() -> BoxFuture<'static, Result<Connection, Failure>> + Send + Sync>;

/// A range's request, and the bytes that its answer must begin with.
pub type Ask = Box<dyn Fn(Range<u64>) -> (Bytes, Bytes) + Send + Sync>;

/// The data connections to one run of one peer. Loads take turns on them, a chunk at a time.
pub struct Connections {
    dial: Dial,
    count: usize,
    turns: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

impl Connections {
    pub fn new(threads: &DataThreads, dial: Dial) -> Self {
        let count = (threads.count() * CONNECTIONS_PER_THREAD).min(MAX_CONNECTIONS);
        Self { dial, count, turns: Semaphore::new(count), idle: Mutex::default() }
    }

    async fn ask(&self, request: &[u8], answer: &[u8]) -> Result<Connection, Failure> {
        let kept = self.idle.lock().pop();
        if let Some(mut connection) = kept {
            match connection.ask(request, answer).await {
                Ok(()) => return Ok(connection),
                // It may have been closed while it was idle.
                Err(failure) if failure.reason == Reason::PeerLost => {}
                Err(failure) => {
                    self.idle.lock().clear();
                    return Err(failure);
                }
            }
        }
        let mut connection = (self.dial)().await?;
        connection.ask(request, answer).await?;
        Ok(connection)
    }
}

pub struct Tcp {
    connections: Arc<Connections>,
    ask: Ask,
    side: Side,
    threads: DataThreads,
    /// A stream has one place in the queue for a connection, however many fetches it has ready.
    queueing: Arc<tokio::sync::Mutex<()>>,
}

impl Tcp {
    pub fn new(connections: Arc<Connections>, ask: Ask, side: Side, threads: DataThreads) -> Self {
        Self { connections, ask, side, threads, queueing: Arc::default() }
    }
}

impl Transport for Tcp {
    fn route(&self) -> Route {
        Route { transport: "tcp", fabric: Fabric::Tcp }
    }

    fn pace(&self, bytes: u64) -> Pace {
        let depth = self.connections.count + 1;
        // Each copy on a GPU has a delay of its own, so there a chunk fills a slot.
        match self.side.device {
            Device::Host => Pace::streamed(bytes, CHUNK_BYTES, depth),
            Device::Gpu(_) => Pace { chunk_bytes: self.side.slots.slot_bytes(), depth },
        }
    }

    fn fetch<'a>(
        &'a self,
        range: Range<u64>,
        sink: &'a Sink,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            // Taken here rather than on a data thread, so that fetches queue in token order.
            let place = self.queueing.clone().lock_owned().await;
            let (request, answer) = (self.ask)(range.clone());
            let (connections, side, sink) =
                (self.connections.clone(), self.side.clone(), sink.clone());
            let fetch = async move {
                let _turn = connections.turns.acquire().await;
                drop(place);
                let mut connection = connections.ask(&request, &answer).await?;
                connection.receive(range, &sink, &side).await?;
                connections.idle.lock().push(connection);
                Ok(())
            };
            self.threads.run(fetch).await
        })
    }
}
