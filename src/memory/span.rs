//! A run of host bytes that someone else may be writing.

use crate::sys::copy::{copy_shared, copy_shared_word};
use crate::sys::os::memory::Mapping;

/// A pointer and a length, laid out as `iovec`.
///
/// It stands where a slice would claim too much: a peer or a NIC may write these bytes at any
/// time, so they are only ever copied, and checked after the copy.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Span {
    pub ptr: *mut u8,
    pub len: usize,
}

#[allow(unsafe_code)]
// SAFETY: A span is only a number until an `unsafe` block, with its own reason, goes through it.
unsafe impl Send for Span {}

impl Span {
    pub fn at(address: u64, len: usize) -> Self {
        Self { ptr: address as *mut u8, len }
    }

    /// A slice, only to be read.
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        Self { ptr: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    /// What follows the first `count` bytes, which must be there.
    pub fn skip(self, count: usize) -> Self {
        assert!(count <= self.len);
        Self { ptr: self.ptr.wrapping_add(count), len: self.len - count }
    }

    /// The first `count` bytes, which must be there.
    pub fn first(self, count: usize) -> Self {
        assert!(count <= self.len);
        Self { ptr: self.ptr, len: count }
    }
}

impl Mapping {
    /// The bytes that were asked for.
    #[inline]
    pub(crate) fn span(&self) -> Span {
        let (address, len) = self.range();
        Span::at(address, len)
    }
}

/// Writes one word, and a payload behind it.
///
/// # Safety
///
/// `to` is aligned for the word. As for [`copy_payload`], with the word's bytes writable too.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) unsafe fn write_headed(head: u64, payload: Span, to: *mut u8) {
    // SAFETY: The caller's promise.
    unsafe {
        to.cast::<u64>().write(head);
        copy_payload(payload, to.add(size_of::<u64>()));
    }
}

/// Copies a payload, with no call for the shortest.
///
/// # Safety
///
/// `from` is readable, as many bytes are writable at `to`, and the two do not overlap.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) unsafe fn copy_payload(from: Span, to: *mut u8) {
    // SAFETY: The caller's promise. The two words cover the payload, and overlap if it is short.
    unsafe {
        if (8..=16).contains(&from.len) {
            for at in [0, from.len - 8] {
                copy_shared_word(from.ptr.add(at), to.add(at));
            }
        } else {
            copy_shared(from.ptr, to, from.len);
        }
    }
}
