//! Messages that arrive: matching them with receives, and giving credit for more.

use std::sync::Arc;

use super::complete::{complete, fail};
use super::inbox::Inbox;
use super::landing::Landing;
use super::stream::Stream;
use crate::error::Fault;
use crate::memory::Place;
use crate::memory::span::{Span, copy_payload};
use crate::op::{Context, Extent, Intake, OpId, Queue, State};
use crate::shared::PeerState;
use crate::transport::Link;
use crate::wire::Broken;
use crate::wire::bulk::PASS_BYTES;
use crate::wire::frame::{Frame, MAX_FRAME_BYTES, WORD_BYTES, framed_bytes};

/// A caller that takes this many messages in one pass is taken to post receives for more at once.
const BATCH_MESSAGES: u64 = 32;

pub(crate) struct Receiver {
    /// Receives that name this peer.
    posted: Queue,
    inbox: Inbox,
    /// The bytes of frames that the peer may still send, and those that we have room for again.
    peer_credit: usize,
    freed: usize,
    return_at: usize,
    /// What has yet to arrive of the message that the peer has begun.
    expected: u64,
    /// Where that message's `Begin` is, while it is in the inbox.
    begin_at: Option<usize>,
    /// Without one, chunks are dropped.
    landing: Option<Landing>,
    /// It comes before the inbox.
    returned: Option<Returned>,
    /// Why nothing more arrives.
    closed: Option<Fault>,
    /// The last receive was cancelled too late, so its message may be put back, even once the peer
    /// is lost.
    may_get_back: bool,
    is_in_backlog: bool,
    /// The peer's `has_message`.
    shows_message: bool,
    /// How many messages have met their receives in this pass.
    batch: u64,
    peer: Arc<PeerState>,
}

/// A message that has been put back, or the start of one whose rest is still to come.
struct Returned {
    /// The operation that keeps the bytes alive. It waits as a receive does, with no deadline.
    id: OpId,
    from: Extent,
    len: u64,
    /// How many of the bytes have landed again, once the message has met a receive.
    given: Option<u64>,
    is_abandoned: bool,
}

impl Receiver {
    pub(super) fn new(peer: Arc<PeerState>, inbox_bytes: u32) -> Self {
        let inbox_bytes = inbox_bytes as usize;
        Self {
            posted: Queue::new(State::Receive),
            inbox: Inbox::new(inbox_bytes),
            peer_credit: inbox_bytes,
            freed: 0,
            return_at: inbox_bytes / 4,
            expected: 0,
            begin_at: None,
            landing: None,
            returned: None,
            closed: None,
            may_get_back: false,
            is_in_backlog: false,
            shows_message: false,
            batch: 0,
            peer,
        }
    }

    /// Whether a message has arrived that no receive has taken whole.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.inbox.is_empty() || self.returned.is_some()
    }

    /// Whether a lost peer's messages have all been taken for good.
    pub(super) fn is_done(&self) -> bool {
        !self.has_backlog() && !self.may_get_back
    }

    pub(super) fn is_landing(&self) -> bool {
        self.landing.is_some()
    }

    #[inline(always)]
    fn has_receives(&self, cx: &Context) -> bool {
        !self.posted.is_empty() || !cx.any_receives.is_empty()
    }

    /// Whether the next frame must start a message, and no earlier message or receive is here.
    #[inline(always)]
    pub(super) fn is_clear(&self, cx: &Context) -> bool {
        !self.wants_more(cx) && !self.is_landing() && !self.has_backlog() && self.closed.is_none()
    }

    #[inline(always)]
    pub(super) fn wants_more(&self, cx: &Context) -> bool {
        self.has_receives(cx) || self.expected > 0
    }

    /// Whether a batch has used up the receives. What follows it then stays in the link until the
    /// next pass, which saves it a copy through the inbox if there are new ones by then.
    #[inline(always)]
    pub(super) fn has_had_enough(&self, cx: &Context) -> bool {
        self.batch >= BATCH_MESSAGES && !self.has_receives(cx)
    }

    #[inline(always)]
    pub fn peer_credit(&self) -> usize {
        self.peer_credit
    }

    /// Counts messages that have landed, and frames of this length that went past the inbox.
    #[inline(always)]
    pub fn count(&mut self, frame_bytes: usize, messages: u64, payload_bytes: u64) {
        (self.peer_credit, self.freed) = (self.peer_credit - frame_bytes, self.freed + frame_bytes);
        self.batch += messages;
        self.peer.counters.messages_received.add(messages);
        self.peer.counters.message_bytes_received.add(payload_bytes);
    }

    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.freed >= self.return_at
    }

    pub(super) fn return_credit(&mut self, stream: &mut Stream, link: &mut dyn Link) -> usize {
        if !stream.write(link, Frame::Credit(self.freed as u32)) {
            return 0;
        }
        self.peer_credit += std::mem::take(&mut self.freed);
        1
    }

    #[inline]
    pub(super) fn begin_pass(&mut self, cx: &mut Context) -> usize {
        self.batch = 0;
        if self.has_backlog() { self.drain(cx) } else { 0 }
    }

    #[inline]
    pub(super) fn post(&mut self, cx: &mut Context, id: OpId) {
        cx.stamp_receive(id);
        self.posted.push(&mut cx.ops, id);
        if self.has_backlog() || self.closed.is_some() {
            self.drain(cx);
        }
    }

    /// A receive that has met its message goes on, so that no message is lost.
    pub(super) fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        if self.returned.as_ref().is_some_and(|returned| returned.id == id) {
            self.drop_returned(cx, fault);
        } else if cx.ops[id].state == State::Receive {
            self.posted.remove(&mut cx.ops, id);
            fail(cx, &self.peer, id, fault);
        } else {
            self.may_get_back |= fault == Fault::Cancelled;
        }
    }

    /// The worker has taken this peer from its backlog, for a receive from any peer.
    pub fn leave_backlog(&mut self, cx: &mut Context) {
        self.is_in_backlog = false;
        self.drain(cx);
    }

    /// Takes a frame of a message, whose payload lies in an arrived slot.
    #[inline(always)]
    pub(super) fn take_frame(
        &mut self,
        cx: &mut Context,
        frame: Frame,
        payload: Span,
    ) -> Result<(), Broken> {
        self.peer_credit = self.peer_credit.checked_sub(framed_bytes(payload.len)).ok_or(Broken)?;
        let len = payload.len as u64;
        self.expected = match (frame, self.expected) {
            (Frame::Whole(_), 0) => 0,
            (Frame::Begin(len), 0) => len,
            (Frame::Chunk(_), left) if len == left => 0,
            (Frame::Chunk(_), left) if len < left && payload.len.is_multiple_of(WORD_BYTES) => {
                left - len
            }
            (Frame::Abandon, 1..) => {
                self.skip_unfinished();
                0
            }
            _ => return Err(Broken),
        };
        let mut at = None;
        if self.has_backlog() || !self.deliver(cx, frame, payload) {
            // SAFETY: The link keeps an arrived slot readable.
            at = Some(unsafe { self.inbox.push(frame, payload) });
            cx.ops.owes_wake |= matches!(frame, Frame::Begin(_) | Frame::Whole(_));
            self.show_backlog(cx);
        }
        if matches!(frame, Frame::Begin(_)) {
            self.begin_at = at;
        }
        Ok(())
    }

    /// Makes sure that no receive meets the message that will never be whole.
    fn skip_unfinished(&mut self) {
        match (self.begin_at.take(), &mut self.returned) {
            _ if self.expected == 0 => {}
            (Some(at), _) => self.inbox.replace(at, Frame::Abandon),
            (None, Some(returned)) => returned.is_abandoned |= returned.from.len < returned.len,
            (None, None) => {}
        }
    }

    /// Delivers what has arrived, as far as there are receives.
    #[inline(never)]
    pub fn drain(&mut self, cx: &mut Context) -> usize {
        let (mut frames, mut bytes) = (0, 0);
        while bytes < PASS_BYTES as usize
            && let Some(len) = self.deliver_next(cx)
        {
            (frames, bytes) = (frames + 1, bytes + len);
        }
        self.launch(cx);
        if let Some(cause) = self.closed.filter(|_| !self.has_backlog()) {
            self.give_up(cx, cause);
            while let Some(id) = self.posted.first() {
                self.abort(cx, id, cause);
            }
        }
        self.show_backlog(cx);
        frames
    }

    /// Returns how many bytes it delivered, unless it has to wait.
    #[inline]
    fn deliver_next(&mut self, cx: &mut Context) -> Option<usize> {
        // A message that is landing from the inbox finishes first.
        if self.returned.as_ref().is_some_and(|it| it.given.is_some() || !self.is_landing()) {
            return self.deliver_returned(cx);
        }
        let (frame, payload, at) = self.inbox.peek()?;
        self.deliver(cx, frame, payload).then_some(())?;
        self.inbox.pop(payload.len);
        self.begin_at.take_if(|begin_at| *begin_at == at);
        Some(framed_bytes(payload.len))
    }

    /// Lets other threads see whether a message waits for a receive.
    #[inline]
    fn show_backlog(&mut self, cx: &mut Context) {
        let has_message = self.has_backlog() && !self.is_landing();
        if std::mem::replace(&mut self.shows_message, has_message) != has_message {
            self.peer.counters.has_message.set(has_message.into());
            let peers = &cx.waker.counters.peers_with_messages;
            peers.set(if has_message { peers.get() + 1 } else { peers.get() - 1 });
            cx.ops.owes_wake |= has_message;
        }
    }

    /// The peer is lost, so nothing more arrives.
    pub(super) fn close(&mut self, cx: &mut Context, cause: Fault) {
        self.closed = Some(cause);
        self.skip_unfinished();
        self.drain(cx);
    }

    /// Discards a lost peer's messages.
    pub fn forget_messages(&mut self, cx: &mut Context) {
        if let Some(cause) = self.closed {
            self.drop_returned(cx, cause);
            self.inbox.clear();
            self.may_get_back = false;
            self.drain(cx);
        }
    }

    /// Makes a message the next one again. It is whole in `from`, or is landing there.
    pub(super) fn put_back(&mut self, cx: &mut Context, id: OpId, from: Extent, is_whole: bool) {
        let is_there = |it: &Landing| it.intake.into.start == from.start && it.landed <= from.len;
        let landing = self.landing.take_if(|landing| !is_whole && is_there(landing));
        let (held, len) = landing.as_ref().map_or((from.len, from.len), |it| (it.landed, it.len));
        match &mut self.returned {
            _ if !is_whole && landing.is_none() => complete(cx, &self.peer, id),
            Some(earlier) if landing.is_some() && earlier.given.is_some() => {
                earlier.given = None;
                complete(cx, &self.peer, id);
            }
            Some(_) => fail(cx, &self.peer, id, Fault::Abandoned),
            place @ None => {
                let from = Extent { len: held, ..from };
                *place = Some(Returned { id, from, len, given: None, is_abandoned: false });
                cx.ops[id].state = State::Receive;
            }
        }
        if let Some(landing) = landing {
            fail(cx, &self.peer, landing.id, Fault::Cancelled);
        }
        self.drain(cx);
    }

    #[cold]
    fn deliver_returned(&mut self, cx: &mut Context) -> Option<usize> {
        let &Returned { id, from, len, given, is_abandoned } = self.returned.as_ref()?;
        if is_abandoned && given.is_none() {
            self.drop_returned(cx, Fault::Abandoned);
            return Some(0);
        }
        if given.is_none() {
            self.begin(cx, len)?;
        }
        let given = *self.returned.as_mut()?.given.get_or_insert(0);
        let part = (from.len - given).min((MAX_FRAME_BYTES - WORD_BYTES) as u64);
        self.land(cx, Span::at(from.start.address + given, part as usize)).then_some(())?;
        self.returned.as_mut()?.given = Some(given + part);
        if self.returned.take_if(|_| given + part == from.len).is_some() {
            cx.ops[id].state = State::Busy;
            complete(cx, &self.peer, id);
        }
        Some(part as usize)
    }

    /// Drops the message that was put back, and fails a receive that has begun to take it.
    fn drop_returned(&mut self, cx: &mut Context, fault: Fault) {
        let Some(Returned { id, given, .. }) = self.returned.take() else { return };
        if given.is_some() {
            self.give_up(cx, fault);
        }
        cx.ops[id].state = State::Busy;
        fail(cx, &self.peer, id, fault);
    }

    /// Hands a frame to its receive. Returns `false` if it has to wait, and then nothing happened
    /// that a second call would repeat.
    #[inline(always)]
    fn deliver(&mut self, cx: &mut Context, frame: Frame, payload: Span) -> bool {
        let is_delivered = match frame {
            Frame::Whole(len) if !self.is_landing() => {
                let Some(id) = self.match_receive(cx, len as u64) else { return false };
                let Intake { into: Extent { start, .. }, reduce, .. } = cx.ops[id].intake();
                if start.place == Place::Host && reduce.is_none() {
                    // SAFETY: The port keeps the receive's memory alive, and the message fits it.
                    unsafe { copy_payload(payload, start.address as *mut u8) };
                    cx.ops[id].value = len as u64;
                    self.count(0, 1, len as u64);
                    cx.ops.finish(id);
                    true
                } else {
                    self.landing = Some(Landing::new(cx, id, len as u64));
                    self.land(cx, payload)
                }
            }
            Frame::Begin(len) => self.begin(cx, len).is_some(),
            Frame::Abandon => {
                self.give_up(cx, Fault::Abandoned);
                true
            }
            _ => self.land(cx, payload),
        };
        self.freed += if is_delivered { framed_bytes(payload.len) } else { 0 };
        is_delivered
    }

    /// Starts to land a message, if there is a receive for it.
    #[inline(never)]
    fn begin(&mut self, cx: &mut Context, len: u64) -> Option<()> {
        let id = self.match_receive(cx, len)?;
        (self.landing, self.may_get_back) = (Some(Landing::new(cx, id, len)), false);
        Some(())
    }

    /// Takes the oldest receive that can hold a message of this length. Those that cannot fail.
    #[inline(always)]
    fn match_receive(&mut self, cx: &mut Context, len: u64) -> Option<OpId> {
        loop {
            let id = match (self.posted.first(), cx.any_receives.first()) {
                (Some(own), any) if any.is_none_or(|any| cx.ops[own].stamp < cx.ops[any].stamp) => {
                    self.posted.remove(&mut cx.ops, own);
                    own
                }
                (_, Some(any)) => {
                    cx.any_receives.remove(&mut cx.ops, any);
                    if !cx.ops.claim(any) {
                        continue;
                    }
                    cx.ops[any].request.peer = self.peer.id;
                    any
                }
                _ => {
                    if !std::mem::replace(&mut self.is_in_backlog, true) {
                        cx.backlog.push_back(self.peer.id);
                    }
                    return None;
                }
            };
            let intake = cx.ops[id].intake();
            let fault = match intake.reduce {
                _ if len > intake.into.len => Fault::TooShort { needed: len },
                Some((_, element)) if !len.is_multiple_of(element.size() as u64) => {
                    Fault::Misaligned
                }
                _ => return Some(id),
            };
            fail(cx, &self.peer, id, fault);
        }
    }

    /// Lands the next bytes of a message. Returns `false` if its GPU has no room now.
    #[inline(never)]
    fn land(&mut self, cx: &mut Context, payload: Span) -> bool {
        match self.landing.as_mut().map(|landing| landing.land(cx, payload)) {
            Some(Ok(None)) => return false,
            Some(Err(fault)) => self.give_up(cx, fault),
            _ => {}
        }
        if let Some(Landing { id, len, .. }) = self.landing.take_if(|it| it.landed == it.len) {
            cx.ops[id].value = len;
            self.count(0, 1, len);
            complete(cx, &self.peer, id);
        }
        true
    }

    /// Has a GPU take what is staged for it, before the worker does anything else.
    #[inline(always)]
    pub(super) fn launch(&mut self, cx: &mut Context) {
        if let Some(Err(fault)) = self.landing.as_mut().map(|landing| landing.launch(cx)) {
            self.give_up(cx, fault);
        }
    }

    /// Fails the receive that is taking a message. The rest of the message is dropped.
    pub(super) fn give_up(&mut self, cx: &mut Context, fault: Fault) {
        if let Some(mut landing) = self.landing.take() {
            let fault = landing.launch(cx).err().unwrap_or(fault);
            fail(cx, &self.peer, landing.id, fault);
        }
    }
}
