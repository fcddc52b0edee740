//! ZMQ's `tcp://` and `ipc://` endpoints, and the streams behind them.

use std::{
    fmt, fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

const MAX_HOST_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 107;

pub type Stream = Either<TcpStream, UnixStream>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// The host may be `*`, and is bracketed if it is an IPv6 address.
    Tcp(String, u16),
    /// A path, or `@` and a name in the abstract namespace.
    Ipc(String),
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tcp = || {
            let (host, port) = text.strip_prefix("tcp://")?.rsplit_once(':')?;
            let port = port.parse().ok().filter(|&port| port != 0)?;
            (1..=MAX_HOST_BYTES).contains(&host.len()).then(|| Self::Tcp(host.into(), port))
        };
        let ipc = || {
            let path = text.strip_prefix("ipc://")?;
            (path.starts_with(['/', '@']) && path.len() <= MAX_PATH_BYTES)
                .then(|| Self::Ipc(path.into()))
        };
        tcp().or_else(ipc).ok_or_else(|| {
            format!(
                "{text:.300} is not an endpoint; use tcp://HOST:PORT with a port above 0, or \
                 ipc://PATH with an absolute path of at most {MAX_PATH_BYTES} bytes"
            )
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "tcp://{host}:{port}"),
            Self::Ipc(path) => write!(f, "ipc://{path}"),
        }
    }
}

impl Endpoint {
    /// The host `*` is taken as this machine, so that an engine's own setting can be passed on.
    pub(super) async fn connect(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(host, port) => {
                prompt(TcpStream::connect(address(host, "127.0.0.1", *port)).await?)
            }
            Self::Ipc(path) => Ok(Either::Right(UnixStream::connect(socket_path(path)).await?)),
        }
    }

    /// A stale socket file does not block this, and a live one is never stolen.
    pub(super) async fn bind(&self) -> io::Result<Listener> {
        match self {
            Self::Tcp(host, port) => {
                Ok(Listener::Tcp(TcpListener::bind(address(host, "0.0.0.0", *port)).await?))
            }
            Self::Ipc(path) => {
                let path = socket_path(path);
                if is_stale(&path).await {
                    fs::remove_file(&path)?;
                }
                Ok(Listener::Ipc(UnixListener::bind(&path)?, path))
            }
        }
    }
}

fn address(host: &str, star: &str, port: u16) -> String {
    format!("{}:{port}", if host == "*" { star } else { host })
}

fn socket_path(path: &str) -> PathBuf {
    path.strip_prefix('@').map_or_else(|| path.into(), |name| format!("\0{name}").into())
}

fn prompt(stream: TcpStream) -> io::Result<Stream> {
    stream.set_nodelay(true)?;
    // Frees the place of a router whose machine has gone.
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    Ok(Either::Left(stream))
}

async fn is_stale(path: &Path) -> bool {
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(refused)
}

pub(super) enum Listener {
    Tcp(TcpListener),
    Ipc(UnixListener, PathBuf),
}

impl Listener {
    pub async fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(listener) => prompt(listener.accept().await?.0),
            Self::Ipc(listener, _) => Ok(Either::Right(listener.accept().await?.0)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Ipc(_, path) = self {
            fs::remove_file(path).ok();
        }
    }
}
