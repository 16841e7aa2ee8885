//! What a worker asks of a GPU. Each copier belongs to one worker's thread.

use crate::error::Fault;
use crate::memory::batch::{Batch, Grid, Piece, Side};
use crate::memory::recall::Recall;
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};

/// The size of a staging slot. No lane's slot is larger.
pub(crate) const STAGE_BYTES: usize = 256 << 10;

/// The largest [`Batch::index`] that one launch takes.
pub(crate) const MAX_INDEX_BYTES: usize = 1 << 20;

/// The most layers that one launch takes.
pub(crate) const MAX_LAYERS: usize = 64;

/// The most pieces that one call of a copy engine takes.
pub(crate) const MAX_ENGINE_PIECES: usize = 256;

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
    /// and that stays valid until the launch has finished. So does the table of an exported source.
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

    /// As [`copy_unordered`](Self::copy_unordered), for the same pages in each of up to
    /// [`MAX_LAYERS`] layers. A layer is the addresses from which the grid's offsets count.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_layers(
        &mut self,
        pages: (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        recall: Option<Recall>,
    ) -> Result<Ticket, Fault>;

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

/// Copies between a GPU and pinned host memory with no kernel. No call blocks or allocates.
pub(crate) trait CopyEngine: Send {
    /// The shortest pieces with which it fills the bus.
    fn filling_bytes(&self) -> u64;

    fn has_room(&self) -> bool;

    /// Starts to copy up to [`MAX_ENGINE_PIECES`] pieces, whose offsets are addresses. Calls finish
    /// in order.
    ///
    /// # Safety
    ///
    /// There is room, and the pieces stay valid until the call has finished.
    unsafe fn copy(&mut self, pieces: &[Piece]) -> Ticket;

    /// The last call that has finished. After an error none touches memory any more.
    fn finished(&mut self) -> Result<Ticket, Fault>;
}

/// A copier, and how far its launches have been seen to come.
pub(crate) struct Launcher {
    pub copier: Box<dyn Copier>,
    launched: Ticket,
    finished: Ticket,
    fault: Option<Fault>,
}

impl Launcher {
    pub fn new(copier: Box<dyn Copier>) -> Self {
        Self { copier, launched: 0, finished: 0, fault: None }
    }

    pub fn last(&self) -> Ticket {
        self.launched
    }

    pub fn is_idle(&self) -> bool {
        self.outcome(self.launched).is_some()
    }

    /// Notes which launches have finished, and says whether any has.
    pub fn poll(&mut self) -> bool {
        let before = self.finished;
        match self.copier.finished() {
            Ok(finished) => self.finished = finished,
            Err(fault) => self.fault = Some(fault),
        }
        self.finished != before || self.fault.is_some()
    }

    /// How a launch ended, once it no longer touches memory.
    #[inline]
    pub fn outcome(&self, ticket: Ticket) -> Option<Result<(), Fault>> {
        if self.finished >= ticket { Some(Ok(())) } else { self.fault.map(Err) }
    }

    pub fn has_room(&mut self, index_bytes: usize) -> Result<bool, Fault> {
        self.fault.map_or_else(|| Ok(self.copier.has_room(index_bytes)), Err)
    }

    pub fn launch(
        &mut self,
        make: impl FnOnce(&mut dyn Copier) -> Result<Ticket, Fault>,
    ) -> Result<Ticket, Fault> {
        self.launched = make(&mut *self.copier)?;
        Ok(self.launched)
    }
}
