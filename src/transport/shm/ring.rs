//! One lane in one direction: a ring of bytes that one worker writes and another only reads.
//!
//! A slot is a header word and the bytes behind it, and takes only the room that it uses. The
//! header's stamp is the one sign that the slot is there, so a short slot costs its reader one
//! cache line. A slot never wraps: the last of a lap runs on into spare room behind the ring.
//!
//! The reader cannot erase what it has read. So before the writer publishes a slot, it makes
//! sure that old bytes in the place of the next header do not look like that header.

use std::sync::atomic::Ordering;

use super::word::Word;
use crate::error::Fault;
use crate::memory::span::Span;
use crate::sys::copy::{LINE_BYTES, prefetch, prefetch_to_write};

const HEADER_BYTES: u64 = 8;

/// After a slot this long, the next starts a whole number of pages into the ring. The segment
/// has a use for that.
const LONG_SLOT_BYTES: usize = 2 * PAGE_BYTES;
pub(super) const PAGE_BYTES: usize = 4096;

/// The dimensions of a ring.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// A power of two.
    pub lap_bytes: u64,
    pub slot_bytes: usize,
    /// How much the reader releases before it tells the writer.
    pub credit_bytes: u64,
}

impl Shape {
    /// The memory that the ring needs.
    pub const fn bytes(self) -> usize {
        // A writer whose reader has released everything must find room.
        assert!(self.lap_bytes.is_power_of_two());
        assert!(self.credit_bytes + self.room_bytes() <= self.lap_bytes);
        self.lap_bytes as usize + self.slot_bytes
    }

    /// What must be free to fill a slot: its own room rounded up, and the next header's line.
    const fn room_bytes(self) -> u64 {
        (self.slot_bytes + PAGE_BYTES + 2 * LINE_BYTES) as u64
    }
}

/// The stamp in the high half, then one bit that says "packed", then the length.
#[derive(Clone, Copy)]
struct Header(u64);

impl Header {
    /// The next slot starts at the next half of a line, and not at the next line.
    const PACKED: u64 = 1 << 31;

    fn new(position: u64, len: usize, packed: bool) -> Self {
        Self(Self::stamp(position) << 32 | if packed { Self::PACKED } else { 0 } | len as u64)
    }

    /// It is never 0, so that fresh memory holds no slot.
    fn stamp(position: u64) -> u64 {
        u64::from((position >> 4) as u32 | 1)
    }

    fn is_at(self, position: u64) -> bool {
        self.0 >> 32 == Self::stamp(position)
    }

    fn len(self) -> usize {
        (self.0 & (Self::PACKED - 1)) as usize
    }
}

/// A place in a ring.
struct Cursor {
    ring: Span,
    shape: Shape,
    /// Bytes since the first lap began. It is a multiple of half a line.
    position: u64,
}

impl Cursor {
    fn new(ring: Span, shape: Shape) -> Self {
        Self { ring: ring.first(shape.bytes()), shape, position: 0 }
    }

    #[inline(always)]
    fn address(&self) -> *mut u8 {
        self.ring.ptr.wrapping_add((self.position & (self.shape.lap_bytes - 1)) as usize)
    }

    #[inline(always)]
    fn header(&self) -> Word {
        // SAFETY: The address is aligned and within the ring, which outlives this cursor.
        unsafe { Word::at(self.address()) }
    }

    /// `len` is at most the size of a slot.
    #[inline(always)]
    fn slot(&self, len: usize) -> Span {
        Span { ptr: self.address().wrapping_add(HEADER_BYTES as usize), len }
    }

    #[inline(always)]
    fn pass(&mut self, header: Header) {
        let unit = match header.len() {
            LONG_SLOT_BYTES.. => PAGE_BYTES,
            _ => LINE_BYTES >> usize::from(header.0 & Header::PACKED != 0),
        } as u64;
        let end = (self.position + HEADER_BYTES + header.len() as u64 + unit - 1) & !(unit - 1);
        self.position = end.min((self.position | (self.shape.lap_bytes - 1)) + 1);
    }
}

pub(super) struct Writer {
    cursor: Cursor,
    /// The reader's word: how far it has released.
    credit: Word,
    /// What that word last said.
    released: u64,
    /// Whether a slot was published since the last flush.
    has_published: bool,
    /// Whether the last `vacant` found no room.
    starved: bool,
}

impl Writer {
    /// # Safety
    ///
    /// `ring` is zeroed, aligned to a line, writable by this writer alone, and outlives it.
    pub unsafe fn new(ring: Span, shape: Shape, credit: Word) -> Self {
        Self {
            cursor: Cursor::new(ring, shape),
            credit,
            released: 0,
            has_published: false,
            starved: false,
        }
    }

    #[inline(always)]
    pub fn vacant(&mut self) -> Result<Option<Span>, Fault> {
        if !self.has_room() {
            // Acquire, with the store in `Reader::release`: the reader is done with those bytes.
            let released = self.credit.load(Ordering::Acquire);
            if !(self.released..=self.cursor.position).contains(&released) {
                return Err(Fault::Protocol);
            }
            self.released = released;
            self.starved = !self.has_room();
            if self.starved {
                return Ok(None);
            }
        }
        Ok(Some(self.cursor.slot(self.cursor.shape.slot_bytes)))
    }

    #[inline(always)]
    pub fn publish(&mut self, len: usize) {
        assert!((1..=self.cursor.shape.slot_bytes).contains(&len) && self.has_room());
        // Two short slots between flushes share a line. A lone one leaves the next a whole line.
        let header = Header::new(self.cursor.position, len, self.has_published);
        let word = self.cursor.header();
        self.cursor.pass(header);
        self.has_published = true;
        // Relaxed, twice: only this thread writes the ring, and the store below publishes this.
        let next = self.cursor.header();
        if Header(next.load(Ordering::Relaxed)).is_at(self.cursor.position) {
            next.store(0, Ordering::Relaxed);
        }
        // Release, with the load in `Reader::look`: the slot's bytes are in place.
        word.store(header.0, Ordering::Release);
        // The next slot is likely to be as long. Its first line is left to the reader, which spins on
        // it. Taking the others now saves waiting for each in turn, and shows the header after it.
        let next = self.cursor.address();
        let lines = if len <= PAGE_BYTES { len / LINE_BYTES } else { 0 };
        (1..=lines).for_each(|line| prefetch_to_write(next.wrapping_add(line * LINE_BYTES)));
        prefetch(next.wrapping_add((lines + 1) * LINE_BYTES));
    }

    /// Takes the next slot's line from the reader, which spins on it, while the slot is being made.
    #[inline(always)]
    pub fn expect(&self) {
        prefetch_to_write(self.cursor.address());
    }

    #[inline(always)]
    pub fn end_batch(&mut self) {
        self.has_published = false;
    }

    pub fn is_starved(&self) -> bool {
        self.starved
    }

    /// Whether room may have come since `vacant` found none. It says so once.
    pub fn has_news(&mut self) -> bool {
        self.starved && !matches!(self.vacant(), Ok(None))
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        let Shape { lap_bytes, .. } = self.cursor.shape;
        self.cursor.position - self.released + self.cursor.shape.room_bytes() <= lap_bytes
    }
}

pub(super) struct Reader {
    cursor: Cursor,
    /// This side's word: how far it has released.
    credit: Word,
    /// What that word says.
    credited: u64,
    /// The checked header of the slot at the cursor, which the peer can then change in vain.
    found: Option<Header>,
    /// Whether `arrived` has returned that slot.
    lent: bool,
}

impl Reader {
    /// # Safety
    ///
    /// `ring` is aligned to a line, readable, and outlives the reader.
    pub unsafe fn new(ring: Span, shape: Shape, credit: Word) -> Self {
        Self { cursor: Cursor::new(ring, shape), credit, credited: 0, found: None, lent: false }
    }

    /// Whether `arrived` would find a slot, or a fault.
    #[inline(always)]
    pub fn may_have_slot(&self) -> bool {
        // Relaxed: only a hint.
        Header(self.cursor.header().load(Ordering::Relaxed)).is_at(self.cursor.position)
    }

    /// Looks for the next slot, and says whether this call found it.
    #[inline(always)]
    pub fn look(&mut self) -> Result<bool, Fault> {
        if self.found.is_some() {
            return Ok(false);
        }
        // Acquire, with the store in `Writer::publish`.
        let header = Header(self.cursor.header().load(Ordering::Acquire));
        if !header.is_at(self.cursor.position) {
            return Ok(false);
        }
        if !(1..=self.cursor.shape.slot_bytes).contains(&header.len()) {
            return Err(Fault::Protocol);
        }
        self.found = Some(header);
        Ok(true)
    }

    #[inline(always)]
    pub fn arrived(&mut self) -> Result<Option<Span>, Fault> {
        self.look()?;
        self.lent = self.found.is_some();
        Ok(self.found.map(|header| self.cursor.slot(header.len())))
    }

    /// Passes the arrived slot, and says whether that gave the writer credit.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        let Some(header) = self.found.take() else { return false };
        self.lent = false;
        self.cursor.pass(header);
        let due = self.cursor.position - self.credited >= self.cursor.shape.credit_bytes;
        if due {
            self.credited = self.cursor.position;
            // Release, with the load in `Writer::vacant`.
            self.credit.store(self.credited, Ordering::Release);
        }
        due
    }

    /// Whether a slot or a fault waits that `arrived` has not returned.
    pub fn has_news(&mut self) -> bool {
        self.look().is_err() || self.found.is_some() && !self.lent
    }
}
