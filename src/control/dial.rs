//! What a caller asks of the control thread and waits for. It all runs on the caller's thread.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};

use super::binding::resolve;
use super::handle::{Command, ControlHandle, Dial, Refused};
use super::handshake::HandshakeError;
use super::later;
use super::socket::{canonical, connect_tcp};
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::id::Id;
use crate::shared::PeerState;
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::{affinity, is_out_of_descriptors};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How long one address may take, before the next gets its turn or a shutdown is noticed.
const LONGEST_TRY: Duration = Duration::from_secs(3);

const CHECK_THE_WAY: &str =
    "check that an engine listens there, and that no firewall is in the way";

/// It starts no further try once `is_unwanted` holds.
pub(crate) fn connect(
    control: &ControlHandle,
    address: &str,
    timeout: Duration,
    is_unwanted: impl Fn() -> bool,
) -> Result<Arc<PeerState>> {
    let action = &format!("connect to {address}");
    control.check(action)?;
    let deadline = later(Instant::now(), timeout);
    let left = || deadline.saturating_duration_since(Instant::now());
    let (addresses, mut pause) = (look_up(control, address, action, deadline)?, FIRST_PAUSE);
    let mut failure = HandshakeError::TimedOut.error(action);
    let patience = control.workers.settings.connect_timeout.unwrap_or(Duration::MAX);
    // Since when no socket has connected.
    let mut unreached = Instant::now();
    while !left().is_zero() && !is_unwanted() {
        for (index, target) in addresses.iter().enumerate() {
            let time = left().min(patience.saturating_sub(unreached.elapsed()));
            let share = time / (addresses.len() - index) as u32;
            let timeout = share.clamp(Duration::from_millis(1), LONGEST_TRY);
            let refused = match connect_tcp(*target, timeout) {
                // With nobody listening, the kernel may pick the port itself as the source.
                Ok(socket) if socket.local_addr().ok() == socket.peer_addr().ok() => continue,
                Ok(socket) => match shake_hands(control, socket, address, *target, deadline) {
                    Some(Ok(state)) => return Ok(state),
                    Some(Err(refused)) => {
                        unreached = Instant::now();
                        refused
                    }
                    None if failure.kind() == ErrorKind::Limit => return Err(failure),
                    None => return Err(HandshakeError::TimedOut.error(action)),
                },
                Err(error) => unreachable(action, error),
            };
            failure = refused.error;
            if !refused.is_passing {
                return Err(failure);
            }
        }
        if unreached.elapsed() >= patience {
            return Err(match failure.kind() {
                ErrorKind::TimedOut => {
                    let cause = format!("nothing has answered there for {patience:?}");
                    Error::new(ErrorKind::Connect, action, cause).remedy(CHECK_THE_WAY)
                }
                _ => failure,
            });
        }
        control.directory.pause(pause.min(left()));
        pause = (pause * 2).min(LONGEST_PAUSE);
        control.check(action)?;
    }
    Err(failure)
}

/// The system's resolver takes no timeout, so a name is looked up on a thread that can be left.
fn look_up(
    control: &ControlHandle,
    address: &str,
    action: &str,
    deadline: Instant,
) -> Result<Vec<SocketAddr>> {
    if let Ok(numeric) = address.trim().parse() {
        return Ok(vec![canonical(numeric)]);
    }
    let name = Address::with_port(address).ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, action, "it is no host with a port")
            .remedy("write host:port, such as decode-7:7400, 192.0.2.7:7400 or [::1]:7400")
    })?;
    let doing = action.to_owned();
    await_lookup(control, move || resolve(&name, &doing), action, deadline)
}

pub(crate) fn await_lookup(
    control: &ControlHandle,
    look_up: impl FnOnce() -> Result<Vec<SocketAddr>> + Send + 'static,
    action: &str,
    deadline: Instant,
) -> Result<Vec<SocketAddr>> {
    let (reply, outcome) = bounded(1);
    spawn(control, "spinlane-name", action, move || _ = reply.send(look_up()))?;
    loop {
        match outcome.recv_deadline(deadline.min(Instant::now() + LONGEST_PAUSE)) {
            Ok(addresses) => return addresses,
            Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => control.check(action)?,
            Err(_) => {
                let cause = "the host's name was not found in time";
                return Err(Error::new(ErrorKind::TimedOut, action, cause)
                    .remedy("check the name server, or give the address"));
            }
        }
    }
}

/// Starts a thread that nobody joins.
pub(crate) fn spawn(
    control: &ControlHandle,
    name: &str,
    action: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let cores = control.cores.clone();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        // The caller may be pinned.
        affinity::spread(&cores);
        work();
    });
    thread.map(drop).map_err(|cause| Error::os(format!("start a thread to {action}"), cause))
}

/// `None` if the time runs out.
fn shake_hands(
    control: &ControlHandle,
    socket: CloseOnFork<TcpStream>,
    name: &str,
    address: SocketAddr,
    deadline: Instant,
) -> Option<Result<Arc<PeerState>, Refused>> {
    let (reply, outcome) = bounded(1);
    control.commands.send(Command::Dial(socket, Dial { name: name.to_owned(), address, reply }));
    match outcome.recv_deadline(deadline) {
        Ok(outcome) => Some(outcome),
        Err(RecvTimeoutError::Timeout) => None,
        Err(_) => Some(Err(control.closed(&format!("connect to {name}")).into())),
    }
}

pub(crate) fn myself(control: &ControlHandle) -> Result<Arc<PeerState>> {
    let action = "connect the engine to itself";
    control.check(action)?;
    let (reply, outcome) = bounded(1);
    control.commands.send(Command::Myself(reply));
    outcome.recv().map_err(|_| control.closed(action))?.map_err(|refused| refused.error)
}

/// On return the peer counts as lost.
pub(crate) fn close_peer(control: &ControlHandle, peer: Id) {
    let (done, waited) = bounded(0);
    control.commands.send(Command::Close(peer, done));
    let _ = waited.recv();
}

/// Whoever is not there yet may be a moment later.
fn unreachable(action: &str, cause: io::Error) -> Refused {
    if is_out_of_descriptors(&cause) {
        return Error::os(action, cause).into();
    }
    let kind = match cause.kind() {
        io::ErrorKind::TimedOut => ErrorKind::TimedOut,
        _ => ErrorKind::Connect,
    };
    let error = Error::new(kind, action, cause).remedy(CHECK_THE_WAY);
    Refused { error, is_passing: true }
}
