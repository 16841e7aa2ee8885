//! A link's queue pairs for reads, and which of its reads have completed. The link's worker owns it.
//!
//! A ConnectX lets one pair have 16 reads in flight, which at 4 KiB and 10 us is an eighth of
//! 400 Gb/s. So chains of reads are dealt out to several pairs in turn. Neither a write nor a slot
//! waits behind them.

use std::collections::VecDeque;

use super::one_sided::{Posted, Rdma};
use super::send_queue::SendQueue;
use crate::memory::batch::Batch;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::transport::{Direction, Keyed};
use crate::wire::bulk::MAX_UNANSWERED;

pub(super) struct Reads {
    pub queues: Box<[SendQueue]>,
    /// Whose turn it is. No other has a request that waits for the doorbell.
    turn: usize,
    has_unnamed: bool,
    /// For each id, oldest first: the id, and the last request of each queue.
    named: VecDeque<u64>,
}

impl Reads {
    pub fn new(queues: Box<[SendQueue]>) -> Self {
        let named = VecDeque::with_capacity(MAX_UNANSWERED * (1 + queues.len()));
        Self { queues, turn: 0, has_unnamed: false, named }
    }

    /// See [`OneSided::post`](crate::transport::OneSided::post). It stops at a full queue, which
    /// holds the oldest reads and so is the first to have room.
    pub fn post(
        &mut self,
        (rdma, nic): (&mut Rdma, &mut dyn Queues),
        batch: Batch<'_>,
        keys: [Keyed; 2],
    ) -> Posted {
        let (mut taken, mut outcome) = (0, Ok(()));
        while taken < batch.count() && outcome.is_ok() && self.queues[self.turn].room() > 0 {
            let queue = &mut self.queues[self.turn];
            let most = queue.room().min(queue.chain_room() as u64);
            let to = (&mut *queue, &mut *nic as _, most);
            let (count, rung) = rdma.post(to, Direction::Read, batch.skip(taken), keys, false);
            (taken, outcome, self.has_unnamed) = (taken + count, rung, true);
            if queue.staged() == 0 || queue.room() == 0 {
                outcome = outcome.and(self.end_turn(nic));
            }
        }
        (taken, outcome)
    }

    /// Whether a read waits for [`end_turn`](Self::end_turn).
    #[inline]
    pub fn has_staged(&self) -> bool {
        self.queues[self.turn].staged() > 0
    }

    /// Rings the doorbell if anything waits for it, and goes on to the next queue.
    pub fn end_turn(&mut self, nic: &mut dyn Queues) -> Result<(), Refused> {
        let outcome = if self.has_staged() { self.queues[self.turn].ring(nic) } else { Ok(()) };
        self.turn = if self.turn + 1 == self.queues.len() { 0 } else { self.turn + 1 };
        outcome
    }

    /// Names the reads that were posted since the last call, and says whether there were any.
    #[inline]
    pub fn name_posted(&mut self, id: u64) -> bool {
        let has_reads = std::mem::take(&mut self.has_unnamed);
        if has_reads {
            self.named.push_back(id);
            self.named.extend(self.queues.iter().map(|queue| queue.posted));
        }
        has_reads
    }

    #[inline]
    pub fn next_completed(&mut self) -> Option<u64> {
        let &id = self.named.front()?;
        let mut lasts = self.queues.iter().zip(self.named.range(1..));
        lasts.all(|(queue, &last)| last <= queue.completed).then(|| {
            self.named.drain(..1 + self.queues.len());
            id
        })
    }
}
