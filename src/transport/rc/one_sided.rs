//! Reads and writes on one send queue, and which of the bulk lane's writes have completed.

use std::collections::VecDeque;

use super::pieces::{Pages, Pieces, Ranges, SIGNAL_BYTES, Template};
use super::send_queue::SendQueue;
use crate::memory::batch::{Batch, Piece};
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::Opcode;
use crate::transport::{Direction, Keyed, RdmaWqe};
use crate::wire::bulk::MAX_UNANSWERED;

/// Neighbours are merged up to this length. Longer requests would only hide progress.
const MERGE_BYTES: u64 = 1 << 20;

/// So many pieces are written straight into a send ring, under a doorbell of their own. Fewer join
/// the chain, and share one with other batches.
const DIRECT_PIECES: usize = 16;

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
    /// While a batch is posted: the WQEs that a GPU has built of its remaining pages, if any.
    pub built: &'static [RdmaWqe],
}

impl Rdma {
    pub fn new(max_piece_bytes: u32, slots: u32) -> Self {
        let (kept_requests, named) = (slots.into(), VecDeque::with_capacity(MAX_UNANSWERED));
        Self { max_piece_bytes, kept_requests, unsignalled_bytes: 0, named, built: &[] }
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
        let is_direct = !self.built.is_empty() || (count >= DIRECT_PIECES && queue.is_direct(nic));
        while pieces.left() > 0 && outcome.is_ok() {
            let room = (last - queue.posted) as usize;
            if room == 0 {
                break;
            }
            if is_direct {
                outcome = self.post_directly((queue, nic, all), room, &mut pieces);
                continue;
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

    /// Rings one doorbell, for up to `room` WQEs and about [`SIGNAL_BYTES`].
    fn post_directly(
        &mut self,
        (queue, nic, all): (&mut SendQueue, &mut dyn Queues, &Template),
        room: usize,
        pieces: &mut impl Pieces,
    ) -> Result<(), Refused> {
        let (keys, opcode, merge_bytes) =
            ([all.local.key, all.remote.key], all.opcode, all.merge_bytes);
        if let Some(first) = self.built.first() {
            let most = room.min(SIGNAL_BYTES.div_ceil(first.bytes().into()) as usize);
            let mut wqes = self.built.iter().copied();
            let count = queue.post_directly(nic, most, keys, &mut wqes, Iterator::next)?;
            self.built = &self.built[count..];
            pieces.skip(count);
            return Ok(());
        }
        let ahead = *pieces;
        if let Some(mut pages) = ahead.scattered(room.min(queue.chain_len())) {
            let count = queue.post_directly(nic, room, keys, &mut pages, move |pages| {
                let page = pages.next()?;
                Some(RdmaWqe::new(opcode, page.source, page.destination, page.len as u32))
            })?;
            pieces.skip(count);
            return Ok(());
        }
        let mut bytes = 0;
        let outcome = queue.post_directly(nic, room, keys, pieces, move |pieces| {
            let run = (bytes < SIGNAL_BYTES).then(|| pieces.take(merge_bytes))??;
            bytes += run.len;
            let len = run.len.try_into().expect("a length is never cut short");
            Some(RdmaWqe::new(opcode, run.source, run.destination, len))
        });
        outcome.map(drop)
    }
}

/// The WQE of a batch's first piece alone, between these local and remote addresses.
pub(super) fn first_wqe(direction: Direction, batch: Batch<'_>, ends: [Keyed; 2]) -> RdmaWqe {
    let Piece { source, destination, len } = batch.piece(0);
    let (opcode, offsets) = match direction {
        Direction::Write => (Opcode::Write, [source, destination]),
        Direction::Read => (Opcode::Read, [destination, source]),
    };
    let [local, remote] = [0, 1].map(|end| ends[end].address.wrapping_add(offsets[end]));
    RdmaWqe::new(opcode, local, remote, len as u32)
}
