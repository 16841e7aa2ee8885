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
