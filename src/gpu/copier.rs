//! What a worker asks of a GPU. Each copier belongs to one worker's thread.

use crate::error::Fault;
use crate::memory::batch::{Batch, Side};
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};

/// The size of a staging slot. No lane's slot is larger.
pub(crate) const STAGE_BYTES: usize = 256 << 10;

/// The largest [`Batch::index`] that one launch takes.
pub(crate) const MAX_INDEX_BYTES: usize = 1 << 20;

/// A launch's place in its copier's order. The first is 1.
pub(crate) type Ticket = u64;

/// A leased slot of pinned host memory, which the CPU and the kernels see at the same address.
#[derive(Debug)]
pub(crate) struct Stage {
    pub slot: u32,
    pub span: Span,
}

/// One GPU's stream, kernels and staging slots. No call blocks or allocates.
///
/// Launches finish in the order in which they were made. Unless it is unordered, each also starts
/// only once those before it have finished.
pub(crate) trait Copier: Send {
    /// Leases a staging slot, unless all are leased or still in use by a launch.
    fn stage(&mut self) -> Option<Stage>;

    /// Returns a slot. It is leased again only once every launch made so far has finished.
    fn unstage(&mut self, stage: Stage);

    /// Whether one more launch, with an index of this many bytes, fits now.
    fn has_room(&mut self, index_bytes: usize) -> bool;

    /// Where the next launch keeps an index of this many bytes, for which [`has_room`] said yes.
    /// Page pairs that are put there are not copied again. It is aligned to a line, private to this
    /// process, and the caller's until that launch.
    ///
    /// [`has_room`]: Self::has_room
    fn next_table(&mut self, index_bytes: usize) -> Span;

    /// Copies the pieces of `batch` with one kernel. The batch is free on return.
    ///
    /// # Safety
    ///
    /// [`has_room`](Self::has_room) said yes. Every piece lies in memory that this GPU can reach
    /// and that stays valid until the launch has finished. So does the table of a lent source.
    unsafe fn copy(
        &mut self,
        batch: Batch<'_>,
        source: Side,
        destination: Side,
    ) -> Result<Ticket, Fault>;

    /// As [`copy`](Self::copy), but it may run beside earlier launches, so that the GPU does not
    /// drain between them.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_unordered(
        &mut self,
        batch: Batch<'_>,
        source: Side,
        destination: Side,
    ) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise is passed on.
        unsafe { self.copy(batch, source, destination) }
    }

    /// Combines `len` bytes at `source` into `destination`.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). Both addresses and `len` are multiples of the element's size.
    unsafe fn reduce(
        &mut self,
        how: (Reduce, Element),
        source: u64,
        destination: u64,
        len: u64,
    ) -> Result<Ticket, Fault>;

    /// The last launch that has finished, with its writes visible to the CPU and to later GPU work.
    ///
    /// After an error no launch touches memory any more, and every later call fails.
    fn finished(&mut self) -> Result<Ticket, Fault>;

    /// Makes what a NIC has written to this GPU visible to GPU work launched afterwards.
    fn flush_nic_writes(&mut self) -> Result<(), Fault>;
}
