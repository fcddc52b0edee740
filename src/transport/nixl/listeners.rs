//! Finds the ports that NIXL opens, and makes the kernel close connections from vanished hosts.
//!
//! UCX sets no keep-alive on the TCP connections that it accepts, so those of a host that went away
//! without a word would stay for good. Linux copies these options from a listener to what it accepts.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
};

use rustix::net::{getsockname, sockopt};

use crate::transport::timing::{KERNEL_PROBES, UCX_FIRST_PROBE, UCX_NEXT_PROBE};

/// Runs a call into UCX, and sets the options on each listener that appears meanwhile.
pub(super) fn with_keep_alive<T>(call: impl FnOnce() -> T) -> T {
    let before = listeners();
    let result = call();
    for &fd in listeners().difference(&before) {
        let socket = borrow(fd);
        let limit = UCX_FIRST_PROBE + UCX_NEXT_PROBE * KERNEL_PROBES;
        // These fail on a listener that is not TCP's, and that one needs none of them.
        sockopt::set_tcp_keepidle(socket, UCX_FIRST_PROBE)
            .and_then(|()| sockopt::set_tcp_keepintvl(socket, UCX_NEXT_PROBE))
            .and_then(|()| sockopt::set_tcp_user_timeout(socket, limit.as_millis() as u32))
            .and_then(|()| sockopt::set_socket_keepalive(socket, true))
            .ok();
    }
    result
}

/// Runs a call, and also returns the addresses of the ports that appear meanwhile.
pub(super) fn opened_by<T>(call: impl FnOnce() -> T) -> (T, BTreeSet<IpAddr>) {
    let before = listeners();
    let result = call();
    let address = |fd: &i32| SocketAddr::try_from(getsockname(borrow(*fd)).ok()?).ok();
    (result, listeners().difference(&before).filter_map(address).map(|one| one.ip()).collect())
}

fn listeners() -> BTreeSet<i32> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    fds.filter(|fd| sockopt::socket_acceptconn(borrow(*fd)).unwrap_or(false)).collect()
}

fn borrow(fd: i32) -> BorrowedFd<'static> {
    // SAFETY: another thread may close the descriptor or reuse its number. It is given only to calls
    // on a socket's options and name, which then fail, or at worst turn on keep-alives for another socket.
    unsafe { BorrowedFd::borrow_raw(fd) }
}
