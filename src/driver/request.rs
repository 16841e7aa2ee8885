//! What a port asks of a driver, and what comes back.
//!
//! A request points to things that its port keeps alive until the completion. That is the one
//! obligation here: a driver uses nothing of a request after it has finished the operation.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::party::Party;
use crate::config::Transport;
use crate::error::Fault;
use crate::gpu::{Event, Latch, Trigger};
use crate::memory::Place;
use crate::memory::id::Id;
use crate::memory::keys::{Keyed, Keys, RemoteKeys};
use crate::memory::ledger::Ledger;
use crate::memory::plan::Shape;
use crate::memory::region::Memory;
use crate::memory::segments::View;
use crate::memory::window::Spot;
use crate::reduce::{Element, Reduce};
use crate::transport::Direction;
use crate::wire::descriptor::Descriptor;
use crate::wire::frame::Update;

/// How the bytes of a read or a write travelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The NIC moved them between host memories, with no copy by a CPU.
    Rdma,
    /// The NIC moved them straight from or to GPU memory.
    GpuDirect,
    /// One CPU copy, from the other process's engine memory, mapped read-only.
    Mapped,
    /// One kernel per batch, from the other process's GPU memory.
    CudaIpc,
    /// One copy within this process.
    Local,
    /// Gathered into ring slots, moved slot by slot, and scattered at the other end.
    Packed,
}

impl Path {
    /// Every path.
    pub const ALL: &[Self] =
        &[Self::Rdma, Self::GpuDirect, Self::Mapped, Self::CudaIpc, Self::Local, Self::Packed];

    /// The name in JSON and in metrics, such as `cuda-ipc`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::GpuDirect => "gpudirect",
            Self::Mapped => "mapped",
            Self::CudaIpc => "cuda-ipc",
            Self::Local => "local",
            Self::Packed => "packed",
        }
    }

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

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

    /// For a driver, which keeps what it derives from this no longer than it may keep this.
    #[inline]
    pub(super) fn get(self) -> &'static T {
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
    /// One of the engine's signals has reached a value.
    Signal(u32, u64),
    /// A grant has become quiet.
    Quiet(Held<Ledger>, Id),
    /// The first driver has seen the gate of a contested receive open. The others may still have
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

/// A peer's grant, as its operations hold it.
#[derive(Clone, Debug)]
pub(crate) struct Import {
    descriptor: Descriptor,
    /// On verbs: where the table of its region is, or will be once it is asked for.
    table: Option<Arc<RemoteKeys>>,
}

impl Deref for Import {
    type Target = Descriptor;

    #[inline]
    fn deref(&self) -> &Descriptor {
        &self.descriptor
    }
}

/// How the peer's NICs address a grant.
pub(super) enum Rkeys<'a> {
    /// By the descriptor's own keys, if it has any.
    Listed(&'a [Keyed]),
    /// With the grant's bytes among the peer's segments.
    Table(View<'a>, &'a Keys),
}

impl Import {
    pub fn new(party: &Party, descriptor: Descriptor) -> Self {
        let table = (party.transport == Transport::Verbs).then(|| party.keys.of(descriptor.region));
        Self { descriptor, table }
    }

    /// Its keys, unless the peer must be asked for them.
    #[inline]
    pub(super) fn rkeys(&self, party: &Party) -> Option<Rkeys<'_>> {
        let renewals = party.keys.renewals();
        if renewals == 0 && !self.lendable {
            return Some(Rkeys::Listed(&self.keys));
        }
        self.latest_table(renewals)
    }

    /// As [`rkeys`](Self::rkeys), for a stripe that a rail has been given. A renewal since then is
    /// of some other NIC, or has ended that rail.
    #[inline]
    pub(super) fn given_rkeys(&self, party: &Party) -> Rkeys<'_> {
        self.rkeys(party).or_else(|| self.latest_table(0)).unwrap_or(Rkeys::Listed(&self.keys))
    }

    fn latest_table(&self, renewals: u64) -> Option<Rkeys<'_>> {
        let (segments, keys) = self.table.as_ref()?.get(renewals)?;
        // The port checked the pieces against the descriptor, so this checks the descriptor.
        Some(match self.offset + self.len <= segments.bytes() {
            true => Rkeys::Table(View::of(segments, Place::Host).skip(self.offset), keys),
            false => Rkeys::Listed(&[]),
        })
    }
}

impl Rkeys<'_> {
    /// A bit for each of the peer's NICs that has them.
    #[inline]
    pub fn nics(&self) -> u64 {
        match self {
            Self::Listed(keys) => !u64::MAX.unbounded_shl(keys.len() as u32),
            Self::Table(_, keys) => keys.nics(),
        }
    }

    /// The grant as this NIC addresses it, if it has ever had keys.
    #[inline]
    pub fn view(&self, nic: usize) -> Option<View<'_>> {
        match self {
            Self::Listed(keys) => keys.get(nic).map(|keyed| View::at(keyed.address, Place::Host)),
            Self::Table(view, _) => Some(*view),
        }
    }

    /// The key of a NIC that has a [`view`](Self::view).
    #[inline]
    pub fn get(&self, nic: usize, segment: usize) -> u32 {
        match self {
            Self::Listed(keys) => keys[nic].key,
            Self::Table(_, keys) => keys.get(nic, segment),
        }
    }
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
    #[inline]
    pub(super) fn local_start(&self) -> View<'static> {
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
    /// Several drivers got this receive, and the one that claims it first has it.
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

/// When a message leaves that an inline driver has taken at its submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Now,
    InNextPass,
}

/// What an inline driver found in a glance.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Glanced {
    Nothing,
    /// One message, which completes the receive in this slot. No other report of it follows.
    Message {
        slot: u16,
        len: u32,
        peer: Id,
    },
    /// Anything else. Completions have been handed over as in a pass.
    Slots,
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
    /// In place of a slot: a run of express receives, which `value` names by its first and its end.
    pub const RUN: u16 = u16::MAX;
}

// With its stamp it fills one cache line at most.
const _: () = assert!(size_of::<Done>() <= 56);
