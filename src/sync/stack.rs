//! A set of indices that any thread adds to and one thread at a time empties.

use super::shim::{AtomicU64, Ordering, ZeroedWords, ordering, zeroed_words};

/// A linked stack. Links hold an index plus 1, so that 0 is the end.
///
/// An index may be pushed again only after `drain` has handed it over.
#[derive(Debug)]
pub(crate) struct Stack {
    top: AtomicU64,
    below: ZeroedWords,
}

impl Stack {
    pub fn new(indices: usize) -> Self {
        Self { top: AtomicU64::new(0), below: zeroed_words(indices) }
    }

    pub fn push(&self, index: usize) {
        // Relaxed: only a guess, which the exchange checks.
        let mut top = self.top.load(Ordering::Relaxed);
        loop {
            // Relaxed: the exchange publishes it.
            self.below[index].store(top, Ordering::Relaxed);
            // Release: pairs with the Acquire in `drain`. Later pushes continue the sequence.
            let release = ordering("stack push", Ordering::Release);
            match self.top.compare_exchange(top, index as u64 + 1, release, Ordering::Relaxed) {
                Ok(_) => return,
                Err(newer) => top = newer,
            }
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        // Relaxed: a hint. Whoever must not miss a push is woken after it.
        self.top.load(Ordering::Relaxed) == 0
    }

    /// Hands over every index, the newest first.
    #[inline]
    pub fn drain(&self, mut each: impl FnMut(usize)) {
        if self.is_empty() {
            return;
        }
        // Acquire: pairs with the Release in `push`.
        let mut link = self.top.swap(0, ordering("stack drain", Ordering::Acquire));
        while let Some(index) = (link as usize).checked_sub(1) {
            // Relaxed: ordered by the swap. It is read first, as `each` may let the index return.
            link = self.below[index].load(Ordering::Relaxed);
            each(index);
        }
    }
}
