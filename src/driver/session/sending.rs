//! Messages that leave: one at a time and in order, within the receiver's credit.

use super::Session;
use crate::driver::context::Context;
use crate::driver::gpus::{Attempt, Gathered, STALL_NS};
use crate::driver::ops::{OpId, Queue, State};
use crate::driver::rail::Broken;
use crate::driver::request::{Extent, Sent, Transfer, Work};
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece};
use crate::memory::span::Span;
use crate::memory::window::Spot;
use crate::transport::Link;
use crate::wire::frame::{Frame, MAX_WHOLE_BYTES, WORD_BYTES, framed_bytes};
use crate::wire::parcel::PASS_BYTES;

/// No chunk but a message's last is shorter.
const MIN_CHUNK_BYTES: usize = 512;

pub(super) struct Sending {
    /// Sends, and transfers that have only their trailing message left.
    pub queue: Queue,
    /// The bytes of frames that the peer has room for. While a message is begun, one word of it is
    /// kept for an `Abandon`.
    credit: usize,
    max_credit: usize,
    /// Of the first in the queue, once its `Begin` is written: how many bytes have followed.
    begun: Option<u64>,
    /// Of the first in the queue, if it is on a GPU: some bytes, and where they start in it.
    gathered: Option<(Gathered, u64)>,
    owes_abandon: bool,
    is_waiting: bool,
    /// When a message, a signal or an update last made progress.
    pub sent_at: u64,
}

impl Sending {
    pub fn new(inbox_bytes: u32) -> Self {
        Self {
            queue: Queue::new(State::Send),
            credit: inbox_bytes as usize,
            max_credit: inbox_bytes as usize,
            begun: None,
            gathered: None,
            owes_abandon: false,
            is_waiting: false,
            sent_at: 0,
        }
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.queue.is_empty() || self.owes_abandon
    }

    pub fn add_credit(&mut self, bytes: u32) -> Result<(), Broken> {
        self.credit += bytes as usize;
        if self.credit > self.max_credit { Err(Broken) } else { Ok(()) }
    }

    fn release_stage(&mut self, cx: &mut Context) {
        if let Some((gathered, _)) = self.gathered.take() {
            cx.gpus.release(gathered);
        }
    }
}

fn message_of(work: &Work) -> Extent {
    match *work {
        Work::Send(extent) => extent,
        Work::Transfer(Transfer { trailer: Some((address, len)), .. }) => {
            Extent { start: Spot { address, place: Place::Host }, len: len.into() }
        }
        _ => unreachable!("only a message is queued for sending"),
    }
}

impl Session {
    /// Takes a short message at once, if nothing is ahead of it and there is room.
    #[inline(always)]
    pub fn try_send(&mut self, link: &mut dyn Link, message: &[u8]) -> Option<Sent> {
        let bytes = framed_bytes(message.len());
        let is_clear = !self.sending.has_frames() && self.refusal.is_none();
        if !is_clear || message.len() > MAX_WHOLE_BYTES || bytes > self.sending.credit {
            return None;
        }
        let sent = if self.stream.is_alone() {
            self.stream.send_alone(link, message).then_some(())?;
            self.sending.credit -= bytes;
            Sent::Now
        } else {
            // SAFETY: The payload is a slice.
            unsafe { self.write_whole(link, Span::of(message)) }.then_some(Sent::InNextPass)?
        };
        self.count_sent(1, message.len() as u64);
        Some(sent)
    }

    /// After `try_send`: where more whole messages may be written, for `add_burst` to account for
    /// before anything else is asked of this session.
    pub fn room_for_burst(&mut self) -> Span {
        let room = self.stream.unfilled();
        room.first(room.len.min(self.sending.credit))
    }

    pub fn add_burst(&mut self, frame_bytes: usize, messages: usize, payload_bytes: usize) {
        self.stream.extend(frame_bytes, messages);
        self.sending.credit -= frame_bytes;
        self.count_sent(messages as u64, payload_bytes as u64);
    }

    /// # Safety
    ///
    /// The payload is readable.
    #[inline(always)]
    unsafe fn write_whole(&mut self, link: &mut dyn Link, payload: Span) -> bool {
        let bytes = framed_bytes(payload.len);
        if bytes > self.sending.credit || self.stream.room(link, bytes) == 0 {
            return false;
        }
        // SAFETY: The caller's promise.
        unsafe { self.stream.write_with(Frame::Whole(payload.len), payload) };
        self.sending.credit -= bytes;
        true
    }

    #[inline(always)]
    fn count_sent(&self, messages: u64, len: u64) {
        self.party.counters.messages_sent.add(messages);
        self.party.counters.message_bytes_sent.add(len);
    }

    pub(super) fn write_messages(&mut self, cx: &mut Context, link: &mut dyn Link) -> usize {
        let credit = self.sending.credit;
        if self.sending.owes_abandon && self.stream.write(link, Frame::Abandon) {
            (self.sending.owes_abandon, self.sending.credit) = (false, credit - WORD_BYTES);
        }
        let mut work = 0;
        while !self.sending.owes_abandon
            && credit - self.sending.credit < PASS_BYTES as usize
            && let Some(id) = self.sending.queue.first()
        {
            let message = message_of(&cx.ops[id].request.work);
            let unsent = match self.unsent(cx, id, message) {
                Ok(Some(unsent)) => unsent,
                Ok(None) => break,
                Err(fault) => {
                    self.abort(cx, id, fault);
                    work += 1;
                    continue;
                }
            };
            // SAFETY: The port keeps the message alive, and a staging slot is ours until released.
            let Some(is_sent) = (unsafe { self.write_next(link, message.len, unsent) }) else {
                let is_news = !std::mem::replace(&mut self.sending.is_waiting, true);
                self.party.counters.back_pressure.add(is_news.into());
                break;
            };
            (self.sending.is_waiting, self.sending.sent_at) = (false, cx.now);
            work += 1;
            if is_sent {
                self.sending.begun = None;
                self.sending.release_stage(cx);
                self.sending.queue.remove(&mut cx.ops, id);
                let op = &mut cx.ops[id];
                if matches!(op.request.work, Work::Send(_)) {
                    op.value = message.len;
                }
                self.count_sent(1, message.len);
                self.complete(cx, id);
            }
        }
        work
    }

    /// The next bytes of the first message, where the CPU can read them, unless that takes a while.
    #[inline]
    fn unsent(&mut self, cx: &mut Context, id: OpId, message: Extent) -> Attempt<Span> {
        let state = &mut self.sending;
        let sent = state.begun.unwrap_or(0);
        let left = message.len - sent;
        let (Place::Gpu(gpu), 1..) = (message.start.place, left) else {
            return Ok(Some(Span::at(message.start.address + sent, left as usize)));
        };
        if let Some((gathered, start)) = &state.gathered {
            let (bytes, skipped) = (gathered.span(), (sent - start) as usize);
            if skipped < bytes.len {
                let outcome = cx.gpus.outcome(Some(gathered.launch)).transpose()?;
                return Ok(outcome.map(|()| bytes.skip(skipped)));
            }
            state.release_stage(cx);
        }
        if state.is_waiting && state.credit < framed_bytes(MAX_WHOLE_BYTES) + 2 * WORD_BYTES {
            return Ok(None);
        }
        let piece = Piece { source: sent, destination: 0, len: left.min(STAGE_BYTES as u64) };
        let mut gathered = None;
        // SAFETY: The port keeps the message alive, and the operation ends only after its launch.
        let launch = unsafe {
            cx.gpus.gather(gpu, Batch::single(piece), message.start.into(), &mut gathered)
        };
        match (gathered, launch) {
            (Some(gathered), Ok(Some(launch))) => {
                (cx.ops[id].launch, state.gathered) = (Some(launch), Some((gathered, sent)));
            }
            (unused, _) => unused.into_iter().for_each(|gathered| cx.gpus.release(gathered)),
        }
        launch?;
        Ok(None)
    }

    /// Writes one frame of a message of `len` bytes, if it can, and says whether that was its last.
    ///
    /// # Safety
    ///
    /// `unsent` is readable.
    #[inline]
    unsafe fn write_next(&mut self, link: &mut dyn Link, len: u64, unsent: Span) -> Option<bool> {
        let state = &mut self.sending;
        let Some(sent) = state.begun else {
            if len <= MAX_WHOLE_BYTES as u64 {
                // SAFETY: The caller's promise.
                return unsafe { self.write_whole(link, unsent) }.then_some(true);
            }
            let is_begun =
                state.credit >= 2 * WORD_BYTES && self.stream.write(link, Frame::Begin(len));
            is_begun.then_some(())?;
            (state.begun, state.credit) = (Some(0), state.credit - WORD_BYTES);
            return Some(false);
        };
        let least = framed_bytes(unsent.len.min(MIN_CHUNK_BYTES));
        let credit = state.credit.checked_sub(WORD_BYTES).filter(|&credit| credit >= least)?;
        let room = self.stream.room(link, least).min(credit).checked_sub(WORD_BYTES)?;
        let chunk = unsent.first(unsent.len.min(room / WORD_BYTES * WORD_BYTES));
        // SAFETY: The caller's promise.
        unsafe { self.stream.write_with(Frame::Chunk(chunk.len), chunk) };
        state.credit -= framed_bytes(chunk.len);
        state.begun = Some(sent + chunk.len as u64);
        Some(state.begun == Some(len))
    }

    /// Takes a message out of the queue, however much of it has left.
    pub(super) fn withdraw_message(&mut self, cx: &mut Context, id: OpId) {
        let state = &mut self.sending;
        if state.queue.first() == Some(id) {
            state.owes_abandon |= state.begun.take().is_some() && self.end.is_none();
            state.release_stage(cx);
        }
        state.queue.remove(&mut cx.ops, id);
    }

    pub(super) fn release_stalled_stage(&mut self, cx: &mut Context) {
        // A GPU that is slower than the tick would otherwise never get a slot filled in time.
        let is_filled =
            |(gathered, _): &(Gathered, u64)| cx.gpus.outcome(Some(gathered.launch)).is_some();
        let Sending { is_waiting, sent_at, gathered, .. } = &self.sending;
        if *is_waiting && cx.now >= sent_at + STALL_NS && gathered.as_ref().is_some_and(is_filled) {
            self.sending.release_stage(cx);
        }
    }
}
