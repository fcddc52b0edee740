//! Sizes, durations and networks, as people write them.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

/// `64MiB`, `64Mi`, `1.5 GB` or `4096`. Without the `i`, units are powers of 1000.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    (power.zip(number.trim().replace('_', "").parse::<f64>().ok()))
        .map(|(power, number)| number * base.powi(power as i32))
        .filter(|bytes| (1.0..1e15).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "write a size such as 512MiB, 1Gi or 2 GB".into())
}

/// `500ms`, `30s`, `1.5s` or `10m`, from a millisecond to a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    (humantime::parse_duration(text.trim()).ok().filter(|time| range.contains(time)))
        .ok_or_else(|| "write a time above zero with its unit, such as 500ms, 30s or 10m".into())
}

/// A network, or one address.
pub fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    (text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)))
        .ok_or_else(|| "write a network such as 127.0.0.0/8 or ::1/128, or one address".into())
}
