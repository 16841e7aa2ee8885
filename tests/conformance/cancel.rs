//! Cancels and timeouts: each ends its own operation and no other, and loses no message.

use std::time::Duration;

use spinlane::gpu::Trigger;
use spinlane::{Atomic, Fault, Message, Read, Receive, Revoke, Rights, Scatter, Signal, Write};

use crate::suite::{assert_holds, large, next_message, say, write_once_linked};
use crate::support::{A_WHILE, Side, contents, verify};

suite! {
    on_any_memory: [a_cancelled_transfer_leaves_its_neighbour_whole, a_stalled_send_can_be_given_up],
    on_engine_memory: [
        whatever_waits_can_be_cancelled,
        whatever_waits_can_time_out,
        a_cancelled_receive_loses_no_message,
        a_late_cancel_changes_nothing,
    ],
    between_processes: [timeouts_need_no_help_from_a_frozen_peer],
}

fn whatever_waits_can_be_cancelled(side: &mut Side) {
    end_each_kind(side, Fault::Cancelled, Duration::MAX);
}

fn whatever_waits_can_time_out(side: &mut Side) {
    end_each_kind(side, Fault::TimedOut, A_WHILE / 10);
}

fn end_each_kind(side: &mut Side, fault: Fault, timeout: Duration) {
    let (memory, pool, never) = (side.guarded(64), side.pool(1, 8), Trigger::new());
    let _grant = side.lend(&memory, Rights::READ | Rights::WRITE | Rights::ATOMIC);
    let (remote, zeros) = (side.borrow(), side.region(64));
    let (port, peer) = (&mut side.port, &side.peer);
    let write = || Write::new(&zeros, &remote).after_trigger(&never, 1).timeout(timeout);
    let bystander = port.start(Signal::wait(1, 1));
    let tokens = [
        port.start(Receive::new(pool.take().unwrap()).timeout(timeout)),
        port.start(Receive::new(&memory).from(peer).timeout(timeout)),
        port.start(Signal::wait(0, 1).timeout(timeout)),
        port.start(Message::new(peer, &zeros).after_trigger(&never, 1).timeout(timeout)),
        port.start(write().then_signal(0)),
        port.start(Scatter::new(&[write(), write()])),
        port.start(Read::new(&remote, &zeros).after_trigger(&never, 1).timeout(timeout)),
        port.start(Signal::raise(peer, 0).after_trigger(&never, 1).timeout(timeout)),
        port.start(Atomic::fetch_add(&remote, 0, 1).after_trigger(&never, 1).timeout(timeout)),
    ];
    for token in tokens {
        if fault == Fault::Cancelled {
            assert!(port.poll(token).unwrap().is_none());
            port.cancel(token).unwrap();
            port.cancel(token).unwrap();
        }
        let done = port.end(token);
        assert_eq!((done.result, done.value), (Err(fault), 0));
        assert_eq!(done.buf.is_some(), token == tokens[0]);
    }
    never.bump();
    side.barrier();
    side.port.run(Signal::raise(&side.peer, 1));
    side.port.succeed(bystander);
    side.port.run(Message::bytes(&side.peer, b"next"));
    assert_holds(&memory, []);
    assert_eq!((side.engine.signal(0), contents(&zeros)), (0, vec![0; 64]));
    assert_eq!(next_message(side, &zeros), b"next");
}

fn a_cancelled_receive_loses_no_message(side: &mut Side) {
    const COUNT: u64 = 100;
    let (source, into) = (side.filled(20_000, side.seed(0)), side.region(20_000));
    let len = |n: u64| if n % 4 == 3 { 20_000 - n } else { n };
    let mut sends = Vec::new();
    for n in 0..COUNT {
        sends.push(side.port.start(Message::new(&side.peer, source.slice(..len(n)))));
        let receive = side.port.start(Receive::new(&into));
        (0..n % 5).for_each(|_| drop(side.port.drain()));
        side.port.cancel(receive).unwrap();
        let done = side.port.end(receive);
        let received = match done.result {
            Err(Fault::Cancelled) => side.port.run(Receive::new(&into)).value,
            _ => done.into_result().unwrap().value,
        };
        assert_eq!(received, len(n));
    }
    side.port.succeed_all(sends);
}

fn a_late_cancel_changes_nothing(side: &mut Side) {
    let send = say(side, b"sent");
    assert!(side.port.wait_all(&[send], crate::support::PATIENCE).unwrap());
    side.port.cancel(send).unwrap();
    side.port.succeed(send);
    // These take slots that cancelled operations have had.
    for value in 1..=3 {
        let cancelled = side.port.start(Signal::wait(0, 9));
        side.port.cancel(cancelled).unwrap();
        assert_eq!(side.port.end(cancelled).result, Err(Fault::Cancelled));
        let wait = side.port.start(Signal::wait(0, value));
        side.port.run(Signal::raise(&side.peer, 0));
        side.port.succeed(wait);
    }
    assert_eq!(next_message(side, &side.region(8)), b"sent");
}

fn a_cancelled_transfer_leaves_its_neighbour_whole(side: &mut Side) {
    let len = large(side);
    let source = side.filled(len, side.seed(0));
    let (doomed, spared, into) = (side.region(len), side.region(100_000), side.region(len));
    let _grants = [
        side.lend(&source, Rights::READ),
        side.lend(&doomed, Rights::WRITE),
        side.lend(&spared, Rights::WRITE),
    ];
    let (readable, to_doomed, to_spared) = (side.borrow(), side.borrow(), side.borrow());
    let write = side.port.start(Write::new(&source, &to_doomed));
    let read = side.port.start(Read::new(&readable, &into));
    let neighbour = side.port.start(Write::new(source.slice(..100_000), &to_spared));
    side.port.run(Write::new(source.slice(..1), &to_spared));
    let [is_written, is_read] = [write, read].map(|token| {
        side.port.cancel(token).unwrap();
        let result = side.port.end(token).result;
        assert!(matches!(result, Ok(()) | Err(Fault::Cancelled)), "{result:?}");
        result.is_ok()
    });
    if is_read {
        verify(&into, side.their_seed(0));
    }
    // Whatever its outcome, a read that has completed writes nothing more.
    into.write(0, &vec![crate::support::GUARD; len]).unwrap();
    side.port.succeed(neighbour);
    side.tell(&is_written);
    if side.hear() {
        verify(&doomed, side.their_seed(0));
    }
    verify(&spared, side.their_seed(0));
    side.barrier();
    assert_holds(&into, []);
}

fn a_stalled_send_can_be_given_up(side: &mut Side) {
    let (source, into) = (side.filled(large(side), side.seed(0)), side.region(large(side)));
    let stalled = side.port.start(Message::new(&side.peer, &source));
    let queued = Message::bytes(&side.peer, b"queued").timeout(A_WHILE);
    let queued = side.port.start(queued);
    let last = say(side, b"last");
    assert_eq!(side.port.end(queued).result, Err(Fault::TimedOut));
    side.port.cancel(stalled).unwrap();
    assert_eq!(side.port.end(stalled).result, Err(Fault::Cancelled));
    side.barrier();
    // A receive meets the unfinished message only if it comes before the news of its end.
    let mut done = side.port.attempt(Receive::new(&into));
    if done.result == Err(Fault::Abandoned) {
        done = side.port.attempt(Receive::new(&into));
    }
    assert_eq!(done.into_result().unwrap().value, 4);
    assert_eq!(contents(&into)[..4], *b"last");
    side.port.succeed(last);
}

fn timeouts_need_no_help_from_a_frozen_peer(side: &mut Side) {
    let memory = side.region(4096);
    let grant = side.lend(&memory, Rights::READ | Rights::WRITE | Rights::ATOMIC);
    let remote = side.borrow();
    side.barrier();
    if side.is_first() {
        side.partner.stop();
        let tokens = [
            side.port.start(Write::new(&memory, &remote).timeout(A_WHILE)),
            side.port.start(Atomic::fetch_add(&remote, 0, 1).timeout(A_WHILE)),
        ];
        // A NIC answers a read for a frozen process, and a revocation may need no answer at all.
        let either = [
            side.port.start(Read::new(&remote, &memory).timeout(A_WHILE)),
            side.port.start(Revoke::new(&grant).timeout(A_WHILE)),
        ];
        for token in tokens {
            assert_eq!(side.port.end(token).result, Err(Fault::TimedOut));
        }
        for token in either {
            assert!(matches!(side.port.end(token).result, Ok(()) | Err(Fault::TimedOut)));
        }
        side.partner.resume();
        side.port.run(Revoke::new(&grant));
        write_once_linked(side, &memory, &remote).unwrap();
    }
    side.barrier();
}
