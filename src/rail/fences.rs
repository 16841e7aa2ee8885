//! The fences that an initiator has yet to send.
//!
//! A link has few bulk slots, and at line rate dozens of small writes end within one round trip. So
//! a fence that finds no slot lets writes go on, and all that have gathered leave in the next one.

use std::vec::Drain;

use super::slots;
use crate::shared::defects::reached;
use crate::transport::{Lane, Link};
use crate::wire::bulk::{Fence, MAX_UNANSWERED};

/// Fences wait for the end of their pass, unless so much has been posted since the last ones. Writes
/// then end in several groups, of which one is on the line while another's callers answer.
const GROUP_BYTES: u64 = 256 << 10;

/// With no slot for them, no more writes are posted past this. A fence lies behind all that is, and
/// one that ends every write at once would leave the line idle for a round trip.
const LONGEST_GROUP_BYTES: u64 = 2 * GROUP_BYTES;

pub(super) struct Fences {
    owed: Vec<Fence>,
    /// Of each, the number of the last stripe that it stands for.
    numbers: Vec<u64>,
    posted_bytes: u64,
}

impl Fences {
    pub fn new() -> Self {
        Self {
            owed: Vec::with_capacity(MAX_UNANSWERED),
            numbers: Vec::with_capacity(MAX_UNANSWERED),
            posted_bytes: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.owed.is_empty()
    }

    pub fn note_posted(&mut self, bytes: u64) {
        self.posted_bytes += bytes;
    }

    pub fn are_due(&self) -> bool {
        self.posted_bytes >= GROUP_BYTES && !self.is_empty()
    }

    pub fn are_overdue(&self) -> bool {
        self.posted_bytes >= LONGEST_GROUP_BYTES && !self.is_empty()
    }

    /// One that equals the last takes its place.
    pub fn owe(&mut self, number: u64, fence: Fence) {
        if self.owed.pop_if(|last| *last == fence).is_some() {
            self.numbers.pop();
        }
        self.owed.push(fence);
        self.numbers.push(number);
    }

    /// Sends a slot of them, if there are any and the link has room. Returns their numbers.
    pub fn send(&mut self, link: &mut dyn Link) -> Option<Drain<'_, u64>> {
        let slot = (!self.is_empty()).then(|| link.vacant(Lane::Bulk))??;
        let count = slots::publish_fences(link, slot, &self.owed);
        if count > 1 {
            reached("fences in one slot");
        }
        self.owed.drain(..count);
        self.posted_bytes = 0;
        Some(self.numbers.drain(..count))
    }
}
