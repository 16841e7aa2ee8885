//! From the settings to the address that an engine binds, and the one that its peers are told.
//! It runs as the engine starts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::handshake::random_bytes;
use super::socket::canonical;
use crate::config::{Address, Settings};
use crate::error::{Error, ErrorKind, Result};

/// The first takes both families, and the second serves a kernel with no IPv6.
const EVERY_INTERFACE: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0),
    SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
];

const NEEDS_SECRET: &str = "give every engine the same secret (SPINLANE_SECRET), or let anyone in with SPINLANE_INSECURE=1";

/// Where an engine listens, and what it tells its peers.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub local: SocketAddr,
    pub advertised: String,
}

/// Calls `listen` for one address after another, until it gives a listener and its address. `None`
/// if the settings ask for no listener.
pub(super) fn bind<T>(
    settings: &Settings,
    listen: impl Fn(SocketAddr) -> io::Result<(T, SocketAddr)>,
) -> Result<Option<(T, Binding)>> {
    let Some(named) = settings.listen.as_ref().or(settings.advertise.as_ref()) else {
        return Ok(None);
    };
    let action = format!("listen at {named}");
    let (ports, remedy) = ports(settings, named)?;
    let mut failure = None;
    for mut address in addresses(settings, named, &action)? {
        let try_port = |&port: &u16| {
            address.set_port(port);
            Some(listen(address)).filter(|outcome| {
                !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
            })
        };
        match ports.iter().find_map(try_port) {
            Some(Ok((listener, local))) => {
                let advertised = advertised(settings, named, local);
                return Ok(Some((listener, Binding { local, advertised })));
            }
            Some(Err(error)) => failure = Some(error),
            // Peers would reach whoever holds this address, and not the name's next one.
            None => {
                return Err(Error::os(action, io::ErrorKind::AddrInUse).remedy(remedy));
            }
        }
    }
    Err(match failure {
        Some(error) if error.kind() != io::ErrorKind::AddrNotAvailable => Error::os(action, error),
        Some(error) if settings.listen.is_some() => Error::os(action, error)
            .remedy("give an address that a NAT maps to this host as `advertise`"),
        _ => Error::new(ErrorKind::Config, action, "it is beyond loopback, and there is no secret")
            .remedy(NEEDS_SECRET),
    })
}

/// The addresses to try, whatever their ports.
fn addresses(settings: &Settings, named: &Address, action: &str) -> Result<Vec<SocketAddr>> {
    let (has_secret, is_told) = (settings.secret.is_some(), settings.listen.is_some());
    let is_open = (has_secret || settings.insecure) && !named.is_localhost();
    let is_loopback = |address: &SocketAddr| address.ip().is_loopback();
    if !is_told && is_open && has_secret {
        return Ok(EVERY_INTERFACE.into());
    }
    let mut found = match resolve(named, action) {
        Err(_) if !is_told && is_open => Vec::new(),
        found => found?,
    };
    // Many hosts know their own name as 127.0.1.1, while others find their real address by it.
    let is_name = named.host.parse::<IpAddr>().is_err();
    if is_open && is_name && (has_secret || !is_told) && found.iter().all(is_loopback) {
        return Ok(EVERY_INTERFACE.into());
    }
    match (is_told, has_secret || settings.insecure) {
        (true, false) => found.retain(is_loopback),
        (true, true) => {}
        (false, is_trusting) => {
            // A program that says `localhost` may give its peers 127.0.0.1.
            found.sort_by_key(SocketAddr::is_ipv6);
            found.extend(EVERY_INTERFACE.into_iter().filter(|_| is_open));
            if !is_trusting && !found.iter().all(is_loopback) {
                let remedy = NEEDS_SECRET;
                tracing::warn!(remedy, "with no secret, only this user on this host can connect");
            }
        }
    }
    Ok(found)
}

/// The ports to try, and what to do if all are taken.
fn ports(settings: &Settings, named: &Address) -> Result<(Vec<u16>, String)> {
    let port = named.port.unwrap_or(0);
    // An advertised port may be one that is mapped to another.
    let range = settings.listen_ports.clone().filter(|_| port == 0 || settings.listen.is_none());
    let Some(range) = range else { return Ok((vec![port], "choose another port, or 0".into())) };
    let remedy = format!("every port from {} to {} is; widen them", range.start(), range.end());
    let mut ports = Vec::from_iter(range);
    // So that an engine seldom takes the name of one that has just ended, which peers may still use.
    let first = u32::from_le_bytes(random_bytes()?) as usize % ports.len();
    ports.rotate_left(first);
    Ok((ports, remedy))
}

fn advertised(settings: &Settings, named: &Address, local: SocketAddr) -> String {
    let is_name = named.host.parse::<IpAddr>().is_err();
    let at = |host: &String, port| Address { host: host.clone(), port: Some(port) }.to_string();
    match &settings.advertise {
        Some(Address { host, port: Some(port @ 1..) }) => at(host, *port),
        Some(Address { host, .. }) => at(host, local.port()),
        None if is_name && local.ip().is_unspecified() || named.host.contains('%') => {
            at(&named.host, local.port())
        }
        None => local.to_string(),
    }
}

/// The addresses of a host, of which there is at least one.
pub(super) fn resolve(address: &Address, action: &str) -> Result<Vec<SocketAddr>> {
    let unknown = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Connect, action, cause);
    let found = (&*address.host, address.port.unwrap_or(0)).to_socket_addrs();
    let found = Vec::from_iter(found.map_err(|error| unknown(&error))?.map(canonical));
    if found.is_empty() { Err(unknown(&"the host has no address")) } else { Ok(found) }
}
