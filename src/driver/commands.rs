//! How a driver gains and loses ports, peers and rails, and how it ends.

use super::Driver;
use super::cell::Cell;
use super::context::{Context, rewind};
use super::express::Express;
use super::hub::{Command, Garbage, Notice};
use super::ops::State;
use super::ports::PortEnd;
use super::session::Session;
use crate::error::Fault;
use crate::memory::id::Id;

/// A lost peer's link gets this many passes to deliver what had already arrived.
const LAST_PASSES: usize = 4096;

impl Driver {
    #[inline]
    pub(super) fn take_commands(&mut self) -> usize {
        let mut work = 0;
        if self.commands.look().is_some() {
            work += self.obey_all();
        }
        if self.mailbox.attention.has_any() {
            work += self.attend();
        }
        work
    }

    #[cold]
    pub(super) fn obey_all(&mut self) -> usize {
        while let Some(command) = self.commands.take() {
            self.obey(command);
        }
        1
    }

    fn attend(&mut self) -> usize {
        let Self { mailbox, cells, active, parked, cx, .. } = self;
        mailbox.attention.take(|index| super::rest::unpark(cells, active, parked, index, cx.now));
        1
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::AddPort(end) => {
                self.cx.ops.add_port(end);
            }
            Command::RemovePort(port, held) => self.remove_port(port, held),
            Command::AddCell(index, mut cell) => {
                // A cell's number is used again only after its last holder was dropped.
                debug_assert!(self.cells[index].is_none());
                (cell.is_active, cell.worked_at) = (true, self.cx.now);
                self.cells[index] = Some(cell);
                self.active.push(index);
            }
            Command::AddRail(peer, end, carrier) => match self.cell_of(peer) {
                Some((Cell { session: Some(session), rail, .. }, cx)) => {
                    session.add_rail(cx, end, carrier.is_some());
                    if let Some(carrier) = carrier {
                        assert!(rail.is_none(), "a new carrier follows the old one's end");
                        *rail = Some(carrier);
                    }
                }
                _ => {
                    end.refuse(&mut self.cx);
                    carrier.into_iter().for_each(|carrier| self.cx.discard(carrier));
                }
            },
            Command::ShutRail(peer, rail, cause) => {
                self.with_session(peer, |session, _| session.shut_rail(rail, cause));
            }
            Command::RailDrained(peer, rail) => {
                self.with_session(peer, |session, _| session.rail_drained(rail));
            }
            Command::RefuseBorrow(peer, grant) => {
                self.with_session(peer, |session, cx| session.refuse_borrow(cx, grant));
            }
            Command::Flush(peer, waiter) => {
                let displaced = match self.cell_of(peer) {
                    Some((cell, _)) => cell.flush_waiter.replace(waiter),
                    None => Some(waiter),
                };
                displaced.into_iter().for_each(|waiter| self.cx.notify(Notice::Garbage(waiter)));
            }
            Command::LosePeer(peer, cause) => {
                self.with_session(peer, |session, cx| session.abort_unissued(cx, cause));
                if let Some((cell, cx)) = self.cell_of(peer) {
                    (0..LAST_PASSES).find(|_| cell.step(cx) + cell.step(cx) == 0);
                    self.departed[peer.index()] = (peer, cause);
                }
                self.with_session(peer, |session, cx| session.lose(cx, cause));
            }
            Command::ForgetPeer(peer) => {
                self.with_session(peer, |session, cx| session.forget_messages(cx));
            }
            Command::AddCopier(gpu, copier) => self.cx.gpus.add(gpu, copier),
            Command::Barrier(garbage) => {
                self.barriers.push_back((self.cx.gpus.marks(), garbage));
                self.pass_barriers();
            }
            #[cfg(feature = "testkit")]
            Command::Panic => panic!("a test asked this driver to panic"),
        }
    }

    /// A peer's cell, made active, unless the peer has gone.
    #[inline(always)]
    pub(super) fn cell_of(&mut self, peer: Id) -> Option<(&mut Cell, &mut Context)> {
        let index = peer.index();
        if !self.cells.get(index)?.as_ref()?.is_active {
            self.unpark(index);
        }
        let cell = self.cells[index].as_deref_mut()?;
        (cell.session.as_ref()?.peer() == peer).then_some((cell, &mut self.cx))
    }

    #[inline(always)]
    pub(super) fn with_session(
        &mut self,
        peer: Id,
        act: impl FnOnce(&mut Session, &mut Context),
    ) -> bool {
        let Some((Cell { session: Some(session), .. }, cx)) = self.cell_of(peer) else {
            return false;
        };
        act(session, cx);
        true
    }

    pub(super) fn pass_barriers(&mut self) {
        while self.barriers.front().is_some_and(|(marks, _)| self.cx.gpus.has_passed(marks)) {
            if let Some((_, garbage)) = self.barriers.pop_front() {
                self.cx.notify(Notice::Garbage(garbage));
            }
        }
        rewind(&mut self.barriers);
    }

    /// Adds the port of the thread that steps this driver, and returns its place.
    pub fn add_inline_port(&mut self, mut end: Box<PortEnd>) -> u16 {
        end.is_inline = true;
        let depth = end.ops.len();
        let place = self.cx.ops.add_port(end);
        self.cx.express = Express::new(place, depth);
        place
    }

    fn remove_port(&mut self, id: u32, held: Garbage) {
        let is_it =
            |end: &Option<Box<PortEnd>>| end.as_ref().is_some_and(|end| end.shared.id == id);
        let Some(port) = self.cx.ops.ports.iter().position(is_it) else {
            return self.cx.notify(Notice::Garbage(held));
        };
        let port = port as u16;
        self.cx.ops.port(port).requests.look();
        self.accept_counted(port);
        self.cx.ops.port(port).orphaned = Some(held);
        self.cancel_all(port);
        self.sweep_ports();
    }

    /// Lets go of ports that have gone, once their operations have ended.
    pub(super) fn sweep_ports(&mut self) {
        for place in 0..self.cx.ops.ports.len() {
            let is_done = |end: &mut Box<PortEnd>| end.orphaned.is_some() && end.live == 0;
            if let Some(mut end) = self.cx.ops.ports[place].take_if(is_done) {
                end.leak_if_it_must();
                self.cx.discard(end);
            }
        }
        while self.cx.ops.ports.pop_if(|end| end.is_none()).is_some() {}
    }

    /// Lets go of cells that have ended. It runs on a tick, and after a notice, as most ends make one.
    #[cold]
    pub(super) fn sweep(&mut self) {
        let Self { active, cells, cx, .. } = self;
        active.retain(|&index| {
            let Some(cell) = cells[index].take_if(|cell| cell.is_gone()) else { return true };
            let peer = cell.session.as_ref().map(Session::peer);
            cx.discard(cell);
            if let Some(peer) = peer {
                cx.backlog.retain(|&waiting| waiting != index);
                cx.notify(Notice::PeerGone { peer });
            }
            false
        });
    }

    /// Whether every peer would get all that it was promised if the engine went now.
    pub fn is_flushed(&mut self) -> bool {
        self.cells.iter_mut().flatten().all(|cell| cell.is_flushed())
    }

    /// Shuts every link. It relies on little, so that it works after a panic too.
    pub fn halt(&mut self) {
        let rails = self.cells.iter_mut().flatten().filter_map(|cell| cell.rail.as_mut());
        rails.for_each(|rail| rail.halt());
    }

    /// After `halt`: whether no NIC and no GPU touches memory for this driver any more.
    pub fn is_quiet(&mut self) -> bool {
        self.cx.gpus.poll();
        let rails = self.cells.iter_mut().flatten().filter_map(|cell| cell.rail.as_mut());
        rails.fold(!self.cx.gpus.is_busy(), |quiet, rail| rail.link().is_quiet() & quiet)
    }

    /// Once all of the engine's drivers are quiet: fails every operation and ends every grant.
    ///
    /// With [`Fault::Leaked`] they are not, and no memory that they might touch is ever released.
    pub fn conclude(mut self, fault: Fault) {
        self.commands.look();
        let mut held = Vec::new();
        while let Some(command) = self.commands.take() {
            match command {
                Command::AddPort(_) | Command::AddCell(..) => self.obey(command),
                other => held.push(other),
            }
        }
        for session in self.cells.iter().flatten().filter_map(|cell| cell.session.as_ref()) {
            session.end_grants(fault == Fault::Leaked);
        }
        let ops = &mut self.cx.ops;
        let mut at = None;
        while let Some(id) = ops.live_after(at) {
            at = Some(id);
            // The queues are not used again, so nothing is unlinked.
            ops[id].state = State::Busy;
            if ops.claim(id) {
                ops[id].stop(fault);
                ops.finish(id);
            }
        }
        for port in 0..ops.ports.len() as u16 {
            let Some(end) = &mut ops.ports[usize::from(port)] else { continue };
            end.requests.look();
            while let Some(request) = ops.port(port).requests.take() {
                let id = ops.admit(port, request);
                if ops.claim(id) {
                    ops[id].stop(fault);
                    ops.finish(id);
                }
            }
        }
        self.cx.ops.ports.iter_mut().flatten().for_each(|end| end.leak_if_it_must());
        self.wake_ports();
        if fault == Fault::Leaked {
            std::mem::forget((self, held));
        }
    }
}
