//! A protection domain, which every MR and QP made in it keeps alive. Any thread may use it.

use std::io;
use std::ptr::NonNull;

use super::context::{Context, created};
use super::ffi;

pub(super) struct Domain {
    raw: NonNull<ffi::ibv_pd>,
    pub context: Context,
}

// SAFETY: libibverbs allows every call on a protection domain from any thread.
unsafe impl Send for Domain {}
// SAFETY: As above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(context: Context) -> io::Result<Self> {
        // SAFETY: The context is open.
        let raw = created(unsafe { ffi::ibv_alloc_pd(context.raw()) })?;
        Ok(Self { raw, context })
    }

    pub fn raw(&self) -> *mut ffi::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: The domain is ours, and everything made from it holds it.
        self.context.destroy("a protection domain", || unsafe { ffi::ibv_dealloc_pd(self.raw()) });
    }
}
