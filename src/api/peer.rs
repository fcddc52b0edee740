//! The peers' port: the `Peer` service and data connections, for allowed addresses only.

use std::{io, sync::Arc};

use futures_util::{StreamExt, future::ready, stream::BoxStream};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Streaming, service::Routes};

use super::{accept_all, status};
use crate::{
    node::Node,
    transport::tcp::{Connection, MAGIC},
    wire::{http2, pb, pb::peer_server::PeerServer},
};

/// The largest message that a consumer sends is a share.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub(super) async fn serve(node: Arc<Node>, listener: TcpListener) {
    let service =
        PeerServer::new(Service(node.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = Routes::new(service).prepare();
    let accept = async || listener.accept().await;
    accept_all(accept, |(socket, from), room| {
        if !node.settings().allow.allows(from.ip()) {
            return tracing::warn!(peer = %from.ip(), "refused a connection from outside --peer-allow");
        }
        let (node, routes) = (node.clone(), routes.clone());
        tokio::spawn(async move {
            if let Err(error) = connection(node, routes, socket).await {
                tracing::debug!(peer = %from, "a connection ended: {:?}", error.to_string());
            }
            drop(room);
        });
    })
    .await;
}

async fn connection(node: Arc<Node>, routes: Routes, socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (stall, mut first) = (node.settings().stall, [0]);
    timeout(stall, socket.peek(&mut first)).await??;
    if first[0] != MAGIC[0] {
        return http2::serve(socket, routes, true).await.map_err(io::Error::other);
    }
    // The socket moves to the data threads, so that its events wake them and not this one.
    let (socket, threads) = (socket.into_std()?, node.data_threads().clone());
    let serve = async move {
        let connection = Connection::accepted(TcpStream::from_std(socket)?, stall).await;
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
        let inbound = request.into_inner().scan((), |(), message| ready(message.ok()));
        Ok(Response::new(ReceiverStream::new(self.0.serve_session(inbound)).map(Ok).boxed()))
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

    async fn slots(
        &self,
        request: Request<pb::SlotsRequest>,
    ) -> tonic::Result<Response<pb::SlotsReply>> {
        self.0.serve_slots(request.get_ref()).map(Response::new).map_err(status)
    }
}
