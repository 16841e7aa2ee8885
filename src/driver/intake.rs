//! How operations enter a driver: requests, gates and cancels.

use std::sync::Arc;

use super::Driver;
use super::cell::Cell;
use super::ops::{OpId, State};
use super::request::{Gate, Intake, Request, Work};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::sys::os::futex;

impl Driver {
    #[inline]
    pub(super) fn take_requests(&mut self) -> usize {
        let mut work = 0;
        for port in 0..self.cx.ops.ports.len() {
            let Some(Some(end)) = self.cx.ops.ports.get_mut(port) else { continue };
            let Some(news) = end.requests.look() else { continue };
            let port = port as u16;
            // Whatever the requests name was announced before they were sent.
            if self.commands.look().is_some() {
                self.obey_all();
                if self.cx.ops.ports.get(usize::from(port)).is_none_or(Option::is_none) {
                    continue;
                }
            }
            work += 1 + self.accept_counted(port);
            if news.poked {
                self.take_cancels(port);
            }
        }
        work
    }

    #[inline]
    pub(super) fn accept_counted(&mut self, port: u16) -> usize {
        let mut accepted = 0;
        while let Some(request) = self.cx.ops.port(port).requests.take() {
            self.accept(port, request);
            accepted += 1;
        }
        accepted
    }

    #[inline(always)]
    pub(super) fn accept(&mut self, port: u16, request: Request) {
        let cx = &mut self.cx;
        let id = cx.ops.id(port, request.serial);
        if cx.ops[id].state != State::Vacant {
            // Another driver claimed the receive that had this slot, so this only forgets it.
            self.abort(id, Fault::Cancelled);
        }
        let is_open = matches!(request.gate, Gate::Open);
        if request.deadline_ns != 0 && matches!(request.work, Work::Receive(_)) {
            // So that one which does not wait ends in the pass that has looked for its message.
            self.tick_at = self.tick_at.min(request.deadline_ns);
        }
        self.cx.ops.admit(port, request);
        if is_open && (self.cx.gates.all.is_empty() || self.cx.ops.port(port).in_lines == [0; 2]) {
            return self.start(id);
        }
        self.gate(id);
    }

    /// Makes an operation wait for its gate and its line, unless it could only fail after that.
    #[inline(never)]
    fn gate(&mut self, id: OpId) {
        let line = self.cx.gates.line_for(&self.cx.ops, id);
        let Request { peer, work, gate, .. } = &self.cx.ops[id].request;
        if line.is_none() && matches!(gate, Gate::Open) {
            return self.start(id);
        }
        // A lost peer's messages can still be received.
        let is_receive = matches!(work, Work::Receive(_));
        if !is_receive
            && !matches!(work, Work::Nothing)
            && let Some(cause) = self.loss_of(*peer)
        {
            return self.cx.fail(id, cause);
        }
        if is_receive && line.is_some() {
            self.admit_express();
        }
        self.cx.gates.add(&mut self.cx.ops, id, line);
    }

    /// Why a peer was lost, if it was.
    fn loss_of(&self, peer: Id) -> Option<Fault> {
        let session = self.cells.get(peer.index()).and_then(|cell| cell.as_ref()?.session.as_ref());
        match session.filter(|session| session.peer() == peer) {
            Some(session) => session.loss(),
            None => Some(self.departure_of(peer)),
        }
    }

    fn departure_of(&self, peer: Id) -> Fault {
        let known = self.departed.get(peer.index()).filter(|(departed, _)| *departed == peer);
        known.map_or(Fault::PeerClosed, |&(_, cause)| cause)
    }

    #[inline]
    fn start(&mut self, id: OpId) {
        let request = &self.cx.ops[id].request;
        let peer = request.peer;
        match &request.work {
            Work::Nothing => self.cx.ops.finish(id),
            Work::Receive(_) => {
                self.admit_express();
                self.start_receive(id, peer);
            }
            _ => {
                if !self.with_session(peer, |session, cx| session.start(cx, id)) {
                    self.fail_departed(id, peer);
                }
            }
        }
    }

    #[inline]
    pub(super) fn start_receive(&mut self, id: OpId, peer: Id) {
        if peer == Id::NONE {
            return self.receive_from_any(id);
        }
        match self.cell_of(peer) {
            Some((Cell { session: Some(session), .. }, cx)) => session.post_receive(cx, id),
            _ => self.fail_departed(id, peer),
        }
    }

    #[cold]
    fn fail_departed(&mut self, id: OpId, peer: Id) {
        self.cx.fail(id, self.departure_of(peer));
    }

    #[inline]
    fn receive_from_any(&mut self, id: OpId) {
        self.cx.queue_any_receive(id);
        while !self.cx.any_receives.is_empty()
            && let Some(index) = self.cx.backlog.pop_front()
        {
            let session = self.cells[index].as_ref().and_then(|cell| cell.session.as_ref());
            if let Some(peer) = session.map(|session| session.peer()) {
                self.with_session(peer, |session, cx| session.leave_backlog(cx));
            }
        }
    }

    /// Starts operations whose gates have opened, and returns how many.
    pub(super) fn open_gates(&mut self, is_idle: bool) -> usize {
        self.cx.gates.look(&mut self.cx.ops, &self.cx.hub, is_idle);
        let mut opened = 0;
        while let Some((id, outcome)) = self.cx.gates.next_open(&mut self.cx.ops, &self.cx.hub) {
            opened += 1;
            self.decide_contest(id, outcome.is_ok());
            match outcome {
                Ok(()) => self.start(id),
                Err(fault) => self.cx.fail(id, fault),
            }
        }
        opened
    }

    /// If this driver has the gate of a contested receive: offers that to all, or keeps it.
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
    fn take_cancels(&mut self, port: u16) {
        self.admit_express();
        Arc::clone(&self.cx.ops.port(port).cancels).take(|slot| {
            let end = self.cx.ops.port(port);
            let (id, cancelled) = (end.ops.id(slot), end.shared.cancelled.get(slot));
            let op = &self.cx.ops[id];
            if op.request.serial == cancelled {
                self.abort(id, Fault::Cancelled);
            } else if op.request.serial < cancelled {
                // Its request was sent after the count was read. The cancel's own poke follows.
                self.cx.ops.port(port).cancels.raise(slot);
            }
        });
    }

    #[cold]
    pub(super) fn cancel_all(&mut self, port: u16) {
        self.admit_express();
        for slot in 0..self.cx.ops.port(port).ops.len() {
            let id = self.cx.ops.port(port).ops.id(slot);
            self.abort(id, Fault::Cancelled);
        }
    }

    /// Ends an operation early, as soon as its memory is quiet.
    #[inline(never)]
    pub(super) fn abort(&mut self, id: OpId, fault: Fault) {
        let cx = &mut self.cx;
        match cx.ops[id].state {
            State::Vacant | State::Settling => return,
            State::Gated => {
                cx.gates.remove(&mut cx.ops, id);
                self.decide_contest(id, false);
            }
            State::AnyReceive => cx.any_receives.remove(&mut cx.ops, id),
            _ => {
                let peer = cx.ops[id].request.peer;
                self.with_session(peer, |session, cx| session.abort(cx, id, fault));
                return;
            }
        }
        if self.cx.ops.claim(id) {
            self.cx.fail(id, fault);
        }
    }

    pub(super) fn wake_ports(&mut self) {
        self.cx.ops.owes_wake = false;
        for end in self.cx.ops.ports.iter_mut().flatten() {
            if std::mem::take(&mut end.owes_wake) && end.shared.bell.ring() {
                futex::wake(end.shared.bell.futex().0);
            }
        }
        self.cx.hub.tell_application();
    }
}
