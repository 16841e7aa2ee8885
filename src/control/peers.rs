//! A peer's life with the workers, from its id to its last notice. The control thread owns it.

use std::sync::Arc;
use std::time::Instant;

use super::desk::Refused;
use super::greeting::random_bytes;
use super::later;
use super::lending::Lending;
use super::message::{KeyMessage, Message};
use super::session::{End, Session};
use super::thread::Control;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::memory::id::Id;
use crate::rail::RailSpec;
use crate::shared::Notice;
use crate::shared::{Introduction, PeerState};
use crate::transport::Link;
use crate::transport::shm::ShmLink;

/// The id of a peer's link on shared memory or TCP.
pub(super) const ONLY_RAIL: u32 = 1;

/// A peer of which the workers still hold something.
pub(super) struct Known {
    pub state: Arc<PeerState>,
    /// Until it is lost. The engine's connection to itself has none.
    session: Option<u64>,
    /// From its loss until it is quiet.
    pub lending: Option<Box<Lending>>,
    /// After its loss: when the messages that it left are discarded.
    forget_at: Option<Instant>,
}

impl Control {
    /// Where lost peers hold the last ids, it discards what they left, and the refusal is passing.
    pub(super) fn take_id(&mut self, action: &str) -> Result<Id, Refused> {
        if let Some(id) = self.ids.take() {
            return Ok(id);
        }
        let is_lost = |known: &&Known| known.state.lost.get().is_some();
        let lost: Vec<Id> =
            self.peers.values().filter(is_lost).map(|known| known.state.id).collect();
        lost.iter().for_each(|&peer| self.forget(peer));
        let cause =
            format!("this engine has {} peers already", self.desk.workers.settings.max_peers);
        let error =
            Error::new(ErrorKind::Limit, action, cause).remedy("close some, or raise max_peers");
        Err(Refused { error, is_passing: !lost.is_empty() })
    }

    pub(super) fn add_peer(
        &mut self,
        who: Introduction,
        session: Option<u64>,
        is_on_tcp: bool,
    ) -> Result<Arc<PeerState>> {
        self.desk.workers.check_room_for_peer(who.terms)?;
        let state = Arc::new(PeerState::new(&self.desk.workers.shared, who));
        state.set_on_tcp(is_on_tcp);
        self.desk.workers.add_peer(&state)?;
        tracing::info!(peer = state.name, transport = %state.current_transport(), "peer up");
        self.desk.enter(&state);
        let known = Known { state: state.clone(), session, lending: None, forget_at: None };
        self.peers.insert(state.id, known);
        Ok(state)
    }

    pub(super) fn add_only_link(&self, state: &Arc<PeerState>, link: Box<dyn Link>) -> Result<()> {
        self.desk
            .workers
            .add_rail(state, RailSpec { id: ONLY_RAIL, link, nics: None, worker: None })
    }

    pub(super) fn myself(&mut self) -> Result<Arc<PeerState>, Refused> {
        let is_me = |state: &&Arc<PeerState>| {
            state.transport == Transport::Local && state.lost.get().is_none()
        };
        if let Some(state) = self.peers.values().map(|known| &known.state).find(is_me) {
            return Ok(state.clone());
        }
        let (link, connection) = (ShmLink::loopback()?, u64::from_le_bytes(random_bytes()?));
        let id = self.take_id("connect the engine to itself")?;
        let who = Introduction {
            id,
            home: self.homes.shm,
            transport: Transport::Local,
            instances: (self.profile.instance, self.profile.instance),
            connection,
            terms: self.profile.terms,
            name: "self".to_owned(),
        };
        let state = self.add_peer(who, None, false).inspect_err(|_| self.ids.give(id))?;
        let added = self.add_only_link(&state, Box::new(link));
        added.inspect_err(|_| self.lose(&state, Fault::LinkDown, None))?;
        Ok(state)
    }

    /// Ends a peer's session, if it has one, and loses the peer.
    fn drop_peer(&mut self, peer: Id, cause: Fault) {
        match self.peers.get(&peer) {
            Some(&Known { session: Some(key), .. }) => self.end_session(key, End::Lost(cause)),
            Some(known) if known.state.lost.get().is_none() => {
                self.lose(&known.state.clone(), cause, None);
            }
            _ => {}
        }
    }

    pub(super) fn close_peer(&mut self, peer: Id) {
        self.drop_peer(peer, Fault::PeerClosed);
        self.forget(peer);
    }

    pub(super) fn lose(&mut self, state: &PeerState, cause: Fault, lending: Option<Box<Lending>>) {
        // A peer hangs up as soon as a stopping worker shuts its link, which is no cause.
        self.desk.workers.lose_peer(state, self.pollers.stop_cause().unwrap_or(cause));
        let cause = state.lost.get().copied().unwrap_or(cause);
        match cause {
            Fault::PeerClosed | Fault::Shutdown => {
                tracing::info!(peer = state.name, %cause, "peer down")
            }
            _ => tracing::warn!(peer = state.name, %cause, "peer down"),
        }
        self.desk.leave(state.id, cause);
        lending.iter().for_each(|lending| self.epoll.remove(&*lending.channel.socket));
        if let Some(known) = self.peers.get_mut(&state.id) {
            let forget_at = Some(later(Instant::now(), self.profile.peer_timeout));
            (known.session, known.lending, known.forget_at) = (None, lending, forget_at);
        }
    }

    fn forget(&mut self, peer: Id) {
        if let Some(known) = self.peers.get_mut(&peer)
            && known.forget_at.take().is_some()
        {
            self.desk.workers.forget_peer(&known.state);
        }
    }

    pub(super) fn tick_peers(&mut self, now: Instant) {
        for known in self.peers.values_mut() {
            known.state.ledger.collect();
            if known.forget_at.take_if(|at| *at <= now).is_some() {
                self.desk.workers.forget_peer(&known.state);
            }
        }
    }

    fn with_peer(&mut self, peer: Id, work: impl FnOnce(&mut Session)) {
        if let Some(key) = self.peers.get(&peer).and_then(|known| known.session) {
            self.with_session(key, work);
        }
    }

    pub(super) fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::RailDown { peer, rail, cause } => {
                let mut outcome = Ok(());
                self.with_peer(peer, |session| outcome = session.rail_down(rail, cause));
                if let Err(cause) = outcome {
                    self.drop_peer(peer, cause);
                }
            }
            Notice::PeerFailed { peer, cause } => {
                // What the peer said before it went still counts.
                self.with_peer(peer, |_| {});
                self.drop_peer(peer, cause);
            }
            Notice::PeerQuiet { peer } => {
                if let Some(known) = self.peers.get_mut(&peer) {
                    known.state.ledger.close();
                    known.state.attend();
                    known.lending = None;
                }
            }
            Notice::PeerGone { peer } => {
                if self.peers.remove(&peer).is_some() {
                    self.desk.forget(peer);
                    self.ids.give(peer);
                }
            }
            Notice::Lend { peer, region } => self.with_peer(peer, |session| {
                session.lending().into_iter().for_each(|lending| lending.lend(region));
            }),
            Notice::Import { peer, region, gpu } => self.with_peer(peer, |session| {
                session.lending().into_iter().for_each(|lending| lending.import_on(region, gpu));
            }),
            Notice::Stage { worker, gpu } => self.desk.stage(worker, gpu),
            Notice::Borrow { peer, region, grant } => {
                self.with_peer(peer, |session| match session.lending() {
                    Some(lending) => lending.ask(region, grant),
                    None => session.channel.send(&Message::Keys(KeyMessage::Ask { region, grant })),
                })
            }
            Notice::WriteFailed { peer, grant, fault } => match self.peers.get(&peer) {
                Some(known) if known.state.transport == Transport::Local => {
                    self.desk.tell(peer, super::News::WriteFailed(grant, fault));
                }
                _ => self.with_peer(peer, |session| {
                    // A peer that is this far behind would drop the oldest of them anyway.
                    if !session.channel.is_backed_up() {
                        session.channel.send(&Message::WriteFailed { grant, cause: fault.into() });
                    }
                }),
            },
            Notice::Retired { peer } => {
                self.peers.get(&peer).iter().for_each(|known| known.state.ledger.collect());
            }
            Notice::Garbage(garbage) => drop(garbage),
        }
    }
}
