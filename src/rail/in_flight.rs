//! One stripe of an initiator: how it is handed to the link, and how it ends.
//!
//! A stripe's port checked its pieces against the local memory, and keeps that alive until a report
//! has released the stripe. Every `unsafe` block here rests on that.

use zerocopy::FromZeros;

use super::handle::Stripe;
use super::lane::BulkLane;
use super::rendezvous;
use super::slots::{self, Payload, Underway};
use super::staging::Gather;
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::id::Id;
use crate::memory::segments::Position;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::gpus::{Attempt, Gathered, Launch};
use crate::op::{Context, Method, Route};
use crate::transport::{Direction, Lane};
use crate::wire::Broken;
use crate::wire::bulk::{Fence, Head, Job, Kind, Staging};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// So many requests have been posted for it.
    Unsent(usize),
    /// The NIC is moving it, and will name it by its number.
    Posted,
    /// The NIC has moved it.
    Completed,
    /// It waits for the peer's answer, which is data if it is a `Get`.
    Asked { is_get: bool },
    /// A fence that is owed, or that ends as the next one does, which names the same grant.
    Joined,
    /// It ends with its launch, if it has one.
    Ended(Result<(), Fault>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hold {
    Attached,
    Detaching,
    Detached,
}

pub(super) struct InFlight {
    pub stripe: Stripe,
    pub state: State,
    hold: Hold,
    /// How much of it has been posted or launched.
    layers: u64,
    at: Position,
    /// The last kernel that touches its local memory.
    launch: Option<Launch>,
    gathered: Option<Gathered>,
    /// Its payload, while the peer may be reading that in our staging.
    exported: Option<Gathered>,
    /// Whether its answer lay in the peer's staging.
    has_imported: bool,
    /// Whether the NIC has been given the WQEs that came with it.
    pub has_gpu_wqes: bool,
}

impl InFlight {
    pub fn new(stripe: Stripe) -> Self {
        Self {
            stripe,
            state: State::Unsent(0),
            hold: Hold::Attached,
            layers: 0,
            at: Position::default(),
            launch: None,
            gathered: None,
            exported: None,
            has_imported: false,
            has_gpu_wqes: false,
        }
    }

    fn route(&self) -> Route {
        self.stripe.route.expect("only a fence and a detached stripe have no route")
    }

    /// Its pieces, once launches for all of them have been made.
    fn whole(&self) -> Option<&Gathered> {
        self.gathered.as_ref().filter(|gathered| gathered.is_whole)
    }

    pub fn is_read(&self) -> bool {
        self.stripe.route.is_some_and(|route| route.direction == Direction::Read)
    }

    /// What it asks of the peer, if it is a fence.
    pub fn fence(&self) -> Fence {
        let remote = self.stripe.route.map(|route| (route.remote.grant, route.remote.region));
        let (grant, region) = remote.unwrap_or((Id::NONE, Id::NONE));
        Fence { grant, region, export: self.stripe.export }
    }

    pub fn take_gathered(&mut self) -> Option<Gathered> {
        self.gathered.take()
    }

    pub fn take_lent(&mut self) -> Option<Gathered> {
        self.exported.take()
    }

    /// Whether it is to be packed, and no launch has finished that.
    pub fn awaits_packing(&self) -> bool {
        self.state == State::Unsent(0)
            && self.stripe.method == Method::Pack
            && self.whole().is_none()
    }

    /// The GPU that its pieces come from, if they are ours and lie on one.
    pub fn source_gpu(&self) -> Option<u32> {
        match (self.route().direction, self.route().local_start().place) {
            (Direction::Write, Place::Gpu(gpu)) => Some(gpu),
            _ => None,
        }
    }

    /// Has that GPU pack more of it, behind `ahead` unsent stripes. Says whether there was room.
    pub fn gather(
        &mut self,
        lane: &mut BulkLane,
        cx: &mut Context,
        gpu: u32,
        ahead: usize,
    ) -> bool {
        let (Stripe { batch, staging, .. }, from) = (self.stripe, self.route().local_start());
        let gather = (gpu, Gather { batch, from, staging, grant: Id::NONE, ahead });
        // SAFETY: See the top of this module. The batch was cut to fit a slot.
        match unsafe { lane.stages.gather((&lane.peer, cx), gather, &mut self.gathered) } {
            Ok(Some(launch)) => self.launch = Some(launch),
            Ok(None) => return false,
            Err(fault) => self.state = State::Ended(Err(fault)),
        }
        true
    }

    /// Asks the peer's NIC to read it, as far as the link has room. It adds its requests to `work`.
    pub fn lend(
        &mut self,
        lane: &mut BulkLane,
        sent: usize,
        work: &mut usize,
    ) -> Attempt<(State, u64)> {
        let batch = self.stripe.batch;
        let more = rendezvous::ask(lane, (self.route(), batch), &mut self.at)?;
        (*work, self.state) = (*work + more, State::Unsent(sent + more));
        let asked = (State::Asked { is_get: false }, batch.index().len() as u64);
        Ok(self.at.is_at_end(batch).then_some(asked))
    }

    /// Posts as much as the link has room for, under this number. It adds its requests to `work`.
    pub fn post(
        &mut self,
        lane: &mut BulkLane,
        (number, mut posted): (u64, usize),
        work: &mut usize,
    ) -> Attempt<(State, u64)> {
        let (route, batch) = (self.route(), self.stripe.batch);
        let (Some((near, far)), Some(nic)) = (lane.nics, lane.link.one_sided()) else {
            return Err(Fault::LinkDown);
        };
        let local = route.local.on_nic(near, route.local_offset);
        let remote = route.remote.given_rkeys(&lane.peer).on_nic(far);
        let Some(remote) = remote.map(|remote| remote.skip(route.remote_offset)) else {
            // Keys go with their NIC. What is posted already holds its memory until the link fails.
            return if posted == 0 { Err(Fault::Denied) } else { Ok(None) };
        };
        let is_read = route.direction == Direction::Read;
        let views = if is_read { [remote.view, local.view] } else { [local.view, remote.view] };
        loop {
            let run = self.at.run(batch, views);
            let [ours, theirs] = [is_read, !is_read].map(|side| run.within[usize::from(side)]);
            let (from, to) = (local.keyed(ours), remote.keyed(theirs));
            // Without segments, a run is all that is left of the batch.
            let wqes = self.stripe.wqes.get(posted..).filter(|wqes| {
                !wqes.is_empty() && views.iter().all(|view| view.address().is_some())
            });
            // SAFETY: See the top of this module. A posted stripe is never detached.
            let count = unsafe {
                let post = |wqes| nic.post_built(route.direction, (run.batch, wqes), from, to);
                wqes.and_then(post).inspect(|_| self.has_gpu_wqes = true).unwrap_or_else(|| {
                    nic.post(route.direction, run.batch, from, to, local.is_host_pointer())
                })
            };
            self.at.pass(batch, &run, count);
            (*work, posted) = (*work + count, posted + count);
            self.state = State::Unsent(posted);
            if self.at.is_at_end(batch) {
                nic.name_posted(number);
                return Ok(Some((State::Posted, 0)));
            }
            if count < run.batch.count() {
                return Ok(None);
            }
        }
    }

    pub fn copy(&mut self, lane: &mut BulkLane, cx: &mut Context) -> Attempt<(State, u64)> {
        let (route, stripe) = (self.route(), self.stripe);
        let remote = route.remote;
        let is_write = route.direction == Direction::Write;
        // The port checked the pieces against the descriptor, so this checks the descriptor.
        let (near, mut recall) = (route.local_start(), None);
        let far = if lane.peer.caps.is_loopback {
            let rights = if is_write { Rights::WRITE } else { Rights::READ };
            lane.peer
                .ledger
                .window(remote.grant)
                .ok_or(Fault::Revoked)?
                .admit(rights, 0, remote.len)
                .filter(|far| far.place == near.place)
        } else {
            recall = lane.peer.peer_recalls.get().and_then(|table| table.of_grant(remote.grant));
            // SAFETY: The peer keeps the table.
            if unsafe { recall.ok_or(Fault::Denied)?.has_come() } {
                return Err(Fault::Revoked);
            }
            let window = lane.stages.imported((&lane.peer, cx), remote.region, near.place)?;
            let Some(window) = window else { return Ok(None) };
            let is_as_told = (window.start.place != Place::Host) == remote.on_gpu;
            window
                .admit(Rights::READ, remote.offset, remote.len)
                .filter(|_| !is_write && is_as_told)
        };
        let far = far.ok_or(Fault::Denied)?.skip(route.remote_offset);
        let sides = if is_write { (near, far) } else { (far, near) };
        let mut underway = Underway { layers: self.layers, at: self.at, launch: self.launch };
        let (gpus, pieces) = ((&mut cx.gpus, &mut underway), (stripe.batch, stripe.repeat));
        let under = (recall, (lane.peer.id, Id::NONE));
        // SAFETY: See the top of this module for the near side. A window's memory stays until this
        // worker has passed a quiesce or a barrier, both of which wait for launches.
        let copied = unsafe { slots::copy(gpus, pieces, sides, under, stripe.streaming) };
        Underway { layers: self.layers, at: self.at, launch: self.launch } = underway;
        let cost = self.launch.map_or(stripe.bytes, |_| stripe.batch.index().len() as u64);
        Ok(copied?.map(|()| (State::Ended(Ok(())), cost)))
    }

    /// Sends the request for a stripe that the peer has to serve. `next` is how the one behind
    /// it moves.
    pub fn ask(
        &self,
        lane: &mut BulkLane,
        cx: &mut Context,
        (number, next): (u64, Option<Method>),
    ) -> Attempt<(State, u64)> {
        let Some(slot) = lane.link.vacant(Lane::Bulk) else { return Ok(None) };
        let stripe = self.stripe;
        let (route, mut payload) = (self.route(), Payload::None);
        let mut job =
            Job { grant: route.remote.grant, offset: route.remote_offset, ..Job::new_zeroed() };
        let from = route.local_start();
        let kind = match (stripe.method, route.direction, self.whole()) {
            (Method::Pull, ..) => {
                (job.region, job.region_offset) = (route.local.id, route.local_offset);
                (job.stripe, job.repeat) = (number, stripe.repeat);
                Kind::Pull
            }
            (_, Direction::Read, _) => Kind::Get,
            (.., None) if from.place == Place::Host => {
                payload = Payload::Pieces(stripe.batch, from, stripe.bytes);
                Kind::Put
            }
            (.., None) => return Ok(None),
            (.., Some(gathered)) => {
                let Some(outcome) = cx.gpus.outcome(self.launch) else { return Ok(None) };
                outcome?;
                match gathered.exported {
                    Some(place) => (job.region, job.region_offset) = place,
                    None => payload = Payload::Packed(gathered.span()),
                }
                if gathered.exported.is_some() { Kind::PutExported } else { Kind::Put }
            }
        };
        let (mut head, index) =
            (Head::new(kind, stripe.batch.count() as u32), stripe.batch.index());
        head.lazy = !stripe.is_last && next == Some(stripe.method);
        (head.streaming, head.staging) = (stripe.streaming, stripe.staging);
        match stripe.batch {
            Batch::Pages(grid, _) => job.grid = grid,
            Batch::Ranges(_) => head.ranges = true,
        }
        let to_shm = lane.peer.caps.can_map;
        let link = &mut *lane.link;
        // SAFETY: See the top of this module. A gathered slot is ours until it is released.
        if !unsafe { slots::publish(link, slot, head, Some((&job, index)), payload, to_shm) } {
            // It was cut for a rail with larger slots.
            return Err(Fault::LinkDown);
        }
        let cost = if head.kind == Kind::Put { stripe.bytes } else { index.len() as u64 };
        Ok(Some((State::Asked { is_get: head.kind == Kind::Get }, cost)))
    }

    /// The link has taken all of it, or never will.
    pub fn leave(&mut self, cx: &mut Context, state: State) {
        self.state = state;
        let is_asked = matches!(state, State::Asked { .. });
        self.exported = self.gathered.take_if(|gathered| is_asked && gathered.exported.is_some());
        self.gathered.take().into_iter().for_each(|gathered| cx.gpus.release(gathered));
    }

    /// Takes the data that answers its `Get`, and returns the bytes that the CPU copied.
    pub fn take_data(
        &mut self,
        lane: &mut BulkLane,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        let stripe = self.stripe;
        self.has_imported = head.kind == Kind::DataExported;
        if self.has_imported && stripe.staging < Staging::Host {
            return Err(Broken);
        }
        let to = (self.hold == Hold::Attached).then(|| self.route().local_start());
        // SAFETY: See the top of this module. The payload is as long as the batch.
        let landed = unsafe {
            match to {
                None => Err(Fault::Cancelled),
                Some(_) if !lane.underway.at.is_in(stripe.batch) => return Err(Broken),
                Some(to) if self.has_imported => {
                    let with = (&*lane.peer, &mut *cx, &mut lane.underway);
                    let job = slots::job(slot, &head)?.0;
                    lane.stages.land_exported(with, (&job, Id::NONE), stripe.batch, to)
                }
                Some(to) => {
                    let payload = slots::payload(slot, &head, stripe.bytes)?;
                    let owner =
                        (stripe.staging != Staging::None).then_some((lane.peer.id, Id::NONE));
                    let gpus = (&mut cx.gpus, &mut lane.underway);
                    slots::land(gpus, payload, stripe.batch, to, (stripe.streaming, owner))
                }
            }
        };
        self.launch = lane.underway.launch.or(self.launch);
        let Some(result) = landed.transpose() else { return Ok(None) };
        self.state = State::Ended(result);
        Ok(Some(if self.has_imported && self.launch.is_some() { 0 } else { stripe.bytes }))
    }

    /// Whether it has succeeded with no GPU's help, and so needs no [`outcome`](Self::outcome) and
    /// holds no staging.
    #[inline]
    pub fn is_plain_success(&self) -> bool {
        match self.state {
            State::Ended(Ok(())) => {
                self.launch.is_none() && self.exported.is_none() && !self.has_imported
            }
            State::Completed => !self.is_read() || self.route().local.start.place == Place::Host,
            _ => false,
        }
    }

    /// How it has ended, once nothing touches its memory and what it has read is visible.
    #[inline]
    pub fn outcome(&self, lane: &BulkLane, cx: &mut Context) -> Option<Result<(), Fault>> {
        match self.state {
            State::Ended(result) => match cx.gpus.outcome(self.launch)? {
                // Some of it may be missing, and the link's failure will say why.
                _ if self.has_imported && has_halted(lane) => None,
                outcome => Some(result.and(outcome)),
            },
            State::Completed => match (self.route().direction, self.route().local.start.place) {
                (Direction::Read, Place::Gpu(gpu)) => cx.gpus.flush_nic_writes(gpu).transpose(),
                _ => Some(Ok(())),
            },
            State::Unsent(_) | State::Posted | State::Asked { .. } | State::Joined => None,
        }
    }

    /// Gives back the staging that it has held, at either end.
    pub fn release(&mut self, lane: &mut BulkLane, cx: &mut Context) {
        lane.stages.owed_frees += u32::from(self.has_imported);
        self.take_lent().into_iter().for_each(|gathered| cx.gpus.release(gathered));
    }

    /// Begins to let go of its memory, and says whether it did. What a NIC has cannot be recalled.
    pub fn begin_detaching(&mut self) -> bool {
        match (self.state, self.stripe.method) {
            (State::Unsent(0), _) => self.state = State::Ended(Err(Fault::Cancelled)),
            (_, Method::Post) => return false,
            _ => {}
        }
        self.hold = Hold::Detaching;
        true
    }

    /// If it is being detached: whether its last kernel has finished, and so that has ended.
    pub fn finish_detaching(&mut self, cx: &Context) -> Option<bool> {
        let is_over =
            (self.hold == Hold::Detaching).then(|| cx.gpus.outcome(self.launch))?.is_some();
        if is_over {
            // Its plan may go now, and even an unused reference must not outlive that.
            (self.hold, self.stripe.batch) = (Hold::Detached, Batch::Ranges(&[]));
            (self.stripe.route, self.stripe.wqes) = (None, &[]);
        }
        Some(is_over)
    }
}

/// Whether the peer has stopped its link, and so taken its staging back.
fn has_halted(lane: &BulkLane) -> bool {
    // SAFETY: The peer keeps the table.
    lane.peer.peer_recalls.get().is_some_and(|table| unsafe { table.of_link(lane.id).has_come() })
}
