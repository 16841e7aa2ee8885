//! What two control threads say to each other after the handshake. Plain data, and untrusted.

use std::net::Ipv6Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Transport;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::memory::keys::Keyed;
use crate::memory::keys::MAX_NICS;
use crate::memory::recall::MAX_LINKS;
use crate::shared::MAX_RAILS;
use crate::shared::{Demand, Terms};
use crate::topology::{Costs, MAX_SITES, Site};
use crate::transport::{self, Address, Caps, NicCaps};
use crate::wire::handshake::{SessionId, UnixName};

/// Names one run of an engine. Of two engines, the one with the lower instance *leads*.
pub(crate) type Instance = [u8; 16];

/// The longest name of a NIC or a group.
const MAX_NAME_BYTES: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// Each side's first.
    Profile(Box<Profile>),
    /// From the leader: this socket is the one between the two engines.
    Admit,
    /// From the leader: that one is.
    Duplicate(SessionId),
    /// There is no room for another peer. There will be if `is_passing`.
    Full {
        is_passing: bool,
    },
    /// This side's half of the transport works. Once both have said so, it is the peers'.
    Ready(Transport),
    /// The transport does not work, so both go on to the next.
    Failed(Transport, String),
    /// With the bytes that the sender has written to each lane, on TCP.
    Heartbeat(Vec<u64>),
    /// What was written to a TCP lane has stopped arriving, so the sender hangs up.
    LaneDead,
    /// The sender's end of the TCP link that stood in for verbs is quiet.
    TcpDown,
    WriteFailed {
        grant: Id,
        cause: Cause,
    },
    Rail(RailMessage),
    /// First on the Unix socket, with the descriptors of this side's half of the link.
    Segment,
    /// All that follows it there.
    Export(SharingMessage),
    Keys(KeyMessage),
    /// More of what is attached to the next other message, which is too long for one.
    Attachment(Vec<u8>),
}

/// What an engine says about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Profile {
    pub instance: Instance,
    pub host: [u8; 16],
    pub unix: UnixName,
    pub transports: Vec<Transport>,
    pub nics: Vec<NicInfo>,
    /// Why `nics` is empty, if it is.
    pub no_nic: String,
    /// What the first link should be near to.
    pub home: Site,
    pub links_per_pair: usize,
    pub shm_pollers: usize,
    pub tcp_pollers: usize,
    pub bulk_slot_bytes: usize,
    pub handshake_timeout: Duration,
    pub peer_timeout: Duration,
    pub terms: Terms,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct NicInfo {
    pub name: String,
    pub group: Option<String>,
    pub gid: Option<Ipv6Addr>,
    pub caps: NicCaps,
    pub costs: Costs,
}

impl NicInfo {
    /// Whether a link between the two is worth a try.
    pub fn may_reach(&self, other: &Self) -> bool {
        self.group == other.group && self.caps.protocol == other.caps.protocol
    }
}

/// One NIC of each side, as indices into their profiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Pair {
    pub leader: u8,
    pub follower: u8,
}

/// The leader numbers the rails upward from 1, and so each attempt has its own number.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RailMessage {
    /// From the leader.
    Offer { rail: u32, pair: Pair, address: Address },
    /// From the follower, whose end is connected.
    Answer { rail: u32, address: Address },
    /// From the leader, whose probe has passed.
    Use { rail: u32, is_primary: bool },
    /// The sender's end is quiet for good.
    Down { rail: u32, reason: String, blame: Blame },
    /// From the follower: this NIC of its own is worth another try.
    PortUp { nic: u8 },
    /// From the follower.
    Demand(Demand),
    /// From the leader, behind the `Use` of each link that the demand for these sites has led to.
    Met([Site; 2]),
}

/// What a rail's end says about its pair of NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Blame {
    /// It may work the next time.
    Path,
    /// It cannot work until a setting changes, of an engine or of the fabric.
    Settings,
    /// It worked, and an engine chose to end the rail.
    Nothing,
}

/// Regions and grants are named by their owner's ids.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum SharingMessage {
    /// Each side's first, with the descriptor of its table of recalls.
    Recalls,
    Ask {
        region: Id,
        grant: Id,
    },
    /// The grant does not allow what was asked.
    Deny {
        grant: Id,
    },
    /// The numbers of one side's exports rise from 1.
    Export {
        region: Id,
        number: u64,
        export: Export,
    },
    /// For the descriptors of the next mappings of a [`Export::Vmm`]. Answers come in order.
    AskFds {
        region: Id,
        first: usize,
    },
    /// With so many descriptors, or none if the mappings have gone.
    Fds {
        count: usize,
    },
    Answer {
        region: Id,
        number: u64,
        is_mapped: bool,
    },
    /// In place of an answer: the region is not mapped now, and may be if it is exported again.
    Later {
        region: Id,
        number: u64,
    },
    Withdraw {
        region: Id,
    },
    /// The withdrawn region is no longer mapped.
    Returned {
        region: Id,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Export {
    /// It comes with its descriptor.
    Memfd {
        len: u64,
    },
    /// An `IpcExport` for each segment is attached.
    Ipc,
    /// A `VmmExport` is attached.
    Vmm,
    None,
}

/// On verbs. Regions and grants are named by their owner's ids.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum KeyMessage {
    Ask {
        region: Id,
        grant: Id,
    },
    /// The grant is dead.
    Deny {
        grant: Id,
    },
    /// The table is attached. `nics` has a bit for each NIC whose keys it holds.
    Table {
        region: Id,
        segments: usize,
        nics: u64,
        /// By NIC.
        indirect: Vec<Option<Keyed>>,
    },
    /// The region has gone.
    Withdraw {
        region: Id,
    },
    /// A NIC has been reopened, so any key may be old. It comes before any rail on that NIC.
    Renewed,
}

/// Why a write failed, as far as its target can use it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Cause {
    Cancelled,
    TimedOut,
    Revoked,
    Denied,
    LinkDown,
    ShutOut,
    Other,
}

impl From<Fault> for Cause {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Cancelled => Self::Cancelled,
            Fault::TimedOut => Self::TimedOut,
            Fault::Revoked => Self::Revoked,
            Fault::Denied => Self::Denied,
            Fault::LinkDown | Fault::Verbs { .. } => Self::LinkDown,
            Fault::ShutOut => Self::ShutOut,
            _ => Self::Other,
        }
    }
}

impl Cause {
    pub fn fault(self) -> Fault {
        match self {
            Self::Cancelled => Fault::Cancelled,
            Self::TimedOut => Fault::TimedOut,
            Self::Revoked => Fault::Revoked,
            Self::Denied => Fault::Denied,
            Self::LinkDown => Fault::LinkDown,
            Self::ShutOut => Fault::ShutOut,
            Self::Other => Fault::Remote,
        }
    }
}

impl Profile {
    /// The first value that no engine may state, if there is one. Some of them size our tables.
    pub fn excess(&self) -> Option<String> {
        let names = self.nics.iter().flat_map(|nic| nic.group.iter().chain([&nic.name]));
        let sites = self.nics.iter().map(|nic| nic.costs.0.len()).max().unwrap_or(0);
        let own = [
            ("its number of sites", sites, 0..=MAX_SITES),
            ("its number of NICs", self.nics.len(), 0..=MAX_NICS),
            ("a name's length", names.map(String::len).max().unwrap_or(0), 0..=MAX_NAME_BYTES),
            ("its number of transports", self.transports.len(), 0..=3),
            ("its pollers for shm", self.shm_pollers, 1..=MAX_LINKS),
            ("its pollers for tcp", self.tcp_pollers, 1..=MAX_LINKS),
            ("verbs.qps", self.links_per_pair, 1..=MAX_RAILS),
            ("verbs.bulk_slot_bytes", self.bulk_slot_bytes, 4 << 10..=256 << 10),
        ];
        let mut values = own.into_iter().chain(self.terms.ranges());
        let (name, value, range) = values.find(|(_, value, range)| !range.contains(value))?;
        let (least, most) = range.into_inner();
        Some(format!("the peer gives {name} as {value}, and it must be from {least} to {most}"))
    }

    /// By lane, the slots of every verbs link between these two engines.
    pub fn slot_bytes(&self, peer: &Self) -> [usize; 2] {
        transport::slot_bytes(self.bulk_slot_bytes.min(peer.bulk_slot_bytes))
    }

    /// What every verbs link between these two engines can do. Both find the same.
    pub fn verbs_caps(&self, peer: &Self) -> Caps {
        let pairs = self.nics.iter().flat_map(|ours| peer.nics.iter().map(move |it| [ours, it]));
        let paired = pairs.filter(|[ours, theirs]| ours.may_reach(theirs)).flatten();
        Caps::of_nics(&Vec::from_iter(paired.map(|nic| nic.caps)))
    }

    /// Why these two engines need not even try a transport.
    pub fn rules_out(&self, peer: &Self, transport: Transport) -> Option<String> {
        let sides = [("this engine", self), ("the peer", peer)];
        let of_side = |(who, side): (&str, &Self)| {
            if !side.transports.contains(&transport) {
                Some(format!("{who} does not allow it"))
            } else if transport == Transport::Verbs && side.nics.is_empty() {
                Some(format!("{who} has no NIC ({})", side.no_nic))
            } else {
                None
            }
        };
        let has_partner = |ours: &NicInfo| peer.nics.iter().any(|nic| nic.group == ours.group);
        let is_reached = |ours: &NicInfo| peer.nics.iter().any(|nic| nic.may_reach(ours));
        sides.into_iter().find_map(of_side).or_else(|| match transport {
            Transport::Shm if self.host != peer.host => Some("the peer is on another host".into()),
            Transport::Verbs if !self.nics.iter().any(has_partner) => {
                Some("no NIC of the peer is in the same group as one of ours".into())
            }
            Transport::Verbs if !self.nics.iter().any(is_reached) => {
                Some("the peer's NICs are of another kind than ours, as EFA and RoCE are".into())
            }
            _ => None,
        })
    }
}
