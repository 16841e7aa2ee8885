//! One control socket, from the end of its handshake to the loss of its peer. The control thread
//! owns it.
//!
//! Each side sends its profile. The leader then admits the socket, unless it has admitted another
//! from the same engine: so two engines have one session, however often and from whichever side
//! they dial. A trial of the transports follows, and then the peer is up.

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::desk::{News, Refused, Reply};
use super::greeting::Trouble;
use super::keys::KeyTables;
use super::lending::Lending;
use super::message::{Message, Profile};
use super::promotion::Promotion;
use super::rails::Rails;
use super::thread::Control;
use super::trial::{Attached, Bench, Half, Outcome, Trial};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Fault};
use crate::memory::id::Id;
use crate::shared::{Introduction, PeerState};
use crate::sys::os::socket;
use crate::transport::tcp::{LaneWatch, StandIn};
use crate::wire::handshake::{Key, SessionId};

/// How many messages one session handles before the others get their turn.
const MESSAGES_PER_TURN: usize = 64;

pub(super) struct Session {
    pub key: u64,
    pub id: SessionId,
    pub attach_key: Key,
    pub name: String,
    pub channel: Channel,
    pub attached: Attached,
    /// Where the peer listens, if this side dialled.
    pub dialled: Option<SocketAddr>,
    /// The calls of `connect` that wait for it.
    pub waiters: Vec<Reply>,
    /// Whether the peer has dialled us, on this socket or a duplicate.
    pub is_inbound: bool,
    pub peer: Option<Profile>,
    pub stage: Stage,
    pub keys: KeyTables,
    /// For the set-up.
    pub deadline: Instant,
    pub heard_at: Instant,
    pub beaten_at: Instant,
}

pub(super) enum Stage {
    Unadmitted,
    /// With the id that the peer will have.
    Trial(Id, Box<Trial>),
    Up {
        state: Arc<PeerState>,
        rails: Option<Box<Rails>>,
        lending: Option<Box<Lending>>,
        lanes: Option<LaneWatch>,
        promotion: Option<Promotion>,
    },
}

/// Why a session is over.
pub(super) enum End {
    Lost(Fault),
    Refused(Refused),
    /// That session leads to the same engine.
    Duplicate(SessionId),
    Myself,
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Lost(fault)
    }
}

fn dead_lane(peer: &str) -> End {
    tracing::warn!(peer, "a data socket's packets no longer pass, though heartbeats do");
    socket::TIMED_OUT.into()
}

impl Session {
    fn action(&self) -> String {
        format!("connect to {}", self.name)
    }

    /// With the channel that they talk on.
    pub fn rails(&mut self) -> Option<(&mut Rails, &mut Channel)> {
        let rails = match &mut self.stage {
            Stage::Unadmitted => None,
            Stage::Trial(_, trial) => trial.rails(),
            Stage::Up { rails, .. } => rails.as_deref_mut(),
        };
        rails.map(|rails| (rails, &mut self.channel))
    }

    /// A worker says that a rail is quiet at this end. A fault loses the peer.
    pub fn rail_down(&mut self, rail: u32, cause: Fault) -> Result<(), Fault> {
        if let Stage::Up { promotion: Some(promotion), .. } = &mut self.stage {
            return promotion.down_here(&mut self.channel, cause);
        }
        self.rails().into_iter().for_each(|(rails, channel)| rails.down(channel, rail, cause));
        Ok(())
    }

    pub fn lending(&mut self) -> Option<&mut Lending> {
        let Stage::Up { lending, .. } = &mut self.stage else { return None };
        lending.as_deref_mut()
    }

    /// Our own interval, unless the peer's timeout would then survive fewer than two late beats.
    pub fn heartbeat(&self, own: Duration) -> Duration {
        self.peer.as_ref().map_or(own, |peer| own.min(peer.peer_timeout / 3))
    }

    fn leads_to(&self, peer: &Profile) -> bool {
        let is_same = self.peer.as_ref().is_some_and(|known| known.instance == peer.instance);
        is_same && !matches!(self.stage, Stage::Unadmitted)
    }
}

impl Control {
    /// Runs `work` on a session, and then takes the session as far as it can go.
    pub(super) fn with_session(&mut self, key: u64, work: impl FnOnce(&mut Session)) {
        let Some(mut session) = self.sessions.remove(&key) else { return };
        work(&mut session);
        match self.pump(&mut session) {
            Ok(()) => drop(self.sessions.insert(key, session)),
            Err(end) => self.end(*session, end),
        }
    }

    pub(super) fn end_session(&mut self, key: u64, end: End) {
        if let Some(session) = self.sessions.remove(&key) {
            self.end(*session, end);
        }
    }

    /// Sends a heartbeat that is due, and finds out what the passing of time has ended.
    pub(super) fn tick_session(&mut self, key: u64, now: Instant) {
        let settings = &self.desk.workers.settings;
        let Some(session) = self.sessions.get_mut(&key) else { return };
        if !matches!(session.stage, Stage::Unadmitted)
            && now + self.tick / 2
                >= super::later(session.beaten_at, session.heartbeat(settings.heartbeat))
            && !session.channel.is_backed_up()
        {
            session.beaten_at = now;
            let written = match &session.stage {
                Stage::Up { lanes: Some(lanes), .. } => lanes.written(),
                _ => [0; 2],
            };
            session.channel.send(&Message::Heartbeat(written));
        }
        session.lending().into_iter().for_each(|lending| lending.tick(now));
        let is_due = match &session.stage {
            Stage::Up { rails, .. } => {
                now.saturating_duration_since(session.heard_at) > settings.peer_timeout
                    || rails.as_ref().is_some_and(|rails| rails.is_due(now))
            }
            _ => true,
        };
        if is_due {
            self.with_session(key, |_| {});
        }
    }

    fn pump(&mut self, session: &mut Session) -> Result<(), End> {
        let now = Instant::now();
        for _ in 0..MESSAGES_PER_TURN {
            // Before each message, since it may be meant for what the last one has led to.
            self.try_transports(session, now)?;
            // The control socket comes first: the peer's last word there explains the other's end.
            if let Some(message) = session.channel.receive()? {
                session.heard_at = now;
                self.receive(session, message)?;
            } else if let Some(lending) = session.lending()
                && let Some(message) = lending.channel.receive()?
            {
                match message {
                    Message::Loan(message) => lending.receive(message)?,
                    Message::Attachment(_) => {}
                    _ => return Err(Fault::Protocol.into()),
                }
            } else {
                return self.look_at_clock(session, now);
            }
        }
        self.again.push(session.key);
        Ok(())
    }

    /// It follows a read, so that a pause of this process is not taken for the peer's silence.
    fn look_at_clock(&self, session: &mut Session, now: Instant) -> Result<(), End> {
        match &mut session.stage {
            Stage::Up { .. } if now - session.heard_at.min(now) > self.profile.peer_timeout => {
                return Err(Fault::PeerSilent.into());
            }
            Stage::Up { state, rails: Some(rails), lanes, promotion, .. } => {
                if promotion.take_if(|to| to.advance(&self.desk.workers, state, rails)).is_some() {
                    tracing::info!(peer = state.name, "the peer moves from TCP to verbs");
                    state.set_on_tcp(false);
                    rails.take_over(&mut session.channel, state);
                }
                lanes.take_if(|_| promotion.as_ref().is_none_or(Promotion::has_begun));
                rails.plan(now);
            }
            Stage::Up { .. } => {}
            _ if now >= session.deadline => {
                return Err(End::Refused(Trouble::TimedOut.error(&session.action()).into()));
            }
            _ => {}
        }
        Ok(())
    }

    fn receive(&mut self, session: &mut Session, message: Message) -> Result<(), End> {
        let Some(peer) = &session.peer else {
            let Message::Profile(peer) = message else { return Err(Fault::Protocol.into()) };
            return self.meet(session, *peer);
        };
        let follows = self.profile.instance > peer.instance;
        match (message, &mut session.stage) {
            (Message::Admit, Stage::Unadmitted) if follows => {
                // The leader has ended that session, or it would not admit this one.
                if let Some(stale) = self.sessions.values().find(|other| other.leads_to(peer)) {
                    self.end_session(stale.key, Fault::PeerClosed.into());
                }
                self.admit(session)?;
            }
            (Message::Duplicate(other), Stage::Unadmitted) if follows => {
                return Err(End::Duplicate(other));
            }
            (Message::Full { is_passing }, Stage::Unadmitted | Stage::Trial(..)) => {
                let cause = "the peer has as many peers as it allows";
                let error = Error::new(ErrorKind::Limit, session.action(), cause);
                let error = error.remedy("raise max_peers there");
                return Err(End::Refused(Refused { error, is_passing }));
            }
            (Message::Heartbeat(written), Stage::Up { lanes: Some(lanes), .. }) => {
                if lanes.finds_dead(written, session.heard_at) {
                    session.channel.send(&Message::LaneDead);
                    return Err(dead_lane(&session.name));
                }
            }
            (Message::Heartbeat(_), _) => {}
            (Message::LaneDead, Stage::Up { .. }) => return Err(dead_lane(&session.name)),
            (Message::TcpDown, Stage::Up { state, promotion: Some(promotion), .. }) => {
                promotion.down_there(&self.desk.workers, state)?;
            }
            (Message::Ready(transport), Stage::Trial(_, trial)) => trial.peer_is_ready(transport),
            (Message::Failed(transport, why), Stage::Trial(_, trial)) => {
                trial.peer_failed(transport, &why);
            }
            (Message::Rail(message), Stage::Trial(..) | Stage::Up { .. }) => {
                // Without rails it is left over from a trial of verbs that has failed.
                if let Some((rails, channel)) = session.rails() {
                    rails.receive(channel, message)?;
                }
            }
            (Message::Attachment(_), Stage::Up { .. }) => {}
            (Message::Keys(message), Stage::Up { state, rails: Some(_), .. }) => {
                let with = (&*self.desk.workers, &**state, peer.nics.len());
                session.keys.receive(&mut session.channel, with, message)?;
            }
            (Message::WriteFailed { grant, cause }, Stage::Up { state, .. }) => {
                self.desk.tell(state.id, News::WriteFailed(grant, cause.fault()));
            }
            _ => return Err(Fault::Protocol.into()),
        }
        Ok(())
    }

    fn meet(&mut self, session: &mut Session, peer: Profile) -> Result<(), End> {
        if let Some(cause) = peer.excess() {
            let error = Error::new(ErrorKind::Limit, session.action(), cause);
            tracing::warn!(%error, "refused a connection");
            return Err(End::Refused(error.into()));
        }
        if peer.instance == self.profile.instance {
            return Err(End::Myself);
        }
        let peer = session.peer.insert(peer);
        if self.profile.instance < peer.instance {
            if let Some(other) = self.sessions.values().find(|other| other.leads_to(peer)) {
                session.channel.send(&Message::Duplicate(other.id));
                return Err(End::Duplicate(other.id));
            }
            self.admit(session)?;
            session.channel.send(&Message::Admit);
        }
        Ok(())
    }

    fn admit(&mut self, session: &mut Session) -> Result<(), End> {
        let id = self.take_id(&session.action()).map_err(|refused| {
            session.channel.send(&Message::Full { is_passing: refused.is_passing });
            End::Refused(refused)
        })?;
        self.settled(session.key);
        session.stage = Stage::Trial(id, Box::default());
        self.quicken(session.heartbeat(self.desk.workers.settings.heartbeat));
        Ok(())
    }

    fn try_transports(&mut self, session: &mut Session, now: Instant) -> Result<(), End> {
        let (Stage::Trial(id, trial), Some(peer)) = (&mut session.stage, &session.peer) else {
            return Ok(());
        };
        let (id, mut opened) = (*id, Vec::new());
        let mut bench = Bench {
            desk: &self.desk,
            session: session.key,
            own: &self.profile,
            peer,
            channel: &mut session.channel,
            attached: &mut session.attached,
            dialled: session.dialled,
            opened: &mut opened,
            turn: self.peers.len(),
        };
        let outcome = trial.advance(&mut bench, now);
        let (instance, terms) = (peer.instance, peer.terms);
        let refused = |error: Error| End::Refused(error.into());
        for (attachment, socket) in opened {
            self.attach(session, attachment, socket).map_err(refused)?;
        }
        let (transport, half) = match outcome {
            Outcome::Pending => return Ok(()),
            Outcome::Agreed(transport, half) => (transport, half),
            Outcome::Exhausted(reasons) => {
                let cause = format!("no transport works between the engines ({reasons})");
                return Err(refused(Error::new(ErrorKind::Connect, session.action(), cause)));
            }
        };
        let awaits_verbs =
            transport == Transport::Tcp && self.profile.rules_out(peer, Transport::Verbs).is_none();
        let home = match &half {
            Half::Rails(rails, _) => rails.home(),
            _ if transport == Transport::Shm => self.homes.shm,
            _ => self.homes.tcp,
        };
        let introduction = Introduction {
            id,
            home,
            transport: if awaits_verbs { Transport::Verbs } else { transport },
            instances: (self.profile.instance, instance),
            connection: u128::from_le_bytes(session.id) as u64,
            terms,
            name: session.name.clone(),
        };
        let state =
            self.add_peer(introduction, Some(session.key), awaits_verbs).map_err(refused)?;
        let unix = std::mem::take(&mut session.attached).unix;
        let lending = unix.filter(|_| transport == Transport::Shm).map(|unix| {
            Box::new(Lending::new(self.desk.clone(), state.clone(), session.key, unix))
        });
        let (mut rails, mut lanes, mut outcome) = (None, None, Ok(()));
        let promotion = awaits_verbs.then(|| Promotion::new(self.profile.instance < instance));
        match half {
            Half::Shm(link) => outcome = self.add_only_link(&state, link),
            Half::Tcp(link, watch) if awaits_verbs => {
                let own = &self.profile;
                let depths = [terms.message_slots, own.terms.message_slots];
                let link = Box::new(StandIn::new(*link, own.slot_bytes(peer), depths));
                (outcome, lanes) = (self.add_only_link(&state, link), Some(watch));
                rails =
                    Some(Box::new(Rails::beside_tcp(self.desk.clone(), session.key, own, peer)));
            }
            Half::Tcp(link, watch) => {
                (outcome, lanes) = (self.add_only_link(&state, link), Some(watch))
            }
            Half::Rails(chosen, _) => rails.insert(chosen).start(&mut session.channel, &state),
            _ => {}
        }
        session.stage = Stage::Up { state, rails, lending, lanes, promotion };
        outcome.map_err(refused)?;
        self.announce(session, session.is_inbound);
        Ok(())
    }

    /// Hands a peer that is up to the calls that wait for it.
    fn announce(&self, session: &mut Session, is_for_accept: bool) {
        let Stage::Up { state, .. } = &session.stage else { return };
        if is_for_accept {
            self.desk.offer_to_accept(state);
        }
        session.waiters.drain(..).for_each(|reply| _ = reply.send(Ok(state.clone())));
    }

    pub(super) fn end(&mut self, mut session: Session, end: End) {
        self.epoll.remove(&*session.channel.socket);
        session.channel.socket.hang_up(Shutdown::Both);
        self.settled(session.key);
        let lost = |fault| Refused {
            error: Error::new(ErrorKind::Connect, session.action(), fault),
            is_passing: fault == Fault::PeerClosed,
        };
        let (cause, outcome) = match end {
            End::Lost(fault) => (fault, Err(lost(fault))),
            End::Refused(refused) => (Fault::LinkDown, Err(refused)),
            End::Myself if session.waiters.is_empty() => return,
            End::Myself => (Fault::PeerClosed, self.myself()),
            End::Duplicate(id) => {
                let key =
                    self.sessions.values().find(|other| other.id == id).map(|other| other.key);
                if let Some(mut other) = key.and_then(|key| self.sessions.remove(&key)) {
                    other.waiters.append(&mut session.waiters);
                    let was_inbound = other.is_inbound;
                    other.is_inbound |= session.is_inbound;
                    self.announce(&mut other, session.is_inbound && !was_inbound);
                    self.sessions.insert(other.key, other);
                    return;
                }
                // We have ended that session, and the leader is about to find out.
                (Fault::PeerClosed, Err(lost(Fault::PeerClosed)))
            }
        };
        match session.stage {
            Stage::Up { state, lending, .. } => self.lose(&state, cause, lending),
            Stage::Trial(id, _) => self.ids.give(id),
            Stage::Unadmitted => {}
        }
        if let (Err(refused), true) = (&outcome, session.waiters.is_empty()) {
            tracing::debug!(peer = session.name, error = %refused.error, "a control socket ended");
        }
        session.waiters.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
    }
}
