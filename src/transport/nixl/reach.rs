//! How far NIXL may reach, and the variables that hold UCX and libfabric to that.
//!
//! Whoever connects to one of their ports can read and write this process's memory. A sidecar often
//! inherits an engine's environment, so a variable can narrow what they open and never widen it.

use std::net::IpAddr;

use super::names::Names;
use crate::transport::{settings::NixlBackend, topology::Topology, unavailable::Unavailable};

/// UCX aborts on a longer list of devices.
const MAX_DEVICES: usize = 64;
/// UCX's transports within a host that move pages, and need another beside them for messages.
const WITHOUT_MESSAGES: [&str; 4] = ["cma", "knem", "cuda", "cuda_ipc"];
/// The providers that NIXL drives, other than `tcp` and `sockets`.
const FABRIC_PROVIDERS: [&str; 2] = ["efa", "cxi"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Shared memory within this host.
    Host,
    /// That and RDMA. Neither has a port.
    Fabric,
    /// Both, and TCP on the interfaces of these addresses.
    Tcp(Vec<IpAddr>),
}

/// Each replaces whatever the variable was.
pub(super) type Variables = Vec<(&'static str, String)>;

impl Reach {
    /// Fails if the backend would be left with nothing to use.
    pub(super) fn variables(&self, backend: NixlBackend) -> Result<Variables, Unavailable> {
        match (backend, self) {
            (NixlBackend::Ucx, Self::Tcp(listen)) => Ok(ucx_with_tcp(listen)),
            (NixlBackend::Ucx, Self::Fabric) => ucx_without_tcp(),
            (NixlBackend::Ucx, Self::Host) => Ok([ucx_without_tcp()?, ucx_within_host()].concat()),
            (NixlBackend::Libfabric, Self::Tcp(listen)) => Ok(libfabric_with_tcp(listen)),
            (NixlBackend::Libfabric, Self::Fabric) => libfabric_without_tcp(),
            (NixlBackend::Libfabric, Self::Host) => Err(Unavailable::Untrusted),
        }
    }
}

fn ucx_without_tcp() -> Result<Variables, Unavailable> {
    let given = Names::of_variable("UCX_TLS");
    let mut left = given.clone().without("tcp");
    if let Names::Only(names) = &mut left {
        if names.iter().all(|name| name.ends_with("_copy") || name == "self") {
            return Err(Unavailable::OnlyTcp(format!("UCX_TLS={given}")));
        }
        // TCP has carried their messages, and now shared memory does.
        if names.iter().any(|name| WITHOUT_MESSAGES.contains(&name.as_str())) {
            names.push("mm".into());
        }
    }
    Ok(vec![
        ("UCX_TLS", left.to_string()),
        // No port is needed, so a range that is full must not stop the start.
        ("UCX_TCP_PORT_RANGE", "0".into()),
    ])
}

fn ucx_within_host() -> Variables {
    // UCX opens every device that a module finds, and only then asks whether it may use it.
    let modules = match Names::of_variable("UCX_MODULES") {
        Names::Only(_) => Names::Except(Vec::new()),
        except => except,
    };
    vec![
        ("UCX_MODULES", modules.without("ib").without("rdmacm").to_string()),
        // For a build of UCX that has its modules linked in.
        ("UCX_NET_DEVICES", String::new()),
        // Otherwise it warns of the RDMA transports in UCX_TLS, which are absent by design.
        ("UCX_WARN_INVALID_CONFIG", "n".into()),
    ]
}

fn ucx_with_tcp(listen: &[IpAddr]) -> Variables {
    let mut variables = Variables::new();
    // UCX takes an interface's first address of the first family that it has.
    let beyond: Vec<_> = listen.iter().filter(|ip| !ip.is_loopback()).collect();
    if !beyond.is_empty() && beyond.iter().all(|ip| ip.is_ipv4()) {
        variables.push(("UCX_TCP_AF_PRIO", "inet".into()));
    } else if !beyond.is_empty() && beyond.iter().all(|ip| ip.is_ipv6() && !ip.is_unspecified()) {
        variables.push(("UCX_TCP_AF_PRIO", "inet6".into()));
    }
    if listen.iter().any(IpAddr::is_unspecified) {
        return variables;
    }
    // A container's sysfs also shows ports that it cannot open.
    let nics = Topology::of_this_machine().nics;
    let ports = nics.iter().filter(|nic| nic.is_usable()).map(|nic| nic.name());
    let candidates = interfaces_of(listen).into_iter().chain(ports);
    let mut devices = Names::of_variable("UCX_NET_DEVICES").among(candidates);
    devices.truncate(MAX_DEVICES);
    variables.push(("UCX_NET_DEVICES", devices.join(",")));
    // UCX would pass over a bridge, even one that is named.
    variables.push(("UCX_TCP_BRIDGE_ENABLE", "y".into()));
    variables
}

fn libfabric_without_tcp() -> Result<Variables, Unavailable> {
    let given = std::env::var("FI_PROVIDER").unwrap_or_default();
    match Names::parse(&given.to_lowercase()).among(FABRIC_PROVIDERS).join(",") {
        none if none.is_empty() => Err(Unavailable::OnlyTcp(format!("FI_PROVIDER={given}"))),
        providers => Ok(vec![("FI_PROVIDER", providers)]),
    }
}

/// Each of its providers for TCP takes one interface, and by default the first that it finds.
fn libfabric_with_tcp(listen: &[IpAddr]) -> Variables {
    if listen.iter().any(IpAddr::is_unspecified) {
        return Variables::new();
    }
    let interfaces = interfaces_of(listen);
    let choose = |variable| {
        let named = Names::of_variable(variable).among(&interfaces);
        (variable, named.iter().chain(&interfaces).next().map_or("lo".into(), String::clone))
    };
    ["FI_TCP_IFACE", "FI_SOCKETS_IFACE"].map(choose).into()
}

/// The interfaces that have these addresses, in their order.
fn interfaces_of(addresses: &[IpAddr]) -> Vec<String> {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let mut names = Vec::new();
    for ip in addresses {
        // All of 127.0.0.0/8 is local, though the interface lists only one address of it.
        let has_it = |one: &&if_addrs::Interface| match ip.is_loopback() {
            true => one.name == "lo",
            false => one.ip() == *ip,
        };
        // An address with a label is listed under that, such as `eth0:1`.
        let name = all.iter().find(has_it).and_then(|one| one.name.split(':').next());
        if let Some(name) = name.map(String::from).filter(|name| !names.contains(name)) {
            names.push(name);
        }
    }
    names
}
