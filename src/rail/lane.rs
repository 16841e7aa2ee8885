//! What a rail's initiator and its target share.

use std::sync::Arc;

use super::handle::RailSpec;
use super::slots::Underway;
use super::staging::Stages;
use crate::op::Context;
use crate::op::gpus::STALL_NS;
use crate::shared::PeerState;
use crate::transport::Link;

/// What a small slot counts as in a pass's budget.
pub(super) const SLOT_COST_BYTES: u64 = 2048;

pub(super) struct BulkLane {
    pub link: Box<dyn Link>,
    /// The rail's.
    pub id: u32,
    pub peer: Arc<PeerState>,
    /// The NIC at this end and at the peer's.
    pub nics: Option<(usize, usize)>,
    pub stages: Stages,
    /// How far the slot that has arrived has come.
    pub underway: Underway,
    /// When the link last had room for a slot.
    pub room_at: u64,
}

impl BulkLane {
    pub fn new(RailSpec { id, link, nics, .. }: RailSpec, peer: Arc<PeerState>) -> Self {
        let (stages, underway) = (Stages::new(id), Underway::default());
        Self { link, id, peer, nics, stages, underway, room_at: 0 }
    }

    /// Whether it is worth filling staging slots for this link.
    pub fn is_flowing(&self, cx: &Context) -> bool {
        cx.now < self.room_at + STALL_NS
    }
}
