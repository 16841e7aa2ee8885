//! What the inline port asks of its driver, with no channel between them.

#![allow(unsafe_code)]

use super::Driver;
use super::cell::Cell;
use super::context::Context;
use super::express::Entry;
use super::rail::Rail;
use super::request::{Extent, Request, Sent};
use super::session::Session;
use crate::memory::id::Id;
use crate::memory::span::{Span, write_headed};
use crate::wire::frame::{Frame, MAX_WHOLE_BYTES, framed_bytes};

/// Messages that follow one another to one peer. They are written into its open slot with no other
/// check than for room, and its session hears of them before the next pass or request.
pub(super) struct Burst {
    peer: Id,
    room: Span,
    frame_bytes: usize,
    messages: usize,
    payload_bytes: usize,
}

impl Burst {
    pub const NONE: Self = Self {
        peer: Id::NONE,
        room: Span { ptr: std::ptr::null_mut(), len: 0 },
        frame_bytes: 0,
        messages: 0,
        payload_bytes: 0,
    };
}

impl Driver {
    /// Takes any request.
    #[inline(never)]
    pub fn submit(&mut self, port: u16, request: Request, now_ns: u64) {
        self.end_burst();
        if self.commands.look().is_some() {
            self.obey_all();
        }
        self.cx.set_time(now_ns);
        self.accept(port, request);
    }

    /// Takes a short message at once, if nothing is in its way.
    #[inline(always)]
    pub fn try_send(&mut self, port: u16, peer: Id, message: &[u8]) -> Option<Sent> {
        let (burst, len) = (&mut self.burst, message.len());
        let (at, end) = (burst.frame_bytes, burst.frame_bytes + framed_bytes(len));
        if peer != burst.peer || len > MAX_WHOLE_BYTES || end > burst.room.len {
            return self.send_first(port, peer, message);
        }
        burst.frame_bytes = end;
        (burst.messages, burst.payload_bytes) = (burst.messages + 1, burst.payload_bytes + len);
        // SAFETY: The frame is aligned and within the room. That is part of a session's stream, and
        // nothing touches that stream or its credit before `end_burst`.
        unsafe {
            write_headed(Frame::Whole(len).head(), Span::of(message), burst.room.ptr.add(at))
        };
        Some(Sent::InNextPass)
    }

    #[inline(never)]
    fn send_first(&mut self, port: u16, peer: Id, message: &[u8]) -> Option<Sent> {
        self.end_burst();
        let Self { cells, cx, .. } = self;
        let (session, rail) = active_cell(cells, peer)?;
        if !cx.gates.all.is_empty() && cx.ops.port(port).in_lines[0] > 0 {
            return None;
        }
        let sent = session.try_send(rail?.usable_link()?, message)?;
        if sent == Sent::InNextPass {
            self.burst = Burst { peer, room: session.room_for_burst(), ..Burst::NONE };
        }
        Some(sent)
    }

    #[inline(always)]
    pub(super) fn end_burst(&mut self) {
        if self.burst.peer != Id::NONE {
            self.account_for_burst();
        }
    }

    #[inline(never)]
    fn account_for_burst(&mut self) {
        let Burst { peer, frame_bytes, messages, payload_bytes, .. } =
            std::mem::replace(&mut self.burst, Burst::NONE);
        self.with_session(peer, |session, _| {
            session.add_burst(frame_bytes, messages, payload_bytes)
        });
    }

    /// Takes a plain receive into host memory, from this peer or from `Id::NONE`, if it can be an
    /// [express](super::express) one. The next pass finds any message that is waiting for it.
    #[inline(always)]
    pub fn try_express(&mut self, peer: Id, serial: u64, into: Extent) -> bool {
        let express = &self.cx.express;
        let is_open = (!express.is_empty() && express.peer == peer) || self.open_express(peer);
        if is_open {
            self.cx.express.push(serial, into);
        }
        is_open
    }

    /// Says whether a pass would find this peer's messages. That then holds until the express
    /// receives run out: a session that ends admits them, and one with a backlog takes them.
    #[inline(never)]
    fn open_express(&mut self, peer: Id) -> bool {
        let Context { gates, ops, express, .. } = &mut self.cx;
        let must_wait = !gates.all.is_empty() && ops.port(express.port).in_lines[1] > 0;
        let is_open = match peer {
            _ if must_wait || !express.is_empty() => false,
            Id::NONE => self.cx.backlog.is_empty(),
            _ => active_cell(&mut self.cells, peer).is_some_and(|(it, _)| !it.has_ended()),
        };
        if is_open {
            self.cx.express.peer = peer;
        }
        is_open
    }

    /// The express receives, by their counts modulo their number, for a completion that names a run.
    #[inline(always)]
    pub fn express_receives(&mut self) -> &[Entry] {
        self.cx.express.entries()
    }

    /// Before the port goes, or another thread makes a pass: ends the short ways, which need it.
    pub fn take_over_from_port(&mut self) {
        self.end_burst();
        self.admit_express();
    }

    /// Makes operations of all express receives: before any other receive starts, and before one is
    /// cancelled.
    #[inline]
    pub(super) fn admit_express(&mut self) {
        while let Some(id) = self.cx.express.admit(&mut self.cx.ops) {
            self.start_receive(id, self.cx.express.peer);
        }
    }
}

/// A peer's session and carrier, unless its cell is parked or has yet to be added, or has gone.
#[inline(always)]
fn active_cell(
    cells: &mut [Option<Box<Cell>>],
    peer: Id,
) -> Option<(&mut Session, Option<&mut Rail>)> {
    let cell = cells.get_mut(peer.index())?.as_deref_mut().filter(|cell| cell.is_active)?;
    let session = cell.session.as_mut().filter(|session| session.peer() == peer)?;
    Some((session, cell.rail.as_deref_mut()))
}
