//! A rail as the initiator: its connection's stripes, from their order to their report.
//!
//! A stripe's port checked its pieces against the local memory, and keeps that alive until a report
//! has released the stripe. Every `unsafe` block here rests on that.

use zerocopy::FromZeros;

use super::slots::{self, Payload, Underway};
use super::staging::{GATHERS_PER_PASS, Gather};
use super::{Rail, Report, SLOT_COST_BYTES, Stripe};
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::id::Id;
use crate::memory::keys::Keyed;
use crate::memory::segments::Position;
use crate::memory::span::Span;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::Method;
use crate::op::Route;
use crate::op::gpus::{Attempt, Gathered, Launch};
use crate::shared::PeerState;
use crate::transport::{Direction, Lane};
use crate::wire::Broken;
use crate::wire::bulk::{Head, Job, Kind, PASS_BYTES, Refusal, Staging};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// So many requests have been posted for it.
    Unsent(usize),
    /// It ends when the NIC has completed up to this mark.
    Posted(u64),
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

pub(super) struct Flight {
    stripe: Stripe,
    stage: Stage,
    hold: Hold,
    /// How much of it has been posted or launched.
    layers: u64,
    at: Position,
    /// The last kernel that touches its local memory.
    launch: Option<Launch>,
    pub gathered: Option<Gathered>,
    /// Its payload, while the peer may be reading that in our staging.
    pub lent: Option<Gathered>,
    /// Whether its answer lay in the peer's staging.
    has_borrowed: bool,
}

impl Flight {
    pub fn new(stripe: Stripe) -> Self {
        Self {
            stripe,
            stage: Stage::Unsent(0),
            hold: Hold::Attached,
            layers: 0,
            at: Position::default(),
            launch: None,
            gathered: None,
            lent: None,
            has_borrowed: false,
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

impl Rail {
    /// Hands stripes to the link, in order.
    pub(super) fn transmit(&mut self, cx: &mut Context) -> usize {
        let mut work = self.gather_ahead(cx);
        let mut bytes = 0;
        while bytes < PASS_BYTES
            && let Some(flight) = self.flights.get(self.unsent)
        {
            let (stage, method, grant) =
                (flight.stage, flight.stripe.method, (flight.grant(), flight.stripe.loan));
            let sent = match (stage, method) {
                (Stage::Unsent(posted), Method::Post) => self.post(posted, &mut work),
                (Stage::Unsent(_), Method::Copy) => self.copy(cx),
                (Stage::Unsent(_), Method::Fence) => Ok(self.join_fence(grant, &mut work)),
                // Answers come in the order of the requests.
                (Stage::Unsent(_), _) if !self.send_fence(&mut work) => break,
                (Stage::Unsent(_), _) => self.ask(cx),
                (stage, _) => Ok(Some((stage, 0))),
            };
            let (stage, cost) = match sent {
                Ok(Some(sent)) => sent,
                Ok(None) => break,
                Err(fault) => (Stage::Ended(Err(fault)), 0),
            };
            let flight = &mut self.flights[self.unsent];
            flight.stage = stage;
            let is_asked = matches!(stage, Stage::Asked { .. });
            flight.lent = flight.gathered.take_if(|gathered| is_asked && gathered.lent.is_some());
            flight.gathered.take().into_iter().for_each(|gathered| cx.gpus.release(gathered));
            self.unsent += 1;
            bytes += cost.max(SLOT_COST_BYTES);
            work += 1;
        }
        self.send_fence(&mut work);
        work
    }

    /// Makes the next stripe the fence that is owed, in place of an earlier one of its grant. So
    /// a fence that finds no slot holds up no post, and many small writes share one.
    fn join_fence(&mut self, grant: (Id, u64), work: &mut usize) -> Option<(Stage, u64)> {
        let is_another = self.owed_fence.is_some_and(|(_, owed)| owed != grant);
        if is_another && !self.send_fence(work) {
            return None;
        }
        self.owed_fence = Some((self.retired + self.unsent as u64, grant));
        Some((Stage::Joined, 0))
    }

    /// Sends the fence that is owed, and says whether none is any more.
    fn send_fence(&mut self, work: &mut usize) -> bool {
        let Some((number, (grant, loan))) = self.owed_fence else { return true };
        let Some(slot) = self.link.vacant(Lane::Bulk) else { return false };
        let route = self.flights[(number - self.retired) as usize].stripe.route;
        let region = route.map_or(Id::NONE, |route| route.remote.region);
        let job = Job { grant, region, stripe: loan, ..Job::new_zeroed() };
        let head = Head::new(Kind::Fence, 0);
        let request = Some((&job, &[][..]));
        // SAFETY: It has no payload.
        let fitted =
            unsafe { slots::publish(&mut *self.link, slot, head, request, Payload::None, false) };
        assert!(fitted, "every slot holds a job");
        self.flights[(number - self.retired) as usize].stage = Stage::Asked { is_get: false };
        (self.owed_fence, *work) = (None, *work + 1);
        true
    }

    fn gather_ahead(&mut self, cx: &mut Context) -> usize {
        if !self.is_flowing(cx) {
            return 0;
        }
        let mut launched = 0;
        let mut goes_on = true;
        for (ahead, flight) in self.flights.range_mut(self.unsent..).enumerate() {
            let staging = flight.stripe.staging;
            if !std::mem::replace(&mut goes_on, Gather::goes_on_after(ahead, staging))
                || launched == GATHERS_PER_PASS
            {
                break;
            }
            let is_waiting = flight.stage == Stage::Unsent(0) && flight.whole().is_none();
            if !is_waiting || flight.stripe.method != Method::Pack {
                continue;
            }
            let (route, batch) = (flight.route(), flight.stripe.batch);
            let from = route.local_start();
            let (Direction::Write, Place::Gpu(gpu)) = (route.direction, from.place) else {
                goes_on = Gather::goes_on_after(ahead, Staging::None);
                continue;
            };
            let gather = (gpu, Gather { batch, from, staging, grant: Id::NONE, ahead });
            // SAFETY: See the top of this module. The batch was cut to fit a slot.
            match unsafe { self.stages.gather((&self.peer, cx), gather, &mut flight.gathered) } {
                Ok(Some(launch)) => flight.launch = Some(launch),
                Ok(None) => break,
                Err(fault) => flight.stage = Stage::Ended(Err(fault)),
            }
            launched += 1;
        }
        launched
    }

    fn post(&mut self, mut posted: usize, work: &mut usize) -> Attempt<(Stage, u64)> {
        let flight = &mut self.flights[self.unsent];
        let (route, batch) = (flight.route(), flight.stripe.batch);
        let (Some((near, far)), Some(nic)) = (self.nics, self.link.one_sided()) else {
            return Err(Fault::LinkDown);
        };
        let (lkeys, rkeys) = (&route.local.lkeys, route.remote.given_rkeys(&self.peer));
        let local = route.local_start();
        let remote = rkeys.view(far).ok_or(Fault::Denied)?.skip(route.remote_offset);
        let is_read = route.direction == Direction::Read;
        let views = if is_read { [remote, local] } else { [local, remote] };
        loop {
            let run = flight.at.run(batch, views);
            let [ours, theirs] = [is_read, !is_read].map(|side| run.within[usize::from(side)]);
            let from = Keyed { address: ours.base, key: lkeys.get(near, ours.segment) };
            let to = Keyed { address: theirs.base, key: rkeys.get(far, theirs.segment) };
            // SAFETY: See the top of this module. A posted stripe is never detached.
            let count = unsafe {
                nic.post(route.direction, run.batch, from, to, local.place == Place::Host)
            };
            flight.at.pass(batch, &run, count);
            (*work, posted) = (*work + count, posted + count);
            flight.stage = Stage::Unsent(posted);
            if flight.at.is_at_end(batch) {
                return Ok(Some((Stage::Posted(nic.posted()), 0)));
            }
            if count < run.batch.count() {
                return Ok(None);
            }
        }
    }

    fn copy(&mut self, cx: &mut Context) -> Attempt<(Stage, u64)> {
        let flight = &mut self.flights[self.unsent];
        let (route, stripe) = (flight.route(), flight.stripe);
        let remote = route.remote;
        let is_write = route.direction == Direction::Write;
        // The port checked the pieces against the descriptor, so this checks the descriptor.
        let (near, mut recall) = (route.local_start(), None);
        let far = if self.peer.caps.is_loopback {
            let rights = if is_write { Rights::WRITE } else { Rights::READ };
            self.peer
                .ledger
                .window(remote.grant)
                .ok_or(Fault::Revoked)?
                .admit(rights, 0, remote.len)
                .filter(|far| far.place == near.place)
        } else {
            recall = self.peer.peer_recalls.get().and_then(|table| table.of_grant(remote.grant));
            // SAFETY: The peer keeps the table.
            if unsafe { recall.ok_or(Fault::Denied)?.has_come() } {
                return Err(Fault::Revoked);
            }
            let window = self.stages.borrowed((&self.peer, cx), remote.region, near.place)?;
            let Some(window) = window else { return Ok(None) };
            let is_as_told = (window.start.place != Place::Host) == remote.on_gpu;
            window
                .admit(Rights::READ, remote.offset, remote.len)
                .filter(|_| !is_write && is_as_told)
        };
        let far = far.ok_or(Fault::Denied)?.skip(route.remote_offset);
        let sides = if is_write { (near, far) } else { (far, near) };
        let mut underway = Underway { layers: flight.layers, at: flight.at, launch: flight.launch };
        let (gpus, pieces) = ((&mut cx.gpus, &mut underway), (stripe.batch, stripe.repeat));
        let under = (recall, (self.peer.id, Id::NONE));
        // SAFETY: See the top of this module for the near side. A window's memory stays until this
        // worker has passed a quiesce or a barrier, both of which wait for launches.
        let copied = unsafe { slots::copy(gpus, pieces, sides, under, stripe.streaming) };
        Underway { layers: flight.layers, at: flight.at, launch: flight.launch } = underway;
        let cost = flight.launch.map_or(stripe.bytes, |_| stripe.batch.index().len() as u64);
        Ok(copied?.map(|()| (Stage::Ended(Ok(())), cost)))
    }

    /// Sends the request for a stripe that the peer has to serve.
    fn ask(&mut self, cx: &mut Context) -> Attempt<(Stage, u64)> {
        let Some(slot) = self.link.vacant(Lane::Bulk) else { return Ok(None) };
        let flight = &self.flights[self.unsent];
        let stripe = flight.stripe;
        let (route, mut payload) = (flight.route(), Payload::None);
        let mut job =
            Job { grant: route.remote.grant, offset: route.remote_offset, ..Job::new_zeroed() };
        let from = route.local_start();
        let kind = match (stripe.method, route.direction, flight.whole()) {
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
                let Some(outcome) = cx.gpus.outcome(flight.launch) else { return Ok(None) };
                outcome?;
                match gathered.lent {
                    Some(place) => (job.region, job.region_offset) = place,
                    None => payload = Payload::Packed(gathered.span()),
                }
                if gathered.lent.is_some() { Kind::PutLent } else { Kind::Put }
            }
        };
        let (mut head, index) =
            (Head::new(kind, stripe.batch.count() as u32), stripe.batch.index());
        let next = self.flights.get(self.unsent + 1);
        head.lazy = !stripe.is_last && next.is_some_and(|f| f.stripe.method == stripe.method);
        (head.streaming, head.staging) = (stripe.streaming, stripe.staging);
        match stripe.batch {
            Batch::Pages(grid, _) => job.grid = grid,
            Batch::Ranges(_) => head.ranges = true,
        }
        let to_shm = self.peer.caps.can_map;
        let link = &mut *self.link;
        // SAFETY: See the top of this module. A gathered slot is ours until it is released.
        if !unsafe { slots::publish(link, slot, head, Some((&job, index)), payload, to_shm) } {
            // It was cut for a rail with larger slots.
            return Err(Fault::LinkDown);
        }
        let cost = if head.kind == Kind::Put { stripe.bytes } else { index.len() as u64 };
        Ok(Some((Stage::Asked { is_get: head.kind == Kind::Get }, cost)))
    }

    /// Takes the peer's answer to the oldest requests, and returns the bytes that it copied.
    pub(super) fn take_answer(
        &mut self,
        cx: &mut Context,
        head: Head,
        slot: Span,
    ) -> Result<Option<u64>, Broken> {
        let refusal = match head.kind {
            Kind::Refused => Some(Refusal::decode(head.count.into()).ok_or(Broken)?),
            _ => None,
        };
        let mut sent = self.flights.range_mut(..self.unsent);
        if matches!(head.kind, Kind::Ack | Kind::Refused) {
            let ended = Stage::Ended(refusal.map_or(Ok(()), |refusal| Err(refusal.fault())));
            let mut count = if refusal.is_some() { 1 } else { head.count };
            while count > 0 {
                let flight = sent.next().ok_or(Broken)?;
                match flight.stage {
                    Stage::Asked { is_get: true } if refusal.is_none() => return Err(Broken),
                    Stage::Asked { .. } => count -= 1,
                    Stage::Joined => {}
                    _ => continue,
                }
                flight.stage = ended;
            }
            return Ok(Some(0));
        }
        let flight = sent.find(|flight| matches!(flight.stage, Stage::Asked { .. }));
        let flight = flight.filter(|f| f.stage == Stage::Asked { is_get: true }).ok_or(Broken)?;
        let stripe = flight.stripe;
        flight.has_borrowed = head.kind == Kind::DataLent;
        if flight.has_borrowed && stripe.staging < Staging::Host {
            return Err(Broken);
        }
        let to = (flight.hold == Hold::Attached).then(|| flight.route().local_start());
        // SAFETY: See the top of this module. The payload is as long as the batch.
        let landed = unsafe {
            match to {
                None => Err(Fault::Cancelled),
                Some(_) if !self.underway.at.is_in(stripe.batch) => return Err(Broken),
                Some(to) if flight.has_borrowed => {
                    let with = (&*self.peer, &mut *cx, &mut self.underway);
                    let job = slots::job(slot, &head)?.0;
                    self.stages.land_lent(with, (&job, Id::NONE), stripe.batch, to)
                }
                Some(to) => {
                    let payload = slots::payload(slot, &head, stripe.bytes)?;
                    let owner =
                        (stripe.staging != Staging::None).then_some((self.peer.id, Id::NONE));
                    let gpus = (&mut cx.gpus, &mut self.underway);
                    slots::land(gpus, payload, stripe.batch, to, (stripe.streaming, owner))
                }
            }
        };
        flight.launch = self.underway.launch.or(flight.launch);
        let Some(result) = landed.transpose() else { return Ok(None) };
        flight.stage = Stage::Ended(result);
        Ok(Some(if flight.has_borrowed && flight.launch.is_some() { 0 } else { stripe.bytes }))
    }

    /// Reports the stripes that have ended, in order.
    pub(super) fn retire(&mut self, cx: &mut Context) -> usize {
        let mut work = if self.is_detaching { self.finish_detaching(cx) } else { 0 };
        while self.unsent > 0 {
            let flight = &self.flights[0];
            let result = match flight.stage {
                Stage::Ended(result) => match cx.gpus.outcome(flight.launch) {
                    // Some of it may be missing, and the link's failure will say why.
                    Some(_) if flight.has_borrowed && has_halted(&self.peer) => break,
                    Some(outcome) => result.and(outcome),
                    None => break,
                },
                Stage::Posted(mark) => {
                    if self.link.one_sided().is_none_or(|nic| nic.completed() < mark) {
                        break;
                    }
                    let route = flight.route();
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
                Stage::Unsent(_) | Stage::Asked { .. } | Stage::Joined => break,
            };
            if let (Ok(()), Some((nic, _))) = (result, self.nics) {
                cx.shared.nics[nic].bytes.add_shared(flight.stripe.bytes);
                cx.shared.nics[nic].batches.add_shared(1);
            }
            self.stages.owed_frees += u32::from(flight.has_borrowed);
            let lent = self.flights.pop_front().and_then(|flight| flight.lent);
            lent.into_iter().for_each(|gathered| cx.gpus.release(gathered));
            (self.retired, self.unsent) = (self.retired + 1, self.unsent - 1);
            self.report(Report::Moved(result));
            work += 1;
        }
        work
    }

    pub(super) fn detach(&mut self, number: u64) {
        let place = number.checked_sub(self.retired);
        let Some(flight) = place.and_then(|place| self.flights.get_mut(place as usize)) else {
            return;
        };
        match (flight.stage, flight.stripe.method) {
            (Stage::Unsent(0), _) => flight.stage = Stage::Ended(Err(Fault::Cancelled)),
            (_, Method::Post) => return,
            _ => {}
        }
        (flight.hold, self.is_detaching) = (Hold::Detaching, true);
    }

    #[cold]
    fn finish_detaching(&mut self, cx: &mut Context) -> usize {
        self.is_detaching = false;
        let mut detached = 0;
        for place in 0..self.flights.len() {
            let flight = &mut self.flights[place];
            if flight.hold == Hold::Detaching && cx.gpus.outcome(flight.launch).is_some() {
                // Its plan may go now, and even an unused reference must not outlive that.
                (flight.hold, flight.stripe.batch) = (Hold::Detached, Batch::Ranges(&[]));
                flight.stripe.route = None;
                let number = self.retired + place as u64;
                self.peer.recalls.iter().for_each(|recalls| recalls.recall_stripe(number));
                self.report(Report::Detached(number));
                detached += 1;
            } else {
                self.is_detaching |= flight.hold == Hold::Detaching;
            }
        }
        detached
    }
}

/// Whether the peer has stopped its link, and so taken its staging back.
fn has_halted(peer: &PeerState) -> bool {
    // SAFETY: The peer keeps the table.
    peer.peer_recalls.get().is_some_and(|table| unsafe { table.of_link().has_come() })
}
