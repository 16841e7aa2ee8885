use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use super::*;
use crate::transport::contract::{LANES, link_tests, receive, receive_or_fail, send, until};

const TIMEOUT: Duration = Duration::from_secs(600);

fn over(sockets: [TcpStream; 2]) -> (TcpLink, LaneWatch) {
    let mut watch = LaneWatch::new(TIMEOUT);
    (TcpLink::new(sockets.map(CloseOnFork::new), &mut watch).unwrap(), watch)
}

/// A link, and the bare sockets at its other end.
fn half() -> (TcpLink, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [(a, x), (b, y)] = LANES.map(|_| {
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    });
    (over([a, b]).0, [x, y])
}

fn pair() -> (TcpLink, TcpLink) {
    let (near, sockets) = half();
    (near, over(sockets).0)
}

link_tests!(pair());

#[test]
fn a_bad_length_breaks_the_protocol_after_the_slots_before_it() {
    for lane in LANES {
        for len in [0, SLOT_BYTES[lane as usize] as u64 + 1, u64::MAX] {
            let (mut link, mut sockets) = half();
            let bytes = [2u64.to_le_bytes(), *b"ok......", len.to_le_bytes()].concat();
            sockets[lane as usize].write_all(&bytes).unwrap();
            assert_eq!(receive_or_fail(&mut link, lane), Ok(b"ok".into()));
            assert_eq!(receive_or_fail(&mut link, lane), Err(Fault::Protocol));
            assert_eq!(link.flush(), Err(Fault::Protocol));
        }
    }
}

#[test]
fn a_frame_arrives_only_when_it_is_whole() {
    let (mut link, [mut socket, _bulk]) = half();
    socket.set_nodelay(true).unwrap();
    for byte in [3u64.to_le_bytes(), *b"abc....."].concat() {
        assert_eq!(receive(&mut link, Lane::Message), None);
        socket.write_all(&[byte]).unwrap();
        until(|| link.poll().unwrap().then_some(()));
    }
    assert_eq!(receive(&mut link, Lane::Message).unwrap(), b"abc");

    socket.write_all(&[9u64.to_le_bytes(), *b"cut here"].concat()).unwrap();
    drop(socket);
    assert_eq!(receive_or_fail(&mut link, Lane::Message), Err(Fault::PeerClosed));
}

/// Good frames with dirty padding, then a bad length, in parts of any size on a real socket.
#[test]
fn frames_survive_any_cuts_until_a_bad_length() {
    for seed in 0..40 {
        let (mut random, lane) = (fastrand::Rng::with_seed(seed), LANES[seed as usize % 2]);
        let longest = SLOT_BYTES[lane as usize];
        let size = |random: &mut fastrand::Rng| {
            let most = [9, 200, 5000, longest][random.usize(..4)];
            if random.u8(..8) == 0 { most } else { random.usize(1..=most) }
        };
        let (mut stream, mut slots) = (Vec::new(), Vec::new());
        for _ in 0..30 {
            let len = size(&mut random);
            let mut padded = vec![0; len.next_multiple_of(8)];
            random.fill(&mut padded);
            stream.extend_from_slice(&[&(len as u64).to_le_bytes()[..], &padded].concat());
            slots.push(padded[..len].to_vec());
        }
        let bad = [0, longest as u64 + 1, random.u64(1 << 32..)][random.usize(..3)];
        stream.extend([bad.to_le_bytes(), 1u64.to_le_bytes(), *b"too late"].concat());

        let (mut link, sockets) = half();
        let mut socket = &sockets[lane as usize];
        socket.set_nodelay(true).and(socket.set_nonblocking(true)).unwrap();
        let (mut unsent, mut received) = (&stream[..], Vec::new());
        let fault = until(|| {
            let part = &unsent[..size(&mut random).min(unsent.len())];
            unsent = &unsent[socket.write(part).unwrap_or(0)..];
            received.extend((0..random.u8(..3)).map_while(|_| receive(&mut link, lane)));
            link.poll().err()
        });
        received.extend(std::iter::from_fn(|| receive(&mut link, lane)));
        assert!(fault == Fault::Protocol && received == slots, "seed {seed} fails: {fault}");
    }
}

#[test]
fn padding_carries_no_old_bytes() {
    let (mut link, [mut socket, _bulk]) = half();
    for bytes in [&b"a secret"[..], b"new"] {
        assert!(send(&mut link, Lane::Message, bytes));
        link.flush().unwrap();
    }
    let mut wire = [0; 32];
    socket.read_exact(&mut wire).unwrap();
    assert_eq!(wire[16..], *b"\x03\0\0\0\0\0\0\0new\0\0\0\0\0");
}

#[test]
fn a_lane_is_dead_only_while_missing_bytes_neither_come_nor_wait() {
    for lane in LANES {
        let (mut near, sockets) = half();
        let (mut far, mut watch) = over(sockets);
        assert!(socket2::SockRef::from(&far.sockets[lane as usize]).keepalive().unwrap());
        let mut now = std::time::Instant::now();
        let mut is_dead_later = |written: [u64; 2]| {
            now += 2 * TIMEOUT;
            watch.finds_dead(&written, now)
        };
        assert!(!is_dead_later([0; 2]) && !is_dead_later([0; 2]));

        assert!(send(&mut near, lane, b"waiting") && near.flush().is_ok());
        until(|| near.is_flushed().then_some(()));
        let mut near_watch = LaneWatch::new(TIMEOUT);
        near_watch.add(near.sockets.clone());
        let written: [u64; 2] = near_watch.written().try_into().unwrap();
        assert!(!is_dead_later(written) && !is_dead_later(written));
        receive_or_fail(&mut far, lane).unwrap();
        assert!(!is_dead_later(written) && !is_dead_later(written));

        let more = written.map(|bytes| 2 * bytes);
        assert!(!is_dead_later(more) && is_dead_later(more));
    }
}
