//! Which NICs memory takes on modelled machines, with no setting. Host memory stands in for a GPU's.

use super::rails::verbs;
use super::*;
use crate::topology::model::Model;
use crate::topology::{PRETEND, allowed_cores};

const BYTES: u64 = 1 << 20;

/// Two hosts of one kind, `a` and `b`.
struct Cluster {
    model: Model,
    fabric: Fabric,
}

/// An engine, and its peer.
type End = (Engine, Peer);

impl Cluster {
    /// `network` is given each NIC's number.
    fn new(model: Model, network: impl Fn(u8) -> u8) -> Self {
        model.allow(&crate::config::CoreList(&allowed_cores()).to_string());
        let fabric = Fabric::new(&[]);
        for host in ["a", "b"] {
            for (nic, number) in model.nics.iter().zip(0..) {
                let spec = FakeSpec { network: network(number), ..FakeSpec::default() };
                fabric.fake.plug(&format!("{host}{}", nic.name), spec);
            }
        }
        Self { model, fabric }
    }

    fn start(&self, builder: Builder) -> [Engine; 2] {
        let start = |builder, host| {
            fake::start_on_model(verbs(builder), &self.fabric.fake, (host, &self.model)).unwrap()
        };
        [start(builder.clone(), "a"), start(builder.listen("127.0.0.1:0"), "b")]
    }

    /// A rank on each host, with its cache on this GPU before they connect.
    fn ranks(&self, gpus: [usize; 2]) -> ([End; 2], [Region; 2]) {
        let engines = self.start(builder());
        let caches = [0, 1].map(|end| self.on_gpu(&engines[end], gpus[end]));
        (connect(engines), caches)
    }

    fn on_gpu(&self, engine: &Engine, gpu: usize) -> Region {
        at(engine, engine.control.sites.at_address(&self.model.gpus[gpu].pci_address), BYTES)
    }
}

fn at(engine: &Engine, site: u8, len: u64) -> Region {
    PRETEND.set(Some(site));
    engine.adopt(vec![0; len as usize]).unwrap()
}

fn connect([a, b]: [Engine; 2]) -> [End; 2] {
    let (ours, theirs) = join(&a, &b);
    [(a, ours), (b, theirs)]
}

/// Writes new bytes from the first region to the second, and reads them back. Returns the numbers
/// of the first end's NICs that moved them.
fn carriers([(engine, peer), (_, back)]: [&End; 2], [near, far]: [&Region; 2]) -> Vec<u8> {
    let (before, mut port) = (engine.metrics().nics, engine.port(1).unwrap());
    let grant = back.grant(far, Rights::READ | Rights::WRITE).unwrap();
    let remote =
        peer.import(&Descriptor::from_bytes(&grant.descriptor().to_bytes()).unwrap()).unwrap();
    let (sent, mut got) =
        (vec![fastrand::u8(1..); near.len() as usize], vec![0; near.len() as usize]);
    near.write(0, &sent).unwrap();
    assert_eq!(run(&mut port, Write::new(near, &remote)).unwrap(), Some(Path::Rdma));
    near.write(0, &got).unwrap();
    run(&mut port, Read::new(&remote, near)).unwrap();
    near.read(0, &mut got).unwrap();
    assert!(got == sent);
    grant.revoke(LONG).unwrap();
    let used =
        engine.metrics().nics.into_iter().zip(before).filter(|(now, was)| now.bytes > was.bytes);
    used.map(|(nic, _)| nic.name["mlx5_".len()..].parse().unwrap()).collect()
}

/// At each end, as the initiator.
fn both_ways([a, b]: &[End; 2], [near, far]: &[Region; 2]) -> [Vec<u8>; 2] {
    [carriers([a, b], [near, far]), carriers([b, a], [far, near])]
}

fn pollers(ends: &[End; 2]) -> [usize; 2] {
    ends.each_ref().map(|(engine, _)| engine.pollers.thread_count())
}

#[test]
fn ranks_of_a_dgx_use_one_link_between_their_gpus_nics_and_one_poller() {
    let cluster = Cluster::new(Model::dgx_h100(), |nic| [1, 2, 7, 8].contains(&nic).into());
    for (gpus, nics) in [([0, 0], [[0], [0]]), ([7, 7], [[11], [11]]), ([1, 6], [[3], [10]])] {
        let (ends, caches) = cluster.ranks(gpus);
        assert_eq!(both_ways(&ends, &caches), nics);
        assert_eq!((pollers(&ends), ends[0].1.state.counters.rails_up.get()), ([1, 1], 1));
    }
}

#[test]
fn memory_that_comes_after_the_peer_gets_its_own_links() {
    let cluster = Cluster::new(Model::dgx_h100(), |_| 0);
    let ends = connect(cluster.start(builder()));
    assert_eq!(pollers(&ends), [1, 1]);
    for (gpus, nics) in [([2, 5], [[4], [9]]), ([2, 3], [[4], [5]]), ([4, 5], [[6], [9]])] {
        let caches = [0, 1].map(|end| cluster.on_gpu(&ends[end].0, gpus[end]));
        assert_eq!(both_ways(&ends, &caches), nics);
    }
    // The primary may happen to be one of them.
    assert!(pollers(&ends).iter().all(|count| (2..=3).contains(count)));
    exchange((&ends[0].0, &ends[0].1), (&ends[1].0, &ends[1].1)).unwrap();
    drop(ends);
    eventually("the devices are closed", || cluster.fabric.fake.live().devices == 0);
}

#[test]
fn host_memory_takes_the_nics_of_its_node_and_a_little_of_it_no_new_link() {
    let cluster = Cluster::new(Model::dgx_h100(), |_| 0);
    let (ends, _) = cluster.ranks([5, 5]);
    let on_node = |len| ends.each_ref().map(|(it, _)| at(it, it.control.sites.of_node(1), len));
    assert_eq!((both_ways(&ends, &on_node(4096)), pollers(&ends)), ([vec![9], vec![9]], [1, 1]));
    let large = on_node(BYTES);
    eventually("the node's NICs carry it", || {
        let nics = carriers([&ends[0], &ends[1]], large.each_ref());
        assert!(nics.iter().all(|&nic| nic >= 6), "{nics:?}");
        nics.len() == 4
    });
}

#[test]
fn a_farther_nic_serves_while_the_nearest_is_down() {
    let cluster = Cluster::new(Model::dgx_h100(), |_| 0);
    let (ends, caches) = cluster.ranks([5, 5]);
    assert_eq!(both_ways(&ends, &caches), [[9], [9]]);
    cluster.fabric.fake.cut("amlx5_9");
    eventually("only the end that has failed is farther, and on its own socket", || {
        let [ours, theirs] = both_ways(&ends, &caches);
        matches!(ours[..], [6 | 10 | 11]) && theirs == [9]
    });
    cluster.fabric.fake.heal("amlx5_9");
    eventually("the nearest is back", || both_ways(&ends, &caches) == [[9], [9]]);
}

#[test]
fn a_transfer_outlasts_the_silent_loss_of_its_only_link() {
    let cluster = Cluster::new(Model::dgx_h100(), |_| 0);
    let (ends, caches) = cluster.ranks([0, 0]);
    assert_eq!(both_ways(&ends, &caches), [[0], [0]]);
    cluster.fabric.fake.lose_packets("bmlx5_0");
    assert!(both_ways(&ends, &caches)[1].iter().any(|&nic| nic != 0));
}

#[test]
fn gpus_on_rails_that_do_not_meet_use_the_rail_of_one_of_them() {
    let cluster = Cluster::new(Model::dgx_h100(), |nic| nic);
    let (ends, caches) = cluster.ranks([1, 2]);
    eventually("one end is near", || {
        let [ours, theirs] = both_ways(&ends, &caches);
        ours == theirs && ours.iter().all(|nic| [3, 4].contains(nic))
    });
}

#[test]
fn gpus_with_no_switch_use_the_nic_of_their_socket_or_the_only_one() {
    for (count, nics) in [(2, [[0], [1]]), (1, [[0], [0]])] {
        let cluster = Cluster::new(Model::two_sockets(count), |_| 0);
        let (ends, caches) = cluster.ranks([1, 2]);
        assert_eq!(both_ways(&ends, &caches), nics);
        assert_eq!(pollers(&ends), [1, 1]);
    }
}

#[test]
fn a_gpu_of_a_p5_stripes_over_its_four_nics_and_outlasts_one() {
    let cluster = Cluster::new(Model::p5(), |_| 0);
    let (ends, caches) = cluster.ranks([2, 7]);
    let own = [[8, 9, 10, 11], [28, 29, 30, 31]];
    eventually("all four carry it", || {
        let nics = both_ways(&ends, &caches);
        assert!((0..2).all(|end| nics[end].iter().all(|nic| own[end].contains(nic))), "{nics:?}");
        nics == own
    });
    assert_eq!(pollers(&ends), [4, 4]);
    cluster.fabric.fake.cut("amlx5_9");
    eventually("the others do", || {
        carriers([&ends[0], &ends[1]], caches.each_ref()) == [8, 10, 11]
    });
}

#[test]
fn without_verbs_nearest_memory_takes_every_nic() {
    let cluster = Cluster::new(Model::two_sockets(2), |_| 0);
    let ends = connect(cluster.start(builder().set("verbs.nearest", "false").unwrap()));
    let caches = ends.each_ref().map(|(engine, _)| cluster.on_gpu(engine, 0));
    eventually("both carry it", || both_ways(&ends, &caches) == [[0, 1], [0, 1]]);
}
