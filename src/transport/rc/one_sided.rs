//! Reads and writes on one send queue, and which of the bulk lane's writes have completed.

use std::collections::VecDeque;

use super::pieces::{Pages, Pieces, Ranges, SIGNAL_BYTES, Template};
use super::send_queue::SendQueue;
use crate::memory::batch::Batch;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::Opcode;
use crate::transport::{Direction, Keyed};
use crate::wire::bulk::MAX_UNANSWERED;

/// Neighbours are merged up to this length. Longer requests would only hide progress.
const MERGE_BYTES: u64 = 1 << 20;

/// How many pieces were taken, and whether the NIC took them.
pub(super) type Posted = (usize, Result<(), Refused>);

pub(super) struct Rdma {
    pub max_piece_bytes: u32,
    /// Slots keep this share of the bulk lane's queue, so that writes cannot starve them.
    pub kept_requests: u64,
    /// The bytes of the reads and writes since the last signalled request.
    unsignalled_bytes: u64,
    /// Each id with its last request, oldest first. A queue pair completes in order.
    named: VecDeque<(u64, u64)>,
}

impl Rdma {
    pub fn new(max_piece_bytes: u32, slots: u32) -> Self {
        let (kept_requests, named) = (slots.into(), VecDeque::with_capacity(MAX_UNANSWERED));
        Self { max_piece_bytes, kept_requests, unsignalled_bytes: 0, named }
    }

    pub fn name_posted(&mut self, queue: &SendQueue, id: u64) {
        self.named.push_back((id, queue.posted));
    }

    pub fn next_completed(&mut self, queue: &SendQueue) -> Option<u64> {
        let &(id, _) = self.named.front().filter(|&&(_, last)| last <= queue.completed)?;
        self.named.pop_front();
        Some(id)
    }

    /// See [`OneSided::post`](crate::transport::OneSided::post). It makes `most` requests at most.
    #[inline]
    pub fn post(
        &mut self,
        (queue, nic, most): (&mut SendQueue, &mut dyn Queues, u64),
        direction: Direction,
        batch: Batch<'_>,
        [local, remote]: [Keyed; 2],
        local_is_host: bool,
    ) -> Posted {
        if batch.count() > 0 && batch.piece(0).len >= SIGNAL_BYTES {
            queue.signal_last();
        }
        let is_read = direction == Direction::Read;
        let all = &Template {
            opcode: if is_read { Opcode::Read } else { Opcode::Write },
            local,
            remote,
            inline_bytes: if local_is_host && !is_read { queue.inline_bytes.into() } else { 0 },
            merge_bytes: MERGE_BYTES.min(self.max_piece_bytes.into()),
        };
        let last = queue.posted + most;
        let to = (queue, nic, all, last);
        match (batch, is_read) {
            (Batch::Pages(grid, pairs), false) => {
                self.post_each(to, Pages::<false>::new(grid, pairs, all))
            }
            (Batch::Pages(grid, pairs), true) => {
                self.post_each(to, Pages::<true>::new(grid, pairs, all))
            }
            (Batch::Ranges(pieces), false) => self.post_each(to, Ranges::<false> { pieces, all }),
            (Batch::Ranges(pieces), true) => self.post_each(to, Ranges::<true> { pieces, all }),
        }
    }

    fn post_each(
        &mut self,
        (queue, nic, all, last): (&mut SendQueue, &mut dyn Queues, &Template, u64),
        mut pieces: impl Pieces,
    ) -> Posted {
        let (count, mut outcome) = (pieces.left(), Ok(()));
        while pieces.left() > 0 && outcome.is_ok() {
            let room = (last - queue.posted) as usize;
            if room == 0 {
                break;
            }
            let bytes = &mut self.unsignalled_bytes;
            if queue.signalled == queue.posted {
                *bytes = 0;
            }
            queue.extend(room, |entries| all.fill(entries, &mut pieces, bytes));
            if *bytes >= SIGNAL_BYTES {
                queue.signal_last();
                *bytes = 0;
            }
            if queue.is_chain_full() {
                outcome = queue.ring(nic);
            }
        }
        (count - pieces.left(), outcome)
    }
}
