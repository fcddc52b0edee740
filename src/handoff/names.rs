//! The names that a handoff is made of. Each is validated once, when it is made.

use std::{fmt, net::Ipv6Addr, str::FromStr, sync::Arc};

use sha2::{Digest as _, Sha256};

use super::limits;

/// Text that is not the name that it should be.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NameError {
    #[error("an engine id must have 1 to {} bytes", limits::NAME_BYTES)]
    Engine,
    #[error("{0:?} is not HOST:PORT with a port from 1 to 65535; write IPv6 as [::1]:7400")]
    Address(String),
    #[error("a device is \"host\" or a GPU's UUID")]
    Device,
}

/// One start of one sidecar. A restart makes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SidecarId(pub u64);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EngineId(Arc<str>);

impl EngineId {
    /// No engine's id may begin with this.
    pub const CACHE_PREFIX: &str = "kvferry-cache:";

    pub fn new(name: &str) -> Result<Self, NameError> {
        if !(1..=limits::NAME_BYTES).contains(&name.len()) {
            return Err(NameError::Engine);
        }
        Ok(Self(name.into()))
    }

    /// The name under which sidecars serve what they keep of one kind of engine.
    pub fn of_cache(kind: [u8; 16]) -> Self {
        Self(format!("{}{:032x}", Self::CACHE_PREFIX, u128::from_le_bytes(kind)).into())
    }

    pub fn is_cache(&self) -> bool {
        self.0.starts_with(Self::CACHE_PREFIX)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Quoted and escaped, since a ticket can put anything in it.
impl fmt::Debug for EngineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A hash of a ticket's id and engine. It is enough to release a ticket, so it is never printed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TicketId(pub [u8; 16]);

impl TicketId {
    pub(super) fn new(engine: &EngineId, id: &str, derived: bool) -> Self {
        let hash = Sha256::new()
            .chain_update((id.len() as u64).to_le_bytes())
            .chain_update(id)
            .chain_update(engine.as_str())
            .finalize();
        let mut bytes: [u8; 16] = std::array::from_fn(|at| hash[at]);
        bytes[0] = bytes[0] & !1 | u8::from(derived);
        Self(bytes)
    }

    /// Whether others could work the id out, so that knowing it proves nothing.
    pub fn is_derived(self) -> bool {
        self.0[0] & 1 == 1
    }

    /// Names the handoff in logs and traces, alike on every sidecar. The id cannot be got from it.
    pub fn trace_id(self) -> String {
        let hash = Sha256::new().chain_update("trace").chain_update(self.0).finalize();
        format!("{:032x}", u128::from_le_bytes(std::array::from_fn(|at| hash[at])))
    }

    /// A number that all loads of this ticket agree on.
    pub fn salt(self) -> u32 {
        u16::from_le_bytes([self.0[1], self.0[2]]).into()
    }
}

impl fmt::Debug for TicketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TicketId(..)")
    }
}

/// A prompt's identity. It unlocks a derived ticket, so it is never printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// That of a fetch, which proves its prompt by its keys.
    pub const NONE: Self = Self([0; 32]);
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Digest(..)")
    }
}

/// What a producer's sidecar finds a ticket by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub engine: EngineId,
    pub id: TicketId,
}

/// `HOST:PORT`, with a name, an IPv4 address or a bracketed IPv6 address. Safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(Arc<str>);

impl Address {
    /// Without the port, or brackets.
    pub fn host(&self) -> &str {
        self.0.rsplit_once(':').unwrap_or_default().0.trim_matches(['[', ']'])
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Address {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
            Some(inner) => inner.parse::<Ipv6Addr>().is_ok(),
            None => {
                (1..=253).contains(&host.len())
                    && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
            }
        };
        let is_port = |port: &str| {
            port.len() <= 5 && !port.starts_with('+') && port.parse::<u16>().is_ok_and(|p| p > 0)
        };
        match text.rsplit_once(':') {
            Some((host, port)) if is_host(host) && is_port(port) => Ok(Self(text.into())),
            _ => Err(NameError::Address(text.chars().take(80).collect())),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where memory lives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Device {
    Host,
    /// By UUID, since ordinals differ between processes.
    Gpu(Arc<str>),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Gpu(uuid) => uuid,
        })
    }
}

impl FromStr for Device {
    type Err = NameError;

    fn from_str(name: &str) -> Result<Self, NameError> {
        let is_plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        match name {
            "host" => Ok(Self::Host),
            _ if is_plain && (1..=64).contains(&name.len()) => Ok(Self::Gpu(name.into())),
            _ => Err(NameError::Device),
        }
    }
}
