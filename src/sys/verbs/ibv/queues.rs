//! A link's queue pairs, completion queue and channel. The link's thread owns them.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, mem, ptr};

use rustix::io::ioctl_fionbio;

use super::context::{check, created};
use super::domain::Domain;
use super::ffi::{self, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use crate::sys::verbs::provider::{PairShape, Path, Queues, Refused, Shape, Stopper};
use crate::sys::verbs::work::{Completion, ReceiveRequest, SendRequest};

/// Credits keep a receive ready for every send. Should a NIC still find none, it asks again after
/// 0.64 ms, this many times; 7 would mean for ever.
const NOT_READY_RETRIES: u8 = 6;
const NOT_READY_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 255;

/// A pointer is null only while `new` is still at work.
pub(super) struct RealQueues {
    pairs: Box<[*mut ffi::ibv_qp]>,
    inline_bytes: Box<[u32]>,
    completions: *mut ffi::ibv_cq,
    channel: *mut ffi::ibv_comp_channel,
    /// Acknowledging takes a mutex, so wake-ups are counted and acknowledged in the drop.
    wake_ups: u32,
    commands: Arc<Commands>,
}

// SAFETY: None of these objects is tied to a thread.
unsafe impl Send for RealQueues {}

impl RealQueues {
    pub fn new(domain: Arc<Domain>, shape: &Shape) -> io::Result<Self> {
        // SAFETY: They keep the domain.
        unsafe { Self::in_parent(domain.raw(), domain, shape) }
    }

    /// # Safety
    ///
    /// `pd` is the domain or a parent domain of it, and outlives these.
    pub unsafe fn in_parent(
        pd: *mut ffi::ibv_pd,
        domain: Arc<Domain>,
        shape: &Shape,
    ) -> io::Result<Self> {
        let context = domain.context.raw();
        let mut this = Self {
            pairs: vec![ptr::null_mut(); shape.pairs.len()].into(),
            inline_bytes: vec![0; shape.pairs.len()].into(),
            completions: ptr::null_mut(),
            channel: ptr::null_mut(),
            wake_ups: 0,
            commands: Arc::new(Commands { pairs: Mutex::default(), domain }),
        };
        // SAFETY: The context is open.
        this.channel = created(unsafe { ffi::ibv_create_comp_channel(context) })?.as_ptr();
        ioctl_fionbio(this.wake_fd(), true)?;
        // SAFETY: The context and the channel are open, and the cookie is never dereferenced.
        this.completions = created(unsafe {
            let vector = shape.cookie % (*context).num_comp_vectors.max(1) as usize;
            let depth = shape.completion_depth() as c_int;
            ffi::ibv_create_cq(context, depth, shape.cookie as _, this.channel, vector as c_int)
        })?
        .as_ptr();
        for (pair, wanted) in shape.pairs.iter().enumerate() {
            this.create_pair((pd, pair), shape.cookie, wanted)?;
            let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            this.commands.pairs().push(this.pairs[pair]);
            this.commands.modify(pair, State::IBV_QPS_INIT, mask, |to| {
                to.pkey_index = shape.partition_index;
                to.port_num = shape.port;
                to.qp_access_flags = wanted.access.bits();
            })?;
        }
        Ok(this)
    }

    pub fn raw_pair(&self, pair: usize) -> *mut ffi::ibv_qp {
        self.pairs[pair]
    }

    pub fn raw_completions(&self) -> *mut ffi::ibv_cq {
        self.completions
    }

    pub fn wake_ups(&self) -> u32 {
        self.wake_ups
    }

    /// No query gives a device's inline limit, so this asks for less until it is granted.
    fn create_pair(
        &mut self,
        (pd, pair): (*mut ffi::ibv_pd, usize),
        cookie: usize,
        wanted: &PairShape,
    ) -> io::Result<()> {
        let mut inline_bytes = wanted.inline_bytes;
        loop {
            let mut attributes = ffi::ibv_qp_init_attr {
                qp_context: cookie as _,
                send_cq: self.completions,
                recv_cq: self.completions,
                srq: ptr::null_mut(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: wanted.send_depth,
                    max_recv_wr: wanted.receive_depth,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes,
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                // With 1, mlx5 would also deliver tiny reads by CPU copy, even into GPU memory.
                sq_sig_all: 0,
            };
            // SAFETY: The domain and the completion queue are alive.
            let made = unsafe { ffi::ibv_create_qp(pd, &mut attributes) };
            match created(made) {
                Ok(made) => {
                    self.pairs[pair] = made.as_ptr();
                    self.inline_bytes[pair] = attributes.cap.max_inline_data.min(inline_bytes);
                    return Ok(());
                }
                Err(_) if inline_bytes > 0 => inline_bytes = inline_bytes.saturating_sub(32),
                Err(cause) => return Err(cause),
            }
        }
    }
}

/// Changes the state of the pairs, on any thread.
struct Commands {
    /// Those that have been made, and none from before they are destroyed.
    pairs: Mutex<Vec<*mut ffi::ibv_qp>>,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs allows a pair to be modified on any thread, even while another posts to it.
unsafe impl Send for Commands {}
// SAFETY: As above.
unsafe impl Sync for Commands {}

impl Commands {
    fn pairs(&self) -> MutexGuard<'_, Vec<*mut ffi::ibv_qp>> {
        self.pairs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn modify(
        &self,
        pair: usize,
        state: State::Type,
        mask: Mask,
        fill: impl FnOnce(&mut ffi::ibv_qp_attr),
    ) -> io::Result<()> {
        if self.domain.context.is_inherited() {
            return Err(io::Error::from_raw_os_error(libc::EPERM));
        }
        // SAFETY: The struct is plain integers.
        let mut attributes: ffi::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        fill(&mut attributes);
        let (pairs, mask) = (self.pairs(), (mask | Mask::IBV_QP_STATE).0 as c_int);
        let Some(&pair) = pairs.get(pair) else { return Ok(()) };
        // SAFETY: The pair is alive while it is listed, and the lock keeps it so.
        check(unsafe { ffi::ibv_modify_qp(pair, &mut attributes, mask) })
    }
}

impl Stopper for Commands {
    fn stop(&self, pair: usize) -> io::Result<()> {
        self.modify(pair, State::IBV_QPS_ERR, Mask(0), |_| ())
    }

    fn reset(&self, pair: usize) -> io::Result<()> {
        self.modify(pair, State::IBV_QPS_RESET, Mask(0), |_| ())
    }
}

#[inline]
pub(super) fn accepted(code: c_int) -> Result<(), Refused> {
    check(code).map_err(|cause| Refused { errno: cause.raw_os_error().unwrap_or(libc::EIO) })
}

impl Queues for RealQueues {
    fn number(&self, pair: usize) -> u32 {
        // SAFETY: The pair is alive.
        unsafe { (*self.pairs[pair]).qp_num }
    }

    fn inline_bytes(&self, pair: usize) -> u32 {
        self.inline_bytes[pair]
    }

    fn connect(&mut self, pair: usize, path: &Path) -> io::Result<()> {
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.commands.modify(pair, State::IBV_QPS_RTR, mask, |to| {
            to.ah_attr.port_num = path.port;
            to.ah_attr.dlid = path.peer_lid;
            to.ah_attr.sl = path.service_level;
            if let Some(route) = path.global {
                to.ah_attr.is_global = 1;
                to.ah_attr.grh.dgid = ffi::ibv_gid { raw: route.peer_gid.octets() };
                to.ah_attr.grh.sgid_index = route.gid_index;
                to.ah_attr.grh.hop_limit = HOP_LIMIT;
                to.ah_attr.grh.traffic_class = route.traffic_class;
            }
            // `ibv_mtu` counts from 1 for 256 bytes.
            to.path_mtu = path.mtu_bytes.ilog2() - 7;
            to.dest_qp_num = path.peer_number;
            to.rq_psn = path.peer_first_packet;
            to.max_dest_rd_atomic = path.reads_in;
            to.min_rnr_timer = NOT_READY_TIMER;
        })?;
        let mask = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_TIMEOUT;
        self.commands.modify(pair, State::IBV_QPS_RTS, mask, |to| {
            to.sq_psn = path.first_packet;
            to.max_rd_atomic = path.reads_out;
            to.retry_cnt = path.retry_count;
            to.rnr_retry = NOT_READY_RETRIES;
            to.timeout = path.ack_timeout;
        })
    }

    fn stopper(&self) -> Arc<dyn Stopper> {
        self.commands.clone()
    }

    unsafe fn post_send(&mut self, pair: usize, chain: *mut SendRequest) -> Result<(), Refused> {
        // SAFETY: The pair is alive, the layouts agree, and the caller vouches for the chain.
        accepted(unsafe {
            ffi::ibv_post_send(self.pairs[pair], chain.cast(), &mut ptr::null_mut())
        })
    }

    unsafe fn post_receive(
        &mut self,
        pair: usize,
        chain: *mut ReceiveRequest,
    ) -> Result<(), Refused> {
        // SAFETY: The pair is alive, the layouts agree, and the caller vouches for the chain.
        accepted(unsafe {
            ffi::ibv_post_recv(self.pairs[pair], chain.cast(), &mut ptr::null_mut())
        })
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let (room, first) = (completions.len() as c_int, completions.as_mut_ptr().cast());
        // SAFETY: The queue is alive, the layouts agree, and there is room for that many.
        usize::try_from(unsafe { ffi::ibv_poll_cq(self.completions, room, first) }).ok()
    }

    fn arm(&mut self) -> Result<(), Refused> {
        // mlx5 numbers each request by the events that have been read, and one that repeats the
        // number of the last event arms nothing. An event that comes after this still wakes us.
        self.clear();
        // SAFETY: The queue is alive.
        accepted(unsafe { ffi::ibv_req_notify_cq(self.completions, 0) })
    }

    fn clear(&mut self) {
        let (mut queue, mut cookie) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is open and does not block.
        while unsafe { ffi::ibv_get_cq_event(self.channel, &mut queue, &mut cookie) } == 0 {
            self.wake_ups = self.wake_ups.wrapping_add(1);
        }
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for RealQueues {
    fn drop(&mut self) {
        let context = &self.commands.domain.context;
        // A forked child may have inherited the lock in the hands of a thread that it lacks.
        if !context.is_inherited() {
            self.commands.pairs().clear();
        }
        for &pair in self.pairs.iter().filter(|pair| !pair.is_null()) {
            // SAFETY: The pair is ours. Its events are acknowledged as they are read.
            context.destroy("a queue pair", || unsafe { ffi::ibv_destroy_qp(pair) });
        }
        if !self.completions.is_null() {
            // SAFETY: The queue is ours, and its pairs are gone.
            context.destroy("a completion queue", || unsafe {
                ffi::ibv_ack_cq_events(self.completions, self.wake_ups);
                ffi::ibv_destroy_cq(self.completions)
            });
        }
        if !self.channel.is_null() {
            // SAFETY: The channel is ours, and its queue is gone.
            context.destroy("a channel", || unsafe { ffi::ibv_destroy_comp_channel(self.channel) });
        }
    }
}
