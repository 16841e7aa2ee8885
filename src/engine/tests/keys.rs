//! Keys belong to a pair of region and NIC. On the fake NIC.

#![allow(unsafe_code)]

use super::*;

pub(super) const BYTES: u64 = 2 << 20;

/// Engines with two rails, `a0` to `b0` and `a1` to `b1`. The tight NICs refuse [`BYTES`].
pub(super) struct Two {
    pub peers: [Peer; 2],
    pub engines: [Engine; 2],
    pub fabric: Fabric,
}

impl Two {
    pub fn new(tight: &[&str]) -> Self {
        Self::with(tight, LONG)
    }

    fn with(tight: &[&str], grace: Duration) -> Self {
        Self::limited(|spec| spec.locked_limit_bytes = Some(BYTES - 1), tight, grace)
    }

    pub fn limited(limit: fn(&mut FakeSpec), tight: &[&str], grace: Duration) -> Self {
        let spec = |name: &'static str| {
            let mut spec = FakeSpec { network: name.as_bytes()[1], ..FakeSpec::default() };
            if tight.contains(&name) {
                limit(&mut spec);
            }
            (name, spec)
        };
        let fabric = Fabric::new(&["a0", "a1", "b0", "b1"].map(spec));
        let start = |builder: Builder, nics| {
            fabric.start(builder.forbid(Transport::Shm).grace(grace), nics)
        };
        let engines = [start(builder(), &["a0", "a1"]), start(listening(), &["b0", "b1"])];
        let peers = <[Peer; 2]>::from(join(&engines[0], &engines[1]));
        eventually("both rails are up", || {
            peers.iter().all(|peer| peer.state.counters.rails_up.get() == 2)
        });
        Self { peers, engines, fabric }
    }

    /// A region at each end, the grant of the second, and its import.
    pub fn ends(&self, make: impl Fn(&Engine) -> Region) -> Ends {
        let regions = self.engines.each_ref().map(make);
        let grant = self.peers[1].grant(&regions[1], Rights::READ | Rights::WRITE).unwrap();
        let text = grant.descriptor().to_string();
        assert!(text.len() < 150, "{text}");
        let remote = self.peers[0].import(&text.parse().unwrap()).unwrap();
        Ends { regions, _grant: grant, remote, port: self.engines[0].port(4).unwrap() }
    }

    /// What each of the first engine's NICs has moved.
    pub fn bytes(&self) -> [u64; 2] {
        [0, 1].map(|nic| self.engines[0].control.workers.nics[nic].bytes.get())
    }
}

pub(super) struct Ends {
    pub regions: [Region; 2],
    _grant: Grant,
    remote: Remote,
    port: Port,
}

impl Ends {
    /// Writes new bytes there and reads them back, and returns the two paths.
    pub fn round_trip(&mut self) -> [Path; 2] {
        let Self { regions: [near, far], remote, port, .. } = self;
        let (mut bytes, mut found) = (vec![0; near.len() as usize], vec![0; near.len() as usize]);
        fastrand::fill(&mut bytes);
        near.write(0, &bytes).unwrap();
        let written = run(port, Write::new(&*near, remote)).unwrap();
        near.write(0, &found).unwrap();
        let read = run(port, Read::new(remote, &*near)).unwrap();
        for region in [near, far] {
            region.read(0, &mut found).unwrap();
            assert!(found == bytes);
        }
        [written.unwrap(), read.unwrap()]
    }
}

pub(super) fn whole(engine: &Engine) -> Region {
    engine.allocate(BYTES, Place::Host).unwrap()
}

#[test]
fn a_nic_that_refuses_a_region_costs_only_its_own_rails() {
    for tight in ["a1", "b1"] {
        let two = Two::new(&[tight]);
        let mut ends = two.ends(whole);
        assert!(
            ends.regions.iter().any(|it| it.nic_refusal().is_some_and(|it| it.contains(tight)))
        );
        assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
        assert_eq!(two.bytes(), [2 * BYTES, 0]);
        assert_eq!(two.fabric.fake.take_violations(), []);
    }
}

#[test]
fn with_keys_on_no_rail_a_transfer_is_packed_or_moves_nothing() {
    for tight in [&["a0", "b1"], &["b0", "b1"]] {
        let two = Two::with(tight, Duration::from_millis(200));
        let mut ends = two.ends(whole);
        let direct = Write::new(&ends.regions[0], &ends.remote).forbid(Path::Packed);
        let forbidden = ErrorKind::Fault(Fault::PathForbidden);
        assert_error(run(&mut ends.port, direct), forbidden, &[]);
        assert_eq!(two.bytes(), [0, 0]);
        assert_eq!(ends.round_trip(), [Path::Packed; 2]);
    }
}

#[test]
fn a_transfer_outlives_the_only_rail_with_keys_and_the_next_goes_back_to_it() {
    let two = Two::new(&["b1"]);
    let mut ends = two.ends(whole);
    assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
    // The rail looks well until stripes have been posted on it.
    two.fabric.fake.lose_packets("a0");
    assert_eq!(ends.round_trip(), [Path::Packed; 2]);
    two.fabric.fake.heal("a0");
    eventually("the rail is used again", || ends.round_trip() == [Path::Rdma; 2]);
    assert_eq!(two.fabric.fake.take_violations(), []);
}

/// So many segments of these lengths, last to first, and none beside another.
fn in_segments(engine: &Engine, count: usize, lengths: &[usize]) -> Region {
    let stride = lengths.iter().max().unwrap() + 1;
    let mut bytes = vec![0u8; count * stride];
    let start = bytes.as_mut_ptr();
    let segment = |at: usize| (start.wrapping_add(at * stride), lengths[at % lengths.len()] as u64);
    let segments: Vec<_> = (0..count).rev().map(segment).collect();
    // SAFETY: The vector is its own owner.
    unsafe { engine.register_segments(&segments, bytes) }.unwrap()
}

#[test]
fn fifty_thousand_segments_have_a_key_each_and_one_small_descriptor() {
    let two = Two::new(&[]);
    let before = two.fabric.fake.live().registrations;
    let is_ours = |engine: &Engine| std::ptr::eq(engine, &two.engines[0]);
    let mut ends = two.ends(|engine| match is_ours(engine) {
        true => in_segments(engine, 100, &[9000, 11_000]),
        false => in_segments(engine, 50_000, &[3, 37]),
    });
    assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
    assert!(two.bytes().iter().all(|&bytes| bytes > 0));

    // The table stays between grants, and goes with its region.
    let table = Arc::downgrade(&two.peers[0].state.keys.of(ends.regions[1].memory().id));
    let Ends { regions, .. } = { ends };
    assert!(table.upgrade().is_some_and(|table| table.get(0).is_some()));
    drop(regions);
    eventually("the table has gone", || table.strong_count() == 0);
    eventually("so have the keys", || two.fabric.fake.live().registrations == before);
    assert_eq!(two.fabric.fake.take_violations(), []);
}

#[test]
fn descriptors_outlive_the_keys_in_them() {
    let two = Two::new(&[]);
    let mut all = [two.ends(whole), two.ends(|engine| in_segments(engine, 40, &[30_000, 7]))];
    for (renewals, (side, nic)) in [(1, 0), (0, 1), (1, 1)].into_iter().enumerate() {
        all.iter_mut().for_each(|ends| assert_eq!(ends.round_trip(), [Path::Rdma; 2]));
        let key = || all[0].regions[side].memory().rkeys.get(nic, 0);
        let old = key();
        two.engines[side].control.renew_keys(nic, || {});
        assert_ne!(key(), old);
        let heard = || two.peers.iter().map(|peer| peer.state.keys.renewals()).sum::<u64>();
        eventually("the peer has heard", || heard() > renewals as u64);
    }
    all.iter_mut().for_each(|ends| assert_eq!(ends.round_trip(), [Path::Rdma; 2]));
    assert_eq!(two.fabric.fake.take_violations(), []);
}

#[test]
fn a_descriptor_that_claims_more_than_its_grant_reaches_nothing_beyond_the_table() {
    let two = Two::new(&[]);
    let mut ends = two.ends(|engine| in_segments(engine, 4, &[5000]));
    let mut descriptor = ends._grant.descriptor().clone();
    (descriptor.offset, descriptor.len) = (1, 1 << 20);
    let remote = two.peers[0].import(&descriptor).unwrap();
    let beyond = Write::new(&ends.regions[0], &remote).at(19_000);
    assert_error(run(&mut ends.port, beyond), ErrorKind::Fault(Fault::Denied), &[]);
    assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
}
