//! One lane's packets, put together into slots and into order. The hub's lock owns it.

use super::packet::{Cells, widen};
use crate::error::Result;
use crate::memory::span::Span;
use crate::sys::copy::copy_shared;
use crate::sys::os::memory::Mapping;
use crate::wire::Broken;

pub(super) struct Inbox {
    cells: Cells,
    memory: Mapping,
    /// For each cell that has come and has not been taken, the length of its slot. Otherwise 0.
    lens: Box<[u32]>,
    /// The cells that the link has taken, and those that it has released.
    taken: u64,
    pub released: u64,
}

impl Inbox {
    pub fn new(cells: Cells) -> Result<Self> {
        let memory = Mapping::anonymous(cells.memory_bytes())?;
        let lens = vec![0; cells.count.next_power_of_two() as usize].into();
        Ok(Self { cells, memory, lens, taken: 0, released: 0 })
    }

    #[inline]
    fn place(&self, cell: u64) -> usize {
        cell as usize & (self.lens.len() - 1)
    }

    #[inline]
    fn slot(&self, first: u64, len: u32) -> Span {
        self.memory.span().skip(self.cells.offset(first) as usize).first(len as usize)
    }

    /// Copies a packet's payload to its place, unless it has come before.
    ///
    /// # Safety
    ///
    /// The payload is readable.
    #[inline]
    pub unsafe fn put(
        &mut self,
        [first, len, part]: [u32; 3],
        payload: Span,
    ) -> Result<(), Broken> {
        let Some(first) = widen(first, self.taken) else { return Ok(()) };
        let (Cells { count, bytes, slot_bytes }, cells) = (self.cells, self.cells.of(len));
        let is_sound = (1..=slot_bytes).contains(&len)
            && part < cells
            && first + u64::from(cells) <= self.released + u64::from(count)
            && payload.len == (len - part * bytes).min(bytes) as usize;
        if !is_sound {
            return Err(Broken);
        }
        let to = self.slot(first, len).skip((part * bytes) as usize);
        // SAFETY: The caller vouches for the payload. It fits in its cell, which nobody has taken.
        unsafe { copy_shared(payload.ptr, to.ptr, payload.len) };
        self.lens[self.place(first + u64::from(part))] = len;
        Ok(())
    }

    /// The next slot, once it is whole. It stays until its cells are released.
    #[inline]
    pub fn take(&mut self) -> Option<Span> {
        let (first, len) = (self.taken, self.lens[self.place(self.taken)]);
        let cells = first..first + u64::from(self.cells.of(len));
        if len == 0
            || cells.end > self.released + u64::from(self.cells.count)
            || cells.clone().any(|cell| self.lens[self.place(cell)] != len)
        {
            return None;
        }
        self.taken = cells.end;
        cells.for_each(|cell| self.lens[self.place(cell)] = 0);
        Some(self.slot(first, len))
    }
}
