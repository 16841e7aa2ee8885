//! Which parts of a staging buffer are free. The worker that stages owns it.

/// With the default size, one holds a slot of verbs, and four one of TCP or shared memory.
const CHUNKS: usize = 2048;

/// Keeps the first piece of every lease aligned for the fast kernels.
const ALIGN_BYTES: u64 = 256;

/// Neighbouring chunks, at the same offset on the GPU and on the host.
#[derive(Debug)]
pub(crate) struct Lease {
    pub offset: u64,
    chunks: usize,
    is_outbound: bool,
}

pub(super) struct Space {
    chunk_bytes: u64,
    is_taken: Vec<bool>,
    /// Where the next search starts. Leases mostly end in the order in which they began.
    next: usize,
    /// The chunks that arriving and leaving bytes hold.
    taken: [usize; 2],
}

impl Space {
    pub fn new(len: u64) -> Self {
        let chunk_bytes = len.div_ceil(CHUNKS as u64).max(1).next_multiple_of(ALIGN_BYTES);
        let is_taken = vec![false; (len / chunk_bytes) as usize];
        Self { chunk_bytes, is_taken, next: 0, taken: [0; 2] }
    }

    /// Whether a lease of this length is worth waiting for.
    pub fn could_hold(&self, bytes: u64) -> bool {
        bytes.div_ceil(self.chunk_bytes) <= self.is_taken.len() as u64 / 4
    }

    /// Whether some bytes are arriving, whose leases end with no help from a peer.
    pub fn has_inbound(&self) -> bool {
        self.taken[0] > 0
    }

    /// Outbound bytes wait for a peer, so they leave a quarter for those that arrive.
    pub fn lease(&mut self, bytes: u64, is_outbound: bool) -> Option<Lease> {
        let (chunks, all) = (bytes.div_ceil(self.chunk_bytes) as usize, self.is_taken.len());
        let is_over_share = is_outbound && self.taken[1] + chunks > all - all / 4;
        if is_over_share || self.taken[0] + self.taken[1] + chunks > all {
            return None;
        }
        let search = |from: usize| {
            let mut free = 0;
            let last = self.is_taken[from..].iter().position(|&is_taken| {
                free = if is_taken { 0 } else { free + 1 };
                free == chunks
            });
            last.map(|last| from + last + 1 - chunks)
        };
        let first = search(self.next).or_else(|| search(0))?;
        self.next = first + chunks;
        self.is_taken[first..self.next].fill(true);
        self.taken[usize::from(is_outbound)] += chunks;
        Some(Lease { offset: first as u64 * self.chunk_bytes, chunks, is_outbound })
    }

    pub fn give_back(&mut self, lease: Lease) {
        let first = (lease.offset / self.chunk_bytes) as usize;
        self.is_taken[first..][..lease.chunks].fill(false);
        self.taken[usize::from(lease.is_outbound)] -= lease.chunks;
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::*;

    #[test]
    fn leases_never_overlap_and_outbound_ones_leave_room() {
        const LEN: u64 = 1_000_000;
        let (mut space, mut random) = (Space::new(LEN), fastrand::Rng::with_seed(1));
        let mut held: Vec<(Lease, u64)> = Vec::new();
        for _ in 0..5000 {
            let bytes = random.u64(1..LEN / 9);
            let Some(lease) = space.lease(bytes, random.bool()) else {
                space.give_back(held.swap_remove(random.usize(..held.len())).0);
                continue;
            };
            let end = lease.offset + bytes;
            let is_apart = |(other, len): &(Lease, u64)| {
                other.offset >= end || other.offset + len <= lease.offset
            };
            assert!(end <= LEN && held.iter().all(is_apart));
            held.push((lease, bytes));
        }
        held.into_iter().for_each(|(lease, _)| space.give_back(lease));
        while space.lease(1000, true).is_some() {}
        assert!(!space.has_inbound() && space.lease(LEN / 10, false).is_some());
    }
}
