//! The peers' port: the `Peer` service and data connections, for allowed peers only.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use futures_util::{StreamExt, future::ready, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Extensions, Request, Response, Streaming, service::Routes};

use super::{accept_all, health, status};
use crate::{
    handoff::{Failure, Reason},
    node::{METRICS, Node, Refusal},
    transport::{
        nixl::Outlets,
        tcp::{Connection, MAGIC},
        tls,
    },
    wire::{
        self, http2, pb,
        pb::peer_server::{self, PeerServer},
    },
};

/// The largest message that a consumer sends is a share.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub(super) async fn serve(node: Arc<Node>, listener: TcpListener) {
    let service =
        PeerServer::new(Service(node.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = health::describe(Routes::new(service), &node, &[peer_server::SERVICE_NAME]);
    let accept = async || listener.accept().await;
    accept_all(accept, |(socket, from), room| {
        if !node.settings().allow.allows(from.ip()) {
            return refuse(from, Refusal::Address, "it is outside --peer-allow");
        }
        let (node, routes) = (node.clone(), routes.clone());
        tokio::spawn(async move {
            match connection(node, routes, socket).await.map_err(io::Error::downcast::<Failure>) {
                Ok(()) => {}
                Err(Ok(Failure { reason: Reason::PeerNotAllowed, message })) => {
                    refuse(from, Refusal::Tls, &message);
                }
                Err(error) => tracing::debug!(peer = %from, ?error, "a connection ended"),
            }
            drop(room);
        });
    })
    .await;
}

/// Counts every refusal, but logs at most one a second, since anybody can cause them.
fn refuse(from: SocketAddr, refusal: Refusal, why: &str) {
    static LAST_LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    METRICS.refused(refusal);
    let mut last = LAST_LOGGED.lock();
    if last.is_none_or(|last| last.elapsed().as_secs() >= 1) {
        *last = Some(Instant::now());
        tracing::warn!(peer = %from.ip(), "refused a connection: {:?}", wire::clip(why, 512));
    }
}

async fn connection(node: Arc<Node>, routes: Routes, socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (stall, tls, mut first) = (node.settings().stall, node.settings().tls.clone(), [0]);
    if timeout(stall, socket.peek(&mut first)).await?? == 0 {
        return Ok(());
    }
    if first[0] != MAGIC[0] {
        let why = match (first[0] == tls::HANDSHAKE, tls.is_some()) {
            (true, false) => "it uses TLS, and this sidecar has no --tls-cert",
            (false, true) => "it does not use TLS, and this sidecar has --tls-cert",
            _ => {
                let link = tls::accept(tls.as_deref(), socket, stall).await;
                // NIXL's connections to a consumer last as long as the consumer's own to us.
                let mut kept = Extensions::new();
                kept.insert(Arc::<Outlets>::default());
                let served = http2::serve(link.map_err(io::Error::other)?, routes, true, kept);
                return served.await.map_err(io::Error::other);
            }
        };
        return Err(io::Error::other(Reason::PeerNotAllowed.because(why)));
    }
    // The socket moves to the data threads, so that its events wake them and not this one.
    let (socket, threads) = (socket.into_std()?, node.data_threads().clone());
    let serve = async move {
        let socket = TcpStream::from_std(socket)?;
        let connection = Connection::accepted(socket, tls.as_deref(), stall).await;
        node.serve_data(connection.map_err(io::Error::other)?).await.map_err(io::Error::other)
    };
    AbortOnDropHandle::new(threads.spawn(serve)).await?
}

struct Service(Arc<Node>);

#[tonic::async_trait]
impl pb::peer_server::Peer for Service {
    type SessionStream = BoxStream<'static, tonic::Result<pb::ProducerMessage>>;

    async fn session(
        &self,
        request: Request<Streaming<pb::ConsumerMessage>>,
    ) -> tonic::Result<Response<Self::SessionStream>> {
        let outlets = request.extensions().get().cloned().unwrap_or_default();
        let inbound = request.into_inner().scan((), |(), message| ready(message.ok()));
        let said = self.0.serve_session(inbound, outlets);
        Ok(Response::new(ReceiverStream::new(said).map(Ok).boxed()))
    }

    async fn renew(
        &self,
        request: Request<pb::RenewRequest>,
    ) -> tonic::Result<Response<pb::RenewReply>> {
        self.0.serve_renew(request.into_inner()).map(Response::new).map_err(status)
    }

    async fn release(
        &self,
        request: Request<pb::ReleaseRequest>,
    ) -> tonic::Result<Response<pb::ReleaseReply>> {
        self.0.serve_release(request.into_inner()).map(Response::new).map_err(status)
    }

    async fn hello(&self, _: Request<pb::HelloRequest>) -> tonic::Result<Response<pb::HelloReply>> {
        Ok(Response::new(self.0.serve_hello()))
    }

    async fn slots(
        &self,
        request: Request<pb::SlotsRequest>,
    ) -> tonic::Result<Response<pb::SlotsReply>> {
        self.0.serve_slots(request.get_ref()).map(Response::new).map_err(status)
    }
}
