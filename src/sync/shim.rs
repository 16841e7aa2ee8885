//! The atomics and cells of this module: the real ones, or loom's under `--cfg spinlane_loom`.

#[cfg(spinlane_loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64, fence},
    sync::{Mutex, MutexGuard},
};
pub(crate) use std::sync::atomic::Ordering;
#[cfg(not(spinlane_loom))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
#[cfg(not(spinlane_loom))]
pub(crate) use std::sync::{Mutex, MutexGuard};

/// A cell with the interface of loom's, which checks every access.
#[cfg(not(spinlane_loom))]
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(spinlane_loom))]
impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

#[cfg(spinlane_loom)]
pub(crate) type ZeroedWords = Box<[AtomicU64]>;
#[cfg(not(spinlane_loom))]
pub(crate) type ZeroedWords = crate::sys::os::sparse::SparseWords;

/// Words that are 0. The system backs only the pages that come to be used.
pub(crate) fn zeroed_words(count: usize) -> ZeroedWords {
    #[cfg(spinlane_loom)]
    return (0..count).map(|_| AtomicU64::new(0)).collect();
    #[cfg(not(spinlane_loom))]
    ZeroedWords::new(count)
}

/// The ordering used at a named site. A model weakens it, to show that it is needed.
#[inline(always)]
pub(crate) fn ordering(_site: &'static str, ordering: Ordering) -> Ordering {
    #[cfg(all(test, spinlane_loom))]
    if model::WEAKENED.get() == Some(_site) {
        return Ordering::Relaxed;
    }
    ordering
}

/// A full fence at a named site. A model removes it, to show that it is needed.
#[inline(always)]
pub(crate) fn full_fence(site: &'static str) {
    if ordering(site, Ordering::SeqCst) == Ordering::SeqCst {
        fence(Ordering::SeqCst);
    }
}

#[cfg(all(test, spinlane_loom))]
pub(crate) mod model {
    use std::cell::Cell;

    thread_local! {
        // loom runs all of a model's threads on the test's own.
        pub(super) static WEAKENED: Cell<Option<&'static str>> = const { Cell::new(None) };
    }

    /// Checks that `model` holds, and that it fails with each of `sites` weakened in turn.
    pub(crate) fn holds_and_needs(sites: &[&'static str], model: fn()) {
        loom::model(model);
        for &site in sites {
            let weakened = std::thread::spawn(move || {
                WEAKENED.set(Some(site));
                loom::model(model);
            });
            assert!(weakened.join().is_err(), "the model holds with {site} weakened");
        }
    }
}
