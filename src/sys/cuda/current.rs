//! The guard that makes a context current. It stays on its thread.

use std::marker::PhantomData;

use super::api::{self, Code, Handle};

/// While it lives, a context is current on this thread, and the thread's calls cannot break a graph
/// capture in progress. Dropping it restores the thread's own context and capture mode.
pub(crate) struct Current {
    capture_mode: u32,
    _thread_bound: PhantomData<*const ()>,
}

impl Current {
    pub(super) fn enter(context: Handle) -> Result<Self, Code> {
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
