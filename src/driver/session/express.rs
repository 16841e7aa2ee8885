//! The short way for a whole message that finds an [express](crate::driver::express) receive.
//!
//! It takes a frame only if all is well, and leaves everything else, errors too, to the long way. A
//! receive's port keeps its memory alive until it completes.

use super::Session;
use crate::driver::context::Context;
use crate::driver::express::Entry;
use crate::memory::span::{Span, copy_payload};
use crate::wire::frame::{Frame, WORD_BYTES, framed_bytes};

impl Session {
    /// Whether this peer's next frame could be for an express receive.
    #[inline(always)]
    pub(super) fn is_express_next(&self, cx: &Context) -> bool {
        cx.express.awaits(self.peer)
            && self.receiving.posted.is_empty()
            && cx.any_receives.is_empty()
            && self.receiving.is_between_messages()
    }

    /// Lands and completes messages from the start of `frames`, and returns the rest.
    #[inline(always)]
    pub(super) fn land_express(&mut self, cx: &mut Context, frames: Span) -> Span {
        if !self.is_express_next(cx) {
            return frames;
        }
        let (first, end) = (cx.express.first, cx.express.end);
        let allowed = frames.first(frames.len.min(self.receiving.peer_credit()));
        let (mut unread, mut next, mut bytes) = (allowed, first, 0);
        let entries = cx.express.entries();
        while next != end
            && let entry = &mut entries[next as usize & (entries.len() - 1)]
            && let Some(payload) = whole_message(unread, entry)
        {
            land(payload, entry);
            unread = unread.skip(framed_bytes(payload.len));
            (next, bytes) = (next.wrapping_add(1), bytes + payload.len as u64);
        }
        if next != first {
            cx.express.first = next;
            cx.ops.finish_run(cx.express.port, self.peer, (first, next));
            self.receiving.pass_through(allowed.len - unread.len);
            self.count_received(next.wrapping_sub(first).into(), bytes);
        }
        frames.skip(allowed.len - unread.len)
    }

    /// Where an express receive [is next](Self::is_express_next): lands a message that fills its
    /// slot, and returns the receive for the caller to complete.
    #[inline(always)]
    pub(super) fn land_alone(&mut self, cx: &mut Context, slot: Span) -> Option<Entry> {
        let first = cx.express.first;
        let entry = cx.express.at(first);
        let payload = whole_message(slot, entry)?;
        if framed_bytes(payload.len) != slot.len || slot.len > self.receiving.peer_credit() {
            return None;
        }
        land(payload, entry);
        let landed = Entry { len: payload.len as u64, ..*entry };
        cx.express.first = first.wrapping_add(1);
        self.receiving.pass_through(slot.len);
        self.count_received(1, landed.len);
        Some(landed)
    }
}

/// The payload of the first frame, if that is a whole message which fits this receive.
#[inline(always)]
fn whole_message(frames: Span, entry: &Entry) -> Option<Span> {
    let head = (frames.len >= WORD_BYTES).then_some(frames.ptr.cast::<u64>())?;
    // SAFETY: The slot is readable and aligned. Volatile, so that the word is read once.
    let len = Frame::whole_len(unsafe { head.read_volatile() })?;
    let fits = framed_bytes(len) <= frames.len && len as u64 <= entry.len;
    fits.then_some(Span { ptr: frames.ptr.wrapping_add(WORD_BYTES), len })
}

/// Copies what `whole_message` returned for this receive.
#[inline(always)]
fn land(payload: Span, entry: &mut Entry) {
    entry.len = payload.len as u64;
    // SAFETY: The payload lies in an arrived slot, and fits the receive's memory.
    unsafe { copy_payload(payload, entry.address as *mut u8) };
}
