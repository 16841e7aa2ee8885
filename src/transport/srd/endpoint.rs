//! Setting a link up: sizing its lanes, describing it and connecting it. A cold thread owns it.

use std::net::Ipv6Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::hub::Hub;
use super::inbox::Inbox;
use super::link::{Peer, SrdLink};
use super::mailbox::{Mailbox, Route};
use super::outbox::Outbox;
use super::packet::{Cells, ReadQp, Token};
use super::reads::Reads;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::event::EventFd;
use crate::sys::verbs::srd::Destination;
use crate::sys::verbs::work::Access;
use crate::transport::{Address, Endpoint, Keyed, Link, MIN_SLOT_BYTES, slot_bytes};

/// Two for each lane, as each returns half of its credits, and one for a new QP.
const NOTE_RECEIVES: u32 = 5;

/// A note's header, and the rest of its cache line.
const NOTE_BYTES: usize = 64;

/// What an [`Address`] holds besides the size of its slots.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Details {
    gid: Ipv6Addr,
    /// The number and the qkey of the QP for messages.
    messages: (u32, u32),
    read_qp: ReadQp,
    token: Token,
    cell_bytes: u32,
    bulk_cells: u32,
    max_read_bytes: u32,
    /// The address and the rkey of one cell, for probes.
    scratch: (u64, u32),
}

pub(super) struct SrdEndpoint {
    link: SrdLink,
    lanes: [Cells; 2],
    details: Details,
}

impl SrdEndpoint {
    pub fn new(hub: Arc<Hub>, gid: Ipv6Addr) -> Result<Self> {
        let (efa, cell_bytes) = (hub.efa.clone(), hub.cell_bytes);
        let settings = &efa.port.settings;
        let [message_bytes, bulk_bytes] = slot_bytes(settings.bulk_slot_bytes).map(|it| it as u32);
        // A connection counts on a credit for each message slot, so that is one cell.
        let message_bytes = message_bytes.min(cell_bytes);
        let bulk_cells = settings.bulk_slots.max(1) * bulk_bytes.div_ceil(cell_bytes);
        let lanes = [
            Cells {
                count: settings.receive_depth.max(1),
                bytes: message_bytes,
                slot_bytes: message_bytes,
            },
            Cells { count: bulk_cells, bytes: cell_bytes, slot_bytes: bulk_bytes },
        ];
        let [first_bytes, second_bytes] = lanes.map(Outbox::memory_bytes);
        let sent_from = efa.allocate(NOTE_BYTES + first_bytes + second_bytes, Access::empty())?;
        let (memory, bell) = (sent_from.0.local(), Arc::new(EventFd::new()?));
        let inboxes = [Inbox::new(lanes[0])?, Inbox::new(lanes[1])?];
        let receives = lanes[0].count + lanes[1].count + NOTE_RECEIVES;
        let read_places = settings.send_depth.next_power_of_two() as usize;
        let places = [Outbox::places(lanes[0]), Outbox::places(lanes[1]), read_places];
        let mailbox = Box::new(Mailbox::new((inboxes, receives), places, bell.clone(), sent_from));

        let mut queues = hub.lock();
        let (token, read_qp) = (queues.add(mailbox), queues.read_qp());
        drop(queues);
        let outboxes = [(0, NOTE_BYTES), (1, NOTE_BYTES + first_bytes)].map(|(lane, offset)| {
            let memory = Keyed { address: memory.address + offset as u64, ..memory };
            // SAFETY: This is the lane's part of memory that the mailbox keeps for longer.
            unsafe { Outbox::new(lanes[lane], (token.index, lane as u32), memory) }
        });
        let (scratch, max_read_bytes) =
            (hub.scratch.0.remote(), efa.device.limits().max_read_bytes);
        let details = Details {
            gid,
            messages: hub.messages,
            read_qp,
            token,
            cell_bytes,
            bulk_cells,
            max_read_bytes,
            scratch: (scratch.address, scratch.key),
        };
        let reads = Reads::new(token.index, read_places, max_read_bytes);
        let link = SrdLink::new((hub, token.index as usize), outboxes, reads, bell);
        link.hub().add_receives()?;
        Ok(Self { link, lanes, details })
    }
}

impl Endpoint for SrdEndpoint {
    fn address(&self) -> Address {
        Address::new(self.lanes.map(|lane| lane.slot_bytes), self.lanes[0].count, &self.details)
    }

    fn connect(self: Box<Self>, address: &Address) -> Result<Box<dyn Link>> {
        let (Self { mut link, lanes, details: ours }, theirs) =
            (*self, address.details::<Details>()?);
        let efa = &link.hub().efa;
        let action = &format!("connect {} to {}", efa.port.name(), theirs.gid);
        if theirs.cell_bytes != ours.cell_bytes {
            let cause = format!(
                "its packets hold {} bytes, and ours {}",
                theirs.cell_bytes, ours.cell_bytes
            );
            return Err(Error::new(ErrorKind::Unsupported, action, cause));
        }
        let (cells, slot_bytes) = ([address.message_slots, theirs.bulk_cells], address.slot_bytes);
        let is_sound = |lane: usize| {
            slot_bytes[lane] as usize >= MIN_SLOT_BYTES
                && slot_bytes[lane].is_multiple_of(8)
                && lanes[lane].of(slot_bytes[lane]) <= cells[lane]
        };
        if !(0..2).all(is_sound) {
            let cause = "the peer's description of its queue pairs is malformed";
            return Err(Error::new(ErrorKind::Connect, action, cause));
        }
        let handle = efa.device.address_handle(efa.port.port, theirs.gid);
        let handle = handle.map_err(|cause| Error::new(ErrorKind::Connect, action, cause))?;
        let Details { messages: (number, qkey), token, read_qp, max_read_bytes, .. } = theirs;
        let messages = Destination { handle: handle.raw(), number, qkey };
        let scratch = Keyed { address: theirs.scratch.0, key: theirs.scratch.1 };
        let peer = Peer { token, cells, slot_bytes, max_read_bytes, read_qp, scratch };
        link.connect(peer, Route { messages, token, _handle: handle }, ours.read_qp);
        Ok(Box::new(link))
    }
}
