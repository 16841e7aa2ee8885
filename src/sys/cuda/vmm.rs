//! CUDA's virtual memory calls: exporting a mapping as a descriptor, and importing one.

#![allow(non_snake_case)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::api::{self, Code, entry_points};
use super::current::Current;

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Location {
    pub kind: u32,
    pub ordinal: u32,
}

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Properties {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location: Location,
    pub windows_metadata: usize,
    pub compression: u8,
    pub gpu_direct: u8,
    pub reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub flags: u32,
}

entry_points! {
    cuMemAddressReserve(address: *mut u64, len: usize, alignment: usize, at: u64, flags: u64);
    cuMemAddressFree(address: u64, len: usize);
    cuMemMap(address: u64, len: usize, offset: usize, memory: u64, flags: u64);
    cuMemUnmap(address: u64, len: usize);
    cuMemSetAccess(address: u64, len: usize, access: *const Access, count: usize);
    cuMemRelease(memory: u64);
    cuMemRetainAllocationHandle(memory: *mut u64, address: u64);
    cuMemGetAllocationPropertiesFromHandle(properties: *mut Properties, memory: u64);
    cuMemExportToShareableHandle(fd: *mut c_int, memory: u64, kind: u32, flags: u64);
    cuMemImportFromShareableHandle(memory: *mut u64, fd: usize, kind: u32);
}

/// What tells the memory at `address` from all that was ever there or elsewhere. 0 if there is none.
pub(crate) fn buffer_id(address: u64) -> Result<u64, Code> {
    let mut id = 0;
    // SAFETY: There is one output, of the attribute's size.
    unsafe { api::cuPointerGetAttributes(1, &api::BUFFER_ID, &(&raw mut id), address) }?;
    Ok(id)
}

/// One reference to physical memory.
struct Physical(u64);

impl Physical {
    fn behind(address: u64) -> Result<Self, Code> {
        let mut memory = 0;
        // SAFETY: The pointer is to a local, and the driver checks the address.
        unsafe { cuMemRetainAllocationHandle(&mut memory, address) }.map(|()| Self(memory))
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: This value owns the reference. A failure only leaks it.
        let _ = unsafe { cuMemRelease(self.0) };
    }
}

impl Current {
    /// Whether the memory that is mapped at `address` was made to be exported as a descriptor.
    pub fn can_export_mapping(&self, address: u64) -> Result<bool, Code> {
        let (memory, mut properties) = (Physical::behind(address)?, Properties::default());
        // SAFETY: The pointer is to a local that is laid out as in cuda.h.
        unsafe { cuMemGetAllocationPropertiesFromHandle(&mut properties, memory.0) }?;
        Ok(properties.handle_kinds & api::POSIX_FD != 0)
    }

    pub fn export_mapping(&self, address: u64) -> Result<OwnedFd, Code> {
        let (memory, mut fd) = (Physical::behind(address)?, -1);
        // SAFETY: On success the driver has written a new descriptor, which is ours.
        unsafe {
            cuMemExportToShareableHandle(&mut fd, memory.0, api::POSIX_FD, 0)?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    /// Addresses with nothing behind them.
    pub fn reserve(&self, len: u64) -> Result<u64, Code> {
        let mut address = 0;
        // SAFETY: The pointer is to a local.
        unsafe { cuMemAddressReserve(&mut address, len as usize, 0, 0, 0) }.map(|()| address)
    }

    /// # Safety
    ///
    /// The range is an unmapped part of the caller's reservation.
    pub unsafe fn import_mapping(&self, fd: OwnedFd, address: u64, len: u64) -> Result<(), Code> {
        let mut memory = 0;
        // SAFETY: The driver checks the descriptor and its length, and the mapping keeps the memory.
        unsafe {
            cuMemImportFromShareableHandle(&mut memory, fd.as_raw_fd() as usize, api::POSIX_FD)?;
            let memory = Physical(memory);
            cuMemMap(address, len as usize, 0, memory.0, 0)
        }
    }

    pub fn allow_reads(&self, ordinal: u32, address: u64, len: u64) -> Result<(), Code> {
        let location = Location { kind: api::ON_DEVICE, ordinal };
        // SAFETY: The pointer is to one description, and the driver checks the range.
        unsafe { cuMemSetAccess(address, len as usize, &Access { location, flags: api::READ }, 1) }
    }

    /// # Safety
    ///
    /// The reservation starts with mappings of these lengths, has no others, and is not used again.
    pub unsafe fn unreserve(&self, address: u64, len: u64, mapped_lens: &[u64]) {
        // SAFETY: The caller gives them up. A failure only leaks them.
        unsafe {
            let mut next = address;
            for &len in mapped_lens {
                let _ = cuMemUnmap(next, len as usize);
                next += len;
            }
            let _ = cuMemAddressFree(address, len as usize);
        }
    }
}
