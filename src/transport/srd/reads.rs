//! A link's reads, from a batch's pieces to its ids. The link's worker owns it.
//!
//! A read keeps its place until all before it have succeeded too, since it may be posted again.

use std::collections::VecDeque;

use super::packet::{READ, RequestId};
use crate::memory::batch::{Batch, Piece};
use crate::sys::verbs::srd::SrdRead;
use crate::sys::verbs::work::Segment;
use crate::transport::{Keyed, MAX_NAMED};

/// Neighbours are merged up to this length. Longer requests would only hide progress.
const MERGE_BYTES: u32 = 1 << 20;

pub(super) struct Reads {
    /// By place. The length is a power of two.
    pub requests: Box<[SrdRead]>,
    /// How many have been made, and how many leading ones have succeeded.
    pub made: u64,
    pub retired: u64,
    /// 0 if one of the two devices has no RDMA READ.
    pub max_piece_bytes: u32,
    /// Each id with the count of reads that it waits for, oldest first.
    named: VecDeque<(u64, u64)>,
}

impl Reads {
    pub fn new(link: u32, places: usize, max_piece_bytes: u32) -> Self {
        let request =
            |place| SrdRead { id: RequestId::of(link, READ, place), ..SrdRead::default() };
        let (requests, named) =
            ((0..places).map(request).collect(), VecDeque::with_capacity(MAX_NAMED));
        Self { requests, made: 0, retired: 0, max_piece_bytes, named }
    }

    /// Makes reads for as many leading pieces as there is room for, and returns how many.
    #[inline]
    pub fn add(&mut self, batch: Batch<'_>, ends: [Keyed; 2]) -> usize {
        match batch {
            Batch::Pages(grid, pairs) => self.add_each(pairs, |&pair| grid.piece(pair), ends),
            Batch::Ranges(pieces) => self.add_each(pieces, |&piece| piece, ends),
        }
    }

    /// This is the loop that runs once for every page. The remote address comes from the peer, so
    /// sums wrap. Its NIC refuses one that has.
    #[inline(never)]
    fn add_each<T>(
        &mut self,
        all: &[T],
        piece: impl Fn(&T) -> Piece,
        [local, remote]: [Keyed; 2],
    ) -> usize {
        let (mask, merge_bytes) =
            (self.requests.len() - 1, u64::from(MERGE_BYTES.min(self.max_piece_bytes)));
        let (mut made, end, mut left) = (self.made, self.retired + mask as u64 + 1, all);
        while made < end
            && let Some(first) = left.split_off_first()
        {
            let Piece { source, destination, mut len } = piece(first);
            while let Some(next) = left.first().map(&piece)
                && next.source == source + len
                && next.destination == destination + len
                && len + next.len <= merge_bytes
            {
                (len, left) = (len + next.len, &left[1..]);
            }
            let len = u32::try_from(len).expect("a length is never cut short");
            let request = &mut self.requests[made as usize & mask];
            let address = local.address.wrapping_add(destination);
            request.local = Segment { address, len, key: local.key };
            request.remote_address = remote.address.wrapping_add(source);
            request.remote_key = remote.key;
            made += 1;
        }
        self.made = made;
        all.len() - left.len()
    }

    pub fn name(&mut self, id: u64) {
        self.named.push_back((id, self.made));
    }

    #[inline]
    pub fn next_completed(&mut self) -> Option<u64> {
        self.named.front().filter(|&&(_, count)| count <= self.retired)?;
        self.named.pop_front().map(|(id, _)| id)
    }
}
