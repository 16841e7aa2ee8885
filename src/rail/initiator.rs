//! A rail as the initiator: its connection's stripes, from their order to their report.
//!
//! Stripes are handed to the link in order, end in any order, and are reported in order. So the
//! report of a fence also says that every read before it has ended, on whichever queue pair.

use std::collections::VecDeque;

use super::fences::Fences;
use super::handle::{Report, Reports, Stripe};
use super::in_flight::{InFlight, State};
use super::lane::{BulkLane, SLOT_COST_BYTES};
use super::staging::{GATHERS_PER_PASS, Gather};
use crate::memory::span::Span;
use crate::op::gpus::Gathered;
use crate::op::{Context, Method};
use crate::shared::defects::reached;
use crate::wire::Broken;
use crate::wire::bulk::{Head, Kind, MAX_UNANSWERED, PASS_BYTES, Refusal, Staging};

pub(super) struct Initiator {
    in_flight: VecDeque<InFlight>,
    /// How many stripes have left `in_flight`, which is the number of its first.
    retired: u64,
    /// The first of `in_flight` that has not wholly been handed to the link.
    unsent: usize,
    fences: Fences,
    /// Whether one of `in_flight` is to be detached and has not been.
    is_detaching: bool,
}

impl Initiator {
    pub fn new() -> Self {
        let in_flight = VecDeque::with_capacity(MAX_UNANSWERED);
        Self { in_flight, retired: 0, unsent: 0, fences: Fences::new(), is_detaching: false }
    }

    #[inline]
    pub fn push(&mut self, stripe: &Stripe) {
        self.in_flight.push_back(InFlight::new(*stripe));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent < self.in_flight.len() || !self.fences.is_empty()
    }

    pub fn take_gathered(&mut self) -> impl Iterator<Item = Gathered> {
        self.in_flight.iter_mut().filter_map(InFlight::take_gathered)
    }

    pub fn take_lent(&mut self) -> impl Iterator<Item = Gathered> {
        self.in_flight.iter_mut().filter_map(InFlight::take_lent)
    }

    /// Hands stripes to the link, in order.
    pub fn transmit(&mut self, lane: &mut BulkLane, cx: &mut Context) -> usize {
        let mut work = self.gather_ahead(lane, cx);
        let mut bytes = 0;
        while bytes < PASS_BYTES
            && let Some(entry) = self.in_flight.get_mut(self.unsent)
        {
            let number = self.retired + self.unsent as u64;
            let sent = match (entry.state, entry.stripe.method) {
                (State::Unsent(0), Method::Post) if self.fences.are_overdue() => break,
                (State::Unsent(posted), Method::Post) => {
                    entry.post(lane, (number, posted), &mut work)
                }
                (State::Unsent(_), Method::Copy) => entry.copy(lane, cx),
                (State::Unsent(_), Method::Fence) => {
                    self.fences.owe(number, entry.fence());
                    Ok(Some((State::Joined, 0)))
                }
                (State::Unsent(sent), method) => {
                    // Answers come in the order of the requests.
                    work += self.send_fences(lane);
                    if !self.fences.is_empty() {
                        break;
                    }
                    let next = self.in_flight.get(self.unsent + 1).map(|it| it.stripe.method);
                    let entry = &mut self.in_flight[self.unsent];
                    match method {
                        Method::Rendezvous => entry.lend(lane, sent, &mut work),
                        _ => entry.ask(lane, cx, (number, next)),
                    }
                }
                (state, _) => Ok(Some((state, 0))),
            };
            let (state, cost) = match sent {
                Ok(Some(sent)) => sent,
                Ok(None) => break,
                Err(fault) => (State::Ended(Err(fault)), 0),
            };
            let entry = &mut self.in_flight[self.unsent];
            entry.leave(cx, state);
            if let (true, Some((nic, _))) = (entry.has_gpu_wqes, lane.nics) {
                cx.shared.nics[nic].gpu_wqes.add_shared(entry.stripe.wqes.len() as u64);
            }
            match state {
                State::Posted if !entry.is_read() => self.fences.note_posted(entry.stripe.bytes),
                State::Joined if self.fences.are_due() => work += self.send_fences(lane),
                _ => {}
            }
            self.unsent += 1;
            bytes += cost.max(SLOT_COST_BYTES);
            work += 1;
        }
        work + self.send_fences(lane)
    }

    /// Sends the fences that are owed, as far as the link has room. Returns how many slots it took.
    fn send_fences(&mut self, lane: &mut BulkLane) -> usize {
        let mut slots = 0;
        while let Some(numbers) = self.fences.send(&mut *lane.link) {
            for place in numbers.map(|number| (number - self.retired) as usize) {
                self.in_flight[place].state = State::Asked { is_get: false };
            }
            slots += 1;
        }
        slots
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
            if !entry.awaits_packing() {
                continue;
            }
            match entry.source_gpu() {
                None => goes_on = Gather::goes_on_after(ahead, Staging::None),
                Some(gpu) if entry.gather(lane, cx, gpu, ahead) => launched += 1,
                Some(_) => break,
            }
        }
        launched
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
                    State::Posted if entry.is_read() => {
                        reached("answer ahead of a read");
                        continue;
                    }
                    _ => continue,
                }
                entry.state = ended;
            }
            return Ok(Some(0));
        }
        let entry = sent.find(|entry| matches!(entry.state, State::Asked { .. }));
        let entry = entry.filter(|f| f.state == State::Asked { is_get: true }).ok_or(Broken)?;
        entry.take_data(lane, cx, head, slot)
    }

    /// The NIC has moved the stripe with this number.
    pub fn note_completed(&mut self, number: u64) {
        self.in_flight[(number - self.retired) as usize].state = State::Completed;
    }

    /// Reports the stripes that have ended, in order.
    pub fn retire(
        &mut self,
        lane: &mut BulkLane,
        reports: &mut Reports,
        cx: &mut Context,
    ) -> usize {
        let mut work = if self.is_detaching { self.finish_detaching(lane, reports, cx) } else { 0 };
        // Most have simply succeeded. They are counted together, and before any is reported.
        let plain = self.in_flight.range(..self.unsent).take_while(|it| it.is_plain_success());
        let (count, bytes) = plain.fold((0, 0), |(n, bytes), it| (n + 1, bytes + it.stripe.bytes));
        if count > 0 {
            count_moved(lane, cx, count, bytes);
            self.forget(count);
            (0..count).for_each(|_| reports.push(Report::Moved(Ok(()))));
            work += count;
        }
        while self.unsent > 0
            && let Some(result) = self.in_flight[0].outcome(lane, cx)
        {
            let entry = &mut self.in_flight[0];
            if result.is_ok() {
                count_moved(lane, cx, 1, entry.stripe.bytes);
            }
            entry.release(lane, cx);
            self.forget(1);
            reports.push(Report::Moved(result));
            work += 1;
        }
        work
    }

    fn forget(&mut self, count: usize) {
        self.in_flight.drain(..count);
        (self.retired, self.unsent) = (self.retired + count as u64, self.unsent - count);
    }

    pub fn detach(&mut self, number: u64) {
        let place = number.checked_sub(self.retired);
        let entry = place.and_then(|place| self.in_flight.get_mut(place as usize));
        self.is_detaching |= entry.is_some_and(InFlight::begin_detaching);
    }

    #[cold]
    fn finish_detaching(&mut self, lane: &BulkLane, reports: &mut Reports, cx: &Context) -> usize {
        self.is_detaching = false;
        let mut detached = 0;
        for (number, entry) in (self.retired..).zip(&mut self.in_flight) {
            match entry.finish_detaching(cx) {
                Some(true) => {
                    lane.peer.recalls.iter().for_each(|it| it.recall_stripe(lane.id, number));
                    reports.push(Report::Detached(number));
                    detached += 1;
                }
                Some(false) => self.is_detaching = true,
                None => {}
            }
        }
        detached
    }
}

fn count_moved(lane: &BulkLane, cx: &Context, stripes: usize, bytes: u64) {
    if let Some((nic, _)) = lane.nics {
        cx.shared.nics[nic].bytes.add_shared(bytes);
        cx.shared.nics[nic].batches.add_shared(stripes as u64);
    }
}
