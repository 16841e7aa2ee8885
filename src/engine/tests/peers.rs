//! A peer's life: one connection per engine, loss, restart, events and shutdown.

use std::sync::Barrier;

use super::*;

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

#[test]
fn engines_that_dial_each_other_at_once_and_twice_have_one_connection() {
    for transport in TRANSPORTS.repeat(8) {
        let engines = [(); 2].map(|()| start(listening().transport(transport)));
        let (engines, together) = (&engines, &Barrier::new(4));
        let peers = thread::scope(|scope| {
            let dial = |side: usize| {
                scope.spawn(move || {
                    together.wait();
                    engines[side].connect(address(&engines[1 - side]), LONG).unwrap()
                })
            };
            [0, 1, 0, 1].map(dial).map(|dial| dial.join().unwrap())
        });
        for (side, engine) in engines.iter().enumerate() {
            assert_eq!(peers[side], peers[side + 2]);
            assert_eq!(engine.accept(LONG).unwrap(), peers[side]);
            assert_error(engine.accept(Duration::ZERO), ErrorKind::TimedOut, &[]);
            assert_eq!(engine.peers(), [peers[side].clone()]);
        }
        exchange((&engines[0], &peers[0]), (&engines[1], &peers[1])).unwrap();
    }
}

#[test]
fn an_engines_own_address_is_itself() {
    let engine = start(listening());
    let myself = engine.connect(address(&engine), LONG).unwrap();
    assert_eq!((myself.transport(), &myself), (Transport::Local, &engine.myself().unwrap()));
    exchange((&engine, &myself), (&engine, &myself)).unwrap();
    myself.close();
    assert_ne!(engine.myself().unwrap(), myself);
}

#[test]
fn a_connection_outlives_its_handles_until_it_is_closed() {
    for transport in TRANSPORTS {
        let (client, server) = (start(builder().transport(transport)), start(listening()));
        let id = join(&client, &server).0.id();
        assert_eq!(client.next_event(LONG), Some(PeerEvent::Up { peer: id }));
        let (ours, theirs) = (client.peer(id).unwrap(), server.peers().remove(0));
        ours.close();
        assert_eq!((ours.fault(), client.peer(id)), (Some(Fault::PeerClosed), None));
        assert_eq!(await_loss(&client, &ours), Fault::PeerClosed);
        let (ours_again, theirs_again) = join(&client, &server);
        assert_eq!(await_loss(&server, &theirs), Fault::PeerClosed);
        assert!(ours_again != ours && theirs_again != theirs);
        exchange((&client, &ours_again), (&server, &theirs_again)).unwrap();
    }
}

#[test]
fn a_restarted_peer_is_waited_for_and_is_a_new_instance() {
    let (client, server) = (start(builder()), start(listening()));
    let (old, theirs) = join(&client, &server);
    let region = server.allocate(8, Place::Host).unwrap();
    let descriptor = theirs.grant(&region, Rights::WRITE).unwrap().descriptor().clone();
    // Its half of this socket keeps the port from other tests.
    let (at, _reservation) = (address(&server), TcpStream::connect(address(&server)).unwrap());
    join(&start(builder()), &server);
    server.shutdown();
    assert_eq!(await_loss(&client, &old), Fault::PeerClosed);
    assert!(client.connect(at, Duration::from_millis(20)).is_err());
    let (new, _server) = thread::scope(|scope| {
        let dial = scope.spawn(|| client.connect(at, LONG).unwrap());
        let server = start(builder().listen(at));
        (dial.join().unwrap(), server)
    });
    assert_ne!(new, old);
    assert_error(new.import(&descriptor), ErrorKind::BadDescriptor, &["restarted"]);
}

#[test]
fn a_silent_peer_is_lost() {
    let hasty = builder().heartbeat(Duration::from_millis(10)).peer_timeout(Duration::from_secs(1));
    let (client, server) = (start(hasty.secret("s")), start(listening().secret("s")));
    let proxy = Proxy::new(address(&server));
    let peer = client.connect(proxy.address, LONG).unwrap();
    proxy.freeze();
    assert_eq!(await_loss(&client, &peer), Fault::PeerSilent);
    assert_eq!((peer.fault(), client.peers()), (Some(Fault::PeerSilent), vec![]));
}

/// Two engines on TCP, with a proxy between them.
fn through_proxy(client: Builder, server: Builder) -> ([Engine; 2], [Peer; 2], Proxy) {
    let hasty = |builder: Builder| {
        let builder = builder.heartbeat(Duration::from_millis(50)).peer_timeout(SHORT_TIMEOUT);
        start(builder.secret("s").transport(Transport::Tcp))
    };
    let (client, server) = (hasty(client), hasty(server));
    let proxy = Proxy::new(address(&server));
    let peers = [client.connect(proxy.address, LONG).unwrap(), server.accept(LONG).unwrap()];
    ([client, server], peers, proxy)
}

const SHORT_TIMEOUT: Duration = Duration::from_secs(4);

#[test]
fn a_lane_that_drops_bytes_in_either_direction_loses_the_peer_and_is_replaced() {
    let drop_one_way = |bit: u32| {
        let (engines, peers, proxy) = through_proxy(builder(), listening());
        let ([client, server], [ours, theirs]) = (&engines, &peers);
        exchange((client, ours), (server, theirs)).unwrap();
        proxy.harm.dropping.store(1 << bit, Ordering::Release);
        let timed_out = crate::sys::os::socket::TIMED_OUT;
        assert!(exchange((client, ours), (server, theirs)).is_err());
        // The end that is told may first see the lane that still works close.
        assert!([await_loss(client, ours), await_loss(server, theirs)].contains(&timed_out));
        let again = [client.connect(proxy.address, LONG).unwrap(), server.accept(LONG).unwrap()];
        exchange((client, &again[0]), (server, &again[1])).unwrap();
    };
    thread::scope(|scope| (2..6).for_each(|bit| drop(scope.spawn(move || drop_one_way(bit)))));
}

#[test]
fn a_peer_that_does_not_read_its_lanes_is_slow_and_not_lost() {
    let ([client, server], [ours, theirs], _proxy) =
        through_proxy(builder(), listening().drive(Drive::Inline));
    let [near, far] = [&client, &server].map(|engine| engine.adopt(vec![0; 32 << 20]).unwrap());
    let grant = theirs.grant(&far, Rights::WRITE).unwrap();
    let remote = ours.import(grant.descriptor()).unwrap();
    let (mut port, mut their_port) = (client.port(1).unwrap(), server.port(1).unwrap());
    let token = port.submit(Write::new(&near, &remote)).unwrap();
    assert!(port.wait(token, 2 * SHORT_TIMEOUT).unwrap().is_none());
    let mut result = None;
    eventually("the write ends", || {
        their_port.next(Duration::from_millis(10));
        result = port.poll(token).unwrap().map(|completion| completion.result);
        result.is_some()
    });
    assert_eq!((result, ours.fault(), theirs.fault()), (Some(Ok(())), None, None));
}

#[test]
fn a_changed_control_message_loses_the_peer() {
    let (client, server) = (start(builder().secret("s")), start(listening().secret("s")));
    let proxy = Proxy::new(address(&server));
    let (ours, theirs) =
        (client.connect(proxy.address, LONG).unwrap(), server.accept(LONG).unwrap());
    proxy.harm.is_broken.store(true, Ordering::Release);
    // Whoever notices first hangs up on the other.
    assert!([await_loss(&client, &ours), await_loss(&server, &theirs)].contains(&Fault::Protocol));
}

#[test]
fn messages_outlive_their_sender_and_wait_for_accept() {
    for transport in TRANSPORTS {
        let (client, server) = (start(builder().transport(transport)), start(listening()));
        let peer = client.connect(address(&server), LONG).unwrap();
        run(&mut client.port(1).unwrap(), Message::bytes(&peer, b"last")).unwrap();
        drop(client);
        await_event(&server, |event| matches!(event, PeerEvent::Down { .. }).then_some(()));
        let (gone, inbox) = (server.accept(LONG).unwrap(), server.adopt([0; 4]).unwrap());
        run(&mut server.port(1).unwrap(), Receive::new(&inbox).from(&gone)).unwrap();
        let mut bytes = [0; 4];
        inbox.read(0, &mut bytes).unwrap();
        assert_eq!((&bytes, gone.fault()), (b"last", Some(Fault::PeerClosed)));
    }
}

#[test]
fn an_inline_engine_with_no_port_still_lets_its_peers_go() {
    let server = start(listening().drive(Drive::Inline).set("max_peers", "1").unwrap());
    for _ in 0..3 {
        let (_, theirs) = join(&start(builder()), &server);
        assert_eq!(await_loss(&server, &theirs), Fault::PeerClosed);
    }
}

#[test]
fn each_side_beats_often_enough_for_the_other() {
    let timeout = Duration::from_secs(6);
    let client = start(builder().peer_timeout(timeout));
    let server = start(listening().heartbeat(LONG / 2));
    let (peer, _) = join(&client, &server);
    thread::sleep(timeout + timeout / 3);
    assert_eq!(peer.fault(), None);
}

#[test]
fn shutdown_needs_no_peer_and_ends_all_that_waits() {
    let server = start(listening().secret("s").transport(Transport::Tcp));
    let (client, proxy) = (start(listening().secret("s")), Proxy::new(address(&server)));
    let peer = client.connect(proxy.address, LONG).unwrap();
    let (region, is_released) = memory::witnessed(&client);
    let _grant = peer.grant(&region, Rights::WRITE).unwrap();
    proxy.freeze();
    drop(region);
    thread::scope(|scope| {
        scope.spawn(|| assert_error(client.accept(Duration::MAX), ErrorKind::Closed, &[]));
        scope.spawn(|| assert_error(client.connect(proxy.address, LONG), ErrorKind::Closed, &[]));
        scope.spawn(|| client.shutdown());
        client.shutdown();
    });
    assert_eq!(peer.fault(), Some(Fault::Shutdown));
    eventually("the owner is released", is_released);
    assert_eq!(await_loss(&client, &peer), Fault::Shutdown);
    assert_eq!(client.next_event(Duration::MAX), None);
    assert_error(client.allocate(1, Place::Host), ErrorKind::Closed, &["shut down"]);
    assert_error(client.port(1), ErrorKind::Closed, &[]);
    peer.close();
}

#[test]
fn only_an_engine_that_listens_accepts() {
    let engine = start(builder());
    assert_eq!(engine.local_address(), None);
    assert_error(engine.accept(LONG), ErrorKind::InvalidInput, &["listen"]);
}

#[test]
fn nothing_is_kept_of_a_lost_peer_or_a_dropped_engine() {
    for transport in TRANSPORTS {
        let (client, server) = (start(builder().transport(transport)), start(listening()));
        let (ours, theirs) = join(&client, &server);
        exchange((&client, &ours), (&server, &theirs)).unwrap();
        let (state, workers) =
            (Arc::downgrade(&theirs.state), Arc::downgrade(&client.control.workers));
        drop((ours, theirs, client));
        eventually("both are freed", || state.strong_count() + workers.strong_count() == 0);
    }
}

#[test]
fn the_oldest_events_make_room() {
    let engine = start(builder());
    let tell = |peer| engine.control.directory.tell(Id(peer), crate::control::PeerChange::Up);
    (0..5000).for_each(tell);
    let kept: Vec<u64> = std::iter::from_fn(|| engine.next_event(Duration::ZERO))
        .map(|event| event.peer().into())
        .collect();
    assert_eq!(kept, Vec::from_iter(5000 - 4096..5000));
}
