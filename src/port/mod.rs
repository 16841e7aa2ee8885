//! Ports: one thread's handle for submitting and polling. That thread owns all of its state.
//!
//! | File | Holds |
//! |---|---|
//! | [`ops`], [`args`] | Operations as callers describe them |
//! | [`submit`] | How one is checked, and becomes a request |
//! | [`slots`] | What each keeps alive, and the [`completion`]s that wait to be collected |
//! | [`channels`] | The way to the workers and back; [`inline`] and [`revocations`] are its parts |
//! | [`wait`] | Spinning, yielding and sleeping |

mod args;
mod channels;
mod completion;
mod inline;
pub(crate) mod ops;
mod revocations;
mod slots;
mod submit;
mod wait;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use channels::Channels;
pub use completion::{Completion, Rejected, Token};
use ops::Operation;
use slots::{Ready, Slots, Stage};
use submit::Submitter;
use wait::Waiter;

use crate::error::{Rejection, Result};
use crate::worker::Pollers;

/// One thread's handle for submitting operations and collecting their completions.
///
/// Submitting and polling take no lock and allocate nothing. An operation takes one of the port's
/// slots from its submission until its completion is collected, which happens exactly once.
/// Dropping the port cancels its operations, and the engine keeps their memory until it is quiet.
///
/// The port of an [inline](crate::Drive::Inline) engine does the engine's work whenever it is
/// polled or waited on. A lone short message may leave within `submit`; count on nothing else
/// moving in between.
///
/// A port can move to another thread, but two threads cannot share one:
///
/// ```compile_fail,E0277
/// fn shared<T: Sync>() {}
/// shared::<spinlane::Port>();
/// ```
#[repr(align(128))]
pub struct Port {
    slots: Slots,
    channels: Channels,
    not_sync: PhantomData<Cell<()>>,
}

impl Port {
    pub(crate) fn new(pollers: &Arc<Pollers>, depth: usize) -> Result<Self> {
        let (channels, slots) = Channels::open(pollers, depth)?;
        Ok(Self { slots, channels, not_sync: PhantomData })
    }

    /// Starts an operation.
    ///
    /// # Errors
    ///
    /// If nothing started. [`Rejection::Full`] is back-pressure, which a [`Revoke`](crate::Revoke)
    /// is spared. A buffer comes back in the error.
    #[inline(always)]
    pub fn submit(&mut self, operation: impl Operation) -> Result<Token, Rejected> {
        operation.submit(Submitter::new(&mut self.slots, &mut self.channels))
    }

    /// Collects an operation's completion, if it has ended.
    ///
    /// # Errors
    ///
    /// If the token is another port's, or its completion was already collected.
    #[inline(always)]
    pub fn poll(&mut self, token: Token) -> Result<Option<Completion>, Rejection> {
        if self.stage(token)? != Stage::Ready || self.channels.owes_pass() {
            self.channels.advance(&mut self.slots);
        }
        Ok(self.slots.try_collect(token))
    }

    /// Collects the completions of all operations that have ended, the oldest first.
    ///
    /// Those that the iterator is not asked for stay to be collected.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Completion> + '_ {
        if !self.channels.is_forked() {
            self.channels.advance(&mut self.slots);
        }
        Ready(&mut self.slots)
    }

    /// Waits for an operation, and collects its completion.
    ///
    /// `None` means that the time ran out. That is no completion: the operation goes on, and its
    /// memory is still in use. The wait spins at first, then offers its core, then sleeps.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll).
    #[inline(always)]
    pub fn wait(
        &mut self,
        token: Token,
        timeout: Duration,
    ) -> Result<Option<Completion>, Rejection> {
        self.stage(token)?;
        if !self.waiter().until(timeout, move |slots| slots.stage(token) == Stage::Ready) {
            return Ok(None);
        }
        Ok(Some(self.slots.collect(token.slot())))
    }

    /// Waits for an operation to end, however long that takes, and collects its completion.
    ///
    /// To bound the wait, give the operation a timeout. Then its memory is quiet on return.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll), and the operation's fault. A buffer then goes back to its pool.
    pub fn finish(&mut self, token: Token) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait(token, Duration::MAX)? {
                return Ok(completion.into_result()?);
            }
        }
    }

    /// Waits for any of these operations, and collects the first in the list that has ended.
    ///
    /// `None` means that the time ran out, or that the list is empty.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll), for any of the tokens.
    pub fn wait_any(
        &mut self,
        tokens: &[Token],
        timeout: Duration,
    ) -> Result<Option<Completion>, Rejection> {
        tokens.iter().try_for_each(|&token| self.stage(token).map(drop))?;
        let ended = |slots: &Slots| {
            tokens.iter().copied().find(|&token| slots.stage(token) == Stage::Ready)
        };
        if !tokens.is_empty() {
            // The list is gone through again only when something has ended.
            let mut seen = None;
            self.waiter().until(timeout, |slots| {
                seen.replace(slots.last_ready()) != seen && ended(slots).is_some()
            });
        }
        Ok(ended(&self.slots).map(|token| self.slots.collect(token.slot())))
    }

    /// Waits until all of these operations have ended, and says whether they did in time.
    ///
    /// It collects nothing, so that no completion is lost to a timeout. [`poll`](Self::poll) or
    /// [`drain`](Self::drain) then does so at once.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll), for any of the tokens.
    pub fn wait_all(&mut self, tokens: &[Token], timeout: Duration) -> Result<bool, Rejection> {
        tokens.iter().try_for_each(|&token| self.stage(token).map(drop))?;
        let mut pending = tokens.iter().peekable();
        Ok(self.waiter().until(timeout, |slots| {
            while pending.next_if(|&&token| slots.stage(token) == Stage::Ready).is_some() {}
            pending.peek().is_none()
        }))
    }

    /// Waits for whichever operation ends next, and collects its completion.
    ///
    /// `None` means that the time ran out. With nothing in flight it waits that long, which is how
    /// an inline engine serves its peers.
    #[inline(always)]
    pub fn next(&mut self, timeout: Duration) -> Option<Completion> {
        if !self.channels.is_forked() {
            self.waiter().until(timeout, |slots| slots.first_ready().is_some());
        }
        Ready(&mut self.slots).next()
    }

    /// Asks for an operation to end early. It still completes, once its memory is quiet: as
    /// [`Fault::Cancelled`](crate::Fault::Cancelled), or with its real outcome if the cancel came
    /// too late.
    ///
    /// A cancelled receive loses no message. A cancelled write may still land until the peer
    /// revokes the grant.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll).
    pub fn cancel(&mut self, token: Token) -> Result<(), Rejection> {
        if self.stage(token)? == Stage::InFlight {
            self.channels.cancel(&mut self.slots, token.slot());
        }
        Ok(())
    }

    /// How many more operations it can take now.
    #[inline]
    pub fn room(&self) -> usize {
        self.slots.free()
    }

    /// How many slots are taken: by operations in flight, and by completions not yet collected.
    pub fn in_flight(&self) -> usize {
        self.slots.taken()
    }

    /// Whether a receive from any peer would be rejected because a worker is behind.
    #[cfg(any(test, feature = "testkit"))]
    pub(crate) fn has_backlog(&self) -> bool {
        self.channels.has_backlog(self.slots.depth())
    }

    /// Makes one of the engine's workers panic in its next pass. Not part of the API.
    #[cfg(feature = "testkit")]
    #[doc(hidden)]
    pub fn panic_worker(&self, worker: usize) {
        self.channels.workers().panic_worker(worker);
    }

    #[inline(always)]
    fn stage(&self, token: Token) -> Result<Stage, Rejection> {
        match self.slots.stage(token) {
            _ if self.channels.is_forked() => Err(Rejection::Forked),
            _ if !self.slots.is_own(token) => Err(Rejection::ForeignToken),
            Stage::Free => Err(Rejection::StaleToken),
            stage => Ok(stage),
        }
    }

    #[inline(always)]
    fn waiter(&mut self) -> Waiter<'_> {
        Waiter::new(&mut self.slots, &mut self.channels)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.channels.close(&mut self.slots);
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({} of {} slots taken)", self.in_flight(), self.slots.depth())
    }
}
