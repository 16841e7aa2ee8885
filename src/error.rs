//! The three kinds of failure, told apart by what the caller can do next.
//!
//! An [`Error`] comes from a cold call. A [`Rejection`] means that nothing started. A [`Fault`]
//! ends an operation that did start.

use std::{fmt, io};

/// The result of a cold call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a cold call failed. Its text names the call, the device, the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`], for callers that act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range or contradicts another.
    InvalidInput,
    /// A setting, from the builder, a file or the environment, is not valid.
    Config,
    /// The named NIC or GPU, or its driver, is not there.
    NoDevice,
    /// A core is outside the set that this process may run on.
    CoreNotAllowed,
    /// The locked-memory limit is too low.
    LockedMemory,
    /// Host or GPU memory ran out.
    OutOfMemory,
    /// A descriptor is malformed, or is for another engine or connection.
    BadDescriptor,
    /// This build, device or kind of memory cannot do it.
    Unsupported,
    /// A stated limit was reached.
    Limit,
    /// The peer cannot be reached, or shares no transport with this engine.
    Connect,
    /// The peer did not prove that it may connect, or refused our proof.
    Auth,
    /// The peer has gone.
    PeerLost,
    /// The time ran out.
    TimedOut,
    /// The engine has shut down, or belongs to the process that forked this one.
    Closed,
    /// The CUDA driver reported an error.
    Gpu,
    /// libibverbs reported an error.
    Verbs,
    /// The operating system reported an error.
    Os,
    /// Made from a [`Rejection`]. `Closed` and `Forked` make [`Closed`](Self::Closed) instead.
    Rejected(Rejection),
    /// Made from a [`Fault`].
    Fault(Fault),
}

impl Error {
    /// Reads "cannot `action`: `cause`".
    pub(crate) fn new(
        kind: ErrorKind,
        action: impl fmt::Display,
        cause: impl fmt::Display,
    ) -> Self {
        Self { kind, message: format!("cannot {action}: {cause}") }
    }

    /// Appends what the user can do about it.
    pub(crate) fn remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.message = format!("{}; {remedy}", self.message);
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Why a hot call started nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// Back-pressure: every slot of the port is taken.
    #[error("the port is full; collect a completion and submit again")]
    Full,
    /// Back-pressure: every slot of the pool is leased.
    #[error("the pool is empty; drop a buffer and take again")]
    PoolEmpty,
    /// The operation reaches past the end of the local memory.
    #[error("the operation reaches past the end of the local memory")]
    LocalRange,
    /// The operation reaches past the end of the remote region.
    #[error("the operation reaches past the end of the remote region")]
    RemoteRange,
    /// The grant does not allow this operation.
    #[error("the grant lacks the right that this operation needs")]
    MissingRights,
    /// The destination was registered as read-only.
    #[error("the destination was registered as read-only")]
    ReadOnly,
    /// The token's completion was already collected.
    #[error("the token is stale: its completion was already collected")]
    StaleToken,
    /// The token comes from another port.
    #[error("the token belongs to another port")]
    ForeignToken,
    /// A region, buffer, peer or grant comes from another engine.
    #[error("the memory, peer or grant belongs to another engine")]
    ForeignHandle,
    /// More bytes than a submission can carry by copy.
    #[error("a message sent by copy holds at most 1024 bytes; send a longer one from a buffer")]
    TooLong,
    /// The signal's number is not below the receiver's count of signals.
    #[error("the receiver has no signal with this number")]
    UnknownSignal,
    /// An offset or length is no multiple of the element's size.
    #[error("an offset or length is no multiple of the element size")]
    Misaligned,
    /// The operation needs host memory.
    #[error("the operation works only on host memory")]
    NeedsHostMemory,
    /// A scatter cannot hand buffers back, so its writes come from regions.
    #[error("the writes of a scatter must come from regions, not from buffers")]
    NeedsRegion,
    /// A receive that waits for an event or a trigger must name its peer or keep its place.
    #[error("a receive that waits for an event or a trigger must name its peer or keep its place")]
    NeedsPeer,
    /// The memory of a message lies in more than one segment of its region.
    #[error(
        "the memory of a message must lie in one segment of its region; slice it, or use a write"
    )]
    SpansSegments,
    /// The engine has shut down.
    #[error("the engine has shut down")]
    Closed,
    /// The handle was inherited through `fork`.
    #[error("the engine belongs to the parent process; start a new one after fork")]
    Forked,
}

/// Why an operation that started did not succeed: the first cause, not the errors behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The caller cancelled it.
    #[error("the operation was cancelled")]
    Cancelled,
    /// Its own deadline passed, or it made no progress for the engine's default deadline.
    #[error("the operation's deadline passed")]
    TimedOut,
    /// The grant was revoked, or never existed.
    #[error("the peer has revoked this grant")]
    Revoked,
    /// The target found the rights or the bounds of the grant exceeded.
    #[error("the peer refused access: outside the grant's rights or bounds")]
    Denied,
    /// The next message does not fit. It stays queued for the next receive.
    #[error("the buffer is too short for the next message, which needs {needed} bytes")]
    #[non_exhaustive]
    TooShort {
        /// The message's length.
        needed: u64,
    },
    /// The next message is no whole number of elements to reduce. It stays queued.
    #[error("the next message's length is no multiple of the element size")]
    Misaligned,
    /// The sender gave the message up after part of it had arrived.
    #[error("the sender gave the message up half way")]
    Abandoned,
    /// A page number or the count in a build of a [`GpuPlan`](crate::GpuPlan) was out of bounds.
    #[error("a page number or the count that the GPU gave is out of bounds")]
    OutOfRange,
    /// A build of a [`GpuPlan`](crate::GpuPlan) was dropped, as it found its place still in use.
    #[error("the GPU built this plan too far ahead of its transfers")]
    Overrun,
    /// Every path that could carry the operation was forbidden.
    #[error("every path that could carry this operation is forbidden")]
    PathForbidden,
    /// Either side closed the connection, or the peer's process ended.
    #[error("the connection was closed, or the peer's process ended")]
    PeerClosed,
    /// The peer sent no heartbeat for the peer timeout.
    #[error("the peer stopped answering heartbeats")]
    PeerSilent,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer broke the protocol")]
    Protocol,
    /// No link to the peer works. The engine rebuilds it when it can.
    #[error("the link to the peer is down")]
    LinkDown,
    /// A revocation went unconfirmed for the grace period, so the links were cut.
    #[error("the link was cut because a revocation went unconfirmed")]
    ShutOut,
    /// The NIC failed a work request.
    #[error("the NIC failed a work request: {} (vendor error {vendor:#x})", verbs_status(*status))]
    #[non_exhaustive]
    Verbs {
        /// The completion's `ibv_wc_status`.
        status: u32,
        /// The completion's `vendor_err`.
        vendor: u32,
    },
    /// The CUDA driver failed a copy or a kernel.
    #[error("the CUDA driver reported error {code}")]
    #[non_exhaustive]
    Gpu {
        /// The `CUresult`.
        code: u32,
    },
    /// A system call on the link failed.
    #[error("the link failed: {}", io::Error::from_raw_os_error(*errno))]
    #[non_exhaustive]
    Os {
        /// The error number.
        errno: i32,
    },
    /// The peer failed on its side, in its GPU or its driver.
    #[error("the peer could not finish its side of the operation")]
    Remote,
    /// The engine shut down.
    #[error("the engine shut down")]
    Shutdown,
    /// The poller panicked.
    #[error("the poller panicked")]
    Panicked,
    /// A device could not be shown to have finished with the memory, which is never released.
    #[error("a device may still be using the memory, so it is leaked; do not reuse it")]
    Leaked,
}

fn verbs_status(status: u32) -> &'static str {
    match status {
        1 => "local length error",
        2 => "local queue pair error",
        4 => "local protection error",
        5 => "flushed",
        9 => "remote invalid request",
        10 => "remote access error",
        11 => "remote operation error",
        12 => "the peer did not answer within the retries",
        13 => "the peer had no receive ready",
        _ => "unexpected status",
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        let kind = match rejection {
            Rejection::Closed | Rejection::Forked => ErrorKind::Closed,
            _ => ErrorKind::Rejected(rejection),
        };
        Self { kind, message: rejection.to_string() }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self { kind: ErrorKind::Fault(fault), message: fault.to_string() }
    }
}

/// Prints a size as people read it: `64 MiB`, `1.5 GiB`, `100 B`.
pub(crate) struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|&(shift, _)| self.0 >> shift > 0) {
            Some((shift, unit)) if self.0.trailing_zeros() >= shift => {
                write!(f, "{} {unit}", self.0 >> shift)
            }
            Some((shift, unit)) => {
                write!(f, "{:.1} {unit}", self.0 as f64 / f64::exp2(shift.into()))
            }
            None => write!(f, "{} B", self.0),
        }
    }
}
