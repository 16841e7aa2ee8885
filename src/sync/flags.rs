//! Flags that any thread raises and one thread takes, at a cost that follows how many are raised.

use crossbeam_utils::CachePadded;

use super::shim::{AtomicU64, Ordering, ZeroedWords, ordering, zeroed_words};

/// Three levels of bits, each of which says which words of the next may have one set.
pub(crate) struct Flags {
    any: CachePadded<AtomicU64>,
    words: ZeroedWords,
    flags: ZeroedWords,
}

impl Flags {
    pub fn new(count: usize) -> Self {
        let (words, flags) =
            (zeroed_words(count.div_ceil(64 * 64)), zeroed_words(count.div_ceil(64)));
        Self { any: CachePadded::new(AtomicU64::new(0)), words, flags }
    }

    pub fn raise(&self, index: usize) {
        // Release, thrice: pairs with `take`, for the level below and for what the flag is about.
        let release = ordering("flags raise", Ordering::Release);
        self.flags[index / 64].fetch_or(1 << (index % 64), release);
        self.words[index / (64 * 64)].fetch_or(1 << (index / 64 % 64), release);
        self.any.swap(1, release);
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        // Relaxed: only a hint. Whoever must not miss a flag is woken after it.
        self.any.load(Ordering::Relaxed) != 0
    }

    /// Lowers the flags, and hands over their indices in rising order.
    pub fn take(&self, mut each: impl FnMut(usize)) {
        // Acquire: pairs with `raise`.
        let take = |word: &AtomicU64| bits(word.swap(0, ordering("flags take", Ordering::Acquire)));
        _ = take(&self.any);
        for (at, words) in self.words.iter().enumerate() {
            // Relaxed: ordered by the swap of `any`.
            if words.load(Ordering::Relaxed) != 0 {
                for word in take(words).map(|bit| at * 64 + bit) {
                    take(&self.flags[word]).for_each(|bit| each(word * 64 + bit));
                }
            }
        }
    }
}

/// The numbers of the bits that are set.
pub(crate) fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}
