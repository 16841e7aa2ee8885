//! A connection's frames: packing ours into slots, and how far the peer's have been read.
//!
//! Where links are replaceable, the stream outlives its primary rail. The slots that the peer may not have taken are kept,
//! a new primary starts by saying how many each end has taken, and the rest are sent again. So no
//! frame is lost or doubled. A link gives credit only for slots that were taken, so the kept ones
//! are never more than its depth, and nothing needs acknowledging.

use crate::memory::span::{Span, copy_payload, write_headed};
use crate::shared::defects::{Defect, reached};
use crate::transport::{Lane, Link, MIN_SLOT_BYTES};
use crate::wire::Broken;
use crate::wire::frame::{Frame, MAX_FRAME_BYTES, WORD_BYTES, framed_bytes};

/// The size of a kept slot.
pub(crate) const KEPT_SLOT_BYTES: usize = 4096;

pub(crate) struct Stream {
    /// Slots, the open one among them. Without resumption there is only that one.
    words: Box<[u64]>,
    lens: Box<[u32]>,
    stride_bytes: usize,
    /// The open slot: its place, the bytes in it, and how many it may hold, which is 0 if none is.
    place: usize,
    filled: usize,
    limit: usize,
    /// Slots closed, slots given to a link, and the peer's slots taken, in all.
    sealed: u64,
    published: u64,
    taken: u64,
    is_resumable: bool,
    /// With a new primary: whether we owe, and whether we await, a `Resume`.
    owes_resume: bool,
    awaits_resume: bool,
    /// How much has been read of the peer's next slot. A slot that is sent again is the same.
    read_bytes: usize,
}

impl Stream {
    /// With the depth of the peer's message lane, the stream can be resumed.
    pub fn new(depth: Option<usize>) -> Self {
        let (slots, stride_bytes) =
            depth.map_or((1, MAX_FRAME_BYTES), |d| (d + 1, KEPT_SLOT_BYTES));
        Self {
            words: vec![0; slots * stride_bytes / WORD_BYTES].into(),
            lens: vec![0; slots].into(),
            stride_bytes,
            place: 0,
            filled: 0,
            limit: 0,
            sealed: 0,
            published: 0,
            taken: 0,
            is_resumable: depth.is_some(),
            owes_resume: false,
            awaits_resume: false,
            read_bytes: 0,
        }
    }

    pub fn change_link(&mut self) {
        if self.filled > 0 {
            self.seal();
        }
        (self.limit, self.owes_resume, self.awaits_resume) =
            (0, self.is_resumable, self.is_resumable);
    }

    #[inline]
    pub fn is_resumed(&self) -> bool {
        !self.awaits_resume
    }

    /// Takes a new link's first slot, which says how many of ours the peer has taken.
    pub fn resume(&mut self, mut slot: Span) -> Result<(), Broken> {
        let (Frame::Resume(taken), _) = next_frame(&mut slot)? else { return Err(Broken) };
        let again = self.sealed.checked_sub(taken).filter(|&again| again < self.lens.len() as u64);
        (self.published, self.awaits_resume) = (self.sealed - again.ok_or(Broken)?, false);
        Ok(())
    }

    /// The frames of the peer's next slot that have not been read.
    #[inline(always)]
    pub fn unread(&self, slot: Span) -> Result<Span, Broken> {
        (self.read_bytes <= slot.len).then(|| slot.skip(self.read_bytes)).ok_or(Broken)
    }

    /// Notes that so many bytes of that slot are left, and says whether it may be released.
    #[inline(always)]
    pub fn leave_unread(&mut self, slot: Span, bytes: usize) -> bool {
        self.read_bytes = if bytes == 0 { 0 } else { slot.len - bytes };
        self.taken += u64::from(bytes == 0);
        bytes == 0
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.owes_resume || self.published < self.sealed
    }

    pub fn is_flushed(&self) -> bool {
        self.filled == 0 && self.published == self.sealed
    }

    /// Sends what a new primary owes.
    #[cold]
    pub fn catch_up(&mut self, link: &mut dyn Link) -> usize {
        let mut work = 0;
        if self.owes_resume {
            let word = Frame::Resume(self.taken).head();
            if !publish(link, Span::at(&raw const word as u64, WORD_BYTES)) {
                return 0;
            }
            (self.owes_resume, work) = (false, 1);
        }
        while !self.awaits_resume && self.published < self.sealed {
            let place = (self.published % self.lens.len() as u64) as usize;
            let slot = self.slot(place).first(self.lens[place] as usize);
            if !Defect::NoReplay.is_on() && !publish(link, slot) {
                break;
            }
            reached("replay");
            self.published += 1;
            work += 1;
        }
        work
    }

    #[inline(always)]
    fn slot(&mut self, place: usize) -> Span {
        debug_assert!(place < self.lens.len());
        let first = self.words.as_mut_ptr().cast::<u8>();
        Span { ptr: first.wrapping_add(place * self.stride_bytes), len: self.stride_bytes }
    }

    #[inline(always)]
    fn seal(&mut self) {
        self.lens[self.place] = self.filled as u32;
        self.place = if self.place + 1 == self.lens.len() { 0 } else { self.place + 1 };
        (self.sealed, self.filled, self.limit) = (self.sealed + 1, 0, 0);
    }

    /// Sends the open slot. It was opened only because the link had room.
    #[inline(always)]
    fn send_open(&mut self, link: &mut dyn Link) {
        let slot = self.slot(self.place).first(self.filled);
        self.published += u64::from(publish(link, slot));
        self.seal();
    }

    /// Where frames can be written now: no bytes, or at least `wanted`.
    ///
    /// `wanted` is at most [`MIN_SLOT_BYTES`].
    #[inline(always)]
    pub fn room(&mut self, link: &mut dyn Link, wanted: usize) -> Span {
        if self.filled + wanted > self.limit {
            self.open(link);
        }
        self.slot(self.place).first(self.limit).skip(self.filled)
    }

    #[inline]
    fn open(&mut self, link: &mut dyn Link) {
        if self.filled > 0 {
            self.send_open(link);
        }
        let is_clear = !self.is_behind() && !self.awaits_resume;
        let slot = is_clear.then(|| link.vacant(Lane::Message)).flatten();
        self.limit = slot.map_or(0, |slot| slot.len.min(self.stride_bytes));
        debug_assert!(self.limit == 0 || self.limit >= MIN_SLOT_BYTES);
    }

    /// Writes a frame that has no payload, if there is room.
    pub fn write(&mut self, link: &mut dyn Link, frame: Frame) -> bool {
        let words = frame.encode();
        if self.room(link, words.len() * WORD_BYTES).len == 0 {
            return false;
        }
        let at = (self.place * self.stride_bytes + self.filled) / WORD_BYTES;
        self.words[at..][..words.len()].copy_from_slice(&words);
        self.filled += words.len() * WORD_BYTES;
        true
    }

    /// Writes a frame and its payload, for which [`room`](Self::room) has just found space.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    #[inline(always)]
    pub unsafe fn write_with(&mut self, frame: Frame, payload: Span) {
        let bytes = framed_bytes(payload.len);
        let to = self.slot(self.place).ptr.wrapping_add(self.filled);
        self.filled += bytes;
        assert!(self.filled <= self.limit);
        // SAFETY: The frame is aligned and within the open slot. The caller vouches for the payload.
        unsafe { write_headed(frame.head(), payload, to) };
    }

    /// Adds frames that have been written into the [`room`](Self::room).
    pub fn extend(&mut self, bytes: usize) {
        self.filled += bytes;
    }

    /// Sends a whole message at once in a slot of its own, if nothing is ahead and the link has room.
    #[inline(always)]
    pub fn send_now(&mut self, link: &mut dyn Link, message: &[u8]) -> bool {
        let frame = Frame::Whole(message.len());
        let is_clear = self.filled == 0 && !self.is_behind() && self.is_resumed();
        if !is_clear || !link.send_now(frame.head(), message) {
            return false;
        }
        self.limit = 0;
        if self.is_resumable {
            self.limit = self.stride_bytes;
            // SAFETY: The payload is a slice.
            unsafe { self.write_with(frame, Span::of(message)) };
            self.seal();
            self.published += 1;
        }
        true
    }

    /// Sends the open slot, at the end of a pass.
    #[inline]
    pub fn flush(&mut self, link: &mut dyn Link) -> usize {
        let work = usize::from(self.filled > 0);
        if work > 0 {
            self.send_open(link);
        }
        work
    }
}

/// Copies whole words of our own into the link's vacant slot, if it has one that is long enough.
#[inline(always)]
fn publish(link: &mut dyn Link, frames: Span) -> bool {
    let Some(slot) = link.vacant(Lane::Message).filter(|slot| slot.len >= frames.len) else {
        return false;
    };
    // SAFETY: `frames` is ours, and the vacant slot is ours to write.
    unsafe { copy_payload(frames, slot.ptr) };
    link.publish(Lane::Message, frames.len);
    true
}

/// Takes the next frame and its payload off the front of a slot that the peer may be writing.
#[inline(always)]
pub(super) fn next_frame(slot: &mut Span) -> Result<(Frame, Span), Broken> {
    let frame = Frame::decode(|| {
        let word = (slot.len >= WORD_BYTES).then_some(slot.ptr.cast::<u64>())?;
        *slot = slot.skip(WORD_BYTES);
        // SAFETY: The slot is readable and aligned, and advances by whole words. Volatile, so that
        // the word is read once.
        Some(unsafe { word.read_volatile() })
    });
    let frame = frame.ok_or(Broken)?;
    let padded = frame.payload_bytes().next_multiple_of(WORD_BYTES);
    if padded > slot.len {
        return Err(Broken);
    }
    let payload = slot.first(frame.payload_bytes());
    *slot = slot.skip(padded);
    Ok((frame, payload))
}
