//! Messages that arrive: matching them with receives, landing them, and giving credit for more.
//!
//! A receive's port keeps its memory alive until it completes. Every `unsafe` block here rests on
//! that, and on the message being no longer than the receive.

use super::Session;
use super::inbox::Inbox;
use crate::driver::context::Context;
use crate::driver::ops::{Op, OpId, Queue, State};
use crate::driver::rail::Broken;
use crate::driver::request::{Extent, Intake, Work};
use crate::error::Fault;
use crate::gpu::copier::{STAGE_BYTES, Stage};
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece};
use crate::memory::span::{Span, copy_payload};
use crate::reduce::combine;
use crate::transport::Link;
use crate::wire::frame::{Frame, MAX_FRAME_BYTES, WORD_BYTES, framed_bytes};
use crate::wire::parcel::PASS_BYTES;

/// A caller that takes this many messages in one pass is taken to post receives for more at once.
const BATCH_MESSAGES: u64 = 32;

pub(super) struct Receiving {
    /// Receives that name this peer.
    pub posted: Queue,
    inbox: Inbox,
    /// The bytes of frames that the peer may still send, and those that we have room for again.
    peer_credit: usize,
    freed: usize,
    return_at: usize,
    /// What has yet to arrive of the message that the peer has begun.
    expected: u64,
    /// Where that message's `Begin` is, while it is in the inbox.
    begin_at: Option<usize>,
    /// The receive that is taking a message. Without one, chunks are dropped.
    landing: Option<Landing>,
    /// It comes before the inbox.
    returned: Option<Returned>,
    /// The last receive was cancelled too late, so its message may be put back, even once the peer
    /// is lost.
    pub may_get_back: bool,
    is_in_backlog: bool,
    /// The peer's `has_message`.
    shows_message: bool,
    /// How many messages have met their receives in this pass.
    pub batch: u64,
}

struct Landing {
    id: OpId,
    intake: Intake,
    len: u64,
    landed: u64,
    /// For a GPU, the staging slot that has the last so many of the landed bytes. It is launched
    /// before the session does anything else.
    staged: Option<(Stage, usize)>,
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

impl Receiving {
    pub fn new(inbox_bytes: u32) -> Self {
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
            may_get_back: false,
            is_in_backlog: false,
            shows_message: false,
            batch: 0,
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.inbox.is_empty() || self.returned.is_some()
    }

    #[inline]
    pub fn is_in_mid_message(&self) -> bool {
        self.expected > 0
    }

    pub fn is_landing(&self) -> bool {
        self.landing.is_some()
    }

    #[inline]
    pub fn owes_credit(&self) -> bool {
        self.freed >= self.return_at
    }

    /// Whether the next frame must start a message, and no earlier message is still here.
    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        self.expected == 0 && self.landing.is_none() && !self.has_backlog()
    }

    #[inline(always)]
    pub fn peer_credit(&self) -> usize {
        self.peer_credit
    }

    /// Accounts for frames that went straight to their receives.
    #[inline(always)]
    pub fn pass_through(&mut self, bytes: usize) {
        (self.peer_credit, self.freed) = (self.peer_credit - bytes, self.freed + bytes);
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
}

#[inline(always)]
fn intake_of(op: &Op) -> &Intake {
    let Work::Receive(intake) = &op.request.work else { unreachable!("it is a receive") };
    intake
}

impl Session {
    fn queue_receive(&mut self, cx: &mut Context, id: OpId) {
        cx.stamp_receive(id);
        self.receiving.posted.push(&mut cx.ops, id);
    }

    pub fn post_receive(&mut self, cx: &mut Context, id: OpId) {
        self.queue_receive(cx, id);
        if self.receiving.has_backlog() || self.end.is_some() {
            self.drain_inbox(cx);
        }
    }

    #[inline(always)]
    pub(super) fn has_receives(&self, cx: &Context) -> bool {
        !self.receiving.posted.is_empty()
            || !cx.any_receives.is_empty()
            || cx.express.awaits(self.peer)
    }

    /// Whether a batch has used up the receives. What follows it then stays in the link until the
    /// next pass, which saves it a copy through the inbox if there are new ones by then.
    #[inline(always)]
    pub(super) fn has_had_enough(&self, cx: &Context) -> bool {
        self.receiving.batch >= BATCH_MESSAGES && !self.has_receives(cx)
    }

    /// The driver has taken this session from its backlog, for a receive from any peer.
    pub fn leave_backlog(&mut self, cx: &mut Context) {
        self.receiving.is_in_backlog = false;
        self.drain_inbox(cx);
    }

    #[inline(always)]
    pub(super) fn take_message_frame(
        &mut self,
        cx: &mut Context,
        frame: Frame,
        payload: Span,
    ) -> Result<(), Broken> {
        let state = &mut self.receiving;
        state.peer_credit =
            state.peer_credit.checked_sub(framed_bytes(payload.len)).ok_or(Broken)?;
        let len = payload.len as u64;
        state.expected = match (frame, state.expected) {
            (Frame::Whole(_), 0) => 0,
            (Frame::Begin(len), 0) => len,
            (Frame::Chunk(_), left) if len == left => 0,
            (Frame::Chunk(_), left) if len < left && payload.len.is_multiple_of(WORD_BYTES) => {
                left - len
            }
            (Frame::Abandon, 1..) => {
                state.skip_unfinished();
                0
            }
            _ => return Err(Broken),
        };
        if self.receiving.has_backlog() || !self.deliver(cx, frame, payload) {
            // SAFETY: The payload lies in an arrived slot.
            let at = unsafe { self.receiving.inbox.push(frame, payload) };
            if matches!(frame, Frame::Begin(_)) {
                self.receiving.begin_at = Some(at);
            }
            cx.ops.owes_wake |= matches!(frame, Frame::Begin(_) | Frame::Whole(_));
            self.show_backlog(cx);
        } else if matches!(frame, Frame::Begin(_)) {
            self.receiving.begin_at = None;
        }
        Ok(())
    }

    /// Delivers from the inbox, as far as there are receives.
    #[inline(never)]
    pub(super) fn drain_inbox(&mut self, cx: &mut Context) -> usize {
        let (mut frames, mut bytes) = (0, 0);
        while bytes < PASS_BYTES as usize
            && self.is_returned_next()
            && let Some(len) = self.deliver_returned(cx)
        {
            (frames, bytes) = (frames + 1, bytes + len);
        }
        while bytes < PASS_BYTES as usize
            && !self.is_returned_next()
            && let Some((frame, payload, at)) = self.receiving.inbox.peek()
            && self.deliver(cx, frame, payload)
        {
            self.receiving.inbox.pop(payload.len);
            self.receiving.begin_at.take_if(|begin_at| *begin_at == at);
            (frames, bytes) = (frames + 1, bytes + framed_bytes(payload.len));
        }
        self.launch_landing(cx);
        if let Some(cause) =
            self.refusal.filter(|_| self.end.is_some() && !self.receiving.has_backlog())
        {
            self.give_up_landing(cx, cause);
            while let Some(id) = self.receiving.posted.first() {
                self.receiving.posted.remove(&mut cx.ops, id);
                self.fail(cx, id, cause);
            }
        }
        self.show_backlog(cx);
        frames
    }

    /// Lets other threads see whether a message waits for a receive.
    #[inline]
    fn show_backlog(&mut self, cx: &mut Context) {
        let has_message = self.receiving.has_backlog() && self.receiving.landing.is_none();
        if std::mem::replace(&mut self.receiving.shows_message, has_message) != has_message {
            self.party.counters.has_message.set(has_message.into());
            let peers = &cx.hub.mailboxes[cx.index].counters.peers_with_messages;
            peers.set(if has_message { peers.get() + 1 } else { peers.get() - 1 });
            cx.ops.owes_wake |= has_message;
        }
    }

    /// The peer is lost, so nothing more arrives.
    pub(super) fn close_inbox(&mut self, cx: &mut Context) {
        while cx.express.peer == self.peer
            && let Some(id) = cx.express.admit(&mut cx.ops)
        {
            self.queue_receive(cx, id);
        }
        self.receiving.skip_unfinished();
        self.drain_inbox(cx);
    }

    /// Discards a lost peer's messages.
    pub fn forget_messages(&mut self, cx: &mut Context) {
        if self.end.is_some() {
            self.drop_returned(cx, self.refusal.unwrap_or(Fault::PeerClosed));
            self.receiving.inbox.clear();
            self.receiving.may_get_back = false;
            self.drain_inbox(cx);
        }
    }

    /// Makes a message the next one again. It is whole in `from`, or is landing there.
    pub(super) fn put_back(&mut self, cx: &mut Context, id: OpId, from: Extent, is_whole: bool) {
        let state = &mut self.receiving;
        let is_there = |landing: &mut Landing| {
            landing.intake.into.start == from.start && landing.landed <= from.len
        };
        let landing = state.landing.take_if(|landing| !is_whole && is_there(landing));
        let (held, len) = landing.as_ref().map_or((from.len, from.len), |it| (it.landed, it.len));
        match &mut state.returned {
            _ if !is_whole && landing.is_none() => self.complete(cx, id),
            Some(earlier) if landing.is_some() && earlier.given.is_some() => {
                earlier.given = None;
                self.complete(cx, id);
            }
            Some(_) => self.fail(cx, id, Fault::Abandoned),
            place @ None => {
                let from = Extent { len: held, ..from };
                *place = Some(Returned { id, from, len, given: None, is_abandoned: false });
                cx.ops[id].state = State::Receive;
            }
        }
        if let Some(landing) = landing {
            self.fail(cx, landing.id, Fault::Cancelled);
        }
        self.drain_inbox(cx);
    }

    /// A message that is landing from the inbox finishes first.
    #[inline]
    fn is_returned_next(&self) -> bool {
        let Receiving { returned, landing, .. } = &self.receiving;
        returned.as_ref().is_some_and(|returned| returned.given.is_some() || landing.is_none())
    }

    /// Lands some of what was put back. Returns how much, unless it has to wait.
    #[cold]
    fn deliver_returned(&mut self, cx: &mut Context) -> Option<usize> {
        let &Returned { from, len, given, is_abandoned, .. } = self.receiving.returned.as_ref()?;
        if is_abandoned && given.is_none() {
            self.drop_returned(cx, Fault::Abandoned);
            return Some(0);
        }
        if given.is_none() {
            let id = self.match_receive(cx, len)?;
            self.begin_landing(cx, id, len);
        }
        let given = *self.receiving.returned.as_mut()?.given.get_or_insert(0);
        let part = (from.len - given).min((MAX_FRAME_BYTES - WORD_BYTES) as u64);
        let payload = Span { ptr: (from.start.address + given) as *mut u8, len: part as usize };
        self.land(cx, payload).then_some(())?;
        self.receiving.returned.as_mut()?.given = Some(given + part);
        if let Some(Returned { id, .. }) =
            self.receiving.returned.take_if(|_| given + part == from.len)
        {
            cx.ops[id].state = State::Busy;
            self.complete(cx, id);
        }
        Some(part as usize)
    }

    /// Drops the message that was put back, and fails a receive that has begun to take it.
    pub(super) fn drop_returned(&mut self, cx: &mut Context, fault: Fault) {
        let Some(Returned { id, given, .. }) = self.receiving.returned.take() else { return };
        if given.is_some() {
            self.give_up_landing(cx, fault);
        }
        cx.ops[id].state = State::Busy;
        self.fail(cx, id, fault);
    }

    /// Hands a frame to its receive. Returns `false` if it has to wait, and then nothing happened
    /// that a second call would repeat.
    #[inline(always)]
    fn deliver(&mut self, cx: &mut Context, frame: Frame, payload: Span) -> bool {
        let is_delivered = match frame {
            Frame::Whole(len) if self.receiving.landing.is_none() => {
                let Some(id) = self.match_receive(cx, len as u64) else { return false };
                let Intake { into: Extent { start, .. }, reduce, .. } = intake_of(&cx.ops[id]);
                if start.place == Place::Host && reduce.is_none() {
                    // SAFETY: See the top of this module. The payload is in a slot or the inbox.
                    unsafe { copy_payload(payload, start.address as *mut u8) };
                    cx.ops[id].value = len as u64;
                    self.count_received(1, len as u64);
                    cx.ops.finish(id);
                    true
                } else {
                    self.begin_landing(cx, id, len as u64);
                    self.land(cx, payload)
                }
            }
            _ => self.deliver_part(cx, frame, payload),
        };
        if is_delivered {
            self.receiving.freed += framed_bytes(payload.len);
        }
        is_delivered
    }

    #[inline(never)]
    fn deliver_part(&mut self, cx: &mut Context, frame: Frame, payload: Span) -> bool {
        match frame {
            Frame::Begin(len) => {
                let Some(id) = self.match_receive(cx, len) else { return false };
                self.begin_landing(cx, id, len);
            }
            Frame::Abandon => self.give_up_landing(cx, Fault::Abandoned),
            _ => return self.land(cx, payload),
        }
        true
    }

    /// Takes the oldest receive that can hold a message of this length. Those that cannot fail.
    #[inline(always)]
    fn match_receive(&mut self, cx: &mut Context, len: u64) -> Option<OpId> {
        loop {
            let (own, any) = (self.receiving.posted.first(), cx.any_receives.first());
            let id = match (own, any) {
                (Some(own), any) if any.is_none_or(|any| cx.ops[own].stamp < cx.ops[any].stamp) => {
                    self.receiving.posted.remove(&mut cx.ops, own);
                    own
                }
                (_, Some(any)) => {
                    cx.any_receives.remove(&mut cx.ops, any);
                    if !cx.ops.claim(any) {
                        continue;
                    }
                    cx.ops[any].request.peer = self.peer;
                    any
                }
                _ if cx.express.awaits(self.peer) => {
                    let id = cx.express.admit(&mut cx.ops)?;
                    cx.ops[id].request.peer = self.peer;
                    id
                }
                _ => {
                    if !std::mem::replace(&mut self.receiving.is_in_backlog, true) {
                        cx.backlog.push_back(self.peer.index());
                    }
                    return None;
                }
            };
            let intake = intake_of(&cx.ops[id]);
            match intake.reduce {
                _ if len > intake.into.len => self.fail(cx, id, Fault::TooShort { needed: len }),
                Some((_, element)) if !len.is_multiple_of(element.size() as u64) => {
                    self.fail(cx, id, Fault::Misaligned);
                }
                _ => return Some(id),
            }
        }
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, messages: u64, bytes: u64) {
        self.receiving.batch += messages;
        self.party.counters.messages_received.add(messages);
        self.party.counters.message_bytes_received.add(bytes);
    }

    #[inline(never)]
    fn begin_landing(&mut self, cx: &mut Context, id: OpId, len: u64) {
        let intake = *intake_of(&cx.ops[id]);
        cx.ops[id].stamp = cx.now;
        self.receiving.may_get_back = false;
        self.receiving.landing = Some(Landing { id, intake, len, landed: 0, staged: None });
    }

    /// Lands the next bytes of a message. Returns `false` if its GPU has no room now.
    #[inline(never)]
    fn land(&mut self, cx: &mut Context, payload: Span) -> bool {
        let Some(landing) = &mut self.receiving.landing else { return true };
        let Intake { into, reduce, .. } = landing.intake;
        let to = into.start.skip(landing.landed);
        match (to.place, reduce) {
            _ if payload.len == 0 => {}
            // SAFETY: See the top of this module. The payload is in a slot or the inbox.
            (Place::Host, None) => unsafe { copy_payload(payload, to.address as *mut u8) },
            // SAFETY: As above. Chunks are whole words and the message is whole elements.
            (Place::Host, Some(how)) => unsafe {
                combine(how, payload.ptr, to.address as *mut u8, payload.len);
            },
            (Place::Gpu(gpu), _) => {
                if landing.staged.is_none() {
                    match cx.gpus.stage(gpu, size_of::<[u32; 2]>()) {
                        Ok(Some(stage)) => landing.staged = Some((stage, 0)),
                        Ok(None) => return false,
                        Err(fault) => {
                            self.give_up_landing(cx, fault);
                            return true;
                        }
                    }
                }
                if let Some((stage, filled)) = &mut landing.staged {
                    // SAFETY: The staging slot is leased, and is launched before it is this full.
                    unsafe {
                        copy_payload(payload, stage.span.skip(*filled).first(payload.len).ptr)
                    };
                    *filled += payload.len;
                }
            }
        }
        landing.landed += payload.len as u64;
        cx.ops[landing.id].stamp = cx.now;
        let is_whole = landing.landed == landing.len;
        let filled = landing.staged.as_ref().map_or(0, |&(_, filled)| filled);
        if is_whole || filled + MAX_FRAME_BYTES > STAGE_BYTES {
            self.launch_landing(cx);
        }
        if let Some(Landing { id, len, .. }) = self.receiving.landing.take_if(|_| is_whole) {
            cx.ops[id].value = len;
            self.count_received(1, len);
            self.complete(cx, id);
        }
        true
    }

    /// Has the GPU take what is staged.
    #[inline(always)]
    pub(super) fn launch_landing(&mut self, cx: &mut Context) {
        if self.receiving.landing.as_ref().is_some_and(|landing| landing.staged.is_some()) {
            self.launch_staged(cx);
        }
    }

    fn launch_staged(&mut self, cx: &mut Context) {
        let Some(Landing { id, intake, landed, staged, .. }) = &mut self.receiving.landing else {
            return;
        };
        let (Some((stage, filled)), Place::Gpu(gpu)) = (staged.take(), intake.into.start.place)
        else {
            return;
        };
        let len = filled as u64;
        let batch = Batch::single(Piece { source: 0, destination: *landed - len, len });
        // SAFETY: See the top of this module. The port checked the alignment for a reduction.
        match unsafe {
            cx.gpus.scatter((gpu, stage), batch, intake.into.start.address, intake.reduce)
        } {
            Ok(launch) => cx.ops[*id].launch = Some(launch),
            Err(fault) => self.give_up_landing(cx, fault),
        }
    }

    /// Fails the receive that is taking a message. The rest of the message is dropped.
    pub(super) fn give_up_landing(&mut self, cx: &mut Context, fault: Fault) {
        self.launch_landing(cx);
        if let Some(landing) = self.receiving.landing.take() {
            self.fail(cx, landing.id, fault);
        }
    }

    pub(super) fn return_credit(&mut self, link: &mut dyn Link) -> usize {
        let state = &mut self.receiving;
        if !self.stream.write(link, Frame::Credit(state.freed as u32)) {
            return 0;
        }
        state.peer_credit += std::mem::take(&mut state.freed);
        1
    }
}
