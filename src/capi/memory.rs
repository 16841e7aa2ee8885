//! Regions, pools and buffers. Any thread may call these.

use std::ffi::{c_char, c_void};

use super::arguments::{Growing, array, bytes_mut, describe, give_text};
use super::failure::{Outcome, call, failure, invalid};
use super::handle::{get, make, spinlane_buffer, spinlane_engine, spinlane_pool, spinlane_region};
use super::status::*;
use crate::{Buf, Place, Region, Slice};

/// The place of host memory. That of GPU memory is its CUDA ordinal.
pub const SPINLANE_HOST: i32 = -1;
/// As a length: from the offset to the end of the region.
pub const SPINLANE_REST: u64 = 0xffff_ffff_ffff_ffff;
/// Neither this engine nor a peer may write the memory.
pub const SPINLANE_REGISTER_READ_ONLY: u32 = 1;

/// Told that the engine has finished with the caller's memory. It must not throw or wait for the
/// engine, on whose thread it may run.
pub type spinlane_release = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Where a region or a buffer lies.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_memory_info {
    /// Set it to `sizeof(spinlane_memory_info)`.
    pub size: u32,
    /// `SPINLANE_HOST`, or a CUDA ordinal.
    pub place: i32,
    /// The first byte: a host pointer, or a CUDA device pointer.
    pub data: *mut c_void,
    /// A region's length, or a buffer's capacity.
    pub len: u64,
}

// SAFETY: It begins with its size, and has only integers and a pointer, with no padding.
unsafe impl Growing for spinlane_memory_info {
    const NAME: &str = "spinlane_memory_info";
    const FIRST_BYTES: usize = 24;
}

/// One of the ranges that a region is made of.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_segment {
    /// A host pointer, or a CUDA device pointer.
    pub data: *const c_void,
    /// It may be 0.
    pub len: u64,
}

struct Owner(spinlane_release, *mut c_void);

// SAFETY: The header tells the caller that the function may run on another thread.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: The caller gave the two together, to be called once.
            unsafe { release(self.1) }
        }
    }
}

fn place_from(place: i32) -> Outcome<Place> {
    match u32::try_from(place) {
        Ok(ordinal) => Ok(Place::Gpu(ordinal)),
        Err(_) if place == SPINLANE_HOST => Ok(Place::Host),
        Err(_) => Err(invalid(format_args!("{place} is neither SPINLANE_HOST nor a GPU"))),
    }
}

fn memory_info(place: Place, data: *mut u8, len: u64) -> spinlane_memory_info {
    let place = match place {
        Place::Host => SPINLANE_HOST,
        Place::Gpu(ordinal) => ordinal as i32,
    };
    spinlane_memory_info { size: 0, place, data: data.cast(), len }
}

/// Whatever takes the slice checks its bounds, and no region is long enough for a saturated end.
#[inline]
pub(super) fn slice(region: &Region, offset: u64, len: u64) -> Slice<'_> {
    match len {
        SPINLANE_REST => region.slice(offset..),
        _ => region.slice(offset..offset.saturating_add(len)),
    }
}

/// A plan says how far it reaches, so a length need not be given with one.
#[inline]
pub(super) fn with_plan(len: u64, has_plan: bool) -> u64 {
    if len == 0 && has_plan { SPINLANE_REST } else { len }
}

/// A buffer's handle is empty only within a submission, which has it alone.
#[inline]
pub(super) fn leased(buffer: &mut Option<Buf>) -> &mut Buf {
    buffer.as_mut().expect("a submission returns its buffer or closes the handle")
}

/// Allocates a region of zeroed memory. Peers on this host copy straight out of such memory.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_region_allocate(
    engine: *const spinlane_engine,
    len: u64,
    place: i32,
    region: Option<&mut *mut spinlane_region>,
) -> spinlane_status {
    make(region, || Ok(get(engine)?.allocate(len, place_from(place)?)?))
}

/// Makes a region of the caller's host or GPU memory. `flags` is 0 or `SPINLANE_REGISTER_*`.
///
/// The memory must stay valid until `release(context)`, which is called exactly once: when the
/// region, its grants and its operations have all gone, or at once if this call fails. `release`
/// may be null for memory that outlives the engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_register(
    engine: *const spinlane_engine,
    data: *const c_void,
    len: u64,
    flags: u32,
    release: spinlane_release,
    context: *mut c_void,
    region: Option<&mut *mut spinlane_region>,
) -> spinlane_status {
    let segment = spinlane_segment { data, len };
    // SAFETY: The caller vouches for the memory.
    unsafe {
        spinlane_region_register_segments(engine, &segment, 1, flags, release, context, region)
    }
}

/// As `spinlane_region_register`, for `count` segments that are all host memory or all on one GPU.
///
/// The region's offsets are those of the segments laid end to end. The list is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_register_segments(
    engine: *const spinlane_engine,
    segments: *const spinlane_segment,
    count: usize,
    flags: u32,
    release: spinlane_release,
    context: *mut c_void,
    region: Option<&mut *mut spinlane_region>,
) -> spinlane_status {
    let owner = Owner(release, context);
    make(region, || {
        let engine = get(engine)?;
        // SAFETY: The caller vouches for the list, and keeps the memory until the owner is dropped.
        Ok(unsafe {
            let all = ranges(segments, count)?;
            match flags {
                0 => engine.register_segments(&all, owner)?,
                SPINLANE_REGISTER_READ_ONLY => {
                    let all = all.iter().map(|&(data, len)| (data.cast_const(), len));
                    engine.register_segments_read_only(&Vec::from_iter(all), owner)?
                }
                _ => return Err(invalid(format!("{flags:#x} is no set of SPINLANE_REGISTER_*"))),
            }
        })
    })
}

/// Makes a new handle of `region` with `count` more segments at its end. Only these are registered.
///
/// The old handle keeps its length, and its grants and operations go on until all handles are closed.
/// `release` is as for `spinlane_region_register`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_grow(
    engine: *const spinlane_engine,
    region: *const spinlane_region,
    segments: *const spinlane_segment,
    count: usize,
    release: spinlane_release,
    context: *mut c_void,
    longer: Option<&mut *mut spinlane_region>,
) -> spinlane_status {
    let owner = Owner(release, context);
    make(longer, || {
        let (engine, region) = (get(engine)?, get(region)?);
        // SAFETY: The caller vouches for the list, and keeps the memory until the owner is dropped.
        Ok(unsafe { engine.grow(&region, &ranges(segments, count)?, owner)? })
    })
}

/// # Safety
///
/// There are so many segments.
unsafe fn ranges(segments: *const spinlane_segment, count: usize) -> Outcome<Vec<(*mut u8, u64)>> {
    if count > Region::MAX_SEGMENTS {
        let cause = format!("a region has at most {} segments", Region::MAX_SEGMENTS);
        return Err(failure(SPINLANE_ERR_LIMIT, cause));
    }
    // SAFETY: The caller's promise.
    let segments = unsafe { array(segments, count, "the segments") }?;
    Ok(segments.iter().map(|segment| (segment.data.cast_mut().cast(), segment.len)).collect())
}

/// Describes a region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_describe(
    region: *const spinlane_region,
    info: *mut spinlane_memory_info,
) -> spinlane_status {
    let gather = || get(region).map(|it| memory_info(it.place(), it.as_ptr(), it.len()));
    // SAFETY: The caller vouches for its pointers.
    unsafe { describe(info, gather) }
}

/// Why the engine's NICs cannot reach the region directly. The text is empty if they can, or if
/// there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_nic_refusal(
    region: *const spinlane_region,
    text: *mut c_char,
    capacity: usize,
    len: Option<&mut usize>,
) -> spinlane_status {
    let refusal = || Ok(get(region)?.nic_refusal().unwrap_or_default().to_owned());
    // SAFETY: The caller vouches for its pointers.
    unsafe { give_text((text, capacity, len), refusal) }
}

/// Copies bytes of a region out to host memory, and returns once they are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_read(
    region: *const spinlane_region,
    offset: u64,
    into: *mut c_void,
    len: usize,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    call(|| Ok(get(region)?.read(offset, unsafe { bytes_mut(into, len) }?)?))
}

/// Copies bytes of host memory into a region, and returns once they are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_region_write(
    region: *const spinlane_region,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    call(|| Ok(get(region)?.write(offset, unsafe { array(from.cast(), len, "the source") }?)?))
}

/// Allocates a pool of zeroed buffers.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_pool_allocate(
    engine: *const spinlane_engine,
    slots: usize,
    slot_bytes: usize,
    place: i32,
    pool: Option<&mut *mut spinlane_pool>,
) -> spinlane_status {
    make(pool, || Ok(get(engine)?.pool(slots, slot_bytes, place_from(place)?)?))
}

/// Cuts the caller's host or GPU memory into as many buffers as fit. `release` is as for
/// `spinlane_region_register`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_pool_register(
    engine: *const spinlane_engine,
    data: *mut c_void,
    len: u64,
    slot_bytes: usize,
    release: spinlane_release,
    context: *mut c_void,
    pool: Option<&mut *mut spinlane_pool>,
) -> spinlane_status {
    let owner = Owner(release, context);
    // SAFETY: The caller keeps the memory valid until the owner is dropped.
    make(pool, || Ok(unsafe { get(engine)?.pool_in(data.cast(), len, slot_bytes, owner) }?))
}

/// Leases a buffer, or returns `SPINLANE_ERR_POOL_EMPTY`.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_pool_take(
    pool: *const spinlane_pool,
    buffer: Option<&mut *mut spinlane_buffer>,
) -> spinlane_status {
    make(buffer, || Ok(Some(get(pool)?.take()?)))
}

/// Describes a buffer. Its bytes are the caller's until it is submitted or closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_buffer_describe(
    buffer: *const spinlane_buffer,
    info: *mut spinlane_memory_info,
) -> spinlane_status {
    let gather = || {
        let mut buffer = get(buffer)?;
        let buf = leased(&mut buffer);
        Ok(memory_info(buf.place(), buf.as_ptr(), buf.capacity() as u64))
    };
    // SAFETY: The caller vouches for its pointers.
    unsafe { describe(info, gather) }
}
