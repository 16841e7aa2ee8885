//! One operation's state, in the place that its port's slot has in a worker.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::gpus::Launch;
use super::progress::Progress;
use super::request::{Gate, Intake, Request, Transfer, Work};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::shared::Path;

/// Names an operation, and is reached only through [`Ops`](super::Ops), which borrows for it.
///
/// It is a pointer, since a message's way through the worker looks its operation up a dozen times.
/// An id is kept only while its operation is live, and a port stays until none of its own is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId(pub(super) NonNull<Op>);

// SAFETY: It moves between threads only with the worker that owns the operation.
unsafe impl Send for OpId {}

/// The operations of one port, by slot. They stay in place.
pub(crate) struct Slab(NonNull<[Op]>);

// SAFETY: It owns its operations, as the box that it was made from did.
unsafe impl Send for Slab {}

impl Slab {
    pub fn new(depth: usize) -> Self {
        Self(NonNull::from(Box::leak((0..depth).map(|_| Op::vacant()).collect::<Box<[_]>>())))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn id(&self, slot: usize) -> OpId {
        assert!(slot < self.len());
        // SAFETY: The slot is inside the allocation.
        OpId(unsafe { self.0.cast().add(slot) })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Where an operation is. Those that name a queue are linked into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Vacant,
    /// In no queue: it waits for stripes, for an answer, or for the rest of its message.
    Busy,
    /// The worker's queue of those whose gate is shut.
    Gated,
    /// The worker's queue of receives from any peer.
    AnyReceive,
    /// The worker's queue of those that have ended but for a kernel.
    Settling,
    /// A connection's queue of receives.
    Receive,
    /// A connection's queue of messages.
    Send,
    /// A connection's queue of signals and atomic operations.
    Update,
    /// A connection's queue of transfers that have something to issue.
    Ready,
    /// A connection's queue of transfers that have only their signal or trailing message left.
    Arrived,
}

#[repr(C)]
pub(crate) struct Op {
    pub state: State,
    pub path: Option<Path>,
    /// Its port's place in this worker.
    pub port: u16,
    /// While it is [`State::Gated`]: where.
    pub wait: Option<Wait>,
    pub is_in_line: bool,
    pub(super) previous: Option<OpId>,
    pub(super) next: Option<OpId>,
    /// What the completion reports.
    pub value: u64,
    /// Of a receive, its place in the order of posting. Of any other, when it last made progress.
    pub stamp: u64,
    pub(super) admitted_at: u64,
    /// Why it is ending badly.
    pub fault: Option<Fault>,
    /// The last kernel that the connection launched for it.
    pub launch: Option<Launch>,
    pub request: Request,
    pub progress: Progress,
    pub(super) nodes: [Node; 3],
}

impl Op {
    fn vacant() -> Self {
        let request = Request {
            serial: 0,
            peer: Id::NONE,
            deadline_ns: 0,
            gate: Gate::Open,
            latch: None,
            work: Work::Nothing,
        };
        Self {
            state: State::Vacant,
            path: None,
            port: 0,
            wait: None,
            is_in_line: false,
            previous: None,
            next: None,
            value: 0,
            stamp: 0,
            admitted_at: 0,
            fault: None,
            launch: None,
            request,
            progress: Progress::default(),
            nodes: Default::default(),
        }
    }

    #[inline(always)]
    pub fn intake(&self) -> &Intake {
        let Work::Receive(intake) = &self.request.work else { unreachable!("it is a receive") };
        intake
    }

    #[inline(always)]
    pub fn transfer(&self) -> Transfer {
        let Work::Transfer(transfer) = self.request.work else { unreachable!("it is a transfer") };
        transfer
    }

    /// Gives it the outcome of an engine that has stopped, which is what a revocation waits for.
    pub fn stop(&mut self, fault: Fault) {
        let is_fulfilled = matches!(self.request.gate, Gate::Quiet(..)) && fault != Fault::Leaked;
        self.fault = (!is_fulfilled).then_some(fault);
    }

    /// Whether the default deadline applies: it has started, and is no receive without a message.
    pub fn has_started(&self) -> bool {
        matches!(
            self.state,
            State::Busy | State::Send | State::Update | State::Ready | State::Arrived
        )
    }
}

/// The tree that an operation waits in, if it is first in its line or in none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The next pass looks at it.
    Due,
    /// By number and value.
    Signal,
    /// By source and value: triggers, and whatever else takes one load to poll.
    Counter,
    /// By age.
    Event,
}

/// Links it into a [tree](super::tree).
#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    /// Its key, and its place in the order of insertion, which breaks ties.
    pub rank: ((u64, u64), u64),
    pub lower: Option<OpId>,
    pub higher: Option<OpId>,
}
