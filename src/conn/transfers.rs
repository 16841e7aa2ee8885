//! Reads and writes: cutting them into stripes, sharing the rails between them, and ending them.

use std::sync::Arc;

use super::complete::{complete, fail};
use super::nearest::Nearest;
use super::paths;
use super::rails::{RailEnd, Rails};
use crate::error::Fault;
use crate::gpu::copier::MAX_LAYERS;
use crate::memory::batch::{Batch, Piece, Repeat};
use crate::memory::plan::{Cursor, late};
use crate::op::{Context, Method, Op, OpId, Progress, Queue, State, Work};
use crate::rail::{MAX_STRIPES, Stripe};
use crate::shared::defects::{Defect, reached};
use crate::shared::{Path, PeerState};
use crate::wire::bulk::Staging;

/// A transfer this long would not stay in the caches.
const STREAMING_BYTES: u64 = 4 << 20;

/// A transfer leaves its direct path or a peer's staging on the GPU, and then that on the host.
const MAX_RESTARTS: u8 = 2;

/// In a mask of rails to fence: any rail will do.
const ANY_RAIL: u64 = 1 << 63;

/// The `ibv_wc_status` values of a path that has failed: flushed, no answer, no receive ready,
/// aborted by the peer, fatal, and timed out.
const PATH_STATUSES: [u32; 6] = [5, 12, 13, 16, 19, 20];

pub(super) struct Transfers {
    /// Those that have something to issue. They take turns.
    ready: Queue,
    /// Those whose bytes have taken effect, and that have a signal or a message to follow.
    arrived: Queue,
    pub nearest: Option<Box<Nearest>>,
    peer: Arc<PeerState>,
}

enum Turn {
    Taken,
    /// No rail has room for anything.
    NoRoom,
    /// This transfer waits for something that others may not need.
    Passed,
}

impl Transfers {
    pub fn new(peer: Arc<PeerState>) -> Self {
        Self {
            ready: Queue::new(State::Ready),
            arrived: Queue::new(State::Arrived),
            nearest: None,
            peer,
        }
    }

    #[inline]
    pub fn have_work(&self) -> bool {
        !self.ready.is_empty() || !self.arrived.is_empty()
    }

    /// With a refusal it fails at once.
    pub fn start(&mut self, cx: &mut Context, id: OpId, refusal: Option<Fault>) {
        let op = &mut cx.ops[id];
        let unissued_bytes = op.transfer().bytes;
        op.progress = Progress { unissued_bytes, started_at: cx.now, ..Progress::default() };
        op.fault = refusal;
        cx.transfers += 1;
        self.advance(cx, id);
    }

    /// Puts a transfer where its state says that it belongs, which may be its end.
    fn advance(&mut self, cx: &mut Context, id: OpId) {
        let op = &mut cx.ops[id];
        if op.progress.must_restart && op.progress.stripes == 0 && op.fault.is_none() {
            restart(op);
        }
        let can_issue = op.fault.is_none() && op.progress.can_issue();
        match (op.state, can_issue) {
            (State::Busy, true) => self.ready.push(&mut cx.ops, id),
            (State::Ready, false) => self.ready.remove(&mut cx.ops, id),
            _ => {}
        }
        let op = &mut cx.ops[id];
        if can_issue || op.progress.stripes > 0 {
            return;
        }
        let transfer = op.transfer();
        let is_bare = transfer.signal.is_none() && transfer.trailer.is_none();
        if is_bare && op.progress.has_arrived() {
            // An abort that came too late changes nothing.
            op.fault = None;
        }
        (op.value, op.stamp) = (transfer.bytes, cx.now);
        if is_bare || op.fault.is_some() {
            complete(cx, &self.peer, id);
        } else {
            self.arrived.push(&mut cx.ops, id);
        }
    }

    pub fn next_arrived(&mut self, cx: &mut Context) -> Option<OpId> {
        self.arrived.first().inspect(|&id| self.arrived.remove(&mut cx.ops, id))
    }

    /// Gives the rails as many stripes as they have room for, one from each transfer in turn.
    pub fn issue(&mut self, cx: &mut Context, rails: &mut Rails) -> usize {
        let (mut work, mut first_to_pass) = (0, None);
        while work < MAX_STRIPES
            && let Some(id) = self.ready.first().filter(|&id| Some(id) != first_to_pass)
        {
            let turn = self.take_turn(cx, rails, id);
            match turn {
                Ok(Turn::NoRoom) => break,
                Ok(Turn::Passed) => first_to_pass = first_to_pass.or(Some(id)),
                Ok(Turn::Taken) | Err(_) => (work, first_to_pass) = (work + 1, None),
            }
            // A fence follows its bytes at once. Behind those of all other transfers it would end
            // them all together, and the line would stand idle until their callers had answered.
            if !matches!(turn, Ok(Turn::Taken)) || cx.ops[id].progress.unissued_bytes > 0 {
                self.ready.remove(&mut cx.ops, id);
            }
            match turn {
                Ok(_) => self.advance(cx, id),
                Err(fault) => self.abort(cx, id, fault),
            }
        }
        work
    }

    fn take_turn(&mut self, cx: &mut Context, rails: &mut Rails, id: OpId) -> Result<Turn, Fault> {
        let transfer = cx.ops[id].transfer();
        let route = transfer.route;
        if self.peer.has_revoked(route.remote.grant) {
            return Err(Fault::Revoked);
        }
        let Some(mut method) = self.method(cx, id)? else { return Ok(Turn::Passed) };
        let progress = &mut cx.ops[id].progress;
        if progress.unissued_bytes == 0 {
            let Some((place, covered)) = rails.pick_for_fence(progress.unfenced) else {
                return Ok(Turn::Passed);
            };
            progress.unfenced &= !covered;
            progress.stripes += 1;
            let fence = Stripe { export: progress.export, ..Stripe::fence(Some(route)) };
            rails.carry(cx, place, Some(id), fence);
            return Ok(Turn::Taken);
        }
        let Ok(among) = self.rails_for(cx, rails, id, method) else {
            cx.ops[id].progress.must_restart = true;
            return Ok(Turn::Taken);
        };
        let Some(place) = rails.pick(among) else {
            return Ok(if rails.alive() & !among == 0 { Turn::NoRoom } else { Turn::Passed });
        };
        let (mut batch, mut cursor) = cut(&cx.ops[id], rails, (place, among), method);
        if method == Method::Post && paths::has_short_part(&self.peer, &route, batch) {
            if !self.may_pack(cx, id) {
                return Err(Fault::PathForbidden);
            }
            reached("short part");
            (method, cx.ops[id].path) = (Method::Pack, Some(Path::Packed));
            (batch, cursor) = cut(&cx.ops[id], rails, (place, among), method);
        }
        let (mut repeat, mut staging) = (Repeat::NONE, Staging::None);
        if let [from_gpu @ true, _] | [from_gpu, true] = route.are_on_gpu() {
            cx.gpus.used_at = cx.now;
            if method == Method::Pack {
                let restarts = cx.ops[id].progress.restarts;
                staging = paths::staging(&self.peer, &cx.shared.settings, &transfer, restarts);
            } else if let Some(shape) = transfer.shape.filter(|_| from_gpu && !method.is_rdma()) {
                repeat =
                    shape.get().repeat(&mut cursor, batch, MAX_LAYERS as u64, paths::LAUNCH_BYTES);
            }
        }
        let (progress, bytes) = (&mut cx.ops[id].progress, batch.bytes() * (1 + repeat.more));
        let start = std::mem::replace(&mut progress.cursor, cursor);
        progress.unissued_bytes -= bytes;
        progress.stripes += 1;
        let (is_last, streaming) =
            (progress.unissued_bytes == 0, transfer.bytes >= STREAMING_BYTES);
        let stripe = Stripe {
            method,
            route: Some(route),
            batch,
            wqes: transfer.shape.map_or(&[], |shape| late::wqes(&shape, start, batch)),
            repeat,
            staging,
            export: 0,
            bytes,
            is_last,
            streaming,
        };
        carry(cx, rails, place, id, stripe);
        Ok(Turn::Taken)
    }

    /// How a transfer moves, once its path is known.
    #[inline]
    fn method(&self, cx: &mut Context, id: OpId) -> Result<Option<Method>, Fault> {
        let op = &mut cx.ops[id];
        if op.progress.method.is_none() {
            let transfer = op.transfer();
            match paths::choose(&self.peer, &cx.shared.settings, &transfer)? {
                Some((method, path)) => {
                    (op.progress.method, op.path) = (Some(method), Some(path));
                    op.progress.awaits_mapping = false;
                    op.progress.needs_fence = paths::needs_fence(&self.peer, method, &transfer);
                    if method == Method::Copy {
                        let region = transfer.route.remote.region;
                        op.progress.export = self.peer.gpu_imports.numbers.get(region.index());
                    }
                }
                None => self.await_mapping(cx, id),
            }
        }
        Ok(cx.ops[id].progress.method)
    }

    fn may_pack(&self, cx: &Context, id: OpId) -> bool {
        let transfer = cx.ops[id].transfer();
        paths::forbidden(&self.peer, &cx.shared.settings, &transfer) & Path::Packed.bit() == 0
    }

    fn await_mapping(&self, cx: &mut Context, id: OpId) {
        if !std::mem::replace(&mut cx.ops[id].progress.awaits_mapping, true) {
            cx.notify(paths::export(&self.peer, &cx.ops[id].transfer().route));
        }
    }

    /// An export has been refused. Those that waited for the same region must now ask for themselves.
    pub fn ask_again(&self, cx: &mut Context) {
        let mut next = self.ready.first();
        while let Some(id) = next {
            cx.ops[id].progress.awaits_mapping = false;
            next = cx.ops.next(id);
        }
    }

    /// The rails that may take a stripe now. Those that post need keys at both ends, and if only
    /// others are up the transfer has to leave its path.
    #[inline]
    fn rails_for(
        &mut self,
        cx: &mut Context,
        rails: &Rails,
        id: OpId,
        method: Method,
    ) -> Result<u64, Fault> {
        if !method.is_rdma() {
            return Ok(self.nearest_of(cx, rails, id, u64::MAX).unwrap_or(0));
        }
        let Some([near, far]) = paths::keyed_nics(&self.peer, &cx.ops[id].transfer().route) else {
            self.await_mapping(cx, id);
            return Ok(0);
        };
        cx.ops[id].progress.awaits_mapping = false;
        let Some(keyed) = self.nearest_of(cx, rails, id, rails.between(near, far)) else {
            return Ok(0);
        };
        // With no other path it gives a rail the time to come up.
        let may_wait =
            || !self.may_pack(cx, id) && cx.now < cx.ops[id].stamp + cx.timeouts.grace_ns;
        let is_fine = keyed != 0 || !rails.any_alive() || may_wait();
        if is_fine { Ok(keyed) } else { Err(Fault::PathForbidden) }
    }

    /// See [`Nearest::among`].
    #[inline]
    fn nearest_of(&mut self, cx: &mut Context, rails: &Rails, id: OpId, able: u64) -> Option<u64> {
        let Some(nearest) = &mut self.nearest else { return Some(able) };
        let transfer = cx.ops[id].transfer();
        nearest.among(cx, rails, &transfer, able)
    }

    /// A rail has let go of one of a transfer's stripes.
    pub fn end_stripe(
        &mut self,
        cx: &mut Context,
        (id, method): (OpId, Method),
        result: Result<(), Fault>,
    ) {
        let op = &mut cx.ops[id];
        op.progress.stripes -= 1;
        op.progress.has_gap |= result.is_err();
        // Every failover brings a fence, which may pass where the bytes never do.
        if method != Method::Fence {
            op.stamp = cx.now;
        }
        match result {
            Ok(()) => {}
            Err(Fault::PathForbidden) if op.progress.restarts < MAX_RESTARTS => {
                op.progress.must_restart = true
            }
            Err(fault) => return self.abort(cx, id, fault),
        }
        self.advance(cx, id);
    }

    /// Issues nothing more. The transfer ends when the rails have let go of its stripes.
    pub fn abort(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        let op = &mut cx.ops[id];
        if op.state == State::Arrived {
            self.arrived.remove(&mut cx.ops, id);
            return fail(cx, &self.peer, id, fault);
        }
        if op.fault.is_none() {
            // Half, so that it has ended within the grace period.
            (op.fault, op.progress.detach_at) = (Some(fault), cx.now + cx.timeouts.grace_ns / 2);
        }
        self.advance(cx, id);
    }

    /// Aborts the transfers that a rail's death leaves no hope for.
    #[cold]
    pub fn note_death(&mut self, cx: &mut Context, end: &RailEnd, cause: Fault, has_leaked: bool) {
        // Work that the NIC itself refused would only kill the next rail too.
        let is_refusal =
            matches!(cause, Fault::Verbs { status, .. } if !PATH_STATUSES.contains(&status));
        for (id, stripe) in (0..end.stripe_count()).filter_map(|index| end.stripe(index)) {
            if has_leaked {
                self.abort(cx, id, Fault::Leaked);
                cx.ops[id].fault = Some(Fault::Leaked);
            } else if is_refusal && stripe.method.is_rdma() {
                self.abort(cx, id, cause);
            }
        }
    }

    /// Drops the stripes of aborted transfers from a dead rail, and moves the others once they can.
    /// That is no progress against the deadline: the next rail may be as bad as this one.
    #[cold]
    pub fn fail_over(
        &mut self,
        cx: &mut Context,
        rails: &mut Rails,
        dead: usize,
        is_drained: bool,
    ) -> usize {
        let mut work = 0;
        for index in 0..rails.at(dead).stripe_count() {
            let Some((id, stripe)) = rails.at(dead).stripe(index) else { continue };
            let is_revoked = stripe.route.is_some_and(|it| self.peer.has_revoked(it.remote.grant));
            let moved = match cx.ops[id].fault.or(is_revoked.then_some(Fault::Revoked)) {
                Some(fault) => Err(fault),
                None if !is_drained && !Defect::EarlyResend.is_on() => continue,
                None => self.move_stripe(cx, rails, id, stripe),
            };
            if moved == Ok(false) {
                continue;
            }
            rails.at(dead).release(index);
            match moved {
                Ok(_) => self.advance(cx, id),
                Err(fault) => self.end_stripe(cx, (id, stripe.method), Err(fault)),
            }
            work += 1;
        }
        work
    }

    /// Says whether there was a rail for it.
    fn move_stripe(
        &mut self,
        cx: &mut Context,
        rails: &mut Rails,
        id: OpId,
        stripe: Stripe,
    ) -> Result<bool, Fault> {
        if stripe.method == Method::Fence {
            let progress = &mut cx.ops[id].progress;
            (progress.unfenced, progress.stripes) =
                (progress.unfenced | ANY_RAIL, progress.stripes - 1);
            return Ok(true);
        }
        let among = self.rails_for(cx, rails, id, stripe.method)?;
        let Some(place) = rails.pick(among) else { return Ok(false) };
        reached("failover");
        if Defect::EndlessFailover.is_on() {
            cx.ops[id].stamp = cx.now;
        }
        carry(cx, rails, place, id, Stripe { is_last: true, ..stripe });
        Ok(true)
    }
}

/// A transfer's next batch for this rail among those, and the cursor behind it.
#[inline(always)]
fn cut(
    op: &Op,
    rails: &mut Rails,
    (place, among): (usize, u64),
    method: Method,
) -> (Batch<'static>, Cursor) {
    let (transfer, Progress { mut cursor, stripes, unissued_bytes, .. }) =
        (op.transfer(), op.progress);
    let share_bytes = rails.share_bytes(place, among, unissued_bytes);
    let limits = rails.at(place).limits();
    let budget = paths::budget(method, &transfer.route, limits, share_bytes, stripes);
    let batch = match transfer.shape {
        Some(shape) => shape.get().cut(&mut cursor, budget),
        None => {
            cursor.cut_piece(Piece { source: 0, destination: 0, len: transfer.bytes }, budget).0
        }
    };
    (batch, cursor)
}

fn carry(cx: &mut Context, rails: &mut Rails, place: usize, id: OpId, stripe: Stripe) {
    let progress = &mut cx.ops[id].progress;
    progress.unfenced |= u64::from(progress.needs_fence) << place;
    rails.carry(cx, place, Some(id), stripe);
}

/// Starts a transfer again from its first byte, on the packed path.
#[cold]
fn restart(op: &mut Op) {
    let Work::Transfer(transfer) = &mut op.request.work else { return };
    reached("restart");
    (transfer.forbidden, op.path) = (transfer.forbidden | !Path::Packed.bit(), None);
    // What a NIC has written already must not land after the transfer's success.
    let (unissued_bytes, Progress { started_at, unfenced, restarts, .. }) =
        (transfer.bytes, op.progress);
    let restarts = restarts + 1;
    op.progress =
        Progress { unissued_bytes, started_at, unfenced, restarts, ..Progress::default() };
}
