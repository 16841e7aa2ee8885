//! What a device says about itself, as plain data, and the choice of a GID.

use std::fmt;
use std::net::Ipv6Addr;

use serde::Serialize;

/// An RDMA device.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NicInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// The vendor's id, or 0 if the device cannot be opened.
    pub vendor_id: u32,
    /// The vendor's id for the part, or 0 if the device cannot be opened.
    pub part_id: u32,
    /// The firmware's version.
    pub firmware: String,
    /// Whether it can read a peer's memory. Without that, transfers take the packed path.
    pub rdma_read: bool,
    /// Its limits; all 0 if the device cannot be opened.
    pub(crate) limits: NicLimits,
    /// Why the engine cannot drive it, if so.
    pub unsupported: Option<String>,
    /// Its ports, in order.
    pub ports: Vec<PortInfo>,
}

impl NicInfo {
    pub(crate) const SOFT_ROCE_VENDOR_ID: u32 = 0xff_ffff;
    pub(crate) const AMAZON_VENDOR_ID: u32 = 0x1d0f;

    /// Whether it is an Elastic Fabric Adapter of AWS.
    pub fn is_efa(&self) -> bool {
        self.vendor_id == Self::AMAZON_VENDOR_ID
    }
}

/// The limits of an RDMA device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct NicLimits {
    /// The longest memory registration.
    pub max_registration_bytes: u64,
    /// The most memory registrations.
    pub max_registrations: u32,
    /// The most queue pairs.
    pub max_queue_pairs: u32,
    /// The most work requests in one queue.
    pub max_queue_depth: u32,
    /// The most entries of one completion queue.
    pub max_completion_depth: u32,
    /// The most reads that one queue pair can have in flight as their initiator.
    pub max_reads_out: u32,
    /// The most reads that one queue pair can serve at once as their target.
    pub max_reads_in: u32,
}

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// The nominal rate in gigabits a second, or 0 if it is unknown.
    pub rate_gbps: f64,
    /// The active MTU.
    pub mtu_bytes: u32,
    /// The longest single transfer.
    pub max_message_bytes: u32,
    /// Its InfiniBand address; 0 on Ethernet.
    pub lid: u16,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidInfo>,
    /// The index of the GID that the engine uses unless told otherwise.
    pub chosen_gid: Option<u8>,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, and waits for the subnet manager to configure it.
    Init,
    /// It is configured, and waits for the subnet manager to activate it.
    Armed,
    /// It carries traffic.
    Active,
}

/// The kind of network on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// Ethernet, addressed by GID.
    Ethernet,
    /// The fabric of AWS, addressed by GID.
    Efa,
}

/// One entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GidInfo {
    /// Its place in the table. It can change whenever an address does.
    pub index: u8,
    /// The GID, which has the form of an IPv6 address.
    pub value: Ipv6Addr,
    /// The protocol that it is for.
    pub kind: GidKind,
    /// The network interface that it comes from, on Ethernet.
    pub netdev: Option<String>,
}

/// The protocol of a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which stays within one Ethernet segment.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Init => "init",
            Self::Armed => "armed",
            Self::Active => "active",
        })
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
            Self::Efa => "EFA",
        })
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

impl GidInfo {
    /// Lower is better: RoCE v2 before v1, routable before link-local, IPv4 before IPv6.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        let ipv4 = self.value.to_ipv4_mapped();
        let link_local = ipv4.map_or(self.value.is_unicast_link_local(), |ip| ip.is_link_local());
        match self.kind {
            GidKind::InfiniBand => (false, false, false, self.index),
            kind => (kind == GidKind::RoceV1, link_local, ipv4.is_none(), self.index),
        }
    }
}

/// The index of the best entry of a GID table.
pub(super) fn choose_gid(gids: &[GidInfo]) -> Option<u8> {
    gids.iter().min_by_key(|gid| gid.rank()).map(|gid| gid.index)
}

#[cfg(any(test, feature = "testkit"))]
impl NicInfo {
    /// A usable device with one active 400 Gb/s RoCE port. Tests change the fields they need.
    pub(crate) fn example(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            vendor_id: 0x02c9,
            part_id: 4129,
            firmware: "1.0".to_owned(),
            rdma_read: true,
            limits: NicLimits {
                max_registration_bytes: u64::MAX,
                max_registrations: 1 << 24,
                max_queue_pairs: 1 << 17,
                max_queue_depth: 1 << 15,
                max_completion_depth: 1 << 22,
                max_reads_out: 16,
                max_reads_in: 16,
            },
            unsupported: None,
            ports: vec![PortInfo::example(1)],
        }
    }
}

#[cfg(any(test, feature = "testkit"))]
impl PortInfo {
    /// An active 400 Gb/s RoCE port.
    pub(crate) fn example(number: u8) -> Self {
        let value = std::net::Ipv4Addr::new(192, 0, 2, number).to_ipv6_mapped();
        Self {
            number,
            state: PortState::Active,
            link_layer: LinkLayer::Ethernet,
            rate_gbps: 400.0,
            mtu_bytes: 4096,
            max_message_bytes: 1 << 30,
            lid: 0,
            gids: vec![GidInfo { index: 0, value, kind: GidKind::RoceV2, netdev: None }],
            chosen_gid: Some(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn choice(table: &[(u8, &str, GidKind)]) -> Option<u8> {
        let entry = |&(index, value, kind): &(u8, &str, GidKind)| GidInfo {
            index,
            value: value.parse().unwrap(),
            kind,
            netdev: None,
        };
        choose_gid(&table.iter().map(entry).collect::<Vec<_>>())
    }

    #[test]
    fn a_routable_roce_v2_entry_wins() {
        let table = [
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (2, "::ffff:192.0.2.1", RoceV1),
            (5, "::ffff:169.254.0.1", RoceV2),
            (7, "2001:db8::1", RoceV2),
            (9, "::ffff:192.0.2.1", RoceV2),
        ];
        let choices: Vec<_> = (0..=table.len()).map(|len| choice(&table[..len])).collect();
        assert_eq!(choices, [None, Some(0), Some(1), Some(1), Some(5), Some(7), Some(9)]);
    }

    #[test]
    fn infiniband_uses_the_ports_own_gid() {
        assert_eq!(choice(&[(0, "fe80::1", InfiniBand), (1, "fec0::2", InfiniBand)]), Some(0));
    }
}
