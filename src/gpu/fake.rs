//! A copier over host memory whose launches finish late, for tests. One thread owns it.
//!
//! It touches memory only when a launch finishes, and panics when its caller breaks the contract.

use std::collections::VecDeque;

use super::copier::{
    Copier, CopyEngine, MAX_ENGINE_PIECES, MAX_INDEX_BYTES, MAX_LAYERS, Stage, Ticket,
};
use super::stager::Staging;
use super::stages::{STAGING_BYTES, Stages};
use crate::error::{Fault, Result};
use crate::memory::batch::{Batch, Grid, Piece, Side};
use crate::memory::recall::Recall;
use crate::memory::span::Span;
use crate::reduce::{self, Element, Reduce};
use crate::sys::copy::LINE_BYTES;

/// Few, so that callers meet a full copier.
const MAX_LAUNCHES: usize = 4;

/// Pieces hold addresses here, not offsets.
enum Work {
    Copy(Vec<Piece>, Option<Recall>),
    Reduce((Reduce, Element), Piece),
}

pub(crate) struct FakeCopier {
    /// Only its capacity is used. A mapping would cost a test more than all of its copies.
    _staging: Vec<u128>,
    stages: Stages,
    table: Span,
    pending: VecDeque<Work>,
    finished: Ticket,
    polls_per_launch: u32,
    polls: u32,
    failing_ticket: Option<Ticket>,
    fault: Option<Fault>,
}

impl FakeCopier {
    /// What a failing launch reports: CUDA's illegal address.
    pub const FAULT: Fault = Fault::Gpu { code: 700 };

    /// Each launch takes this many calls of `finished`, once the one before it has finished.
    pub fn new(polls_per_launch: u32) -> Self {
        let mut staging =
            Vec::with_capacity((STAGING_BYTES + LINE_BYTES + MAX_INDEX_BYTES) / size_of::<u128>());
        let address = staging.as_mut_ptr() as u64;
        let table = (address + STAGING_BYTES as u64).next_multiple_of(LINE_BYTES as u64);
        Self {
            stages: Stages::new(address),
            table: Span::at(table, MAX_INDEX_BYTES),
            _staging: staging,
            pending: VecDeque::new(),
            finished: 0,
            polls_per_launch,
            polls: 0,
            failing_ticket: None,
            fault: None,
        }
    }

    /// This launch fails when it would have finished.
    pub fn failing_at(self, ticket: Ticket) -> Self {
        Self { failing_ticket: Some(ticket), ..self }
    }

    fn launched(&self) -> Ticket {
        self.finished + self.pending.len() as u64
    }

    fn launch(&mut self, work: Work, index_bytes: usize) -> Result<Ticket, Fault> {
        self.fault.map_or(Ok(()), Err)?;
        assert!(self.has_room(index_bytes), "a launch was made with no room");
        self.pending.push_back(work);
        Ok(self.launched())
    }
}

impl Copier for FakeCopier {
    fn stage(&mut self) -> Option<Stage> {
        self.stages.lease(self.finished)
    }

    fn unstage(&mut self, stage: Stage) {
        self.stages.give_back(stage, self.launched());
    }

    fn has_room(&mut self, index_bytes: usize) -> bool {
        index_bytes <= MAX_INDEX_BYTES && self.pending.len() < MAX_LAUNCHES
    }

    fn next_table(&mut self, index_bytes: usize) -> Span {
        assert!(self.has_room(index_bytes), "a table was taken with no room");
        self.table.first(index_bytes)
    }

    unsafe fn copy(
        &mut self,
        batch: Batch<'_>,
        source: Side,
        destination: Side,
    ) -> Result<Ticket, Fault> {
        let mut packed = 0;
        let pieces = batch.pieces().map(|piece| {
            let source = source.address(piece.source, packed);
            let destination = destination.address(piece.destination, packed);
            packed += piece.len;
            Piece { source, destination, len: piece.len }
        });
        self.launch(Work::Copy(pieces.collect(), source.recall()), batch.index().len())
    }

    unsafe fn copy_layers(
        &mut self,
        pages: (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        recall: Option<Recall>,
    ) -> Result<Ticket, Fault> {
        assert!((1..=MAX_LAYERS).contains(&layers.len()));
        self.launch(Work::Copy(layered(pages, layers), recall), size_of_val(pages.1))
    }

    unsafe fn reduce(
        &mut self,
        how: (Reduce, Element),
        source: u64,
        destination: u64,
        len: u64,
    ) -> Result<Ticket, Fault> {
        assert!((source | destination | len).is_multiple_of(how.1.size() as u64), "misaligned");
        self.launch(Work::Reduce(how, Piece { source, destination, len }), 0)
    }

    fn finished(&mut self) -> Result<Ticket, Fault> {
        self.fault.map_or(Ok(()), Err)?;
        self.polls += u32::from(!self.pending.is_empty());
        if self.pending.is_empty() || self.polls < self.polls_per_launch {
            return Ok(self.finished);
        }
        if self.failing_ticket == Some(self.finished + 1) {
            return Err(*self.fault.insert(Self::FAULT));
        }
        match self.pending.pop_front() {
            // SAFETY: The caller of `copy` keeps the table mapped until now.
            Some(Work::Copy(_, Some(recall))) if unsafe { recall.has_come() } => {}
            Some(Work::Copy(pieces, _)) => {
                for Piece { source, destination, len } in pieces {
                    // SAFETY: The caller of `copy` keeps the pieces valid until now.
                    unsafe { (destination as *mut u8).copy_from(source as _, len as usize) };
                }
            }
            // SAFETY: The caller of `reduce` keeps both ranges valid until now.
            Some(Work::Reduce(how, Piece { source, destination, len })) => unsafe {
                reduce::combine(how, source as _, destination as _, len as usize);
            },
            None => {}
        }
        (self.finished, self.polls) = (self.finished + 1, 0);
        Ok(self.finished)
    }

    fn flush_nic_writes(&mut self) -> Result<(), Fault> {
        self.fault.map_or(Ok(()), Err)
    }
}

/// The pieces of some layers, as addresses.
pub(crate) fn layered((grid, pairs): (Grid, &[[u32; 2]]), layers: &[[u64; 2]]) -> Vec<Piece> {
    let in_layer = |&[from, to]: &[u64; 2]| {
        let grid = Grid { source: from + grid.source, destination: to + grid.destination, ..grid };
        Batch::Pages(grid, pairs).pieces()
    };
    layers.iter().flat_map(in_layer).collect()
}

/// A copy engine, as a copier that is given only lists of addresses.
struct FakeEngine(FakeCopier);

impl CopyEngine for FakeEngine {
    fn filling_bytes(&self) -> u64 {
        256
    }

    fn has_room(&self) -> bool {
        self.0.pending.len() < MAX_LAUNCHES
    }

    unsafe fn copy(&mut self, pieces: &[Piece]) -> Ticket {
        assert!((1..=MAX_ENGINE_PIECES).contains(&pieces.len()));
        self.0.launch(Work::Copy(pieces.to_vec(), None), 0).expect("it has not failed")
    }

    fn finished(&mut self) -> Result<Ticket, Fault> {
        self.0.finished()
    }
}

/// Staging whose copy engines behave as these copiers. Its memory comes with it, for a peer that
/// borrows it and outlives the worker.
pub(crate) fn staging(len: u64, engines: [FakeCopier; 2]) -> (Staging, std::sync::Arc<Vec<u128>>) {
    let mut memory = Vec::<u128>::with_capacity(2 * len.div_ceil(16) as usize);
    let host = memory.as_mut_ptr() as u64;
    let (memory, device) = (std::sync::Arc::new(memory), host + len.next_multiple_of(16));
    let engines = engines.map(|copier| Box::new(FakeEngine(copier)) as Box<dyn CopyEngine>);
    // SAFETY: The vector's capacity holds both buffers.
    (unsafe { Staging::new([host, device], len, engines, Box::new(memory.clone())) }, memory)
}
