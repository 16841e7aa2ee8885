//! The slots that one lane sends from, and its credits. The link's worker owns it.

use super::Slots;
use super::send_queue::SendQueue;
use crate::memory::span::Span;
use crate::sys::verbs::work::{Opcode, Segment, SendFlags};

/// The request that last read a slot.
#[derive(Clone, Copy, Default)]
struct Reader {
    sequence: u64,
    /// An inline request has finished with its slot when its doorbell has rung.
    is_inline: bool,
}

pub(super) struct Outbox {
    slots: Slots,
    readers: Box<[Reader]>,
    next: u32,
    /// Whether the next slot was found vacant. Then it stays so, whatever else is posted.
    is_claimed: bool,
    credits: u32,
    max_credits: u32,
    /// As agreed with the peer.
    pub slot_bytes: u32,
}

impl Outbox {
    pub fn new(slots: Slots, slot_bytes: u32, credits: u32) -> Self {
        let readers = vec![Reader::default(); slots.count as usize].into();
        Self {
            slots,
            readers,
            next: 0,
            is_claimed: false,
            credits,
            max_credits: credits,
            slot_bytes,
        }
    }

    pub fn slot_count(&self) -> u32 {
        self.slots.count
    }

    #[inline]
    pub fn vacant(&mut self, queue: &SendQueue) -> Option<Span> {
        if !self.is_claimed {
            let reader = self.readers[self.next as usize];
            let done = if reader.is_inline { queue.rung } else { queue.completed };
            self.is_claimed = self.credits > 0 && reader.sequence <= done && queue.room() > 0;
        }
        self.is_claimed.then(|| Span::at(self.slots.address(self.next), self.slot_bytes as usize))
    }

    /// Whether only a doorbell keeps the next slot from being free.
    pub fn waits_for_doorbell(&self, queue: &SendQueue) -> bool {
        self.readers[self.next as usize].sequence > queue.rung
    }

    /// Stages the first `len` bytes of the vacant slot.
    #[inline]
    pub fn publish(&mut self, queue: &mut SendQueue, len: usize, imm: u32) {
        assert!(self.is_claimed && (1..=self.slot_bytes as usize).contains(&len));
        let is_inline = len as u32 <= queue.inline_bytes;
        let flags = if is_inline { SendFlags::INLINE } else { SendFlags::empty() };
        let address = self.slots.address(self.next);
        let segment = Segment { address, len: len as u32, key: self.slots.key };
        queue.push(Opcode::SendWithImmediate, segment, flags, imm);
        self.readers[self.next as usize] = Reader { sequence: queue.posted, is_inline };
        self.next = if self.next + 1 == self.slots.count { 0 } else { self.next + 1 };
        self.spend_credit();
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.credits > 0
    }

    /// For a send, which has also used up any claim.
    #[inline]
    pub fn spend_credit(&mut self) {
        self.credits -= 1;
        self.is_claimed = false;
    }

    /// Takes credits back, unless the peer returns more than it was given.
    #[inline]
    pub fn credit(&mut self, credits: u32) -> bool {
        let is_owed = self.credits + credits <= self.max_credits;
        if is_owed {
            self.credits += credits;
        }
        is_owed
    }
}
