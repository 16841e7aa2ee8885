//! The peers that callers can look up or accept, and what has happened to them. The control thread
//! writes it, and any cold thread reads it or waits on it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use crate::error::{Error, Fault};
use crate::memory::id::Id;
use crate::shared::{Introduction, PeerState};
use crate::sync::lock;
use crate::worker::Workers;

/// Older changes make room for new ones.
const MAX_CHANGES: usize = 4096;

pub(crate) struct Directory {
    workers: Arc<Workers>,
    lists: Mutex<Lists>,
    changed: Condvar,
}

/// Something that happened to a peer. NICs are named by their index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PeerChange {
    Up,
    Down(Fault),
    LinkUp(usize),
    LinkDown(usize, Fault),
    WriteFailed(Id, Fault),
}

#[derive(Default)]
struct Lists {
    live: BTreeMap<Id, Arc<PeerState>>,
    /// As many as there are changes, and their ids in the order of their loss.
    lost: HashMap<Id, Lost>,
    losses: VecDeque<Id>,
    unaccepted: VecDeque<Arc<PeerState>>,
    changes: VecDeque<(Id, PeerChange)>,
    is_closed: bool,
    /// Why a connection was last kept out, until a caller has been told.
    refusal: Option<Error>,
}

/// Enough of a lost peer to make a handle of it, and none of its tables.
#[derive(Clone)]
struct Lost {
    who: Introduction,
    cause: Fault,
    /// While the workers hold something of it.
    state: Weak<PeerState>,
}

impl Directory {
    pub(super) fn new(workers: Arc<Workers>) -> Self {
        Self { workers, lists: Mutex::default(), changed: Condvar::new() }
    }

    /// Makes every later call of the engine fail, and ends those that wait.
    pub fn close(&self) {
        self.change(|lists| lists.is_closed = true);
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.lists).is_closed
    }

    /// For the control thread as it goes.
    pub(super) fn clear(&self) {
        drop(self.change(|it| (std::mem::take(&mut it.live), std::mem::take(&mut it.unaccepted))));
    }

    pub fn peers(&self) -> Vec<Arc<PeerState>> {
        lock(&self.lists).live.values().cloned().collect()
    }

    pub fn peer(&self, id: Id) -> Option<Arc<PeerState>> {
        lock(&self.lists).live.get(&id).cloned()
    }

    /// As [`peer`](Self::peer), or one of the last [`MAX_CHANGES`] that were lost.
    pub fn known_peer(&self, id: Id) -> Option<Arc<PeerState>> {
        let live = self.peer(id);
        live.or_else(|| {
            let Lost { who, cause, state } = lock(&self.lists).lost.get(&id)?.clone();
            Some(
                state.upgrade().unwrap_or_else(|| {
                    Arc::new(PeerState::departed(&self.workers.shared, who, cause))
                }),
            )
        })
    }

    pub fn accept(&self, timeout: Duration) -> Option<Arc<PeerState>> {
        self.wait(timeout, |lists| lists.unaccepted.pop_front())
    }

    pub fn next_change(&self, timeout: Duration) -> Option<(Id, PeerChange)> {
        self.wait(timeout, |lists| lists.changes.pop_front())
    }

    /// Sleeps for this long, unless the engine shuts down first.
    pub(super) fn pause(&self, time: Duration) {
        self.wait(time, |_| None::<()>);
    }

    pub(super) fn add(&self, state: &Arc<PeerState>) {
        lock(&self.lists).live.insert(state.id, state.clone());
        self.tell(state.id, PeerChange::Up);
    }

    pub(super) fn offer_to_accept(&self, state: &Arc<PeerState>) {
        self.change(|lists| lists.unaccepted.push_back(state.clone()));
    }

    pub(super) fn note_refusal(&self, error: Error) {
        lock(&self.lists).refusal = Some(error);
    }

    pub fn take_refusal(&self) -> Option<Error> {
        lock(&self.lists).refusal.take()
    }

    pub(super) fn lose(&self, peer: Id, cause: Fault) {
        let mut lists = lock(&self.lists);
        let Some(state) = lists.live.remove(&peer) else { return };
        if lists.losses.len() == MAX_CHANGES
            && let Some(oldest) = lists.losses.pop_front()
        {
            lists.lost.remove(&oldest);
        }
        lists.losses.push_back(peer);
        let lost = Lost { who: state.introduction(), cause, state: Arc::downgrade(&state) };
        lists.lost.insert(peer, lost);
        drop(lists);
        self.tell(peer, PeerChange::Down(cause));
    }

    /// The peer has left nothing to receive, so it is no longer worth accepting.
    pub(super) fn forget(&self, peer: Id) {
        let mut lists = lock(&self.lists);
        lists.unaccepted.retain(|state| state.id != peer);
        lists.lost.get_mut(&peer).into_iter().for_each(|lost| lost.state = Weak::new());
    }

    pub fn tell(&self, peer: Id, change: PeerChange) {
        self.change(|lists| {
            if lists.changes.len() == MAX_CHANGES {
                lists.changes.pop_front();
            }
            lists.changes.push_back((peer, change));
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Lists) -> T) -> T {
        let outcome = change(&mut lock(&self.lists));
        self.changed.notify_all();
        self.workers.tell_application();
        outcome
    }

    fn wait<T>(
        &self,
        timeout: Duration,
        mut take: impl FnMut(&mut Lists) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let waited = self.changed.wait_timeout_while(lock(&self.lists), timeout, |lists| {
            found = take(lists);
            found.is_none() && !lists.is_closed
        });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }
}
