//! Keys belong to a pair of region and NIC. On the fake NIC.

#![allow(unsafe_code)]

use super::*;

const BYTES: u64 = 2 << 20;

/// Engines with two rails, `a0` to `b0` and `a1` to `b1`. The tight NICs refuse [`BYTES`].
struct Two {
    peers: [Peer; 2],
    engines: [Engine; 2],
    fabric: Fabric,
}

impl Two {
    fn new(tight: &[&str]) -> Self {
        let spec = |name: &'static str| {
            let mut spec = FakeSpec { network: name.as_bytes()[1], ..FakeSpec::default() };
            if tight.contains(&name) {
                spec.limits.max_registration_bytes = BYTES - 1;
            }
            (name, spec)
        };
        let fabric = Fabric::new(&["a0", "a1", "b0", "b1"].map(spec));
        let start = |builder: Builder, nics| fabric.start(builder.forbid(Transport::Shm), nics);
        let engines = [start(builder(), &["a0", "a1"]), start(listening(), &["b0", "b1"])];
        let peers = <[Peer; 2]>::from(join(&engines[0], &engines[1]));
        eventually("both rails are up", || {
            peers.iter().all(|peer| peer.party.counters.rails_up.get() == 2)
        });
        Self { peers, engines, fabric }
    }

    /// A region at each end, the grant of the second, and its import.
    fn ends(&self, make: impl Fn(&Engine) -> Region) -> Ends {
        let regions = self.engines.each_ref().map(make);
        let grant = self.peers[1].grant(&regions[1], Rights::READ | Rights::WRITE).unwrap();
        let text = grant.descriptor().to_string();
        assert!(text.len() < 150, "{text}");
        let remote = self.peers[0].import(&text.parse().unwrap()).unwrap();
        Ends { regions, _grant: grant, remote, port: self.engines[0].port(4).unwrap() }
    }

    /// What each of the first engine's NICs has moved.
    fn bytes(&self) -> [u64; 2] {
        [0, 1].map(|nic| self.engines[0].desk.hub.nics[nic].bytes.get())
    }
}

struct Ends {
    regions: [Region; 2],
    _grant: Grant,
    remote: Remote,
    port: Port,
}

impl Ends {
    /// Writes new bytes there and reads them back, and returns the two paths.
    fn round_trip(&mut self) -> [Path; 2] {
        let Self { regions: [near, far], remote, port, .. } = self;
        let (mut bytes, mut found) = (vec![0; near.len() as usize], vec![0; near.len() as usize]);
        fastrand::fill(&mut bytes);
        near.write(0, &bytes).unwrap();
        let written = run(port, Write::new(&*near, remote).visible()).unwrap();
        near.write(0, &found).unwrap();
        let read = run(port, Read::new(remote, &*near)).unwrap();
        for region in [near, far] {
            region.read(0, &mut found).unwrap();
            assert!(found == bytes);
        }
        [written.unwrap(), read.unwrap()]
    }
}

fn whole(engine: &Engine) -> Region {
    engine.allocate(BYTES, Place::Host).unwrap()
}

#[test]
fn a_nic_that_refuses_a_region_costs_only_its_own_rails() {
    for tight in ["a1", "b1"] {
        let two = Two::new(&[tight]);
        let mut ends = two.ends(whole);
        assert!(ends.regions.iter().any(|it| it.nic_refusal().is_some_and(|it| it.contains(tight))));
        assert_eq!(ends.round_trip(), [Path::Rdma; 2]);
        assert_eq!(two.bytes(), [2 * BYTES, 0]);
        assert_eq!(two.fabric.fake.take_violations(), []);
    }
}
