//! Operations, as C describes them, and the check that each sets only fields of its kind.

use std::ffi::c_void;

use super::arguments::Growing;
use super::failure::{Outcome, invalid};
use super::handle::{
    spinlane_buffer, spinlane_event, spinlane_grant, spinlane_latch, spinlane_peer, spinlane_plan,
    spinlane_region, spinlane_remote, spinlane_trigger,
};
use crate::{Element, Path, Reduce};

/// Sends `peer` a message: from local memory, or a copy of `bytes`.
pub const SPINLANE_OP_SEND: u32 = 1;
/// Receives the next message into local memory: from `peer`, or from any if that is null.
pub const SPINLANE_OP_RECEIVE: u32 = 2;
/// Writes local memory, or the pieces of `plan`, to `remote`.
pub const SPINLANE_OP_WRITE: u32 = 3;
/// Fills local memory, or the pieces of `plan`, from `remote`.
pub const SPINLANE_OP_READ: u32 = 4;
/// Adds 1 to `signal` of `peer`.
pub const SPINLANE_OP_SIGNAL: u32 = 5;
/// Waits until this engine's `signal` has reached `value`.
pub const SPINLANE_OP_WAIT_SIGNAL: u32 = 6;
/// Revokes `grant`. Once this has succeeded, no byte of the grant lands. A full port takes it too.
pub const SPINLANE_OP_REVOKE: u32 = 7;
/// Adds `value` to the 64-bit word of `remote` at `remote_offset`.
pub const SPINLANE_OP_FETCH_ADD: u32 = 8;
/// Sets that word to `value` if it holds `expected`.
pub const SPINLANE_OP_COMPARE_SWAP: u32 = 9;

/// Once all bytes of a read or a write are visible, adds 1 to the peer's `signal`.
pub const SPINLANE_THEN_SIGNAL: u32 = 1;
/// Once they are, sends the peer `bytes` as a message.
pub const SPINLANE_THEN_SEND: u32 = 2;
/// Changes nothing: every write succeeds only once the peer's CPU and GPU can see the bytes.
pub const SPINLANE_VISIBLE: u32 = 4;
/// A receive takes a message that has begun to arrive, or fails with `SPINLANE_FAULT_TIMED_OUT` at once.
pub const SPINLANE_NO_WAIT: u32 = 8;
/// While a receive is behind its gate, the port's later ones wait if they could take the same message.
/// A gated receive from any peer needs it.
pub const SPINLANE_KEEP_PLACE: u32 = 16;

/// The NIC moves the bytes between host memories.
pub const SPINLANE_PATH_RDMA: u32 = 1;
/// The NIC moves them straight from or to GPU memory.
pub const SPINLANE_PATH_GPUDIRECT: u32 = 2;
/// One CPU copy from the other process's engine memory.
pub const SPINLANE_PATH_MAPPED: u32 = 4;
/// A kernel copies them from the other process's GPU memory.
pub const SPINLANE_PATH_CUDA_IPC: u32 = 8;
/// One copy within this process.
pub const SPINLANE_PATH_LOCAL: u32 = 16;
/// They are gathered into slots, moved, and scattered.
pub const SPINLANE_PATH_PACKED: u32 = 32;

/// How a receive combines the message with what the memory holds.
pub const SPINLANE_REDUCE_SUM: u32 = 1;
pub const SPINLANE_REDUCE_PRODUCT: u32 = 2;
pub const SPINLANE_REDUCE_MIN: u32 = 3;
pub const SPINLANE_REDUCE_MAX: u32 = 4;

/// The type of the elements that it combines.
pub const SPINLANE_ELEMENT_F32: u32 = 1;
pub const SPINLANE_ELEMENT_F64: u32 = 2;
pub const SPINLANE_ELEMENT_F16: u32 = 3;
pub const SPINLANE_ELEMENT_BF16: u32 = 4;
pub const SPINLANE_ELEMENT_I8: u32 = 5;
pub const SPINLANE_ELEMENT_I32: u32 = 6;
pub const SPINLANE_ELEMENT_I64: u32 = 7;
pub const SPINLANE_ELEMENT_U8: u32 = 8;
pub const SPINLANE_ELEMENT_U32: u32 = 9;
pub const SPINLANE_ELEMENT_U64: u32 = 10;

/// One operation. Start from all zeros, and set `size`, `kind` and the fields that the kind names.
/// A field that the kind does not use must stay 0. Nothing here is read after the submission.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_op {
    /// Set it to `sizeof(spinlane_op)`.
    pub size: u32,
    /// A `SPINLANE_OP_*`.
    pub kind: u32,
    /// The other end of a send, a receive or a signal.
    pub peer: *const spinlane_peer,
    /// The local memory: `len` bytes of this region, from `offset`.
    pub region: *const spinlane_region,
    /// Or the first `len` bytes of this buffer. A receive offers all of it, and takes no `len`. If
    /// the operation starts, this handle is closed, and the completion has a new one.
    pub buffer: *mut spinlane_buffer,
    pub offset: u64,
    /// It may be `SPINLANE_REST`. With a plan, 0 stands for that too.
    pub len: u64,
    /// The peer's memory, from `remote_offset`.
    pub remote: *const spinlane_remote,
    pub remote_offset: u64,
    /// The pieces of a read or a write. Its offsets count from `offset` and `remote_offset`.
    pub plan: *const spinlane_plan,
    /// What a revocation revokes.
    pub grant: *const spinlane_grant,
    /// Of a read or a write: `SPINLANE_THEN_*` and `SPINLANE_VISIBLE`.
    /// Of a receive: `SPINLANE_NO_WAIT` and `SPINLANE_KEEP_PLACE`.
    pub flags: u32,
    /// The number of a signal.
    pub signal: u32,
    /// A message of at most 1024 bytes, which the submission copies.
    pub bytes: *const c_void,
    pub bytes_len: usize,
    /// What a wait for a signal waits for, or the operand of an atomic update.
    pub value: u64,
    /// What a compare-and-swap expects.
    pub expected: u64,
    /// Of a receive: a `SPINLANE_REDUCE_*` and a `SPINLANE_ELEMENT_*`, or 0 for both.
    pub reduce: u32,
    pub element: u32,
    /// The `SPINLANE_PATH_*` that a read or a write must not take.
    pub forbidden_paths: u64,
    /// It starts only after this event. A revocation or a wait for a signal takes no such gate.
    pub after_event: *const spinlane_event,
    /// Or only once this trigger has reached `trigger_value`.
    pub after_trigger: *const spinlane_trigger,
    pub trigger_value: u64,
    /// It releases this latch when it ends, well or badly.
    pub latch: *const spinlane_latch,
    /// It fails with `SPINLANE_FAULT_TIMED_OUT` unless it ends within this time. 0 sets no limit.
    pub timeout_ns: u64,
    /// A number of the caller's choice, which comes back in the completion.
    pub tag: u64,
}

// SAFETY: It begins with its size, and has only integers and pointers, with no padding.
unsafe impl Growing for spinlane_op {
    const NAME: &str = "spinlane_op";
    const FIRST_BYTES: usize = 184;
}

pub(super) fn path_bit(path: Path) -> u32 {
    match path {
        Path::Rdma => SPINLANE_PATH_RDMA,
        Path::GpuDirect => SPINLANE_PATH_GPUDIRECT,
        Path::Mapped => SPINLANE_PATH_MAPPED,
        Path::CudaIpc => SPINLANE_PATH_CUDA_IPC,
        Path::Local => SPINLANE_PATH_LOCAL,
        Path::Packed => SPINLANE_PATH_PACKED,
    }
}

impl spinlane_op {
    #[inline]
    pub(super) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Refuses a field that would have no effect, since its author expects one.
    #[inline]
    pub(super) fn check(&self) -> Outcome {
        let kind = self.kind;
        if !(SPINLANE_OP_SEND..=SPINLANE_OP_COMPARE_SWAP).contains(&kind) {
            return Err(invalid(format_args!("the operation's kind {kind} is no SPINLANE_OP_*")));
        }
        let (send, receive) = (kind == SPINLANE_OP_SEND, kind == SPINLANE_OP_RECEIVE);
        let (raise, wait) = (kind == SPINLANE_OP_SIGNAL, kind == SPINLANE_OP_WAIT_SIGNAL);
        let (revoke, swap) = (kind == SPINLANE_OP_REVOKE, kind == SPINLANE_OP_COMPARE_SWAP);
        let transfer = kind == SPINLANE_OP_WRITE || kind == SPINLANE_OP_READ;
        let atomic = swap || kind == SPINLANE_OP_FETCH_ADD;
        let (local, gated) = (send || receive || transfer, !wait && !revoke);
        let (region, buffer) = (!self.region.is_null(), !self.buffer.is_null());
        let (event, trigger) = (!self.after_event.is_null(), !self.after_trigger.is_null());
        let flags = match kind {
            SPINLANE_OP_WRITE => SPINLANE_THEN_SIGNAL | SPINLANE_THEN_SEND | SPINLANE_VISIBLE,
            SPINLANE_OP_READ => SPINLANE_THEN_SIGNAL | SPINLANE_THEN_SEND,
            SPINLANE_OP_RECEIVE => SPINLANE_NO_WAIT | SPINLANE_KEEP_PLACE,
            _ => 0,
        };
        let copies = (send && !region && !buffer) || self.has(SPINLANE_THEN_SEND);
        // Each field, whether it is set, and whether it is used.
        let fields = [
            ("peer", !self.peer.is_null(), send || receive || raise),
            ("region", region, local),
            ("buffer", buffer, local && !region),
            ("offset", self.offset != 0, region),
            ("len", self.len != 0, region || (buffer && !receive)),
            ("remote", !self.remote.is_null(), transfer || atomic),
            ("remote_offset", self.remote_offset != 0, transfer || atomic),
            ("plan", !self.plan.is_null(), transfer),
            ("grant", !self.grant.is_null(), revoke),
            ("flags", self.has(!flags), false),
            ("signal", self.signal != 0, raise || wait || self.has(SPINLANE_THEN_SIGNAL)),
            ("bytes", !self.bytes.is_null() || self.bytes_len != 0, copies),
            ("value", self.value != 0, wait || atomic),
            ("expected", self.expected != 0, swap),
            ("reduce", self.reduce != 0 || self.element != 0, receive),
            ("forbidden_paths", self.forbidden_paths != 0, transfer),
            ("after_event", event, gated),
            ("after_trigger", trigger, gated && !event),
            ("timeout_ns", self.timeout_ns != 0, !self.has(SPINLANE_NO_WAIT)),
            ("trigger_value", self.trigger_value != 0, trigger),
        ];
        let Some((stray, ..)) = fields.iter().find(|(_, is_set, is_used)| *is_set && !is_used)
        else {
            return Ok(());
        };
        Err(invalid(format_args!(
            "the operation sets `{stray}`, which its kind, flags and other fields leave no use for"
        )))
    }

    /// A path of a later release is one that this release never takes.
    #[inline]
    pub(super) fn forbidden(&self) -> impl Iterator<Item = Path> {
        let bits = self.forbidden_paths;
        Path::ALL.iter().copied().filter(move |&path| bits & u64::from(path_bit(path)) != 0)
    }
}

pub(super) fn reduction(reduce: u32, element: u32) -> Outcome<Option<(Reduce, Element)>> {
    let reduce = match reduce {
        0 if element == 0 => return Ok(None),
        SPINLANE_REDUCE_SUM => Reduce::Sum,
        SPINLANE_REDUCE_PRODUCT => Reduce::Product,
        SPINLANE_REDUCE_MIN => Reduce::Min,
        SPINLANE_REDUCE_MAX => Reduce::Max,
        other => return Err(invalid(format_args!("{other} is no SPINLANE_REDUCE_*"))),
    };
    let element = match element {
        SPINLANE_ELEMENT_F32 => Element::F32,
        SPINLANE_ELEMENT_F64 => Element::F64,
        SPINLANE_ELEMENT_F16 => Element::F16,
        SPINLANE_ELEMENT_BF16 => Element::Bf16,
        SPINLANE_ELEMENT_I8 => Element::I8,
        SPINLANE_ELEMENT_I32 => Element::I32,
        SPINLANE_ELEMENT_I64 => Element::I64,
        SPINLANE_ELEMENT_U8 => Element::U8,
        SPINLANE_ELEMENT_U32 => Element::U32,
        SPINLANE_ELEMENT_U64 => Element::U64,
        other => return Err(invalid(format_args!("{other} is no SPINLANE_ELEMENT_*"))),
    };
    Ok(Some((reduce, element)))
}
