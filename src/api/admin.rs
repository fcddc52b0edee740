//! The `Admin` service. It is served on the Unix socket only.

use std::{sync::Arc, time::Duration};

use tonic::{Request, Response};

use super::doors::status;
use crate::{
    node::Node,
    wire::{self, pb},
};

pub(super) struct Service(pub Arc<Node>);

#[tonic::async_trait]
impl pb::admin_server::Admin for Service {
    async fn ping(&self, _: Request<pb::Empty>) -> tonic::Result<Response<pb::Empty>> {
        Ok(Response::new(pb::Empty {}))
    }

    async fn status(&self, _: Request<pb::Empty>) -> tonic::Result<Response<pb::SidecarStatus>> {
        Ok(Response::new(self.0.status()))
    }

    async fn ranks(&self, _: Request<pb::Empty>) -> tonic::Result<Response<pb::RankList>> {
        Ok(Response::new(self.0.describe_ranks()))
    }

    async fn release(&self, request: Request<pb::Release>) -> tonic::Result<Response<pb::Empty>> {
        let (ticket, digest) = wire::ticket_release(request.get_ref()).map_err(status)?;
        self.0.release(&ticket, digest).await.map_err(status)?;
        Ok(Response::new(pb::Empty {}))
    }

    async fn clear_cache(&self, _: Request<pb::Empty>) -> tonic::Result<Response<pb::Cleared>> {
        Ok(Response::new(self.0.clear_cache()))
    }

    async fn drain(
        &self,
        request: Request<pb::DrainRequest>,
    ) -> tonic::Result<Response<pb::DrainReply>> {
        let grace = Duration::from_millis(request.get_ref().grace_ms.into());
        Ok(Response::new(pb::DrainReply { left: self.0.drain(grace).await as u32 }))
    }
}
