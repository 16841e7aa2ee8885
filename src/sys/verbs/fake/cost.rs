//! What a poller's work costs in the timed simulation. docs/performance.md gives each figure's source.
//!
//! Each function moves this thread's virtual clock, which is that of the poller whose pass it is.

use crate::sys::os::clock::VIRTUAL_NS;

/// A pass that finds nothing to do.
pub(crate) const PASS_NS: u64 = 50;

/// Taking a transfer from its port, cutting, fencing and signalling it, and handing it back.
pub(crate) const TRANSFER_NS: u64 = 380;

const DOORBELL_NS: u64 = 100;
const REQUEST_NS: u64 = 30;
const COMPLETION_NS: u64 = 30;
const PIECE_NS: u64 = 27;
const COPIED_BYTES_PER_NS: u64 = 10;

pub(crate) fn spend(time_ns: u64) {
    VIRTUAL_NS.set(VIRTUAL_NS.get().map(|now_ns| now_ns + time_ns));
}

/// Posting so many requests behind one doorbell.
pub(crate) fn posted(requests: usize) {
    spend(DOORBELL_NS + REQUEST_NS * requests as u64);
}

/// Taking so many completions, and posting again the receives among them.
pub(crate) fn polled(completions: usize) {
    spend(COMPLETION_NS * completions as u64);
}

/// Gathering pieces into a slot, or scattering them from one.
pub(crate) fn copied(pieces: usize, bytes: u64) {
    spend(PIECE_NS * pieces as u64 + bytes / COPIED_BYTES_PER_NS);
}
