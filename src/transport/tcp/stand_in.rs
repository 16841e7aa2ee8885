//! A TCP link that stands in for verbs links until one works. One worker steps it.
//!
//! A session moves off it as it does off any failed link. For that its slots are no longer than a
//! verbs link's, and its message lane has credits: the session keeps only so many slots to send
//! again. Each message slot starts with how many of the peer's have been released, and a slot of
//! only that word costs no credit.

use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

use super::link::TcpLink;
use crate::error::Fault;
use crate::memory::span::Span;
use crate::transport::{Lane, Link};

const COUNT_BYTES: usize = 8;

pub(crate) struct StandIn {
    link: TcpLink,
    slot_bytes: [usize; 2],
    /// How many message slots the peer may have unreleased, and how many we may.
    depths: [u64; 2],
    /// Our slots that were published, and those that the peer has released.
    published: u64,
    credited: u64,
    /// The peer's slots that were released, and those that it has been told of.
    released: u64,
    told: u64,
}

impl StandIn {
    /// `depths` are the peer's and ours.
    pub fn new(link: TcpLink, slot_bytes: [usize; 2], depths: [u32; 2]) -> Self {
        let depths = depths.map(u64::from);
        Self { link, slot_bytes, depths, published: 0, credited: 0, released: 0, told: 0 }
    }

    /// Publishes the count, and so many bytes behind it.
    fn publish_counted(&mut self, len: usize) {
        if let Some(slot) = self.link.vacant(Lane::Message) {
            // SAFETY: The vacant slot is aligned, and ours to write.
            unsafe { slot.ptr.cast::<u64>().write(self.released.to_le()) };
            self.link.publish(Lane::Message, COUNT_BYTES + len);
            self.told = self.released;
        }
    }

    /// Takes the counts that have come, up to and with the first slot that holds more.
    fn next_message(&mut self) -> Option<Span> {
        loop {
            let slot = self.link.arrived(Lane::Message)?;
            // SAFETY: A slot is aligned and padded to whole words, and readable until released.
            let count = u64::from_le(unsafe { slot.ptr.cast::<u64>().read() });
            if slot.len < COUNT_BYTES || count > self.published {
                self.link.fail(Fault::Protocol);
                return None;
            }
            self.credited = self.credited.max(count);
            if slot.len > COUNT_BYTES {
                return Some(slot.skip(COUNT_BYTES));
            }
            self.link.release(Lane::Message);
        }
    }
}

impl Link for StandIn {
    fn poll(&mut self) -> Result<bool, Fault> {
        self.link.poll()
    }

    fn slot_bytes(&self, lane: Lane) -> usize {
        self.slot_bytes[lane as usize]
    }

    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        let start = match lane {
            Lane::Message if self.published - self.credited >= self.depths[0] => return None,
            Lane::Message => COUNT_BYTES,
            Lane::Bulk => 0,
        };
        Some(self.link.vacant(lane)?.skip(start).first(self.slot_bytes(lane)))
    }

    fn publish(&mut self, lane: Lane, len: usize) {
        if lane == Lane::Bulk {
            return self.link.publish(lane, len);
        }
        self.publish_counted(len);
        self.published += 1;
    }

    fn gathers(&self, span_bytes: usize) -> bool {
        self.link.gathers(span_bytes)
    }

    unsafe fn publish_with(&mut self, lane: Lane, len: usize, body: &[Span]) {
        assert_eq!(lane, Lane::Bulk, "only slots have a body");
        // SAFETY: The caller vouches for the spans, and the inner slot is no shorter.
        unsafe { self.link.publish_with(lane, len, body) }
    }

    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        if lane == Lane::Bulk { self.link.arrived(lane) } else { self.next_message() }
    }

    fn release(&mut self, lane: Lane) {
        self.link.release(lane);
        self.released += u64::from(lane == Lane::Message);
    }

    fn flush(&mut self) -> Result<(), Fault> {
        if self.released - self.told >= self.depths[1].div_ceil(2) {
            self.publish_counted(0);
        }
        self.link.flush()
    }

    fn is_flushed(&mut self) -> bool {
        self.link.is_flushed()
    }

    fn arm(&mut self) -> bool {
        self.flush().is_ok() && self.link.arm()
    }

    fn disarm(&mut self) {
        self.link.disarm();
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        self.link.wake_fds()
    }

    fn shut(&mut self) {
        self.link.shut();
    }

    fn doorbells(&self) -> u64 {
        self.link.doorbells()
    }
}
