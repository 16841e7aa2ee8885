//! The receives that all links of a NIC share. The hub's lock owns them.

use std::ptr::null_mut;

use super::packet::{RECEIVE, RequestId};
use crate::memory::span::Span;
use crate::sys::verbs::provider::Refused;
use crate::sys::verbs::srd::SrdQueues;
use crate::sys::verbs::work::{ReceiveRequest, Segment};

struct Entry {
    request: ReceiveRequest,
    segment: Segment,
}

pub(super) struct Receives {
    entries: Vec<Entry>,
    /// Places to post again. It has room for them all.
    free: Vec<u32>,
}

// SAFETY: The pointers of the entries are set afresh for each post, and point only to each other.
unsafe impl Send for Receives {}

impl Receives {
    pub fn new() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }

    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    /// # Safety
    ///
    /// The buffers are for receives alone, and outlive the QP that they are posted to.
    pub unsafe fn add(&mut self, buffers: impl Iterator<Item = Segment>) {
        for segment in buffers {
            let id = RequestId::of(0, RECEIVE, self.entries.len());
            let request = ReceiveRequest { id, segment_count: 1, ..ReceiveRequest::EMPTY };
            self.free.push(self.count());
            self.entries.push(Entry { request, segment });
        }
        self.free.reserve(self.entries.len() - self.free.len());
    }

    /// The bytes that have come to a place. They stay until the next [`repost`](Self::repost).
    #[inline]
    pub fn take(&mut self, place: usize, len: u32) -> Span {
        let Segment { address, len: room, .. } = self.entries[place].segment;
        self.free.push(place as u32);
        Span::at(address, len.min(room) as usize)
    }

    /// Posts the free ones, as one chain.
    #[inline]
    pub fn repost(&mut self, queues: &mut dyn SrdQueues) -> Result<(), Refused> {
        let (entries, mut chain) = (self.entries.as_mut_ptr(), null_mut());
        while let Some(place) = self.free.pop() {
            // SAFETY: The place is that of an entry, and no provider is reading it.
            unsafe {
                let entry = entries.add(place as usize);
                (*entry).request.segments = &raw mut (*entry).segment;
                (*entry).request.next = chain;
                chain = &raw mut (*entry).request;
            }
        }
        // SAFETY: The chain was just linked, and `add` vouches for the buffers.
        if chain.is_null() { Ok(()) } else { unsafe { queues.post_receive(chain) } }
    }
}
