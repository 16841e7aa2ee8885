//! A send queue's doorbell: a record in memory, and a register of the NIC.
//!
//! A store of 8 bytes to the register makes the NIC fetch WQEs, and any number of threads may share
//! one for that. With BlueFlame a whole WQE is stored there, which saves the fetch. That takes a
//! register of one thread's own, or else a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::barrier;
use super::wqe::BLOCK_BYTES;

/// Where in a register the next doorbell goes. The QPs of a link share both. Relaxed, since one
/// thread at a time has the link.
pub(crate) type Turn = Arc<AtomicUsize>;

pub(crate) struct Doorbell {
    record: *mut u32,
    register: *mut u8,
    /// The register has two halves of this size, which take turns. It is 0 without BlueFlame.
    half_bytes: usize,
    turn: Turn,
}

impl Doorbell {
    /// # Safety
    ///
    /// While this lives, `record` is writable, and so are both halves of the register, or with none
    /// its first 8 bytes. Halves are aligned to a block, and only doorbells with this turn use them.
    pub unsafe fn new(record: *mut u32, register: *mut u8, half_bytes: usize, turn: Turn) -> Self {
        Self { record, register, half_bytes, turn }
    }

    /// Announces the blocks below `end`. If that adds one WQE alone, of `lone_blocks` that lie
    /// together, it goes through the register if it fits. Otherwise `lone_blocks` is 0.
    ///
    /// The steps are those of libmlx5's `post_send_db`.
    ///
    /// # Safety
    ///
    /// The blocks hold whole WQEs, of which `last` is the last.
    #[inline(always)]
    pub(super) unsafe fn ring(&mut self, end: u16, last: *const u8, lone_blocks: usize) {
        let (offset, half_bytes) = (self.turn.load(Ordering::Relaxed), self.half_bytes);
        self.turn.store(offset ^ half_bytes, Ordering::Relaxed);
        let (record, half) = (self.record, self.register.wrapping_add(offset));
        let lone_bytes = lone_blocks * BLOCK_BYTES;
        barrier::before_record();
        // SAFETY: See `new`, and the caller's promise.
        unsafe {
            record.write_volatile(u32::from(end).to_be());
            barrier::around_register();
            if (1..=half_bytes).contains(&lone_bytes) {
                barrier::copy_to_register(last, half, lone_bytes);
            } else {
                half.cast::<u64>().write_volatile(last.cast::<u64>().read());
            }
        }
        barrier::around_register();
    }
}
