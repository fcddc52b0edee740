//! Sizes, durations, addresses and files, as people write them.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use ipnet::IpNet;
use nix::unistd::Group;

use crate::handoff::{Address, NameError};

/// `64MiB`, `64Mi`, `1.5 GB`, `1e9` or `4096`. Without the `i`, units are powers of 1000.
pub fn size(text: &str) -> Result<u64, String> {
    let text = plain_number(text)?.to_ascii_lowercase();
    // The library takes neither `.5GiB` nor `4096 bytes`.
    let text = format!("0{}", text.replace("bytes", "b").replace("byte", "b"));
    (parse_size::parse_size(text).ok().filter(|bytes| (1..10u64.pow(15)).contains(bytes)))
        .ok_or_else(|| "write a size such as 512MiB, 1Gi or 2 GB".into())
}

/// The same, or zero.
pub fn size_or_zero(text: &str) -> Result<u64, String> {
    size(text).or_else(|why| match parse_size::parse_size(text.trim()) {
        Ok(0) if !text.contains(|digit| ('1'..='9').contains(&digit)) => Ok(0),
        _ => Err(why),
    })
}

/// `500ms`, `30s`, `1.5s` or `10 min`, from a millisecond to a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    // In lower case, or humantime would take 10M for ten months.
    let time = humantime::parse_duration(&plain_number(text)?.to_lowercase());
    (time.ok().filter(|time| range.contains(time)))
        .ok_or_else(|| "write a time above zero with its unit, such as 500ms, 30s or 10m".into())
}

fn plain_number(text: &str) -> Result<String, String> {
    if text.contains(',') {
        return Err("a comma may mark thousands or decimals; write 1500 or 1.5".into());
    }
    Ok(text.trim().trim_start_matches('+').replace('_', "").replace(char::is_whitespace, " "))
}

/// A network, or one address.
pub fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    (text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)))
        .ok_or_else(|| "write a network such as 127.0.0.0/8 or ::1/128, or one address".into())
}

/// `HOST:PORT` to listen on. IPv4 may be in brackets too, so `[$(POD_IP)]:7400` suits any cluster.
pub fn endpoint(text: &str) -> Result<String, String> {
    let wrong = "write HOST:PORT, such as 127.0.0.1:7400, [::1]:7400 or node-1:7400";
    let (host, port) = text.trim().rsplit_once(':').ok_or(wrong)?;
    let port: u16 = port.parse().map_err(|_| wrong)?;
    let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    match inner {
        Some(v4) if v4.parse::<Ipv4Addr>().is_ok() => Ok(format!("{v4}:{port}")),
        None if host.is_empty() || host.contains([':', '/']) => Err(wrong.into()),
        _ => Ok(format!("{host}:{port}")),
    }
}

/// An endpoint that others can connect to.
pub fn address(text: &str) -> Result<Address, String> {
    let address: Address = endpoint(text)?.parse().map_err(|why: NameError| why.to_string())?;
    match address.host().parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => {
            Err("a wildcard cannot be connected to; name the machine or the pod".into())
        }
        _ => Ok(address),
    }
}

/// A file's permissions, which are always octal.
#[derive(Clone, Copy)]
pub struct Permissions(pub u32);

pub fn permissions(text: &str) -> Result<Permissions, String> {
    let bits = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok();
    (bits.filter(|bits| *bits <= 0o777 && bits & 0o600 == 0o600).map(Permissions)).ok_or_else(
        || "write octal permissions that let the owner read and write, such as 600 or 660".into(),
    )
}

/// A group's number or name.
pub fn group(text: &str) -> Result<u32, String> {
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    match Group::from_name(text) {
        Ok(Some(group)) => Ok(group.gid.as_raw()),
        Ok(None) => Err("write a group's number, or a name that `getent group` knows".into()),
        Err(error) => Err(format!("cannot look the name up ({error}); write the group's number")),
    }
}
