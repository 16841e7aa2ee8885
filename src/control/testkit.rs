//! Control messages as a peer might send them, for fuzzing.

use std::time::Duration;

use super::message::{Message, NicInfo, Pair, Profile, RailMessage};
use super::pairing::Pairing;
use crate::config::{Settings, Transport};
use crate::shared::Terms;
use crate::transport::{Address, rc};
use crate::wire::control::Seal;

pub(super) fn profile() -> Profile {
    Profile {
        instance: [1; 16],
        host: [2; 16],
        unix: [3; 16],
        transports: vec![Transport::Shm, Transport::Verbs],
        nics: vec![NicInfo {
            name: "mlx5_0".into(),
            group: None,
            costs: crate::topology::Costs(vec![0, 4]),
            gid: Some(std::net::Ipv6Addr::LOCALHOST),
            caps: rc::CAPS,
        }],
        no_nic: String::new(),
        home: 1,
        links_per_pair: 1,
        shm_pollers: 1,
        tcp_pollers: 1,
        bulk_slot_bytes: 4096,
        handshake_timeout: Duration::from_secs(1),
        peer_timeout: Duration::from_secs(1),
        terms: Terms::of(&Settings::default()),
    }
}

/// The bodies of the messages that have most in them.
pub(crate) fn bodies(address: Address) -> [Vec<u8>; 2] {
    let offer = RailMessage::Offer { rail: 1, pair: Pair { leader: 0, follower: 0 }, address };
    [Message::Profile(Box::new(profile())), Message::Rail(offer)]
        .map(|message| postcard::to_stdvec(&message).unwrap())
}

/// Reads the body of a frame whose MAC was right, and returns the address in it, if there is one.
pub(crate) fn read_body(body: &[u8]) -> Option<Address> {
    let message: Message = postcard::from_bytes(body).ok()?;
    let frame = Seal::new(&[0; 32]).close(&message);
    let (again, len) = Seal::new(&[0; 32]).open::<Message>(&frame).unwrap().unwrap();
    assert_eq!((format!("{again:?}"), len), (format!("{message:?}"), frame.len()));
    match message {
        Message::Profile(peer) if peer.excess().is_none() => {
            let own = profile();
            own.transports.iter().for_each(|&transport| drop(own.rules_out(&peer, transport)));
            own.verbs_caps(&peer);
            let mut pairing = Pairing::new([&own.nics, &peer.nics], 1, ([own.home, peer.home], 0));
            pairing.next(std::time::Instant::now(), |_| Default::default());
            None
        }
        Message::Rail(RailMessage::Offer { address, .. } | RailMessage::Answer { address, .. }) => {
            Some(address)
        }
        _ => None,
    }
}
