//! A QP's receive queue, whose WQEs are one data segment each. libmlx5 must never post to it.

use super::barrier;
use super::wqe::{self, Words};
use crate::sys::verbs::work::{ReceiveRequest, Segment};

/// Ends a list of segments, and so stands for a receive with no room.
const NO_SEGMENT: Segment = Segment { address: 0, len: 0, key: 0x100 };

pub(crate) struct ReceiveRing {
    start: *mut Words,
    /// One for each WQE, of which there is a power of 2.
    ids: Box<[u64]>,
    record: *mut u32,
    /// Counts of WQEs, which wrap.
    posted: u32,
    completed: u32,
}

// SAFETY: The ring belongs to no thread.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// `None` if there are not a power of 2 of WQEs, or they are not of one segment.
    ///
    /// # Safety
    ///
    /// The WQEs are aligned, and only this and the NIC touch them and the record while it lives.
    /// The QP is new.
    pub unsafe fn new(start: *mut u8, count: u32, stride: u32, record: *mut u32) -> Option<Self> {
        (count.is_power_of_two() && stride as usize == wqe::SEGMENT_BYTES).then(|| {
            let ids = vec![0; count as usize].into();
            Self { start: start.cast(), ids, record, posted: 0, completed: 0 }
        })
    }

    /// As `ibv_post_recv`. If it says that the ring is full, the requests before that are live.
    ///
    /// # Safety
    ///
    /// The chain is well formed, with one segment a request at most. The memory that it names stays
    /// valid until it has completed.
    #[inline(never)]
    pub unsafe fn post(&mut self, mut chain: *const ReceiveRequest) -> bool {
        let end = self.completed.wrapping_add(self.ids.len() as u32);
        // SAFETY: The caller's promise. A place is within the ring, and its last WQE has completed.
        unsafe {
            while let Some(request) = chain.as_ref().filter(|_| self.posted != end) {
                let place = self.posted as usize & (self.ids.len() - 1);
                let local = (request.segment_count > 0).then(|| *request.segments);
                let local = local.filter(|local| local.len > 0).unwrap_or(NO_SEGMENT);
                self.start.add(place).write(wqe::data(local));
                self.ids[place] = request.id;
                (self.posted, chain) = (self.posted.wrapping_add(1), request.next);
            }
            barrier::before_record();
            self.record.write_volatile((self.posted & 0xffff).to_be());
        }
        chain.is_null()
    }

    /// Frees the oldest WQE, and returns its id, its address and its length.
    #[inline(always)]
    pub(super) fn complete(&mut self) -> (u64, (u64, u32)) {
        let place = self.completed as usize & (self.ids.len() - 1);
        self.completed = self.completed.wrapping_add(1);
        // SAFETY: A place is within the ring.
        (self.ids[place], wqe::extent(unsafe { self.start.add(place).read() }))
    }
}
