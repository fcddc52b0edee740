//! Makes sure that `UCX_TCP_PORT_RANGE` has room before UCX looks, since UCX would look for ever.

use std::{
    env, io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
    thread,
    time::Instant,
};

use rustix::{
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, bind, socket_with},
};

use super::names::Names;
use crate::transport::{
    timing::{PORT_LOCK_RETRY, PORT_LOCK_TIME},
    unavailable::Unavailable,
};

/// An abstract socket's name belongs to a network namespace, just as its ports do.
const LOCK: &str = "kvferry-ucx-ports";

/// While this lives, no other sidecar of this network namespace takes ports of the range.
pub(super) struct Turn {
    _lock: Option<UnixDatagram>,
}

/// Each of UCX's workers listens on one port of each device.
pub(super) fn reserve(workers: usize) -> Result<Turn, Unavailable> {
    let Some(range) = range() else { return Ok(Turn { _lock: None }) };
    let turn = Turn { _lock: lock() };
    let devices = Names::of_variable("UCX_NET_DEVICES");
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    for interface in interfaces.into_iter().filter(|one| devices.allows(&one.name)) {
        let free = range.clone().filter(|port| !is_taken(interface.ip(), *port));
        let free = free.take(workers).count();
        if free < workers {
            return Err(Unavailable::Ports {
                range,
                device: interface.name,
                free,
                needed: workers,
            });
        }
    }
    Ok(turn)
}

/// `None` if the kernel picks the ports, or if UCX will refuse the value by itself.
fn range() -> Option<RangeInclusive<u16>> {
    let text = env::var("UCX_TCP_PORT_RANGE").ok()?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*range.start() > 0).then_some(range)
}

/// A holder that is frozen must not stop the others for good, so they go on without it in the end.
fn lock() -> Option<UnixDatagram> {
    let name = net::SocketAddr::from_abstract_name(LOCK).ok()?;
    let deadline = Instant::now() + PORT_LOCK_TIME;
    loop {
        match UnixDatagram::bind_addr(&name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                thread::sleep(PORT_LOCK_RETRY);
            }
            result => return result.ok(),
        }
    }
}

/// Binds as UCX does, without `SO_REUSEADDR`, so a port whose connections linger is taken too.
fn is_taken(ip: IpAddr, port: u16) -> bool {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    socket.and_then(|socket| bind(socket, &SocketAddr::new(ip, port))) == Err(Errno::ADDRINUSE)
}
