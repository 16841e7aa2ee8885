//! What the two ends of a link tell each other, and whether they fit together. Plain data.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::MAX_SLOTS;
use crate::config::MAX_READ_QPS;
use crate::sys::verbs::GidKind;
use crate::transport::MIN_SLOT_BYTES;

/// The bit of a partition key that says "full member".
pub(super) const FULL_MEMBER: u16 = 0x8000;

/// One end of a link. It holds values and never table indexes, which mean nothing elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EndpointAddress {
    pub(super) gid: Ipv6Addr,
    #[serde(with = "GidKindOnWire")]
    pub(super) gid_kind: GidKind,
    pub(super) lid: u16,
    /// Whether this end wants a global route header. On Ethernet it always does.
    pub(super) is_global: bool,
    pub(super) partition_key: u16,
    pub(super) mtu_bytes: u32,
    pub(super) max_message_bytes: u32,
    /// How many of the peer's reads this end serves at once.
    pub(super) reads_in: u8,
    pub(super) lanes: [QpAddress; 2],
    /// The first `read_pairs` are for reads. A link has as many as the end with fewer.
    pub(super) reads: [PairAddress; MAX_READ_QPS],
    pub(super) read_pairs: u8,
    /// The address and rkey of one packet's worth of memory, for probes.
    pub(super) scratch: (u64, u32),
}

/// Keeps the wire's numbering apart from the public type.
#[derive(Serialize, Deserialize)]
#[serde(remote = "GidKind")]
enum GidKindOnWire {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct QpAddress {
    pub pair: PairAddress,
    /// The receives that are posted, and so the peer's first credits.
    pub slots: u32,
    pub slot_bytes: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PairAddress {
    pub number: u32,
    pub first_packet: u32,
}

impl EndpointAddress {
    /// Its queue pairs, in the order of their numbers in a link.
    pub(super) fn pairs(&self) -> impl Iterator<Item = PairAddress> {
        let lanes = self.lanes.iter().map(|lane| lane.pair);
        lanes.chain(self.reads.into_iter().take(self.read_pairs.into()))
    }

    /// Whether every value is one that an endpoint could have written.
    pub(super) fn is_well_formed(&self) -> bool {
        let is_sound = |lane: &QpAddress| {
            (1..=MAX_SLOTS).contains(&lane.slots)
                && (MIN_SLOT_BYTES as u32..=self.max_message_bytes).contains(&lane.slot_bytes)
                && lane.slot_bytes.is_multiple_of(8)
        };
        let is_addressable = match self.gid_kind {
            GidKind::InfiniBand => (1..0xc000).contains(&self.lid),
            GidKind::RoceV1 | GidKind::RoceV2 => self.is_global,
        };
        let ip = self.gid.to_canonical();
        self.lanes.iter().all(is_sound)
            && (1..=MAX_READ_QPS).contains(&self.read_pairs.into())
            // Numbers 0 and 1 are the fabric's management pairs, and the last one is multicast.
            && self.pairs().all(|it| (2..0xff_ffff).contains(&it.number) && it.first_packet < 1 << 24)
            && is_addressable
            && !(ip.is_unspecified() || ip.is_multicast())
            && [256, 512, 1024, 2048, 4096].contains(&self.mtu_bytes)
            && self.reads_in > 0
    }

    /// Why no packet could pass between these two ends, and the remedy.
    pub(super) fn mismatch(&self, peer: &Self) -> Option<(String, &'static str)> {
        let is_infiniband = |address: &Self| address.gid_kind == GidKind::InfiniBand;
        let subnet = |address: &Self| address.gid.to_bits() >> 64;
        let (ours, theirs) = (self.gid.to_canonical(), peer.gid.to_canonical());
        let (our_key, their_key) = (self.partition_key, peer.partition_key);
        let same_kind = "set gid_index at both ends to entries of one kind";
        let same_network = "choose NICs on the same network";
        Some(if self.gid_kind != peer.gid_kind {
            let cause = format!("this end is {} and the peer is {}", self.gid_kind, peer.gid_kind);
            let is_roce = !is_infiniband(self) && !is_infiniband(peer);
            (cause, if is_roce { same_kind } else { same_network })
        } else if is_infiniband(self) && subnet(self) != subnet(peer) {
            (format!("{ours} and the peer's {theirs} are in different subnets"), same_network)
        } else if self.gid_kind == GidKind::RoceV2 && ours.is_ipv4() != theirs.is_ipv4() {
            (format!("{ours} and the peer's {theirs} are of different IP versions"), same_kind)
        } else if (our_key ^ their_key) & !FULL_MEMBER != 0
            || (our_key | their_key) & FULL_MEMBER == 0
        {
            let cause = format!("P_Key {our_key:#06x} cannot reach the peer's {their_key:#06x}");
            (cause, "set pkey at both ends to one partition, of which one end is a full member")
        } else {
            return None;
        })
    }
}
