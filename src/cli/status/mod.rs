//! `kvferry status`.

mod cache;
mod page;
mod text;

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{anyhow, ensure};
use futures_util::future::join_all;
use serde_json::{Value, json};

use self::text::{Earlier, describe};
use super::{output, sockets};
use crate::{client, values, wire::pb::SidecarStatus};

const NONE_FOUND: &str = "this user runs no sidecar here; start one, or give --socket";

#[derive(clap::Args)]
pub struct Args {
    /// The sidecar's Unix socket [default: each of this user's sidecars]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON: an object, or without a socket a list of them
    #[arg(long)]
    json: bool,
    /// Print it again at this interval, with each path's speed, until interrupted; with --json, a line each time
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "1s", value_parser = values::duration)]
    watch: Option<Duration>,
}

/// By socket, each sidecar's status or why it has given none.
type Frame = BTreeMap<PathBuf, Result<SidecarStatus, String>>;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(interval) = args.watch {
        return watch(&args, interval).await;
    }
    let frame = read(&args).await;
    ensure!(!frame.is_empty(), NONE_FOUND);
    if let Some(Err(why)) = args.socket.as_ref().and_then(|socket| frame.get(socket)) {
        return Err(anyhow!("{why}"));
    }
    output::print(match args.json {
        true => format!("{:#}\n", as_json(&args, &frame)),
        false => as_text(&args, &frame, None),
    })?;
    let is_ready = frame.values().all(|status| status.as_ref().is_ok_and(|status| status.ready));
    Ok(if is_ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Outlasts restarts of the sidecars, and ends when its reader does.
async fn watch(args: &Args, interval: Duration) -> anyhow::Result<ExitCode> {
    let clear_screen = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    let mut earlier = None;
    loop {
        let frame = read(args).await;
        let text = match args.json {
            true => as_json(args, &frame).to_string(),
            false if frame.is_empty() => format!("{clear_screen}{NONE_FOUND}"),
            false => format!("{clear_screen}{}", as_text(args, &frame, earlier.as_ref())),
        };
        if writeln!(io::stdout(), "{text}").is_err() {
            return Ok(ExitCode::SUCCESS);
        }
        earlier = Some((frame, Instant::now()));
        tokio::time::sleep(interval).await;
    }
}

async fn read(args: &Args) -> Frame {
    let ask = async |socket: PathBuf| {
        let status = client::status(&socket).await.map_err(|error| format!("{error:#}"));
        (socket, status)
    };
    let sockets = sockets::given_or_found(args.socket.as_deref());
    join_all(sockets.into_iter().map(ask)).await.into_iter().collect()
}

fn as_json(args: &Args, frame: &Frame) -> Value {
    let mut each = frame.iter().map(|(socket, status)| {
        let mut object = match status {
            Ok(status) => json!(status),
            Err(why) => json!({"ready": false, "error": why}),
        };
        if args.socket.is_none() {
            object["socket"] = socket.to_string_lossy().into();
        }
        object
    });
    if args.socket.is_some() { each.next().unwrap_or_default() } else { each.collect() }
}

fn as_text(args: &Args, frame: &Frame, earlier: Option<&(Frame, Instant)>) -> String {
    let each = frame.iter().map(|(socket, status)| {
        let earlier = earlier.and_then(|(frame, when)| {
            Some(Earlier { status: frame.get(socket)?.as_ref().ok()?, ago: when.elapsed() })
        });
        let body = match status {
            Ok(status) => describe(status, earlier),
            Err(why) => format!("{why}\n"),
        };
        if args.socket.is_some() { body } else { format!("socket {socket:?}\n{body}") }
    });
    each.collect::<Vec<_>>().join("\n")
}
