//! Taking an operation through its gate to its connection, and ending it early.

use std::sync::Arc;

use super::gates::Gates;
use super::tasks::Tasks;
use crate::conn::Connection;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::op::{Context, Gate, Intake, OpId, Request, State, Work};

pub(super) struct Dispatcher {
    pub cx: Context,
    pub tasks: Tasks,
    pub gates: Gates,
    /// When the worker next looks at its timers.
    pub tick_at: u64,
}

impl Dispatcher {
    /// Acts on a peer's connection, unless the peer has gone.
    #[inline(always)]
    pub fn with_conn<T>(
        &mut self,
        peer: Id,
        act: impl FnOnce(&mut Connection, &mut Context) -> T,
    ) -> Option<T> {
        Some(act(self.tasks.conn(peer, self.cx.now)?, &mut self.cx))
    }

    /// Accepts the requests that a port has been seen to send, and says how many.
    #[inline]
    pub fn accept_all(&mut self, port: u16) -> usize {
        let mut accepted = 0;
        while let Some(request) = self.cx.ops.port(port).requests.take() {
            self.accept(port, request);
            accepted += 1;
        }
        accepted
    }

    #[inline(always)]
    pub fn accept(&mut self, port: u16, request: Request) {
        let id = self.cx.ops.id(port, request.serial);
        if self.cx.ops[id].state != State::Vacant {
            // Another worker claimed the receive that had this slot, so this only forgets it.
            self.abort(id, Fault::Cancelled);
        }
        let is_open = matches!(request.gate, Gate::Open);
        if request.deadline_ns != 0 && matches!(request.work, Work::Receive(_)) {
            // So that one which does not wait ends in the pass that has looked for its message.
            self.tick_at = self.tick_at.min(request.deadline_ns);
        }
        self.cx.ops.admit(port, request);
        if is_open && self.lines_of(port) == [0; 2] { self.start(id) } else { self.gate(id) }
    }

    /// How many sends, and how many receives, of a port wait for earlier ones or hold up later ones.
    #[inline(always)]
    pub fn lines_of(&mut self, port: u16) -> [usize; 2] {
        if self.gates.all.is_empty() { [0; 2] } else { self.cx.ops.port(port).in_lines }
    }

    /// Makes an operation wait for its gate and its line, unless it could only fail after that.
    #[inline(never)]
    fn gate(&mut self, id: OpId) {
        let line = self.gates.line_for(&self.cx.ops, id);
        let request = &self.cx.ops[id].request;
        if line.is_none() && matches!(request.gate, Gate::Open) {
            return self.start(id);
        }
        match needs_peer(request).then(|| self.tasks.loss_of(request.peer)).flatten() {
            Some(cause) => self.cx.fail(id, cause),
            None => self.gates.add(&mut self.cx.ops, id, line),
        }
    }

    #[inline]
    pub fn start(&mut self, id: OpId) {
        let Request { peer, ref work, .. } = self.cx.ops[id].request;
        match work {
            Work::Nothing => self.cx.ops.finish(id),
            Work::Receive(_) if peer == Id::NONE => self.receive_from_any(id),
            _ => match self.tasks.conn(peer, self.cx.now) {
                Some(conn) => conn.start(&mut self.cx, id),
                None => self.cx.fail(id, self.tasks.loss_of(peer).unwrap_or(Fault::PeerClosed)),
            },
        }
    }

    #[inline]
    fn receive_from_any(&mut self, id: OpId) {
        self.cx.queue_any_receive(id);
        while !self.cx.any_receives.is_empty()
            && let Some(peer) = self.cx.backlog.pop_front()
        {
            self.with_conn(peer, |conn, cx| conn.receiver().leave_backlog(cx));
        }
    }

    /// Starts operations whose gates have opened, each after `before`, and returns how many.
    pub fn open_gates(&mut self, is_idle: bool, mut before: impl FnMut(&mut Self, OpId)) -> usize {
        self.gates.look(&mut self.cx.ops, &self.cx.shared, is_idle);
        let mut opened = 0;
        while let Some((id, outcome)) = self.gates.next_open(&mut self.cx.ops, &self.cx.shared) {
            opened += 1;
            self.decide_contest(id, outcome.is_ok());
            before(self, id);
            match outcome.and_then(|()| self.cx.ops[id].request.take_build()) {
                Ok(()) => self.start(id),
                Err(fault) => self.cx.fail(id, fault),
            }
        }
        opened
    }

    /// If this worker has the gate of a contested receive: offers that to all, or keeps it.
    fn decide_contest(&mut self, id: OpId, is_offered: bool) {
        let op = &mut self.cx.ops[id];
        if let Work::Receive(Intake { contested: contested @ true, .. }) = &mut op.request.work
            && op.request.gate.is_callers()
        {
            *contested = is_offered;
            let (port, serial) = (op.port, op.request.serial);
            self.cx.ops.port(port).shared.decide(serial, is_offered);
        }
    }

    #[cold]
    pub fn take_cancels(&mut self, port: u16) {
        Arc::clone(&self.cx.ops.port(port).cancels).take(|slot| {
            let end = self.cx.ops.port(port);
            let (id, cancelled) = (end.ops.id(slot), end.shared.cancelled.get(slot));
            let serial = self.cx.ops[id].request.serial;
            if serial == cancelled {
                self.abort(id, Fault::Cancelled);
            } else if serial < cancelled {
                // Its request was sent after the count was read. The cancel's own poke follows.
                self.cx.ops.port(port).cancels.raise(slot);
            }
        });
    }

    #[cold]
    pub fn cancel_all(&mut self, port: u16) {
        for slot in 0..self.cx.ops.port(port).ops.len() {
            let id = self.cx.ops.port(port).ops.id(slot);
            self.abort(id, Fault::Cancelled);
        }
    }

    /// Fails the operations of a lost peer that wait for their gates.
    #[cold]
    pub fn fail_gated(&mut self, peer: Id, cause: Fault) {
        let mut next = self.gates.all.first();
        while let Some(id) = next {
            next = self.cx.ops.next(id);
            if self.cx.ops[id].request.peer == peer && needs_peer(&self.cx.ops[id].request) {
                self.abort(id, cause);
            }
        }
    }

    /// Ends an operation early, as soon as its memory is quiet.
    #[inline(never)]
    pub fn abort(&mut self, id: OpId, fault: Fault) {
        let cx = &mut self.cx;
        match cx.ops[id].state {
            State::Vacant | State::Settling => return,
            State::Gated => {
                self.gates.remove(&mut cx.ops, id);
                self.decide_contest(id, false);
            }
            State::AnyReceive => cx.any_receives.remove(&mut cx.ops, id),
            _ => {
                let peer = cx.ops[id].request.peer;
                self.with_conn(peer, |conn, cx| conn.abort(cx, id, fault));
                return;
            }
        }
        if self.cx.ops.claim(id) {
            self.cx.fail(id, fault);
        }
    }
}

/// A lost peer's messages can still be received.
fn needs_peer(request: &Request) -> bool {
    !matches!(request.work, Work::Receive(_) | Work::Nothing)
}
