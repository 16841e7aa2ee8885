//! Finding the transport between two engines. The control thread owns it.
//!
//! Both sides go through shm, verbs and TCP in that order. Each says `Ready` when its half works,
//! and never takes that back. Whoever says or hears `Failed` goes on to the next transport. So
//! both end on the same one.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use super::channel::{Channel, NO_ROOM_FOR_FDS};
use super::desk::Desk;
use super::later;
use super::message::{Message, Profile};
use super::rails::Rails;
use super::socket::Socket;
use crate::config::Transport;
use crate::error::{Error, Fault};
use crate::sys::os::fork::CloseOnFork;
use crate::transport::shm::{Offer, ShmLink};
use crate::transport::tcp::{LaneWatch, TcpLink};
use crate::wire::handshake::Attachment;

const PREFERENCE: [Transport; 3] = [Transport::Shm, Transport::Verbs, Transport::Tcp];

/// The later sockets of a session. They may arrive before their transport's turn.
#[derive(Default)]
pub(super) struct Attached {
    pub unix: Option<Channel>,
    pub lanes: [Option<CloseOnFork<TcpStream>>; 2],
}

/// What a trial borrows.
pub(super) struct Bench<'a> {
    pub desk: &'a Arc<Desk>,
    pub session: u64,
    pub own: &'a Profile,
    pub peer: &'a Profile,
    pub channel: &'a mut Channel,
    pub attached: &'a mut Attached,
    /// Where the peer listens, if this side dialled. That side opens the later sockets too.
    pub dialled: Option<SocketAddr>,
    /// Sockets that are on their way, for the caller to take through their handshakes.
    pub opened: &'a mut Vec<(Attachment, Socket)>,
    /// How many peers the engine has.
    pub turn: usize,
}

#[derive(Default)]
pub(super) struct Trial {
    /// The place in `PREFERENCE`.
    index: usize,
    /// Why each transport before it is out.
    reasons: Vec<String>,
    half: Half,
    is_ready_here: bool,
    is_ready_there: bool,
}

/// This side's half of the transport on trial.
#[derive(Default)]
pub(super) enum Half {
    #[default]
    NotBegun,
    Unattached,
    Offered(Offer),
    Shm(Box<ShmLink>),
    Tcp(Box<TcpLink>, LaneWatch),
    /// With the time at which to give up.
    Rails(Box<Rails>, Instant),
}

pub(super) enum Outcome {
    Pending,
    Agreed(Transport, Half),
    Exhausted(String),
}

impl Trial {
    pub fn transport(&self) -> Option<Transport> {
        PREFERENCE.get(self.index).copied()
    }

    pub fn rails(&mut self) -> Option<&mut Rails> {
        let Half::Rails(rails, _) = &mut self.half else { return None };
        Some(rails)
    }

    pub fn peer_is_ready(&mut self, transport: Transport) {
        self.is_ready_there |= self.transport() == Some(transport);
    }

    pub fn peer_failed(&mut self, transport: Transport, reason: &str) {
        if self.transport() == Some(transport) {
            tracing::warn!(%transport, reason, "a transport does not work at the peer");
            self.skip(transport, &format!("at the peer, {reason}"));
        }
    }

    /// This side's half has failed, unless that transport is over or was said to be ready.
    pub fn fail(&mut self, channel: &mut Channel, transport: Transport, reason: String) {
        if self.transport() == Some(transport) && !self.is_ready_here {
            tracing::warn!(%transport, reason, "a transport does not reach the peer");
            self.skip(transport, &reason);
            channel.send(&Message::Failed(transport, reason));
        }
    }

    fn skip(&mut self, transport: Transport, reason: &str) {
        let mut reasons = std::mem::take(&mut self.reasons);
        reasons.push(format!("{transport}: {reason}"));
        *self = Self { index: self.index + 1, reasons, ..Self::default() };
    }

    pub fn advance(&mut self, bench: &mut Bench<'_>, now: Instant) -> Outcome {
        while let Some(transport) = self.transport() {
            if let Some(reason) = bench.own.rules_out(bench.peer, transport) {
                self.skip(transport, &reason);
                continue;
            }
            if !self.is_ready_here {
                let built = match transport {
                    Transport::Shm => self.build_shm(bench),
                    Transport::Verbs => self.build_verbs(bench, now),
                    _ => self.build_tcp(bench),
                };
                match built {
                    Ok(false) => return Outcome::Pending,
                    Ok(true) => bench.channel.send(&Message::Ready(transport)),
                    Err(reason) => {
                        self.fail(bench.channel, transport, reason);
                        continue;
                    }
                }
                self.is_ready_here = true;
            }
            return match self.is_ready_there {
                true => Outcome::Agreed(transport, std::mem::take(&mut self.half)),
                false => Outcome::Pending,
            };
        }
        Outcome::Exhausted(self.reasons.join("; "))
    }

    fn build_shm(&mut self, bench: &mut Bench<'_>) -> Result<bool, String> {
        if let Half::NotBegun = self.half {
            self.half = Half::Unattached;
            if bench.dialled.is_some() {
                let socket =
                    Socket::to_door(bench.peer.door).map_err(|error| match error.kind() {
                        io::ErrorKind::ConnectionRefused => {
                            "no Unix socket reaches it, as from another network namespace"
                                .to_owned()
                        }
                        _ => Error::os("open its socket", error).to_string(),
                    })?;
                bench.opened.push((Attachment::Unix, socket));
            }
        }
        let Some(unix) = &mut bench.attached.unix else { return Ok(false) };
        let offer = match std::mem::take(&mut self.half) {
            Half::Offered(offer) => offer,
            _ => {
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
                self.half = Half::Offered(offer);
                Ok(false)
            }
            Ok(Some(Message::Segment)) => {
                let fds = unix.take_fds().map_err(broken)?.ok_or(NO_ROOM_FOR_FDS)?;
                self.keep(offer.connect(fds).map(|link| Half::Shm(Box::new(link))))
            }
            Ok(Some(_)) => Err(broken(Fault::Protocol)),
            Err(fault) => Err(broken(fault)),
        }
    }

    fn build_verbs(&mut self, bench: &mut Bench<'_>, now: Instant) -> Result<bool, String> {
        if let Half::NotBegun = self.half {
            let rails = Rails::new(bench.desk.clone(), bench.session, bench.own, bench.peer);
            // The other half of the time is left for TCP.
            let patience = bench.own.handshake_timeout.min(bench.peer.handshake_timeout) / 2;
            self.half = Half::Rails(Box::new(rails), later(now, patience));
        }
        let Half::Rails(rails, deadline) = &mut self.half else { return Ok(false) };
        if let Some(verdict) = rails.verdict(bench.channel, (now, *deadline), bench.turn) {
            return verdict.map(|()| true);
        }
        Ok(false)
    }

    fn build_tcp(&mut self, bench: &mut Bench<'_>) -> Result<bool, String> {
        if let (Half::NotBegun, Some(address)) = (&self.half, bench.dialled) {
            self.half = Half::Unattached;
            for lane in [Attachment::MessageLane, Attachment::BulkLane] {
                let socket = Socket::start_tcp(address).map_err(|error| error.to_string())?;
                bench.opened.push((lane, socket));
            }
        }
        match std::mem::take(&mut bench.attached.lanes) {
            [Some(message), Some(bulk)] => {
                let link = TcpLink::new([message, bulk], bench.own.peer_timeout);
                self.keep(link.map(|(link, watch)| Half::Tcp(Box::new(link), watch)))
            }
            lanes => {
                bench.attached.lanes = lanes;
                Ok(false)
            }
        }
    }

    fn keep(&mut self, half: Result<Half, Error>) -> Result<bool, String> {
        self.half = half.map_err(|error| error.to_string())?;
        Ok(true)
    }
}
