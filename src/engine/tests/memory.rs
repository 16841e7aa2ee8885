//! Registration, on the fake NIC where a NIC matters.

#![allow(unsafe_code)]

use std::os::fd::AsFd;

use super::super::mrs::{Role, directly};
use super::*;

/// A region, and whether its owner has been dropped.
pub(super) fn witnessed(engine: &Engine) -> (Region, impl Fn() -> bool + use<>) {
    let (mut bytes, (witness, is_dropped)) = (vec![0; 64], Witness::new());
    // SAFETY: The vector moves into the owner.
    (unsafe { engine.register(bytes.as_mut_ptr(), 64, (bytes, witness)) }.unwrap(), is_dropped)
}

#[test]
fn an_owner_goes_after_its_region_and_its_grants() {
    let (client, server) = (start(builder()), start(listening()));
    let (peer, _) = join(&client, &server);
    let (region, is_dropped) = witnessed(&client);
    let (_grant, clone) = (peer.grant(&region, Rights::WRITE).unwrap(), region.clone());
    drop(region);
    assert!(!is_dropped());
    drop(clone);
    eventually("the owner is dropped", is_dropped);
}

#[test]
fn a_region_outlives_its_engine() {
    let engine = start(builder());
    let ((region, is_dropped), adopted) = (witnessed(&engine), engine.adopt(*b"kept").unwrap());
    drop(engine);
    let mut bytes = [0; 4];
    adopted.read(0, &mut bytes).unwrap();
    assert_eq!((&bytes, is_dropped()), (b"kept", false));
    drop(region);
    assert!(is_dropped());
}

#[test]
fn an_owner_that_blocks_or_panics_stops_nothing() {
    struct Awkward(std::sync::mpsc::Receiver<()>);
    impl Drop for Awkward {
        fn drop(&mut self) {
            let _ = self.0.recv();
            panic!("as the test intends");
        }
    }
    let (engine, (unblock, blocked)) = (start(listening()), std::sync::mpsc::channel());
    // SAFETY: The range is empty.
    drop(unsafe { engine.register(std::ptr::null_mut(), 0, Awkward(blocked)) }.unwrap());
    let (_, is_dropped) = witnessed(&engine);
    join(&start(builder()), &engine);
    drop(unblock);
    eventually("the next owner is dropped", is_dropped);
}

#[test]
fn bad_memory_and_bad_pools_are_refused() {
    static CONSTANT: [u8; 4] = *b"text";
    let engine = start(builder().set("max_regions", "1").unwrap());
    let invalid = ErrorKind::InvalidInput;
    // SAFETY: The range is refused, or only read.
    unsafe {
        assert_error(engine.register(std::ptr::null_mut(), 8, ()), invalid, &["nothing is mapped"]);
        assert_error(engine.register(CONSTANT.as_ptr().cast_mut(), 4, ()), invalid, &["writable"]);
        assert_error(engine.pool_in(std::ptr::null_mut(), 8, 16, ()), invalid, &["0 slots"]);
        let region = engine.register_read_only(CONSTANT.as_ptr(), 4, ()).unwrap();
        assert_error(region.write(0, b"x"), ErrorKind::Rejected(Rejection::ReadOnly), &[]);
        assert_error(engine.allocate(1, Place::Host), ErrorKind::Limit, &["max_regions"]);
    }
    assert_error(engine.pool(0, 8, Place::Host), invalid, &[]);
    assert_error(engine.pool(8, 0, Place::Host), invalid, &[]);
    assert_error(engine.pool(2, usize::MAX, Place::Host), invalid, &["1 TiB"]);
    assert_error(engine.pool(1 << 24, 1 << 39, Place::Host), ErrorKind::OutOfMemory, &[]);
    assert_error(engine.allocate(u64::MAX, Place::Host), ErrorKind::OutOfMemory, &[]);
    assert!(engine.allocate(8, Place::Gpu(99)).is_err());
    assert_eq!(engine.pool(3, 8, Place::Host).unwrap().available(), 3);
}

#[test]
fn segments_merge_count_as_one_region_and_are_each_checked() {
    static CONSTANT: [u8; 4] = *b"text";
    let engine = start(builder().set("max_regions", "1").unwrap());
    let mut bytes: Vec<u8> = (0..100).collect();
    let start = bytes.as_mut_ptr();
    let at = |offset| start.wrapping_add(offset);
    let (null, invalid) = (std::ptr::null_mut(), ErrorKind::InvalidInput);
    // SAFETY: Each list is refused, or lies in memory that outlives its region.
    unsafe {
        let (witness, is_dropped) = Witness::new();
        let refused = engine.register_segments(&[(start, 8), (null, 8)], witness);
        assert_error(refused, invalid, &["nothing is mapped at 0x0"]);
        assert!(is_dropped());
        let constant = (CONSTANT.as_ptr().cast_mut(), 4);
        assert_error(engine.register_segments(&[(start, 8), constant], ()), invalid, &["writable"]);
        assert_error(
            engine.register_segments(&[(start, 8), (at(8), u64::MAX)], ()),
            invalid,
            &["overflows"],
        );
        let too_many = vec![(start, 1); Region::MAX_SEGMENTS + 1];
        assert_error(engine.register_segments(&too_many, ()), ErrorKind::Limit, &["at most"]);
        for nothing in [&[][..], &[(null, 0), (start, 0)]] {
            let region = engine.register_segments(nothing, ()).unwrap();
            assert_eq!((region.len(), region.segments().count()), (0, 0));
        }

        let region = engine.register_segments_read_only(&[(CONSTANT.as_ptr(), 4), (at(65), 2)], ());
        let (region, mut found) = (region.unwrap(), [0; 5]);
        region.read(1, &mut found).unwrap();
        assert_eq!(&found, b"extAB");
        assert_error(region.write(5, b"x"), ErrorKind::Rejected(Rejection::ReadOnly), &[]);
        drop(region);

        let given = [(null, 0), (at(10), 5), (null, 0), (at(15), 5), (start, 12)];
        let region = engine.register_segments(&given, ()).unwrap();
        assert_eq!(Vec::from_iter(region.segments()), [(at(10), 10), (start, 12)]);
        assert_eq!((region.as_ptr(), region.len()), (at(10), 22));
        // Bytes 10 and 11 are in both segments.
        let twice = LocalCopy::reduce(&region, &region, Reduce::Sum, Element::U8).run();
        assert_error(twice, invalid, &["share bytes"]);
        assert_error(
            LocalCopy::new(region.slice(..2), region.slice(20..)).run(),
            invalid,
            &["overlaps"],
        );
    }
}

#[test]
fn copies_and_operations_may_race_for_the_same_bytes() {
    const LEN: usize = 20_000;
    let engine = start(builder());
    let (region, me) = (engine.adopt(vec![1; LEN]).unwrap(), engine.myself().unwrap());
    let (threes, grant) = (engine.adopt(vec![3; LEN]).unwrap(), me.grant(&region, Rights::WRITE));
    let (remote, mut port) =
        (me.import(grant.as_ref().unwrap().descriptor()).unwrap(), engine.port(1).unwrap());
    let race = |value| {
        let mut found = vec![0; LEN];
        region.write(0, &vec![value; LEN]).unwrap();
        LocalCopy::reduce(&threes, &region, Reduce::Max, Element::U8).run().unwrap();
        region.read(0, &mut found).unwrap();
        assert!(found.iter().all(|byte| (1..=3).contains(byte)));
    };
    thread::scope(|scope| {
        scope.spawn(|| (0..100).for_each(|_| race(1)));
        for _ in 0..100 {
            let token = port.submit(Write::new(&threes, &remote)).unwrap();
            race(2);
            port.finish(token).unwrap();
        }
    });
}

#[test]
fn host_memory_is_on_every_nic_that_takes_it() {
    let tight = FakeSpec { locked_limit_bytes: Some(1 << 20), ..FakeSpec::default() };
    let fabric = Fabric::new(&[("wide", FakeSpec::default()), ("tight", tight)]);
    let registrations = || fabric.fake.live().registrations;
    let engine = fabric.start(builder(), &["wide", "tight"]);
    let small = engine.allocate(4096, Place::Host).unwrap();
    assert_eq!(
        (small.nic_refusal(), small.memory().lkeys.nics(), registrations()),
        (None, 0b11, 2)
    );
    drop(small);
    eventually("it is deregistered", || registrations() == 0);
    let large = engine.allocate(2 << 20, Place::Host).unwrap();
    assert!(large.nic_refusal().unwrap().contains("tight: the locked-memory limit is 1 MiB"));
    assert_eq!((large.memory().lkeys.nics(), registrations()), (0b01, 1));

    let verbs = || builder().transport(Transport::Verbs);
    fabric.start(verbs(), &["wide", "tight"]).allocate(2 << 20, Place::Host).unwrap();
    let strict = fabric.start(verbs(), &["tight"]);
    assert_error(strict.allocate(2 << 20, Place::Host), ErrorKind::LockedMemory, &["ulimit -l"]);
    // Each fits only once the one before it has been released.
    (0..20).for_each(|_| drop(strict.allocate(768 << 10, Place::Host).unwrap()));
}

#[test]
fn gpu_memory_goes_by_dma_buf_then_by_peermem_and_each_refusal_is_kept() {
    let spec = |has_dma_buf, has_peer_memory| FakeSpec {
        has_dma_buf,
        has_peer_memory,
        ..FakeSpec::default()
    };
    let fabric = Fabric::new(&[
        ("new", spec(true, false)),
        ("old", spec(false, true)),
        ("bare", spec(false, false)),
    ]);
    let engine = fabric.start(builder(), &["new", "old", "bare"]);
    let pages = crate::sys::os::memory::Mapping::anonymous(8192).unwrap();
    let range = pages.range().0..pages.range().0 + 8192;
    fabric.fake.declare_gpu(range.clone());
    let fd = fabric.fake.export_dma_buf(range.clone()).unwrap();
    let no_export = Error::new(ErrorKind::Unsupported, "export it", "the worker is too old");
    let register = |nics: std::ops::Range<usize>, dma_buf| {
        // SAFETY: The pages outlive the registrations, which end here.
        let one = |nic| unsafe { directly(nic, (range.start + 100, 5000), dma_buf, Role::Region) };
        let made: Result<Vec<_>> = engine.control.nics[nics].iter().map(one).collect();
        made.map(|all| {
            all.iter().map(|each| each.remote().address - range.start).collect::<Vec<_>>()
        })
    };
    assert_eq!(register(0..2, Ok((fd.as_fd(), 100))).unwrap(), [100, 100]);
    assert_eq!(register(1..2, Err(&no_export)).unwrap(), [100]);
    let words = ["too old", "load the nvidia-peermem"];
    assert_error(register(0..1, Err(&no_export)), ErrorKind::Unsupported, &words);
    let words = ["on bare", "dma-buf needs Linux", "load the nvidia-peermem"];
    assert_error(register(0..3, Ok((fd.as_fd(), 100))), ErrorKind::Unsupported, &words);
    assert_eq!(fabric.fake.live().registrations, 0);
}

mod on_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn segments_are_of_one_device_and_merge_only_within_an_allocation() {
        let engine = start(builder());
        let all = [(); 8].map(|()| engine.allocate(2 << 20, Place::Gpu(0)).unwrap());
        let mut whole = all.each_ref().map(|region| (region.as_ptr(), region.len()));
        whole.sort_unstable();
        let halves = whole.map(|(at, len)| [(at, len / 2), (at.wrapping_add(1 << 20), len / 2)]);
        let mut host = [0; 8];
        // SAFETY: The regions own the memory, and the other list is refused.
        unsafe {
            let region = engine.register_segments(halves.as_flattened(), all).unwrap();
            assert_eq!(
                (Vec::from_iter(region.segments()), region.place()),
                (whole.into(), Place::Gpu(0))
            );
            let mixed = engine.register_segments(&[whole[0], (host.as_mut_ptr(), 8)], ());
            assert_error(mixed, ErrorKind::InvalidInput, &["on GPU 0, and segment 1 on the host"]);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_that_no_nic_reaches_is_staged_unless_gpudirect_is_required() {
        let bare = FakeSpec { has_dma_buf: false, has_peer_memory: false, ..FakeSpec::default() };
        let fabric = Fabric::new(&[("bare", bare)]);
        fabric.fake.declare_gpu(0..u64::MAX);
        let region = fabric.start(builder(), &["bare"]).allocate(4096, Place::Gpu(0)).unwrap();
        assert!(region.nic_refusal().unwrap().contains("nvidia-peermem"));
        for nics in [&["bare"][..], &[]] {
            let strict = fabric.start(builder().require_gpudirect(true), nics);
            assert_error(
                strict.allocate(4096, Place::Gpu(0)),
                ErrorKind::Unsupported,
                &["GPUDirect"],
            );
        }
    }
}

#[test]
fn a_hundred_thousand_buffers_need_no_setting() {
    const COUNT: usize = 100_000;
    let (client, server) = (start(builder()), start(listening()));
    let (to_server, to_client) = join(&client, &server);
    let mut bytes = vec![0u8; COUNT];
    let first = bytes.as_mut_ptr();
    let ranges = Vec::from_iter((0..COUNT).map(|at| (first.wrapping_add(at), 1)));
    // SAFETY: The vector moves into the owner, and is reached only through the regions.
    let regions = unsafe { server.register_each(&ranges, Arc::new(bytes)) }.unwrap();
    let grant = |region| to_client.grant(region, Rights::WRITE).unwrap();
    let grants = Vec::from_iter(regions.iter().map(grant));
    let (source, mut port) = (client.adopt([7]).unwrap(), client.port(1).unwrap());
    let last = to_server.import(grants[COUNT - 1].descriptor()).unwrap();
    run(&mut port, Write::new(&source, &last)).unwrap();
    let mut got = [[9]; 2];
    regions[COUNT - 2].read(0, &mut got[0]).and(regions[COUNT - 1].read(0, &mut got[1])).unwrap();
    assert_eq!(got, [[0], [7]]);
}

#[test]
fn each_range_gets_the_rights_that_the_process_has() {
    static CONSTANT: [u8; 4] = [1, 2, 3, 4];
    let (engine, mut bytes) = (start(builder()), vec![0u8; 4]);
    let mut ranges = vec![(CONSTANT.as_ptr().cast_mut(), 4), (bytes.as_mut_ptr(), 4)];
    let owner = Arc::new(bytes);
    // SAFETY: One range is static, and the owner keeps the other.
    let regions = unsafe { engine.register_each(&ranges, owner.clone()) }.unwrap();
    assert_eq!(Vec::from_iter(regions.iter().map(Region::is_read_only)), [true, false]);
    ranges.push((std::ptr::without_provenance_mut(8), 4));
    // SAFETY: As above, and the last is refused.
    let refused = unsafe { engine.register_each(&ranges, owner) };
    assert_error(refused, ErrorKind::InvalidInput, &["nothing is mapped"]);
}
