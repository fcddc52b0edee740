//! Tickets. They pass through routers and HTTP clients, so nothing in one is trusted until parsed.

use std::{fmt, net::Ipv6Addr, str::FromStr, sync::Arc};

use serde_json::{Map, Value};
use sha2::{Digest as _, Sha256};

use super::{Failure, Reason, limits};
use crate::layout::Tokens;

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EngineId(Arc<str>);

impl EngineId {
    pub fn new(name: &str) -> Result<Self, String> {
        if !(1..=limits::NAME_BYTES).contains(&name.len()) {
            return Err(format!("an engine id must have 1 to {} bytes", limits::NAME_BYTES));
        }
        Ok(Self(name.into()))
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
    fn new(engine: &EngineId, id: &str, derived: bool) -> Self {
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
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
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
            _ => Err(format!(
                "{:?} is not HOST:PORT with a port from 1 to 65535; write IPv6 as [::1]:7400",
                text.chars().take(80).collect::<String>()
            )),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Ticket {
    pub key: Key,
    /// Each producer sidecar, with the number of the engine's ranks that it serves.
    pub sidecars: Vec<(Address, u32)>,
    pub num_tokens: Tokens,
}

impl Ticket {
    pub fn parse(json: &[u8]) -> Result<Self, Failure> {
        Self::read(json).map_err(|why| {
            Reason::BadTicket.because(format!(
                "the ticket {why}; pass on prefill's kv_transfer_params whole and unchanged"
            ))
        })
    }

    fn read(json: &[u8]) -> Result<Self, String> {
        if json.len() > limits::TICKET_BYTES {
            return Err(format!("is over the limit of {} bytes", limits::TICKET_BYTES));
        }
        let value: Value =
            serde_json::from_slice(json).map_err(|e| format!("is not JSON ({e})"))?;
        if depth(&value) > limits::TICKET_DEPTH {
            return Err(format!("is nested deeper than {} levels", limits::TICKET_DEPTH));
        }
        let body =
            value.get("kvferry").and_then(Value::as_object).ok_or("has no \"kvferry\" object")?;
        let version = whole_number(body, "version", u32::MAX)?;
        if version != VERSION {
            return Err(format!("has version {version}, and this sidecar reads version {VERSION}"));
        }
        let engine = EngineId::new(text(body, "engine_id")?)?;
        let derived = match body.get("derived") {
            None | Some(Value::Null) => false,
            Some(flag) => flag.as_bool().ok_or("needs \"derived\" to be true or false")?,
        };
        let id = TicketId::new(&engine, text(body, "id")?, derived);
        let addresses = (body.get("addresses").and_then(Value::as_array))
            .filter(|list| (1..=limits::RANKS).contains(&list.len()))
            .ok_or(format!("needs \"addresses\": a list of 1 to {}", limits::RANKS))?;
        let mut sidecars: Vec<(Address, u32)> = Vec::new();
        for address in addresses {
            let address = address.as_str().ok_or("has an address that is not a string")?;
            let address = address.parse().map_err(|why| format!("has a bad address: {why}"))?;
            match sidecars.iter_mut().find(|(known, _)| *known == address) {
                Some((_, ranks)) => *ranks += 1,
                None => sidecars.push((address, 1)),
            }
        }
        let num_tokens = Tokens(whole_number(body, "num_tokens", Tokens::MAX.0)?);
        Ok(Self { key: Key { engine, id }, sidecars, num_tokens })
    }
}

fn text<'a>(body: &'a Map<String, Value>, name: &str) -> Result<&'a str, String> {
    (body.get(name).and_then(Value::as_str))
        .filter(|text| (1..=limits::NAME_BYTES).contains(&text.len()))
        .ok_or_else(|| format!("needs {name:?}: a string of 1 to {} bytes", limits::NAME_BYTES))
}

/// Some routers turn integers into floats.
fn whole_number(body: &Map<String, Value>, name: &str, most: u32) -> Result<u32, String> {
    (body.get(name).and_then(Value::as_f64))
        .filter(|number| number.fract() == 0.0 && (1.0..=f64::from(most)).contains(number))
        .map(|number| number as u32)
        .ok_or_else(|| format!("needs {name:?}: a whole number from 1 to {most}"))
}

/// The parser has already bounded the recursion.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(items) => 1 + items.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
