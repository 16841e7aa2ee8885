//! A QP's send queue. libmlx5 must never post to it, for it would not know how far we have come.

use super::doorbell::Doorbell;
use super::wqe::{self, BLOCK_BYTES, Control, RdmaWqe, SEGMENT_BYTES, Words};
use crate::sys::copy::{copy_shared, copy_shared_word};
use crate::sys::verbs::work::{Opcode, SendFlags, SendRequest};

/// A CQE names a block in 16 bits, which must tell a full ring from an empty one.
const MAX_BLOCKS: u32 = 1 << 15;

pub(crate) struct SendRing {
    start: *mut u8,
    /// By the first block of each WQE. There are as many as blocks, which is a power of 2.
    ids: Box<[u64]>,
    /// Counts of blocks, which wrap: those written, and the first that may not be.
    next: u16,
    limit: u16,
    qpn: u32,
    doorbell: Doorbell,
}

// SAFETY: The ring and the register belong to no thread.
unsafe impl Send for SendRing {}

impl SendRing {
    /// `None` if no ring can have so many blocks.
    ///
    /// # Safety
    ///
    /// The blocks are aligned, and only this and the NIC touch them while it lives. The QP is new.
    pub unsafe fn new(start: *mut u8, blocks: u32, qpn: u32, doorbell: Doorbell) -> Option<Self> {
        (blocks.is_power_of_two() && blocks <= MAX_BLOCKS && super::barrier::ARE_KNOWN).then(|| {
            let ids = vec![0; blocks as usize].into();
            Self { start, ids, next: 0, limit: blocks as u16, qpn, doorbell }
        })
    }

    #[inline(always)]
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    #[inline(always)]
    fn place(&self, index: u16) -> usize {
        usize::from(index) & (self.ids.len() - 1)
    }

    #[inline(always)]
    fn block(&self, place: usize) -> *mut u8 {
        self.start.wrapping_add(place * BLOCK_BYTES)
    }

    #[inline(always)]
    fn free_blocks(&self) -> u32 {
        self.limit.wrapping_sub(self.next).into()
    }

    /// Takes the next blocks, which are free, and writes the control segment.
    #[inline(always)]
    fn begin(&mut self, id: u64, (opcode, flags): (u8, u8), segments: u32, imm: u32) -> *mut u8 {
        let (index, place) = (self.next, self.place(self.next));
        let control = Control { index, opcode, qpn: self.qpn, segments, flags, immediate: imm };
        // SAFETY: A place is within the ring, and the NIC has finished with a free block.
        unsafe {
            *self.ids.get_unchecked_mut(place) = id;
            self.block(place).cast::<Words>().write(control.words());
        }
        self.next = index.wrapping_add(wqe::blocks(segments) as u16);
        self.block(place)
    }

    /// As `ibv_post_send`. If it says that the ring is full, the requests before that are live.
    ///
    /// # Safety
    ///
    /// The chain is well formed, with one segment a request at most, and no more inline than the QP
    /// takes. The memory that it names stays valid until it has completed.
    #[inline(never)]
    pub unsafe fn post(&mut self, chain: *const SendRequest) -> bool {
        let (first, mut last, mut rest) = (self.next, std::ptr::null_mut(), chain);
        // SAFETY: The caller's promise. What is rung was just written.
        unsafe {
            while let Some(request) = rest.as_ref()
                && let Some(wqe) = self.write(request)
            {
                (last, rest) = (wqe, request.next);
            }
            if last.is_null() {
                return false;
            }
            let (place, blocks) = (self.place(first), usize::from(self.next.wrapping_sub(first)));
            // As with libmlx5, a bare control segment is only rung.
            let is_lone = last == self.block(place) && *last.add(wqe::SEGMENTS_AT) > 1;
            let is_whole = place + blocks <= self.ids.len();
            self.doorbell.ring(self.next, last, if is_lone && is_whole { blocks } else { 0 });
        }
        rest.is_null()
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest) -> Option<*mut u8> {
        // SAFETY: The caller's promise.
        let local = (request.segment_count > 0).then(|| unsafe { *request.segments });
        let local = local.filter(|local| local.len > 0);
        let is_inline = request.flags.contains(SendFlags::INLINE);
        let is_send = request.opcode == Opcode::SendWithImmediate;
        let heads = if is_send { 1 } else { 2 };
        let tails = |len: u32| if is_inline { wqe::inline_segments(len as usize) } else { 1 };
        let segments = heads + local.map_or(0, |local| tails(local.len));
        (wqe::blocks(segments) <= self.free_blocks()).then_some(())?;

        let what = (wqe::opcode(request.opcode), wqe::flags(request.flags));
        let immediate = if is_send { u32::from_be(request.immediate) } else { 0 };
        let wqe = self.begin(request.id, what, segments, immediate);
        // SAFETY: The first three segments lie in the first block.
        unsafe {
            if !is_send {
                let remote = wqe::remote(request.remote_address, request.remote_key);
                wqe.add(SEGMENT_BYTES).cast::<Words>().write(remote);
            }
            let tail = wqe.add(heads as usize * SEGMENT_BYTES);
            match local {
                Some(local) if is_inline => self.write_inline(tail, local.address as _, local.len),
                Some(local) => tail.cast::<Words>().write(wqe::data(local)),
                None => {}
            }
        }
        Some(wqe)
    }

    /// # Safety
    ///
    /// The bytes are readable, and their blocks have been taken. These may wrap.
    #[inline(never)]
    unsafe fn write_inline(&mut self, to: *mut u8, from: *const u8, len: u32) {
        // SAFETY: The caller's promise.
        unsafe {
            to.cast::<u32>().write((len | wqe::INLINE).to_be());
            let (to, len) = (to.add(4), len as usize);
            let before_end = len.min(self.block(self.ids.len()).offset_from_unsigned(to));
            copy_shared(from, to, before_end);
            if before_end < len {
                copy_shared(from.add(before_end), self.start, len - before_end);
            }
        }
    }

    /// Sends a word and a payload, filled up to whole words with zeros, inline and at once. With an
    /// id it is signalled. It does nothing, and says so, if the WQE would wrap or the ring is full.
    ///
    /// # Safety
    ///
    /// The QP takes so many bytes inline.
    #[inline(always)]
    pub unsafe fn send(&mut self, head: u64, payload: &[u8], imm: u32, id: (u64, bool)) -> bool {
        let len = 8 + payload.len().next_multiple_of(8);
        let segments = 1 + wqe::inline_segments(len);
        let blocks = wqe::blocks(segments) as usize;
        if blocks > self.free_blocks() as usize || self.place(self.next) + blocks > self.ids.len() {
            return false;
        }
        let what = (wqe::SEND_WITH_IMMEDIATE, if id.1 { wqe::SIGNALLED } else { 0 });
        let wqe = self.begin(id.0, what, segments, imm);
        // SAFETY: The blocks have been taken, lie together, and hold all of this.
        unsafe {
            wqe.add(SEGMENT_BYTES).cast::<u32>().write((len as u32 | wqe::INLINE).to_be());
            let to = wqe.add(SEGMENT_BYTES + 4);
            if payload.len() == 8 {
                copy_shared_word(payload.as_ptr(), to.add(8));
            } else {
                to.add(len - 8).cast::<u64>().write_unaligned(0);
                to.add(8).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
            }
            to.cast::<u64>().write_unaligned(head);
            self.doorbell.ring(self.next, wqe, blocks);
        }
        true
    }

    /// Posts up to `most` reads or writes with this lkey and rkey, while `next` has any, and says how
    /// many. It stops at the end of the ring. The last is signalled, with the id for that count.
    ///
    /// # Safety
    ///
    /// The memory that they name stays valid until they have completed.
    #[inline(always)]
    pub unsafe fn post_rdma(
        &mut self,
        most: usize,
        keys: [u32; 2],
        id: impl FnOnce(usize) -> u64,
        mut next: impl FnMut() -> Option<RdmaWqe>,
    ) -> usize {
        let (first, place, qpn) = (self.next, self.place(self.next), self.qpn);
        let most = most.min(self.free_blocks() as usize).min(self.ids.len() - place);
        let (start, mut count) = (self.block(place), 0);
        while count < most
            && let Some(wqe) = next()
        {
            let words = wqe.on(first.wrapping_add(count as u16), qpn, keys);
            // SAFETY: The block is free, and within the ring.
            unsafe { start.add(count * BLOCK_BYTES).cast::<[Words; 3]>().write(words) };
            count += 1;
        }
        if count > 0 {
            // The others report only a failure.
            self.ids[place..][..count].fill(id(count));
            self.next = first.wrapping_add(count as u16);
            // SAFETY: The WQEs were just written.
            unsafe {
                let last = start.add((count - 1) * BLOCK_BYTES);
                last.add(wqe::FLAGS_AT).write(wqe::SIGNALLED);
                self.doorbell.ring(self.next, last, usize::from(count == 1));
            }
        }
        count
    }

    /// Frees the WQE that starts at this block, and all before it. Returns its id.
    #[inline(always)]
    pub(super) fn complete(&mut self, index: u16) -> u64 {
        let place = self.place(index);
        // SAFETY: A place is within the ring.
        let segments = unsafe { *self.block(place).add(wqe::SEGMENTS_AT) };
        let end = index.wrapping_add(wqe::blocks(segments.into()) as u16);
        self.limit = end.wrapping_add(self.ids.len() as u16);
        self.ids[place]
    }

    /// Where the read that starts at this block has its destination, if it has one.
    pub(super) fn destination(&self, index: u16) -> Option<(u64, u32)> {
        let wqe = self.block(self.place(index));
        // SAFETY: A place is within the ring, and a block has four segments.
        let (segments, data) = unsafe { (*wqe.add(wqe::SEGMENTS_AT), *wqe.cast::<Words>().add(2)) };
        (segments == 3).then(|| wqe::extent(data))
    }
}
