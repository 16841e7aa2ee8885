//! Work requests and completions, laid out as libibverbs has them.
//!
//! The transport fills these and the provider takes them as they are, so the seam costs nothing
//! per request. The real provider asserts the layout and the constants against the bindings.

use bitflags::bitflags;

/// `ibv_sge`: local memory that a request reads or writes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// `ibv_wr_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Opcode {
    Write = 0,
    SendWithImmediate = 3,
    Read = 4,
}

bitflags! {
    /// `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[repr(transparent)]
    pub(crate) struct SendFlags: u32 {
        /// Waits for all earlier reads.
        const FENCE = 1;
        const SIGNALLED = 2;
        /// The CPU copies the payload while it posts.
        const INLINE = 8;
    }

    /// `ibv_access_flags`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 2;
        const REMOTE_READ = 4;
        /// Writes may land in any order, but all before any later completion.
        const RELAXED_ORDERING = 1 << 20;
    }
}

/// `ibv_send_wr`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct SendRequest {
    pub id: u64,
    pub next: *mut SendRequest,
    pub segments: *mut Segment,
    pub segment_count: i32,
    pub opcode: Opcode,
    pub flags: SendFlags,
    /// Big-endian.
    pub immediate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    unused: [u32; 19],
}

impl SendRequest {
    /// A write of nothing, whose keys no NIC checks.
    pub const EMPTY: Self = Self {
        id: 0,
        next: std::ptr::null_mut(),
        segments: std::ptr::null_mut(),
        segment_count: 0,
        opcode: Opcode::Write,
        flags: SendFlags::empty(),
        immediate: 0,
        remote_address: 0,
        remote_key: 0,
        unused: [0; 19],
    };
}

/// `ibv_recv_wr`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct ReceiveRequest {
    pub id: u64,
    pub next: *mut ReceiveRequest,
    pub segments: *mut Segment,
    pub segment_count: i32,
}

impl ReceiveRequest {
    /// A receive with no room.
    pub const EMPTY: Self = Self {
        id: 0,
        next: std::ptr::null_mut(),
        segments: std::ptr::null_mut(),
        segment_count: 0,
    };
}

/// `ibv_wc`. Unless `status` is a success, only it, `id` and `vendor_error` mean anything.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Completion {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_error: u32,
    pub len: u32,
    /// Big-endian.
    pub immediate: u32,
    pub queue_numbers: [u32; 2],
    pub flags: u32,
    pub unused: [u32; 2],
}

impl Completion {
    /// The status of a success.
    pub const SUCCESS: u32 = 0;
    /// The status of a receive that is too short for its message.
    pub const LOCAL_LENGTH_ERROR: u32 = 1;
    /// The status of a request that its own NIC could not carry out.
    pub const LOCAL_OPERATION_ERROR: u32 = 2;
    /// The status of a request that was dropped because its queue pair had stopped.
    pub const FLUSHED: u32 = 5;
    /// The opcode of a receive that a send has filled.
    pub const RECEIVED: u32 = 128;
    /// The opcode of a receive that a write with an immediate has taken.
    pub const WRITTEN: u32 = 129;
    /// The flag that makes `immediate` valid.
    pub const WITH_IMMEDIATE: u32 = 2;
}

/// A post that failed. Of a chain, the requests before the refused one are live.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refused {
    pub errno: i32,
}

impl Refused {
    /// The queue has no room.
    pub const FULL: Self = Self { errno: libc::ENOMEM };
}
