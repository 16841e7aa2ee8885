//! Each GPU's primary context, which the host shares, and a guard that makes it current.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use super::api::{self, Handle};
use super::code::Code;
use super::info::{self, Uuid};
use super::stream::RawStream;

/// A primary context. It is retained until the process ends.
#[derive(Debug)]
pub(crate) struct Context {
    handle: Handle,
    pub ordinal: u32,
    pub uuid: Uuid,
    pub multiprocessors: u32,
    /// Whether a kernel can let the next of its stream start early.
    pub overlaps_launches: bool,
    /// Whether a NIC's writes need a flush that the host can ask for.
    pub flushes_nic_writes: bool,
    /// Whether a NIC's writes can be made visible at all: by that flush, or with none.
    pub sees_nic_writes: bool,
    /// Carries the blocking copies and fills of every thread.
    pub stream: RawStream,
}

impl Context {
    pub fn get(ordinal: u32) -> Result<&'static Self, Code> {
        static RETAINED: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        // First, so that a forked child never takes a lock that its parent held.
        let device = info::device(ordinal)?;
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = retained.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        let mut handle = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuDevicePrimaryCtxRetain(&mut handle, device) }?;
        let is_ordered =
            is_ordered_for_all(info::attribute(device, api::WRITE_ORDERING)?, info::count()?);
        let can_flush = info::attribute(device, api::FLUSH_OPTIONS)? & api::FLUSH_FROM_HOST != 0;
        let context = Box::leak(Box::new(Self {
            handle,
            ordinal,
            uuid: info::uuid(device)?,
            multiprocessors: info::attribute(device, api::MULTIPROCESSORS)?,
            overlaps_launches: info::attribute(device, api::CAPABILITY_MAJOR)? >= 9,
            flushes_nic_writes: !is_ordered && can_flush,
            sees_nic_writes: is_ordered || can_flush,
            stream: Current::enter(handle)?.create_urgent_stream()?,
        }));
        retained.push(context);
        Ok(context)
    }

    pub fn enter(&self) -> Result<Current, Code> {
        Current::enter(self.handle)
    }
}

/// Whether all of this process's GPUs see a NIC's writes to one that has this ordering.
fn is_ordered_for_all(ordering: u32, gpus: u32) -> bool {
    ordering >= if gpus > 1 { api::ORDERED_FOR_ALL } else { api::ORDERED_FOR_OWNER }
}

/// While it lives, a context is current on this thread, and the thread's calls cannot break a graph
/// capture in progress. Dropping it restores the thread's own context and capture mode.
pub(crate) struct Current {
    capture_mode: u32,
    _thread_bound: PhantomData<*const ()>,
}

impl Current {
    fn enter(context: Handle) -> Result<Self, Code> {
        let mut capture_mode = api::CAPTURE_RELAXED;
        // SAFETY: The context is retained for good, and the pointers are to locals.
        unsafe {
            api::cuCtxPushCurrent_v2(context)?;
            if let Err(code) = api::cuThreadExchangeStreamCaptureMode(&mut capture_mode) {
                let _ = api::cuCtxPopCurrent_v2(&mut 0);
                return Err(code);
            }
        }
        Ok(Self { capture_mode, _thread_bound: PhantomData })
    }

    /// Makes what a NIC has written to this GPU visible to the kernels of every GPU.
    pub fn flush_nic_writes(&self) -> Result<(), Code> {
        // SAFETY: It takes no pointer.
        unsafe { api::cuFlushGPUDirectRDMAWrites(api::FLUSH_CURRENT_CONTEXT, api::FLUSH_TO_ALL) }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: This undoes `enter` on its thread. It fails only once the driver has shut down.
        unsafe {
            let _ = api::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            let _ = api::cuCtxPopCurrent_v2(&mut 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordering_for_the_owner_spares_the_flush_only_with_one_gpu() {
        let orderings = [0, api::ORDERED_FOR_OWNER, api::ORDERED_FOR_ALL];
        assert_eq!(orderings.map(|each| is_ordered_for_all(each, 1)), [false, true, true]);
        assert_eq!(orderings.map(|each| is_ordered_for_all(each, 2)), [false, false, true]);
    }
}
