//! The ways to collect completions, and several ports of one engine.

use std::time::Duration;

use spinlane::gpu::Trigger;
use spinlane::{Drive, ErrorKind, Fault, Message, Receive, Rejection, Rights, Signal, Write};

use crate::support::{A_WHILE, PATIENCE, Side, TestPort, verify};

suite! {
    on_engine_memory: [
        each_way_to_wait_collects_once,
        finishing_turns_a_fault_into_an_error,
        threads_have_a_port_each,
        a_port_moves_to_another_thread,
    ],
}

fn each_way_to_wait_collects_once(side: &mut Side) {
    let triggers = [(); 6].map(|()| Trigger::new());
    let (port, peer) = (&mut side.port, &side.peer);
    assert!(port.next(Duration::ZERO).is_none() && port.wait_any(&[], PATIENCE).unwrap().is_none());
    assert!(port.wait_all(&[], PATIENCE).unwrap());
    let raise = |(tag, gate)| port.start(Signal::raise(peer, 0).after_trigger(gate, 1).tag(tag));
    let tokens: Vec<_> = (0..).zip(&triggers).map(raise).collect();
    assert_eq!((port.in_flight(), port.room()), (6, side.setup.depth - 6));
    assert!(port.poll(tokens[0]).unwrap().is_none() && port.drain().next().is_none());
    assert!(port.wait(tokens[0], Duration::ZERO).unwrap().is_none());
    assert!(port.next(A_WHILE).is_none());

    triggers[5].bump();
    assert!(!port.wait_all(&tokens, A_WHILE).unwrap());
    let done = port.wait_any(&tokens, Duration::MAX).unwrap().unwrap();
    assert_eq!((done.token, done.tag, done.result), (tokens[5], 5, Ok(())));
    triggers[4].bump();
    assert_eq!(port.next(PATIENCE).unwrap().token, tokens[4]);
    for index in [2, 0, 1] {
        triggers[index].bump();
        assert!(port.wait_all(&[tokens[index]], PATIENCE).unwrap());
    }
    assert_eq!(port.drain().next().unwrap().tag, 2);
    assert!(port.drain().map(|done| done.tag).eq([0, 1]));
    triggers[3].bump();
    side.until("polling alone ends it", |side| side.port.poll(tokens[3]).unwrap().is_some());
    side.port.run(Signal::wait(0, 6));
}

fn finishing_turns_a_fault_into_an_error(side: &mut Side) {
    let pool = side.pool(1, 8);
    let port = &mut side.port;
    let unanswered = port.start(Receive::new(pool.take().unwrap()).timeout(A_WHILE));
    assert_eq!(port.finish(unanswered).unwrap_err().kind(), ErrorKind::Fault(Fault::TimedOut));
    assert_eq!((pool.available(), port.in_flight()), (1, 0));
    side.barrier();

    let (port, peer) = (&mut side.port, &side.peer);
    let sent = port.start(Message::bytes(peer, b"hello"));
    let received = port.start(Receive::new(pool.take().unwrap()).tag(7));
    let done = port.finish(received).unwrap();
    assert_eq!((done.token, done.tag, done.value), (received, 7, 5));
    assert_eq!(done.buf.unwrap().as_slice(), Some(&b"hello"[..]));
    port.finish(sent).unwrap();
    for collected in [unanswered, sent, received] {
        let stale = port.finish(collected).unwrap_err();
        assert_eq!(stale.kind(), ErrorKind::Rejected(Rejection::StaleToken));
    }
}

/// Each thread numbers its messages, and they arrive in that order.
fn threads_have_a_port_each(side: &mut Side) {
    const COUNT: u8 = 30;
    if side.setup.drive == Drive::Inline {
        return assert_eq!(side.engine.port(8).unwrap_err().kind(), ErrorKind::Limit);
    }
    let (source, target) = (side.filled(3 * 30 * 50, side.seed(0)), side.region(3 * 30 * 50));
    let _grant = side.lend(&target, Rights::WRITE);
    let (remote, pool) = (side.borrow(), side.pool(4, 2));
    std::thread::scope(|scope| {
        for thread in 0..3u8 {
            let mut port = TestPort::open(&side.engine, &side.setup);
            let (peer, source, remote, pool) = (&side.peer, &source, &remote, &pool);
            scope.spawn(move || {
                for n in 0..COUNT {
                    let at = (u64::from(thread * COUNT + n)) * 50;
                    let write = Write::new(source.slice(at..at + 50), remote).at(at).then_signal(0);
                    let write = port.start(write);
                    let mut buf = pool.take().unwrap();
                    buf.fill(&[thread, n]).unwrap();
                    port.run(Message::new(peer, buf));
                    port.succeed(write);
                }
            });
        }
        let mut next = [0; 3];
        for _ in 0..3 * usize::from(COUNT) {
            let buf = side.port.run(Receive::new(pool.take().unwrap())).buf.unwrap();
            let &[thread, n] = buf.as_slice().unwrap() else { panic!("{buf:?}") };
            assert_eq!(n, next[usize::from(thread)]);
            next[usize::from(thread)] += 1;
        }
    });
    side.port.run(Signal::wait(0, 3 * u64::from(COUNT)));
    verify(&target, side.their_seed(0));
    side.barrier();
}

fn a_port_moves_to_another_thread(side: &mut Side) {
    let scratch = side.region(8);
    let tokens = [
        side.port.start(Receive::new(&scratch)),
        side.port.start(Message::bytes(&side.peer, b"hi")),
    ];
    let port = &mut side.port;
    std::thread::scope(|scope| {
        scope.spawn(move || assert_eq!(tokens.map(|token| port.succeed(token).value), [2, 2]));
    });
}
