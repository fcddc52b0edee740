//! `kvferry doctor`: what would stop or slow a sidecar with these settings here, and the fix.

mod container;
mod engines;
mod finding;
mod gpus;
mod machine;
mod transfer;

use std::{
    env,
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;

use self::{
    engines::Engines,
    finding::{Finding, Verdict, ok},
    gpus::Gpu,
    machine::Machine,
};
use super::{limits, peering, sockets};
use crate::{
    client,
    handoff::{Address, Failure, Timing},
    memory::Staging,
    node::{Node, SurveyedPath},
    transport::{Mode, StartError, nixl},
    values,
};

/// The variables that a bug report needs. None of these holds a secret.
const REPORTED: [&str; 6] =
    ["UCX_", "FI_", "NIXL_", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"];

#[derive(clap::Args)]
pub struct Args {
    /// Also check the path to this sidecar, and whether its engines fit those here; repeatable
    #[arg(long, value_name = "HOST:PORT", value_parser = values::address)]
    peer: Vec<Address>,
    /// The sidecar whose engines are compared with each peer's [default: each of this user's]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The sidecar's addresses, whose interfaces --transport nixl may use; none is listened on
    /// [default: loopback, and those that lead to each --peer]
    #[arg(long, env = "KVFERRY_LISTEN", value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::endpoint)]
    listen: Vec<String>,
    /// Leave out the transfers, which take some seconds, and five CUDA contexts on each GPU in turn
    #[arg(long)]
    no_transfer: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The sidecar's TOML file
    #[arg(long, env = "KVFERRY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    peering: peering::Args,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mode = args.peering.transport;
    // Before the sidecar's own tuning is added to the environment.
    let (about, given_tls) = (about(&args.peering), env::var_os("UCX_TLS"));
    let listen = if mode == Mode::Nixl { addresses(&args)? } else { Vec::new() };
    args.peering.confine_nixl(&listen);
    limits::raise();
    // This node listens nowhere and has no leases.
    let nowhere = "doctor.invalid:1".parse()?;
    let lease = Timing { ttl: Duration::ZERO, max_age: Duration::ZERO };
    let mut settings = args.peering.settings(nowhere, lease)?;
    settings.transports.staging_bytes = Staging::MIN_BYTES;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let node = Node::new(settings, runtime.handle().clone(), runtime.handle().clone());

    let machine = Machine::read();
    let mut report = Report { findings: Vec::new(), is_json: args.json };
    report.add(check_nixl(&args.peering, &node, &machine));
    report.add(check_exposure(&args.peering, &node));
    report.add(machine.findings(mode, args.peering.staging_size));
    report.add(about);
    report.add([container::check(machine.gpus())]);

    let agent = node.as_ref().ok().and_then(|node| node.describe_transports().nixl.ok());
    let interfaces = agent.as_ref().map_or(&[][..], |agent| &agent.interfaces);
    let visible = machine.gpus().unwrap_or_default();
    let gpus = Gpu::all(visible, interfaces, &args.peering.gpu_nics);
    report.add(gpus.iter().map(|gpu| gpu.row(args.peering.nixl_backend)));
    report.add(gpus::stray_rules(visible, &args.peering.gpu_nics));
    match &node {
        Ok(node) if agent.is_some() && !gpus.is_empty() => {
            report.add(gpus.iter().map(|gpu| gpu.gpudirect(node, severity(mode))));
        }
        _ => {
            let (found, fix) = ("it needs a GPU, NIXL and an RDMA device", "see the checks above");
            report.add([Verdict::Note.of("gpudirect", found, fix)]);
        }
    }
    let mut engines = Engines::default();
    for address in &args.peer {
        report.add(match &node {
            Ok(node) => {
                runtime.block_on(check_peer(node, address, &machine, &args.peering, &mut engines))
            }
            Err(_) => {
                vec![Verdict::Fail.of("peer", format!("{address} was not tried"), "mend the above")]
            }
        });
    }
    if node.is_ok() && !args.peer.is_empty() {
        report.add(runtime.block_on(check_engines(&args, engines)));
    }
    if node.is_ok() && !args.no_transfer {
        let devices = gpus.iter().map(Some).chain(gpus.is_empty().then_some(None));
        report.add(devices.map(|gpu| {
            runtime.block_on(transfer::check(&args.peering, gpu, given_tls.as_deref(), interfaces))
        }));
    }
    if args.json {
        print(&(serde_json::to_string_pretty(&report.findings)? + "\n"));
    }
    nixl::exit_now(report.findings.iter().any(|finding| finding.verdict == Verdict::Fail).into())
}

/// Where the sidecar listens, or else where one would that loads from these peers.
fn addresses(args: &Args) -> anyhow::Result<Vec<IpAddr>> {
    if !args.listen.is_empty() {
        let resolve = |endpoint: &String| {
            let first = endpoint.to_socket_addrs().ok().and_then(|mut all| all.next());
            let wrong =
                || format!("cannot resolve {endpoint:?}; give --listen this machine's address");
            first.map(|address| address.ip()).with_context(wrong)
        };
        return args.listen.iter().map(resolve).collect();
    }
    // Connecting a datagram socket only asks the kernel for a route.
    let source = |peer: SocketAddr| {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
    };
    let peers = args.peer.iter().flat_map(|peer| peer.to_string().to_socket_addrs()).flatten();
    let peers = peers.filter(|peer| args.peering.allows(peer.ip()));
    Ok(peers.filter_map(source).chain([Ipv4Addr::LOCALHOST.into()]).collect())
}

/// Text is printed as it is found, so that a check that hangs or crashes loses none before it.
struct Report {
    findings: Vec<Finding>,
    is_json: bool,
}

impl Report {
    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            if !self.is_json {
                print(&lines(&finding));
            }
            self.findings.push(finding);
        }
    }
}

/// A reader that has left, such as `head`, does not change the verdict.
fn print(text: &str) {
    std::io::stdout().write_all(text.as_bytes()).ok();
}

fn about(args: &peering::Args) -> [Finding; 2] {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (kernel, user) = (kernel.trim(), rustix::process::geteuid().as_raw());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (version, arch) = (env!("CARGO_PKG_VERSION"), env::consts::ARCH);
    let mut settings = vec![format!(
        "--transport {} --nixl-backend {} --staging-size {}",
        args.transport, args.nixl_backend, args.staging_size
    )];
    let variables =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let variables = variables.filter(|(name, _)| REPORTED.iter().any(|one| name.starts_with(one)));
    settings.extend(variables.map(|(name, value)| format!("{name}={value:?}")));
    [
        ok(
            "kvferry",
            format!("{version} on Linux {kernel} {arch}, with {cores} CPUs, as user {user}"),
        ),
        ok("options", settings.join(" ")),
    ]
}

/// How bad it is that NIXL does not work.
fn severity(mode: Mode) -> Verdict {
    if mode.allows_tcp() { Verdict::Warn } else { Verdict::Fail }
}

fn lines(Finding { check, verdict, found, fix }: &Finding) -> String {
    let line = format!("{:<5} {check:<10} {found}\n", format!("{verdict:?}").to_lowercase());
    if fix.is_empty() { line } else { format!("{line}{:>16} {fix}\n", "fix:") }
}

fn check_nixl(
    args: &peering::Args,
    node: &Result<Arc<Node>, StartError>,
    machine: &Machine,
) -> Vec<Finding> {
    let agent = match node {
        Ok(_) if args.transport == Mode::Tcp => {
            return vec![ok("nixl", "not needed for --transport tcp")];
        }
        Ok(node) => node.describe_transports().nixl.map_err(|why| (why.to_string(), why)),
        Err(error @ StartError::Unusable { why, .. }) => Err((error.to_string(), why.clone())),
        Err(error) => return vec![Verdict::Fail.explained("settings", &error.to_string())],
    };
    let library = ok("nixl", nixl::find(args.nixl_library.as_deref()).display().to_string());
    let broken = severity(args.transport);
    match agent {
        Ok(agent) if args.avoids_fabric() => vec![library, ok("ucx", agent.interfaces.join(" "))],
        Ok(agent) => vec![library, machine.backend(&agent)],
        Err((_, why)) if !why.has_loaded() => vec![broken.explained("nixl", &why.to_string())],
        Err((message, _)) => vec![library, broken.explained(args.nixl_backend.name(), &message)],
    }
}

fn check_exposure(args: &peering::Args, node: &Result<Arc<Node>, StartError>) -> Vec<Finding> {
    let Ok(node) = node else { return Vec::new() };
    let exposure = node.describe_transports().nixl.map_or(Vec::new(), |agent| agent.exposure);
    if args.avoids_fabric() {
        vec![Verdict::Note.explained("exposure", peering::AVOIDS_FABRIC)]
    } else if exposure.is_empty() {
        vec![ok("exposure", "NIXL opens no port and no RDMA device")]
    } else {
        exposure.iter().map(|one| Verdict::Note.explained("exposure", &one.to_string())).collect()
    }
}

async fn check_peer(
    node: &Node,
    address: &Address,
    machine: &Machine,
    args: &peering::Args,
    engines: &mut Engines,
) -> Vec<Finding> {
    let failed = |check, failure: Failure| Verdict::Fail.explained(check, &failure.to_string());
    let survey = match node.survey(address).await {
        Ok(survey) => survey,
        Err(failure) => return vec![failed("peer", failure)],
    };
    let control = if node.settings().dialler.tls.is_some() { "mutual TLS" } else { "no TLS" };
    let found = format!(
        "{address} is kvferry {}; {control}; a round trip takes {:.1?}",
        survey.release.escape_debug(),
        survey.round_trip
    );
    let peer = match survey.ready {
        true => ok("peer", found),
        false => Verdict::Warn.of("peer", found + "; it is draining", "wait for its successor"),
    };
    let path = match survey.route {
        Err(failure) => failed("path", failure),
        Ok(route) if !route.fabric.is_fast() && machine.has_rdma() && !args.avoids_fabric() => Verdict::Warn.of(
            "path",
            format!("host pages from {address} would go by {route}, though there is RDMA here"),
            "run doctor there too; both need --transport auto or rdma, ports on one fabric, and with TLS \
             --trust-fabric",
        ),
        Ok(route) => ok("path", format!("host pages from {address} would go by {route}")),
    };
    // A peer's only path has been described in full by now.
    let each = survey.paths.iter().filter(|_| survey.paths.len() > 1).map(check_path);
    let ranks = survey.ranks.map_err(anyhow::Error::msg);
    let unread = ranks.and_then(|ranks| engines.add(ranks, Some(address))).err().map(|why| {
        let found = format!("{address} did not describe its engines: {:?}", why.to_string());
        Verdict::Warn.of(engines::CHECK, found, "run the same release on both sides")
    });
    [peer, path].into_iter().chain(each).chain(unread).collect()
}

/// Takes the peers' engines, and adds those of this machine.
async fn check_engines(args: &Args, mut engines: Engines) -> Vec<Finding> {
    let mut findings = Vec::new();
    for socket in sockets::given_or_found(args.socket.as_deref()) {
        if let Err(why) = client::ranks(&socket).await.and_then(|ranks| engines.add(ranks, None)) {
            findings.push(Verdict::Note.explained(engines::CHECK, &why.to_string()));
        }
    }
    findings.extend(engines.findings());
    findings
}

fn check_path(SurveyedPath { address, transport, result }: &SurveyedPath) -> Finding {
    match result {
        Ok(route) => ok("link", format!("{route} to {address} is up")),
        Err(why) => {
            Verdict::Warn.explained("link", &format!("{transport} to {address} is down: {why}"))
        }
    }
}
