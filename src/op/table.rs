//! A worker's operations, and the queues that they wait in.
//!
//! Each has the place of its port's slot, so accepting one allocates nothing and cannot fail.

#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};

use super::ports::{MAX_PORTS, PortEnd};
use super::request::{Done, Gate, Request, Work};
use super::slab::{Op, OpId, State};
use super::tree::{Role, Table, Tree};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::sys::os::clock;

/// Moving this much is a good part of a pass, and reading the clock is nothing beside it. So such
/// an operation reports when it ended, and a shorter one when its last pass began.
const TIMED_BYTES: u64 = 16 << 10;

/// A queue of operations, linked through them.
#[derive(Debug)]
pub(crate) struct Queue {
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

/// The ports of one worker.
pub(crate) struct Ops {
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

    /// The place of the port with this id.
    pub fn find_port(&self, id: u32) -> Option<u16> {
        let is_it = |end: &Option<Box<PortEnd>>| end.as_ref().is_some_and(|it| it.shared.id == id);
        self.ports.iter().position(is_it).map(|place| place as u16)
    }

    /// Ends every operation, and every request that waits, for an engine that has stopped.
    pub fn stop_all(&mut self, fault: Fault) {
        let stop = |ops: &mut Self, id| {
            // The queues are not used again, so nothing is unlinked.
            ops[id].state = State::Busy;
            if ops.claim(id) {
                ops[id].stop(fault);
                ops.finish(id);
            }
        };
        let mut at = None;
        while let Some(id) = self.live_after(at) {
            at = Some(id);
            stop(self, id);
        }
        for port in 0..self.ports.len() as u16 {
            let Some(end) = &mut self.ports[usize::from(port)] else { continue };
            end.requests.look();
            while let Some(request) = self.port(port).requests.take() {
                let id = self.admit(port, request);
                stop(self, id);
            }
            self.port(port).leak_if_it_must();
        }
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

    /// Whether this worker may use and finish a receive. If not, another has, and it is forgotten.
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
        let Request { latch, deadline_ns, gate, .. } = &op.request;
        if op.fault.is_some()
            || latch.is_some()
            || *deadline_ns != 0
            || matches!(gate, Gate::Built(..))
        {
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
        // Before the latch, whose stream may go on to the next build.
        if let Gate::Built(builds, number) = op.request.gate {
            builds.end(number);
        }
        op.request.latch.iter().for_each(|latch| latch.release(result));
        let port = op.port;
        self.port(port).has_leaked |= result == Err(Fault::Leaked);
        self.give(id, result);
    }

    /// Completes the fast path's receives from `first` to `end`, which have this peer's messages.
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
        // it took every other completion before it sent the request that this worker has seen.
        unsafe { end.completions.give(done) };
        if !end.is_inline {
            (end.owes_wake, self.owes_wake) = (true, true);
        }
    }
}

impl Table for Ops {}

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
