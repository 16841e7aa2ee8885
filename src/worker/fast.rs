//! The inline port's fast path: short, plain messages that never become operations.
//!
//! An operation and a pass cost several times what an 8-byte message does on shared memory. So a
//! copied message is written straight into its connection's stream, and a receive into host memory
//! waits here in three words. Whatever is out of the ordinary, an error too, takes the usual way: a
//! message is turned down, and a receive is *admitted* as an operation.

#![allow(unsafe_code)]

use super::dispatch::Dispatcher;
use super::tasks::Reader;
use crate::conn::{Connection, Receiver, SLOTS_PER_PASS, Stream};
use crate::memory::id::Id;
use crate::memory::span::{Span, copy_payload, write_headed};
use crate::memory::{Place, Spot};
use crate::op::{Context, Extent, Gate, Intake, OpId, Request, Work};
use crate::shared::defects::reached;
use crate::sys::copy::{LINE_BYTES, prefetch};
use crate::transport::{Lane, Link};
use crate::wire::frame::{Frame, MAX_WHOLE_BYTES, WORD_BYTES, framed_bytes};

/// When a message leaves that has been taken at its submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Now,
    InNextPass,
}

/// What came of waiting on a link in place of a pass.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Awaited {
    /// A pass is due.
    Nothing,
    /// One message, which completes the receive in this slot. No other report of it follows.
    Message { slot: u16, len: u32, peer: Id },
    /// Completions have been handed over as in a pass.
    Several,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Receive {
    pub serial: u64,
    address: u64,
    /// Of the memory, and once its message has landed, of that.
    pub len: u64,
}

/// Messages that follow one another to one peer. They are written into its open slot with no other
/// check than for room, and its connection hears of them before the next pass or request.
struct Burst {
    room: Span,
    frame_bytes: usize,
    messages: u64,
    payload_bytes: u64,
}

impl Burst {
    const NONE: Self = Self::new(Span { ptr: std::ptr::null_mut(), len: 0 });

    const fn new(room: Span) -> Self {
        Self { room, frame_bytes: 0, messages: 0, payload_bytes: 0 }
    }

    #[inline(always)]
    fn add(&mut self, message: &[u8]) -> Option<Sent> {
        let (at, end) = (self.frame_bytes, self.frame_bytes + framed_bytes(message.len()));
        (end <= self.room.len).then_some(())?;
        (self.frame_bytes, self.messages) = (end, self.messages + 1);
        self.payload_bytes += message.len() as u64;
        let head = Frame::Whole(message.len()).head();
        // SAFETY: The frame is aligned and within the room. That is part of a connection's stream,
        // and nothing touches that stream or its credit before `end_burst`.
        unsafe { write_headed(head, Span::of(message), self.room.ptr.add(at)) };
        Some(Sent::InNextPass)
    }
}

pub(super) struct FastPath {
    /// The inline port's place in the worker.
    port: u16,
    /// Who got the last message since a pass, if anyone.
    to: Id,
    burst: Burst,
    /// Bit 0: a peer has got several messages in a row since the last pass. Bit 1: before that one.
    /// Then the next is taken to have company too, and waits to share its slot. With two flags,
    /// loading both would stall behind the store of one.
    several: u32,
    /// A ring with an entry for each of the port's slots. The port reads an entry that has landed
    /// before it can collect any later one, and so before the entry is used again.
    receives: Box<[Receive]>,
    /// Whom all that wait are from, or `Id::NONE`. They come after every receive that is an operation.
    from: Id,
    /// Counts that wrap: the receives that have landed or been admitted, and all.
    first: u32,
    end: u32,
}

impl FastPath {
    pub fn new(port: u16, depth: usize) -> Self {
        Self {
            port,
            to: Id::NONE,
            burst: Burst::NONE,
            several: 0,
            receives: vec![Receive::default(); depth.next_power_of_two()].into(),
            from: Id::NONE,
            first: 0,
            end: 0,
        }
    }

    /// Takes a message at once, if it is short and nothing is in its way.
    #[inline(always)]
    pub fn send(&mut self, all: &mut Dispatcher, peer: Id, message: &[u8]) -> Option<Sent> {
        (message.len() <= MAX_WHOLE_BYTES).then_some(())?;
        let joined = if peer == self.to { self.burst.add(message) } else { None };
        joined.or_else(|| self.send_first(all, peer, message))
    }

    #[inline(never)]
    fn send_first(&mut self, all: &mut Dispatcher, peer: Id, message: &[u8]) -> Option<Sent> {
        self.end_burst(all);
        (all.lines_of(self.port)[0] == 0).then_some(())?;
        let (conn, link) = all.tasks.of(peer, all.cx.now)?.conn_and_link()?;
        let ((sender, stream), bytes) = (conn.outgoing()?, framed_bytes(message.len()));
        self.several |= u32::from(std::mem::replace(&mut self.to, peer) == peer);
        let is_alone = self.several == 0 && bytes <= sender.credit();
        if is_alone && stream.send_now(link, message) {
            reached("lone message");
            sender.count(bytes, 1, message.len() as u64);
            return Some(Sent::Now);
        }
        let room = stream.room(link, bytes);
        self.burst = Burst::new(room.first(room.len.min(sender.credit())));
        self.burst.add(message)
    }

    /// Before anything else may touch a connection.
    #[inline(always)]
    pub fn end_burst(&mut self, all: &mut Dispatcher) {
        if self.burst.room.len > 0 {
            self.commit_burst(all);
        }
    }

    #[inline(never)]
    fn commit_burst(&mut self, all: &mut Dispatcher) {
        reached("burst");
        let burst = std::mem::replace(&mut self.burst, Burst::NONE);
        self.several |= u32::from(burst.messages > 1);
        let conn = all.tasks.conn(self.to, all.cx.now).and_then(Connection::outgoing);
        let (sender, stream) = conn.expect("nothing has touched it during the burst");
        stream.extend(burst.frame_bytes);
        sender.count(burst.frame_bytes, burst.messages, burst.payload_bytes);
    }

    /// At the start of a pass, or of a wait in its place.
    #[inline(always)]
    pub fn begin_pass(&mut self, all: &mut Dispatcher) {
        self.end_burst(all);
        (self.to, self.several) = (Id::NONE, (self.several & 1) << 1);
    }

    /// Takes a plain receive into host memory, from this peer or from `Id::NONE`, if it can wait
    /// here. The next pass finds any message that is there for it.
    #[inline(always)]
    pub fn receive(&mut self, all: &mut Dispatcher, peer: Id, serial: u64, into: Extent) -> bool {
        let is_taken =
            if self.first == self.end { self.may_await(all, peer) } else { peer == self.from };
        if is_taken {
            *self.at(self.end) = Receive { serial, address: into.start.address, len: into.len };
            (self.from, self.end) = (peer, self.end.wrapping_add(1));
        }
        is_taken
    }

    /// Whether [`read`](Reader::read) would meet every message that such a receive could take.
    #[inline(never)]
    fn may_await(&self, all: &mut Dispatcher, peer: Id) -> bool {
        all.lines_of(self.port)[1] == 0
            && match peer {
                Id::NONE => all.cx.backlog.is_empty(),
                _ => all.tasks.conn(peer, all.cx.now).is_some_and(|conn| conn.loss().is_none()),
            }
    }

    /// By count, modulo their number, for a completion that names a run of them.
    #[inline(always)]
    pub fn receives(&self) -> &[Receive] {
        &self.receives
    }

    #[inline(always)]
    fn at(&mut self, count: u32) -> &mut Receive {
        &mut self.receives[count as usize & (self.receives.len() - 1)]
    }

    #[inline(always)]
    fn awaits(&self, peer: Id) -> bool {
        self.first != self.end && (self.from == peer || self.from == Id::NONE)
    }

    /// Makes an operation of the oldest receive, for the caller to start.
    fn admit(&mut self, cx: &mut Context) -> Option<OpId> {
        (self.first != self.end).then_some(())?;
        reached("admitted receive");
        let Receive { serial, address, len } = *self.at(self.first);
        self.first = self.first.wrapping_add(1);
        let into = Extent { start: Spot { address, place: Place::Host }, len };
        let work =
            Work::Receive(Intake { into, reduce: None, contested: false, keeps_place: false });
        let (peer, gate) = (self.from, Gate::Open);
        Some(
            cx.ops.admit(
                self.port,
                Request { serial, peer, deadline_ns: 0, gate, latch: None, work },
            ),
        )
    }

    /// Before any other receive starts or is cancelled, and before the port lets go of the worker.
    #[inline]
    pub fn admit_all(&mut self, all: &mut Dispatcher) {
        while let Some(id) = self.admit(&mut all.cx) {
            all.start(id);
        }
    }

    /// Gives the oldest receive to a connection that has something for it.
    #[cold]
    fn admit_to(&mut self, cx: &mut Context, conn: &mut Connection) {
        match self.admit(cx) {
            Some(id) if self.from == Id::NONE => {
                cx.queue_any_receive(id);
                conn.receiver().drain(cx);
            }
            Some(id) => conn.start(cx, id),
            None => {}
        }
    }

    /// Lands the messages at the front of an arrived slot, while they are whole and fit their
    /// receives. Says whether that was all of it, unless the slot is broken.
    #[inline(always)]
    fn land(
        &mut self,
        (receiver, stream): (&mut Receiver, &mut Stream),
        slot: Span,
    ) -> Option<bool> {
        let frames = stream.unread(slot).ok()?;
        let (allowed, first) = (frames.len.min(receiver.peer_credit()), self.first);
        let (mut next, mut taken, mut payload_bytes) = (first, 0, 0);
        while next != self.end && taken + WORD_BYTES <= allowed {
            let (head, receive) = (frames.ptr.wrapping_add(taken), self.at(next));
            // SAFETY: The slot is readable and aligned. Volatile, so that the word is read once.
            let len = Frame::whole_len(unsafe { head.cast::<u64>().read_volatile() });
            let fits =
                |&len: &usize| len as u64 <= receive.len && taken + framed_bytes(len) <= allowed;
            let Some(len) = len.filter(fits) else { break };
            let payload = Span { ptr: head.wrapping_add(WORD_BYTES), len };
            // SAFETY: It lies in the slot, and fits the memory that the port keeps for the receive.
            unsafe { copy_payload(payload, receive.address as *mut u8) };
            (receive.len, payload_bytes) = (len as u64, payload_bytes + len as u64);
            (next, taken) = (next.wrapping_add(1), taken + framed_bytes(len));
        }
        self.first = next;
        receiver.count(taken, next.wrapping_sub(first).into(), payload_bytes);
        Some(stream.leave_unread(slot, frames.len - taken))
    }

    /// Waits a moment on the one active link, for a worker that has nothing else to do.
    #[inline(always)]
    pub fn await_message(&mut self, all: &mut Dispatcher) -> Awaited {
        self.begin_pass(all);
        let Some((conn, link)) = all.tasks.lone().and_then(|task| task.conn_and_link()) else {
            return Awaited::Nothing;
        };
        let (first, peer) = (self.first, conn.id());
        // The flush returns the credit for the last message's slot.
        let is_ready = self.awaits(peer) && !conn.owes_frames() && link.flush().is_ok();
        // Every check comes before the wait, where it delays no message.
        if let Some(incoming) = conn.incoming(&all.cx).filter(|_| is_ready)
            && let Some(slot) = link.await_message()
            && self.land(incoming, slot) == Some(true)
        {
            link.release(Lane::Message);
        }
        match self.first.wrapping_sub(first) {
            0 => Awaited::Nothing,
            1 => {
                reached("awaited message");
                let Receive { serial, len, .. } = *self.at(first);
                Awaited::Message { slot: serial as u16, len: len as u32, peer }
            }
            _ => {
                all.cx.ops.finish_run(self.port, peer, (first, self.first));
                Awaited::Several
            }
        }
    }

    #[inline(never)]
    fn read_link(
        &mut self,
        cx: &mut Context,
        conn: &mut Connection,
        link: &mut dyn Link,
    ) -> Option<usize> {
        let (first, mut slots, mut is_stuck) = (self.first, 0, false);
        // Looking at a slot that no receive waits for would cost the caller a cache miss.
        while !is_stuck && self.first != self.end && slots < SLOTS_PER_PASS {
            let Some(slot) = link.arrived(Lane::Message) else { break };
            (LINE_BYTES..slot.len).step_by(LINE_BYTES).for_each(|at| prefetch(slot.skip(at).ptr));
            match conn.incoming(cx).and_then(|incoming| self.land(incoming, slot)) {
                Some(true) => link.release(Lane::Message),
                _ => is_stuck = self.first != self.end,
            }
            slots += 1;
        }
        if self.first != first {
            cx.ops.finish_run(self.port, conn.id(), (first, self.first));
        }
        if is_stuck && conn.incoming(cx).is_some() {
            self.admit_to(cx, conn);
        }
        (!is_stuck).then_some(slots)
    }
}

impl Reader for FastPath {
    #[inline(always)]
    fn read(
        &mut self,
        cx: &mut Context,
        conn: &mut Connection,
        link: Option<&mut dyn Link>,
    ) -> Option<usize> {
        self.awaits(conn.id()).then_some(())?;
        // One from any peer outlives this one.
        let has_ended = self.from != Id::NONE && conn.loss().is_some();
        if !has_ended && !conn.receiver().has_backlog() {
            return self.read_link(cx, conn, link?);
        }
        while self.first != self.end && (has_ended || conn.receiver().has_backlog()) {
            self.admit_to(cx, conn);
        }
        Some(1)
    }
}
