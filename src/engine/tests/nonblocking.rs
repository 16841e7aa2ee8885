//! What a server's step uses, none of which may block.

use std::os::fd::AsRawFd;

use super::*;
use crate::gpu::Trigger;
use crate::sys::os::event::Epoll;

const NOW: Duration = Duration::ZERO;

/// A new set reports what is readable already.
fn is_readable(notifier: &Notifier, timeout: Duration) -> bool {
    let (epoll, mut is_readable) = (Epoll::new().unwrap(), false);
    epoll.add(notifier, 0, false).unwrap();
    epoll.wait(Some(timeout), |_| is_readable = true);
    is_readable
}

/// An event loop, which looks only after a wake-up.
#[track_caller]
fn hear<T>(notifier: &Notifier, mut take: impl FnMut() -> Option<T>) -> T {
    loop {
        assert!(is_readable(notifier, LONG), "the descriptor stayed silent");
        notifier.clear();
        if let Some(news) = take() {
            return news;
        }
    }
}

/// It accepts sockets, and never answers.
fn mute() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

#[test]
fn a_connection_is_made_in_the_background_while_another_hangs() {
    let (server, client, (_listener, silent)) = (start(listening()), start(builder()), mute());
    let [stuck, abandoned] = [(); 2].map(|()| client.start_connect(silent, LONG).unwrap());
    let connecting = client.start_connect(address(&server), LONG).unwrap();
    let peer = connecting.wait(LONG).unwrap().unwrap();
    assert_eq!(connecting.wait(NOW).unwrap().unwrap(), peer);
    exchange((&client, &peer), (&server, &server.accept(LONG).unwrap())).unwrap();

    assert!(stuck.wait(Duration::from_millis(1)).is_none());
    stuck.cancel();
    assert_error(stuck.wait(NOW).unwrap(), ErrorKind::Fault(Fault::Cancelled), &[]);
    let outcome =
        |to: &str, timeout| client.start_connect(to, timeout).unwrap().wait(LONG).unwrap();
    assert_error(outcome("no port", LONG), ErrorKind::InvalidInput, &["host:port"]);
    assert_error(outcome(&silent.to_string(), Duration::from_millis(20)), ErrorKind::TimedOut, &[]);
    client.shutdown();
    assert_error(abandoned.wait(LONG).unwrap(), ErrorKind::Closed, &[]);
    assert_error(client.start_connect(silent, LONG), ErrorKind::Closed, &[]);
}

#[test]
fn a_name_server_that_does_not_answer_keeps_no_caller_past_its_timeout_or_a_shutdown() {
    let engine = start(builder());
    let (_keeps_it_waiting, answer) = crossbeam_channel::bounded::<()>(0);
    let look_up = |timeout| {
        let answer = answer.clone();
        let hang = move || Ok(answer.iter().map(|()| unreachable!()).collect());
        crate::control::dial::await_lookup(
            &engine.control,
            hang,
            "connect",
            Instant::now() + timeout,
        )
    };
    assert_error(look_up(Duration::from_millis(5)), ErrorKind::TimedOut, &["name"]);
    engine.shutdown();
    assert_error(look_up(LONG), ErrorKind::Closed, &[]);
}

#[test]
fn the_notifier_announces_every_kind_of_news_and_is_otherwise_silent() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let [server, client] = [listening(), builder()].map(|it| start(it.transport(transport)));
        let [notifier, theirs] = [&server, &client].map(|engine| engine.notifier().unwrap());
        assert_eq!(server.notifier().unwrap().as_raw_fd(), notifier.as_raw_fd());
        [&notifier, &theirs].into_iter().for_each(Notifier::clear);
        assert!(!is_readable(&notifier, Duration::from_millis(20)));

        let connecting = client.start_connect(address(&server), LONG).unwrap();
        let to_server = hear(&theirs, || connecting.wait(NOW)).unwrap();
        let peer = hear(&notifier, || server.accept(NOW).ok());
        assert_eq!(server.next_event(NOW), Some(PeerEvent::Up { peer: peer.id() }));

        let [mut port, mut sender] = [&server, &client].map(|engine| engine.port(4).unwrap());
        let region = server.allocate(8, Place::Host).unwrap();
        for _ in 0..200 {
            run(&mut sender, Message::bytes(&to_server, b"news")).unwrap();
            hear(&notifier, || peer.has_message().then_some(()));
            let token = port.submit(Receive::new(&region)).unwrap();
            assert_eq!(hear(&notifier, || port.poll(token).unwrap()).value, 4);
            eventually("no message is left", || !peer.has_message());
        }

        let grant = peer.grant(&region, Rights::WRITE).unwrap();
        if grant.revoke(NOW).is_err() {
            hear(&notifier, || grant.revoke(NOW).ok());
        }
        eventually("it falls silent", || {
            notifier.clear();
            !is_readable(&notifier, Duration::from_millis(20))
        });
        to_server.close();
        assert!(matches!(hear(&notifier, || server.next_event(NOW)), PeerEvent::Down { .. }));
        notifier.clear();
        server.shutdown();
        assert!(is_readable(&notifier, NOW));
    }
    let inline = start(builder().drive(Drive::Inline));
    assert_error(inline.notifier(), ErrorKind::Unsupported, &["thread drive"]);
}

#[test]
fn a_receive_that_does_not_wait_takes_every_message_that_is_there_and_no_other() {
    // With a poller of its own for TCP, a receive from any peer has two workers to choose from.
    let apart = || {
        listening()
            .nic(Nic::select("shm").unwrap())
            .nic(Nic::select("tcp").unwrap())
            .idle(Idle::Sleep)
    };
    for server in [apart(), listening().drive(Drive::Inline)].map(start) {
        let clients = [Transport::Shm, Transport::Tcp].map(|it| start(builder().transport(it)));
        let (mut port, region) =
            (server.port(1).unwrap(), server.allocate(8, Place::Host).unwrap());
        for client in &clients {
            let (ours, peer) = join(client, &server);
            let mut sender = client.port(1).unwrap();
            for from_any in [false, true].repeat(20) {
                let receive = || match Receive::new(&region).timeout(NOW) {
                    receive if from_any => receive,
                    receive => receive.from(&peer),
                };
                assert_error(run(&mut port, receive()), ErrorKind::Fault(Fault::TimedOut), &[]);
                eventually("no message shows", || !peer.has_message());
                run(&mut sender, Message::bytes(&ours, b"there")).unwrap();
                eventually("it shows", || port.drain().next().is_none() && peer.has_message());
                run(&mut port, receive()).unwrap();
            }
        }
    }
}

#[test]
fn a_completion_carries_its_own_duration_however_late_it_is_collected() {
    let engine = start(builder());
    let (peer, mut port) = (engine.myself().unwrap(), engine.port(4).unwrap());
    let [from, to] = [(); 2].map(|()| engine.allocate(1 << 20, Place::Host).unwrap());
    let grant = peer.grant(&to, Rights::WRITE).unwrap();
    let (remote, trigger) = (peer.import(grant.descriptor()).unwrap(), Trigger::new());
    let gated = port.submit(Write::new(&from, &remote).after_trigger(&trigger, 1)).unwrap();
    let quick = port.submit(Message::bytes(&peer, b"quick")).unwrap();
    assert!(port.wait_all(&[quick], LONG).unwrap());
    let between = port.submit(Write::new(&from, &remote)).unwrap();
    let between = port.finish(between).unwrap().duration;
    trigger.bump();
    let gated = port.finish(gated).unwrap().duration;
    let quick = port.finish(quick).unwrap().duration;
    // The other two ran one after the other while the first was behind its gate.
    assert!(!quick.is_zero() && !between.is_zero() && quick + between <= gated);
}

#[test]
fn a_completion_names_its_peer_after_that_is_lost_and_forgotten() {
    let (server, client) = (start(listening()), start(builder()));
    let (mut port, region) = (server.port(2).unwrap(), server.allocate(8, Place::Host).unwrap());
    let token = port.submit(Receive::new(&region)).unwrap();
    let ours = client.connect(address(&server), LONG).unwrap();
    let peer = server.accept(LONG).unwrap();
    let (name, transport, state) =
        (peer.name().to_owned(), peer.transport(), Arc::downgrade(&peer.state));
    drop(peer);
    run(&mut client.port(1).unwrap(), Message::bytes(&ours, b"last")).unwrap();
    client.shutdown();
    eventually("nothing is left of it", || state.strong_count() == 0);
    let id = port.finish(token).unwrap().peer.unwrap();
    let peer = server.known_peer(id).unwrap();
    assert!(server.peer(id).is_none());
    assert_eq!(
        (peer.name(), peer.transport(), peer.fault()),
        (&*name, transport, Some(Fault::PeerClosed))
    );
    assert_error(
        run(&mut port, Message::bytes(&peer, b"")),
        ErrorKind::Fault(Fault::PeerClosed),
        &[],
    );
    peer.close();
    server.shutdown();
    assert_eq!(server.known_peer(id), Some(peer));
    assert_eq!(server.known_peer(u64::MAX.into()), None);
}

#[test]
fn an_endless_list_of_cores_is_refused() {
    let nic = Nic::select("tcp").unwrap().cores(0..);
    assert_error(builder().nic(nic).start(), ErrorKind::Config, &["more than"]);
}
