//! Words that only rise. Whoever sees a value also sees what was done before it was reached.

use super::shim::{Ordering, ZeroedWords, ordering, zeroed_words};

#[derive(Debug)]
pub(crate) struct Words(ZeroedWords);

impl Words {
    pub fn new(count: usize) -> Self {
        Self(zeroed_words(count))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// A word that is not there reads as 0.
    #[inline]
    pub fn get(&self, index: usize) -> u64 {
        // Acquire: pairs with the Release in `raise` and `bump`.
        self.0.get(index).map_or(0, |word| word.load(ordering("words get", Ordering::Acquire)))
    }

    /// Raises a word to at least `value`, and says whether it is there.
    pub fn raise(&self, index: usize, value: u64) -> bool {
        // Release: pairs with the Acquire in `get`.
        let release = ordering("words raise", Ordering::Release);
        self.0.get(index).map(|word| word.fetch_max(value, release)).is_some()
    }

    /// Adds 1 to a word, and says whether it is there.
    pub fn bump(&self, index: usize) -> bool {
        // Release: pairs with the Acquire in `get`.
        let release = ordering("words bump", Ordering::Release);
        self.0.get(index).map(|word| word.fetch_add(1, release)).is_some()
    }
}
