//! A fake EFA's address handles and queue pairs. The fabric's mutex owns their state.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::device::{FakeDevice, refuse};
use super::srd_state::{Flight, Qp, Work};
use super::state::{Bell, State};
use super::{Violation, cost};
use crate::sys::verbs::provider::Refused;
use crate::sys::verbs::srd::{
    AddressHandle, Destination, SrdDevice, SrdLimits, SrdQueues, SrdRead, SrdSend, SrdShape,
};
use crate::sys::verbs::work::{Completion, ReceiveRequest};

pub(super) struct FakeSrd(pub Arc<FakeDevice>);

impl SrdDevice for FakeSrd {
    fn limits(&self) -> SrdLimits {
        let spec = &self.0.fabric.state().nics[self.0.nic].spec;
        let depth = spec.limits.max_queue_depth;
        SrdLimits {
            send_depth: depth,
            receive_depth: depth,
            max_read_bytes: spec.max_message_bytes,
        }
    }

    fn address_handle(&self, _: u8, gid: Ipv6Addr) -> io::Result<Box<dyn AddressHandle>> {
        let mut state = self.0.fabric.state();
        state.take_command(self.0.domain)?;
        let Some(nic) = (0..state.nics.len()).find(|&nic| State::addresses(nic)[0] == gid) else {
            return refuse(libc::EINVAL);
        };
        let raw = state.srd.next_id();
        state.srd.handles.insert(raw, (self.0.domain, nic));
        Ok(Box::new(FakeHandle { raw, device: self.0.clone() }))
    }

    fn queues(&self, shape: &SrdShape) -> io::Result<Box<dyn SrdQueues>> {
        let (mut state, FakeDevice { nic, domain, .. }) = (self.0.fabric.state(), &*self.0);
        state.take_command(*domain)?;
        let is_free = |number: &u32| !state.srd.numbered.contains_key(&(*nic, *number));
        let Some(number) = (0..state.nics[*nic].spec.limits.max_queue_pairs).find(is_free) else {
            return refuse(libc::ENOMEM);
        };
        let (id, bell) = (state.srd.next_id(), Arc::<Bell>::default());
        state.srd.numbered.insert((*nic, number), id);
        let qp = Qp {
            nic: *nic,
            domain: *domain,
            shape: *shape,
            used_sends: 0,
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            is_broken: false,
            is_armed: false,
            bell: bell.clone(),
        };
        state.srd.qps.insert(id, qp);
        Ok(Box::new(FakeQueues { id, number, bell, device: self.0.clone() }))
    }
}

struct FakeHandle {
    raw: usize,
    device: Arc<FakeDevice>,
}

impl AddressHandle for FakeHandle {
    fn raw(&self) -> usize {
        self.raw
    }
}

impl Drop for FakeHandle {
    fn drop(&mut self) {
        let mut state = self.device.fabric.state();
        state.srd.handles.remove(&self.raw);
        let is_using = |flight: &Flight| flight.to.handle == self.raw && !flight.has_timed_out;
        if state.srd.flights.values().any(is_using) {
            state.violations.push(Violation::MalformedRequest);
        }
    }
}

struct FakeQueues {
    id: usize,
    number: u32,
    bell: Arc<Bell>,
    device: Arc<FakeDevice>,
}

fn qp(qps: &mut BTreeMap<usize, Qp>, id: usize) -> &mut Qp {
    qps.get_mut(&id).expect("it has not been destroyed")
}

impl FakeQueues {
    fn post(
        &mut self,
        to: Destination,
        works: impl ExactSizeIterator<Item = Work>,
    ) -> Result<(), Refused> {
        let (mut state, count) = (self.device.fabric.state(), works.len() as u32);
        let left = &mut state.nics[self.device.nic].posts_left;
        if left.take_if(|left| *left < count).is_some() {
            return Err(Refused { errno: libc::EIO });
        }
        left.iter_mut().for_each(|left| *left -= count);
        let qp = qp(&mut state.srd.qps, self.id);
        qp.used_sends += count;
        if qp.used_sends > qp.shape.send_depth {
            state.violations.push(Violation::QueueOverflow);
        }
        if state.lines.is_some() {
            cost::posted(count as usize);
        }
        works.for_each(|work| state.launch_srd(self.id, to, work));
        Ok(())
    }
}

impl SrdQueues for FakeQueues {
    fn number(&self) -> u32 {
        self.number
    }

    unsafe fn send(&mut self, to: Destination, sends: &[SrdSend]) -> Result<(), Refused> {
        self.post(to, sends.iter().copied().map(Work::Send))
    }

    unsafe fn read(&mut self, from: Destination, reads: &[SrdRead]) -> Result<(), Refused> {
        self.post(from, reads.iter().copied().map(Work::Read))
    }

    unsafe fn post_receive(&mut self, mut chain: *mut ReceiveRequest) -> Result<(), Refused> {
        let mut state = self.device.fabric.state();
        let qp = qp(&mut state.srd.qps, self.id);
        // SAFETY: The caller vouches for the chain.
        while let Some(request) = unsafe { chain.as_ref() } {
            // SAFETY: As above.
            qp.receives.push_back((request.id, unsafe { *request.segments }));
            chain = request.next;
        }
        if qp.receives.len() > qp.shape.receive_depth as usize {
            state.violations.push(Violation::QueueOverflow);
        }
        Ok(())
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let mut state = self.device.fabric.state();
        let qp = Some(qp(&mut state.srd.qps, self.id)).filter(|qp| !qp.is_broken)?;
        let count = completions.len().min(qp.completions.len());
        for (slot, (completion, is_send)) in
            completions.iter_mut().zip(qp.completions.drain(..count))
        {
            *slot = completion;
            qp.used_sends -= u32::from(is_send);
        }
        if state.lines.is_some() {
            cost::polled(count);
        }
        Some(count)
    }

    fn arm(&mut self) -> Result<(), Refused> {
        qp(&mut self.device.fabric.state().srd.qps, self.id).is_armed = true;
        Ok(())
    }

    fn clear(&mut self) {
        let _locked = self.device.fabric.state();
        self.bell.set(false);
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.fd(&self.device.fabric.state()))
    }

    fn destroy(self: Box<Self>) -> io::Result<()> {
        let outcome = self.device.fabric.state().take_command(self.device.domain);
        drop(self);
        outcome
    }
}

impl Drop for FakeQueues {
    fn drop(&mut self) {
        let srd = &mut self.device.fabric.state().srd;
        srd.qps.remove(&self.id);
        srd.numbered.remove(&(self.device.nic, self.number));
        srd.flights.retain(|_, flight| flight.qp != self.id);
    }
}
