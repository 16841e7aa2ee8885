//! Unix sockets: passing descriptors, and asking who is at the other end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The most descriptors that travel with one call.
pub(crate) const MAX_FDS: usize = 16;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// As `write`, with no SIGPIPE. On success all of `fds` have left with the first byte.
///
/// It would block, too, while this user has as many descriptors on their way as it may have open.
pub(crate) fn send(stream: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fits = !bytes.is_empty() && fds.len() <= MAX_FDS;
    if !(fds.is_empty() || fits && control.push(SendAncillaryMessage::ScmRights(fds))) {
        let cause = format!("descriptors travel with at least one byte, {MAX_FDS} at most");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
    }
    let bytes = [IoSlice::new(bytes)];
    let sent = retry_on_intr(|| sendmsg(stream, &bytes, &mut control, SendFlags::NOSIGNAL));
    Ok(sent.map_err(|errno| if errno == Errno::TOOMANYREFS { Errno::AGAIN } else { errno })?)
}

/// As `read`. If descriptors were sent with those bytes, it appends one list of them to `lists`,
/// close-on-exec. The list lacks those for which this process had no room.
pub(crate) fn receive(
    stream: &UnixStream,
    bytes: &mut [u8],
    lists: &mut Vec<Vec<OwnedFd>>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [IoSliceMut::new(bytes)];
    let received =
        retry_on_intr(|| recvmsg(stream, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if !fds.is_empty() || received.flags.contains(ReturnFlags::CTRUNC) {
        lists.push(fds);
    }
    Ok(received.bytes)
}

/// The effective user of the process at the other end, when it connected or listened.
pub(crate) fn peer_uid(stream: &UnixStream) -> io::Result<u32> {
    Ok(credentials(stream)?.uid)
}

/// The effective user of this process.
pub(crate) fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

// rustix's type for this cannot hold the process id 0.
fn credentials(stream: &UnixStream) -> io::Result<libc::ucred> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, value) = (stream.as_raw_fd(), (&raw mut credentials).cast());
    // SAFETY: The kernel writes at most `len` bytes, which is the size of `credentials`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) } {
        0 => Ok(credentials),
        _ => Err(io::Error::last_os_error()),
    }
}
