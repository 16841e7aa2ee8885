//! A send queue's doorbell: a record in memory, and a register of the NIC.
//!
//! A store of 8 bytes to the register makes the NIC fetch WQEs. With BlueFlame a whole WQE is stored
//! there, which saves that fetch. libmlx5 gives a context 16 registers, and then shares them among
//! QPs under a lock. We take none: 8 bytes are one store, and a shared register gets no more.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::barrier;
use super::wqe::BLOCK_BYTES;

/// In the count of a register's QPs: the only one is in the middle of a BlueFlame copy.
const COPYING: u32 = 1 << 31;

/// The registers of one context, by address, each with the count of its QPs. Any cold thread may
/// use it. Every QP of the context that ever rings must be counted.
#[derive(Default)]
pub(crate) struct Registers(Mutex<HashMap<usize, Arc<AtomicU32>>>);

pub(crate) struct Doorbell {
    record: *mut u32,
    register: *mut u8,
    /// The register has two halves of this size, which take turns. It is 0 without BlueFlame.
    half_bytes: usize,
    offset: usize,
    users: Arc<AtomicU32>,
}

impl Doorbell {
    /// # Safety
    ///
    /// While this lives, `record` is writable, and so are both halves of the register, or with none
    /// its first 8 bytes. The register and its halves are aligned to a block.
    pub unsafe fn new(
        record: *mut u32,
        (register, half_bytes): (*mut u8, usize),
        all: &Registers,
    ) -> Self {
        let mut all = all.0.lock().unwrap_or_else(PoisonError::into_inner);
        let users = all.entry(register as usize).or_default().clone();
        drop(all);
        // Relaxed: no copy starts once the count is above 1, and the word itself orders that.
        users.fetch_add(1, Ordering::Relaxed);
        // Acquire, with `ring_with`: a copy that had started has left its core.
        while users.load(Ordering::Acquire) & COPYING != 0 {
            std::thread::yield_now();
        }
        Self { record, register, half_bytes, offset: 0, users }
    }

    /// Announces the blocks below `end`.
    ///
    /// # Safety
    ///
    /// They hold whole WQEs, of which `last` is the last.
    #[inline(always)]
    pub(super) unsafe fn ring(&mut self, end: u16, last: *const u8) {
        // SAFETY: See `new`, and the caller's promise.
        unsafe {
            self.write_record(end);
            self.half().cast::<u64>().write_volatile(last.cast::<u64>().read());
        }
        self.finish();
    }

    /// As [`ring`](Self::ring) for a lone WQE, which goes through the register if it can.
    ///
    /// # Safety
    ///
    /// As for `ring`. The WQE has so many blocks, which lie together.
    #[inline(always)]
    pub(super) unsafe fn ring_with(&mut self, end: u16, wqe: *const u8, blocks: usize) {
        // Acquire, with `drop`: the stores of a QP that had the register before have left their core.
        let claim =
            || self.users.compare_exchange(1, 1 | COPYING, Ordering::Acquire, Ordering::Relaxed);
        // Relaxed: only a hint, which spares a shared register's line.
        let is_alone = || self.users.load(Ordering::Relaxed) == 1 && claim().is_ok();
        if blocks * BLOCK_BYTES > self.half_bytes || !is_alone() {
            // SAFETY: The caller's promise.
            return unsafe { self.ring(end, wqe) };
        }
        // SAFETY: See `new`, and the caller's promise. The WQE fits a half.
        unsafe {
            self.write_record(end);
            let half = self.half();
            for at in (0..blocks).map(|block| block * BLOCK_BYTES) {
                barrier::copy_to_register(wqe.add(at), half.add(at));
            }
        }
        self.finish();
        // Release: see `new`.
        self.users.fetch_sub(COPYING, Ordering::Release);
    }

    #[inline(always)]
    unsafe fn write_record(&mut self, end: u16) {
        barrier::before_record();
        // SAFETY: See `new`.
        unsafe { self.record.write_volatile(u32::from(end).to_be()) };
        barrier::around_register();
    }

    #[inline(always)]
    fn half(&self) -> *mut u8 {
        self.register.wrapping_add(self.offset)
    }

    #[inline(always)]
    fn finish(&mut self) {
        barrier::around_register();
        self.offset ^= self.half_bytes;
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // Release: see `ring_with`.
        self.users.fetch_sub(1, Ordering::Release);
    }
}
