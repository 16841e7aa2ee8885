//! Host memory from the kernel: private, shared with peers, or a peer's.
//!
//! A forked child gets its own copy of a private mapping. Of a shared one it gets nothing, unless
//! [`Mapping::show_to_children`] was called.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::{fork, headroom};
use crate::error::{Error, ErrorKind, Result, Size};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Beyond any machine's address space, and small enough that rounding it up cannot overflow.
const MAX_BYTES: usize = 1 << 60;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Linux 6.1 and later. The libc crate has it only for glibc.
const MADV_COLLAPSE: c_int = 25;

/// Page-aligned memory that is unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: usize,
    len: usize,
    /// `len` in whole pages, and at least one.
    mapped_bytes: usize,
    writable: bool,
    /// For a mapping that children do not inherit: the fork generation that has it.
    generation: Option<u32>,
    is_shown_to_children: bool,
}

impl Mapping {
    /// Zeroed private memory, backed at its first touch.
    pub fn anonymous(len: usize) -> Result<Self> {
        let action = || format!("allocate {} of host memory", Size(len as u64));
        check_headroom(len, action)?;
        let map = || {
            let mapping = Self::reserve(len, page_size(), READ_WRITE)?;
            mapping.prefer_huge_pages();
            Ok(mapping)
        };
        map().map_err(|errno: Errno| Error::os(action(), errno))
    }

    /// Zeroed memory that only this mapping can write, and a descriptor through which others
    /// can read it. `name` shows in /proc.
    pub fn shared(name: &str, len: usize) -> Result<(Self, OwnedFd)> {
        // Reserved huge pages are not counted as available, and `mmap` claims them or fails.
        if (HUGE_PAGE_BYTES..=MAX_BYTES).contains(&len) {
            let flags = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
            if let Ok(made) = Self::sealed(name, len, HUGE_PAGE_BYTES, flags) {
                return Ok(made);
            }
        }
        let action = || format!("allocate {} of shared memory", Size(len as u64));
        check_headroom(len, action)?;
        Self::sealed(name, len, page_size(), MemfdFlags::empty()).map_err(|errno| match errno {
            Errno::NOSPC => Error::os(action(), Errno::NOMEM),
            Errno::INVAL => Error::os(action(), errno).remedy("sealing it needs Linux 5.1"),
            _ => Error::os(action(), errno),
        })
    }

    /// The first `len` bytes of what a peer made with [`shared`](Self::shared), read-only.
    pub fn peer(fd: impl AsFd, len: usize) -> Result<Self> {
        let action = || format!("map {} of a peer's memory", Size(len as u64));
        let refuse = |cause| Error::new(ErrorKind::BadDescriptor, action(), cause);
        // The seals come first, since only they make the size final. The seal against writing
        // also forbids holes, where a huge page might not be had again.
        let seals = fs::fcntl_get_seals(&fd).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK | SealFlags::FUTURE_WRITE) {
            return Err(refuse("it is not a sealed memfd"));
        }
        let status = fs::fstat(&fd).map_err(|errno| Error::os(action(), errno))?;
        if len > MAX_BYTES || (status.st_size as u64) < len as u64 {
            return Err(refuse("it is shorter than that"));
        }
        // Whoever touches a hole first pays for its page.
        check_headroom(
            len.saturating_sub((status.st_blocks as usize).saturating_mul(512)),
            action,
        )?;
        let system = fs::fstatfs(&fd).map_err(|errno| Error::os(action(), errno))?;
        Self::of_file(fd, len, page_size().max(system.f_bsize as usize), ProtFlags::READ)
            .map_err(|errno| Error::os(action(), errno))
    }

    /// Lets a forked child use pointers into a [`shared`](Self::shared) mapping of `fd`. The child
    /// reads the parent's pages until it writes to them, and its writes stay its own.
    pub fn show_to_children(&mut self, fd: Arc<OwnedFd>) {
        fork::map_in_children(self.address, Some((self.mapped_bytes, fd)));
        self.is_shown_to_children = true;
    }

    /// The address and the length that was asked for.
    #[inline]
    pub fn range(&self) -> (u64, usize) {
        (self.address as u64, self.len)
    }

    /// Backs and maps every page now, so that no transfer meets a page fault. The contents stay.
    ///
    /// Before Linux 5.14 it does nothing.
    pub fn populate(&self) -> Result<()> {
        let advice = match self.writable {
            true => libc::MADV_POPULATE_WRITE,
            false => libc::MADV_POPULATE_READ,
        };
        if self.writable && self.generation.is_some() {
            // Most systems fault no huge page into a memfd, but make one when asked to, around
            // at least one small page. Scattered copies then miss the TLB far less often.
            for offset in (0..self.len / HUGE_PAGE_BYTES).map(|page| page * HUGE_PAGE_BYTES) {
                let made = self
                    .advise(offset, page_size(), advice)
                    .and_then(|()| self.advise(offset, HUGE_PAGE_BYTES, MADV_COLLAPSE));
                if made.is_err_and(|errno| errno != Errno::AGAIN) {
                    break;
                }
            }
        }
        match self.advise(0, self.mapped_bytes, advice) {
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(errno) => {
                // EFAULT stands for the SIGBUS that a touch would have raised.
                let errno = if errno == Errno::FAULT { Errno::NOMEM } else { errno };
                Err(Error::os(format_args!("back {} of memory", Size(self.len as u64)), errno))
            }
        }
    }

    fn sealed(
        name: &str,
        len: usize,
        page_bytes: usize,
        flags: MemfdFlags,
    ) -> Result<(Self, OwnedFd), Errno> {
        let fd = fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let file_bytes = len.max(1).next_multiple_of(page_bytes) as u64;
        fs::ftruncate(&fd, file_bytes)?;
        let mapping = Self::of_file(&fd, len, page_bytes, READ_WRITE)?;
        if headroom::is_strict() {
            retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), 0, file_bytes))?;
        }
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        fs::fcntl_add_seals(&fd, seals)?;
        Ok((mapping, fd))
    }

    fn of_file(
        fd: impl AsFd,
        len: usize,
        page_bytes: usize,
        rights: ProtFlags,
    ) -> Result<Self, Errno> {
        fork::watch();
        let mut mapping = Self::reserve(len, page_bytes, ProtFlags::empty())?;
        let (address, bytes) = (mapping.address as *mut _, mapping.mapped_bytes);
        // A fixed `mmap` that fails may leave a hole for another thread to take. So the refusals
        // that are expected, such as a lack of huge pages, are met at another address first.
        // SAFETY: The kernel chooses the trial's address, and nothing refers to it.
        unsafe {
            mm::munmap(mm::mmap(null_mut(), bytes, rights, MapFlags::SHARED, &fd, 0)?, bytes)
        }?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: It replaces only the reservation, which nothing refers to.
        if let Err(errno) = unsafe { mm::mmap(address, bytes, rights, flags, &fd, 0) } {
            std::mem::forget(mapping);
            return Err(errno);
        }
        mapping.writable = rights.contains(ProtFlags::WRITE);
        mapping.advise(0, mapping.mapped_bytes, libc::MADV_DONTFORK)?;
        mapping.generation = Some(fork::generation());
        mapping.prefer_huge_pages();
        Ok(mapping)
    }

    /// Private memory, aligned to a huge page if it can hold one.
    fn reserve(len: usize, page_bytes: usize, rights: ProtFlags) -> Result<Self, Errno> {
        let mapped_bytes = len.max(1).next_multiple_of(page_bytes);
        let alignment = page_bytes.max(if len < HUGE_PAGE_BYTES { 0 } else { HUGE_PAGE_BYTES });
        let total = mapped_bytes + alignment - page_size();
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), total, rights, MapFlags::PRIVATE) }?;
        let start = start as usize;
        let address = start.next_multiple_of(alignment);
        for (from, to) in [(start, address), (address + mapped_bytes, start + total)] {
            if from < to {
                // SAFETY: This is slack of the mapping just made, which nothing refers to.
                let _ = unsafe { mm::munmap(from as *mut _, to - from) };
            }
        }
        let writable = rights.contains(ProtFlags::WRITE);
        Ok(Self {
            address,
            len,
            mapped_bytes,
            writable,
            generation: None,
            is_shown_to_children: false,
        })
    }

    fn prefer_huge_pages(&self) {
        if self.len >= HUGE_PAGE_BYTES {
            // A kernel without them refuses, and small pages serve.
            let _ = self.advise(0, self.mapped_bytes, libc::MADV_HUGEPAGE);
        }
    }

    fn advise(&self, offset: usize, len: usize, advice: c_int) -> Result<(), Errno> {
        retry_on_intr(|| {
            // SAFETY: The range is part of this mapping, and no advice given here changes a byte.
            match unsafe { libc::madvise((self.address + offset) as _, len, advice) } {
                0 => Ok(()),
                _ => {
                    Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
                }
            }
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A child that did not inherit the mapping may have something else at its address.
        if self.generation.is_none_or(|generation| generation == fork::generation()) {
            if self.is_shown_to_children {
                fork::map_in_children(self.address, None);
            }
            // SAFETY: The range is this mapping's own, and whoever uses its span keeps it alive.
            let _ = unsafe { mm::munmap(self.address as *mut _, self.mapped_bytes) };
        }
    }
}

/// Refuses a size that the kernel would grant now, and kill the process for later.
fn check_headroom(len: usize, action: impl Fn() -> String) -> Result<()> {
    // Asking costs more than a small mapping does.
    if len < HUGE_PAGE_BYTES {
        return Ok(());
    }
    let available = headroom::available_bytes().unwrap_or(u64::MAX).min(MAX_BYTES as u64);
    if len as u64 <= available {
        return Ok(());
    }
    let cause = format!("only {} is available", Size(available));
    Err(Error::new(ErrorKind::OutOfMemory, action(), cause)
        .remedy("ask for less, free some, or raise the container's memory limit"))
}
