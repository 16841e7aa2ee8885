//! The kernel that builds plans, on the CPU and on a GPU, beside the host's builder of WQEs.

use super::{eventually, gpu};
use crate::error::{ErrorKind, Fault};
use crate::gpu::builds::{Builds, DEPTH};
use crate::gpu::testkit::{self, Allocator};
use crate::memory::Pages;
use crate::memory::batch::Piece;
use crate::memory::plan::late::{self, Frame};
use crate::memory::plan::{Budget, Cursor, Shape};
use crate::sys::verbs::mlx5::Turn;
use crate::sys::verbs::mlx5::tests::{PlainQp, register};
use crate::sys::verbs::work::{Opcode, Segment, SendFlags, SendRequest};

const WHOLE: Budget = Budget { bytes: 1 << 50, index_bytes: 1 << 30, shared: false };
const MAX_COUNT: u32 = 1500;

/// Makes one build of these lists and this count, and waits for it.
type Run<'a> = &'a dyn Fn(&Builds, [&[u32]; 2], u32);

fn pieces(shape: &Shape) -> Vec<Piece> {
    shape.batches(WHOLE).flat_map(|batch| batch.pieces()).collect()
}

fn take(builds: &Builds) -> (u64, Result<&Shape, Fault>) {
    let number = builds.submit().unwrap();
    assert!(builds.trigger.value() > number);
    // SAFETY: The build has ended, and tests look at the plan before they end its transfer.
    (number, unsafe { builds.take(number) })
}

/// One ring gets the kernel's WQEs, and the other a request for each piece of the host's own plan.
fn wqes_equal_the_hosts(run: Run<'_>) {
    let mut random = fastrand::Rng::with_seed(1);
    for case in 0..24 {
        let (opcode, len) = ([Opcode::Write, Opcode::Read][case % 2], random.u64(1..1 << 20));
        let [a, b, c, d] = [(); 4].map(|()| random.u64(..1 << 22));
        let pages = Pages::new(len).strides(a, b).layers(random.u32(1..=3), c << 20, d << 20);
        let frame = Frame::new(pages, MAX_COUNT, [1 << 44; 2]).unwrap();
        let count = [0, 1, MAX_COUNT, random.u32(..MAX_COUNT)][case / 2 % 4];
        let lists = frame.highest.map(|highest| {
            Vec::from_iter(
                (0..count).map(|at| if at == 0 { highest } else { random.u32(..=highest) }),
            )
        });
        let addresses = [(); 2].map(|()| random.u64(..1 << 63));
        let builds = Builds::new(frame, opcode, Some(addresses)).unwrap();
        run(&builds, [&lists[0], &lists[1]], count);
        let shape = take(&builds).1.unwrap();
        let plan = pages.plan(&lists[0], &lists[1]).unwrap();
        assert!(
            pieces(shape) == pieces(&plan.0) && shape.reach.bytes == plan.bytes(),
            "case {case}"
        );

        let (register, qpn, keys) =
            (register(), random.u32(..1 << 24), [(); 2].map(|()| random.u32(..)));
        let [mut ours, mut hosts] =
            [(); 2].map(|()| PlainQp::new(qpn, [8192, 1], &register, &Turn::default()));
        let (mut cursor, mut left) = (Cursor::default(), plan.bytes());
        while left > 0 {
            let start = cursor;
            let batch = shape.cut(&mut cursor, Budget { bytes: 97 * len, ..WHOLE });
            left -= batch.bytes();
            let mut wqes = late::wqes(shape, start, batch).iter().copied();
            // SAFETY: No NIC runs either ring.
            let posted =
                unsafe { ours.rings.send.post_rdma(usize::MAX, keys, |_| 0, || wqes.next()) };
            assert_eq!(posted, batch.count());
            for (left, piece) in (0..posted).rev().zip(batch.pieces()) {
                let ends = [addresses[0] + piece.source, addresses[1] + piece.destination];
                let [local, remote] =
                    if opcode == Opcode::Read { [ends[1], ends[0]] } else { ends };
                let mut segment = Segment { address: local, len: len as u32, key: keys[0] };
                let mut request = SendRequest::EMPTY;
                (request.segments, request.segment_count) = (&raw mut segment, 1);
                (request.opcode, request.remote_address, request.remote_key) =
                    (opcode, remote, keys[1]);
                request.flags.set(SendFlags::SIGNALLED, left == 0);
                // SAFETY: As above.
                assert!(unsafe { hosts.rings.send.post(&request) });
            }
        }
        assert!(ours.send.bytes() == hosts.send.bytes(), "case {case}: the WQEs differ");
        assert_eq!(ours.records.bytes(), hosts.records.bytes());
    }
}

/// Ten pages in the source and twenty in the destination, in the second of two layers.
fn small() -> Builds {
    let pages = Pages::new(100).layers(2, 5000, 7000);
    Builds::new(Frame::new(pages, MAX_COUNT, [6099, 9000]).unwrap(), Opcode::Write, Some([1, 2]))
        .unwrap()
}

fn one_number_out_of_bounds_refuses_the_build(run: Run<'_>) {
    let (builds, last) = (small(), MAX_COUNT as usize - 1);
    let outcome = |side: usize, at: usize, page, count| {
        let mut lists = [vec![9; MAX_COUNT as usize], vec![19; MAX_COUNT as usize]];
        lists[side][at] = page;
        run(&builds, [&lists[0], &lists[1]], count);
        let (number, shape) = take(&builds);
        let bytes = shape.map(|shape| shape.reach.bytes);
        builds.end(number);
        bytes
    };
    for at in [0, 3, 1024, last] {
        for (side, page) in [(0, 10), (1, 20), (0, -1i32 as u32), (1, 1 << 31)] {
            assert_eq!(outcome(side, at, page, MAX_COUNT), Err(Fault::OutOfRange));
            assert_eq!(outcome(side, at, page, at as u32), Ok(200 * at as u64));
        }
    }
    for count in [MAX_COUNT + 1, u32::MAX] {
        assert_eq!(outcome(0, 0, 0, count), Err(Fault::OutOfRange));
    }
}

fn a_build_leaves_a_place_that_is_in_use_alone(run: Run<'_>) {
    let builds = small();
    let build = |page| run(&builds, [&[page], &[page]], 1);
    let page = |shape: Result<&Shape, Fault>| shape.map(|shape| pieces(shape)[0].source / 100);
    (0..=DEPTH as u32).for_each(build);
    let taken = Vec::from_iter((0..DEPTH).map(|_| take(&builds)));
    assert!(taken.iter().all(|&(number, shape)| page(shape) == Ok(number)));
    // Only the first frees the next place.
    builds.end(1);
    assert_eq!(builds.submit(), None);
    builds.end(0);
    build(7);
    assert_eq!([(); 2].map(|()| page(take(&builds).1)), [Err(Fault::Overrun), Ok(7)]);
}

fn on_cpu(builds: &Builds, lists: [&[u32]; 2], count: u32) {
    testkit::run_build_on_cpu(builds, lists, count);
}

fn on_a_gpu(case: fn(Run<'_>)) {
    const LIST_BYTES: u64 = 4 * MAX_COUNT as u64;
    let (_device, _turn) = gpu();
    let stream = testkit::stream().unwrap();
    let memory = Allocator::Middle.allocate(2 * LIST_BYTES as usize + 4).unwrap();
    let places = [0, 1, 2].map(|list| memory + list * LIST_BYTES);
    case(&|builds, [source, destination], count| {
        let before = builds.trigger.value();
        // SAFETY: The memory is ours, and the kernel has finished on return.
        unsafe {
            for (place, words) in places.into_iter().zip([source, destination, &[count]]) {
                testkit::write(place, zerocopy::IntoBytes::as_bytes(words)).unwrap();
            }
            builds.launch(stream, places).unwrap();
        }
        // As a poller does, which waits for no stream.
        eventually(|| builds.trigger.value() > before || testkit::is_idle(stream).unwrap());
    });
}

macro_rules! both_ways {
    ($($case:ident),+) => {
        mod with_no_gpu {$(
            #[test]
            fn $case() {
                super::$case(&super::on_cpu);
            }
        )+}

        mod on_gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $case() {
                super::on_a_gpu(super::$case);
            }
        )+}
    };
}

both_ways!(
    wqes_equal_the_hosts,
    one_number_out_of_bounds_refuses_the_build,
    a_build_leaves_a_place_that_is_in_use_alone
);

#[test]
fn a_plan_that_can_hold_nothing_or_too_much_is_refused() {
    let refusal = |pages, max_count, lens| {
        let builds =
            Frame::new(pages, max_count, lens).and_then(|it| Builds::new(it, Opcode::Write, None));
        builds.err().map(|error| (error.kind(), error.to_string()))
    };
    let pages = Pages::new(100);
    for (pages, max_count, lens, kind, words) in [
        (pages, 0, [100; 2], ErrorKind::InvalidInput, "no page"),
        (Pages::new(0), 1, [100; 2], ErrorKind::InvalidInput, "length"),
        (pages, 1, [100, 99], ErrorKind::InvalidInput, "its destination has 99 bytes"),
        (pages.layers(2, 1, 0), 1, [100; 2], ErrorKind::InvalidInput, "page 0 reaches 101"),
        (pages.layers(3, u64::MAX, 0), 1, [100; 2], ErrorKind::InvalidInput, "overflows"),
        (pages.layers(2, 0, 0), (1 << 19) + 1, [100; 2], ErrorKind::Limit, "1048576 pages"),
    ] {
        let found = refusal(pages, max_count, lens);
        assert!(found.as_ref().is_some_and(|it| it.0 == kind && it.1.contains(words)), "{found:?}");
    }
    assert_eq!(refusal(pages.strides(0, 0), 1 << 20, [100; 2]), None);
}

#[test]
#[ignore = "needs a GPU"]
fn lists_that_a_kernel_cannot_read_are_refused_on_gpu() {
    let (device, _turn) = gpu();
    let (builds, stream) = (small(), testkit::stream().unwrap());
    let (memory, host) = (device.allocate(2 << 20).unwrap(), vec![0u32; MAX_COUNT as usize]);
    let good = memory.address();
    for bad in [0, host.as_ptr() as u64, good + 2, good + (2 << 20) - 4] {
        // SAFETY: Nothing is launched.
        let error = unsafe { builds.launch(stream, [good, bad, good]) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
}
