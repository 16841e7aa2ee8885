//! An atomic word in memory that two processes share.

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// An atomic word in a segment. Only those of this side's own segment may be stored to.
#[derive(Clone, Copy)]
pub(super) struct Word(*const AtomicU64);

// SAFETY: It stands for a shared reference to an atomic.
unsafe impl Send for Word {}

impl Word {
    /// # Safety
    ///
    /// `address` is aligned to 8, and mapped for as long as the word is used.
    #[inline(always)]
    pub unsafe fn at(address: *mut u8) -> Self {
        Self(address.cast())
    }

    /// `order` is `Relaxed` or `Acquire`.
    #[inline(always)]
    pub fn load(self, order: Ordering) -> u64 {
        // Relaxed and a fence, since Rust promises only a relaxed load on read-only memory.
        // SAFETY: `at` was promised that the word is there.
        let value = unsafe { &*self.0 }.load(Ordering::Relaxed);
        if order != Ordering::Relaxed {
            fence(order);
        }
        value
    }

    #[inline(always)]
    pub fn store(self, value: u64, order: Ordering) {
        // SAFETY: `at` was promised that the word is there.
        unsafe { &*self.0 }.store(value, order);
    }
}
