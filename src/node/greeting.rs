//! Making a control connection to another sidecar, and asking who answers on it.

use std::fmt::Display;

use futures_util::future::BoxFuture;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    handoff::{Address, EngineId, Reason, limits},
    session::{Greeting, consumer::DialError},
    transport::{Dialler, go_first},
    wire::{
        self,
        http2::Channel,
        pb::{self, peer_client::PeerClient},
    },
};

/// A connection on which a sidecar has answered. Dropping it closes the socket.
pub(super) struct Greeted {
    pub client: PeerClient<Channel>,
    pub hello: pb::HelloReply,
    pub greeting: Greeting,
    /// It must be polled for the connection to work, and resolves when that has ended.
    pub ended: BoxFuture<'static, hyper::Result<()>>,
    pub _open: DropGuard,
}

/// `reached` is called once there is a TCP connection. The greeting describes `engine`.
pub(super) async fn connect(
    dialler: &Dialler,
    address: &Address,
    engine: Option<&EngineId>,
    reached: impl FnOnce(),
) -> Result<Greeted, DialError> {
    let not_answering = |why: &dyn Display| {
        DialError::Closed(Reason::PeerUnreachable.because(format!(
            "{address} did not answer as a sidecar ({}); check that it is one, that its \
             --peer-allow covers this one, and that the two agree on TLS",
            wire::clip(&why.to_string(), 256)
        )))
    };
    let socket = dialler.dial(address).await?;
    go_first(&socket);
    reached();
    let link = dialler.secure(socket, address).await?;
    let closed = CancellationToken::new();
    let open = closed.clone().drop_guard();
    let (channel, mut ended) = Channel::until(link, closed).await.map_err(|e| not_answering(&e))?;
    let mut client = PeerClient::with_origin(channel, Channel::origin())
        .max_decoding_message_size(limits::MESSAGE_BYTES);
    let engine_id = engine.map(|engine| engine.as_str().into()).unwrap_or_default();
    let hello = tokio::select! {
        reply = client.hello(pb::HelloRequest { engine_id }) => reply,
        _ = &mut ended => return Err(not_answering(&"it closed the connection")),
    };
    let hello = hello.map_err(|status| not_answering(&status.message()))?.into_inner();
    let greeting = wire::greeting(&hello).map_err(DialError::Forbidden)?;
    Ok(Greeted { client, hello, greeting, ended, _open: open })
}

/// Asks who answers at an address, and hangs up.
pub(super) async fn ask(dialler: &Dialler, address: &Address) -> Result<Greeting, DialError> {
    Ok(connect(dialler, address, None, || ()).await?.greeting)
}
