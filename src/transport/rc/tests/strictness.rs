//! The fake NIC catches what it claims to: each test breaks one rule on purpose.

use super::on_fake::Fakes;
use super::*;
use crate::sys::verbs::fake::Violation;
use crate::sys::verbs::work::{Opcode, Segment, SendFlags};

const BULK: usize = Lane::Bulk as usize;

fn violations(misuse: impl FnOnce(&Fakes, &mut Rig)) -> Vec<Violation> {
    let fakes = Fakes::plain(0);
    let mut rig = Rig::new(&fakes, 0);
    misuse(&fakes, &mut rig);
    let _ = rig.links[0].flush();
    (0..1000).for_each(|_| fakes.tick());
    fakes.fabric.take_violations()
}

/// Whether `happens` holds for some seed.
fn sometimes(happens: impl Fn(Rig) -> bool) -> bool {
    (0..50).any(|seed| happens(Rig::new(&Fakes::plain(seed), seed)))
}

fn push_empty(link: &mut VerbsLink, opcode: Opcode) {
    link.sends[BULK].push(opcode, Segment::default(), SendFlags::empty(), 0);
    link.ring(BULK);
}

#[test]
fn a_send_without_credit() {
    let found = violations(|_, rig| {
        (0..3).for_each(|_| push_empty(&mut rig.links[0], Opcode::SendWithImmediate));
    });
    assert_eq!(found, [Violation::ReceiverNotReady]);
}

#[test]
fn places_are_freed_only_by_polling() {
    let found = violations(|fakes, rig| {
        for _ in 0..=cramped().send_depth {
            push_empty(&mut rig.links[0], Opcode::Write);
            while fakes.fabric.step() {}
        }
    });
    assert_eq!(found, [Violation::QueueOverflow]);
}

#[test]
fn memory_deregistered_under_a_request() {
    for (end, violation) in [(0, Violation::BadLocalKey), (1, Violation::DeadRemoteKey)] {
        let mut kept = None;
        let found = violations(|_, rig| {
            let mut areas = vec![rig.area(0, 512), rig.area(1, 512)];
            rig.post(Direction::Write, whole(512), &areas[0], &areas[1]);
            areas.remove(end);
            kept = Some(areas);
        });
        assert_eq!(found, [violation]);
    }
}

#[test]
fn inline_from_gpu_memory() {
    let found = violations(|fakes, rig| {
        let (source, target) = (rig.area(0, 8), rig.area(1, 8));
        let start = source.memory.span().ptr as u64;
        fakes.fabric.declare_gpu(start..start + 8);
        rig.post(Direction::Write, whole(8), &source, &target);
        assert!(rig.links[0].flush().is_err());
    });
    assert_eq!(found, [Violation::InlineFromGpu]);
}

#[test]
fn more_reads_than_the_peer_serves() {
    let fakes = Fakes::on(
        crate::sys::verbs::fake::FakeFabric::new(0),
        [16, 1].map(|read_depth| {
            (<_>::default(), VerbsSettings { read_depth, read_qps: Some(1), ..cramped() })
        }),
    );
    let [a, b] = [0, 1].map(|end| Endpoint::new(fakes.nic(end)).unwrap());
    let addresses = [a.address(), EndpointAddress { reads_in: 16, ..b.address() }];
    let links = [a.connect(&addresses[1]).unwrap(), b.connect(&addresses[0]).unwrap()];
    let mut rig = Rig { network: &fakes, links, random: fastrand::Rng::with_seed(0) };
    let (local, remote) = (rig.area(0, 8), rig.area(1, 8));
    (0..10).for_each(|_| rig.post(Direction::Read, whole(8), &local, &remote));
    assert!(matches!(rig.fault(0), Fault::Verbs { .. }));
    assert_eq!(fakes.fabric.take_violations(), [Violation::ReadDepthExceeded]);
}

#[test]
fn a_completed_write_may_not_have_landed() {
    let is_late = |mut rig: Rig| {
        let (source, target) = (rig.area(0, 512), rig.area(1, 512));
        rig.post(Direction::Write, whole(512), &source, &target);
        rig.complete();
        target.bytes() != source.bytes()
    };
    assert!(sometimes(is_late));
    assert!((0..50).all(|seed| {
        let fakes = Fakes::plain(seed);
        fakes.fabric.place_before_acknowledging();
        !is_late(Rig::new(&fakes, seed))
    }));
}

#[test]
fn a_send_overtakes_a_read() {
    assert!(sometimes(|mut rig| {
        let (local, remote) = (rig.area(0, 512), rig.area(1, 512));
        rig.post(Direction::Read, whole(512), &local, &remote);
        rig.signal();
        remote.fill(&[0xee; 512]);
        rig.complete();
        local.bytes() == [0xee; 512]
    }));
}

#[test]
fn writes_go_on_landing_between_shut_and_quiet() {
    assert!(sometimes(|mut rig| {
        let (source, target) = (rig.area(0, 512), rig.area(1, 512));
        rig.post(Direction::Write, whole(512), &source, &target);
        rig.links[0].flush().unwrap();
        rig.links[1].shut();
        let before = target.bytes();
        rig.quieten(1);
        target.bytes() != before
    }));
}
