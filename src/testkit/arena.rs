//! Memory that notices every access that should not happen. One test's thread owns it.
//!
//! An arena is cut into *lots* with guard bytes between them. A lot is open while someone may touch
//! it, and is poisoned when it closes. NICs and kernels report each access. What a CPU does shows
//! afterwards: a write spoils guard or poison, and a read carries them to its destination.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use crate::error::Fault;
use crate::gpu::copier::{Copier, Stage, Ticket};
use crate::gpu::fake::{FakeCopier, layered};
use crate::memory::Place;
use crate::memory::batch::{Batch, Grid, Side};
use crate::memory::recall::Recall;
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};
use crate::sync::lock;

/// Between lots, and in a destination before anything has landed.
pub(super) const GUARD: u8 = 0xee;

/// In a lot that has closed.
pub(super) const POISON: u8 = 0xdd;

/// Only what is used gets backed.
pub(super) const ARENA_BYTES: usize = 16 << 20;

/// A range of an arena.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lot {
    number: usize,
    pub start: u64,
    pub len: u64,
}

impl Lot {
    pub fn range(self) -> Range<u64> {
        self.start..self.start + self.len
    }
}

struct Deed {
    range: Range<u64>,
    side: usize,
    place: Place,
    is_open: bool,
}

#[derive(Default)]
struct Book {
    /// In the order of their addresses.
    deeds: Vec<Deed>,
    used_bytes: u64,
    leased_stages: usize,
    running_kernels: usize,
    is_touched: bool,
    offence: Option<String>,
}

/// Who touches memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Toucher {
    Nic,
    /// A kernel of this side.
    Kernel(usize),
}

pub(super) struct Arena {
    words: NonNull<[MaybeUninit<u64>]>,
    book: Mutex<Book>,
}

// SAFETY: The words are reached only by pointer, and only by the one thread of a test.
unsafe impl Send for Arena {}
// SAFETY: As for `Send`.
unsafe impl Sync for Arena {}

impl Arena {
    pub fn new() -> Arc<Self> {
        let words = NonNull::from(Box::leak(Box::new_uninit_slice(ARENA_BYTES / 8)));
        Arc::new(Self { words, book: Mutex::default() })
    }

    pub fn address(&self) -> u64 {
        self.words.as_ptr().cast::<u8>() as u64
    }

    pub fn used_bytes(&self) -> usize {
        lock(&self.book).used_bytes as usize
    }

    /// An open lot full of guard bytes, so far past a multiple of 8.
    pub fn lot(&self, side: usize, place: Place, skew: u64, len: u64) -> Lot {
        let mut book = lock(&self.book);
        let (from, start) = (book.used_bytes, book.used_bytes + 8 + skew);
        book.used_bytes = (start + len + 8).next_multiple_of(8);
        self.edit(from..book.used_bytes, |bytes| bytes.fill(MaybeUninit::new(GUARD)));
        book.deeds.push(Deed { range: start..start + len, side, place, is_open: true });
        Lot { number: book.deeds.len() - 1, start, len }
    }

    fn edit(&self, range: Range<u64>, edit: impl FnOnce(&mut [MaybeUninit<u8>])) {
        assert!(range.end <= ARENA_BYTES as u64);
        let (start, len) = (self.address() + range.start, range.end - range.start);
        // SAFETY: The range is inside, and nothing else runs during the call.
        edit(unsafe { std::slice::from_raw_parts_mut(start as *mut _, len as usize) });
    }

    pub fn fill(&self, lot: Lot, bytes: &[u8]) {
        assert_eq!(lot.len, bytes.len() as u64);
        // SAFETY: The lot is inside, and as long as the bytes.
        unsafe { ((self.address() + lot.start) as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn look<R>(&self, lot: Lot, look: impl FnOnce(&[u8]) -> R) -> R {
        let start = (self.address() + lot.start) as *const u8;
        // SAFETY: `lot` initialised it, and nothing else runs during the call.
        look(unsafe { std::slice::from_raw_parts(start, lot.len as usize) })
    }

    pub fn is_open(&self, lot: Lot) -> bool {
        lock(&self.book).deeds[lot.number].is_open
    }

    /// From now on its owner uses the lot for something else.
    pub fn close(&self, lot: Lot) {
        if std::mem::take(&mut lock(&self.book).deeds[lot.number].is_open) {
            self.edit(lot.range(), |bytes| bytes.fill(MaybeUninit::new(POISON)));
        }
    }

    /// Notes an access to these addresses, which need not be in the arena.
    pub fn touch(&self, toucher: Toucher, addresses: Range<u64>, is_write: bool) {
        let start = addresses.start.wrapping_sub(self.address());
        if start >= ARENA_BYTES as u64 || addresses.is_empty() {
            return;
        }
        let (end, mut book) = (addresses.end - self.address(), lock(&self.book));
        book.is_touched |= toucher == Toucher::Nic;
        let number = book.deeds.partition_point(|deed| deed.range.end <= start);
        let deed = book.deeds.get(number);
        let deed = deed.filter(|deed| deed.range.start <= start && end <= deed.range.end);
        let is_allowed = deed.is_some_and(|deed| match toucher {
            Toucher::Nic => deed.is_open,
            Toucher::Kernel(side) if side == deed.side => deed.is_open && deed.place != Place::Host,
            // An importer may read for as long as it has the mapping.
            Toucher::Kernel(_) => !is_write,
        });
        if !is_allowed {
            let verb = if is_write { "wrote" } else { "read" };
            let what = if deed.is_some() { "a lot that it may not touch" } else { "outside a lot" };
            book.offence.get_or_insert(format!("{toucher:?} {verb} {start}..{end}, {what}"));
        }
    }

    /// Panics if a NIC or a kernel has touched what it should not. Says whether a NIC has touched
    /// anything since the last call.
    pub fn check_touches(&self) -> bool {
        let mut book = lock(&self.book);
        assert_eq!(book.offence, None);
        std::mem::take(&mut book.is_touched)
    }

    /// Panics if anything has written outside the open lots.
    pub fn check_canaries(&self) {
        self.check_touches();
        let book = lock(&self.book);
        let check = |range: Range<u64>, canary| {
            let lot = Lot { number: 0, start: range.start, len: range.end - range.start };
            assert!(self.look(lot, |bytes| is_all(bytes, canary)), "{range:?} was written late");
        };
        let mut end = 0;
        for deed in &book.deeds {
            check(end..deed.range.start, GUARD);
            if !deed.is_open {
                check(deed.range.clone(), POISON);
            }
            end = deed.range.end;
        }
        check(end..book.used_bytes, GUARD);
    }

    /// Of all copiers that this arena watches.
    pub fn running_kernels(&self) -> usize {
        lock(&self.book).running_kernels
    }

    /// Of all copiers that this arena watches.
    pub fn leased_stages(&self) -> usize {
        lock(&self.book).leased_stages
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: It came from a box, and every region in it holds the arena.
        drop(unsafe { Box::from_raw(self.words.as_ptr()) });
    }
}

/// It compares slices, which is quick even in a build that is not optimised.
pub(super) fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.first().is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
}

/// A fake copier that tells an arena what each launch touches, as it finishes.
pub(super) struct Watched {
    copier: FakeCopier,
    arena: Arc<Arena>,
    side: usize,
    /// The source, the destination and the length of each piece.
    pending: VecDeque<(Ticket, Vec<[u64; 3]>)>,
}

impl Watched {
    pub fn new(copier: FakeCopier, arena: &Arc<Arena>, side: usize) -> Box<Self> {
        Box::new(Self { copier, arena: Arc::clone(arena), side, pending: VecDeque::new() })
    }

    fn launched(&mut self, ticket: Ticket, pieces: Vec<[u64; 3]>) -> Ticket {
        lock(&self.arena.book).running_kernels += 1;
        self.pending.push_back((ticket, pieces));
        ticket
    }
}

impl Copier for Watched {
    fn stage(&mut self) -> Option<Stage> {
        self.copier.stage().inspect(|_| lock(&self.arena.book).leased_stages += 1)
    }

    fn unstage(&mut self, stage: Stage) {
        lock(&self.arena.book).leased_stages -= 1;
        self.copier.unstage(stage);
    }

    fn has_room(&mut self, index_bytes: usize) -> bool {
        self.copier.has_room(index_bytes)
    }

    fn next_table(&mut self, index_bytes: usize) -> Span {
        self.copier.next_table(index_bytes)
    }

    unsafe fn copy(&mut self, batch: Batch<'_>, from: Side, to: Side) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise.
        let ticket = unsafe { self.copier.copy(batch, from, to) }?;
        let pieces = batch
            .pieces()
            .map(|p| [from.address(p.source, 0), to.address(p.destination, 0), p.len]);
        Ok(self.launched(ticket, pieces.collect()))
    }

    unsafe fn copy_layers(
        &mut self,
        pages: (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        recall: Option<Recall>,
    ) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise.
        let ticket = unsafe { self.copier.copy_layers(pages, layers, recall) }?;
        let pieces = layered(pages, layers).into_iter().map(|p| [p.source, p.destination, p.len]);
        Ok(self.launched(ticket, pieces.collect()))
    }

    unsafe fn reduce(
        &mut self,
        how: (Reduce, Element),
        from: u64,
        to: u64,
        len: u64,
    ) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise.
        let ticket = unsafe { self.copier.reduce(how, from, to, len) }?;
        Ok(self.launched(ticket, vec![[from, to, len]]))
    }

    fn finished(&mut self) -> Result<Ticket, Fault> {
        let finished = self.copier.finished().inspect_err(|_| {
            lock(&self.arena.book).running_kernels -= self.pending.drain(..).count();
        })?;
        let done = self.pending.iter().take_while(|(ticket, _)| *ticket <= finished).count();
        lock(&self.arena.book).running_kernels -= done;
        for [from, to, len] in self.pending.drain(..done).flat_map(|(_, pieces)| pieces) {
            self.arena.touch(Toucher::Kernel(self.side), from..from + len, false);
            self.arena.touch(Toucher::Kernel(self.side), to..to + len, true);
        }
        Ok(finished)
    }

    fn flush_nic_writes(&mut self) -> Result<(), Fault> {
        self.copier.flush_nic_writes()
    }
}
