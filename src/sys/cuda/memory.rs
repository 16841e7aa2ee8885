//! Allocating, describing, sharing and copying the memory that the driver knows.

use std::os::fd::{FromRawFd, OwnedFd};

use super::api::{self, Code, IpcHandle};
use super::context::Context;
use super::current::Current;
use super::stream::RawStream;
use crate::error::{Result, Size};

/// How memory that the driver knows was allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PointerKind {
    /// Pinned host memory.
    Pinned,
    /// From `cuMemAlloc`.
    Plain,
    /// From a stream-ordered pool.
    Pooled,
    /// From `cuMemAllocManaged`.
    Managed,
    /// From `cuMemMap`.
    Mapped,
}

/// What the driver knows about an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pointer {
    pub kind: PointerKind,
    pub ordinal: u32,
    /// Where its allocation starts; for mapped memory, its reservation.
    pub start: u64,
    pub end: u64,
}

impl Pointer {
    /// Describes `address`, unless it is plain host memory. It neither loads nor initialises the
    /// driver: a process that has done neither has no other memory.
    pub fn describe(address: u64) -> Result<Option<Self>, Code> {
        use api::{
            HAS_IPC, IS_MANAGED, MEMORY_POOL, MEMORY_TYPE, ORDINAL, RANGE_SIZE, RANGE_START,
        };
        if api::is_forked() || !api::is_loaded() {
            return Ok(None);
        }
        let which =
            [MEMORY_TYPE, IS_MANAGED, HAS_IPC, MEMORY_POOL, ORDINAL, RANGE_START, RANGE_SIZE];
        // The narrower attributes fill the low bytes of their word.
        const { assert!(cfg!(target_endian = "little")) };
        let mut values = [0u64; 7];
        let outputs = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: There is one output for each attribute, and none is wider than 8 bytes.
        match unsafe { api::cuPointerGetAttributes(7, which.as_ptr(), outputs.as_ptr(), address) } {
            Err(
                Code(api::NOT_INITIALIZED | api::STUB_LIBRARY | api::NO_DEVICE) | Code::NOT_BUILT,
            ) => return Ok(None),
            answer => answer?,
        }
        let [memory_type, is_managed, has_ipc, pool, ordinal, start, len] = values;
        let kind = match memory_type as u32 {
            _ if is_managed != 0 => PointerKind::Managed,
            api::HOST_MEMORY => PointerKind::Pinned,
            api::DEVICE_MEMORY if pool != 0 => PointerKind::Pooled,
            api::DEVICE_MEMORY if has_ipc != 0 => PointerKind::Plain,
            api::DEVICE_MEMORY => PointerKind::Mapped,
            _ => return Ok(None),
        };
        Ok(Some(Self { kind, ordinal: ordinal as u32, start, end: start.saturating_add(len) }))
    }
}

/// Whether [`Current::copy_all`] takes one call of the driver.
pub(crate) fn copies_in_batches() -> bool {
    api::copy_batch().is_some()
}

pub(crate) fn host_page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// Copies `bytes` to GPU memory, and returns once they are there. It waits for no other stream.
///
/// The driver refuses a range outside its allocations. That the range is the caller's to write is
/// the caller's to check.
pub(crate) fn write(ordinal: u32, address: u64, bytes: &[u8]) -> Result<()> {
    copy(ordinal, bytes.as_ptr() as u64, address, bytes.len(), address).map_err(|code| {
        code.error(format_args!("write {} to GPU {ordinal}", Size(bytes.len() as u64)))
    })
}

/// Fills `bytes` from GPU memory. It waits for no other stream.
pub(crate) fn read(ordinal: u32, address: u64, bytes: &mut [u8]) -> Result<()> {
    copy(ordinal, address, bytes.as_mut_ptr() as u64, bytes.len(), address).map_err(|code| {
        code.error(format_args!("read {} from GPU {ordinal}", Size(bytes.len() as u64)))
    })
}

fn copy(ordinal: u32, source: u64, destination: u64, len: usize, on_gpu: u64) -> Result<(), Code> {
    let context = Context::get(ordinal)?;
    if len == 0 {
        return Ok(());
    }
    let cuda = context.enter()?;
    // The driver would take an address that it does not know for host memory, and go through it.
    Pointer::describe(on_gpu)?.ok_or(Code(api::INVALID_VALUE))?;
    // SAFETY: One side is a borrowed slice that outlives the wait; the driver checks the other.
    unsafe { cuda.copy(context.stream, source, destination, len) }?;
    cuda.synchronize(context.stream)
}

impl Context {
    /// Zeroed device memory.
    pub fn allocate(&self, len: usize) -> Result<u64, Code> {
        let cuda = self.enter()?;
        let mut address = 0;
        // SAFETY: The fill covers the new allocation, which nobody else knows yet.
        unsafe {
            api::cuMemAlloc_v2(&mut address, len)?;
            api::cuMemsetD8Async(address, 0, len, self.stream.0)
                .and_then(|()| cuda.synchronize(self.stream))
                .inspect_err(|_| cuda.free(address))?;
        }
        Ok(address)
    }
}

impl Current {
    /// Waits for every stream of the GPU.
    ///
    /// # Safety
    ///
    /// The address came from [`Context::allocate`] and is not used again.
    pub unsafe fn free(&self, address: u64) {
        // SAFETY: The caller gives the allocation up. A failure only leaks it.
        let _ = unsafe { api::cuMemFree_v2(address) };
    }

    /// Pinned host memory, aligned to a page, that the CPU and every GPU see at the same address.
    /// It is never freed, since that would wait for every stream.
    pub fn allocate_pinned(&self, len: usize) -> Result<u64, Code> {
        let mut address = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuMemHostAlloc(&mut address, len, api::ALLOC_PORTABLE | api::ALLOC_MAPPED) }?;
        Ok(address)
    }

    /// Pins whole pages of host memory for every GPU, for good.
    pub fn pin<T>(&self, memory: &'static T) -> Result<(), Code> {
        let flags = api::REGISTER_PORTABLE | api::REGISTER_MAPPED;
        // SAFETY: The memory is never freed.
        unsafe {
            api::cuMemHostRegister_v2(std::ptr::from_ref(memory) as u64, size_of::<T>(), flags)
        }
    }

    /// Lets every GPU read these whole pages, and perhaps write them.
    ///
    /// # Safety
    ///
    /// They stay mapped until [`unpin`](Self::unpin).
    pub unsafe fn pin_range(&self, address: u64, len: usize, writable: bool) -> Result<(), Code> {
        let rights = if writable { 0 } else { api::REGISTER_READ_ONLY };
        let flags = api::REGISTER_PORTABLE | api::REGISTER_MAPPED | rights;
        // SAFETY: The caller vouches for the range.
        unsafe { api::cuMemHostRegister_v2(address, len, flags) }
    }

    /// It waits for every stream.
    ///
    /// # Safety
    ///
    /// No kernel is launched on the range any more.
    pub unsafe fn unpin(&self, address: u64) {
        // SAFETY: The caller vouches for it. It fails only once the driver has shut down.
        let _ = unsafe { api::cuMemHostUnregister(address) };
    }

    /// The address that this GPU's kernels use for pinned host memory.
    pub fn mapped_address(&self, address: u64) -> Result<u64, Code> {
        let mut mapped = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuMemHostGetDevicePointer_v2(&mut mapped, address, 0) }?;
        Ok(mapped)
    }

    /// # Safety
    ///
    /// Both ranges stay valid until the copy has finished.
    pub unsafe fn copy(
        &self,
        stream: RawStream,
        source: u64,
        destination: u64,
        len: usize,
    ) -> Result<(), Code> {
        // SAFETY: The caller vouches for the ranges.
        unsafe { api::cuMemcpyAsync(destination, source, len, stream.0) }
    }

    /// Has a copy engine move each source to its destination, in any order. The stream is not the
    /// default one.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each. No destination overlaps a source.
    pub unsafe fn copy_all(
        &self,
        stream: RawStream,
        [sources, destinations, lens]: [&[u64]; 3],
    ) -> Result<(), Code> {
        const IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];
        let count = lens.len();
        assert!(sources.len() == count && destinations.len() == count);
        let Some(batch) = api::copy_batch().filter(|_| count > 1) else {
            // SAFETY: The caller vouches for the ranges.
            return (0..count).try_for_each(|at| unsafe {
                self.copy(stream, sources[at], destinations[at], lens[at] as usize)
            });
        };
        let (to, from, lens) = (destinations.as_ptr(), sources.as_ptr(), lens.as_ptr());
        // SAFETY: Each list has `count` entries, and the caller vouches for the ranges.
        Code::check(unsafe {
            batch(to, from, lens, count, &IN_STREAM_ORDER, &0, 1, &mut 0, stream.0)
        })
    }

    /// How much of the GPU's memory nobody has taken.
    pub fn free_bytes(&self) -> Result<u64, Code> {
        let mut free = 0;
        // SAFETY: The pointers are to locals.
        unsafe { api::cuMemGetInfo_v2(&mut free, &mut 0) }.map(|()| free as u64)
    }

    /// Where the allocation or the one mapping that holds `address` starts and ends.
    pub fn extent(&self, address: u64) -> Result<std::ops::Range<u64>, Code> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: The pointers are to locals.
        unsafe { api::cuMemGetAddressRange_v2(&mut start, &mut len, address) }?;
        Ok(start..start.saturating_add(len as u64))
    }

    /// Makes the driver's own copies into this allocation finish before they return.
    pub fn set_sync_memops(&self, address: u64) -> Result<(), Code> {
        // SAFETY: The attribute's value is one `unsigned int`.
        unsafe { api::cuPointerSetAttribute(&1, api::SYNC_MEMOPS, address) }
    }

    /// Exports a range of whole host pages.
    pub fn dma_buf(&self, address: u64, len: u64) -> Result<OwnedFd, Code> {
        let mut fd = -1;
        // SAFETY: On success the driver has written a new descriptor, which is ours.
        unsafe {
            api::cuMemGetHandleForAddressRange(&mut fd, address, len as usize, api::DMA_BUF_FD, 0)?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    /// The handle of the allocation that starts at `start`.
    pub fn ipc_handle(&self, start: u64) -> Result<IpcHandle, Code> {
        let mut handle = IpcHandle::default();
        // SAFETY: The pointer is to a local of the size of `CUipcMemHandle`.
        unsafe { api::cuIpcGetMemHandle(&mut handle, start) }?;
        Ok(handle)
    }

    /// Maps another process's allocation. The driver counts how often a handle is open.
    pub fn open_ipc(&self, handle: IpcHandle) -> Result<u64, Code> {
        let mut address = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuIpcOpenMemHandle_v2(&mut address, handle, api::LAZY_PEER_ACCESS) }?;
        Ok(address)
    }

    /// # Safety
    ///
    /// This ends one [`open_ipc`](Self::open_ipc), whose address is not used again.
    pub unsafe fn close_ipc(&self, address: u64) {
        // SAFETY: The caller gives the mapping up. A failure only leaks it.
        let _ = unsafe { api::cuIpcCloseMemHandle(address) };
    }
}
