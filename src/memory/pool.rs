//! Pools: one registered allocation, cut into slots that circulate in a lock-free ring.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::Place;
use super::region::Memory;
use super::room::check_room;
use crate::error::{Error, ErrorKind, Rejection, Result};
use crate::sync::ring::SlotRing;

/// No pool has more slots.
pub(crate) const MAX_SLOTS: usize = 1 << SLOT_BITS;
const SLOT_BITS: u32 = 24;

/// No slot is larger.
pub(crate) const MAX_SLOT_BYTES: usize = (1 << (u64::BITS - SLOT_BITS)) - 1;

/// Buffers of one size, in memory that was registered once. Clones share the buffers.
#[derive(Clone)]
pub struct Pool(Arc<Slots>);

struct Slots {
    memory: Arc<Memory>,
    free: SlotRing,
    slot_bytes: usize,
}

impl Pool {
    /// Cuts writable `memory` into as many slots as fit: at least 1, and at most [`MAX_SLOTS`].
    pub(crate) fn new(memory: Arc<Memory>, slot_bytes: usize) -> Result<Self> {
        let slots = memory.len / slot_bytes as u64;
        assert!(
            memory.writable
                && slot_bytes <= MAX_SLOT_BYTES
                && (1..=MAX_SLOTS as u64).contains(&slots)
        );
        let ring_bytes = slots.next_power_of_two() as usize * size_of::<u64>();
        check_room(ring_bytes, "make a pool", "ask for fewer slots")?;
        Ok(Self(Arc::new(Slots { memory, free: SlotRing::new(slots as u32), slot_bytes })))
    }

    /// Leases a buffer, with its length set to its capacity. It takes no lock and allocates nothing.
    ///
    /// # Errors
    ///
    /// [`Rejection::PoolEmpty`] while every buffer is leased.
    #[inline]
    pub fn take(&self) -> Result<Buf, Rejection> {
        let slot = self.0.free.take().ok_or(Rejection::PoolEmpty)?;
        Ok(Buf {
            slots: Arc::clone(&self.0),
            word: (self.0.slot_bytes as u64) << SLOT_BITS | u64::from(slot),
        })
    }

    /// The capacity of each buffer.
    pub fn slot_bytes(&self) -> usize {
        self.0.slot_bytes
    }

    /// How many buffers are free at this moment.
    pub fn available(&self) -> usize {
        self.0.free.len()
    }

    /// Where the buffers live.
    pub fn place(&self) -> Place {
        self.0.memory.start.place
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({:?} in slots of {})", self.0.memory, self.0.slot_bytes)
    }
}

/// The unique lease of one slot of a [`Pool`]. Dropping it returns the slot.
///
/// It moves into an operation and comes back in the [completion](crate::Completion::buf), so it
/// cannot be touched while it is in flight:
///
/// ```compile_fail,E0382
/// # use spinlane::*;
/// # fn f(port: &mut Port, peer: &Peer, mut buf: Buf) {
/// let token = port.submit(Message::new(peer, buf));
/// buf.as_mut_slice().unwrap()[0] = 1;
/// # }
/// ```
///
/// Nor can a slice of it outlive the submission:
///
/// ```compile_fail,E0505
/// # use spinlane::*;
/// # fn f(port: &mut Port, buf: Buf) {
/// let bytes = buf.as_slice().unwrap();
/// let token = port.submit(Receive::new(buf));
/// println!("{}", bytes[0]);
/// # }
/// ```
pub struct Buf {
    slots: Arc<Slots>,
    /// The length above the slot's number. In two words a buffer moves in registers, where a third
    /// would have it written in parts and read whole, which stalls.
    word: u64,
}

impl Buf {
    #[inline(always)]
    fn slot(&self) -> u32 {
        self.word as u32 % MAX_SLOTS as u32
    }

    /// `len` is at most the capacity.
    #[inline(always)]
    fn store_len(&mut self, len: usize) {
        self.word = (len as u64) << SLOT_BITS | u64::from(self.slot());
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Memory {
        &self.slots.memory
    }

    /// Where the slot starts in the pool's memory.
    #[inline]
    pub(crate) fn offset(&self) -> u64 {
        u64::from(self.slot()) * self.slots.slot_bytes as u64
    }

    /// A message is never longer than the buffer that took it.
    #[inline(always)]
    pub(crate) fn set_received_len(&mut self, len: usize) {
        self.store_len(len.min(self.capacity()));
    }

    /// The bytes that a send, write or read moves. A receive sets it to the message's length.
    #[inline]
    pub fn len(&self) -> usize {
        (self.word >> SLOT_BITS) as usize
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the slot, and of the longest message that a receive can take.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.slots.slot_bytes
    }

    /// Sets the length, and leaves the bytes as they are.
    ///
    /// # Errors
    ///
    /// [`Rejection::LocalRange`] if it is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Rejection> {
        if len > self.capacity() {
            return Err(Rejection::LocalRange);
        }
        self.store_len(len);
        Ok(())
    }

    /// Where the buffer lives.
    #[inline]
    pub fn place(&self) -> Place {
        self.memory().start.place
    }

    /// The first byte: a host pointer, or a CUDA device pointer.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        (self.memory().start.address + self.offset()) as *mut u8
    }

    /// The first [`len`](Self::len) bytes, unless they are on a GPU.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: The lease is unique and not in flight, no peer has rights to a pool, and the
        // pool's memory is initialised and lives as long as `self`.
        (self.place() == Place::Host)
            .then(|| unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) })
    }

    /// The first [`len`](Self::len) bytes, unless they are on a GPU.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: As in `as_slice`, and `self` is borrowed uniquely.
        (self.place() == Place::Host)
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) })
    }

    /// Copies `bytes` in and sets the length to theirs. To a GPU this blocks until they are there.
    ///
    /// # Errors
    ///
    /// If they do not fit, or the GPU fails.
    pub fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() > self.capacity() {
            let action = format!("fill a buffer with {} bytes", bytes.len());
            let cause = format!("its capacity is {}", self.capacity());
            return Err(Error::new(ErrorKind::InvalidInput, action, cause));
        }
        self.memory().write(self.offset(), bytes)?;
        self.store_len(bytes.len());
        Ok(())
    }

    /// A copy of the first [`len`](Self::len) bytes, from the host or from a GPU.
    ///
    /// # Errors
    ///
    /// If there is not enough memory, or the GPU fails.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len()).map_err(|cause| {
            Error::new(ErrorKind::OutOfMemory, format!("copy {self:?} out"), cause)
        })?;
        bytes.resize(self.len(), 0);
        self.memory().read(self.offset(), &mut bytes)?;
        Ok(bytes)
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        self.slots.free.give(self.slot());
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} of {} bytes, {:?})", self.len(), self.capacity(), self.place())
    }
}
