//! The sidecar's doors: the workers' socket, their lifelines, the peers' port, and the metrics port.

mod admin;
mod events;
mod health;
pub mod http;
mod lifeline;
mod peer;
mod sockets;
mod worker;

use std::{io, sync::Arc, time::Duration};

pub use sockets::{Access, Sockets};
use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tonic::service::Routes;

use crate::{
    handoff::{Failure, Reason, limits},
    node::Node,
    wire::{
        http2,
        pb::{
            admin_server::{self, AdminServer},
            events_server::{self, EventsServer},
            worker_server::{self, WorkerServer},
        },
    },
};

/// On each door.
const MAX_CONNECTIONS: usize = 16_384;

/// Serves for ever.
pub async fn serve(node: Arc<Node>, sockets: &Sockets, peers: TcpListener) {
    let shared = Arc::new(lifeline::Shared::default());
    let worker = WorkerServer::new(worker::Service { node: node.clone(), shared: shared.clone() });
    let routes = Routes::new(worker.max_decoding_message_size(limits::MESSAGE_BYTES))
        .add_service(AdminServer::new(admin::Service(node.clone())))
        .add_service(EventsServer::new(events::Service(node.clone())));
    let services =
        &[worker_server::SERVICE_NAME, admin_server::SERVICE_NAME, events_server::SERVICE_NAME];
    let routes = health::describe(routes, &node, services);
    let workers = accept_all(
        async || sockets.grpc.accept().await,
        |(socket, _), room| {
            let routes = routes.clone();
            tokio::spawn(async move {
                http2::serve(socket, routes, false, Default::default()).await.ok();
                drop(room);
            });
        },
    );
    let lifelines = accept_all(
        async || sockets.accept_lifeline().await,
        |lifeline, room| {
            let shared = shared.clone();
            tokio::spawn(async move {
                shared.serve(lifeline).await;
                drop(room);
            });
        },
    );
    tokio::join!(workers, lifelines, peer::serve(node.clone(), peers), node.run());
}

/// Accepts connections for ever, each with a permit to hold while it is open.
async fn accept_all<T>(
    accept: impl AsyncFn() -> io::Result<T>,
    serve: impl Fn(T, OwnedSemaphorePermit),
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        match (accept().await, room.clone().try_acquire_owned()) {
            (Ok(connection), Ok(room)) => serve(connection, room),
            (Ok(_), Err(_)) => tracing::warn!("refused a connection: {MAX_CONNECTIONS} are open"),
            (Err(error), _) => {
                tracing::warn!("cannot accept a connection: {error}");
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn status(failure: Failure) -> tonic::Status {
    let code = match failure.reason {
        Reason::BadTicket | Reason::InvalidRequest => tonic::Code::InvalidArgument,
        Reason::PeerNotAllowed => tonic::Code::PermissionDenied,
        Reason::Incompatible => tonic::Code::FailedPrecondition,
        Reason::Overloaded => tonic::Code::ResourceExhausted,
        _ => tonic::Code::Unavailable,
    };
    tonic::Status::new(code, failure.to_string())
}
