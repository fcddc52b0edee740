//! The settings for reaching other sidecars, which `serve` and `doctor` share.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{anyhow, bail, ensure};
use clap::{ArgAction, builder::BoolishValueParser};
use ipnet::IpNet;

use crate::{
    handoff::{Address, Timing},
    memory::{Staging, cuda::Numa},
    node::Settings,
    session::Checksums,
    transport::{
        self, AllowList, Dialler, Mode, NixlBackend,
        nixl::{self, Reach},
        tls::{Files, ServerName, Tls},
        topology::NicRule,
    },
    values,
};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Between sidecars")]
pub struct Args {
    /// How bytes move between sidecars
    #[arg(long, env = "KVFERRY_TRANSPORT", default_value = "auto", ignore_case = true)]
    pub transport: Mode,
    /// Where ranges are checked against a checksum; they are if either sidecar asks for it
    #[arg(long, env = "KVFERRY_CHECKSUM", default_value = "auto", ignore_case = true)]
    checksum: Checksums,
    /// How long a peer may be silent before its loads end; too short, and a busy peer fails them
    #[arg(long, env = "KVFERRY_STALL_TIMEOUT", default_value = "5s", value_name = "TIME", value_parser = values::duration)]
    pub stall_timeout: Duration,
    /// How long a lookup waits for another engine's sidecar to say what it shares
    #[arg(long, env = "KVFERRY_LOOKUP_TIMEOUT", default_value = "200ms", value_name = "TIME", value_parser = values::duration)]
    lookup_timeout: Duration,
    /// A load or a fetch that takes this long is logged, with its peer and its longest phase
    #[arg(long, env = "KVFERRY_SLOW_LOAD", default_value = "1s", value_name = "TIME", value_parser = values::duration)]
    slow_load: Duration,
    /// Memory for slots, on each GPU and on the host
    #[arg(long, env = "KVFERRY_STAGING_SIZE", default_value = Staging::DEFAULT_SIZE, value_name = "SIZE", value_parser = values::size)]
    pub staging_size: u64,
    /// A network that other sidecars may be in, checked on every connection in or out; repeatable
    #[arg(long, env = "KVFERRY_PEER_ALLOW", default_value = "127.0.0.0/8,::1/128", value_name = "CIDR", value_delimiter = ',', value_parser = values::network)]
    peer_allow: Vec<IpNet>,
    /// libnixl_capi.so, or its folder [default: the makers' wheel, then the library path]
    #[arg(long, env = "KVFERRY_NIXL_LIBRARY", value_name = "PATH")]
    pub nixl_library: Option<PathBuf>,
    /// The library under NIXL; sidecars that differ in it cannot use NIXL with each other
    #[arg(long, env = "KVFERRY_NIXL_BACKEND", default_value = "ucx", ignore_case = true)]
    pub nixl_backend: NixlBackend,
    /// The RDMA NICs of each GPU: auto for its nearest, all, or GPU=NIC+NIC with a GPU's number,
    /// UUID or PCI address; repeatable
    #[arg(
        long,
        env = "KVFERRY_GPU_NICS",
        default_value = "auto",
        value_name = "RULE",
        value_delimiter = ','
    )]
    pub gpu_nics: Vec<NicRule>,
    /// Where each GPU's threads and host slots go
    #[arg(long, env = "KVFERRY_NUMA", default_value = "auto", ignore_case = true)]
    pub numa: Numa,
    /// This sidecar's PEM certificate chain; turns on mutual TLS, and is read again when it changes
    #[arg(long, env = "KVFERRY_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its PEM key
    #[arg(long, env = "KVFERRY_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The PEM authorities that peers' certificates must come from
    #[arg(long, env = "KVFERRY_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A name that every peer's certificate must have [default: a producer's must have the host
    /// that the ticket names]
    #[arg(long, env = "KVFERRY_TLS_NAME", value_name = "NAME", value_parser = name)]
    tls_name: Option<ServerName<'static>>,
    /// With TLS, lets `auto` use RDMA and multi-node NVLink, which are not encrypted
    #[arg(long, env = "KVFERRY_TRUST_FABRIC", default_value = "false", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    trust_fabric: bool,
}

/// What is said when [`Args::avoids_fabric`].
pub const AVOIDS_FABRIC: &str = "with TLS, pages between hosts go encrypted over tcp, and no RDMA \
    device or multi-node NVLink is used; --trust-fabric would use them, unencrypted";

fn name(text: &str) -> Result<ServerName<'static>, &'static str> {
    ServerName::try_from(text.to_owned()).map_err(|_| "write a DNS name, such as kvferry.internal")
}

impl Args {
    /// Whether TLS keeps `auto` off every network but its own connections.
    pub fn avoids_fabric(&self) -> bool {
        self.transport == Mode::Auto && self.tls_cert.is_some() && !self.trust_fabric
    }

    pub fn allows(&self, peer: IpAddr) -> bool {
        AllowList(self.peer_allow.clone()).allows(peer)
    }

    /// Holds NIXL to what these settings allow. Call it before any thread is started.
    pub fn confine_nixl(&self, listen: &[IpAddr]) {
        let reach = match self.transport {
            Mode::Nixl => Reach::Tcp(listen.iter().map(IpAddr::to_canonical).collect()),
            _ if self.avoids_fabric() => Reach::Host,
            _ => Reach::Fabric,
        };
        nixl::prepare_environment(self.nixl_backend, reach);
    }

    pub fn settings(&self, advertise: Address, lease: Timing) -> anyhow::Result<Settings> {
        ensure!(
            self.staging_size >= Staging::MIN_BYTES,
            "--staging-size is {} bytes, and must be at least 1MiB; give it a unit",
            self.staging_size
        );
        ensure!(
            self.nixl_backend == NixlBackend::Ucx
                || self.gpu_nics.iter().all(|rule| *rule == NicRule::Auto),
            "--gpu-nics cannot steer --nixl-backend libfabric, which takes each GPU's nearest NICs \
             by itself; leave it at auto"
        );
        Ok(Settings {
            advertise,
            also_advertise: Vec::new(),
            lease,
            lookup_timeout: self.lookup_timeout,
            slow_load: self.slow_load,
            cache_bytes: 0,
            reuse_from: Vec::new(),
            drain_timeout: Duration::ZERO,
            checksums: self.checksum,
            dialler: Dialler {
                allow: Arc::new(AllowList(self.peer_allow.clone())),
                tls: self.tls()?.map(Arc::new),
                stall: self.stall_timeout,
            },
            transports: transport::Settings {
                mode: self.transport,
                is_within_host: self.avoids_fabric(),
                staging_bytes: self.staging_size,
                nixl_library: self.nixl_library.clone(),
                nixl_backend: self.nixl_backend,
                gpu_nics: self.gpu_nics.clone(),
                numa: self.numa,
            },
        })
    }

    fn tls(&self) -> anyhow::Result<Option<Tls>> {
        match (self.tls_cert.clone(), self.tls_key.clone(), self.tls_ca.clone()) {
            (None, None, None) if self.tls_name.is_none() => Ok(None),
            (Some(cert), Some(key), Some(ca)) => {
                let tls = Tls::load(Files { cert, key, ca }, self.tls_name.clone());
                tls.map(Some).map_err(|why| anyhow!(why))
            }
            _ => {
                bail!("TLS needs all of --tls-cert, --tls-key and --tls-ca; give the rest, or none")
            }
        }
    }
}
