//! Windows: ranges of memory that a driver may touch for a peer, looked up by id with no lock.

use super::id::Id;
use super::{Place, Rights};
use crate::sync::table::Table;

/// An address and the kind of memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub address: u64,
    pub place: Place,
}

impl Spot {
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, place: self.place }
    }
}

/// A range of memory and the rights to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub start: Spot,
    pub len: u64,
    pub rights: Rights,
}

impl Window {
    /// Says that the question was asked and the answer is no.
    pub const REFUSED: Self =
        Self { start: Spot { address: 0, place: Place::Host }, len: 0, rights: Rights::NONE };

    /// Where `offset` lies, if `rights` are held and `reach` bytes from there are inside.
    pub fn admit(&self, rights: Rights, offset: u64, reach: u64) -> Option<Spot> {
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
        self.0.open(id.index(), id.0, [window.start.address, window.len, kind])
    }

    /// Returns `true` to the one caller that closed it.
    pub fn close(&self, id: Id) -> bool {
        self.0.close(id.index(), id.0)
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<Window> {
        let [address, len, kind] = self.0.get(id.index(), id.0)?;
        let place = match kind >> 8 {
            0 => Place::Host,
            gpu => Place::Gpu(gpu as u32 - 1),
        };
        let rights = Rights::from_bits_truncate(kind as u8);
        Some(Window { start: Spot { address, place }, len, rights })
    }
}
