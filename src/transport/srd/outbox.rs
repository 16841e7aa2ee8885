//! The cells that one lane sends from, and its packets. The link's worker owns it.

use super::packet::{Cells, HEADER_BYTES, Header, RequestId, Token};
use crate::memory::span::Span;
use crate::sys::verbs::srd::SrdSend;
use crate::sys::verbs::work::Segment;
use crate::transport::Keyed;

pub(super) struct Outbox {
    /// From the link's connection on, its slots are as long as both ends take.
    pub cells: Cells,
    lane: u32,
    address: u64,
    /// By place, each with a header of its own.
    pub packets: Box<[SrdSend]>,
    /// The cells that have been published, and how far the peer and the NIC have made room.
    pub published: u64,
    pub limit: u64,
}

impl Outbox {
    pub fn places(cells: Cells) -> usize {
        cells.count.next_power_of_two() as usize
    }

    /// Its cells, and then its headers. It is a multiple of a cache line.
    pub fn memory_bytes(cells: Cells) -> usize {
        cells.memory_bytes() + (Self::places(cells) * HEADER_BYTES as usize).next_multiple_of(64)
    }

    /// # Safety
    ///
    /// So many bytes of that memory are this outbox's alone while it lives.
    pub unsafe fn new(cells: Cells, (link, lane): (u32, u32), memory: Keyed) -> Self {
        let Keyed { address, key } = memory;
        let packet = |place: usize| {
            let header = address + (cells.memory_bytes() + place * HEADER_BYTES as usize) as u64;
            let header = Segment { address: header, len: HEADER_BYTES, key };
            SrdSend { id: RequestId::of(link, lane, place), segments: [header; 2] }
        };
        let packets = (0..Self::places(cells)).map(packet).collect();
        Self { cells, lane, address, packets, published: 0, limit: 0 }
    }

    #[inline]
    pub fn vacant(&self) -> Option<Span> {
        let has_room =
            self.published + u64::from(self.cells.of(self.cells.slot_bytes)) <= self.limit;
        let address = || self.address + self.cells.offset(self.published);
        has_room.then(|| Span::at(address(), self.cells.slot_bytes as usize))
    }

    /// Makes the packets for the first `len` bytes of the vacant slot.
    #[inline]
    pub fn publish(&mut self, len: usize, token: Token, released: [u32; 2]) {
        let slot = self.vacant().filter(|slot| (1..=slot.len).contains(&len));
        let (slot, first, len) = (slot.expect("a slot is vacant"), self.published, len as u32);
        for part in 0..self.cells.of(len) {
            let place = self.published as usize & (self.packets.len() - 1);
            let ([header, payload], at) =
                (&mut self.packets[place].segments, part * self.cells.bytes);
            payload.address = slot.ptr as u64 + u64::from(at);
            payload.len = (len - at).min(self.cells.bytes);
            let words = [first as u32, len, part];
            // SAFETY: The header is ours and aligned, and below the limit its last send has ended.
            unsafe {
                (header.address as *mut Header).write(Header {
                    token,
                    released,
                    kind: self.lane,
                    words,
                });
            }
            self.published += 1;
        }
    }
}
