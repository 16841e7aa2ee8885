//! Triggers and latches, as a host without a GPU uses them.

use spinlane::gpu::{Latch, Trigger};
use spinlane::{Atomic, Fault, Message, Read, Receive, Rights, Signal, Write};

use crate::suite::{assert_holds, next_message, say};
use crate::support::{A_WHILE, Side, contents, fill, verify};

suite! {
    on_engine_memory: [
        a_trigger_holds_every_kind_of_operation,
        later_sends_wait_behind_a_gated_one,
        a_cancelled_gate_lets_later_sends_go,
        a_latch_counts_and_keeps_the_first_fault,
    ],
}

fn a_trigger_holds_every_kind_of_operation(side: &mut Side) {
    let (source, word, trigger) = (side.region(3000), side.region(8), Trigger::new());
    let [written, read, received] = [(); 3].map(|()| side.guarded(3000));
    let _grants = [
        side.lend(&source, Rights::READ),
        side.lend(&written, Rights::WRITE),
        side.lend(&word, Rights::ATOMIC),
    ];
    let (readable, writable, counter) = (side.borrow(), side.borrow(), side.borrow());
    let (port, peer) = (&mut side.port, &side.peer);
    let tokens = [
        port.start(Write::new(&source, &writable).after_trigger(&trigger, 2)),
        port.start(Read::new(&readable, &read).after_trigger(&trigger, 2)),
        port.start(Message::new(peer, &source).after_trigger(&trigger, 2)),
        port.start(Receive::new(&received).from(peer).after_trigger(&trigger, 2)),
        port.start(Signal::raise(peer, 0).after_trigger(&trigger, 2)),
        port.start(Atomic::fetch_add(&counter, 0, 1).after_trigger(&trigger, 2)),
    ];
    trigger.bump();
    port.run(Signal::raise(peer, 1).after_trigger(&trigger, 1));
    port.run(Signal::wait(1, 1));
    assert!(port.wait_any(&tokens, A_WHILE).unwrap().is_none());
    [&written, &read, &received].into_iter().for_each(|region| assert_holds(region, []));
    assert_eq!((side.engine.signal(0), contents(&word)), (0, vec![0; 8]));

    fill(&source, side.seed(0));
    side.barrier();
    trigger.bump();
    drop(trigger);
    side.port.succeed_all(tokens);
    side.port.run(Signal::wait(0, 1));
    side.barrier();
    [&written, &read, &received].into_iter().for_each(|region| verify(region, side.their_seed(0)));
    assert_eq!(contents(&word), 1u64.to_ne_bytes());
}

fn later_sends_wait_behind_a_gated_one(side: &mut Side) {
    let (scratch, [first, second]) = (side.region(8), [Trigger::new(), Trigger::new()]);
    let sends = [
        say(side, b"0"),
        side.port.start(Message::bytes(&side.peer, b"1").after_trigger(&first, 1)),
        say(side, b"2"),
        side.port.start(Message::bytes(&side.peer, b"3").after_trigger(&second, 1)),
        say(side, b"4"),
    ];
    second.bump();
    assert_eq!(next_message(side, &scratch), b"0");
    let receive = side.port.start(Receive::new(&scratch));
    side.port.assert_pending(receive);
    side.barrier();
    first.bump();
    let last = say(side, b"5");
    side.port.succeed(receive);
    assert_eq!(contents(&scratch)[0], b'1');
    for digit in b'2'..=b'5' {
        assert_eq!(next_message(side, &scratch), [digit]);
    }
    side.port.succeed_all(sends.into_iter().chain([last]));
}

fn a_cancelled_gate_lets_later_sends_go(side: &mut Side) {
    let (scratch, never) = (side.region(8), Trigger::new());
    let gated = side.port.start(Message::bytes(&side.peer, b"never").after_trigger(&never, 1));
    let behind = say(side, b"behind");
    side.port.assert_pending(behind);
    side.port.cancel(gated).unwrap();
    assert_eq!(side.port.end(gated).result, Err(Fault::Cancelled));
    assert_eq!(next_message(side, &scratch), b"behind");
    side.port.succeed(behind);
}

fn a_latch_counts_and_keeps_the_first_fault(side: &mut Side) {
    let (scratch, latch) = (side.region(8), Latch::new());
    let receive = side.port.start(Receive::new(&scratch).release(&latch));
    side.port.assert_pending(receive);
    assert_eq!(latch.releases(), 0);
    side.barrier();
    let send = side.port.start(Message::bytes(&side.peer, b"x").release(&latch));
    side.until("both release it, uncollected", |_| latch.releases() == 2);
    assert_eq!((latch.status(), contents(&scratch)[0]), (Ok(()), b'x'));
    side.port.succeed_all([receive, send]);

    let wait = side.port.start(Signal::wait(0, 1).release(&latch));
    side.port.cancel(wait).unwrap();
    assert_eq!(side.port.end(wait).result, Err(Fault::Cancelled));
    let late = Signal::wait(0, 1).release(&latch).timeout(A_WHILE / 10);
    assert_eq!(side.port.attempt(late).result, Err(Fault::TimedOut));
    side.port.run(Signal::wait(0, 0).release(&latch));
    assert_eq!((latch.releases(), latch.status()), (5, Err(Fault::Cancelled)));
    latch.clear();
    assert_eq!(latch.status(), Ok(()));
}
