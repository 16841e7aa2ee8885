//! The host copy of every software path: gather, scatter, and placed to placed.
//!
//! It keeps no state, so any thread may run it. Scattered pieces leave a core waiting for one
//! page walk and one line after another, so it asks for pieces ahead of time, and copies two at
//! once where it can.

#![allow(unsafe_code)]

use super::batch::{Batch, Piece, Side};
use crate::sys::copy::{
    LINE_BYTES, copy_if, end_streaming, prefetch, prefetch_to_write, stream_lines,
};

/// How many pieces ahead memory is asked for.
const AHEAD_PIECES: usize = 8;

/// The CPU follows on from a longer piece's first line by itself. One this short would be half over
/// before it did, so more of it is asked for.
const SHORT_BYTES: u64 = 1024;

/// A shorter piece has too few whole lines to be worth streaming.
const STREAMED_BYTES: usize = 2 * LINE_BYTES;

/// Copies every piece of `batch`. With `streaming`, the destination is written past the caches.
/// That is faster for a transfer that would not stay in them, and for filling a shared-memory
/// slot, whose lines are in the reader's cache. It is slower for what this core reads next.
///
/// Where a destination overlaps another, or a source, its bytes are unspecified.
///
/// # Safety
///
/// Every piece is readable on the source's side and writable on the destination's. Another
/// process may be writing the source: each byte copied is then one that it held at some time.
/// The table of an exported source is mapped.
pub(crate) unsafe fn copy_batch(
    batch: Batch<'_>,
    source: Side,
    destination: Side,
    streaming: bool,
) {
    // SAFETY: The caller vouches for the pieces.
    unsafe {
        match batch {
            Batch::Pages(grid, pairs) => {
                copy_pieces(pairs, |&pair| grid.piece(pair), source, destination, streaming);
            }
            Batch::Ranges(pieces) => {
                copy_pieces(pieces, |&piece| piece, source, destination, streaming);
            }
        }
    }
}

/// # Safety
///
/// As for [`copy_batch`].
#[inline(always)]
unsafe fn copy_pieces<T>(
    index: &[T],
    piece: impl Fn(&T) -> Piece,
    source: Side,
    destination: Side,
    streaming: bool,
) {
    let ask_for = |entry: &T| {
        let Piece { source: from, destination: to, len } = piece(entry);
        if let Side::Placed(address) | Side::Exported(address, _) = source {
            ask_for_start(address.wrapping_add(from), len);
        }
        match destination {
            Side::Placed(address) if streaming => ask_for_edges(address.wrapping_add(to), len),
            Side::Placed(address) => ask_for_start(address.wrapping_add(to), len),
            _ => {}
        }
    };
    index.iter().take(AHEAD_PIECES).skip(1).for_each(ask_for);
    let mut packed = 0;
    let mut runs = index.iter().enumerate().map(|(number, entry)| {
        index.get(number + AHEAD_PIECES).inspect(|entry| ask_for(entry));
        let Piece { source: from, destination: to, len } = piece(entry);
        let (from, to) = (source.address(from, packed) as _, destination.address(to, packed) as _);
        packed += len;
        Run { from, to, len: len as usize }
    });
    // SAFETY: The caller vouches for the runs, and streaming ends before this returns.
    unsafe {
        let may_store = source.recall().map(|recall| move || !recall.has_come());
        if !streaming {
            return runs.for_each(|run| run.copy(may_store));
        }
        while let Some(first) = runs.next() {
            let first = first.trim(may_store);
            let second = runs.next().map_or(Run { len: 0, ..first }, |run| run.trim(may_store));
            let both = first.len.min(second.len);
            let pairs = [(first.from, first.to), (second.from, second.to)];
            stream_lines(pairs, both / LINE_BYTES, may_store);
            let rest = if first.len > both { first } else { second }.skip(both);
            if rest.len > 0 {
                stream_lines([(rest.from, rest.to)], rest.len / LINE_BYTES, may_store);
            }
        }
    }
    end_streaming();
}

#[inline(always)]
fn ask_for_start(address: u64, len: u64) {
    let asked = if len <= SHORT_BYTES { len.min(SHORT_BYTES / 2) } else { 1 };
    let before = address % LINE_BYTES as u64;
    for offset in (0..before + asked).step_by(LINE_BYTES) {
        prefetch((address - before).wrapping_add(offset) as *const u8);
    }
}

/// Asks for the lines that a streamed piece fills only in part, as those go through the caches.
#[inline(always)]
fn ask_for_edges(address: u64, len: u64) {
    for edge in [address, address.wrapping_add(len)] {
        if !edge.is_multiple_of(LINE_BYTES as u64) {
            prefetch_to_write(edge as *const u8);
        }
    }
}

/// A piece, as addresses.
#[derive(Clone, Copy)]
struct Run {
    from: *const u8,
    to: *mut u8,
    len: usize,
}

impl Run {
    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self {
            from: self.from.wrapping_add(count),
            to: self.to.wrapping_add(count),
            len: self.len - count,
        }
    }

    /// # Safety
    ///
    /// The run is readable at `from` and writable at `to`.
    #[inline(always)]
    unsafe fn copy(self, may_store: Option<impl Fn() -> bool>) {
        // SAFETY: The caller vouches for it.
        unsafe { copy_if(self.from, self.to, self.len, may_store) };
    }

    /// Copies what is not to be streamed, and returns the whole destination lines that are.
    ///
    /// # Safety
    ///
    /// As for `copy`.
    #[inline(always)]
    unsafe fn trim(self, may_store: Option<impl Fn() -> bool + Copy>) -> Self {
        let head = match self.len < STREAMED_BYTES {
            true => self.len,
            false => self.to.addr().wrapping_neg() % LINE_BYTES,
        };
        let lines = Self { len: (self.len - head) / LINE_BYTES * LINE_BYTES, ..self.skip(head) };
        if lines.len < self.len {
            // SAFETY: Both are parts of this run.
            unsafe {
                Self { len: head, ..self }.copy(may_store);
                self.skip(head + lines.len).copy(may_store);
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::super::batch::Grid;
    use super::*;

    /// Compares every layout, streamed or not, with a copy of slices.
    fn check(batch: Batch<'_>, random: &mut fastrand::Rng) {
        let reach = batch.pieces().map(|piece| piece.source.max(piece.destination) + piece.len);
        let mut source = vec![0; reach.max().unwrap().max(batch.bytes()) as usize + 200];
        random.fill(&mut source);
        let (_, recalls) = crate::memory::recall::tests::table();
        for case in 0..16 {
            let (packed_source, packed_destination) = (case & 1 != 0, case & 2 != 0);
            let mut got = vec![0xa5; source.len()];
            let aligned = got.as_ptr().align_offset(LINE_BYTES);
            let (from, to) =
                (random.usize(..64), if random.bool() { aligned } else { random.usize(..64) });
            let (mut expected, mut packed) = (got.clone(), 0);
            for piece in batch.pieces() {
                let len = piece.len as usize;
                let from = from + if packed_source { packed } else { piece.source as usize };
                let to = to + if packed_destination { packed } else { piece.destination as usize };
                expected[to..][..len].copy_from_slice(&source[from..][..len]);
                packed += len;
            }
            let side = |packed, address| {
                if packed { Side::Packed(address) } else { Side::Placed(address) }
            };
            let from = match side(packed_source, source[from..].as_ptr() as u64) {
                Side::Placed(address) if case & 8 != 0 => {
                    Side::Exported(address, recalls.of_stripe(1, 0))
                }
                own => own,
            };
            let to = side(packed_destination, got[to..].as_mut_ptr() as u64);
            // SAFETY: The copy of slices has checked the same bounds.
            unsafe { copy_batch(batch, from, to, case & 4 != 0) };
            assert!(got == expected, "case {case} of {batch:?}");
        }
    }

    #[test]
    fn pages_and_ranges_land_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, 63, 64, 127, 128, 129, 256, 1000, 4096, 5001] {
            for count in [1, 2, 3, 8, 9, 21] {
                let mut pairs: Vec<_> = (0..count).map(|page| [random.u32(..30), page]).collect();
                random.shuffle(&mut pairs);
                let (source_stride, destination_stride) = (len + 3, len + 64);
                let grid =
                    Grid { source: 5, destination: 64, source_stride, destination_stride, len };
                check(Batch::Pages(grid, &pairs), &mut random);

                let shorten = |piece| Piece { len: random.u64(1..=len), ..piece };
                let pieces: Vec<_> = Batch::Pages(grid, &pairs).pieces().map(shorten).collect();
                check(Batch::Ranges(&pieces), &mut random);
            }
        }
    }
}
