//! Finding this user's sidecars, for commands that were given no socket.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

/// The flags and the type of a listening `SOCK_SEQPACKET`, as the kernel lists them.
const LIFELINES: [&str; 2] = ["00010000", "0005"];

/// The socket that was given, or else that of each sidecar of this user's in this network namespace.
///
/// They are known by the socket for lifelines beside them, so that no other program's is called.
pub fn given_or_found(given: Option<&Path>) -> Vec<PathBuf> {
    if let Some(given) = given {
        return vec![given.into()];
    }
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let user = rustix::process::geteuid().as_raw();
    let is_ours = |path: &PathBuf| {
        let found = fs::metadata(path);
        found.is_ok_and(|it| it.file_type().is_socket() && it.uid() == user)
    };
    let table = String::from_utf8_lossy(&table);
    let found: BTreeSet<_> = table.lines().filter_map(beside_lifelines).filter(is_ours).collect();
    found.into_iter().collect()
}

/// A row has seven columns, and then a path that may have spaces.
fn beside_lifelines(row: &str) -> Option<PathBuf> {
    let columns: Vec<_> = row.split_whitespace().collect();
    let path = row[row.find(" /")? + 1..].strip_suffix(".mem")?;
    (columns.get(3..5)? == LIFELINES).then(|| path.into())
}
