//! Channels and exports, with the test at the other end of the socket.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use super::channel::Channel;
use super::message::{Message, SharingMessage};
use super::sharing::{Sharing, Steps};
use super::socket::Socket;
use super::*;
use crate::config::{Settings, Transport};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::shared::{Introduction, PeerState, Terms};
use crate::sys::os::fork::CloseOnFork;
use crate::sys::os::memory::Mapping;
use crate::wire::handshake::Keys;
use crate::worker::Workers;

const LONG: Duration = Duration::from_secs(60);

fn channels() -> [Channel; 2] {
    let (near, far) = UnixStream::pair().unwrap();
    [(near, 1, 2), (far, 2, 1)].map(|(stream, send, receive)| {
        stream.set_nonblocking(true).unwrap();
        let (send, receive) = ([send; 32], [receive; 32]);
        Channel::new(
            Socket::Unix(CloseOnFork::new(stream)),
            &Keys { session: [0; 16], attach: [0; 32], send, receive },
        )
    })
}

fn long_message() -> Message {
    Message::Failed(Transport::Tcp, "x".repeat(60_000))
}

#[test]
fn what_a_full_socket_held_back_arrives_in_order_with_its_descriptors() {
    let [mut near, mut far] = channels();
    let mut sent = 0;
    while !near.is_backed_up() {
        near.send(&long_message());
        sent += 1;
    }
    near.send_with(&Message::Segment, vec![Mapping::shared("test", 8).unwrap().1.into()]);
    loop {
        assert!(near.receive().unwrap().is_none());
        match far.receive().unwrap() {
            Some(Message::Segment) => break,
            message => sent -= i32::from(message.is_some()),
        }
    }
    assert_eq!(sent, 0);
    let [fd] = far.take_fds().unwrap().unwrap();
    Mapping::peer(fd, 8).unwrap();
    assert_eq!(far.take_fds::<1>().err(), Some(Fault::Protocol));
}

#[test]
fn an_attachment_may_be_longer_than_the_backlog_and_goes_with_one_message() {
    let ([mut near, mut far], bytes) = (channels(), b"table".repeat(900_000));
    near.attach(&bytes);
    for expected in [&bytes[..], &[]] {
        near.send(&Message::Admit);
        while !matches!(far.receive().unwrap(), Some(Message::Admit)) {
            assert!(near.receive().unwrap().is_none());
        }
        assert!(far.take_attachment() == expected);
    }
}

#[test]
fn a_peer_that_stops_reading_blocks_nobody_and_in_the_end_counts_as_silent() {
    let [mut near, _far] = channels();
    let has_failed = |_| {
        near.send(&long_message());
        near.receive().err()
    };
    assert_eq!((0..1000).find_map(has_failed), Some(Fault::PeerSilent));
}

/// A GPU region that was exported and then dropped here, its owner, and the importer's end.
fn withdrawn_export() -> (Arc<ControlHandle>, Sharing, Id, Weak<()>, Channel) {
    let (workers, _) = Workers::new(Settings::default(), 0, &[false]).unwrap();
    let who = Introduction {
        id: Id(1 << 20),
        home: 0,
        transport: Transport::Shm,
        caps: crate::transport::Caps::MAPPED,
        instances: ([0; 16], [1; 16]),
        connection: 0,
        terms: Terms::of(&workers.settings),
        name: String::new(),
    };
    let (state, [near, far]) = (Arc::new(PeerState::new(&workers.shared, who)), channels());
    let (control, owner) =
        (ControlHandle::new(workers, Vec::new(), Default::default()).unwrap(), Arc::new(()));
    let (export, watched) = (postcard::from_bytes(&[0; 256]).unwrap(), Arc::downgrade(&owner));
    let region = control.registry.add(Some(Exportable::Ipc(Arc::new([export]), owner))).unwrap();
    let steps = Arc::new(Steps::new(control.commands.alarm.clone()));
    let mut sharing = Sharing::new(control.clone(), state, (steps, 0), near);
    sharing.export(region);
    sharing.receive(SharingMessage::Answer { region, number: 1, is_mapped: true }).unwrap();
    control.withdraw(region);
    sharing.withdraw(region);
    (control, sharing, region, watched, far)
}

#[test]
fn exported_gpu_memory_lives_until_it_is_returned() {
    let (control, mut sharing, region, owner, _far) = withdrawn_export();
    control.wait_for_jobs(LONG);
    assert_eq!(owner.strong_count(), 1);
    sharing.receive(SharingMessage::Returned { region }).unwrap();
    control.wait_for_jobs(LONG);
    assert_eq!(owner.strong_count(), 0);
}

#[test]
fn exported_gpu_memory_outlives_a_lost_peer_until_its_socket_ends() {
    let (control, sharing, _, owner, mut far) = withdrawn_export();
    drop(sharing);
    let end = std::iter::repeat_with(|| far.receive().err()).flatten().next();
    control.wait_for_jobs(LONG);
    assert_eq!((end, owner.strong_count()), (Some(Fault::PeerClosed), 1));
    drop(far);
    let start = Instant::now();
    while owner.strong_count() > 0 {
        assert!(start.elapsed() < LONG, "the owner was never released");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_profile_beyond_a_limit_is_refused_by_name() {
    let excess = |change: fn(&mut message::Profile)| {
        let mut profile = testkit::profile();
        change(&mut profile);
        profile.excess().unwrap_or_default()
    };
    assert_eq!(excess(|_| {}), "");
    assert_eq!(
        excess(|peer| peer.terms.message_slots = 65_536),
        "the peer gives verbs.receive_depth as 65536, and it must be from 1 to 4096"
    );
    assert!(excess(|peer| peer.terms.max_grants = u32::MAX).contains("max_grants"));
    assert!(excess(|peer| peer.terms.max_regions = u32::MAX).contains("max_regions"));
    assert!(excess(|peer| peer.terms.inbox_bytes = u32::MAX).contains("inbox_bytes"));
    assert!(excess(|peer| peer.links_per_pair = usize::MAX).contains("verbs.qps"));
    assert!(excess(|peer| peer.nics = vec![peer.nics[0].clone(); 65]).contains("NICs"));
    assert!(excess(|peer| peer.nics[0].name = "x".repeat(60_000)).contains("name"));
}

#[test]
fn descriptors_that_no_message_claims_do_not_pile_up() {
    let [mut near, mut far] = channels();
    let fd = Arc::new(Mapping::shared("test", 8).unwrap().1);
    (0..3).for_each(|_| near.send_with(&Message::Admit, vec![fd.clone()]));
    assert_eq!((0..3).find_map(|_| far.receive().err()), Some(Fault::Protocol));
}
