//! The sizes on which both buffers of a socket agree.

pub(super) const HEADER_BYTES: usize = 8;

/// Frames that start within this many bytes of each other share a system call.
pub(super) const WINDOW_BYTES: usize = 64 << 10;

/// The length on the wire of a slot of `len` bytes.
pub(super) const fn frame_bytes(len: usize) -> usize {
    HEADER_BYTES + len.next_multiple_of(8)
}
