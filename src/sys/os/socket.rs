//! Stream sockets for the hot path. No call blocks, allocates or raises SIGPIPE, whatever the
//! descriptor is and whatever flags another process sets on it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use crate::error::Fault;

const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// Sends what the socket has room for, and returns how much: 0 if it is full.
#[inline]
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    Ok(unless_blocked(|| net::send(socket, bytes, SEND))?.unwrap_or(0))
}

/// As [`send`], from several places. They are no slices, since others may be writing them.
///
/// # Safety
///
/// Each part is laid out as an `iovec`, and names readable bytes.
#[inline]
pub(crate) unsafe fn send_parts<T>(socket: BorrowedFd<'_>, parts: &[T]) -> io::Result<usize> {
    const { assert!(size_of::<T>() == size_of::<libc::iovec>()) };
    // SAFETY: All zeros are a header with no address and no control data.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
    let send = || {
        // SAFETY: The caller vouches for the parts, which the call only reads.
        let count = unsafe { libc::sendmsg(socket.as_raw_fd(), &header, SEND.bits() as _) };
        let errno = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        usize::try_from(count).map_err(|_| errno())
    };
    Ok(unless_blocked(send)?.unwrap_or(0))
}

/// Receives what has arrived, and returns how much: `None` for nothing yet, and 0 at the end.
#[inline]
pub(crate) fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> io::Result<Option<usize>> {
    unless_blocked(|| net::recv(socket, &mut *bytes, RecvFlags::DONTWAIT).map(|(count, _)| count))
}

/// How many of the bytes sent on a TCP socket the peer's kernel has yet to acknowledge.
pub(crate) fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: This request writes one `int`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) } {
        0 => Ok(count as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The least that the kernel has seen on a TCP socket, or zero if it has none to tell.
pub(crate) fn shortest_round_trip(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: The structure holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: The call writes at most `len` bytes, and none if it fails.
    unsafe {
        libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    Duration::from_micros(if info.tcpi_min_rtt == u32::MAX { 0 } else { info.tcpi_min_rtt.into() })
}

/// Whether bytes have arrived that nobody has read yet.
pub(crate) fn has_unread(socket: BorrowedFd<'_>) -> bool {
    rustix::io::ioctl_fionread(socket).is_ok_and(|count| count > 0)
}

/// What a socket fails with when the other end has stopped answering.
pub(crate) const TIMED_OUT: Fault = Fault::Os { errno: libc::ETIMEDOUT };

pub(crate) fn is_unix_stream(socket: BorrowedFd<'_>) -> bool {
    net::sockopt::socket_domain(socket) == Ok(AddressFamily::UNIX)
        && net::sockopt::socket_type(socket) == Ok(SocketType::STREAM)
}

/// What a failed call means for the link that made it.
#[cold]
pub(crate) fn fault(error: io::Error) -> Fault {
    match error.raw_os_error().unwrap_or(libc::EIO) {
        libc::EPIPE | libc::ECONNRESET => Fault::PeerClosed,
        errno => Fault::Os { errno },
    }
}

#[inline(always)]
fn unless_blocked(call: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<Option<usize>> {
    match retry_on_intr(call) {
        Ok(count) => Ok(Some(count)),
        Err(Errno::AGAIN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
