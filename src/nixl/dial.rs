//! Where an agent listens, and the way from that to a channel with it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::failure::{Outcome, Status};
use crate::topology::host_address;
use crate::{Builder, Connecting, Engine, ErrorKind, PeerId, Result};

/// How long the first try lasts. An agent listens before it has metadata, so a refusal is final.
const FIRST_TRY: Duration = Duration::from_millis(200);

/// How long an agent has to answer at all.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// NIXL gives a back end no address. Unless the settings name one, it is this host's where they let
/// other hosts in, and else loopback.
pub fn listening(builder: Builder) -> Result<Builder> {
    let configuration = builder.configuration()?;
    let is = |key, value| configuration.settings().iter().any(|s| s.key == key && s.value == value);
    if !is("listen", "none") || !is("advertise", "auto") {
        return Ok(builder);
    }
    let is_open = is("secret", "(set)") || is("insecure", "true");
    Ok(builder
        .listen(SocketAddr::new(if is_open { host() } else { Ipv4Addr::LOCALHOST.into() }, 0)))
}

fn host() -> IpAddr {
    host_address().unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// The back end's part of an agent's metadata.
#[derive(Serialize, Deserialize)]
pub struct ConnectionInfo {
    /// Tells the agent from one that has its port later.
    instance: u64,
    pub address: String,
}

impl ConnectionInfo {
    pub fn new(engine: &Engine, instance: u64) -> Self {
        let advertised = engine.advertised_address().expect("the engine listens");
        let address = match advertised.parse::<SocketAddr>() {
            Ok(any) if any.ip().is_unspecified() => SocketAddr::new(host(), any.port()).to_string(),
            _ => advertised.into(),
        };
        Self { instance, address }
    }
}

pub struct Dial {
    info: ConnectionInfo,
    /// With whether it is the first try.
    attempt: Option<(Connecting, bool)>,
    deadline: Instant,
}

impl Dial {
    pub fn new(info: ConnectionInfo) -> Self {
        Self { info, attempt: None, deadline: Instant::now() + FIRST_TRY + TIMEOUT }
    }

    /// The agent's channel once there is one, whichever side has dialled.
    pub fn poll(
        &mut self,
        engine: &Engine,
        channels: &HashMap<PeerId, Channel>,
    ) -> Outcome<Option<PeerId>> {
        let ConnectionInfo { instance, address } = &self.info;
        let is_wanted = |it: &Channel| it.instance() == Some(*instance) && it.failure().is_none();
        if let Some((&id, _)) = channels.iter().find(|(_, channel)| is_wanted(channel)) {
            return Ok(Some(id));
        }
        let Some((connecting, is_first)) = &self.attempt else {
            self.attempt = Some((engine.start_connect(address, FIRST_TRY)?, true));
            return Ok(None);
        };
        let cause = match connecting.wait(Duration::ZERO) {
            None => return Ok(None),
            Some(Err(error)) if *is_first && error.kind() == ErrorKind::TimedOut => {
                self.attempt = Some((engine.start_connect(address, TIMEOUT)?, false));
                return Ok(None);
            }
            Some(Err(error)) if is_loopback(address) && error.kind() == ErrorKind::Connect => {
                format!("{error}; agents on different hosts need the same SPINLANE_SECRET")
            }
            Some(Err(error)) => error.to_string(),
            Some(Ok(peer)) => match (peer.fault(), channels.get(&peer.id())) {
                (Some(fault), _) => fault.to_string(),
                (_, Some(channel)) if channel.instance().is_some() => {
                    format!("another agent listens at {address} now")
                }
                _ if Instant::now() > self.deadline => format!("no agent answers at {address}"),
                _ => return Ok(None),
            },
        };
        Err(Status::RemoteDisconnect.because(cause))
    }
}

fn is_loopback(address: &str) -> bool {
    address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback())
}
