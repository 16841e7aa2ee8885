//! Moving pieces. A transport knows nothing of operations, grants or messages.
//!
//! A [`Link`] is made on a cold thread, stepped by one worker, and dropped on a cold thread again.
//! No method of it blocks, takes a lock or allocates.

#![allow(unsafe_code)]

mod caps;
#[cfg(all(test, not(spinlane_loom)))]
mod contract;
mod health;
mod nic;
mod open;
mod port;
pub(crate) mod rc;
pub(crate) mod shm;
mod srd;
pub(crate) mod tcp;

use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
pub(crate) use caps::{Caps, Direction, NicCaps};
pub(crate) use nic::{Address, Endpoint, Nic};
pub(crate) use open::open;
pub(crate) use port::{NicEvent, Registration};

use crate::error::Fault;
use crate::memory::batch::Batch;
pub(crate) use crate::memory::keys::Keyed;
use crate::memory::span::{Span, write_headed};
use crate::sys::copy::copy_shared;
pub(crate) use crate::sys::verbs::mlx5::wqe::RdmaWqe;
pub(crate) use crate::sys::verbs::provider::Source;
use crate::wire::bulk::MAX_UNANSWERED;

/// No slot of any lane is smaller than this.
pub(crate) const MIN_SLOT_BYTES: usize = 2048;

/// The most spans that [`Link::publish_with`] takes.
pub(crate) const MAX_SPANS: usize = 256;

/// The most ids that a [`OneSided`] link has outstanding: for its own stripes, the peer's, and a revocation.
pub(crate) const MAX_NAMED: usize = 2 * MAX_UNANSWERED + 2;

/// How often [`Link::await_message`] polls.
const AWAITED_POLLS: usize = 16;

/// By lane, the slots of NICs' links between engines whose lower `verbs.bulk_slot_bytes` is this.
pub(crate) fn slot_bytes(bulk_slot_bytes: usize) -> [usize; 2] {
    [4096, bulk_slot_bytes.max(MIN_SLOT_BYTES) & !63]
}

/// A link has two lanes, so that a message never waits behind a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Message = 0,
    Bulk = 1,
}

/// One path to a peer. Each lane carries slots: whole, once and in order, until the link fails.
///
/// A failure in any method is kept, and the first one is what `poll` and `flush` return from then
/// on. Slots that had arrived before it can still be read.
pub(crate) trait Link: Send {
    /// Reaps completions or reads sockets, and says whether anything happened.
    fn poll(&mut self) -> Result<bool, Fault>;

    /// The size of every slot of this lane: the same at both ends, and a multiple of 8.
    fn slot_bytes(&self, lane: Lane) -> usize;

    /// The next slot to fill, aligned to 8, if the peer has room for it.
    ///
    /// It stays the same slot, with what was written to it, until it is published.
    fn vacant(&mut self, lane: Lane) -> Option<Span>;

    /// Sends the first `len` bytes of the vacant slot, at the latest in the next `flush`.
    /// `len` is not 0.
    fn publish(&mut self, lane: Lane, len: usize);

    /// Publishes one word and a payload as a slot of the message lane and flushes, if there is room.
    /// Together they are shorter than [`MIN_SLOT_BYTES`].
    fn send_now(&mut self, head: u64, payload: &[u8]) -> bool {
        send_in_slot(self, head, payload)
    }

    /// Whether `publish_with` avoids a copy for spans of this length.
    fn gathers(&self, _span_bytes: usize) -> bool {
        false
    }

    /// As `publish`, with `body` appended. The body is free on return.
    ///
    /// # Safety
    ///
    /// The spans are readable, and fit in the vacant slot behind its first `len` bytes.
    unsafe fn publish_with(&mut self, lane: Lane, mut len: usize, body: &[Span]) {
        let Some(slot) = self.vacant(lane) else { return };
        for span in body {
            // SAFETY: The caller vouches for the span and for the room behind `len`.
            unsafe { copy_shared(span.ptr, slot.ptr.add(len), span.len) };
            len += span.len;
        }
        self.publish(lane, len);
    }

    /// The oldest slot that has arrived, aligned to 8. It stays the same slot until it is released.
    fn arrived(&mut self, lane: Lane) -> Option<Span>;

    /// Polls for a microsecond or a few, until the message lane has a slot, and returns that as
    /// `arrived` would. It gives up if the bulk lane has one, or the link fails.
    fn await_message(&mut self) -> Option<Span> {
        for _ in 0..AWAITED_POLLS {
            if self.poll().is_err() || self.arrived(Lane::Bulk).is_some() {
                break;
            }
            if let Some(slot) = self.arrived(Lane::Message) {
                return Some(slot);
            }
        }
        None
    }

    /// Gives the arrived slot back, and in time its credit to the peer.
    fn release(&mut self, lane: Lane);

    /// Ends a pass: rings doorbells, writes sockets and returns credits.
    fn flush(&mut self) -> Result<(), Fault>;

    /// Whether every published slot would still reach the peer if the link were dropped now.
    fn is_flushed(&mut self) -> bool;

    /// Asks for a [wake descriptor](Self::wake_fds) to become readable when there is news: a slot
    /// that arrives, a completion, a failure, or room after `vacant` found none.
    ///
    /// Returns `false` if there may be news already, and then the caller must not sleep.
    fn arm(&mut self) -> bool;

    /// Ends `arm`, whatever it returned, and clears the wake descriptors.
    fn disarm(&mut self);

    /// Descriptors for an edge-triggered epoll set, each with whether it also waits for room to
    /// write. They live as long as the link.
    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2>;

    /// Sends something that needs no help from the peer's CPU, so that a dead path fails.
    /// [`is_flushed`](Self::is_flushed) holds again once it is acknowledged.
    fn probe(&mut self) {}

    /// As [`probe`](Self::probe) on an idle link, with a full packet each way. Returns the bytes
    /// of one.
    fn probe_with_full_packets(&mut self) -> u32 {
        0
    }

    /// After a probe that has failed or has had no answer: what is usually wrong on such a link.
    fn probe_advice(&self) -> Option<&'static str> {
        None
    }

    /// Stops the link for good, with no help from the peer. Nothing more is sent.
    fn shut(&mut self) {}

    /// After `shut`: whether no device will touch local memory through this link again.
    fn is_quiet(&mut self) -> bool {
        true
    }

    /// How many doorbells, or system calls that send, the link has made.
    fn doorbells(&self) -> u64 {
        0
    }

    /// The link's RDMA side, if it has one.
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        None
    }
}

/// [`Link::send_now`] by way of the vacant slot.
#[inline]
fn send_in_slot(link: &mut (impl Link + ?Sized), head: u64, payload: &[u8]) -> bool {
    let Some(slot) = link.vacant(Lane::Message) else { return false };
    let words = payload.len().div_ceil(8);
    let (to, len) = (slot.ptr.cast::<u64>(), 8 + 8 * words);
    assert!(len <= slot.len);
    // SAFETY: The vacant slot is aligned, long enough, and ours to write.
    unsafe {
        to.add(words).write(0);
        write_headed(head, Span::of(payload), slot.ptr);
    }
    link.publish(Lane::Message, len);
    // A failure is kept for the next pass.
    link.flush().ok();
    true
}

/// Reads and writes that the NIC does with no help from the peer.
///
/// They keep no order, among themselves or with slots, except for a fence.
pub(crate) trait OneSided {
    /// The longest piece that `post` takes.
    fn max_piece_bytes(&self) -> u64;

    /// Posts as many leading pieces of `batch` as there is room for, merging neighbours, and
    /// returns how many. They start at the latest in the next `flush`.
    ///
    /// `local_is_host` allows small writes to go inline, which is a CPU copy.
    ///
    /// # Safety
    ///
    /// The local pieces lie in the registration of `local`, and stay valid until they have
    /// completed or the link is quiet.
    unsafe fn post(
        &mut self,
        direction: Direction,
        batch: Batch<'_>,
        local: Keyed,
        remote: Keyed,
        local_is_host: bool,
    ) -> usize;

    /// As [`post`](Self::post), for pages of which a GPU has built a WQE each. It is `None`, and posts
    /// nothing, if the link cannot take them or they were built for other addresses.
    ///
    /// # Safety
    ///
    /// As for `post`. The WQEs are of these pages, at some pair of addresses.
    unsafe fn post_built(
        &mut self,
        _direction: Direction,
        _pages: (Batch<'_>, &'static [RdmaWqe]),
        _local: Keyed,
        _remote: Keyed,
    ) -> Option<usize> {
        None
    }

    /// Gives an id to the pieces that were posted since the last call, which all go one way. At
    /// most [`MAX_NAMED`] ids are outstanding. On a link that cannot write it is for all earlier
    /// pieces too, as its initiator and its target take turns.
    fn name_posted(&mut self, id: u64);

    /// Takes an id whose pieces have all succeeded. Ids come in any order, and one that fails never.
    fn next_completed(&mut self) -> Option<u64>;

    /// As [`Link::publish`] on the bulk lane, but the slot arrives only once every write that was
    /// posted before it has landed.
    fn publish_fence(&mut self, len: usize);
}
