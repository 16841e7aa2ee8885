//! Telling a forked child from its parent, and what the child must not keep of the parent's.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{self, MapFlags, ProtFlags};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The thread that forks holds it, so the child finds it whole.
static CHILD_WORK: Mutex<ChildWork> =
    Mutex::new(ChildWork { close: BTreeSet::new(), map: BTreeMap::new() });

thread_local! {
    /// It has no destructor, so a thread can fork even as it ends.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ChildWork>>>> =
        const { Cell::new(None) };
}

/// What a child does before `fork` returns in it.
struct ChildWork {
    close: BTreeSet<RawFd>,
    /// By address: the length and the file of a shared mapping.
    map: BTreeMap<usize, (usize, Arc<OwnedFd>)>,
}

fn child_work() -> MutexGuard<'static, ChildWork> {
    CHILD_WORK.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: The handlers never unwind, and the child's one needs no other thread.
        let errno = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        if errno != 0 {
            tracing::warn!(errno, "cannot watch for forks; a child must not use this engine");
        }
    });
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(child_work())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    // Relaxed: this is the child's only thread.
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(mut work) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for &fd in &work.close {
        // SAFETY: Its `CloseOnFork` is of an older generation now, and never closes it.
        unsafe { rustix::io::close(fd) };
    }
    for (&address, (len, file)) in &work.map {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE | MapFlags::NORESERVE;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: It replaces nothing. The range is vacant, as the mapping was not inherited.
        let _ = unsafe { mm::mmap(address as *mut _, *len, rights, flags, file, 0) };
    }
    // The allocator may not be ready to free anything yet.
    std::mem::forget((std::mem::take(&mut work.close), std::mem::take(&mut work.map)));
}

/// Gives later children a copy-on-write mapping of `file`, where this process has one that they
/// do not inherit. `None` ends that.
pub(super) fn map_in_children(address: usize, file: Option<(usize, Arc<OwnedFd>)>) {
    let map = &mut child_work().map;
    match file {
        Some(file) => map.insert(address, file),
        None => map.remove(&address),
    };
}

/// A descriptor that is closed in a forked child, which must not use it.
///
/// A child's copy of a socket would keep the parent's port taken and its connections open after
/// the parent has died.
#[derive(Debug)]
pub(crate) struct CloseOnFork<T: AsFd> {
    inner: ManuallyDrop<T>,
    generation: u32,
}

impl<T: AsFd> CloseOnFork<T> {
    /// No fork comes between `open` and the result. So `open` must not block, nor make or drop
    /// another of these.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        watch();
        let mut work = child_work();
        Ok(Self::listed(open()?, &mut work))
    }

    /// For a descriptor that is open already. A child that was forked since then keeps it.
    pub fn new(inner: T) -> Self {
        watch();
        Self::listed(inner, &mut child_work())
    }

    fn listed(inner: T, work: &mut ChildWork) -> Self {
        work.close.insert(inner.as_fd().as_raw_fd());
        Self { inner: ManuallyDrop::new(inner), generation: generation() }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // In a child the number may be another file's by now.
        if self.generation == generation() {
            let mut work = child_work();
            work.close.remove(&self.inner.as_fd().as_raw_fd());
            // SAFETY: It is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
