//! Taking back memory that a peer on this host copies from, with no help from that peer.
//!
//! The exporter shares a table of words that only rise: one for each grant, and one for each write
//! in flight on each link. It raises a word before it lets its caller reuse the source. The importer loads some
//! bytes, looks at the word, and only then stores them. So however long it was stopped at any
//! point, it stores no byte that it loaded after the recall.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::id::Id;
use crate::error::Result;
use crate::sys::os::memory::Mapping;

/// No more stripes than this may be in flight on a link, as each needs a word of its own.
pub(crate) const STRIPE_WORDS: usize = 256;

/// The most links to a peer on shared memory or TCP. Their ids count from 1.
pub(crate) const MAX_LINKS: usize = 16;

/// The words for each link's stripes, and then those for grants.
#[derive(Debug)]
struct Table(Mapping);

impl Table {
    fn bytes(max_grants: usize) -> usize {
        (MAX_LINKS * STRIPE_WORDS + max_grants) * size_of::<AtomicU64>()
    }

    fn word(&self, index: usize) -> Option<&AtomicU64> {
        let (address, len) = self.0.range();
        // SAFETY: The mapping is aligned, lives as long as `self`, and holds only atomics.
        unsafe { std::slice::from_raw_parts(address as *const AtomicU64, len / 8) }.get(index)
    }

    fn stripe(&self, link: u32, number: u64) -> &AtomicU64 {
        let index = link as usize % MAX_LINKS * STRIPE_WORDS + number as usize % STRIPE_WORDS;
        self.word(index).expect("every table has these words")
    }

    fn grant(&self, grant: Id) -> Option<&AtomicU64> {
        self.word(MAX_LINKS * STRIPE_WORDS + grant.index())
    }
}

/// The exporter's table for one peer. Any thread may raise its words.
#[derive(Debug)]
pub(crate) struct Recalls(Table);

impl Recalls {
    /// With the descriptor from which the peer makes its [`PeerRecalls`].
    pub fn new(max_grants: usize) -> Result<(Self, OwnedFd)> {
        let (mapping, fd) = Mapping::shared("spinlane-recalls", Table::bytes(max_grants))?;
        Ok((Self(Table(mapping)), fd))
    }

    /// The peer's reads under this grant store nothing that is written from now on.
    pub fn recall_grant(&self, grant: Id) {
        self.0.grant(grant).into_iter().for_each(|word| raise(word, grant.0));
    }

    /// The same for the stripe of a write that has this number on a link.
    pub fn recall_stripe(&self, link: u32, number: u64) {
        raise(self.0.stripe(link, number), number + 1);
    }

    /// The same for every stripe of a link, for good. The peer acknowledges a stripe that it has
    /// left out, so those of a link that still works must not be among them.
    pub fn recall_all_stripes(&self, link: u32) {
        (0..STRIPE_WORDS as u64).for_each(|number| raise(self.0.stripe(link, number), u64::MAX));
    }
}

fn raise(word: &AtomicU64, value: u64) {
    // Relaxed, and a full fence: whatever writes the source afterwards, be it a streaming store or
    // a kernel, is seen after the word. It pairs with the fence in `has_come`.
    word.fetch_max(value, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}

/// An exporter's table, as its importer reads it.
#[derive(Debug)]
pub(crate) struct PeerRecalls(Table);

impl PeerRecalls {
    pub fn map(fd: OwnedFd, max_grants: usize) -> Result<Self> {
        Mapping::peer(fd, Table::bytes(max_grants)).map(|mapping| Self(Table(mapping)))
    }

    /// Where the table lies, for a GPU to pin.
    pub fn range(&self) -> (u64, usize) {
        self.0.0.range()
    }

    /// `None` for a grant that the peer cannot have made.
    pub fn of_grant(&self, grant: Id) -> Option<Recall> {
        Some(Recall { word: self.0.grant(grant)?.as_ptr() as u64, from: grant.0 })
    }

    /// For the exporter's staging, which it takes back only when it stops this link.
    pub fn of_link(&self, link: u32) -> Recall {
        Recall { word: self.0.stripe(link, 0).as_ptr() as u64, from: u64::MAX }
    }

    pub fn of_stripe(&self, link: u32, number: u64) -> Recall {
        Recall { word: self.0.stripe(link, number).as_ptr() as u64, from: number.saturating_add(1) }
    }
}

/// One source's word, and the value from which it means a recall. `kernels/copy.cu` mirrors it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Recall {
    word: u64,
    from: u64,
}

impl Recall {
    /// Tells a kernel that its source is this process's own.
    pub const NEVER: Self = Self { word: 0, from: 0 };

    /// If not, whatever this thread has loaded from the source so far is from before the recall.
    ///
    /// # Safety
    ///
    /// It came from a table that is still mapped.
    #[inline(always)]
    pub unsafe fn has_come(self) -> bool {
        // Acquire: keeps the word's load behind the source's. It pairs with the fence in `raise`.
        fence(Ordering::Acquire);
        // Relaxed: the only load that Rust promises on read-only memory.
        // SAFETY: The caller vouches for the word.
        unsafe { &*(self.word as *const AtomicU64) }.load(Ordering::Relaxed) >= self.from
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;
    use crate::memory::batch::{Batch, Piece, Side};
    use crate::memory::copy::copy_batch;
    use crate::memory::id::MAX_ENTRIES;

    /// Both views of one table, for 4 grants.
    pub fn table() -> (Recalls, PeerRecalls) {
        let (own, fd) = Recalls::new(4).unwrap();
        (own, PeerRecalls::map(fd, 4).unwrap())
    }

    #[test]
    fn a_recall_reaches_its_own_source_and_no_later_one() {
        let (own, peer) = table();
        let grant = |generation, index| Id((generation * MAX_ENTRIES + index) as u64);
        // SAFETY: The table outlives this closure.
        let has_come = |recall: Recall| unsafe { recall.has_come() };
        let of_grant = |grant| has_come(peer.of_grant(grant).unwrap());
        own.recall_grant(grant(2, 3));
        own.recall_stripe(1, 0);
        assert!(of_grant(grant(2, 3)) && of_grant(grant(1, 3)) && has_come(peer.of_stripe(1, 0)));
        assert!(!of_grant(grant(3, 3)) && !of_grant(grant(1, 0)));
        assert!(
            !has_come(peer.of_stripe(1, 1)) && !has_come(peer.of_stripe(1, STRIPE_WORDS as u64))
        );
        assert_eq!(peer.of_grant(grant(1, 4)), None);
        own.recall_all_stripes(1);
        assert!(has_come(peer.of_stripe(1, u64::MAX)) && !of_grant(grant(3, 3)));
        assert!(has_come(peer.of_link(1)));
        for other in 2..=MAX_LINKS as u32 {
            assert!(!has_come(peer.of_link(other)) && !has_come(peer.of_stripe(other, 0)));
        }
    }

    /// The source is overwritten from its end, so that the two threads meet in mid-copy.
    #[test]
    fn a_copy_that_a_recall_meets_stores_nothing_newer() {
        const LEN: usize = 1 << 18;
        let (own, peer) = table();
        let (source, mut got) = (Mapping::anonymous(LEN).unwrap(), vec![0u8; LEN]);
        let from = source.range().0;
        for number in 0..60 {
            // SAFETY: The mapping is this long, and no reference covers it.
            let fill = |at, len, byte| unsafe { (from as *mut u8).add(at).write_bytes(byte, len) };
            fill(0, LEN, 1);
            let (recall, has_begun) = (peer.of_stripe(1, number), AtomicBool::new(false));
            let len = [LEN as u64, 1000, 100][number as usize % 3];
            let pieces: Vec<_> = (0..LEN as u64 / len)
                .map(|at| Piece { source: at * len, destination: at * len, len })
                .collect();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !has_begun.load(Ordering::Acquire) {
                        std::thread::yield_now();
                    }
                    own.recall_stripe(1, number);
                    (0..LEN).step_by(4096).rev().for_each(|at| fill(at, 4096, 2));
                });
                let (from, to) =
                    (Side::Exported(from, recall), Side::Placed(got.as_mut_ptr() as u64));
                // SAFETY: Both sides are LEN bytes long, and the table is mapped.
                while !unsafe { recall.has_come() } {
                    // SAFETY: As above.
                    unsafe { copy_batch(Batch::Ranges(&pieces), from, to, number % 2 == 0) };
                    has_begun.store(true, Ordering::Release);
                }
            });
            assert!(got.starts_with(&[1; 100]) && !got.contains(&2), "round {number}");
            got.fill(0);
        }
    }
}
