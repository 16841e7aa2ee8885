//! Operations that have no local memory: signals, revocations and atomic updates.

use std::sync::Arc;

use super::sealed::Submit;
use super::{Operation, Options, options};
use crate::error::Rejection;
use crate::memory::Rights;
use crate::memory::grants::Grantee;
use crate::memory::id::Id;
use crate::op::{Gate, Held, Work};
use crate::peer::{Grant, Peer, Remote};
use crate::port::{Port, Rejected, Token};
use crate::shared::SIGNAL_WORKER;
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
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let state = &self.peer.state;
        port.check(state.engine, 1)?;
        if self.number >= state.terms.signals {
            return Err(Rejection::UnknownSignal.into());
        }
        let (slot, work) = (port.claim(self.options.tag), Work::Signal(self.number));
        // SAFETY: The work points to nothing.
        Ok(unsafe { port.dispatch(slot, (state.home, state.id), work, Gate::Open, &self.options) })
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
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        port.check(port.engine(), 1)?;
        if self.number as usize >= port.workers().signals.len() {
            return Err(Rejection::UnknownSignal.into());
        }
        let (slot, gate) = (port.claim(self.options.tag), Gate::Signal(self.number, self.value));
        // SAFETY: The gate points to nothing.
        Ok(unsafe {
            port.dispatch(slot, (SIGNAL_WORKER, Id::NONE), Work::Nothing, gate, &self.options)
        })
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
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let state = &self.grant.peer.state;
        let has_room = port.check_revocation(state.engine)?;
        let grant = Id(self.grant.id());
        state.revoke(grant);
        if !has_room {
            return Ok(port.follow_revocation((state, grant), self.options)?);
        }
        let slot = port.claim(self.options.tag);
        port.slot(slot).hold_revoker(Arc::clone(state));
        // SAFETY: The slot holds the peer's state, which holds the ledger.
        unsafe {
            let gate = Gate::Quiet(Held::new(&state.ledger), grant);
            Ok(port.dispatch(slot, (state.home, Id::NONE), Work::Nothing, gate, &self.options))
        }
    }
}

/// Changes one aligned 64-bit word of a peer's host memory atomically. The completion's
/// [`value`](crate::Completion::value) is what the word held before.
///
/// The grant needs [`Rights::ATOMIC`]. The peer's worker applies it, so it is atomic with the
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
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let Self { remote, update, options } = self;
        port.check(remote.engine, 1)?;
        if remote.descriptor.on_gpu {
            return Err(Rejection::NeedsHostMemory.into());
        }
        remote.admit(Rights::ATOMIC, update.offset, 8)?;
        if !update.offset.is_multiple_of(8) {
            return Err(Rejection::Misaligned.into());
        }
        let (slot, work) = (port.claim(options.tag), Work::Atomic(update));
        // SAFETY: The work points to nothing.
        Ok(unsafe { port.dispatch(slot, (remote.home, remote.peer), work, Gate::Open, &options) })
    }
}
