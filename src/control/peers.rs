//! The peers that the workers have, from a peer's id to its last notice. The control thread owns it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::handle::{ControlHandle, Refused};
use super::handshake::random_bytes;
use super::later;
use super::message::Profile;
use super::sharing::Sharing;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::memory::id::{Id, Ids};
use crate::rail::RailSpec;
use crate::shared::{Introduction, PeerState};
use crate::transport::shm::Offer;
use crate::transport::{Caps, Link};
use crate::worker::Pollers;

/// The id of a peer's primary on shared memory or TCP.
pub(super) const FIRST_RAIL: u32 = 1;

pub(super) struct Peers {
    control: Arc<ControlHandle>,
    pollers: Arc<Pollers>,
    ids: Ids,
    all: HashMap<Id, Entry>,
}

struct Entry {
    state: Arc<PeerState>,
    /// The key of its control connection, until it is lost. The engine itself has none.
    conn: Option<u64>,
    /// From its loss until it is quiet.
    sharing: Option<Box<Sharing>>,
    /// After its loss: when the messages that it left are discarded.
    forget_at: Option<Instant>,
}

impl Peers {
    pub fn new(control: Arc<ControlHandle>, pollers: Arc<Pollers>) -> Self {
        let ids = Ids::new(control.workers.settings.max_peers);
        Self { control, pollers, ids, all: HashMap::new() }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, peer: Id) -> Option<&Arc<PeerState>> {
        self.all.get(&peer).map(|entry| &entry.state)
    }

    pub fn conn(&self, peer: Id) -> Option<u64> {
        self.all.get(&peer)?.conn
    }

    /// Where lost peers hold the last ids, it discards what they left, and the refusal is passing.
    pub fn take_id(&mut self, action: &str) -> Result<Id, Refused> {
        if let Some(id) = self.ids.take() {
            return Ok(id);
        }
        let lost = self.all.iter().filter(|(_, entry)| entry.state.lost.get().is_some());
        let lost: Vec<Id> = lost.map(|(&peer, _)| peer).collect();
        lost.iter().for_each(|&peer| self.forget(peer));
        let max_peers = self.control.workers.settings.max_peers;
        let cause = format!("this engine has {max_peers} peers already");
        let error =
            Error::new(ErrorKind::Limit, action, cause).remedy("close some, or raise max_peers");
        Err(Refused { error, is_passing: !lost.is_empty() })
    }

    /// For an id that never became a peer's.
    pub fn return_id(&mut self, id: Id) {
        self.ids.give(id);
    }

    pub fn add(
        &mut self,
        who: Introduction,
        conn: Option<u64>,
        is_on_tcp: bool,
    ) -> Result<Arc<PeerState>> {
        let workers = &self.control.workers;
        workers.check_room_for_peer(who.terms)?;
        let state = Arc::new(PeerState::new(&workers.shared, who));
        state.set_on_tcp(is_on_tcp);
        workers.add_peer(&state)?;
        tracing::info!(peer = state.name, transport = %state.current_transport(), "peer up");
        self.control.directory.add(&state);
        let entry = Entry { state: state.clone(), conn, sharing: None, forget_at: None };
        self.all.insert(state.id, entry);
        Ok(state)
    }

    /// Takes links with their workers. The first is the primary.
    pub fn add_fixed_links(
        &self,
        state: &Arc<PeerState>,
        links: Vec<(usize, Box<dyn Link>)>,
    ) -> Result<()> {
        (FIRST_RAIL..).zip(links).try_for_each(|(id, (worker, link))| {
            let worker = (id != FIRST_RAIL).then_some(worker);
            self.control.workers.add_rail(state, RailSpec { id, link, nics: None, worker })
        })
    }

    /// The engine as its own peer, which lives on the worker `home`.
    pub fn myself(&mut self, own: &Profile, home: usize) -> Result<Arc<PeerState>, Refused> {
        let is_me = |state: &&Arc<PeerState>| state.caps.is_loopback && state.lost.get().is_none();
        if let Some(state) = self.all.values().map(|entry| &entry.state).find(is_me) {
            return Ok(state.clone());
        }
        let (link, connection) = (Offer::loopback()?, u64::from_le_bytes(random_bytes()?));
        let id = self.take_id("connect the engine to itself")?;
        let who = Introduction {
            id,
            home,
            transport: Transport::Local,
            caps: Caps::LOOPBACK,
            instances: (own.instance, own.instance),
            connection,
            terms: own.terms,
            name: "self".to_owned(),
        };
        let state = self.add(who, None, false).inspect_err(|_| self.ids.give(id))?;
        let added = self.add_fixed_links(&state, vec![(home, Box::new(link))]);
        added.inspect_err(|_| self.lose(&state, Fault::LinkDown, None))?;
        Ok(state)
    }

    pub fn lose(&mut self, state: &PeerState, cause: Fault, sharing: Option<Box<Sharing>>) {
        let workers = &self.control.workers;
        // A peer hangs up as soon as a stopping worker shuts its link, which is no cause.
        workers.lose_peer(state, self.pollers.stop_cause().unwrap_or(cause));
        let cause = state.lost.get().copied().unwrap_or(cause);
        match cause {
            Fault::PeerClosed | Fault::Shutdown => {
                tracing::info!(peer = state.name, %cause, "peer down")
            }
            _ => tracing::warn!(peer = state.name, %cause, "peer down"),
        }
        self.control.directory.lose(state.id, cause);
        if let Some(entry) = self.all.get_mut(&state.id) {
            let forget_at = Some(later(Instant::now(), workers.settings.peer_timeout));
            (entry.conn, entry.sharing, entry.forget_at) = (None, sharing, forget_at);
        }
    }

    /// Discards the messages that a lost peer has left.
    pub fn forget(&mut self, peer: Id) {
        if let Some(entry) = self.all.get_mut(&peer)
            && entry.forget_at.take().is_some()
        {
            self.control.workers.forget_peer(&entry.state);
        }
    }

    /// No worker touches memory for this lost peer any more.
    pub fn note_quiet(&mut self, peer: Id) {
        if let Some(entry) = self.all.get_mut(&peer) {
            entry.state.ledger.close();
            entry.state.attend();
            entry.sharing = None;
        }
    }

    /// The workers hold nothing of it any more.
    pub fn remove(&mut self, peer: Id) {
        if self.all.remove(&peer).is_some() {
            self.control.directory.forget(peer);
            self.ids.give(peer);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        for entry in self.all.values_mut() {
            entry.state.ledger.collect();
            if entry.forget_at.take_if(|at| *at <= now).is_some() {
                self.control.workers.forget_peer(&entry.state);
            }
        }
    }

    /// For the control thread as it goes.
    pub fn lose_all(&mut self, cause: Fault, have_workers_stopped: bool) {
        for (peer, entry) in std::mem::take(&mut self.all) {
            self.control.workers.lose_peer(&entry.state, cause);
            self.control.directory.lose(peer, cause);
            if have_workers_stopped {
                entry.state.ledger.close();
            }
            // An inline engine's worker may still be at work.
            entry.sharing.into_iter().for_each(|sharing| sharing.end_behind_barrier());
        }
    }
}
