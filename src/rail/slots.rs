//! Filling and emptying the slots of the bulk lane.
//!
//! The peer can write an arrived slot at any time, so each part is copied out before it is checked.

use arrayvec::ArrayVec;
use zerocopy::{FromZeros, IntoBytes};

use crate::gpu::copier::MAX_LAYERS;
use crate::gpu::pipeline::Owner;
use crate::gpu::stager::{Exported, Staged};
use crate::memory::Place;
use crate::memory::batch::{Batch, Grid, PAIR_BYTES, Piece, Reach, Repeat, Side, copy_pairs};
use crate::memory::copy::copy_batch;
use crate::memory::parts::{End, copy_parts, with_part};
use crate::memory::recall::Recall;
use crate::memory::segments::{Position, View};
use crate::memory::span::Span;
use crate::op::gpus::{Attempt, Gpus, Launch};
use crate::shared::defects::{Defect, copied, reached};
use crate::transport::{Lane, Link, MAX_SPANS};
use crate::wire::Broken;
use crate::wire::bulk::{Fence, Head, Job, Kind, PAYLOAD_ALIGN_BYTES};

const INDEX_AT: usize = size_of::<Head>() + size_of::<Job>();

/// Fills `into` from `at` bytes into a slot.
fn copy_out(slot: Span, at: usize, into: &mut [u8]) -> Result<(), Broken> {
    if at + into.len() > slot.len {
        return Err(Broken);
    }
    // SAFETY: The link keeps an arrived slot readable, and the range is inside it.
    unsafe { into.as_mut_ptr().copy_from_nonoverlapping(slot.ptr.add(at), into.len()) };
    Ok(())
}

pub(super) fn head(slot: Span) -> Result<Head, Broken> {
    let mut bytes = [0; size_of::<Head>()];
    copy_out(slot, 0, &mut bytes)?;
    Head::decode(&bytes).ok_or(Broken)
}

/// A request's job, and where its index lies.
pub(super) fn job(slot: Span, head: &Head) -> Result<(Job, Span), Broken> {
    let mut job = Job::new_zeroed();
    copy_out(slot, size_of::<Head>(), job.as_mut_bytes())?;
    let rest = slot.skip(INDEX_AT);
    (head.index_bytes() <= rest.len).then(|| (job, rest.first(head.index_bytes()))).ok_or(Broken)
}

/// The fence with this number in a slot of them.
pub(super) fn fence(slot: Span, number: usize) -> Result<Fence, Broken> {
    let mut fence = Fence::new_zeroed();
    copy_out(slot, size_of::<Head>() + number * size_of::<Fence>(), fence.as_mut_bytes())?;
    Ok(fence)
}

/// Copies a request's index to the start of `into`.
pub(super) fn copy_index(index: Span, into: &mut [u64]) -> Result<(), Broken> {
    copy_out(index, 0, into.as_mut_bytes().get_mut(..index.len).ok_or(Broken)?)
}

/// A request's pages and their reach, from a copy of their pairs that this makes in `table`.
///
/// # Safety
///
/// `table` is a copier's next one, for this index. The batch is not used after the next launch.
pub(super) unsafe fn pages_in<'a>(
    table: Span,
    grid: Grid,
    index: Span,
) -> Result<(Batch<'a>, Reach), Broken> {
    // SAFETY: The link keeps an arrived slot readable, and the caller vouches for the table.
    let (highest, pairs) = unsafe {
        let highest = copy_pairs(index, table.ptr);
        (highest, std::slice::from_raw_parts(table.ptr.cast(), index.len / PAIR_BYTES))
    };
    let reach = grid.reach(pairs.len(), highest).filter(|reach| reach.bytes > 0);
    Ok((Batch::Pages(grid, pairs), reach.ok_or(Broken)?))
}

/// A slot's payload, which must be `bytes` long.
pub(super) fn payload(slot: Span, head: &Head, bytes: u64) -> Result<Span, Broken> {
    let fits = u64::from(head.payload_at).checked_add(bytes) == Some(slot.len as u64);
    fits.then(|| slot.skip(head.payload_at as usize)).ok_or(Broken)
}

/// Where a slot's payload comes from.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    None,
    /// Bytes that are packed already.
    Packed(Span),
    /// The source pieces of a batch, from this host memory, and their total length.
    Pieces(Batch<'a>, View<'a>, u64),
}

/// Publishes a slot in `slot`, the link's vacant one. Returns `false` if it does not fit.
///
/// With `to_shm` the slot's lines are in the reader's cache, so they are written past ours.
///
/// # Safety
///
/// The payload is readable.
pub(super) unsafe fn publish(
    link: &mut dyn Link,
    slot: Span,
    mut head: Head,
    request: Option<(&Job, &[u8])>,
    payload: Payload<'_>,
    to_shm: bool,
) -> bool {
    let (job, index) = request.map_or((&[][..], &[][..]), |(job, index)| (job.as_bytes(), index));
    let mut len = size_of::<Head>() + job.len() + index.len();
    let bytes = match payload {
        Payload::None => 0,
        Payload::Packed(span) => span.len,
        Payload::Pieces(_, _, bytes) => bytes as usize,
    };
    if bytes >= 4 * PAYLOAD_ALIGN_BYTES {
        len += slot.ptr.wrapping_add(len).align_offset(PAYLOAD_ALIGN_BYTES);
    }
    if len + bytes > slot.len {
        return false;
    }
    head.payload_at = len as u32;
    let mut at = slot.ptr;
    for part in [head.as_bytes(), job, index] {
        // SAFETY: The vacant slot is ours to write, and all of the slot fits in it.
        unsafe {
            at.copy_from_nonoverlapping(part.as_ptr(), part.len());
            at = at.add(part.len());
        }
    }
    // SAFETY: The caller vouches for the payload, and it fits behind the first `len` bytes.
    unsafe {
        match payload {
            Payload::None => link.publish(Lane::Bulk, len),
            Payload::Packed(span) => link.publish_with(Lane::Bulk, len, &[span]),
            Payload::Pieces(batch, from, _) => {
                copied(batch.count(), bytes as u64);
                if batch.count() <= MAX_SPANS && link.gathers(bytes / batch.count()) {
                    let mut at = Position::default();
                    let pieces =
                        at.addressed(batch, [from, View::at(0, Place::Host)]).take(MAX_SPANS);
                    let spans: ArrayVec<_, MAX_SPANS> =
                        pieces.map(|p| Span::at(p.source, p.len as usize)).collect();
                    if at.is_at_end(batch) {
                        link.publish_with(Lane::Bulk, len, &spans);
                        return true;
                    }
                }
                let to = End::Packed(slot.ptr as u64 + len as u64);
                copy_parts(batch, [End::Placed(from), to], to_shm && head.streaming);
                link.publish(Lane::Bulk, len + bytes);
            }
        }
    }
    true
}

/// Publishes as many leading fences as fit in `slot`, the link's vacant one, and returns how many.
pub(super) fn publish_fences(link: &mut dyn Link, slot: Span, fences: &[Fence]) -> usize {
    let count = fences.len().min((slot.len - size_of::<Head>()) / size_of::<Fence>());
    let (head, mut len) = (Head::new(Kind::Fence, count as u32), 0);
    for part in [head.as_bytes(), fences[..count].as_bytes()] {
        // SAFETY: The vacant slot is ours to write, and both parts fit in it.
        unsafe { slot.ptr.add(len).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        len += part.len();
    }
    match link.one_sided() {
        Some(nic) => nic.publish_fence(len),
        None => link.publish(Lane::Bulk, len),
    }
    count
}

/// A copy on a GPU, which among many segments takes a launch in each of several calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Underway {
    /// How many layers are done, and how much of the next.
    pub layers: u64,
    pub at: Position,
    /// The last so far.
    pub launch: Option<Launch>,
}

impl Underway {
    /// Launches the next part, and returns `Some` if that was the last.
    #[inline(always)]
    fn go_on(
        &mut self,
        batch: Batch<'_>,
        ends: [End<'_>; 2],
        launch: impl FnOnce(Batch<'_>, [Side; 2]) -> Attempt<Launch>,
    ) -> Attempt<()> {
        self.launch = with_part(&mut self.at, batch, ends, launch)?.or(self.launch);
        Ok(self.at.is_at_end(batch).then_some(()))
    }

    /// The same for a source in a peer's memory that may be staged.
    ///
    /// # Safety
    ///
    /// As for [`Gpus::pull`].
    pub unsafe fn pull(
        &mut self,
        gpus: &mut Gpus,
        on: (u32, Owner),
        batch: Batch<'_>,
        sides: (Exported<'_>, View<'_>),
    ) -> Attempt<()> {
        // SAFETY: The caller's promise is passed on.
        self.launch = unsafe { gpus.pull(on, (&mut self.at, batch), sides) }.or(self.launch);
        Ok(self.at.is_at_end(batch).then_some(()))
    }

    /// Launches as many of the next layers as each lie within a segment on both sides.
    ///
    /// # Safety
    ///
    /// As for [`Gpus::copy_layers`].
    unsafe fn copy_layers(
        &mut self,
        (gpus, gpu): (&mut Gpus, u32),
        (batch, repeat): (Batch<'_>, Repeat),
        views: [View<'_>; 2],
        recall: Option<Recall>,
    ) -> Option<Attempt<()>> {
        let (Batch::Pages(grid, pairs), reach) = (batch, batch.reach()?) else { return None };
        let spans = [(grid.source, reach.source), (grid.destination, reach.destination)];
        let base = |layer: u64, side: usize| {
            let (start, end) = spans[side];
            let view = views[side].skip(layer * repeat.strides[side] + start);
            Some(view.together(end - start)?.address)
        };
        let bases = (self.layers..=repeat.more).map_while(|it| Some([base(it, 0)?, base(it, 1)?]));
        let bases: ArrayVec<_, MAX_LAYERS> = bases.take(MAX_LAYERS).collect();
        if bases.is_empty() || self.at != Position::default() {
            return None;
        }
        let pages = (Grid { source: 0, destination: 0, ..grid }, pairs);
        // SAFETY: These are the caller's pieces.
        let launched = unsafe { gpus.copy_layers(gpu, pages, &bases, recall) };
        Some(launched.map(|launch| {
            reached("layers");
            (self.launch, self.layers) = (Some(launch?), self.layers + bases.len() as u64);
            (self.layers > repeat.more).then_some(())
        }))
    }
}

/// Unpacks a payload into place. On a GPU that goes on until the last launch has an outcome.
///
/// # Safety
///
/// The payload is readable and as long as the batch. The destination pieces are writable from `to`,
/// and stay so until each launch has an outcome.
pub(super) unsafe fn land(
    (gpus, underway): (&mut Gpus, &mut Underway),
    payload: Span,
    batch: Batch<'_>,
    to: View<'_>,
    (streaming, staged_for): (bool, Option<Owner>),
) -> Attempt<()> {
    let ends = [End::Packed(payload.ptr as u64), End::Placed(to)];
    let Place::Gpu(gpu) = to.place else {
        copied(batch.count(), payload.len as u64);
        // SAFETY: The caller vouches for both sides.
        unsafe { copy_parts(batch, ends, streaming) };
        return Ok(Some(()));
    };
    // Its last launch stands for all, so it does not change to staging halfway.
    if let Some(owner) = staged_for.filter(|_| underway.launch.is_none_or(|it| it.is_staged())) {
        // SAFETY: The caller vouches for both sides.
        match unsafe { gpus.scatter_staged((gpu, owner), (&mut underway.at, batch), (payload, to)) }
        {
            Staged::Taken(launch) => {
                reached("staged scatter");
                underway.launch = Some(launch);
                return Ok(underway.at.is_at_end(batch).then_some(()));
            }
            Staged::Later => return Ok(None),
            Staged::No => {}
        }
    }
    underway.go_on(batch, ends, |part, [from, to]| {
        let Some(stage) = gpus.stage(gpu, part.index().len())? else { return Ok(None) };
        let whole = Batch::single(Piece { source: 0, destination: 0, len: part.bytes() });
        let filled = Side::Packed(stage.span.first(whole.bytes() as usize).ptr as u64);
        // SAFETY: The staging slot is leased and long enough. The caller vouches for the rest.
        unsafe {
            copy_batch(whole, from, filled, streaming);
            gpus.scatter((gpu, stage), part, to.address(0, 0), None).map(Some)
        }
    })
}

/// Copies pieces within host memory, or into a GPU that reaches the source. From a peer's memory it
/// leaves out what the peer has recalled, which only the peer can tell from a success.
///
/// # Safety
///
/// The pieces are valid on both sides, and stay so until each launch has an outcome. So does the
/// recall's table. Only a copy within GPU memory has more than one layer.
pub(super) unsafe fn copy(
    (gpus, underway): (&mut Gpus, &mut Underway),
    (batch, repeat): (Batch<'_>, Repeat),
    (from, to): (View<'_>, View<'_>),
    (recall, owner): (Option<Recall>, Owner),
    streaming: bool,
) -> Attempt<()> {
    let recall = recall.filter(|_| !Defect::NoRecall.is_on());
    let source = |from| recall.map_or(End::Placed(from), |recall| End::Exported(from, recall));
    // SAFETY: The caller vouches for the pieces.
    unsafe {
        let Place::Gpu(gpu) = to.place else {
            assert_eq!(from.place, Place::Host);
            copy_parts(batch, [source(from), End::Placed(to)], streaming);
            return Ok(Some(()));
        };
        if from.place == Place::Host {
            reached("pull from host");
            let from = Exported { end: End::Placed(from), recall, is_on_host: true };
            return underway.pull(gpus, (gpu, owner), batch, (from, to));
        }
        if repeat.more > 0
            && let Some(copied) =
                underway.copy_layers((gpus, gpu), (batch, repeat), [from, to], recall)
        {
            return copied;
        }
        let [skip_from, skip_to] = repeat.strides.map(|stride| stride * underway.layers);
        let ends = [source(from.skip(skip_from)), End::Placed(to.skip(skip_to))];
        let copied = underway.go_on(batch, ends, |part, sides| gpus.copy(gpu, part, sides))?;
        if copied.is_some() && underway.layers < repeat.more {
            (underway.layers, underway.at) = (underway.layers + 1, Position::default());
            return Ok(None);
        }
        Ok(copied)
    }
}
