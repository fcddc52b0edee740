//! A `kvferry serve` child, and what it costs.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io::{self, Read, Seek},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::process::{Child, PARENT};
use crate::{
    client,
    memory::proc_bytes,
    wire::{
        http2::Channel,
        pb::{self, admin_client::AdminClient},
    },
};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);
/// Leaves room in a socket's path, which may have 103 bytes.
const MAX_TEMP_DIR_BYTES: usize = 70;
const MAX_LOG_BYTES: u64 = 4096;
/// The only variables of ours that a sidecar of the rig is given.
const INHERITED: [&str; 6] = [
    "KVFERRY_NIXL_LIBRARY",
    "KVFERRY_NIXL_BACKEND",
    "KVFERRY_GPU_NICS",
    "KVFERRY_NUMA",
    "KVFERRY_LOG",
    PARENT,
];

#[derive(Clone, Serialize, Deserialize)]
pub struct SidecarSpec {
    pub transport: String,
    pub staging_bytes: Option<u64>,
    #[serde(default)]
    pub cache_bytes: u64,
}

/// The address that a worker's sidecars listen on, and the only other one that they talk to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Network {
    pub here: IpAddr,
    pub there: IpAddr,
}

impl Network {
    pub const LOOPBACK: Self =
        Self { here: IpAddr::V4(Ipv4Addr::LOCALHOST), there: IpAddr::V4(Ipv4Addr::LOCALHOST) };

    /// The two ends of a connection.
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        let (here, there) = (stream.local_addr()?.ip(), stream.peer_addr()?.ip());
        Ok(Self { here: here.to_canonical(), there: there.to_canonical() })
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Since it was last asked.
    pub cpu_seconds: f64,
    /// Since the sidecar started, mapped pools aside.
    pub peak_bytes: u64,
}

/// A new folder whose path is short enough for a socket's.
pub fn socket_folder() -> anyhow::Result<TempDir> {
    let parent = Some(env::temp_dir()).filter(|dir| dir.as_os_str().len() <= MAX_TEMP_DIR_BYTES);
    let parent = parent.unwrap_or_else(|| "/tmp".into());
    (tempfile::Builder::new().prefix("kvferry-").tempdir_in(parent))
        .context("cannot make a folder for sockets; set TMPDIR to a writable one")
}

/// Killed when dropped.
pub struct Sidecar {
    child: Child,
    admin: AdminClient<Channel>,
    cpu_nanos: HashMap<PathBuf, u64>,
}

impl Sidecar {
    /// Once it and its ranks are connected, nothing needs `socket` or its folder any more.
    pub async fn start(
        socket: &Path,
        spec: &SidecarSpec,
        network: Network,
    ) -> anyhow::Result<Self> {
        let mut log = File::create_new(socket.with_extension("log"))?;
        let stderr = log.try_clone()?;
        let mut child = Child::spawn(Signal::KILL, |command| {
            command.arg("serve").arg("--socket").arg(socket);
            command.arg(format!("--listen={}", SocketAddr::new(network.here, 0)));
            command.arg(format!("--peer-allow={},{}", network.here, network.there));
            command.arg(format!("--transport={}", spec.transport));
            command.args(spec.staging_bytes.map(|bytes| format!("--staging-size={bytes}")));
            command.arg(format!("--cache-size={}", spec.cache_bytes));
            // The pages are made up, so swap may have them.
            command.arg("--trust-swap");
            // A busy machine should make a run slow, not break it.
            command.args(["--lease-ttl=5m", "--stall-timeout=30s", "--lookup-timeout=6s"]);
            // In a pod these are the real sidecar's settings, such as its ports.
            for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
                if name.starts_with("KVFERRY_") && !INHERITED.contains(&name.as_str()) {
                    command.env_remove(name);
                }
            }
            if env::var_os("KVFERRY_LOG").is_none() {
                command.env("KVFERRY_LOG", "warn").stderr(stderr);
            }
        })?;
        let answers = async {
            loop {
                if let Some(status) = child.exited() {
                    let mut said = Vec::new();
                    log.rewind()?;
                    log.take(MAX_LOG_BYTES).read_to_end(&mut said)?;
                    let said = String::from_utf8_lossy(&said).replace("kvferry: ", "");
                    bail!("a sidecar did not start ({status}): {}", said.trim());
                }
                if let Ok(mut admin) = client::admin(socket).await
                    && admin.ping(pb::Empty {}).await.is_ok()
                {
                    return Ok(admin);
                }
                sleep(POLL).await;
            }
        };
        let admin = timeout(PATIENCE, answers)
            .await
            .with_context(|| format!("a sidecar did not start in {PATIENCE:?}"))??;
        Ok(Self { child, admin, cpu_nanos: HashMap::new() })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The first status that `is_done` accepts.
    pub async fn wait_for(
        &mut self,
        what: &str,
        is_done: impl Fn(&pb::SidecarStatus) -> bool,
    ) -> anyhow::Result<pb::SidecarStatus> {
        let poll = async {
            loop {
                let status = self.admin.status(pb::Empty {}).await;
                match status.ok().context("a sidecar has died; KVFERRY_LOG=info shows its log")? {
                    status if is_done(status.get_ref()) => return Ok(status.into_inner()),
                    _ => sleep(POLL).await,
                }
            }
        };
        timeout(PATIENCE, poll).await.with_context(|| format!("waited {PATIENCE:?} for {what}"))?
    }

    /// `pool_bytes` is the total of the host pools that it has mapped.
    pub fn usage(&mut self, pool_bytes: u64) -> anyhow::Result<Usage> {
        let folder = PathBuf::from(format!("/proc/{}", self.pid()));
        // By thread, because the process's own total counts in ticks of 10 ms.
        let threads = fs::read_dir(folder.join("task"))?.flatten().map(|thread| thread.path());
        let now = threads.filter_map(|thread| cpu_nanos(&thread).map(|nanos| (thread, nanos)));
        let before = std::mem::replace(&mut self.cpu_nanos, now.collect());
        let spent = (self.cpu_nanos.iter())
            .map(|(thread, nanos)| nanos.saturating_sub(before.get(thread).copied().unwrap_or(0)));

        // Pools stay resident from their first use, so they were part of the peak.
        let status = fs::read_to_string(folder.join("status"))?;
        let pools = proc_bytes(&status, "RssShmem").unwrap_or(pool_bytes).min(pool_bytes);
        let peak = proc_bytes(&status, "VmHWM").or_else(|| proc_bytes(&status, "VmRSS"));
        let peak = peak.context("a sidecar has died; KVFERRY_LOG=info shows its log")?;
        let cpu_seconds = spent.sum::<u64>() as f64 / 1e9;
        Ok(Usage { cpu_seconds, peak_bytes: peak.saturating_sub(pools) })
    }
}

fn cpu_nanos(thread: &Path) -> Option<u64> {
    if let Ok(schedstat) = fs::read_to_string(thread.join("schedstat")) {
        return schedstat.split(' ').next()?.parse().ok();
    }
    let stat = fs::read_to_string(thread.join("stat")).ok()?;
    let user_and_system = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = user_and_system.filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    Some(ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second()))
}
