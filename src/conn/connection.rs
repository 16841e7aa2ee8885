//! The parts of a connection, called in order, and its end.

use std::sync::Arc;

use super::complete::{complete, fail};
use super::nearest::Nearest;
use super::rails::{Event, RailEnd, Rails};
use super::receiver::Receiver;
use super::revocations::Revocations;
use super::sender::Sender;
use super::stream::{Stream, next_frame};
use super::transfers::Transfers;
use super::updates::Updates;
use crate::config::Settings;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::memory::span::Span;
use crate::op::{Context, Op, OpId, State, Work};
use crate::shared::{Notice, PeerState, Terms};
use crate::sys::copy::{LINE_BYTES, prefetch};
use crate::transport::{Lane, Link};
use crate::wire::Broken;
use crate::wire::frame::Frame;

/// The most slots of the message lane that one pass takes.
pub(crate) const SLOTS_PER_PASS: usize = 32;

pub(crate) struct Connection {
    id: Id,
    stream: Stream,
    sender: Sender,
    receiver: Receiver,
    updates: Updates,
    transfers: Transfers,
    rails: Rails,
    revocations: Revocations,
    life: Life,
    peer: Arc<PeerState>,
}

/// With a fault, new operations fail at once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Up,
    /// It has had no link for a while, and is up again with the next.
    Linkless(Fault),
    /// The peer is lost, and its rails are being shut.
    Shutting(Fault),
    /// Only messages are left, for receives to take.
    Quiet(Fault),
}

impl Connection {
    pub fn new(peer: Arc<PeerState>, settings: &Settings) -> Self {
        Self {
            id: peer.id,
            stream: Stream::new(peer.caps.is_replaceable.then_some(peer.terms.message_slots as _)),
            sender: Sender::new(Arc::clone(&peer)),
            receiver: Receiver::new(Arc::clone(&peer), Terms::of(settings).inbox_bytes),
            updates: Updates::new(Arc::clone(&peer)),
            transfers: Transfers::new(Arc::clone(&peer)),
            rails: Rails::new(Arc::clone(&peer)),
            revocations: Revocations::new(Arc::clone(&peer), settings.max_grants),
            life: Life::Up,
            peer,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> Id {
        self.id
    }

    #[inline(always)]
    pub fn peer(&self) -> &PeerState {
        &self.peer
    }

    /// Why the peer was lost, if it was.
    #[inline(always)]
    pub fn loss(&self) -> Option<Fault> {
        match self.life {
            Life::Shutting(cause) | Life::Quiet(cause) => Some(cause),
            Life::Up | Life::Linkless(_) => None,
        }
    }

    /// The first half of a pass: the slots that have arrived on the primary's message lane.
    #[inline]
    pub fn read(&mut self, cx: &mut Context, link: Option<&mut dyn Link>) -> usize {
        let mut work = self.receiver.begin_pass(cx);
        if let Some(link) = link
            && !self.receiver.has_had_enough(cx)
            && let Some(slot) = link.arrived(Lane::Message)
        {
            work += self.take_slots(cx, link, slot);
        }
        work
    }

    /// The second half: reports, stripes, and frames for the primary's link.
    #[inline]
    pub fn step(&mut self, cx: &mut Context, link: Option<&mut dyn Link>) -> usize {
        let mut work = 0;
        while let Some(event) = self.rails.next_event(cx) {
            self.take_event(cx, event);
            work += 1;
        }
        if self.revocations.have_work() {
            work += self.revocations.advance(cx, &mut self.rails);
        }
        if self.transfers.have_work() || self.rails.have_dead() {
            work += self.advance_transfers(cx);
        }
        self.rails.wake_workers();
        match (link, self.life) {
            (Some(link), _) => work + self.write_frames(cx, link),
            (None, Life::Shutting(cause)) if !self.rails.any_alive() => {
                self.life = Life::Quiet(cause);
                cx.notify(Notice::PeerQuiet { peer: self.id });
                work + 1
            }
            (None, _) => work,
        }
    }

    #[inline(never)]
    fn take_slots(&mut self, cx: &mut Context, link: &mut dyn Link, mut slot: Span) -> usize {
        let mut taken = 1;
        while self.take_slot(cx, slot).unwrap_or_else(|Broken| self.break_off(cx)) {
            link.release(Lane::Message);
            // Looking at the next slot costs a cache miss. A caller with no other receive posted is
            // waiting for this message, and should not wait for that.
            let goes_on = self.receiver.wants_more(cx) && taken < SLOTS_PER_PASS;
            let Some(next) = goes_on.then(|| link.arrived(Lane::Message)).flatten() else { break };
            (slot, taken) = (next, taken + 1);
        }
        self.receiver.launch(cx);
        taken
    }

    /// Says whether it took all of the slot. If not, that stays in its link until the next pass.
    #[inline(always)]
    fn take_slot(&mut self, cx: &mut Context, slot: Span) -> Result<bool, Broken> {
        if self.loss().is_some() {
            return Ok(true);
        }
        if !self.stream.is_resumed() {
            return self.stream.resume(slot).map(|()| true);
        }
        (LINE_BYTES..slot.len).step_by(LINE_BYTES).for_each(|at| prefetch(slot.skip(at).ptr));
        let mut unread = self.stream.unread(slot)?;
        while unread.len > 0 && !self.receiver.has_had_enough(cx) {
            match next_frame(&mut unread)? {
                (
                    frame @ (Frame::Whole(_) | Frame::Begin(_) | Frame::Chunk(_) | Frame::Abandon),
                    payload,
                ) => self.receiver.take_frame(cx, frame, payload)?,
                (frame, _) => self.take_other_frame(cx, frame)?,
            }
        }
        Ok(self.stream.leave_unread(slot, unread.len))
    }

    #[inline(never)]
    fn take_other_frame(&mut self, cx: &mut Context, frame: Frame) -> Result<(), Broken> {
        match frame {
            Frame::Credit(bytes) => self.sender.add_credit(bytes),
            Frame::Signal(number, grant) => self.updates.take_signal(cx, number, grant),
            Frame::Atomic(update) => self.updates.take_update(update),
            Frame::Answer(answer) => self.updates.take_answer(cx, answer),
            Frame::Open(rail) => self.rails.open(rail),
            other => self.revocations.take_frame(other),
        }
    }

    #[inline(never)]
    fn take_event(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::Ended(stripe, result) => self.transfers.end_stripe(cx, stripe, result),
            Event::Fenced(place) => self.revocations.note_fenced(place),
            Event::Quiesced(place) => self.revocations.note_quiesced(place),
            Event::Dead { place, cause, has_leaked } => {
                if has_leaked {
                    self.peer.ledger.leak();
                }
                self.revocations.note_quiesced(place);
                let (peer, rail) = (self.id, self.rails.at(place).id());
                match self.loss() {
                    Some(_) => {}
                    None if self.peer.caps.is_replaceable => {
                        cx.notify(Notice::RailDown { peer, rail, cause });
                    }
                    None => cx.notify(Notice::PeerFailed { peer, cause }),
                }
                self.transfers.note_death(cx, self.rails.at(place), cause, has_leaked);
            }
            Event::Nothing => {}
        }
    }

    fn advance_transfers(&mut self, cx: &mut Context) -> usize {
        let mut work = 0;
        for place in self.rails.dead() {
            let is_drained = self.rails.is_drained(place) || self.loss().is_some();
            work += self.transfers.fail_over(cx, &mut self.rails, place, is_drained);
            if is_drained && self.rails.remove_if_empty(cx, place) {
                self.revocations.note_fenced(place);
                work += 1;
            }
        }
        work += self.transfers.issue(cx, &mut self.rails);
        while let Some(id) = self.transfers.next_arrived(cx) {
            match cx.ops[id].transfer().signal {
                Some(_) => self.updates.push(cx, id),
                None => self.sender.push(cx, id),
            }
            work += 1;
        }
        work
    }

    #[inline]
    fn write_frames(&mut self, cx: &mut Context, link: &mut dyn Link) -> usize {
        let Self { stream, sender, receiver, updates, revocations, rails, peer, .. } = self;
        let mut work = 0;
        if stream.is_behind() {
            work += stream.catch_up(link);
        }
        if receiver.owes_credit() {
            work += receiver.return_credit(stream, link);
        }
        if revocations.have_frames() || rails.have_unannounced() {
            work += revocations.write(stream, link, rails);
        }
        if updates.have_frames() {
            work +=
                updates.write(cx, stream, link, |cx, signal| match cx.ops[signal].request.work {
                    Work::Transfer(transfer) if transfer.trailer.is_some() => {
                        sender.push(cx, signal)
                    }
                    _ => complete(cx, peer, signal),
                });
        }
        if sender.has_frames() {
            work += sender.write(cx, stream, link);
        }
        work + stream.flush(link)
    }

    /// Starts an operation whose gate is open.
    #[inline]
    pub fn start(&mut self, cx: &mut Context, id: OpId) {
        let refusal = match self.life {
            Life::Up => None,
            Life::Linkless(cause) | Life::Shutting(cause) | Life::Quiet(cause) => Some(cause),
        };
        let op = &mut cx.ops[id];
        op.stamp = cx.now;
        match (&op.request.work, refusal) {
            (Work::Receive(_), _) => self.receiver.post(cx, id),
            (&Work::PutBack { from, is_whole }, _) => {
                self.receiver.put_back(cx, id, from, is_whole)
            }
            (Work::Transfer(_), _) => self.transfers.start(cx, id, refusal),
            (_, Some(fault)) => fail(cx, &self.peer, id, fault),
            (Work::Send(_), _) => self.sender.push(cx, id),
            _ => self.updates.push(cx, id),
        }
    }

    /// Ends an operation early, as soon as its memory is quiet.
    pub fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        match (cx.ops[id].state, cx.ops[id].request.work) {
            (_, Work::Receive(_) | Work::PutBack { .. }) => self.receiver.abort(cx, id, fault),
            (State::Send, _) => self.sender.abort(cx, id, fault),
            (State::Update, _) | (_, Work::Atomic(_)) => self.updates.abort(cx, id, fault),
            _ => self.transfers.abort(cx, id, fault),
        }
    }

    /// Applies the default deadline to a started operation, and says whether that ended it.
    pub fn check_progress(&mut self, cx: &mut Context, id: OpId) -> bool {
        let op = &cx.ops[id];
        // An operation that only waits its turn is as alive as those ahead of it.
        let since = op.stamp.max(match op.state {
            State::Send | State::Update => self.sender.sent_at().max(self.updates.sent_at()),
            State::Ready if op.progress.waits_its_turn() => self.rails.moved_at(),
            _ => 0,
        });
        if cx.now < since + cx.timeouts.deadline_ns {
            return false;
        }
        let fault = self.rails.trouble().unwrap_or(Fault::TimedOut);
        match op.request.work {
            Work::Receive(_) => self.receiver.give_up(cx, fault),
            _ => self.abort(cx, id, fault),
        }
        // The peer has had its time already.
        cx.ops[id].progress.detach_at = cx.now;
        true
    }

    /// Aborts those of this peer's started operations that `chosen` picks.
    fn abort_where(&mut self, cx: &mut Context, fault: Fault, chosen: impl Fn(&Op) -> bool) {
        let mut at = None;
        while let Some(id) = cx.ops.live_after(at) {
            at = Some(id);
            let op = &cx.ops[id];
            if op.request.peer == self.id && op.has_started() && chosen(op) {
                self.abort(cx, id, fault);
            }
        }
    }

    /// The peer is going, so what has yet to be issued cannot succeed. A read that we copy ourselves
    /// would otherwise fill every one of the link's last passes.
    pub fn abort_unissued(&mut self, cx: &mut Context, cause: Fault) {
        self.abort_where(cx, cause, |op| {
            matches!(op.request.work, Work::Transfer(_)) && op.progress.unissued_bytes > 0
        });
    }

    /// Fails the transfers that wait to import the region behind a grant that is dead.
    pub fn refuse_import(&mut self, cx: &mut Context, grant: Id) {
        self.abort_where(cx, Fault::Revoked, |op| {
            let Work::Transfer(transfer) = op.request.work else { return false };
            (op.progress.method.is_none() || op.progress.awaits_mapping)
                && transfer.route.remote.grant == grant
        });
        self.transfers.ask_again(cx);
    }

    /// Without one, every rail is as near as any other.
    pub fn nearest(&mut self) -> &mut Option<Box<Nearest>> {
        &mut self.transfers.nearest
    }

    pub fn add_rail(&mut self, cx: &mut Context, end: Box<RailEnd>, is_primary: bool) {
        if !self.rails.add(cx, end, is_primary) {
            // More rails than the limit: there is no way to account for this one's bytes.
            cx.notify(Notice::PeerFailed { peer: self.id, cause: Fault::LinkDown });
            return self.lose(cx, Fault::LinkDown);
        }
        if is_primary {
            self.stream.change_link();
        }
        match self.loss() {
            Some(cause) => _ = self.rails.shut(u64::MAX, cause),
            None => self.life = Life::Up,
        }
    }

    /// With `is_drained`, the peer's end of the rail is quiet.
    pub fn shut_rail(&mut self, id: u32, cause: Fault, is_drained: bool) {
        self.rails.shut_one(id, cause, is_drained);
    }

    #[cold]
    fn break_off(&mut self, cx: &mut Context) -> bool {
        cx.notify(Notice::PeerFailed { peer: self.id, cause: Fault::Protocol });
        self.lose(cx, Fault::Protocol);
        true
    }

    /// The peer is lost. Its operations fail, but for receives of messages that have arrived.
    #[cold]
    pub fn lose(&mut self, cx: &mut Context, cause: Fault) {
        if self.loss().is_none() {
            self.life = Life::Shutting(cause);
            self.rails.shut(u64::MAX, cause);
            self.abort_where(cx, cause, |_| true);
            self.sender.close();
            self.receiver.close(cx, cause);
        }
    }

    /// Looks at the timers. Returns 0 unless that has left something for the next pass.
    pub fn tick(&mut self, cx: &mut Context) -> usize {
        let mut work = self.rails.detach_overdue(cx);
        work += self.revocations.shut_out_overdue(cx, &mut self.rails);
        self.sender.release_stalled_stage(cx);
        if self.life == Life::Up
            && let Some(cause) = self.rails.outage(cx)
        {
            self.life = Life::Linkless(cause);
            self.abort_where(cx, cause, |_| true);
            work += 1;
        }
        work
    }

    #[inline(always)]
    pub fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// For a caller that writes short messages itself, unless they would have to wait or to fail.
    #[inline(always)]
    pub fn outgoing(&mut self) -> Option<(&mut Sender, &mut Stream)> {
        let is_clear = self.life == Life::Up && !self.sender.has_frames();
        is_clear.then_some((&mut self.sender, &mut self.stream))
    }

    /// For a caller that reads whole messages itself, unless something here comes before them.
    #[inline(always)]
    pub fn incoming(&mut self, cx: &Context) -> Option<(&mut Receiver, &mut Stream)> {
        let is_clear = self.stream.is_resumed() && self.receiver.is_clear(cx);
        is_clear.then_some((&mut self.receiver, &mut self.stream))
    }

    /// Whether only its link, a command or an operation can give it work.
    pub fn is_at_rest(&self) -> bool {
        let has_timer = match self.life {
            Life::Up => self.rails.are_all_down(),
            Life::Shutting(_) => true,
            Life::Linkless(_) | Life::Quiet(_) => false,
        };
        !has_timer
            && !self.transfers.have_work()
            && !self.sender.has_frames()
            && !self.updates.have_frames()
            && self.rails.are_idle()
            && self.revocations.are_settled()
            && !self.is_gone()
    }

    /// Whether a pass would send something, although the connection is at rest.
    #[inline(always)]
    pub fn owes_frames(&self) -> bool {
        self.receiver.owes_credit() || self.stream.is_behind() || self.revocations.have_work()
    }

    /// Whether an operation that has started waits only for the peer's next frame.
    pub fn awaits_peer(&self) -> bool {
        self.updates.await_answers() || self.receiver.is_landing()
    }

    pub fn is_flushed(&self) -> bool {
        self.loss().is_some() || (self.stream.is_flushed() && !self.updates.owe_answers())
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.life, Life::Quiet(_)) && self.receiver.is_done() && self.rails.are_idle()
    }
}

/// A connection goes only once its links are quiet. The control thread has usually closed the ledger
/// by then, but an engine that stops drops the notices that were on their way.
impl Drop for Connection {
    fn drop(&mut self) {
        self.peer.ledger.close();
        self.peer.shared.upgrade().inspect(|shared| shared.tell_application());
    }
}
