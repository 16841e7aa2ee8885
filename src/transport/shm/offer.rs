//! Setting a link up, on a cold thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use super::link::{Resources, ShmLink};
use super::segment::{Field, LAYOUT, SEGMENT_BYTES, Segment};
use super::wake::Habits;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::memory::Mapping;
use crate::sys::os::{barrier, fork, socket};

/// How many descriptors each side gives the other.
pub(crate) const FDS: usize = 2;

/// This side's half of a link.
pub(crate) struct Offer {
    own: Mapping,
    memfd: OwnedFd,
    habits: Habits,
    /// The peer wakes this side by writing to `bell`, which makes `ear` readable. They are
    /// sockets because only a socket can be written without blocking, whatever its flags are.
    ear: CloseOnFork<UnixStream>,
    bell: CloseOnFork<UnixStream>,
}

impl Offer {
    pub fn new() -> Result<Self> {
        let (own, memfd) = Mapping::shared("spinlane-link", SEGMENT_BYTES)?;
        let (ear, bell) =
            UnixStream::pair().map_err(|error| Error::os("create a link's sockets", error))?;
        let mut habits = Habits::empty();
        habits.set(Habits::REMOTE_FENCES, barrier::enrol());
        // SAFETY: The view ends with this function.
        let segment = unsafe { Segment::new(&own) };
        // Relaxed: passing the descriptor orders these before the peer's loads.
        segment.word(Field::Layout).store(LAYOUT, Ordering::Relaxed);
        segment.word(Field::Habits).store(habits.bits(), Ordering::Relaxed);
        Ok(Self { own, memfd, habits, ear: CloseOnFork::new(ear), bell: CloseOnFork::new(bell) })
    }

    /// What the peer's `connect` needs.
    pub fn fds(&self) -> [BorrowedFd<'_>; FDS] {
        [self.memfd.as_fd(), self.bell.as_fd()]
    }

    /// Joins this half to the one whose `fds` these are.
    pub fn connect(self, [memfd, bell]: [OwnedFd; FDS]) -> Result<ShmLink> {
        let refuse = |cause| {
            Error::new(ErrorKind::Connect, "join a peer's shared memory", cause)
                .remedy("run the same version of spinlane on both sides")
        };
        let peer = Mapping::peer(memfd, SEGMENT_BYTES)?;
        // SAFETY: The view ends with this function.
        let segment = unsafe { Segment::new(&peer) };
        // Relaxed: see `new`.
        if segment.word(Field::Layout).load(Ordering::Relaxed) != LAYOUT {
            return Err(refuse("it has another layout"));
        }
        let habits =
            Habits::from_bits_truncate(segment.word(Field::Habits).load(Ordering::Relaxed));
        if !socket::is_unix_stream(bell.as_fd()) {
            return Err(refuse("its wake descriptor is no Unix stream socket"));
        }
        let (own, ear, bell) = (self.own, self.ear, CloseOnFork::new(bell));
        let resources = Resources { own, peer, ear, bell, generation: fork::generation() };
        Ok(ShmLink::new(resources, self.habits, habits))
    }

    /// A link at which arrives what it publishes.
    pub fn loopback() -> Result<ShmLink> {
        let mut offer = Self::new()?;
        // One thread is both sides, so neither has a cache line to wait for.
        offer.habits.remove(Habits::REMOTE_FENCES);
        let [memfd, bell] = offer.fds().map(|fd| {
            fd.try_clone_to_owned().map_err(|error| Error::os("duplicate a descriptor", error))
        });
        offer.connect([memfd?, bell?])
    }
}
