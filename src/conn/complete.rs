//! How every part of a connection ends an operation, and counts it for the peer.

use crate::error::Fault;
use crate::op::{Context, OpId, Transfer, Work};
use crate::shared::counters::fault_index;
use crate::shared::{Notice, PeerState};
use crate::transport::Direction;

pub(super) fn fail(cx: &mut Context, peer: &PeerState, id: OpId, fault: Fault) {
    cx.ops[id].fault = Some(fault);
    complete(cx, peer, id);
}

/// For an operation that is in no queue and has no stripes.
pub(super) fn complete(cx: &mut Context, peer: &PeerState, id: OpId) {
    let op = &cx.ops[id];
    if let Some(fault) = op.fault {
        peer.counters.faults[fault_index(fault)].add(1);
    }
    if let Work::Transfer(transfer) = op.request.work {
        count_transfer(cx, peer, id, transfer);
    }
    cx.end(id);
}

fn count_transfer(cx: &mut Context, peer: &PeerState, id: OpId, transfer: Transfer) {
    cx.transfers -= 1;
    let (op, counters, route) = (&cx.ops[id], &peer.counters, transfer.route);
    let is_write = route.direction == Direction::Write;
    match op.fault {
        None => {
            if is_write { &counters.writes } else { &counters.reads }.add(1);
            op.path.inspect(|&path| counters.bytes_by_path[path as usize].add(transfer.bytes));
            counters.record_latency(cx.now - op.progress.started_at);
        }
        // A target that has revoked the grant or gone needs no telling.
        Some(fault) if is_write && fault != Fault::Revoked && peer.lost.get().is_none() => {
            cx.notify(Notice::WriteFailed { peer: peer.id, grant: route.remote.grant, fault });
        }
        Some(_) => {}
    }
}
