//! Turning pieces into reads and writes. This is the loop that runs once for every page.

use std::mem;

use super::send_queue::Entry;
use crate::memory::batch::{Grid, Piece};
use crate::sys::verbs::work::{Opcode, Segment, SendFlags};
use crate::transport::Keyed;

/// A completion is asked for after every so many bytes, and ahead of a piece that is longer, so
/// that an operation does not learn of its success only when a long one behind it has ended.
pub(super) const SIGNAL_BYTES: u64 = 256 << 10;

/// The pieces of a batch that are still to post, as the NIC addresses them: the source is the
/// local address and the destination the remote one, whichever way the bytes go.
///
/// The remote address comes from the peer, so sums wrap. Its NIC refuses one that has.
pub(super) trait Pieces: Copy {
    fn left(&self) -> usize;

    fn skip(&mut self, count: usize);

    /// Takes the next piece, with the neighbours behind it up to `merge_bytes`.
    fn take(&mut self, merge_bytes: u64) -> Option<Piece>;

    /// Up to `most` leading pieces and about [`SIGNAL_BYTES`], if they are pages and so few are
    /// neighbours that merging would cost more than it saves. It takes none of them.
    fn scattered(&self, _most: usize) -> Option<impl Iterator<Item = Piece> + Clone> {
        None::<std::iter::Empty<Piece>>
    }

    /// A shortcut: fills leading entries with pieces that have no neighbour, until about `bytes`
    /// are taken. It may stop early, and says how many pieces and bytes it took.
    fn scatter(&mut self, _: &mut [Entry], _: &Template, _bytes: u64) -> (usize, u64) {
        (0, 0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Pages<'a, const IS_READ: bool> {
    grid: Grid,
    pairs: &'a [[u32; 2]],
}

impl<'a, const IS_READ: bool> Pages<'a, IS_READ> {
    pub fn new(mut grid: Grid, pairs: &'a [[u32; 2]], all: &Template) -> Self {
        if IS_READ {
            mem::swap(&mut grid.source, &mut grid.destination);
            mem::swap(&mut grid.source_stride, &mut grid.destination_stride);
        }
        grid.source = grid.source.wrapping_add(all.local.address);
        grid.destination = grid.destination.wrapping_add(all.remote.address);
        Self { grid, pairs }
    }

    #[inline(always)]
    fn piece(grid: &Grid, pair: &[u32; 2]) -> Piece {
        let [local, remote] = [IS_READ, !IS_READ].map(|side| u64::from(pair[usize::from(side)]));
        Piece {
            source: grid.source.wrapping_add(local * grid.source_stride),
            destination: grid.destination.wrapping_add(remote * grid.destination_stride),
            len: grid.len,
        }
    }

    /// Whether consecutive pages touch, on both sides.
    fn is_dense(&self) -> bool {
        [self.grid.source_stride, self.grid.destination_stride] == [self.grid.len; 2]
    }
}

impl<const IS_READ: bool> Pieces for Pages<'_, IS_READ> {
    fn left(&self) -> usize {
        self.pairs.len()
    }

    fn skip(&mut self, count: usize) {
        self.pairs = &self.pairs[count..];
    }

    #[inline(always)]
    fn take(&mut self, merge_bytes: u64) -> Option<Piece> {
        let mut last = self.pairs.split_off_first()?;
        let mut run = Self::piece(&self.grid, last);
        while let Some(next) = self.pairs.first()
            && next.map(u64::from) == last.map(|page| u64::from(page) + 1)
            && self.is_dense()
            && run.len + self.grid.len <= merge_bytes
        {
            (last, self.pairs) = (next, &self.pairs[1..]);
            run.len += self.grid.len;
        }
        Some(run)
    }

    #[inline]
    fn scattered(&self, most: usize) -> Option<impl Iterator<Item = Piece> + Clone> {
        let grid = self.grid;
        let pairs = &self.pairs[..self.pairs.len().min(most).min((SIGNAL_BYTES / grid.len) as _)];
        let follows = |(a, b): (&[u32; 2], &[u32; 2])| {
            u32::from((a[0].wrapping_add(1) == b[0]) & (a[1].wrapping_add(1) == b[1]))
        };
        let neighbours: u32 = pairs.iter().zip(pairs.get(1..)?).map(follows).sum();
        let is_scattered =
            !self.is_dense() || (pairs.len() > 1 && neighbours as usize <= pairs.len() / 8);
        is_scattered.then(|| pairs.iter().map(move |pair| Self::piece(&grid, pair)))
    }

    /// A function of its own, so that the loop has the registers to itself.
    #[inline(never)]
    fn scatter(&mut self, entries: &mut [Entry], all: &Template, bytes: u64) -> (usize, u64) {
        let (grid, all, pairs) = (self.grid, *all, self.pairs);
        // Both page numbers in one word. A false match only leaves the shortcut.
        let word = |pair: &[u32; 2]| u64::from(pair[0]) | u64::from(pair[1]) << 32;
        let step = if self.is_dense() { word(&[1, 1]) } else { 0 };
        let most = entries.len().min(pairs.len().saturating_sub(1)).min((bytes / grid.len) as _);
        let mut count = 0;
        while count < most && word(&pairs[count + 1]) != word(&pairs[count]).wrapping_add(step) {
            all.write(&mut entries[count], Self::piece(&grid, &pairs[count]));
            count += 1;
        }
        self.pairs = &pairs[count..];
        (count, count as u64 * grid.len)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Ranges<'a, const IS_READ: bool> {
    pub pieces: &'a [Piece],
    pub all: &'a Template,
}

impl<const IS_READ: bool> Pieces for Ranges<'_, IS_READ> {
    fn left(&self) -> usize {
        self.pieces.len()
    }

    fn skip(&mut self, count: usize) {
        self.pieces = &self.pieces[count..];
    }

    #[inline(always)]
    fn take(&mut self, merge_bytes: u64) -> Option<Piece> {
        let Piece { source, destination, mut len } = *self.pieces.split_off_first()?;
        while let Some(next) = self.pieces.first()
            && next.destination == destination + len
            && next.source == source + len
            && len + next.len <= merge_bytes
        {
            len += next.len;
            self.pieces = &self.pieces[1..];
        }
        let (local, remote) = if IS_READ { (destination, source) } else { (source, destination) };
        Some(Piece {
            source: self.all.local.address.wrapping_add(local),
            destination: self.all.remote.address.wrapping_add(remote),
            len,
        })
    }
}

/// What all requests of one batch have in common.
#[derive(Clone, Copy)]
pub(super) struct Template {
    pub opcode: Opcode,
    pub local: Keyed,
    pub remote: Keyed,
    /// A request no longer than this goes inline.
    pub inline_bytes: u64,
    pub merge_bytes: u64,
}

impl Template {
    #[inline(always)]
    fn write(&self, Entry { request, segment }: &mut Entry, piece: Piece) {
        *segment = Segment { address: piece.source, len: piece.len as u32, key: self.local.key };
        request.segment_count = 1;
        request.opcode = self.opcode;
        request.flags = SendFlags::empty();
        request.flags.set(SendFlags::INLINE, piece.len <= self.inline_bytes);
        request.remote_address = piece.destination;
        request.remote_key = self.remote.key;
    }

    /// Writes a request to each entry while pieces last, and says how many. It stops early once
    /// `bytes`, which it adds to, has reached [`SIGNAL_BYTES`].
    #[inline]
    pub fn fill(&self, entries: &mut [Entry], pieces: &mut impl Pieces, bytes: &mut u64) -> usize {
        let (mut count, mut total) = (0, *bytes);
        while count < entries.len() && total < SIGNAL_BYTES {
            let taken = pieces.scatter(&mut entries[count..], self, SIGNAL_BYTES - total);
            (count, total) = (count + taken.0, total + taken.1);
            let Some(entry) = entries.get_mut(count).filter(|_| total < SIGNAL_BYTES) else {
                break;
            };
            let Some(run) = pieces.take(self.merge_bytes) else { break };
            assert!(run.len <= u32::MAX.into(), "a length is never cut short");
            self.write(entry, run);
            (count, total) = (count + 1, total + run.len);
        }
        *bytes = total;
        count
    }
}
