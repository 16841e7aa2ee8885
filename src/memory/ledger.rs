//! The grants made to one peer.
//!
//! A grant is *live*, then *revoking* from the moment anyone revokes it, then *quiet* once the
//! peer's home worker has shown that no byte of it can land. Only then is its memory let go.
//! Callers and the control thread use the book under its lock. Workers never do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Rights;
use super::id::{Id, Ids};
use super::recall::Recalls;
use super::region::Memory;
use super::window::{Window, Windows};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::sync::lock;
use crate::sync::stack::Stack;
use crate::sync::table::Table;
use crate::sync::words::Words;

#[derive(Debug)]
pub(crate) struct Ledger {
    live: Windows,
    /// Where our own NIC does the peer's writes: the address of each grant's memory, whether the
    /// peer may read it, and where in it the grant starts.
    origins: Table,
    /// Where a peer on this host, which copies for itself, sees that a grant has ended.
    recalls: Option<Arc<Recalls>>,
    /// Per index, the last id that was revoked.
    revoked: Words,
    /// Per index, the last id whose revocation somebody has waited for.
    urgent: Words,
    /// Per index, the last id that became quiet.
    quiet: Words,
    /// Indices on their way to the worker, and on their way back.
    revoking: Stack,
    retired: Stack,
    /// A region waits to be released, so the control thread wants to hear of retired grants.
    awaited: AtomicBool,
    leaked: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Debug)]
struct Book {
    ids: Ids,
    entries: Vec<Option<(Id, Arc<Memory>)>>,
    limit: usize,
    /// A revocation that a caller at a limit has waited for in vain.
    overdue: Id,
    /// How many threads are releasing memory that they have collected.
    releasing: usize,
    closed: bool,
}

impl Ledger {
    pub fn new(limit: usize, recalls: Option<Arc<Recalls>>, writes_by_reading: bool) -> Self {
        Self {
            live: Windows::new(limit),
            origins: Table::new(if writes_by_reading { limit } else { 0 }),
            recalls,
            revoked: Words::new(limit),
            urgent: Words::new(limit),
            quiet: Words::new(limit),
            revoking: Stack::new(limit),
            retired: Stack::new(limit),
            awaited: AtomicBool::new(false),
            leaked: AtomicBool::new(false),
            book: Mutex::new(Book {
                ids: Ids::new(limit),
                entries: Vec::new(),
                limit,
                overdue: Id::NONE,
                releasing: 0,
                closed: false,
            }),
        }
    }

    /// Makes a grant live. Its bytes lie in `memory`.
    pub fn grant(&self, memory: &Arc<Memory>, offset: u64, len: u64, rights: Rights) -> Result<Id> {
        #[allow(unsafe_code)]
        // SAFETY: The book holds the memory until the grant is quiet.
        let window = unsafe { Window::new(memory.view(offset), len, rights) };
        self.collect();
        let mut book = lock(&self.book);
        if book.closed {
            return Err(Error::new(ErrorKind::PeerLost, "make a grant", "the peer has gone"));
        }
        let Some(id) = book.ids.take() else {
            let cause = match self.being_revoked(&book).count() {
                0 => format!("this peer already has {} grants", book.limit),
                count => {
                    format!("{count} of this peer's {} grants are still being revoked", book.limit)
                }
            };
            return Err(Error::new(ErrorKind::Limit, "make a grant", cause)
                .remedy("revoke some, or raise max_grants"));
        };
        if book.entries.len() <= id.index() {
            book.entries.resize(id.index() + 1, None);
        }
        book.entries[id.index()] = Some((id, Arc::clone(memory)));
        let origin = [Arc::as_ptr(memory) as u64, rights.contains(Rights::READ).into(), offset, 0];
        self.origins.open(id.index(), id.0, origin);
        self.live.open(id, window);
        Ok(id)
    }

    fn being_revoked<'a>(&'a self, book: &'a Book) -> impl Iterator<Item = Id> + 'a {
        book.entries.iter().flatten().map(|&(id, _)| id).filter(|&id| self.window(id).is_none())
    }

    /// For a caller at a limit: frees the entries, and the memory, of grants that it has let go.
    ///
    /// `wait` says whether a grant became quiet in time. While one has not, nobody waits again.
    pub fn catch_up(&self, mut wait: impl FnMut(Id) -> bool) {
        let book = lock(&self.book);
        let is_stuck = self.is_quiet(book.overdue) == Ok(false);
        let revoking: Vec<_> = self.being_revoked(&book).filter(|_| !is_stuck).collect();
        drop(book);
        if let Some(overdue) = revoking.into_iter().find(|&id| !wait(id)) {
            lock(&self.book).overdue = overdue;
        }
        self.collect();
    }

    /// The window of a live grant.
    #[inline]
    pub fn window(&self, id: Id) -> Option<Window> {
        self.live.get(id)
    }

    /// The memory of a live grant.
    pub fn memory(&self, id: Id) -> Option<Arc<Memory>> {
        let book = lock(&self.book);
        self.window(id)?;
        book.entries.get(id.index())?.as_ref().map(|(_, memory)| Arc::clone(memory))
    }

    /// A grant's memory and its offset there, with no lock, where our own NIC does the peer's writes.
    ///
    /// # Safety
    ///
    /// The grant does not become quiet while the reference is in use.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn memory_in_use(&self, id: Id) -> Option<(&Memory, u64)> {
        let [memory, _, offset, _] = self.origins.get(id.index(), id.0)?;
        // SAFETY: The book holds the memory until the grant is quiet.
        Some((unsafe { &*(memory as *const Memory) }, offset))
    }

    /// Whether only our own NIC reaches a grant's memory, although the peer's has its keys.
    pub fn is_only_written_here(&self, id: Id) -> bool {
        self.origins.get(id.index(), id.0).is_some_and(|[_, is_readable, ..]| is_readable == 0)
    }

    /// Starts a revocation. If that was news, the caller wakes the peer's home worker.
    #[must_use]
    pub fn revoke(&self, id: Id) -> bool {
        let was_live = self.end(id);
        if was_live {
            self.revoked.raise(id.index(), id.0);
            self.revoking.push(id.index());
        }
        was_live
    }

    /// Stops whatever has not yet begun under a grant, and says whether it was live.
    fn end(&self, id: Id) -> bool {
        let was_live = self.live.close(id);
        self.recalls.iter().for_each(|recalls| recalls.recall_grant(id));
        was_live
    }

    /// As [`revoke`](Self::revoke), for a caller that waits until the grant is quiet.
    #[must_use]
    pub fn revoke_urgently(&self, id: Id) -> bool {
        self.urgent.raise(id.index(), id.0);
        self.revoke(id)
    }

    /// For the home worker: whether anybody has waited for this revocation.
    pub fn is_urgent(&self, id: Id) -> bool {
        self.urgent.get(id.index()) >= id.0
    }

    /// A region is to be released as soon as its grants have been retired.
    pub fn expect_release(&self) {
        // Relaxed: only a hint. The control thread also collects on its own tick.
        self.awaited.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn has_revocations(&self) -> bool {
        !self.revoking.is_empty()
    }

    /// For the home worker: the revocations that started since it last asked.
    #[inline]
    pub fn take_revocations(&self, mut each: impl FnMut(Id)) {
        self.revoking.drain(|index| each(Id(self.revoked.get(index))));
    }

    /// For the home worker: no byte of this grant can land any more.
    pub fn retire(&self, id: Id) {
        // In this order, so that whoever sees it quiet can collect it.
        self.retired.push(id.index());
        self.quiet.raise(id.index(), id.0);
    }

    /// For the home worker: whether to tell the control thread of what it has just retired.
    pub fn is_awaited(&self) -> bool {
        // Relaxed: only a hint.
        self.awaited.load(Ordering::Relaxed)
    }

    /// Whether no byte of a grant can land any more. After a leak that is never known.
    pub fn is_quiet(&self, id: Id) -> Result<bool, Fault> {
        match self.quiet.get(id.index()) >= id.0 {
            true if self.has_leaked() => Err(Fault::Leaked),
            is_quiet => Ok(is_quiet),
        }
    }

    /// A device could not be shown to be quiet, so no granted memory is ever let go.
    pub fn leak(&self) {
        // Relaxed: `retire` and `close` publish it.
        self.leaked.store(true, Ordering::Relaxed);
    }

    fn has_leaked(&self) -> bool {
        // Relaxed: see `leak`.
        self.leaked.load(Ordering::Relaxed)
    }

    /// Lets go of the memory of quiet grants, and frees their entries.
    pub fn collect(&self) {
        if self.retired.is_empty() {
            return;
        }
        let mut book = lock(&self.book);
        let mut last_holds = Vec::new();
        self.retired.drain(|index| {
            if let Some((id, memory)) = book.entries[index].take() {
                book.ids.give(id);
                last_holds.extend(self.let_go(memory));
            }
        });
        if !last_holds.is_empty() {
            // Relaxed: only a hint.
            self.awaited.store(false, Ordering::Relaxed);
            book.releasing += 1;
            // Releasing memory may come back to this ledger, so the lock goes first.
            drop(book);
            drop(last_holds);
            lock(&self.book).releasing -= 1;
        }
    }

    /// Whether some thread has collected memory that it has yet to let go of.
    pub fn is_releasing(&self) -> bool {
        lock(&self.book).releasing > 0
    }

    /// Ends every grant, once every link to the peer is quiet for good.
    ///
    /// The caller then wakes the home worker, where revocations may be waiting.
    pub fn close(&self) {
        let mut book = lock(&self.book);
        book.closed = true;
        let mut last_holds = Vec::new();
        for (id, memory) in book.entries.iter_mut().filter_map(Option::take) {
            self.end(id);
            self.quiet.raise(id.index(), id.0);
            last_holds.extend(self.let_go(memory));
        }
        // As in `collect`.
        drop(book);
    }

    /// Whether [`close`](Self::close) has ended every grant.
    pub fn is_closed(&self) -> bool {
        lock(&self.book).closed
    }

    fn let_go(&self, memory: Arc<Memory>) -> Option<Memory> {
        if self.has_leaked() {
            memory.grants.leak();
            std::mem::forget(memory);
            return None;
        }
        Arc::into_inner(memory)
    }
}
