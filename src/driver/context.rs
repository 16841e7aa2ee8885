//! What the sessions and rails of one driver share.

use std::collections::VecDeque;
use std::sync::Arc;

use super::express::Express;
use super::gates::{Gates, Wait};
use super::gpus::Gpus;
use super::hub::{Hub, Notice, Patience};
use super::ops::{OpId, Ops, Queue, State};
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;

pub(super) struct Context {
    pub hub: Arc<Hub>,
    /// This driver's place among the hub's.
    pub index: usize,
    pub now: u64,
    pub patience: Patience,
    pub ops: Ops,
    pub gpus: Gpus,
    pub gates: Gates,
    pub any_receives: Queue,
    pub express: Express,
    pub settling: Queue,
    /// How many receives have been posted.
    receives_posted: u64,
    /// Sessions with a message that waits for a receive, the longest waiting first.
    pub backlog: VecDeque<usize>,
    /// Reads and writes in progress, which want a precise clock.
    pub transfers: usize,
    /// A private copy of the index of a peer's request.
    pub index_copy: Box<[u64]>,
    /// Notices that the control thread has not been given or told of.
    notices: VecDeque<Notice>,
}

impl Context {
    pub fn new(hub: Arc<Hub>, index: usize) -> Self {
        Self {
            index,
            now: 0,
            patience: hub.patience,
            ops: Ops::new(),
            gpus: Gpus::new(),
            gates: Gates::new(),
            any_receives: Queue::new(State::AnyReceive),
            express: Express::new(0, 0),
            settling: Queue::new(State::Settling),
            receives_posted: 0,
            backlog: VecDeque::with_capacity(hub.settings.max_peers),
            transfers: 0,
            index_copy: vec![0; STAGE_BYTES / 8].into(),
            notices: VecDeque::with_capacity(4 * hub.settings.max_peers + 64),
            hub,
        }
    }

    #[inline(always)]
    pub fn set_time(&mut self, now_ns: u64) {
        self.now = self.now.max(now_ns);
        self.ops.now = self.now;
    }

    /// Tells the control thread, at the end of this pass.
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    /// Drops something on the control thread.
    pub fn discard(&mut self, garbage: Box<impl Send + 'static>) {
        self.notify(Notice::Garbage(garbage));
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    #[cold]
    pub fn send_notices(&mut self) {
        while let Some(notice) = self.notices.pop_front() {
            if let Err(full) = self.hub.notice_sender.try_send(notice) {
                self.notices.push_front(full.into_inner());
                break;
            }
        }
        rewind(&mut self.notices);
        self.hub.notice_alarm.ring();
    }

    /// Ends an operation that is in no queue, as soon as its kernel has.
    #[inline]
    pub fn end(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        match self.gpus.outcome(op.launch) {
            None => return self.settling.push(&mut self.ops, id),
            Some(Ok(())) => {}
            Some(Err(fault)) => op.fault = op.fault.or(Some(fault)),
        }
        self.ops.finish(id);
    }

    pub fn fail(&mut self, id: OpId, fault: Fault) {
        self.ops[id].fault = Some(fault);
        self.end(id);
    }

    /// Gives a receive its place in the order of posting.
    #[inline(always)]
    pub fn stamp_receive(&mut self, id: OpId) {
        self.receives_posted += 1;
        self.ops[id].stamp = self.receives_posted;
    }

    #[inline(always)]
    pub fn queue_any_receive(&mut self, id: OpId) {
        self.stamp_receive(id);
        self.any_receives.push(&mut self.ops, id);
    }

    /// Ends the operations whose kernels have finished.
    pub fn settle(&mut self) {
        let mut next = self.settling.first();
        while let Some(id) = next {
            next = self.ops.next(id);
            if self.gpus.outcome(self.ops[id].launch).is_some() {
                self.settling.remove(&mut self.ops, id);
                self.end(id);
            }
        }
    }

    /// Raises a signal, and says whether the engine has it.
    pub fn raise_signal(&self, number: u32) -> bool {
        if !self.hub.signals.bump(number as usize) {
            return false;
        }
        if self.index != super::SIGNAL_DRIVER {
            self.hub.risen.raise(number as usize);
            self.hub.mailboxes[super::SIGNAL_DRIVER].wake();
        } else if self.gates.have(Wait::Signal) {
            self.hub.risen.raise(number as usize);
        }
        true
    }
}

/// Takes an empty queue back to the start of its buffer. One that is sized for the worst case would
/// else walk through all of it, and take a page fault at each page.
pub(super) fn rewind<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() {
        queue.clear();
    }
}
