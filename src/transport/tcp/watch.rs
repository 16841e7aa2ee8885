//! Finding a lane whose packets no longer pass, while the control socket's do. The control thread
//! owns the watch, and shares the sockets with the link.
//!
//! Heartbeats say how much each side has written. A lane is dead when the peer has written more
//! than we have read, nothing waits in our socket, and that lasts. A reader that is slow or paused
//! leaves bytes waiting, so a closed window never counts, as it would with `TCP_USER_TIMEOUT`.
//! An idle lane has the kernel's keepalive, which also keeps firewalls from forgetting it.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::socket;

/// With four to the timeout, so that a host that has gone is first missed by its heartbeats.
const KEEPALIVE_PROBES: u32 = 5;

/// The longest that the kernel takes.
const LONGEST_PROBE_INTERVAL_SECONDS: u64 = 32_767;

/// Firewalls forget a flow after a few minutes.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// A lane's socket, and the bytes that the link has moved through it.
pub(super) struct Stream {
    pub socket: CloseOnFork<TcpStream>,
    /// Relaxed, both: each is a figure that orders nothing, and only the link's worker stores it.
    written: AtomicU64,
    read: AtomicU64,
}

impl Stream {
    pub fn new(socket: CloseOnFork<TcpStream>, timeout: Duration) -> io::Result<Self> {
        let seconds = timeout.as_secs_f64() / f64::from(KEEPALIVE_PROBES - 1);
        let seconds = (seconds.ceil() as u64).clamp(1, LONGEST_PROBE_INTERVAL_SECONDS);
        let interval = Duration::from_secs(seconds);
        let keepalive = TcpKeepalive::new().with_time(interval.min(LONGEST_SILENCE));
        let keepalive = keepalive.with_interval(interval).with_retries(KEEPALIVE_PROBES);
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, written: AtomicU64::new(0), read: AtomicU64::new(0) })
    }

    #[inline]
    pub fn set_written(&self, bytes: u64) {
        self.written.store(bytes, Ordering::Relaxed);
    }

    #[inline]
    pub fn set_read(&self, bytes: u64) {
        self.read.store(bytes, Ordering::Relaxed);
    }
}

impl AsFd for Stream {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Watches the lanes of all of one peer's links.
pub(crate) struct LaneWatch {
    links: Vec<Arc<[Stream; 2]>>,
    pub(super) timeout: Duration,
    /// By lane: how much had been read when bytes were first missed, and when that was.
    missing: Vec<Option<(u64, Instant)>>,
}

impl LaneWatch {
    /// A lane that delivers nothing for `timeout` counts as dead.
    pub fn new(timeout: Duration) -> Self {
        Self { links: Vec::new(), timeout, missing: Vec::new() }
    }

    pub(super) fn add(&mut self, streams: Arc<[Stream; 2]>) {
        self.links.push(streams);
        self.missing.extend([None; 2]);
    }

    /// For the peer's watch.
    pub fn written(&self) -> Vec<u64> {
        let streams = self.links.iter().flat_map(|link| link.iter());
        streams.map(|stream| stream.written.load(Ordering::Relaxed)).collect()
    }

    /// Takes what the peer has written, and says whether a lane is dead.
    pub fn finds_dead(&mut self, written: &[u64], now: Instant) -> bool {
        let streams = self.links.iter().flat_map(|link| link.iter());
        for ((stream, missing), &written) in streams.zip(&mut self.missing).zip(written) {
            let is_waiting = socket::has_unread(stream.as_fd());
            let read = stream.read.load(Ordering::Relaxed);
            *missing = (read < written && !is_waiting)
                .then(|| missing.filter(|&(before, _)| before == read).unwrap_or((read, now)));
        }
        self.missing.iter().flatten().any(|&(_, since)| now - since > self.timeout)
    }
}
