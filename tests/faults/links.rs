//! Links that are slow, lossy or cut, alone and as one of two rails.

use std::time::Instant;

use spinlane::{Atomic, Drive, Fault, PeerEvent, Transport};

use crate::count;
use crate::harm::{Harm, run, two_rails};
use crate::load::{Load, Target, assert_all_fail, await_event, await_loss, exchange};
use crate::peers::reconnect;
use crate::revocation::{Abort, abort_reads, abort_writes};
use crate::support::{PATIENCE, Setup, Side, pair};
use crate::traffic::{Sender, receive_traffic};

fn one_rail() -> Setup {
    Setup::new(Transport::Verbs, Drive::Thread)
}

fn rounds_of_traffic(side: &mut Side, rounds: u32) {
    let mut sender = Sender::start(side);
    (0..rounds).for_each(|_| sender.round(side));
    sender.finish(side);
}

fn bytes_by_nic(side: &Side) -> Vec<u64> {
    side.engine.metrics().nics.iter().map(|nic| nic.bytes).collect()
}

fn links(side: &Side) -> u64 {
    side.engine.metrics().peers[0].links
}

/// Soft-RoCE sends little in a round trip, so only a short queue keeps a round short.
fn abort_with_delay(transport: Transport, _delay: Harm) {
    let setup = Setup::new(transport, Drive::Thread).set("verbs.send_depth", "64");
    abort_writes(setup.clone(), Abort::Revoke, count(&setup, [3, 3, 1000]));
    abort_writes(setup.clone(), Abort::RevokeWhileStopped, count(&setup, [2, 2, 20]));
    abort_reads(setup.clone(), Abort::Revoke, count(&setup, [2, 2, 20]));
}

fn all_bytes_arrive(transport: Transport) {
    let setup = Setup::new(transport, Drive::Thread).patient();
    let rounds = count(&setup, [3, 3, 30]);
    pair(&setup, |side| rounds_of_traffic(side, rounds), receive_traffic);
}

/// Cuts the only link under a load. Every token fails with its cause, and the peer stays.
fn lose_the_only_link(harm: fn() -> Harm, is_expected: fn(Fault) -> bool) {
    pair(
        &one_rail(),
        |side| {
            let load = Load::without_receive(side);
            side.barrier();
            let harm = harm();
            let cause = await_event(side, |event| match event {
                PeerEvent::LinkDown { cause, .. } => Some(cause),
                _ => None,
            });
            assert!(is_expected(cause), "{cause}");
            load.assert_fails(side, cause);
            let later = side.port.start(Atomic::fetch_add(&load.remote, 0, 1));
            assert_all_fail(side, &[later], cause);
            assert_eq!(side.peer.fault(), None);

            drop(harm);
            side.until("the link is back", |side| links(side) == 1);
            side.port.run(Atomic::fetch_add(&load.remote, 0, 1));
            side.barrier();
            exchange(side);
        },
        |side| {
            let _target = Target::start(side);
            side.barrier();
            side.barrier();
            exchange(side);
        },
    );
}

/// Runs rounds until `is_over`.
#[track_caller]
fn send_until(side: &mut Side, sender: &mut Sender, mut is_over: impl FnMut(&Side) -> bool) {
    let start = Instant::now();
    while !is_over(side) {
        assert!(start.elapsed() < PATIENCE, "the traffic went on in vain");
        sender.round(side);
    }
}

/// Cuts a rail from another thread, so that traffic flows meanwhile, and then repairs it.
fn cut_and_repair(side: &mut Side, sender: &mut Sender, rail: usize, harm: fn(usize) -> Harm) {
    let failures = |side: &Side| side.engine.metrics().nics[rail].link_failures;
    let before = failures(side);
    let harm = std::thread::scope(|scope| {
        let cutting = scope.spawn(|| harm(2 * rail));
        send_until(side, sender, |side| cutting.is_finished() && failures(side) > before);
        cutting.join().unwrap()
    });
    sender.round(side);
    let carried = bytes_by_nic(side);
    sender.round(side);
    assert_eq!(bytes_by_nic(side)[rail], carried[rail], "a rail that is cut carries nothing");

    drop(harm);
    send_until(side, sender, |side| bytes_by_nic(side)[rail] > carried[rail]);
}

/// Total loss on the rail of a device, in both directions.
fn total_loss(device: usize) -> Harm {
    Harm::links(&[device, device + 1], "loss 100")
}

/// The messages move to the rail that survives. So when the rails are cut in turn, each cut but
/// the first hits the one that carries them, and cutting one twice hits the one that does not.
fn cut_rails(drive: Drive, links_per_rail: u64, rails: &[usize], harm: fn(usize) -> Harm) {
    pair(
        &two_rails(drive).set("verbs.qps", &links_per_rail.to_string()).patient(),
        |side| {
            side.until("all links are up", |side| links(side) == 2 * links_per_rail);
            let mut sender = Sender::start(side);
            rails.iter().for_each(|&rail| cut_and_repair(side, &mut sender, rail, harm));
            sender.finish(side);
        },
        receive_traffic,
    );
}

mod on_verbs {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn several_queue_pairs_share_a_pair_of_nics() {
        let setup = one_rail().patient().set("verbs.qps", "4");
        pair(
            &setup,
            |side| {
                side.until("all links are up", |side| links(side) == 4);
                rounds_of_traffic(side, 4);
            },
            receive_traffic,
        );
        abort_writes(setup, Abort::Revoke, 3);
    }

    mod test_links {
        use super::*;

        #[test]
        #[ignore = "needs an RDMA device"]
        fn canaries_stay_whole_on_a_rail_with_delay() {
            abort_with_delay(Transport::Verbs, Harm::links(&[1], "delay 50"));
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn canaries_stay_whole_on_two_rails() {
            let setup = two_rails(Drive::Thread);
            abort_writes(setup.clone(), Abort::Revoke, count(&setup, [5, 5, 200]));
            abort_writes(setup.clone(), Abort::RevokeWhileStopped, count(&setup, [3, 3, 200]));
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn total_loss_fails_every_token_until_it_ends() {
            // The peer's end may run out of retries first.
            let is_expected =
                |cause| matches!(cause, Fault::Verbs { status: 12, .. } | Fault::LinkDown);
            lose_the_only_link(|| total_loss(0), is_expected);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_port_that_goes_down_fails_every_token_until_it_returns() {
            // The NIC may fail a request before it reports its port.
            let is_expected = |cause| matches!(cause, Fault::Verbs { .. } | Fault::LinkDown);
            lose_the_only_link(|| Harm::port_down(0), is_expected);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn all_bytes_arrive_with_2_percent_loss() {
            let _loss = Harm::links(&[0, 1], "loss 2");
            all_bytes_arrive(Transport::Verbs);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn each_of_two_rails_carries_a_third() {
            // Otherwise a rail is as fast as its share of two busy cores.
            let _limit = Harm::links(&[0, 2], "rate 20");
            let first = |side: &mut Side| {
                side.until("both rails are up", |side| links(side) == 2);
                rounds_of_traffic(side, 6);
                let bytes = bytes_by_nic(side);
                let sum: u64 = bytes.iter().sum();
                assert!(bytes.len() == 2 && bytes.iter().all(|each| 3 * each >= sum), "{bytes:?}");
            };
            pair(&two_rails(Drive::Thread).patient(), first, receive_traffic);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_rail_whose_port_goes_down_costs_nothing() {
            cut_rails(Drive::Thread, 1, &[0, 1, 1], Harm::port_down);
            cut_rails(Drive::Inline, 2, &[1], Harm::port_down);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_rail_that_loses_every_packet_costs_nothing() {
            cut_rails(Drive::Thread, 1, &[0, 1, 1], total_loss);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        #[cfg(feature = "testkit")]
        fn a_panic_in_one_of_two_pollers_stops_both() {
            let setup = two_rails(Drive::Thread).set("core", "0,1").set("idle", "sleep");
            crate::host::a_panic_in_a_poller_fails_its_tokens_and_spares_the_host(setup);
        }
    }

    mod emulated {
        use super::*;

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_rail_that_loses_only_long_packets_costs_nothing() {
            let narrow = |device| Harm::links(&[device, device + 1], "mtu 1024");
            cut_rails(Drive::Thread, 1, &[0, 1, 1], narrow);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_nic_that_is_reset_costs_nothing() {
            let first = |side: &mut Side| {
                side.until("both rails are up", |side| links(side) == 2);
                let mut sender = Sender::start(side);
                for device in 0..4 {
                    let nic = |side: &Side| side.engine.metrics().nics.swap_remove(device / 2);
                    let failures = nic(side).link_failures;
                    std::thread::scope(|scope| {
                        scope.spawn(|| run(&format!("test-link {device} fatal")));
                        send_until(side, &mut sender, |side| nic(side).link_failures > failures);
                    });
                    sender.round(side);
                    let carried = nic(side).bytes;
                    send_until(side, &mut sender, |side| nic(side).bytes > carried);
                }
                sender.finish(side);
            };
            pair(&two_rails(Drive::Thread).patient(), first, receive_traffic);
        }
    }

    mod in_guest {
        use super::*;

        #[test]
        #[ignore = "needs an RDMA device"]
        fn canaries_stay_whole_on_tcp_with_delay() {
            abort_with_delay(Transport::Tcp, Harm::loopback("delay 50ms"));
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn total_loss_on_tcp_loses_the_peer_until_it_ends() {
            let setup = Setup::new(Transport::Tcp, Drive::Thread).set("peer_timeout", "4s");
            pair(
                &setup,
                |side| {
                    let load = Load::start(side);
                    side.barrier();
                    let harm = Harm::loopback("loss 100%");
                    load.assert_fails(side, Fault::PeerSilent);
                    side.barrier();
                    drop(harm);
                    reconnect(side);
                    exchange(side);
                },
                |side| {
                    let _target = Target::start(side);
                    side.barrier();
                    assert_eq!(await_loss(side), Fault::PeerSilent);
                    side.barrier();
                    reconnect(side);
                    exchange(side);
                },
            );
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn all_bytes_arrive_when_sockets_lose_2_percent_too() {
            let _loss = (Harm::links(&[0, 1], "loss 2"), Harm::loopback("loss 2%"));
            [Transport::Verbs, Transport::Tcp].into_iter().for_each(all_bytes_arrive);
        }
    }
}
