//! Paths that work badly, or only later, on the fake NIC.

use std::sync::mpsc;

use super::rails::{await_link, await_rails, crossed, verbs};
use super::*;
use crate::config::Settings;

#[test]
fn a_path_that_drops_full_size_packets_either_way_is_named_and_unused_until_it_is_mended() {
    for narrow in ["a0", "b1"] {
        let fabric = crossed();
        fabric.fake.lose_packets_over(narrow, 1024);
        let server = fabric.start(verbs(listening()), &["b0", "b1"]);
        let alone = fabric.start(verbs(builder()), &["a0/x"]);
        let other = fabric.start(verbs(listening()), &["b1/x"]);
        let words = ["packets of 4096 bytes", "verbs.mtu_bytes"];
        assert_error(alone.connect(address(&other), LONG), ErrorKind::Connect, &words);

        let client = fabric.start(verbs(builder()), &["a0", "a1"]);
        let (ours, theirs) = join(&client, &server);
        exchange((&client, &ours), (&server, &theirs)).unwrap();
        await_rails([&ours, &theirs], 1);
        assert!(client.metrics().nics.iter().all(|nic| nic.link_failures == 0));
        fabric.fake.heal(narrow);
        await_link(&client, "a0", true);
    }
}

#[test]
fn a_pair_whose_links_keep_failing_is_tried_ever_less_often() {
    let fabric = crossed();
    let client = fabric.start(verbs(builder()), &["a0/x", "a1/y"]);
    let server = fabric.start(verbs(listening()), &["b0/y", "b1/x"]);
    let (ours, theirs) = join(&client, &server);
    await_rails([&ours, &theirs], 2);
    // A slow machine makes fewer rounds, never more.
    let (start, failures) = (Instant::now(), || client.metrics().nics[0].link_failures);
    while start.elapsed() < Duration::from_secs(3) {
        fabric.fake.break_pair("a0");
        thread::sleep(Duration::from_millis(20));
    }
    assert!((1..=6).contains(&failures()), "{} links failed", failures());
    exchange((&client, &ours), (&server, &theirs)).unwrap();
}

#[test]
fn a_set_up_that_fails_once_is_tried_again_before_tcp() {
    for nic in ["a0", "b1"] {
        let fabric = crossed();
        let server = fabric.start(listening().forbid(Transport::Shm), &["b1"]);
        let client = fabric.start(builder(), &["a0"]);
        fabric.fake.refuse_post_after(nic, 0);
        assert_eq!(join(&client, &server).0.transport(), Transport::Verbs);
    }
}

#[test]
fn a_nic_that_is_slow_to_stop_a_link_holds_up_no_other_peer() {
    let fabric = crossed();
    let client = fabric.start(builder(), &["a0"]);
    let (far, near) = (fabric.start(verbs(listening()), &["b1"]), start(listening()));
    let (_over_verbs, (ours, theirs)) = (join(&client, &far), join(&client, &near));

    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    fabric.fake.before_stopping(move || {
        entered.send(thread::current().name().map(str::to_owned)).ok();
        lock(&released).recv().ok();
    });
    fabric.fake.break_pair("a0");
    let stopper = has_entered.recv_timeout(LONG).unwrap().unwrap();
    if !stopper.starts_with("spinlane-poll") {
        exchange((&client, &ours), (&near, &theirs)).unwrap();
    }
    drop(release);
    assert_eq!(stopper, "spinlane-stop");
    await_link(&client, "a0", false);
    await_link(&client, "a0", true);
}

#[test]
fn a_failed_link_of_a_nic_that_flushes_no_late_send_leaks_nothing() {
    let spec = FakeSpec { flushes_late_sends: false, ..FakeSpec::default() };
    let fabric = Fabric::new(&[("a0", spec.clone()), ("b0", spec)]);
    let client = fabric.start(verbs(builder()), &["a0"]);
    let server = fabric.start(verbs(listening()), &["b0"]);
    let (ours, theirs) = join(&client, &server);
    // The pair has failed before any marker is posted, so none is ever flushed.
    fabric.fake.break_pair("a0");
    await_link(&client, "a0", false);
    exchange((&client, &ours), (&server, &theirs)).unwrap();
    let region = client.allocate(8, Place::Host).unwrap();
    assert_eq!(ours.grant(&region, Rights::WRITE).unwrap().revoke(LONG), Ok(()));
}

#[test]
fn the_default_grace_outlasts_a_resend_on_each_leg_of_a_revocation() {
    let Settings { grace, verbs, .. } = Settings::default();
    // A NIC may wait up to twice its timeout. The legs are the notice, the fence, its answer and
    // the confirmation.
    let resend = 2 * Duration::from_nanos(4096 << verbs.ack_timeout);
    assert!(grace > 4 * resend);
}

#[test]
fn a_nic_is_reopened_after_a_fatal_event_and_old_regions_and_descriptors_use_it() {
    let fabric = crossed();
    let client = fabric.start(verbs(builder()), &["a0"]);
    let server = fabric.start(verbs(listening()), &["b1"]);
    let (ours, theirs) = join(&client, &server);
    let [near, far] = [&client, &server].map(|engine| engine.adopt(vec![0; 4096]).unwrap());
    let grant = theirs.grant(&far, Rights::WRITE).unwrap();
    let (remote, mut port) = (ours.import(grant.descriptor()).unwrap(), client.port(1).unwrap());
    for (round, (engine, nic)) in (1..).zip([(&client, "a0"), (&server, "b1")].repeat(2)) {
        near.write(0, &[round; 4096]).unwrap();
        fabric.fake.kill(nic);
        let token = port.submit(Write::new(&near, &remote)).unwrap();
        assert!(port.wait(token, Duration::from_millis(100)).unwrap().is_none());
        fabric.fake.revive(nic);
        port.wait(token, LONG).unwrap().unwrap().result.unwrap();
        let mut landed = [0; 4096];
        far.read(0, &mut landed).unwrap();
        assert_eq!(landed, [round; 4096]);
        await_link(engine, nic, false);
        assert_eq!(run(&mut port, Write::new(&near, &remote)).unwrap(), Some(Path::Rdma));
        eventually("the old device is closed", || fabric.fake.live().devices == 2);
    }
    assert_eq!((grant.revoke(LONG), fabric.fake.take_violations()), (Ok(()), vec![]));
}

/// Two engines whose NICs have no link, so that they are on TCP until `a0` is healed.
fn on_tcp_for_now(fabric: &Fabric, server: Builder) -> ([Engine; 2], [Peer; 2]) {
    let client = fabric.start(builder(), &["a0"]);
    let server = fabric.start(server.forbid(Transport::Shm), &["b1"]);
    // Settings are blamed for this at once, where a dead path is tried for seconds.
    fabric.fake.lose_packets_over("a0", 0);
    let (ours, theirs) = join(&client, &server);
    assert_eq!([ours.transport(), theirs.transport()], [Transport::Tcp; 2]);
    ([client, server], [ours, theirs])
}

#[test]
fn a_peer_on_tcp_moves_to_verbs_under_load_and_loses_and_doubles_nothing() {
    const BYTES: usize = 1 << 20;
    // Which side leads is random.
    for _ in 0..4 {
        let fabric = crossed();
        let ([client, server], [ours, theirs]) = on_tcp_for_now(&fabric, listening());
        let (near, far) =
            (client.adopt(vec![0; BYTES]).unwrap(), server.adopt(vec![0; BYTES]).unwrap());
        let grant = theirs.grant(&far, Rights::WRITE).unwrap();
        let remote = ours.import(grant.descriptor()).unwrap();
        let (mut port, mut their_port) = (client.port(256).unwrap(), server.port(1).unwrap());
        let inbox = server.adopt(vec![0; 1024]).unwrap();
        let mut paths = Vec::new();
        for round in 0u32.. {
            near.write(0, &vec![round as u8; BYTES]).unwrap();
            let write = port.submit(Write::new(&near, &remote).then_signal(0)).unwrap();
            let message = |index: u32| (round * 200 + index).to_le_bytes().repeat(256);
            // More than the credits of the message lane.
            let sends = (0..200).map(|index| port.submit(Message::bytes(&ours, &message(index))));
            let sends: Vec<_> = sends.map(Result::unwrap).collect();
            if round == 2 {
                fabric.fake.heal("a0");
            }
            let mut bytes = vec![0; BYTES];
            for index in 0..200 {
                run(&mut their_port, Receive::new(&inbox).from(&theirs)).unwrap();
                inbox.read(0, &mut bytes[..1024]).unwrap();
                assert!(bytes[..1024] == message(index));
            }
            let mut succeed =
                |token| port.wait(token, LONG).unwrap().unwrap().into_result().unwrap();
            paths.push(succeed(write).path.unwrap());
            sends.into_iter().for_each(|send| drop(succeed(send)));
            run(&mut their_port, Signal::wait(0, u64::from(round) + 1)).unwrap();
            far.read(0, &mut bytes).unwrap();
            assert!(bytes == vec![round as u8; BYTES] && server.signal(0) == u64::from(round) + 1);
            if paths.ends_with(&[Path::Rdma]) {
                break;
            }
            assert!(round < 100_000, "it stays on TCP");
        }
        assert_eq!(paths[0], Path::Packed);
        assert_eq!([ours.transport(), theirs.transport()], [Transport::Verbs; 2]);
        await_link(&client, "a0", true);
        assert_eq!((grant.revoke(LONG), fabric.fake.take_violations()), (Ok(()), vec![]));
    }
}

#[test]
fn a_peer_that_waits_for_verbs_is_revoked_without_its_help_and_lost_with_its_engine() {
    for _ in 0..4 {
        let fabric = crossed();
        let ([client, server], [ours, theirs]) =
            on_tcp_for_now(&fabric, listening().drive(Drive::Inline));
        let region = client.allocate(8, Place::Host).unwrap();
        let mut their_port = server.port(1).unwrap();
        run(&mut their_port, Message::bytes(&theirs, b"last")).unwrap();
        // Their port is not polled, and `grace` is longer than this waits.
        assert_eq!(ours.grant(&region, Rights::WRITE).unwrap().revoke(LONG / 2), Ok(()));
        drop((their_port, server));
        assert_eq!(await_loss(&client, &ours), Fault::PeerClosed);
        run(&mut client.port(1).unwrap(), Receive::new(&region).from(&ours)).unwrap();
    }
}
