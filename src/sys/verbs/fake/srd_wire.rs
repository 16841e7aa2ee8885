//! What the requests of a fake EFA do as time passes. The fabric's mutex owns it.
//!
//! - Each is served and answered at a time of its own, so none keeps its place.
//! - A read may fetch and store its bytes again before it completes, and a send may arrive twice.
//! - One that has timed out may still land, for as long as its QP lasts.
//!
//! On a timed fabric they only take their time.

use super::Violation;
use super::lines::Lines;
use super::srd_state::{Flight, Work};
use super::state::State;
use crate::sys::os::clock;
use crate::sys::verbs::provider::Event;
use crate::sys::verbs::srd::{Destination, SrdRead, SrdSend, status};
use crate::sys::verbs::work::{Access, Completion, Segment};

/// `IBV_WC_GENERAL_ERR`, which older releases of libefa give for many failures.
const GENERAL_ERROR: u32 = 21;

const TIME_OUT_NS: std::ops::Range<u64> = 300_000..4_000_000;

impl State {
    pub fn launch_srd(&mut self, qp: usize, to: Destination, work: Work) {
        let (from, domain) = (self.srd.qps[&qp].nic, self.srd.qps[&qp].domain);
        let Some(&(_, nic)) = self.srd.handles.get(&to.handle).filter(|it| it.0 == domain) else {
            return self.violations.push(Violation::MalformedRequest);
        };
        let spec = &self.nics[from].spec;
        let is_too_long = match work {
            Work::Send(SrdSend { segments: [a, b], .. }) => a.len + b.len > spec.mtu_bytes,
            Work::Read(read) => read.local.len > spec.max_message_bytes,
        };
        self.violations.extend(is_too_long.then_some(Violation::TooLong));
        let (id, sent) = (self.srd.next_id(), self.gather(domain, work));
        if self.lines.is_some() {
            let bytes = sent.len() as u32;
            self.srd_lines().send(clock::precise_ns(), [from, nic], 0, bytes, id);
        }
        let flight = Flight {
            qp,
            to,
            nics: [from, nic],
            work,
            due_ns: self.later(),
            times_out_ns: self.now_ns + self.random.u64(TIME_OUT_NS),
            has_timed_out: false,
            sent,
            answer: None,
        };
        self.srd.flights.insert(id, flight);
    }

    fn srd_lines(&mut self) -> &mut Lines<usize> {
        self.srd.lines.get_or_insert_with(|| {
            let mut lines = Lines::new();
            self.nics.iter().for_each(|nic| lines.add_port(nic.spec.timing));
            lines
        })
    }

    fn own(&mut self, domain: usize, segment: Segment, access: Access) -> Option<u64> {
        let address = self.resolve_in(domain, segment, access);
        self.violations.extend(address.is_none().then_some(Violation::BadLocalKey));
        address
    }

    fn gather(&mut self, domain: usize, work: Work) -> Vec<u8> {
        let (Work::Send(send), mut bytes) = (work, Vec::new()) else { return Vec::new() };
        for segment in send.segments.into_iter().filter(|segment| segment.len > 0) {
            if let Some(address) = self.own(domain, segment, Access::empty()) {
                bytes.extend(self.fetch(address, segment.len));
            }
        }
        bytes
    }

    /// Says whether any request is left.
    pub fn advance_srd(&mut self) -> bool {
        let now_ns = self.now_ns;
        while let Some((at_ns, id)) = self.srd.lines.as_mut().and_then(|it| it.next(now_ns)) {
            self.arrive_in_time(id, at_ns);
        }
        if self.lines.is_none() && !self.srd.flights.is_empty() {
            let due = self.srd.flights.iter().filter(|(_, flight)| flight.due_ns <= now_ns);
            let mut due = Vec::from_iter(due.map(|(&id, _)| id));
            self.random.shuffle(&mut due);
            for id in due {
                let flight = self.srd.flights.remove(&id).and_then(|flight| self.fly(id, flight));
                self.srd.flights.extend(flight.map(|flight| (id, flight)));
            }
        }
        !self.srd.flights.is_empty()
    }

    fn arrive_in_time(&mut self, id: usize, at_ns: u64) -> Option<()> {
        let mut flight = self.srd.flights.remove(&id)?;
        if flight.answer.is_some() {
            let outcome = self.land(&mut flight);
            self.complete(&flight, outcome);
            return None;
        }
        flight.answer = Some(self.serve_srd(&flight));
        let [ours, theirs] = flight.nics;
        match flight.work {
            Work::Read(read) => self.srd_lines().send(at_ns, [theirs, ours], 1, read.local.len, id),
            Work::Send(_) => self.srd_lines().acknowledge(at_ns, theirs, id),
        }
        self.srd.flights.insert(id, flight).map(drop)
    }

    /// Takes a request one step on, and gives it back unless that was its last.
    fn fly(&mut self, id: usize, mut flight: Flight) -> Option<Flight> {
        let [ours, theirs] = flight.nics.map(|nic| &self.nics[nic]);
        let (bytes, longest_bytes) = match flight.work {
            Work::Read(read) if flight.answer.is_some() => {
                (read.local.len.min(theirs.spec.mtu_bytes), theirs.longest_packet_bytes)
            }
            _ => (flight.sent.len() as u32, ours.longest_packet_bytes),
        };
        if self.domains[self.srd.qps[&flight.qp].domain].is_dead {
            return None;
        }
        if ours.is_lossy
            || theirs.is_lossy
            || theirs.is_dead
            || ours.spec.network != theirs.spec.network
            || bytes > longest_bytes
        {
            if self.now_ns >= flight.times_out_ns {
                if std::mem::replace(&mut flight.has_timed_out, true) {
                    return None;
                }
                self.complete(&flight, Err(status::UNRESPONSIVE));
                flight.times_out_ns += 10 * TIME_OUT_NS.end;
            }
            return Some(flight);
        }
        // Now and then a packet is lost, and is sent again much later.
        flight.due_ns = self.later() + if self.random.u8(..) == 0 { 100_000 } else { 0 };
        if flight.answer.is_none() {
            // Its key may have gone since.
            if flight.has_timed_out && matches!(flight.work, Work::Read(_)) {
                return None;
            }
            flight.answer = Some(self.serve_srd(&flight));
            return Some(flight);
        }
        let outcome = self.land(&mut flight);
        if flight.has_timed_out {
            self.srd.count("landing after a time-out");
            return None;
        }
        if outcome.is_ok() && self.random.u8(..16) == 0 {
            self.srd.count("repeated delivery");
            return Some(flight);
        }
        if self.srd.flights.range(..id).any(|(_, earlier)| earlier.qp == flight.qp) {
            self.srd.count("completion out of order");
        }
        self.complete(&flight, outcome);
        None
    }

    fn serve_srd(&mut self, flight: &Flight) -> Result<Vec<u8>, u32> {
        let (Destination { number, qkey, .. }, [ours, theirs]) = (flight.to, flight.nics);
        let id = self.srd.numbered.get(&(theirs, number)).copied();
        let is_named = |id: &usize| {
            let qp = &self.srd.qps[id];
            qp.shape.qkey == qkey && !self.domains[qp.domain].is_dead
        };
        let Some(id) = id.filter(is_named) else {
            self.srd.count("no such QP");
            return Err(status::REMOTE_BAD_QP);
        };
        let domain = self.srd.qps[&id].domain;
        let Work::Read(SrdRead { local, remote_address, remote_key, .. }) = flight.work else {
            return self.deliver_srd(id, &flight.sent).map(|()| Vec::new());
        };
        if !self.srd.handles.values().any(|&handle| handle == (domain, ours)) {
            return Err(status::UNKNOWN_PEER);
        }
        let range = Segment { address: remote_address, len: local.len, key: remote_key ^ 1 };
        if !self.regions.contains_key(&range.key) {
            self.violations.push(Violation::DeadRemoteKey);
        }
        let address = self.resolve_in(domain, range, Access::REMOTE_READ);
        Ok(self.fetch(address.ok_or(status::REMOTE_BAD_ADDRESS)?, range.len))
    }

    fn deliver_srd(&mut self, id: usize, bytes: &[u8]) -> Result<(), u32> {
        let qp = self.srd.qps.get_mut(&id).expect("it has a number");
        let (domain, len) = (qp.domain, bytes.len() as u32);
        let Some((request, room)) = qp.receives.pop_front() else {
            self.srd.count("receiver not ready");
            return Err(status::REMOTE_NOT_READY);
        };
        if len > room.len {
            self.violations.push(Violation::TooLong);
        } else if let Some(address) = self.own(domain, room, Access::LOCAL_WRITE) {
            self.store(address, bytes);
        }
        self.report_srd(id, Completion { id: request, len, ..Completion::default() }, false);
        Ok(())
    }

    /// Takes the peer's answer.
    fn land(&mut self, flight: &mut Flight) -> Result<(), u32> {
        let bytes = flight.answer.take().expect("it has been served")?;
        let domain = self.srd.qps[&flight.qp].domain;
        match flight.work {
            Work::Read(read) => {
                let address = self.own(domain, read.local, Access::LOCAL_WRITE);
                address.into_iter().for_each(|address| self.store(address, &bytes));
            }
            Work::Send(_) if flight.has_timed_out => {}
            Work::Send(_) => {
                let has_changed = self.gather(domain, flight.work) != flight.sent;
                self.violations.extend(has_changed.then_some(Violation::SourceChanged));
            }
        }
        Ok(())
    }

    fn complete(&mut self, flight: &Flight, outcome: Result<(), u32>) {
        let (Work::Send(SrdSend { id, .. }) | Work::Read(SrdRead { id, .. })) = flight.work;
        let (status, vendor_error) = outcome.map_or_else(|it| (GENERAL_ERROR, it), |()| (0, 0));
        let completion = Completion { id, status, vendor_error, ..Completion::default() };
        self.report_srd(flight.qp, completion, true);
    }

    fn report_srd(&mut self, qp: usize, completion: Completion, is_send: bool) {
        let qp = self.srd.qps.get_mut(&qp).expect("its requests go with it");
        qp.completions.push_back((completion, is_send));
        if !qp.is_broken && std::mem::take(&mut qp.is_armed) {
            qp.bell.set(true);
        }
    }

    /// Kills the completion queue of one of a NIC's SRD pairs, with its event.
    pub fn break_srd(&mut self, name: &str) {
        let nic = self.nic_named(name);
        let on_nic = Vec::from_iter(self.srd.qps.values_mut().filter(|qp| qp.nic == nic));
        if let Some(qp) = self.random.choice(on_nic) {
            qp.is_broken = true;
            let (domain, event) = (qp.domain, Event::CompletionsFatal(qp.shape.cookie));
            self.raise(domain, event);
        }
    }
}
