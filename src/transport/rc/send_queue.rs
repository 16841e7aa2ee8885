//! One queue pair's send queue: a prefilled chain of requests, and how far they have come.
//!
//! The link's worker owns it.

use std::slice;

use super::RequestId;
use crate::sys::verbs::mlx5::SendRing;
use crate::sys::verbs::provider::{Queues, Refused};
use crate::sys::verbs::work::{Opcode, ReceiveRequest, Segment, SendFlags, SendRequest};
use crate::transport::{Keyed, Lane, RdmaWqe};

/// Places that only a slot which is already vacant, and the marker, may take.
pub(super) const RESERVED_REQUESTS: u32 = 2;

/// The most requests behind one doorbell. They stay in the first-level cache, and the NIC starts
/// on them while the next ones are written.
const CHAIN_REQUESTS: u32 = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Entry {
    pub request: SendRequest,
    pub segment: Segment,
}

/// Requests that point to their segments and to each other, once and for all.
///
/// It is a raw pointer because moving a `Box` would invalidate those.
struct Chain(*mut [Entry]);

// SAFETY: The chain owns its entries, and they point only to each other.
unsafe impl Send for Chain {}

impl Chain {
    fn new(pair: usize, len: usize) -> Self {
        let mut entry = Entry { request: SendRequest::EMPTY, segment: Segment::default() };
        entry.request.id = RequestId::send(pair, 0);
        let chain = Self(Box::into_raw(vec![entry; len].into_boxed_slice()));
        for index in 0..len {
            let entry = chain.entry(index);
            // SAFETY: The entry is ours. The last one's `next` is cut before it could be followed.
            unsafe {
                (*entry).request.segments = &raw mut (*entry).segment;
                (*entry).request.next = entry.add(1).cast();
            }
        }
        chain
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> *mut Entry {
        assert!(index < self.0.len());
        self.0.cast::<Entry>().wrapping_add(index)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: It came from `Box::into_raw`, and providers keep no pointer into it.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Requests are counted from 1, and each counter names the last request that has come so far.
pub(super) struct SendQueue {
    pair: usize,
    chain: Chain,
    /// Written to the chain.
    pub posted: u64,
    /// Handed to the NIC.
    pub rung: u64,
    /// Asked to report its completion, which vouches for those before it too.
    pub signalled: u64,
    /// Known to have succeeded. Only then is a request's place in the queue free.
    pub completed: u64,
    /// How many may be under way, apart from the reserve.
    depth: u64,
    /// The longest run without a signal. It lets neither the slots nor the queue run dry.
    signal_every: u64,
    pub inline_bytes: u32,
    pub doorbells: u64,
}

impl SendQueue {
    pub fn new(pair: usize, depth: u32, slots: u32, inline_bytes: u32) -> Self {
        // With four chains or more to a queue, the NIC has work while the next one is written.
        let chain = Chain::new(pair, (depth / 4).clamp(1, CHAIN_REQUESTS) as usize);
        let depth = depth - RESERVED_REQUESTS;
        Self {
            pair,
            chain,
            posted: 0,
            rung: 0,
            signalled: 0,
            completed: 0,
            depth: depth.into(),
            signal_every: match pair == Lane::Message as usize {
                true => (slots.min(depth) / 2).max(1).into(),
                // Its chains always end in a signal, since transfers wait for their completion.
                false => u64::MAX,
            },
            inline_bytes,
            doorbells: 0,
        }
    }

    /// How many more requests may be posted.
    #[inline]
    pub fn room(&self) -> u64 {
        self.depth.saturating_sub(self.posted - self.completed)
    }

    /// How many requests wait for the doorbell.
    #[inline]
    pub fn staged(&self) -> usize {
        (self.posted - self.rung) as usize
    }

    /// How many more requests the chain takes before it must be rung.
    #[inline]
    pub fn chain_room(&self) -> usize {
        self.chain.0.len() - self.staged()
    }

    /// Whether the chain must be rung before anything is added.
    #[inline]
    pub fn is_chain_full(&self) -> bool {
        self.chain_room() == 0
    }

    /// Offers up to `room` unused entries to `fill`, which says how many leading ones it filled.
    /// It leaves their ids and pointers alone.
    #[inline]
    pub fn extend(&mut self, room: usize, fill: impl FnOnce(&mut [Entry]) -> usize) {
        let staged = self.staged();
        let len = room.min(self.chain.0.len() - staged);
        // SAFETY: The entries are ours, and no provider is reading them.
        self.posted +=
            fill(unsafe { slice::from_raw_parts_mut(self.chain.entry(staged), len) }) as u64;
    }

    /// Adds a send of `segment`, or with an empty one, of nothing.
    #[inline]
    pub fn push(&mut self, opcode: Opcode, segment: Segment, flags: SendFlags, immediate: u32) {
        let entry = self.chain.entry(self.staged());
        self.posted += 1;
        // SAFETY: The entry is ours, and no provider is reading it.
        unsafe {
            (*entry).segment = segment;
            let request = &mut (*entry).request;
            // To some NICs a segment of length 0 means 2 GiB.
            request.segment_count = (segment.len > 0).into();
            request.opcode = opcode;
            request.flags = flags;
            request.immediate = immediate.to_be();
            request.remote_address = 0;
            request.remote_key = 0;
        }
        if self.posted - self.signalled >= self.signal_every {
            self.signal_last();
        }
    }

    /// Sends a word and a payload through this queue's ring, if they go inline and nothing is staged.
    #[inline(always)]
    pub fn send_directly(
        &mut self,
        ring: &mut SendRing,
        head: u64,
        payload: &[u8],
        imm: u32,
    ) -> bool {
        let (sequence, len) = (self.posted + 1, 8 + payload.len().next_multiple_of(8));
        let is_signalled = sequence - self.signalled >= self.signal_every;
        let is_clear = self.staged() == 0 && self.posted - self.completed < self.depth;
        let id = (RequestId::send(self.pair, sequence), is_signalled);
        let fits = len <= self.inline_bytes as usize;
        // SAFETY: The pair takes so many bytes inline.
        if !(is_clear && fits && unsafe { ring.send(head, payload, imm, id) }) {
            return false;
        }
        (self.posted, self.rung, self.doorbells) = (sequence, sequence, self.doorbells + 1);
        if is_signalled {
            self.signalled = sequence;
        }
        true
    }

    /// The most requests behind one doorbell.
    pub fn chain_len(&self) -> usize {
        self.chain.0.len()
    }

    /// Whether its WQEs are ours to write.
    pub fn is_direct(&self, queues: &mut dyn Queues) -> bool {
        queues.send_ring(self.pair).is_some()
    }

    /// On such a queue: rings what is staged, and then up to `most` of the reads or writes that `next`
    /// takes from `source`, with this lkey and rkey. There is room for them, and at least one. Says
    /// how many it took.
    #[inline(never)]
    pub fn post_directly<S: Clone>(
        &mut self,
        queues: &mut dyn Queues,
        most: usize,
        keys: [u32; 2],
        source: &mut S,
        mut next: impl FnMut(&mut S) -> Option<RdmaWqe>,
    ) -> Result<usize, Refused> {
        if self.staged() > 0 {
            self.ring(queues)?;
        }
        let id = |count| RequestId::send(self.pair, self.posted + count as u64);
        let (ring, most) = (queues.send_ring(self.pair), most.min(self.chain.0.len()));
        // A copy stays in registers.
        let mut rest = source.clone();
        // SAFETY: The caller of `post` has vouched for the memory.
        let count =
            ring.map_or(0, |ring| unsafe { ring.post_rdma(most, keys, id, || next(&mut rest)) });
        if count == 0 {
            return Err(Refused::FULL);
        }
        (*source, self.posted) = (rest, self.posted + count as u64);
        (self.rung, self.signalled) = (self.posted, self.posted);
        self.doorbells += 1;
        Ok(count)
    }

    /// Adds a read or a write, and asks for its completion.
    pub fn push_signalled(&mut self, opcode: Opcode, segment: Segment, remote: Keyed) {
        let entry = self.chain.entry(self.staged());
        self.push(opcode, segment, SendFlags::empty(), 0);
        // SAFETY: The entry is ours, and no provider is reading it.
        let request = unsafe { &mut (*entry).request };
        (request.remote_address, request.remote_key) = (remote.address, remote.key);
        self.signal_last();
    }

    /// Asks for the completion of the last request, if that still waits for the doorbell.
    #[inline]
    pub fn signal_last(&mut self) {
        if let Some(last) = self.staged().checked_sub(1) {
            // SAFETY: The entry is ours, and no provider is reading it.
            let request = unsafe { &mut (*self.chain.entry(last)).request };
            request.flags |= SendFlags::SIGNALLED;
            // Only a signalled request reports success, so the others need no sequence in their id.
            request.id = RequestId::send(self.pair, self.posted);
            self.signalled = self.posted;
        }
    }

    /// Adds to the immediate of the first staged request, which is a send.
    pub fn piggyback(&mut self, immediate: u32) {
        // SAFETY: The entry is ours, and no provider is reading it.
        let first = unsafe { &mut (*self.chain.entry(0)).request };
        debug_assert!(self.staged() > 0 && first.opcode == Opcode::SendWithImmediate);
        first.immediate = (u32::from_be(first.immediate) + immediate).to_be();
    }

    /// Hands the staged requests, of which there is at least one, to the NIC.
    #[inline]
    pub fn ring(&mut self, queues: &mut dyn Queues) -> Result<(), Refused> {
        if self.pair != Lane::Message as usize {
            self.signal_last();
        }
        let last = self.chain.entry(self.staged() - 1);
        self.rung = self.posted;
        self.doorbells += 1;
        // SAFETY: The chain ends at `last` for the length of the call. Its segments are the link's
        // slots, or memory for which the caller of `post` has vouched.
        unsafe {
            let next = std::mem::replace(&mut (*last).request.next, std::ptr::null_mut());
            let outcome = queues.post_send(self.pair, self.chain.entry(0).cast());
            (*last).request.next = next;
            outcome
        }
    }

    /// Forgets the staged requests. They never complete.
    pub fn discard(&mut self) {
        self.rung = self.posted;
    }

    /// Posts the last receive and the last request of a pair that is about to stop. Nothing more
    /// arrives through the pair once the one has been flushed, and nothing is under way once the
    /// other has completed, well or badly.
    pub fn post_markers(&mut self, queues: &mut dyn Queues) -> Result<(), Refused> {
        let id = RequestId::receive(self.pair, 0) | RequestId::MARKER;
        let (mut receive, mut send) =
            (ReceiveRequest { id, ..ReceiveRequest::EMPTY }, SendRequest::EMPTY);
        send.id = RequestId::send(self.pair, 0) | RequestId::MARKER;
        send.flags = SendFlags::SIGNALLED;
        // SAFETY: Each request stands alone and names no memory.
        unsafe {
            queues.post_receive(self.pair, &mut receive)?;
            queues.post_send(self.pair, &mut send)
        }
    }
}
