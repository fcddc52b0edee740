//! How much memory this process can still get, and whether it can be swapped out.

use std::{
    fs,
    path::{Path, PathBuf},
};

const CGROUPS: &str = "/sys/fs/cgroup";

/// The files of one version of cgroups: its folder, the limit's name, and the counts in `memory.stat`
/// that cannot be reclaimed. The rest of what a group is charged for is cache, which gives way.
const VERSIONS: [(&str, &str, [&str; 2]); 2] = [
    ("", "memory.max", ["anon", "shmem"]),
    ("memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"]),
];

#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: u64,
    /// Whether it is a container's limit, or another cgroup's, that leaves so little.
    pub is_limited: bool,
}

impl Room {
    pub fn now() -> Self {
        let machine = proc_bytes(&read("/proc/meminfo"), "MemAvailable").unwrap_or(u64::MAX);
        let limited = left_in_groups().unwrap_or(u64::MAX);
        Self { bytes: machine.min(limited), is_limited: limited < machine }
    }
}

/// Whether the machine has swap that this process's cgroups let it use. Kubernetes lets no pod use
/// any by default.
pub fn can_swap() -> bool {
    let forbids = |group: &PathBuf| read(group.join("memory.swap.max")).trim() == "0";
    proc_bytes(&read("/proc/meminfo"), "SwapTotal").is_some_and(|bytes| bytes > 0)
        && !groups("").iter().any(forbids)
}

/// The folders of this process's cgroup and of those above it.
fn groups(controller: &str) -> Vec<PathBuf> {
    let memberships = read("/proc/self/cgroup");
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|one| one == controller).then_some(path)
    });
    let all = own.into_iter().flat_map(|own| Path::new(own.trim_start_matches('/')).ancestors());
    all.map(|group| Path::new(CGROUPS).join(controller).join(group)).collect()
}

/// The least that any of this process's cgroups has left.
fn left_in_groups() -> Option<u64> {
    let of_version = |(controller, limit, counts): (&str, &str, [&str; 2])| {
        groups(controller).iter().filter_map(|group| left_in(group, limit, counts)).min()
    };
    VERSIONS.into_iter().filter_map(of_version).min()
}

fn left_in(group: &Path, limit: &str, counts: [&str; 2]) -> Option<u64> {
    let limit: u64 = read(group.join(limit)).trim().parse().ok()?;
    let stat = read(group.join("memory.stat"));
    let used = stat.lines().filter_map(|line| line.split_once(' '));
    let used =
        used.filter(|(name, _)| counts.contains(name)).flat_map(|(_, bytes)| bytes.parse::<u64>());
    Some(limit.saturating_sub(used.sum()))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The value of a line such as `VmHWM: 1024 kB`.
pub fn proc_bytes(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
