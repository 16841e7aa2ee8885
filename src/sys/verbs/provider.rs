//! What the verbs transport needs from a NIC. libibverbs and the fake NIC both provide it.
//!
//! The hot calls take whole chains and batches, so dispatch costs one call per doorbell or poll.
//! Whatever a device makes keeps that device open.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::mlx5::{NOT_MLX5, SendRing};
use super::srd::SrdDevice;
pub(crate) use super::work::Refused;
use super::work::{Access, Completion, ReceiveRequest, Segment, SendRequest};
use super::{NicInfo, PortInfo};
use crate::error::Result;

/// An open device with one protection domain. Any cold thread may use it.
pub(crate) trait Device: Send + Sync {
    fn info(&self) -> Result<NicInfo>;

    fn port(&self, port: u8) -> io::Result<PortInfo>;

    /// Whether every packet of this InfiniBand port needs a global route header.
    fn needs_global_route(&self, port: u8) -> bool;

    /// The partition key at `index`, or `None` past the end of the table.
    fn partition_key(&self, port: u8, index: u16) -> Option<u16>;

    /// Whether this process is a forked child of the one that opened the device.
    fn is_inherited(&self) -> bool;

    /// How much memory the process may lock, if there is a limit.
    fn locked_limit_bytes(&self) -> Option<u64>;

    /// A random first packet sequence number.
    fn first_packet(&self) -> Result<u32>;

    /// # Safety
    ///
    /// The memory stays valid, and may be accessed as `access` allows, while the key lives.
    unsafe fn register(
        self: Arc<Self>,
        source: Source<'_>,
        access: Access,
    ) -> io::Result<Box<dyn MemoryKey>>;

    /// A key for these ranges of local keys, laid end to end from `address`.
    ///
    /// # Safety
    ///
    /// Those keys outlive it, and their memory may be accessed as `access` allows.
    unsafe fn indirect_key(
        self: Arc<Self>,
        _address: u64,
        _entries: &[Segment],
        _access: Access,
    ) -> io::Result<Box<dyn MemoryKey>> {
        Err(io::Error::other(NOT_MLX5))
    }

    fn queues(self: Arc<Self>, shape: &Shape) -> io::Result<Box<dyn Queues>>;

    /// Why it has no [`direct_queues`](Self::direct_queues), if so.
    fn check_direct(&self) -> io::Result<()> {
        Err(io::Error::other(NOT_MLX5))
    }

    /// Queues whose WQEs, doorbells and CQEs are our own work.
    fn direct_queues(self: Arc<Self>, _: &Shape) -> io::Result<Box<dyn Queues>> {
        Err(io::Error::other(NOT_MLX5))
    }

    /// An EFA has this in place of [`queues`](Self::queues).
    fn srd(self: Arc<Self>) -> io::Result<Box<dyn SrdDevice>>;

    /// Non-blocking, and readable while there are events.
    fn event_fd(&self) -> BorrowedFd<'_>;

    /// The oldest event that concerns us, already acknowledged.
    fn next_event(&self) -> Option<Event>;
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source<'a> {
    Host {
        address: u64,
        len: u64,
    },
    /// GPU memory by its address, which needs nvidia-peermem.
    PeerMemory {
        address: u64,
        len: u64,
    },
    /// A range of a dma-buf, which the NIC then addresses from `iova`. `iova` and `offset` lie
    /// equally far into a page. The descriptor may be closed afterwards.
    DmaBuf {
        fd: BorrowedFd<'a>,
        offset: u64,
        len: u64,
        iova: u64,
    },
}

impl Source<'_> {
    /// The NIC's address of the first byte, and the length.
    pub fn extent(&self) -> (u64, u64) {
        match *self {
            Self::Host { address, len } | Self::PeerMemory { address, len } => (address, len),
            Self::DmaBuf { iova, len, .. } => (iova, len),
        }
    }
}

/// A registration, undone on drop.
pub(crate) trait MemoryKey: Send + Sync {
    fn local(&self) -> u32;
    fn remote(&self) -> u32;
}

/// An asynchronous event of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    PortUp(u8),
    PortDown(u8),
    /// The port's LID, GID table or partition table changed.
    AddressChanged(u8),
    DeviceFatal,
    /// A queue pair of the [`Queues`] with this cookie failed, and is being flushed.
    PairFatal(usize),
    /// The completion queue of the [`Queues`] with this cookie will report nothing more.
    CompletionsFatal(usize),
}

/// What [`Queues`] are made with.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    /// Names them in an [`Event`].
    pub cookie: usize,
    pub port: u8,
    pub partition_index: u16,
    pub pairs: Vec<PairShape>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PairShape {
    pub send_depth: u32,
    pub receive_depth: u32,
    /// A wish: the device may give less.
    pub inline_bytes: u32,
    /// What the peer may do through this pair.
    pub access: Access,
}

impl Shape {
    /// Room for every request, since unsignalled ones complete too when they fail.
    pub fn completion_depth(&self) -> u32 {
        self.pairs.iter().map(|pair| pair.send_depth + pair.receive_depth).sum()
    }
}

/// Where a queue pair sends, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub port: u8,
    pub peer_number: u32,
    pub peer_lid: u16,
    pub global: Option<GlobalRoute>,
    pub service_level: u8,
    pub mtu_bytes: u32,
    pub first_packet: u32,
    pub peer_first_packet: u32,
    pub reads_out: u8,
    pub reads_in: u8,
    pub ack_timeout: u8,
    pub retry_count: u8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GlobalRoute {
    pub gid_index: u8,
    pub peer_gid: Ipv6Addr,
    pub traffic_class: u8,
}

/// Reliable connected queue pairs, numbered from 0, with one completion queue and its channel.
///
/// One thread at a time owns them. They start ready to take receives, and after the drop no
/// device touches memory through them.
pub(crate) trait Queues: Send {
    /// The pair's number on the network.
    fn number(&self, pair: usize) -> u32;

    fn inline_bytes(&self, pair: usize) -> u32;

    fn connect(&mut self, pair: usize, path: &Path) -> io::Result<()>;

    fn stopper(&self) -> Arc<dyn Stopper>;

    /// Posts a chain and rings one doorbell. The chain itself is free on return.
    ///
    /// # Safety
    ///
    /// The chain is well formed, and the memory that it names stays valid until it has completed.
    unsafe fn post_send(&mut self, pair: usize, chain: *mut SendRequest) -> Result<(), Refused>;

    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    unsafe fn post_receive(
        &mut self,
        pair: usize,
        chain: *mut ReceiveRequest,
    ) -> Result<(), Refused>;

    /// The pair's send queue, if its WQEs are ours to write. That saves making a request of each.
    fn send_ring(&mut self, _pair: usize) -> Option<&mut SendRing> {
        None
    }

    /// Takes completions and says how many; `None` if the completion queue is broken.
    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize>;

    /// Makes the next completion, not those already there, ring the wake descriptor.
    fn arm(&mut self) -> Result<(), Refused>;

    /// Clears the wake descriptor.
    fn clear(&mut self);

    fn wake_fd(&self) -> BorrowedFd<'_>;
}

/// Stops the pairs of one [`Queues`] while another thread owns them. Each call is a command to the
/// NIC's firmware, and may block for seconds. After the queues are dropped it does nothing.
pub(crate) trait Stopper: Send + Sync {
    /// Moves a pair to the error state, where all of its requests are flushed.
    fn stop(&self, pair: usize) -> io::Result<()>;

    /// Ends all work of a pair at once, with no completions.
    fn reset(&self, pair: usize) -> io::Result<()>;
}
