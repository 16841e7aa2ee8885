//! A rail as the target: the peer's requests, checked against its grants and answered in order.
//!
//! Taking a request never waits for room to answer it, so two busy ends cannot block each other.
//! A live grant's memory stays until this rail has quiesced, which waits for launches. Every
//! `unsafe` block here rests on that, and on a check of the grant in the same pass.

use std::collections::VecDeque;

use zerocopy::FromZeros;

use super::slots::{self, Payload, Underway};
use super::staging::{GATHERS_PER_PASS, Gather, Stages};
use super::{Rail, SLOT_COST_BYTES};
use crate::error::Fault;
use crate::gpu::copier::{MAX_LAYERS, STAGE_BYTES};
use crate::memory::batch::{Batch, Reach};
use crate::memory::id::Id;
use crate::memory::segments::View;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::gpus::{Gathered, Gpus, Launch};
use crate::shared::Notice;
use crate::shared::PeerState;
use crate::transport::Lane;
use crate::wire::Broken;
use crate::wire::bulk::{
    Head, Job, Kind, MAX_GET_INDEX_BYTES, MAX_UNANSWERED, OVERHEAD_BYTES, PASS_BYTES, Refusal,
    Staging,
};

const GET_INDEX_WORDS: usize = MAX_GET_INDEX_BYTES / 8;

/// An `Ack` that can wait is sent once it covers this many requests.
const LAZY_ACKS: usize = 4;

/// `Ok(None)` means that the GPU has more to take, and no room now.
type Served = Result<Option<()>, Refusal>;

enum Duty {
    /// Acknowledge once the launch has finished.
    Ack {
        launch: Option<Launch>,
        grant: Id,
        is_lazy: bool,
    },
    Refuse(Refusal),
    Get {
        head: Head,
        job: Job,
        gathered: Option<Gathered>,
    },
}

/// The requests that have not been answered.
pub(super) struct Duties {
    queue: VecDeque<Duty>,
    /// The index of a `Get` lies at its number, modulo the queue's capacity.
    indices: Box<[u64]>,
    answered: usize,
    /// No `Ack` may wait.
    is_hurried: bool,
}

impl Duties {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(MAX_UNANSWERED),
            indices: vec![0; MAX_UNANSWERED * GET_INDEX_WORDS].into(),
            answered: 0,
            is_hurried: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Lets no `Ack` wait any longer, and says whether that is news.
    pub fn hurry(&mut self) -> bool {
        !self.is_empty() && !std::mem::replace(&mut self.is_hurried, true)
    }

    pub fn take_gathered(&mut self) -> impl Iterator<Item = Gathered> {
        self.queue.iter_mut().filter_map(|duty| match duty {
            Duty::Get { gathered, .. } => gathered.take(),
            _ => None,
        })
    }

    fn index_words(&self, place: usize) -> std::ops::Range<usize> {
        let start = (self.answered + place) % MAX_UNANSWERED * GET_INDEX_WORDS;
        start..start + GET_INDEX_WORDS
    }

    fn pop(&mut self, count: usize) {
        self.queue.drain(..count);
        self.answered += count;
        if self.is_empty() {
            // The same few indices then stay in use, and the rest are never backed.
            (self.answered, self.is_hurried) = (0, false);
        }
    }

    /// How many requests an `Ack` should cover now.
    fn acks_due(&mut self, peer: &PeerState, gpus: &Gpus) -> usize {
        let (mut count, mut is_due) = (0, self.is_hurried);
        for duty in &mut self.queue {
            if let Duty::Ack { launch, grant, is_lazy } = *duty {
                match gpus.outcome(launch) {
                    None => break,
                    Some(Ok(()))
                        if launch.is_some_and(|launch| launch.is_staged())
                            && peer.ledger.window(grant).is_none() =>
                    {
                        *duty = Duty::Refuse(Refusal::Revoked)
                    }
                    Some(Ok(())) => {
                        (count, is_due) = (count + 1, is_due || !is_lazy);
                        continue;
                    }
                    Some(Err(_)) => *duty = Duty::Refuse(Refusal::Failed),
                }
            }
            is_due = true;
            break;
        }
        if is_due || count >= LAZY_ACKS { count } else { 0 }
    }
}

/// Where a job starts in its grant, if that is live and allows `reach` bytes from there.
fn admit(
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

/// Serves a `Pull` or a `PutLent`.
fn pull(
    (peer, cx, underway): (&PeerState, &mut Context, &mut Underway),
    stages: &mut Stages,
    request: Checked<'_>,
) -> Served {
    let Checked { head, job, batch, reach } = request;
    let to = admit(peer, job, Rights::WRITE, reach.destination)?;
    let most_by_cpu = if head.kind == Kind::Pull { PASS_BYTES } else { STAGE_BYTES as u64 };
    if to.place == Place::Host && reach.bytes > most_by_cpu {
        return Err(Refusal::Denied);
    }
    if head.kind == Kind::PutLent {
        // SAFETY: See the top of this module.
        return unsafe { stages.land_lent((peer, cx, underway), (job, job.grant), batch, to) }
            .map_err(refusal);
    }
    let Some(lent) = stages.borrowed((peer, cx), job.region, to.place).map_err(refusal)? else {
        return Ok(None);
    };
    let from = lent.admit(Rights::READ, job.region_offset, reach.source);
    let from = from.filter(|from| from.place != Place::Host || job.repeat.more == 0);
    let sides = (from.ok_or(Refusal::Denied)?, to);
    let recall = peer.peer_recalls.get().ok_or(Refusal::Unreachable)?.of_stripe(job.stripe);
    let (gpus, under) = ((&mut cx.gpus, underway), (Some(recall), (peer.id, job.grant)));
    // SAFETY: See the top of this module. A borrowed window stays mapped until a barrier, which
    // waits for launches too, and its lender's table for longer.
    unsafe { slots::copy(gpus, (batch, job.repeat), sides, under, head.streaming) }.map_err(refusal)
}

/// The GPU that a `Pull` of pages is for. It copies pages about as fast as a core copies their
/// numbers, so those go straight to its table, and are checked on the way.
fn pulling_gpu(peer: &PeerState, head: &Head, job: &Job) -> Option<u32> {
    if head.kind != Kind::Pull || head.ranges || job.repeat.more > 0 {
        return None;
    }
    let (from, to) = (peer.borrowed.get(job.region)?.start, peer.ledger.window(job.grant)?.start);
    // Among segments they are read again, and the table is not in any cache.
    from.address().and(to.address()).filter(|_| from.place == to.place)?;
    match to.place {
        Place::Gpu(gpu) => Some(gpu),
        Place::Host => None,
    }
}

fn fence((peer, cx): (&PeerState, &mut Context), stages: &mut Stages, job: &Job) -> Served {
    if job.grant == Id::NONE {
        return Ok(Some(()));
    }
    let window = peer.ledger.window(job.grant).ok_or(Refusal::Revoked)?;
    match window.start.place {
        Place::Gpu(gpu) if peer.caps.can_write => {
            cx.gpus.flush_nic_writes(gpu).map_err(|_| Refusal::Failed)
        }
        // On one host a fence ends a read that the peer copied itself.
        _ if peer.caps.can_map && !window.rights.contains(Rights::READ) => Err(Refusal::Denied),
        Place::Gpu(_)
            if job.stripe != 0
                && peer.gpu_loans.mappings.is_stale(job.region, Some(job.stripe)) =>
        {
            stages.ask(cx, Notice::Lend { peer: peer.id, region: job.region });
            Err(Refusal::Unreachable)
        }
        _ => Ok(Some(())),
    }
}

/// A request whose batch neither overflows nor is empty.
#[derive(Clone, Copy)]
struct Checked<'a> {
    head: &'a Head,
    job: &'a Job,
    batch: Batch<'a>,
    reach: Reach,
}

impl<'a> Checked<'a> {
    fn new(head: &'a Head, job: &'a Job, index: &'a [u64]) -> Result<Self, Broken> {
        let (batch, reach) = job.batch(head, index).ok_or(Broken)?;
        Ok(Self { head, job, batch, reach })
    }
}

impl Rail {
    /// Serves one request, and returns the bytes that the CPU copied, unless it has to wait.
    pub(super) fn take_request(
        &mut self,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        let duties = &mut self.duties;
        if duties.queue.len() == MAX_UNANSWERED {
            return Err(Broken);
        }
        let (job, arrived) = slots::job(slot, &head)?;
        let most_layers = if head.kind == Kind::Pull { MAX_LAYERS as u64 } else { 1 };
        if job.repeat.more >= most_layers || self.underway.layers > job.repeat.more {
            return Err(Broken);
        }
        if head.kind == Kind::Get {
            let words = duties.index_words(duties.queue.len());
            let index = &mut duties.indices[words];
            slots::copy_index(arrived, index)?;
            let room = self.link.slot_bytes(Lane::Bulk) - OVERHEAD_BYTES;
            if Checked::new(&head, &job, index)?.reach.bytes > room as u64 {
                return Err(Broken);
            }
            duties.queue.push_back(Duty::Get { head, job, gathered: None });
            return Ok(Some(0));
        }
        let (served, bytes) = if head.kind == Kind::Fence {
            (fence((&self.peer, cx), &mut self.stages, &job), 0)
        } else {
            // The context is lent whole while the index is in use.
            let mut index_copy = std::mem::take(&mut cx.index_copy);
            let served = self.copy_in(cx, (&head, &job), (slot, arrived), &mut index_copy);
            cx.index_copy = index_copy;
            served?
        };
        let launch = self.underway.launch;
        let (duty, bytes) = match served {
            Ok(None) => return Ok(None),
            Ok(Some(())) => (Duty::Ack { launch, grant: job.grant, is_lazy: head.lazy }, bytes),
            // The refusal frees the source, which the parts before it may still be reading.
            Err(_) if cx.gpus.outcome(launch).is_none() => return Ok(None),
            Err(refusal) => (Duty::Refuse(refusal), 0),
        };
        self.duties.queue.push_back(duty);
        Ok(Some(bytes))
    }

    /// Serves a request that writes a grant, and returns the bytes that count against the pass.
    fn copy_in(
        &mut self,
        cx: &mut Context,
        (head, job): (&Head, &Job),
        (slot, index): (Span, Span),
        index_copy: &mut [u64],
    ) -> Result<(Served, u64), Broken> {
        let gpu = pulling_gpu(&self.peer, head, job);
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
        if !self.underway.at.is_in(request.batch) {
            return Err(Broken);
        }
        let bytes = request.reach.bytes;
        if head.kind == Kind::Put {
            let payload = slots::payload(slot, head, bytes)?;
            return Ok((
                put(&self.peer, (&mut cx.gpus, &mut self.underway), request, payload),
                bytes,
            ));
        }
        let served = pull((&self.peer, cx, &mut self.underway), &mut self.stages, request);
        let is_queued = head.kind == Kind::PutLent && self.underway.launch.is_some();
        Ok((served, if is_queued { index.len as u64 } else { bytes }))
    }

    /// Sends the answers that are due.
    pub(super) fn answer(&mut self, cx: &mut Context) -> usize {
        let mut work = if self.is_flowing(cx) { self.gather_for_gets(cx) } else { 0 };
        let mut bytes = 0;
        while bytes < PASS_BYTES && !self.duties.is_empty() {
            let acks = self.duties.acks_due(&self.peer, &cx.gpus);
            if acks == 0 && matches!(self.duties.queue[0], Duty::Ack { .. }) {
                break;
            }
            let Some(slot) = self.link.vacant(Lane::Bulk) else { break };
            let words = self.duties.index_words(0);
            let Duties { queue, indices, .. } = &mut self.duties;
            let refuse = |refusal| (Head::new(Kind::Refused, refusal as u32), Payload::None);
            let mut place = None;
            let (head, payload) = match &queue[0] {
                Duty::Ack { .. } => (Head::new(Kind::Ack, acks as u32), Payload::None),
                Duty::Refuse(refusal) => refuse(*refusal),
                Duty::Get { head, job, gathered } => {
                    let request = Checked::new(head, job, &indices[words]);
                    let request = request.expect("it was checked on arrival");
                    match data(&self.peer, &cx.gpus, request, gathered.as_ref()) {
                        Ok(Some(Payload::None)) if !self.stages.can_lend() => break,
                        Ok(Some(Payload::None)) => {
                            let (region, region_offset) =
                                gathered.as_ref().and_then(|it| it.lent).expect("it is lent");
                            place = Some(Job { region, region_offset, ..Job::new_zeroed() });
                            (Head::new(Kind::DataLent, 0), Payload::None)
                        }
                        Ok(Some(payload)) => {
                            bytes += request.reach.bytes;
                            (
                                Head { streaming: head.streaming, ..Head::new(Kind::Data, 0) },
                                payload,
                            )
                        }
                        Ok(None) => break,
                        Err(refusal) => refuse(refusal),
                    }
                }
            };
            let to_shm = self.peer.caps.can_map;
            let job = place.as_ref().map(|job| (job, &[][..]));
            // SAFETY: See the top of this module. A gathered slot is ours until it is released.
            let fitted =
                unsafe { slots::publish(&mut *self.link, slot, head, job, payload, to_shm) };
            assert!(fitted, "its length was checked on arrival");
            if let Duty::Get { gathered, .. } = &mut queue[0]
                && let Some(gathered) = gathered.take()
            {
                self.stages.end_answer(&mut cx.gpus, gathered, place.is_some());
            }
            self.duties.pop(acks.max(1));
            bytes += SLOT_COST_BYTES;
            work += 1;
        }
        work
    }

    /// Has the GPU pack the next few answers.
    fn gather_for_gets(&mut self, cx: &mut Context) -> usize {
        let mut launched = 0;
        let mut goes_on = true;
        for ahead in 0..self.duties.queue.len() {
            if !goes_on || launched == GATHERS_PER_PASS {
                break;
            }
            let words = self.duties.index_words(ahead);
            let duty = &mut self.duties.queue[ahead];
            goes_on = Gather::goes_on_after(ahead, Staging::None);
            let Duty::Get { head, job, gathered } = duty else { continue };
            if gathered.as_ref().is_some_and(|gathered| gathered.is_whole) {
                goes_on = Gather::goes_on_after(ahead, head.staging);
                continue;
            }
            let window = self.peer.ledger.window(job.grant);
            let Some(Place::Gpu(gpu)) = window.map(|window| window.start.place) else { continue };
            let Ok(request) = Checked::new(head, job, &self.duties.indices[words]) else {
                continue;
            };
            let Ok(from) = admit(&self.peer, job, Rights::READ, request.reach.source) else {
                continue;
            };
            let (batch, staging) = (request.batch, head.staging);
            let gather = (gpu, Gather { batch, from, staging, grant: job.grant, ahead });
            goes_on = Gather::goes_on_after(ahead, staging);
            // SAFETY: See the top of this module. The batch fits a slot, and so a staging slot.
            match unsafe { self.stages.gather((&self.peer, cx), gather, gathered) } {
                Ok(None) => break,
                Ok(Some(_)) => {}
                Err(_) => {
                    gathered.take().into_iter().for_each(|gathered| cx.gpus.release(gathered));
                    *duty = Duty::Refuse(Refusal::Failed);
                }
            }
            launched += 1;
        }
        launched
    }
}

/// The payload that answers a `Get`, unless a GPU has yet to pack it. A lent one is in no slot.
fn data<'a>(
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
    let payload = gathered.lent.map_or(Payload::Packed(gathered.span()), |_| Payload::None);
    Ok(outcome.map_err(|_| Refusal::Failed)?.map(|()| payload))
}
