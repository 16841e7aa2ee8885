//! A memory's MRs on each NIC, and the indirect key over them. Any cold thread may use them.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};

use crate::control::OpenNic;
use crate::error::{Error, ErrorKind, Result, Size};
use crate::gpu::Device;
use crate::memory::Place;
use crate::memory::keys::Keys;
use crate::memory::segments::MAX_SEGMENTS;
use crate::sync::lock;
use crate::transport::{Registration, Source};

/// What memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Region,
    ReadOnlyRegion,
    /// No peer ever reaches it.
    Pool,
}

/// The memory of one call. A region that has grown has several, and shares the older ones, with
/// their MRs, with what it was before.
pub(super) struct Block {
    place: Place,
    role: Role,
    /// The address and the length of each MR.
    pub ranges: Vec<(u64, u64)>,
    /// By NIC: the MRs, while some memory has them.
    made: Mutex<Vec<Weak<Vec<Registration>>>>,
    _owner: Mutex<Owner>,
}

impl Block {
    /// # Safety
    ///
    /// The ranges may be read, and unless they are read-only written, until `owner` is dropped.
    pub unsafe fn new(
        nics: &[OpenNic],
        (place, role): (Place, Role),
        ranges: &[(u64, u64)],
        owner: Box<dyn Send>,
    ) -> Self {
        let largest = nics.iter().map(|nic| nic.verbs().port().max_registration_bytes()).min();
        let ranges = largest.and_then(|bytes| cut(ranges, bytes)).unwrap_or_else(|| ranges.into());
        let made = Mutex::new(nics.iter().map(|_| Weak::new()).collect());
        Self { place, role, ranges, made, _owner: Mutex::new(Owner(Some(owner))) }
    }

    /// Makes the next memory that asks register it anew.
    pub fn forget(&self, nic: usize) {
        lock(&self.made)[nic] = Weak::new();
    }

    /// Whoever takes the MRs drops them before the block.
    fn mrs(&self, index: usize, nic: &OpenNic) -> Result<Arc<Vec<Registration>>> {
        let made = &mut lock(&self.made)[index];
        if let Some(shared) = made.upgrade() {
            return Ok(shared);
        }
        let one = |&(address, len): &(u64, u64)| {
            let Place::Gpu(ordinal) = self.place else {
                // SAFETY: The owner keeps the memory.
                return unsafe { register(nic, Source::Host { address, len }, self.role) };
            };
            let device = Device::open(ordinal)?;
            if let Some(cause) = device.unfit_for_nics(address, len)? {
                return Err(no_gpudirect(len, cause));
            }
            let dma_buf = device.dma_buf(address, len);
            let dma_buf = dma_buf.as_ref().map(|buf| (buf.fd.as_fd(), buf.offset));
            // SAFETY: The owner keeps the memory.
            unsafe { directly(nic, (address, len), dma_buf, self.role) }
        };
        let new = Arc::new(self.ranges.iter().map(one).collect::<Result<_>>()?);
        *made = Arc::downgrade(&new);
        Ok(new)
    }
}

/// Cuts the ranges that are too long for an MR, at round addresses, so that few pieces straddle a
/// cut. `None` if that makes too many.
fn cut(ranges: &[(u64, u64)], largest_bytes: u64) -> Option<Vec<(u64, u64)>> {
    let (step, mut parts) = (1 << largest_bytes.checked_ilog2()?, Vec::with_capacity(ranges.len()));
    for &(mut address, mut left) in ranges {
        let is_long = left > largest_bytes;
        loop {
            let len = if is_long { left.min(step - address % step) } else { left };
            parts.push((address, len));
            (address, left) = (address + len, left - len);
            if parts.len() > MAX_SEGMENTS {
                return None;
            }
            if left == 0 {
                break;
            }
        }
    }
    Some(parts)
}

/// What one NIC has of a memory, in the order in which it is dropped. A NIC that refused has nothing.
#[derive(Default)]
pub(super) struct Mrs {
    indirect: Option<Registration>,
    by_block: Vec<Arc<Vec<Registration>>>,
}

impl Mrs {
    /// # Safety
    ///
    /// The result is dropped before the blocks.
    pub unsafe fn new(blocks: &[Arc<Block>], index: usize, nic: &OpenNic) -> Result<Self> {
        let by_block = blocks.iter().map(|block| block.mrs(index, nic)).collect::<Result<_>>()?;
        let mut this = Self { indirect: None, by_block };
        let lengths = blocks.iter().flat_map(|block| &block.ranges).map(|range| range.1);
        let parts: Vec<_> = this.each().map(Registration::local).zip(lengths).collect();
        if parts.len() > 1 {
            let role = blocks[0].role;
            // SAFETY: The key is dropped before the MRs, which have these rights.
            this.indirect = unsafe {
                nic.verbs().indirect_key(&parts, role != Role::ReadOnlyRegion, role != Role::Pool)
            };
        }
        Ok(this)
    }

    fn each(&self) -> impl Iterator<Item = &Registration> {
        self.by_block.iter().flat_map(|mrs| mrs.iter())
    }

    pub fn publish(&self, [lkeys, rkeys]: [&Keys; 2], nic: usize) {
        let sides: [(_, fn(&_) -> _); 2] =
            [(lkeys, Registration::local), (rkeys, Registration::remote)];
        for (keys, keyed) in sides {
            keys.set_indirect(nic, self.indirect.as_ref().map(keyed));
            keys.set(nic, Vec::from_iter(self.each().map(|mr| keyed(mr).key)).into_iter());
        }
    }
}

/// # Safety
///
/// The memory is as [`Block::new`] needs it while the registration lives.
unsafe fn register(nic: &OpenNic, source: Source<'_>, role: Role) -> Result<Registration> {
    // SAFETY: The caller vouches for the memory.
    unsafe { nic.verbs().register(source, role != Role::ReadOnlyRegion, role != Role::Pool) }
}

/// Registers GPU memory by its dma-buf, else by nvidia-peermem.
///
/// # Safety
///
/// As for [`register`]. The dma-buf holds the range at this offset.
pub(super) unsafe fn directly(
    nic: &OpenNic,
    (address, len): (u64, u64),
    dma_buf: Result<(BorrowedFd<'_>, u64), &Error>,
    role: Role,
) -> Result<Registration> {
    // SAFETY: The caller vouches for the memory.
    let register = |source| unsafe { register(nic, source, role) };
    let source = |(fd, offset)| Source::DmaBuf { fd, offset, len, iova: address };
    dma_buf.map_err(Error::clone).map(source).and_then(register).or_else(|first| {
        tracing::debug!(error = %first, "trying nvidia-peermem in place of a dma-buf");
        register(Source::PeerMemory { address, len }).map_err(|second| {
            no_gpudirect(
                len,
                &format!("dma-buf failed ({first}), and so did nvidia-peermem ({second})"),
            )
        })
    })
}

pub(super) fn no_gpudirect(len: u64, cause: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("use GPUDirect for {}", Size(len)), cause)
}

/// A caller's value, whose drop may panic.
struct Owner(Option<Box<dyn Send>>);

impl Drop for Owner {
    fn drop(&mut self) {
        if catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))).is_err() {
            tracing::error!("the owner of registered memory panicked as it was dropped");
        }
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_ranges_that_are_too_long_are_cut() {
        let parts = cut(&[(100, 5000), (4000, 9000), (7, 0)], 5000).unwrap();
        assert_eq!(
            parts,
            [(100, 5000), (4000, 96), (4096, 4096), (8192, 4096), (12_288, 712), (7, 0)]
        );
        assert_eq!(cut(&[(1 << 40, 1 << 45)], u64::MAX).unwrap(), [(1 << 40, 1 << 45)]);
        assert_eq!([0, 4096].map(|largest| cut(&[(0, 1 << 45)], largest)), [None, None]);
    }
}
