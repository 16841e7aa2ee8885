//! Local copies and reductions between every pair of places, against a model.

use std::sync::Arc;
use std::time::Duration;

use super::{DIRECT, LocalCopy};
use crate::error::{ErrorKind, Rejection, Result};
use crate::gpu::testkit::{self, Allocator, Graph};
use crate::gpu::tests::{eventually, gpu, random_bytes};
use crate::gpu::{Latch, locate};
use crate::memory::batch::Batch;
use crate::memory::id::Id;
use crate::memory::region::{Keeper, Memory};
use crate::memory::{Pages, Plan, Region, Spot};
use crate::reduce::{Element, Reduce, reference};
use crate::sys::os::fork;
use crate::sys::os::memory::Mapping;

/// More than two bounce buffers.
const BYTES: u64 = 9 << 20;

struct Owner<T>(T);

impl<T: Send + Sync + 'static> Keeper for Owner<T> {
    /// Less than a copy, so that each part is used again.
    fn staging_bytes(&self) -> u64 {
        4 << 20
    }
}

fn region(address: u64, writable: bool, owner: impl Send + Sync + 'static) -> Region {
    Region::new(Arc::new(Memory {
        engine: 0,
        fork: fork::generation(),
        id: Id(0),
        start: Spot { address, place: locate(address, BYTES).unwrap() },
        site: crate::topology::ANYWHERE,
        segments: None,
        len: BYTES,
        writable,
        exportable: false,
        mrs: None,
        lkeys: Default::default(),
        rkeys: Default::default(),
        refusal: None,
        grants: Default::default(),
        keeper: Box::new(Owner(owner)),
    }))
}

fn host_with(writable: bool, owner: impl Send + Sync + 'static) -> Region {
    let mapping = Mapping::anonymous(BYTES as usize).unwrap();
    region(mapping.span().ptr as u64, writable, (mapping, owner))
}

fn host() -> Region {
    host_with(true, ())
}

fn device(allocator: Allocator) -> Region {
    region(allocator.allocate(BYTES as usize).unwrap(), true, ())
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; BYTES as usize];
    region.read(0, &mut bytes).map(|()| bytes).unwrap()
}

/// Runs a copy, two plans and a reduction, and compares the whole destination after each.
fn check(source: &Region, destination: &Region, run: impl Fn(LocalCopy<'_>) -> Result<()>) {
    let (theirs, before) = (random_bytes(BYTES as usize, 1), random_bytes(BYTES as usize, 2));
    source.write(0, &theirs).unwrap();
    let compare = |local: LocalCopy<'_>, model: &dyn Fn(&mut [u8])| {
        let mut expected = before.clone();
        model(&mut expected);
        destination.write(0, &before).unwrap();
        run(local).unwrap();
        assert!(contents(destination) == expected, "{local:?}");
    };
    compare(LocalCopy::new(source.slice(3..BYTES - 2), destination.slice(5..)), &|ours| {
        ours[5..].copy_from_slice(&theirs[3..BYTES as usize - 2]);
    });
    let (forward, backward): (Vec<_>, Vec<_>) = ((0..700).collect(), (0..700).rev().collect());
    let pages = Pages::new(4096).layers(3, 3 << 20, 700 * 4096).plan(&forward, &backward);
    let ranges =
        Plan::ranges([(9, 5 << 20, 77), (1, 2, (5 << 20) - 3), (0, 0, 1), (7, 6 << 20, 5)]);
    for plan in [pages.unwrap(), ranges.unwrap()] {
        compare(LocalCopy::plan(source, destination.slice(16..), &plan), &|ours| {
            for piece in plan.0.batches(DIRECT).flat_map(Batch::pieces) {
                let [from, to, len] =
                    [piece.source, 16 + piece.destination, piece.len].map(|n| n as usize);
                ours[to..][..len].copy_from_slice(&theirs[from..][..len]);
            }
        });
    }
    let (len, how) = (5 << 20, (Reduce::Sum, Element::U64));
    let (from, to) = (source.slice(8..8 + len as u64), destination.slice(..len as u64));
    compare(LocalCopy::reduce(from, to, how.0, how.1), &|ours| {
        reference::combine(how, &theirs[8..][..len], &mut ours[..len]);
    });
}

#[test]
fn host_to_host() {
    check(&host(), &host(), |local| local.run());
}

#[test]
fn one_region_may_be_both_sides_where_they_share_no_byte() {
    let region = host();
    region.write(0, b"aabbccdd").unwrap();
    LocalCopy::plan(&region, &region, &Plan::pages(2, &[0, 2], &[3, 1]).unwrap()).run().unwrap();
    LocalCopy::new(region.slice(1..3), region.slice(3..5)).run().unwrap();
    LocalCopy::reduce(region.slice(..1), region.slice(..1), Reduce::Sum, Element::U8)
        .run()
        .unwrap();
    LocalCopy::new(region.slice(4..4), region.slice(4..4)).run().unwrap();
    assert_eq!(&contents(&region)[..8], b"\xc2acaccaa");
}

#[test]
fn bad_input_is_refused_and_writes_nothing() {
    let (one, other, read_only) = (host(), host(), host_with(false, ()));
    let before = random_bytes(BYTES as usize, 1);
    one.write(0, &before).unwrap();
    let too_far = Plan::ranges([(0, 0, 1), (0, 8, 1)]).unwrap();
    let chained = Plan::pages(16, &[0, 5], &[5, 9]).unwrap();
    let inside_a_long_piece = Plan::ranges([(0, 200, 100), (10, 50, 1)]).unwrap();
    let endless = Pages::new(1).layers(u32::MAX, 0, 0).plan(&[1; 64], &[0; 64]).unwrap();
    let sum =
        |source, destination| LocalCopy::reduce(source, destination, Reduce::Sum, Element::F32);
    let cases = [
        (LocalCopy::new(other.slice(..=BYTES), &one), ErrorKind::Rejected(Rejection::LocalRange)),
        (LocalCopy::new(&other, one.slice(u64::MAX..)), ErrorKind::Rejected(Rejection::LocalRange)),
        (
            LocalCopy::plan(&other, one.slice(..8), &too_far),
            ErrorKind::Rejected(Rejection::LocalRange),
        ),
        (LocalCopy::new(&one, &read_only), ErrorKind::Rejected(Rejection::ReadOnly)),
        (LocalCopy::new(other.slice(..9), one.slice(..8)), ErrorKind::InvalidInput),
        (LocalCopy::new(one.slice(..8), one.slice(7..15)), ErrorKind::InvalidInput),
        (LocalCopy::plan(&one, &one, &chained), ErrorKind::InvalidInput),
        (LocalCopy::plan(&one, &one, &inside_a_long_piece), ErrorKind::InvalidInput),
        (LocalCopy::plan(&one, &one, &endless), ErrorKind::Limit),
        (sum(one.slice(..8), one.slice(4..12)), ErrorKind::InvalidInput),
        (sum(other.slice(..6), one.slice(..6)), ErrorKind::Rejected(Rejection::Misaligned)),
        (sum(other.slice(2..6), one.slice(..4)), ErrorKind::Rejected(Rejection::Misaligned)),
    ];
    for (local, kind) in cases {
        assert_eq!(local.run().unwrap_err().kind(), kind, "{local:?}");
    }
    assert!(contents(&one) == before);
}

#[test]
#[ignore = "needs a GPU"]
fn every_pair_of_places_on_gpu() {
    let (_device, _turn) = gpu();
    let stream = testkit::stream().unwrap();
    let places = |allocator| {
        [
            host(),
            region(testkit::allocate_pinned(BYTES as usize).unwrap(), true, ()),
            device(allocator),
        ]
    };
    let (sources, destinations) = (places(Allocator::Mapped), places(Allocator::Pooled));
    for source in &sources {
        for destination in &destinations {
            check(source, destination, |local| local.run());
            check(source, destination, |local| {
                local.run_on(stream).and_then(|()| testkit::synchronize(stream))
            });
        }
    }
    // The route between two GPUs, with one standing for both.
    check(&sources[2], &destinations[2], |local| local.check()?.across_gpus([0, 0]));
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_orders_the_call_and_keeps_its_memory_on_gpu() {
    let (_device, _turn) = gpu();
    let (stream, latch, owner) = (testkit::stream().unwrap(), Latch::new(), Arc::new(()));
    let (first, last) = (device(Allocator::Middle), device(Allocator::Middle));
    let between = host_with(true, Arc::clone(&owner));
    latch.hold(stream).unwrap();
    // SAFETY: The memory is this test's, for good.
    unsafe { testkit::fill_late(stream, first.as_ptr() as u64, BYTES, 7, Duration::ZERO) }.unwrap();
    LocalCopy::new(&first, &between).run_on(stream).unwrap();
    LocalCopy::new(&between, &last).run_on(stream).unwrap();
    drop(between);
    std::thread::sleep(Duration::from_millis(30));
    assert_eq!(Arc::strong_count(&owner), 2);
    latch.release(Ok(()));
    testkit::synchronize(stream).unwrap();
    assert!(contents(&last).iter().all(|&byte| byte == 7));
    eventually(|| Arc::strong_count(&owner) == 1);

    let captured = Graph::capture(stream, || LocalCopy::new(&first, &last).run_on(stream));
    assert_eq!(captured.unwrap_err().kind(), ErrorKind::Unsupported);
}
