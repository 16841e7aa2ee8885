//! An engine's regions and pools: where their bytes come from. It runs on the caller's thread.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Engine;
use super::mrs::Role;
use super::register::{Backing, enrol, enrol_longer, with_released};
use crate::error::{Error, ErrorKind, Rejection, Result};
use crate::gpu::{self, Device};
use crate::memory::pool::{MAX_SLOT_BYTES, MAX_SLOTS};
use crate::memory::segments::MAX_SEGMENTS;
use crate::memory::{Place, Pool, Region};
use crate::sys::os::affinity;
use crate::sys::os::maps::Maps;
use crate::sys::os::memory::Mapping;

impl Engine {
    /// Allocates a region of zeroed memory. Peers on this host copy straight out of such memory.
    ///
    /// # Errors
    ///
    /// If there is not enough memory or no such GPU, and as for [`register`](Self::register).
    pub fn allocate(&self, len: u64, place: Place) -> Result<Region> {
        self.control.check("allocate a region")?;
        let backing = self.own_backing(len, place, Role::Region)?;
        // SAFETY: The backing owns the range.
        unsafe { enrol(&self.control, backing, Role::Region) }.map(Region::new)
    }

    /// Makes a region of the caller's memory. Whether it is host or GPU memory is detected.
    ///
    /// `owner` is whatever keeps the memory alive. It is dropped, on a thread of the engine, once
    /// the region and all its grants and operations have gone; or at once if this call fails.
    ///
    /// Memory that a NIC refuses still makes a region, which [says why](Region::nic_refusal).
    ///
    /// # Errors
    ///
    /// If the range is not mapped and writable, or the engine has `max_regions` already. Also if
    /// every NIC refuses host memory and verbs is the only transport, or refuses GPU memory under
    /// [`require_gpudirect`](crate::Builder::require_gpudirect).
    ///
    /// # Safety
    ///
    /// The `len` bytes at `pointer` are initialised, and stay valid until `owner` is dropped. No
    /// Rust reference covers bytes while an operation or a grant may write them, and no mutable one
    /// while an operation or a grant may read them.
    pub unsafe fn register(
        &self,
        pointer: *mut u8,
        len: u64,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: The caller vouches for the range.
        unsafe { self.register_segments(&[(pointer, len)], owner) }
    }

    /// As [`register`](Self::register), for memory that neither this engine nor a peer may write.
    ///
    /// # Errors
    ///
    /// As for `register`, except that the range need only be readable.
    ///
    /// # Safety
    ///
    /// As for `register`.
    pub unsafe fn register_read_only(
        &self,
        pointer: *const u8,
        len: u64,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: The caller vouches for the range.
        unsafe { self.register_segments_read_only(&[(pointer, len)], owner) }
    }

    /// Makes one region of many pointers and lengths, such as a cache with a tensor for each layer.
    ///
    /// Its offsets are those of the segments laid end to end, in this order, with no padding. They
    /// may be empty, and may share bytes. Reads, writes and local copies cross from one segment to
    /// the next; the memory of a message lies within one. All else is as for
    /// [`register`](Self::register).
    ///
    /// # Errors
    ///
    /// If there are more than 2^20 segments, or they are neither all host memory nor all on one
    /// GPU, and as for `register`.
    ///
    /// # Safety
    ///
    /// As for `register`, for every segment.
    pub unsafe fn register_segments(
        &self,
        segments: &[(*mut u8, u64)],
        owner: impl Send + 'static,
    ) -> Result<Region> {
        let ranges = segments.iter().map(|&(pointer, len)| (pointer as u64, len));
        let backing = self.callers_backing(ranges, Box::new(owner), Role::Region)?;
        // SAFETY: The caller vouches for the ranges.
        unsafe { enrol(&self.control, backing, Role::Region) }.map(Region::new)
    }

    /// As [`register_segments`](Self::register_segments), for memory that neither this engine nor
    /// a peer may write.
    ///
    /// # Errors
    ///
    /// As for `register_segments`, except that the segments need only be readable.
    ///
    /// # Safety
    ///
    /// As for `register_segments`.
    pub unsafe fn register_segments_read_only(
        &self,
        segments: &[(*const u8, u64)],
        owner: impl Send + 'static,
    ) -> Result<Region> {
        let ranges = segments.iter().map(|&(pointer, len)| (pointer as u64, len));
        let backing = self.callers_backing(ranges, Box::new(owner), Role::ReadOnlyRegion)?;
        // SAFETY: The caller vouches for the ranges.
        unsafe { enrol(&self.control, backing, Role::ReadOnlyRegion) }.map(Region::new)
    }

    /// Makes a region of each pointer and length, in order, or none. One that this process cannot
    /// write is [read-only](Region::is_read_only). Each region keeps a clone of `owner`.
    ///
    /// Before Linux 6.11 every registration reads the process's list of mappings, and this call
    /// reads it once for all.
    ///
    /// # Errors
    ///
    /// As for [`register_read_only`](Self::register_read_only).
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), for every range.
    pub unsafe fn register_each(
        &self,
        ranges: &[(*mut u8, u64)],
        owner: impl Clone + Send + 'static,
    ) -> Result<Vec<Region>> {
        self.control.check("register memory")?;
        let mut maps = Maps::open();
        let one = |&(pointer, len): &(*mut u8, u64)| {
            let (place, range) = (gpu::locate(pointer as u64, len)?, (pointer as u64, len));
            let is_writable = place != Place::Host || maps.check(range, false)?;
            let role = if is_writable { Role::Region } else { Role::ReadOnlyRegion };
            let owner = Box::new(owner.clone());
            let backing = Backing { place, ranges: vec![range], owner, memfd: None };
            // SAFETY: The caller vouches for the range.
            unsafe { enrol(&self.control, backing, role) }.map(Region::new)
        };
        ranges.iter().map(one).collect()
    }

    /// Gives a region more segments at its end, as when an allocator has mapped more memory, and
    /// returns the longer region. Only the new bytes are registered and locked.
    ///
    /// `region` and its clones keep their length, and their grants and operations go on. All else
    /// is as if the result were one more clone: a [`close`](Region::close) of any ends the grants
    /// of all, and so does dropping the last. A read-only region stays so.
    ///
    /// # Errors
    ///
    /// If the region is closed or of another engine, the segments are not where it is, and as for
    /// [`register_segments`](Self::register_segments).
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), for every segment.
    pub unsafe fn grow(
        &self,
        region: &Region,
        segments: &[(*mut u8, u64)],
        owner: impl Send + 'static,
    ) -> Result<Region> {
        let old = region.memory();
        if old.engine != self.control.workers.id {
            return Err(Rejection::ForeignHandle.into());
        }
        let role = if old.writable { Role::Region } else { Role::ReadOnlyRegion };
        let ranges = segments.iter().map(|&(pointer, len)| (pointer as u64, len));
        let more = self.callers_backing(ranges, Box::new(owner), role)?;
        if more.ranges[0].1 == 0 {
            return Ok(region.clone());
        }
        let invalid = |cause| Error::new(ErrorKind::InvalidInput, "grow a region", cause);
        if old.len > 0 && more.place != old.start.place {
            let (was, is) = (name(old.start.place), name(more.place));
            return Err(invalid(format!("it is on {was}, and the new memory on {is}")));
        }
        let mut whole: Vec<_> = old.view(0).parts(old.len).collect();
        more.ranges.iter().for_each(|&range| append(&mut whole, more.place, range));
        // SAFETY: The caller vouches for the ranges.
        let longer = unsafe { enrol_longer(&self.control, (old, more), role, whole) }?;
        region.grown(longer).ok_or_else(|| invalid("it is closed".into()))
    }

    /// Makes a region of these bytes. A `Vec<u8>` or a `Box<[u8]>` is not copied.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register).
    pub fn adopt(&self, bytes: impl Into<Vec<u8>>) -> Result<Region> {
        let mut bytes = bytes.into();
        // SAFETY: The vector is its own owner, and nothing else can reach its bytes any more.
        unsafe { self.register(bytes.as_mut_ptr(), bytes.len() as u64, bytes) }
    }

    /// Allocates a pool of zeroed buffers.
    ///
    /// # Errors
    ///
    /// If a slot would be empty or reach 1 TiB, or there would be none or more than 2^24, and as
    /// for [`allocate`](Self::allocate).
    pub fn pool(&self, slots: usize, slot_bytes: usize, place: Place) -> Result<Pool> {
        self.control.check("allocate a pool")?;
        check_slots(slots as u64, slot_bytes)?;
        let len = (slots as u64).saturating_mul(slot_bytes as u64);
        let backing = self.own_backing(len, place, Role::Pool)?;
        // SAFETY: The backing owns the range.
        unsafe { enrol(&self.control, backing, Role::Pool) }
            .and_then(|memory| Pool::new(memory, slot_bytes))
    }

    /// Cuts the caller's host or GPU memory into as many buffers as fit.
    ///
    /// # Errors
    ///
    /// As for [`pool`](Self::pool) and [`register`](Self::register).
    ///
    /// # Safety
    ///
    /// The `len` bytes at `pointer` are initialised, stay valid until `owner` is dropped, and are
    /// reached only through the pool's buffers until then.
    pub unsafe fn pool_in(
        &self,
        pointer: *mut u8,
        len: u64,
        slot_bytes: usize,
        owner: impl Send + 'static,
    ) -> Result<Pool> {
        check_slots(len.checked_div(slot_bytes as u64).unwrap_or(0), slot_bytes)?;
        let backing =
            self.callers_backing([(pointer as u64, len)].into_iter(), Box::new(owner), Role::Pool)?;
        // SAFETY: The caller vouches for the range.
        unsafe { enrol(&self.control, backing, Role::Pool) }
            .and_then(|memory| Pool::new(memory, slot_bytes))
    }

    fn callers_backing(
        &self,
        given: impl ExactSizeIterator<Item = (u64, u64)>,
        owner: Box<dyn Send>,
        role: Role,
    ) -> Result<Backing> {
        self.control.check("register memory")?;
        let (place, ranges) = merge(given)?;
        if place == Place::Host {
            let (mut maps, must_write) = (Maps::open(), role != Role::ReadOnlyRegion);
            ranges.iter().try_for_each(|&range| maps.check(range, must_write).map(drop))?;
        }
        Ok(Backing { place, ranges, owner, memfd: None })
    }

    fn own_backing(&self, len: u64, place: Place, role: Role) -> Result<Backing> {
        with_released(&self.control, || {
            let (address, owner, memfd): (_, Box<dyn Send>, _) = match place {
                Place::Gpu(ordinal) => {
                    let allocation = Device::open(ordinal)?.allocate(len)?;
                    (allocation.address(), Box::new(allocation), None)
                }
                Place::Host => {
                    let (mapping, memfd) = match role {
                        Role::Pool => (Mapping::anonymous(len as usize)?, None),
                        _ => {
                            let (mut mapping, memfd) =
                                Mapping::shared("spinlane-region", len as usize)?;
                            let memfd = Arc::new(memfd);
                            mapping.show_to_children(memfd.clone());
                            (mapping, Some(memfd))
                        }
                    };
                    self.populate_near_nics(&mapping)?;
                    (mapping.range().0, Box::new(mapping), memfd)
                }
            };
            Ok(Backing { place, ranges: vec![(address, len)], owner, memfd })
        })
    }

    /// A page comes from the NUMA node of the thread that first touches it.
    fn populate_near_nics(&self, mapping: &Mapping) -> Result<()> {
        let near: BTreeSet<usize> =
            self.control.nics.iter().flat_map(|nic| &nic.cores).copied().collect();
        if (1..self.control.cores.len()).contains(&near.len()) {
            let populate = || {
                affinity::spread(&Vec::from_iter(near));
                mapping.populate()
            };
            let outcome = std::thread::scope(|scope| {
                let thread = std::thread::Builder::new().name("spinlane-map".into());
                thread.spawn_scoped(scope, populate).ok()?.join().ok()
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        mapping.populate()
    }
}

/// Where segments live, and what is left of them once neighbours are merged and empty ones dropped.
/// That is at least one, which is empty only if it is alone.
fn merge(given: impl ExactSizeIterator<Item = (u64, u64)>) -> Result<(Place, Vec<(u64, u64)>)> {
    let action = format!("register {} segments", given.len());
    if given.len() > MAX_SEGMENTS {
        let cause = format!("a region has at most {MAX_SEGMENTS}");
        return Err(Error::new(ErrorKind::Limit, action, cause).remedy("make several regions"));
    }
    let mut given = given.peekable();
    let first_address = given.peek().map_or(0, |&(address, _)| address);
    let (mut first, mut ranges) = (None, Vec::<(u64, u64)>::new());
    for (number, (address, len)) in given.enumerate().filter(|(_, (_, len))| *len > 0) {
        let place = gpu::locate(address, len)?;
        let (first_number, first_place) = *first.get_or_insert((number, place));
        if place != first_place {
            let (was, is) = (name(first_place), name(place));
            let cause = format!("segment {first_number} is on {was}, and segment {number} on {is}");
            return Err(Error::new(ErrorKind::InvalidInput, action, cause)
                .remedy("make a region for each device"));
        }
        append(&mut ranges, place, (address, len));
    }
    Ok(match first {
        Some((_, place)) => (place, ranges),
        None => (gpu::locate(first_address, 0)?, vec![(first_address, 0)]),
    })
}

/// Adds a segment, or makes the last one longer.
fn append(ranges: &mut Vec<(u64, u64)>, place: Place, (address, len): (u64, u64)) {
    match ranges.last_mut() {
        Some(last)
            if last.0 + last.1 == address
                && (place == Place::Host || !gpu::starts_allocation(address)) =>
        {
            last.1 += len;
        }
        _ => ranges.push((address, len)),
    }
}

fn name(place: Place) -> String {
    match place {
        Place::Host => "the host".to_owned(),
        Place::Gpu(ordinal) => format!("GPU {ordinal}"),
    }
}

fn check_slots(slots: u64, slot_bytes: usize) -> Result<()> {
    if (1..=MAX_SLOT_BYTES).contains(&slot_bytes) && (1..=MAX_SLOTS as u64).contains(&slots) {
        return Ok(());
    }
    let action = format!("make a pool of {slots} slots of {slot_bytes} bytes");
    let cause =
        format!("a pool has 1 to {MAX_SLOTS} slots, of at least 1 byte and less than 1 TiB");
    Err(Error::new(ErrorKind::InvalidInput, action, cause))
}
