//! Setting a link up: making its queues, describing it and connecting it. A cold thread owns it.

use std::sync::Arc;

use super::address::{FULL_MEMBER, PairAddress, QpAddress};
use super::alarm::Alarm;
use super::inbox::Inbox;
use super::link::{Hardware, VerbsLink};
use super::outbox::Outbox;
use super::reads::Reads;
use super::send_queue::SendQueue;
use super::sizes::{LaneSizes, ReadSizes, read_depth};
use super::{EndpointAddress, FIRST_READ_PAIR, LANES, Slots, VerbsNic};
use crate::config::MAX_READ_QPS;
use crate::config::Partition;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::provider::{GlobalRoute, PairShape, Path, Shape};
use crate::sys::verbs::work::Access;
use crate::sys::verbs::{GidInfo, GidKind, PortInfo};
use crate::transport::{Keyed, Source};

/// The largest MTU of any port.
const SCRATCH_BYTES: usize = 4096;

/// By lane. On mlx5 these fill requests of 448 and 256 bytes; more would lock more memory.
const INLINE_BYTES: [u32; 2] = [252, 60];

/// Our end of a link that is not connected yet. Its receives are posted.
pub(crate) struct Endpoint {
    hardware: Hardware,
    address: EndpointAddress,
    gid_index: u8,
    sizes: [LaneSizes; 2],
    reads: ReadSizes,
    inboxes: [Inbox; 2],
    send_slots: [Slots; 2],
}

impl Endpoint {
    /// Makes our end of a new link, from the port's present state and addresses.
    pub fn new(nic: &Arc<VerbsNic>) -> Result<Self> {
        let action = &format!("make a link on port {} of {}", nic.port, nic.name());
        let port = nic.active(action)?;
        let gid = pick_gid(nic, &port, action)?;
        let (partition_index, partition_key) = pick_partition(nic, action)?;
        let sizes = LaneSizes::plan(nic, &port).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, action, "its queues or messages are too short")
        })?;

        let reads = ReadSizes::plan(nic, &port);
        let slots_bytes: usize = sizes.iter().map(LaneSizes::bytes).sum();
        let memory = Mapping::anonymous(SCRATCH_BYTES + slots_bytes)?;
        let register = |span: Span, remote| {
            let source = Source::Host { address: span.ptr as u64, len: span.len as u64 };
            // SAFETY: The memory is reached only by pointer, and is dropped after its registrations.
            unsafe { nic.register(source, true, remote) }
        };
        let registration = register(memory.span().skip(SCRATCH_BYTES), false)?;
        let scratch = register(memory.span().first(SCRATCH_BYTES), true)?;
        let alarm = Alarm::new(nic);
        // Probes need both on every pair.
        let access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let mut pairs = Vec::from(LANES.map(|lane| PairShape {
            send_depth: sizes[lane as usize].send_depth,
            receive_depth: sizes[lane as usize].receives() + 1,
            inline_bytes: INLINE_BYTES[lane as usize],
            access,
        }));
        let send_depth = reads.send_depth;
        let for_reads = PairShape { send_depth, receive_depth: 1, inline_bytes: 0, access };
        pairs.resize(FIRST_READ_PAIR + reads.pairs, for_reads);
        let shape = Shape { cookie: alarm.cookie, port: nic.port, partition_index, pairs };
        let device = nic.device.clone();
        let queues =
            if nic.settings.direct { device.direct_queues(&shape) } else { device.queues(&shape) };
        let queues = queues.map_err(|cause| nic.explain(action, cause))?;
        alarm.set_stopper(queues.stopper(), shape.pairs.len());

        let mut free = registration.local();
        let mut hardware =
            Hardware { queues, _registration: registration, scratch, _memory: memory, alarm };
        let mut carve = |count, bytes| {
            let slots = Slots { address: free.address, count, bytes, key: free.key };
            free.address = slots.address(count);
            slots
        };
        let send_slots = sizes.map(|lane| carve(lane.send_slots, lane.slot_bytes));
        let mut inboxes = LANES.map(|lane| {
            let sizes = sizes[lane as usize];
            Inbox::new(lane, carve(sizes.receives(), sizes.slot_bytes), sizes.slots)
        });
        for inbox in &mut inboxes {
            inbox.repost(&mut *hardware.queues).map_err(|refused| {
                nic.explain(action, std::io::Error::from_raw_os_error(refused.errno))
            })?;
        }

        let pair_address = |pair: usize| -> Result<_> {
            let number = hardware.queues.number(pair);
            Ok(PairAddress { number, first_packet: nic.device.first_packet()? })
        };
        let mut read_addresses = [PairAddress::default(); MAX_READ_QPS];
        for (pair, address) in (FIRST_READ_PAIR..shape.pairs.len()).zip(&mut read_addresses) {
            *address = pair_address(pair)?;
        }
        let qp_address = |pair: usize| -> Result<_> {
            Ok(QpAddress {
                pair: pair_address(pair)?,
                slots: sizes[pair].slots,
                slot_bytes: sizes[pair].slot_bytes,
            })
        };
        let mtu_bytes = port.mtu_bytes.min(nic.settings.mtu_bytes.unwrap_or(u32::MAX));
        let address = EndpointAddress {
            gid: gid.value,
            gid_kind: gid.kind,
            lid: port.lid,
            is_global: gid.kind != GidKind::InfiniBand
                || nic.settings.gid_of(&port).is_some()
                || nic.device.needs_global_route(nic.port),
            partition_key,
            mtu_bytes: 1 << mtu_bytes.max(256).ilog2(),
            max_message_bytes: port.max_message_bytes,
            reads_in: read_depth(nic, nic.limits.max_reads_in),
            lanes: [qp_address(0)?, qp_address(1)?],
            reads: read_addresses,
            read_pairs: reads.pairs as u8,
            scratch: (hardware.scratch.remote().address, hardware.scratch.remote().key),
        };
        Ok(Self { hardware, address, gid_index: gid.index, sizes, reads, inboxes, send_slots })
    }

    /// What the peer needs to connect to this end.
    pub fn address(&self) -> EndpointAddress {
        self.address
    }

    /// Connects to the end that `peer` describes. Send nothing until that end has connected too.
    ///
    /// On Ethernet this resolves the peer's address, which can block for seconds.
    pub fn connect(mut self, peer: &EndpointAddress) -> Result<VerbsLink> {
        let (nic, ours) = (self.hardware.alarm.nic.clone(), self.address);
        let action = format_args!("connect {} to {}", nic.name(), peer.gid.to_canonical());
        if !peer.is_well_formed() {
            let cause = "the peer's description of its queue pairs is malformed";
            return Err(Error::new(ErrorKind::Connect, action, cause));
        }
        if let Some((cause, remedy)) = ours.mismatch(peer) {
            return Err(Error::new(ErrorKind::Config, action, cause).remedy(remedy));
        }
        let settings = &nic.settings;
        for (pair, (near, far)) in ours.pairs().zip(peer.pairs()).enumerate() {
            let path = Path {
                port: nic.port,
                peer_number: far.number,
                peer_lid: if ours.gid_kind == GidKind::InfiniBand { peer.lid } else { 0 },
                global: (ours.is_global || peer.is_global).then_some(GlobalRoute {
                    gid_index: self.gid_index,
                    peer_gid: peer.gid,
                    traffic_class: settings.traffic_class,
                }),
                service_level: settings.service_level,
                mtu_bytes: ours.mtu_bytes.min(peer.mtu_bytes),
                first_packet: near.first_packet,
                peer_first_packet: far.first_packet,
                reads_out: read_depth(&nic, nic.limits.max_reads_out).min(peer.reads_in),
                reads_in: ours.reads_in,
                ack_timeout: settings.ack_timeout,
                retry_count: settings.retry_count,
            };
            self.hardware.queues.connect(pair, &path).map_err(|cause| {
                Error::new(ErrorKind::Connect, action, cause)
                    .remedy("check that the two NICs reach each other, or set gid_index")
            })?;
        }

        let sends = LANES.map(|lane| {
            let pair = lane as usize;
            let inline_bytes = self.hardware.queues.inline_bytes(pair);
            let LaneSizes { send_depth, send_slots, .. } = self.sizes[pair];
            SendQueue::new(pair, send_depth, send_slots, inline_bytes)
        });
        let read_queue = |at| SendQueue::new(FIRST_READ_PAIR + at, self.reads.send_depth, 0, 0);
        let read_pairs = usize::from(ours.read_pairs.min(peer.read_pairs));
        let sends = (sends, Reads::new((0..read_pairs).map(read_queue).collect()));
        let outboxes = [0, 1].map(|pair| {
            let slot_bytes = ours.lanes[pair].slot_bytes.min(peer.lanes[pair].slot_bytes);
            Outbox::new(self.send_slots[pair], slot_bytes, peer.lanes[pair].slots)
        });
        let max_piece_bytes = ours.max_message_bytes.min(peer.max_message_bytes);
        let scratch = Keyed { address: peer.scratch.0, key: peer.scratch.1 };
        let packet = (scratch, ours.mtu_bytes.min(peer.mtu_bytes).min(max_piece_bytes));
        Ok(VerbsLink::new(self.hardware, sends, outboxes, self.inboxes, max_piece_bytes, packet))
    }
}

fn pick_gid<'a>(nic: &VerbsNic, port: &'a PortInfo, action: &str) -> Result<&'a GidInfo> {
    let index = nic.settings.gid_of(port).or(port.chosen_gid);
    port.gids.iter().find(|gid| Some(gid.index) == index).ok_or_else(|| match index {
        Some(index) if !port.gids.is_empty() => {
            let used: Vec<_> = port.gids.iter().map(|gid| gid.index).collect();
            Error::new(ErrorKind::Config, action, format_args!("its GID {index} is not in use"))
                .remedy(format_args!("set gid_index to one of {used:?}, or leave it out"))
        }
        _ => Error::new(ErrorKind::Connect, action, "its GID table is empty")
            .remedy("give its network interface an IP address"),
    })
}

/// The index and value of the partition key: as a full member, if the port is one.
fn pick_partition(nic: &VerbsNic, action: &str) -> Result<(u16, u16)> {
    let table =
        (0..=u16::MAX).map_while(|index| Some((index, nic.device.partition_key(nic.port, index)?)));
    let mut valid = table.filter(|(_, key)| key & !FULL_MEMBER != 0);
    let found = match nic.settings.pkey {
        // Two limited members cannot talk.
        None => valid.min_by_key(|&(_, key)| key & FULL_MEMBER == 0),
        Some(Partition::Index(wanted)) => valid.find(|&(index, _)| index == wanted),
        Some(Partition::Key(wanted)) => {
            valid.filter(|(_, key)| (key ^ wanted) & !FULL_MEMBER == 0).max_by_key(|&(_, key)| key)
        }
    };
    found.ok_or_else(|| {
        let cause = match nic.settings.pkey {
            Some(wanted) => format!("it is no member of partition {wanted}"),
            None => "it is no member of any partition".to_owned(),
        };
        Error::new(ErrorKind::Config, action, cause)
            .remedy("set pkey to a key that the subnet manager has given the port")
    })
}
