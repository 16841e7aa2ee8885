//! The slots that one lane receives into, and the credits that it owes. The link's worker owns it.

use std::collections::VecDeque;

use super::{RequestId, Slots};
use crate::memory::span::Span;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::{ReceiveRequest, Segment};
use crate::transport::Lane;

/// The request that posts one slot.
struct Entry {
    request: ReceiveRequest,
    segment: Segment,
}

pub(super) struct Inbox {
    lane: Lane,
    slots: Slots,
    entries: Box<[Entry]>,
    /// Slots and their lengths, oldest first. It has room for them all.
    arrived: VecDeque<(u32, u32)>,
    /// Slots to post again. It has room for them all.
    free: Vec<u32>,
    /// How many of the free slots cost the peer a credit.
    released: u32,
    /// Credits whose receives are posted, and which the peer has not been told of.
    pub owed: u32,
    /// So many credits are worth a note.
    half: u32,
}

// SAFETY: The pointers of the entries are set afresh for each post, and point only to each other.
unsafe impl Send for Inbox {}

impl Inbox {
    /// The peer will get `credits`, and the other slots are for its notes. None is posted yet.
    pub fn new(lane: Lane, slots: Slots, credits: u32) -> Self {
        let entry = |slot| Entry {
            request: ReceiveRequest {
                id: RequestId::receive(lane as usize, slot),
                segment_count: 1,
                ..ReceiveRequest::EMPTY
            },
            segment: Segment { address: slots.address(slot), len: slots.bytes, key: slots.key },
        };
        Self {
            lane,
            slots,
            entries: (0..slots.count).map(entry).collect(),
            arrived: VecDeque::with_capacity(slots.count as usize),
            free: (0..slots.count).collect(),
            released: 0,
            owed: 0,
            half: credits.div_ceil(2),
        }
    }

    /// Records a filled receive. An empty one is a note, and is free at once.
    #[inline]
    pub fn fill(&mut self, slot: u32, len: u32) {
        match len {
            0 => self.free.push(slot),
            _ => self.arrived.push_back((slot, len)),
        }
    }

    #[inline]
    pub fn arrived(&self) -> Option<Span> {
        self.arrived.front().map(|&(slot, len)| Span::at(self.slots.address(slot), len as usize))
    }

    #[inline]
    pub fn release(&mut self) {
        if let Some((slot, _)) = self.arrived.pop_front() {
            self.free.push(slot);
            self.released += 1;
        }
    }

    #[inline]
    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether the peer must get its credits back now.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.owed + self.released >= self.half
    }

    /// Posts the free slots again, as one chain.
    pub fn repost(&mut self, queues: &mut dyn Queues) -> Result<(), Refused> {
        let (count, entries) = (self.entries.len(), self.entries.as_mut_ptr());
        let mut chain = std::ptr::null_mut();
        while let Some(slot) = self.free.pop() {
            assert!((slot as usize) < count);
            // SAFETY: The entry is ours, and no provider is reading it.
            unsafe {
                let entry = entries.add(slot as usize);
                (*entry).request.segments = &raw mut (*entry).segment;
                (*entry).request.next = chain;
                chain = &raw mut (*entry).request;
            }
        }
        if !chain.is_null() {
            // SAFETY: The chain was just linked, and the slots outlive the queues.
            unsafe { queues.post_receive(self.lane as usize, chain) }?;
            self.owed += std::mem::take(&mut self.released);
        }
        Ok(())
    }
}
