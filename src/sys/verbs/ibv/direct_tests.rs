//! Our rings beside libmlx5's. Each request goes through libmlx5 to a NIC, and through our code to
//! plain memory, and the two must hold the same bytes.

use std::slice::from_raw_parts;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::domain::Domain;
use super::ffi;
use super::mlx5dv::{Mlx5, QpLayout};
use super::queues::RealQueues;
use crate::sys::verbs::LinkLayer;
use crate::sys::verbs::mlx5::tests::{Plain, PlainQp, register};
use crate::sys::verbs::mlx5::{CompletionRing, CqLayout, Turn};
use crate::sys::verbs::provider::{GlobalRoute, PairShape, Path, Queues, Shape};
use crate::sys::verbs::work::{
    Access, Completion, Opcode, ReceiveRequest, Segment, SendFlags, SendRequest,
};

const INLINE_BYTES: u32 = 252;
const MOST_BYTES: u32 = 1024;
/// The first half is only read.
const MEMORY_BYTES: usize = 1 << 16;

/// A QP, and our rings of the same size.
struct Twins {
    queues: RealQueues,
    theirs: QpLayout,
    ours: PlainQp,
    /// Reads the NIC's own CQEs, before libmlx5 does.
    completions: CompletionRing,
    region: *mut ffi::ibv_mr,
    memory: Plain,
    _spare: [Plain; 2],
    _domain: Arc<Domain>,
    random: fastrand::Rng,
}

impl Twins {
    /// The QP is connected to itself, or with `peer` 1 to another.
    fn new(seed: u64, peer: usize) -> Self {
        let names = std::env::var("SPINLANE_TEST_NICS").unwrap_or("mlx5_0".into());
        let context = Context::open(names.split(',').next().unwrap()).unwrap();
        let (mlx5, port) = (Mlx5::of(&context).unwrap(), context.port(1).unwrap());
        let domain = Arc::new(Domain::new(context).unwrap());
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let pair =
            PairShape { send_depth: 32, receive_depth: 16, inline_bytes: INLINE_BYTES, access };
        let shape = Shape { cookie: 1, port: 1, partition_index: 0, pairs: vec![pair; 2] };
        let mut queues = RealQueues::new(domain.clone(), &shape).unwrap();
        let gid = port.gids.iter().find(|gid| Some(gid.index) == port.chosen_gid).unwrap();
        let route = GlobalRoute { gid_index: gid.index, peer_gid: gid.value, traffic_class: 0 };
        let path = Path {
            port: 1,
            peer_number: queues.number(peer),
            peer_lid: port.lid,
            global: (port.link_layer == LinkLayer::Ethernet).then_some(route),
            service_level: 0,
            mtu_bytes: 1024,
            first_packet: 0,
            peer_first_packet: 0,
            reads_out: 8,
            reads_in: 8,
            ack_timeout: 20,
            retry_count: 6,
        };
        queues.connect(0, &path).unwrap();
        queues.connect(1, &Path { peer_number: queues.number(0), ..path }).unwrap();
        let (memory, spare) = (Plain::new(MEMORY_BYTES), [register(), Plain::new(8)]);
        let mut random = fastrand::Rng::with_seed(seed);
        // SAFETY: The objects are alive, and the memory outlives its registration.
        let (theirs, completions, region) = unsafe {
            random.fill(std::slice::from_raw_parts_mut(memory.at(0), MEMORY_BYTES / 2));
            let cq =
                CqLayout { record: spare[1].at(0), ..mlx5.cq(queues.raw_completions()).unwrap() };
            let (at, access) = (memory.at::<u8>(0), (access | Access::LOCAL_WRITE).bits());
            let region =
                ffi::ibv_reg_mr_iova2(domain.raw(), at.cast(), MEMORY_BYTES, at as _, access);
            (mlx5.qp(queues.raw_pair(0)).unwrap(), CompletionRing::new(cq).unwrap(), region)
        };
        assert!(!region.is_null());
        let sizes = [theirs.send.count, theirs.receive.count];
        let ours = PlainQp::new(queues.number(0), sizes, &spare[0], &Turn::default());
        Self {
            queues,
            theirs,
            ours,
            completions,
            region,
            memory,
            _spare: spare,
            _domain: domain,
            random,
        }
    }

    fn segment(&mut self, len: u32, is_written: bool) -> Segment {
        let half = MEMORY_BYTES / 2;
        let offset = self.random.usize(..half - len as usize) + usize::from(is_written) * half;
        // SAFETY: The registration is alive. On mlx5 its two keys are the same.
        let key = unsafe { (*self.region).lkey };
        Segment { address: self.memory.at::<u8>(offset) as u64, len, key }
    }

    fn receive(&mut self, len: u32) {
        let segments = &mut self.segment(len, true);
        let (id, segment_count) = (self.random.u64(..), i32::from(len > 0 || self.random.bool()));
        let mut request = ReceiveRequest { id, segments, segment_count, ..ReceiveRequest::EMPTY };
        // SAFETY: The request is well formed, and its memory lives as long as the QP.
        unsafe {
            self.queues.post_receive(0, &mut request).unwrap();
            assert!(self.ours.rings.receive.post(&request));
        }
    }

    /// A request at random, and how many completions it makes.
    fn request(&mut self, is_last: bool) -> (SendRequest, Segment, usize) {
        let mut request = SendRequest::EMPTY;
        let random = &mut self.random;
        (request.id, request.immediate) = (random.u64(..), random.u32(..));
        request.opcode =
            [Opcode::Write, Opcode::Read, Opcode::SendWithImmediate][random.usize(..3)];
        let is_read = request.opcode == Opcode::Read;
        let is_inline = !is_read && random.bool();
        let is_signalled = is_last || random.u8(..4) == 0;
        request.flags.set(SendFlags::INLINE, is_inline);
        request.flags.set(SendFlags::SIGNALLED, is_signalled);
        request.flags.set(SendFlags::FENCE, random.u8(..8) == 0);
        let most = [0, 40, INLINE_BYTES, if is_inline { INLINE_BYTES } else { MOST_BYTES }];
        let most = most[random.usize(..4)];
        let len = random.u32(..=most);
        request.segment_count = i32::from(len > 0 || random.bool());
        let remote = self.segment(len, !is_read);
        (request.remote_address, request.remote_key) = (remote.address, remote.key);
        let is_send = request.opcode == Opcode::SendWithImmediate;
        if is_send {
            self.receive(len);
        }
        (request, self.segment(len, is_read), usize::from(is_signalled) + usize::from(is_send))
    }

    /// Posts a chain at random, which `spoil` may change, and says how many completions it makes.
    fn post(&mut self, count: usize, spoil: impl Fn(&mut SendRequest, &mut Segment)) -> usize {
        let mut chain = Vec::from_iter((1..=count).map(|at| self.request(at == count)));
        let mut next = std::ptr::null_mut();
        for (request, segment, _) in chain.iter_mut().rev() {
            spoil(request, segment);
            (request.segments, request.next) = (segment, next);
            next = request;
        }
        // SAFETY: The chain is well formed, and its memory lives as long as the QP.
        unsafe {
            self.queues.post_send(0, next).unwrap();
            assert!(self.ours.rings.send.post(next));
        }
        chain.iter().map(|entry| entry.2).sum()
    }

    /// A lone message, which libmlx5 gets as a slot would hold it.
    fn send(&mut self) -> usize {
        let mut payload = vec![0; self.random.usize(..=INLINE_BYTES as usize - 12)];
        self.random.fill(&mut payload);
        let (head, immediate, id) = (self.random.u64(..), self.random.u32(..), self.random.u64(..));
        let mut slot = [&head.to_ne_bytes()[..], &payload].concat();
        slot.resize(slot.len().next_multiple_of(8), 0);
        self.receive(slot.len() as u32);
        let mut segment = Segment { address: slot.as_ptr() as u64, len: slot.len() as u32, key: 0 };
        let mut request = SendRequest::EMPTY;
        (request.id, request.opcode) = (id, Opcode::SendWithImmediate);
        (request.segments, request.segment_count) = (&raw mut segment, 1);
        (request.flags, request.immediate) =
            (SendFlags::INLINE | SendFlags::SIGNALLED, immediate.to_be());
        // SAFETY: The request is well formed, and inline.
        unsafe {
            self.queues.post_send(0, &mut request).unwrap();
            let ring = &mut self.ours.rings.send;
            assert!(ring.send(head, &payload, immediate, (id, true)) || ring.post(&request));
        }
        2
    }

    #[track_caller]
    fn compare_rings(&self, case: &str) {
        let QpLayout { send, receive, records, .. } = self.theirs;
        let parts = [
            ("send queues", send.start, &self.ours.send),
            ("receive queues", receive.start, &self.ours.receive),
            ("records", records.cast(), &self.ours.records),
        ];
        for (name, theirs, ours) in parts {
            // SAFETY: The NIC only reads these, and ours are as long.
            let theirs = unsafe { from_raw_parts(theirs, ours.bytes().len()) };
            assert!(theirs == ours.bytes(), "{case}: the {name} differ");
        }
    }

    /// Takes each completion both ways, and returns their statuses.
    fn complete(&mut self, count: usize, case: &str) -> Vec<u32> {
        let start = Instant::now();
        let take = |_| {
            while !self.completions.has_next() {
                assert!(start.elapsed() < Duration::from_secs(60), "{case}: no completion");
                std::thread::yield_now();
            }
            let [mut ours, mut theirs] = [[Completion::default()]; 2];
            let pairs = std::slice::from_mut(&mut self.ours.rings);
            // SAFETY: The memory lives as long as the QP.
            assert_eq!(unsafe { self.completions.poll(pairs, &mut ours) }, Some(1), "{case}");
            assert_eq!(self.queues.poll(&mut theirs), Some(1), "{case}");
            let is_receive = theirs[0].status == 0 && theirs[0].opcode == Completion::RECEIVED;
            let [ours, theirs] = [ours, theirs].map(|[done]| {
                let received =
                    is_receive.then_some((done.opcode, done.len, done.flags & 2, done.immediate));
                (done.id, done.status, done.vendor_error, received)
            });
            assert_eq!(ours, theirs, "{case}");
            ours.1
        };
        (0..count).map(take).collect()
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        // SAFETY: The registration is ours.
        unsafe { ffi::ibv_dereg_mr(self.region) };
    }
}

mod on_verbs_on_mlx5 {
    use super::*;

    /// It takes more than 65,536 blocks, so the index wraps too.
    #[test]
    #[ignore = "needs an mlx5 device"]
    fn wqes_records_and_completions_equal_those_of_libmlx5() {
        let seed = std::env::var("SPINLANE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
        let (mut twins, mut requests) = (Twins::new(seed, 0), 0);
        while requests < 66_000 {
            let case = format!("seed {seed}, after {requests} requests");
            let (mut completions, mut posted) = (0, 0);
            // One wait for all, since another process may have to play the NIC.
            while posted < 12 {
                let count = twins.random.usize(..=4);
                completions += if count == 0 { twins.send() } else { twins.post(count, |_, _| ()) };
                posted += count.max(1);
                twins.compare_rings(&case);
            }
            assert!(twins.complete(completions, &case).iter().all(|&status| status == 0), "{case}");
            requests += posted;
        }
    }

    #[test]
    #[ignore = "needs an mlx5 device"]
    fn failures_and_flushes_equal_those_of_libmlx5() {
        const LOCAL_PROTECTION: u32 = 4;
        const REMOTE_ACCESS: u32 = 10;
        for (seed, status) in (0..).zip([LOCAL_PROTECTION, REMOTE_ACCESS]) {
            let mut twins = Twins::new(seed, 1);
            let good = twins.segment(8, true);
            twins.receive(8);
            twins.post(3, |request, segment| {
                (request.opcode, request.flags) = (Opcode::Write, SendFlags::empty());
                (request.segment_count, *segment) = (1, good);
                (request.remote_address, request.remote_key) = (good.address, good.key);
                *if status == REMOTE_ACCESS {
                    &mut request.remote_key
                } else {
                    &mut segment.key
                } ^= 1;
            });
            let receives = usize::from(twins.ours.records.bytes()[3]);
            let statuses = twins.complete(3 + receives, "a bad key");
            assert!(statuses.contains(&status), "{statuses:?}");
            assert!(statuses.iter().all(|found| [status, Completion::FLUSHED].contains(found)));
        }
    }
}
