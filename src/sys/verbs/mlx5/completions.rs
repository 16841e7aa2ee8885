//! A CQ's ring. libmlx5 must never poll or arm it, for it would not know how far we have come.

use super::barrier;
use super::receive::ReceiveRing;
use super::send::SendRing;
use super::wqe;
use crate::sys::copy::copy_shared;
use crate::sys::verbs::work::Completion;

/// `mlx5_cqe64` and `mlx5_err_cqe` in one. Its numbers are big-endian.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Cqe {
    pub data: [u8; 32],
    pub user_index: u32,
    pub immediate: u32,
    pub unused: u32,
    pub len: u32,
    pub timestamp: [u8; 6],
    pub vendor_syndrome: u8,
    pub syndrome: u8,
    /// The WQE's opcode in the top byte, and the QP's number.
    pub opcode_and_qpn: u32,
    pub wqe_index: u16,
    pub signature: u8,
    /// From the top: four bits of kind, two that say where data lie, and at the bottom the owner.
    pub kind_and_owner: u8,
}

const CQE_BYTES: usize = size_of::<Cqe>();
const _: () = assert!(CQE_BYTES == 64);

const SENT: u8 = 0;
const WRITTEN_WITH_IMMEDIATE: u8 = 1;
const RECEIVED: u8 = 2;
const RECEIVED_WITH_IMMEDIATE: u8 = 3;
const RECEIVED_WITH_INVALIDATE: u8 = 4;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
/// What libmlx5 fills a new ring with.
const NEVER_WRITTEN: u8 = 15;

/// Up to 32 bytes lie at the start of the CQE, or up to 64 in the first half of a 128-byte entry.
const DATA_INSIDE: u8 = 4;
const DATA_BEFORE: u8 = 8;

const INDEX_MASK: u32 = 0xff_ffff;

/// Where the register that arms a CQ lies in its page.
const ARM_REGISTER_AT: usize = 0x20;

/// The two queues of a QP.
pub(crate) struct QueuePair {
    pub send: SendRing,
    pub receive: ReceiveRing,
}

/// What `mlx5dv_cq` says of a CQ, in its layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CqLayout {
    pub start: *mut u8,
    /// Two words: how far we have polled, and the last request to arm.
    pub record: *mut u32,
    pub entries: u32,
    pub entry_bytes: u32,
    pub register_page: *mut u8,
    pub number: u32,
    pub extensions: u64,
}

pub(crate) struct CompletionRing {
    layout: CqLayout,
    /// How many CQEs have been taken. It wraps.
    taken: u32,
    /// The next CQE.
    head: *const Cqe,
}

// SAFETY: The ring and the register belong to no thread.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    /// `None` if its sizes are none that we know.
    ///
    /// # Safety
    ///
    /// All that the layout points to lives as long as this, and the CQ is new.
    pub unsafe fn new(layout: CqLayout) -> Option<Self> {
        let is_known = layout.entries.is_power_of_two() && [64, 128].contains(&layout.entry_bytes);
        is_known.then(|| Self { layout, taken: 0, head: Self::cqe(&layout, 0) })
    }

    /// A CQE is the end of its entry.
    #[inline(always)]
    fn cqe(layout: &CqLayout, index: u32) -> *const Cqe {
        let end = ((index & (layout.entries - 1)) as usize + 1) * layout.entry_bytes as usize;
        layout.start.wrapping_add(end - CQE_BYTES).cast()
    }

    /// Whether a CQE waits. The NIC writes the owner bit as the parity of its lap round the ring.
    #[inline(always)]
    pub fn has_next(&self) -> bool {
        // SAFETY: See `new`. Volatile, since the NIC writes it.
        let byte = unsafe { (&raw const (*self.head).kind_and_owner).read_volatile() };
        (byte & 1 != 0) == (self.taken & self.layout.entries != 0) && byte >> 4 != NEVER_WRITTEN
    }

    /// As `ibv_poll_cq`, for a CQ that serves these QPs. It fills in the id and the status, after a
    /// failure the vendor's error, and for a receive its opcode, length, flags and immediate.
    ///
    /// # Safety
    ///
    /// The memory of every request that is under way on the QPs is still valid.
    #[inline(never)]
    pub unsafe fn poll(&mut self, pairs: &mut [QueuePair], to: &mut [Completion]) -> Option<usize> {
        let mut count = 0;
        while count < to.len() && self.has_next() {
            barrier::after_owner_bit();
            // SAFETY: The CQE is ours until the record says that it has been taken.
            let cqe = unsafe { &*self.head };
            let qpn = u32::from_be(cqe.opcode_and_qpn) & INDEX_MASK;
            let pair = pairs.iter_mut().find(|pair| pair.send.qpn() == qpn)?;
            // SAFETY: The caller's promise.
            unsafe { self.decode(cqe, pair, &mut to[count]) }?;
            (self.taken, count) = (self.taken.wrapping_add(1), count + 1);
            self.head = Self::cqe(&self.layout, self.taken);
        }
        barrier::before_hand_back();
        // SAFETY: See `new`.
        unsafe { self.layout.record.write_volatile((self.taken & INDEX_MASK).to_be()) };
        Some(count)
    }

    /// # Safety
    ///
    /// As for [`poll`](Self::poll), and the CQE is the head.
    #[inline(always)]
    unsafe fn decode(&self, cqe: &Cqe, pair: &mut QueuePair, to: &mut Completion) -> Option<()> {
        let (kind, index) = (cqe.kind_and_owner >> 4, u16::from_be(cqe.wqe_index));
        let has_data = cqe.kind_and_owner & (DATA_INSIDE | DATA_BEFORE) != 0;
        to.status = Completion::SUCCESS;
        match kind {
            SENT => {
                to.id = pair.send.complete(index);
                if has_data && (u32::from_be(cqe.opcode_and_qpn) >> 24) as u8 == wqe::READ {
                    // SAFETY: The caller's promise.
                    to.status = unsafe { self.deliver(pair.send.destination(index)?) };
                }
            }
            WRITTEN_WITH_IMMEDIATE..=RECEIVED_WITH_INVALIDATE => {
                let (id, room) = pair.receive.complete();
                (to.id, to.len, to.immediate) = (id, u32::from_be(cqe.len), cqe.immediate);
                (to.opcode, to.flags) = match kind {
                    RECEIVED_WITH_IMMEDIATE => (Completion::RECEIVED, Completion::WITH_IMMEDIATE),
                    RECEIVED | RECEIVED_WITH_INVALIDATE => (Completion::RECEIVED, 0),
                    _ => (Completion::WRITTEN, Completion::WITH_IMMEDIATE),
                };
                if has_data {
                    // SAFETY: The caller's promise.
                    to.status = unsafe { self.deliver(room) };
                }
            }
            SEND_FAILED | RECEIVE_FAILED => {
                let is_send = kind == SEND_FAILED;
                to.id = if is_send { pair.send.complete(index) } else { pair.receive.complete().0 };
                (to.status, to.vendor_error) = (status(cqe.syndrome), cqe.vendor_syndrome.into());
            }
            _ => return None,
        }
        Some(())
    }

    /// Copies the data of the head to their request's memory, and returns a status.
    ///
    /// # Safety
    ///
    /// That memory is writable.
    #[inline(always)]
    unsafe fn deliver(&self, (address, room): (u64, u32)) -> u32 {
        // SAFETY: The head is ours, and so is the rest of its entry. The caller vouches for the room.
        unsafe {
            let (len, head) = (u32::from_be((*self.head).len), self.head.cast::<u8>());
            let (from, most) = match (*self.head).kind_and_owner & DATA_INSIDE {
                0 => (head.wrapping_sub(CQE_BYTES), self.layout.entry_bytes - CQE_BYTES as u32),
                _ => (head, 32),
            };
            if len > room.min(most) {
                return Completion::LOCAL_LENGTH_ERROR;
            }
            copy_shared(from, address as *mut u8, len as usize);
        }
        Completion::SUCCESS
    }

    /// As `ibv_req_notify_cq`, once so many events have been read from the CQ's channel.
    #[inline(never)]
    pub fn arm(&mut self, events: u32) {
        let request = (events & 3) << 28 | self.taken & INDEX_MASK;
        let doorbell = u64::from(request) << 32 | u64::from(self.layout.number);
        // SAFETY: See `new`. All CQs of a context share the register, which takes one store.
        unsafe {
            self.layout.record.add(1).write_volatile(request.to_be());
            barrier::around_register();
            let register = self.layout.register_page.add(ARM_REGISTER_AT);
            register.cast::<u64>().write_volatile(doorbell.to_be());
        }
        barrier::around_register();
    }
}

/// The `ibv_wc_status` of a syndrome.
#[cold]
pub(super) fn status(syndrome: u8) -> u32 {
    match syndrome {
        0x01 => Completion::LOCAL_LENGTH_ERROR,
        0x02 => Completion::LOCAL_OPERATION_ERROR,
        // Local protection.
        0x04 => 4,
        0x05 => Completion::FLUSHED,
        // Binding a memory window.
        0x06 => 6,
        // A bad response, local access, an invalid request, remote access, a remote operation.
        0x10..=0x14 => u32::from(syndrome - 0x10) + 7,
        // No answer, and no receive.
        0x15 => 12,
        0x16 => 13,
        // Aborted by the peer.
        0x22 => 16,
        _ => 21,
    }
}
