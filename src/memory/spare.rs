//! Keeps the list of a long plan that has been dropped, for the next. Any thread may use it.
//!
//! An allocator hands so much memory back to the kernel, and faulting it in again takes several
//! times as long as filling it.

use std::ops::{Deref, DerefMut, RangeInclusive};

use crossbeam_utils::atomic::AtomicCell;

/// Allocators keep shorter lists themselves, and a longer one is too much to hold on to.
const KEPT_BYTES: RangeInclusive<usize> = 64 << 10..=16 << 20;

#[expect(clippy::box_collection, reason = "only a pointer is swapped with no lock")]
pub(super) struct Spare<T>(AtomicCell<Option<Box<Vec<T>>>>);

/// A list that becomes the spare when it is dropped.
pub(super) struct Kept<T: 'static>(Vec<T>, &'static Spare<T>);

impl<T> Spare<T> {
    pub const fn new() -> Self {
        Self(AtomicCell::new(None))
    }

    /// An empty list with room for `count`, unless there is not enough memory.
    pub fn take(&'static self, count: usize) -> Option<Kept<T>> {
        let spare = KEPT_BYTES.contains(&(count * size_of::<T>())).then(|| self.0.take());
        // A plan that lives long must not hold many times its own size.
        let fits = |list: &Vec<T>| (count..=4 * count).contains(&list.capacity());
        let mut list = spare.flatten().map(|list| *list).filter(fits).unwrap_or_default();
        list.try_reserve_exact(count).ok()?;
        Some(Kept(list, self))
    }
}

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        if KEPT_BYTES.contains(&(self.0.capacity() * size_of::<T>())) {
            self.0.clear();
            self.1.0.store(Some(Box::new(std::mem::take(&mut self.0))));
        }
    }
}

impl<T> Deref for Kept<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Kept<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_serves_again_empty_and_only_where_it_fits() {
        static SPARE: Spare<u64> = Spare::new();
        let mut first = SPARE.take(100_000).unwrap();
        first.push(7);
        drop(first);
        assert_eq!(SPARE.take(10).unwrap().capacity(), 10);
        let again = SPARE.take(90_000).unwrap();
        assert_eq!((again.len(), again.capacity()), (0, 100_000));
        assert_eq!(SPARE.take(90_000).unwrap().capacity(), 90_000);
        drop(again);
        assert_eq!(SPARE.take(10_000).unwrap().capacity(), 10_000);
        drop(SPARE.take(3 << 20).unwrap());
        assert_eq!(SPARE.0.take().unwrap().capacity(), 10_000);
    }
}
