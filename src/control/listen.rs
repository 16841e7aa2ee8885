//! An engine's two listening sockets. The control thread owns them once the engine has started.

use std::io;
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use socket2::{Domain, SockAddr};

use super::socket::{Socket, door_address, open, unless_blocked};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::event::EventFd;
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::is_out_of_descriptors;
use crate::wire::handshake::{Frame, Gate, Refusal, Trust};

/// The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub(super) enum Accepted {
    Socket(Socket),
    /// There was no descriptor to keep it, and it has been told so.
    Refused(io::Error),
}

pub(super) struct Listeners {
    tcp: CloseOnFork<socket2::Socket>,
    door: CloseOnFork<socket2::Socket>,
    /// Makes room to take a connection and say why it is refused, when descriptors have run out.
    spare: Option<EventFd>,
    pub address: SocketAddr,
}

impl Listeners {
    pub fn bind(text: &str, gate: &Gate) -> Result<Self> {
        let action = format!("listen at {text}");
        let mut addresses = resolve(text, &action)?;
        if gate.trust == Trust::SameUser {
            addresses.retain(|address| address.ip().to_canonical().is_loopback());
        }
        let cause = "it is beyond loopback, and there is no secret";
        let mut failure = Error::new(ErrorKind::Config, &action, cause).remedy(
            "give every engine the same secret (SPINLANE_SECRET), or let anyone in with \
             SPINLANE_INSECURE=1",
        );
        for address in addresses {
            match Self::bind_one(address, gate) {
                Ok(listeners) => return Ok(listeners),
                // Peers would reach whoever holds this address, and not the name's next one.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    return Err(Error::os(action, error).remedy("choose another port, or 0"));
                }
                Err(error) => failure = Error::os(&action, error),
            }
        }
        Err(failure)
    }

    fn bind_one(address: SocketAddr, gate: &Gate) -> io::Result<Self> {
        let listen = |address: SockAddr| {
            let socket = open::<socket2::Socket>(address.domain())?;
            if address.domain() != Domain::UNIX {
                // A restarted engine takes its port back at once.
                socket.set_reuse_address(true)?;
                // Accepted sockets inherit it.
                socket.set_tcp_nodelay(true)?;
            }
            socket.bind(&address)?;
            socket.listen(BACKLOG)?;
            io::Result::Ok(socket)
        };
        let (door, tcp) = (listen(door_address(gate.door)?)?, listen(address.into())?);
        let address = tcp.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { tcp, door, spare: EventFd::new().ok(), address })
    }

    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.tcp.as_fd(), self.door.as_fd()]
    }

    /// The next socket that waits, if any.
    pub fn accept(&mut self) -> io::Result<Option<Accepted>> {
        self.spare = self.spare.take().or_else(|| EventFd::new().ok());
        let shortage = match self.next() {
            Err(error) if is_out_of_descriptors(&error) => error,
            other => return Ok(other?.map(Accepted::Socket)),
        };
        self.spare = None;
        let refused = self.next()?.map(|socket| {
            let _ = socket.send(&Frame::Refusal(Refusal::NoDescriptor).encode(), &[]);
            Accepted::Refused(shortage)
        });
        self.spare = EventFd::new().ok();
        Ok(refused)
    }

    /// The door comes first, since whoever stands there is in the middle of a handshake.
    fn next(&self) -> io::Result<Option<Socket>> {
        match take(&self.door)? {
            Some(socket) => Ok(Some(Socket::Unix(socket))),
            None => Ok(take(&self.tcp)?.map(Socket::Tcp)),
        }
    }
}

fn take<T: AsFd + From<OwnedFd>>(listener: &socket2::Socket) -> io::Result<Option<CloseOnFork<T>>> {
    unless_blocked(CloseOnFork::open(|| {
        let (socket, _) = listener.accept()?;
        socket.set_nonblocking(true).map(|()| OwnedFd::from(socket).into())
    }))
}

impl Drop for Listeners {
    /// Frees the port even if a child that is about to `exec` holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.tcp.shutdown(Shutdown::Both);
        let _ = self.door.shutdown(Shutdown::Both);
    }
}

/// The addresses behind `host:port`, of which there is at least one.
pub(super) fn resolve(text: &str, action: &str) -> Result<Vec<SocketAddr>> {
    let unknown = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Connect, action, cause);
    match text.trim().to_socket_addrs().map(Vec::from_iter) {
        Ok(addresses) if addresses.is_empty() => Err(unknown(&"the host has no address")),
        Ok(addresses) => Ok(addresses),
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            Err(Error::new(ErrorKind::InvalidInput, action, error)
                .remedy("write host:port, such as decode-7:7400, 192.0.2.7:7400 or [::1]:7400"))
        }
        Err(error) => Err(unknown(&error)),
    }
}
