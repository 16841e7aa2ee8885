use std::fs::File;

use super::super::offer::{FDS, Offer};
use super::super::segment::SEGMENT_BYTES;
use super::super::word::Word;
use super::*;
use crate::error::ErrorKind;
use crate::transport::contract::{LANES, link_tests, receive, receive_or_fail, send, until};

fn fds(offer: &Offer) -> [OwnedFd; FDS] {
    offer.fds().map(|fd| fd.try_clone_to_owned().unwrap())
}

fn pair() -> (ShmLink, ShmLink) {
    let (near, far) = (Offer::new().unwrap(), Offer::new().unwrap());
    let (of_near, of_far) = (fds(&near), fds(&far));
    (near.connect(of_far).unwrap(), far.connect(of_near).unwrap())
}

/// A word of one of the link's own rings.
fn word(link: &ShmLink, lane: Lane, offset: usize) -> Word {
    // SAFETY: The offset is checked, and the tests keep the link while they use the word.
    unsafe { Word::at(link.segments.own.ring(lane as usize).skip(offset).first(8).ptr) }
}

link_tests!(pair());

#[test]
fn a_loopback_link_receives_what_it_publishes() {
    let mut link = Offer::loopback().unwrap();
    for round in 0..20_000u32 {
        let (lane, bytes) = (LANES[round as usize % 2], round.to_le_bytes().repeat(50));
        assert!(send(&mut link, lane, &bytes));
        link.flush().unwrap();
        assert_eq!(receive(&mut link, lane).unwrap(), bytes);
    }
    assert!(link.arm());
}

#[test]
fn a_peer_that_is_awake_is_not_rung() {
    let (mut near, mut far) = pair();
    for _ in 0..1000 {
        assert!(send(&mut near, Lane::Message, b"x"));
        near.flush().unwrap();
        assert_eq!(receive(&mut far, Lane::Message).unwrap(), b"x");
    }
    assert_eq!((near.doorbells(), far.arm()), (0, true));
    // By now the sender leaves its fence out, and must still notice the sleeper.
    assert!(send(&mut near, Lane::Message, b"x"));
    near.flush().unwrap();
    assert_eq!(near.doorbells(), 1);
}

#[test]
fn old_bytes_that_look_like_the_next_header_are_no_slot() {
    let (mut near, _far) = pair();
    assert!(send(&mut near, Lane::Message, b"a") && send(&mut near, Lane::Message, b"b"));
    let second_header = word(&near, Lane::Message, 64).load(Ordering::Relaxed);

    let (mut near, mut far) = pair();
    word(&near, Lane::Message, 64).store(second_header, Ordering::Relaxed);
    assert!(send(&mut near, Lane::Message, b"a"));
    assert_eq!(receive(&mut far, Lane::Message).unwrap(), b"a");
    assert_eq!(receive(&mut far, Lane::Message), None);
}

#[test]
fn a_bad_length_breaks_the_protocol() {
    for lane in LANES {
        for len in [0, SHAPES[lane as usize].slot_bytes as u64 + 1, u32::MAX.into()] {
            let (mut near, mut far) = pair();
            assert!(send(&mut near, lane, b"x"));
            let header = word(&near, lane, 0);
            header.store(header.load(Ordering::Relaxed) >> 32 << 32 | len, Ordering::Relaxed);
            assert!(!far.arm());
            assert_eq!(receive_or_fail(&mut far, lane), Err(Fault::Protocol));
        }
    }
}

#[test]
fn a_header_that_changes_after_it_was_read_is_ignored() {
    let (mut near, mut far) = pair();
    assert!(send(&mut near, Lane::Bulk, b"one") && send(&mut near, Lane::Bulk, b"two"));
    assert!(far.arrived(Lane::Bulk).is_some());
    word(&near, Lane::Bulk, 0).store(u64::MAX, Ordering::Relaxed);
    assert_eq!(receive(&mut far, Lane::Bulk).unwrap(), b"one");
    assert_eq!(receive(&mut far, Lane::Bulk).unwrap(), b"two");
}

#[test]
fn credit_for_what_was_never_sent_breaks_the_protocol() {
    let (mut near, far) = pair();
    far.segments.own.credit(0).store(1 << 40, Ordering::Relaxed);
    while send(&mut near, Lane::Message, b"x") {}
    assert_eq!(near.flush(), Err(Fault::Protocol));
}

#[test]
fn wrong_descriptors_are_refused() {
    let [memfd, bell] = fds(&Offer::new().unwrap());
    let copy = |fd: &OwnedFd| fd.try_clone().unwrap();
    let blank = Mapping::shared("test", SEGMENT_BYTES).unwrap().1;
    let file = OwnedFd::from(File::open("/dev/null").unwrap());
    let pipe = OwnedFd::from(io::pipe().unwrap().1);
    for (fds, kind) in [
        ([file, copy(&bell)], ErrorKind::BadDescriptor),
        ([blank, bell], ErrorKind::Connect),
        ([memfd, pipe], ErrorKind::Connect),
    ] {
        assert_eq!(Offer::new().unwrap().connect(fds).err().unwrap().kind(), kind);
    }
}

#[test]
fn a_peer_that_never_clears_its_bell_blocks_nobody() {
    let (mut near, mut far) = pair();
    for _ in 0..2000 {
        assert!(far.arm() && send(&mut near, Lane::Message, b"x"));
        near.flush().unwrap();
        assert_eq!(receive(&mut far, Lane::Message).unwrap(), b"x");
    }
    assert_eq!(near.doorbells(), 2000);
}

#[test]
fn a_peer_that_dies_without_a_word_is_noticed() {
    for notice in [ShmLink::probe, ShmLink::disarm] {
        let (mut near, mut far) = pair();
        notice(&mut near);
        assert_eq!(near.poll(), Ok(false));
        // As in a forked child, the drop only closes descriptors.
        far.resources.generation += 1;
        drop(far);
        let fault = until(|| {
            notice(&mut near);
            near.poll().err()
        });
        assert_eq!(fault, Fault::PeerClosed);
    }
}
