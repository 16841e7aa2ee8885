//! A port's slots: what each operation keeps alive, and the completions that wait to be collected.
//!
//! Only the port's thread uses them. Every pointer that a request has to a shared handle or to a
//! copied message is made here, by the call that makes a slot hold its target. A slot lets go only
//! when its operation has ended. If the port goes first, its workers keep the slots until then.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::args::{After, LocalMemory, Options, Source, Spec};
use super::completion::{Completion, Token};
use crate::error::{Fault, Result};
use crate::gpu::builds::Builds;
use crate::gpu::{Event, Latch, Trigger};
use crate::memory::id::Id;
use crate::memory::ledger::Ledger;
use crate::memory::plan::Shape;
use crate::memory::region::Memory;
use crate::memory::{Buf, Place, Spot};
use crate::op::{Alias, Done, Extent, Gate, Held, Import, Route};
use crate::peer::PeerId;
use crate::shared::{Path, PeerState, nanoseconds};
use crate::sys::os::clock;
use crate::sys::os::memory::Mapping;
use crate::wire::frame::MAX_WHOLE_BYTES;

const NONE: u16 = u16::MAX;

/// What each use of a slot adds to its serial.
const SERIAL_STEP: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Free,
    InFlight,
    /// It has ended, and is in the list of those to collect.
    Ready,
}

/// What only some operations hold.
#[derive(Default)]
pub(super) struct Extras {
    pub event: Option<Event>,
    pub trigger: Option<Trigger>,
    pub builds: Option<Arc<Builds>>,
    pub latch: Option<Latch>,
    /// The peer whose grant is being revoked.
    pub revoker: Option<Arc<PeerState>>,
    /// Of a revocation that the port polls itself.
    pub is_cancelled: bool,
}

#[repr(C)]
pub(super) struct Slot {
    /// It rises with each use. Its low 16 bits are the slot's number.
    pub serial: u64,
    pub stage: Stage,
    pub is_receive: bool,
    /// Whether anything below `buf` is held.
    holds_more: bool,
    /// The worker that can cancel it.
    pub worker: u16,
    /// In the list of free slots, of ready ones, or of a scatter and its writes.
    previous: u16,
    next: u16,
    /// Of a scatter's write: the scatter's slot. Of a scatter: how many writes have not ended.
    group: u16,
    pub members: u16,
    tag: u64,
    /// Its completion, field by field, since a copy of a whole that was written in parts stalls.
    value: u64,
    pub peer: Id,
    duration_ns: u64,
    path: Option<Path>,
    fault: Option<Fault>,
    buf: Option<Buf>,
    memory: Option<Arc<Memory>>,
    descriptor: Option<Arc<CachePadded<Import>>>,
    shape: Option<Arc<Shape>>,
    pub extras: Extras,
}

impl Slot {
    /// Starts a use, and returns its serial.
    #[inline(always)]
    fn begin(&mut self, tag: u64) -> u64 {
        let serial = self.serial + SERIAL_STEP;
        (self.serial, self.stage, self.is_receive, self.tag) =
            (serial, Stage::InFlight, false, tag);
        serial
    }

    #[inline(always)]
    pub fn hold(&mut self, local: LocalMemory<'_>) {
        match local.0 {
            // A free slot has no buffer to drop.
            Source::Buf(buf) => std::mem::forget(self.buf.replace(buf)),
            Source::Slice(slice) => {
                (self.memory, self.holds_more) = (Some(Arc::clone(slice.memory)), true)
            }
        }
    }

    /// Holds both ends and the plan of a transfer that starts at this offset of `local`.
    #[inline(always)]
    pub fn hold_transfer(
        &mut self,
        local: LocalMemory<'_>,
        local_offset: u64,
        spec: &Spec<'_>,
    ) -> (Route, Option<Held<Shape>>) {
        let Spec { direction, remote, offset: remote_offset, plan, .. } = *spec;
        // SAFETY: Each lies behind an `Arc`, which the slot holds from the next lines on.
        let (memory, import, shape) = unsafe {
            (
                Held::new(local.memory()),
                Held::new(&**remote.descriptor),
                plan.map(|plan| Held::new(&*plan.0)),
            )
        };
        self.hold(local);
        self.descriptor = Some(Arc::clone(&remote.descriptor));
        (self.shape, self.holds_more) = (plan.map(|plan| Arc::clone(&plan.0)), true);
        (Route { direction, local: memory, local_offset, remote: import, remote_offset }, shape)
    }

    /// Holds the peer whose grant is being revoked.
    pub fn hold_revoker(&mut self, peer: &Arc<PeerState>) -> Held<Ledger> {
        self.holds_more = true;
        // SAFETY: The ledger lies behind the `Arc` that the slot holds.
        unsafe { Held::new(&self.extras.revoker.insert(Arc::clone(peer)).ledger) }
    }

    /// Holds what the options name, and returns the deadline, the gate and the latch.
    #[inline(never)]
    pub fn hold_options(
        &mut self,
        options: Options<'_>,
    ) -> (u64, Option<Gate>, Option<Alias<Latch>>) {
        let deadline_ns =
            options.timeout.map_or(0, |timeout| clock::deadline_ns(nanoseconds(timeout)));
        self.holds_more = true;
        let Extras { event, trigger, builds, latch, .. } = &mut self.extras;
        // SAFETY: Each is an `Arc`, and the slot holds a clone until the operation has completed.
        unsafe {
            let gate = options.after.map(|after| match after {
                After::Event(given) => Gate::Event(Alias::new(event.insert(given.clone()))),
                After::Trigger(given, value) => {
                    Gate::Trigger(Alias::new(trigger.insert(given.clone())), value)
                }
                After::Built(given, number) => {
                    Gate::Built(Held::new(&**builds.insert(Arc::clone(given))), number)
                }
            });
            (deadline_ns, gate, options.latch.map(|given| Alias::new(latch.insert(given.clone()))))
        }
    }

    /// Whether a worker has it.
    pub fn is_dispatched(&self) -> bool {
        self.stage == Stage::InFlight && self.members == 0
    }

    /// Lets go of all but the buffer.
    #[inline(never)]
    fn let_go(&mut self) {
        let extras = std::mem::take(&mut self.extras);
        if let Some(state) = extras.revoker {
            self.peer = state.id;
        }
        if self.fault == Some(Fault::Leaked) {
            std::mem::forget((self.buf.take(), self.memory.take()));
        }
        (self.memory, self.descriptor, self.shape, self.holds_more) = (None, None, None, false);
    }
}

pub(super) struct Slots {
    port: u32,
    /// Those from `depth` up are extra ones, which no worker knows.
    slots: Vec<Slot>,
    depth: usize,
    free_extras: Vec<u16>,
    /// By slot, room for a message that is sent by copy.
    copies: Arc<Mapping>,
    /// The free slots, linked by `next`. The one freed last is used first, as its lines are warm.
    first_free: u16,
    free: usize,
    /// The list of ready slots, oldest first.
    first: u16,
    last: u16,
}

impl Slots {
    fn unused(number: u16) -> Slot {
        Slot {
            serial: number.into(),
            stage: Stage::Free,
            is_receive: false,
            holds_more: false,
            worker: 0,
            previous: NONE,
            next: number + 1,
            group: NONE,
            members: 0,
            tag: 0,
            value: 0,
            peer: Id::NONE,
            duration_ns: 0,
            path: None,
            fault: None,
            buf: None,
            memory: None,
            descriptor: None,
            shape: None,
            extras: Extras::default(),
        }
    }

    pub fn new(port: u32, depth: usize) -> Result<Self> {
        let (slots, free_extras) = ((0..depth as u16).map(Self::unused).collect(), Vec::new());
        Ok(Self {
            port,
            copies: Arc::new(Mapping::anonymous(depth * MAX_WHOLE_BYTES)?),
            slots,
            depth,
            free_extras,
            first_free: 0,
            free: depth,
            first: NONE,
            last: NONE,
        })
    }

    /// For a port that is being dropped: all that its operations point to.
    pub fn give_up(&mut self) -> (Vec<Slot>, Arc<Mapping>) {
        (std::mem::take(&mut self.slots), Arc::clone(&self.copies))
    }

    /// Copies a short message into a slot that has been claimed and not yet dispatched.
    #[inline]
    pub fn copy_in(&mut self, slot: u16, bytes: &[u8]) -> Extent {
        let room =
            self.copies.span().skip(usize::from(slot) * MAX_WHOLE_BYTES).first(MAX_WHOLE_BYTES);
        let to = room.first(bytes.len()).ptr;
        // SAFETY: The slot's last operation has completed, so no worker reads its room.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Extent { start: Spot { address: to as u64, place: Place::Host }, len: bytes.len() as u64 }
    }

    #[inline(always)]
    pub fn at(&mut self, slot: u16) -> &mut Slot {
        &mut self.slots[usize::from(slot)]
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn taken(&self) -> usize {
        self.slots.len() - self.free - self.free_extras.len()
    }

    #[inline(always)]
    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes a free slot, of which there is one. It has no fault and is in no group.
    #[inline(always)]
    pub fn claim(&mut self, tag: u64) -> (Token, &mut Slot) {
        debug_assert!(self.free > 0);
        let slot = &mut self.slots[usize::from(self.first_free)];
        (self.first_free, self.free) = (slot.next, self.free - 1);
        (Token { port: self.port, serial: slot.begin(tag) }, slot)
    }

    /// The serial that the next [`claim`](Self::claim) gives.
    #[inline(always)]
    pub fn next_serial(&self) -> u64 {
        self.slots[usize::from(self.first_free)].serial + SERIAL_STEP
    }

    /// Takes a slot beyond the depth, unless the numbers have run out.
    pub fn claim_extra(&mut self, tag: u64) -> Option<(Token, &mut Slot)> {
        let number = self.free_extras.pop().or_else(|| {
            let number = Some(self.slots.len() as u16).filter(|&number| number != NONE)?;
            self.slots.push(Self::unused(number));
            Some(number)
        })?;
        let slot = &mut self.slots[usize::from(number)];
        Some((Token { port: self.port, serial: slot.begin(tag) }, slot))
    }

    /// Takes a free slot for a message that an inline worker has taken at its submission.
    #[inline(always)]
    pub fn claim_sent(&mut self, tag: u64, peer: Id, len: u64) -> Token {
        let number = self.first_free;
        let (token, slot) = self.claim(tag);
        (slot.value, slot.peer, slot.duration_ns, slot.path) = (len, peer, 0, None);
        self.push_ready(number);
        token
    }

    #[inline(always)]
    fn release(&mut self, number: u16) {
        let slot = &mut self.slots[usize::from(number)];
        (slot.stage, slot.next) = (Stage::Free, self.first_free);
        if usize::from(number) >= self.depth {
            return self.release_extra(number);
        }
        (self.first_free, self.free) = (number, self.free + 1);
    }

    #[cold]
    fn release_extra(&mut self, number: u16) {
        self.free_extras.push(number);
    }

    #[inline(always)]
    pub fn is_own(&self, token: Token) -> bool {
        token.port == self.port
    }

    /// Collects a token's completion, if it is ready.
    #[inline(always)]
    pub fn try_collect(&mut self, token: Token) -> Option<Completion> {
        if self.stage(token) == Stage::Ready { Some(self.collect(token.slot())) } else { None }
    }

    #[inline(always)]
    pub fn token(&self, slot: u16) -> Token {
        Token { port: self.port, serial: self.slots[usize::from(slot)].serial }
    }

    /// The stage of a token's operation, which is `Free` if the token is stale.
    #[inline(always)]
    pub fn stage(&self, token: Token) -> Stage {
        let slot = self.slots.get(usize::from(token.slot()));
        slot.filter(|slot| slot.serial == token.serial).map_or(Stage::Free, |slot| slot.stage)
    }

    /// Makes a slot stand for this many writes.
    pub fn make_group(&mut self, number: u16, members: usize) {
        let slot = self.at(number);
        (slot.value, slot.peer, slot.path, slot.members) = (0, Id::NONE, None, members as u16);
        (slot.duration_ns, slot.next) = (0, NONE);
        if members == 0 {
            self.push_ready(number);
        }
    }

    /// Records the success of a receive on the fast path.
    #[inline(always)]
    pub fn end_plainly(&mut self, number: u16, peer: Id, len: u64) {
        let slot = self.at(number);
        (slot.value, slot.peer, slot.duration_ns, slot.path) = (len, peer, 0, None);
        if slot.holds_more {
            slot.let_go();
        }
        self.push_ready(number);
    }

    /// Takes a free slot for one of a group's writes.
    pub fn claim_member(&mut self, group: u16) -> u16 {
        let number = self.claim(0).0.slot();
        let next = std::mem::replace(&mut self.at(group).next, number);
        let member = self.at(number);
        (member.group, member.previous, member.next) = (group, group, next);
        if next != NONE {
            self.at(next).previous = number;
        }
        number
    }

    /// A group's writes that have not ended.
    pub fn members(&self, group: u16) -> impl Iterator<Item = (u16, &Slot)> {
        let after = |slot: &Slot| Some((slot.next, self.slots.get(usize::from(slot.next))?));
        std::iter::successors(after(&self.slots[usize::from(group)]), move |(_, slot)| after(slot))
    }

    /// Records a completion.
    #[inline(always)]
    pub fn end(&mut self, done: Done) {
        let slot = self.at(done.slot);
        (slot.value, slot.peer, slot.path) = (done.value, done.peer, done.path);
        slot.duration_ns = done.duration_ns;
        if let Err(fault) = done.result {
            (slot.fault, slot.holds_more) = (Some(fault), true);
        }
        if slot.holds_more {
            slot.let_go();
            if slot.group != NONE {
                return self.end_member(done.slot);
            }
        }
        self.push_ready(done.slot);
    }

    /// Ends an operation that no worker will.
    #[cold]
    pub fn end_here(&mut self, slot: u16, result: Result<(), Fault>) {
        self.at(slot).extras.latch.iter().for_each(|latch| latch.release(result));
        let peer = self.at(slot).peer;
        self.end(Done { result, value: 0, peer, duration_ns: 0, slot, path: None });
    }

    #[inline(always)]
    fn push_ready(&mut self, number: u16) {
        let last = std::mem::replace(&mut self.last, number);
        let slot = self.at(number);
        (slot.stage, slot.previous, slot.next) = (Stage::Ready, last, NONE);
        match last {
            NONE => self.first = number,
            last => self.at(last).next = number,
        }
    }

    #[cold]
    fn end_member(&mut self, number: u16) {
        let member = self.at(number);
        let Slot { value, peer, duration_ns, path, fault, group, previous, next, .. } = *member;
        (member.fault, member.group) = (None, NONE);
        self.release(number);
        self.at(previous).next = next;
        if next != NONE {
            self.at(next).previous = previous;
        }
        let whole = self.at(group);
        // A leak outranks any other fault, as it alone forbids reusing the memory.
        if fault.is_some() && whole.fault.is_none() || fault == Some(Fault::Leaked) {
            (whole.fault, whole.peer, whole.value, whole.path) = (fault, peer, 0, path);
        } else if whole.fault.is_none() && value > 0 {
            whole.path = path.filter(|_| whole.value == 0 || whole.path == path);
            whole.value += value;
        }
        whole.duration_ns = whole.duration_ns.max(duration_ns);
        whole.members -= 1;
        if whole.members == 0 {
            self.push_ready(group);
        }
    }

    #[inline(always)]
    pub fn first_ready(&self) -> Option<u16> {
        (self.first != NONE).then_some(self.first)
    }

    /// It changes whenever an operation ends, as long as none is collected.
    pub fn last_ready(&self) -> u16 {
        self.last
    }

    /// Takes the completion of a ready slot, and frees the slot.
    #[inline(always)]
    pub fn collect(&mut self, number: u16) -> Completion {
        let token = self.token(number);
        let slot = self.at(number);
        let Slot { value, peer, duration_ns, path, tag, previous, next, .. } = *slot;
        let mut result = Ok(());
        let mut buf = slot.buf.take();
        if let Some(fault) = slot.fault {
            (result, slot.fault) = (Err(fault), None);
        } else if slot.is_receive
            && let Some(buf) = &mut buf
        {
            buf.set_received_len(value as usize);
        }
        self.release(number);
        match previous {
            NONE => self.first = next,
            previous => self.at(previous).next = next,
        }
        match next {
            NONE => self.last = previous,
            next => self.at(next).previous = previous,
        }
        let peer = (peer != Id::NONE).then_some(PeerId(peer));
        let duration = Duration::from_nanos(duration_ns);
        Completion { token, result, value, path, peer, duration, tag, buf }
    }
}

/// Collects the ready slots, oldest first.
pub(super) struct Ready<'a>(pub &'a mut Slots);

impl Iterator for Ready<'_> {
    type Item = Completion;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion> {
        let first = self.0.first_ready()?;
        Some(self.0.collect(first))
    }
}
