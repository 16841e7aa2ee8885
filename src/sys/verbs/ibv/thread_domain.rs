//! A protection domain whose QPs have a doorbell register to themselves. Their link's thread owns it.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::context::{Context, created};
use super::domain::Domain;
use super::ffi;

/// The part of `verbs_context` that we use. It ends where its `ibv_context` starts, and libibverbs
/// reaches these functions only from its header.
#[repr(C)]
struct Extended {
    alloc_parent_domain: unsafe extern "C" fn(*mut ffi::ibv_context, &Parent) -> *mut ffi::ibv_pd,
    dealloc_td: unsafe extern "C" fn(*mut c_void) -> c_int,
    alloc_td: unsafe extern "C" fn(*mut ffi::ibv_context, &u32) -> *mut c_void,
    others: [usize; 22],
    size: usize,
}

/// `ibv_parent_domain_init_attr`.
#[repr(C)]
struct Parent {
    pd: *mut ffi::ibv_pd,
    td: *mut c_void,
    extensions: u32,
    allocator: [usize; 3],
}

const _: () = assert!(size_of::<Extended>() == 208 && size_of::<Parent>() == 48);

pub(super) struct ThreadDomain {
    /// Null only while `new` is still at work.
    parent: *mut ffi::ibv_pd,
    td: NonNull<c_void>,
    domain: Arc<Domain>,
}

// SAFETY: Despite its name it is tied to no thread. It promises only that one posts at a time.
unsafe impl Send for ThreadDomain {}

impl ThreadDomain {
    /// It fails once the NIC has no more registers to give.
    ///
    /// # Safety
    ///
    /// The domain is of an mlx5 device.
    pub unsafe fn new(domain: Arc<Domain>) -> io::Result<Self> {
        let (context, pd) = (domain.context.raw(), domain.raw());
        // SAFETY: The caller's promise. The context and the domain are alive.
        unsafe {
            let td = created((extended(&domain.context).alloc_td)(context, &0))?;
            let mut this = Self { parent: null_mut(), td, domain };
            let parent = Parent { pd, td: td.as_ptr(), extensions: 0, allocator: [0; 3] };
            let alloc_parent_domain = extended(&this.domain.context).alloc_parent_domain;
            this.parent = created(alloc_parent_domain(context, &parent))?.as_ptr();
            Ok(this)
        }
    }

    /// The keys of the domain hold in this one too.
    pub fn raw(&self) -> *mut ffi::ibv_pd {
        self.parent
    }
}

/// # Safety
///
/// The context is of an mlx5 device. Every libmlx5 that we load has these functions.
unsafe fn extended(context: &Context) -> &Extended {
    // SAFETY: The caller's promise. Nothing changes them while the context is open.
    unsafe { &*context.raw().cast::<Extended>().sub(1) }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        let context = &self.domain.context;
        if !self.parent.is_null() {
            // SAFETY: It is ours, and its QPs are gone.
            context.destroy("a parent domain", || unsafe { ffi::ibv_dealloc_pd(self.parent) });
        }
        // SAFETY: It is ours, of an mlx5 device, and its parent domain is gone.
        let dealloc = || unsafe { (extended(context).dealloc_td)(self.td.as_ptr()) };
        context.destroy("a thread domain", dealloc);
    }
}
