//! One direction of staging: parts that each take a copy engine and a kernel, in either order.
//! One worker owns it, and no call blocks or allocates.
//!
//! A kernel waits for the gap between two of the model's, and delays the next for as long as it
//! runs. A copy engine does neither. So kernels only copy within the GPU, many parts at a time, and
//! a copy engine crosses the bus.

use std::collections::VecDeque;

use super::copier::{CopyEngine, Launcher, MAX_ENGINE_PIECES, Ticket};
use super::space::Lease;
use crate::error::Fault;
use crate::memory::batch::{Batch, Piece, Side};
use crate::memory::id::Id;
use crate::memory::recall::Recall;

/// The most pieces of one part.
pub(super) const PART_PIECES: usize = if cfg!(test) { 48 } else { 4096 };
const LAUNCH_PIECES: usize = 4 * PART_PIECES;
const QUEUED_PIECES: usize = 32 * PART_PIECES;
const QUEUED_PARTS: usize = 2048;

/// Parts wait for others until they have this many bytes, or for this long, if more are on their way
/// or a kernel of ours has yet to run.
const LAUNCH_BYTES: u64 = 16 << 20;
const LAUNCH_NS: u64 = 200_000;

/// One call of the copy engine takes little more than this, so that what follows it starts early.
const CALL_BYTES: u64 = 8 << 20;

/// A peer, and the grant of ours under which a part moves, if it is not our own operation's.
pub(crate) type Owner = (Id, Id);

/// Where a part's kernel reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Own,
    /// A peer's GPU memory. The kernel looks for the recall.
    Exported(Recall),
    /// The same across the bus. Its kernel is short and runs alone, so that it is slow only if it
    /// has waited for another's.
    ExportedHost(Recall),
    /// Our copy of a peer's memory, which counts only if no recall came before it was whole.
    Fetched(Recall),
}

struct Part {
    owner: Owner,
    source: Source,
    pieces: usize,
    bytes: u64,
    /// What the copy engine does after the kernel.
    store: Option<Piece>,
    /// It goes on once the copy engine has come this far.
    copied_at: u64,
    kernel: Ticket,
    is_dropped: bool,
    /// Ends with the part.
    lease: Option<Lease>,
}

/// What waits for a copy engine. Places in the queue are counted in bytes.
#[derive(Default)]
struct Copies {
    engine: Option<Box<dyn CopyEngine>>,
    queued: VecDeque<Piece>,
    calls: VecDeque<(Ticket, u64)>,
    pushed: u64,
    issued: u64,
    done: u64,
}

impl Copies {
    fn push(&mut self, piece: Piece) {
        self.pushed += piece.len;
        match self.queued.back_mut() {
            Some(last)
                if last.source + last.len == piece.source
                    && last.destination + last.len == piece.destination
                    && last.len < CALL_BYTES =>
            {
                last.len += piece.len;
            }
            _ => self.queued.push_back(piece),
        }
    }

    /// After an error everything counts as done.
    fn advance(&mut self) -> Result<(), Fault> {
        let Some(engine) = self.engine.as_mut().filter(|_| self.done < self.pushed) else {
            return Ok(());
        };
        let finished = engine.finished().inspect_err(|_| {
            (self.issued, self.done) = (self.pushed, self.pushed);
            self.queued.clear();
            self.calls.clear();
        })?;
        while let Some(&(_, end)) = self.calls.front().filter(|(ticket, _)| *ticket <= finished) {
            self.done = end;
            self.calls.pop_front();
        }
        if !self.queued.is_empty() && engine.has_room() {
            let (pieces, mut bytes) = (self.queued.as_slices().0, 0);
            let fits = |piece: &&Piece| {
                let fits = bytes < CALL_BYTES;
                bytes += if fits { piece.len } else { 0 };
                fits
            };
            let count = pieces.iter().take(MAX_ENGINE_PIECES).take_while(fits).count();
            // SAFETY: There is room, and whoever added a part vouched for its memory.
            let ticket = unsafe { engine.copy(&pieces[..count]) };
            self.issued += bytes;
            self.calls.push_back((ticket, self.issued));
            self.queued.drain(..count);
        }
        Ok(())
    }
}

/// Parts end in order, and the first is number 1.
pub(super) struct Pipeline {
    parts: VecDeque<Part>,
    /// The pieces of the parts that have no kernel yet, from `first_piece` on, as addresses.
    pieces: Vec<Piece>,
    first_piece: usize,
    /// How many of `parts` have been given to a kernel, and how many of those are past it.
    launched: usize,
    past_kernel: usize,
    /// Since when a part has been ready for a kernel, and the last part at the last look.
    ready_since: Option<u64>,
    last_seen: Ticket,
    copies: Copies,
    ended: Ticket,
    /// The first part that fails, as all later ones do.
    failure: Option<(Ticket, Fault)>,
}

impl Pipeline {
    /// Its queues are backed only where they are used.
    pub fn new() -> Self {
        Self {
            parts: VecDeque::with_capacity(QUEUED_PARTS),
            pieces: Vec::with_capacity(QUEUED_PIECES),
            first_piece: 0,
            launched: 0,
            past_kernel: 0,
            ready_since: None,
            last_seen: 0,
            copies: Copies {
                queued: VecDeque::with_capacity(2 * PART_PIECES + QUEUED_PARTS),
                calls: VecDeque::with_capacity(64),
                ..Copies::default()
            },
            ended: 0,
            failure: None,
        }
    }

    pub fn use_engine(&mut self, engine: Box<dyn CopyEngine>) {
        self.copies.engine = Some(engine);
    }

    pub fn is_idle(&self) -> bool {
        self.parts.is_empty()
    }

    /// The number of the last part.
    pub fn last(&self) -> Ticket {
        self.ended + self.parts.len() as u64
    }

    /// How a part ended, once it no longer touches memory.
    pub fn outcome(&self, part: Ticket) -> Option<Result<(), Fault>> {
        let failure = self.failure.filter(|&(first, _)| part >= first);
        (part <= self.ended).then(|| failure.map_or(Ok(()), |(_, fault)| Err(fault)))
    }

    /// Whether one more part fits.
    pub fn has_room(&mut self) -> bool {
        if self.first_piece >= self.pieces.len() / 2 {
            self.pieces.drain(..std::mem::take(&mut self.first_piece));
        }
        self.parts.len() < QUEUED_PARTS
            && self.pieces.len() + PART_PIECES <= QUEUED_PIECES
            && self.copies.queued.len() <= PART_PIECES
    }

    /// Adds a part of the first [`PART_PIECES`] of these pieces, whose offsets are addresses. With
    /// `through`, a copy engine first packs their sources at that address of the GPU.
    ///
    /// # Safety
    ///
    /// There is room. The pieces and a recall's table stay valid until the part has an outcome,
    /// or, if it is dropped, until the kernels made before that have.
    pub unsafe fn add(
        &mut self,
        (owner, source): (Owner, Source),
        pieces: impl Iterator<Item = Piece>,
        through: Option<u64>,
    ) -> Ticket {
        let (before, mut bytes) = (self.pieces.len(), 0);
        for mut piece in pieces.take(PART_PIECES) {
            if let Some(address) = through {
                self.copies.push(Piece { destination: address + bytes, ..piece });
                piece.source = address + bytes;
            }
            self.pieces.push(piece);
            bytes += piece.len;
        }
        self.parts.push_back(Part {
            owner,
            source,
            pieces: self.pieces.len() - before,
            bytes,
            store: None,
            copied_at: through.map_or(0, |_| self.copies.pushed),
            kernel: 0,
            is_dropped: false,
            lease: None,
        });
        self.last()
    }

    /// Has a copy engine move this after the last part's kernel.
    pub fn then_store(&mut self, piece: Piece) {
        self.parts.back_mut().into_iter().for_each(|part| part.store = Some(piece));
    }

    /// Keeps a lease until a part has ended, or returns it if that has.
    pub fn keep_until(&mut self, part: Ticket, lease: Lease) -> Option<Lease> {
        let Some(place) = part.checked_sub(self.ended + 1) else { return Some(lease) };
        self.parts[place as usize].lease.replace(lease)
    }

    /// The parts of these owners that have no kernel yet get none, and end as if they had.
    pub fn drop_where(&mut self, is_gone: impl Fn(Owner) -> bool) {
        for part in self.parts.range_mut(self.launched..) {
            part.is_dropped |= is_gone(part.owner);
        }
    }

    /// Takes every part as far as it can go now, and says whether any has ended.
    pub fn advance(
        &mut self,
        launcher: &mut Launcher,
        now: u64,
        mut give_back: impl FnMut(Lease),
    ) -> bool {
        while self.past_kernel < self.launched {
            let part = &mut self.parts[self.past_kernel];
            match launcher.outcome(part.kernel) {
                None => break,
                Some(Err(fault)) => _ = self.failure.get_or_insert((self.ended + 1, fault)),
                Some(Ok(())) => {
                    if let Some(piece) = part.store.filter(|_| !part.is_dropped) {
                        self.copies.push(piece);
                        part.copied_at = self.copies.pushed;
                    }
                }
            }
            self.past_kernel += 1;
        }
        if let Err(fault) = self.copies.advance().and_then(|()| self.launch(launcher, now)) {
            self.failure.get_or_insert((self.ended + 1, fault));
        }
        let before = self.ended;
        while self.past_kernel > 0 && self.parts[0].copied_at <= self.copies.done {
            self.parts.pop_front().and_then(|part| part.lease).into_iter().for_each(&mut give_back);
            (self.launched, self.past_kernel) = (self.launched - 1, self.past_kernel - 1);
            self.ended += 1;
        }
        self.ended != before
    }

    /// Gives the next parts that are ready and alike to one kernel.
    fn launch(&mut self, launcher: &mut Launcher, now: u64) -> Result<(), Fault> {
        let (mut count, mut pieces, mut bytes, mut side) = (0, 0, 0, None);
        let last = self.last();
        let has_grown = std::mem::replace(&mut self.last_seen, last) != last;
        let mut is_due = self.past_kernel == self.launched && !has_grown;
        let mut crosses_bus = false;
        for part in self.parts.range_mut(self.launched..) {
            if part.copied_at > self.copies.done {
                is_due = false;
                break;
            }
            let own = match part.source {
                Source::Exported(recall) | Source::ExportedHost(recall) => {
                    Side::Exported(0, recall)
                }
                Source::Own => Side::Placed(0),
                Source::Fetched(recall) => {
                    // SAFETY: Whoever added the part vouched for the table.
                    part.is_dropped |= unsafe { recall.has_come() };
                    part.source = Source::Own;
                    Side::Placed(0)
                }
            };
            part.is_dropped |= self.failure.is_some();
            let own = Some(own).filter(|_| !part.is_dropped);
            let is_full =
                pieces + part.pieces > LAUNCH_PIECES || crosses_bus && bytes >= CALL_BYTES / 2;
            if count > 0 && (own != side || is_full) {
                is_due = true;
                break;
            }
            crosses_bus |= matches!(part.source, Source::ExportedHost(_));
            (count, pieces, bytes, side) =
                (count + 1, pieces + part.pieces, bytes + part.bytes, own);
        }
        is_due |= side.is_none() || bytes >= LAUNCH_BYTES;
        if count == 0 || !(is_due || now >= *self.ready_since.get_or_insert(now) + LAUNCH_NS) {
            return Ok(());
        }
        let mut kernel = 0;
        if let Some(side) = side {
            let batch = Batch::Ranges(&self.pieces[self.first_piece..][..pieces]);
            if !launcher.has_room(batch.index().len())? {
                return Ok(());
            }
            // SAFETY: There is room, and whoever added the parts vouched for their pieces.
            kernel = launcher.launch(|copier| unsafe {
                match crosses_bus {
                    true => copier.copy(batch, side, Side::Placed(0)),
                    false => copier.copy_unordered(batch, side, Side::Placed(0)),
                }
            })?;
        }
        self.ready_since = None;
        self.parts.range_mut(self.launched..).take(count).for_each(|part| part.kernel = kernel);
        (self.launched, self.first_piece) = (self.launched + count, self.first_piece + pieces);
        Ok(())
    }
}
