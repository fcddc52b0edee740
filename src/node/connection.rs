//! What a consumer can do on a control connection, to another sidecar or to its own.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::{
    metrics::METRICS,
    producer::{Caller, ProducerDriver},
};
use crate::{
    handoff::{Device, Failure, Reason},
    session::{Envelope, Reply, Request, SlotTable, ToConsumer, ToProducer},
    wire::{
        self,
        http2::Channel,
        pb::{self, peer_client::PeerClient},
    },
};

#[derive(Clone)]
pub(super) enum Connection {
    /// Messages to this sidecar itself are neither encoded nor sent.
    Own(Arc<ProducerDriver>),
    Remote(PeerClient<Channel>),
}

/// Why a call, or a stream, gave no answer.
#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
    /// The peer speaks another version.
    #[error("{0}")]
    Refused(Failure),
    /// The connection has broken, or has damaged a message.
    #[error("{0}")]
    Broken(String),
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        let message = wire::clip(status.message(), 256);
        if status.code() == Code::DataLoss {
            METRICS.damaged();
        }
        match status.code() {
            Code::FailedPrecondition => Self::Refused(Reason::Incompatible.because(message)),
            _ => Self::Broken(message.into()),
        }
    }
}

impl Connection {
    pub async fn ping(self) -> Result<(), CallError> {
        if let Self::Remote(mut client) = self {
            client.hello(pb::HelloRequest::default()).await?;
        }
        Ok(())
    }

    pub async fn call(self, request: Request) -> Result<Reply, CallError> {
        match (self, request) {
            (Self::Own(producer), Request::Match(query)) => {
                Ok(Reply::Matched(producer.query(query).await))
            }
            (Self::Own(producer), request) => Ok(producer.request(request)),
            (Self::Remote(mut client), Request::Match(query)) => {
                let reply = client.r#match(pb::MatchRequest::from(&query)).await?.into_inner();
                Ok(Reply::Matched(wire::matched(reply, &query)))
            }
            (Self::Remote(mut client), Request::HandOn(bequest)) => {
                let reply = client.hand_on(pb::Bequest::from(&*bequest)).await?;
                Ok(Reply::Taken(reply.into_inner().into()))
            }
            (Self::Remote(mut client), Request::Settle(settlement)) => {
                let reply = client.settle(pb::Settlement::from(&*settlement)).await?;
                Ok(Reply::Taken(reply.into_inner().into()))
            }
            (Self::Remote(mut client), Request::Describe(engine)) => {
                let reply = client.hello(pb::HelloRequest { engine_id: engine.as_str().into() });
                let greeting = wire::greeting(&reply.await?.into_inner());
                Ok(greeting.map_or(Reply::Nothing, |greeting| Reply::Described(greeting.roster)))
            }
            (Self::Remote(mut client), Request::Renew(key)) => {
                let reply = client.renew(pb::RenewRequest { ticket: Some((&key).into()) }).await?;
                let ttl = Duration::from_millis(reply.into_inner().ttl_ms);
                Ok(if ttl.is_zero() { Reply::Nothing } else { Reply::Renewed(ttl) })
            }
            (Self::Remote(mut client), Request::Release { key, release, session }) => {
                client.release(pb::ReleaseRequest::new(&key, &release, session)).await?;
                Ok(Reply::Nothing)
            }
        }
    }

    /// Asks how to reach the slots that serve one of the producer's devices.
    pub async fn slots(
        connection: Option<Self>,
        device: Device,
        mapped: bool,
    ) -> Result<SlotTable, Failure> {
        let lost = |why: &str| Reason::PeerLost.because(format!("cannot ask for its slots: {why}"));
        let Some(Self::Remote(mut client)) = connection else {
            return Err(lost("there is no connection"));
        };
        let request =
            pb::SlotsRequest { version: wire::PEER_VERSION, device: device.to_string(), mapped };
        let reply = client.slots(request).await.map_err(|status| match status.code() {
            Code::ResourceExhausted => {
                let why = wire::clip(status.message(), 512);
                Reason::Overloaded.because(format!("the producer takes no new peer: {why}"))
            }
            _ => lost(&CallError::from(status).to_string()),
        });
        wire::slots(reply?.into_inner())
    }

    /// Has the producer connect to an inbox. If that fails, the first push tries again.
    pub async fn introduce(self, device: Device, inbox: SlotTable) {
        if let Self::Remote(mut client) = self {
            let (device, inbox) = (device.to_string(), Some((&inbox).into()));
            let request = pb::IntroduceRequest { version: wire::PEER_VERSION, device, inbox };
            client.introduce(request).await.ok();
        }
    }

    /// Opens a stream of a session.
    pub async fn stream(
        self,
        outbound: mpsc::Receiver<Envelope<ToProducer>>,
    ) -> Result<BoxStream<'static, Result<Envelope<ToConsumer>, CallError>>, CallError> {
        let outbound = ReceiverStream::new(outbound);
        let mut client = match self {
            Self::Remote(client) => client,
            Self::Own(producer) => {
                let inbound = producer.serve(outbound.map(Ok), Caller::default());
                return Ok(ReceiverStream::new(inbound).map(Ok).boxed());
            }
        };
        let inbound = client.session(outbound.map(pb::ConsumerMessage::from)).await?.into_inner();
        Ok(inbound.map(|message| Ok(message?.into())).boxed())
    }
}
