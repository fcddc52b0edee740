//! Connecting to other sidecars. Every connection out is made here, and checked here.

use std::{fmt::Display, io, net::IpAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use ipnet::IpNet;
use rustix::net::sockopt;
use tokio::net::{TcpStream, lookup_host};

use super::{
    timing,
    tls::{self, Link, Tls},
};
use crate::{
    handoff::{Address, Reason, limits},
    session::consumer::DialError,
};

/// The addresses that other sidecars may have.
#[derive(Clone, Debug)]
pub struct AllowList(pub Vec<IpNet>);

impl AllowList {
    pub fn allows(&self, address: IpAddr) -> bool {
        // Linux takes the unspecified address to mean this machine, whatever network holds it.
        let address = address.to_canonical();
        !address.is_unspecified() && self.0.iter().any(|net| net.contains(&address))
    }
}

#[derive(Clone, Debug)]
pub struct Dialler {
    pub allow: Arc<AllowList>,
    /// Set if peers must prove who they are.
    pub tls: Option<Arc<Tls>>,
    pub stall: Duration,
}

impl Dialler {
    /// Connects to all of a name's allowed addresses at once, so that a dead one delays nothing.
    /// They are the very addresses that were checked, so the name cannot change in between.
    pub async fn dial(&self, address: &Address) -> Result<TcpStream, DialError> {
        let unreachable = |why: &dyn Display| {
            Reason::PeerUnreachable.because(format!(
                "cannot connect to {address}: {why}; check that the producer's sidecar runs, and \
                 its --advertise"
            ))
        };
        let resolved = lookup_host(address.as_str()).await;
        let resolved = resolved.map_err(|error| DialError::NoRoute(unreachable(&error)))?;
        let (allowed, denied): (Vec<_>, Vec<_>) = resolved.partition(|a| self.allow.allows(a.ip()));
        let mut error = match denied.first() {
            Some(first) => DialError::Forbidden(Reason::PeerNotAllowed.because(format!(
                "the ticket names {address}, and {} is outside --peer-allow; add its network if it \
                 is one of your sidecars",
                first.ip()
            ))),
            None => DialError::NoRoute(unreachable(&"its name has no address")),
        };
        let connects = allowed.into_iter().take(limits::ADDRESSES).map(TcpStream::connect);
        let mut connects: FuturesUnordered<_> = connects.collect();
        while let Some(result) = connects.next().await {
            match result.and_then(|socket| keep_alive(&socket, self.stall).map(|()| socket)) {
                Ok(socket) => return Ok(socket),
                Err(why) if why.kind() == io::ErrorKind::ConnectionRefused => {
                    error = DialError::Refused(unreachable(&why));
                }
                Err(why) if why.kind() == io::ErrorKind::ConnectionReset => {
                    error = DialError::Closed(unreachable(&why));
                }
                Err(_) if matches!(error, DialError::Refused(_)) => {}
                Err(why) => error = DialError::NoRoute(unreachable(&why)),
            }
        }
        Err(error)
    }

    /// Starts TLS on a connection that has been dialled, if TLS is in use.
    pub async fn secure(&self, socket: TcpStream, address: &Address) -> Result<Link, DialError> {
        let link = tls::connect(self.tls.as_deref(), socket, address, self.stall).await;
        link.map_err(|failure| match failure.reason {
            Reason::PeerNotAllowed => DialError::Forbidden(failure),
            _ => DialError::Closed(failure),
        })
    }
}

/// Prepares a connection between sidecars. The kernel closes it some four stall timeouts after the
/// other host has vanished. A host whose sidecar is only frozen still answers, and keeps it.
pub fn keep_alive(socket: &TcpStream, stall: Duration) -> io::Result<()> {
    let period = timing::kernel_probe(stall);
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, period)?;
    sockopt::set_tcp_keepintvl(socket, period)?;
    sockopt::set_tcp_keepcnt(socket, timing::KERNEL_PROBES)?;
    // No probe is sent while bytes are unacknowledged, as the last of an answer often are.
    let limit = timing::unacknowledged(stall).as_millis().min(i32::MAX as u128);
    Ok(sockopt::set_tcp_user_timeout(socket, limit as u32)?)
}

/// Lets a connection's packets pass those of bulk data in this machine's own queues.
pub fn go_first(socket: &TcpStream) {
    // This is `TC_PRIO_INTERACTIVE`, the highest that needs no privilege.
    socket2::SockRef::from(socket).set_priority(6).ok();
}
