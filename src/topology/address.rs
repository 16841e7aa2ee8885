//! The address by which other hosts most likely reach this one.

use std::net::IpAddr;

use super::read;
use crate::sys::os::interfaces;

/// An address of the interface that has the default route, or else of the first that is up.
///
/// IPv4 comes before IPv6, and loopback and link-local addresses do not count. It sends nothing.
pub fn host_address() -> Option<IpAddr> {
    let table = |file| read(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
    choose(interfaces::addresses(), &table("route"), &table("ipv6_route"))
}

fn choose(addresses: Vec<(String, IpAddr)>, routes: &str, ipv6_routes: &str) -> Option<IpAddr> {
    // The columns of the interface, and of the mask or the prefix's length.
    let has_default = |table: &str, [interface, prefix]: [usize; 2], name: &str| {
        table.lines().map(|line| Vec::from_iter(line.split_whitespace())).any(|row| {
            row.get(interface) == Some(&name)
                && row.get(prefix).is_some_and(|prefix| prefix.bytes().all(|digit| digit == b'0'))
        })
    };
    let rank = |(name, address): &(String, IpAddr)| match address {
        _ if address.is_loopback() => None,
        IpAddr::V4(it) if !it.is_link_local() => Some((!has_default(routes, [0, 7], name), 4)),
        IpAddr::V6(it) if !it.is_unicast_link_local() => {
            Some((!has_default(ipv6_routes, [9, 1], name), 6))
        }
        _ => None,
    };
    let ranked = addresses.iter().filter_map(|entry| Some((rank(entry)?, entry.1)));
    ranked.min_by_key(|&(rank, _)| rank).map(|(_, address)| address)
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    #[test]
    fn the_default_routes_interface_wins() {
        let all = ["lo 127.0.0.1", "docker0 172.17.0.1", "a fe80::1", "a fd00::1", "b 10.0.0.2"];
        let choose = |all: &[&str], routes, ipv6_routes| {
            let all = all.iter().filter_map(|entry| entry.split_once(' '));
            let all = all.map(|(name, address)| (name.into(), address.parse().unwrap())).collect();
            super::choose(all, routes, ipv6_routes).map(|address| address.to_string())
        };
        let routes = "docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n\
                      b 00000000 0100000A 0003 0 0 0 00000000 0 0 0";
        let ipv6_routes = "0 00 0 00 fe80 00000400 00000001 00000000 00000003 a";
        assert_eq!(choose(&all, routes, ipv6_routes).unwrap(), "10.0.0.2");
        assert_eq!(choose(&all, "", ipv6_routes).unwrap(), "fd00::1");
        assert_eq!(choose(&all, "", "").unwrap(), "172.17.0.1");
        assert_eq!(choose(&[all[0], all[2]], routes, ipv6_routes), None);
    }
}
