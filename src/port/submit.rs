//! How an operation that has been checked gets a slot and reaches its worker.

use std::sync::atomic::Ordering;

use super::slots::{Extras, Slot};
use super::{Port, Token};
use crate::error::Rejection;
use crate::gpu::Latch;
use crate::memory::id::Id;
use crate::memory::region::EngineId;
use crate::memory::{Place, Spot};
use crate::op::{Alias, Extent, Gate, Intake, Request, Work};
use crate::port::ops::{After, LocalMemory, Options};
use crate::shared::nanoseconds;
use crate::sys::os::{clock, fork};
use crate::wire::frame::MAX_WHOLE_BYTES;
use crate::worker::Sent;

impl Port {
    #[inline(always)]
    pub(crate) fn engine(&self) -> EngineId {
        self.engine
    }

    #[inline(always)]
    pub(crate) fn has_several_workers(&self) -> bool {
        self.lanes.len() > 1
    }

    /// One of the workers at which a message waits, or the first.
    pub(crate) fn worker_with_a_message(&self) -> usize {
        let has_one = |&at: &usize| self.lanes[at].waker.counters.peers_with_messages.get() > 0;
        // They take turns, so that one with a busy peer does not hide the others.
        let first = (self.slots.next_serial() >> 16) as usize;
        (first..first + self.lanes.len()).map(|at| at % self.lanes.len()).find(has_one).unwrap_or(0)
    }

    /// Whether the port can take this many slots for handles of this engine.
    #[inline(always)]
    pub(crate) fn check(&self, engine: EngineId, slots: usize) -> Result<(), Rejection> {
        let is_fine = engine == self.engine
            && self.slots.free() >= slots
            && self.fork == fork::generation()
            && !self.pollers.is_stopping();
        if is_fine { Ok(()) } else { Err(self.why_not(engine)) }
    }

    /// As [`check`](Self::check) for a revocation, which needs neither room nor a running engine.
    /// Says whether it has both.
    pub(crate) fn check_revocation(&self, engine: EngineId) -> Result<bool, Rejection> {
        if self.fork != fork::generation() {
            return Err(Rejection::Forked);
        }
        if engine != self.engine {
            return Err(Rejection::ForeignHandle);
        }
        Ok(self.slots.free() > 0 && !self.pollers.is_stopping())
    }

    #[cold]
    fn why_not(&self, engine: EngineId) -> Rejection {
        if self.fork != fork::generation() {
            Rejection::Forked
        } else if self.pollers.is_stopping() {
            Rejection::Closed
        } else if engine != self.engine {
            Rejection::ForeignHandle
        } else {
            // Relaxed: only a count.
            self.workers().back_pressure.fetch_add(1, Ordering::Relaxed);
            Rejection::Full
        }
    }

    /// Whether a receive from any peer leaves every channel its room for other operations.
    #[inline(always)]
    pub(crate) fn check_room_everywhere(&self) -> Result<(), Rejection> {
        let is_crowded = |lane: &super::Lane| lane.end.requests.len() >= self.slots.depth();
        if self.has_several_workers() && self.lanes.iter().any(is_crowded) {
            return Err(self.why_not(self.engine));
        }
        Ok(())
    }

    /// Takes a slot, after [`check`](Self::check).
    #[inline(always)]
    pub(crate) fn claim(&mut self, tag: u64) -> u16 {
        self.slots.claim(tag).0.slot()
    }

    /// Takes the slot that stands for this many writes.
    pub(crate) fn begin_group(&mut self, tag: u64, members: usize) -> Token {
        let (token, _) = self.slots.claim(tag);
        self.slots.make_group(token.slot(), members);
        token
    }

    pub(crate) fn claim_in_group(&mut self, group: Token) -> u16 {
        self.slots.claim_member(group.slot())
    }

    #[inline(always)]
    pub(crate) fn slot(&mut self, slot: u16) -> &mut Slot {
        self.slots.at(slot)
    }

    /// Copies a short message into a slot that has been claimed and not yet dispatched.
    #[inline]
    pub(crate) fn copy_in(&mut self, slot: u16, bytes: &[u8]) -> Extent {
        let room =
            self.copies.span().skip(usize::from(slot) * MAX_WHOLE_BYTES).first(MAX_WHOLE_BYTES);
        let to = room.first(bytes.len()).ptr;
        // SAFETY: The slot's last operation has completed, so no worker reads its room.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Extent { start: Spot { address: to as u64, place: Place::Host }, len: bytes.len() as u64 }
    }

    /// For an inline port, after [`check`](Self::check): sends a message here and now if it can.
    #[inline(always)]
    pub(crate) fn send_fast(&mut self, peer: Id, bytes: &[u8], tag: u64) -> Option<Token> {
        let (owner, _) = self.inline.as_mut()?;
        let sent = owner.with(
            #[inline(always)]
            |poller| poller.as_mut()?.worker.send_fast(peer, bytes),
        );
        self.owes_pass |= sent? == Sent::InNextPass;
        Some(self.slots.claim_sent(tag, peer, bytes.len() as u64))
    }

    /// For an inline port, after [`check`](Self::check): posts a plain receive into host memory on
    /// the fast path if it can.
    ///
    /// # Safety
    ///
    /// If it can, [`claim_fast`](Self::claim_fast) follows with the memory that `into` is in.
    #[inline(always)]
    pub(crate) unsafe fn receive_fast(&mut self, peer: Id, into: Extent) -> bool {
        let Some((owner, _)) = &mut self.inline else { return false };
        let serial = self.slots.next_serial();
        owner.with(
            #[inline(always)]
            |poller| poller.as_mut().is_some_and(|it| it.worker.receive_fast(peer, serial, into)),
        )
    }

    #[inline(always)]
    pub(crate) fn claim_fast(&mut self, local: LocalMemory<'_>, peer: Id, tag: u64) -> Token {
        let (token, slot) = self.slots.claim(tag);
        (slot.is_receive, slot.peer) = (true, peer);
        slot.hold(local);
        token
    }

    #[inline(always)]
    pub(super) fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    /// Hands a claimed slot's operation to a worker, for a peer or for `Id::NONE`.
    ///
    /// # Safety
    ///
    /// The slot holds all that `work` and `gate` point to, and `work` stays inside its memory.
    #[inline(always)]
    pub(crate) unsafe fn dispatch(
        &mut self,
        slot: u16,
        (worker, peer): (usize, Id),
        work: Work,
        gate: Gate,
        options: &Options<'_>,
    ) -> Token {
        let token = self.slots.token(slot);
        let held = self.slots.at(slot);
        (held.worker, held.is_receive) = (worker as u16, matches!(work, Work::Receive(_)));
        held.peer = peer;
        let (mut deadline_ns, mut gate, mut latch) = (0, gate, None);
        if !options.are_plain() {
            // By value, so that nothing of a plain operation has to be in memory.
            let own;
            (deadline_ns, own, latch) = held.apply(Options { ..*options });
            gate = own.unwrap_or(gate);
        }
        let request = Request { serial: token.serial, peer, deadline_ns, gate, latch, work };
        if let Some(&(_, place)) = self.inline.as_ref() {
            self.owes_pass = true;
            let now_ns = clock::precise_ns();
            self.with_poller(|poller, _| poller.worker.submit(place, request, now_ns));
            return token;
        }
        if matches!(work, Work::Receive(Intake { contested: true, .. })) {
            self.offer_to_others(&request);
        }
        self.lanes[worker].send(request);
        token
    }

    /// Sends a receive from any peer to all workers but the first, which alone minds its deadline and
    /// its gate.
    fn offer_to_others(&mut self, request: &Request) {
        let is_gated = request.gate.is_callers();
        self.shared.enter(request.serial, is_gated);
        for lane in &mut self.lanes[1..] {
            // SAFETY: The slot holds the latch, and only the worker that claims the receive uses it.
            let latch = request.latch.as_deref().map(|latch| unsafe { Alias::new(latch) });
            let gate = if is_gated { Gate::Offered } else { Gate::Open };
            lane.send(Request { deadline_ns: 0, gate, latch, ..*request });
        }
    }
}

impl super::Lane {
    #[inline(always)]
    fn send(&mut self, request: Request) {
        // The channel has room for every slot, so this fails only once the worker has gone. The
        // port then ends the operation itself.
        self.end.requests.send_at_once(request).ok();
        self.waker.wake();
    }
}

impl Slot {
    /// Holds what the options name, and returns the deadline, the gate and the latch.
    #[inline(never)]
    pub(super) fn apply(
        &mut self,
        options: Options<'_>,
    ) -> (u64, Option<Gate>, Option<Alias<Latch>>) {
        let deadline_ns =
            options.timeout.map_or(0, |timeout| clock::deadline_ns(nanoseconds(timeout)));
        self.holds_more = true;
        let Extras { event, trigger, latch, .. } = &mut self.extras;
        // SAFETY: Each is an `Arc`, and the slot holds a clone until the operation has completed.
        unsafe {
            let gate = options.after.map(|after| match after {
                After::Event(given) => Gate::Event(Alias::new(event.insert(given.clone()))),
                After::Trigger(given, value) => {
                    Gate::Trigger(Alias::new(trigger.insert(given.clone())), value)
                }
            });
            (deadline_ns, gate, options.latch.map(|given| Alias::new(latch.insert(given.clone()))))
        }
    }
}
