//! Work that only waits, in great numbers, and the order that it keeps.

use super::*;
use crate::gpu::Trigger;

const MANY: u64 = 10_000;

/// A thread engine with one poller, one with two, and an inline one.
fn servers() -> [Engine; 3] {
    let nic = |name| Nic::select(name).unwrap();
    let apart = listening().nic(nic("shm")).nic(nic("tcp")).idle(Idle::Sleep);
    [listening(), apart, listening().drive(Drive::Inline)].map(start)
}

fn tags(port: &mut Port, count: u64) -> Vec<u64> {
    (0..count).map(|_| port.next(LONG).unwrap().into_result().unwrap().tag).collect()
}

#[test]
fn gated_sends_of_many_lines_hold_up_no_other_line() {
    let engine = start(builder());
    let (peer, trigger) = (engine.myself().unwrap(), Trigger::new());
    let mut ports: Vec<_> = (0..100).map(|_| engine.port(2).unwrap()).collect();
    for port in &mut ports {
        port.submit(Message::bytes(&peer, b"").after_trigger(&trigger, 2).tag(1)).unwrap();
        port.submit(Message::bytes(&peer, b"").tag(2)).unwrap();
    }
    let mut last = engine.port(2).unwrap();
    last.submit(Message::bytes(&peer, b"").after_trigger(&trigger, 1).tag(1)).unwrap();
    last.submit(Message::bytes(&peer, b"").tag(2)).unwrap();
    trigger.bump();
    assert_eq!(tags(&mut last, 2), [1, 2]);
    assert!(ports.iter_mut().all(|port| port.drain().next().is_none()));
    trigger.bump();
    ports.iter_mut().for_each(|port| assert_eq!(tags(port, 2), [1, 2]));
}

#[test]
fn of_thousands_of_waits_just_those_end_whose_gates_have_opened() {
    for server in servers() {
        let client = start(builder().transport(Transport::Tcp));
        let (ours, _) = join(&client, &server);
        let (mut port, mut theirs) = (server.port(1 << 15).unwrap(), client.port(1).unwrap());
        let (peer, shared) = (server.myself().unwrap(), Trigger::new());
        let own: Vec<_> = (0..MANY).map(|_| Trigger::new()).collect();
        let mut tokens = Vec::new();
        for n in (0..MANY).rev() {
            let raise = || Signal::raise(&peer, 100).timeout(100 * LONG);
            tokens.extend([
                port.submit(Signal::wait(n as u32 % 10, 1 + n / 10).tag(n)).unwrap(),
                port.submit(raise().after_trigger(&shared, 1 + n).tag(MANY + n)).unwrap(),
                port.submit(raise().after_trigger(&own[n as usize], 1).tag(2 * MANY + n)).unwrap(),
            ]);
        }
        for round in 0..3 {
            run(&mut theirs, Signal::raise(&ours, 7)).unwrap();
            assert_eq!(tags(&mut port, 1), [10 * round + 7]);
            shared.bump();
            assert_eq!(tags(&mut port, 1), [MANY + round]);
            own[3000 * round as usize].bump();
            assert_eq!(tags(&mut port, 1), [2 * MANY + 3000 * round]);
        }
        let late = port.submit(Signal::wait(0, 1).timeout(Duration::from_millis(2))).unwrap();
        assert_eq!(port.wait(late, LONG).unwrap().unwrap().result, Err(Fault::TimedOut));
        for (at, token) in tokens.into_iter().enumerate() {
            if port.cancel(token).is_ok() && at % 100 == 0 {
                assert_eq!(port.wait(token, LONG).unwrap().unwrap().result, Err(Fault::Cancelled));
            }
        }
        while port.in_flight() > 0 {
            assert_eq!(port.next(LONG).unwrap().result, Err(Fault::Cancelled));
        }
    }
}

#[test]
fn a_stall_is_noticed_among_thousands_of_posted_receives() {
    let engine = start(builder().deadline(Duration::from_millis(200)));
    let (peer, mut port) = (engine.myself().unwrap(), engine.port(1 << 15).unwrap());
    let other = start(listening());
    let (silent, _) = join(&engine, &other);
    let region = engine.allocate(4 << 20, Place::Host).unwrap();
    (0..3 * MANY).for_each(|_| _ = port.submit(Receive::new(&region).from(&silent)).unwrap());
    assert_error(
        run(&mut port, Message::new(&peer, &region)),
        ErrorKind::Fault(Fault::TimedOut),
        &[],
    );
    assert_eq!(port.in_flight() as u64, 3 * MANY);
}

#[test]
fn a_gated_receive_can_keep_its_place() {
    for server in servers() {
        let clients = [Transport::Tcp, Transport::Shm].map(|it| start(builder().transport(it)));
        let [(near, peer), (far, other)] = clients.each_ref().map(|client| join(client, &server));
        let [mut first, mut second] = clients.each_ref().map(|client| client.port(1).unwrap());
        let (mut port, pool) = (server.port(8).unwrap(), server.pool(8, 1, Place::Host).unwrap());
        let receive = |from_any: bool| match Receive::new(pool.take().unwrap()) {
            receive if from_any => receive,
            receive => receive.from(&peer),
        };
        let byte = |port: &mut Port, token| {
            port.wait(token, LONG)
                .unwrap()
                .unwrap()
                .into_result()
                .unwrap()
                .buf
                .unwrap()
                .to_vec()
                .unwrap()[0]
        };
        for shape in 0..16 {
            let [a, b, c, is_cancelled] = [1, 2, 4, 8].map(|bit| shape & bit != 0);
            let trigger = Trigger::new();
            let gated = port.submit(receive(a).after_trigger(&trigger, 1).keep_place()).unwrap();
            let later = [b, c].map(|from_any| port.submit(receive(from_any)).unwrap());
            for byte in u8::from(is_cancelled)..3 {
                run(&mut first, Message::bytes(&near, &[byte])).unwrap();
            }
            eventually("they wait", || port.drain().next().is_none() && peer.has_message());
            if !(a || b || c) {
                run(&mut second, Message::bytes(&far, &[9])).unwrap();
                let unrelated = port.submit(receive(true).from(&other)).unwrap();
                assert_eq!(byte(&mut port, unrelated), 9);
            }
            if is_cancelled {
                port.cancel(gated).unwrap();
                assert_eq!(port.wait(gated, LONG).unwrap().unwrap().result, Err(Fault::Cancelled));
            } else {
                trigger.bump();
                assert_eq!(byte(&mut port, gated), 0);
            }
            assert_eq!(later.map(|token| byte(&mut port, token)), [1, 2]);
        }
        port.submit(receive(true).after_trigger(&Trigger::new(), 1).keep_place()).unwrap();
        drop(port);
        eventually("its buffer is back", || pool.available() == 8);
    }
}

/// One pass hears it, where a count of passes would take minutes of such polling.
#[test]
fn a_parked_link_is_heard_by_time() {
    let server = start(listening().drive(Drive::Inline));
    let clients = [(); 2].map(|()| start(builder()));
    let pairs = clients.each_ref().map(|client| join(client, &server));
    let mut port = server.port(1).unwrap();
    for (client, (ours, peer)) in clients.iter().zip(&pairs) {
        assert!(port.next(Duration::from_millis(100)).is_none());
        run(&mut client.port(1).unwrap(), Message::bytes(ours, b"")).unwrap();
        let is_heard = (0..100).any(|_| {
            thread::sleep(Duration::from_millis(20));
            port.drain().next().is_none() && peer.has_message()
        });
        assert!(is_heard);
    }
}
