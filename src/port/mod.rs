//! Ports: one thread's handle for submitting and polling. That thread owns all of its state.

#![allow(unsafe_code)]

mod completion;
pub(crate) mod ops;
mod revocations;
mod slots;
mod submit;
mod wait;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use completion::{Completion, Rejected, Token};
use revocations::Revocation;
use slots::{Ready, Slots, Stage};

use crate::config::Drive;
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::memory::region::EngineId;
use crate::memory::room::check_room;
use crate::op::ports::{MAX_DEPTH, MAX_PORTS, PortShared, SLOT_BYTES, WorkerEnd, join};
use crate::port::ops::Operation;
use crate::shared::Waker;
use crate::sync::biased::Owner;
use crate::sync::lock;
use crate::sys::os::fork;
use crate::sys::os::memory::Mapping;
use crate::wire::frame::MAX_WHOLE_BYTES;
use crate::worker::Workers;
use crate::worker::{Poller, Pollers};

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
    /// By worker.
    lanes: Box<[Lane]>,
    /// Of an inline engine: its worker, and this port's place in it.
    inline: Option<(Owner<Option<Poller>>, u16)>,
    /// Whether the inline worker has been given work since its last pass. A message that it took
    /// is ready to collect at once, but must not be collected before that pass has sent it.
    owes_pass: bool,
    revocations: Vec<Revocation>,
    engine: EngineId,
    fork: u32,
    /// By slot, room for a message that is sent by copy.
    copies: Arc<Mapping>,
    shared: Arc<PortShared>,
    pollers: Arc<Pollers>,
    not_sync: PhantomData<Cell<()>>,
}

struct Lane {
    end: WorkerEnd,
    waker: Arc<Waker>,
}

impl Port {
    pub(crate) fn new(pollers: &Arc<Pollers>, depth: usize) -> Result<Self> {
        static PORTS: AtomicU32 = AtomicU32::new(0);
        let refuse = |kind, cause: String| Error::new(kind, "open a port", cause);
        let workers = &pollers.workers;
        if workers.fork != fork::generation() {
            return Err(Rejection::Forked.into());
        }
        if let Some(cause) = pollers.stop_cause() {
            let why = match cause {
                Fault::Panicked => cause.to_string(),
                _ => Rejection::Closed.to_string(),
            };
            return Err(refuse(ErrorKind::Closed, why));
        }
        if !(1..=MAX_DEPTH).contains(&depth) {
            let cause = format!("its depth is {depth}, and must be from 1 to {MAX_DEPTH}");
            return Err(refuse(ErrorKind::InvalidInput, cause));
        }
        let slot_bytes =
            MAX_WHOLE_BYTES + size_of::<slots::Slot>() + workers.wakers.len() * SLOT_BYTES;
        check_room(depth * slot_bytes, "open a port", "lower its depth")?;
        let copies = Arc::new(Mapping::anonymous(depth * MAX_WHOLE_BYTES)?);
        // Relaxed: it only has to be unique.
        let shared = PortShared::new(PORTS.fetch_add(1, Ordering::Relaxed), depth);
        let mut ports = lock(&pollers.ports);
        if ports.len() >= MAX_PORTS {
            return Err(refuse(ErrorKind::Limit, format!("the engine already has {MAX_PORTS}")));
        }
        let mut poller = None;
        if workers.settings.drive == Drive::Inline {
            let taken = || refuse(ErrorKind::Limit, "an inline engine has only one".into());
            poller =
                Some(pollers.claim_inline().ok_or_else(|| taken().remedy("use the thread drive"))?);
        }
        ports.push(Arc::downgrade(&shared));
        drop(ports);
        // A receive from any peer goes to every worker, and may linger at one after it has ended.
        let entries = if workers.wakers.len() > 1 { 2 * depth } else { depth };
        let mut inline = None;
        let lane = |(worker, waker): (usize, &Arc<Waker>)| {
            let (end, theirs) = join(&shared, depth, if poller.is_some() { 1 } else { entries });
            match poller.take() {
                Some(mut owner) => {
                    // If the worker has just stopped, the port rejects everything.
                    let add = |poller: &mut Poller| poller.worker.add_inline_port(theirs);
                    let place = owner.with(|poller| poller.as_mut().map_or(0, add));
                    inline = Some((owner, place));
                }
                None => workers.add_port(worker, theirs),
            }
            Lane { end, waker: Arc::clone(waker) }
        };
        let lanes = workers.wakers.iter().enumerate().map(lane).collect();
        Ok(Self {
            slots: Slots::new(shared.id, depth),
            lanes,
            inline,
            owes_pass: false,
            revocations: Vec::new(),
            engine: workers.id,
            fork: workers.fork,
            copies,
            shared,
            pollers: Arc::clone(pollers),
            not_sync: PhantomData,
        })
    }

    /// Starts an operation.
    ///
    /// # Errors
    ///
    /// If nothing started. [`Rejection::Full`] is back-pressure, which a [`Revoke`](crate::Revoke)
    /// is spared. A buffer comes back in the error.
    #[inline(always)]
    pub fn submit(&mut self, operation: impl Operation) -> Result<Token, Rejected> {
        operation.submit(self)
    }

    /// Collects an operation's completion, if it has ended.
    ///
    /// # Errors
    ///
    /// If the token is another port's, or its completion was already collected.
    #[inline(always)]
    pub fn poll(&mut self, token: Token) -> Result<Option<Completion>, Rejection> {
        if self.stage(token)? != Stage::Ready || self.owes_pass {
            self.advance();
        }
        Ok(self.slots.try_collect(token))
    }

    /// Collects the completions of all operations that have ended, the oldest first.
    ///
    /// Those that the iterator is not asked for stay to be collected.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Completion> + '_ {
        if self.fork == fork::generation() {
            self.advance();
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
        if !self.wait_until(timeout, move |slots| slots.stage(token) == Stage::Ready) {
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
            self.wait_until(timeout, |slots| {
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
        Ok(self.wait_until(timeout, |slots| {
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
        if self.fork == fork::generation() {
            self.wait_until(timeout, |slots| slots.first_ready().is_some());
        }
        Ready(&mut self.slots).next()
    }

    /// Asks for an operation to end early. It still completes, once its memory is quiet: as
    /// [`Fault::Cancelled`], or with its real outcome if the cancel came too late.
    ///
    /// A cancelled receive loses no message. A cancelled write may still land until the peer
    /// revokes the grant.
    ///
    /// # Errors
    ///
    /// As for [`poll`](Self::poll).
    pub fn cancel(&mut self, token: Token) -> Result<(), Rejection> {
        if self.stage(token)? != Stage::InFlight {
            return Ok(());
        }
        if usize::from(token.slot()) >= self.slots.depth() {
            self.slots.at(token.slot()).extras.is_cancelled = true;
            return Ok(());
        }
        self.owes_pass = self.is_inline();
        let mut cancel = |number: u16, slot: &slots::Slot| {
            self.shared.cancelled.raise(number.into(), slot.serial);
            // Any worker may have claimed a receive from any peer, but then it has its message.
            let lane = &mut self.lanes[usize::from(slot.worker)];
            lane.end.cancels.raise(number.into());
            lane.end.requests.poke();
            lane.waker.wake();
        };
        if self.slots.at(token.slot()).members == 0 {
            cancel(token.slot(), self.slots.at(token.slot()));
        } else {
            self.slots.members(token.slot()).for_each(|(number, slot)| cancel(number, slot));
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

    /// Makes one of the engine's workers panic in its next pass. Not part of the API.
    #[cfg(feature = "testkit")]
    #[doc(hidden)]
    pub fn panic_worker(&self, worker: usize) {
        self.workers().panic_worker(worker);
    }

    #[inline(always)]
    fn stage(&self, token: Token) -> Result<Stage, Rejection> {
        match self.slots.stage(token) {
            _ if self.fork != fork::generation() => Err(Rejection::Forked),
            _ if !self.slots.is_own(token) => Err(Rejection::ForeignToken),
            Stage::Free => Err(Rejection::StaleToken),
            stage => Ok(stage),
        }
    }

    pub(crate) fn workers(&self) -> &Workers {
        &self.pollers.workers
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if self.fork == fork::generation() {
            // One of them may say that its memory must be leaked.
            self.take_completions();
            self.with_poller(|poller, _| poller.worker.leave_fast_path());
            self.revocations
                .iter()
                .for_each(|it| self.slots.end_here(it.slot, Err(Fault::Cancelled)));
        }
        let slots = std::mem::replace(&mut self.slots, Slots::new(0, 0));
        if self.fork != fork::generation() {
            // The parent's locks and devices are not ours to touch.
            return std::mem::forget((slots, self.inline.take(), Arc::clone(&self.pollers)));
        }
        lock(&self.pollers.ports).retain(|port| !Weak::ptr_eq(port, &Arc::downgrade(&self.shared)));
        // Nothing reads them through this: the lock only lets several workers share them.
        let held = Arc::new((std::sync::Mutex::new(slots), Arc::clone(&self.copies)));
        for worker in 0..self.lanes.len() {
            self.workers().remove_port(worker, self.shared.id, Box::new(Arc::clone(&held)));
        }
        if self.inline.take().is_some() {
            // The control thread steps the worker from now on.
            self.workers().notice_alarm.ring();
        }
        if self.workers().stopped.get() == Some(&Fault::Leaked) {
            std::mem::forget(held);
        }
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({} of {} slots taken)", self.in_flight(), self.slots.depth())
    }
}
