//! The `tcp` transport, which has a path for each of a peer's addresses.

use std::{ops::RangeInclusive, sync::Arc};

use futures_util::future::BoxFuture;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{
    connection::Connection,
    framing::{MAGIC, URGENT_MAGIC},
    patience::{broken, within},
    receiver::Connections,
    sender,
    spares::Spares,
};
use crate::{
    handoff::{Address, Device, Reason},
    session::{
        ConnectError, Fabric, Method, PathTraits, Scope, Support, TransferError, TransportInfo,
        URGENT_BYTES,
    },
    transport::{
        dial::{Dialler, go_first},
        interface::{Destination, Endpoint, Grants, RequestCodec, Server, StreamServer, Transport},
        settings::Mode,
        threads::DataThreads,
        timing,
    },
};

/// One thread streams about 25 Gb/s, so the largest chunk is 1.3 milliseconds of data, against a
/// round trip of some 50 microseconds in a data centre.
const HOST_CHUNKS: RangeInclusive<u64> = 512 << 10..=4 << 20;
/// While one connection waits out its round trip or the kernel's pacing, the thread has others.
const CONNECTIONS_PER_THREAD: usize = 8;
/// At 25 Gb/s each, twice what fills a 400 Gb/s link.
const USUAL_CONNECTIONS: usize = 32;
/// A long link gets more of them, since Linux lets each have 4 MiB in flight by default.
const MAX_CONNECTIONS: usize = 64;
/// Above any chunk that a consumer asks for. It bounds the plan of one fetch.
const MAX_FETCH_BYTES: u64 = 16 << 20;

/// The traits of a path, with so many data threads.
pub fn stream_traits(slot_bytes: u64, threads: usize, has_tls: bool) -> PathTraits {
    PathTraits {
        method: Method::Stream,
        fabric: Fabric::Tcp,
        authenticated: has_tls,
        depth: (threads * CONNECTIONS_PER_THREAD).min(USUAL_CONNECTIONS)..=MAX_CONNECTIONS,
        stages_first: false,
        host_chunks: HOST_CHUNKS,
        // Each copy on a GPU has a delay of its own, so there a chunk fills a slot.
        gpu_chunks: slot_bytes..=slot_bytes,
    }
}

pub struct Tcp {
    mode: Mode,
    dialler: Dialler,
    threads: DataThreads,
    codec: RequestCodec,
    spares: Arc<Spares>,
}

impl Tcp {
    pub fn new(mode: Mode, dialler: Dialler, threads: DataThreads, codec: RequestCodec) -> Self {
        Self { mode, dialler, threads, codec, spares: Arc::default() }
    }

    async fn endpoint(&self, to: Destination) -> Result<Arc<dyn Endpoint>, ConnectError> {
        let theirs = Mode::of(to.support);
        if !self.mode.streams_with(theirs) {
            let why = format!("--transport {} rules tcp out here", self.mode);
            return Err(ConnectError::Unsuitable(why));
        }
        if !theirs.streams_with(self.mode) {
            let why = format!("--transport {theirs} rules tcp out there");
            return Err(ConnectError::Unsuitable(why));
        }
        let slot_bytes = to.staging.on_host.receive.slot_bytes();
        let traits = stream_traits(slot_bytes, self.threads.count(), self.dialler.tls.is_some());
        let connections = Connections {
            dialler: self.dialler.clone(),
            sidecar: to.sidecar,
            address: to.address,
            codec: self.codec,
            traits,
            spares: self.spares.clone(),
            idle: Default::default(),
        };
        if to.ahead.is_some() {
            timeout(timing::preparation(self.dialler.stall), connections.dial_ahead(&self.threads))
                .await
                .ok();
        }
        Ok(Arc::new(connections))
    }
}

impl Transport for Tcp {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "tcp", scope: Scope::Address }
    }

    fn declare(&self, _: &Device, support: &mut Support) {
        support.tcp = self.mode.allows_tcp();
    }

    fn expect(&self, address: &Address) {
        if self.mode.allows_tcp() {
            self.spares.dial(&self.dialler, address);
        }
    }

    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        Box::pin(self.endpoint(to))
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Streams(self)
    }
}

impl StreamServer for Tcp {
    fn first_byte(&self) -> u8 {
        MAGIC[0]
    }

    fn accept(
        &self,
        mut socket: TcpStream,
        grants: Arc<dyn Grants>,
    ) -> BoxFuture<'_, Result<(), TransferError>> {
        Box::pin(async move {
            if !self.mode.streams_with(Mode::Auto) {
                return Err(Reason::TransportError.because("--transport rules tcp out").into());
            }
            let mut magic = [0; MAGIC.len()];
            within(self.dialler.stall, socket.read_exact(&mut magic)).await?;
            let (dialler, codec) = (self.dialler.clone(), self.codec);
            let serve = async move |socket, most| {
                let connection = Connection::accept(&dialler, socket).await?;
                sender::serve(connection, &*grants, codec, most, dialler.stall).await
            };
            match &magic {
                URGENT_MAGIC => {
                    go_first(&socket);
                    serve(socket, URGENT_BYTES).await
                }
                MAGIC => {
                    // The socket moves to the data threads, so that its events wake them alone.
                    let socket = socket.into_std().map_err(broken)?;
                    let in_bulk = async move {
                        serve(TcpStream::from_std(socket).map_err(broken)?, MAX_FETCH_BYTES).await
                    };
                    self.threads.run(in_bulk).await
                }
                _ => Err(TransferError::Damaged),
            }
        })
    }
}
