//! An open fake NIC: queries, registration and events. Any thread may use it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::FakeFabric;
use super::memory::Region;
use super::queues::FakeQueues;
use super::srd::FakeSrd;
use super::state::{Bell, Domain};
use crate::error::Result;
use crate::sys::verbs::info::choose_gid;
use crate::sys::verbs::provider::{Device, Event, MemoryKey, Queues, Shape, Source};
use crate::sys::verbs::srd::SrdDevice;
use crate::sys::verbs::work::Access;
use crate::sys::verbs::{LinkLayer, NicInfo, PortInfo, PortState};

const PAGE_BYTES: u64 = 4096;

pub(super) fn refuse<T>(errno: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(errno))
}

pub(super) struct FakeDevice {
    pub fabric: FakeFabric,
    pub nic: usize,
    pub domain: usize,
    bell: Arc<Bell>,
}

impl FakeDevice {
    pub fn new(fabric: FakeFabric, nic: usize) -> Self {
        let bell = Arc::<Bell>::default();
        let mut state = fabric.state();
        let domain = state.domains.len();
        let is_dead = state.nics[nic].is_dead;
        state.domains.push(Domain {
            nic,
            is_dead,
            is_open: true,
            events: VecDeque::new(),
            bell: bell.clone(),
        });
        drop(state);
        Self { fabric, nic, domain, bell }
    }
}

impl Device for FakeDevice {
    fn info(&self) -> Result<NicInfo> {
        let ports = self.port(1).into_iter().collect();
        let nic = &self.fabric.state().nics[self.nic];
        let (vendor_id, limits) = (nic.spec.vendor_id, nic.spec.limits);
        Ok(NicInfo { vendor_id, limits, ports, ..NicInfo::example(&nic.name) })
    }

    fn port(&self, port: u8) -> io::Result<PortInfo> {
        let state = self.fabric.state();
        let (nic, gids) = (&state.nics[self.nic], state.gids(self.nic));
        state.take_command(self.domain)?;
        if port != 1 {
            return refuse(libc::EINVAL);
        }
        Ok(PortInfo {
            state: if nic.is_up { PortState::Active } else { PortState::Down },
            link_layer: nic.spec.link_layer,
            rate_gbps: nic.spec.timing.line_gbps,
            mtu_bytes: nic.spec.mtu_bytes,
            max_message_bytes: match nic.spec.link_layer {
                LinkLayer::Efa => nic.spec.mtu_bytes,
                _ => nic.spec.max_message_bytes,
            },
            lid: state.lid(self.nic),
            chosen_gid: choose_gid(&gids),
            gids,
            ..PortInfo::example(port)
        })
    }

    fn needs_global_route(&self, _port: u8) -> bool {
        false
    }

    fn partition_key(&self, _port: u8, index: u16) -> Option<u16> {
        self.fabric.state().nics[self.nic].spec.partition_keys.get(usize::from(index)).copied()
    }

    fn is_inherited(&self) -> bool {
        false
    }

    fn locked_limit_bytes(&self) -> Option<u64> {
        self.fabric.state().nics[self.nic].spec.locked_limit_bytes
    }

    fn first_packet(&self) -> Result<u32> {
        Ok(self.fabric.state().random.u32(..1 << 24))
    }

    unsafe fn register(
        self: Arc<Self>,
        source: Source<'_>,
        access: Access,
    ) -> io::Result<Box<dyn MemoryKey>> {
        let mut state = self.fabric.state();
        let ((iova, len), nic) = (source.extent(), &state.nics[self.nic]);
        state.take_command(self.domain)?;
        if !(1..=nic.spec.limits.max_registration_bytes).contains(&len)
            || (access.contains(Access::RELAXED_ORDERING) && !nic.spec.has_relaxed_ordering)
            || (access.contains(Access::REMOTE_WRITE) && !access.contains(Access::LOCAL_WRITE))
        {
            return refuse(libc::EINVAL);
        }
        let (address, locked_bytes) = match source {
            Source::DmaBuf { .. } if !nic.spec.has_dma_buf => return refuse(libc::EOPNOTSUPP),
            Source::DmaBuf { fd, offset, .. } => match state.dma_bufs.get(&fd.as_raw_fd()) {
                Some(buffer)
                    if offset.saturating_add(len) <= buffer.end - buffer.start
                        && offset % PAGE_BYTES == iova % PAGE_BYTES =>
                {
                    (buffer.start + offset, 0)
                }
                _ => return refuse(libc::EINVAL),
            },
            _ if !state.is_gpu(iova, len) => {
                (iova, (iova % PAGE_BYTES + len).next_multiple_of(PAGE_BYTES))
            }
            _ if nic.spec.has_peer_memory => (iova, 0),
            _ => return refuse(libc::EFAULT),
        };
        if !state.nics[self.nic].lock(locked_bytes) {
            return refuse(libc::ENOMEM);
        }
        state.last_key += 2;
        let (key, domain) = (state.last_key, self.domain);
        state.regions.insert(key, Region { domain, iova, address, len, access, locked_bytes });
        drop(state);
        Ok(Box::new(FakeKey { key, device: self }))
    }

    fn queues(self: Arc<Self>, shape: &Shape) -> io::Result<Box<dyn Queues>> {
        Ok(Box::new(FakeQueues::new(self, shape)?))
    }

    fn srd(self: Arc<Self>) -> io::Result<Box<dyn SrdDevice>> {
        Ok(Box::new(FakeSrd(self)))
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.bell.fd(&self.fabric.state())
    }

    fn next_event(&self) -> Option<Event> {
        let events = &mut self.fabric.state().domains[self.domain].events;
        let event = events.pop_front();
        self.bell.set(!events.is_empty());
        event
    }
}

impl Drop for FakeDevice {
    fn drop(&mut self) {
        let domain = &mut self.fabric.state().domains[self.domain];
        (domain.is_open, domain.bell) = (false, Arc::default());
    }
}

struct FakeKey {
    key: u32,
    device: Arc<FakeDevice>,
}

impl MemoryKey for FakeKey {
    fn local(&self) -> u32 {
        self.key
    }

    fn remote(&self) -> u32 {
        self.key + 1
    }
}

impl Drop for FakeKey {
    fn drop(&mut self) {
        self.device.fabric.state().deregister(self.key);
    }
}
