//! A transport that streams as `tcp` does, at the hardware's rate, and moves no byte.
//!
//! Each range is granted by the producer, and reports its progress as often as a socket would.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use kvferry::{
    handoff::Reason,
    session::{
        ConnectError, Fabric, Method, PathTraits, Progress, Scope, TransferError, TransportInfo,
    },
    transport::{
        DataRequest, Destination, Endpoint, Grants, Incoming, Server, StreamServer, Transport,
        steps::{Receiver, Step, WholeReceiver},
    },
    wire::REQUEST_CODEC,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::mpsc,
};

use crate::transport::Hardware;

const FIRST_BYTE: u8 = b'h';
/// These three are `tcp`'s, with checksums and four data threads.
const CHUNK_BYTES: u64 = 4 << 20;
const SEGMENT_BYTES: u64 = 256 << 10;
const CONNECTIONS: usize = 32;

pub struct Streamed(pub Arc<Hardware>);

impl Transport for Streamed {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "hollow", scope: Scope::Address }
    }

    fn connect(&self, to: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        Box::pin(async move {
            let socket = TcpStream::connect(to.address.as_str()).await;
            let socket = socket.map_err(|why| ConnectError::Unsuitable(why.to_string()))?;
            let (requests, queued) = mpsc::unbounded_channel();
            tokio::spawn(send(socket, queued));
            Ok(Arc::new(Path { hardware: self.0.clone(), requests }) as _)
        })
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Streams(self)
    }
}

async fn send(
    mut socket: TcpStream,
    mut queued: mpsc::UnboundedReceiver<DataRequest>,
) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    socket.write_u8(FIRST_BYTE).await?;
    let mut batch = Vec::new();
    while queued.recv_many(&mut batch, CONNECTIONS).await > 0 {
        let mut bytes = Vec::new();
        for request in batch.drain(..).map(|request| (REQUEST_CODEC.encode)(&request)) {
            bytes.extend((request.len() as u32).to_le_bytes());
            bytes.extend(request);
        }
        socket.write_all(&bytes).await?;
    }
    Ok(())
}

impl StreamServer for Streamed {
    fn first_byte(&self) -> u8 {
        FIRST_BYTE
    }

    fn accept(
        &self,
        socket: TcpStream,
        grants: Arc<dyn Grants>,
    ) -> BoxFuture<'_, Result<(), TransferError>> {
        Box::pin(async move {
            let mut socket = BufReader::new(socket);
            let lost = |why| Reason::PeerLost.because(why);
            socket.read_u8().await.map_err(lost)?;
            loop {
                let mut request = vec![0; socket.read_u32_le().await.map_err(lost)? as usize];
                socket.read_exact(&mut request).await.map_err(lost)?;
                let DataRequest { secret, fetch } = (REQUEST_CODEC.decode)(request.into())?;
                // Nobody waits for the answer, so a request may come before or after its session.
                grants.grant(secret, fetch).ok();
            }
        })
    }
}

struct Path {
    hardware: Arc<Hardware>,
    requests: mpsc::UnboundedSender<DataRequest>,
}

impl Endpoint for Path {
    fn traits(&self) -> PathTraits {
        PathTraits {
            method: Method::Stream,
            fabric: Fabric::Tcp,
            authenticated: false,
            depth: CONNECTIONS..=2 * CONNECTIONS,
            stages_first: false,
            host_chunks: CHUNK_BYTES..=CHUNK_BYTES,
            gpu_chunks: CHUNK_BYTES..=CHUNK_BYTES,
        }
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Whole(Arc::new(Range { path: self, incoming }))
    }
}

struct Range {
    path: Arc<Path>,
    incoming: Incoming,
}

impl WholeReceiver for Range {
    fn receive(self: Arc<Self>) -> Step {
        Box::pin(async move {
            let Incoming { secret, fetch, sink, .. } = &self.incoming;
            sink.report(Progress::default());
            self.path.requests.send(DataRequest { secret: *secret, fetch: fetch.clone() }).ok();
            self.path.hardware.read(fetch.bytes()).await;
            for received in (SEGMENT_BYTES..fetch.bytes()).step_by(SEGMENT_BYTES as usize) {
                sink.report(Progress { received, landed: received });
            }
            Ok(())
        })
    }
}
