//! A table of stamped entries, which readers see whole or not at all.

use super::shim::{AtomicU64, Ordering, ZeroedWords, ordering, zeroed_words};

const FIELDS: usize = 4;
const CLOSED: u64 = 0;

/// Each entry is a stamp and four fields. One stamp always goes with the same fields.
#[derive(Debug)]
pub(crate) struct Table(ZeroedWords);

impl Table {
    pub fn new(entries: usize) -> Self {
        Self(zeroed_words(entries * (1 + FIELDS)))
    }

    #[inline]
    fn entry(&self, index: usize, stamp: u64) -> Option<&[AtomicU64; 1 + FIELDS]> {
        self.0.as_chunks().0.get(index).filter(|_| stamp != CLOSED)
    }

    /// Replaces an entry, if there is one at `index`. One thread at a time may do so.
    pub fn open(&self, index: usize, stamp: u64, values: [u64; FIELDS]) -> bool {
        let Some([current, fields @ ..]) = self.entry(index, stamp) else { return false };
        // Relaxed: the stores below publish it.
        current.store(CLOSED, Ordering::Relaxed);
        for (field, value) in fields.iter().zip(values) {
            // Release: a reader of the old stamp that sees this field then sees the stamp gone.
            field.store(value, ordering("table field store", Ordering::Release));
        }
        // Release: a reader of the new stamp sees the new fields.
        current.store(stamp, ordering("table stamp store", Ordering::Release));
        true
    }

    /// Returns `true` to the one caller that closed this stamp.
    pub fn close(&self, index: usize, stamp: u64) -> bool {
        // Relaxed: closing publishes nothing. The closer tells readers by other means.
        self.entry(index, stamp).is_some_and(|[current, ..]| {
            current.compare_exchange(stamp, CLOSED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        })
    }

    #[inline]
    pub fn get(&self, index: usize, stamp: u64) -> Option<[u64; FIELDS]> {
        let [current, fields @ ..] = self.entry(index, stamp)?;
        // Acquire: pairs with the stamp's store in `open`.
        if current.load(ordering("table stamp load", Ordering::Acquire)) != stamp {
            return None;
        }
        // Acquire: pairs with the fields' stores in `open`, and keeps the check below behind them.
        let acquire = ordering("table field load", Ordering::Acquire);
        let values = fields.each_ref().map(|field| field.load(acquire));
        // Relaxed: ordered by the loads above.
        (current.load(Ordering::Relaxed) == stamp).then_some(values)
    }
}
