//! A lock that its one owner takes with no atomic exchange and no fence.
//!
//! The owner says that it is inside, and then looks whether it must share. A guest says that the
//! owner must share, and then looks whether it is inside. Each needs a fence between its store and
//! its load, and the guest, who is rare, pays for both: with a system call that makes every running
//! thread pass one. Where that call is missing, the owner always takes the guests' mutex.

use std::sync::{Arc, PoisonError};

use super::shim::{AtomicU32, Mutex, MutexGuard, Ordering, UnsafeCell, full_fence, ordering};
use crate::sys::os::barrier;

pub(crate) struct Biased<T> {
    is_inside: AtomicU32,
    /// Set by guests and cleared by the owner, both under the mutex.
    must_share: AtomicU32,
    has_barrier: bool,
    /// Whether there is an owner. A guest holds it for all of its visit.
    is_owned: Mutex<bool>,
    value: UnsafeCell<T>,
}

// SAFETY: One thread at a time reaches the value, as with a mutex.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub fn new(value: T) -> Arc<Self> {
        Arc::new(Self {
            is_inside: AtomicU32::new(0),
            must_share: AtomicU32::new(1),
            has_barrier: cfg!(spinlane_loom) || barrier::enrol(),
            is_owned: Mutex::new(false),
            value: UnsafeCell::new(value),
        })
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_owned.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Becomes the owner, unless there is one.
    pub fn claim(self: &Arc<Self>) -> Option<Owner<T>> {
        let was_owned = std::mem::replace(&mut *self.lock(), true);
        (!was_owned).then(|| Owner(Arc::clone(self)))
    }

    /// Uses the value, unless the owner is doing so.
    pub fn visit<R>(&self, run: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.visit_locked(self.lock(), run)
    }

    /// Uses the value if it has no owner.
    pub fn visit_unowned<R>(&self, run: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.visit_locked(Some(self.lock()).filter(|is_owned| !**is_owned)?, run)
    }

    fn visit_locked<R>(&self, _held: MutexGuard<bool>, run: impl FnOnce(&mut T) -> R) -> Option<R> {
        // Relaxed, here and below: the mutex orders guests, and the barrier the owner.
        if self.must_share.load(Ordering::Relaxed) == 0 {
            self.must_share.store(1, Ordering::Relaxed);
            full_fence("biased guest");
            if !cfg!(spinlane_loom) && barrier::everywhere().is_err() {
                self.must_share.store(0, Ordering::Relaxed);
                return None;
            }
        }
        // Acquire: pairs with the Release in `Inside::drop`.
        let is_free = self.is_inside.load(ordering("biased visit", Ordering::Acquire)) == 0;
        // SAFETY: The owner is outside, and comes in only through the mutex, which this thread has.
        is_free.then(|| self.value.with_mut(|value| run(unsafe { &mut *value })))
    }
}

pub(crate) struct Owner<T>(Arc<Biased<T>>);

struct Inside<'a>(&'a AtomicU32);

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `visit_locked`.
        self.0.store(0, ordering("biased leave", Ordering::Release));
    }
}

impl<T> Owner<T> {
    /// Uses the value. It waits only for a guest that is there.
    #[inline(always)]
    pub fn with<R>(&mut self, run: impl FnOnce(&mut T) -> R) -> R {
        let shared = &*self.0;
        let _inside = Inside(&shared.is_inside);
        // Relaxed, twice: a guest's barrier stands in for the fence between them.
        shared.is_inside.store(1, Ordering::Relaxed);
        #[cfg(spinlane_loom)]
        full_fence("biased owner");
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        if shared.must_share.load(Ordering::Relaxed) != 0 {
            Self::follow_guests(shared);
        }
        // SAFETY: A guest from now on sees this thread inside, and earlier ones have left.
        shared.value.with_mut(
            #[inline(always)]
            |value| run(unsafe { &mut *value }),
        )
    }

    #[cold]
    fn follow_guests(shared: &Biased<T>) {
        let _held = shared.lock();
        // Relaxed: the mutex orders it, and shows later guests that the owner is inside.
        shared.must_share.store(u32::from(!shared.has_barrier), Ordering::Relaxed);
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        let mut is_owned = self.0.lock();
        *is_owned = false;
        // Relaxed: the mutex orders it.
        self.0.must_share.store(1, Ordering::Relaxed);
    }
}
