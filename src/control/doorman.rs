//! Taking sockets through their handshakes. The control thread owns them.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::desk::{Dial, Refused};
use super::greeting::{Greeting, Progress, Trouble};
use super::later;
use super::listen::Accepted;
use super::message::Message;
use super::session::{Session, Stage};
use super::socket::{Socket, canonical};
use super::thread::{Control, LISTENERS_KEY};
use super::trial::Attached;
use crate::config::Transport;
use crate::error::{Error, Fault, Result};
use crate::sys::os::fork::CloseOnFork;
use crate::wire::handshake::{Attachment, Failure, Keys, Purpose, SessionId, Trust};

/// How many sockets are accepted before those in their handshakes get a turn.
const ACCEPTS_PER_TURN: usize = 16;

/// The same refusal is logged no more often than this.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// Why a socket is in a handshake.
pub(super) enum Errand {
    Inbound,
    Dial(Dial),
    Attach { session: u64, attachment: Attachment },
}

impl Control {
    fn handshake_deadline(&self) -> Instant {
        later(Instant::now(), self.profile.handshake_timeout)
    }

    /// Watching a socket reports its present state too, so it gets a first turn.
    fn watch(&mut self, greeting: Greeting, errand: Errand) -> Result<u64> {
        self.last_key += 1;
        self.epoll.add(greeting.socket(), self.last_key, true)?;
        self.greetings.insert(self.last_key, (greeting, errand));
        Ok(self.last_key)
    }

    pub(super) fn accept(&mut self) {
        self.accept_failed = false;
        for _ in 0..ACCEPTS_PER_TURN {
            let socket = match self.listeners.as_mut().map(|listeners| listeners.accept()) {
                Some(Ok(Some(Accepted::Socket(socket)))) => socket,
                None | Some(Ok(None)) => return,
                Some(Ok(Some(Accepted::Refused(cause)))) => {
                    self.note_refusal(Error::os("accept a connection", cause));
                    continue;
                }
                Some(Err(cause)) => {
                    self.note_refusal(Error::os("accept a connection", cause));
                    return self.accept_failed = true;
                }
            };
            let queue = usize::from(matches!(socket, Socket::Unix(_)));
            if self.pending[queue].len() >= self.desk.workers.settings.max_pending_handshakes {
                self.evict(queue);
            }
            let greeting = Greeting::listen(socket, self.handshake_deadline());
            match greeting.and_then(|greeting| self.watch(greeting, Errand::Inbound)) {
                Ok(key) => _ = self.pending[queue].insert(key),
                Err(error) => self.note_refusal(error),
            }
        }
        self.again.push(LISTENERS_KEY);
    }

    /// Logs why a connection was not let in. A dialler that retries does not flood the log.
    fn note_refusal(&mut self, error: Error) {
        let (text, now) = (error.to_string(), Instant::now());
        let is_repeat = |(last, at): &(String, Instant)| *last == text && now < *at + REPEAT_AFTER;
        if !self.last_refusal.as_ref().is_some_and(is_repeat) {
            tracing::warn!(%error, "refused a connection");
            self.last_refusal = Some((text, now));
        }
        self.desk.note_refusal(error);
    }

    /// Drops the oldest socket that has not got through. A good one needs only a moment.
    fn evict(&mut self, queue: usize) {
        if let Some(key) = self.pending[queue].pop_first() {
            self.give_up(key, &Trouble::TimedOut);
            self.end_session(key, Fault::PeerSilent.into());
        }
    }

    pub(super) fn dial(&mut self, socket: CloseOnFork<TcpStream>, dial: Dial) {
        let (reply, errand) = (dial.reply.clone(), Errand::Dial(dial));
        let (trust, deadline) = (self.gate.trust, self.handshake_deadline());
        let started = Greeting::dial(Socket::Tcp(socket), trust, Purpose::Control, deadline)
            .and_then(|greeting| self.watch(greeting, errand));
        if let Err(error) = started {
            let _ = reply.send(Err(error.into()));
        }
    }

    /// Starts the handshake of a session's later socket.
    pub(super) fn attach(
        &mut self,
        to: &Session,
        attachment: Attachment,
        socket: Socket,
    ) -> Result<()> {
        let (trust, purpose) = (Trust::Secret(to.attach_key), Purpose::Attach(to.id, attachment));
        let greeting = Greeting::dial(socket, trust, purpose, to.deadline)?;
        self.watch(greeting, Errand::Attach { session: to.key, attachment }).map(drop)
    }

    /// The session that this id names, if its peer may still open sockets to it.
    fn expecting(&self, id: &SessionId) -> Option<&Session> {
        let session = self.sessions.values().find(|session| session.id == *id)?;
        (session.dialled.is_none() && !matches!(session.stage, Stage::Up { .. })).then_some(session)
    }

    pub(super) fn greet(&mut self, key: u64) {
        let Some((mut greeting, errand)) = self.greetings.remove(&key) else { return };
        let attach_key = |id: &SessionId| self.expecting(id).map(|session| session.attach_key);
        let progress = greeting.advance(&self.gate, attach_key);
        if let Ok(Progress::Done(purpose, keys)) = progress {
            return self.greeted(key, greeting, errand, purpose, &keys);
        }
        let watched = match (&progress, greeting.door()) {
            (Ok(Progress::Knocked), Some(door)) => self.epoll.add(door, key, false),
            _ => Ok(()),
        };
        let is_late = Instant::now() >= greeting.deadline;
        self.greetings.insert(key, (greeting, errand));
        match (progress, watched) {
            (Err(trouble), _) => self.give_up(key, &trouble),
            (Ok(Progress::Served), _) => drop(self.unwatch(key)),
            (_, Err(error)) => self.give_up(key, &std::io::Error::other(error).into()),
            _ if is_late => self.give_up(key, &Trouble::TimedOut),
            _ => {}
        }
    }

    fn unwatch(&mut self, key: u64) -> Option<(Greeting, Errand)> {
        let (greeting, errand) = self.greetings.remove(&key)?;
        self.settled(key);
        self.epoll.remove(greeting.socket());
        Some((greeting, errand))
    }

    fn give_up(&mut self, key: u64, trouble: &Trouble) {
        let Some((greeting, errand)) = self.unwatch(key) else { return };
        match errand {
            Errand::Inbound => {
                let from = greeting.socket().peer_address();
                match trouble {
                    Trouble::Handshake(Failure::Version(_)) => {
                        let from =
                            from.map_or("a socket".into(), |at| canonical(at).ip().to_string());
                        self.note_refusal(trouble.error(&format!("accept a peer from {from}")));
                    }
                    Trouble::Handshake(why) => tracing::warn!(?from, ?why, "refused a connection"),
                    why => tracing::debug!(?from, ?why, "dropped a connection"),
                }
            }
            Errand::Dial(Dial { name, reply, .. }) => {
                let error = trouble.error(&format!("connect to {name}"));
                if let Trouble::Handshake(Failure::Version(_)) = trouble {
                    tracing::warn!(%error, "the peer runs another release");
                }
                let _ = reply.send(Err(Refused { error, is_passing: trouble.may_pass() }));
            }
            Errand::Attach { session, attachment } => self.with_session(session, |session| {
                let is_unix = attachment == Attachment::Unix;
                let transport = if is_unix { Transport::Shm } else { Transport::Tcp };
                if let Stage::Trial(_, trial) = &mut session.stage {
                    let reason = trouble.error("open its socket").to_string();
                    trial.fail(&mut session.channel, transport, reason);
                }
            }),
        }
    }

    fn greeted(
        &mut self,
        key: u64,
        greeting: Greeting,
        errand: Errand,
        purpose: Purpose,
        keys: &Keys,
    ) {
        let (deadline, socket) = (greeting.deadline, greeting.into_socket());
        let target = match (purpose, errand) {
            (_, Errand::Dial(dial)) => return self.begin(key, socket, keys, deadline, Some(dial)),
            (_, Errand::Attach { session, attachment }) => Some((session, attachment)),
            (Purpose::Attach(id, attachment), Errand::Inbound) => {
                self.expecting(&id).map(|session| (session.key, attachment))
            }
            (Purpose::Control, Errand::Inbound) => {
                return self.begin(key, socket, keys, deadline, None);
            }
        };
        self.settled(key);
        self.epoll.remove(&socket);
        if let Some((session, attachment)) = target {
            self.attached(session, attachment, socket, keys);
        }
    }

    /// The socket no longer counts against the limit on pending handshakes.
    pub(super) fn settled(&mut self, key: u64) {
        self.pending.iter_mut().for_each(|pending| _ = pending.remove(&key));
    }

    fn attached(&mut self, key: u64, attachment: Attachment, socket: Socket, keys: &Keys) {
        if attachment == Attachment::Unix && self.epoll.add(&socket, key, true).is_err() {
            return;
        }
        self.with_session(key, |session| {
            let Attached { unix, lanes: [message, bulk] } = &mut session.attached;
            match (attachment, socket) {
                _ if matches!(session.stage, Stage::Up { .. }) => {}
                (Attachment::MessageLane, Socket::Tcp(stream)) => _ = message.get_or_insert(stream),
                (Attachment::BulkLane, Socket::Tcp(stream)) => _ = bulk.get_or_insert(stream),
                (Attachment::Unix, socket @ Socket::Unix(_)) => {
                    unix.get_or_insert_with(|| Channel::new(socket, keys));
                }
                _ => {}
            }
        });
    }

    /// The socket keeps its key, and if it was accepted, its place among the pending ones.
    fn begin(
        &mut self,
        key: u64,
        socket: Socket,
        keys: &Keys,
        deadline: Instant,
        dial: Option<Dial>,
    ) {
        let (name, dialled, waiters) = match dial {
            Some(Dial { name, address, reply }) => (name, Some(address), vec![reply]),
            None => {
                let name = socket.peer_address().map(|address| canonical(address).to_string());
                (name.unwrap_or_else(|| "a local process".into()), None, Vec::new())
            }
        };
        let (mut channel, now) = (Channel::new(socket, keys), Instant::now());
        channel.send(&Message::Profile(Box::new(self.profile.clone())));
        let session = Session {
            key,
            id: keys.session,
            attach_key: keys.attach,
            name,
            channel,
            attached: Attached::default(),
            dialled,
            is_inbound: dialled.is_none(),
            waiters,
            peer: None,
            stage: Stage::Unadmitted,
            keys: Default::default(),
            deadline,
            heard_at: now,
            beaten_at: now,
        };
        self.sessions.insert(key, Box::new(session));
        self.with_session(key, |_| {});
    }
}
