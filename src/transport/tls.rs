//! Mutual TLS between sidecars, with certificates that are replaced while the sidecar runs.
//!
//! Every connection makes a full TLS 1.3 handshake against the files as they were last read, so an
//! authority that has been removed is never trusted through a resumed session.

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{io::BufReader, net::TcpStream, time::timeout};
pub use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        self, ClientConfig, RootCertStore, ServerConfig,
        client::{Resumption, verify_server_name},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::{ParsedCertificate, WebPkiClientVerifier},
        version::TLS13,
    },
};
use tokio_util::either::Either;

use super::timing::CERTIFICATE_RELOAD;
use crate::handoff::{Address, Failure, Reason};

/// The first byte of a TLS connection.
pub const HANDSHAKE: u8 = 0x16;
/// rustls asks its socket for 4 KiB at a time.
const READ_BUFFER_BYTES: usize = 64 << 10;

pub type Sealed = TlsStream<BufReader<TcpStream>>;
/// A connection to a peer, plain or under TLS.
pub type Link = Either<TcpStream, Box<Sealed>>;

/// PEM files.
#[derive(Clone, Debug)]
pub struct Files {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub ca: PathBuf,
}

type Contents = [Vec<u8>; 3];

pub struct Tls {
    files: Files,
    /// What every peer's certificate must name. Without it, a producer's must name the host dialled.
    name: Option<ServerName<'static>>,
    ends: Mutex<(TlsConnector, TlsAcceptor)>,
    loaded: Mutex<Contents>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

impl Tls {
    pub fn load(files: Files, name: Option<ServerName<'static>>) -> Result<Self, String> {
        let contents = files.read()?;
        let ends = Mutex::new(files.configure(&contents)?);
        Ok(Self { files, name, ends, loaded: Mutex::new(contents) })
    }

    /// Takes up changed files, for ever. A half-finished rotation leaves the old ones in use.
    pub async fn follow_rotation(self: Arc<Self>) {
        let mut complaint = None;
        loop {
            tokio::time::sleep(CERTIFICATE_RELOAD).await;
            let tls = self.clone();
            let Ok(result) = tokio::task::spawn_blocking(move || tls.reload()).await else {
                return;
            };
            if let Some(why) = result.as_ref().err().filter(|why| complaint.as_ref() != Some(*why))
            {
                tracing::warn!("keeping the previous certificates: {why}");
            }
            complaint = result.err();
        }
    }

    fn reload(&self) -> Result<(), String> {
        let contents = self.files.read()?;
        if *self.loaded.lock() != contents {
            let ends = self.files.configure(&contents)?;
            (*self.ends.lock(), *self.loaded.lock()) = (ends, contents);
            tracing::info!("reloaded the certificates");
        }
        Ok(())
    }
}

impl Files {
    fn read(&self) -> Result<Contents, String> {
        let read = |flag, path: &Path| {
            fs::read(path)
                .map_err(|error| format!("cannot read {flag} {}: {error}", path.display()))
        };
        Ok([
            read("--tls-cert", &self.cert)?,
            read("--tls-key", &self.key)?,
            read("--tls-ca", &self.ca)?,
        ])
    }

    fn configure(&self, [cert, key, ca]: &Contents) -> Result<(TlsConnector, TlsAcceptor), String> {
        let certificates = |flag, path: &Path, pem| {
            let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            (all.ok().filter(|all| !all.is_empty()))
                .ok_or_else(|| format!("{flag} {} must hold PEM certificates", path.display()))
        };
        let chain = certificates("--tls-cert", &self.cert, cert)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            format!("--tls-key {} must hold a PEM key with no passphrase", self.key.display())
        })?;
        let bad_ca = |why: &dyn fmt::Display| {
            format!("--tls-ca {} is not usable as an authority: {why}", self.ca.display())
        };
        let mut roots = RootCertStore::empty();
        for authority in certificates("--tls-ca", &self.ca, ca)? {
            roots.add(authority).map_err(|error| bad_ca(&error))?;
        }
        // Deprecated for its lack of post-quantum key exchange. aws-lc takes minutes more to build.
        #[allow(deprecated)]
        let (roots, ring) = (Arc::new(roots), Arc::new(rustls::crypto::ring::default_provider()));
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), ring.clone())
            .build()
            .map_err(|e| bad_ca(&e))?;
        let bad_pair = |error: rustls::Error| {
            let (cert, key) = (self.cert.display(), self.key.display());
            format!("--tls-key {key} and --tls-cert {cert} are not a usable pair: {error}")
        };
        let mut server = ServerConfig::builder_with_provider(ring.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(|error| error.to_string())?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(bad_pair)?;
        let mut client = ClientConfig::builder_with_provider(ring)
            .with_protocol_versions(&[&TLS13])
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .map_err(bad_pair)?;
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        // Other gRPC clients insist on it.
        server.alpn_protocols = vec![b"h2".to_vec()];
        Ok((Arc::new(client).into(), Arc::new(server).into()))
    }
}

/// The consumer's end of a connection to `address`.
pub async fn connect(
    tls: Option<&Tls>,
    socket: TcpStream,
    address: &Address,
    patience: Duration,
) -> Result<Link, Failure> {
    let Some(tls) = tls else { return Ok(Either::Left(socket)) };
    let handshake = async {
        let host = || ServerName::try_from(address.host().to_owned()).map_err(io::Error::other);
        let name = tls.name.clone().map_or_else(host, Ok)?;
        let connector = tls.ends.lock().0.clone();
        let socket = BufReader::with_capacity(READ_BUFFER_BYTES, socket);
        timeout(patience, connector.connect(name, socket)).await?
    };
    handshake.await.map(|stream| Either::Right(Box::new(stream.into()))).map_err(
        |error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Reason::PeerNotAllowed.because(format!(
                "the sidecar at {address} is not trusted ({}); its certificate must be current, \
                 come from --tls-ca, and name --tls-name or else that host",
                error.to_string().chars().take(256).collect::<String>()
            )),
            _ => Reason::PeerUnreachable.because(format!(
                "the TLS handshake with {address} failed ({error}); check that it has --tls-cert \
                 too, and that its --peer-allow covers this sidecar"
            )),
        },
    )
}

/// The producer's end. It resolves only for a peer that has proved who it is.
pub async fn accept(
    tls: Option<&Tls>,
    socket: TcpStream,
    patience: Duration,
) -> Result<Link, Failure> {
    let Some(tls) = tls else { return Ok(Either::Left(socket)) };
    let handshake = async {
        let acceptor = tls.ends.lock().1.clone();
        let socket = BufReader::with_capacity(READ_BUFFER_BYTES, socket);
        let stream = timeout(patience, acceptor.accept(socket)).await??;
        if let Some(name) = &tls.name {
            let theirs = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            (theirs.ok_or(rustls::Error::NoCertificatesPresented))
                .and_then(|theirs| verify_server_name(&ParsedCertificate::try_from(theirs)?, name))
                .map_err(io::Error::other)?;
        }
        io::Result::Ok(Either::Right(Box::new(stream.into())))
    };
    handshake.await.map_err(|error| {
        Reason::PeerNotAllowed.because(format!("its TLS handshake failed: {error}"))
    })
}
