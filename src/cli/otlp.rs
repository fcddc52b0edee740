//! Exports the `lease`, `load` and `serve` spans as OTLP over HTTP, in its JSON encoding.
//!
//! Both sidecars work a handoff's trace id out from its ticket, so no context travels between them.
//! A slow or absent collector costs spans, never time: the queue is bounded, and nothing waits on it.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use anyhow::ensure;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Uri, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::{net::TcpStream, sync::mpsc, time::timeout};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

const QUEUED_SPANS: usize = 4096;
const BATCH_SPANS: usize = 512;
/// Short enough that the last spans of a drain leave before the process does.
const BETWEEN_BATCHES: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Endpoint {
    address: String,
    path: String,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let wrong = "write http://HOST:PORT; for TLS, run a collector beside the sidecar";
        let url = text.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("http"));
        let url = url.ok_or(wrong)?;
        let base = url.path().trim_end_matches('/').trim_end_matches("/v1/traces");
        Ok(Self {
            address: format!("{}:{}", url.host().ok_or(wrong)?, url.port_u16().unwrap_or(80)),
            path: format!("{base}/v1/traces"),
        })
    }
}

/// A span's fields, with those of its events.
#[derive(Default)]
struct Fields(BTreeMap<&'static str, Value>);

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.insert(field.name(), format!("{value:?}").into());
    }
}

struct Span {
    name: &'static str,
    start: SystemTime,
    end: SystemTime,
    fields: Fields,
    failed: bool,
}

impl Span {
    fn encode(mut self) -> Value {
        let fields = &mut self.fields.0;
        let random = || format!("{:016x}", rand::random::<u64>());
        let trace = fields.remove("trace_id").unwrap_or_else(|| (random() + &random()).into());
        // The producer knows these three too, so it can name the load that it serves.
        let load = json!([trace, fields.get("request_id"), fields.get("rank")]).to_string();
        let load: String = Sha256::digest(load)[..8].iter().map(|b| format!("{b:02x}")).collect();
        let (kind, id, parent) = match self.name {
            "load" => (3, load, String::new()),
            "serve" => (2, random(), load),
            _ => (1, random(), String::new()),
        };
        let message = fields.remove("message").filter(|_| self.failed);
        let nanos = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
        };
        json!({
            "traceId": trace, "spanId": id, "parentSpanId": parent, "name": self.name, "kind": kind,
            "startTimeUnixNano": nanos(self.start), "endTimeUnixNano": nanos(self.end),
            "attributes": fields.iter().map(|(key, value)| attribute(key, value)).collect::<Value>(),
            "status": message.map_or(json!({}), |message| json!({"code": 2, "message": message})),
        })
    }
}

fn attribute(key: &str, value: &Value) -> Value {
    match value {
        Value::Number(number) => json!({"key": key, "value": {"intValue": number.to_string()}}),
        text => json!({"key": key, "value": {"stringValue": text}}),
    }
}

/// The layer that queues spans as they end.
pub struct Spans(mpsc::Sender<Span>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let (now, mut fields) = (SystemTime::now(), Fields::default());
        attributes.record(&mut fields);
        let ours = Span { name: span.name(), start: now, end: now, fields, failed: false };
        span.extensions_mut().insert(ours);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(ours) = span.extensions_mut().get_mut::<Span>()
        {
            values.record(&mut ours.fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if let Some(span) = context.event_span(event)
            && let Some(ours) = span.extensions_mut().get_mut::<Span>()
        {
            event.record(&mut ours.fields);
            ours.failed = *event.metadata().level() <= Level::WARN
                || event.fields().any(|field| field.name() == "reason");
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(ours) = context.span(&id).and_then(|span| span.extensions_mut().remove()) {
            self.0.try_send(Span { end: SystemTime::now(), ..ours }).ok();
        }
    }
}

pub struct Exporter {
    endpoint: Endpoint,
    queue: mpsc::Receiver<Span>,
    connection: Option<http1::SendRequest<String>>,
}

pub fn pipeline(endpoint: Endpoint) -> (Spans, Exporter) {
    let (sender, queue) = mpsc::channel(QUEUED_SPANS);
    (Spans(sender), Exporter { endpoint, queue, connection: None })
}

impl Exporter {
    /// Exports for ever. `instance` tells this sidecar from others.
    pub async fn run(mut self, instance: String) {
        let resource = [
            attribute("service.name", &"kvferry".into()),
            attribute("service.version", &env!("CARGO_PKG_VERSION").into()),
            attribute("service.instance.id", &instance.into()),
        ];
        let (mut batch, mut was_failing) = (Vec::new(), false);
        while self.queue.recv_many(&mut batch, BATCH_SPANS).await > 0 {
            let spans: Value = batch.drain(..).map(Span::encode).collect();
            let body = json!({"resourceSpans": [{
                "resource": {"attributes": resource},
                "scopeSpans": [{"scope": {"name": "kvferry"}, "spans": spans}],
            }]});
            let sent = timeout(PATIENCE, self.post(body.to_string())).await;
            let sent = sent.unwrap_or_else(|late| Err(late.into()));
            if let (Err(error), false) = (&sent, was_failing) {
                tracing::warn!("spans are dropped until --otlp-endpoint takes them: {error:#}");
            }
            was_failing = sent.is_err();
            if self.queue.len() < BATCH_SPANS {
                tokio::time::sleep(BETWEEN_BATCHES).await;
            }
        }
    }

    async fn post(&mut self, body: String) -> anyhow::Result<()> {
        let Endpoint { address, path } = &self.endpoint;
        let mut connection = match self.connection.take().filter(|kept| !kept.is_closed()) {
            Some(kept) => kept,
            None => {
                let socket = TokioIo::new(TcpStream::connect(address).await?);
                let (sender, connection) = http1::handshake(socket).await?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = Request::post(path).header(header::HOST, address);
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
        connection.ready().await?;
        let (head, body) = connection.send_request(request).await?.into_parts();
        ensure!(head.status.is_success(), "it answered {}", head.status);
        if Limited::new(body, 64 << 10).collect().await.is_ok() {
            self.connection = Some(connection);
        }
        Ok(())
    }
}
