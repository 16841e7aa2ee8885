//! A driver's operations, and the queues that they wait in.
//!
//! Each has the place of its port's slot, so accepting one allocates nothing and cannot fail.

#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::gates::Wait;
use super::gpus::Launch;
use super::ports::{MAX_PORTS, PortEnd};
use super::request::{Done, Gate, Path, Request, Work};
use super::session::transfers::Progress;
use super::tree::{Nodes, Role, Tree};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::sys::os::clock;

/// Moving this much is a good part of a pass, and reading the clock is nothing beside it. So such
/// an operation reports when it ended, and a shorter one when its last pass began.
const TIMED_BYTES: u64 = 16 << 10;

/// Names an operation, and is reached only through [`Ops`], which borrows for it.
///
/// It is a pointer, since a message's way through the driver looks its operation up a dozen times.
/// An id is kept only while its operation is live, and a port stays until none of its own is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OpId(NonNull<Op>);

// SAFETY: It moves between threads only with the driver that owns the operation.
unsafe impl Send for OpId {}

/// The operations of one port, by slot. They stay in place.
pub(super) struct Slab(NonNull<[Op]>);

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
pub(super) enum State {
    Vacant,
    /// In no queue: it waits for stripes, for an answer, or for the rest of its message.
    Busy,
    /// The driver's queue of those whose gate is shut.
    Gated,
    /// The driver's queue of receives from any peer.
    AnyReceive,
    /// The driver's queue of those that have ended but for a kernel.
    Settling,
    /// A session's queue of receives.
    Receive,
    /// A session's queue of messages.
    Send,
    /// A session's queue of signals and atomic operations.
    Note,
    /// A session's queue of transfers that have something to issue.
    Ready,
}

#[repr(C)]
pub(super) struct Op {
    pub state: State,
    pub path: Option<Path>,
    /// Its port's place in this driver.
    pub port: u16,
    /// While it is [`State::Gated`]: where.
    pub wait: Option<Wait>,
    pub is_in_line: bool,
    previous: Option<OpId>,
    next: Option<OpId>,
    /// What the completion reports.
    pub value: u64,
    /// Of a receive, its place in the order of posting. Of any other, when it last made progress.
    pub stamp: u64,
    admitted_at: u64,
    /// Why it is ending badly.
    pub fault: Option<Fault>,
    /// The last kernel that the session launched for it.
    pub launch: Option<Launch>,
    pub request: Request,
    pub progress: Progress,
    pub nodes: Nodes,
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
            nodes: Nodes::default(),
        }
    }

    /// Gives it the outcome of an engine that has stopped, which is what a revocation waits for.
    pub fn stop(&mut self, fault: Fault) {
        let is_fulfilled = matches!(self.request.gate, Gate::Quiet(..)) && fault != Fault::Leaked;
        self.fault = (!is_fulfilled).then_some(fault);
    }

    /// Whether the default deadline applies: it has started, and is no receive without a message.
    pub fn has_started(&self) -> bool {
        matches!(self.state, State::Busy | State::Send | State::Note | State::Ready)
    }
}

/// A queue of operations, linked through them.
#[derive(Debug)]
pub(super) struct Queue {
    first: Option<OpId>,
    last: Option<OpId>,
    state: State,
}

impl Queue {
    pub fn new(state: State) -> Self {
        Self { first: None, last: None, state }
    }

    #[inline]
    pub fn first(&self) -> Option<OpId> {
        self.first
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline(always)]
    pub fn push(&mut self, ops: &mut Ops, id: OpId) {
        let op = &mut ops[id];
        debug_assert_eq!(op.state, State::Busy);
        (op.state, op.previous, op.next) = (self.state, self.last, None);
        match self.last {
            Some(last) => ops[last].next = Some(id),
            None => self.first = Some(id),
        }
        self.last = Some(id);
    }

    #[inline(always)]
    pub fn remove(&mut self, ops: &mut Ops, id: OpId) {
        let op = &mut ops[id];
        debug_assert_eq!(op.state, self.state);
        op.state = State::Busy;
        let (previous, next) = (op.previous, op.next);
        match previous {
            Some(previous) => ops[previous].next = next,
            None => self.first = next,
        }
        match next {
            Some(next) => ops[next].previous = previous,
            None => self.last = previous,
        }
    }
}

/// The ports of one driver.
pub(super) struct Ops {
    pub ports: Vec<Option<Box<PortEnd>>>,
    /// Whether any port's `owes_wake` is set, or there is other news for the application.
    pub owes_wake: bool,
    /// The context's time.
    pub now: u64,
    /// The operations that have a deadline of their own, by that.
    timers: Tree,
}

impl Ops {
    pub fn new() -> Self {
        // A port that has gone keeps its place until its operations have ended.
        Self {
            ports: Vec::with_capacity(2 * MAX_PORTS),
            owes_wake: false,
            now: 0,
            timers: Tree::new(Role::Timer),
        }
    }

    pub fn add_port(&mut self, end: Box<PortEnd>) -> u16 {
        let place = self.ports.iter().position(Option::is_none).unwrap_or_else(|| {
            self.ports.push(None);
            self.ports.len() - 1
        });
        self.ports[place] = Some(end);
        place as u16
    }

    #[inline(always)]
    pub fn port(&mut self, port: u16) -> &mut PortEnd {
        self.ports[usize::from(port)].as_mut().expect("a port outlives its operations")
    }

    /// The operation behind this one in its queue.
    pub fn next(&self, id: OpId) -> Option<OpId> {
        self[id].next
    }

    /// The first live operation after `id`, or of all, in the order of ports and slots.
    pub fn live_after(&self, id: Option<OpId>) -> Option<OpId> {
        let after = |op: &Op| (op.port.into(), usize::from(op.request.serial as u16) + 1);
        let (first_port, first_slot) = id.map_or((0, 0), |id| after(&self[id]));
        self.ports.iter().enumerate().skip(first_port).find_map(|(port, end)| {
            let slab = &end.as_ref().filter(|end| end.live > 0)?.ops;
            let from = if port == first_port { first_slot } else { 0 };
            (from..slab.len()).map(|slot| slab.id(slot)).find(|&id| self[id].state != State::Vacant)
        })
    }

    /// The operation that has the slot of this serial, or had it last.
    #[inline(always)]
    pub fn id(&mut self, port: u16, serial: u64) -> OpId {
        self.port(port).ops.id(usize::from(serial as u16))
    }

    /// Takes a request into its slot, which is vacant.
    #[inline(always)]
    pub fn admit(&mut self, port: u16, request: Request) -> OpId {
        let id = self.id(port, request.serial);
        self.port(port).live += 1;
        let now = self.now;
        let op = &mut self[id];
        debug_assert_eq!(op.state, State::Vacant);
        op.admitted_at = now;
        (op.state, op.path, op.port) = (State::Busy, None, port);
        (op.value, op.fault, op.launch) = (0, None, None);
        op.request = request;
        if op.request.deadline_ns != 0 {
            self.set_timer(id);
        }
        id
    }

    #[inline(never)]
    fn set_timer(&mut self, id: OpId) {
        let (mut timers, deadline_ns) = (self.timers, self[id].request.deadline_ns);
        timers.insert(self, id, (deadline_ns, 0));
        self.timers = timers;
    }

    pub fn clear_timer(&mut self, id: OpId) {
        if std::mem::take(&mut self[id].request.deadline_ns) != 0 {
            let mut timers = self.timers;
            timers.remove(self, id);
            self.timers = timers;
        }
    }

    /// The earliest deadline, and whose it is.
    pub fn next_timer(&self) -> Option<(u64, OpId)> {
        self.timers.first(self).map(|((deadline_ns, _), id)| (deadline_ns, id))
    }

    /// Whether this driver may use and finish a receive. If not, another has, and it is forgotten.
    #[inline]
    pub fn claim(&mut self, id: OpId) -> bool {
        let op = &mut self[id];
        let Work::Receive(intake) = &mut op.request.work else { return true };
        let (port, serial) = (op.port, op.request.serial);
        if std::mem::take(&mut intake.contested) && !self.port(port).shared.claim(serial) {
            self.clear_timer(id);
            self[id].state = State::Vacant;
            self.port(port).live -= 1;
            return false;
        }
        true
    }

    /// Completes an operation that is in no queue, and whose memory nothing touches any more.
    #[inline(always)]
    pub fn finish(&mut self, id: OpId) {
        let op = &mut self[id];
        debug_assert_eq!(op.state, State::Busy);
        op.state = State::Vacant;
        if op.fault.is_some() || op.request.latch.is_some() || op.request.deadline_ns != 0 {
            return self.finish_slowly(id);
        }
        self.give(id, Ok(()));
    }

    #[inline(never)]
    fn finish_slowly(&mut self, id: OpId) {
        self.clear_timer(id);
        let op = &mut self[id];
        let result = op.fault.map_or(Ok(()), Err);
        op.value = result.map_or(0, |()| op.value);
        op.request.latch.iter().for_each(|latch| latch.release(result));
        let port = op.port;
        self.port(port).has_leaked |= result == Err(Fault::Leaked);
        self.give(id, result);
    }

    /// Completes the express receives from `first` to `end`, which have this peer's messages.
    #[inline(always)]
    pub fn finish_run(&mut self, port: u16, peer: Id, (first, end): (u32, u32)) {
        let value = u64::from(first) << 32 | u64::from(end);
        self.hand_over(
            port,
            Done { result: Ok(()), value, peer, duration_ns: 0, slot: Done::RUN, path: None },
        );
    }

    #[inline(always)]
    fn give(&mut self, id: OpId, result: Result<(), Fault>) {
        let Op { port, path, value, admitted_at, request: Request { serial, peer, .. }, .. } =
            self[id];
        let ended_at = if value < TIMED_BYTES { self.now } else { clock::deadline_ns(0) };
        let duration_ns = ended_at.saturating_sub(admitted_at).max(1);
        self.port(port).live -= 1;
        self.hand_over(port, Done { result, value, peer, duration_ns, slot: serial as u16, path });
    }

    #[inline(always)]
    fn hand_over(&mut self, port: u16, done: Done) {
        let end = self.port(port);
        // SAFETY: The port has at most as many operations in flight as the ring has entries, and
        // it took every other completion before it sent the request that this driver has seen.
        unsafe { end.completions.give(done) };
        if !end.is_inline {
            (end.owes_wake, self.owes_wake) = (true, true);
        }
    }
}

impl Index<OpId> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        // SAFETY: The operation's port is in `self`, which is borrowed for as long as the result.
        unsafe { id.0.as_ref() }
    }
}

impl IndexMut<OpId> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, mut id: OpId) -> &mut Op {
        // SAFETY: As in `index`, and the borrow is unique.
        unsafe { id.0.as_mut() }
    }
}
