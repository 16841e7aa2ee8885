//! What outlives what: owners, ports, peers and engines.

use std::sync::Arc;

use spinlane::gpu::Trigger;
use spinlane::{
    ErrorKind, Fault, Message, Read, Receive, Region, Rejection, Rights, Signal, Write,
};

use crate::suite::{next_message, say};
use crate::support::{A_WHILE, Side, fill, pattern, verify};

suite! {
    on_any_memory: [grants_and_regions_can_be_made_without_end],
    on_engine_memory: [
        an_owner_outlives_its_region_until_its_operations_end,
        dropping_a_region_revokes_it_and_releases_its_owner,
        a_dropped_port_cancels_and_returns_its_buffers,
        a_forgotten_port_only_leaks,
        shutting_down_fails_every_token,
    ],
    between_processes: [
        a_closed_peer_fails_its_tokens,
        messages_sent_before_a_close_are_received,
        messages_sent_before_a_shutdown_are_received,
    ],
}

/// A region of the caller's, and a count that falls to 1 when its owner has been dropped.
fn owned(side: &Side, len: usize) -> (Region, Arc<()>) {
    let (mut bytes, witness) = (vec![0u8; len], Arc::new(()));
    // SAFETY: The vector is part of its own owner, and nothing else reaches its bytes.
    let region =
        unsafe { side.engine.register(bytes.as_mut_ptr(), len as u64, (bytes, witness.clone())) };
    (region.unwrap(), witness)
}

fn is_released(witness: &Arc<()>) -> bool {
    Arc::strong_count(witness) == 1
}

fn an_owner_outlives_its_region_until_its_operations_end(side: &mut Side) {
    let ((source, witness), target, trigger) =
        (owned(side, 5000), side.region(5000), Trigger::new());
    fill(&source, side.seed(0));
    let _grant = side.lend(&target, Rights::WRITE);
    let remote = side.borrow();
    let write = side.port.start(Write::new(&source, &remote).after_trigger(&trigger, 1));
    drop((source, remote));
    side.pause(A_WHILE);
    assert!(!is_released(&witness));
    trigger.bump();
    side.port.succeed(write);
    side.until("the owner is released", |_| is_released(&witness));
    side.barrier();
    verify(&target, side.their_seed(0));
}

fn dropping_a_region_revokes_it_and_releases_its_owner(side: &mut Side) {
    let ((region, witness), local) = (owned(side, 5000), side.region(5000));
    let _grant = side.lend(&region, Rights::READ | Rights::WRITE);
    let remote = side.borrow();
    side.port.run(Write::new(&local, &remote));
    side.barrier();
    drop(region);
    side.until("the owner is released", |_| is_released(&witness));
    side.barrier();
    assert_eq!(side.port.attempt(Write::new(&local, &remote)).result, Err(Fault::Revoked));
    assert_eq!(side.port.attempt(Read::new(&remote, &local)).result, Err(Fault::Revoked));
}

fn a_dropped_port_cancels_and_returns_its_buffers(side: &mut Side) {
    let ((region, witness), pool, never) = (owned(side, 8), side.pool(2, 8), Trigger::new());
    side.port.start(Receive::new(pool.take().unwrap()));
    side.port.start(Receive::new(&region).from(&side.peer));
    side.port.start(Message::new(&side.peer, pool.take().unwrap()).after_trigger(&never, 1));
    drop(region);
    side.reopen_port();
    side.until("all is back", |_| pool.available() == 2 && is_released(&witness));
    never.bump();
    side.barrier();
    side.port.run(Message::bytes(&side.peer, b"new"));
    assert_eq!(next_message(side, &side.region(8)), b"new");
}

fn a_forgotten_port_only_leaks(side: &mut Side) {
    let (region, witness) = owned(side, 8);
    side.port.start(Receive::new(&region));
    side.barrier();
    std::mem::forget(side.port.take());
    drop(region);
    side.pause(A_WHILE);
    assert!(!is_released(&witness));
    side.engine.shutdown();
}

/// Each round takes the places of the last one's regions and grants, and often their addresses.
fn grants_and_regions_can_be_made_without_end(side: &mut Side) {
    for round in 0..20 {
        let (source, into) = (side.filled(2000, side.seed(round)), side.region(2000));
        let _grant = side.lend(&source, Rights::READ);
        let remote = side.borrow();
        side.port.run(Read::new(&remote, &into));
        verify(&into, side.their_seed(round));
        side.barrier();
    }
}

fn shutting_down_fails_every_token(side: &mut Side) {
    let (pool, region) = (side.pool(1, 8), side.filled(8, 1));
    let receive = side.port.start(Receive::new(pool.take().unwrap()));
    let wait = side.port.start(Signal::wait(0, 1));
    side.barrier();
    side.engine.shutdown();
    let done = side.port.end(receive);
    assert!(done.result == Err(Fault::Shutdown) && done.buf.is_some());
    assert_eq!(side.port.end(wait).result, Err(Fault::Shutdown));
    assert_eq!(side.port.submit(Signal::wait(0, 1)).unwrap_err().reason, Rejection::Closed);
    assert_eq!(side.engine.port(1).unwrap_err().kind(), ErrorKind::Closed);
    assert!(side.peer.fault().is_some());
    verify(&region, 1);
}

fn a_closed_peer_fails_its_tokens(side: &mut Side) {
    let (memory, never) = (side.region(2 << 20), Trigger::new());
    let _grant = side.lend(&memory, Rights::WRITE);
    let remote = side.borrow();
    let from_any = side.port.start(Signal::wait(0, 1));
    let mut tokens = vec![side.port.start(Write::new(&memory, &remote).after_trigger(&never, 1))];
    if side.is_first() {
        tokens.push(side.port.start(Receive::new(&memory).from(&side.peer)));
        tokens.push(side.port.start(Message::new(&side.peer, &memory)));
    }
    side.barrier();
    if !side.is_first() {
        side.peer.close();
    }
    for token in tokens {
        assert_eq!(side.port.end(token).result, Err(Fault::PeerClosed));
    }
    let late = [
        side.port.start(Write::new(&memory, &remote)),
        side.port.start(Write::new(&memory, &remote).after_trigger(&never, 1)),
        side.port.start(Message::bytes(&side.peer, b"gated").after_trigger(&never, 1)),
        say(side, b"late"),
    ];
    assert_eq!(late.map(|token| side.port.end(token).result), [Err(Fault::PeerClosed); 4]);
    side.until("the peer says why", |side| side.peer.fault() == Some(Fault::PeerClosed));
    assert_eq!(side.peer.grant(&memory, Rights::READ).unwrap_err().kind(), ErrorKind::PeerLost);
    side.port.cancel(from_any).unwrap();
    assert_eq!(side.port.end(from_any).result, Err(Fault::Cancelled));
}

fn messages_sent_before_a_close_are_received(side: &mut Side) {
    send_and_leave(side, |side| side.peer.close());
}

fn messages_sent_before_a_shutdown_are_received(side: &mut Side) {
    send_and_leave(side, |side| {
        drop(side.port.take());
        side.engine.shutdown();
    });
}

fn send_and_leave(side: &mut Side, leave: fn(&mut Side)) {
    const LENGTHS: [u64; 5] = [5, 0, 60_000, 1024, 1];
    let memory = side.filled(60_000, side.seed(0));
    if !side.is_first() {
        let send = |len| side.port.start(Message::new(&side.peer, memory.slice(..len)));
        let sends = LENGTHS.map(send);
        side.port.succeed_all(sends);
        return leave(side);
    }
    side.until("the peer has gone", |side| side.peer.fault().is_some());
    for len in LENGTHS {
        assert_eq!(next_message(side, &memory), pattern(side.their_seed(0), len as usize));
    }
    let done = side.port.attempt(Receive::new(&memory).from(&side.peer));
    assert_eq!(done.result, Err(Fault::PeerClosed));
}
