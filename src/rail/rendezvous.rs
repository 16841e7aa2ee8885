//! A write where NICs only read: the writer names its source, and the owner of the destination
//! reads that. Both halves are here.
//!
//! The source is the peer's to read until it answers, or until the writer's end of the link is
//! quiet. The grant's memory stays until this rail has quiesced, which waits for its reads.

use zerocopy::FromZeros;

use super::lane::BulkLane;
use super::serve::{Checked, Served, admit};
use super::slots::{self, Payload};
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::keys::Keyed;
use crate::memory::segments::{Position, View};
use crate::memory::{Place, Rights};
use crate::op::Route;
use crate::shared::defects::reached;
use crate::transport::{Direction, Lane};
use crate::wire::bulk::{Head, Job, Kind, OVERHEAD_BYTES, Refusal};

/// Tells the ids of a target's reads from the numbers of an initiator's stripes.
pub(super) const PULL_ID: u64 = 1 << 63;

/// Stands for the other end's memory, whose segments are that end's concern.
const FAR: View<'static> = View::at(0, Place::Host);

/// Sends requests for a batch from `at` on, one for each MR of its source, while the link has
/// slots. Returns how many.
pub(super) fn ask(
    lane: &mut BulkLane,
    (route, batch): (Route, Batch<'_>),
    at: &mut Position,
) -> Result<usize, Fault> {
    let fits = OVERHEAD_BYTES + batch.index().len() <= lane.link.slot_bytes(Lane::Bulk);
    let (near, _) = lane.nics.filter(|_| fits).ok_or(Fault::LinkDown)?;
    let source = route.local.rkeys.on_nic(near, route.local.mr_view(0)).skip(route.local_offset);
    let mut sent = 0;
    while !at.is_at_end(batch)
        && let Some(slot) = lane.link.vacant(Lane::Bulk)
    {
        let run = at.run(batch, [source.view, FAR]);
        let Keyed { address, key } = source.keyed(run.within[0]);
        at.pass(batch, &run, run.batch.count());
        let kind = if at.is_at_end(batch) { Kind::Rendezvous } else { Kind::RendezvousPart };
        let mut head = Head::new(kind, run.batch.count() as u32);
        let mut job = Job {
            grant: route.remote.grant,
            offset: route.remote_offset,
            region_offset: address,
            stripe: key.into(),
            ..Job::new_zeroed()
        };
        match run.batch {
            Batch::Pages(grid, _) => job.grid = grid,
            Batch::Ranges(_) => head.ranges = true,
        }
        let request = Some((&job, run.batch.index()));
        // SAFETY: It has no payload.
        let fitted =
            unsafe { slots::publish(&mut *lane.link, slot, head, request, Payload::None, false) };
        assert!(fitted, "the whole index fits");
        sent += 1;
    }
    Ok(sent)
}

/// The reads that a target has posted for the peer's writes. They get ids from 1 up.
#[derive(Default)]
pub(super) struct Pulls {
    named: u64,
    /// The highest id that has completed, which vouches for those below it.
    completed: u64,
    has_unnamed: bool,
    /// Of the stripe whose requests are coming: its first refusal, and the GPU that it lands on.
    refusal: Option<Refusal>,
    gpu: Option<u32>,
}

/// A stripe whose last request has been served.
#[derive(Clone, Copy)]
pub(super) struct Pulled {
    /// Any answer frees the source, so it waits for the reads with this id.
    pub id: u64,
    pub refusal: Option<Refusal>,
    pub gpu: Option<u32>,
}

impl Pulls {
    /// Posts the reads of a request, and says whether there was room for all.
    pub fn serve(&mut self, lane: &mut BulkLane, request: Checked<'_>) -> bool {
        if self.refusal.is_some() {
            return true;
        }
        let served = self.post(lane, request);
        self.refusal = served.err();
        served != Ok(None)
    }

    fn post(&mut self, lane: &mut BulkLane, request: Checked<'_>) -> Served {
        let (Checked { job, batch, reach, .. }, at) = (request, &mut lane.underway.at);
        let to = admit(&lane.peer, job, Rights::WRITE, reach.destination)?;
        // SAFETY: The grant is live. See the top of this module.
        let memory = unsafe { lane.peer.ledger.memory_in_use(job.grant) };
        let (Some((near, _)), Some(nic), Some((memory, offset))) =
            (lane.nics, lane.link.one_sided(), memory)
        else {
            return Err(Refusal::Unreachable);
        };
        if memory.lkeys.nics() & 1 << near == 0 || reach.bytes > nic.max_piece_bytes() {
            return Err(Refusal::Unreachable);
        }
        if let Place::Gpu(gpu) = to.place {
            self.gpu = Some(gpu);
        }
        let remote = Keyed { address: job.region_offset, key: job.stripe as u32 };
        let to = memory.on_nic(near, offset + job.offset);
        while !at.is_at_end(batch) {
            let run = at.run(batch, [FAR, to.view]);
            let local = to.keyed(run.within[1]);
            // SAFETY: The pieces are inside the grant. See the top of this module.
            let count = unsafe { nic.post(Direction::Read, run.batch, local, remote, false) };
            at.pass(batch, &run, count);
            self.has_unnamed |= count > 0;
            if count < run.batch.count() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    pub fn end_stripe(&mut self, lane: &mut BulkLane) -> Pulled {
        reached("rendezvous");
        Pulled { id: self.name(lane), refusal: self.refusal.take(), gpu: self.gpu.take() }
    }

    /// An id that completes once all reads so far have.
    pub fn name(&mut self, lane: &mut BulkLane) -> u64 {
        if std::mem::take(&mut self.has_unnamed)
            && let Some(nic) = lane.link.one_sided()
        {
            self.named += 1;
            nic.name_posted(PULL_ID | self.named);
        }
        self.named
    }

    pub fn note_completed(&mut self, id: u64) {
        self.completed = self.completed.max(id & !PULL_ID);
    }

    #[inline]
    pub fn has_completed(&self, id: u64) -> bool {
        id <= self.completed
    }

    #[inline]
    pub fn are_awaited(&self) -> bool {
        self.completed < self.named
    }
}
