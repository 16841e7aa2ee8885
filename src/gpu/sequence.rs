//! Kernels and CPU steps in one stream, for a call that has no driver. The calling thread owns it.
//!
//! Unlike a copier it may block and allocate, and it can use the caller's own stream.

use std::mem;
use std::sync::{Arc, Mutex};

use super::device::Device;
use super::later;
use super::launch::{Launch, Report, table_bytes_of};
use super::stream::{Event, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::batch::{Batch, Side};
use crate::reduce::{Element, Reduce};
use crate::sync::lock;
use crate::sys::cuda::{Code, Current, Pointer, PointerKind};

const ACTION: &str = "copy or reduce on the GPU";
/// Tables are given back whenever this much of them has gathered.
const MAX_TABLES_BYTES: usize = 32 << 20;

/// Pinned memory that nobody uses, as addresses and lengths. Freeing it would wait for every stream.
static SPARE: Mutex<Vec<(u64, usize)>> = Mutex::new(Vec::new());

/// A lease of pinned memory that the CPU and every GPU see at the same address.
pub(crate) struct Pinned {
    pub address: u64,
    len: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&SPARE).push((self.address, self.len));
    }
}

pub(crate) struct Sequence {
    pub(super) device: Arc<Device>,
    pub(super) cuda: Current,
    pub(super) stream: Stream,
    /// Whether the stream is ours, so that the calling thread waits for it.
    pub(super) is_blocking: bool,
    tables: Vec<Pinned>,
    tables_bytes: usize,
}

fn failed(code: Code) -> Error {
    code.error(ACTION)
}

impl Sequence {
    /// In the caller's stream, or else in one of ours. Sequences end in reverse order.
    pub fn begin(ordinal: u32, stream: Option<Stream>) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let (cuda, is_blocking) = (device.context.enter().map_err(failed)?, stream.is_none());
        let stream = stream.unwrap_or(Stream { ordinal, raw: device.context.stream });
        if cuda.is_capturing(stream.raw).map_err(failed)? {
            return Err(Error::new(ErrorKind::Unsupported, ACTION, "the stream is being captured")
                .remedy("make the call outside the graph"));
        }
        Ok(Self { device, cuda, stream, is_blocking, tables: Vec::new(), tables_bytes: 0 })
    }

    /// Where this GPU's kernels see these bytes of host memory, if all of them are pinned.
    pub fn map(&self, address: u64, len: u64) -> Option<u64> {
        let pointer = Pointer::describe(address).ok()??;
        let is_pinned = pointer.kind == PointerKind::Pinned && address + len <= pointer.end;
        is_pinned.then(|| self.cuda.mapped_address(address).ok())?
    }

    pub fn lease(&self, len: usize) -> Result<Pinned> {
        let len = len.next_power_of_two().max(4096);
        let mut spare = lock(&SPARE);
        let found =
            spare.iter().rposition(|spare| spare.1 == len).map(|at| spare.swap_remove(at).0);
        drop(spare);
        let address = found.map_or_else(|| self.cuda.allocate_pinned(len), Ok).map_err(failed)?;
        Ok(Pinned { address, len })
    }

    /// # Safety
    ///
    /// The index is no larger than a copier takes. The GPU can reach every piece, and what is
    /// given to [`keep`](Self::keep) keeps them valid.
    pub unsafe fn copy(&mut self, batch: Batch<'_>, sides: [Side; 2]) -> Result<()> {
        if self.tables_bytes > MAX_TABLES_BYTES {
            self.keep(())?;
        }
        let table = match table_bytes_of(batch) {
            0 => std::ptr::dangling::<u128>() as u64,
            len => {
                let table = self.lease(len)?;
                let address = table.address;
                self.tables_bytes += table.len;
                self.tables.push(table);
                address
            }
        };
        // SAFETY: The table is large enough and is kept too. The caller vouches for the pieces.
        unsafe { self.launch().copy(batch, sides, table) }.map(drop).map_err(failed)
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy). Both ranges are whole, aligned elements.
    pub unsafe fn reduce(
        &self,
        how: (Reduce, Element),
        source: u64,
        destination: u64,
        len: u64,
    ) -> Result<()> {
        // SAFETY: The caller vouches for both ranges.
        unsafe { self.launch().reduce(how, source, destination, len) }.map_err(failed)
    }

    /// Runs `work` on a CPU, after the steps before it and before those after it.
    ///
    /// # Safety
    ///
    /// `work` neither calls CUDA nor panics, also when it is dropped.
    pub unsafe fn call(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        if self.is_blocking {
            return self.wait().map(|()| work());
        }
        // SAFETY: `begin` saw no capture, and the caller vouches for the work.
        unsafe { self.cuda.call_back(self.stream.raw, work) }.map_err(failed)
    }

    /// Waits for the steps so far.
    pub fn wait(&self) -> Result<()> {
        self.cuda.synchronize(self.stream.raw).map_err(failed)
    }

    /// Drops `owner` once the steps so far have run: before returning, unless the stream is the
    /// caller's. If that cannot be shown it is leaked. Every sequence ends with this.
    pub fn keep(&mut self, owner: impl Send + 'static) -> Result<()> {
        self.tables_bytes = 0;
        let mut kept = Some((owner, mem::take(&mut self.tables)));
        let outcome = if self.is_blocking {
            self.wait().map(|()| None)
        } else {
            Event::record(self.stream).map(Some)
        };
        if let Some(event) = outcome.inspect_err(|_| mem::forget(kept.take()))? {
            later::retry(move || {
                event.is_done().inspect_err(|_| mem::forget(kept.take())) != Ok(false)
            });
        }
        Ok(())
    }

    fn launch(&self) -> Launch<'_> {
        Launch {
            cuda: &self.cuda,
            kernels: &self.device.kernels,
            stream: self.stream.raw,
            report: Report::default(),
            may_overlap: false,
        }
    }
}
