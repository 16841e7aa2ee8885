//! A session: all that concerns one peer as a whole. The peer's home driver owns it.
//!
//! Everything but the bytes of transfers crosses in one ordered [stream] of frames, on the message
//! lane of the carrier. Transfers are cut into stripes and spread over the [rails].

#![allow(unsafe_code)]

mod arrivals;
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
pub(super) use stream::KEPT_SLOT_BYTES;
use stream::Stream;

use super::context::Context;
use super::counters::fault_index;
use super::hub::Notice;
use super::ops::{OpId, Queue, State};
use super::party::{Party, Terms};
use super::request::Work;
use crate::config::{Settings, Transport};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::transport::{Lane, Link};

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

    /// Why the peer was lost, once the session has ended.
    pub fn loss(&self) -> Option<Fault> {
        self.refusal.filter(|_| self.has_ended())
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
            let retired = self.party.counters.revocations.get();
            work += self.advance_revocations(cx);
            cx.ops.owes_wake |= self.party.counters.revocations.get() != retired;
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
            (&Work::PutBack { from, is_whole }, _) => self.put_back(cx, id, from, is_whole),
            (_, Some(fault)) => self.fail(cx, id, fault),
            (Work::Send(_), _) => self.sending.queue.push(&mut cx.ops, id),
            _ => self.notes.queue.push(&mut cx.ops, id),
        }
    }

    /// Ends an operation of this session early, as soon as its memory is quiet.
    pub fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        let op = &cx.ops[id];
        match (op.state, op.request.work) {
            (_, Work::PutBack { .. }) => return self.drop_returned(cx, fault),
            (State::Receive, _) => self.receiving.posted.remove(&mut cx.ops, id),
            (State::Send, _) => self.withdraw_message(cx, id),
            (State::Note, _) => self.notes.queue.remove(&mut cx.ops, id),
            (_, Work::Transfer(_)) => return self.abort_transfer(cx, id, fault),
            (_, Work::Atomic(_)) => self.notes.forget(id),
            // A receive that has met its message goes on, so that no message is lost.
            _ => return self.receiving.may_get_back |= fault == Fault::Cancelled,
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
        let mut next = cx.gates.all.first();
        while let Some(id) = next {
            next = cx.ops.next(id);
            let request = &cx.ops[id].request;
            if request.peer == self.peer && !matches!(request.work, Work::Receive(_)) {
                cx.gates.remove(&mut cx.ops, id);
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

    /// Whether an operation that has started waits only for the peer's next frame.
    pub fn awaits_peer(&self) -> bool {
        self.notes.await_answers() || self.receiving.is_landing()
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
        self.end == Some(End::Quiet)
            && !self.receiving.has_backlog()
            && !self.receiving.may_get_back
            && self.rails.are_idle()
    }
}

/// A session goes only once its links are quiet. The control thread has usually closed the ledger by
/// then, but an engine that stops drops the notices that were on their way.
impl Drop for Session {
    fn drop(&mut self) {
        self.party.ledger.close();
        self.party.hub.upgrade().into_iter().for_each(|hub| hub.tell_application());
    }
}
