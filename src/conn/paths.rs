//! Which path a transfer takes, and how large its stripes are there. It keeps no state.

use crate::config::Settings;
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::batch::Batch;
use crate::memory::plan::Budget;
use crate::memory::segments::{Position, View};
use crate::memory::{Place, Rights};
use crate::op::{Method, Rkeys, Route, Transfer};
use crate::shared::defects::Defect;
use crate::shared::{Notice, Path, PeerState};
use crate::transport::Direction;
use crate::wire::bulk::{MAX_GET_INDEX_BYTES, OVERHEAD_BYTES, PASS_BYTES, Staging};

/// A NIC may deliver a read of at most this many bytes with the CPU, which cannot reach a GPU.
const CPU_DELIVERED_BYTES: u64 = 64;

/// So few pieces are posted one by one, however small they are.
const FEW_PIECES: u64 = 4;

/// The most that a NIC or a slot takes at a time, so that several stripes are in flight.
const STRIPE_BYTES: u64 = 1 << 20;

/// What one kernel copies at most between GPUs, so that an abort waits only a moment for it.
pub(super) const LAUNCH_BYTES: u64 = 128 << 20;

/// Between GPUs, so many stripes come before the first with a full index, each half of the next.
const SHORT_STRIPES: u32 = 2;

/// What a GPU takes from a peer's host memory at a time, and the longest index of that.
const FETCH_BYTES: u64 = 8 << 20;
const FETCH_INDEX_BYTES: usize = 16 << 10;

/// The longest index of a stripe that the NIC moves.
const POST_INDEX_BYTES: usize = 16 << 10;

/// The best path that is not forbidden, or `None` until an [export] has been settled.
pub(super) fn choose(
    peer: &PeerState,
    settings: &Settings,
    transfer: &Transfer,
) -> Result<Option<(Method, Path)>, Fault> {
    let (route, caps) = (transfer.route, peer.current_caps());
    let allows = |path: Path| forbidden(peer, settings, transfer) & path.bit() == 0;
    let [from_gpu, to_gpu] = route.are_on_gpu();
    let direct = if caps.can(route.direction) || caps.writes_by_reading() {
        let method = if caps.can(route.direction) { Method::Post } else { Method::Rendezvous };
        let path = if from_gpu || to_gpu { Path::GpuDirect } else { Path::Rdma };
        let shortest = transfer.shape.map_or(transfer.bytes, |shape| shape.shortest_bytes);
        let is_packing_better = has_small_pieces(transfer, settings.verbs.pack_below_bytes);
        let is_wanted = allows(path)
            && !(is_packing_better && allows(Path::Packed))
            && !is_delivered_by_cpu(&route, shortest);
        let nics = if is_wanted { keyed_nics(peer, &route) } else { Some([0; 2]) };
        let Some(nics) = nics else { return Ok(None) };
        (!nics.contains(&0)).then_some((method, path))
    } else if caps.can_map {
        let path = if from_gpu { Path::CudaIpc } else { Path::Mapped };
        let is_wanted = (to_gpu || !from_gpu) && allows(path);
        let method = if is_wanted { mapped_method(peer, &route) } else { Some(None) };
        let Some(method) = method else { return Ok(None) };
        method.map(|method| (method, path))
    } else if caps.is_loopback {
        let window = peer.ledger.window(route.remote.grant).ok_or(Fault::Revoked)?;
        let is_alike = window.start.place == route.local.start.place;
        (is_alike && allows(Path::Local)).then_some((Method::Copy, Path::Local))
    } else {
        None
    };
    let packed = allows(Path::Packed).then_some((Method::Pack, Path::Packed));
    direct.or(packed).map(Some).ok_or(Fault::PathForbidden)
}

/// The paths that the caller or the settings rule out.
pub(super) fn forbidden(peer: &PeerState, settings: &Settings, transfer: &Transfer) -> u8 {
    let Transfer { route, forbidden, .. } = *transfer;
    let needs_gpudirect = settings.require_gpudirect
        // Only links of NICs are.
        && peer.current_caps().is_replaceable
        && (route.local.start.place != Place::Host || route.remote.on_gpu);
    forbidden | if needs_gpudirect { Path::Packed.bit() } else { 0 }
}

/// A bit for each NIC that has keys to its end of a transfer: ours, and the peer's. `None` until
/// the peer's have been fetched.
pub(super) fn keyed_nics(peer: &PeerState, route: &Route) -> Option<[u64; 2]> {
    match route.local.lkeys.nics() {
        0 => Some([0; 2]),
        near => Some([near, route.remote.rkeys(peer)?.nics()]),
    }
}

/// How the owner of the destination copies from the other side's memory, if it can. `None` until
/// that is known.
fn mapped_method(peer: &PeerState, route: &Route) -> Option<Option<Method>> {
    let Route { local, remote, .. } = route;
    let (is_exportable, answer, method) = match route.direction {
        // Looked at first, since a new export closes the old one's window before it is stored.
        Direction::Write if peer.gpu_imports.mappings.is_stale(local.id, None) => return None,
        Direction::Write => (local.exportable, peer.exported.get(local.id), Method::Pull),
        Direction::Read => (remote.exportable, peer.imported.get(remote.region), Method::Copy),
    };
    if !is_exportable {
        return Some(None);
    }
    Some(answer?.rights.contains(Rights::READ).then_some(method))
}

/// How far a packed transfer may be staged, once it has had to start again so often.
pub(super) fn staging(
    peer: &PeerState,
    settings: &Settings,
    transfer: &Transfer,
    restarts: u8,
) -> Staging {
    match (transfer.route.are_on_gpu(), restarts) {
        _ if transfer.bytes < settings.gpu.stage_from_bytes as u64 => Staging::None,
        ([true, true], 0) if peer.caps.can_map => Staging::Device,
        ([true, _], 0 | 1) if peer.caps.can_map => Staging::Host,
        _ => Staging::InSlot,
    }
}

/// What has the control thread settle whether a source can be mapped, or fetch the peer's keys.
pub(super) fn export(peer: &PeerState, route: &Route) -> Notice {
    if route.direction == Direction::Write && peer.caps.can_map {
        return Notice::Export { peer: peer.id, region: route.local.id };
    }
    Notice::Import { peer: peer.id, region: route.remote.region, grant: route.remote.grant }
}

/// Whether a transfer's success needs a fence behind its stripes.
pub(super) fn needs_fence(peer: &PeerState, method: Method, transfer: &Transfer) -> bool {
    let is_announced = transfer.signal.is_some() || transfer.trailer.is_some();
    match method {
        _ if Defect::NoFence.is_on() => false,
        Method::Post if Defect::HastySuccess.is_on() && !is_announced => false,
        // Our completion does not prove that the target can see the bytes.
        Method::Post => transfer.route.direction == Direction::Write,
        // Only the owner knows that the grant was live for as long as we copied.
        Method::Copy => peer.caps.can_map,
        _ => false,
    }
}

/// For the next stripe of a transfer that has `ahead` others under way, on a rail with these limits.
pub(super) fn budget(
    method: Method,
    route: &Route,
    (slot_bytes, max_piece_bytes): (usize, u64),
    share_bytes: Option<u64>,
    ahead: u32,
) -> Budget {
    let slot = slot_bytes.min(STAGE_BYTES) - OVERHEAD_BYTES;
    let share = share_bytes.unwrap_or(STRIPE_BYTES);
    let (bytes, index_bytes) = match (method, route.direction) {
        (Method::Post, _) => (share.min(max_piece_bytes), POST_INDEX_BYTES),
        (Method::Rendezvous, _) => (share.min(max_piece_bytes), slot.min(POST_INDEX_BYTES)),
        (Method::Pack, Direction::Write) => (share.min(slot as u64), slot),
        (Method::Pack, Direction::Read) => (share.min(slot as u64), slot.min(MAX_GET_INDEX_BYTES)),
        _ if route.are_on_gpu() == [false, false] => (PASS_BYTES, slot),
        _ if route.are_on_gpu() == [false, true] => (FETCH_BYTES, slot.min(FETCH_INDEX_BYTES)),
        // The GPU waits while the first index crosses, and works while the others do.
        _ => (LAUNCH_BYTES, (slot >> SHORT_STRIPES.saturating_sub(ahead))),
    };
    let shared = (method, route.direction) == (Method::Pack, Direction::Write);
    Budget { bytes, index_bytes, shared }
}

/// Whether the edge of a segment cuts off a piece that the NIC must not be asked to read.
pub(super) fn has_short_part(peer: &PeerState, route: &Route, batch: Batch<'_>) -> bool {
    if !is_delivered_by_cpu(route, 0) {
        return false;
    }
    let far = match route.remote.given_rkeys(peer) {
        Rkeys::Table(all, _, offset) => all.skip(offset).skip(route.remote_offset),
        Rkeys::Listed(_) => View::at(0, Place::Host),
    };
    let (views, mut at) = ([far, route.local.mr_view(route.local_offset)], Position::default());
    views.iter().any(|view| view.address().is_none())
        && at.addressed(batch, views).any(|part| is_delivered_by_cpu(route, part.len))
}

fn is_delivered_by_cpu(route: &Route, piece_bytes: u64) -> bool {
    let is_into_gpu = route.direction == Direction::Read && route.local.start.place != Place::Host;
    is_into_gpu && piece_bytes <= CPU_DELIVERED_BYTES
}

/// Whether the pieces are too small to deserve a work request each.
fn has_small_pieces(transfer: &Transfer, below_bytes: usize) -> bool {
    let runs = transfer.shape.map_or(1, |shape| shape.runs());
    runs > FEW_PIECES && transfer.bytes / runs < below_bytes as u64
}
