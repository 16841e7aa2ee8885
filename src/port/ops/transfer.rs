//! Reading and writing a peer's memory.

use super::operation::{Operation, Submit, options};
use crate::memory::Plan;
use crate::peer::Remote;
use crate::port::args::{LocalMemory, Options, Spec};
use crate::port::completion::{Rejected, Token};
use crate::port::submit::Submitter;
use crate::shared::Path;
use crate::transport::Direction;

/// The methods that reads and writes share.
macro_rules! transfer_options {
    () => {
        /// Where in the remote memory it starts, or where a plan's offsets count from there.
        #[inline]
        pub fn at(mut self, remote_offset: u64) -> Self {
            self.spec.offset = remote_offset;
            self
        }

        /// Then adds 1 to this signal of the peer, once all the bytes are visible at their
        /// destination. If the grant has been revoked by then, the peer drops the signal.
        pub fn then_signal(mut self, number: u32) -> Self {
            self.spec.signal = Some(number);
            self
        }

        /// Then sends this message, of at most
        /// [`Message::MAX_COPIED_BYTES`](crate::Message::MAX_COPIED_BYTES), once all the bytes are
        /// visible at their destination. It is not ordered with other messages.
        pub fn then_send(mut self, message: &'a [u8]) -> Self {
            self.spec.trailer = Some(message);
            self
        }

        /// Rules a path out. With none left it fails with
        /// [`Fault::PathForbidden`](crate::Fault::PathForbidden), and moves nothing.
        pub fn forbid(mut self, path: Path) -> Self {
            self.spec.forbidden |= path.bit();
            self
        }
    };
}
pub(super) use transfer_options;

/// Writes local memory to a peer. Success means that the bytes have taken effect: the peer's CPU,
/// the GPU work that it launches and every later operation see them.
///
/// After a failure the destination is unspecified, and bytes may still land in it until the peer
/// [revokes](crate::Revoke) the grant.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Write<'a> {
    local: LocalMemory<'a>,
    spec: Spec<'a>,
    options: Options<'a>,
}

impl<'a> Write<'a> {
    /// Writes all of `from` to the start of `to`.
    #[inline]
    pub fn new(from: impl Into<LocalMemory<'a>>, to: &'a Remote) -> Self {
        Self {
            local: from.into(),
            spec: Spec::new(Direction::Write, to, None),
            options: Options::default(),
        }
    }

    /// Writes the pieces of a plan, whose source is `from` and whose destination is `to`.
    #[inline]
    pub fn plan(from: impl Into<LocalMemory<'a>>, to: &'a Remote, plan: &'a Plan) -> Self {
        let spec = Spec::new(Direction::Write, to, Some(plan));
        Self { local: from.into(), spec, options: Options::default() }
    }

    /// Changes nothing: every write succeeds only once its bytes are visible.
    pub fn visible(self) -> Self {
        self
    }

    transfer_options!();
    options!(gated);
}

impl Operation for Write<'_> {}

impl Submit for Write<'_> {
    #[inline]
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        port.transfer(self.local, &self.spec, &self.options)
    }
}

/// Reads a peer's memory. Success means that the bytes are visible here, to the CPU and to GPU work
/// launched afterwards.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Read<'a> {
    local: LocalMemory<'a>,
    spec: Spec<'a>,
    options: Options<'a>,
}

impl<'a> Read<'a> {
    /// Fills all of `into` from the start of `from`.
    #[inline]
    pub fn new(from: &'a Remote, into: impl Into<LocalMemory<'a>>) -> Self {
        Self {
            local: into.into(),
            spec: Spec::new(Direction::Read, from, None),
            options: Options::default(),
        }
    }

    /// Reads the pieces of a plan, whose source is `from` and whose destination is `into`.
    #[inline]
    pub fn plan(from: &'a Remote, into: impl Into<LocalMemory<'a>>, plan: &'a Plan) -> Self {
        let spec = Spec::new(Direction::Read, from, Some(plan));
        Self { local: into.into(), spec, options: Options::default() }
    }

    transfer_options!();
    options!(gated);
}

impl Operation for Read<'_> {}

impl Submit for Read<'_> {
    #[inline]
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        port.transfer(self.local, &self.spec, &self.options)
    }
}

/// Many writes from regions, to any peers, as one submission with one token.
///
/// Either all are accepted or none is. It takes a slot of the port for each write and one more, so
/// a port that is not that deep is always [`Full`](crate::Rejection::Full) for it. It
/// completes when all have ended, with the first fault and that write's peer, or with the total
/// of their bytes. One that fails does not stop the others.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Scatter<'a> {
    writes: &'a [Write<'a>],
    tag: u64,
}

impl<'a> Scatter<'a> {
    /// Each write keeps its own gate, timeout, signal and trailing message.
    pub fn new(writes: &'a [Write<'a>]) -> Self {
        Self { writes, tag: 0 }
    }

    /// A number of the caller's choice, which comes back in the completion.
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }
}

impl Operation for Scatter<'_> {}

impl Submit for Scatter<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        let writes = self.writes.iter().map(|write| (&write.local, &write.spec, &write.options));
        Ok(port.scatter(writes, self.tag)?)
    }
}
