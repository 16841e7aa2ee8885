//! The copier of a real GPU: a stream, staging slots and a ring of tables. One thread owns it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::copier::{Copier, MAX_INDEX_BYTES, Stage, Ticket};
use super::device::Device;
use super::launch::{COUNTS_BYTES, Launch, Report, table_bytes};
use super::stages::{STAGING_BYTES, Stages};
use crate::error::Fault;
use crate::memory::batch::{Batch, Grid, Side};
use crate::memory::recall::Recall;
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};
use crate::sync::lock;
use crate::sys::cuda::{self, Code, RawStream};

/// Far below the depth at which the driver makes a launch wait.
const MAX_LAUNCHES: u64 = 64;
/// Holds three of the largest tables, so that the CPU writes one while the GPU reads another.
const RING_BYTES: u64 = 3 * table_bytes(MAX_INDEX_BYTES).next_multiple_of(LINE_BYTES) as u64;
/// The GPU's cache line.
const LINE_BYTES: usize = 128;
/// Fruitless polls between two questions to the driver, each of which costs a microsecond.
const POLLS_PER_QUERY: u32 = 1024;

/// What a copier takes from the driver.
#[derive(Clone, Copy, Debug)]
pub(super) struct Resources {
    stream: RawStream,
    /// The staging slots, the ring, and the word that kernels report to.
    pinned: u64,
    /// The counters of each launch in flight.
    counts: u64,
}

impl Resources {
    fn ring(&self) -> u64 {
        self.pinned + STAGING_BYTES as u64
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: The word is aligned and never freed, and the CPU reaches it only through here.
        unsafe { AtomicU64::from_ptr((self.ring() + RING_BYTES) as *mut u64) }
    }
}

pub(super) struct Queue {
    device: Arc<Device>,
    resources: Resources,
    stages: Stages,
    launched: Ticket,
    finished: Ticket,
    /// Positions in the ring only rise while it is in use. Tables lie from `tail` to `head`.
    head: u64,
    tail: u64,
    /// `head` after each launch in flight.
    ends: [u64; MAX_LAUNCHES as usize],
    /// Whether the caller has been told where the next table starts.
    is_table_lent: bool,
    fruitless_polls: u32,
    fault: Option<Fault>,
}

impl Queue {
    pub fn new(device: Arc<Device>) -> Result<Self, Code> {
        let cuda = device.context.enter()?;
        let mut spares = lock(&device.spares);
        let idle = spares.iter().position(|spare| cuda.is_idle(spare.stream) == Ok(true));
        let spare = idle.map(|index| spares.swap_remove(index));
        drop(spares);
        let resources = match spare {
            Some(spare) => spare,
            None => Resources {
                pinned: cuda.allocate_pinned(STAGING_BYTES + RING_BYTES as usize + LINE_BYTES)?,
                counts: device.context.allocate((MAX_LAUNCHES * COUNTS_BYTES) as usize)?,
                stream: cuda.create_urgent_stream()?,
            },
        };
        // Relaxed: the stream is idle, and the next launch orders this before its own store.
        resources.word().store(0, Ordering::Relaxed);
        Ok(Self {
            device,
            resources,
            stages: Stages::new(resources.pinned),
            launched: 0,
            finished: 0,
            head: 0,
            tail: 0,
            ends: [0; MAX_LAUNCHES as usize],
            is_table_lent: false,
            fruitless_polls: 0,
            fault: None,
        })
    }

    /// Takes note of the launches that have finished.
    fn reap(&mut self) {
        // Acquire: pairs with the kernel's system-wide fence before it stores its ticket.
        let finished = self.resources.word().load(Ordering::Acquire);
        if finished == self.finished {
            return;
        }
        (self.finished, self.fruitless_polls) = (finished, 0);
        self.tail = self.ends[(finished % MAX_LAUNCHES) as usize];
        if finished == self.launched && !self.is_table_lent {
            // Starting over keeps the same lines in the CPU's cache.
            (self.head, self.tail) = (0, 0);
        }
    }

    /// Where a table of this size would start. It never wraps.
    fn table_start(&self, bytes: u64) -> u64 {
        if self.head % RING_BYTES + bytes <= RING_BYTES {
            self.head
        } else {
            self.head.next_multiple_of(RING_BYTES)
        }
    }

    /// The position and the address of the next table, for an index of this size.
    fn table(&self, index_bytes: usize) -> (u64, u64) {
        let start = self.table_start(table_bytes(index_bytes) as u64);
        (start, self.resources.ring() + start % RING_BYTES)
    }

    /// Makes a launch that returns how much of the ring it took from `start` on.
    fn launch(
        &mut self,
        start: u64,
        make: impl FnOnce(Launch<'_>) -> Result<usize, Code>,
    ) -> Result<Ticket, Fault> {
        self.fault.map_or(Ok(()), Err)?;
        let Resources { stream, counts, .. } = self.resources;
        let ticket = self.launched + 1;
        let counts = counts + ticket % MAX_LAUNCHES * COUNTS_BYTES;
        let report = Report { counts, word: self.resources.word().as_ptr() as u64, ticket };
        let kernels = &self.device.kernels;
        let used = self.device.context.enter().and_then(|cuda| {
            make(Launch { cuda: &cuda, kernels, stream, report, may_overlap: false })
        });
        let used = used.map_err(|code| *self.fault.insert(code.into()))?;
        self.head = start + used.next_multiple_of(LINE_BYTES) as u64;
        self.ends[(ticket % MAX_LAUNCHES) as usize] = self.head;
        (self.launched, self.is_table_lent) = (ticket, false);
        Ok(ticket)
    }

    /// # Safety
    ///
    /// As for [`Copier::copy`].
    unsafe fn launch_copy(
        &mut self,
        batch: Batch<'_>,
        sides: [Side; 2],
        may_overlap: bool,
    ) -> Result<Ticket, Fault> {
        let (start, table) = self.table(batch.index().len());
        // SAFETY: `has_room` found the table free, and it stays taken until the launch has
        // finished. The caller vouches for the pieces.
        self.launch(start, |launch| unsafe {
            Launch { may_overlap, ..launch }.copy(batch, sides, table)
        })
    }
}

impl Copier for Queue {
    fn stage(&mut self) -> Option<Stage> {
        self.reap();
        self.stages.lease(self.finished)
    }

    fn unstage(&mut self, stage: Stage) {
        self.stages.give_back(stage, self.launched);
    }

    fn has_room(&mut self, index_bytes: usize) -> bool {
        self.reap();
        let bytes = table_bytes(index_bytes) as u64;
        index_bytes <= MAX_INDEX_BYTES
            && self.launched - self.finished < MAX_LAUNCHES
            && self.table_start(bytes) + bytes - self.tail <= RING_BYTES
    }

    fn next_table(&mut self, index_bytes: usize) -> Span {
        self.is_table_lent = true;
        Span::at(self.table(index_bytes).1, index_bytes)
    }

    unsafe fn copy(
        &mut self,
        batch: Batch<'_>,
        source: Side,
        destination: Side,
    ) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise is passed on.
        unsafe { self.launch_copy(batch, [source, destination], false) }
    }

    unsafe fn copy_unordered(
        &mut self,
        batch: Batch<'_>,
        source: Side,
        destination: Side,
    ) -> Result<Ticket, Fault> {
        // SAFETY: The caller's promise is passed on.
        unsafe {
            self.launch_copy(batch, [source, destination], self.device.context.overlaps_launches)
        }
    }

    unsafe fn copy_layers(
        &mut self,
        pages: (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        recall: Option<Recall>,
    ) -> Result<Ticket, Fault> {
        let (start, table) = self.table(size_of_val(pages.1));
        let may_overlap = self.device.context.overlaps_launches;
        let sides = [recall.map_or(Side::Placed(0), |it| Side::Exported(0, it)), Side::Placed(0)];
        // SAFETY: As in `launch_copy`.
        self.launch(start, |launch| unsafe {
            Launch { may_overlap, ..launch }.pages(pages, layers, sides, table)
        })
    }

    unsafe fn reduce(
        &mut self,
        how: (Reduce, Element),
        source: u64,
        destination: u64,
        len: u64,
    ) -> Result<Ticket, Fault> {
        self.launch(self.head, |launch| {
            // SAFETY: The caller vouches for both ranges.
            unsafe { launch.reduce(how, source, destination, len) }.map(|()| 0)
        })
    }

    fn finished(&mut self) -> Result<Ticket, Fault> {
        self.reap();
        if self.finished == self.launched {
            return self.fault.map_or(Ok(self.finished), Err);
        }
        // A refused launch leaves the earlier ones running, so only an error of the stream itself,
        // which ends them all, is reported while some are unfinished.
        self.fruitless_polls += 1;
        if self.fault.is_some() || self.fruitless_polls >= POLLS_PER_QUERY {
            self.fruitless_polls = 0;
            let stream = self.resources.stream;
            if let Err(code) = self.device.context.enter().and_then(|cuda| cuda.is_idle(stream)) {
                return Err(*self.fault.get_or_insert(code.into()));
            }
        }
        Ok(self.finished)
    }

    fn flush_nic_writes(&mut self) -> Result<(), Fault> {
        self.fault.map_or(Ok(()), Err)?;
        if self.device.context.flushes_nic_writes {
            self.device.context.enter()?.flush_nic_writes()?;
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !cuda::is_forked() {
            lock(&self.device.spares).push(self.resources);
        }
    }
}
