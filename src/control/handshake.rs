//! A socket in its handshake. The control thread owns it, and it never blocks.

use std::io;
use std::time::Instant;

use super::socket::{Socket, is_hang_up};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::{is_out_of_descriptors, random};
use crate::wire::handshake::{
    DialStep, Dialler, Failure, Frame, Gate, Key, Keys, Listener, Parsed, Purpose, Refusal,
    SessionId, Trust, Version,
};

pub(super) struct Handshake {
    line: Line,
    role: Role,
    pub deadline: Instant,
}

enum Role {
    Dial { machine: Dialler, purpose: Purpose, unix: Option<Line> },
    Listen(Listener),
}

pub(super) enum Progress {
    Waiting,
    /// It waits at the listener's Unix socket, which the caller now has to watch too.
    AwaitsVoucher,
    Done(Purpose, Keys),
    /// The socket came only for a voucher, and has it.
    Served,
}

/// Why a handshake ended.
#[derive(Debug)]
pub(super) enum HandshakeError {
    Protocol(Failure),
    Socket(io::Error),
    /// The listener's Unix socket cannot be reached, so it is on another host or network namespace.
    NotLocal,
    TimedOut,
}

impl From<Failure> for HandshakeError {
    fn from(failure: Failure) -> Self {
        Self::Protocol(failure)
    }
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        Self::Socket(error)
    }
}

impl Handshake {
    pub fn dial(socket: Socket, trust: Trust, purpose: Purpose, deadline: Instant) -> Result<Self> {
        let (machine, hello) = Dialler::new(trust, purpose, random_bytes()?, socket.addresses());
        let role = Role::Dial { machine, purpose, unix: None };
        Ok(Self { line: Line::new(socket, hello.encode()), role, deadline })
    }

    pub fn listen(socket: Socket, deadline: Instant) -> Result<Self> {
        let role = Role::Listen(Listener::new(random_bytes()?, socket.addresses()));
        Ok(Self { line: Line::new(socket, Vec::new()), role, deadline })
    }

    pub fn socket(&self) -> &Socket {
        &self.line.socket
    }

    pub fn unix(&self) -> Option<&Socket> {
        let Role::Dial { unix, .. } = &self.role else { return None };
        unix.as_ref().map(|line| &line.socket)
    }

    /// No byte beyond the handshake has been read from it.
    pub fn into_socket(self) -> Socket {
        self.line.socket
    }

    /// Goes as far as the bytes that have arrived allow, which is a few frames at most.
    pub fn advance(
        &mut self,
        gate: &Gate,
        attach_key: impl Fn(&SessionId) -> Option<Key>,
    ) -> Result<Progress, HandshakeError> {
        let line = &mut self.line;
        match &mut self.role {
            Role::Dial { machine, purpose, unix } => dial(line, machine, *purpose, unix),
            Role::Listen(machine) => listen(line, machine, gate, attach_key).inspect_err(|why| {
                if let HandshakeError::Protocol(failure) = why {
                    let _ = line.send(&failure.reply());
                }
            }),
        }
    }
}

fn dial(
    line: &mut Line,
    machine: &mut Dialler,
    purpose: Purpose,
    unix: &mut Option<Line>,
) -> Result<Progress, HandshakeError> {
    while let Some(frame) = unix.as_mut().unwrap_or(line).next()? {
        match machine.receive(&frame, unix.take().is_some())? {
            DialStep::Send(frame) => line.send(&frame)?,
            DialStep::Done(keys) => return Ok(Progress::Done(purpose, keys)),
            DialStep::AskVoucher(name, request) => {
                let socket = Socket::to_unix(name).map_err(|error| match error.kind() {
                    io::ErrorKind::ConnectionRefused => HandshakeError::NotLocal,
                    _ => error.into(),
                })?;
                if !socket.is_same_user() {
                    return Err(Failure::Refused(Refusal::OtherUser).into());
                }
                unless_hung_up(unix.insert(Line::new(socket, Vec::new())).send(&request))?;
                return Ok(Progress::AwaitsVoucher);
            }
        }
    }
    Ok(Progress::Waiting)
}

fn listen(
    line: &mut Line,
    machine: &mut Listener,
    gate: &Gate,
    attach_key: impl Fn(&SessionId) -> Option<Key>,
) -> Result<Progress, HandshakeError> {
    while let Some(frame) = line.next()? {
        if let Frame::AskVoucher { ticket } = frame {
            if !line.socket.is_same_user() {
                return Err(Failure::Refused(Refusal::OtherUser).into());
            }
            line.send(&Frame::Voucher(gate.voucher(&ticket)))?;
            return Ok(Progress::Served);
        }
        let (reply, outcome) = machine.receive(&frame, gate, &attach_key)?;
        line.send(&reply)?;
        if let Some((purpose, keys)) = outcome {
            return Ok(Progress::Done(purpose, keys));
        }
    }
    Ok(Progress::Waiting)
}

/// A socket that carries handshake frames.
struct Line {
    socket: Socket,
    input: Vec<u8>,
    /// What is left of the hello, which waits until the socket has connected.
    first: Vec<u8>,
}

impl Line {
    fn new(socket: Socket, first: Vec<u8>) -> Self {
        Self { socket, input: Vec::new(), first }
    }

    /// A whole handshake is far smaller than any socket's buffer.
    fn send(&self, frame: &Frame) -> io::Result<()> {
        let bytes = frame.encode();
        match self.socket.send(&bytes, &[])? == bytes.len() {
            true => Ok(()),
            false => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    fn next(&mut self) -> Result<Option<Frame>, HandshakeError> {
        if !self.first.is_empty() {
            let count = unless_hung_up(self.socket.send(&self.first, &[]))?;
            self.first.drain(..count);
        }
        loop {
            let mut bytes = match Frame::parse(&self.input)? {
                Parsed::Needs(len) => vec![0; len],
                Parsed::Whole(frame) => {
                    self.input.clear();
                    return Ok(Some(frame));
                }
            };
            match self.socket.receive(&mut bytes, &mut Vec::new())? {
                0 => return Ok(None),
                count => self.input.extend(&bytes[..count]),
            }
        }
    }
}

/// A listener that hangs up at once may have said why, which the next read finds.
fn unless_hung_up<T: Default>(sent: io::Result<T>) -> io::Result<T> {
    sent.or_else(|error| if is_hang_up(&error) { Ok(T::default()) } else { Err(error) })
}

impl HandshakeError {
    /// Whether the listener may merely have been busy or restarting.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Socket(error) if is_hang_up(error))
    }

    /// As the dialler tells it.
    pub fn error(&self, action: &str) -> Error {
        const SHARE: &str = "give both sides the same secret, as SPINLANE_SECRET or in the builder";
        const LOCAL: &str = "with no secret only processes of one user on one host connect";
        let auth = |cause: &str| Error::new(ErrorKind::Auth, action, cause).remedy(SHARE);
        let connect = |cause: &str| Error::new(ErrorKind::Connect, action, cause);
        match self {
            Self::Protocol(Failure::Refused(Refusal::NeedsSecret)) => {
                auth("the peer has a secret, and this engine has none")
            }
            Self::Protocol(Failure::Refused(Refusal::HasNoSecret)) => {
                auth("this engine has a secret, and the peer has none")
            }
            Self::Protocol(Failure::Refused(Refusal::WrongProof)) => auth(
                "the peer refused our proof: the secret is wrong, or there is none and a proxy \
                 stands in between",
            ),
            Self::Protocol(Failure::Impostor) => auth("the peer did not prove the secret"),
            Self::Protocol(Failure::Refused(Refusal::OtherUser)) => {
                auth(&format!("the peer runs as another user, and {LOCAL}"))
            }
            Self::NotLocal => {
                auth(&format!("the peer is on another host or network namespace, and {LOCAL}"))
            }
            Self::Protocol(Failure::Refused(Refusal::UnknownSession)) => {
                connect("the socket reached another engine than the control socket did")
            }
            Self::Protocol(Failure::Refused(Refusal::NoDescriptor)) => {
                Error::new(ErrorKind::Limit, action, "the peer has too many open files")
                    .remedy("raise ulimit -n there")
            }
            Self::Protocol(Failure::Version(theirs)) => {
                connect(&format!("the peer speaks {theirs}, and this engine {}", Version::OURS))
                    .remedy("run the same release of spinlane on both sides")
            }
            Self::Protocol(Failure::Garbage | Failure::Refused(Refusal::Malformed)) => {
                connect("what listens there is no spinlane engine").remedy("check the port")
            }
            Self::Socket(_) if self.may_pass() => connect("the peer hung up during the handshake"),
            Self::Socket(error) if is_out_of_descriptors(error) => {
                connect(&error.to_string()).remedy("raise ulimit -n")
            }
            Self::Socket(error) => connect(&error.to_string()),
            Self::TimedOut => {
                Error::new(ErrorKind::TimedOut, action, "the handshake got no answer in time")
            }
        }
    }
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    random::fill(&mut bytes).map(|()| bytes)
}
