//! Pairing NICs and rebuilding links, on the fake NIC and on real devices.

use super::*;
use crate::sys::verbs::NicInfo;
use crate::sys::verbs::work::Completion as Status;

pub fn verbs(builder: Builder) -> Builder {
    builder.transport(Transport::Verbs)
}

fn on_network(network: u8) -> FakeSpec {
    FakeSpec { network, ..FakeSpec::default() }
}

/// Two rails, whose NICs stand in opposite orders at the two ends.
pub fn crossed() -> Fabric {
    Fabric::new(
        &[("a0", 0), ("a1", 1), ("b0", 1), ("b1", 0)].map(|(name, at)| (name, on_network(at))),
    )
}

pub fn await_rails(peers: [&Peer; 2], count: u64) {
    let is_so = |peer: &&Peer| peer.state.counters.rails_up.get() == count;
    eventually(&format!("{count} rails are up"), || peers.iter().all(is_so));
}

/// Waits until a link of this NIC has gone down, or come up.
pub fn await_link(engine: &Engine, name: &str, is_up: bool) {
    await_event(engine, |event| match event {
        PeerEvent::LinkUp { nic, .. } if is_up && nic == name => Some(()),
        PeerEvent::LinkDown { nic, .. } if !is_up && nic == name => Some(()),
        PeerEvent::Down { cause, .. } => panic!("the peer was lost: {cause}"),
        _ => None,
    });
}

/// Takes each of the client's NICs out and back in turn, so that one of them is the primary's.
fn survives_flaps(client: &Engine, server: &Engine, nics: [&str; 2], set: impl Fn(&str, bool)) {
    let (ours, theirs) = join(client, server);
    await_rails([&ours, &theirs], 2);
    for nic in nics.repeat(2) {
        exchange((client, &ours), (server, &theirs)).unwrap();
        set(nic, false);
        await_link(client, nic, false);
        exchange((client, &ours), (server, &theirs)).unwrap();
        set(nic, true);
        await_link(client, nic, true);
    }
    nics.iter().for_each(|nic| set(nic, false));
    await_rails([&ours, &theirs], 0);
    nics.iter().for_each(|nic| set(nic, true));
    // A new primary may be built beside both.
    let has_both = |peer: &&Peer| peer.state.counters.rails_up.get() >= 2;
    eventually("the rails are back", || [&ours, &theirs].iter().all(has_both));
    exchange((client, &ours), (server, &theirs)).unwrap();
}

#[test]
fn each_pair_that_works_gets_its_links_and_gives_them_back() {
    let fabric = crossed();
    let two = |builder| verbs(builder).set("verbs.qps", "2").unwrap();
    let client = fabric.start(two(builder()), &["a0", "a1"]);
    let server = fabric.start(two(listening()), &["b0", "b1"]);
    for _ in 0..3 {
        let (ours, theirs) = join(&client, &server);
        await_rails([&ours, &theirs], 4);
        exchange((&client, &ours), (&server, &theirs)).unwrap();
        ours.close();
        let live = || fabric.fake.live();
        eventually("all is given back", || live().queue_pairs + live().registrations == 0);
    }
    drop((client, server));
    eventually("the devices are closed", || fabric.fake.live().devices == 0);
    assert_eq!(fabric.fake.take_violations(), []);
}

#[test]
fn groups_decide_the_pairs() {
    let fabric = Fabric::new(&["a0", "a1", "b0"].map(|name| (name, FakeSpec::default())));
    let client = fabric.start(verbs(builder()), &["a0/left", "a1/right"]);
    let server = fabric.start(verbs(listening()), &["b0/right"]);
    join(&client, &server);
    await_link(&client, "a1", true);
    assert_eq!(fabric.fake.live().queue_pairs, 2 * (2 + 8), "one link, with its QPs for reads");
    let other = fabric.start(verbs(listening()), &["b0/middle"]);
    assert_error(client.connect(address(&other), LONG), ErrorKind::Connect, &["same group"]);
}

#[test]
fn nics_that_do_not_reach_each_other_leave_tcp() {
    let fabric = crossed();
    let server = fabric.start(listening().forbid(Transport::Shm), &["b0"]);
    let (ours, theirs) = join(&fabric.start(builder(), &["a0"]), &server);
    assert_eq!([ours.transport(), theirs.transport()], [Transport::Tcp; 2]);
    let strict = fabric.start(verbs(builder()), &["a0"]);
    assert_error(strict.connect(address(&server), LONG), ErrorKind::Connect, &["no pair", "b0"]);
    let reaching = fabric.start(builder(), &["a1"]);
    assert_eq!(join(&reaching, &server).0.transport(), Transport::Verbs);
}

#[test]
fn links_follow_their_ports() {
    // Which side leads is random.
    for _ in 0..4 {
        let fabric = crossed();
        let client = fabric.start(verbs(builder()), &["a0", "a1"]);
        let server = fabric.start(verbs(listening()), &["b0", "b1"]);
        let set =
            |nic: &str, is_up| if is_up { fabric.fake.heal(nic) } else { fabric.fake.cut(nic) };
        survives_flaps(&client, &server, ["a0", "a1"], set);
    }
}

#[test]
fn a_link_that_dies_with_no_port_event_is_rebuilt() {
    let fabric = crossed();
    let client = fabric.start(verbs(builder()), &["a0"]);
    let server = fabric.start(verbs(listening()), &["b1"]);
    let (ours, theirs) = join(&client, &server);
    for harm in [FakeFabric::break_pair, FakeFabric::break_completions] {
        harm(&fabric.fake, "a0");
        await_link(&client, "a0", false);
        await_link(&client, "a0", true);
        exchange((&client, &ours), (&server, &theirs)).unwrap();
    }
    fabric.fake.lose_packets("a0");
    thread::scope(|scope| {
        scope.spawn(|| exchange((&client, &ours), (&server, &theirs)));
        await_link(&client, "a0", false);
        fabric.fake.heal("a0");
    });
    await_link(&client, "a0", true);
    exchange((&client, &ours), (&server, &theirs)).unwrap();
}

/// What becomes of a write that a NIC of this vendor ends with a local operation error.
fn write_through_local_error(vendor_id: u32) -> Result<(), Fault> {
    let spec = FakeSpec { vendor_id, ..FakeSpec::default() };
    let fabric = Fabric::new(&[("a0", spec.clone()), ("b0", spec)]);
    let client = fabric.start(verbs(builder()), &["a0"]);
    let server = fabric.start(verbs(listening()), &["b0"]);
    let (ours, theirs) = join(&client, &server);
    let (near, far) = (client.adopt(vec![7; 4096]).unwrap(), server.adopt(vec![0; 4096]).unwrap());
    let grant = theirs.grant(&far, Rights::WRITE).unwrap();
    let remote = ours.import(grant.descriptor()).unwrap();

    fabric.fake.fail_next_write("a0", Status::LOCAL_OPERATION_ERROR);
    let mut port = client.port(4).unwrap();
    let token = port.submit(Write::new(&near, &remote)).unwrap();
    let result = port.wait(token, LONG).unwrap().expect("the write ends").result;
    await_link(&client, "a0", false);
    let mut landed = [0; 4096];
    far.read(0, &mut landed).unwrap();
    assert_eq!(landed, [if result.is_ok() { 7 } else { 0 }; 4096]);
    result
}

#[test]
fn a_write_that_soft_roce_cannot_send_takes_the_next_link() {
    assert_eq!(write_through_local_error(NicInfo::SOFT_ROCE_VENDOR_ID), Ok(()));
}

#[test]
fn a_write_that_hardware_refuses_is_not_tried_again() {
    let result = write_through_local_error(FakeSpec::default().vendor_id);
    assert!(matches!(result, Err(Fault::Verbs { status: Status::LOCAL_OPERATION_ERROR, .. })));
}

mod on_verbs {
    use super::*;
    use crate::testkit::test_link;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn test_links_on_rc_are_paired_across_names_and_rebuilt() {
        let names = [0, 1, 2, 3].map(|device| test_link(device, "name"));
        let on = |builder, devices: [usize; 2]| {
            let nics = devices.map(|device| &*names[device]).join(",");
            verbs(builder).nic(Nic::select(&nics).unwrap()).start().unwrap()
        };
        let (client, server) = (on(builder(), [0, 2]), on(listening(), [3, 1]));
        survives_flaps(&client, &server, [&names[0], &names[2]], |nic, is_up| {
            let device = names.iter().position(|name| name == nic).unwrap();
            test_link(device, if is_up { "up" } else { "down" });
        });
    }
}
