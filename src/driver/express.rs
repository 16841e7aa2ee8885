//! The inline port's latest plain receives, which have not been made operations.
//!
//! Most receives need nothing but a short message copied into them. So they wait here, in a few
//! words each, and one completion reports a whole run of them. One that needs more is *admitted*: it
//! becomes an operation like any other. All are from one peer or all from any, and all were posted
//! after every receive that is an operation.

use super::ops::{OpId, Ops};
use super::request::{Extent, Gate, Intake, Request, Work};
use crate::memory::Place;
use crate::memory::id::Id;
use crate::memory::window::Spot;

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    pub serial: u64,
    pub(super) address: u64,
    /// Of the memory, and once its message has landed, of that.
    pub len: u64,
}

/// A ring with an entry for each of the port's slots. The port reads an entry that has landed
/// before it can collect any later one, and so before the entry is used again.
pub(super) struct Express {
    entries: Box<[Entry]>,
    /// The port's place in the driver.
    pub port: u16,
    /// Whom they are from, or `Id::NONE`.
    pub peer: Id,
    /// Counts that wrap: those that have landed or been admitted, and all.
    pub first: u32,
    pub end: u32,
}

impl Express {
    pub fn new(port: u16, depth: usize) -> Self {
        let entries = vec![Entry::default(); depth.next_power_of_two()].into();
        Self { entries, port, peer: Id::NONE, first: 0, end: 0 }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == self.end
    }

    /// Whether one waits that this peer's next message could go to.
    #[inline(always)]
    pub fn awaits(&self, peer: Id) -> bool {
        !self.is_empty() && (self.peer == peer || self.peer == Id::NONE)
    }

    #[inline(always)]
    pub fn at(&mut self, count: u32) -> &mut Entry {
        &mut self.entries[count as usize & (self.entries.len() - 1)]
    }

    /// By count, modulo their number.
    #[inline(always)]
    pub fn entries(&mut self) -> &mut [Entry] {
        &mut self.entries
    }

    #[inline(always)]
    pub fn push(&mut self, serial: u64, into: Extent) {
        *self.at(self.end) = Entry { serial, address: into.start.address, len: into.len };
        self.end = self.end.wrapping_add(1);
    }

    /// Makes an operation of the oldest, for the caller to queue.
    pub fn admit(&mut self, ops: &mut Ops) -> Option<OpId> {
        if self.is_empty() {
            return None;
        }
        let Entry { serial, address, len } = *self.at(self.first);
        self.first = self.first.wrapping_add(1);
        let into = Extent { start: Spot { address, place: Place::Host }, len };
        let work =
            Work::Receive(Intake { into, reduce: None, contested: false, keeps_place: false });
        let (peer, gate) = (self.peer, Gate::Open);
        Some(
            ops.admit(self.port, Request { serial, peer, deadline_ns: 0, gate, latch: None, work }),
        )
    }
}
