//! Telling a forked child from the process that made a handle.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A number that changes in the child of every `fork` that follows [`watch`].
#[inline]
pub(crate) fn generation() -> u32 {
    // Relaxed: it is written only while the child has one thread.
    GENERATION.load(Ordering::Relaxed)
}

/// A number that changes in the child of every later `fork`. It makes no system call.
///
/// Keep it beside a handle, to tell whether the handle was inherited and must be made anew.
#[cfg(feature = "capi")]
#[inline]
pub fn fork_generation() -> u32 {
    watch();
    generation()
}

/// Makes [`generation`] follow forks from now on.
#[inline]
pub(crate) fn watch() {
    extern "C" fn in_child() {
        // Relaxed: this is the child's only thread.
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: The handler only touches an atomic, which a forked child may do.
        let errno = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        if errno != 0 {
            tracing::warn!(errno, "cannot watch for forks; a child must not use this engine");
        }
    });
}
