//! Sharing memory from `cuMemMap` with another process, as a descriptor for each mapping.
//!
//! An import names physical memory, not an address. A server that sleeps unmaps its cache and later
//! maps new memory at the same addresses, so the exporter checks that its mappings are still the ones
//! that it exported. Every other call here is cold and may block.

use std::any::Any;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::later;
use super::share::Ranges;
use crate::error::{Error, ErrorKind, Result, Size};
use crate::memory::id::Id;
use crate::sync::lock;
use crate::sync::table::Table;
use crate::sys::cuda::{self, Code, Context, Pointer, PointerKind, Uuid};

/// A transfer looks at no more mappings than this, at 0.1 us each.
const SAMPLED_MAPPINGS: usize = 128;

/// A region, within its mappings laid end to end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct VmmExport {
    /// The GPU that holds it.
    pub uuid: Uuid,
    pub mapping_lens: Vec<u64>,
    /// The offset and the length of each segment.
    ranges: Vec<(u64, u64)>,
}

/// The mappings behind a region at one moment.
#[derive(Debug)]
pub(crate) struct Mappings {
    context: &'static Context,
    /// The address of each, and the id that the driver gives no other.
    list: Vec<(u64, u64)>,
}

impl Mappings {
    /// Whether every one is still there.
    pub fn are_current(&self) -> bool {
        self.are_current_every(1)
    }

    fn are_current_every(&self, step: usize) -> bool {
        let mut sample = self.list.iter().step_by(step).chain(self.list.last());
        sample.all(|&(address, id)| cuda::buffer_id(address) == Ok(id))
    }

    /// The descriptors of `count` mappings from this one on, or of as many as there are.
    pub fn export(&self, first: usize, count: usize) -> Result<Vec<OwnedFd>> {
        let action = "export memory from cuMemMap";
        let failed = |code: Code| code.error(action);
        let cuda = self.context.enter().map_err(failed)?;
        let export = |&(address, id): &(u64, u64)| {
            let fd = cuda.export_mapping(address).map_err(failed)?;
            let is_same = cuda::buffer_id(address) == Ok(id);
            is_same
                .then_some(fd)
                .ok_or_else(|| Error::new(ErrorKind::Gpu, action, "it has changed"))
        };
        self.list.iter().skip(first).take(count).map(export).collect()
    }
}

/// By region, the mappings that one peer was last offered, and the number of that export. The control
/// thread writes it, and the peer's driver reads it with no lock.
#[derive(Debug)]
pub(crate) struct ExportedMappings {
    table: Table,
    owned: Mutex<HashMap<Id, Arc<Mappings>>>,
}

impl ExportedMappings {
    pub fn new(regions: usize) -> Self {
        Self { table: Table::new(regions), owned: Mutex::default() }
    }

    pub fn get(&self, region: Id) -> Option<Arc<Mappings>> {
        lock(&self.owned).get(&region).cloned()
    }

    /// Returns what it replaces.
    ///
    /// # Safety
    ///
    /// That is dropped only once the driver has ended its pass.
    pub unsafe fn set(
        &self,
        region: Id,
        new: Option<(u64, Arc<Mappings>)>,
    ) -> Option<Arc<Mappings>> {
        let mut owned = lock(&self.owned);
        let Some((export, mappings)) = new else {
            self.table.close(region.index(), region.0);
            return owned.remove(&region);
        };
        self.table.open(region.index(), region.0, [Arc::as_ptr(&mappings) as u64, export, 0, 0]);
        owned.insert(region, mappings)
    }

    /// Whether the region is other memory than the peer has imported: with its last export, or with
    /// the one of this number. Only a worker may ask, within a pass.
    #[inline]
    pub fn is_stale(&self, region: Id, export: Option<u64>) -> bool {
        let Some([mappings, last, ..]) = self.table.get(region.index(), region.0) else {
            return false;
        };
        // SAFETY: It is in `owned`, or `set` has returned it during this pass.
        let mappings = unsafe { &*(mappings as *const Mappings) };
        export.is_some_and(|export| export != last)
            || !mappings.are_current_every(mappings.list.len().div_ceil(SAMPLED_MAPPINGS))
    }
}

/// Another process's mappings, side by side in this one. They keep its physical memory.
///
/// Dropping it may wait for every stream of the GPU, so a driver's thread must not.
#[derive(Debug)]
pub(crate) struct VmmImport {
    context: &'static Context,
    address: u64,
    len: u64,
    mapped_lens: Vec<u64>,
    /// Dropped once they are really unmapped, which may be later than this is.
    afterwards: Arc<dyn Any + Send + Sync>,
}

impl Device {
    /// Whether these ranges are all from `cuMemMap`. It fails if they are and cannot be exported.
    pub fn is_vmm(&self, ranges: &[(u64, u64)]) -> Result<bool> {
        let action = "export memory from cuMemMap";
        let is_mapped = |&(address, _): &(u64, u64)| {
            matches!(
                Pointer::describe(address),
                Ok(Some(Pointer { kind: PointerKind::Mapped, .. }))
            )
        };
        if !ranges.iter().all(is_mapped) {
            return Ok(false);
        }
        let has_fd = self.context.enter().and_then(|cuda| cuda.can_export_mapping(ranges[0].0));
        match has_fd.map_err(|code| code.error(action))? {
            true => Ok(true),
            false => Err(Error::new(ErrorKind::Unsupported, action, "it has no descriptor")
                .remedy("create it with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR")),
        }
    }

    /// Finds the mappings behind these ranges.
    pub fn export_vmm(&self, ranges: &[(u64, u64)]) -> Result<(VmmExport, Mappings)> {
        let action = "find the mappings of a region";
        let failed = |code: Code| code.error(action);
        let cuda = self.context.enter().map_err(failed)?;
        let mut sorted = ranges.to_vec();
        sorted.sort_unstable();
        let (mut list, mut mapping_lens, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
        let (mut covered, mut total) = (0, 0);
        for (address, len) in sorted {
            while covered < address + len {
                let next = address.max(covered);
                let mapping = cuda.extent(next).map_err(failed)?;
                if !mapping.contains(&next) {
                    return Err(Error::new(ErrorKind::Gpu, action, "it has a gap"));
                }
                list.push((mapping.start, cuda::buffer_id(mapping.start).map_err(failed)?));
                mapping_lens.push(mapping.end - mapping.start);
                offsets.push(total);
                (covered, total) = (mapping.end, total + mapping.end - mapping.start);
            }
        }
        let place = |&(address, len): &(u64, u64)| {
            let number = list.partition_point(|&(start, _)| start <= address) - 1;
            (offsets[number] + address - list[number].0, len)
        };
        let ranges = ranges.iter().map(place).collect();
        let export = VmmExport { uuid: self.uuid(), mapping_lens, ranges };
        Ok((export, Mappings { context: self.context, list }))
    }

    /// Maps an export from a descriptor for each of its mappings, and gives the address and the
    /// length of each segment here. The export comes from a peer, and may be wrong.
    pub fn import_vmm(
        &self,
        export: &VmmExport,
        mut next_fd: impl FnMut() -> Result<OwnedFd>,
        kept: Arc<dyn Any + Send + Sync>,
    ) -> Result<(VmmImport, Ranges)> {
        let len = export.mapping_lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        let len = len.filter(|&all| {
            export.ranges.iter().all(|&(at, len)| at.checked_add(len).is_some_and(|end| end <= all))
        });
        let len = len.ok_or_else(|| {
            Error::new(
                ErrorKind::BadDescriptor,
                "import GPU memory",
                "it ends outside its mappings",
            )
        })?;
        let action = format!("import {} on GPU {}", Size(len), self.ordinal());
        let failed = |code: Code| code.error(&action);
        let (context, cuda) = (self.context, self.context.enter().map_err(failed)?);
        let address = cuda.reserve(len).map_err(failed)?;
        let mut import = VmmImport { context, address, len, mapped_lens: vec![], afterwards: kept };
        let mut next = address;
        for &len in &export.mapping_lens {
            // SAFETY: This part of the new reservation is not mapped yet.
            unsafe { cuda.import_mapping(next_fd()?, next, len) }.map_err(failed)?;
            import.mapped_lens.push(len);
            next += len;
        }
        Ok((import, export.ranges.iter().map(|&(at, len)| (address + at, len)).collect()))
    }
}

impl VmmImport {
    /// Lets a GPU's kernels read it, and not write it, at the same addresses.
    pub fn show_to(&self, device: &Device) -> Result<()> {
        let ordinal = device.ordinal();
        let shown = device.context.enter();
        shown.and_then(|cuda| cuda.allow_reads(ordinal, self.address, self.len)).map_err(|code| {
            code.error(format_args!("let GPU {ordinal} read a peer's memory"))
                .remedy("the two GPUs need peer access")
        })
    }
}

impl Drop for VmmImport {
    fn drop(&mut self) {
        let (address, len, afterwards) = (self.address, self.len, self.afterwards.clone());
        let mapped_lens = std::mem::take(&mut self.mapped_lens);
        later::free(self.context, move |cuda| {
            let _kept = &afterwards;
            // SAFETY: This value owns the reservation and these mappings in it.
            unsafe { cuda.unreserve(address, len, &mapped_lens) }
        });
    }
}
