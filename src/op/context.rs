//! What the connections and rails of one worker share.

use std::collections::VecDeque;
use std::sync::Arc;

use super::gpus::{Gpus, Launches};
use super::ports::PortEnd;
use super::slab::{OpId, State};
use super::table::{Ops, Queue};
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::id::Id;
use crate::shared::{Garbage, Notice, SIGNAL_WORKER, Shared, Timeouts, Waker};
use crate::sys::os::futex;

pub(crate) struct Context {
    pub shared: Arc<Shared>,
    /// This worker's.
    pub waker: Arc<Waker>,
    pub now: u64,
    pub timeouts: Timeouts,
    pub ops: Ops,
    pub gpus: Gpus,
    pub any_receives: Queue,
    settling: Queue,
    /// What waits for launches before it is dropped.
    barriers: VecDeque<(Launches, Garbage)>,
    /// How many receives have been posted.
    receives_posted: u64,
    /// Peers with a message that waits for a receive, the longest waiting first.
    pub backlog: VecDeque<Id>,
    /// Reads and writes in progress, which want a precise clock.
    pub transfers: usize,
    /// This worker's place among the engine's.
    index: usize,
    /// A private copy of the index of a peer's request.
    pub index_copy: Box<[u64]>,
    /// Notices that the control thread has not been given or told of.
    notices: VecDeque<Notice>,
}

impl Context {
    pub fn new(shared: Arc<Shared>, index: usize) -> Self {
        Self {
            waker: Arc::clone(&shared.wakers[index]),
            now: 0,
            timeouts: shared.timeouts(),
            ops: Ops::new(),
            gpus: Gpus::new(),
            any_receives: Queue::new(State::AnyReceive),
            barriers: VecDeque::with_capacity(shared.settings.max_peers),
            settling: Queue::new(State::Settling),
            receives_posted: 0,
            backlog: VecDeque::with_capacity(shared.settings.max_peers),
            transfers: 0,
            index,
            index_copy: vec![0; STAGE_BYTES / 8].into(),
            notices: VecDeque::with_capacity(4 * shared.settings.max_peers + 64),
            shared,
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
            if let Err(full) = self.shared.notice_sender.try_send(notice) {
                self.notices.push_front(full.into_inner());
                break;
            }
        }
        rewind(&mut self.notices);
        self.shared.notice_alarm.ring();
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

    /// Drops something on the control thread, once the launches made so far have finished.
    pub fn discard_after_launches(&mut self, garbage: Garbage) {
        self.barriers.push_back((self.gpus.launches(), garbage));
        self.pass_barriers();
    }

    fn pass_barriers(&mut self) {
        while self.barriers.front().is_some_and(|(launches, _)| self.gpus.has_passed(launches)) {
            self.notices.extend(self.barriers.pop_front().map(|(_, it)| Notice::Garbage(it)));
        }
        rewind(&mut self.barriers);
    }

    /// Wakes the ports that have completions, and an event loop.
    pub fn wake_ports(&mut self) {
        self.ops.owes_wake = false;
        for end in self.ops.ports.iter_mut().flatten() {
            if std::mem::take(&mut end.owes_wake) && end.shared.bell.ring() {
                futex::wake(end.shared.bell.futex().0);
            }
        }
        self.shared.tell_application();
    }

    /// Lets go of ports that have gone, once their operations have ended.
    pub fn sweep_ports(&mut self) {
        for place in 0..self.ops.ports.len() {
            let is_done = |end: &mut Box<PortEnd>| end.orphaned.is_some() && end.live == 0;
            if let Some(mut end) = self.ops.ports[place].take_if(is_done) {
                end.leak_if_it_must();
                self.discard(end);
            }
        }
        while self.ops.ports.pop_if(|end| end.is_none()).is_some() {}
    }

    /// Ends what has waited for kernels that have finished. Returns 1 if any has.
    pub fn poll_gpus(&mut self) -> usize {
        for gpu in self.gpus.take_wanting() {
            self.notify(Notice::Stage { worker: self.index, gpu: gpu as u32 });
        }
        if !self.gpus.poll(self.now) {
            return 0;
        }
        let mut next = self.settling.first();
        while let Some(id) = next {
            next = self.ops.next(id);
            if self.gpus.outcome(self.ops[id].launch).is_some() {
                self.settling.remove(&mut self.ops, id);
                self.end(id);
            }
        }
        self.pass_barriers();
        1
    }

    /// Raises a signal, and says whether the engine has it.
    pub fn raise_signal(&self, number: u32) -> bool {
        if !self.shared.signals.bump(number as usize) {
            return false;
        }
        self.shared.risen.raise(number as usize);
        if !Arc::ptr_eq(&self.waker, &self.shared.wakers[SIGNAL_WORKER]) {
            self.shared.wakers[SIGNAL_WORKER].wake();
        }
        true
    }
}

/// Takes an empty queue back to the start of its buffer. One that is sized for the worst case would
/// else walk through all of it, and take a page fault at each page.
fn rewind<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() {
        queue.clear();
    }
}
