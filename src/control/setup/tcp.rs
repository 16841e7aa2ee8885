//! TCP: a socket for each lane of each link. Where verbs was tried and failed, one link stands in
//! for it.

use std::os::fd::AsFd;
use std::time::Duration;

use super::contract::{Links, Setup, SetupContext};
use crate::config::Transport;
use crate::control::socket::Socket;
use crate::sys::os::socket;
use crate::transport::tcp::{LaneWatch, StandIn, TcpLink};
use crate::transport::{Caps, Link};
use crate::wire::handshake::Attachment;

/// Linux lets a socket have 4 MiB in flight, and only root can raise that. Half of it is what a
/// core sends in this time, so a longer round trip takes more sockets.
const ROUND_TRIP_PER_LINK: Duration = Duration::from_micros(500);
const MAX_LINKS_FOR_DELAY: u128 = 8;

#[derive(Default)]
pub(super) struct TcpSetup {
    has_begun: bool,
}

/// One for every poller of the side that has more, or as many as the round trip takes.
fn link_count(pollers: [usize; 2], round_trip: Duration) -> usize {
    let for_delay = round_trip.as_micros().div_ceil(ROUND_TRIP_PER_LINK.as_micros());
    pollers[0].max(pollers[1]).max(for_delay.min(MAX_LINKS_FOR_DELAY) as usize)
}

impl Setup for TcpSetup {
    fn advance(&mut self, cx: &mut SetupContext<'_>) -> Result<Option<Links>, String> {
        let (own, peer) = (cx.own, cx.peer);
        let stands_in_for = Some(Transport::Verbs).filter(|&it| own.rules_out(peer, it).is_none());
        if let (false, Some(address)) = (std::mem::replace(&mut self.has_begun, true), cx.dialled) {
            let round_trip = socket::shortest_round_trip(cx.channel.socket.as_fd());
            let links = link_count([own.tcp_pollers, peer.tcp_pollers], round_trip);
            let count = if stands_in_for.is_some() { 2 } else { 2 * links as u8 };
            for index in 0..count {
                let socket = Socket::start_tcp(address).map_err(|error| error.to_string())?;
                cx.opened.push((Transport::Tcp, Attachment::Lane { index, count }, socket));
            }
        }
        let lanes = &mut cx.attached.lanes;
        if lanes.is_empty() || lanes.iter().any(Option::is_none) {
            return Ok(None);
        }
        if stands_in_for.is_some() && lanes.len() > 2 {
            return Err("the peer opened several links to stand in for verbs".to_owned());
        }
        let mut sockets = std::mem::take(lanes).into_iter().flatten();
        let (mut fixed, mut watch) = (Vec::new(), LaneWatch::new(own.peer_timeout));
        while let Some(sockets) = sockets.next().zip(sockets.next()) {
            let link = TcpLink::new(sockets.into(), &mut watch).map_err(|it| it.to_string())?;
            let depths = [peer.terms.message_slots, own.terms.message_slots];
            let link: Box<dyn Link> = match stands_in_for {
                Some(_) => Box::new(StandIn::new(link, own.slot_bytes(peer), depths)),
                None => Box::new(link),
            };
            fixed.push((cx.homes.tcp[fixed.len() % cx.homes.tcp.len()], link));
        }
        let caps = stands_in_for.map_or(Caps::SLOTS, |_| own.verbs_caps(peer));
        Ok(Some(Links { fixed, stands_in_for, caps, rails: None, lanes: Some(watch) }))
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::*;

    #[test]
    fn links_follow_the_pollers_and_the_round_trip() {
        let count = |pollers, micros| link_count(pollers, Duration::from_micros(micros));
        assert_eq!([0, 40, 500, 501, 2000, 90_000].map(|it| count([1, 1], it)), [1, 1, 1, 2, 4, 8]);
        assert_eq!([count([1, 3], 40), count([16, 1], 90_000), count([2, 2], 2000)], [3, 16, 4]);
    }
}
