//! The descriptor through which an event loop hears of an engine. Any thread may use it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::sync::bell::Bell;
use crate::sys::os::event::EventFd;
use crate::sys::os::fork;

/// A file descriptor for `select`, `poll` and `epoll`, from [`Engine::notifier`](crate::Engine::notifier).
///
/// It becomes readable when any of these happens, and stays so until it is [cleared](Self::clear):
///
/// - an operation ends, on any port;
/// - a message arrives for which no receive is posted;
/// - there is a [peer event](crate::PeerEvent), or a peer to accept;
/// - a [`Connecting`](crate::Connecting) ends, or a revocation;
/// - the engine shuts down.
///
/// When it is readable, first clear it and then take all that is there. In that order no news is
/// missed. It may be readable with nothing to take, and starts out so. Clones share the descriptor.
#[derive(Clone, Debug)]
pub struct Notifier(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// It listens from a `clear` to the next news, so a burst costs one system call.
    bell: Bell,
    fd: EventFd,
    fork: u32,
}

impl Notifier {
    pub(crate) fn new() -> Result<Self> {
        let fd = EventFd::new()?;
        fd.ring();
        Ok(Self(Arc::new(Shared { bell: Bell::new(), fd, fork: fork::generation() })))
    }

    /// Sleeps until it is readable, for a thread that has no event loop, and says whether it is.
    /// A signal may end the wait early.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.0.fd.wait(timeout)
    }

    /// Makes it unreadable until the next news. In a forked child it does nothing.
    pub fn clear(&self) {
        if self.0.fork == fork::generation() {
            self.0.fd.clear();
            self.0.bell.listen();
        }
    }

    /// Makes it readable, as news would: to wake the loop, or to come back to what was left.
    pub fn notify(&self) {
        if self.0.bell.ring() && self.0.fork == fork::generation() {
            self.0.fd.ring();
        }
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl AsRawFd for Notifier {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
