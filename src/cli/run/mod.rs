//! `kvferry run`: a sidecar and an engine under one process.
//!
//! They stay separate processes, so that the engine outlives a crash of its sidecar.

mod children;
pub mod keeper;
mod launch;
mod liveness;

use std::{
    ffi::OsString,
    path::Path,
    pin::pin,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::bail;
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{Fuse, FusedFuture},
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::UnixStream,
    time::{sleep, timeout},
};

use self::{children::Children, launch::Launch};
use super::{drain, logging, serve};
use crate::client;

/// These are settled here before a sidecar gets them.
pub const OWN_SETTINGS: [&str; 2] = ["socket", "listen"];
const POLL: Duration = Duration::from_millis(10);
/// The pause before a restart doubles from the first to the second while sidecars keep dying.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));
/// How long the sidecar has to exit once its engine has.
const LAST_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(skip)]
#[command(
    mut_arg("socket", |arg| arg.required(false).help(
        "The Unix socket, which the engine finds in KVFERRY_SOCKET [default: in a private folder]"
    )),
    mut_arg("listen", |arg| arg.required(false).default_value("127.0.0.1:0")),
)]
pub struct Args {
    /// The engine and its arguments
    #[arg(last = true, required_unless_present = "print_config")]
    command: Vec<OsString>,
    #[command(flatten)]
    serve: serve::Args,
}

/// `flags` has the sidecar's settings other than [`OWN_SETTINGS`].
pub async fn run(args: Args, flags: Vec<OsString>) -> anyhow::Result<ExitCode> {
    logging::start(&args.serve.logging, None)?;
    let launch = Launch::new(&args.serve, flags)?;
    let signals = children::signals()?;
    let mut supervisor = Supervisor { launch, signals, children: Children::adopt_orphans()? };
    let status = supervisor.run(&args).await;
    supervisor.children.end_all(LAST_GRACE).await;
    logging::flush();
    Ok(status?.into())
}

struct Supervisor<S> {
    launch: Launch,
    signals: S,
    children: Children,
}

impl<S: Stream<Item = Signal> + Unpin> Supervisor<S> {
    /// Returns the status to exit with.
    async fn run(&mut self, args: &Args) -> anyhow::Result<u8> {
        let sidecar = self.launch.sidecar()?;
        let socket = self.launch.socket.clone();
        let mut ready = pin!(until_ready(&socket, sidecar));
        loop {
            tokio::select! {
                () = &mut ready => break,
                (pid, status) = self.children.next_exit() => if pid == sidecar {
                    bail!("the sidecar exited with status {status}, so the engine was not started");
                },
                Some(signal) = self.signals.next() => {
                    return Ok(children::status_after(signal.as_raw()));
                }
            }
        }
        let engine = self.launch.engine(&args.command)?;
        Ok(self.follow(engine, sidecar, &args.serve).await)
    }

    /// Keeps a sidecar running and passes signals on, until the engine exits.
    async fn follow(&mut self, engine: Pid, sidecar: Pid, settings: &serve::Args) -> u8 {
        let Self { launch, signals, children } = self;
        let (mut sidecar, mut started, mut pause) = (Some(sidecar), Instant::now(), PAUSES.0);
        let mut restart = pin!(Fuse::terminated());
        let mut draining = pin!(Fuse::terminated());
        let probe =
            || liveness::until_frozen(&launch.socket, settings.peering.stall_timeout).fuse();
        let mut frozen = pin!(probe());
        let mut is_stopping = false;
        let tell_engine = |signal| kill_process(engine, signal).unwrap_or_default();
        loop {
            tokio::select! {
                (pid, status) = children.next_exit() => {
                    if pid == engine {
                        return status;
                    }
                    if sidecar.take_if(|sidecar| *sidecar == pid).is_some() && !is_stopping {
                        let has_lasted = started.elapsed() > 2 * PAUSES.1;
                        pause = if has_lasted { PAUSES.0 } else { PAUSES.1.min(2 * pause) };
                        tracing::warn!(status, "the sidecar has exited; starting another in {pause:?}");
                        restart.set(sleep(pause).fuse());
                    }
                }
                () = &mut restart, if !is_stopping => {
                    started = Instant::now();
                    frozen.set(probe());
                    sidecar = launch.sidecar().inspect_err(|error| {
                        tracing::warn!("{error:#}; trying again in {:?}", PAUSES.1);
                        restart.set(sleep(PAUSES.1).fuse());
                    }).ok();
                }
                () = &mut frozen => if let Some(sidecar) = sidecar {
                    tracing::error!("the sidecar is frozen or wedged; killing it");
                    kill_process(sidecar, Signal::KILL).ok();
                },
                () = &mut draining => tell_engine(Signal::TERM),
                Some(signal) = signals.next() => match signal {
                    Signal::TERM if !is_stopping => {
                        is_stopping = true;
                        draining.set(drain(&launch.socket, settings.drain_timeout).fuse());
                    }
                    // `timeout`, for one, signals both a process and its group.
                    Signal::TERM if !draining.is_terminated() => {}
                    Signal::INT | Signal::QUIT if launch.is_on_terminal => {}
                    signal => tell_engine(signal),
                },
            }
        }
    }
}

async fn until_ready(socket: &Path, sidecar: Pid) {
    // Another sidecar may have that socket, in which case ours is about to exit.
    let is_ours = async || {
        let credentials = UnixStream::connect(socket).await.and_then(|stream| stream.peer_cred());
        credentials.is_ok_and(|owner| owner.pid() == Some(sidecar.as_raw_pid()))
    };
    while !(is_ours().await && client::status(socket).await.is_ok()) {
        sleep(POLL).await;
    }
}

async fn drain(socket: &Path, limit: Duration) {
    tracing::info!("draining before the engine gets SIGTERM; interrupt to stop it at once");
    match timeout(limit, drain::until_empty(socket, drain::GRACE)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("cannot drain: {error:#}"),
        Err(_) => tracing::warn!("requests, leases or loads are left at --drain-timeout"),
    }
}
