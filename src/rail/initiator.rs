//! A rail as the initiator: its connection's stripes, from their order to their report.
//!
//! A stripe's port checked its pieces against the local memory, and keeps that alive until a report
//! has released the stripe. Every `unsafe` block here rests on that.

use std::collections::VecDeque;

use zerocopy::FromZeros;

use super::handle::{Report, Reports, Stripe};
use super::lane::{BulkLane, SLOT_COST_BYTES};
use super::slots::{self, Payload, Underway};
use super::staging::{GATHERS_PER_PASS, Gather};
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::id::Id;
use crate::memory::segments::Position;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::Method;
use crate::op::Route;
use crate::op::gpus::{Attempt, Gathered, Launch};
use crate::transport::{Direction, Lane};
use crate::wire::Broken;
use crate::wire::bulk::{Head, Job, Kind, MAX_UNANSWERED, PASS_BYTES, Refusal, Staging};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// So many requests have been posted for it.
    Unsent(usize),
    /// The NIC is moving it, and will name it by its number.
    Posted,
    /// The NIC has moved it.
    Completed,
    /// It waits for the peer's answer, which is data if it is a `Get`.
    Asked { is_get: bool },
    /// A fence that is not sent by itself. It ends as the next one does, which names the same grant.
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

struct InFlight {
    stripe: Stripe,
    state: State,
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
}

impl InFlight {
    fn new(stripe: Stripe) -> Self {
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
        }
    }

    fn route(&self) -> Route {
        self.stripe.route.expect("only a fence and a detached stripe have no route")
    }

    /// Its pieces, once launches for all of them have been made.
    fn whole(&self) -> Option<&Gathered> {
        self.gathered.as_ref().filter(|gathered| gathered.is_whole)
    }

    /// The grant that it names, unless it is detached.
    fn grant(&self) -> Id {
        self.stripe.route.map_or(Id::NONE, |route| route.remote.grant)
    }
}

pub(super) struct Initiator {
    in_flight: VecDeque<InFlight>,
    /// How many stripes have left `in_flight`, which is the number of its first.
    retired: u64,
    /// The first of `in_flight` that has not wholly been handed to the link.
    unsent: usize,
    /// The number of a fence that the link has had no slot for, its grant and its export.
    owed_fence: Option<(u64, (Id, u64))>,
    /// Whether one of `in_flight` is to be detached and has not been.
    is_detaching: bool,
}

impl Initiator {
    pub fn new() -> Self {
        let in_flight = VecDeque::with_capacity(MAX_UNANSWERED);
        Self { in_flight, retired: 0, unsent: 0, owed_fence: None, is_detaching: false }
    }

    pub fn push(&mut self, stripe: Stripe) {
        self.in_flight.push_back(InFlight::new(stripe));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent < self.in_flight.len() || self.owed_fence.is_some()
    }

    pub fn take_gathered(&mut self) -> impl Iterator<Item = Gathered> {
        self.in_flight.iter_mut().filter_map(|entry| entry.gathered.take())
    }

    pub fn take_lent(&mut self) -> impl Iterator<Item = Gathered> {
        self.in_flight.iter_mut().filter_map(|entry| entry.exported.take())
    }

    /// Hands stripes to the link, in order.
    pub fn transmit(&mut self, lane: &mut BulkLane, cx: &mut Context) -> usize {
        let mut work = self.gather_ahead(lane, cx);
        let mut bytes = 0;
        while bytes < PASS_BYTES
            && let Some(entry) = self.in_flight.get(self.unsent)
        {
            let (state, method, grant) =
                (entry.state, entry.stripe.method, (entry.grant(), entry.stripe.export));
            let sent = match (state, method) {
                (State::Unsent(posted), Method::Post) => self.post(lane, posted, &mut work),
                (State::Unsent(_), Method::Copy) => self.copy(lane, cx),
                (State::Unsent(_), Method::Fence) => Ok(self.join_fence(lane, grant, &mut work)),
                // Answers come in the order of the requests.
                (State::Unsent(_), _) if !self.send_fence(lane, &mut work) => break,
                (State::Unsent(_), _) => self.ask(lane, cx),
                (state, _) => Ok(Some((state, 0))),
            };
            let (state, cost) = match sent {
                Ok(Some(sent)) => sent,
                Ok(None) => break,
                Err(fault) => (State::Ended(Err(fault)), 0),
            };
            let entry = &mut self.in_flight[self.unsent];
            entry.state = state;
            let is_asked = matches!(state, State::Asked { .. });
            entry.exported =
                entry.gathered.take_if(|gathered| is_asked && gathered.exported.is_some());
            entry.gathered.take().into_iter().for_each(|gathered| cx.gpus.release(gathered));
            self.unsent += 1;
            bytes += cost.max(SLOT_COST_BYTES);
            work += 1;
        }
        self.send_fence(lane, &mut work);
        work
    }

    /// Makes the next stripe the fence that is owed, in place of an earlier one of its grant. So
    /// a fence that finds no slot holds up no post, and many small writes share one.
    fn join_fence(
        &mut self,
        lane: &mut BulkLane,
        grant: (Id, u64),
        work: &mut usize,
    ) -> Option<(State, u64)> {
        let is_another = self.owed_fence.is_some_and(|(_, owed)| owed != grant);
        if is_another && !self.send_fence(lane, work) {
            return None;
        }
        self.owed_fence = Some((self.retired + self.unsent as u64, grant));
        Some((State::Joined, 0))
    }

    /// Sends the fence that is owed, and says whether none is any more.
    fn send_fence(&mut self, lane: &mut BulkLane, work: &mut usize) -> bool {
        let Some((number, (grant, export))) = self.owed_fence else { return true };
        let Some(slot) = lane.link.vacant(Lane::Bulk) else { return false };
        let route = self.in_flight[(number - self.retired) as usize].stripe.route;
        let region = route.map_or(Id::NONE, |route| route.remote.region);
        let job = Job { grant, region, stripe: export, ..Job::new_zeroed() };
        let head = Head::new(Kind::Fence, 0);
        let request = Some((&job, &[][..]));
        // SAFETY: It has no payload.
        let fitted =
            unsafe { slots::publish(&mut *lane.link, slot, head, request, Payload::None, false) };
        assert!(fitted, "every slot holds a job");
        self.in_flight[(number - self.retired) as usize].state = State::Asked { is_get: false };
        (self.owed_fence, *work) = (None, *work + 1);
        true
    }

    fn gather_ahead(&mut self, lane: &mut BulkLane, cx: &mut Context) -> usize {
        if !lane.is_flowing(cx) {
            return 0;
        }
        let mut launched = 0;
        let mut goes_on = true;
        for (ahead, entry) in self.in_flight.range_mut(self.unsent..).enumerate() {
            let staging = entry.stripe.staging;
            if !std::mem::replace(&mut goes_on, Gather::goes_on_after(ahead, staging))
                || launched == GATHERS_PER_PASS
            {
                break;
            }
            let is_waiting = entry.state == State::Unsent(0) && entry.whole().is_none();
            if !is_waiting || entry.stripe.method != Method::Pack {
                continue;
            }
            let (route, batch) = (entry.route(), entry.stripe.batch);
            let from = route.local_start();
            let (Direction::Write, Place::Gpu(gpu)) = (route.direction, from.place) else {
                goes_on = Gather::goes_on_after(ahead, Staging::None);
                continue;
            };
            let gather = (gpu, Gather { batch, from, staging, grant: Id::NONE, ahead });
            // SAFETY: See the top of this module. The batch was cut to fit a slot.
            match unsafe { lane.stages.gather((&lane.peer, cx), gather, &mut entry.gathered) } {
                Ok(Some(launch)) => entry.launch = Some(launch),
                Ok(None) => break,
                Err(fault) => entry.state = State::Ended(Err(fault)),
            }
            launched += 1;
        }
        launched
    }

    fn post(
        &mut self,
        lane: &mut BulkLane,
        mut posted: usize,
        work: &mut usize,
    ) -> Attempt<(State, u64)> {
        let entry = &mut self.in_flight[self.unsent];
        let (route, batch) = (entry.route(), entry.stripe.batch);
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
            let run = entry.at.run(batch, views);
            let [ours, theirs] = [is_read, !is_read].map(|side| run.within[usize::from(side)]);
            let (from, to) = (local.keyed(ours), remote.keyed(theirs));
            // SAFETY: See the top of this module. A posted stripe is never detached.
            let count =
                unsafe { nic.post(route.direction, run.batch, from, to, local.is_host_pointer()) };
            entry.at.pass(batch, &run, count);
            (*work, posted) = (*work + count, posted + count);
            entry.state = State::Unsent(posted);
            if entry.at.is_at_end(batch) {
                nic.name_posted(self.retired + self.unsent as u64);
                return Ok(Some((State::Posted, 0)));
            }
            if count < run.batch.count() {
                return Ok(None);
            }
        }
    }

    fn copy(&mut self, lane: &mut BulkLane, cx: &mut Context) -> Attempt<(State, u64)> {
        let entry = &mut self.in_flight[self.unsent];
        let (route, stripe) = (entry.route(), entry.stripe);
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
        let mut underway = Underway { layers: entry.layers, at: entry.at, launch: entry.launch };
        let (gpus, pieces) = ((&mut cx.gpus, &mut underway), (stripe.batch, stripe.repeat));
        let under = (recall, (lane.peer.id, Id::NONE));
        // SAFETY: See the top of this module for the near side. A window's memory stays until this
        // worker has passed a quiesce or a barrier, both of which wait for launches.
        let copied = unsafe { slots::copy(gpus, pieces, sides, under, stripe.streaming) };
        Underway { layers: entry.layers, at: entry.at, launch: entry.launch } = underway;
        let cost = entry.launch.map_or(stripe.bytes, |_| stripe.batch.index().len() as u64);
        Ok(copied?.map(|()| (State::Ended(Ok(())), cost)))
    }

    /// Sends the request for a stripe that the peer has to serve.
    fn ask(&mut self, lane: &mut BulkLane, cx: &mut Context) -> Attempt<(State, u64)> {
        let Some(slot) = lane.link.vacant(Lane::Bulk) else { return Ok(None) };
        let entry = &self.in_flight[self.unsent];
        let stripe = entry.stripe;
        let (route, mut payload) = (entry.route(), Payload::None);
        let mut job =
            Job { grant: route.remote.grant, offset: route.remote_offset, ..Job::new_zeroed() };
        let from = route.local_start();
        let kind = match (stripe.method, route.direction, entry.whole()) {
            (Method::Pull, ..) => {
                (job.region, job.region_offset) = (route.local.id, route.local_offset);
                (job.stripe, job.repeat) = (self.retired + self.unsent as u64, stripe.repeat);
                Kind::Pull
            }
            (_, Direction::Read, _) => Kind::Get,
            (.., None) if from.place == Place::Host => {
                payload = Payload::Pieces(stripe.batch, from, stripe.bytes);
                Kind::Put
            }
            (.., None) => return Ok(None),
            (.., Some(gathered)) => {
                let Some(outcome) = cx.gpus.outcome(entry.launch) else { return Ok(None) };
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
        let next = self.in_flight.get(self.unsent + 1);
        head.lazy = !stripe.is_last && next.is_some_and(|f| f.stripe.method == stripe.method);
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

    /// Takes the peer's answer to the oldest requests, and returns the bytes that it copied.
    pub fn take_answer(
        &mut self,
        lane: &mut BulkLane,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        let refusal = match head.kind {
            Kind::Refused => Some(Refusal::decode(head.count.into()).ok_or(Broken)?),
            _ => None,
        };
        let mut sent = self.in_flight.range_mut(..self.unsent);
        if matches!(head.kind, Kind::Ack | Kind::Refused) {
            let ended = State::Ended(refusal.map_or(Ok(()), |refusal| Err(refusal.fault())));
            let mut count = if refusal.is_some() { 1 } else { head.count };
            while count > 0 {
                let entry = sent.next().ok_or(Broken)?;
                match entry.state {
                    State::Asked { is_get: true } if refusal.is_none() => return Err(Broken),
                    State::Asked { .. } => count -= 1,
                    State::Joined => {}
                    _ => continue,
                }
                entry.state = ended;
            }
            return Ok(Some(0));
        }
        let entry = sent.find(|entry| matches!(entry.state, State::Asked { .. }));
        let entry = entry.filter(|f| f.state == State::Asked { is_get: true }).ok_or(Broken)?;
        let stripe = entry.stripe;
        entry.has_imported = head.kind == Kind::DataExported;
        if entry.has_imported && stripe.staging < Staging::Host {
            return Err(Broken);
        }
        let to = (entry.hold == Hold::Attached).then(|| entry.route().local_start());
        // SAFETY: See the top of this module. The payload is as long as the batch.
        let landed = unsafe {
            match to {
                None => Err(Fault::Cancelled),
                Some(_) if !lane.underway.at.is_in(stripe.batch) => return Err(Broken),
                Some(to) if entry.has_imported => {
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
        entry.launch = lane.underway.launch.or(entry.launch);
        let Some(result) = landed.transpose() else { return Ok(None) };
        entry.state = State::Ended(result);
        Ok(Some(if entry.has_imported && entry.launch.is_some() { 0 } else { stripe.bytes }))
    }

    /// Reports the stripes that have ended, in order.
    pub fn retire(
        &mut self,
        lane: &mut BulkLane,
        reports: &mut Reports,
        cx: &mut Context,
    ) -> usize {
        let mut work = if self.is_detaching { self.finish_detaching(lane, reports, cx) } else { 0 };
        if let Some(nic) = lane.link.one_sided() {
            while let Some(number) = nic.next_completed() {
                self.in_flight[(number - self.retired) as usize].state = State::Completed;
            }
        }
        while self.unsent > 0 {
            let entry = &self.in_flight[0];
            let result = match entry.state {
                State::Ended(result) => match cx.gpus.outcome(entry.launch) {
                    // Some of it may be missing, and the link's failure will say why.
                    Some(_) if entry.has_imported && has_halted(lane) => break,
                    Some(outcome) => result.and(outcome),
                    None => break,
                },
                State::Completed => {
                    let route = entry.route();
                    match (route.direction, route.local.start.place) {
                        (Direction::Read, Place::Gpu(gpu)) => {
                            let Some(flushed) = cx.gpus.flush_nic_writes(gpu).transpose() else {
                                break;
                            };
                            flushed
                        }
                        _ => Ok(()),
                    }
                }
                State::Unsent(_) | State::Posted | State::Asked { .. } | State::Joined => break,
            };
            if let (Ok(()), Some((nic, _))) = (result, lane.nics) {
                cx.shared.nics[nic].bytes.add_shared(entry.stripe.bytes);
                cx.shared.nics[nic].batches.add_shared(1);
            }
            lane.stages.owed_frees += u32::from(entry.has_imported);
            let exported = self.in_flight.pop_front().and_then(|entry| entry.exported);
            exported.into_iter().for_each(|gathered| cx.gpus.release(gathered));
            (self.retired, self.unsent) = (self.retired + 1, self.unsent - 1);
            reports.push(Report::Moved(result));
            work += 1;
        }
        work
    }

    pub fn detach(&mut self, number: u64) {
        let place = number.checked_sub(self.retired);
        let Some(entry) = place.and_then(|place| self.in_flight.get_mut(place as usize)) else {
            return;
        };
        match (entry.state, entry.stripe.method) {
            (State::Unsent(0), _) => entry.state = State::Ended(Err(Fault::Cancelled)),
            (_, Method::Post) => return,
            _ => {}
        }
        (entry.hold, self.is_detaching) = (Hold::Detaching, true);
    }

    #[cold]
    fn finish_detaching(
        &mut self,
        lane: &BulkLane,
        reports: &mut Reports,
        cx: &mut Context,
    ) -> usize {
        self.is_detaching = false;
        let mut detached = 0;
        for place in 0..self.in_flight.len() {
            let entry = &mut self.in_flight[place];
            if entry.hold == Hold::Detaching && cx.gpus.outcome(entry.launch).is_some() {
                // Its plan may go now, and even an unused reference must not outlive that.
                (entry.hold, entry.stripe.batch) = (Hold::Detached, Batch::Ranges(&[]));
                entry.stripe.route = None;
                let number = self.retired + place as u64;
                lane.peer.recalls.iter().for_each(|recalls| recalls.recall_stripe(lane.id, number));
                reports.push(Report::Detached(number));
                detached += 1;
            } else {
                self.is_detaching |= entry.hold == Hold::Detaching;
            }
        }
        detached
    }
}

/// Whether the peer has stopped its link, and so taken its staging back.
fn has_halted(lane: &BulkLane) -> bool {
    // SAFETY: The peer keeps the table.
    lane.peer.peer_recalls.get().is_some_and(|table| unsafe { table.of_link(lane.id).has_come() })
}
