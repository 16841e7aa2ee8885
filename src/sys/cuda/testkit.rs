//! The calls that a host makes and the engine does not, so that tests can play the host.

#![allow(non_snake_case)]

use super::api::{Handle, entry_points};
use super::code::Code;
use super::context::Current;
use super::stream::RawStream;

/// `CUmemLocation` of a device.
#[repr(C)]
struct Location {
    kind: u32,
    ordinal: u32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    windows_metadata: usize,
    compression: u8,
    gpu_direct: u8,
    reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: u32,
}

const DEVICE: u32 = 1;
const PINNED: u32 = 1;
const READ_WRITE: u32 = 3;
const ATTACH_GLOBAL: u32 = 1;
const CAPTURE_GLOBAL: u32 = 0;

entry_points! {
    cuCtxGetCurrent(context: *mut Handle);
    cuMemAddressReserve(address: *mut u64, len: usize, alignment: usize, at: u64, flags: u64);
    cuMemCreate(memory: *mut u64, len: usize, properties: *const Properties, flags: u64);
    cuMemMap(address: u64, len: usize, offset: usize, memory: u64, flags: u64);
    cuMemSetAccess(address: u64, len: usize, access: *const Access, count: usize);
    cuMemAllocAsync(address: *mut u64, len: usize, stream: Handle);
    cuMemAllocManaged(address: *mut u64, len: usize, flags: u32);
    cuStreamBeginCapture_v2(stream: Handle, mode: u32);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
}

/// An instantiated graph. It is never destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawGraph(Handle);

#[cfg(test)]
impl super::RawEvent {
    pub fn as_ptr(self) -> *mut std::ffi::c_void {
        self.0 as _
    }
}

impl Current {
    /// Whether this thread has a current context.
    pub fn is_set() -> Result<bool, Code> {
        let mut context = 0;
        // SAFETY: The pointer is to a local.
        unsafe { cuCtxGetCurrent(&mut context) }?;
        Ok(context != 0)
    }

    /// Maps `count` pieces back to back, in a reservation that has room for one more.
    pub fn allocate_mapped(
        &self,
        ordinal: u32,
        count: usize,
        piece_bytes: usize,
    ) -> Result<u64, Code> {
        let location = || Location { kind: DEVICE, ordinal };
        let properties = Properties {
            kind: PINNED,
            handle_kinds: 0,
            location: location(),
            windows_metadata: 0,
            compression: 0,
            gpu_direct: super::describe(ordinal)?.gpudirect.into(),
            reserved: [0; 6],
        };
        let (mut address, mut memory) = (0, 0);
        // SAFETY: The pointers are to locals laid out as in cuda.h, and the reservation is new.
        unsafe {
            cuMemAddressReserve(&mut address, (count + 1) * piece_bytes, 0, 0, 0)?;
            for index in 0..count {
                cuMemCreate(&mut memory, piece_bytes, &properties, 0)?;
                cuMemMap(address + (index * piece_bytes) as u64, piece_bytes, 0, memory, 0)?;
            }
            let access = Access { location: location(), flags: READ_WRITE };
            cuMemSetAccess(address, count * piece_bytes, &access, 1)?;
        }
        Ok(address)
    }

    pub fn allocate_pooled(&self, stream: RawStream, len: usize) -> Result<u64, Code> {
        let mut address = 0;
        // SAFETY: The stream is live, and the pointer is to a local.
        unsafe { cuMemAllocAsync(&mut address, len, stream.0) }?;
        self.synchronize(stream).map(|()| address)
    }

    pub fn allocate_managed(&self, len: usize) -> Result<u64, Code> {
        let mut address = 0;
        // SAFETY: The pointer is to a local.
        unsafe { cuMemAllocManaged(&mut address, len, ATTACH_GLOBAL) }?;
        Ok(address)
    }

    /// Begins a capture in the global mode, which a careless call on any thread breaks.
    pub fn begin_capture(&self, stream: RawStream) -> Result<(), Code> {
        // SAFETY: The stream is live.
        unsafe { cuStreamBeginCapture_v2(stream.0, CAPTURE_GLOBAL) }
    }

    pub fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Code> {
        let (mut graph, mut executable) = (0, 0);
        // SAFETY: The stream is live, and the pointers are to locals.
        unsafe {
            cuStreamEndCapture(stream.0, &mut graph)?;
            cuGraphInstantiateWithFlags(&mut executable, graph, 0)?;
        }
        Ok(RawGraph(executable))
    }

    /// # Safety
    ///
    /// What the graph's kernels read and write is valid until they have finished.
    pub unsafe fn replay(&self, graph: RawGraph, stream: RawStream) -> Result<(), Code> {
        // SAFETY: The graph and the stream are live, and the caller vouches for the memory.
        unsafe { cuGraphLaunch(graph.0, stream.0) }
    }
}

/// Whether `check` returns `true` in a forked child, which then ends at once.
#[cfg(test)]
pub(crate) fn holds_in_forked_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: The child runs only `check`, and glibc keeps its allocator usable there.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!check()).into()),
            child => child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0,
        }
    }
}
