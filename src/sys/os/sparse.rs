//! Tables that are sized for a limit and mostly unused, so that only their used pages take memory.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// From here up a table has pages of its own. The heap would clear, and so back, all of a block
/// that it has used before.
const MAPPED_WORDS: usize = 1 << 14;

/// Words that start at 0.
pub(crate) struct SparseWords(NonNull<[AtomicU64]>);

// SAFETY: It owns its atomics, as a box would.
unsafe impl Send for SparseWords {}
// SAFETY: As for `Send`.
unsafe impl Sync for SparseWords {}

fn map(bytes: usize) -> Result<*mut std::ffi::c_void, Errno> {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: The kernel chooses the address, so nothing is replaced.
    unsafe { mm::mmap_anonymous(null_mut(), bytes, rights, MapFlags::PRIVATE) }
}

/// Fails unless tables of this many bytes could be mapped now.
pub(crate) fn check_address_space(bytes: usize) -> Result<(), Errno> {
    // SAFETY: Nothing refers to the trial mapping.
    unsafe { mm::munmap(map(bytes)?, bytes) }
}

impl SparseWords {
    pub fn new(count: usize) -> Self {
        if count < MAPPED_WORDS {
            return Self(Box::leak((0..count).map(|_| AtomicU64::new(0)).collect()).into());
        }
        let layout = Layout::array::<AtomicU64>(count).expect("a table's limit is far below that");
        let start = map(layout.size()).ok().and_then(NonNull::new);
        let start = start.unwrap_or_else(|| handle_alloc_error(layout));
        // SAFETY: The range is the new mapping, and the advice changes no byte. A kernel with no
        // huge pages refuses it.
        let _ = unsafe { mm::madvise(start.as_ptr(), layout.size(), Advice::LinuxNoHugepage) };
        Self(NonNull::slice_from_raw_parts(start.cast(), count))
    }
}

impl Deref for SparseWords {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: The words are initialised, and live until the drop.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SparseWords {
    fn drop(&mut self) {
        let (words, bytes) = (self.0.as_ptr(), size_of_val::<[AtomicU64]>(self));
        // SAFETY: `new` made a box or a mapping by the same count, and nothing borrows it now.
        unsafe {
            match words.len() < MAPPED_WORDS {
                true => drop(Box::from_raw(words)),
                false => _ = mm::munmap(words.cast(), bytes),
            }
        }
    }
}

impl std::fmt::Debug for SparseWords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} words", self.len())
    }
}
