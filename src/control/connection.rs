//! One control socket, from the end of its handshake to the loss of its peer. The control thread
//! owns it.
//!
//! Each side sends its profile. Once the socket is admitted the two negotiate a transport, and then
//! the peer is up.

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::directory::PeerChange;
use super::handle::{ControlHandle, Dial, Refused, Reply};
use super::handshake::{Handshake, HandshakeError};
use super::handshakes::{Handshakes, Origin};
use super::keys::KeyTables;
use super::later;
use super::message::{KeyMessage, Message, Profile};
use super::negotiation::Negotiation;
use super::peers::Peers;
use super::promotion::Promotion;
use super::rails::RailManager;
use super::setup::{Attached, Homes, Links, SetupContext};
use super::sharing::{Sharing, Steps};
use super::socket::{Socket, canonical};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Fault};
use crate::memory::id::Id;
use crate::shared::{Introduction, PeerState};
use crate::sys::os::event::Epoll;
use crate::sys::os::socket;
use crate::transport::tcp::LaneWatch;
use crate::wire::handshake::{Attachment, Key, Keys, Purpose, SessionId, Trust};

/// The parts of the control thread that a connection calls.
pub(super) struct Context {
    pub control: Arc<ControlHandle>,
    pub epoll: Arc<Epoll>,
    pub homes: Homes,
    pub profile: Profile,
    pub handshakes: Handshakes,
    pub peers: Peers,
    pub steps: Arc<Steps>,
}

pub(super) struct ControlConn {
    /// Its sockets' key in epoll.
    pub key: u64,
    pub id: SessionId,
    pub channel: Channel,
    attach_key: Key,
    name: String,
    attached: Attached,
    /// Where the peer listens, if this side dialled.
    dialled: Option<SocketAddr>,
    /// The calls of `connect` that wait for it.
    waiters: Vec<Reply>,
    /// Whether the peer has dialled us, on this socket or a duplicate.
    is_inbound: bool,
    peer: Option<Profile>,
    stage: Stage,
    keys: KeyTables,
    /// For the set-up.
    deadline: Instant,
    heard_at: Instant,
    beaten_at: Instant,
}

enum Stage {
    Unadmitted,
    /// With the id that the peer will have.
    Negotiating(Id, Box<Negotiation>),
    Up {
        state: Arc<PeerState>,
        rails: Option<Box<RailManager>>,
        sharing: Option<Box<Sharing>>,
        lanes: Option<LaneWatch>,
        promotion: Option<Promotion>,
    },
}

/// Why a connection is over.
pub(super) enum End {
    Lost(Fault),
    Refused(Refused),
    /// That connection leads to the same engine.
    Duplicate(SessionId),
    Myself,
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Lost(fault)
    }
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Refused(error.into())
    }
}

impl ControlConn {
    pub fn new(
        key: u64,
        socket: Socket,
        keys: &Keys,
        deadline: Instant,
        dial: Option<Dial>,
    ) -> Self {
        let (name, dialled, waiters) = match dial {
            Some(Dial { name, address, reply }) => (name, Some(address), vec![reply]),
            None => {
                let name = socket.peer_address().map(|address| canonical(address).to_string());
                (name.unwrap_or_else(|| "a local process".into()), None, Vec::new())
            }
        };
        Self {
            key,
            id: keys.session,
            channel: Channel::new(socket, keys),
            attach_key: keys.attach,
            name,
            attached: Attached::default(),
            dialled,
            is_inbound: dialled.is_none(),
            waiters,
            peer: None,
            stage: Stage::Unadmitted,
            keys: KeyTables::default(),
            deadline,
            heard_at: Instant::now(),
            beaten_at: Instant::now(),
        }
    }

    fn action(&self) -> String {
        format!("connect to {}", self.name)
    }

    pub fn peer(&self) -> Option<&Profile> {
        self.peer.as_ref()
    }

    pub fn is_admitted(&self) -> bool {
        !matches!(self.stage, Stage::Unadmitted)
    }

    fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up { .. })
    }

    /// What further sockets must prove, while the peer may still open some.
    pub fn attach_key(&self) -> Option<Key> {
        (self.dialled.is_none() && !self.is_up()).then_some(self.attach_key)
    }

    pub fn attach(&mut self, attachment: Attachment, socket: Socket, keys: &Keys) {
        if !self.is_up() {
            self.attached.add(attachment, socket, keys);
        }
    }

    pub fn attach_failed(&mut self, transport: Transport, reason: String) {
        if let Stage::Negotiating(_, negotiation) = &mut self.stage {
            negotiation.fail(&mut self.channel, transport, reason);
        }
    }

    /// With the channel that they talk on.
    pub fn rails(&mut self) -> Option<(&mut RailManager, &mut Channel)> {
        let rails = match &mut self.stage {
            Stage::Unadmitted => None,
            Stage::Negotiating(_, negotiation) => negotiation.rails(),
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

    pub fn sharing(&mut self) -> Option<&mut Sharing> {
        let Stage::Up { sharing, .. } = &mut self.stage else { return None };
        sharing.as_deref_mut()
    }

    /// Asks the peer for a mapping of its region, or for the rkeys.
    pub fn ask(&mut self, region: Id, grant: Id) {
        match self.sharing() {
            Some(sharing) => sharing.ask(region, grant),
            None => self.channel.send(&Message::Keys(KeyMessage::Ask { region, grant })),
        }
    }

    pub fn withdraw(&mut self, region: Id) {
        self.sharing().into_iter().for_each(|sharing| sharing.withdraw(region));
        self.keys.withdraw(&mut self.channel, region);
    }

    pub fn renew_keys(&mut self) {
        if let Stage::Up { rails: Some(_), .. } = self.stage {
            self.keys.renew(&mut self.channel);
        }
    }

    /// Our own interval, unless the peer's timeout would then survive fewer than two late beats.
    pub fn heartbeat(&self, cx: &Context) -> Duration {
        let own = cx.control.workers.settings.heartbeat;
        self.peer.as_ref().map_or(own, |peer| own.min(peer.peer_timeout / 3))
    }

    /// Sends a heartbeat that is due within `slack`. Says whether the passing of time needs a turn.
    pub fn tick(&mut self, cx: &Context, now: Instant, slack: Duration) -> bool {
        let is_due = now + slack >= later(self.beaten_at, self.heartbeat(cx));
        if self.is_admitted() && is_due && !self.channel.is_backed_up() {
            self.beaten_at = now;
            let written = match &self.stage {
                Stage::Up { lanes: Some(lanes), .. } => lanes.written(),
                _ => Vec::new(),
            };
            self.channel.send(&Message::Heartbeat(written));
        }
        self.sharing().into_iter().for_each(|sharing| sharing.tick(now));
        let Stage::Up { rails, .. } = &self.stage else { return true };
        now.saturating_duration_since(self.heard_at) > cx.profile.peer_timeout
            || rails.as_ref().is_some_and(|rails| rails.is_due(now))
    }

    pub fn next_message(&mut self, now: Instant) -> Result<Option<Message>, Fault> {
        Ok(self.channel.receive()?.inspect(|_| self.heard_at = now))
    }

    /// Handles a message on the Unix socket, and says whether there was one.
    pub fn receive_on_host(&mut self) -> Result<bool, Fault> {
        let Some(sharing) = self.sharing() else { return Ok(false) };
        match sharing.channel.receive()? {
            Some(Message::Export(message)) => sharing.receive(message).map(|()| true),
            Some(Message::Attachment(_)) => Ok(true),
            Some(_) => Err(Fault::Protocol),
            None => Ok(false),
        }
    }

    /// It follows a read, so that a pause of this process is not taken for the peer's silence.
    pub fn check_clock(&mut self, cx: &Context, now: Instant) -> Result<(), End> {
        match &mut self.stage {
            Stage::Up { .. } if now - self.heard_at.min(now) > cx.profile.peer_timeout => {
                return Err(Fault::PeerSilent.into());
            }
            Stage::Up { state, rails: Some(rails), lanes, promotion, .. } => {
                if promotion.take_if(|to| to.advance(&cx.control.workers, state, rails)).is_some() {
                    tracing::info!(peer = state.name, "the peer moves from TCP to verbs");
                    state.set_on_tcp(false);
                    rails.take_over(&mut self.channel, state);
                }
                lanes.take_if(|_| promotion.as_ref().is_none_or(Promotion::has_begun));
                rails.plan(now);
                rails.answer_demands(&mut self.channel, now);
            }
            Stage::Up { .. } => {}
            _ if now >= self.deadline => {
                return Err(HandshakeError::TimedOut.error(&self.action()).into());
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes the peer's first message.
    pub fn meet(&mut self, own: &Profile, message: Message) -> Result<&Profile, End> {
        let Message::Profile(peer) = message else { return Err(Fault::Protocol.into()) };
        if let Some(cause) = peer.excess() {
            return Err(Error::new(ErrorKind::Limit, self.action(), cause).into());
        }
        if peer.instance == own.instance { Err(End::Myself) } else { Ok(self.peer.insert(*peer)) }
    }

    pub fn admit(&mut self, peers: &mut Peers) -> Result<(), End> {
        let id = peers.take_id(&self.action()).map_err(|refused| {
            self.channel.send(&Message::Full { is_passing: refused.is_passing });
            End::Refused(refused)
        })?;
        self.stage = Stage::Negotiating(id, Box::default());
        Ok(())
    }

    /// Takes any later message but the leader's word on admission.
    pub fn receive(&mut self, cx: &Context, message: Message) -> Result<(), End> {
        let dead_lane = |peer: &str| {
            tracing::warn!(peer, "a data socket's packets no longer pass, though heartbeats do");
            Err(socket::TIMED_OUT.into())
        };
        match (message, &mut self.stage) {
            (Message::Full { is_passing }, Stage::Unadmitted | Stage::Negotiating(..)) => {
                let cause = "the peer has as many peers as it allows";
                let error = Error::new(ErrorKind::Limit, self.action(), cause);
                let error = error.remedy("raise max_peers there");
                return Err(End::Refused(Refused { error, is_passing }));
            }
            (Message::Heartbeat(written), Stage::Up { lanes: Some(lanes), .. }) => {
                if lanes.finds_dead(&written, self.heard_at) {
                    self.channel.send(&Message::LaneDead);
                    return dead_lane(&self.name);
                }
            }
            (Message::Heartbeat(_), _) | (Message::Attachment(_), Stage::Up { .. }) => {}
            (Message::LaneDead, Stage::Up { .. }) => return dead_lane(&self.name),
            (Message::TcpDown, Stage::Up { state, promotion: Some(promotion), .. }) => {
                promotion.down_there(&cx.control.workers, state)?;
            }
            (Message::Ready(transport), Stage::Negotiating(_, it)) => it.peer_is_ready(transport),
            (Message::Failed(transport, why), Stage::Negotiating(_, it)) => {
                it.peer_failed(transport, &why);
            }
            (Message::Rail(message), Stage::Negotiating(..) | Stage::Up { .. }) => {
                // Without rails it is left over from a set-up of verbs that has failed.
                if let Some((rails, channel)) = self.rails() {
                    rails.receive(channel, message)?;
                }
            }
            (Message::Keys(message), Stage::Up { state, rails: Some(_), .. }) => {
                let nic_count = self.peer.as_ref().map_or(0, |peer| peer.nics.len());
                let with = (&*cx.control.workers, &**state, nic_count);
                self.keys.receive(&mut self.channel, with, message)?;
            }
            (Message::WriteFailed { grant, cause }, Stage::Up { state, .. }) => {
                cx.control.directory.tell(state.id, PeerChange::WriteFailed(grant, cause.fault()));
            }
            _ => return Err(Fault::Protocol.into()),
        }
        Ok(())
    }

    /// Takes the negotiation as far as it goes. Once both sides agree, the peer is up.
    pub fn negotiate(&mut self, cx: &mut Context, now: Instant) -> Result<(), End> {
        let (Stage::Negotiating(id, negotiation), Some(peer)) = (&mut self.stage, &self.peer)
        else {
            return Ok(());
        };
        let mut setup = SetupContext {
            control: &cx.control,
            homes: &cx.homes,
            conn: self.key,
            own: &cx.profile,
            peer,
            channel: &mut self.channel,
            attached: &mut self.attached,
            dialled: self.dialled,
            opened: Vec::new(),
            peer_count: cx.peers.count(),
            now,
        };
        let (id, outcome) = (*id, negotiation.advance(&mut setup));
        for (transport, attachment, socket) in setup.opened {
            let (trust, purpose) =
                (Trust::Secret(self.attach_key), Purpose::Attach(self.id, attachment));
            let handshake = Handshake::dial(socket, trust, purpose, self.deadline)?;
            cx.handshakes.watch(handshake, Origin::Attach(self.key, transport, attachment))?;
        }
        let agreed = outcome.map_err(|reasons| {
            let cause = format!("no transport works between the engines ({reasons})");
            Error::new(ErrorKind::Connect, self.action(), cause)
        })?;
        let Some((transport, links)) = agreed else { return Ok(()) };
        let Links { fixed, stands_in_for, caps, mut rails, lanes } = links;
        let who = Introduction {
            id,
            home: rails.as_ref().map_or_else(|| fixed[0].0, |rails| rails.home()),
            transport: stands_in_for.unwrap_or(transport),
            caps,
            instances: (cx.profile.instance, peer.instance),
            connection: u128::from_le_bytes(self.id) as u64,
            terms: peer.terms,
            name: self.name.clone(),
        };
        let state = cx.peers.add(who, Some(self.key), stands_in_for.is_some())?;
        let (control, own) = (|| cx.control.clone(), &cx.profile);
        let unix = std::mem::take(&mut self.attached).unix.filter(|_| state.caps.can_map);
        let sharing = unix.map(|unix| {
            Box::new(Sharing::new(control(), state.clone(), (cx.steps.clone(), self.key), unix))
        });
        rails.iter_mut().for_each(|rails| rails.start(&mut self.channel, &state));
        let added = cx.peers.add_fixed_links(&state, fixed);
        let promotion = stands_in_for.map(|_| {
            rails = Some(Box::new(RailManager::beside_tcp(control(), self.key, own, peer)));
            Promotion::new(own.instance < peer.instance)
        });
        self.stage = Stage::Up { state, rails, sharing, lanes, promotion };
        added?;
        self.announce(cx, self.is_inbound);
        Ok(())
    }

    /// Hands a peer that is up to the calls that wait for it.
    fn announce(&mut self, cx: &Context, is_for_accept: bool) {
        let Stage::Up { state, .. } = &self.stage else { return };
        if is_for_accept {
            cx.control.directory.offer_to_accept(state);
        }
        self.waiters.drain(..).for_each(|reply| _ = reply.send(Ok(state.clone())));
    }

    /// The calls that wait for it find that the engine has shut down.
    pub fn drop_waiters(&mut self) {
        self.waiters.clear();
    }

    /// A duplicate leaves those who wait for it to its `original`, if that is still there.
    pub fn end(mut self, cx: &mut Context, end: End, original: Option<&mut Self>) {
        cx.epoll.remove(&*self.channel.socket);
        self.channel.socket.hang_up(Shutdown::Both);
        if let Some(original) = original {
            original.waiters.append(&mut self.waiters);
            let is_for_accept = self.is_inbound && !original.is_inbound;
            original.is_inbound |= self.is_inbound;
            return original.announce(cx, is_for_accept);
        }
        let lost = |fault| Refused {
            error: Error::new(ErrorKind::Connect, self.action(), fault),
            is_passing: fault == Fault::PeerClosed,
        };
        let (cause, outcome) = match end {
            End::Lost(fault) => (fault, Err(lost(fault))),
            End::Refused(refused) => (Fault::LinkDown, Err(refused)),
            End::Myself if self.waiters.is_empty() => return,
            End::Myself => (Fault::PeerClosed, cx.peers.myself(&cx.profile, cx.homes.shm[0])),
            // We have ended the original, and the leader is about to find out.
            End::Duplicate(_) => (Fault::PeerClosed, Err(lost(Fault::PeerClosed))),
        };
        match self.stage {
            Stage::Up { state, sharing, .. } => {
                sharing.iter().for_each(|sharing| cx.epoll.remove(&*sharing.channel.socket));
                cx.peers.lose(&state, cause, sharing);
            }
            Stage::Negotiating(id, _) => cx.peers.return_id(id),
            Stage::Unadmitted => {}
        }
        if let (Err(Refused { error, is_passing }), true) = (&outcome, self.waiters.is_empty()) {
            // No call reports it at this end, where the cause, such as a limit, may lie.
            if !is_passing && matches!(error.kind(), ErrorKind::Limit | ErrorKind::OutOfMemory) {
                tracing::warn!(peer = self.name, %error, "refused a connection");
            } else {
                tracing::debug!(peer = self.name, %error, "a control socket ended");
            }
        }
        self.waiters.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
    }
}
