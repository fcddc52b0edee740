//! The `Worker` service: one stream for each rank.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::lifeline::{Claim, PATIENCE, Pools};
use crate::{
    handoff::limits,
    node::{self, AttachError, Attachment, Node, Outbox},
    wire::pb::{self, sidecar_message, worker_message},
};

#[derive(Clone)]
pub(super) struct Service {
    pub node: Arc<Node>,
    pub pools: Arc<Pools>,
}

#[tonic::async_trait]
impl pb::worker_server::Worker for Service {
    type AttachStream = ReceiverStream<tonic::Result<pb::SidecarMessage>>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::WorkerMessage>>,
    ) -> tonic::Result<Response<Self::AttachStream>> {
        let ((outbox, answers), service) = (node::outbox(), self.clone());
        // A task of its own, because this call is dropped if the worker dies, and detaching must not be.
        tokio::spawn(async move {
            if let Err(status) = service.serve(request.into_inner(), &outbox).await {
                tracing::warn!("a worker's stream ends: {:?}", status.message());
                outbox.try_send(Err(status)).ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(answers)))
    }

    type LookupsStream = BoxStream<'static, tonic::Result<pb::Found>>;

    async fn lookups(
        &self,
        request: Request<Streaming<pb::Lookup>>,
    ) -> tonic::Result<Response<Self::LookupsStream>> {
        let node = self.node.clone();
        let lookups = request.into_inner().map_ok(move |lookup| {
            let node = node.clone();
            async move { Ok(node.lookup(lookup).await) }
        });
        Ok(Response::new(lookups.try_buffer_unordered(limits::SEARCHES_PER_RANK).boxed()))
    }
}

impl Service {
    async fn serve(
        &self,
        mut inbound: Streaming<pb::WorkerMessage>,
        outbox: &Outbox,
    ) -> tonic::Result<()> {
        let first = timeout(PATIENCE, inbound.message()).await.unwrap_or(Ok(None))?;
        let Some(worker_message::Message::Attach(request)) = first.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must be Attach"));
        };
        let Claim { brought, gone, unmapped } =
            self.pools.claim(&request.token).ok_or_else(|| {
                Status::not_found(
                    "the token is unknown; share the pool on SOCKET.mem first, and keep it open",
                )
            })?;
        let attachment =
            self.node.attach(request, brought, outbox.clone()).await.map_err(refusal)?;
        let address = self.node.settings().advertise.to_string();
        let identity = attachment.identity().0.to_vec().into();
        let attached = Some(sidecar_message::Message::Attached(pb::Attached { address, identity }));
        outbox.try_send(Ok(pb::SidecarMessage { message: attached })).ok();
        let result = gone.run_until_cancelled(listen(&attachment, inbound)).await;
        attachment.detach().await;
        drop(unmapped);
        result.unwrap_or(Ok(()))
    }
}

async fn listen(
    attachment: &Attachment,
    mut inbound: Streaming<pb::WorkerMessage>,
) -> tonic::Result<()> {
    while let Some(message) = inbound.message().await? {
        attachment
            .handle(message)
            .await
            .map_err(|breach| Status::invalid_argument(breach.to_string()))?;
    }
    Ok(())
}

fn refusal(error: AttachError) -> Status {
    let code = match error {
        AttachError::Invalid(_) => tonic::Code::InvalidArgument,
        AttachError::Taken(_) => tonic::Code::AlreadyExists,
        AttachError::TooMany | AttachError::Device(_) => tonic::Code::ResourceExhausted,
        AttachError::Draining | AttachError::Detaching(_) => tonic::Code::Unavailable,
    };
    Status::new(code, error.to_string())
}
