//! `kvferry serve`: the wiring of a sidecar.

use std::{net::TcpListener, path::PathBuf, process::ExitCode, thread, time::Duration};

use anyhow::{Context, anyhow, ensure};
use ipnet::IpNet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use super::values;
use crate::{
    api::{self, Sockets},
    handoff::{Address, Timing},
    memory::{Staging, cuda},
    node::{AllowList, Mode, Node, Settings},
    transport::nixl,
};

/// Lets the last answers reach their workers before the process exits.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket for workers; PATH.mem is made beside it
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: PathBuf,
    /// Where other sidecars connect; port 0 picks a free one
    #[arg(long, env = "KVFERRY_LISTEN", value_name = "HOST:PORT")]
    listen: String,
    /// The address that tickets name [default: the one that is listened on]
    #[arg(long, env = "KVFERRY_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<Address>,
    /// How bytes move between sidecars
    #[arg(long, env = "KVFERRY_TRANSPORT", default_value = "auto", ignore_case = true)]
    transport: Mode,
    /// How long blocks stay pinned for a ticket that nobody holds or loads
    #[arg(long, env = "KVFERRY_LEASE_TTL", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    lease_ttl: Duration,
    /// How long blocks stay pinned at most, however often their lease is renewed
    #[arg(long, env = "KVFERRY_LEASE_MAX_AGE", default_value = "10m", value_name = "TIME", value_parser = values::duration)]
    lease_max_age: Duration,
    /// How long a peer may be silent before its loads end; too short, and a busy peer fails them
    #[arg(long, env = "KVFERRY_STALL_TIMEOUT", default_value = "5s", value_name = "TIME", value_parser = values::duration)]
    stall_timeout: Duration,
    /// How long leases and loads are still served after SIGTERM
    #[arg(long, env = "KVFERRY_DRAIN_TIMEOUT", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    drain_timeout: Duration,
    /// Memory for slots, on each GPU and on the host; one peer may fill a quarter of it
    // That quarter is 96 MiB: 2 ms at 400 Gb/s, which covers a copy's wait on a busy GPU.
    #[arg(long, env = "KVFERRY_STAGING_SIZE", default_value = "384MiB", value_name = "SIZE", value_parser = values::size)]
    staging_size: u64,
    /// What copies long runs on a GPU; the kernel always copies short ones
    #[arg(long, env = "KVFERRY_GPU_COPY", default_value = "auto", ignore_case = true)]
    gpu_copy: cuda::Copier,
    /// A network that other sidecars may be in, checked on every connection in or out; repeatable
    #[arg(long, env = "KVFERRY_PEER_ALLOW", default_value = "127.0.0.0/8,::1/128", value_name = "CIDR", value_delimiter = ',', value_parser = values::network)]
    peer_allow: Vec<IpNet>,
    /// libnixl_capi.so, or its folder [default: the makers' wheel, then the library path]
    #[arg(long, env = "KVFERRY_NIXL_LIBRARY", value_name = "PATH")]
    nixl_library: Option<PathBuf>,
    /// A TOML file with any of these settings; flags and variables win over it
    #[arg(long, env = "KVFERRY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    super::start_logging();
    ensure!(args.staging_size >= Staging::MIN_BYTES, "--staging-size must be at least 1MiB");
    let listener = TcpListener::bind(&args.listen).with_context(|| {
        format!("cannot listen on {:?}; give --listen a free HOST:PORT", args.listen)
    })?;
    let local = listener.local_addr()?;
    ensure!(
        args.advertise.is_some() || !local.ip().is_unspecified(),
        "--listen {} is a wildcard, which a ticket cannot name; add --advertise HOST:PORT with an \
         address that other sidecars can reach",
        args.listen
    );
    cuda::configure(cuda::Options { copier: args.gpu_copy, stall: args.stall_timeout });
    // Before any thread is started.
    nixl::prepare_environment(local.ip(), args.transport == Mode::Rdma);
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();

    // One thread copies some 10 GB/s and streams some 3, so 16 fill a 400 Gb/s link. One control
    // thread serves about four of them.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let data_threads = nixl::tune("THREADS", cores.min(16) as u64) as usize;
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
    let result = control.block_on(serve(args, listener, data.handle().clone()));
    if let Err(error) = &result {
        eprintln!("kvferry: {error:#}");
    }
    nixl::exit_now(i32::from(result.is_err()))
}

async fn serve(args: Args, listener: TcpListener, data: Handle) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let sockets = Sockets::bind(&args.socket)?;
    let local = listener.local_addr()?;
    let advertise = args.advertise.map_or_else(|| local.to_string().parse(), Ok);
    let settings = Settings {
        advertise: advertise.map_err(|why| anyhow!("{why}; add --advertise HOST:PORT"))?,
        mode: args.transport,
        lease: Timing { ttl: args.lease_ttl, max_age: args.lease_max_age },
        stall: args.stall_timeout,
        staging_bytes: args.staging_size,
        allow: AllowList(args.peer_allow),
        nixl_library: args.nixl_library,
    };
    let node = Node::new(settings, data).map_err(|why| anyhow!(why))?;
    listener.set_nonblocking(true)?;
    // The standard library's backlog of 128 is too short for a cluster that reconnects at once.
    rustix::net::listen(&listener, 4096)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let advertise = &node.settings().advertise;
    tracing::info!(socket = %args.socket.display(), listen = %local, %advertise, "ready");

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
