//! A session: all that concerns one peer as a whole. The peer's home driver owns it.
//!
//! Everything but the bytes of transfers crosses in one ordered [stream] of frames, on the message
//! lane of the carrier. Transfers are cut into stripes and spread over the [rails].

#![allow(unsafe_code)]

mod express;
mod inbox;
mod notes;
mod paths;
pub(super) mod rails;
mod receiving;
mod revocation;
mod sending;
mod stream;
pub(super) mod transfers;

use std::sync::Arc;

use notes::Notes;
use rails::Rails;
use receiving::Receiving;
use revocation::Revocations;
use sending::Sending;
use stream::Stream;

use super::context::Context;
use super::counters::fault_index;
use super::hub::Notice;
use super::ops::{OpId, Queue, State};
use super::party::{Party, Terms};
use super::rail::Broken;
use super::request::{Glanced, Work};
use crate::config::{Settings, Transport};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::memory::span::Span;
use crate::sys::copy::{LINE_BYTES, prefetch};
use crate::transport::{Lane, Link};
use crate::wire::frame::{Frame, WORD_BYTES};

/// The most slots of the message lane that one pass takes.
const SLOTS_PER_PASS: usize = 32;

pub(super) struct Session {
    peer: Id,
    shares_memory: bool,
    /// Whether a glance has taken all of the arrived slot.
    owes_release: bool,
    stream: Stream,
    sending: Sending,
    receiving: Receiving,
    notes: Notes,
    /// Transfers that have something to issue. They take turns.
    ready: Queue,
    /// When a stripe last ended.
    moved_at: u64,
    rails: Rails,
    revocations: Revocations,
    /// Why new operations fail at once: the peer is lost, or has had no link for a while.
    refusal: Option<Fault>,
    end: Option<End>,
    party: Arc<Party>,
}

/// How much of a slot has been taken.
enum Taken {
    Whole,
    /// It stays in its link until the next pass.
    Part,
}

/// How far the end of a lost peer's session has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// Its rails are being shut.
    Shutting,
    /// Only messages are left, for receives to take.
    Quiet,
}

impl Session {
    pub fn new(party: Arc<Party>, settings: &Settings) -> Self {
        let is_verbs = party.transport == Transport::Verbs;
        Self {
            peer: party.id,
            shares_memory: matches!(party.transport, Transport::Shm | Transport::Local),
            owes_release: false,
            stream: Stream::new(is_verbs.then_some(party.terms.message_slots as usize)),
            sending: Sending::new(party.terms.inbox_bytes),
            receiving: Receiving::new(Terms::of(settings).inbox_bytes),
            notes: Notes::new(),
            ready: Queue::new(State::Ready),
            moved_at: 0,
            rails: Rails::new(),
            revocations: Revocations::new(settings.max_grants, is_verbs),
            refusal: None,
            end: None,
            party,
        }
    }

    #[inline(always)]
    pub fn peer(&self) -> Id {
        self.peer
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// Whether a slot shows in its link with no poll.
    #[inline(always)]
    pub fn shares_memory(&self) -> bool {
        self.shares_memory
    }

    /// One pass, with the carrier's link if there is one.
    #[inline]
    pub fn step(&mut self, cx: &mut Context, mut link: Option<&mut dyn Link>) -> usize {
        let mut work = 0;
        self.receiving.batch = 0;
        if std::mem::take(&mut self.owes_release)
            && let Some(link) = &mut link
        {
            link.release(Lane::Message);
        }
        if self.receiving.has_backlog() {
            work += self.drain_inbox(cx);
        }
        if let Some(link) = &mut link
            && !self.has_had_enough(cx)
            && let Some(slot) = link.arrived(Lane::Message)
        {
            work += self.take_slots(cx, *link, slot);
        }
        work += self.take_reports(cx);
        if self.revocations.have_work(&self.party) {
            work += self.advance_revocations(cx);
        }
        if !self.ready.is_empty() || self.rails.have_dead() {
            work += self.issue(cx);
        }
        self.rails.ring();
        match link {
            Some(link) => work + self.write_frames(cx, link),
            None if self.end.is_some() => work + self.wind_down(cx),
            None => work,
        }
    }

    /// Takes the slots of the message lane, from one that has arrived.
    #[inline(never)]
    pub fn take_slots(&mut self, cx: &mut Context, link: &mut dyn Link, first: Span) -> usize {
        let (mut slot, mut taken) = (first, 0);
        loop {
            taken += 1;
            match self.take_slot(cx, slot) {
                Ok(Taken::Whole) => {}
                Ok(Taken::Part) => break,
                Err(Broken) => self.break_off(cx),
            }
            link.release(Lane::Message);
            // Looking at the next slot costs a cache miss. A caller with no other receive posted is
            // waiting for this message, and should not wait for that.
            let wants_more = self.has_receives(cx) || self.receiving.is_in_mid_message();
            let goes_on = wants_more && taken < SLOTS_PER_PASS;
            let Some(next) = goes_on.then(|| link.arrived(Lane::Message)).flatten() else { break };
            slot = next;
        }
        self.launch_landing(cx);
        taken
    }

    /// Waits a moment for a slot, in place of a pass that has nothing else to do.
    #[inline(always)]
    pub fn glance(&mut self, cx: &mut Context, link: &mut dyn Link) -> Glanced {
        if self.receiving.owes_credit() || self.revocations.have_work(&self.party) {
            return Glanced::Nothing;
        }
        self.stream.end_burst();
        if std::mem::take(&mut self.owes_release) {
            link.release(Lane::Message);
            // The link keeps a failure, and then has no message to await.
            link.flush().ok();
        }
        let is_next = self.stream.read_bytes == 0 && self.is_express_next(cx);
        let Some(slot) = link.await_message() else { return Glanced::Nothing };
        if is_next && let Some(entry) = self.land_alone(cx, slot) {
            // Giving the slot back can wait until the message has been answered.
            self.owes_release = true;
            self.stream.count_taken();
            return Glanced::Message {
                slot: entry.serial as u16,
                len: entry.len as u32,
                peer: self.peer,
            };
        }
        self.receiving.batch = 0;
        self.take_slots(cx, link, slot);
        Glanced::Slots
    }

    #[inline(always)]
    fn take_slot(&mut self, cx: &mut Context, mut slot: Span) -> Result<Taken, Broken> {
        if self.end.is_some() {
            return Ok(Taken::Whole);
        }
        if !self.stream.is_resumed() {
            return match next_frame(&mut slot)? {
                (Frame::Resume(taken), _) => self.stream.resume(taken).map(|()| Taken::Whole),
                _ => Err(Broken),
            };
        }
        if self.stream.read_bytes > slot.len {
            return Err(Broken);
        }
        (LINE_BYTES..slot.len).step_by(LINE_BYTES).for_each(|at| prefetch(slot.skip(at).ptr));
        let mut unread = slot.skip(self.stream.read_bytes);
        while unread.len > 0 {
            let rest = self.land_express(cx, unread);
            if rest.len == 0 {
                break;
            }
            if self.has_had_enough(cx) {
                self.stream.read_bytes = slot.len - rest.len;
                return Ok(Taken::Part);
            }
            unread = self.take_frame(cx, rest)?;
        }
        self.stream.count_taken();
        Ok(Taken::Whole)
    }

    /// Takes a frame of any kind, and returns what follows it.
    #[inline(never)]
    fn take_frame(&mut self, cx: &mut Context, mut frames: Span) -> Result<Span, Broken> {
        match next_frame(&mut frames)? {
            (
                frame @ (Frame::Whole(_) | Frame::Begin(_) | Frame::Chunk(_) | Frame::Abandon),
                payload,
            ) => self.take_message_frame(cx, frame, payload)?,
            (frame, _) => self.take_other_frame(cx, frame)?,
        }
        Ok(frames)
    }

    #[inline(never)]
    fn take_other_frame(&mut self, cx: &mut Context, frame: Frame) -> Result<(), Broken> {
        match frame {
            Frame::Credit(bytes) => self.sending.add_credit(bytes),
            Frame::Signal(number, grant) => self.take_signal(cx, number, grant),
            Frame::Atomic(update) => self.take_update(update),
            Frame::Answer(answer) => self.take_answer(cx, answer),
            Frame::Revoke(grant) => {
                self.party.revoked.raise(grant.index(), grant.0).then_some(()).ok_or(Broken)
            }
            Frame::Mark(number) => self.revocations.take_mark(number),
            Frame::Confirm(number) => self.revocations.take_confirmation(number),
            Frame::Open(rail) => {
                self.rails.open(rail);
                Ok(())
            }
            _ => Err(Broken),
        }
    }

    #[inline]
    fn write_frames(&mut self, cx: &mut Context, link: &mut dyn Link) -> usize {
        let mut work = 0;
        if self.stream.is_behind() {
            work += self.stream.catch_up(link);
        }
        if self.receiving.owes_credit() {
            work += self.return_credit(link);
        }
        if self.revocations.have_frames() || self.rails.have_unannounced() {
            work += self.write_revocations(link);
        }
        if self.notes.have_frames() {
            work += self.write_notes(cx, link);
        }
        if self.sending.has_frames() {
            work += self.write_messages(cx, link);
        }
        work + self.stream.end_pass(link)
    }

    /// Starts an operation whose gate is open, and that is no receive.
    pub fn start(&mut self, cx: &mut Context, id: OpId) {
        let op = &mut cx.ops[id];
        op.stamp = cx.now;
        match (&op.request.work, self.refusal) {
            (Work::Transfer(_), _) => self.start_transfer(cx, id),
            (_, Some(fault)) => self.fail(cx, id, fault),
            (Work::Send(_), _) => self.sending.queue.push(&mut cx.ops, id),
            _ => self.notes.queue.push(&mut cx.ops, id),
        }
    }

    /// Ends an operation of this session early, as soon as its memory is quiet.
    pub fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        let op = &cx.ops[id];
        match (op.state, op.request.work) {
            (State::Receive, _) => self.receiving.posted.remove(&mut cx.ops, id),
            (State::Send, _) => self.withdraw_message(cx, id),
            (State::Note, _) => self.notes.queue.remove(&mut cx.ops, id),
            (_, Work::Transfer(_)) => return self.abort_transfer(cx, id, fault),
            (_, Work::Atomic(_)) => self.notes.forget(id),
            // A receive that has met its message goes on, so that no message is lost.
            _ => return,
        }
        self.fail(cx, id, fault);
    }

    /// Applies the default deadline to a started operation. Returns 1 if that ended it.
    pub fn check_progress(&mut self, cx: &mut Context, id: OpId) -> usize {
        let op = &cx.ops[id];
        // An operation that only waits its turn is as alive as those ahead of it.
        let since = op.stamp.max(match op.state {
            State::Send | State::Note => self.sending.sent_at,
            State::Ready if op.progress.waits_its_turn() => self.moved_at,
            _ => 0,
        });
        if cx.now < since + cx.patience.deadline_ns {
            return 0;
        }
        let fault = self.rails.trouble().unwrap_or(Fault::TimedOut);
        match op.request.work {
            Work::Receive(_) => self.give_up_landing(cx, fault),
            Work::Transfer(_) if matches!(op.state, State::Busy | State::Ready) => {
                self.abort_transfer(cx, id, fault);
                self.hurry_transfer(cx, id);
            }
            _ => self.abort(cx, id, fault),
        }
        1
    }

    fn fail(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        cx.ops[id].fault = Some(fault);
        self.complete(cx, id);
    }

    /// Counts and ends an operation that is in no queue and has no stripes.
    fn complete(&mut self, cx: &mut Context, id: OpId) {
        let (op, counters) = (&cx.ops[id], &self.party.counters);
        if let Some(fault) = op.fault {
            counters.faults[fault_index(fault)].add(1);
        }
        if matches!(op.request.work, Work::Transfer(_)) {
            self.account_for_transfer(cx, id);
        }
        cx.end(id);
    }

    /// Aborts those of this peer's started operations that `chosen` picks.
    fn abort_where(
        &mut self,
        cx: &mut Context,
        fault: Fault,
        chosen: impl Fn(&super::ops::Op) -> bool,
    ) {
        let mut at = None;
        while let Some(id) = cx.ops.live_after(at) {
            at = Some(id);
            let op = &cx.ops[id];
            if op.request.peer == self.peer && op.has_started() && chosen(op) {
                self.abort(cx, id, fault);
            }
        }
    }

    #[cold]
    fn break_off(&mut self, cx: &mut Context) {
        cx.notify(Notice::PeerFailed { peer: self.peer, cause: Fault::Protocol });
        self.lose(cx, Fault::Protocol);
    }

    /// The peer is lost. Its operations fail, but for receives of messages that have arrived.
    #[cold]
    pub fn lose(&mut self, cx: &mut Context, cause: Fault) {
        if self.end.is_some() {
            return;
        }
        (self.end, self.refusal) = (Some(End::Shutting), Some(cause));
        self.rails.shut_all(cause);
        self.abort_where(cx, cause, |_| true);
        let mut next = cx.gated.first();
        while let Some(id) = next {
            next = cx.ops.next(id);
            let request = &cx.ops[id].request;
            if request.peer == self.peer && !matches!(request.work, Work::Receive(_)) {
                cx.ungate(id);
                cx.fail(id, cause);
            }
        }
        self.close_inbox(cx);
    }

    #[cold]
    fn wind_down(&mut self, cx: &mut Context) -> usize {
        if self.end != Some(End::Shutting) || self.rails.any_alive() {
            return 0;
        }
        self.end = Some(End::Quiet);
        cx.notify(Notice::PeerQuiet { peer: self.peer });
        1
    }

    /// Looks at the session's timers. Returns 0 unless that has left something for the next pass.
    pub fn tick(&mut self, cx: &mut Context) -> usize {
        let mut work = self.detach_overdue(cx) + self.shut_out_overdue(cx);
        self.release_stalled_stage(cx);
        if self.refusal.is_none()
            && let Some(cause) = self.rails.outage(cx)
        {
            self.refusal = Some(cause);
            self.abort_where(cx, cause, |_| true);
            work += 1;
        }
        work
    }

    /// Once the engine has stopped.
    pub fn end_grants(&self, has_leaked: bool) {
        if has_leaked {
            self.party.ledger.leak();
        }
        self.party.ledger.close();
    }

    pub fn is_at_rest(&self) -> bool {
        let has_no_timer = self.refusal.is_some() || !self.rails.are_all_down();
        self.ready.is_empty()
            && !self.sending.has_frames()
            && !self.notes.have_frames()
            && self.rails.are_idle()
            && self.revocations.are_settled()
            && has_no_timer
            && !self.is_gone()
            && self.end != Some(End::Shutting)
    }

    /// Whether a glance can stand in for a pass, if the session is at rest.
    pub fn can_glance(&self) -> bool {
        self.end.is_none()
            && self.stream.is_resumed()
            && !self.stream.is_behind()
            && !self.receiving.has_backlog()
    }

    pub fn is_flushed(&self) -> bool {
        self.end.is_some() || (self.stream.is_flushed() && !self.notes.owe_answers())
    }

    pub fn is_gone(&self) -> bool {
        self.end == Some(End::Quiet) && !self.receiving.has_backlog() && self.rails.are_idle()
    }
}

/// Takes the next frame and its payload off the front of a slot that the peer may be writing.
#[inline(always)]
fn next_frame(slot: &mut Span) -> Result<(Frame, Span), Broken> {
    let frame = Frame::decode(|| {
        let word = (slot.len >= WORD_BYTES).then_some(slot.ptr.cast::<u64>())?;
        *slot = slot.skip(WORD_BYTES);
        // SAFETY: The slot is readable and aligned, and advances by whole words. Volatile, so that
        // the word is read once.
        Some(unsafe { word.read_volatile() })
    });
    let frame = frame.ok_or(Broken)?;
    let padded = frame.payload_bytes().next_multiple_of(WORD_BYTES);
    if padded > slot.len {
        return Err(Broken);
    }
    let payload = slot.first(frame.payload_bytes());
    *slot = slot.skip(padded);
    Ok((frame, payload))
}
