//! A link's reads, from a batch's pieces to its ids. The link's worker owns it.
//!
//! A read keeps its place until all before it have succeeded too, since it may be posted again.

use std::collections::VecDeque;

use super::packet::{READ, RequestId};
use crate::memory::batch::{Batch, Grid, Piece};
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
    pub fn add(&mut self, batch: Batch<'_>, ends: [Keyed; 2]) -> usize {
        let (places, merge_bytes) = (self.requests.len(), MERGE_BYTES.min(self.max_piece_bytes));
        let mut count = 0;
        // The free places may lie on both sides of the ring's end.
        while count < batch.count() && self.made < self.retired + places as u64 {
            let (start, free) =
                (self.made as usize % places, self.retired + places as u64 - self.made);
            let room = &mut self.requests[start..places.min(start + free as usize)];
            let [made, taken] = match batch.skip(count) {
                Batch::Pages(grid, pairs) => {
                    fill_with_pages(room, (grid, pairs), ends, merge_bytes)
                }
                Batch::Ranges(pieces) => fill_with_ranges(room, pieces, ends, merge_bytes),
            };
            (self.made, count) = (self.made + made as u64, count + taken);
        }
        count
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

/// The remote address comes from the peer, so sums wrap. Its NIC refuses one that has.
#[inline(always)]
fn fill(request: &mut SrdRead, piece: Piece, [local, remote]: [Keyed; 2]) {
    let address = local.address.wrapping_add(piece.destination);
    request.local = Segment { address, len: piece.len as u32, key: local.key };
    request.remote_address = remote.address.wrapping_add(piece.source);
    request.remote_key = remote.key;
}

/// Fills leading requests, and says how many, and with how many pages.
fn fill_with_pages(
    requests: &mut [SrdRead],
    (grid, pairs): (Grid, &[[u32; 2]]),
    ends: [Keyed; 2],
    merge_bytes: u32,
) -> [usize; 2] {
    assert!(grid.len <= u32::MAX.into(), "a length is never cut short");
    let is_dense = [grid.source_stride, grid.destination_stride] == [grid.len; 2];
    let (mut made, mut taken) = (0, 0);
    while made < requests.len() && taken < pairs.len() {
        let count = scatter(&mut requests[made..], (grid, &pairs[taken..]), ends);
        (made, taken) = (made + count, taken + count);
        let len = &mut requests[made - 1].local.len;
        while is_dense
            && pairs.get(taken).map(|next| next.map(u64::from))
                == Some(pairs[taken - 1].map(|page| u64::from(page) + 1))
            && u64::from(*len) + grid.len <= merge_bytes.into()
        {
            (*len, taken) = (*len + grid.len as u32, taken + 1);
        }
    }
    [made, taken]
}

/// Gives each page a request, up to the first that may continue the one before it. This is the loop
/// that runs once for every page, in a function of its own so that it has the registers to itself.
#[inline(never)]
fn scatter(
    requests: &mut [SrdRead],
    (grid, pairs): (Grid, &[[u32; 2]]),
    ends: [Keyed; 2],
) -> usize {
    // Both page numbers in one word. A false match only ends the loop early.
    let word = |pair: &[u32; 2]| u64::from(pair[0]) | u64::from(pair[1]) << 32;
    let (mut count, mut neighbour) = (0, 0);
    for (request, pair) in requests.iter_mut().zip(pairs) {
        if word(pair) == neighbour && count > 0 {
            break;
        }
        fill(request, grid.piece(*pair), ends);
        (count, neighbour) = (count + 1, word(pair).wrapping_add(word(&[1, 1])));
    }
    count
}

/// The same for ranges.
fn fill_with_ranges(
    requests: &mut [SrdRead],
    pieces: &[Piece],
    ends: [Keyed; 2],
    merge_bytes: u32,
) -> [usize; 2] {
    let (mut made, mut left) = (0, pieces);
    for request in requests {
        let Some(&(mut run)) = left.split_off_first() else { break };
        while let Some(next) = left.first()
            && next.source == run.source + run.len
            && next.destination == run.destination + run.len
            && run.len + next.len <= merge_bytes.into()
        {
            (run.len, left) = (run.len + next.len, &left[1..]);
        }
        assert!(run.len <= u32::MAX.into(), "a length is never cut short");
        fill(request, run, ends);
        made += 1;
    }
    [made, pieces.len() - left.len()]
}
