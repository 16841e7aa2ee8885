//! What only EFA has: queue pairs that all peers share, and requests that are repeated or unanswered.

use std::sync::Arc;

use spinlane::{Drive, Engine, Fault, Peer, Read, Region, Rights, Transport, Write};

use crate::count;
use crate::crowd::{accept_crowd, connect_crowd};
use crate::harm::{Harm, counted};
use crate::load::{BYTES, Target, await_bytes, endless, exchange, scattered};
use crate::revocation::{Abort, abort_reads, abort_writes};
use crate::support::{
    A_WHILE, Memory, PATIENCE, Setup, Side, TestPort, contents, fill, pair, verify,
};
use crate::traffic::{Sender, receive_traffic};

fn setup() -> Setup {
    Setup::new(Transport::Verbs, Drive::Thread)
}

/// One more peer of the first side, in its process and on the same NIC as its child.
struct Bystander {
    port: TestPort,
    region: Region,
    /// Its handle of the first side, and that side's of it.
    peers: [Peer; 2],
    engine: Engine,
}

impl Bystander {
    fn join(side: &Side) -> Self {
        let engine = side.setup.builder(1).set("spin", "0").unwrap().start().unwrap();
        let theirs = engine.connect(side.engine.local_address().unwrap(), PATIENCE).unwrap();
        let ours = std::iter::repeat_with(|| side.engine.accept(PATIENCE).unwrap());
        let ours = ours.take(2).find(|peer| peer.id() != side.peer.id()).unwrap();
        let (port, region) =
            (TestPort::open(&engine, &side.setup), Memory::Engine.region(&engine, BYTES));
        Self { port, region, peers: [theirs, ours], engine }
    }

    /// Reads and writes the first side's memory all through `trouble`, on a link that never fails.
    fn goes_on(&mut self, side: &mut Side, trouble: impl FnOnce(&mut Side)) {
        let (source, target) = (side.filled(BYTES, 5), side.region(BYTES));
        let grants = [(&source, Rights::READ), (&target, Rights::WRITE)]
            .map(|(region, rights)| self.peers[1].grant(region, rights).unwrap());
        let [from, to] = grants.each_ref().map(|it| self.peers[0].import(it.descriptor()).unwrap());
        let (Self { port, region, .. }, is_troubled) = (&mut *self, Arc::new(()));
        let watched = Arc::downgrade(&is_troubled);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut is_last = false;
                while !std::mem::replace(&mut is_last, watched.strong_count() == 0) {
                    [&*region, &target].iter().for_each(|region| fill(region, 6));
                    port.run(Read::plan(&from, &*region, &scattered(1)));
                    port.run(Write::plan(&*region, &to, &scattered(1)));
                    verify(&target, 5);
                }
            });
            let _until_it_ends = is_troubled;
            trouble(side);
        });
        assert_eq!(self.engine.metrics().nics[0].link_failures, 0);
    }
}

mod on_verbs {
    mod emulated {
        mod on_efa {
            use super::super::super::*;

            #[test]
            #[ignore = "needs an RDMA device"]
            fn reads_that_land_twice_leave_every_byte_and_canary_whole() {
                let _harm = [Harm::links(&[0, 1], "repeat 30"), Harm::links(&[0, 1], "loss 2")];
                let traffic = |side: &mut Side| {
                    let mut sender = Sender::start(side);
                    (0..3).for_each(|_| sender.round(side));
                    sender.finish(side);
                };
                pair(&setup().patient(), traffic, receive_traffic);
                abort_writes(setup(), Abort::Revoke, 5);
                abort_reads(setup(), Abort::RevokeWhileStopped, 3);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn a_source_is_taken_from_a_frozen_puller_while_another_peer_goes_on() {
                let first = |side: &mut Side| {
                    let (source, remote) = (side.region(BYTES), side.borrow());
                    source.write(0, &vec![1; BYTES]).unwrap();
                    let write = side.port.start(Write::plan(&source, &remote, &endless()));
                    side.barrier();
                    Bystander::join(side).goes_on(side, |side| {
                        side.partner.stop();
                        side.pause(A_WHILE);
                        side.port.cancel(write).unwrap();
                        assert_eq!(side.port.end(write).result, Err(Fault::Cancelled));
                        source.write(0, &vec![2; BYTES]).unwrap();
                        side.partner.resume();
                        side.barrier();
                        side.barrier();
                    });
                    assert!(side.engine.metrics().nics[0].link_failures > 0);
                };
                let second = |side: &mut Side| {
                    let destination = side.guarded(BYTES);
                    let _grant = side.lend(&destination, Rights::WRITE);
                    await_bytes(side, &destination);
                    side.barrier();
                    side.barrier();
                    side.pause(A_WHILE);
                    assert!(!contents(&destination).contains(&2), "the next request has leaked");
                    side.barrier();
                };
                pair(&setup().set("grace", "100ms"), first, second);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn a_peer_that_stops_answering_costs_the_others_nothing_and_its_handle_comes_back() {
                let first = |side: &mut Side| {
                    let (into, remote) = (side.region(BYTES), side.borrow());
                    let read = side.port.start(Read::plan(&remote, &into, &endless()));
                    let mut bystander = Bystander::join(side);
                    let handles = counted(0, "ah");
                    bystander.goes_on(side, |side| {
                        let _mute = Harm::links(&[1], &format!("mute {}", side.partner.pid()));
                        let fault = side.port.end(read).result.unwrap_err();
                        assert!(matches!(fault, Fault::Verbs { status: 12, .. }), "{fault}");
                        side.peer.close();
                        side.until("the handle is back", |_| counted(0, "ah") == handles - 1);
                    });
                    side.barrier();
                };
                let second = |side: &mut Side| {
                    let _target = Target::offer(side);
                    side.barrier();
                };
                pair(&setup().set("grace", "100ms").set("linger", "10ms"), first, second);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn a_link_outlives_a_time_with_no_queue_pair_for_reads() {
                let first = |side: &mut Side| {
                    let bystander = Bystander::join(side);
                    let limit = Harm::links(&[0], "max-qp 1");
                    drop(bystander);
                    side.until("the old one has gone", |_| counted(0, "qp") == 1);
                    std::thread::sleep(A_WHILE);
                    drop(limit);
                    exchange(side);
                };
                let second = |side: &mut Side| {
                    exchange(side);
                    assert_eq!(side.engine.metrics().nics[0].link_failures, 0);
                };
                pair(&setup().patient(), first, second);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn a_crowd_takes_two_queue_pairs_of_a_device_that_has_no_more() {
                let size = count(&setup(), [0, 12, 1000]);
                let limits = [("max-qp 2", 0), ("max-qp 2048", 1)];
                let _limits = limits.map(|(order, device)| Harm::links(&[device], order));
                let first = |side: &mut Side| {
                    let crowd = accept_crowd(side, size);
                    assert_eq!((counted(0, "qp"), counted(0, "ah")), (2, u64::from(size) + 1));
                    let other = side.setup.builder(0).start().unwrap();
                    let error = other.connect(side.their_address, PATIENCE).unwrap_err();
                    assert!(error.to_string().contains("all processes share its"), "{error}");

                    let region = side.filled(4096, 7);
                    let grants = Vec::from_iter(
                        crowd.iter().map(|it| it.grant(&region, Rights::READ).unwrap()),
                    );
                    side.tell(&Vec::from_iter(grants.iter().map(|it| it.descriptor().clone())));
                    side.barrier();
                    side.until("the crowd has gone", |_| counted(0, "ah") == 1);
                    exchange(side);
                };
                let second = |side: &mut Side| {
                    let crowd = connect_crowd(side, size);
                    let descriptors: Vec<spinlane::Descriptor> = side.hear();
                    for (engine, peer) in &crowd {
                        let remote =
                            descriptors.iter().find_map(|it| peer.import(it).ok()).unwrap();
                        let into = Memory::Caller.region(engine, 4096);
                        TestPort::open(engine, &side.setup).run(Read::new(&remote, &into));
                        verify(&into, 7);
                    }
                    side.barrier();
                    drop(crowd);
                    exchange(side);
                };
                let setup = setup().patient().tweak(|builder, side| match side {
                    0 => builder.set("max_peers", "1024").unwrap(),
                    _ => builder.set("max_peers", "2").unwrap(),
                });
                pair(&setup, first, second);
            }
        }
    }
}
