//! Sharing GPU memory with another process or with a NIC. Every call here is cold and may block.

use std::any::Any;
use std::collections::hash_map::{Entry, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::{later, locate};
use crate::error::{Error, ErrorKind, Result, Size};
use crate::memory::recall::PeerRecalls;
use crate::sys::cuda::{self, Code, Context, IpcHandle, Pointer, PointerKind, Uuid};

/// The address and the length of each segment of a region.
pub(super) type Ranges = Vec<(u64, u64)>;

/// A range of GPU memory as another process on this host opens it. The handle gives that process
/// the whole allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IpcExport {
    /// The GPU that holds it.
    pub uuid: Uuid,
    handle: IpcHandle,
    /// From the start of the allocation.
    pub(super) offset: u64,
    pub len: u64,
}

/// Another process's GPU memory, mapped into this one.
///
/// Dropping it may wait for every stream of the GPU, so a driver's thread must not.
#[derive(Debug)]
pub(crate) struct Imported {
    context: &'static Context,
    opened: u64,
    /// Dropped once the handle is really closed, which may be later than this is.
    afterwards: Option<Arc<dyn Any + Send + Sync>>,
}

/// Host memory that every GPU reaches while this lives. Any thread may drop it.
#[derive(Debug)]
pub(crate) struct PinnedHost {
    context: &'static Context,
    address: u64,
    owner: Arc<dyn Any + Send + Sync>,
}

/// Whole host pages of GPU memory, for a NIC to register.
#[derive(Debug)]
pub(crate) struct DmaBuf {
    pub fd: OwnedFd,
    /// Where the requested range starts in it.
    pub offset: u64,
}

impl Device {
    pub fn export_ipc(&self, address: u64, len: u64) -> Result<IpcExport> {
        let action = format!("export {} of GPU {} by CUDA IPC", Size(len), self.ordinal());
        let pointer = self.own(address, len, &action)?;
        let source = match pointer.kind {
            PointerKind::Mapped => "cuMemMap",
            PointerKind::Pooled => "a stream-ordered pool",
            PointerKind::Managed => "cudaMallocManaged",
            PointerKind::Plain | PointerKind::Pinned => {
                let handle = self.context.enter().and_then(|cuda| cuda.ipc_handle(pointer.start));
                let handle = handle.map_err(|code| code.error(action))?;
                let offset = address - pointer.start;
                return Ok(IpcExport { uuid: self.uuid(), handle, offset, len });
            }
        };
        let cause = format_args!("memory from {source} has no IPC handle");
        Err(Error::new(ErrorKind::Unsupported, action, cause).remedy("allocate it with cudaMalloc"))
    }

    /// Exports each address and length. Those in one allocation get one handle.
    pub fn export_all(&self, ranges: &[(u64, u64)]) -> Result<Vec<IpcExport>> {
        let mut by_allocation = HashMap::new();
        let export = |&(address, len): &(u64, u64)| {
            let start = self.own(address, len, "export GPU memory by CUDA IPC")?.start;
            let first = match by_allocation.entry(start) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.export_ipc(address, len)?),
            };
            Ok(IpcExport { offset: address - start, len, ..first.clone() })
        };
        ranges.iter().map(export).collect()
    }

    /// Maps each allocation once, and gives the address and the length of each range here. It keeps
    /// `kept` until the last of them is closed.
    pub fn import_all(
        &self,
        exports: &[IpcExport],
        kept: Arc<dyn Any + Send + Sync>,
    ) -> Result<(Vec<Imported>, Ranges)> {
        // The range that ends last in its allocation vouches for the others.
        let end = |export: &IpcExport| export.offset.saturating_add(export.len);
        let mut last = HashMap::new();
        for export in exports {
            let known = last.entry(export.handle).or_insert(export);
            *known = std::cmp::max_by_key(*known, export, |export| end(export));
        }
        let mut imports = HashMap::new();
        for (handle, export) in last {
            let mut imported = self.import_ipc(export)?;
            imported.afterwards = Some(kept.clone());
            imports.insert(handle, imported);
        }
        let range = |export: &IpcExport| (imports[&export.handle].address(export), export.len);
        let ranges = exports.iter().map(range).collect();
        Ok((imports.into_values().collect(), ranges))
    }

    /// Maps the range for this GPU's kernels. The export comes from a peer, and may be wrong.
    pub fn import_ipc(&self, export: &IpcExport) -> Result<Imported> {
        let action = format!("import {} on GPU {} by CUDA IPC", Size(export.len), self.ordinal());
        let failed = |code: Code| code.error(&action);
        let cuda = self.context.enter().map_err(failed)?;
        let opened = cuda.open_ipc(export.handle).map_err(|code| {
            failed(code).remedy(
                "the exporter must be another live process that shares this one's IPC and PID \
                 namespaces, on a GPU that this one can reach",
            )
        })?;
        let imported = Imported { context: self.context, opened, afterwards: None };
        let room = cuda.extent(opened).map_err(failed)?.end.saturating_sub(opened);
        if export.offset.checked_add(export.len).is_none_or(|end| end > room) {
            let cause = format_args!("the range ends outside its allocation of {}", Size(room));
            return Err(Error::new(ErrorKind::BadDescriptor, &action, cause));
        }
        Ok(imported)
    }

    /// Shows an exporter's table to the kernels of every GPU.
    pub fn pin_recalls(&self, table: &Arc<PeerRecalls>) -> Result<PinnedHost> {
        // SAFETY: The table is a mapping of its own.
        unsafe { self.pin(table.range(), false, table.clone()) }
    }

    /// Shows host memory to every GPU, at the address at which the CPU sees it.
    ///
    /// # Safety
    ///
    /// The range starts a page, and `owner` keeps all of its pages mapped.
    pub unsafe fn pin(
        &self,
        (address, len): (u64, usize),
        writable: bool,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<PinnedHost> {
        let action = format!("pin {} of host memory", Size(len as u64));
        let failed = |code: Code| code.error(&action);
        let cuda = self.context.enter().map_err(failed)?;
        let len = len.next_multiple_of(cuda::host_page_bytes() as usize);
        // SAFETY: The result keeps the owner until the range is unpinned.
        unsafe { cuda.pin_range(address, len, writable) }.map_err(failed)?;
        let pinned = PinnedHost { context: self.context, address, owner };
        if cuda.mapped_address(address).map_err(failed)? != address {
            return Err(Error::new(ErrorKind::Unsupported, &action, "the GPU sees it elsewhere"));
        }
        Ok(pinned)
    }

    /// Why a NIC that reached this memory could move wrong bytes, if it could.
    pub fn unfit_for_nics(&self, address: u64, len: u64) -> Result<Option<&'static str>> {
        let is_managed =
            self.own(address, len, "register GPU memory")?.kind == PointerKind::Managed;
        Ok(if is_managed {
            Some("managed memory migrates behind a NIC's back")
        } else {
            (!self.context.sees_nic_writes).then_some("this GPU cannot flush a NIC's writes")
        })
    }

    /// The driver may refuse memory from a stream-ordered pool, depending on what else is in it.
    pub fn dma_buf(&self, address: u64, len: u64) -> Result<DmaBuf> {
        let action = format!("export {} of GPU {} as a dma-buf", Size(len), self.ordinal());
        let failed = |code: Code| code.error(&action);
        if self.own(address, len, &action)?.kind == PointerKind::Managed {
            return Err(Error::new(ErrorKind::Unsupported, &action, "managed memory has none")
                .remedy("allocate it with cudaMalloc"));
        }
        if !cuda::describe(self.ordinal()).map_err(failed)?.dma_buf {
            return Err(Error::new(ErrorKind::Unsupported, &action, "its driver cannot")
                .remedy("use NVIDIA's open kernel modules on Linux 5.12 or later"));
        }
        let page_bytes = cuda::host_page_bytes();
        let offset = address % page_bytes;
        let len = (offset + len).next_multiple_of(page_bytes);
        let fd = self.context.enter().and_then(|cuda| cuda.dma_buf(address - offset, len));
        let remedy = "use memory from cudaMalloc or cuMemMap that covers whole host pages";
        Ok(DmaBuf { fd: fd.map_err(|code| failed(code).remedy(remedy))?, offset })
    }

    fn own(&self, address: u64, len: u64, action: &str) -> Result<Pointer> {
        let pointer = locate::on_gpu(address, len)?;
        pointer.filter(|pointer| pointer.ordinal == self.ordinal()).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, action, format_args!("{address:#x} is not on it"))
        })
    }
}

impl Imported {
    /// Where an exported range of this allocation starts in this process.
    pub fn address(&self, export: &IpcExport) -> u64 {
        self.opened + export.offset
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let (opened, afterwards) = (self.opened, self.afterwards.take());
        later::free(self.context, move |cuda| {
            let _kept = &afterwards;
            // SAFETY: This value owns one opening of the handle.
            unsafe { cuda.close_ipc(opened) }
        });
    }
}

impl Drop for PinnedHost {
    fn drop(&mut self) {
        let (context, address, owner) = (self.context, self.address, self.owner.clone());
        later::retry(move || {
            let _kept = &owner;
            // SAFETY: GPUs use it only while this value lives.
            later::try_free(context, |cuda| unsafe { cuda.unpin(address) })
        });
    }
}
