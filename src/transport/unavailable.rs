//! Why a device has no NIXL agent. Each message ends in its fix, after a semicolon.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use super::{descriptors::Shortage, settings::NixlBackend};
use crate::handoff::{Device, Failure, Reason};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("not loaded, because of --transport tcp")]
    NotWanted,
    #[error("no pool has been attached on {0}")]
    NoPool(Device),
    #[error(
        "NIXL is not loaded, since the process had threads before its ports could be confined; \
         start the sidecar without LD_PRELOAD"
    )]
    Unconfined,
    /// It holds the variable and its value.
    #[error(
        "{0} leaves NIXL no fabric, and only --transport nixl lets it use TCP; unset that variable"
    )]
    OnlyTcp(String),
    #[error(
        "libfabric is not loaded, since TLS cannot encrypt its fabric; add --trust-fabric to use it"
    )]
    Untrusted,
    /// The file is not there, or is not NIXL.
    #[error(
        "NIXL cannot be loaded from {} ({why}); install it with `pip install --no-deps nixl-cu12` \
         (or nixl-cu13), or point --nixl-library at libnixl_capi.so",
        path.display()
    )]
    NotInstalled { path: PathBuf, why: String },
    /// NIXL or its plugin is there, and the system lacks a library that it links to.
    #[error(
        "{} needs {library}, which the loader cannot find; install {}",
        path.display(),
        package_of(library)
    )]
    MissingLibrary { path: PathBuf, library: String },
    /// The system's copy of a library lacks a symbol, or a version of one.
    #[error(
        "{} needs a newer library than the loader found ({why}); upgrade that library, or use an \
         older NIXL",
        path.display()
    )]
    OldLibrary { path: PathBuf, why: String },
    #[error(
        "NIXL has no {backend} plugin ({why}); install the makers' wheel, or set NIXL_PLUGIN_DIR"
    )]
    NoPlugin { backend: NixlBackend, why: String },
    /// It ended, or hung, the process that tried it for the sidecar.
    #[error(
        "NIXL {how} when it was tried in a process of its own, with {verbs}; check that the RDMA \
         libraries are all of one release, and report it with the output of `kvferry doctor`"
    )]
    Crashed { how: String, verbs: String },
    /// What that process reported, with its fix.
    #[error("{why}")]
    Tried { why: String, has_loaded: bool },
    #[error(
        "UCX cannot start ({0}); check UCX_TLS and UCX_NET_DEVICES against this machine's devices, \
         of which TCP may use only those of --listen, and only under --transport nixl"
    )]
    Ucx(String),
    #[error(
        "libfabric cannot start ({0}); NIXL drives only its efa and cxi providers, so check \
         `fi_info -p efa`, or use --nixl-backend ucx"
    )]
    Libfabric(String),
    #[error(
        "UCX_TCP_PORT_RANGE={}-{} has {free} free on {device}, and NIXL needs {needed} more ports \
         there; widen the range, or unset it",
        range.start(),
        range.end()
    )]
    Ports { range: RangeInclusive<u16>, device: String, free: usize, needed: usize },
    #[error(transparent)]
    Descriptors(#[from] Shortage),
    #[error(
        "NIXL has not started after {0:?}; check that UCX's TCP_PORT_RANGE has ports free, and the \
         kernel's log for a device that hangs"
    )]
    Hung(Duration),
    #[error(
        "NIXL cannot register {bytes} bytes of staging on the host ({why}); raise the locked-memory \
         limit (ulimit -l, or CAP_IPC_LOCK), or lower --staging-size"
    )]
    HostMemory { bytes: u64, why: String },
    #[error(
        "NIXL cannot use GPU memory ({0}); GPUDirect needs `modprobe nvidia_peermem` or the open \
         driver's dma-buf, and UCX needs libnvidia-ml.so.1, and cuda_copy if UCX_TLS is set"
    )]
    GpuMemory(String),
    #[error(
        "--gpu-nics names no usable NIC for {0}; name ports that are up, in /dev/infiniband and within \
         UCX_NET_DEVICES"
    )]
    NoNamedNic(Device),
    #[error(
        "there is no usable RDMA device, so the data would go over TCP ({0}); give the sidecar \
         /dev/infiniband and the vendor's verbs provider, or use --transport auto"
    )]
    NoRdma(String),
    /// A call that has no ordinary reason to fail.
    #[error("NIXL cannot {action} ({why}); read the sidecar's log")]
    Call { action: &'static str, why: String },
}

impl Unavailable {
    /// Whether NIXL itself has loaded, so that the fault is its backend's.
    pub fn has_loaded(&self) -> bool {
        match self {
            Self::NotInstalled { .. } | Self::MissingLibrary { .. } | Self::OldLibrary { .. } => {
                false
            }
            Self::Tried { has_loaded, .. } => *has_loaded,
            _ => true,
        }
    }

    /// For `map_err`.
    pub(super) fn call<E: ToString>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::Call { action, why: error.to_string() }
    }
}

impl From<Unavailable> for Failure {
    fn from(why: Unavailable) -> Self {
        match why {
            Unavailable::Descriptors(_) | Unavailable::Ports { .. } => {
                Reason::Overloaded.because(why)
            }
            _ => Reason::TransportError.because(why),
        }
    }
}

/// What provides the libraries that the makers' wheel leaves to the system.
fn package_of(library: &str) -> &'static str {
    match library.split('.').next().unwrap_or_default() {
        "libssl" | "libcrypto" => "OpenSSL (libssl3 on Debian and Ubuntu)",
        "libz" => "zlib (zlib1g on Debian and Ubuntu)",
        "libstdc++" => "the C++ runtime (libstdc++6 on Debian and Ubuntu)",
        "libfabric" => "libfabric (on AWS, the EFA installer's), and run ldconfig",
        "libhwloc" => "hwloc (libhwloc15 on Debian and Ubuntu)",
        "libcudart" => "that CUDA runtime, and run ldconfig",
        "libcuda" => "NVIDIA's driver, or give the container a GPU",
        _ => "the package that has it, and run ldconfig",
    }
}
