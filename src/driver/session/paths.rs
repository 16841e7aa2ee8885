//! Which path a transfer takes.

use super::Session;
use crate::config::Transport;
use crate::driver::context::Context;
use crate::driver::hub::Notice;
use crate::driver::rail::Method;
use crate::driver::request::{Path, Rkeys, Route, Transfer};
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::memory::segments::{Position, View};
use crate::memory::{Place, Rights};
use crate::transport::Direction;

/// A NIC may deliver a read of at most this many bytes with the CPU, which cannot reach a GPU.
const CPU_DELIVERED_BYTES: u64 = 64;

/// So few pieces are posted one by one, however small they are.
const FEW_PIECES: u64 = 4;

/// The answer when a region must be lent, or its keys fetched, before the path can be known.
pub(super) struct Unlent;

impl Session {
    /// The best path that is not forbidden. `Ok(Err(_))` means that it is not known yet.
    pub(super) fn choose_path(
        &self,
        cx: &Context,
        transfer: &Transfer,
    ) -> Result<Result<(Method, Path), Unlent>, Fault> {
        let (route, forbidden) = (transfer.route, self.forbidden(cx, transfer));
        let is_local_on_gpu = route.local.start.place != Place::Host;
        let has_gpu = is_local_on_gpu || route.remote.on_gpu;
        let (direct, is_better) = match self.party.current_transport() {
            Transport::Verbs => {
                let path = if has_gpu { Path::GpuDirect } else { Path::Rdma };
                let is_better = !has_small_pieces(transfer, cx.hub.settings.verbs.pack_below_bytes);
                let is_wanted = forbidden & path.bit() == 0
                    && (is_better || forbidden & Path::Packed.bit() != 0)
                    && !is_delivered_by_cpu(
                        &route,
                        transfer.shape.map_or(transfer.bytes, |shape| shape.shortest_bytes),
                    );
                let nics = if is_wanted { self.keyed_nics(&route) } else { Ok([0; 2]) };
                let Ok(nics) = nics else { return Ok(Err(Unlent)) };
                ((!nics.contains(&0)).then_some((Method::Post, path)), is_better)
            }
            Transport::Shm => {
                let path = if has_gpu { Path::CudaIpc } else { Path::Mapped };
                let is_wanted =
                    is_local_on_gpu == route.remote.on_gpu && forbidden & path.bit() == 0;
                let method = if is_wanted { self.lent_method(&route) } else { Ok(None) };
                let Ok(method) = method else { return Ok(Err(Unlent)) };
                (method.map(|method| (method, path)), true)
            }
            Transport::Local => {
                let window = self.party.ledger.window(route.remote.grant).ok_or(Fault::Revoked)?;
                let is_alike = window.start.place == route.local.start.place;
                (is_alike.then_some((Method::Copy, Path::Local)), true)
            }
            Transport::Tcp => (None, false),
        };
        let direct = direct.filter(|(_, path)| forbidden & path.bit() == 0);
        let packed = (forbidden & Path::Packed.bit() == 0).then_some((Method::Pack, Path::Packed));
        let chosen = if is_better { direct.or(packed) } else { packed.or(direct) };
        chosen.map(Ok).ok_or(Fault::PathForbidden)
    }

    /// The paths that the caller or the settings rule out.
    pub(super) fn forbidden(&self, cx: &Context, transfer: &Transfer) -> u8 {
        let Transfer { route, forbidden, .. } = *transfer;
        let needs_gpudirect = self.party.current_transport() == Transport::Verbs
            && (route.local.start.place != Place::Host || route.remote.on_gpu)
            && cx.hub.settings.require_gpudirect;
        forbidden | if needs_gpudirect { Path::Packed.bit() } else { 0 }
    }

    /// A bit for each NIC that has keys to its end of a transfer: ours, and the peer's.
    pub(super) fn keyed_nics(&self, route: &Route) -> Result<[u64; 2], Unlent> {
        match route.local.lkeys.nics() {
            0 => Ok([0; 2]),
            near => Ok([near, route.remote.rkeys(&self.party).ok_or(Unlent)?.nics()]),
        }
    }

    /// Whether the edge of a segment cuts off a piece that the NIC must not be asked to read.
    pub(super) fn has_short_part(&self, route: &Route, batch: Batch<'_>) -> bool {
        if !is_delivered_by_cpu(route, 0) {
            return false;
        }
        let far = match route.remote.given_rkeys(&self.party) {
            Rkeys::Table(view, _) => view.skip(route.remote_offset),
            Rkeys::Listed(_) => View::at(0, Place::Host),
        };
        let (views, mut at) = ([far, route.local_start()], Position::default());
        views.iter().any(|view| view.address().is_none())
            && at.addressed(batch, views).any(|part| is_delivered_by_cpu(route, part.len))
    }

    /// How the owner of the destination copies from the other side's memory, if it can.
    fn lent_method(&self, route: &Route) -> Result<Option<Method>, Unlent> {
        let (is_lendable, answer, method) = match route.direction {
            Direction::Write => {
                (route.local.lendable, self.party.lent.get(route.local.id), Method::Pull)
            }
            Direction::Read => {
                (route.remote.lendable, self.party.borrowed.get(route.remote.region), Method::Copy)
            }
        };
        if !is_lendable {
            return Ok(None);
        }
        let window = answer.ok_or(Unlent)?;
        let is_reachable = method == Method::Pull || window.start.place == route.local.start.place;
        Ok((is_reachable && window.rights.contains(Rights::READ)).then_some(method))
    }

    /// Has the control thread settle whether a transfer's source can be mapped, or fetch the
    /// peer's keys.
    pub(super) fn ask_for_loan(&self, cx: &mut Context, route: &Route) {
        let peer = self.peer;
        cx.notify(match route.direction {
            Direction::Write if self.party.transport == Transport::Shm => {
                Notice::Lend { peer, region: route.local.id }
            }
            _ => Notice::Borrow { peer, region: route.remote.region, grant: route.remote.grant },
        });
    }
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
