//! The format of a WQE: segments of 16 bytes, big-endian, in a ring of 64-byte blocks.

use crate::sys::verbs::work::{Opcode, Segment, SendFlags};

pub(crate) const BLOCK_BYTES: usize = 64;
pub(super) const SEGMENT_BYTES: usize = 16;

/// The word before inline bytes has this bit, and their length.
pub(super) const INLINE: u32 = 1 << 31;

pub(super) const WRITE: u8 = 0x08;
pub(super) const SEND_WITH_IMMEDIATE: u8 = 0x0b;
pub(super) const READ: u8 = 0x10;

pub(super) const SIGNALLED: u8 = 0x08;
const FENCE: u8 = 0x80;
/// Where the control segment has the flags, and the number of segments.
pub(super) const FLAGS_AT: usize = 11;
pub(super) const SEGMENTS_AT: usize = 7;

/// A segment, as it lies in memory.
pub(super) type Words = [u64; 2];

#[inline(always)]
pub(crate) fn opcode(opcode: Opcode) -> u8 {
    match opcode {
        Opcode::Write => WRITE,
        Opcode::SendWithImmediate => SEND_WITH_IMMEDIATE,
        Opcode::Read => READ,
    }
}

#[inline(always)]
pub(super) fn flags(flags: SendFlags) -> u8 {
    let flag = |ours, theirs| if flags.contains(ours) { theirs } else { 0 };
    flag(SendFlags::SIGNALLED, SIGNALLED) | flag(SendFlags::FENCE, FENCE)
}

/// The first segment of a WQE.
#[derive(Clone, Copy)]
pub(super) struct Control {
    /// Of its first block, counted since the QP was made.
    pub index: u16,
    pub opcode: u8,
    pub qpn: u32,
    /// This one among them.
    pub segments: u32,
    pub flags: u8,
    pub immediate: u32,
}

impl Control {
    #[inline(always)]
    pub fn words(self) -> Words {
        let what = u32::from(self.index) << 8 | u32::from(self.opcode);
        [pair(what, self.qpn << 8 | self.segments), pair(self.flags.into(), self.immediate)]
    }
}

/// The segment that names the peer's memory.
#[inline(always)]
pub(super) fn remote(address: u64, rkey: u32) -> Words {
    [address.to_be(), pair(rkey, 0)]
}

/// The segment that names ours. To the NIC a length of 0 may mean 2 GiB, so it is never written.
#[inline(always)]
pub(super) fn data(Segment { address, len, key }: Segment) -> Words {
    [pair(len, key), address.to_be()]
}

/// The address and the length in such a segment.
#[inline(always)]
pub(super) fn extent([len_and_key, address]: Words) -> (u64, u32) {
    (u64::from_be(address), (u64::from_be(len_and_key) >> 32) as u32)
}

#[inline(always)]
fn pair(first: u32, second: u32) -> u64 {
    (u64::from(first) << 32 | u64::from(second)).to_be()
}

/// How many segments so many inline bytes take, with the word before them.
#[inline(always)]
pub(super) fn inline_segments(len: usize) -> u32 {
    (4 + len).div_ceil(SEGMENT_BYTES) as u32
}

#[inline(always)]
pub(super) fn blocks(segments: u32) -> u32 {
    segments.div_ceil((BLOCK_BYTES / SEGMENT_BYTES) as u32)
}

/// A read or a write of one piece, with zeros for what belongs to the link that will take it: the
/// index, the QP, the flags and the keys. gpu/kernels/plan.cu makes the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub(crate) struct RdmaWqe([Words; 3]);

impl RdmaWqe {
    /// `len` is not 0.
    #[inline(always)]
    pub fn new(what: Opcode, local_address: u64, remote_address: u64, len: u32) -> Self {
        let control =
            Control { index: 0, opcode: opcode(what), qpn: 0, segments: 3, flags: 0, immediate: 0 };
        let local = Segment { address: local_address, len, key: 0 };
        Self([control.words(), remote(remote_address, 0), data(local)])
    }

    pub fn bytes(&self) -> u32 {
        extent(self.0[2]).1
    }

    /// With the link's part.
    #[inline(always)]
    pub(super) fn on(self, index: u16, qpn: u32, [lkey, rkey]: [u32; 2]) -> [Words; 3] {
        let Self([[control, _], [remote_address, _], [len, local_address]]) = self;
        [
            [control | pair(u32::from(index) << 8, qpn << 8), 0],
            [remote_address, pair(rkey, 0)],
            [len | pair(0, lkey), local_address],
        ]
    }
}
