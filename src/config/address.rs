//! Hosts and ports, as people write them. Plain data.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use super::text::Parsed;

/// A name or an IP address, and perhaps a port. It prints with an IPv6 address in brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// With no brackets. An IPv6 address may end in `%` and its interface.
    pub host: String,
    pub port: Option<u16>,
}

fn is_ipv6(host: &str) -> bool {
    let (ip, zone) = host.split_once('%').unwrap_or((host, "0"));
    ip.parse::<Ipv6Addr>().is_ok() && !zone.is_empty() && !zone.contains(':')
}

impl Address {
    /// Reads `host` or `host:port`. What is an IPv6 address as a whole has no port.
    pub fn parse(text: &str) -> Option<Self> {
        Self::of(text.trim(), None).or_else(|| Self::with_port(text))
    }

    /// Reads `host:port`, so an IPv6 address needs no brackets.
    pub fn with_port(text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':')?;
        Self::of(host, Some(port.parse().ok()?))
    }

    fn of(host: &str, port: Option<u16>) -> Option<Self> {
        let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let host = bracketed.unwrap_or(host);
        let is_odd = |c: char| c.is_whitespace() || c.is_control() || "/[]".contains(c);
        let is_name = bracketed.is_none() && !host.is_empty() && !host.contains(':');
        (!host.contains(is_odd) && (is_name || is_ipv6(host)))
            .then(|| Self { host: host.to_owned(), port })
    }

    /// Whether it says that every peer is on this host.
    pub fn is_localhost(&self) -> bool {
        ["localhost", "127.0.0.1", "::1"].iter().any(|name| self.host.eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]", self.host)?,
            false => f.write_str(&self.host)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Reads one port, or `first-last`.
pub(super) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("write a port from 1 to 65535, or a range such as 21000-21050".into()),
    }
}
