//! Logs on standard error, as text or JSON, and the spans' way to OpenTelemetry.
//!
//! Text from workers, peers and tickets is logged as a string field or with `{:?}`, so both formats
//! quote and escape it.

use std::io::{IsTerminal, stderr};

use tracing::Level;
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{LevelFilter, Targets},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use super::otlp;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    /// One object a line
    Json,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Logs and traces")]
pub struct Args {
    /// A level, and levels by module, as in info,kvferry=debug; debug logs every load
    #[arg(long, env = "KVFERRY_LOG", default_value = "info", value_name = "FILTER", value_parser = filter)]
    log: String,
    /// How log lines are written
    #[arg(long, env = "KVFERRY_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
    /// An OpenTelemetry collector's OTLP/HTTP address, such as http://127.0.0.1:4318
    #[arg(long, env = "KVFERRY_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<otlp::Endpoint>,
}

fn filter(text: &str) -> Result<String, String> {
    // Any other word would be taken for a module's name, and silence everything else.
    let is_known = |part: &str| {
        part.contains(['=', ':']) || part == "kvferry" || part.parse::<LevelFilter>().is_ok()
    };
    let text = text.replace(' ', "");
    (text.split(',').all(is_known) && EnvFilter::try_new(&text).is_ok())
        .then_some(text)
        .ok_or_else(|| "write error, warn, info, debug or trace, or MODULE=LEVEL".into())
}

/// Starts no thread. The exporter, if there is one, must be run somewhere.
pub fn start(args: &Args) -> Option<otlp::Exporter> {
    let lines = fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
    let lines = match args.log_format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let (spans, exporter) = args.otlp_endpoint.clone().map(otlp::pipeline).unzip();
    let ours = Targets::new().with_target("kvferry", Level::DEBUG);
    tracing_subscriber::registry()
        .with(lines.with_filter(EnvFilter::new(&args.log)))
        .with(spans.map(|spans| spans.with_filter(ours)))
        .init();
    exporter
}
