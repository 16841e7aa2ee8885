//! A connected link: completions, doorbells, credits and stopping. Its worker owns it.

use std::mem;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

use super::RequestId;
use super::alarm::Alarm;
use super::inbox::Inbox;
use super::one_sided::Rdma;
use super::outbox::Outbox;
use super::send_queue::SendQueue;
use super::stop::Wish;
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::{Completion, Opcode, Segment, SendFlags};
use crate::transport::{Direction, Keyed, Lane, Link, OneSided, Registration, send_in_slot};

const MESSAGE: usize = Lane::Message as usize;
const BULK: usize = Lane::Bulk as usize;

/// The most completions that one call takes.
const POLL_BATCH: usize = 32;

/// An immediate holds the message lane's credits in its low half, the bulk lane's in its high one.
const BULK_CREDIT_SHIFT: u32 = 16;

/// What a link holds of the NIC, in the order in which it is given back.
pub(super) struct Hardware {
    pub queues: Box<dyn Queues>,
    pub _registration: Registration,
    /// One packet of zeros, which the peer's probe writes and reads.
    pub scratch: Registration,
    pub _memory: Mapping,
    pub alarm: Alarm,
}

/// How far stopping has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Drain {
    NotShut,
    /// So many markers have yet to be flushed.
    Markers(u8),
    /// Markers cannot tell, so the pairs must be reset.
    Blind,
}

/// A link over one pair of NICs. Dropping it needs no peer and no drain.
pub(crate) struct VerbsLink {
    pub(super) sends: [SendQueue; 2],
    outboxes: [Outbox; 2],
    inboxes: [Inbox; 2],
    /// Once there is one, nothing more is posted.
    fault: Option<Fault>,
    /// Whether something has happened since the last `poll`.
    has_news: bool,
    /// Set once the peer has broken the protocol.
    is_deaf: bool,
    drain: Drain,
    pub(super) rdma: Rdma,
    /// The peer's scratch memory, and the most bytes that one packet holds.
    full_packet: (Keyed, u32),
    completions: Box<[Completion; POLL_BATCH]>,
    hardware: Hardware,
}

impl VerbsLink {
    pub(super) fn new(
        hardware: Hardware,
        sends: [SendQueue; 2],
        outboxes: [Outbox; 2],
        inboxes: [Inbox; 2],
        max_piece_bytes: u32,
        full_packet: (Keyed, u32),
    ) -> Self {
        Self {
            rdma: Rdma::new(max_piece_bytes, outboxes[BULK].slot_count()),
            sends,
            outboxes,
            inboxes,
            fault: None,
            has_news: false,
            is_deaf: false,
            drain: Drain::NotShut,
            full_packet,
            completions: Box::new([Completion::default(); POLL_BATCH]),
            hardware,
        }
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.has_news |= self.fault.is_none();
        self.fault.get_or_insert(fault);
        self.sends.iter_mut().for_each(SendQueue::discard);
    }

    #[inline]
    fn check(&mut self, outcome: Result<(), Refused>) {
        if let Err(Refused { errno }) = outcome {
            self.fail(Fault::Os { errno });
        }
    }

    /// Takes one batch of completions, or after a failure, all that there are.
    #[inline]
    fn reap(&mut self) {
        // Read first: the completions that explain an alarm were there before it was raised.
        let is_alarmed = self.hardware.alarm.is_raised();
        match self.hardware.queues.poll(&mut *self.completions) {
            Some(0) if !is_alarmed => {}
            count => self.digest(count, is_alarmed),
        }
    }

    fn digest(&mut self, mut polled: Option<usize>, mut has_failed: bool) {
        // A flush is only an effect, and may be reported ahead of its cause.
        let mut cause = None;
        let mut has_note = false;
        while let Some(count @ 1..) = polled {
            self.has_news = true;
            for index in 0..count {
                let Completion { id, status, vendor_error, len, .. } = self.completions[index];
                let id = RequestId(id);
                if id.is_marker() {
                    if let Drain::Markers(left) = &mut self.drain {
                        *left -= 1;
                    }
                } else if status != Completion::SUCCESS {
                    has_failed = true;
                    if status != Completion::FLUSHED {
                        cause.get_or_insert(self.hardware.alarm.nic.fault(status, vendor_error));
                    }
                } else if !id.is_receive() {
                    self.sends[id.lane()].completed = id.number();
                } else if self.receive(id, index) {
                    has_note |= len == 0;
                } else {
                    (self.is_deaf, has_failed) = (true, true);
                    cause.get_or_insert(Fault::Protocol);
                }
            }
            if !has_failed {
                break;
            }
            polled = self.hardware.queues.poll(&mut *self.completions);
        }
        if has_failed || polled.is_none() {
            self.fail(cause.unwrap_or(Fault::LinkDown));
            if (polled.is_none() || self.hardware.alarm.is_mute())
                && let Drain::Markers(1..) = self.drain
            {
                (self.drain, self.has_news) = (Drain::Blind, true);
                self.hardware.alarm.wish(Wish::Reset);
            }
        } else if has_note {
            // A note's receive is back before its credits can be spent, which bounds the notes.
            self.repost(MESSAGE);
        }
    }

    /// Takes a filled receive and its credits, if it is one that the peer may send.
    #[inline]
    fn receive(&mut self, id: RequestId, index: usize) -> bool {
        let Completion { opcode, flags, len, immediate, .. } = self.completions[index];
        let (lane, credits) = (id.lane(), u32::from_be(immediate));
        let is_sound = !self.is_deaf
            && opcode == Completion::RECEIVED
            && flags & Completion::WITH_IMMEDIATE != 0
            && len <= self.outboxes[lane].slot_bytes
            && (len > 0 || lane == MESSAGE)
            && self.outboxes[MESSAGE].credit(credits & ((1 << BULK_CREDIT_SHIFT) - 1))
            && self.outboxes[BULK].credit(credits >> BULK_CREDIT_SHIFT);
        if is_sound {
            self.inboxes[lane].fill(id.number() as u32, len);
        }
        is_sound
    }

    #[inline]
    fn repost(&mut self, lane: usize) {
        if self.inboxes[lane].has_free() && self.fault.is_none() {
            let outcome = self.inboxes[lane].repost(&mut *self.hardware.queues);
            self.check(outcome);
        }
    }

    /// Rings a lane's doorbell if anything waits for it.
    #[inline]
    pub(super) fn ring(&mut self, lane: usize) {
        if self.sends[lane].staged() > 0 {
            let outcome = self.sends[lane].ring(&mut *self.hardware.queues);
            self.check(outcome);
        }
    }

    /// The credits that a send on this lane returns. Those of the message lane never travel on
    /// the bulk lane, where they could wait behind a transfer.
    #[inline]
    fn take_credits(&mut self, lane: usize) -> u32 {
        let bulk = mem::take(&mut self.inboxes[BULK].owed) << BULK_CREDIT_SHIFT;
        if lane == MESSAGE { bulk | mem::take(&mut self.inboxes[MESSAGE].owed) } else { bulk }
    }

    /// Writes a lone message straight into its WQE, if that is ours to write and nothing is in the way.
    #[inline(always)]
    fn send_directly(&mut self, head: u64, payload: &[u8]) -> bool {
        let Some(ring) = self.hardware.queues.send_ring(MESSAGE) else { return false };
        let credits = self.inboxes[BULK].owed << BULK_CREDIT_SHIFT | self.inboxes[MESSAGE].owed;
        let is_sent = self.fault.is_none()
            && self.outboxes[MESSAGE].has_credit()
            && self.sends[MESSAGE].send_directly(ring, head, payload, credits);
        if is_sent {
            self.outboxes[MESSAGE].spend_credit();
            self.take_credits(MESSAGE);
        }
        is_sent
    }

    /// Returns all credits on the message lane: with a staged slot if there is one, else in a note.
    fn return_credits(&mut self) {
        self.repost(MESSAGE);
        self.repost(BULK);
        let queue = &self.sends[MESSAGE];
        // A full queue holds a signalled request, whose completion brings us back here.
        if self.fault.is_some() || (queue.room() == 0 && queue.staged() == 0) {
            return;
        }
        let credits = self.take_credits(MESSAGE);
        let queue = &mut self.sends[MESSAGE];
        if queue.staged() > 0 {
            queue.piggyback(credits);
        } else {
            queue.push(Opcode::SendWithImmediate, Segment::default(), SendFlags::empty(), credits);
        }
    }

    /// Makes sure that a completion will vouch for all that a lane has posted, if need be by an
    /// empty write. A full queue holds a signalled request, so the caller comes back.
    fn ask_for_completion(&mut self, lane: usize) {
        let queue = &mut self.sends[lane];
        if queue.staged() == 0 && queue.room() > 0 && self.fault.is_none() {
            queue.push(Opcode::Write, Segment::default(), SendFlags::empty(), 0);
        }
        queue.signal_last();
        self.ring(lane);
    }

    /// The bulk lane's requests, slots among them: how many are posted, and how many have succeeded.
    #[cfg(test)]
    pub fn requests(&self) -> [u64; 2] {
        [self.sends[BULK].posted, self.sends[BULK].completed]
    }

    fn outcome(&self) -> Result<(), Fault> {
        self.fault.map_or(Ok(()), Err)
    }
}

impl Link for VerbsLink {
    #[inline]
    fn poll(&mut self) -> Result<bool, Fault> {
        self.reap();
        let had_news = mem::take(&mut self.has_news);
        self.outcome().map(|()| had_news)
    }

    fn slot_bytes(&self, lane: Lane) -> usize {
        self.outboxes[lane as usize].slot_bytes as usize
    }

    #[inline]
    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        self.outboxes[lane as usize].vacant(&self.sends[lane as usize])
    }

    #[inline]
    fn publish(&mut self, lane: Lane, len: usize) {
        let lane = lane as usize;
        // A send keeps its place behind writes by itself, but would overtake the data of a read.
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::FENCE, lane == BULK && self.rdma.is_reading(&self.sends[BULK]));
        let credits = self.take_credits(lane);
        self.outboxes[lane].publish(&mut self.sends[lane], len, flags, credits);
        if self.fault.is_some() {
            self.sends[lane].discard();
        } else if self.sends[lane].is_chain_full()
            || self.outboxes[lane].waits_for_doorbell(&self.sends[lane])
        {
            self.ring(lane);
        }
    }

    fn send_now(&mut self, head: u64, payload: &[u8]) -> bool {
        self.send_directly(head, payload) || send_in_slot(self, head, payload)
    }

    #[inline]
    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        self.inboxes[lane as usize].arrived()
    }

    #[inline]
    fn release(&mut self, lane: Lane) {
        self.inboxes[lane as usize].release();
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Fault> {
        if self.inboxes[MESSAGE].is_due() || self.inboxes[BULK].is_due() {
            self.return_credits();
        }
        // Doorbells come first, because a peer is waiting for them.
        self.ring(MESSAGE);
        self.ring(BULK);
        self.repost(MESSAGE);
        self.repost(BULK);
        self.outcome()
    }

    /// Messages are mostly unsignalled, so asking can cost an empty write. It never holds after
    /// a failure.
    fn is_flushed(&mut self) -> bool {
        self.reap();
        for lane in [MESSAGE, BULK] {
            if self.sends[lane].signalled < self.sends[lane].posted {
                self.ask_for_completion(lane);
            }
            self.ring(lane);
        }
        self.fault.is_none() && self.sends.iter().all(|queue| queue.completed == queue.posted)
    }

    fn arm(&mut self) -> bool {
        // A failure is kept, and is news if it is the first.
        let _ = self.flush();
        let outcome = self.hardware.queues.arm();
        self.check(outcome);
        self.reap();
        !self.has_news
    }

    fn disarm(&mut self) {
        self.hardware.queues.clear();
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        [(self.hardware.queues.wake_fd(), false)].into_iter().collect()
    }

    /// Tries both pairs, since the network may route them differently. A pair that is already
    /// waiting for an acknowledgement needs nothing more.
    fn probe(&mut self) {
        self.reap();
        for lane in [MESSAGE, BULK] {
            let queue = &self.sends[lane];
            if queue.signalled == queue.completed || queue.staged() > 0 {
                self.ask_for_completion(lane);
            }
        }
    }

    /// Through each pair.
    fn probe_with_full_packets(&mut self) -> u32 {
        let (Keyed { address, key }, (remote, len)) =
            (self.hardware.scratch.local(), self.full_packet);
        for lane in [MESSAGE, BULK] {
            for opcode in [Opcode::Write, Opcode::Read] {
                if self.fault.is_none() {
                    self.sends[lane].push_signalled(opcode, Segment { address, len, key }, remote);
                    self.ring(lane);
                }
            }
        }
        len
    }

    fn shut(&mut self) {
        if self.drain != Drain::NotShut {
            return;
        }
        self.fail(Fault::LinkDown);
        if self.hardware.alarm.nic.device.is_inherited() {
            return self.drain = Drain::Blind;
        }
        // The markers come first, since only the change of state is sure to flush them.
        let queues = &mut *self.hardware.queues;
        let is_marked = !self.hardware.alarm.is_mute()
            && self.inboxes.iter_mut().all(|inbox| inbox.post_marker(queues).is_ok())
            && self.sends.iter_mut().all(|queue| queue.post_marker(queues).is_ok());
        self.drain = if is_marked { Drain::Markers(4) } else { Drain::Blind };
        self.hardware.alarm.wish(if is_marked { Wish::Stop } else { Wish::Reset });
    }

    fn is_quiet(&mut self) -> bool {
        if let Drain::Markers(1..) = self.drain {
            self.reap();
        }
        let alarm = &self.hardware.alarm;
        let is_quiet = alarm.stop().is_quiet(self.drain == Drain::Markers(0))
            || (alarm.stop().is_refused() && alarm.nic.is_replaced());
        if is_quiet {
            alarm.wish(Wish::Nothing);
        }
        is_quiet
    }

    fn doorbells(&self) -> u64 {
        self.sends.iter().map(|queue| queue.doorbells).sum()
    }

    #[inline]
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }
}

impl OneSided for VerbsLink {
    fn max_piece_bytes(&self) -> u64 {
        self.rdma.max_piece_bytes.into()
    }

    unsafe fn post(
        &mut self,
        direction: Direction,
        batch: Batch<'_>,
        local: Keyed,
        remote: Keyed,
        local_is_host: bool,
    ) -> usize {
        if self.fault.is_some() {
            return 0;
        }
        let to = (&mut self.sends[BULK], &mut *self.hardware.queues as _);
        let (count, outcome) = self.rdma.post(to, direction, batch, [local, remote], local_is_host);
        self.check(outcome);
        count
    }

    fn name_posted(&mut self, id: u64) {
        self.rdma.name_posted(&self.sends[BULK], id);
    }

    fn next_completed(&mut self) -> Option<u64> {
        self.rdma.next_completed(&self.sends[BULK])
    }

    /// Every slot of the bulk lane is one, since it shares their queue pair.
    fn publish_fence(&mut self, len: usize) {
        self.publish(Lane::Bulk, len);
    }
}
