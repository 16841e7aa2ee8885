//! SRD queue pairs and address handles, through libefa.

use std::ffi::{c_int, c_void};
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{io, mem, ptr};

use rustix::io::ioctl_fionbio;

use super::context::{check, created};
use super::domain::Domain;
use super::efadv::{self, DeviceAttributes, Efa, Qp, QpAttributes, SrdAttributes};
use super::ffi::{self, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use super::queues::accepted;
use crate::sys::verbs::provider::Refused;
use crate::sys::verbs::srd::{
    AddressHandle, Destination, SrdDevice, SrdLimits, SrdQueues, SrdRead, SrdSend, SrdShape,
};
use crate::sys::verbs::work::{Completion, ReceiveRequest, SendFlags};

/// A send that finds no receive comes back after these. By default it would be tried for ever,
/// and keep its place in a queue that all peers share.
const NOT_READY_RETRIES: u8 = 3;

#[derive(Clone)]
pub(super) struct RealSrd {
    efa: &'static Efa,
    attributes: DeviceAttributes,
    domain: Arc<Domain>,
    spare: Arc<SpareChannel>,
}

/// The channel of the last pair that was destroyed, so that its successor needs no new descriptor.
struct SpareChannel(AtomicPtr<ffi::ibv_comp_channel>, Arc<Domain>);

impl SpareChannel {
    /// Either may be null.
    fn swap(&self, channel: *mut ffi::ibv_comp_channel) -> *mut ffi::ibv_comp_channel {
        // AcqRel: it hands the channel from one thread to another.
        self.0.swap(channel, Ordering::AcqRel)
    }

    fn destroy(&self, channel: *mut ffi::ibv_comp_channel) {
        if !channel.is_null() {
            // SAFETY: Both callers own the channel, and its queue is gone.
            self.1
                .context
                .destroy("a channel", || unsafe { ffi::ibv_destroy_comp_channel(channel) });
        }
    }
}

impl Drop for SpareChannel {
    fn drop(&mut self) {
        self.destroy(self.swap(ptr::null_mut()));
    }
}

impl RealSrd {
    pub fn new(domain: Arc<Domain>) -> io::Result<Self> {
        // SAFETY: The context is open.
        let (efa, attributes) = unsafe { Efa::of(domain.context.raw()) }?;
        let spare = Arc::new(SpareChannel(AtomicPtr::default(), domain.clone()));
        Ok(Self { efa, attributes, domain, spare })
    }
}

impl SrdDevice for RealSrd {
    fn limits(&self) -> SrdLimits {
        let DeviceAttributes { send_depth, receive_depth, .. } = self.attributes;
        SrdLimits { send_depth, receive_depth, max_read_bytes: self.attributes.max_read_bytes() }
    }

    fn address_handle(&self, port: u8, gid: Ipv6Addr) -> io::Result<Box<dyn AddressHandle>> {
        // SAFETY: The struct is plain integers.
        let mut to: ffi::ibv_ah_attr = unsafe { mem::zeroed() };
        (to.port_num, to.is_global, to.grh.dgid) = (port, 1, ffi::ibv_gid { raw: gid.octets() });
        // SAFETY: The domain is alive.
        let raw = created(unsafe { (self.efa.create_ah)(self.domain.raw(), &mut to) })?;
        Ok(Box::new(RealHandle { raw: raw.as_ptr() as usize, device: self.clone() }))
    }

    fn queues(&self, shape: &SrdShape) -> io::Result<Box<dyn SrdQueues>> {
        let (pair, extended, completions, channel) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut made = RealSrdQueues { pair, extended, completions, channel, device: self.clone() };
        made.create_completions(shape)?;
        made.create_pair(shape)?;
        Ok(Box::new(made))
    }
}

struct RealHandle {
    raw: usize,
    device: RealSrd,
}

impl AddressHandle for RealHandle {
    fn raw(&self) -> usize {
        self.raw
    }
}

impl Drop for RealHandle {
    fn drop(&mut self) {
        let RealSrd { efa, domain, .. } = &self.device;
        // SAFETY: The handle is ours.
        domain.context.destroy("an address handle", || unsafe { (efa.destroy_ah)(self.raw as _) });
    }
}

/// A pointer is null while its object does not exist. An older device has no channel.
struct RealSrdQueues {
    pair: *mut ffi::ibv_qp,
    extended: *mut Qp,
    completions: *mut ffi::ibv_cq,
    channel: *mut ffi::ibv_comp_channel,
    device: RealSrd,
}

// SAFETY: None of these objects is tied to a thread.
unsafe impl Send for RealSrdQueues {}

impl RealSrdQueues {
    fn create_completions(&mut self, shape: &SrdShape) -> io::Result<()> {
        let context = self.device.domain.context.raw();
        self.channel = self.device.spare.swap(ptr::null_mut());
        if self.channel.is_null() {
            // SAFETY: The context is open.
            self.channel = created(unsafe { ffi::ibv_create_comp_channel(context) })?.as_ptr();
        }
        self.wake_fd().map(|fd| ioctl_fionbio(fd, true)).transpose()?;
        let depth = (shape.send_depth + shape.receive_depth) as c_int;
        // SAFETY: The context and the channel are open, and the cookie is never dereferenced.
        let create = |channel| unsafe {
            created(ffi::ibv_create_cq(context, depth, shape.cookie as _, channel, 0))
        };
        self.completions = match create(self.channel) {
            Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let channel = mem::replace(&mut self.channel, ptr::null_mut());
                // SAFETY: The channel is ours, and no queue has it.
                unsafe { ffi::ibv_destroy_comp_channel(channel) };
                create(self.channel)
            }
            made => made,
        }?
        .as_ptr();
        Ok(())
    }

    fn create_pair(&mut self, shape: &SrdShape) -> io::Result<()> {
        let RealSrd { efa, attributes, domain, .. } = &self.device;
        // SAFETY: Both are pointers and integers.
        let (mut wanted, mut srd): (QpAttributes, SrdAttributes) = unsafe { mem::zeroed() };
        (wanted.cookie, wanted.kind, wanted.pd) = (shape.cookie, efadv::DRIVER_QP, domain.raw());
        (wanted.send_cq, wanted.receive_cq) = (self.completions, self.completions);
        wanted.cap = ffi::ibv_qp_cap {
            max_send_wr: shape.send_depth,
            max_recv_wr: shape.receive_depth,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        wanted.fields = efadv::HAS_PD_AND_OPERATIONS;
        wanted.operations = efadv::WITH_SEND | if shape.can_read { efadv::WITH_READ } else { 0 };
        let srd_bytes = size_of::<SrdAttributes>() as u32;
        // SAFETY: The domain and the completion queue are alive, and so is the pair once it is made.
        unsafe {
            let made = (efa.create_qp)(domain.context.raw(), &mut wanted, &mut srd, srd_bytes);
            self.pair = created(made)?.as_ptr();
            self.extended = created((efa.extend_qp)(self.pair))?.as_ptr();
        }
        // SAFETY: The struct is plain integers.
        let mut to: ffi::ibv_qp_attr = unsafe { mem::zeroed() };
        (to.port_num, to.qkey, to.rnr_retry) = (shape.port, shape.qkey, NOT_READY_RETRIES);
        let can_limit = attributes.caps & efadv::CAN_LIMIT_RNR_RETRIES != 0;
        let retries = if can_limit { Mask::IBV_QP_RNR_RETRY } else { Mask(0) };
        let keys = Mask::IBV_QP_PKEY_INDEX | Mask(efadv::QKEY_MASK);
        for (state, mask) in [
            (State::IBV_QPS_INIT, Mask::IBV_QP_PORT | keys),
            (State::IBV_QPS_RTR, Mask(0)),
            (State::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN | retries),
        ] {
            to.qp_state = state;
            let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
            // SAFETY: The pair is alive.
            check(unsafe { ffi::ibv_modify_qp(self.pair, &mut to, mask) })?;
        }
        Ok(())
    }

    /// Rings one doorbell for the requests that `build` makes.
    ///
    /// # Safety
    ///
    /// `build` gives its request an id, an operation and memory, all of which are valid.
    #[inline(always)]
    unsafe fn post<T>(
        &mut self,
        to: Destination,
        requests: &[T],
        build: impl Fn(*mut Qp, &T),
    ) -> Result<(), Refused> {
        let qp = self.extended;
        // SAFETY: The pair is alive, and only this thread uses it.
        unsafe {
            ((*qp).start)(qp);
            // libefa refuses any other.
            (*qp).flags = SendFlags::SIGNALLED.bits();
            for request in requests {
                build(qp, request);
                ((*qp).set_destination)(qp, to.handle as *mut c_void, to.number, to.qkey);
            }
            accepted(((*qp).complete)(qp))
        }
    }
}

impl SrdQueues for RealSrdQueues {
    fn number(&self) -> u32 {
        // SAFETY: The pair is alive.
        unsafe { (*self.pair).qp_num }
    }

    unsafe fn send(&mut self, to: Destination, sends: &[SrdSend]) -> Result<(), Refused> {
        // SAFETY: The caller vouches for the requests, and the layouts agree.
        unsafe {
            self.post(to, sends, |qp, SrdSend { id, segments }| {
                (*qp).id = *id;
                ((*qp).send)(qp);
                ((*qp).set_sges)(qp, 1 + usize::from(segments[1].len > 0), segments.as_ptr());
            })
        }
    }

    unsafe fn read(&mut self, from: Destination, reads: &[SrdRead]) -> Result<(), Refused> {
        // SAFETY: The pair is alive, and the caller vouches for the requests.
        unsafe {
            let begin = (*self.extended).read.ok_or(Refused { errno: libc::EOPNOTSUPP })?;
            self.post(from, reads, |qp, read| {
                (*qp).id = read.id;
                begin(qp, read.remote_key, read.remote_address);
                ((*qp).set_sge)(qp, read.local.key, read.local.address, read.local.len);
            })
        }
    }

    unsafe fn post_receive(&mut self, chain: *mut ReceiveRequest) -> Result<(), Refused> {
        // SAFETY: The pair is alive, the layouts agree, and the caller vouches for the chain.
        accepted(unsafe { ffi::ibv_post_recv(self.pair, chain.cast(), &mut ptr::null_mut()) })
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let (room, first) = (completions.len() as c_int, completions.as_mut_ptr().cast());
        // SAFETY: The queue is alive, the layouts agree, and there is room for that many.
        usize::try_from(unsafe { ffi::ibv_poll_cq(self.completions, room, first) }).ok()
    }

    fn arm(&mut self) -> Result<(), Refused> {
        if self.channel.is_null() {
            return Ok(());
        }
        // SAFETY: The queue is alive.
        accepted(unsafe { ffi::ibv_req_notify_cq(self.completions, 0) })
    }

    fn clear(&mut self) {
        let (mut queue, mut cookie) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is open and does not block, and its events are of our queue.
        unsafe {
            while !self.channel.is_null()
                && ffi::ibv_get_cq_event(self.channel, &mut queue, &mut cookie) == 0
            {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: The descriptor is open as long as the channel is.
        unsafe { self.channel.as_ref().map(|channel| BorrowedFd::borrow_raw(channel.fd)) }
    }

    fn destroy(mut self: Box<Self>) -> io::Result<()> {
        if self.device.domain.context.is_inherited() {
            return Err(io::Error::from_raw_os_error(libc::EPERM));
        }
        // libefa takes a pair apart before it asks the device, so there is no second try.
        let pair = mem::replace(&mut self.pair, ptr::null_mut());
        // SAFETY: The pair is ours.
        check(unsafe { ffi::ibv_destroy_qp(pair) })?;
        self.clear();
        // SAFETY: The queue is ours, its pair is gone, and its events are acknowledged.
        if unsafe { ffi::ibv_destroy_cq(self.completions) } == 0 {
            (self.completions, self.channel) =
                (ptr::null_mut(), self.device.spare.swap(self.channel));
        }
        Ok(())
    }
}

impl Drop for RealSrdQueues {
    fn drop(&mut self) {
        let context = &self.device.domain.context;
        if !self.pair.is_null() {
            // SAFETY: The pair is ours. Its events are acknowledged as they are read.
            context.destroy("a queue pair", || unsafe { ffi::ibv_destroy_qp(self.pair) });
        }
        if !self.completions.is_null() {
            // SAFETY: The queue is ours, and its pair is gone.
            let destroy = || unsafe { ffi::ibv_destroy_cq(self.completions) };
            context.destroy("a completion queue", destroy);
        }
        self.device.spare.destroy(self.channel);
    }
}
