//! What a port hands back: tokens, completions and rejections.

use std::time::Duration;

use crate::error::{Error, Fault, Rejection};
use crate::memory::Buf;
use crate::peer::PeerId;
use crate::shared::Path;

/// The ticket for one operation. It owns nothing: the port does, until the completion is collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub(super) port: u32,
    pub(super) serial: u64,
}

impl Token {
    #[inline(always)]
    pub(super) fn slot(self) -> u16 {
        self.serial as u16
    }
}

/// The end of an operation. Good or bad, the engine, the NIC and the GPU have finished with its
/// local memory, unless the fault is [`Fault::Leaked`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The operation's token.
    pub token: Token,
    /// Whether it succeeded.
    pub result: Result<(), Fault>,
    /// After a success, the bytes sent, received, read or written. Of an [`Atomic`](crate::Atomic),
    /// what the word held before. Otherwise 0.
    pub value: u64,
    /// The path of a read or a write that had bytes to move and got as far as choosing one. Of a
    /// [`Scatter`](crate::Scatter), the path that all of its writes took, if there is one.
    pub path: Option<Path>,
    /// The peer at the other end. Of a receive from any peer, the sender.
    /// [`Engine::known_peer`](crate::Engine::known_peer) finds it, even once it is lost.
    pub peer: Option<PeerId>,
    /// From when the engine took the operation up until it ended, however late it is collected. It
    /// includes time behind a gate, and is exact to one pass of the poller.
    ///
    /// It is zero only where nothing was timed: for plain messages and receives of an inline
    /// engine, and for an operation that no poller saw.
    pub duration: Duration,
    /// The operation's tag, or 0.
    pub tag: u64,
    /// The buffer that moved into the operation.
    pub buf: Option<Buf>,
}

impl Completion {
    /// The completion if it is a success, for use with `?`.
    ///
    /// # Errors
    ///
    /// Its fault. A buffer then goes back to its pool.
    #[inline(always)]
    pub fn into_result(self) -> Result<Self, Fault> {
        self.result?;
        Ok(self)
    }
}

/// A submission that started nothing.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why.
    pub reason: Rejection,
    /// The buffer that was to move into the operation.
    pub buf: Option<Buf>,
}

impl From<Rejection> for Rejected {
    fn from(reason: Rejection) -> Self {
        Self { reason, buf: None }
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.reason.into()
    }
}
