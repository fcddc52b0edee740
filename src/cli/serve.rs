//! `kvferry serve`: the wiring of a sidecar.

use std::{net::TcpListener, path::PathBuf, process::ExitCode, sync::Arc, thread, time::Duration};

use anyhow::{Context, anyhow, ensure};
use clap::Args as _;
use futures_util::future::OptionFuture;
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::field::display;

use super::{config, limits, logging, otlp::Exporter, peering, values};
use crate::{
    api::{self, Access, Sockets},
    handoff::{Address, Timing},
    memory::cuda,
    node::{Mode, Node},
    transport::{nixl, tls::Tls},
};

/// Lets the last answers reach their workers before the process exits.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket for workers; PATH.mem is made beside it
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: PathBuf,
    /// The sockets' octal permissions; whoever may write to them may attach
    #[arg(long, env = "KVFERRY_SOCKET_MODE", default_value = "660", value_name = "MODE", value_parser = values::permissions)]
    socket_mode: values::Permissions,
    /// The sockets' group, by name or number [default: the sidecar's]
    #[arg(long, env = "KVFERRY_SOCKET_GROUP", value_name = "GROUP", value_parser = values::group)]
    socket_group: Option<u32>,
    /// Where other sidecars connect; port 0 picks a free one
    #[arg(long, env = "KVFERRY_LISTEN", value_name = "HOST:PORT", value_parser = values::endpoint)]
    listen: String,
    /// The address that tickets name [default: the one that is listened on]
    #[arg(long, env = "KVFERRY_ADVERTISE", value_name = "HOST:PORT", value_parser = values::address)]
    advertise: Option<Address>,
    /// Where HTTP serves /metrics, /livez and /readyz [default: nowhere]
    #[arg(long, env = "KVFERRY_METRICS", value_name = "HOST:PORT", value_parser = values::endpoint)]
    metrics: Option<String>,
    /// How long blocks stay pinned for a ticket that nobody holds or loads
    #[arg(long, env = "KVFERRY_LEASE_TTL", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    lease_ttl: Duration,
    /// How long blocks stay pinned at most, however often their lease is renewed
    #[arg(long, env = "KVFERRY_LEASE_MAX_AGE", default_value = "10m", value_name = "TIME", value_parser = values::duration)]
    lease_max_age: Duration,
    /// How long leases and loads are still served after SIGTERM
    #[arg(long, env = "KVFERRY_DRAIN_TIMEOUT", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    drain_timeout: Duration,
    /// What copies long runs on a GPU; the kernel always copies short ones
    #[arg(long, env = "KVFERRY_GPU_COPY", default_value = "auto", ignore_case = true)]
    gpu_copy: cuda::Copier,
    /// A TOML file with any of these settings; flags and variables win over it
    #[arg(long, env = "KVFERRY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the settings that would be used, as TOML, and exit
    #[arg(long)]
    print_config: bool,
    #[command(flatten)]
    peering: peering::Args,
    #[command(flatten)]
    logging: logging::Args,
}

fn listen(flag: &str, endpoint: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(endpoint)
        .with_context(|| format!("cannot listen on {endpoint:?}; give {flag} a free HOST:PORT"))?;
    listener.set_nonblocking(true)?;
    // The standard library's backlog of 128 is too short for a cluster that reconnects at once.
    rustix::net::listen(&listener, 4096)?;
    Ok(listener)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let exporter = logging::start(&args.logging);
    config::warn_of_stray_variables(&Args::augment_args(clap::Command::default()));
    let listener = listen("--listen", &args.listen)?;
    let local = listener.local_addr()?;
    ensure!(
        args.advertise.is_some() || !local.ip().is_unspecified(),
        "--listen {} is a wildcard, which a ticket cannot name; add --advertise HOST:PORT with an \
         address that other sidecars can reach",
        args.listen
    );
    cuda::configure(cuda::Options { copier: args.gpu_copy, stall: args.peering.stall_timeout });
    // Before any thread is started.
    nixl::prepare_environment(local.ip(), args.peering.transport == Mode::Rdma);
    limits::raise();

    // One thread copies some 10 GB/s and streams some 3, so 16 fill a 400 Gb/s link. One control
    // thread serves about four of them.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let data_threads = cores.min(16);
    let data = Builder::new_multi_thread()
        .worker_threads(data_threads)
        .thread_name("data")
        .enable_all()
        .build()?;
    let control = match data_threads / 4 {
        0 | 1 => Builder::new_current_thread().enable_all().build()?,
        threads => Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("control")
            .enable_all()
            .build()?,
    };
    let result = control.block_on(serve(args, listener, exporter, data.handle().clone()));
    if let Err(error) = &result {
        eprintln!("kvferry: {error:#}");
    }
    nixl::exit_now(i32::from(result.is_err()))
}

/// Starts the thread for all that must go on when the others are wedged.
fn start_monitor(
    node: Arc<Node>,
    http: Option<TcpListener>,
    exporter: Option<Exporter>,
) -> anyhow::Result<()> {
    let (control, runtime) =
        (Handle::current(), Builder::new_current_thread().enable_all().build()?);
    let http = {
        let _entered = runtime.enter();
        http.map(tokio::net::TcpListener::from_std).transpose()?
    };
    let monitor = move || {
        let http = http.map(|listener| api::http::serve(node.clone(), listener));
        let export = exporter.map(|exporter| exporter.run(node.settings().advertise.to_string()));
        let rotation = node.settings().tls.clone().map(Tls::follow_rotation);
        runtime.block_on(async {
            tokio::join!(
                node.watchdog(&control),
                OptionFuture::from(http),
                OptionFuture::from(export),
                OptionFuture::from(rotation),
            );
        });
    };
    thread::Builder::new().name("monitor".into()).spawn(monitor)?;
    Ok(())
}

async fn serve(
    args: Args,
    listener: TcpListener,
    exporter: Option<Exporter>,
    data: Handle,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let http = args.metrics.map(|endpoint| listen("--metrics", &endpoint)).transpose()?;
    let metrics = http.as_ref().and_then(|http| http.local_addr().ok()).map(display);
    let local = listener.local_addr()?;
    let advertise = args.advertise.map_or_else(|| local.to_string().parse(), Ok);
    let advertise = advertise.map_err(|why| anyhow!("{why}; add --advertise HOST:PORT"))?;
    let lease = Timing { ttl: args.lease_ttl, max_age: args.lease_max_age };
    let settings = args.peering.settings(advertise, lease)?;
    let access = Access { mode: args.socket_mode.0, group: args.socket_group };
    let sockets = Sockets::bind(&args.socket, access)?;
    let node = Node::new(settings, data).map_err(|why| anyhow!(why))?;
    let (advertise, tls) = (&node.settings().advertise, node.settings().tls.is_some());
    if tls && node.ucx_interfaces().is_ok() {
        tracing::warn!("TLS does not cover what NIXL carries; --transport tcp encrypts every byte");
    }
    start_monitor(node.clone(), http, exporter)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tracing::info!(socket = %args.socket.display(), listen = %local, %advertise, metrics, tls, "ready");

    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining: no new leases; interrupt to stop at once");
        tokio::select! {
            drained = timeout(args.drain_timeout, node.drain()) => if drained.is_err() {
                tracing::warn!("leases or loads are left at --drain-timeout");
            },
            _ = interrupt.recv() => {}
        }
        node.relays.end_all();
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        () = api::serve(node.clone(), &sockets, listener) => {}
        () = stop => {}
    }
    Ok(())
}
