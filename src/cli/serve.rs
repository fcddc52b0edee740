//! `kvferry serve`: the wiring of a sidecar.

use std::{
    net::{IpAddr, SocketAddr, TcpListener},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use clap::{ArgAction, Args as _, builder::BoolishValueParser};
use futures_util::future::OptionFuture;
use ipnet::IpNet;
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::field::display;

use super::{config, limits, log_queue, logging, output, peering};
use crate::{
    api::{self, Access, Sockets},
    handoff::{self, Address, Timing},
    memory::{Room, SparsePool, can_swap, cuda},
    node::{Node, Settings},
    reuse::MAX_MEMBERS,
    tools::rig::show_size,
    transport::{
        nixl::{self, Exposure},
        tls::Tls,
    },
    values,
};

/// Lets the last answers reach their workers before the process exits.
const LAST_WORDS: Duration = Duration::from_millis(100);
const SMALLEST_CACHE: u64 = 64 << 10;
/// What a busy sidecar takes besides its slots and its cache.
const OWN_BYTES: u64 = 128 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket for workers; PATH.mem is made beside it
    #[arg(long, env = "KVFERRY_SOCKET", required = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The sockets' octal permissions; whoever may write to them may attach
    #[arg(long, env = "KVFERRY_SOCKET_MODE", default_value = "660", value_name = "MODE", value_parser = values::permissions)]
    socket_mode: values::Permissions,
    /// The sockets' group, by name or number [default: the sidecar's]
    #[arg(long, env = "KVFERRY_SOCKET_GROUP", value_name = "GROUP", value_parser = values::group)]
    socket_group: Option<u32>,
    /// Where other sidecars connect; port 0 picks a free one; repeatable, once for each link
    #[arg(long, env = "KVFERRY_LISTEN", required = true, value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::endpoint)]
    pub listen: Vec<String>,
    /// Where other sidecars reach this one; repeatable, and tickets name the first [default: what is
    /// listened on]
    #[arg(long, env = "KVFERRY_ADVERTISE", value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::address)]
    advertise: Vec<Address>,
    /// Where HTTP serves /metrics, /livez and /readyz [default: nowhere]
    #[arg(long, env = "KVFERRY_METRICS", value_name = "HOST:PORT", value_parser = values::endpoint)]
    metrics: Option<String>,
    /// How long blocks stay pinned for a ticket that nobody holds or loads
    #[arg(long, env = "KVFERRY_LEASE_TTL", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    lease_ttl: Duration,
    /// How long blocks stay pinned at most, however often their lease is renewed
    #[arg(long, env = "KVFERRY_LEASE_MAX_AGE", default_value = "10m", value_name = "TIME", value_parser = values::duration)]
    lease_max_age: Duration,
    /// How long work is still served after SIGTERM: leases, loads and handing the cache on, and
    /// under `run` requests too
    #[arg(long, env = "KVFERRY_DRAIN_TIMEOUT", default_value = "30s", value_name = "TIME", value_parser = values::duration)]
    pub drain_timeout: Duration,
    /// Host memory in which blocks that engines share outlive their eviction and their engine; 0 keeps
    /// none
    #[arg(long, env = "KVFERRY_CACHE_SIZE", default_value = "0", value_name = "SIZE", value_parser = values::size_or_zero)]
    cache_size: u64,
    /// Lets the cache start where swap is on and its memory cannot be locked, as suits encrypted swap
    #[arg(long, env = "KVFERRY_TRUST_SWAP", default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    trust_swap: bool,
    /// Sidecars that every lookup asks and a drain hands the cache on to; a name stands for all its
    /// addresses, as a headless Service's does; repeatable
    #[arg(long, env = "KVFERRY_REUSE_FROM", value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::address)]
    reuse_from: Vec<Address>,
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
    pub peering: peering::Args,
    #[command(flatten)]
    pub logging: logging::Args,
}

pub fn listen(flag: &str, endpoint: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(endpoint)
        .with_context(|| format!("cannot listen on {endpoint:?}; give {flag} a free HOST:PORT"))?;
    listener.set_nonblocking(true)?;
    // The standard library's backlog of 128 is too short for a cluster that reconnects at once.
    rustix::net::listen(&listener, 4096)?;
    Ok(listener)
}

fn advertisable(local: &SocketAddr) -> anyhow::Result<Address> {
    ensure!(
        !local.ip().is_unspecified(),
        "--listen {local} is a wildcard, which a ticket cannot name; add --advertise HOST:PORT with \
         an address that other sidecars can reach"
    );
    local.to_string().parse().map_err(|why| anyhow!("{why}; add --advertise HOST:PORT"))
}

fn list(addresses: impl Iterator<Item = impl ToString>) -> String {
    addresses.map(|address| address.to_string()).collect::<Vec<_>>().join(",")
}

/// Debian and Ubuntu give a machine's own name the address 127.0.1.1, so `--listen $(hostname):7400`
/// starts well, and every other machine then looks for this sidecar on itself.
fn warn_of_loopback(given: &[String], listeners: &[TcpListener], settings: &Settings) {
    let Some(network) = beyond_loopback(settings) else { return };
    let mut causes = Vec::new();
    for (given, listener) in given.iter().zip(listeners) {
        if let Ok(local) = listener.local_addr()
            && is_loopback(local.ip())
            && given.parse::<SocketAddr>().is_err()
        {
            causes.push(format!("--listen {given:?} resolves to {local}"));
        }
    }
    if causes.is_empty() && settings.advertise.host().parse().is_ok_and(is_loopback) {
        causes.push(format!("tickets will name {}", settings.advertise));
    }
    for cause in causes {
        tracing::warn!(
            "{cause}, a loopback address that no other machine can reach, although --peer-allow \
             has {network}; give --listen this machine's address on that network"
        );
    }
}

/// The default allows only loopback, which shuts out even this machine's peers of another address.
fn warn_of_closed_door(listeners: &[TcpListener], settings: &Settings) {
    if beyond_loopback(settings).is_some() {
        return;
    }
    let locals = listeners.iter().flat_map(TcpListener::local_addr);
    for local in locals.filter(|local| !is_loopback(local.ip())) {
        tracing::warn!(
            "--listen {local} is beyond loopback, but --peer-allow has only loopback, so every \
             peer there will be refused; add --peer-allow CIDR with the other sidecars' network"
        );
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// The first network of `--peer-allow` that other machines may be in.
fn beyond_loopback(settings: &Settings) -> Option<&IpNet> {
    let mut networks = settings.dialler.allow.0.iter();
    networks.find(|net| !(is_loopback(net.network()) && is_loopback(net.broadcast())))
}

fn log_exposure(node: &Node, peering: &peering::Args) {
    let agent = node.describe_transports().nixl;
    if peering.avoids_fabric() {
        tracing::info!("{}", peering::AVOIDS_FABRIC);
    } else if node.settings().dialler.tls.is_some() && agent.is_ok() {
        tracing::warn!("TLS does not cover what NIXL carries; --transport tcp encrypts every byte");
    }
    for exposure in agent.into_iter().flat_map(|agent| agent.exposure) {
        match exposure {
            Exposure::Ports(_) | Exposure::NoTcp => tracing::warn!("{exposure}"),
            Exposure::Rdma(_) => tracing::info!("{exposure}"),
        }
    }
}

/// The cache takes its memory as it fills. Without this, too large a size would end in the kernel's
/// killing the sidecar or its engine, hours after a good start.
fn check_cache(cache: u64, staging: u64, trusts_swap: bool) -> anyhow::Result<()> {
    if cache == 0 {
        return Ok(());
    }
    ensure!(
        cache >= SMALLEST_CACHE,
        "--cache-size is {cache} bytes, and must be 0 or at least 64KiB; give it a unit"
    );
    let Room { bytes, is_limited } = Room::now();
    let (whose, remedy) = match is_limited {
        true => ("the container's memory limit", "raise the limit"),
        false => ("this machine", "free some memory"),
    };
    let besides = staging + OWN_BYTES;
    ensure!(
        cache + besides <= bytes,
        "--cache-size is {}, and the sidecar needs {} more for its slots and itself, but {whose} \
         has only {} left; lower --cache-size, or {remedy}",
        show_size(cache),
        show_size(besides),
        show_size(bytes)
    );
    ensure!(
        trusts_swap || !can_swap() || SparsePool::are_locked(),
        "swap is on and the cache cannot be locked in memory, so users' prompts could be written to \
         disk; grant IPC_LOCK or set `ulimit -l unlimited` (on Linux 5.18 or later), turn swap \
         off, or give --trust-swap if it is encrypted"
    );
    Ok(())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let most = handoff::limits::ADDRESSES;
    ensure!(
        args.listen.len().max(args.advertise.len()) <= most,
        "--listen and --advertise may each have {most} addresses; give one for each link"
    );
    ensure!(
        args.reuse_from.len() <= MAX_MEMBERS,
        "--reuse-from may have {MAX_MEMBERS} entries; let the router name the source in a larger fleet"
    );
    check_cache(args.cache_size, args.peering.staging_size, args.trust_swap)?;
    let listeners = args.listen.iter().map(|endpoint| listen("--listen", endpoint));
    let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
    let locals = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
    let advertise: Vec<_> = match args.advertise.is_empty() {
        true => locals.iter().map(advertisable).collect::<Result<_, _>>()?,
        false => args.advertise.clone(),
    };
    cuda::configure(cuda::Options { copier: args.gpu_copy, stall: args.peering.stall_timeout });
    args.peering.confine_nixl(&locals.iter().map(SocketAddr::ip).collect::<Vec<_>>());
    limits::raise();
    logging::start(&args.logging, advertise.first().map(Address::to_string))?;
    log_queue::keep_libraries_from_blocking();
    config::warn_of_stray_variables(&Args::augment_args(clap::Command::default()));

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
    let result = control.block_on(serve(args, listeners, advertise, data.handle().clone()));
    logging::flush();
    if let Err(error) = &result {
        output::complain(error);
    }
    nixl::exit_now(i32::from(result.is_err()))
}

/// Starts the thread for all that must go on when the others are wedged.
fn start_monitor(node: Arc<Node>, http: Option<TcpListener>) -> anyhow::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let http = {
        let _entered = runtime.enter();
        http.map(tokio::net::TcpListener::from_std).transpose()?
    };
    let monitor = move || {
        let http = http.map(|listener| api::http::serve(node.clone(), listener));
        let rotation = node.settings().dialler.tls.clone().map(Tls::follow_rotation);
        runtime.block_on(async {
            tokio::join!(node.watch(), OptionFuture::from(http), OptionFuture::from(rotation),);
        });
    };
    thread::Builder::new().name("monitor".into()).spawn(monitor)?;
    Ok(())
}

async fn serve(
    args: Args,
    listeners: Vec<TcpListener>,
    mut advertise: Vec<Address>,
    data: Handle,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let http = args.metrics.map(|endpoint| listen("--metrics", &endpoint)).transpose()?;
    let metrics = http.as_ref().and_then(|http| http.local_addr().ok()).map(display);
    let lease = Timing { ttl: args.lease_ttl, max_age: args.lease_max_age };
    let settings = args.peering.settings(advertise.remove(0), lease)?;
    let settings = Settings {
        also_advertise: advertise,
        cache_bytes: args.cache_size,
        reuse_from: args.reuse_from,
        drain_timeout: args.drain_timeout,
        ..settings
    };
    let access = Access { mode: args.socket_mode.0, group: args.socket_group };
    warn_of_loopback(&args.listen, &listeners, &settings);
    warn_of_closed_door(&listeners, &settings);
    let socket = args.socket.context("give --socket")?;
    let sockets = Sockets::bind(&socket, access)?;
    let node = Node::new(settings, Handle::current(), data)?;
    let advertise = list(node.settings().addresses());
    let tls = node.settings().dialler.tls.is_some();
    log_exposure(&node, &args.peering);
    start_monitor(node.clone(), http)?;
    let local = list(listeners.iter().flat_map(TcpListener::local_addr));
    let listeners = listeners.into_iter().map(tokio::net::TcpListener::from_std);
    let listeners = listeners.collect::<Result<_, _>>()?;
    tracing::info!(socket = %socket.display(), listen = %local, %advertise, metrics, tls, "ready");

    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining: no new leases; interrupt to stop at once");
        tokio::select! {
            drained = timeout(args.drain_timeout, node.drain_to_exit()) => if drained.is_err() {
                tracing::warn!("leases or loads are left at --drain-timeout, or prefixes to hand on");
            },
            _ = interrupt.recv() => {}
        }
        node.relays().end_all();
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        () = api::serve(node.clone(), &sockets, listeners) => {}
        () = stop => {}
    }
    Ok(())
}
