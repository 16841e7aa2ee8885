//! Sleeping until a descriptor has news. One thread waits, and any thread rings.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};

use super::clock::timespec;
use crate::error::{Error, Result};

/// The most events that one `wait` reports. The rest stay for the next.
const EVENTS_PER_WAIT: usize = 64;

/// From here up, a timeout may be rounded to the milliseconds that `epoll_wait` counts in.
const ROUNDED_TIMEOUT: Duration = Duration::from_millis(20);

/// A bell within this process: readable from `ring` until `clear`.
#[derive(Debug)]
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|errno| Error::os("create an eventfd", errno))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps until it is readable, and says whether it is. A signal may end it early.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut set = [PollFd::new(&self.0, PollFlags::IN)];
        matches!(poll(&mut set, Some(&timespec(timeout))), Ok(1))
    }

    pub fn clear(&self) {
        // It fails only when there is nothing to clear.
        let _ = rustix::io::read(&self.0, &mut [0u8; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An edge-triggered set of descriptors.
#[derive(Debug)]
pub(crate) struct Epoll(OwnedFd);

impl Epoll {
    pub fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|errno| Error::os("create an epoll set", errno))
    }

    /// Reports `key` whenever `fd` gets input, hangs up or fails, and if asked, gets room.
    pub fn add(&self, fd: impl AsFd, key: u64, also_writable: bool) -> Result<()> {
        let mut flags = epoll::EventFlags::IN | epoll::EventFlags::RDHUP | epoll::EventFlags::ET;
        flags.set(epoll::EventFlags::OUT, also_writable);
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key), flags)
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    /// Stops watching `fd`, if it was watched.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Sleeps until there is news or the time is up, and gives each key with news to `each`.
    /// A signal may end it early.
    pub fn wait(&self, mut timeout: Option<Duration>, mut each: impl FnMut(u64)) {
        if let Some(short) = timeout.filter(|time| !time.is_zero() && *time < ROUNDED_TIMEOUT) {
            // `ppoll` counts nanoseconds on every kernel, and `epoll_pwait2` only from Linux 5.11.
            let mut set = [PollFd::new(&self.0, PollFlags::IN)];
            if !matches!(poll(&mut set, Some(&timespec(short))), Ok(1)) {
                return;
            }
            timeout = Some(Duration::ZERO);
        }
        let longest = Duration::from_millis(i32::MAX as u64);
        let timeout = timeout.map(|time| timespec(time.min(longest)));
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            events.iter().for_each(|event| each({ event.data }.u64()));
        }
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
