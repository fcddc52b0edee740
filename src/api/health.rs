//! gRPC health and reflection, which both gRPC doors have.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, server::NamedService, service::Routes};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};
use tonic_reflection::server::Builder;

use crate::node::Node;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
const WATCH_PERIOD: Duration = Duration::from_millis(50);

/// Adds health and reflection to a door. Both know only the `services` that it has.
pub(super) fn describe(routes: Routes, node: &Arc<Node>, services: &'static [&str]) -> Routes {
    let reflection = || {
        let builder = Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(HealthServer::<Service>::NAME);
        services.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    let valid = "the descriptors were compiled with this program";
    routes
        .add_service(HealthServer::new(Service { node: node.clone(), services }))
        .add_service(reflection().build_v1().expect(valid))
        .add_service(reflection().build_v1alpha().expect(valid))
        .prepare()
}

#[derive(Clone)]
struct Service {
    node: Arc<Node>,
    services: &'static [&'static str],
}

impl Service {
    fn status(&self, service: &str) -> ServingStatus {
        let needs_ready = match service {
            "liveness" => false,
            "" | "readiness" => true,
            name if self.services.contains(&name) => true,
            _ => return ServingStatus::ServiceUnknown,
        };
        match self.node.wedged().is_none() && (self.node.is_ready() || !needs_ready) {
            true => ServingStatus::Serving,
            false => ServingStatus::NotServing,
        }
    }
}

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, tonic::Result<HealthCheckResponse>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> tonic::Result<Response<HealthCheckResponse>> {
        match self.status(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found(
                "ask for \"\", \"liveness\" or a service that is listed here",
            )),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> tonic::Result<Response<Self::WatchStream>> {
        let start = (self.clone(), request.into_inner().service, None);
        let changes = stream::unfold(start, |(health, name, told)| async move {
            loop {
                let status = health.status(&name);
                if told != Some(status) {
                    let change = Ok(HealthCheckResponse { status: status.into() });
                    return Some((change, (health, name, Some(status))));
                }
                tokio::time::sleep(WATCH_PERIOD).await;
            }
        });
        Ok(Response::new(changes.boxed()))
    }
}
