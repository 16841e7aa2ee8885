//! Copies and reductions that need no peer. They run on the calling thread or in its stream.

#![allow(unsafe_code)]

#[cfg(all(test, not(spinlane_loom)))]
mod tests;

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Rejection, Result};
use crate::gpu::Stream;
use crate::gpu::copier::MAX_INDEX_BYTES;
use crate::gpu::sequence::{Pinned, Sequence};
use crate::memory::batch::{Batch, Piece, Side};
use crate::memory::copy::copy_batch;
use crate::memory::plan::{Budget, Cursor};
use crate::memory::region::Memory;
use crate::memory::segments::{Position, View};
use crate::memory::{Place, Plan, Slice, Spot};
use crate::reduce::{self, Element, Reduce};

/// For memory that one processor reaches on both sides.
const DIRECT: Budget = Budget { bytes: u64::MAX, index_bytes: MAX_INDEX_BYTES, shared: false };
/// For bytes that pass through pinned memory. They stay in the CPU's cache on the way.
const BOUNCED: Budget = Budget { bytes: 4 << 20, ..DIRECT };
/// A host copy this large would not stay in the caches.
const STREAMING_BYTES: u64 = 8 << 20;
/// Bounds the memory and the time that the check for overlap takes.
const MAX_CHECKED_PIECES: usize = 1 << 22;

/// A copy or a reduction between two regions of this process, on the host or on a GPU.
///
/// Pinned host memory is reached by the GPU itself, and long runs of it by a copy engine. Other host memory, and a second GPU, are
/// reached through a pinned buffer, 4 MiB at a time.
///
/// ```
/// # fn swap_in(host: &spinlane::Region, gpu: &spinlane::Region) -> spinlane::Result<()> {
/// use spinlane::{LocalCopy, Plan};
///
/// LocalCopy::new(host.slice(..4096), gpu.slice(..4096)).run()?;
/// LocalCopy::plan(host, gpu, &Plan::pages(4096, &[7, 2], &[0, 1])?).run()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run` or `run_on`"]
pub struct LocalCopy<'a> {
    source: Slice<'a>,
    destination: Slice<'a>,
    plan: Option<&'a Plan>,
    how: Option<(Reduce, Element)>,
}

impl<'a> LocalCopy<'a> {
    /// Copies `source` to `destination`, which is as long.
    pub fn new(source: impl Into<Slice<'a>>, destination: impl Into<Slice<'a>>) -> Self {
        Self { source: source.into(), destination: destination.into(), plan: None, how: None }
    }

    /// Copies the pieces of `plan`. Both sides may be one region, if no piece is written that is
    /// also read.
    pub fn plan(
        source: impl Into<Slice<'a>>,
        destination: impl Into<Slice<'a>>,
        plan: &'a Plan,
    ) -> Self {
        Self { plan: Some(plan), ..Self::new(source, destination) }
    }

    /// Combines each element of `source` into the same one of `destination`, which is as long. The
    /// two may be the very same bytes.
    pub fn reduce(
        source: impl Into<Slice<'a>>,
        destination: impl Into<Slice<'a>>,
        reduce: Reduce,
        element: Element,
    ) -> Self {
        Self { how: Some((reduce, element)), ..Self::new(source, destination) }
    }

    /// Does it, and returns once the CPU and later GPU work see the result. It waits for none of
    /// the caller's streams.
    ///
    /// # Errors
    ///
    /// Nothing is written if a slice or the plan is out of bounds, the lengths differ, the
    /// destination is read-only or overlaps the source, or an address or the length of a reduction
    /// is no multiple of its element. The same holds for a plan of more than 2^22 pieces whose
    /// two sides interleave or span segments, and for a reduction whose elements the edge of a
    /// segment cuts.
    ///
    /// If the GPU fails, the destination is unspecified and both regions' memory is leaked.
    pub fn run(self) -> Result<()> {
        self.check()?.run(None)
    }

    /// Puts it into `stream`, after the work that is there and before the work that follows. It
    /// does not wait, and keeps both regions' memory alive until it is done.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), and if the stream is being captured or a region is on another
    /// GPU than the stream.
    pub fn run_on(self, stream: Stream) -> Result<()> {
        self.check()?.run(Some(stream))
    }

    fn check(self) -> Result<Job> {
        let (from, len) = self.source.bounds()?;
        let (to, room) = self.destination.bounds()?;
        let source = self.source.memory.reach(from, len, false)?;
        let destination = self.destination.memory.reach(to, room, true)?;
        let plan = match self.plan {
            Some(plan) if plan.0.reach.source > len || plan.0.reach.destination > room => {
                return Err(Rejection::LocalRange.into());
            }
            Some(plan) => plan.clone(),
            None if len == room => Plan::ranges([(0, 0, len)])?,
            None => {
                let cause = format!("the source has {len} bytes and the destination {room}");
                return Err(refusal(ErrorKind::InvalidInput, cause));
            }
        };
        if let Some((_, element)) = self.how {
            let is_aligned = |view: View<'_>| view.is_aligned(len, element.size() as u64);
            if !(is_aligned(source)
                && is_aligned(destination)
                && len.is_multiple_of(element.size() as u64))
            {
                return Err(Rejection::Misaligned.into());
            }
            check_written_once(destination, len)?;
        }
        let (plan, [source, destination]) = without_segments(plan, [source, destination])?;
        let is_in_place =
            |piece: Piece| source.address + piece.source == destination.address + piece.destination;
        if self.how.is_none() || !plan.0.batches(DIRECT).flat_map(Batch::pieces).all(is_in_place) {
            check_overlap(&plan, source.address, destination.address)?;
        }
        let memories = [self.source.memory, self.destination.memory].map(Arc::clone);
        Ok(Job { memories, source, destination, plan, how: self.how })
    }
}

fn refusal(kind: ErrorKind, cause: impl fmt::Display) -> Error {
    Error::new(kind, "copy or reduce locally", cause)
}

/// The same copy, as a plan whose offsets count from one address on each side.
fn without_segments(plan: Plan, views: [View<'_>; 2]) -> Result<(Plan, [Spot; 2])> {
    let reach = plan.0.reach;
    if let [Some(from), Some(to)] =
        [views[0].together(reach.source), views[1].together(reach.destination)]
    {
        return Ok((plan, [from, to]));
    }
    let mut pieces = Vec::new();
    for batch in plan.0.batches(DIRECT) {
        let room = MAX_CHECKED_PIECES + 1 - pieces.len();
        pieces.extend(Position::default().addressed(batch, views).take(room));
        if pieces.len() > MAX_CHECKED_PIECES {
            let cause = format!("it has more than {MAX_CHECKED_PIECES} pieces among segments");
            return Err(refusal(ErrorKind::Limit, cause).remedy("split the plan"));
        }
    }
    let lowest = |side: fn(&Piece) -> u64| pieces.iter().map(side).min().unwrap_or(0);
    let [from, to] = [lowest(|piece| piece.source), lowest(|piece| piece.destination)];
    let plan = Plan::ranges(pieces.iter().map(|p| (p.source - from, p.destination - to, p.len)))?;
    let spot = |address, view: View<'_>| Spot { address, place: view.place };
    Ok((plan, [spot(from, views[0]), spot(to, views[1])]))
}

/// Refuses a reduction into segments that share bytes, which it would combine twice.
fn check_written_once(destination: View<'_>, len: u64) -> Result<()> {
    let mut parts: Vec<_> = destination.parts(len).collect();
    parts.sort_unstable();
    match parts.windows(2).any(|two| two[0].0 + two[0].1 > two[1].0) {
        true => Err(refusal(ErrorKind::InvalidInput, "segments of the destination share bytes")),
        false => Ok(()),
    }
}

/// Refuses a plan that writes a byte which it also reads. Host and GPU share one address space.
fn check_overlap(plan: &Plan, source: u64, destination: u64) -> Result<()> {
    let reach = plan.0.reach;
    if source + reach.source <= destination || destination + reach.destination <= source {
        return Ok(());
    }
    let pieces = || plan.0.batches(DIRECT).flat_map(Batch::pieces);
    let read = pieces().map(|piece| (source + piece.source, source + piece.source + piece.len));
    let mut read: Vec<_> = read.take(MAX_CHECKED_PIECES + 1).collect();
    if read.len() > MAX_CHECKED_PIECES {
        let cause = format!("more than {MAX_CHECKED_PIECES} pieces would need a check for overlap");
        return Err(refusal(ErrorKind::Limit, cause).remedy("split the plan"));
    }
    read.sort_unstable();
    // Each end becomes the furthest so far, so that one look finds any overlap.
    (1..read.len()).for_each(|at| read[at].1 = read[at].1.max(read[at - 1].1));
    let is_read = |piece: &Piece| {
        let start = destination + piece.destination;
        let earlier = &read[..read.partition_point(|range| range.0 < start + piece.len)];
        earlier.last().is_some_and(|range| range.1 > start)
    };
    pieces().find(is_read).map_or(Ok(()), |piece| {
        let cause =
            format!("the destination overlaps the source at its offset {}", piece.destination);
        Err(refusal(ErrorKind::InvalidInput, cause).remedy("go through a third range"))
    })
}

/// A [`LocalCopy`] that has passed its checks: every piece lies within `memories`.
struct Job {
    memories: [Arc<Memory>; 2],
    source: Spot,
    destination: Spot,
    plan: Plan,
    how: Option<(Reduce, Element)>,
}

impl Job {
    fn run(&self, stream: Option<Stream>) -> Result<()> {
        let gpus = [self.source, self.destination].map(|spot| match spot.place {
            Place::Host => None,
            Place::Gpu(ordinal) => Some(ordinal),
        });
        match (stream, gpus) {
            (Some(Stream { ordinal, .. }), _)
                if gpus.iter().flatten().any(|&gpu| gpu != ordinal) =>
            {
                let cause = format!("a region is not on the stream's GPU {ordinal}");
                Err(refusal(ErrorKind::Unsupported, cause).remedy("use the blocking call"))
            }
            _ if self.plan.bytes() == 0 => Ok(()),
            (Some(Stream { ordinal, .. }), _) => self.in_sequence(ordinal, stream),
            (None, [Some(from), Some(to)]) if from != to => self.across_gpus([from, to]),
            (None, [Some(ordinal), _] | [_, Some(ordinal)]) => self.in_sequence(ordinal, None),
            (None, [None, None]) => {
                let sides = [self.source, self.destination].map(|spot| Side::Placed(spot.address));
                // SAFETY: Both sides are host memory that `self` keeps alive.
                self.steps(DIRECT, sides).for_each(|step| unsafe { step.on_cpu() });
                Ok(())
            }
        }
    }

    fn in_sequence(&self, ordinal: u32, stream: Option<Stream>) -> Result<()> {
        let (mut sequence, mut bounce) = (Sequence::begin(ordinal, stream)?, None);
        let outcome = self.enqueue(&mut sequence, &mut bounce);
        outcome.and(sequence.keep((self.memories.clone(), bounce)))
    }

    fn enqueue(&self, sequence: &mut Sequence, bounce: &mut Option<Pinned>) -> Result<()> {
        let (spots, reach) = ([self.source, self.destination], self.plan.0.reach);
        let for_gpu = |spot: Spot, len| match spot.place {
            Place::Gpu(_) => Some(spot.address),
            Place::Host if spots.iter().all(|spot| spot.place == Place::Host) => None,
            Place::Host => sequence.map(spot.address, len),
        };
        let mapped =
            [for_gpu(self.source, reach.source), for_gpu(self.destination, reach.destination)];
        let sides = [0, 1].map(|side| Side::Placed(mapped[side].unwrap_or(spots[side].address)));
        let [gpu_reads, gpu_writes] = mapped.map(|address| address.is_some());
        if let ([Some(from), Some(to)], None) = (mapped, self.how)
            && self.source.place != self.destination.place
        {
            let to_host = self.destination.place == Place::Host;
            let most_bytes = self.memories[usize::from(!to_host)].keeper.staging_bytes();
            // SAFETY: The GPU reaches both sides, and the caller keeps them.
            if unsafe { sequence.relay(&self.plan.0, ([from, to], to_host), most_bytes) }? {
                return Ok(());
            }
        }
        if gpu_reads == gpu_writes {
            // SAFETY: That processor reaches both sides, and the caller keeps them.
            return self
                .steps(DIRECT, sides)
                .try_for_each(|step| unsafe { step.enqueue(sequence, gpu_reads) });
        }
        let bounce = bounce.insert(sequence.lease(self.bounce_bytes())?);
        self.steps(BOUNCED, sides).try_for_each(|step| {
            let [gather, scatter] = step.through(bounce);
            // SAFETY: Each half runs where its side is reached, and the caller keeps all three.
            unsafe {
                gather
                    .enqueue(sequence, gpu_reads)
                    .and_then(|()| scatter.enqueue(sequence, gpu_writes))
            }
        })
    }

    /// Needs no peer access, which not every pair of GPUs or kind of allocation has.
    fn across_gpus(&self, gpus: [u32; 2]) -> Result<()> {
        let bounce = Arc::new(Sequence::begin(gpus[0], None)?.lease(self.bounce_bytes())?);
        let sides = [self.source, self.destination].map(|spot| Side::Placed(spot.address));
        for step in self.steps(BOUNCED, sides) {
            for (half, ordinal) in step.through(&bounce).into_iter().zip(gpus) {
                let mut sequence = Sequence::begin(ordinal, None)?;
                // SAFETY: This GPU reaches its own side and the buffer, which are kept just below.
                let outcome = unsafe { half.enqueue(&mut sequence, true) };
                outcome.and(sequence.keep((self.memories.clone(), Arc::clone(&bounce))))?;
            }
        }
        Ok(())
    }

    fn bounce_bytes(&self) -> usize {
        self.plan.bytes().min(BOUNCED.bytes) as usize
    }

    fn steps(&self, budget: Budget, sides: [Side; 2]) -> impl Iterator<Item = Step> {
        let (mut next, mut left) = (Cursor::default(), self.plan.bytes());
        std::iter::from_fn(move || {
            (left > 0).then(|| {
                let cursor = next;
                left -= self.plan.0.cut(&mut next, budget).bytes();
                Step { plan: self.plan.clone(), cursor, budget, sides, how: self.how }
            })
        })
    }
}

/// One batch of a job, in a form that can wait in a stream.
#[derive(Clone)]
struct Step {
    plan: Plan,
    cursor: Cursor,
    budget: Budget,
    sides: [Side; 2],
    how: Option<(Reduce, Element)>,
}

impl Step {
    fn batch(&self) -> Batch<'_> {
        self.plan.0.cut(&mut { self.cursor }, self.budget)
    }

    /// The source, destination and length of each piece of a reduction.
    fn operands(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        let ([from, to], mut packed) = (self.sides, 0);
        self.batch().pieces().map(move |Piece { source, destination, len }| {
            let operands = (from.address(source, packed), to.address(destination, packed), len);
            packed += len;
            operands
        })
    }

    /// The same work as two halves that meet in `bounce`.
    fn through(self, bounce: &Pinned) -> [Self; 2] {
        let ([source, destination], packed) = (self.sides, Side::Packed(bounce.address));
        [
            Self { sides: [source, packed], how: None, ..self.clone() },
            Self { sides: [packed, destination], ..self },
        ]
    }

    /// # Safety
    ///
    /// Both sides are live host memory.
    unsafe fn on_cpu(&self) {
        let [source, destination] = self.sides;
        if let Some(how) = self.how {
            // SAFETY: The job's checks found whole elements that are the same or do not overlap.
            return self.operands().for_each(|(source, destination, len)| unsafe {
                reduce::combine(how, source as _, destination as _, len as usize);
            });
        }
        let streaming =
            self.plan.bytes() >= STREAMING_BYTES && matches!(destination, Side::Placed(_));
        // SAFETY: The job's checks found every piece within its side.
        unsafe { copy_batch(self.batch(), source, destination, streaming) }
    }

    /// # Safety
    ///
    /// That processor reaches both sides, and the sequence is made to keep them.
    unsafe fn enqueue(self, sequence: &mut Sequence, on_gpu: bool) -> Result<()> {
        // SAFETY: The caller vouches for the sides, and the job's checks for the pieces. A step
        // owns nothing of CUDA's.
        unsafe {
            match self.how {
                _ if !on_gpu => sequence.call(move || self.on_cpu()),
                None => sequence.copy(self.batch(), self.sides),
                Some(how) => self.operands().try_for_each(|(source, destination, len)| {
                    sequence.reduce(how, source, destination, len)
                }),
            }
        }
    }
}
