//! What the SRD transport needs from an EFA. libefa and the fake NIC both provide it.
//!
//! Each request names where it goes, and ends by itself: in any order, and with no effect on the
//! others if the peer refuses it.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;

use super::work::{Completion, ReceiveRequest, Refused, Segment};

/// An open EFA. Any cold thread may use it.
pub(crate) trait SrdDevice: Send + Sync {
    fn limits(&self) -> SrdLimits;

    /// A device sends only to those that it has a handle for, and serves only their reads.
    fn address_handle(&self, port: u8, gid: Ipv6Addr) -> io::Result<Box<dyn AddressHandle>>;

    fn queues(&self, shape: &SrdShape) -> io::Result<Box<dyn SrdQueues>>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SrdLimits {
    pub send_depth: u32,
    pub receive_depth: u32,
    /// 0 if it has no RDMA READ.
    pub max_read_bytes: u32,
}

/// It is given back on drop, which must wait for the requests that name it.
pub(crate) trait AddressHandle: Send {
    /// Its provider's name for it.
    fn raw(&self) -> usize;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SrdShape {
    /// Names them in an [`Event`](super::provider::Event).
    pub cookie: usize,
    pub port: u8,
    /// Without its top bit, which takes a privilege.
    pub qkey: u32,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub can_read: bool,
}

/// A QP of a peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    /// An [`AddressHandle::raw`].
    pub handle: usize,
    pub number: u32,
    pub qkey: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SrdSend {
    pub id: u64,
    /// The second may be empty.
    pub segments: [Segment; 2],
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SrdRead {
    pub id: u64,
    pub local: Segment,
    pub remote_address: u64,
    pub remote_key: u32,
}

/// The values of [`Completion::vendor_error`]. Older releases give several of them one status.
pub(crate) mod status {
    pub const FLUSHED: u32 = 1;
    pub const REMOTE_BAD_ADDRESS: u32 = 7;
    pub const REMOTE_ABORT: u32 = 8;
    /// The peer has no QP with that number and qkey.
    pub const REMOTE_BAD_QP: u32 = 9;
    pub const REMOTE_NOT_READY: u32 = 10;
    /// The peer has stopped answering.
    pub const UNRESPONSIVE: u32 = 13;
    /// The peer has no address handle for us.
    pub const UNKNOWN_PEER: u32 = 14;
    /// The peer has never answered.
    pub const UNREACHABLE: u32 = 15;
}

/// One SRD queue pair, ready to send, with a completion queue of its own. One thread at a time
/// uses it. A post takes all of its requests or none, and every request completes.
pub(crate) trait SrdQueues: Send {
    /// The pair's number on the network.
    fn number(&self) -> u32;

    /// # Safety
    ///
    /// The handle and the memory stay valid until each request has completed, or the pair has gone.
    unsafe fn send(&mut self, to: Destination, sends: &[SrdSend]) -> Result<(), Refused>;

    /// # Safety
    ///
    /// As for [`send`](Self::send), but a read that has timed out may land until the pair has gone.
    unsafe fn read(&mut self, from: Destination, reads: &[SrdRead]) -> Result<(), Refused>;

    /// # Safety
    ///
    /// The chain is well formed, and its memory stays valid until the pair has gone.
    unsafe fn post_receive(&mut self, chain: *mut ReceiveRequest) -> Result<(), Refused>;

    /// Takes completions and says how many; `None` if the completion queue is broken.
    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize>;

    /// Makes the next completion, not those already there, ring the wake descriptor.
    fn arm(&mut self) -> Result<(), Refused>;

    /// Clears the wake descriptor.
    fn clear(&mut self);

    /// Older devices have none.
    fn wake_fd(&self) -> Option<BorrowedFd<'_>>;

    /// As a drop, which may block for seconds. Once it has succeeded, none of the pair's requests
    /// lands, and no read that names the pair is served.
    fn destroy(self: Box<Self>) -> io::Result<()>;
}
