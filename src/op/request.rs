//! What a port asks of a worker, and what comes back.
//!
//! A request points to things that its port keeps alive until the completion. That is the one
//! obligation here: a worker uses nothing of a request after it has finished the operation.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;

use super::import::Import;
use crate::error::Fault;
use crate::gpu::builds::Builds;
use crate::gpu::{Event, Latch, Trigger};
use crate::memory::id::Id;
use crate::memory::ledger::Ledger;
use crate::memory::plan::Shape;
use crate::memory::region::Memory;
use crate::memory::segments::View;
use crate::memory::{Place, Spot};
use crate::reduce::{Element, Reduce};
use crate::shared::Path;
use crate::transport::Direction;
use crate::wire::frame::Update;

/// A reference to something that a port keeps alive for an operation.
pub(crate) struct Held<T>(NonNull<T>);

// SAFETY: It is a shared reference in all but its lifetime.
unsafe impl<T: Sync> Send for Held<T> {}

impl<T> Held<T> {
    /// # Safety
    ///
    /// `value` stays alive and in place until the operation that gets this has completed.
    #[inline]
    pub unsafe fn new(value: &T) -> Self {
        Self(NonNull::from(value))
    }

    /// For a worker, which keeps what it derives from this no longer than it may keep this.
    #[inline]
    pub(crate) fn get(self) -> &'static T {
        // SAFETY: See `new`, and the obligation at the top of this module.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Held<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Held<T> {}

impl<T: 'static> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.get()
    }
}

/// A copy of a shared handle that counts no reference, because a port holds one.
pub(crate) struct Alias<T>(ManuallyDrop<T>);

impl<T> Alias<T> {
    /// # Safety
    ///
    /// `T` is an `Arc`, and a clone of it lives until the operation that gets this has completed.
    pub unsafe fn new(handle: &T) -> Self {
        // SAFETY: The copy is never dropped, so the count stays right.
        Self(ManuallyDrop::new(unsafe { std::ptr::read(handle) }))
    }
}

impl<T> Deref for Alias<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What an operation waits for before it starts.
pub(crate) enum Gate {
    Open,
    Event(Alias<Event>),
    Trigger(Alias<Trigger>, u64),
    /// The build with this number has ended, which is the plan of the transfer.
    Built(Held<Builds>, u64),
    /// One of the engine's signals has reached a value.
    Signal(u32, u64),
    /// A grant has become quiet.
    Quiet(Held<Ledger>, Id),
    /// The first worker has seen the gate of a contested receive open. The others may still have
    /// their copies after it has completed, so they must not point to its event or trigger.
    Offered,
}

impl Gate {
    /// Whether the caller gave it, as an option.
    #[inline]
    pub fn is_callers(&self) -> bool {
        matches!(self, Self::Event(_) | Self::Trigger(..))
    }
}

/// Local bytes that lie together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub start: Spot,
    pub len: u64,
}

/// The two ends of a read or a write.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub direction: Direction,
    pub local: Held<Memory>,
    pub local_offset: u64,
    pub remote: Held<Import>,
    pub remote_offset: u64,
}

impl Route {
    /// Whether the source is GPU memory, and whether the destination is.
    #[inline]
    pub fn are_on_gpu(&self) -> [bool; 2] {
        let (near, far) = (self.local.start.place != Place::Host, self.remote.on_gpu);
        if self.direction == Direction::Write { [near, far] } else { [far, near] }
    }

    #[inline]
    pub(crate) fn local_start(&self) -> View<'static> {
        self.local.get().view(self.local_offset)
    }
}

/// A read or a write. Its port has checked it against both ends' lengths and the grant's rights.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub route: Route,
    /// Without one, the bytes lie together.
    pub shape: Option<Held<Shape>>,
    pub bytes: u64,
    pub signal: Option<u32>,
    /// A message in the port's own host memory.
    pub trailer: Option<(u64, u16)>,
    /// A bit per [`Path`].
    pub forbidden: u8,
}

#[derive(Clone, Copy)]
pub(crate) struct Intake {
    pub into: Extent,
    pub reduce: Option<(Reduce, Element)>,
    /// Several workers got this receive, and the one that claims it first has it.
    pub contested: bool,
    /// Later receives wait while this one is behind its gate.
    pub keeps_place: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Completes as soon as its gate opens.
    Nothing,
    Send(Extent),
    Receive(Intake),
    /// A whole message, or else the memory of the receive that is to give its message up.
    PutBack {
        from: Extent,
        is_whole: bool,
    },
    Transfer(Transfer),
    Signal(u32),
    Atomic(Update),
}

/// One entry of a port's channel: a whole operation.
pub(crate) struct Request {
    /// Unique within the port. Its low 16 bits are the port's slot.
    pub serial: u64,
    /// `Id::NONE` for a wait, and for a receive from any peer.
    pub peer: Id,
    /// 0 for none.
    pub deadline_ns: u64,
    pub gate: Gate,
    pub latch: Option<Alias<Latch>>,
    pub work: Work,
}

impl Request {
    /// Whether it is a receive that goes to several workers.
    #[inline(always)]
    pub fn is_contested(&self) -> bool {
        matches!(self.work, Work::Receive(Intake { contested: true, .. }))
    }

    /// Once, when its gate has opened: gives a transfer the plan that it has waited for.
    #[inline]
    pub fn take_build(&mut self) -> Result<(), Fault> {
        if let (&Gate::Built(builds, number), Work::Transfer(transfer)) =
            (&self.gate, &mut self.work)
        {
            // SAFETY: The gate was the build's end. The plan stays until the operation finishes.
            let shape = unsafe { Held::new(builds.take(number)?) };
            (transfer.shape, transfer.bytes) = (Some(shape), shape.reach.bytes);
        }
        Ok(())
    }

    /// A contested receive, for a worker but the first, which alone minds its deadline and its gate.
    pub fn offer(&self) -> Self {
        // SAFETY: The slot holds the latch, and only the worker that claims the receive uses it.
        let latch = self.latch.as_deref().map(|latch| unsafe { Alias::new(latch) });
        let gate = if self.gate.is_callers() { Gate::Offered } else { Gate::Open };
        Self { deadline_ns: 0, gate, latch, ..*self }
    }
}

/// A completion on its way to the port.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Done {
    pub result: Result<(), Fault>,
    /// The bytes moved, or the word that an atomic operation found.
    pub value: u64,
    pub peer: Id,
    pub duration_ns: u64,
    pub slot: u16,
    pub path: Option<Path>,
}

impl Done {
    /// In place of a slot: a run of the fast path's receives, which `value` names by its first and its end.
    pub const RUN: u16 = u16::MAX;
}

// With its stamp it fills one cache line at most.
const _: () = assert!(size_of::<Done>() <= 56);
