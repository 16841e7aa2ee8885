//! A link that keeps no order and cannot write, as some NICs give. It lies over a verbs link, to
//! which it hands the pieces of reads late, one at a time and at random.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use fastrand::Rng;

use crate::error::Fault;
use crate::memory::batch::{Batch, Piece};
use crate::memory::span::Span;
use crate::shared::defects::reached;
use crate::transport::{Direction, Keyed, Lane, Link, OneSided};

/// A piece of a read, its local and its remote memory, and its id once that is known.
type Held = (Piece, [Keyed; 2], Option<u64>);

pub(super) struct Unordered {
    below: Box<dyn Link>,
    random: Rng,
    held: Vec<Held>,
    /// For each id, how many pieces have yet to complete.
    left: BTreeMap<u64, usize>,
    under_way: usize,
    max_piece_bytes: u64,
}

impl Unordered {
    pub fn new(mut below: Box<dyn Link>, random: Rng) -> Self {
        let max_piece_bytes = below.one_sided().unwrap().max_piece_bytes();
        Self {
            below,
            random,
            max_piece_bytes,
            held: Vec::new(),
            left: BTreeMap::new(),
            under_way: 0,
        }
    }

    fn nic(&mut self) -> &mut dyn OneSided {
        self.below.one_sided().unwrap()
    }

    fn hand_over_some(&mut self) {
        while !self.held.is_empty() && self.under_way < 32 && self.random.u8(..8) > 0 {
            let at = self.random.usize(..self.held.len());
            let (piece, [local, remote], id) = self.held[at];
            let batch = Batch::Ranges(&[piece]);
            // SAFETY: The caller of `post` keeps the piece valid, and a link that is shut posts none.
            if unsafe { self.nic().post(Direction::Read, batch, local, remote, false) } == 0 {
                break;
            }
            // A stripe among segments is posted in several calls, but all within one pass.
            self.nic().name_posted(id.expect("it takes every piece, so the stripe is named"));
            self.held.swap_remove(at);
            self.under_way += 1;
        }
    }
}

impl Link for Unordered {
    fn poll(&mut self) -> Result<bool, Fault> {
        self.below.poll()
    }

    fn slot_bytes(&self, lane: Lane) -> usize {
        self.below.slot_bytes(lane)
    }

    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        self.below.vacant(lane)
    }

    fn publish(&mut self, lane: Lane, len: usize) {
        self.below.publish(lane, len);
    }

    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        self.below.arrived(lane)
    }

    fn release(&mut self, lane: Lane) {
        self.below.release(lane);
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.hand_over_some();
        self.below.flush()
    }

    fn is_flushed(&mut self) -> bool {
        self.below.is_flushed()
    }

    fn arm(&mut self) -> bool {
        self.below.arm() && self.held.is_empty()
    }

    fn disarm(&mut self) {
        self.below.disarm();
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        self.below.wake_fds()
    }

    fn shut(&mut self) {
        self.below.shut();
    }

    fn is_quiet(&mut self) -> bool {
        self.below.is_quiet()
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }
}

impl OneSided for Unordered {
    fn max_piece_bytes(&self) -> u64 {
        self.max_piece_bytes
    }

    unsafe fn post(
        &mut self,
        direction: Direction,
        batch: Batch<'_>,
        local: Keyed,
        remote: Keyed,
        _: bool,
    ) -> usize {
        assert_eq!(direction, Direction::Read, "this link cannot write");
        self.held.extend(batch.pieces().map(|piece| (piece, [local, remote], None)));
        batch.count()
    }

    fn name_posted(&mut self, id: u64) {
        let unnamed = self.held.iter_mut().filter(|(.., named)| named.is_none());
        self.left.insert(id, unnamed.map(|(.., named)| *named = Some(id)).count());
    }

    fn next_completed(&mut self) -> Option<u64> {
        while let Some(id) = self.nic().next_completed() {
            self.under_way -= 1;
            *self.left.get_mut(&id).expect("it was named") -= 1;
        }
        let (&id, _) = self.left.iter().rev().find(|(_, left)| **left == 0)?;
        if self.left.keys().next() != Some(&id) {
            reached("completion out of order");
        }
        self.left.remove(&id);
        Some(id)
    }

    /// It overtakes reads, and there are no writes for it to wait for.
    fn publish_fence(&mut self, len: usize) {
        self.below.publish(Lane::Bulk, len);
    }
}
