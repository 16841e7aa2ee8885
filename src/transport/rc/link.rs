//! A connected link: completions, doorbells, credits and stopping. Its worker owns it.

use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

use super::alarm::Alarm;
use super::inbox::Inbox;
use super::one_sided::{Rdma, first_wqe};
use super::outbox::Outbox;
use super::reads::Reads;
use super::send_queue::SendQueue;
use super::stop::Wish;
use super::{FIRST_READ_PAIR, RequestId};
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::{Completion, Opcode, Segment, SendFlags};
use crate::transport::{
    Direction, Keyed, Lane, Link, OneSided, RdmaWqe, Registration, send_in_slot,
};

const MESSAGE: usize = Lane::Message as usize;
const BULK: usize = Lane::Bulk as usize;

/// The most completions that one call takes.
const POLL_BATCH: usize = 32;

/// An immediate holds the message lane's credits in its low half, the bulk lane's in its high one.
const BULK_CREDIT_SHIFT: u32 = 16;

/// A bulk slot this long takes longer to copy than a doorbell does. It leaves at once, and so does
/// its credit, so that the two ends copy at the same time and not in turns.
const LONG_SLOT_BYTES: usize = 16 << 10;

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
    Markers(usize),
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
    rdma: Rdma,
    reads: Reads,
    /// The peer's scratch memory, and the most bytes that one packet holds.
    full_packet: (Keyed, u32),
    completions: Box<[Completion; POLL_BATCH]>,
    hardware: Hardware,
}

impl VerbsLink {
    pub(super) fn new(
        hardware: Hardware,
        (sends, reads): ([SendQueue; 2], Reads),
        outboxes: [Outbox; 2],
        inboxes: [Inbox; 2],
        max_piece_bytes: u32,
        full_packet: (Keyed, u32),
    ) -> Self {
        Self {
            rdma: Rdma::new(max_piece_bytes, outboxes[BULK].slot_count()),
            sends,
            reads,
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

    fn pairs(&self) -> Range<usize> {
        0..FIRST_READ_PAIR + self.reads.queues.len()
    }

    #[inline(always)]
    fn queue(&mut self, pair: usize) -> &mut SendQueue {
        self.queue_and_nic(pair).0
    }

    #[inline(always)]
    fn queue_and_nic(&mut self, pair: usize) -> (&mut SendQueue, &mut dyn Queues) {
        let queue = match pair.checked_sub(FIRST_READ_PAIR) {
            None => &mut self.sends[pair],
            Some(read) => &mut self.reads.queues[read],
        };
        (queue, &mut *self.hardware.queues)
    }

    fn all_queues(&self) -> impl Iterator<Item = &SendQueue> {
        self.sends.iter().chain(&self.reads.queues)
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.has_news |= self.fault.is_none();
        self.fault.get_or_insert(fault);
        self.pairs().for_each(|pair| self.queue(pair).discard());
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
                    self.queue(id.pair()).completed = id.number();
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
        let (lane, credits) = (id.pair(), u32::from_be(immediate));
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

    /// Rings a pair's doorbell if anything waits for it.
    #[inline]
    pub(super) fn ring(&mut self, pair: usize) {
        let (queue, nic) = self.queue_and_nic(pair);
        if queue.staged() > 0 {
            let outcome = queue.ring(nic);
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

    #[inline(never)]
    fn send_any(&mut self, head: u64, payload: &[u8]) -> bool {
        payload.len() != 8 && self.send_directly(head, payload) || send_in_slot(self, head, payload)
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

    /// Makes sure that a completion will vouch for all that a pair has posted, if need be by an
    /// empty write. A full queue holds a signalled request, so the caller comes back.
    fn ask_for_completion(&mut self, pair: usize) {
        let (is_up, queue) = (self.fault.is_none(), self.queue(pair));
        if queue.staged() == 0 && queue.room() > 0 && is_up {
            queue.push(Opcode::Write, Segment::default(), SendFlags::empty(), 0);
        }
        queue.signal_last();
        self.ring(pair);
    }

    /// Reads and the bulk lane's requests: how many are posted, and how many have succeeded.
    #[cfg(test)]
    pub fn requests(&self) -> [u64; 2] {
        let queues = self.all_queues().skip(BULK);
        queues.fold([0; 2], |[posted, done], it| [posted + it.posted, done + it.completed])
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
        let credits = self.take_credits(lane);
        self.outboxes[lane].publish(&mut self.sends[lane], len, credits);
        if self.fault.is_some() {
            self.sends[lane].discard();
        } else if len >= LONG_SLOT_BYTES
            || self.sends[lane].is_chain_full()
            || self.outboxes[lane].waits_for_doorbell(&self.sends[lane])
        {
            self.ring(lane);
        }
    }

    fn send_now(&mut self, head: u64, payload: &[u8]) -> bool {
        // With a known length, all sizes of the WQE are constants.
        payload.len() == 8 && self.send_directly(head, &payload[..8])
            || self.send_any(head, payload)
    }

    #[inline]
    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        self.inboxes[lane as usize].arrived()
    }

    #[inline]
    fn release(&mut self, lane: Lane) {
        let is_long =
            lane == Lane::Bulk && self.arrived(lane).is_some_and(|it| it.len >= LONG_SLOT_BYTES);
        self.inboxes[lane as usize].release();
        if is_long && self.inboxes[BULK].is_due() {
            self.return_credits();
            self.ring(MESSAGE);
        }
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Fault> {
        if self.inboxes[MESSAGE].is_due() || self.inboxes[BULK].is_due() {
            self.return_credits();
        }
        // Doorbells come first, because a peer is waiting for them.
        self.ring(MESSAGE);
        self.ring(BULK);
        if self.reads.has_staged() {
            let outcome = self.reads.end_turn(&mut *self.hardware.queues);
            self.check(outcome);
        }
        self.repost(MESSAGE);
        self.repost(BULK);
        self.outcome()
    }

    /// Messages are mostly unsignalled, so asking can cost an empty write. It never holds after
    /// a failure.
    fn is_flushed(&mut self) -> bool {
        self.reap();
        for pair in self.pairs() {
            if self.queue(pair).signalled < self.queue(pair).posted {
                self.ask_for_completion(pair);
            }
            self.ring(pair);
        }
        self.fault.is_none() && self.all_queues().all(|queue| queue.completed == queue.posted)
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

    /// Tries every pair, since the network may route them differently. A pair that is already
    /// waiting for an acknowledgement needs nothing more.
    fn probe(&mut self) {
        self.reap();
        for pair in self.pairs() {
            let queue = self.queue(pair);
            if queue.signalled == queue.completed || queue.staged() > 0 {
                self.ask_for_completion(pair);
            }
        }
    }

    /// Through each pair.
    fn probe_with_full_packets(&mut self) -> u32 {
        let (Keyed { address, key }, (remote, len)) =
            (self.hardware.scratch.local(), self.full_packet);
        for pair in self.pairs() {
            for opcode in [Opcode::Write, Opcode::Read] {
                if self.fault.is_none() {
                    self.queue(pair).push_signalled(opcode, Segment { address, len, key }, remote);
                    self.ring(pair);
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
        let is_marked = !self.hardware.alarm.is_mute()
            && self.pairs().all(|pair| {
                let (queue, nic) = self.queue_and_nic(pair);
                queue.post_markers(nic).is_ok()
            });
        self.drain = if is_marked { Drain::Markers(2 * self.pairs().len()) } else { Drain::Blind };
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
        self.all_queues().map(|queue| queue.doorbells).sum()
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
        let (nic, keys) = (&mut *self.hardware.queues, [local, remote]);
        let (count, outcome) = match direction {
            Direction::Read => self.reads.post((&mut self.rdma, nic), batch, keys),
            Direction::Write => {
                let most = self.sends[BULK].room().saturating_sub(self.rdma.kept_requests);
                let to = (&mut self.sends[BULK], nic as _, most);
                self.rdma.post(to, direction, batch, keys, local_is_host)
            }
        };
        self.check(outcome);
        count
    }

    unsafe fn post_built(
        &mut self,
        direction: Direction,
        (batch, wqes): (Batch<'_>, &'static [RdmaWqe]),
        local: Keyed,
        remote: Keyed,
    ) -> Option<usize> {
        self.hardware.queues.send_ring(BULK)?;
        // The pages have one grid, so if the first is at the right addresses, all are.
        (wqes.len() == batch.count() && wqes[0] == first_wqe(direction, batch, [local, remote]))
            .then_some(())?;
        self.rdma.built = wqes;
        // SAFETY: The caller's promise.
        let count = unsafe { self.post(direction, batch, local, remote, false) };
        self.rdma.built = &[];
        Some(count)
    }

    fn name_posted(&mut self, id: u64) {
        if !self.reads.name_posted(id) {
            self.rdma.name_posted(&self.sends[BULK], id);
        }
    }

    fn next_completed(&mut self) -> Option<u64> {
        self.rdma.next_completed(&self.sends[BULK]).or_else(|| self.reads.next_completed())
    }

    /// Every slot of the bulk lane is one, since it shares the queue pair of the writes.
    fn publish_fence(&mut self, len: usize) {
        self.publish(Lane::Bulk, len);
    }
}
