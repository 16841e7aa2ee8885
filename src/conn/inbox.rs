//! The frames of messages that no receive has taken yet, as they arrived.

use super::stream::next_frame;
use crate::memory::span::{Span, copy_payload};
use crate::wire::frame::{Frame, MAX_FRAME_BYTES, WORD_BYTES, framed_bytes};

/// A ring of frames. One that starts before the end runs on past it, so each lies together.
///
/// Credits keep the frames in it within its capacity. It starts again at 0 whenever it is empty,
/// so the system backs only as much of it as was ever in use at once.
pub(super) struct Inbox {
    words: Box<[u64]>,
    capacity_bytes: usize,
    first: usize,
    end: usize,
    frames: usize,
}

impl Inbox {
    pub fn new(capacity_bytes: usize) -> Self {
        let words = vec![0; (capacity_bytes + MAX_FRAME_BYTES) / WORD_BYTES].into();
        Self { words, capacity_bytes, first: 0, end: 0, frames: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames == 0
    }

    fn from(&mut self, at: usize) -> Span {
        let words = &mut self.words[at / WORD_BYTES..];
        Span { ptr: words.as_mut_ptr().cast(), len: size_of_val(words) }
    }

    fn after(&self, at: usize, payload_bytes: usize) -> usize {
        Some(at + framed_bytes(payload_bytes)).filter(|&end| end < self.capacity_bytes).unwrap_or(0)
    }

    /// Adds a frame that the peer had credit for, and returns its place.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    pub unsafe fn push(&mut self, frame: Frame, payload: Span) -> usize {
        let at = self.end;
        self.replace(at, frame);
        let to = self.from(at).skip(WORD_BYTES).first(payload.len);
        // SAFETY: `to` is ours, and the caller vouches for the payload.
        unsafe { copy_payload(payload, to.ptr) };
        (self.end, self.frames) = (self.after(at, payload.len), self.frames + 1);
        at
    }

    /// Puts a frame in the place of one with as much payload.
    pub fn replace(&mut self, at: usize, frame: Frame) {
        self.words[at / WORD_BYTES] = frame.head();
    }

    /// The oldest frame and its place. The payload is good until the inbox changes.
    #[inline]
    pub fn peek(&mut self) -> Option<(Frame, Span, usize)> {
        if self.is_empty() {
            return None;
        }
        let (frame, payload) = next_frame(&mut self.from(self.first)).ok()?;
        Some((frame, payload, self.first))
    }

    #[inline]
    pub fn pop(&mut self, payload_bytes: usize) {
        (self.first, self.frames) = (self.after(self.first, payload_bytes), self.frames - 1);
        if self.is_empty() {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        (self.first, self.end, self.frames) = (0, 0, 0);
    }
}
