//! Shared memory: a Unix socket, over which each side sends the descriptors of its half of each
//! link. There is a link for every poller of the side that has more.

use std::io;
use std::sync::Arc;

use super::contract::{Links, Setup, SetupContext};
use crate::config::Transport;
use crate::control::channel::NO_ROOM_FOR_FDS;
use crate::control::message::Message;
use crate::control::socket::Socket;
use crate::error::{Error, Fault};
use crate::transport::shm::Offer;
use crate::transport::{Caps, Link};
use crate::wire::handshake::Attachment;

#[derive(Default)]
pub(super) struct ShmSetup {
    has_begun: bool,
    offer: Option<Offer>,
    links: Vec<(usize, Box<dyn Link>)>,
}

impl Setup for ShmSetup {
    fn advance(&mut self, cx: &mut SetupContext<'_>) -> Result<Option<Links>, String> {
        if !std::mem::replace(&mut self.has_begun, true) && cx.dialled.is_some() {
            let socket = Socket::to_unix(cx.peer.unix).map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => {
                    "no Unix socket reaches it, as from another network namespace".to_owned()
                }
                _ => Error::os("open its socket", error).to_string(),
            })?;
            cx.opened.push((Transport::Shm, Attachment::Unix, socket));
        }
        let Some(unix) = &mut cx.attached.unix else { return Ok(None) };
        let offer = match self.offer.take() {
            Some(offer) => offer,
            None => {
                let offer = Offer::new().map_err(|error| error.to_string())?;
                let fds = offer.fds().into_iter().map(|fd| fd.try_clone_to_owned().map(Arc::new));
                let fds = fds.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
                unix.send_with(&Message::Segment, fds);
                offer
            }
        };
        let broken = |fault: Fault| format!("the Unix socket failed: {fault}");
        match unix.receive() {
            // A peer that has hung up says why on the control socket.
            Ok(None) | Err(Fault::PeerClosed) => {
                self.offer = Some(offer);
                Ok(None)
            }
            Ok(Some(Message::Segment)) => {
                let fds = unix.take_fds().map_err(broken)?.ok_or(NO_ROOM_FOR_FDS)?;
                let link = Box::new(offer.connect(fds).map_err(|error| error.to_string())?);
                self.links.push((cx.homes.shm[self.links.len() % cx.homes.shm.len()], link));
                if self.links.len() < cx.own.shm_pollers.max(cx.peer.shm_pollers) {
                    return self.advance(cx);
                }
                let fixed = std::mem::take(&mut self.links);
                Ok(Some(Links { fixed, caps: Caps::MAPPED, ..Links::default() }))
            }
            Ok(Some(_)) => Err(broken(Fault::Protocol)),
            Err(fault) => Err(broken(fault)),
        }
    }
}
