//! How many queue pairs a link has, and how deep, from the settings and the device's limits.

use super::send_queue::RESERVED_REQUESTS;
use super::{MAX_SLOTS, NOTE_RECEIVES, VerbsNic};
use crate::config::MAX_READ_QPS;
use crate::sys::verbs::PortInfo;
use crate::transport::{MIN_SLOT_BYTES, slot_bytes};

/// Short messages go inline and hold no slot, so few are needed to send from.
const MESSAGE_SEND_SLOTS: u32 = 16;

/// The four queues of the lanes share one completion queue, and the reads take a fifth share.
const COMPLETION_SHARES: u32 = 5;

/// By default there are enough queue pairs to fill the line with such reads, over such a path.
const PAGE_BYTES: f64 = 4096.0;
const ROUND_TRIP_NS: f64 = 10_000.0;
const USUAL_READ_DEPTH: u32 = 16;

/// But a device keeps queue pairs for about so many links.
const MANY_LINKS: u32 = 256;

/// The sizes of one lane, within the settings and the device's limits.
#[derive(Clone, Copy)]
pub(super) struct LaneSizes {
    pub slot_bytes: u32,
    /// The receives that the peer gets credits for.
    pub slots: u32,
    spare_receives: u32,
    pub send_slots: u32,
    pub send_depth: u32,
}

impl LaneSizes {
    /// `None` if the device is too small for any link.
    pub fn plan(nic: &VerbsNic, port: &PortInfo) -> Option<[Self; 2]> {
        let settings = &nic.settings;
        let depth =
            nic.limits.max_queue_depth.min(nic.limits.max_completion_depth / COMPLETION_SHARES);
        if depth < 8 || port.max_message_bytes < MIN_SLOT_BYTES as u32 {
            return None;
        }
        let [message_bytes, bulk_bytes] = slot_bytes(settings.bulk_slot_bytes)
            .map(|wanted| (wanted as u32).min(port.max_message_bytes & !63));
        // Each receive queue keeps one place for its marker.
        let slots = settings.receive_depth.clamp(1, (depth - NOTE_RECEIVES - 1).min(MAX_SLOTS));
        let message = Self {
            slot_bytes: message_bytes,
            slots,
            spare_receives: NOTE_RECEIVES,
            send_slots: slots.min(MESSAGE_SEND_SLOTS),
            send_depth: (2 * slots).clamp(8, depth),
        };
        let slots = settings.bulk_slots.clamp(1, (depth / 2 - RESERVED_REQUESTS).min(MAX_SLOTS));
        let bulk = Self {
            slot_bytes: bulk_bytes,
            slots,
            spare_receives: 0,
            send_slots: slots,
            // Slots take their room out of the depth, since providers round it up to a power of 2.
            send_depth: settings.send_depth.clamp(2 * (slots + RESERVED_REQUESTS), depth),
        };
        Some([message, bulk])
    }

    pub fn receives(&self) -> u32 {
        self.slots + self.spare_receives
    }

    pub fn bytes(&self) -> usize {
        (self.receives() + self.send_slots) as usize * self.slot_bytes as usize
    }
}

/// The queue pairs for reads. Each has one receive, for its marker.
#[derive(Clone, Copy)]
pub(super) struct ReadSizes {
    pub pairs: usize,
    pub send_depth: u32,
}

impl ReadSizes {
    /// For a device that has room for the lanes.
    pub fn plan(nic: &VerbsNic, port: &PortInfo) -> Self {
        let (settings, limits) = (&nic.settings, &nic.limits);
        let completions = limits.max_completion_depth / COMPLETION_SHARES;
        // As many wait in the queue as are in flight, so that the NIC never waits for the poller.
        let send_depth = (2 * u32::from(read_depth(nic, limits.max_reads_out)))
            .max(8)
            .min(limits.max_queue_depth.min(completions - 1));
        let on_the_line = port.rate_gbps / 8.0 * ROUND_TRIP_NS / PAGE_BYTES / settings.qps as f64;
        let each = limits.max_reads_out.min(limits.max_reads_in).clamp(1, USUAL_READ_DEPTH);
        let wanted = (on_the_line as u32).div_ceil(each).min(limits.max_queue_pairs / MANY_LINKS);
        let pairs = settings.read_qps.unwrap_or(wanted as usize);
        let pairs = pairs.min((completions / (send_depth + 1)) as usize).clamp(1, MAX_READ_QPS);
        Self { pairs, send_depth }
    }
}

/// How many reads one pair may have in flight, if the device allows `limit`.
pub(super) fn read_depth(nic: &VerbsNic, limit: u32) -> u8 {
    u32::from(nic.settings.read_depth).min(limit).max(1) as u8
}
