//! TCP: a socket for each lane. Where verbs was tried and failed, the link stands in for it.

use super::contract::{Links, Setup, SetupContext};
use crate::config::Transport;
use crate::control::socket::Socket;
use crate::transport::Link;
use crate::transport::tcp::{StandIn, TcpLink};
use crate::wire::handshake::Attachment;

#[derive(Default)]
pub(super) struct TcpSetup {
    has_begun: bool,
}

impl Setup for TcpSetup {
    fn advance(&mut self, cx: &mut SetupContext<'_>) -> Result<Option<Links>, String> {
        if let (false, Some(address)) = (std::mem::replace(&mut self.has_begun, true), cx.dialled) {
            for lane in [Attachment::MessageLane, Attachment::BulkLane] {
                let socket = Socket::start_tcp(address).map_err(|error| error.to_string())?;
                cx.opened.push((Transport::Tcp, lane, socket));
            }
        }
        let sockets = match std::mem::take(&mut cx.attached.lanes) {
            [Some(message), Some(bulk)] => [message, bulk],
            lanes => {
                cx.attached.lanes = lanes;
                return Ok(None);
            }
        };
        let (own, peer) = (cx.own, cx.peer);
        let (link, watch) =
            TcpLink::new(sockets, own.peer_timeout).map_err(|error| error.to_string())?;
        let stands_in_for = Some(Transport::Verbs).filter(|&it| own.rules_out(peer, it).is_none());
        let depths = [peer.terms.message_slots, own.terms.message_slots];
        let link: Box<dyn Link> = match stands_in_for {
            Some(_) => Box::new(StandIn::new(link, own.slot_bytes(peer), depths)),
            None => Box::new(link),
        };
        let (home, lanes) = (cx.homes.tcp, Some(watch));
        Ok(Some(Links { home, only: Some(link), stands_in_for, rails: None, lanes }))
    }
}
