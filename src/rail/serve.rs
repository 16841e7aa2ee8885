//! One request of the peer: its check against the grant that it names, and its copy.
//!
//! A live grant's memory stays until this rail has quiesced, which waits for launches. Every
//! `unsafe` block here rests on that, and on a check of the grant in the same pass.

use super::lane::BulkLane;
use super::slots::{self, Payload, Underway};
use super::staging::Stages;
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::batch::{Batch, Reach};
use crate::memory::id::Id;
use crate::memory::segments::View;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::gpus::{Gathered, Gpus};
use crate::shared::{Notice, PeerState};
use crate::wire::Broken;
use crate::wire::bulk::{Fence, Head, Job, Kind, PASS_BYTES, Refusal, Staging};

/// `Ok(None)` means that the GPU has more to take, and no room now.
pub(super) type Served = Result<Option<()>, Refusal>;

/// Where a job starts in its grant, if that is live and allows `reach` bytes from there.
pub(super) fn admit(
    peer: &PeerState,
    job: &Job,
    rights: Rights,
    reach: u64,
) -> Result<View<'static>, Refusal> {
    let window = peer.ledger.window(job.grant).ok_or(Refusal::Revoked)?;
    window.admit(rights, job.offset, reach).ok_or(Refusal::Denied)
}

fn put(
    peer: &PeerState,
    gpus: (&mut Gpus, &mut Underway),
    request: Checked<'_>,
    payload: Span,
) -> Served {
    let Checked { head, job, batch, reach } = request;
    let to = admit(peer, job, Rights::WRITE, reach.destination)?;
    let how = (head.streaming, (head.staging != Staging::None).then_some((peer.id, job.grant)));
    // SAFETY: See the top of this module. The payload is as long as the batch.
    unsafe { slots::land(gpus, payload, batch, to, how) }.map_err(refusal)
}

fn refusal(fault: Fault) -> Refusal {
    if fault == Fault::PathForbidden { Refusal::Unreachable } else { Refusal::Failed }
}

/// Serves a `Pull` or a `PutExported`.
fn pull(
    (peer, cx, underway): (&PeerState, &mut Context, &mut Underway),
    (link, stages): (u32, &mut Stages),
    request: Checked<'_>,
) -> Served {
    let Checked { head, job, batch, reach } = request;
    let to = admit(peer, job, Rights::WRITE, reach.destination)?;
    let most_by_cpu = if head.kind == Kind::Pull { PASS_BYTES } else { STAGE_BYTES as u64 };
    if to.place == Place::Host && reach.bytes > most_by_cpu {
        return Err(Refusal::Denied);
    }
    if head.kind == Kind::PutExported {
        // SAFETY: See the top of this module.
        return unsafe { stages.land_exported((peer, cx, underway), (job, job.grant), batch, to) }
            .map_err(refusal);
    }
    let Some(exported) = stages.imported((peer, cx), job.region, to.place).map_err(refusal)? else {
        return Ok(None);
    };
    let from = exported.admit(Rights::READ, job.region_offset, reach.source);
    let from = from.filter(|from| from.place != Place::Host || job.repeat.more == 0);
    let sides = (from.ok_or(Refusal::Denied)?, to);
    let recall = peer.peer_recalls.get().ok_or(Refusal::Unreachable)?.of_stripe(link, job.stripe);
    let (gpus, under) = ((&mut cx.gpus, underway), (Some(recall), (peer.id, job.grant)));
    // SAFETY: See the top of this module. An imported window stays mapped until a barrier, which
    // waits for launches too, and its exporter's table for longer.
    unsafe { slots::copy(gpus, (batch, job.repeat), sides, under, head.streaming) }.map_err(refusal)
}

/// The GPU that a `Pull` of pages is for. It copies pages about as fast as a core copies their
/// numbers, so those go straight to its table, and are checked on the way.
fn pulling_gpu(peer: &PeerState, head: &Head, job: &Job) -> Option<u32> {
    if head.kind != Kind::Pull || head.ranges || job.repeat.more > 0 {
        return None;
    }
    let (from, to) = (peer.imported.get(job.region)?.start, peer.ledger.window(job.grant)?.start);
    // Among segments they are read again, and the table is not in any cache.
    from.address().and(to.address()).filter(|_| from.place == to.place)?;
    match to.place {
        Place::Gpu(gpu) => Some(gpu),
        Place::Host => None,
    }
}

/// `flushed` is the GPU that an earlier fence of the same slot has flushed, which does for this too.
pub(super) fn fence(
    (peer, cx): (&PeerState, &mut Context),
    stages: &mut Stages,
    Fence { grant, region, export }: Fence,
    flushed: &mut Option<u32>,
) -> Served {
    if grant == Id::NONE {
        return Ok(Some(()));
    }
    let window = peer.ledger.window(grant).ok_or(Refusal::Revoked)?;
    match window.start.place {
        Place::Gpu(gpu) if *flushed == Some(gpu) => Ok(Some(())),
        Place::Gpu(gpu) if peer.caps.can_write => {
            let served = cx.gpus.flush_nic_writes(gpu).map_err(|_| Refusal::Failed)?;
            Ok(served.inspect(|()| *flushed = Some(gpu)))
        }
        // On one host a fence ends a read that the peer copied itself.
        _ if peer.caps.can_map && !window.rights.contains(Rights::READ) => Err(Refusal::Denied),
        Place::Gpu(_)
            if export != 0 && peer.gpu_imports.mappings.is_stale(region, Some(export)) =>
        {
            stages.ask(cx, Notice::Export { peer: peer.id, region });
            Err(Refusal::Unreachable)
        }
        _ => Ok(Some(())),
    }
}

/// A request whose batch neither overflows nor is empty.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    head: &'a Head,
    pub job: &'a Job,
    pub batch: Batch<'a>,
    pub reach: Reach,
}

impl<'a> Checked<'a> {
    pub fn new(head: &'a Head, job: &'a Job, index: &'a [u64]) -> Result<Self, Broken> {
        let (batch, reach) = job.batch(head, index).ok_or(Broken)?;
        Ok(Self { head, job, batch, reach })
    }
}

/// Serves a request that writes a grant, and returns the bytes that count against the pass.
pub(super) fn copy_in(
    lane: &mut BulkLane,
    cx: &mut Context,
    (head, job): (&Head, &Job),
    (slot, index): (Span, Span),
    index_copy: &mut [u64],
) -> Result<(Served, u64), Broken> {
    let gpu = pulling_gpu(&lane.peer, head, job);
    let request = match gpu.map(|gpu| cx.gpus.next_table(gpu, index.len)) {
        Some(Ok(None)) => return Ok((Ok(None), 0)),
        Some(Ok(Some(table))) => {
            // SAFETY: The table is for this index, and the next launch is this request's.
            let (batch, reach) = unsafe { slots::pages_in(table, job.grid, index) }?;
            Checked { head, job, batch, reach }
        }
        // A GPU that has failed refuses the launch too.
        None | Some(Err(_)) => {
            slots::copy_index(index, index_copy)?;
            Checked::new(head, job, index_copy)?
        }
    };
    if !lane.underway.at.is_in(request.batch) {
        return Err(Broken);
    }
    let bytes = request.reach.bytes;
    if head.kind == Kind::Put {
        let payload = slots::payload(slot, head, bytes)?;
        return Ok((put(&lane.peer, (&mut cx.gpus, &mut lane.underway), request, payload), bytes));
    }
    let served = pull((&lane.peer, cx, &mut lane.underway), (lane.id, &mut lane.stages), request);
    let is_queued = head.kind == Kind::PutExported && lane.underway.launch.is_some();
    Ok((served, if is_queued { index.len as u64 } else { bytes }))
}

/// The payload that answers a `Get`, unless a GPU has yet to pack it. An exported one is in no slot.
pub(super) fn data<'a>(
    peer: &PeerState,
    gpus: &Gpus,
    request: Checked<'a>,
    gathered: Option<&Gathered>,
) -> Result<Option<Payload<'a>>, Refusal> {
    let from = admit(peer, request.job, Rights::READ, request.reach.source)?;
    if from.place == Place::Host {
        return Ok(Some(Payload::Pieces(request.batch, from, request.reach.bytes)));
    }
    let Some(gathered) = gathered.filter(|gathered| gathered.is_whole) else { return Ok(None) };
    let outcome = gpus.outcome(Some(gathered.launch)).transpose();
    let payload = gathered.exported.map_or(Payload::Packed(gathered.span()), |_| Payload::None);
    Ok(outcome.map_err(|_| Refusal::Failed)?.map(|()| payload))
}
