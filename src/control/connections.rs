//! All control connections, each under its epoll key. The control thread owns them.
//!
//! The leader admits a socket unless it has admitted another from the same engine. So two engines
//! have one connection, however often and from whichever side they dial.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::connection::{Context, ControlConn, End};
use super::handshakes::Outcome;
use super::message::{Instance, Message};
use crate::error::{Error, Fault};
use crate::memory::id::Id;
use crate::wire::handshake::{Attachment, SessionId};

/// How many messages one connection handles before the others get their turn.
const MESSAGES_PER_TURN: usize = 64;

/// Everything that depends on time is looked at this often, or more often for quick heartbeats.
const LONGEST_TICK: Duration = Duration::from_millis(100);
const SHORTEST_TICK: Duration = Duration::from_millis(1);

pub(super) struct Connections {
    pub cx: Context,
    /// The keys whose turn ended with work left.
    pub again: Vec<u64>,
    pub next_tick: Instant,
    tick: Duration,
    all: BTreeMap<u64, Box<ControlConn>>,
}

impl Connections {
    pub fn new(cx: Context) -> Self {
        let (again, all) = Default::default();
        Self { cx, again, next_tick: Instant::now(), tick: LONGEST_TICK, all }
    }

    /// Whether the socket is still in its handshake, or waits to be admitted.
    pub fn is_pending(&self, key: u64) -> bool {
        self.cx.handshakes.contains(key) || self.all.get(&key).is_some_and(|it| !it.is_admitted())
    }

    pub fn keys(&self) -> Vec<u64> {
        self.all.keys().copied().collect()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut ControlConn> {
        self.all.values_mut().map(|conn| &mut **conn)
    }

    /// Gives a socket its turn. An error is a refusal that a caller of `accept` should hear of.
    pub fn serve(&mut self, key: u64) -> Result<(), Error> {
        if !self.cx.handshakes.contains(key) {
            self.with(key, |_| {});
            return Ok(());
        }
        let expecting = |id: &SessionId| {
            let conn = self.all.values().find(|conn| conn.id == *id)?;
            Some((conn.key, conn.attach_key()?))
        };
        match self.cx.handshakes.advance(key, expecting) {
            Some(Outcome::ControlSocket { socket, keys, deadline, dial }) => {
                self.all
                    .insert(key, Box::new(ControlConn::new(key, socket, &keys, deadline, dial)));
                self.cx.profile.home = self.cx.control.sites.home();
                let profile = Message::Profile(Box::new(self.cx.profile.clone()));
                self.with(key, |conn| conn.channel.send(&profile));
            }
            Some(Outcome::Attached { conn, attachment, socket, keys }) => {
                let is_heard = attachment != Attachment::Unix
                    || self.cx.epoll.add(&socket, conn, true).is_ok();
                if is_heard {
                    self.with(conn, |conn| conn.attach(attachment, socket, &keys));
                }
            }
            Some(Outcome::AttachFailed { conn, transport, reason }) => {
                self.with(conn, |conn| conn.attach_failed(transport, reason));
            }
            Some(Outcome::Refused(error)) => return Err(error),
            None => {}
        }
        Ok(())
    }

    /// Runs `work` on a connection, and then takes the connection as far as it can go.
    pub fn with(&mut self, key: u64, work: impl FnOnce(&mut ControlConn)) {
        let Some(mut conn) = self.all.remove(&key) else { return };
        work(&mut conn);
        let outcome = self.pump(&mut conn);
        self.all.insert(key, conn);
        outcome.unwrap_or_else(|end| self.end(key, end));
    }

    pub fn with_peer(&mut self, peer: Id, work: impl FnOnce(&mut ControlConn)) {
        if let Some(key) = self.cx.peers.conn(peer) {
            self.with(key, work);
        }
    }

    pub fn end(&mut self, key: u64, end: End) {
        let Some(conn) = self.all.remove(&key) else { return };
        let original = match end {
            End::Duplicate(id) => self.all.values_mut().find(|other| other.id == id),
            _ => None,
        };
        conn.end(&mut self.cx, end, original.map(|original| &mut **original));
    }

    /// Ends a peer's connection, if it has one, and loses the peer.
    pub fn drop_peer(&mut self, peer: Id, cause: Fault) {
        let peers = &mut self.cx.peers;
        if let Some(key) = peers.conn(peer) {
            self.end(key, cause.into());
        } else if let Some(state) = peers.get(peer).filter(|it| it.lost.get().is_none()).cloned() {
            peers.lose(&state, cause, None);
        }
    }

    /// Sends the heartbeats that are due, and finds out what the passing of time has ended.
    pub fn tick(&mut self, now: Instant) {
        self.again.extend(self.cx.handshakes.overdue(now));
        (self.tick, self.next_tick) = (LONGEST_TICK, now + LONGEST_TICK);
        if let Some(quickest) = self.all.values().map(|conn| conn.heartbeat(&self.cx)).min() {
            self.quicken(quickest);
        }
        // Only those that are due are collected, so that an idle tick allocates nothing.
        let (cx, slack) = (&self.cx, self.tick / 2);
        let due =
            self.all.iter_mut().filter_map(|(&key, it)| it.tick(cx, now, slack).then_some(key));
        for key in due.collect::<Vec<_>>() {
            self.with(key, |_| {});
        }
        self.cx.peers.tick(now);
    }

    /// Makes the ticks come often enough for heartbeats at this interval.
    fn quicken(&mut self, heartbeat: Duration) {
        self.tick = self.tick.min(heartbeat / 2).max(SHORTEST_TICK);
        self.next_tick = self.next_tick.min(Instant::now() + self.tick);
    }

    fn pump(&mut self, conn: &mut ControlConn) -> Result<(), End> {
        let now = Instant::now();
        for _ in 0..MESSAGES_PER_TURN {
            // Before each message, since it may be meant for what the last one has led to.
            conn.negotiate(&mut self.cx, now)?;
            // The control socket comes first: the peer's last word there explains the other's end.
            if let Some(message) = conn.next_message(now)? {
                self.receive(conn, message)?;
            } else if !conn.receive_on_host()? {
                return conn.check_clock(&self.cx, now);
            }
        }
        self.again.push(conn.key);
        Ok(())
    }

    fn receive(&mut self, conn: &mut ControlConn, message: Message) -> Result<(), End> {
        let own = self.cx.profile.instance;
        let Some(peer) = conn.peer().map(|peer| peer.instance) else {
            let peer = conn.meet(&self.cx.profile, message)?.instance;
            if own < peer {
                if let Some(other) = self.admitted_to(peer) {
                    conn.channel.send(&Message::Duplicate(other.id));
                    return Err(End::Duplicate(other.id));
                }
                self.admit(conn)?;
                conn.channel.send(&Message::Admit);
            }
            return Ok(());
        };
        let awaits_leader = own > peer && !conn.is_admitted();
        match message {
            Message::Admit if awaits_leader => {
                // The leader has ended that connection, or it would not admit this one.
                if let Some(stale) = self.admitted_to(peer) {
                    self.end(stale.key, Fault::PeerClosed.into());
                }
                self.admit(conn)
            }
            Message::Duplicate(other) if awaits_leader => Err(End::Duplicate(other)),
            message => conn.receive(&self.cx, message),
        }
    }

    fn admitted_to(&self, engine: Instance) -> Option<&ControlConn> {
        let mut admitted = self.all.values().map(|conn| &**conn).filter(|conn| conn.is_admitted());
        admitted.find(|conn| conn.peer().is_some_and(|peer| peer.instance == engine))
    }

    fn admit(&mut self, conn: &mut ControlConn) -> Result<(), End> {
        conn.admit(&mut self.cx.peers).map(|()| self.quicken(conn.heartbeat(&self.cx)))
    }
}
