//! What is bound and what is advertised. tests/python/test_mooncake_network.py has the cases that
//! need a network of their own.

use super::*;

#[test]
fn what_is_advertised_is_apart_from_what_is_bound() {
    let plain = start(listening());
    assert_eq!(plain.advertised_address(), Some(&*address(&plain).to_string()));
    for (advertise, host, port) in [
        ("gateway.invalid", "gateway.invalid", None),
        ("203.0.113.7:31000", "203.0.113.7", Some(31000)),
        ("2001:db8::7", "[2001:db8::7]", None),
    ] {
        let engine = start(listening().advertise(advertise));
        let expected = format!("{host}:{}", port.unwrap_or(address(&engine).port()));
        assert_eq!(engine.advertised_address(), Some(&*expected));
        assert!(address(&engine).ip().is_loopback());
    }
    assert_eq!(start(builder()).advertised_address(), None);
}

#[test]
fn advertising_localhost_listens_only_there() {
    let engine = start(builder().secret("s").advertise("localhost"));
    assert_eq!(address(&engine).ip().to_string(), "127.0.0.1");
    let client = start(builder().secret("s"));
    let peer = client.connect(engine.advertised_address().unwrap(), LONG).unwrap();
    let mapped = format!("::ffff:127.0.0.1:{}", address(&engine).port());
    assert_eq!(client.connect(mapped, LONG).unwrap(), peer);
}

#[test]
fn an_address_of_no_interface_says_what_it_needs() {
    let nat = "203.0.113.7:0";
    assert_error(builder().advertise(nat).start(), ErrorKind::Config, &["SPINLANE_SECRET"]);
    assert_error(builder().secret("s").listen(nat).start(), ErrorKind::Os, &["`advertise`"]);
}

#[test]
fn a_range_of_ports_is_used_up_and_then_named() {
    // Below the ports that the kernel gives out, on an address that no other test has.
    let within = || builder().listen("127.15.0.1:0").set("listen_ports", "21000-21002").unwrap();
    let engines = [(); 3].map(|()| start(within()));
    let mut ports = engines.each_ref().map(|engine| address(engine).port());
    ports.sort_unstable();
    assert_eq!(ports, [21000, 21001, 21002]);
    assert_error(within().start(), ErrorKind::Os, &["21000 to 21002"]);
}

#[test]
fn connect_timeout_ends_the_tries_where_nobody_listens() {
    let engine = start(builder().set("connect_timeout", "20ms").unwrap());
    let deaf = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    deaf.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let nobody = deaf.local_addr().unwrap().as_socket().unwrap();
    assert_error(engine.connect(nobody, Duration::MAX), ErrorKind::Connect, &["firewall"]);
}
