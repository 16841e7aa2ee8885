//! What is known of the peers' registrations.
//!
//! A transfer looks up the addresses that it does not know, so an owner never waits for a peer in
//! order to register. Callers ask and wait. The directory's thread enters what peers say.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use crossbeam_channel::{Sender, bounded};
use pyo3::PyResult;

use super::note::{Entry, Lookup, Note, encode};
use super::table::{Row, Table};
use crate::python::mutex::lock;
use crate::python::patience::Patience;
use crate::python::ports::ThreadPort;
use crate::{Message, Peer, Remote};

pub struct Import {
    pub remote: Remote,
    /// When the lookup that found it was sent.
    asked: Instant,
    /// It was registered no earlier than this.
    made: Option<Instant>,
}

/// Which imports a transfer may use.
#[derive(Clone, Copy)]
pub struct Validity {
    /// When the call began. It must not reach what was registered at its addresses afterwards: the
    /// owner has given up on it, and the memory has another use.
    pub began: Instant,
    /// What was looked up before this is known to be stale.
    pub stale_before: Option<Instant>,
}

impl Validity {
    pub fn admits(self, import: &Import) -> bool {
        import.made <= Some(self.began) && Some(import.asked) >= self.stale_before
    }
}

/// When a lookup was sent, and where its outcome goes.
type Waiter = (Instant, Sender<Result<(), String>>);

/// One peer's registrations.
pub struct Imports {
    pub peer: Peer,
    table: RwLock<Table<Import>>,
    waiters: Mutex<HashMap<u64, Waiter>>,
    lookups: AtomicU64,
}

impl Imports {
    pub fn new(peer: Peer) -> Arc<Self> {
        let (table, waiters, lookups) = Default::default();
        Arc::new(Self { peer, table, waiters, lookups })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Table<Import>> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table<Import>> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns once the peer has told of the first `count` registrations that overlap a range,
    /// or why it could not grant them all.
    pub fn look_up(
        &self,
        (address, len): (u64, u64),
        count: usize,
        port: &Arc<ThreadPort>,
        patience: &mut Patience,
    ) -> PyResult<Result<(), String>> {
        // Relaxed: it only has to be unique.
        let id = self.lookups.fetch_add(1, Ordering::Relaxed);
        let note = encode(&Note::Lookup(Lookup { id, address, len, count }));
        let (sender, answer) = bounded(1);
        lock(&self.waiters).insert(id, (Instant::now(), sender));
        let mut ask = || {
            let sent = port.submit(None, |port| port.submit(Message::bytes(&self.peer, &note)))?;
            let outcome = patience.until("an answer from the peer", |slice| {
                let fault = || self.peer.fault().or(sent.poll()?.err());
                answer.recv_timeout(slice).ok().map(Ok).or_else(|| fault().map(Err))
            });
            // Left behind, it would take room in this thread's port from its other peers.
            sent.abandon().ok();
            Ok(outcome??)
        };
        let outcome = ask();
        lock(&self.waiters).remove(&id);
        outcome
    }

    /// Enters a part of the answer to a lookup, unless its caller has given up.
    pub fn found(&self, lookup: u64, entries: Result<Vec<Entry>, String>, is_last: bool) {
        let Some((asked, waiter)) = lock(&self.waiters).get(&lookup).cloned() else { return };
        let enter = |Entry { address, age, descriptor }| {
            // It fails if the grant has been revoked since.
            if let Ok(remote) = self.peer.import(&descriptor) {
                let (len, made) = (remote.len(), asked.checked_sub(age));
                self.write().insert(Row { address, len, item: Import { remote, asked, made } });
            }
        };
        let outcome = entries.map(|entries| entries.into_iter().for_each(enter));
        if is_last {
            waiter.try_send(outcome).ok();
        }
    }

    pub fn forget(&self, addresses: &[u64]) {
        let mut table = self.write();
        addresses.iter().for_each(|&address| table.remove(address));
    }
}
