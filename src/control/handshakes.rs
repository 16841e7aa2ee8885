//! All sockets that are in their handshakes, each under its epoll key. The control thread owns them.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::{Dial, Refused};
use super::handshake::{Handshake, HandshakeError, Progress};
use super::later;
use super::socket::{Socket, canonical};
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::sys::os::event::Epoll;
use crate::sys::os::fork::CloseOnFork;
use crate::wire::handshake::{Attachment, Failure, Gate, Key, Keys, Purpose, SessionId};

pub(super) struct Handshakes {
    gate: Gate,
    timeout: Duration,
    epoll: Arc<Epoll>,
    /// Sockets count their keys upward from 1.
    last_key: u64,
    all: BTreeMap<u64, (Handshake, Origin)>,
}

/// Why a socket is in a handshake.
pub(super) enum Origin {
    Accepted,
    Dial(Dial),
    /// A transport needs it as a further socket of this connection.
    Attach(u64, Transport, Attachment),
}

/// The end of a handshake, where it concerns another part.
pub(super) enum Outcome {
    /// It keeps its key, and is still watched.
    ControlSocket {
        socket: Socket,
        keys: Keys,
        deadline: Instant,
        dial: Option<Dial>,
    },
    Attached {
        conn: u64,
        attachment: Attachment,
        socket: Socket,
        keys: Keys,
    },
    AttachFailed {
        conn: u64,
        transport: Transport,
        reason: String,
    },
    /// A caller of `accept` should hear why.
    Refused(Error),
}

impl Handshakes {
    pub fn new(gate: Gate, timeout: Duration, epoll: Arc<Epoll>) -> Self {
        Self { gate, timeout, epoll, last_key: 0, all: BTreeMap::new() }
    }

    pub fn contains(&self, key: u64) -> bool {
        self.all.contains_key(&key)
    }

    pub fn overdue(&self, now: Instant) -> impl Iterator<Item = u64> {
        let late = self.all.iter().filter(move |(_, (handshake, _))| now >= handshake.deadline);
        late.map(|(&key, _)| key)
    }

    /// Watching a socket reports its present state too, so it gets a first turn.
    pub fn watch(&mut self, handshake: Handshake, origin: Origin) -> Result<u64> {
        self.last_key += 1;
        self.epoll.add(handshake.socket(), self.last_key, true)?;
        self.all.insert(self.last_key, (handshake, origin));
        Ok(self.last_key)
    }

    pub fn accept(&mut self, socket: Socket) -> Result<u64> {
        let handshake = Handshake::listen(socket, later(Instant::now(), self.timeout))?;
        self.watch(handshake, Origin::Accepted)
    }

    pub fn dial(&mut self, socket: CloseOnFork<TcpStream>, dial: Dial) {
        let (reply, deadline) = (dial.reply.clone(), later(Instant::now(), self.timeout));
        let started =
            Handshake::dial(Socket::Tcp(socket), self.gate.trust, Purpose::Control, deadline)
                .and_then(|handshake| self.watch(handshake, Origin::Dial(dial)));
        if let Err(error) = started {
            let _ = reply.send(Err(error.into()));
        }
    }

    /// `expecting` finds the connection to which a peer may still attach sockets, and its secret.
    pub fn advance(
        &mut self,
        key: u64,
        expecting: impl Fn(&SessionId) -> Option<(u64, Key)>,
    ) -> Option<Outcome> {
        let (handshake, _) = self.all.get_mut(&key)?;
        let progress = handshake.advance(&self.gate, |id| Some(expecting(id)?.1));
        let watched = match (&progress, handshake.unix()) {
            (Ok(Progress::AwaitsVoucher), Some(unix)) => self.epoll.add(unix, key, false),
            _ => Ok(()),
        };
        let deadline = handshake.deadline;
        let (purpose, keys) = match (progress, watched) {
            (Ok(Progress::Done(purpose, keys)), _) => (purpose, keys),
            (Err(why), _) => return self.give_up(key, &why),
            (Ok(Progress::Served), _) => return self.unwatch(key).and(None),
            (_, Err(error)) => return self.give_up(key, &std::io::Error::other(error).into()),
            _ if Instant::now() >= deadline => return self.give_up(key, &HandshakeError::TimedOut),
            _ => return None,
        };
        let (handshake, origin) = self.all.remove(&key)?;
        let socket = handshake.into_socket();
        let (conn, attachment) = match (purpose, origin) {
            (_, Origin::Dial(dial)) => {
                return Some(Outcome::ControlSocket { socket, keys, deadline, dial: Some(dial) });
            }
            (Purpose::Control, Origin::Accepted) => {
                return Some(Outcome::ControlSocket { socket, keys, deadline, dial: None });
            }
            (_, Origin::Attach(conn, _, attachment)) => (Some(conn), attachment),
            (Purpose::Attach(id, attachment), _) => (expecting(&id).map(|it| it.0), attachment),
        };
        self.epoll.remove(&socket);
        Some(Outcome::Attached { conn: conn?, attachment, socket, keys })
    }

    fn unwatch(&mut self, key: u64) -> Option<(Handshake, Origin)> {
        self.all.remove(&key).inspect(|(handshake, _)| self.epoll.remove(handshake.socket()))
    }

    pub fn give_up(&mut self, key: u64, why: &HandshakeError) -> Option<Outcome> {
        let (handshake, origin) = self.unwatch(key)?;
        let is_other_release = matches!(why, HandshakeError::Protocol(Failure::Version(_)));
        let from = handshake.socket().peer_address();
        match (origin, why) {
            (Origin::Accepted, _) if is_other_release => {
                let from = from.map_or("a socket".into(), |at| canonical(at).ip().to_string());
                return Some(Outcome::Refused(why.error(&format!("accept a peer from {from}"))));
            }
            (Origin::Accepted, HandshakeError::Protocol(why)) => {
                tracing::warn!(?from, ?why, "refused a connection");
            }
            (Origin::Accepted, _) => tracing::debug!(?from, ?why, "dropped a connection"),
            (Origin::Dial(Dial { name, reply, .. }), _) => {
                let error = why.error(&format!("connect to {name}"));
                if is_other_release {
                    tracing::warn!(%error, "the peer runs another release");
                }
                let _ = reply.send(Err(Refused { error, is_passing: why.may_pass() }));
            }
            (Origin::Attach(conn, transport, _), _) => {
                let reason = why.error("open its socket").to_string();
                return Some(Outcome::AttachFailed { conn, transport, reason });
            }
        }
        None
    }
}
