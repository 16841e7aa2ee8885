//! Signals and atomic updates: one frame each, which needs no credit.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Session;
use crate::driver::context::Context;
use crate::driver::ops::{OpId, Queue, State};
use crate::driver::rail::Broken;
use crate::driver::request::{Transfer, Work};
use crate::memory::id::Id;
use crate::memory::{Place, Rights};
use crate::transport::Link;
use crate::wire::frame::{Frame, Update};
use crate::wire::parcel::Refusal;

/// No more updates than this are unanswered.
const MAX_UNANSWERED: usize = 64;

pub(super) struct Notes {
    /// Signals, updates, and transfers whose bytes have arrived and that have a signal.
    pub queue: Queue,
    /// Our updates in order, with `None` for one whose operation has ended.
    asked: VecDeque<Option<OpId>>,
    answers: VecDeque<Result<u64, Refusal>>,
}

impl Notes {
    pub fn new() -> Self {
        Self {
            queue: Queue::new(State::Note),
            asked: VecDeque::with_capacity(MAX_UNANSWERED),
            answers: VecDeque::with_capacity(MAX_UNANSWERED),
        }
    }

    #[inline]
    pub fn have_frames(&self) -> bool {
        !self.queue.is_empty() || self.owe_answers()
    }

    #[inline]
    pub fn owe_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    pub fn await_answers(&self) -> bool {
        self.asked.iter().any(Option::is_some)
    }

    /// An update that was sent is never sent again, so it is applied at most once.
    pub fn forget(&mut self, id: OpId) {
        self.asked.iter_mut().filter(|asked| **asked == Some(id)).for_each(|asked| *asked = None);
    }
}

impl Session {
    pub(super) fn write_notes(&mut self, cx: &mut Context, link: &mut dyn Link) -> usize {
        let mut work = 0;
        while let Some(&answer) = self.notes.answers.front()
            && self.stream.write(link, Frame::Answer(answer))
        {
            self.notes.answers.pop_front();
            work += 1;
        }
        while let Some(id) = self.notes.queue.first() {
            let frame = match cx.ops[id].request.work {
                Work::Signal(number) => Frame::Signal(number, Id::NONE),
                Work::Transfer(Transfer { signal: Some(number), route, .. }) => {
                    Frame::Signal(number, route.remote.grant)
                }
                Work::Atomic(_) if self.notes.asked.len() == MAX_UNANSWERED => break,
                Work::Atomic(update) => Frame::Atomic(update),
                _ => unreachable!("only a signal or an update is queued as a note"),
            };
            if !self.stream.write(link, frame) {
                break;
            }
            self.notes.queue.remove(&mut cx.ops, id);
            (cx.ops[id].stamp, self.sending.sent_at) = (cx.now, cx.now);
            work += 1;
            if matches!(frame, Frame::Atomic(_)) {
                self.notes.asked.push_back(Some(id));
                continue;
            }
            self.party.counters.signals_sent.add(1);
            self.send_trailer_or_complete(cx, id);
        }
        work
    }

    pub(super) fn send_trailer_or_complete(&mut self, cx: &mut Context, id: OpId) {
        match cx.ops[id].request.work {
            Work::Transfer(Transfer { trailer: Some(_), .. }) => {
                self.sending.queue.push(&mut cx.ops, id)
            }
            _ => self.complete(cx, id),
        }
    }

    /// A signal is dropped once its grant is revoked, so that it cannot count for a later request.
    pub(super) fn take_signal(
        &mut self,
        cx: &Context,
        number: u32,
        grant: Id,
    ) -> Result<(), Broken> {
        let is_stale = grant != Id::NONE && self.party.ledger.window(grant).is_none();
        if is_stale || cx.raise_signal(number) { Ok(()) } else { Err(Broken) }
    }

    pub(super) fn take_update(&mut self, update: Update) -> Result<(), Broken> {
        if self.notes.answers.len() == MAX_UNANSWERED {
            return Err(Broken);
        }
        self.notes.answers.push_back(self.apply(update));
        Ok(())
    }

    fn apply(&self, Update { grant, offset, operand, expected }: Update) -> Result<u64, Refusal> {
        let window = self.party.ledger.window(grant).ok_or(Refusal::Revoked)?;
        let spot = window.admit(Rights::ATOMIC, offset, 8).and_then(|view| view.together(8));
        let spot = spot.filter(|spot| spot.place == Place::Host && spot.address.is_multiple_of(8));
        // SAFETY: The word is aligned and writable, and its grant is live. Only this session can
        // declare the grant quiet, so the memory stays for this call.
        let word = unsafe { AtomicU64::from_ptr(spot.ok_or(Refusal::Denied)?.address as *mut u64) };
        // SeqCst: callers build locks and counters from these, and nothing weaker is cheaper here.
        Ok(match expected {
            None => word.fetch_add(operand, Ordering::SeqCst),
            Some(expected) => word
                .compare_exchange(expected, operand, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })
    }

    pub(super) fn take_answer(
        &mut self,
        cx: &mut Context,
        answer: Result<u64, Refusal>,
    ) -> Result<(), Broken> {
        let Some(id) = self.notes.asked.pop_front().ok_or(Broken)? else { return Ok(()) };
        match answer {
            Ok(found) => {
                cx.ops[id].value = found;
                self.party.counters.atomics.add(1);
                self.complete(cx, id);
            }
            Err(refusal) => self.fail(cx, id, refusal.fault()),
        }
        Ok(())
    }
}
