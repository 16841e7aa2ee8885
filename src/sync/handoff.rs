//! The completion hand-off: a ring from one worker to one port.
//!
//! An entry and its stamp share a cache line, and the two ends share no index, so a completion
//! costs one transfer of one line. The ring needs no check for room, because submitting reserves it.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::shim::{AtomicU64, Ordering, UnsafeCell, ordering};

#[repr(align(64))]
struct Entry<T> {
    /// How many values had been given when this one was.
    stamp: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: The stamp hands a value to the taker, and `give`'s contract hands the entry back.
unsafe impl<T: Send> Sync for Entry<T> {}

/// A ring with room for at least `capacity` values.
pub(crate) fn ring<T: Copy>(capacity: usize) -> (Giver<T>, Taker<T>) {
    let empty =
        |_| Entry { stamp: AtomicU64::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) };
    let entries: Arc<[_]> = (0..capacity.next_power_of_two()).map(empty).collect();
    (Giver { entries: Arc::clone(&entries), given: 0 }, Taker { entries, taken: 0 })
}

pub(crate) struct Giver<T> {
    entries: Arc<[Entry<T>]>,
    given: u64,
}

impl<T: Copy> Giver<T> {
    /// # Safety
    ///
    /// The taking of all but `capacity - 1` of the values given so far happened before this call.
    #[inline(always)]
    pub unsafe fn give(&mut self, value: T) {
        let entry = &self.entries[self.given as usize & (self.entries.len() - 1)];
        // SAFETY: By the caller's promise the taker has finished with this entry, and it does not
        // come back to it before the stamp changes.
        entry.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.given += 1;
        // Release: pairs with the Acquire in `take`, for the value and for the bytes it reports.
        entry.stamp.store(self.given, ordering("handoff give", Ordering::Release));
    }
}

pub(crate) struct Taker<T> {
    entries: Arc<[Entry<T>]>,
    taken: u64,
}

impl<T: Copy> Taker<T> {
    /// Whether `take` would find something.
    #[inline]
    pub fn has_news(&self) -> bool {
        let entry = &self.entries[self.taken as usize & (self.entries.len() - 1)];
        // Relaxed: only a hint.
        entry.stamp.load(Ordering::Relaxed) == self.taken + 1
    }

    #[inline]
    pub fn take(&mut self) -> Option<T> {
        let entry = &self.entries[self.taken as usize & (self.entries.len() - 1)];
        // Acquire: pairs with the Release in `give`.
        if entry.stamp.load(ordering("handoff take", Ordering::Acquire)) != self.taken + 1 {
            return None;
        }
        self.taken += 1;
        // SAFETY: The stamp says that the value is written, and `give`'s contract that it stays.
        Some(entry.value.with(|cell| unsafe { cell.read().assume_init() }))
    }
}
