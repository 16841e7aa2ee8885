//! Slots that arrive on the message lane: reading their frames, and handing each to its part.

use super::Session;
use crate::driver::context::Context;
use crate::driver::rail::Broken;
use crate::driver::request::Glanced;
use crate::memory::span::Span;
use crate::sys::copy::{LINE_BYTES, prefetch};
use crate::transport::{Lane, Link};
use crate::wire::frame::{Frame, WORD_BYTES};

/// The most slots of the message lane that one pass takes.
const SLOTS_PER_PASS: usize = 32;

/// How much of a slot has been taken.
enum Taken {
    Whole,
    /// It stays in its link until the next pass.
    Part,
}

impl Session {
    /// Takes the slots of the message lane, from one that has arrived.
    #[inline(never)]
    pub(super) fn take_slots(
        &mut self,
        cx: &mut Context,
        link: &mut dyn Link,
        first: Span,
    ) -> usize {
        let (mut slot, mut taken) = (first, 0);
        loop {
            taken += 1;
            match self.take_slot(cx, slot) {
                Ok(Taken::Whole) => {}
                Ok(Taken::Part) => break,
                Err(Broken) => self.break_off(cx),
            }
            link.release(Lane::Message);
            // Looking at the next slot costs a cache miss. A caller with no other receive posted is
            // waiting for this message, and should not wait for that.
            let wants_more = self.has_receives(cx) || self.receiving.is_in_mid_message();
            let goes_on = wants_more && taken < SLOTS_PER_PASS;
            let Some(next) = goes_on.then(|| link.arrived(Lane::Message)).flatten() else { break };
            slot = next;
        }
        self.launch_landing(cx);
        taken
    }

    /// Waits a moment for a slot, in place of a pass that has nothing else to do.
    #[inline(always)]
    pub fn glance(&mut self, cx: &mut Context, link: &mut dyn Link) -> Glanced {
        if self.receiving.owes_credit() || self.revocations.have_work(&self.party) {
            return Glanced::Nothing;
        }
        self.stream.restart_count();
        if std::mem::take(&mut self.owes_release) {
            link.release(Lane::Message);
            // The link keeps a failure, and then has no message to await.
            link.flush().ok();
        }
        let is_next = self.stream.read_bytes == 0 && self.is_express_next(cx);
        let Some(slot) = link.await_message() else { return Glanced::Nothing };
        if is_next && let Some(entry) = self.land_alone(cx, slot) {
            // Giving the slot back can wait until the message has been answered.
            self.owes_release = true;
            self.stream.count_taken();
            return Glanced::Message {
                slot: entry.serial as u16,
                len: entry.len as u32,
                peer: self.peer,
            };
        }
        self.receiving.batch = 0;
        self.take_slots(cx, link, slot);
        Glanced::Slots
    }

    #[inline(always)]
    fn take_slot(&mut self, cx: &mut Context, mut slot: Span) -> Result<Taken, Broken> {
        if self.end.is_some() {
            return Ok(Taken::Whole);
        }
        if !self.stream.is_resumed() {
            return match next_frame(&mut slot)? {
                (Frame::Resume(taken), _) => self.stream.resume(taken).map(|()| Taken::Whole),
                _ => Err(Broken),
            };
        }
        if self.stream.read_bytes > slot.len {
            return Err(Broken);
        }
        (LINE_BYTES..slot.len).step_by(LINE_BYTES).for_each(|at| prefetch(slot.skip(at).ptr));
        let mut unread = slot.skip(self.stream.read_bytes);
        while unread.len > 0 {
            let rest = self.land_express(cx, unread);
            if rest.len == 0 {
                break;
            }
            if self.has_had_enough(cx) {
                self.stream.read_bytes = slot.len - rest.len;
                return Ok(Taken::Part);
            }
            unread = self.take_frame(cx, rest)?;
        }
        self.stream.count_taken();
        Ok(Taken::Whole)
    }

    /// Takes a frame of any kind, and returns what follows it.
    #[inline(never)]
    fn take_frame(&mut self, cx: &mut Context, mut frames: Span) -> Result<Span, Broken> {
        match next_frame(&mut frames)? {
            (
                frame @ (Frame::Whole(_) | Frame::Begin(_) | Frame::Chunk(_) | Frame::Abandon),
                payload,
            ) => self.take_message_frame(cx, frame, payload)?,
            (frame, _) => self.take_other_frame(cx, frame)?,
        }
        Ok(frames)
    }

    #[inline(never)]
    fn take_other_frame(&mut self, cx: &mut Context, frame: Frame) -> Result<(), Broken> {
        match frame {
            Frame::Credit(bytes) => self.sending.add_credit(bytes),
            Frame::Signal(number, grant) => self.take_signal(cx, number, grant),
            Frame::Atomic(update) => self.take_update(update),
            Frame::Answer(answer) => self.take_answer(cx, answer),
            Frame::Revoke(grant) => {
                self.party.revoked.raise(grant.index(), grant.0).then_some(()).ok_or(Broken)
            }
            Frame::Mark(number) => self.revocations.take_mark(number),
            Frame::Confirm(number) => self.revocations.take_confirmation(number),
            Frame::Open(rail) => {
                self.rails.open(rail);
                Ok(())
            }
            _ => Err(Broken),
        }
    }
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
