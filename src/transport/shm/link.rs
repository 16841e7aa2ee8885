//! The data path of a link. Its worker owns it.

use std::hint::spin_loop;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{Ordering, compiler_fence};

use super::ring::{Reader, Writer};
use super::segment::{Field, SHAPES, Segment};
use super::wake::{Board, Habits, Waker};
use arrayvec::ArrayVec;

use crate::error::Fault;
use crate::memory::span::Span;
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::memory::Mapping;
use crate::sys::os::{barrier, fork, socket};
use crate::transport::health::Health;
use crate::transport::{AWAITED_POLLS, Lane, Link};

/// It is aligned so that it shares no cache line with what another thread writes.
#[repr(align(128))]
pub(crate) struct ShmLink {
    writers: [Writer; 2],
    readers: [Reader; 2],
    segments: Segments,
    waker: Waker<Segments>,
    health: Health,
    /// What the peer may have to be woken for in the next flush.
    published: bool,
    credited: bool,
    doorbells: u64,
    resources: Resources,
}

/// What the rest of the link points into, and what it wakes with.
pub(super) struct Resources {
    pub own: Mapping,
    pub peer: Mapping,
    /// Readable when the peer rings, or has gone.
    pub ear: CloseOnFork<UnixStream>,
    /// Wakes the peer.
    pub bell: CloseOnFork<OwnedFd>,
    /// The fork generation that has the mappings.
    pub generation: u32,
}

#[derive(Clone, Copy)]
struct Segments {
    own: Segment,
    peer: Segment,
}

impl Board for Segments {
    #[inline(always)]
    fn store(&self, field: Field, value: u64) {
        // Relaxed: the waker's fences order it.
        self.own.word(field).store(value, Ordering::Relaxed);
    }

    #[inline(always)]
    fn load(&self, field: Field) -> u64 {
        // Relaxed: the waker's fences order it.
        self.peer.word(field).load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn light_fence(&self) {
        // The peer's `heavy_fence` interrupts this thread as a signal would.
        compiler_fence(Ordering::SeqCst);
    }

    fn heavy_fence(&self) -> io::Result<()> {
        barrier::everywhere()
    }
}

impl ShmLink {
    pub(super) fn new(resources: Resources, own_habits: Habits, peer_habits: Habits) -> Self {
        // SAFETY: The link keeps both mappings for as long as these views. Its own is fresh.
        let (segments, writers, readers) = unsafe {
            let (own, peer) = (Segment::new(&resources.own), Segment::new(&resources.peer));
            (
                Segments { own, peer },
                [0, 1].map(|lane| Writer::new(own.ring(lane), SHAPES[lane], peer.credit(lane))),
                [0, 1].map(|lane| Reader::new(peer.ring(lane), SHAPES[lane], own.credit(lane))),
            )
        };
        Self {
            writers,
            readers,
            segments,
            waker: Waker::new(segments, own_habits, peer_habits),
            health: Health::default(),
            published: false,
            credited: false,
            doorbells: 0,
            resources,
        }
    }

    #[inline(always)]
    fn peer_has_closed(&self) -> bool {
        // Acquire, with the store in `shut`: the peer's last slots can be read.
        self.segments.peer.word(Field::Closed).load(Ordering::Acquire) != 0
    }

    /// A full socket is no failure: the peer has been rung already.
    #[cold]
    fn ring(&mut self, bytes: &[u8]) {
        let sent = socket::send(self.resources.bell.as_fd(), bytes).map_err(socket::fault);
        self.health.keep(sent);
    }
}

impl Link for ShmLink {
    #[inline]
    fn poll(&mut self) -> Result<bool, Fault> {
        let mut found = false;
        for lane in 0..2 {
            let looked = self.readers[lane].look();
            found |= self.health.keep(looked);
        }
        if self.peer_has_closed() {
            self.health.fail(Fault::PeerClosed);
        }
        self.health.or_fault(found)
    }

    #[inline]
    fn slot_bytes(&self, lane: Lane) -> usize {
        SHAPES[lane as usize].slot_bytes
    }

    #[inline(always)]
    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        if !self.health.is_good() {
            return None;
        }
        let vacant = self.writers[lane as usize].vacant();
        self.health.keep(vacant)
    }

    #[inline(always)]
    fn publish(&mut self, lane: Lane, len: usize) {
        if self.health.is_good() {
            self.writers[lane as usize].publish(len);
            self.published = true;
        }
    }

    #[inline(always)]
    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        let arrived = self.readers[lane as usize].arrived();
        self.health.keep(arrived)
    }

    /// Without a pause after each look, the core has many loads of the line in flight when it
    /// changes, and has to undo them all.
    fn await_message(&mut self) -> Option<Span> {
        let [messages, bulk] = &self.readers;
        (0..2 * AWAITED_POLLS).find(|_| {
            let has_news = messages.may_have_slot() || bulk.may_have_slot();
            if !has_news {
                spin_loop();
            }
            has_news
        })?;
        // A message that was waited for is often answered.
        self.writers[Lane::Message as usize].expect();
        if bulk.may_have_slot() { None } else { self.arrived(Lane::Message) }
    }

    #[inline]
    fn release(&mut self, lane: Lane) {
        self.credited |= self.readers[lane as usize].release();
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Fault> {
        if self.published | self.credited {
            if self.waker.must_wake(!self.published) {
                self.doorbells += 1;
                self.ring(&[0]);
            }
            (self.published, self.credited) = (false, false);
            self.writers.iter_mut().for_each(Writer::end_batch);
        }
        self.health.or_fault(())
    }

    /// The peer's mapping keeps the segment alive.
    fn is_flushed(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        if self.flush().is_err() {
            return false;
        }
        let wants_credit = self.writers.iter().any(Writer::is_starved);
        let announced = self.waker.lie_down(wants_credit).map_err(socket::fault);
        self.health.keep(announced);
        let news = self.readers.iter_mut().any(Reader::has_news)
            || self.writers.iter_mut().any(Writer::has_news);
        !news && !self.peer_has_closed() && self.health.is_good()
    }

    fn disarm(&mut self) {
        self.waker.get_up();
        // One read is enough, and bounds the time: the peer rings once for each nap.
        match socket::receive(self.resources.ear.as_fd(), &mut [0; 256]) {
            Ok(Some(0)) => self.health.fail(Fault::PeerClosed),
            other => self.health.keep(other.map(drop).map_err(socket::fault)),
        }
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        [(self.resources.ear.as_fd(), false)].into_iter().collect()
    }

    /// Sending nothing fails if the peer's process has ended, and does not wake it otherwise.
    fn probe(&mut self) {
        self.ring(&[]);
    }

    fn shut(&mut self) {
        // Release, with the load in `peer_has_closed`.
        self.segments.own.word(Field::Closed).store(1, Ordering::Release);
        self.health.fail(Fault::LinkDown);
        if self.waker.must_wake(false) {
            self.ring(&[0]);
        }
    }

    fn doorbells(&self) -> u64 {
        self.doorbells
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        // A forked child has no mappings, and the link is not its to close.
        if self.resources.generation == fork::generation() {
            self.shut();
        }
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests;
