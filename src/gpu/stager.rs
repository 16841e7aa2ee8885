//! Staging for long transfers: a buffer on one GPU, its twin in pinned host memory, and a
//! [pipeline](super::pipeline) each way. One worker owns it, and no call blocks or allocates.

use std::any::Any;

use super::copier::{CopyEngine, Launcher, Ticket};
use super::pipeline::{Owner, PART_PIECES, Pipeline, Source};
use super::space::{Lease, Space};
use crate::error::Fault;
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece, Side};
use crate::memory::copy::copy_batch;
use crate::memory::id::Id;
use crate::memory::parts::{End, addresses};
use crate::memory::recall::Recall;
use crate::memory::segments::{Position, View};
use crate::memory::span::Span;

/// A copy engine takes pieces that are too short to fill the bus only to spare a busy GPU, and
/// only if they have this share of the length that would.
const SPARING_SHARE: u64 = 16;

/// The two buffers, and a copy engine for each direction. Dropping it may block.
pub(crate) struct Staging {
    pub device: u64,
    pub host: u64,
    pub len: u64,
    /// The regions as which peers on this host import the host buffer and the GPU's, if they can.
    pub regions: [Option<Id>; 2],
    /// Shorter pieces than this leave a copy engine waiting for its next.
    pub filling_bytes: u64,
    engines: Vec<Box<dyn CopyEngine>>,
    space: Space,
    _owner: Box<dyn Any + Send>,
}

impl Staging {
    /// # Safety
    ///
    /// Both buffers are `len` bytes that the engines reach, and stay so until `owner` is dropped.
    pub unsafe fn new(
        [host, device]: [u64; 2],
        len: u64,
        engines: [Box<dyn CopyEngine>; 2],
        owner: Box<dyn Any + Send>,
    ) -> Self {
        let (filling_bytes, space) = (engines[0].filling_bytes(), Space::new(len));
        let (regions, engines) = ([None; 2], engines.into());
        Self { device, host, len, regions, filling_bytes, engines, space, _owner: owner }
    }
}

/// A source in a peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct Exported<'a> {
    /// Placed or packed.
    pub end: End<'a>,
    pub recall: Option<Recall>,
    pub is_on_host: bool,
}

/// Which of the two pipelines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    In,
    Out,
}

/// What became of a request for room.
pub(crate) enum Staged<T> {
    Taken(T),
    /// Room comes with no help from a peer.
    Later,
    /// It has to go another way.
    No,
}

pub(crate) struct Stager {
    staging: Option<Box<Staging>>,
    pipelines: [Pipeline; 2],
}

impl Stager {
    /// Until it is given staging, it only has kernels copy from a peer's memory.
    pub fn new() -> Self {
        Self { staging: None, pipelines: [Pipeline::new(), Pipeline::new()] }
    }

    pub fn install(&mut self, mut staging: Box<Staging>) {
        let engines = self.pipelines.iter_mut().zip(staging.engines.drain(..));
        engines.for_each(|(pipeline, engine)| pipeline.use_engine(engine));
        assert!(self.staging.replace(staging).is_none(), "a worker asks until it has one");
    }

    pub fn staging(&self) -> Option<&Staging> {
        self.staging.as_deref()
    }

    pub fn is_idle(&self) -> bool {
        self.pipelines.iter().all(Pipeline::is_idle)
    }

    /// The number of the last part that went this way.
    pub fn last(&self, way: Way) -> Ticket {
        self.pipelines[way as usize].last()
    }

    pub fn outcome(&self, way: Way, part: Ticket) -> Option<Result<(), Fault>> {
        self.pipelines[way as usize].outcome(part)
    }

    /// No kernel is made any more for the parts of these owners.
    pub fn drop_where(&mut self, is_gone: impl Fn(Owner) -> bool) {
        self.pipelines.iter_mut().for_each(|pipeline| pipeline.drop_where(&is_gone));
    }

    /// Says whether a part has ended.
    pub fn advance(&mut self, launcher: &mut Launcher, now: u64) -> bool {
        let mut has_ended = false;
        for pipeline in self.pipelines.iter_mut().filter(|pipeline| !pipeline.is_idle()) {
            has_ended |= pipeline.advance(launcher, now, |lease| {
                self.staging
                    .iter_mut()
                    .zip([lease])
                    .for_each(|(it, lease)| it.space.give_back(lease));
            });
        }
        has_ended
    }

    /// Packs a batch into the GPU's buffer, and with `to_host` into the host's too. The caller gives
    /// the lease to [`release`](Self::release).
    ///
    /// # Safety
    ///
    /// The source pieces stay valid as [`Pipeline::add`] asks.
    pub unsafe fn gather(
        &mut self,
        owner: Owner,
        (batch, from): (Batch<'_>, View<'_>),
        to_host: bool,
    ) -> Option<(Lease, Ticket)> {
        let (staging, pipeline) = (self.staging.as_mut()?, &mut self.pipelines[Way::Out as usize]);
        let len = batch.bytes();
        if !pipeline.has_room() || !is_one_part(batch, from) {
            return None;
        }
        let lease = staging.space.lease(len, true)?;
        let (device, host) = (staging.device + lease.offset, staging.host + lease.offset);
        let mut at = Position::default();
        let pieces = addresses(&mut at, batch, [End::Placed(from), End::Packed(device)]);
        // SAFETY: There is room, the lease is long enough, and the caller vouches for the source.
        let part = unsafe { pipeline.add((owner, Source::Own), pieces, None) };
        if to_host {
            pipeline.then_store(Piece { source: device, destination: host, len });
        }
        Some((lease, part))
    }

    /// Gives a gather's lease back, even while it is being filled.
    pub fn release(&mut self, lease: Lease, part: Ticket) {
        let free = self.pipelines[Way::Out as usize].keep_until(part, lease);
        self.staging.iter_mut().zip(free).for_each(|(it, lease)| it.space.give_back(lease));
    }

    /// Scatters the next part of a payload, which is free on return.
    ///
    /// # Safety
    ///
    /// The payload is readable and as long as the batch. The destination pieces stay valid as
    /// [`Pipeline::add`] asks.
    pub unsafe fn scatter(
        &mut self,
        owner: Owner,
        (at, batch): (&mut Position, Batch<'_>),
        (payload, to): (Span, View<'_>),
    ) -> Staged<Ticket> {
        let pipeline = &mut self.pipelines[Way::In as usize];
        let len = payload.len as u64;
        let Some(staging) = self.staging.as_mut().filter(|it| it.space.could_hold(len)) else {
            return Staged::No;
        };
        let Some(lease) = pipeline.has_room().then(|| staging.space.lease(len, false)).flatten()
        else {
            return if pipeline.is_idle() { Staged::No } else { Staged::Later };
        };
        let (device, host) = (staging.device + lease.offset, staging.host + lease.offset);
        let start = at.bytes_before(batch);
        let pieces = addresses(at, batch, [End::Packed(host), End::Placed(to)]);
        // SAFETY: There is room, and the lease is long enough. The caller vouches for the rest.
        // Nothing reads the host buffer before the next `advance`.
        unsafe {
            let part = pipeline.add((owner, Source::Own), pieces, Some(device));
            let len = at.bytes_before(batch) - start;
            let filled = Batch::single(Piece { source: start, destination: start, len });
            copy_batch(filled, Side::Placed(payload.ptr as u64), Side::Placed(host), true);
            pipeline.keep_until(part, lease);
            Staged::Taken(part)
        }
    }

    /// Copies the next part of a batch from a peer's memory that this GPU reaches, unless there is
    /// no room now. From the host, a copy engine takes it to staging if that is faster, or if
    /// `is_contended` and it is not much slower.
    ///
    /// # Safety
    ///
    /// Both sides stay valid as [`Pipeline::add`] asks.
    pub unsafe fn pull(
        &mut self,
        owner: Owner,
        (at, batch): (&mut Position, Batch<'_>),
        (from, to): (Exported<'_>, View<'_>),
        is_contended: bool,
    ) -> Option<Ticket> {
        let pipeline = &mut self.pipelines[Way::In as usize];
        pipeline.has_room().then_some(())?;
        let len = batch.bytes();
        let (ends, recall) = ([from.end, End::Placed(to)], from.recall);
        let is_packed = matches!(from.end, End::Packed(_));
        let run_bytes = if is_packed { u64::MAX } else { len / batch.count() as u64 };
        let staging = self.staging.as_mut().filter(|staging| {
            let least = staging.filling_bytes / if is_contended { SPARING_SHARE } else { 1 };
            from.is_on_host && run_bytes >= least && staging.space.could_hold(len)
        });
        let mut through = None;
        if let Some(staging) = staging {
            through = staging.space.lease(len, false).map(|lease| (staging.device, lease));
            if through.is_none() && staging.space.has_inbound() {
                return None;
            }
        }
        let source = match (recall, &through) {
            (None, _) => Source::Own,
            (Some(recall), None) if from.is_on_host => Source::ExportedHost(recall),
            (Some(recall), None) => Source::Exported(recall),
            (Some(recall), Some(_)) => Source::Fetched(recall),
        };
        let address = through.as_ref().map(|(device, lease)| device + lease.offset);
        // SAFETY: There is room, and a lease is long enough. The caller vouches for the rest.
        let part = unsafe { pipeline.add((owner, source), addresses(at, batch, ends), address) };
        through.and_then(|(_, lease)| pipeline.keep_until(part, lease));
        Some(part)
    }
}

/// Whether a batch has few enough pieces, once they are cut at the edges of the source's segments.
fn is_one_part(batch: Batch<'_>, from: View<'_>) -> bool {
    match from.address() {
        Some(_) => batch.count() <= PART_PIECES,
        None => {
            let views = [from, View::at(0, Place::Host)];
            Position::default().addressed(batch, views).nth(PART_PIECES).is_none()
        }
    }
}
