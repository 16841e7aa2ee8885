//! Signals and atomic updates: one frame each, which needs no credit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::complete::{complete, fail};
use super::stream::Stream;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::memory::{Place, Rights};
use crate::op::{Context, OpId, Queue, State, Transfer, Work};
use crate::shared::PeerState;
use crate::transport::Link;
use crate::wire::Broken;
use crate::wire::bulk::Refusal;
use crate::wire::frame::{Frame, Update};

/// No more atomic updates than this are unanswered.
const MAX_UNANSWERED: usize = 64;

pub(super) struct Updates {
    /// Signals, atomic updates, and transfers whose bytes have arrived and that have a signal.
    queue: Queue,
    /// Our atomic updates in order, with `None` for one whose operation has ended.
    asked: VecDeque<Option<OpId>>,
    answers: VecDeque<Result<u64, Refusal>>,
    sent_at: u64,
    peer: Arc<PeerState>,
}

impl Updates {
    pub fn new(peer: Arc<PeerState>) -> Self {
        Self {
            queue: Queue::new(State::Update),
            asked: VecDeque::with_capacity(MAX_UNANSWERED),
            answers: VecDeque::with_capacity(MAX_UNANSWERED),
            sent_at: 0,
            peer,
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

    /// When one last left.
    pub fn sent_at(&self) -> u64 {
        self.sent_at
    }

    pub fn push(&mut self, cx: &mut Context, id: OpId) {
        self.queue.push(&mut cx.ops, id);
    }

    /// An update that was sent is never sent again, so it is applied at most once.
    pub fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        match self.asked.iter_mut().find(|asked| **asked == Some(id)) {
            Some(asked) => *asked = None,
            None => self.queue.remove(&mut cx.ops, id),
        }
        fail(cx, &self.peer, id, fault);
    }

    /// Writes what there is room for, and gives each signal that has left to `signalled`.
    pub fn write(
        &mut self,
        cx: &mut Context,
        stream: &mut Stream,
        link: &mut dyn Link,
        mut signalled: impl FnMut(&mut Context, OpId),
    ) -> usize {
        let mut work = 0;
        while self.answers.front().is_some_and(|&it| stream.write(link, Frame::Answer(it))) {
            self.answers.pop_front();
            work += 1;
        }
        while let Some(id) = self.queue.first() {
            let frame = match cx.ops[id].request.work {
                Work::Signal(number) => Frame::Signal(number, Id::NONE),
                Work::Transfer(Transfer { signal: Some(number), route, .. }) => {
                    Frame::Signal(number, route.remote.grant)
                }
                Work::Atomic(_) if self.asked.len() == MAX_UNANSWERED => break,
                Work::Atomic(update) => Frame::Atomic(update),
                _ => unreachable!("only a signal or an atomic update is queued here"),
            };
            if !stream.write(link, frame) {
                break;
            }
            self.queue.remove(&mut cx.ops, id);
            (cx.ops[id].stamp, self.sent_at) = (cx.now, cx.now);
            work += 1;
            if matches!(frame, Frame::Atomic(_)) {
                self.asked.push_back(Some(id));
            } else {
                self.peer.counters.signals_sent.add(1);
                signalled(cx, id);
            }
        }
        work
    }

    /// A signal is dropped once its grant is revoked, so that it cannot count for a later request.
    pub fn take_signal(&self, cx: &Context, number: u32, grant: Id) -> Result<(), Broken> {
        let is_stale = grant != Id::NONE && self.peer.ledger.window(grant).is_none();
        if is_stale || cx.raise_signal(number) { Ok(()) } else { Err(Broken) }
    }

    pub fn take_update(&mut self, update: Update) -> Result<(), Broken> {
        if self.answers.len() == MAX_UNANSWERED {
            return Err(Broken);
        }
        self.answers.push_back(self.apply(update));
        Ok(())
    }

    fn apply(&self, Update { grant, offset, operand, expected }: Update) -> Result<u64, Refusal> {
        let window = self.peer.ledger.window(grant).ok_or(Refusal::Revoked)?;
        let spot = window.admit(Rights::ATOMIC, offset, 8).and_then(|view| view.together(8));
        let spot = spot.filter(|spot| spot.place == Place::Host && spot.address.is_multiple_of(8));
        // SAFETY: The word is aligned and writable, and its grant is live. Only this connection can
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

    pub fn take_answer(
        &mut self,
        cx: &mut Context,
        answer: Result<u64, Refusal>,
    ) -> Result<(), Broken> {
        let Some(id) = self.asked.pop_front().ok_or(Broken)? else { return Ok(()) };
        match answer {
            Ok(found) => {
                cx.ops[id].value = found;
                self.peer.counters.atomics.add(1);
                complete(cx, &self.peer, id);
            }
            Err(refusal) => fail(cx, &self.peer, id, refusal.fault()),
        }
        Ok(())
    }
}
