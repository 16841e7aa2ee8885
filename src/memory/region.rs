//! Regions: memory that peers may read and write.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::grants::Grants;
use super::id::Id;
use super::keys::{Keyed, Keys, OnNic};
use super::segments::{MAX_SEGMENTS, Segments, View};
use super::{Place, Site, Spot};
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::sync::lock;
use crate::sys::{self, copy::copy_shared, os::fork};

/// Tells the engines of one process apart, so that a foreign handle is refused.
pub(crate) type EngineId = u32;

/// The engine's side of a memory: its registrations and its owner, released when this is dropped.
///
/// That happens on whichever caller's thread lets go last, and never on a worker's.
pub(crate) trait Keeper: Any + Send + Sync {
    /// Drops the memory's registration on a NIC that has been reopened. All memories do so before
    /// any registers again, since some share MRs.
    fn deregister(&self, _nic: usize) {}

    /// Makes a new one, and replaces the memory's keys.
    fn register_again(&self, _memory: &Memory, _nic: usize) {}

    /// How much of a GPU its engine lets a local copy take for staging.
    fn staging_bytes(&self) -> u64 {
        0
    }
}

/// What a region or a pool is made of. Operations and grants keep it alive.
///
/// It is aligned away from its reference counts: ports change those while workers read this.
#[repr(align(128))]
pub(crate) struct Memory {
    pub engine: EngineId,
    /// The fork generation of the process that made it.
    pub fork: u32,
    pub id: Id,
    /// The first byte. [`view`](Self::view) finds the others.
    pub start: Spot,
    pub site: Site,
    /// Only if there are several.
    pub segments: Option<Segments>,
    /// What each MR covers, only if some segment has several.
    pub mrs: Option<Segments>,
    pub len: u64,
    pub writable: bool,
    /// Whether a peer on this host might be able to map it: a memfd, or GPU memory of a region.
    pub exportable: bool,
    pub lkeys: Keys,
    pub rkeys: Keys,
    /// Why some of the engine's NICs gave it no keys.
    pub refusal: Option<String>,
    pub grants: Grants,
    pub keeper: Box<dyn Keeper>,
}

impl Memory {
    /// Its bytes from `offset` on.
    #[inline(always)]
    pub fn view(&self, offset: u64) -> View<'_> {
        let several = |segments| View::of(segments, self.start.place);
        self.segments.as_ref().map_or(self.start.into(), several).skip(offset)
    }

    /// As [`view`](Self::view), with a segment for each MR. Keys are counted by these.
    #[inline]
    pub fn mr_view(&self, offset: u64) -> View<'_> {
        let cut = |mrs| View::of(mrs, self.start.place).skip(offset);
        self.mrs.as_ref().map_or_else(|| self.view(offset), cut)
    }

    /// Its bytes from `offset` on, for the requests of a NIC that has keys.
    #[inline]
    pub fn on_nic(&self, nic: usize, offset: u64) -> OnNic<'_> {
        self.lkeys.on_nic(nic, self.mr_view(0)).skip(offset)
    }

    /// For a descriptor on verbs: each NIC's key to the bytes from `offset` on. Where that is not
    /// one for each, it gives none, and says whether the peer should ask for the table.
    pub fn keys_from(&self, offset: u64, nic_count: usize) -> (Vec<Keyed>, bool) {
        let nics = self.rkeys.nics();
        let one = |nic: usize| {
            let has_keys = nics & 1 << nic != 0;
            has_keys.then(|| self.rkeys.on_nic(nic, self.mr_view(0)).skip(offset).only_key())?
        };
        match (0..nic_count).map(one).collect() {
            Some(keys) => (keys, false),
            None => (Vec::new(), nics != 0),
        }
    }

    /// Checks a caller's own access to `len` bytes at `offset`, and says where they are.
    pub fn reach(&self, offset: u64, len: u64, writing: bool) -> Result<View<'_>> {
        if self.fork != fork::generation() {
            return Err(Rejection::Forked.into());
        }
        if writing && !self.writable {
            return Err(Rejection::ReadOnly.into());
        }
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let action = format!("reach {len} bytes at offset {offset}");
            let cause = format!("the memory is {} bytes long", self.len);
            return Err(Error::new(ErrorKind::InvalidInput, action, cause));
        }
        Ok(self.view(offset))
    }

    pub fn read(&self, offset: u64, mut into: &mut [u8]) -> Result<()> {
        let view = self.reach(offset, into.len() as u64, false)?;
        for (address, len) in view.parts(into.len() as u64) {
            let part;
            (part, into) = into.split_at_mut(len as usize);
            match view.place {
                Place::Gpu(ordinal) => sys::cuda::read(ordinal, address, part)?,
                // SAFETY: `reach` checked the range, and `self` keeps it mapped.
                Place::Host => unsafe { copy_shared(address as _, part.as_mut_ptr(), part.len()) },
            }
        }
        Ok(())
    }

    pub fn write(&self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let view = self.reach(offset, bytes.len() as u64, true)?;
        for (address, len) in view.parts(bytes.len() as u64) {
            let part;
            (part, bytes) = bytes.split_at(len as usize);
            match view.place {
                Place::Gpu(ordinal) => sys::cuda::write(ordinal, address, part)?,
                // SAFETY: As in `read`, and `reach` checked that it is writable.
                Place::Host => unsafe { copy_shared(part.as_ptr(), address as _, part.len()) },
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x} ({:?})", self.len, self.start.address, self.start.place)
    }
}

/// Registered memory that peers can be granted: a KV cache, or a model's weights.
///
/// A peer may write it at any time, so safe code only copies in and out. Copies, operations and
/// peers may race for the same bytes: each byte then has one of the values written to it.
///
/// Clones share the memory. Dropping the last one revokes all of its grants, and its owner is released after those
/// revocations and all operations that use it have completed. To wait for the revocations,
/// [`close`](Self::close) it.
#[derive(Clone, Debug)]
pub struct Region {
    /// Dropped first, so that the memory is still there for its revocations.
    family: Arc<Family>,
    memory: Arc<Memory>,
}

impl Region {
    /// The most segments that one registration takes.
    pub const MAX_SEGMENTS: usize = MAX_SEGMENTS;

    pub(crate) fn new(memory: Arc<Memory>) -> Self {
        Self { family: Arc::new(Family::new(&memory)), memory }
    }

    /// The same region over a longer memory, unless it is closed.
    pub(crate) fn grown(&self, memory: Arc<Memory>) -> Option<Self> {
        self.family.add(&memory).then(|| Self { family: self.family.clone(), memory })
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.memory().len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether neither this engine nor a peer may write it.
    pub fn is_read_only(&self) -> bool {
        !self.memory().writable
    }

    /// Where the memory lives.
    pub fn place(&self) -> Place {
        self.memory().start.place
    }

    /// The first byte: a host pointer, or a CUDA device pointer. Only in a region of one
    /// [segment](Self::segments) do all the others follow it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory().start.address as *mut u8
    }

    /// The pointer and the length of each segment, in order, once neighbours are merged and empty
    /// ones left out.
    pub fn segments(&self) -> impl Iterator<Item = (*mut u8, u64)> {
        self.memory().view(0).parts(self.len()).map(|(address, len)| (address as *mut u8, len))
    }

    /// Why some of the engine's NICs refused to register this memory, if any did.
    ///
    /// Over verbs the region takes the links of the other NICs, and with none of those the
    /// [packed path](crate::Path::Packed).
    pub fn nic_refusal(&self) -> Option<&str> {
        self.memory().refusal.as_deref()
    }

    /// A part of the region, for a grant or an operation, which checks its bounds.
    pub fn slice(&self, bytes: impl RangeBounds<u64>) -> Slice<'_> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Slice { memory: self.memory(), start, end }
    }

    /// Revokes every grant that was ever made of the region, dropped ones too, and waits until no
    /// byte of them can land. From now on new grants are refused, through any clone.
    ///
    /// The memory stays valid, and the caller's own operations on it go on. As with
    /// [`Grant::revoke`](crate::Grant::revoke), it needs no port and works in every state.
    ///
    /// # Errors
    ///
    /// As for `Grant::revoke`. After [`Fault::TimedOut`], call it again.
    pub fn close(&self, timeout: Duration) -> Result<(), Fault> {
        self.family.close(timeout)
    }

    /// Copies bytes out, starting at `offset`. From GPU memory this blocks until they are there.
    ///
    /// # Errors
    ///
    /// If the range is not inside the region, or the GPU fails.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.memory().read(offset, into)
    }

    /// Copies bytes in, starting at `offset`. To GPU memory this blocks until they are there.
    ///
    /// # Errors
    ///
    /// If the range is not inside the region, the region is read-only, or the GPU fails.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.memory().write(offset, bytes)
    }
}

/// A region, its clones, and the longer regions that have grown from it. Dropping it revokes the
/// grants of all.
#[derive(Debug)]
struct Family {
    /// The fork generation of the process that made it.
    fork: u32,
    members: Mutex<Members>,
}

#[derive(Debug)]
struct Members {
    /// A grant keeps its memory until it is quiet, so one that has gone needs no revocation.
    memories: Vec<Weak<Memory>>,
    is_closed: bool,
}

impl Family {
    fn new(first: &Arc<Memory>) -> Self {
        let members = Members { memories: vec![Arc::downgrade(first)], is_closed: false };
        Self { fork: first.fork, members: Mutex::new(members) }
    }

    /// Returns `false` if the region is closed.
    #[must_use]
    fn add(&self, memory: &Arc<Memory>) -> bool {
        let mut members = lock(&self.members);
        members.memories.retain(|member| member.strong_count() > 0);
        members.memories.push(Arc::downgrade(memory));
        !members.is_closed
    }

    fn revoke_all(&self) -> Vec<Arc<Memory>> {
        let mut members = lock(&self.members);
        members.is_closed = true;
        let memories: Vec<_> = members.memories.iter().filter_map(Weak::upgrade).collect();
        drop(members);
        memories.iter().for_each(|memory| drop(memory.grants.revoke_all()));
        memories
    }

    /// See [`Region::close`].
    fn close(&self, timeout: Duration) -> Result<(), Fault> {
        if self.fork != fork::generation() {
            return Err(Fault::Shutdown);
        }
        let (start, mut outcome) = (Instant::now(), Ok(()));
        for memory in self.revoke_all() {
            match memory.grants.close(timeout.saturating_sub(start.elapsed())) {
                Err(Fault::TimedOut) => return Err(Fault::TimedOut),
                closed => outcome = outcome.and(closed),
            }
        }
        outcome
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        if self.fork == fork::generation() {
            self.revoke_all();
        }
    }
}

/// A range of a [`Region`], made by [`Region::slice`]. A `&Region` converts to all of it.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub(crate) memory: &'a Arc<Memory>,
    start: u64,
    end: u64,
}

impl Slice<'_> {
    /// The offset and the length, if they are inside the region.
    #[inline]
    pub(crate) fn bounds(&self) -> Result<(u64, u64), Rejection> {
        let inside = self.start <= self.end && self.end <= self.memory.len;
        inside.then(|| (self.start, self.end - self.start)).ok_or(Rejection::LocalRange)
    }
}

impl<'a> From<&'a Region> for Slice<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        Self { memory: region.memory(), start: 0, end: region.len() }
    }
}
