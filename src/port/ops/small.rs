//! Operations that have no local memory: signals, revocations and atomic updates.

use super::operation::{Operation, Submit, options};
use crate::memory::id::Id;
use crate::peer::{Grant, Peer, Remote};
use crate::port::args::Options;
use crate::port::completion::{Rejected, Token};
use crate::port::submit::Submitter;
use crate::wire::frame::Update;

/// Adds 1 to one of a peer's signals.
///
/// A signal is a counter of the receiving engine that only rises, so an early arrival is never
/// lost. To raise one behind the bytes of a write, use [`Write::then_signal`](crate::Write::then_signal).
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Signal<'a> {
    peer: &'a Peer,
    number: u32,
    options: Options<'a>,
}

impl<'a> Signal<'a> {
    /// Raises the peer's signal with this number.
    pub fn raise(peer: &'a Peer, number: u32) -> Self {
        Self { peer, number, options: Options::default() }
    }

    /// Waits until this engine's own signal with this number has reached `value`.
    pub fn wait(number: u32, value: u64) -> SignalWait<'a> {
        SignalWait { number, value, options: Options::default() }
    }

    options!(gated);
}

impl Operation for Signal<'_> {}

impl Submit for Signal<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        Ok(port.raise_signal(&self.peer.state, self.number, &self.options)?)
    }
}

/// Waits for a signal. [`Signal::wait`] makes it. Only its own timeout or a cancel ends it early.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct SignalWait<'a> {
    number: u32,
    value: u64,
    options: Options<'a>,
}

impl<'a> SignalWait<'a> {
    options!();
}

impl Operation for SignalWait<'_> {}

impl Submit for SignalWait<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        Ok(port.await_signal(self.number, self.value, &self.options)?)
    }
}

/// Revokes a grant. Once this has succeeded, no byte of the grant lands, however slow or frozen the
/// peer is, and its memory can be reused at once.
///
/// A timeout or a cancel ends only the wait: the revocation goes on, and can be waited for again.
///
/// A full port takes it, and so does one whose engine has shut down. It then gets a slot beyond the
/// port's depth, which may allocate, and it ends and releases its latch only as the port is polled.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Revoke<'a> {
    grant: &'a Grant,
    options: Options<'a>,
}

impl<'a> Revoke<'a> {
    /// Revokes this grant, which may have been revoked before.
    pub fn new(grant: &'a Grant) -> Self {
        Self { grant, options: Options::default() }
    }

    options!();
}

impl Operation for Revoke<'_> {}

impl Submit for Revoke<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        Ok(port.revoke(&self.grant.peer.state, Id(self.grant.id()), &self.options)?)
    }
}

/// Changes one aligned 64-bit word of a peer's host memory atomically. The completion's
/// [`value`](crate::Completion::value) is what the word held before.
///
/// The grant needs [`Rights::ATOMIC`](crate::Rights::ATOMIC). The peer's worker applies it, so it is atomic with the
/// owner's own atomic instructions too. It is applied at most once: after a failure it may or may
/// not have been.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Atomic<'a> {
    remote: &'a Remote,
    update: Update,
    options: Options<'a>,
}

impl<'a> Atomic<'a> {
    fn new(remote: &'a Remote, offset: u64, operand: u64, expected: Option<u64>) -> Self {
        let update = Update { grant: remote.descriptor.grant, offset, operand, expected };
        Self { remote, update, options: Options::default() }
    }

    /// Adds to the word at `offset`, and wraps.
    pub fn fetch_add(remote: &'a Remote, offset: u64, amount: u64) -> Self {
        Self::new(remote, offset, amount, None)
    }

    /// Sets the word at `offset` to `new` if it holds `expected`.
    pub fn compare_swap(remote: &'a Remote, offset: u64, expected: u64, new: u64) -> Self {
        Self::new(remote, offset, new, Some(expected))
    }

    options!(gated);
}

impl Operation for Atomic<'_> {}

impl Submit for Atomic<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        Ok(port.update(self.remote, self.update, &self.options)?)
    }
}
