//! The layout of the memory that one side of a link writes, and the other only reads.

use super::ring::{PAGE_BYTES, Shape};
use super::word::Word;
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;

/// The rings, by lane. The bulk ring holds enough slots for two cores to copy through it at once.
pub(super) const SHAPES: [Shape; 2] = [
    Shape { lap_bytes: 128 << 10, slot_bytes: 4 << 10, credit_bytes: 16 << 10 },
    Shape { lap_bytes: 1 << 20, slot_bytes: 128 << 10, credit_bytes: 16 << 10 },
];

/// The words before the rings.
///
/// Half a page, so that long slots start in the middle of one. A copy whose destination lies
/// just after its source within a page runs at half speed or less, since each load is taken to
/// depend on the stores before it, and what is copied into slots mostly starts on a page.
const HEAD_BYTES: usize = PAGE_BYTES / 2;

pub(super) const SEGMENT_BYTES: usize = HEAD_BYTES + SHAPES[0].bytes() + SHAPES[1].bytes();

/// What [`Field::Layout`] holds. It changes whenever this file or the ring's format does.
pub(super) const LAYOUT: u64 = u64::from_le_bytes(*b"spinshm1");

/// The words of the head, by offset. Those that change often have a pair of lines to themselves,
/// since cores fetch lines in pairs.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Layout = 0,
    /// The bits of [`Habits`](super::wake::Habits).
    Habits = 8,
    /// Not 0 once this side has stopped.
    Closed = 16,
    /// See [`Waker`](super::wake::Waker).
    Nap = 128,
    /// See [`Waker`](super::wake::Waker).
    Unfenced = 256,
    /// How far this side has released the other's message ring.
    MessageCredit = 384,
    /// The same for the bulk ring.
    BulkCredit = 512,
}

/// A view of a segment.
#[derive(Clone, Copy)]
pub(super) struct Segment(Span);

impl Segment {
    /// # Safety
    ///
    /// The mapping outlives every use of the view, and of the words that come from it.
    pub unsafe fn new(mapping: &Mapping) -> Self {
        Self(mapping.span().first(SEGMENT_BYTES))
    }

    #[inline(always)]
    pub fn word(self, field: Field) -> Word {
        // SAFETY: Every field is aligned and within the head, and `new` was promised the rest.
        unsafe { Word::at(self.0.ptr.add(field as usize)) }
    }

    pub fn credit(self, lane: usize) -> Word {
        self.word([Field::MessageCredit, Field::BulkCredit][lane])
    }

    pub fn ring(self, lane: usize) -> Span {
        self.0.skip(HEAD_BYTES + lane * SHAPES[0].bytes()).first(SHAPES[lane].bytes())
    }
}
