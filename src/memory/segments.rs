//! Regions of several segments: where an offset lies, and a batch cut at the segments' edges.
//!
//! A table never changes, so any thread may read it. Nothing here allocates once it is made.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::batch::{Batch, Piece};
use super::{Place, Spot};

/// No region has more segments.
pub(crate) const MAX_SEGMENTS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Segment {
    /// In the region. A segment ends where the next one starts.
    offset: u64,
    address: u64,
}

/// Ranges of memory, laid end to end.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Segments {
    /// With one more entry, for the end of the last.
    list: Box<[Segment]>,
    /// The bits that are set in any segment's offset or address.
    bits: u64,
}

impl Segments {
    /// From addresses and lengths, unless there are none or too many, one is empty, or one or their
    /// sum overflows. They may come from a peer.
    pub fn new(ranges: &[(u64, u64)]) -> Option<Self> {
        if !(1..=MAX_SEGMENTS).contains(&ranges.len()) {
            return None;
        }
        let (mut list, mut offset, mut bits) = (Vec::with_capacity(ranges.len() + 1), 0u64, 0);
        for &(address, len) in ranges {
            address.checked_add(len).filter(|_| len > 0)?;
            list.push(Segment { offset, address });
            bits |= offset | address;
            offset = offset.checked_add(len)?;
        }
        list.push(Segment { offset, address: 0 });
        Some(Self { list: list.into(), bits })
    }

    /// The sum of their lengths.
    pub fn bytes(&self) -> u64 {
        self.list[self.list.len() - 1].offset
    }

    /// The address and the length of each.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.list.windows(2).map(|two| (two[0].address, two[1].offset - two[0].offset))
    }
}

/// A region's bytes from some offset on, wherever they lie. Offsets count from there.
///
/// Whoever uses it has checked its offsets against the region's length. One that is outside panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View<'a> {
    /// An address, or with segments an offset among them.
    start: u64,
    pub place: Place,
    /// No reference, because a window is also read by threads for which its table may have gone.
    segments: Option<NonNull<Segments>>,
    lifetime: PhantomData<&'a Segments>,
}

// SAFETY: It stands for a shared reference to plain data.
unsafe impl Send for View<'_> {}
// SAFETY: As for `Send`.
unsafe impl Sync for View<'_> {}

/// The part of a view that one segment holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Within {
    /// The segment's number in its region.
    pub segment: usize,
    /// An offset's address is this plus the offset, and the sum may wrap.
    pub base: u64,
    start: u64,
    end: u64,
}

impl Within {
    #[inline(always)]
    fn holds(&self, offset: u64, len: u64) -> bool {
        self.start <= offset && offset + len <= self.end
    }
}

impl From<Spot> for View<'_> {
    #[inline(always)]
    fn from(Spot { address, place }: Spot) -> Self {
        Self::at(address, place)
    }
}

impl<'a> View<'a> {
    /// Memory that lies together.
    #[inline(always)]
    pub const fn at(address: u64, place: Place) -> Self {
        Self { start: address, place, segments: None, lifetime: PhantomData }
    }

    /// All of the segments.
    #[inline(always)]
    pub fn of(segments: &'a Segments, place: Place) -> Self {
        Self { segments: Some(segments.into()), ..Self::at(0, place) }
    }

    /// As two words, for a table of windows.
    pub(super) fn to_words(self) -> [u64; 2] {
        [self.start, self.segments.map_or(0, |segments| segments.as_ptr() as u64)]
    }

    /// # Safety
    ///
    /// The words came from a view with this lifetime.
    #[inline(always)]
    pub(super) unsafe fn from_words([start, segments]: [u64; 2], place: Place) -> Self {
        Self { segments: NonNull::new(segments as *mut _), ..Self::at(start, place) }
    }

    #[inline(always)]
    fn segments(self) -> Option<&'a Segments> {
        // SAFETY: It came from a reference with this lifetime, or from a window that is in use.
        self.segments.map(|segments| unsafe { segments.as_ref() })
    }

    #[inline(always)]
    pub fn skip(self, bytes: u64) -> Self {
        // A peer's address may be anything. Its NIC refuses a wrong one.
        Self { start: self.start.wrapping_add(bytes), ..self }
    }

    /// The address of the first byte, if the region is one segment.
    #[inline(always)]
    pub fn address(self) -> Option<u64> {
        self.segments.is_none().then_some(self.start)
    }

    #[inline(always)]
    fn within(self, offset: u64) -> Within {
        let Some(Segments { list, .. }) = self.segments() else {
            return Within { segment: 0, base: self.start, start: 0, end: u64::MAX };
        };
        let next = list.partition_point(|segment| segment.offset <= self.start + offset);
        let Segment { offset, address } = list[next - 1];
        Within {
            segment: next - 1,
            base: address.wrapping_add(self.start).wrapping_sub(offset),
            start: offset.saturating_sub(self.start),
            end: list[next].offset - self.start,
        }
    }

    /// Where the first `len` bytes are, if one segment holds them.
    #[inline(always)]
    pub fn together(self, len: u64) -> Option<Spot> {
        let address = match self.segments() {
            None => self.start,
            Some(segments) if len == 0 => segments.list[0].address,
            Some(_) => Some(self.within(0)).filter(|within| len <= within.end)?.base,
        };
        Some(Spot { address, place: self.place })
    }

    /// Whether the first `len` bytes start with an aligned element of this size, a power of two, and
    /// no edge between segments cuts one or shifts the next.
    pub fn is_aligned(self, len: u64, element_bytes: u64) -> bool {
        let bits = match (self.together(len), self.segments()) {
            (Some(spot), _) => spot.address,
            (None, segments) => self.start | segments.map_or(0, |segments| segments.bits),
        };
        bits.is_multiple_of(element_bytes)
    }

    /// The address and the length of each part of the first `len` bytes.
    pub fn parts(self, len: u64) -> impl Iterator<Item = (u64, u64)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let within = (done < len).then(|| self.within(done))?;
            let part = (within.base.wrapping_add(done), within.end.min(len) - done);
            done += part.1;
            Some(part)
        })
    }
}

/// How much of a batch has been dealt with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pieces: usize,
    /// Of the next piece.
    offset: u64,
}

/// Whole pieces, or a part of one, that one segment holds on each side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run<'a> {
    pub batch: Batch<'a>,
    /// The source's, and the destination's.
    pub within: [Within; 2],
}

impl Position {
    #[inline(always)]
    pub fn end(batch: Batch<'_>) -> Self {
        Self { pieces: batch.count(), offset: 0 }
    }

    /// Whether a piece of this batch is here. A peer may have changed one that had to wait.
    #[inline]
    pub fn is_in(&self, batch: Batch<'_>) -> bool {
        self.pieces < batch.count() && self.offset < batch.piece(self.pieces).len
    }

    pub fn bytes_before(&self, batch: Batch<'_>) -> u64 {
        batch.first(self.pieces).bytes() + self.offset
    }

    #[inline(always)]
    pub fn is_at_end(&self, batch: Batch<'_>) -> bool {
        self.pieces == batch.count()
    }

    /// The longest run that starts here, which is not the end. The views are of the source and the
    /// destination.
    #[inline(always)]
    pub fn run<'a>(&self, batch: Batch<'a>, [from, to]: [View<'_>; 2]) -> Run<'a> {
        let rest = batch.skip(self.pieces);
        let Piece { source, destination, len } = rest.piece(0);
        let (source, destination) = (source + self.offset, destination + self.offset);
        let within = [from.within(source), to.within(destination)];
        let is_held =
            |p: &Piece| within[0].holds(p.source, p.len) && within[1].holds(p.destination, p.len);
        let count = match (self.offset, from.segments, to.segments) {
            (0, None, None) => rest.count(),
            (0, ..) => rest.pieces().take_while(is_held).count(),
            _ => 0,
        };
        if count > 0 {
            return Run { batch: rest.first(count), within };
        }
        let len = (len - self.offset).min(within[0].end - source).min(within[1].end - destination);
        Run { batch: Batch::single(Piece { source, destination, len }), within }
    }

    /// Moves past the first `count` pieces of the run that starts here.
    #[inline]
    pub fn pass(&mut self, batch: Batch<'_>, run: &Run<'_>, count: usize) {
        if count > 0 {
            self.offset += run.batch.piece(0).len;
            if self.offset == batch.piece(self.pieces).len {
                *self = Self { pieces: self.pieces + count, offset: 0 };
            }
        }
    }

    /// The pieces from here on, cut at the segments' edges, with addresses in place of offsets. It
    /// moves past each as it gives it.
    pub fn addressed(
        &mut self,
        batch: Batch<'_>,
        views: [View<'_>; 2],
    ) -> impl Iterator<Item = Piece> {
        let mut within = [Within { segment: 0, base: 0, start: 0, end: 0 }; 2];
        std::iter::from_fn(move || {
            let piece = (!self.is_at_end(batch)).then(|| batch.piece(self.pieces))?;
            let mut len = piece.len - self.offset;
            let [source, destination] =
                [(0, piece.source), (1, piece.destination)].map(|(side, start)| {
                    let offset = start + self.offset;
                    if !within[side].holds(offset, 1) {
                        within[side] = views[side].within(offset);
                    }
                    len = len.min(within[side].end - offset);
                    within[side].base.wrapping_add(offset)
                });
            self.offset += len;
            if self.offset == piece.len {
                *self = Self { pieces: self.pieces + 1, offset: 0 };
            }
            Some(Piece { source, destination, len })
        })
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::super::batch::Grid;
    use super::*;

    const BYTES: u64 = 300;

    /// Segments that overlap, run backwards and lie below their own offsets, and each byte's address.
    fn scattered(random: &mut fastrand::Rng) -> (Segments, Vec<u64>) {
        let (mut ranges, mut addresses) = (Vec::new(), Vec::new());
        let longest = [1, 7, 90, 1000][random.usize(..4)];
        while addresses.len() < 2 * BYTES as usize {
            let (address, len) = (random.u64(..1000), random.u64(1..=longest));
            ranges.push((address, len));
            addresses.extend(address..address + len);
        }
        (Segments::new(&ranges).unwrap(), addresses)
    }

    fn bytes_of(pieces: impl Iterator<Item = Piece>) -> Vec<[u64; 2]> {
        pieces.flat_map(|p| (0..p.len).map(move |at| [p.source + at, p.destination + at])).collect()
    }

    #[test]
    fn runs_and_addressed_pieces_name_the_bytes_of_their_batch_in_order() {
        for seed in 0..500 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let sides = [scattered(random), scattered(random)];
            let skips = [random.u64(..BYTES), random.u64(..BYTES)];
            let views = [0, 1].map(|side| View::of(&sides[side].0, Place::Host).skip(skips[side]));
            let pairs: Vec<_> = (0..9).map(|_| [random.u32(..10), random.u32(..10)]).collect();
            let len = random.u64(1..=25);
            let grid =
                Grid { source: 3, destination: 9, source_stride: 25, destination_stride: 20, len };
            let shorten = |piece| Piece { len: random.u64(1..=len), ..piece };
            let pieces: Vec<_> = Batch::Pages(grid, &pairs).pieces().map(shorten).collect();
            for batch in [Batch::Pages(grid, &pairs), Batch::Ranges(&pieces)] {
                let mut expected = bytes_of(batch.pieces());
                for (side, byte) in (0..expected.len()).flat_map(|byte| [(0, byte), (1, byte)]) {
                    let offset = skips[side] + expected[byte][side];
                    expected[byte][side] = sides[side].1[offset as usize];
                }
                let (mut at, mut found) = (Position::default(), Vec::new());
                while !at.is_at_end(batch) {
                    found.extend(bytes_of(at.addressed(batch, views).take(random.usize(..2))));
                    if !at.is_at_end(batch) {
                        let run = at.run(batch, views);
                        let count = random.usize(..=run.batch.count());
                        found.extend(bytes_of(run.batch.pieces().take(count).map(|piece| Piece {
                            source: run.within[0].base.wrapping_add(piece.source),
                            destination: run.within[1].base.wrapping_add(piece.destination),
                            len: piece.len,
                        })));
                        at.pass(batch, &run, count);
                    }
                }
                assert_eq!(found, expected, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_table_that_is_empty_or_overflows_is_refused() {
        let half = (0, 1 << 63);
        for ranges in [&[][..], &[(8, 1), (9, 0)], &[(u64::MAX, 1)], &[half, half]] {
            assert_eq!(Segments::new(ranges), None, "{ranges:?}");
        }
        assert_eq!(Segments::new(&vec![(8, 1); MAX_SEGMENTS + 1]), None);
    }
}
