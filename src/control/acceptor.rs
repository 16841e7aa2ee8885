//! An engine's two listening sockets, and the limit on those accepted that have not got through.
//! The control thread owns it.

use std::collections::BTreeSet;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr};

use super::binding::{self, Binding};
use super::handle::ControlHandle;
use super::socket::{Socket, open, unix_address, unless_blocked};
use crate::error::{Error, Result};
use crate::sys::os::event::EventFd;
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::is_out_of_descriptors;
use crate::wire::handshake::{Frame, Gate, Refusal};

/// The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// The same refusal is logged no more often than this.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Acceptor {
    control: Arc<ControlHandle>,
    tcp: CloseOnFork<socket2::Socket>,
    unix: CloseOnFork<socket2::Socket>,
    /// Makes room to take a connection and say why it is refused, when descriptors have run out.
    spare: Option<EventFd>,
    pub binding: Binding,
    /// On TCP, and on the Unix socket.
    pending: [Pending; 2],
    has_failed: bool,
    /// The last that was logged, and when.
    last_refusal: Option<(String, Instant)>,
}

/// The keys of accepted sockets, oldest first. Some may have got through or ended since.
pub(super) struct Pending {
    keys: BTreeSet<u64>,
    limit: usize,
}

impl Pending {
    /// At the limit, gives the oldest socket to drop. A good one needs only a moment.
    pub fn make_room(&mut self, is_pending: impl Fn(u64) -> bool) -> Option<u64> {
        if self.keys.len() >= self.limit {
            self.keys.retain(|&key| is_pending(key));
        }
        if self.keys.len() >= self.limit { self.keys.pop_first() } else { None }
    }

    pub fn add(&mut self, key: u64) {
        self.keys.insert(key);
    }
}

impl Acceptor {
    /// `None` if the settings ask for no listener.
    pub fn bind(gate: &Gate, control: Arc<ControlHandle>) -> Result<Option<Self>> {
        let settings = &control.workers.settings;
        let bound = binding::bind(settings, |address| {
            let tcp = listen(address.into())?;
            let address = tcp.local_addr()?.as_socket().unwrap_or(address);
            Ok((tcp, address))
        })?;
        let Some((tcp, binding)) = bound else { return Ok(None) };
        let unix = unix_address(gate.unix).and_then(listen);
        let unix = unix.map_err(|error| Error::os("listen at a Unix socket", error))?;
        let limit = settings.max_pending_handshakes;
        Ok(Some(Self {
            tcp,
            unix,
            spare: EventFd::new().ok(),
            binding,
            pending: [(); 2].map(|()| Pending { keys: BTreeSet::new(), limit }),
            has_failed: false,
            last_refusal: None,
            control,
        }))
    }

    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.tcp.as_fd(), self.unix.as_fd()]
    }

    pub fn pending(&mut self, like: &Socket) -> &mut Pending {
        &mut self.pending[usize::from(matches!(like, Socket::Unix(_)))]
    }

    /// Says whether the last `accept` failed, and should be tried again.
    pub fn tick(&mut self, is_pending: impl Fn(u64) -> bool) -> bool {
        self.pending.iter_mut().for_each(|pending| pending.keys.retain(|&key| is_pending(key)));
        self.has_failed
    }

    /// The next socket that waits, if any. One that there is no descriptor to keep is told so.
    pub fn accept(&mut self) -> Option<Result<Socket>> {
        let refusal = |cause| Error::os("accept a connection", cause);
        self.spare = self.spare.take().or_else(|| EventFd::new().ok());
        let outcome = match self.next() {
            Err(shortage) if is_out_of_descriptors(&shortage) => {
                self.spare = None;
                let tell = |socket: Socket| {
                    let _ = socket.send(&Frame::Refusal(Refusal::NoDescriptor).encode(), &[]);
                    Err(refusal(shortage))
                };
                let refused = self.next().map(|socket| socket.map(tell));
                refused.inspect(|_| self.spare = EventFd::new().ok())
            }
            other => other.map(|socket| socket.map(Ok)),
        };
        self.has_failed = outcome.is_err();
        outcome.map_err(|cause| self.note_refusal(refusal(cause))).ok()?
    }

    /// Logs why a connection was not let in. A dialler that retries does not flood the log.
    pub fn note_refusal(&mut self, error: Error) {
        let (text, now) = (error.to_string(), Instant::now());
        let is_repeat = |(last, at): &(String, Instant)| *last == text && now < *at + REPEAT_AFTER;
        if !self.last_refusal.as_ref().is_some_and(is_repeat) {
            tracing::warn!(%error, "refused a connection");
            self.last_refusal = Some((text, now));
        }
        self.control.directory.note_refusal(error);
    }

    /// The Unix socket comes first, since whoever waits there is in the middle of a handshake.
    fn next(&self) -> io::Result<Option<Socket>> {
        match take(&self.unix)? {
            Some(socket) => Ok(Some(Socket::Unix(socket))),
            None => Ok(take(&self.tcp)?.map(Socket::Tcp)),
        }
    }
}

fn listen(address: SockAddr) -> io::Result<CloseOnFork<socket2::Socket>> {
    let socket = open::<socket2::Socket>(address.domain())?;
    if address.domain() != Domain::UNIX {
        // A restarted engine takes its port back at once.
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit it.
        socket.set_tcp_nodelay(true)?;
    }
    if address.domain() == Domain::IPV6 {
        // Whatever the system's default, `[::]` takes IPv4 too.
        socket.set_only_v6(false)?;
    }
    socket.bind(&address)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn take<T: AsFd + From<OwnedFd>>(listener: &socket2::Socket) -> io::Result<Option<CloseOnFork<T>>> {
    unless_blocked(CloseOnFork::open(|| {
        let (socket, _) = listener.accept()?;
        socket.set_nonblocking(true).map(|()| OwnedFd::from(socket).into())
    }))
}

impl Drop for Acceptor {
    /// Frees the port even if a child that is about to `exec` holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.tcp.shutdown(Shutdown::Both);
        let _ = self.unix.shutdown(Shutdown::Both);
    }
}
