//! The calls that a host makes and the engine does not, so that tests can play the host.

#![allow(non_snake_case)]

use super::api::{self, Code, Handle, entry_points};
use super::current::Current;
use super::stream::RawStream;
use super::vmm::{
    Access, Location, Properties, cuMemMap, cuMemRelease, cuMemSetAccess, cuMemUnmap,
};

const PINNED: u32 = 1;
const READ_WRITE: u32 = 3;
const ATTACH_GLOBAL: u32 = 1;
const CAPTURE_GLOBAL: u32 = 0;

entry_points! {
    cuCtxGetCurrent(context: *mut Handle);
    cuMemCreate(memory: *mut u64, len: usize, properties: *const Properties, flags: u64);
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

    /// Maps new memory, which is freed when it is unmapped.
    ///
    /// # Safety
    ///
    /// The range is an unmapped part of the caller's reservation.
    pub unsafe fn map_new(
        &self,
        ordinal: u32,
        (address, len): (u64, usize),
        is_exportable: bool,
    ) -> Result<(), Code> {
        let location = Location { kind: api::ON_DEVICE, ordinal };
        let properties = Properties {
            kind: PINNED,
            handle_kinds: if is_exportable { api::POSIX_FD } else { 0 },
            location,
            gpu_direct: super::describe(ordinal)?.gpudirect.into(),
            ..Properties::default()
        };
        let mut memory = 0;
        // SAFETY: The pointers are to locals laid out as in cuda.h. The caller vouches for the range.
        unsafe {
            cuMemCreate(&mut memory, len, &properties, 0)?;
            cuMemMap(address, len, 0, memory, 0)?;
            cuMemRelease(memory)?;
            cuMemSetAccess(address, len, &Access { location, flags: READ_WRITE }, 1)
        }
    }

    /// # Safety
    ///
    /// The range is one of the caller's mappings, which nothing uses.
    pub unsafe fn unmap(&self, (address, len): (u64, usize)) -> Result<(), Code> {
        // SAFETY: The caller vouches for the range.
        unsafe { cuMemUnmap(address, len) }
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
