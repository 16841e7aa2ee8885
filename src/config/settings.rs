//! Every setting of an engine, with its default.

use std::{fmt, ops::RangeInclusive, time::Duration};

use super::address::Address;
use super::choices::{Drive, Idle, Transport};
use super::filter::Filter;
use super::nic::Nic;
use crate::sys::verbs::{LinkLayer, PortInfo};

/// The settings in force, after the builder, the environment and the file are merged.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The transports that peers may use. The order of preference is shm, verbs, tcp.
    pub transports: Vec<Transport>,
    /// The transports that some source forbids. They are already gone from `transports`.
    pub forbidden: Vec<Transport>,
    pub drive: Drive,
    pub nics: Vec<Nic>,
    /// The cores of pollers that name none, dealt out in order.
    pub cores: Vec<usize>,
    /// The idle policy of pollers that name none, and of the inline drive's `wait`.
    pub idle: Option<Idle>,
    /// How long [`Idle::Sleep`] spins first.
    pub spin: Duration,
    /// Where to accept peers. It has a port.
    pub listen: Option<Address>,
    /// The ports to choose from, where that is left to the engine.
    pub listen_ports: Option<RangeInclusive<u16>>,
    /// What peers are told. Without `listen` it makes the engine listen too.
    pub advertise: Option<Address>,
    pub secret: Option<Secret>,
    /// Allows peers beyond this host and user with no secret.
    pub insecure: bool,
    /// How long a started operation may go without progress.
    pub deadline: Duration,
    /// How long a peer has to confirm a revocation, or to finish the posted part of a cancelled
    /// operation. The default outlasts a NIC's resends, which take up to 540 ms each.
    pub grace: Duration,
    pub heartbeat: Duration,
    pub peer_timeout: Duration,
    pub handshake_timeout: Duration,
    /// How long `connect` tries an address at which no socket connects, if its own time is longer.
    pub connect_timeout: Option<Duration>,
    /// How long shutdown waits for messages that were already sent to leave.
    pub linger: Duration,
    pub max_peers: usize,
    pub max_pending_handshakes: usize,
    /// Live grants per peer.
    pub max_grants: usize,
    /// Regions and pools.
    pub max_regions: usize,
    pub signals: usize,
    /// Per peer, the room for messages that no receive has matched yet.
    pub inbox_bytes: usize,
    /// Registering GPU memory fails unless some NIC reaches it directly.
    pub require_gpudirect: bool,
    pub gpu: GpuSettings,
    pub verbs: VerbsSettings,
    /// The values that were ignored, and why.
    pub warnings: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transports: vec![Transport::Shm, Transport::Verbs, Transport::Tcp],
            forbidden: Vec::new(),
            drive: Drive::Thread,
            nics: Vec::new(),
            cores: Vec::new(),
            idle: None,
            spin: Duration::from_micros(200),
            listen: None,
            listen_ports: None,
            advertise: None,
            secret: None,
            insecure: false,
            deadline: Duration::from_secs(30),
            grace: Duration::from_secs(3),
            heartbeat: Duration::from_millis(500),
            peer_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            connect_timeout: None,
            linger: Duration::from_millis(500),
            max_peers: 1024,
            max_pending_handshakes: 256,
            max_grants: 1 << 17,
            max_regions: 1 << 17,
            signals: 4096,
            inbox_bytes: 1 << 20,
            require_gpudirect: false,
            gpu: GpuSettings::default(),
            verbs: VerbsSettings::default(),
            warnings: Vec::new(),
        }
    }
}

/// The settings of transfers to and from GPU memory.
#[derive(Clone, Debug)]
pub(crate) struct GpuSettings {
    /// What a poller takes on a GPU, and again in pinned memory, once it stages there.
    pub staging_bytes: usize,
    /// Shorter transfers are not staged.
    pub stage_from_bytes: usize,
    /// How long after a transfer of GPU memory [`Idle::Sleep`] does not sleep.
    pub spin: Duration,
}

impl Default for GpuSettings {
    fn default() -> Self {
        Self {
            staging_bytes: 128 << 20,
            stage_from_bytes: 1 << 20,
            spin: Duration::from_millis(250),
        }
    }
}

/// The most queue pairs that a link has for reads.
pub(crate) const MAX_READ_QPS: usize = 16;

/// The settings of the verbs transport.
#[derive(Clone, Debug)]
pub(crate) struct VerbsSettings {
    /// The ports that selectors pick from, unless they name a device.
    pub filter: Filter,
    /// Memory takes only the NICs nearest to it, while those work.
    pub nearest: bool,
    /// Overrides the choice of GID. [`gid_of`](Self::gid_of) says on which ports.
    pub gid_index: Option<u8>,
    /// Whether that index was meant for another library.
    pub is_gid_inherited: bool,
    /// Without one, the port's first as a full member, or else its first.
    pub pkey: Option<Partition>,
    pub service_level: u8,
    pub traffic_class: u8,
    /// Caps the negotiated path MTU.
    pub mtu_bytes: Option<u32>,
    /// One-sided work requests in flight on a link.
    pub send_depth: u32,
    /// Pre-posted receives of a link's message lane.
    pub receive_depth: u32,
    /// Caps the negotiated number of reads in flight on one queue pair.
    pub read_depth: u8,
    /// A link's queue pairs for reads; without a number, enough to fill the port's line.
    pub read_qps: Option<usize>,
    /// The size of one slot of a link's bulk lane.
    pub bulk_slot_bytes: usize,
    /// Slots of a link's bulk lane, in each direction.
    pub bulk_slots: u32,
    /// Soft-RoCE takes 7 to mean "for ever".
    pub retry_count: u8,
    /// The acknowledgement timeout is 4.096 us times two to this power.
    pub ack_timeout: u8,
    pub relaxed_ordering: bool,
    /// Gives a region of several MRs one key on each NIC that can make it.
    pub indirect_keys: bool,
    /// Links per pair of NICs.
    pub qps: usize,
    /// Host pieces shorter than this are packed, and get no work request each.
    pub pack_below_bytes: usize,
    /// WQEs, doorbells and CQEs are our own work, and not libmlx5's.
    pub direct: bool,
}

impl Default for VerbsSettings {
    fn default() -> Self {
        Self {
            filter: Filter::default(),
            nearest: true,
            gid_index: None,
            is_gid_inherited: false,
            pkey: None,
            service_level: 0,
            traffic_class: 0,
            mtu_bytes: None,
            send_depth: 512,
            receive_depth: 32,
            read_depth: 16,
            read_qps: None,
            // With their queues, eight links of 400 Gb/s then lock less than 8 MiB.
            bulk_slot_bytes: 56 << 10,
            bulk_slots: 4,
            retry_count: 6,
            ack_timeout: 16,
            relaxed_ordering: true,
            indirect_keys: true,
            qps: 1,
            pack_below_bytes: 512,
            direct: false,
        }
    }
}

impl VerbsSettings {
    /// The GID that this port is told to use. An inherited index counts only on a RoCE port that has
    /// that entry: launch scripts set one whatever the fabric, since NCCL ignores it on InfiniBand.
    pub fn gid_of(&self, port: &PortInfo) -> Option<u8> {
        let fits = |index| {
            port.link_layer == LinkLayer::Ethernet && port.gids.iter().any(|gid| gid.index == index)
        };
        self.gid_index.filter(|&index| !self.is_gid_inherited || fits(index))
    }
}

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Partition {
    Key(u16),
    Index(u16),
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(key) => write!(f, "{key:#06x}"),
            Self::Index(index) => write!(f, "index:{index}"),
        }
    }
}

/// The shared secret. It never appears in a log or an error.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
