//! Peers that die, freeze, restart or never poll.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use spinlane::{
    Atomic, Descriptor, Drive, ErrorKind, Fault, Message, PeerEvent, Read, Receive, Rejection,
    Revoke, Rights, Signal, Transport, Write,
};

use crate::count;
use crate::load::{
    BYTES, LONG_MESSAGE_BYTES, Load, Target, assert_all_fail, await_bytes, await_event, await_loss,
    endless, exchange, pause_at_random, verify_canary, write_canary,
};
use crate::support::{PATIENCE, Setup, Side, pair, verify};

everywhere! {
    a_killed_target_fails_every_token_once,
    a_killed_initiator_leaves_its_target_whole,
    a_silent_peer_is_lost_and_can_connect_again,
    the_target_of_a_failed_write_is_told,
    a_peer_that_restarts_at_its_address_refuses_old_descriptors,
    shutdown_needs_no_help_from_a_frozen_peer,
    the_default_deadline_ends_work_for_a_peer_that_never_polls,
}

/// Serves the peer until this process is killed.
pub fn await_death(side: &mut Side) {
    side.hear::<()>();
    unreachable!("the parent says nothing more");
}

/// Both sides call it after a loss, and the child connects again.
pub fn reconnect(side: &mut Side) {
    side.barrier();
    side.peer = match side.is_first() {
        true => {
            side.barrier();
            side.engine.accept(PATIENCE).unwrap()
        }
        false => {
            let peer = side.engine.connect(side.their_address, PATIENCE).unwrap();
            side.barrier();
            peer
        }
    };
}

fn a_killed_target_fails_every_token_once(setup: Setup) {
    let kills = count(&setup, [10, 2, 50]);
    pair(
        &setup.patient(),
        |side| {
            for _ in 0..kills {
                let load = Load::start(side);
                pause_at_random(side);
                side.partner.kill();
                load.assert_fails(side, Fault::PeerClosed);
                assert_eq!(await_loss(side), Fault::PeerClosed);
                let later = [
                    side.port.start(Atomic::fetch_add(&load.remote, 0, 1)),
                    side.port.start(Message::bytes(&side.peer, b"too late")),
                    side.port.start(Signal::raise(&side.peer, 0)),
                ];
                assert_all_fail(side, &later, Fault::PeerClosed);
                side.respawn();
                exchange(side);
            }
            side.partner.kill();
        },
        |side| {
            if side.life() > 0 {
                exchange(side);
            }
            let _target = Target::offer(side);
            await_death(side);
        },
    );
}

fn a_killed_initiator_leaves_its_target_whole(setup: Setup) {
    let kills = count(&setup, [10, 2, 50]);
    pair(
        &setup.patient(),
        |side| {
            for kill in 0..kills {
                let target = Target::start(side);
                pause_at_random(side);
                // Every other death finds a revocation that waits for the dying peer.
                if kill % 2 == 1 {
                    side.partner.stop();
                    side.port.start(Revoke::new(&target.grant));
                }
                side.partner.kill();
                target.take_back(side);
                assert_eq!(await_loss(side), Fault::PeerClosed);
                side.port.drain().for_each(|revocation| revocation.result.unwrap());

                // The long message never came whole, and nothing overtook it.
                let into = side.region(LONG_MESSAGE_BYTES);
                let receive = side.port.start(Receive::new(&into).from(&side.peer));
                assert_all_fail(side, &[receive], Fault::PeerClosed);
                let refused = side.peer.grant(&into, Rights::WRITE).unwrap_err();
                assert_eq!(refused.kind(), ErrorKind::PeerLost);

                side.respawn();
                exchange(side);
                verify_canary(&target.region);
                assert_eq!(side.engine.signal(0), 0);
            }
            side.partner.kill();
        },
        |side| {
            if side.life() > 0 {
                exchange(side);
            }
            Load::start(side);
            await_death(side);
        },
    );
}

fn a_silent_peer_is_lost_and_can_connect_again(setup: Setup) {
    // Long enough that a loaded machine never makes the peer seem silent before it is stopped.
    let timeout = Duration::from_secs(3);
    pair(
        &setup.tweak(move |builder, side| match side {
            0 => builder.peer_timeout(timeout),
            _ => builder,
        }),
        |side| {
            let load = Load::start(side);
            side.barrier();
            side.partner.stop();
            load.assert_fails(side, Fault::PeerSilent);
            assert_eq!(await_loss(side), Fault::PeerSilent);
            side.partner.resume();
            reconnect(side);
            exchange(side);
            let stale = side.port.attempt(Atomic::fetch_add(&load.remote, 0, 1));
            assert!(matches!(stale.result, Err(Fault::PeerSilent | Fault::PeerClosed)));
        },
        |side| {
            let _target = Target::start(side);
            side.barrier();
            assert_eq!(await_loss(side), Fault::PeerClosed);
            reconnect(side);
            exchange(side);
        },
    );
}

fn the_target_of_a_failed_write_is_told(setup: Setup) {
    let causes = [Fault::Cancelled, Fault::TimedOut];
    pair(
        &setup.patient(),
        |side| {
            for expected in causes {
                let target = Target::offer(side);
                if expected == Fault::Cancelled {
                    await_bytes(side, &target.region);
                    side.barrier();
                }
                let told = await_event(side, |event| match event {
                    PeerEvent::WriteFailed { peer, grant, cause, .. } => Some((peer, grant, cause)),
                    _ => None,
                });
                assert_eq!(told, (side.peer.id(), target.grant.id(), expected));
                target.take_back(side);
                exchange(side);
                verify_canary(&target.region);
            }
        },
        |side| {
            let (source, plan) = (side.filled(BYTES, 1), endless());
            for cause in causes {
                let remote = side.borrow();
                let write = Write::plan(&source, &remote, &plan);
                let token = if cause == Fault::Cancelled {
                    let token = side.port.start(write);
                    side.barrier();
                    side.port.cancel(token).unwrap();
                    token
                } else {
                    side.port.start(write.timeout(Duration::from_millis(20)))
                };
                assert_all_fail(side, &[token], cause);
                exchange(side);
            }
        },
    );
}

/// Each life makes the same region and grant, so only the instance tells their descriptors apart.
fn a_peer_that_restarts_at_its_address_refuses_old_descriptors(setup: Setup) {
    pair(
        &setup,
        |side| {
            let (source, ours) = (side.filled(BYTES, 1), side.guarded(BYTES));
            side.tell(&"127.0.0.1:0");
            let address: SocketAddr = side.hear();
            let old_peer = side.engine.connect(address, PATIENCE).unwrap();
            side.barrier();
            let old_descriptor: Descriptor = side.hear();
            let old_remote = old_peer.import(&old_descriptor).unwrap();
            let old_grant = old_peer.grant(&ours, Rights::WRITE).unwrap();
            side.port.run(Write::new(&source, &old_remote));
            side.partner.kill();

            side.respawn();
            side.tell(&address.to_string());
            assert_eq!(side.hear::<SocketAddr>(), address);
            let new_peer = side.engine.connect(address, PATIENCE).unwrap();
            assert_ne!(new_peer.id(), old_peer.id());
            side.barrier();
            let new_remote = new_peer.import(&side.hear()).unwrap();
            let refused = new_peer.import(&old_descriptor).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::BadDescriptor, "{refused}");
            let stale = side.port.start(Write::new(&source, &old_remote));
            assert_all_fail(side, &[stale], Fault::PeerClosed);
            side.tell(old_grant.descriptor());
            side.barrier();
            side.port.run(Write::new(&source, &new_remote));
            side.barrier();
            verify_canary(&ours);
        },
        |side| {
            let builder = side.setup.builder(1).drive(Drive::Thread);
            let engine = builder.listen(side.hear::<String>()).start().unwrap();
            side.tell(&engine.local_address().unwrap());
            side.barrier();
            let peer = engine.accept(PATIENCE).unwrap();
            let region = side.memory().region(&engine, BYTES);
            write_canary(&region);
            let grant = peer.grant(&region, Rights::WRITE).unwrap();
            side.tell(grant.descriptor());
            let refused = peer.import(&side.hear()).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::BadDescriptor, "{refused}");
            verify_canary(&region);
            side.barrier();
            side.barrier();
            verify(&region, 1);
        },
    );
}

fn shutdown_needs_no_help_from_a_frozen_peer(setup: Setup) {
    pair(
        &setup.tweak(|builder, _| builder.grace(10 * PATIENCE)),
        |side| {
            let target = Target::start(side);
            let load = Load::without_receive(side);
            let (mut bytes, owner) = (vec![0; BYTES], Arc::new(()));
            let (pointer, kept) = (bytes.as_mut_ptr(), (bytes, owner.clone()));
            // SAFETY: The owner holds the bytes, and nothing else reaches them.
            let granted = unsafe { side.engine.register(pointer, BYTES as u64, kept) }.unwrap();
            let grant = side.peer.grant(&granted, Rights::WRITE).unwrap();
            side.barrier();

            side.partner.stop();
            drop((granted, grant));
            side.engine.shutdown();
            load.assert_fails(side, Fault::Shutdown);
            assert_eq!(side.peer.fault(), Some(Fault::Shutdown));
            let late = side.port.submit(Message::bytes(&side.peer, b"too late"));
            assert_eq!(late.unwrap_err().reason, Rejection::Closed);
            side.until("the owner is released", |_| Arc::strong_count(&owner) == 1);

            write_canary(&target.region);
            side.partner.resume();
            side.barrier();
            verify_canary(&target.region);
        },
        |side| {
            let load = Load::without_receive(side);
            let _target = Target::start(side);
            side.barrier();
            load.assert_fails(side, Fault::PeerClosed);
            side.barrier();
        },
    );
}

fn the_default_deadline_ends_work_for_a_peer_that_never_polls(setup: Setup) {
    let setup = setup.tweak(|builder, side| match side {
        0 => builder.deadline(Duration::from_millis(200)),
        _ => builder.drive(Drive::Inline),
    });
    pair(
        &setup,
        |side| {
            let (source, into) = (side.filled(BYTES, 1), side.region(BYTES));
            let (long, remote) = (side.region(LONG_MESSAGE_BYTES), side.borrow());
            let waits = [
                side.port.start(Receive::new(&into).from(&side.peer)),
                side.port.start(Signal::wait(0, 1)),
            ];
            side.hear::<()>();
            let mut tokens = vec![
                side.port.start(Write::new(&source, &remote)),
                side.port.start(Atomic::fetch_add(&remote, 0, 1)),
                side.port.start(Message::new(&side.peer, &long)),
            ];
            // A NIC reads with no help from its host.
            if side.setup.transport != Transport::Verbs {
                tokens.push(side.port.start(Read::new(&remote, &into)));
            }
            assert_all_fail(side, &tokens, Fault::TimedOut);
            assert_eq!(side.peer.fault(), None);

            side.tell(&());
            waits.into_iter().for_each(|token| drop(side.port.succeed(token)));
            // The deadline is so short that a loaded machine may miss it again.
            let write = || Write::new(&source, &remote);
            side.until("a write succeeds", |side| side.port.attempt(write()).result.is_ok());
            side.tell(&());
        },
        |side| {
            let target = Target::offer(side);
            side.tell(&());
            while !side.has_news() {
                std::thread::sleep(Duration::from_millis(1));
            }
            side.hear::<()>();
            side.port.run(Message::bytes(&side.peer, b"awake"));
            side.port.run(Signal::raise(&side.peer, 0));
            while !side.has_news() {
                assert!(side.port.next(Duration::from_millis(1)).is_none());
            }
            side.hear::<()>();
            verify(&target.region, 1);
        },
    );
}
