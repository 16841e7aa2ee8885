//! A rail as the target: the peer's requests, checked against its grants and answered in order.
//!
//! Taking a request never waits for room to answer it, so two busy ends cannot block each other.
//! A live grant's memory stays until this rail has quiesced, which waits for launches. Every
//! `unsafe` block here rests on that, and on a check of the grant in the same pass.

use std::collections::VecDeque;

use zerocopy::FromZeros;

use super::lane::{BulkLane, SLOT_COST_BYTES};
use super::rendezvous::{Pulled, Pulls};
use super::serve::{Checked, admit, copy_in, data, fence};
use super::slots::{self, Payload};
use super::staging::{GATHERS_PER_PASS, Gather};
use crate::gpu::copier::MAX_LAYERS;
use crate::memory::id::Id;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::gpus::{Gathered, Gpus, Launch};
use crate::shared::PeerState;
use crate::shared::defects::Defect;
use crate::transport::Lane;
use crate::wire::Broken;
use crate::wire::bulk::{
    Head, Job, Kind, MAX_GET_INDEX_BYTES, MAX_UNANSWERED, OVERHEAD_BYTES, PASS_BYTES, Refusal,
    Staging,
};

const GET_INDEX_WORDS: usize = MAX_GET_INDEX_BYTES / 8;

/// An `Ack` that can wait is sent once it covers this many requests.
const LAZY_ACKS: usize = 4;

#[expect(clippy::large_enum_variant, reason = "a worker allocates nothing")]
enum Answer {
    /// Acknowledge once the launch has finished.
    Ack {
        launch: Option<Launch>,
        grant: Id,
        is_lazy: bool,
    },
    Refuse(Refusal),
    /// It becomes one of those when our NIC has read its stripe.
    Pulled(Pulled),
    Get {
        head: Head,
        job: Job,
        gathered: Option<Gathered>,
    },
}

pub(super) struct Target {
    /// For the requests that have not been answered.
    queue: VecDeque<Answer>,
    /// The index of a `Get` lies at its number, modulo the queue's capacity.
    indices: Box<[u64]>,
    answered: usize,
    /// No `Ack` may wait.
    is_hurried: bool,
    pub pulls: Pulls,
}

impl Target {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(MAX_UNANSWERED),
            indices: vec![0; MAX_UNANSWERED * GET_INDEX_WORDS].into(),
            answered: 0,
            is_hurried: false,
            pulls: Pulls::default(),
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
        self.queue.iter_mut().filter_map(|answer| match answer {
            Answer::Get { gathered, .. } => gathered.take(),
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
    fn acks_due(&mut self, peer: &PeerState, gpus: &mut Gpus) -> usize {
        let (mut count, mut is_due) = (0, self.is_hurried);
        for answer in &mut self.queue {
            if let Answer::Pulled(Pulled { id, refusal, gpu }) = *answer
                && (self.pulls.has_completed(id) || Defect::OrderedFence.is_on())
                && let Some(flushed) =
                    gpu.map_or(Ok(Some(())), |gpu| gpus.flush_nic_writes(gpu)).transpose()
            {
                let ack = Answer::Ack { launch: None, grant: Id::NONE, is_lazy: false };
                *answer =
                    refusal.or(flushed.err().map(|_| Refusal::Failed)).map_or(ack, Answer::Refuse);
            }
            if let Answer::Ack { launch, grant, is_lazy } = *answer {
                match gpus.outcome(launch) {
                    None => break,
                    Some(Ok(()))
                        if launch.is_some_and(|launch| launch.is_staged())
                            && peer.ledger.window(grant).is_none() =>
                    {
                        *answer = Answer::Refuse(Refusal::Revoked)
                    }
                    Some(Ok(())) => {
                        (count, is_due) = (count + 1, is_due || !is_lazy);
                        continue;
                    }
                    Some(Err(_)) => *answer = Answer::Refuse(Refusal::Failed),
                }
            }
            is_due = true;
            break;
        }
        if is_due || count >= LAZY_ACKS { count } else { 0 }
    }

    /// Serves one request, and returns the bytes that the CPU copied, unless it has to wait.
    pub fn take_request(
        &mut self,
        lane: &mut BulkLane,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        if self.queue.len() == MAX_UNANSWERED {
            return Err(Broken);
        }
        let (job, arrived) = slots::job(slot, &head)?;
        let most_layers = if head.kind == Kind::Pull { MAX_LAYERS as u64 } else { 1 };
        if job.repeat.more >= most_layers || lane.underway.layers > job.repeat.more {
            return Err(Broken);
        }
        if head.kind == Kind::Get {
            let words = self.index_words(self.queue.len());
            let index = &mut self.indices[words];
            slots::copy_index(arrived, index)?;
            let room = lane.link.slot_bytes(Lane::Bulk) - OVERHEAD_BYTES;
            if Checked::new(&head, &job, index)?.reach.bytes > room as u64 {
                return Err(Broken);
            }
            self.queue.push_back(Answer::Get { head, job, gathered: None });
            return Ok(Some(0));
        }
        if matches!(head.kind, Kind::Rendezvous | Kind::RendezvousPart) {
            slots::copy_index(arrived, &mut cx.index_copy)?;
            let request = Checked::new(&head, &job, &cx.index_copy)?;
            if !lane.peer.caps.writes_by_reading() || !lane.underway.at.is_in(request.batch) {
                return Err(Broken);
            }
            let is_served = self.pulls.serve(lane, request);
            if is_served && head.kind == Kind::Rendezvous {
                self.queue.push_back(Answer::Pulled(self.pulls.end_stripe(lane)));
            }
            return Ok(is_served.then_some(arrived.len as u64));
        }
        // The context is lent whole while the index is in use.
        let mut index_copy = std::mem::take(&mut cx.index_copy);
        let served = copy_in(lane, cx, (&head, &job), (slot, arrived), &mut index_copy);
        cx.index_copy = index_copy;
        let (served, bytes) = served?;
        let launch = lane.underway.launch;
        let (answer, bytes) = match served {
            Ok(None) => return Ok(None),
            Ok(Some(())) => (Answer::Ack { launch, grant: job.grant, is_lazy: head.lazy }, bytes),
            // The refusal frees the source, which the parts before it may still be reading.
            Err(_) if cx.gpus.outcome(launch).is_none() => return Ok(None),
            Err(refusal) => (Answer::Refuse(refusal), 0),
        };
        self.queue.push_back(answer);
        Ok(Some(bytes))
    }

    /// Serves a slot of fences. If one has to wait, all are served again.
    pub fn take_fences(
        &mut self,
        lane: &mut BulkLane,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        let (before, count, mut flushed) = (self.queue.len(), head.count as usize, None);
        if !(1..=MAX_UNANSWERED - before).contains(&count) {
            return Err(Broken);
        }
        for number in 0..count {
            let asked = slots::fence(slot, number)?;
            let answer = match fence((&lane.peer, cx), &mut lane.stages, asked, &mut flushed) {
                Ok(Some(())) => Answer::Ack { launch: None, grant: asked.grant, is_lazy: false },
                Ok(None) => {
                    self.queue.truncate(before);
                    return Ok(None);
                }
                Err(refusal) => Answer::Refuse(refusal),
            };
            self.queue.push_back(answer);
        }
        Ok(Some(0))
    }

    /// Sends the answers that are due.
    pub fn answer(&mut self, lane: &mut BulkLane, cx: &mut Context) -> usize {
        let mut work = if lane.is_flowing(cx) { self.gather_for_gets(lane, cx) } else { 0 };
        let mut bytes = 0;
        while bytes < PASS_BYTES && !self.is_empty() {
            let acks = self.acks_due(&lane.peer, &mut cx.gpus);
            if acks == 0 && matches!(self.queue[0], Answer::Ack { .. } | Answer::Pulled(_)) {
                break;
            }
            let Some(slot) = lane.link.vacant(Lane::Bulk) else { break };
            let words = self.index_words(0);
            let Self { queue, indices, .. } = self;
            let refuse = |refusal| (Head::new(Kind::Refused, refusal as u32), Payload::None);
            let mut place = None;
            let (head, payload) = match &queue[0] {
                Answer::Ack { .. } | Answer::Pulled(_) => {
                    (Head::new(Kind::Ack, acks as u32), Payload::None)
                }
                Answer::Refuse(refusal) => refuse(*refusal),
                Answer::Get { head, job, gathered } => {
                    let request = Checked::new(head, job, &indices[words]);
                    let request = request.expect("it was checked on arrival");
                    match data(&lane.peer, &cx.gpus, request, gathered.as_ref()) {
                        Ok(Some(Payload::None)) if !lane.stages.can_export() => break,
                        Ok(Some(Payload::None)) => {
                            let (region, region_offset) = gathered
                                .as_ref()
                                .and_then(|it| it.exported)
                                .expect("it is exported");
                            place = Some(Job { region, region_offset, ..Job::new_zeroed() });
                            (Head::new(Kind::DataExported, 0), Payload::None)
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
            let to_shm = lane.peer.caps.can_map;
            let job = place.as_ref().map(|job| (job, &[][..]));
            // SAFETY: See the top of this module. A gathered slot is ours until it is released.
            let fitted =
                unsafe { slots::publish(&mut *lane.link, slot, head, job, payload, to_shm) };
            assert!(fitted, "its length was checked on arrival");
            if let Answer::Get { gathered, .. } = &mut queue[0]
                && let Some(gathered) = gathered.take()
            {
                lane.stages.end_answer(&mut cx.gpus, gathered, place.is_some());
            }
            self.pop(acks.max(1));
            bytes += SLOT_COST_BYTES;
            work += 1;
        }
        work
    }

    /// Has the GPU pack the next few answers.
    fn gather_for_gets(&mut self, lane: &mut BulkLane, cx: &mut Context) -> usize {
        let mut launched = 0;
        let mut goes_on = true;
        for ahead in 0..self.queue.len() {
            if !goes_on || launched == GATHERS_PER_PASS {
                break;
            }
            let words = self.index_words(ahead);
            let answer = &mut self.queue[ahead];
            goes_on = Gather::goes_on_after(ahead, Staging::None);
            let Answer::Get { head, job, gathered } = answer else { continue };
            if gathered.as_ref().is_some_and(|gathered| gathered.is_whole) {
                goes_on = Gather::goes_on_after(ahead, head.staging);
                continue;
            }
            let window = lane.peer.ledger.window(job.grant);
            let Some(Place::Gpu(gpu)) = window.map(|window| window.start.place) else { continue };
            let Ok(request) = Checked::new(head, job, &self.indices[words]) else {
                continue;
            };
            let Ok(from) = admit(&lane.peer, job, Rights::READ, request.reach.source) else {
                continue;
            };
            let (batch, staging) = (request.batch, head.staging);
            let gather = (gpu, Gather { batch, from, staging, grant: job.grant, ahead });
            goes_on = Gather::goes_on_after(ahead, staging);
            // SAFETY: See the top of this module. The batch fits a slot, and so a staging slot.
            match unsafe { lane.stages.gather((&lane.peer, cx), gather, gathered) } {
                Ok(None) => break,
                Ok(Some(_)) => {}
                Err(_) => {
                    gathered.take().into_iter().for_each(|gathered| cx.gpus.release(gathered));
                    *answer = Answer::Refuse(Refusal::Failed);
                }
            }
            launched += 1;
        }
        launched
    }
}
