//! `kvferry release`.

use std::{fs::File, io::Read, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use serde_json::Value;

use super::output;
use crate::{client, handoff::limits, wire::pb};

/// Well above the stall timeout, within which the sidecar names a peer that is silent.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket of any sidecar that can reach the producer's
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: PathBuf,
    /// The ticket, or prefill's whole reply: a JSON file, - for standard input, or the JSON itself
    #[arg(default_value = "-")]
    ticket: String,
    /// The prompt's digest, which a ticket derived from a request id needs
    #[arg(long, value_name = "HEX", value_parser = digest)]
    digest: Option<Bytes>,
}

fn digest(text: &str) -> Result<Bytes, &'static str> {
    let byte = |at: usize| u8::from_str_radix(text.get(2 * at..2 * at + 2)?, 16).ok();
    let bytes = (0..32).map(byte).collect::<Option<Bytes>>();
    bytes.filter(|_| text.len() == 64).ok_or("write 64 hexadecimal digits")
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let source: Box<dyn Read> = match args.ticket.trim_start() {
        "-" => Box::new(std::io::stdin()),
        json if json.starts_with('{') => Box::new(json.as_bytes()),
        path => Box::new(File::open(path).with_context(|| format!("cannot open {path:?}"))?),
    };
    let mut bytes = Vec::new();
    source.take(limits::MESSAGE_BYTES as u64).read_to_end(&mut bytes)?;
    let given: Value = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .context("the ticket is not JSON; give prefill's kv_transfer_params, as UTF-8")?;
    let ticket = given.get("kv_transfer_params").unwrap_or(&given).to_string().into();
    let release = pb::Release { ticket, digest: args.digest.unwrap_or_default() };
    client::patiently(&args.socket, PATIENCE, async {
        let released = client::admin(&args.socket).await?.release(release).await;
        released.map_err(|status| anyhow!("{}", status.message()))
    })
    .await?;
    output::print("every sidecar that the ticket names has been told to release it\n")?;
    Ok(ExitCode::SUCCESS)
}
