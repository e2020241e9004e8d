//! Hosts and ports as people write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const LONGEST_NAME: usize = 253;

/// Splits `host`, `host:port`, `v6`, `[v6]` or `[v6]:port`, with or without `tcp://` in front.
pub(super) fn host_and_port(value: &str) -> Option<(&str, Option<u16>)> {
    let value = match value.strip_prefix("tcp://") {
        Some(rest) => rest.strip_suffix('/').unwrap_or(rest),
        None => value,
    };
    if is_ipv6(value) {
        return Some((value, None));
    }
    if let Some(rest) = value.strip_prefix('[') {
        let (host, rest) = rest.split_once(']')?;
        let port = match rest {
            "" => None,
            _ => Some(port(rest.strip_prefix(':')?)?),
        };
        return is_ipv6(host).then_some((host, port));
    }
    let (host, port) = match value.split_once(':') {
        Some((host, digits)) => (host, Some(port(digits)?)),
        None => (value, None),
    };
    is_name_or_ipv4(host).then_some((host, port))
}

pub(super) fn port(value: &str) -> Option<u16> {
    value.parse().ok().filter(|&port| port != 0)
}

pub(super) fn ip(value: &str) -> Option<IpAddr> {
    match host_and_port(value)? {
        (host, None) => host.parse().ok(),
        _ => None,
    }
}

pub(super) fn is_name_or_ipv4(host: &str) -> bool {
    // Resolvers would read `10.1.2` as 10.1.0.2, and `010.0.0.1` as 8.0.0.1.
    if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
        return host.parse::<Ipv4Addr>().is_ok();
    }
    let mut labels = host.strip_suffix('.').unwrap_or(host).split('.');
    host.len() <= LONGEST_NAME && labels.all(is_label)
}

fn is_label(label: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    !label.is_empty() && label.chars().all(is_allowed)
}

fn is_ipv6(host: &str) -> bool {
    match host.split_once('%') {
        Some((address, zone)) => address.parse::<Ipv6Addr>().is_ok() && is_label(zone),
        None => host.parse::<Ipv6Addr>().is_ok(),
    }
}
