//! One GPU, with its kernels loaded. Every call here is cold and may block.

use std::sync::{Arc, Mutex};

use super::copier::Copier;
use super::dma::CopyStream;
use super::later;
use super::launch::Kernels;
use super::queue::{Queue, Resources};
use super::relay::Relay;
use crate::error::{Error, ErrorKind, Result, Size};
use crate::sync::lock;
use crate::sys::cuda::{self, Code, Context, Uuid};

/// A GPU. There is one for each ordinal, and it lives until the process ends.
#[derive(Debug)]
pub(crate) struct Device {
    pub(super) context: &'static Context,
    pub(super) kernels: Kernels,
    /// What dropped copiers left. Freeing it would wait for every stream of the host.
    pub(super) spares: Mutex<Vec<Resources>>,
    pub(super) spare_streams: Mutex<Vec<CopyStream>>,
    /// From the first long local copy on.
    pub(super) relay: Mutex<Option<Relay>>,
}

impl Device {
    pub fn open(ordinal: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());
        let failed = |code: Code| code.error(format_args!("open GPU {ordinal}"));
        let context = Context::get(ordinal).map_err(failed)?;
        let mut open = lock(&OPEN);
        if let Some(device) = open.iter().find(|device| device.ordinal() == ordinal) {
            return Ok(device.clone());
        }
        let kernels = Kernels::load(context).map_err(failed)?;
        let (spares, spare_streams, relay) = Default::default();
        let device = Arc::new(Self { context, kernels, spares, spare_streams, relay });
        open.push(device.clone());
        Ok(device)
    }

    /// The GPU that another process knows by this UUID.
    pub fn by_uuid(uuid: Uuid) -> Result<Arc<Self>> {
        let action = "find the peer's GPU";
        let ordinal = cuda::ordinal_of(uuid).map_err(|code| code.error(action))?;
        Self::open(ordinal.ok_or_else(|| {
            Error::new(ErrorKind::NoDevice, action, "this process does not see it")
                .remedy("add it to CUDA_VISIBLE_DEVICES")
        })?)
    }

    pub fn ordinal(&self) -> u32 {
        self.context.ordinal
    }

    pub fn uuid(&self) -> Uuid {
        self.context.uuid
    }

    /// At least `len` bytes of zeroed memory, which can be exported by IPC and as a dma-buf.
    pub fn allocate(&self, len: u64) -> Result<Allocation> {
        let action = format!("allocate {} on GPU {}", Size(len), self.ordinal());
        // A dma-buf covers whole host pages.
        let Some(padded) = len.max(1).checked_next_multiple_of(cuda::host_page_bytes()) else {
            return Err(Error::new(ErrorKind::OutOfMemory, action, "no GPU is that large"));
        };
        let address = self.context.allocate(padded as usize).map_err(|code| code.error(action))?;
        Ok(Allocation { context: self.context, address })
    }

    /// A new stream, with its own staging slots.
    pub fn copier(&self) -> Result<Box<dyn Copier>> {
        Ok(Box::new(Queue::new(Self::open(self.ordinal())?).map_err(|code| {
            code.error(format_args!("make a stream and staging slots on GPU {}", self.ordinal()))
        })?))
    }

    /// Makes the driver's own copies into the allocation finish before they return, as a NIC that
    /// reads it needs. Memory from `cuMemMap` may refuse.
    pub fn set_sync_memops(&self, address: u64) -> Result<()> {
        let outcome = self.context.enter().and_then(|cuda| cuda.set_sync_memops(address));
        outcome.map_err(|code| code.error(format_args!("set SYNC_MEMOPS on {address:#x}")))
    }
}

/// GPU memory from `cuMemAlloc`.
///
/// Dropping it waits for every stream of the GPU, so a driver's thread must not.
#[derive(Debug)]
pub(crate) struct Allocation {
    context: &'static Context,
    address: u64,
}

impl Allocation {
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: This value owns the allocation.
        later::free(self.context, move |cuda| unsafe { cuda.free(address) });
    }
}
