//! What crosses the network, and the ids of the requests that move it. Plain data.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

/// The most that one packet holds of a slot.
pub(super) const MAX_CELL_BYTES: u32 = 8192;

pub(super) const HEADER_BYTES: u32 = size_of::<Header>() as u32;

/// A packet's first bytes. A count of cells wraps.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    /// Of the link at the receiving end.
    pub token: Token,
    /// By lane, the cells that the sender has released in all.
    pub released: [u32; 2],
    /// A lane, or [`NOTE`].
    pub kind: u32,
    /// Of a slot: its first cell, its length, and which of its cells this is. Of a note: a [`ReadQp`].
    pub words: [u32; 3],
}

/// Names a link among those of its hub.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Serialize, Deserialize,
)]
#[repr(C)]
pub(super) struct Token {
    pub index: u32,
    /// Tells it from those that had the index before.
    pub serial: u32,
}

/// The QP that serves a hub's reads at some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ReadQp {
    /// How many came before it.
    pub generation: u32,
    pub number: u32,
    pub qkey: u32,
}

impl ReadQp {
    pub fn to_words(self) -> [u32; 3] {
        [self.generation, self.number, self.qkey]
    }

    pub fn from_words([generation, number, qkey]: [u32; 3]) -> Self {
        Self { generation, number, qkey }
    }
}

// The kinds of request. Those below these are the lanes.
pub(super) const READ: u32 = 2;
pub(super) const NOTE: u32 = 3;
/// A read with a wrong qkey, which has to be refused.
pub(super) const QKEY_CHECK: u32 = 4;
pub(super) const RECEIVE: u32 = 5;

/// A request's id: all that a failed completion says about it.
#[derive(Clone, Copy)]
pub(super) struct RequestId(pub u64);

impl RequestId {
    /// `place` is in the ring of its kind, and below 2^24.
    pub fn of(link: u32, kind: u32, place: usize) -> u64 {
        u64::from(link) << 32 | (place as u64) << 8 | u64::from(kind)
    }

    #[inline(always)]
    pub fn link(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline(always)]
    pub fn kind(self) -> u32 {
        self.0 as u32 & 0xff
    }

    #[inline(always)]
    pub fn place(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }
}

/// The shape of one lane at one end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cells {
    pub count: u32,
    pub bytes: u32,
    pub slot_bytes: u32,
}

impl Cells {
    /// How many a slot of this length takes.
    #[inline]
    pub fn of(&self, len: u32) -> u32 {
        if len <= self.bytes { 1 } else { len.div_ceil(self.bytes) }
    }

    /// A slot lies together, so one that starts near the end of the ring goes on behind it.
    pub fn memory_bytes(&self) -> usize {
        (self.count + self.of(self.slot_bytes) - 1) as usize * self.bytes as usize
    }

    /// Where the slot that starts with this cell lies in that memory.
    #[inline]
    pub fn offset(&self, first: u64) -> u64 {
        first % u64::from(self.count) * u64::from(self.bytes)
    }
}

/// The count that has these low bits and is nearest to `known`, unless that lies before it.
#[inline]
pub(super) fn widen(low: u32, known: u64) -> Option<u64> {
    u64::try_from(low.wrapping_sub(known as u32) as i32).ok().map(|ahead| known + ahead)
}
