//! Who gets in, and what a caller is told who does not.

use super::*;

fn connect(client: Builder, server: Builder) -> Result<Transport> {
    let (client, server) = (start(client), start(server));
    let outcome = client.connect(address(&server), LONG).map(|peer| peer.transport());
    assert!(outcome.is_ok() || server.peers().is_empty());
    outcome
}

/// Reads until the engine hangs up.
fn rest_of(mut socket: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.set_read_timeout(Some(LONG)).unwrap();
    if let Err(error) = socket.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

/// Something that is no engine, and says this to its one caller.
fn stranger(reply: &'static [u8]) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(reply).unwrap();
        rest_of(socket);
    });
    address
}

#[test]
fn a_secret_lets_in_only_its_holders() {
    let server = || listening().secret("open sesame");
    assert_eq!(connect(builder().secret("open sesame"), server()).unwrap(), Transport::Shm);
    assert_error(connect(builder().secret("open barley"), server()), ErrorKind::Auth, &["wrong"]);
    for client in [builder(), builder().insecure(true)] {
        let words = ["this engine has none", "SPINLANE_SECRET"];
        assert_error(connect(client, server()), ErrorKind::Auth, &words);
    }
    let lone = connect(builder().secret("open sesame"), listening());
    assert_error(lone, ErrorKind::Auth, &["the peer has none"]);
}

#[test]
fn with_no_secret_this_user_gets_in_directly_and_only_an_opt_out_allows_a_proxy() {
    for (client, server) in [(false, false), (false, true), (true, false), (true, true)] {
        let is_open = client && server;
        let (client, server) =
            (start(builder().insecure(client)), start(listening().insecure(server)));
        let relayed = client.connect(Proxy::new(address(&server)).address, LONG);
        assert_eq!(
            relayed.map(drop).map_err(|error| error.kind()).err(),
            (!is_open).then_some(ErrorKind::Auth)
        );
        join(&client, &server);
    }
}

#[test]
fn listening_beyond_loopback_needs_a_secret_or_the_opt_out() {
    let words = ["beyond loopback", "SPINLANE_SECRET", "SPINLANE_INSECURE"];
    assert_error(builder().listen("0.0.0.0:0").start(), ErrorKind::Config, &words);
    assert_error(builder().listen("[::]:0").start(), ErrorKind::Config, &words);
}

#[test]
fn a_port_that_is_taken_is_named() {
    let first = start(listening());
    assert_error(builder().listen(address(&first)).start(), ErrorKind::Os, &["another port"]);
}

#[test]
fn host_names_and_ipv6_work() {
    let (client, server) = (start(builder()), start(builder().listen("localhost:0")));
    client.connect(format!("localhost:{}", address(&server).port()), LONG).unwrap();
    let six = builder().listen("[::1]:0").transport(Transport::Tcp).start();
    match TcpListener::bind("[::1]:0") {
        Ok(_) => assert_eq!(join(&client, &six.unwrap()).0.transport(), Transport::Tcp),
        Err(_) => assert_error(six, ErrorKind::Os, &["[::1]:0"]),
    }
    assert_error(client.connect("no port", LONG), ErrorKind::InvalidInput, &["host:port"]);
}

const OURS: &str = concat!("2 of the protocol (spinlane ", env!("CARGO_PKG_VERSION"), ")");

/// What release 0.1.0 sent when it dialled, and when it was dialled in protocol 2.
const FIRST_RELEASE: [&[u8]; 2] = [
    b"spinlane\x01\x00\x23\x00\x00\x48\x9b\x3a\x6b\xea\x3d\x12\x87\x72\x5a\x01\xb9\x6b\x1a\x1b\
      \x10\x14\x3c\x45\x5f\xb7\x61\xfb\xfe\xc1\xb3\x2a\xf0\xb6\x2b\xcd\x38\x01\x00",
    b"spinlane\x01\x00\x02\x00\x06\x05",
];

#[test]
fn each_end_names_both_versions() {
    let later: &[u8] = b"spinlane\x63\x00\x00\x01\x07\x00\x01\x00\x02\x00";
    for ([hello, reply], theirs) in [
        (FIRST_RELEASE, "version 1 of the protocol (spinlane 0.1.0)"),
        ([later; 2], "version 99 of the protocol (spinlane 7.1.2)"),
    ] {
        let engine = start(listening());
        let mut socket = TcpStream::connect(address(&engine)).unwrap();
        socket.write_all(hello).unwrap();
        // Release 0.1.0 reads no further than this, and names the number.
        assert!(rest_of(socket).starts_with(b"spinlane\x02\x00"));
        let names_both =
            |error: Error| [theirs, OURS].iter().all(|it| error.to_string().contains(it));
        eventually("accept names both", || engine.accept(Duration::ZERO).is_err_and(names_both));
        assert_error(engine.connect(stranger(reply), LONG), ErrorKind::Connect, &[theirs, OURS]);
    }
}

#[test]
fn a_listener_that_is_no_engine_or_says_nothing_is_named() {
    let engine = start(builder());
    let other = engine.connect(stranger(b"HTTP/1.1 400 Bad Request\r\n"), LONG);
    assert_error(other, ErrorKind::Connect, &["no spinlane engine"]);
    let silent = engine.connect(stranger(b""), Duration::from_millis(50));
    assert_error(silent, ErrorKind::TimedOut, &[]);
}

#[test]
fn garbage_and_the_oldest_silent_sockets_make_way_for_a_good_one() {
    let server = start(listening().set("max_pending_handshakes", "4").unwrap());
    let open = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(address(&server)).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    rest_of(open(b"GET / HTTP/1.1\r\n"));
    let mut stalled: Vec<_> = (0..20).map(|at| open(&b"spinlane\x02"[..at % 10])).collect();
    join(&start(builder()), &server);
    stalled.drain(..17).for_each(|socket| assert_eq!(rest_of(socket), b""));
    for mut socket in stalled {
        socket.set_nonblocking(true).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }
}

#[test]
fn a_slow_handshake_is_dropped() {
    let server = start(listening().set("handshake_timeout", "20ms").unwrap());
    let mut socket = TcpStream::connect(address(&server)).unwrap();
    socket.write_all(b"spin").unwrap();
    assert_eq!(rest_of(socket), b"");
}

#[test]
fn peers_are_limited_until_one_goes() {
    let server = start(listening().set("max_peers", "1").unwrap());
    let (first, second) = (start(builder()), start(builder()));
    let (_, taken) = join(&first, &server);
    assert_error(second.connect(address(&server), LONG), ErrorKind::Limit, &["max_peers"]);
    taken.close();
    join(&second, &server);
}

#[test]
fn the_best_transport_that_both_allow_is_taken_or_each_refusal_is_told() {
    assert_eq!(connect(builder(), listening()).unwrap(), Transport::Shm);
    assert_eq!(connect(builder().forbid(Transport::Shm), listening()).unwrap(), Transport::Tcp);
    assert_eq!(connect(builder(), listening().transport(Transport::Tcp)).unwrap(), Transport::Tcp);
    let none = connect(builder().transport(Transport::Shm), listening().transport(Transport::Tcp));
    let words =
        ["shm: the peer does not", "verbs: this engine does not", "tcp: this engine does not"];
    assert_error(none, ErrorKind::Connect, &words);
}
