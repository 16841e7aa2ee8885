//! Regions that grow, and those that are longer than an MR. On the fake NIC.

#![allow(unsafe_code)]

use super::keys::{BYTES, Two, whole};
use super::*;

/// Adds a range of `arena`, which is never written by reference.
fn grow(
    engine: &Engine,
    region: &Region,
    arena: &Arc<Vec<u8>>,
    at: usize,
    len: u64,
) -> Result<Region> {
    // SAFETY: The arena is the owner.
    unsafe { engine.grow(region, &[(arena.as_ptr().add(at).cast_mut(), len)], arena.clone()) }
}

#[test]
fn a_region_longer_than_an_mr_stays_one_segment_and_takes_every_nic() {
    let two =
        Two::limited(|spec| spec.limits.max_registration_bytes = BYTES - 1, &["a1", "b0"], LONG);
    let mut ends = two.ends(whole);
    for region in &ends.regions {
        assert_eq!((region.nic_refusal(), region.segments().count()), (None, 1));
    }
    assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
    assert!(two.bytes().iter().all(|&bytes| bytes > 0));
    assert_eq!(two.fabric.fake.take_violations(), []);
}

#[test]
fn growing_registers_only_what_is_new_and_so_does_a_reopened_nic() {
    let two = Two::new(&[]);
    let registrations = || two.fabric.fake.live().registrations;
    let (before, arena) = (registrations(), Arc::new(vec![0; 200_000]));
    let mut old = two.ends(whole);
    let mut new = two.ends(|engine| {
        let side = usize::from(!std::ptr::eq(engine, &two.engines[0]));
        let longer = grow(engine, &old.regions[side], &arena, side * 100_000, 30_000).unwrap();
        grow(engine, &longer, &arena, side * 100_000 + 30_000, 70_000).unwrap()
    });
    assert_eq!((new.regions[0].len(), new.regions[0].segments().count()), (BYTES + 100_000, 2));
    for side in [0, 1] {
        // Three ranges, on each of four NICs.
        assert_eq!(registrations(), before + 12);
        assert_eq!([old.round_trip(), new.round_trip()], [[Path::Rdma; 2]; 2]);
        two.engines[side].control.renew_keys(0, || {});
        eventually("the peer has heard", || two.peers[1 - side].state.keys.renewals() == 1);
    }
    assert_eq!(registrations(), before + 12);
    assert_eq!([old.round_trip(), new.round_trip()], [[Path::Rdma; 2]; 2]);
    drop(old);
    assert_eq!(new.round_trip(), [Path::Rdma; 2]);
    drop(new);
    eventually("all is released", || registrations() == before && Arc::strong_count(&arena) == 1);
    assert_eq!(two.fabric.fake.take_violations(), []);
}

#[test]
fn a_region_that_keeps_growing_counts_once() {
    let engine = Fabric::new(&[]).start(builder().set("max_regions", "3").unwrap(), &[]);
    let arena = Arc::new(vec![0; 1000]);
    let mut region = engine.allocate(0, Place::Host).unwrap();
    for at in 0..1000 {
        region = grow(&engine, &region, &arena, at, 1).unwrap();
    }
    assert_eq!(Vec::from_iter(region.segments()), [(arena.as_ptr().cast_mut(), 1000)]);
}

#[test]
fn what_cannot_grow_says_why_and_keeps_no_owner() {
    let two = Two::new(&[]);
    let ([engine, other], arena) = (&two.engines, Arc::new(vec![0; 10]));
    let region = engine.allocate(8, Place::Host).unwrap();
    assert_eq!(grow(engine, &region, &arena, 0, 0).unwrap().len(), 8);
    let foreign = ErrorKind::Rejected(crate::Rejection::ForeignHandle);
    assert_error(grow(other, &region, &arena, 0, 10), foreign, &[]);
    // SAFETY: The range is checked before it is used.
    let unmapped = unsafe { engine.grow(&region, &[(8 as *mut u8, 8)], arena.clone()) };
    assert_error(unmapped, ErrorKind::InvalidInput, &[]);

    // SAFETY: The bytes are static.
    let fixed = unsafe { engine.register_read_only(b"fixed".as_ptr(), 5, ()) }.unwrap();
    let longer = grow(engine, &fixed, &arena, 0, 10).unwrap();
    assert_error(longer.write(7, &[1]), ErrorKind::Rejected(crate::Rejection::ReadOnly), &[]);
    drop(longer);

    region.close(LONG).unwrap();
    assert_error(grow(engine, &region, &arena, 0, 10), ErrorKind::InvalidInput, &["closed"]);
    eventually("the owners have gone", || Arc::strong_count(&arena) == 1);
}
