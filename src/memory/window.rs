//! Windows: ranges of memory that a worker may touch for a peer, looked up by id with no lock.

#![allow(unsafe_code)]

use super::id::Id;
use super::segments::View;
use super::{Place, Rights};
use crate::sync::table::Table;

/// A range of memory and the rights to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    /// Its table of segments, if it has one, lasts only as long as its memory does. So nobody looks
    /// into that who may not touch the memory.
    pub start: View<'static>,
    pub len: u64,
    pub rights: Rights,
}

impl Window {
    /// Says that the question was asked and the answer is no.
    pub const REFUSED: Self =
        Self { start: View::at(0, Place::Host), len: 0, rights: Rights::NONE };

    /// # Safety
    ///
    /// The view's table lives for as long as a worker may touch the memory through this window.
    pub unsafe fn new(start: View<'_>, len: u64, rights: Rights) -> Self {
        // SAFETY: The caller's promise.
        let start = unsafe { View::from_words(start.to_words(), start.place) };
        Self { start, len, rights }
    }

    /// Where `offset` lies, if `rights` are held and `reach` bytes from there are inside.
    pub fn admit(&self, rights: Rights, offset: u64, reach: u64) -> Option<View<'static>> {
        let inside = offset.checked_add(reach).is_some_and(|end| end <= self.len);
        (inside && self.rights.contains(rights)).then(|| self.start.skip(offset))
    }
}

/// A table of windows. Cold threads open them, and any thread reads or closes them.
#[derive(Debug)]
pub(crate) struct Windows(Table);

impl Windows {
    pub fn new(entries: usize) -> Self {
        Self(Table::new(entries))
    }

    /// Opens `id` in place of whatever had its index, or returns `false` if the index is too large.
    ///
    /// Only one thread at a time may open, and an id is never opened again with another window.
    pub fn open(&self, id: Id, window: Window) -> bool {
        let gpu = match window.start.place {
            Place::Host => 0,
            Place::Gpu(ordinal) => u64::from(ordinal) + 1,
        };
        let kind = gpu << 8 | u64::from(window.rights.bits());
        let [start, segments] = window.start.to_words();
        self.0.open(id.index(), id.0, [start, window.len, kind, segments])
    }

    /// Returns `true` to the one caller that closed it.
    pub fn close(&self, id: Id) -> bool {
        self.0.close(id.index(), id.0)
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<Window> {
        let [start, len, kind, segments] = self.0.get(id.index(), id.0)?;
        let place = match kind >> 8 {
            0 => Place::Host,
            gpu => Place::Gpu(gpu as u32 - 1),
        };
        let rights = Rights::from_bits_truncate(kind as u8);
        // SAFETY: `open` stored them.
        let start = unsafe { View::from_words([start, segments], place) };
        Some(Window { start, len, rights })
    }
}
