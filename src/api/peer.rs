//! The peers' port: the `Peer` service and data connections, for allowed peers only.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use futures_util::{StreamExt, future::ready, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Extensions, Request, Response, Streaming, service::Routes};

use super::{
    doors::{accept_all, status},
    health,
};
use crate::{
    handoff::{EngineId, Failure, Reason},
    node::{Caller, METRICS, Node, Refusal},
    session::{self, Reply, TransferError},
    transport::{descriptors, go_first, keep_alive, tls},
    wire::{
        self, Unreadable, http2, pb,
        pb::peer_server::{self, PeerServer},
    },
};

/// The largest messages that a consumer sends have a share, or a chain of up to 1 MiB.
const MAX_MESSAGE_BYTES: usize = 2 << 20;

pub(super) async fn serve(node: Arc<Node>, listener: TcpListener) {
    let service =
        PeerServer::new(Service(node.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = health::describe(Routes::new(service), &node, &[peer_server::SERVICE_NAME]);
    let accept = async || {
        descriptors::wait_for_room().await;
        listener.accept().await
    };
    accept_all(accept, |(socket, from), room| {
        if !node.settings().dialler.allow.allows(from.ip()) {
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
    let dialler = &node.settings().dialler;
    keep_alive(&socket, dialler.stall)?;
    let mut first = [0];
    if timeout(dialler.stall, socket.peek(&mut first)).await?? == 0 {
        return Ok(());
    }
    if let Some(server) = node.stream_server(first[0]) {
        return node.serve_data(server, socket).await.map_err(|error| match error {
            TransferError::Fatal(failure) => io::Error::other(failure),
            other => io::Error::other(other),
        });
    }
    let why = match (first[0] == tls::HANDSHAKE, dialler.tls.is_some()) {
        (true, false) => "it uses TLS, and this sidecar has no --tls-cert",
        (false, true) => "it does not use TLS, and this sidecar has --tls-cert",
        _ => {
            go_first(&socket);
            let mut extensions = Extensions::new();
            extensions
                .insert(Caller { address: Some(socket.peer_addr()?.ip()), ..Caller::default() });
            let link = tls::accept(dialler.tls.as_deref(), socket, dialler.stall).await;
            let served = http2::serve(link.map_err(io::Error::other)?, routes, true, extensions);
            return served.await.map_err(io::Error::other);
        }
    };
    Err(io::Error::other(Reason::PeerNotAllowed.because(why)))
}

struct Service(Arc<Node>);

#[tonic::async_trait]
impl pb::peer_server::Peer for Service {
    type SessionStream = BoxStream<'static, tonic::Result<pb::ProducerMessage>>;

    async fn session(
        &self,
        request: Request<Streaming<pb::ConsumerMessage>>,
    ) -> tonic::Result<Response<Self::SessionStream>> {
        let caller = request.extensions().get().cloned().unwrap_or_default();
        let inbound = request.into_inner().scan((), |(), message| {
            ready(match message {
                Ok(message) => Some(message.try_into().map_err(Unreadable::Malformed)),
                Err(status) => {
                    (status.code() == Code::DataLoss).then_some(Err(Unreadable::Damaged))
                }
            })
        });
        let outbound = ReceiverStream::new(self.0.serve_session(inbound, caller));
        Ok(Response::new(outbound.map(|envelope| Ok(envelope.into())).boxed()))
    }

    async fn renew(
        &self,
        request: Request<pb::RenewRequest>,
    ) -> tonic::Result<Response<pb::RenewReply>> {
        let key = request.into_inner().ticket.try_into().map_err(status)?;
        let ttl_ms = match self.0.serve_request(session::Request::Renew(key)) {
            Reply::Renewed(ttl) => (ttl.as_millis() as u64).max(1),
            _ => 0,
        };
        Ok(Response::new(pb::RenewReply { ttl_ms }))
    }

    async fn release(
        &self,
        request: Request<pb::ReleaseRequest>,
    ) -> tonic::Result<Response<pb::ReleaseReply>> {
        self.0.serve_request(wire::release(request.into_inner()).map_err(status)?);
        Ok(Response::new(pb::ReleaseReply {}))
    }

    async fn hello(
        &self,
        request: Request<pb::HelloRequest>,
    ) -> tonic::Result<Response<pb::HelloReply>> {
        let engine = EngineId::new(&request.into_inner().engine_id).ok();
        Ok(Response::new(self.0.serve_hello(engine)))
    }

    async fn ranks(&self, _: Request<pb::Empty>) -> tonic::Result<Response<pb::RankList>> {
        Ok(Response::new(self.0.describe_ranks()))
    }

    async fn introduce(
        &self,
        request: Request<pb::IntroduceRequest>,
    ) -> tonic::Result<Response<pb::IntroduceReply>> {
        let caller: Caller = request.extensions().get().cloned().unwrap_or_default();
        let pb::IntroduceRequest { version, device, inbox } = request.into_inner();
        wire::check_version(version).map_err(status)?;
        let inbox = wire::slots(inbox.unwrap_or_default()).map_err(status)?;
        if let Ok(device) = device.parse() {
            self.0.serve_introduction(&device, &inbox, &caller).await;
        }
        Ok(Response::new(pb::IntroduceReply {}))
    }

    async fn r#match(
        &self,
        request: Request<pb::MatchRequest>,
    ) -> tonic::Result<Response<pb::MatchReply>> {
        let query = wire::query(request.into_inner()).map_err(status)?;
        Ok(Response::new(self.0.serve_query(query).await.into()))
    }

    async fn hand_on(&self, request: Request<pb::Bequest>) -> tonic::Result<Response<pb::Taken>> {
        let bequest = wire::bequest(request.into_inner()).map_err(status)?;
        Ok(Response::new(self.0.serve_bequest(bequest).await.into()))
    }

    async fn settle(&self, request: Request<pb::Settlement>) -> tonic::Result<Response<pb::Taken>> {
        let settlement = wire::settlement(request.into_inner()).map_err(status)?;
        Ok(Response::new(self.0.serve_settlement(settlement).await.into()))
    }

    async fn slots(
        &self,
        request: Request<pb::SlotsRequest>,
    ) -> tonic::Result<Response<pb::SlotsReply>> {
        let pb::SlotsRequest { version, device, mapped } = request.into_inner();
        wire::check_version(version).map_err(status)?;
        let unknown = |_| Reason::TransportError.because("that is not the name of a device");
        let slots =
            device.parse().map_err(unknown).and_then(|device| self.0.serve_slots(&device, mapped));
        // The consumer words its own failure, from the code and the bare message.
        let slots = slots.map_err(|failure| match failure.reason {
            Reason::Overloaded => tonic::Status::resource_exhausted(failure.message),
            _ => status(failure),
        });
        Ok(Response::new((&slots?).into()))
    }
}
