//! The rings on plain memory. `ibv/direct_tests.rs` compares them with libmlx5's.

use super::completions::Cqe;
use super::wqe::BLOCK_BYTES;
use super::*;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::work::{
    Completion, Opcode, ReceiveRequest, Segment, SendFlags, SendRequest,
};

const HALF_BYTES: usize = 256;

/// Memory that stands for a NIC's. It is zero at first.
pub struct Plain(Mapping);

impl Plain {
    pub fn new(len: usize) -> Self {
        Self(Mapping::anonymous(len).unwrap())
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        (self.0.range().0 as usize + offset) as _
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: Tests look only while nothing writes.
        unsafe { std::slice::from_raw_parts(self.at(0), self.0.range().1) }
    }

    pub fn clear(&self) {
        // SAFETY: The memory is ours.
        unsafe { self.at::<u8>(0).write_bytes(0, self.0.range().1) }
    }
}

/// A QP with no NIC.
pub struct PlainQp {
    pub rings: QueuePair,
    pub send: Plain,
    pub receive: Plain,
    pub records: Plain,
}

impl PlainQp {
    pub fn new(qpn: u32, [blocks, receives]: [u32; 2], register: &Plain, turn: &Turn) -> Self {
        let send = Plain::new(blocks as usize * BLOCK_BYTES);
        let (receive, records) = (Plain::new(receives as usize * 16), Plain::new(8));
        // SAFETY: The memory is new and aligned. Tests keep the register.
        let rings = unsafe {
            let doorbell = Doorbell::new(records.at(4), register.at(0), HALF_BYTES, turn.clone());
            QueuePair {
                send: SendRing::new(send.at(0), blocks, qpn, doorbell).unwrap(),
                receive: ReceiveRing::new(receive.at(0), receives, 16, records.at(0)).unwrap(),
            }
        };
        Self { rings, send, receive, records }
    }

    /// Posts requests for the same memory.
    fn post(&mut self, count: usize, opcode: Opcode, flags: SendFlags, local: &mut [u8]) -> bool {
        let mut segment = segment(local);
        let mut chain = vec![SendRequest::EMPTY; count];
        let first = chain.as_mut_ptr();
        // SAFETY: The chain is well formed, and tests keep the memory while they poll.
        unsafe {
            for at in 0..count {
                let request = &mut *first.add(at);
                (request.id, request.opcode, request.flags) = (100 + at as u64, opcode, flags);
                (request.segments, request.segment_count) = (&raw mut segment, 1);
                request.next =
                    if at + 1 < count { first.add(at + 1) } else { std::ptr::null_mut() };
            }
            self.rings.send.post(first)
        }
    }

    fn send(&mut self, payload: &[u8]) -> bool {
        // SAFETY: No NIC minds the length.
        unsafe { self.rings.send.send(7, payload, 0, (0, false)) }
    }
}

fn segment(bytes: &mut [u8]) -> Segment {
    Segment { address: bytes.as_mut_ptr() as u64, len: bytes.len() as u32, key: 1 }
}

pub fn register() -> Plain {
    Plain::new(2 * HALF_BYTES)
}

/// How many bytes of each half of the register are those of this WQE, in whole words.
fn copied(register: &Plain, wqe: &[u8]) -> [usize; 2] {
    let counts = [0, HALF_BYTES].map(|half| {
        let words = register.bytes()[half..][..HALF_BYTES].chunks(8).zip(wqe.chunks(8));
        words.take_while(|(a, b)| a == b && a.iter().any(|&byte| byte != 0)).count() * 8
    });
    register.clear();
    counts
}

#[test]
fn a_lone_wqe_goes_through_the_half_of_the_register_whose_turn_it_is() {
    let (register, turn) = (register(), Turn::default());
    let mut qp = PlainQp::new(5, [64, 1], &register, &turn);
    let mut ring = |count, len| {
        let start = u32::from_be_bytes(qp.records.bytes()[4..].try_into().unwrap()) as usize;
        let flags = SendFlags::INLINE | SendFlags::SIGNALLED;
        assert!(qp.post(count, Opcode::SendWithImmediate, flags, &mut vec![9; len]));
        copied(&register, &qp.send.bytes()[(start + count - 1) * BLOCK_BYTES..])
    };
    assert_eq!(ring(1, 44), [64, 0]);
    assert_eq!(ring(1, 236), [0, 256]);
    assert_eq!(ring(1, 237), [8, 0]);
    assert_eq!(ring(2, 44), [0, 8]);
    assert!(PlainQp::new(6, [64, 1], &register, &turn).send(&[]));
    register.clear();
    assert_eq!(ring(1, 44), [0, 64]);
}

/// A CQ with no NIC.
struct PlainCq {
    ring: CompletionRing,
    memory: Plain,
    /// The record, and from byte 32 the register.
    words: Plain,
    entry_bytes: usize,
    written: usize,
}

impl PlainCq {
    const ENTRIES: usize = 4;

    fn new(entry_bytes: usize) -> Self {
        let (memory, words) = (Plain::new(Self::ENTRIES * entry_bytes), Plain::new(64));
        let layout = CqLayout {
            start: memory.at(0),
            record: words.at(0),
            entries: Self::ENTRIES as u32,
            entry_bytes: entry_bytes as u32,
            register_page: words.at(0),
            number: 0x0a0b0c,
            extensions: 0,
        };
        // SAFETY: The memory is new, and lives as long.
        let ring = unsafe {
            memory.at::<u8>(0).write_bytes(0xf0, Self::ENTRIES * entry_bytes);
            CompletionRing::new(layout).unwrap()
        };
        Self { ring, memory, words, entry_bytes, written: 0 }
    }

    /// Writes a CQE, with data where a NIC would put them, and polls it.
    fn complete(
        &mut self,
        qp: &mut PlainQp,
        (kind, opcode_and_qpn, index): (u8, u32, u16),
        data: &[u8],
    ) -> Option<Completion> {
        assert!(!self.ring.has_next());
        let entry = self.written % Self::ENTRIES * self.entry_bytes;
        let at = entry + self.entry_bytes - size_of::<Cqe>();
        let (place, data_at) = match data.len() {
            0 => (0, at),
            1..=32 => (4, at),
            _ => (8, entry),
        };
        let mut polled = [Completion::default(); 2];
        // SAFETY: All lies within the entry, and tests keep the memory of their requests.
        let count = unsafe {
            let cqe = &mut *self.memory.at::<Cqe>(at);
            (cqe.opcode_and_qpn, cqe.wqe_index) = (opcode_and_qpn.to_be(), index.to_be());
            cqe.len = (data.len() as u32).to_be();
            cqe.kind_and_owner = kind << 4 | place | (self.written / Self::ENTRIES % 2) as u8;
            self.memory.at::<u8>(data_at).copy_from(data.as_ptr(), data.len());
            self.ring.poll(std::slice::from_mut(&mut qp.rings), &mut polled)?
        };
        self.written += 1;
        assert_eq!(
            (count, &self.words.bytes()[..4]),
            (1, &(self.written as u32).to_be_bytes()[..])
        );
        Some(polled[0])
    }
}

#[test]
fn data_inside_a_cqe_reach_their_receive_or_read_and_nothing_beside_it() {
    for (entry_bytes, most) in [(64, 32), (128, 64)] {
        let (register, mut cq) = (register(), PlainCq::new(entry_bytes));
        let mut qp = PlainQp::new(5, [8, 2], &register, &Turn::default());
        for len in 1..=most {
            let data = Vec::from_iter(1..=len as u8);
            let expected = [&data[..], &vec![0; 80 - len]].concat();
            let (mut received, mut read) = ([0; 80], [0; 80]);
            assert!(qp.post(1, Opcode::Read, SendFlags::SIGNALLED, &mut read[..len]));
            let done = cq.complete(&mut qp, (0, 0x10 << 24 | 5, len as u16 - 1), &data).unwrap();
            assert_eq!((done.id, done.status, &read[..]), (100, 0, &expected[..]));

            // One byte too short, and then long enough.
            for (room, status) in [(len - 1, Completion::LOCAL_LENGTH_ERROR), (len, 0)] {
                assert_eq!(received, [0; 80]);
                let segments = &mut segment(&mut received[..room]);
                let request = ReceiveRequest { id: 9, next: 0 as _, segments, segment_count: 1 };
                // SAFETY: The memory outlives the poll.
                assert!(unsafe { qp.rings.receive.post(&request) });
                let done = cq.complete(&mut qp, (3, 5, 0), &data).unwrap();
                assert_eq!((done.id, done.status, done.len), (9, status, len as u32));
            }
            assert_eq!(received[..], expected);
        }
    }
}

#[test]
fn a_full_ring_refuses_until_a_completion_frees_it() {
    let (register, mut cq) = (register(), PlainCq::new(64));
    let mut qp = PlainQp::new(5, [8, 1], &register, &Turn::default());
    // Two blocks each.
    assert!(!qp.post(5, Opcode::Write, SendFlags::INLINE, &mut [1; 60]));
    let full = qp.send.bytes().to_vec();
    assert!(!qp.post(1, Opcode::Write, SendFlags::empty(), &mut [1]) && !qp.send(&[]));
    assert_eq!((qp.send.bytes(), qp.records.bytes()[7]), (&full[..], 8));
    assert_eq!(cq.complete(&mut qp, (0, 5, 2), &[]).unwrap().id, 101);
    assert!(qp.post(3, Opcode::Write, SendFlags::empty(), &mut [1]) && qp.send(&[]));
    assert!(!qp.send(&[]));
    assert_eq!(qp.send.bytes()[4 * BLOCK_BYTES..], full[4 * BLOCK_BYTES..]);
    // SAFETY: The requests name no memory.
    let mut receive = || unsafe { qp.rings.receive.post(&ReceiveRequest::EMPTY) };
    assert_eq!([receive(), receive()], [true, false]);
}

#[test]
fn a_cqe_of_another_qp_or_an_unknown_kind_breaks_the_cq() {
    let register = register();
    let mut qp = PlainQp::new(5, [8, 1], &register, &Turn::default());
    for cqe in [(0, 6, 0), (5, 5, 0)] {
        assert!(PlainCq::new(64).complete(&mut qp, cqe, &[]).is_none());
    }
}

#[test]
fn arming_names_the_cq_the_next_cqe_and_the_count_of_events() {
    let (register, mut cq) = (register(), PlainCq::new(64));
    let mut qp = PlainQp::new(5, [8, 1], &register, &Turn::default());
    assert!(qp.send(&[]) && cq.complete(&mut qp, (0, 5, 0), &[]).is_some());
    cq.ring.arm(6);
    assert_eq!(cq.words.bytes()[4..8], [0x20, 0, 0, 1]);
    assert_eq!(cq.words.bytes()[32..40], [0x20, 0, 0, 1, 0, 0x0a, 0x0b, 0x0c]);
}
