//! Messages that leave: one at a time and in order, within the receiver's credit.

use std::sync::Arc;

use super::complete::{complete, fail};
use super::stream::Stream;
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::batch::{Batch, Piece};
use crate::memory::span::Span;
use crate::memory::{Place, Spot};
use crate::op::gpus::{Attempt, Gathered, STALL_NS};
use crate::op::{Context, Extent, OpId, Queue, State, Transfer, Work};
use crate::shared::PeerState;
use crate::transport::Link;
use crate::wire::Broken;
use crate::wire::bulk::PASS_BYTES;
use crate::wire::frame::{Frame, MAX_WHOLE_BYTES, WORD_BYTES, framed_bytes};

/// No chunk but a message's last is shorter.
const MIN_CHUNK_BYTES: usize = 512;

pub(crate) struct Sender {
    /// Sends, and transfers that have only their trailing message left.
    queue: Queue,
    /// The bytes of frames that the peer has room for. While a message is begun, one word of it is
    /// kept for an `Abandon`.
    credit: usize,
    /// Of the first in the queue, once its `Begin` is written: how many bytes have followed.
    begun: Option<u64>,
    /// Of the first in the queue, if it is on a GPU: some bytes, and where they start in it.
    gathered: Option<(Gathered, u64)>,
    owes_abandon: bool,
    is_waiting: bool,
    sent_at: u64,
    peer: Arc<PeerState>,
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

impl Sender {
    pub(super) fn new(peer: Arc<PeerState>) -> Self {
        Self {
            queue: Queue::new(State::Send),
            credit: peer.terms.inbox_bytes as usize,
            begun: None,
            gathered: None,
            owes_abandon: false,
            is_waiting: false,
            sent_at: 0,
            peer,
        }
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        !self.queue.is_empty() || self.owes_abandon
    }

    /// When a message last made progress.
    pub(super) fn sent_at(&self) -> u64 {
        self.sent_at
    }

    #[inline(always)]
    pub fn credit(&self) -> usize {
        self.credit
    }

    pub(super) fn add_credit(&mut self, bytes: u32) -> Result<(), Broken> {
        self.credit += bytes as usize;
        if self.credit > self.peer.terms.inbox_bytes as usize { Err(Broken) } else { Ok(()) }
    }

    /// Counts messages whose last frame has been written, and takes this much of the credit.
    #[inline(always)]
    pub fn count(&mut self, frame_bytes: usize, messages: u64, payload_bytes: u64) {
        self.credit -= frame_bytes;
        self.peer.counters.messages_sent.add(messages);
        self.peer.counters.message_bytes_sent.add(payload_bytes);
    }

    #[inline]
    pub(super) fn push(&mut self, cx: &mut Context, id: OpId) {
        self.queue.push(&mut cx.ops, id);
    }

    /// Fails a message, however much of it has left.
    pub(super) fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        if self.queue.first() == Some(id) {
            self.owes_abandon |= self.begun.take().is_some();
            self.release_stage(cx);
        }
        self.queue.remove(&mut cx.ops, id);
        fail(cx, &self.peer, id, fault);
    }

    /// The peer is lost, and needs no word of a message that was given up.
    pub(super) fn close(&mut self) {
        self.owes_abandon = false;
    }

    pub(super) fn write(
        &mut self,
        cx: &mut Context,
        stream: &mut Stream,
        link: &mut dyn Link,
    ) -> usize {
        let (credit, mut work) = (self.credit, 0);
        if self.owes_abandon && stream.write(link, Frame::Abandon) {
            (self.owes_abandon, self.credit) = (false, credit - WORD_BYTES);
        }
        while !self.owes_abandon
            && credit - self.credit < PASS_BYTES as usize
            && let Some(id) = self.queue.first()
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
            let written = unsafe { self.write_next(stream, link, message.len, unsent) };
            let Some(is_sent) = written else {
                let is_news = !std::mem::replace(&mut self.is_waiting, true);
                self.peer.counters.back_pressure.add(is_news.into());
                break;
            };
            (self.is_waiting, self.sent_at, work) = (false, cx.now, work + 1);
            if is_sent {
                self.begun = None;
                self.release_stage(cx);
                self.queue.remove(&mut cx.ops, id);
                let op = &mut cx.ops[id];
                if matches!(op.request.work, Work::Send(_)) {
                    op.value = message.len;
                }
                self.count(0, 1, message.len);
                complete(cx, &self.peer, id);
            }
        }
        work
    }

    /// The next bytes of the first message, where the CPU can read them, unless that takes a while.
    #[inline]
    fn unsent(&mut self, cx: &mut Context, id: OpId, message: Extent) -> Attempt<Span> {
        let sent = self.begun.unwrap_or(0);
        let left = message.len - sent;
        let (Place::Gpu(gpu), 1..) = (message.start.place, left) else {
            return Ok(Some(Span::at(message.start.address + sent, left as usize)));
        };
        if let Some((gathered, start)) = &self.gathered {
            let (bytes, skipped) = (gathered.span(), (sent - start) as usize);
            if skipped < bytes.len {
                let outcome = cx.gpus.outcome(Some(gathered.launch)).transpose()?;
                return Ok(outcome.map(|()| bytes.skip(skipped)));
            }
            self.release_stage(cx);
        }
        if self.is_waiting && self.credit < framed_bytes(MAX_WHOLE_BYTES) + 2 * WORD_BYTES {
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
                (cx.ops[id].launch, self.gathered) = (Some(launch), Some((gathered, sent)));
            }
            (unused, _) => unused.into_iter().for_each(|gathered| cx.gpus.release(gathered)),
        }
        launch.map(|_| None)
    }

    /// Writes one frame of a message of `len` bytes, if it can, and says whether that was its last.
    ///
    /// # Safety
    ///
    /// `unsent` is readable.
    #[inline]
    unsafe fn write_next(
        &mut self,
        stream: &mut Stream,
        link: &mut dyn Link,
        len: u64,
        unsent: Span,
    ) -> Option<bool> {
        let (frame, payload) = match self.begun {
            None if len <= MAX_WHOLE_BYTES as u64 => {
                let bytes = framed_bytes(unsent.len);
                (bytes <= self.credit && stream.room(link, bytes).len > 0).then_some(())?;
                (Frame::Whole(unsent.len), unsent)
            }
            None => {
                let frame = Frame::Begin(len);
                (self.credit >= 2 * WORD_BYTES && stream.write(link, frame)).then_some(())?;
                (self.begun, self.credit) = (Some(0), self.credit - WORD_BYTES);
                return Some(false);
            }
            Some(sent) => {
                let least = framed_bytes(unsent.len.min(MIN_CHUNK_BYTES));
                let credit = self.credit.checked_sub(WORD_BYTES).filter(|&left| left >= least)?;
                let room = stream.room(link, least).len.min(credit).checked_sub(WORD_BYTES)?;
                let chunk = unsent.first(unsent.len.min(room / WORD_BYTES * WORD_BYTES));
                self.begun = Some(sent + chunk.len as u64);
                (Frame::Chunk(chunk.len), chunk)
            }
        };
        // SAFETY: The caller's promise.
        unsafe { stream.write_with(frame, payload) };
        self.credit -= framed_bytes(payload.len);
        Some(self.begun.is_none_or(|sent| sent == len))
    }

    fn release_stage(&mut self, cx: &mut Context) {
        if let Some((gathered, _)) = self.gathered.take() {
            cx.gpus.release(gathered);
        }
    }

    pub(super) fn release_stalled_stage(&mut self, cx: &mut Context) {
        // A GPU that is slower than the tick would otherwise never get a slot filled in time.
        let is_filled = |(it, _): &(Gathered, u64)| cx.gpus.outcome(Some(it.launch)).is_some();
        let has_stalled = self.is_waiting && cx.now >= self.sent_at + STALL_NS;
        if has_stalled && self.gathered.as_ref().is_some_and(is_filled) {
            self.release_stage(cx);
        }
    }
}
