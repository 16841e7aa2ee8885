//! The copy engines of a real GPU, and the buffers between which they stage.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::copier::{CopyEngine, MAX_ENGINE_PIECES, Ticket};
use super::device::{Allocation, Device};
use super::share::PinnedHost;
use super::stager::Staging;
use crate::error::{Error, ErrorKind, Fault, Result, Size};
use crate::memory::batch::Piece;
use crate::sync::lock;
use crate::sys::cuda::{self, Code, RawEvent, RawStream};
use crate::sys::os::memory::Mapping;

/// Enough to keep an engine busy, and far from the depth at which the driver makes a call wait.
const MAX_CALLS: u64 = 4;

/// Where memory is short, staging shrinks by halves down to this.
const LEAST_STAGING_BYTES: u64 = 8 << 20;

/// Staging leaves the server at least three quarters of the GPU's free memory.
const FREE_SHARE: u64 = 4;

/// A stream that carries only copies, and an event for each call in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct CopyStream {
    stream: RawStream,
    events: [RawEvent; MAX_CALLS as usize],
}

/// One thread owns it.
struct Dma {
    device: Arc<Device>,
    resources: CopyStream,
    issued: Ticket,
    finished: Ticket,
    refusal: Option<Code>,
}

impl Dma {
    fn open(device: &Arc<Device>) -> Result<Box<dyn CopyEngine>, Code> {
        let (cuda, spare) = (device.context.enter()?, lock(&device.spare_streams).pop());
        let resources = match spare {
            Some(spare) => spare,
            None => {
                let stream = cuda.create_urgent_stream()?;
                let [a, b, c, d] = [(); MAX_CALLS as usize].map(|()| cuda.record(stream));
                CopyStream { stream, events: [a?, b?, c?, d?] }
            }
        };
        let device = device.clone();
        Ok(Box::new(Self { device, resources, issued: 0, finished: 0, refusal: None }))
    }

    fn event(&self, ticket: Ticket) -> RawEvent {
        self.resources.events[(ticket % MAX_CALLS) as usize]
    }
}

impl CopyEngine for Dma {
    fn filling_bytes(&self) -> u64 {
        filling_bytes()
    }

    fn has_room(&self) -> bool {
        self.issued - self.finished < MAX_CALLS && self.refusal.is_none()
    }

    unsafe fn copy(&mut self, pieces: &[Piece]) -> Ticket {
        self.issued += 1;
        let list = |field: fn(&Piece) -> u64| -> ArrayVec<u64, MAX_ENGINE_PIECES> {
            pieces.iter().map(field).collect()
        };
        let lists = [list(|p| p.source), list(|p| p.destination), list(|p| p.len)];
        let (stream, event) = (self.resources.stream, self.event(self.issued));
        let made = self.device.context.enter().and_then(|cuda| {
            // SAFETY: The caller vouches for the pieces.
            unsafe { cuda.copy_all(stream, lists.each_ref().map(|list| &list[..])) }?;
            cuda.record_again(event, stream)
        });
        self.refusal = made.err();
        self.issued
    }

    fn finished(&mut self) -> Result<Ticket, Fault> {
        let cuda = self.device.context.enter()?;
        if let Some(code) = self.refusal {
            // Part of the refused call may be running.
            let is_idle = cuda.is_idle(self.resources.stream)?;
            return if is_idle { Err(code.into()) } else { Ok(self.finished) };
        }
        while self.finished < self.issued && cuda.has_happened(self.event(self.finished + 1))? {
            self.finished += 1;
        }
        Ok(self.finished)
    }
}

impl Drop for Dma {
    fn drop(&mut self) {
        if !cuda::is_forked() {
            lock(&self.device.spare_streams).push(self.resources);
        }
    }
}

/// A piece costs half a microsecond in a batch, and three alone, while the bus moves 50 KB in one.
pub(super) fn filling_bytes() -> u64 {
    if cuda::copies_in_batches() { 24 << 10 } else { 160 << 10 }
}

/// What a peer on this host needs in order to import the two buffers.
pub(crate) struct StagingMemory {
    pub memfd: OwnedFd,
    pub allocation: Arc<Allocation>,
}

impl Device {
    /// As much of `most` bytes as the GPU can spare, and how much that is.
    pub(super) fn allocate_spare(&self, most: u64) -> Result<(Allocation, u64)> {
        let action = || format!("take {} on GPU {} for staging", Size(most), self.ordinal());
        let free = self.context.enter().and_then(|cuda| cuda.free_bytes());
        let free = free.map_err(|code| code.error(action()))?;
        let halves = std::iter::successors(Some(most), |len| Some(len / 2));
        let mut lens = halves.take_while(|&len| len >= most.clamp(1, LEAST_STAGING_BYTES));
        let len = lens.find(|&len| len <= free / FREE_SHARE).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, action(), format!("only {} is free", Size(free)))
        })?;
        Ok((self.allocate(len)?, len))
    }

    /// Staging of `most` bytes, or less where the GPU is nearly full.
    pub fn staging(self: &Arc<Self>, most: u64) -> Result<(Staging, StagingMemory)> {
        let (allocation, len) = self.allocate_spare(most)?;
        let (mapping, memfd) = Mapping::shared("spinlane-staging", len as usize)?;
        mapping.populate()?;
        let (allocation, range) = (Arc::new(allocation), mapping.range());
        // SAFETY: The mapping has whole pages.
        let pinned: PinnedHost = unsafe { self.pin(range, true, Arc::new(mapping)) }?;
        let engine = || Dma::open(self).map_err(|code| code.error("make a stream for staging"));
        let (buffers, owner) = ([range.0, allocation.address()], (pinned, allocation.clone()));
        // SAFETY: The owner keeps both buffers, and every GPU reaches pinned memory.
        let staging =
            unsafe { Staging::new(buffers, len, [engine()?, engine()?], Box::new(owner)) };
        Ok((staging, StagingMemory { memfd, allocation }))
    }
}
