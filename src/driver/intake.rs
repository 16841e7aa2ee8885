//! How operations enter a driver: requests, gates, cancels and deadlines.

use arrayvec::ArrayVec;

use super::Driver;
use super::cell::Cell;
use super::ops::{Op, OpId, State};
use super::ports::PortShared;
use super::request::{Gate, Request, Work};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::sys::os::futex;

/// Asking CUDA about an event takes a microsecond. So the oldest event that is not done is asked
/// about in one pass of this many, and all of them in one of its square.
const EVENT_PASSES: u64 = 16;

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
                let is_cancelled = |shared: &PortShared, serial| {
                    shared.cancelled.get(usize::from(serial as u16)) == serial
                };
                self.cancel_where(port, is_cancelled);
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
        if cx.ops[id].state == State::AnyReceive {
            // Another driver claimed the receive that had this slot.
            cx.any_receives.remove(&mut cx.ops, id);
            cx.ops.claim(id);
        }
        let is_send = matches!(request.work, Work::Send(_));
        let is_open = matches!(request.gate, Gate::Open);
        if request.deadline_ns != 0 && matches!(request.work, Work::Receive(_)) {
            // So that one which does not wait ends in the pass that has looked for its message.
            self.tick_at = self.tick_at.min(request.deadline_ns);
        }
        cx.ops.admit(port, request);
        if is_open && !(is_send && cx.ops.port(port).gated_sends > 0) {
            return self.start(id);
        }
        self.gate(port, id, is_send);
    }

    /// Puts an operation behind its gate, unless it could only fail once that opens.
    fn gate(&mut self, port: u16, id: OpId, is_send: bool) {
        let Request { peer, work, .. } = &self.cx.ops[id].request;
        // A lost peer's messages can still be received.
        let needs_peer = !matches!(work, Work::Nothing | Work::Receive(_));
        if needs_peer && let Some(cause) = self.loss_of(*peer) {
            return self.cx.fail(id, cause);
        }
        self.cx.ops.port(port).gated_sends += usize::from(is_send);
        self.cx.gated.push(&mut self.cx.ops, id);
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

    /// Starts the operations whose gates have opened. Sends keep their order.
    pub(super) fn open_gates(&mut self) -> usize {
        let mut asks_events = self.passes.is_multiple_of(EVENT_PASSES);
        let asks_all = self.passes.is_multiple_of(EVENT_PASSES * EVENT_PASSES);
        // Ports and peers with a send that stays behind its gate.
        let mut blocked = ArrayVec::<(u16, Id), 64>::new();
        let mut opened = 0;
        let mut next = self.cx.gated.first();
        while let Some(id) = next {
            next = self.cx.ops.next(id);
            let Op { port, request, .. } = &self.cx.ops[id];
            let line = matches!(request.work, Work::Send(_)).then_some((*port, request.peer));
            if line.is_some_and(|line| blocked.is_full() || blocked.contains(&line)) {
                continue;
            }
            let is_open = match &request.gate {
                Gate::Open => Ok(true),
                Gate::Event(event) if asks_events => {
                    event.is_done().inspect(|&is_done| asks_events = is_done || asks_all)
                }
                Gate::Event(_) => Ok(false),
                Gate::Trigger(trigger, value) => Ok(trigger.value() >= *value),
                Gate::Signal(number, value) => {
                    Ok(self.cx.hub.signals.get(*number as usize) >= *value)
                }
                Gate::Quiet(ledger, grant) => ledger.is_quiet(*grant),
            };
            if is_open == Ok(false) {
                blocked.extend(line);
                continue;
            }
            opened += 1;
            self.cx.ungate(id);
            match is_open {
                Ok(_) => self.start(id),
                Err(fault) => self.cx.fail(id, fault),
            }
        }
        opened
    }

    /// Makes the next pass ask about every event.
    pub(super) fn ask_all_events_next(&mut self) {
        self.passes = (self.passes + 1).next_multiple_of(EVENT_PASSES * EVENT_PASSES) - 1;
    }

    #[cold]
    pub(super) fn cancel_where(&mut self, port: u16, chosen: impl Fn(&PortShared, u64) -> bool) {
        self.admit_express();
        for slot in 0..self.cx.ops.port(port).ops.len() {
            let id = self.cx.ops.port(port).ops.id(slot);
            let Op { state, request: Request { serial, .. }, .. } = self.cx.ops[id];
            if state != State::Vacant && chosen(&self.cx.ops.port(port).shared, serial) {
                self.abort(id, Fault::Cancelled);
            }
        }
    }

    /// Ends an operation early, as soon as its memory is quiet.
    fn abort(&mut self, id: OpId, fault: Fault) {
        let cx = &mut self.cx;
        match cx.ops[id].state {
            State::Vacant | State::Settling => {}
            State::Gated => {
                cx.ungate(id);
                cx.fail(id, fault);
            }
            State::AnyReceive => {
                cx.any_receives.remove(&mut cx.ops, id);
                if cx.ops.claim(id) {
                    cx.fail(id, fault);
                }
            }
            _ => {
                let peer = cx.ops[id].request.peer;
                self.with_session(peer, |session, cx| session.abort(cx, id, fault));
            }
        }
    }

    /// Ends the operations whose time is up, and returns how many.
    pub(super) fn expire(&mut self) -> usize {
        let mut expired = 0;
        let mut at = None;
        while let Some(id) = self.cx.ops.live_after(at) {
            at = Some(id);
            let op = &mut self.cx.ops[id];
            if op.request.deadline_ns != 0 && self.cx.now >= op.request.deadline_ns {
                op.request.deadline_ns = 0;
                self.abort(id, Fault::TimedOut);
                expired += 1;
            } else if op.has_started() && op.fault.is_none() {
                let peer = op.request.peer;
                self.with_session(peer, |session, cx| expired += session.check_progress(cx, id));
            }
        }
        expired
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
