//! The control plane's sockets. Once the control thread has one, no call on it blocks.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockAddr, SockRef, Type};

use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::{socket, unix};
use crate::wire::handshake::UnixName;

pub(super) enum Socket {
    Tcp(CloseOnFork<TcpStream>),
    Unix(CloseOnFork<UnixStream>),
}

impl Socket {
    /// Starts to connect. Sending finds no room until it has, and then reports a failure.
    pub fn start_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = open::<TcpStream>(Domain::for_address(address))?;
        socket.set_nodelay(true)?;
        // It says "in progress". If it fails instead, so does the first send.
        let _ = SockRef::from(&socket).connect(&address.into());
        Ok(Self::Tcp(socket))
    }

    pub fn to_unix(unix: UnixName) -> io::Result<Self> {
        let socket = open(Domain::UNIX)?;
        SockRef::from(&socket).connect(&unix_address(unix)?)?;
        Ok(Self::Unix(socket))
    }

    /// Returns how much left. The descriptors go with the first byte, and only on a Unix socket.
    pub fn send(&self, bytes: &[u8], fds: &[Arc<OwnedFd>]) -> io::Result<usize> {
        match self {
            Self::Tcp(stream) => socket::send(stream.as_fd(), bytes),
            Self::Unix(stream) => {
                let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
                Ok(unless_blocked(unix::send(stream, bytes, &fds))?.unwrap_or(0))
            }
        }
    }

    /// Returns how much came, which is 0 if nothing has yet. The end of the stream is an error.
    pub fn receive(&self, bytes: &mut [u8], fds: &mut Vec<Vec<OwnedFd>>) -> io::Result<usize> {
        let count = match self {
            Self::Tcp(stream) => socket::receive(stream.as_fd(), bytes),
            Self::Unix(stream) => unless_blocked(unix::receive(stream, bytes, fds)),
        };
        match count? {
            Some(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            count => Ok(count.unwrap_or(0)),
        }
    }

    /// Whether the kernel says that this process's user is at the other end.
    pub fn is_same_user(&self) -> bool {
        let Self::Unix(stream) = self else { return false };
        unix::peer_uid(stream).is_ok_and(|user| user == unix::own_uid())
    }

    /// Both ends of a TCP socket, in words that are the same at either end.
    pub fn addresses(&self) -> String {
        let Self::Tcp(stream) = self else { return String::new() };
        let words = |end: SocketAddr| (end.ip().to_canonical(), end.port());
        let mut ends = [stream.local_addr(), stream.peer_addr()].map(|end| end.ok().map(words));
        ends.sort();
        format!("{ends:?}")
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        let Self::Tcp(stream) = self else { return None };
        stream.peer_addr().ok()
    }

    /// Ends the connection, even if the descriptor has other holders.
    pub fn hang_up(&self, how: Shutdown) {
        let _ = SockRef::from(self).shutdown(how);
    }

    /// Blocks until the other end has hung up. Not for the control thread.
    pub fn wait_for_end(&self) {
        let _ = SockRef::from(self).set_nonblocking(false);
        while self.receive(&mut [0; 4096], &mut Vec::new()).is_ok() {}
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(stream) => stream.as_fd(),
            Self::Unix(stream) => stream.as_fd(),
        }
    }
}

/// A stream socket that never blocks.
pub(super) fn open<T: AsFd + From<OwnedFd>>(domain: Domain) -> io::Result<CloseOnFork<T>> {
    CloseOnFork::open(|| {
        Ok(OwnedFd::from(socket2::Socket::new(domain, Type::STREAM.nonblocking(), None)?).into())
    })
}

/// Waits for the connection. Not for the control thread.
pub(super) fn connect_tcp(to: SocketAddr, timeout: Duration) -> io::Result<CloseOnFork<TcpStream>> {
    let socket = open::<TcpStream>(Domain::for_address(to))?;
    SockRef::from(&socket).connect_timeout(&to.into(), timeout)?;
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// A name in the abstract namespace, which needs no file and goes with its process.
pub(super) fn unix_address(unix: UnixName) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0spinlane/{:032x}", u128::from_be_bytes(unix)))
}

/// An IPv4 address as such, even if a socket of both families shows it as IPv6.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    let ip = address.ip().to_canonical();
    // An IPv6 address keeps its interface.
    if ip.is_ipv4() { SocketAddr::new(ip, address.port()) } else { address }
}

/// Whether the other end closed the socket, or its process ended.
pub(super) fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub(super) fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
