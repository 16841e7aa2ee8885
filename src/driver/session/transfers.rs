//! Reads and writes: cutting them into stripes, sharing the rails between them, and ending them.

use super::Session;
use super::paths::Unlent;
use super::rails::WINDOW_BYTES;
use crate::config::Transport;
use crate::driver::bits;
use crate::driver::context::Context;
use crate::driver::hub::Notice;
use crate::driver::marks::{Defect, mark};
use crate::driver::ops::{Op, OpId, State};
use crate::driver::rail::{MAX_STRIPES, Method, Order, Stripe};
use crate::driver::request::{Path, Route, Transfer, Work};
use crate::error::Fault;
use crate::gpu::copier::STAGE_BYTES;
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece};
use crate::memory::id::Id;
use crate::memory::plan::{Budget, Cursor};
use crate::transport::Direction;
use crate::wire::parcel::{MAX_GET_INDEX_BYTES, OVERHEAD_BYTES, PASS_BYTES};

/// A transfer this long would not stay in the caches.
const STREAMING_BYTES: u64 = 4 << 20;

/// What one kernel copies at most between GPUs, so that an abort waits only a moment for it.
const LAUNCH_BYTES: u64 = 128 << 20;

/// Between GPUs, so many stripes come before the first with a full index, each half of the next.
const SHORT_STRIPES: u32 = 2;

/// The longest index of a stripe that the NIC moves.
const POST_INDEX_BYTES: usize = 16 << 10;

/// In a mask of rails to fence: any rail will do.
const ANY_RAIL: u64 = 1 << 63;

/// How far a transfer has come.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::driver) struct Progress {
    /// `None` until its path is known.
    method: Option<Method>,
    /// It has asked for a mapping or for keys, and waits for them.
    awaits_loan: bool,
    /// The target or the rails cannot take this path, so it starts again without it.
    must_restart: bool,
    /// Whether its success needs a fence behind its stripes.
    needs_fence: bool,
    /// Whether a stripe has failed, or been dropped.
    has_gap: bool,
    cursor: Cursor,
    unissued_bytes: u64,
    /// Stripes that have not been released.
    stripes: u32,
    /// The rails that have carried its bytes since their last fence.
    unfenced: u64,
    started_at: u64,
    /// After an abort, when to stop waiting for the peer.
    detach_at: u64,
}

impl Progress {
    /// Whether nothing but other transfers holds it up.
    pub fn waits_its_turn(&self) -> bool {
        self.stripes == 0 && self.unissued_bytes > 0 && !self.awaits_loan
    }

    /// A read that we copied ourselves is checked with its owner only once every copy has finished.
    fn can_issue(&self) -> bool {
        let can_fence =
            self.unfenced != 0 && (self.method != Some(Method::Copy) || self.stripes == 0);
        !self.must_restart && (self.unissued_bytes > 0 || can_fence)
    }
}

enum Turn {
    Taken,
    /// No rail has room for anything.
    NoRoom,
    /// This transfer waits for something that others may not need.
    Passed,
}

fn transfer_of(op: &Op) -> Transfer {
    let Work::Transfer(transfer) = op.request.work else { unreachable!("it is a transfer") };
    transfer
}

pub(super) fn fence(route: Option<Route>) -> Stripe {
    let batch = Batch::Ranges(&[]);
    Stripe { method: Method::Fence, route, batch, bytes: 0, is_last: true, streaming: false }
}

impl Session {
    pub(super) fn start_transfer(&mut self, cx: &mut Context, id: OpId) {
        let op = &mut cx.ops[id];
        let unissued_bytes = transfer_of(op).bytes;
        op.progress = Progress { unissued_bytes, started_at: cx.now, ..Progress::default() };
        op.fault = self.refusal;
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
        let (transfer, progress) = (transfer_of(op), op.progress);
        let has_arrived =
            !progress.has_gap && progress.unissued_bytes == 0 && progress.unfenced == 0;
        let is_bare = transfer.signal.is_none() && transfer.trailer.is_none();
        if has_arrived && is_bare && progress.method.is_some() {
            // An abort that came too late changes nothing.
            op.fault = None;
        }
        (op.value, op.stamp) = (transfer.bytes, cx.now);
        match (op.fault, transfer.signal) {
            (Some(_), _) => self.complete(cx, id),
            (None, Some(_)) => self.notes.queue.push(&mut cx.ops, id),
            (None, None) => self.send_trailer_or_complete(cx, id),
        }
    }

    /// Gives the rails as many stripes as they have room for, one from each transfer in turn.
    pub(super) fn issue(&mut self, cx: &mut Context) -> usize {
        let mut work = if self.rails.have_dead() { self.empty_dead_rails(cx) } else { 0 };
        let mut first_to_pass = None;
        while work < MAX_STRIPES
            && let Some(id) = self.ready.first().filter(|&id| Some(id) != first_to_pass)
        {
            match self.take_turn(cx, id) {
                Ok(Turn::NoRoom) => break,
                Ok(Turn::Passed) => first_to_pass = first_to_pass.or(Some(id)),
                Ok(Turn::Taken) => (work, first_to_pass) = (work + 1, None),
                Err(fault) => {
                    self.abort_transfer(cx, id, fault);
                    (work, first_to_pass) = (work + 1, None);
                    continue;
                }
            }
            self.ready.remove(&mut cx.ops, id);
            self.advance(cx, id);
        }
        work
    }

    fn take_turn(&mut self, cx: &mut Context, id: OpId) -> Result<Turn, Fault> {
        let transfer = transfer_of(&cx.ops[id]);
        let route = transfer.route;
        if self.party.has_revoked(route.remote.grant) {
            return Err(Fault::Revoked);
        }
        let mut method = match cx.ops[id].progress.method {
            Some(method) => method,
            None => match self.choose_path(cx, &transfer)? {
                Ok((method, path)) => {
                    let op = &mut cx.ops[id];
                    (op.progress.method, op.path) = (Some(method), Some(path));
                    op.progress.awaits_loan = false;
                    op.progress.needs_fence = self.needs_fence(method, &transfer);
                    method
                }
                Err(Unlent) => {
                    self.await_loan(cx, id);
                    return Ok(Turn::Passed);
                }
            },
        };
        if cx.ops[id].progress.unissued_bytes == 0 {
            return Ok(self.issue_fence(cx, id, route));
        }
        let Ok(among) = self.rails_for(cx, id, method) else {
            cx.ops[id].progress.must_restart = true;
            return Ok(Turn::Taken);
        };
        let Some(place) = self.rails.pick(among, self.window_bytes()) else {
            return Ok(if self.rails.alive & !among == 0 { Turn::NoRoom } else { Turn::Passed });
        };
        let progress = &cx.ops[id].progress;
        let (mut batch, mut cursor) = self.cut(&transfer, progress, place, method);
        if method == Method::Post && self.has_short_part(&route, batch) {
            if self.forbidden(cx, &transfer) & Path::Packed.bit() != 0 {
                return Err(Fault::PathForbidden);
            }
            mark("short part");
            method = Method::Pack;
            (batch, cursor) = self.cut(&transfer, progress, place, method);
            cx.ops[id].path = Some(Path::Packed);
        }
        let progress = &mut cx.ops[id].progress;
        progress.cursor = cursor;
        let bytes = batch.bytes();
        progress.unissued_bytes -= bytes;
        progress.stripes += 1;
        let (is_last, streaming) =
            (progress.unissued_bytes == 0, transfer.bytes >= STREAMING_BYTES);
        self.carry(
            cx,
            place,
            id,
            Stripe { method, route: Some(route), batch, bytes, is_last, streaming },
        );
        Ok(Turn::Taken)
    }

    fn await_loan(&mut self, cx: &mut Context, id: OpId) {
        if !std::mem::replace(&mut cx.ops[id].progress.awaits_loan, true) {
            self.ask_for_loan(cx, &transfer_of(&cx.ops[id]).route);
        }
    }

    /// The rails that may take a stripe now. Those that post need keys at both ends, and if only
    /// others are up the transfer has to leave its path.
    #[inline]
    fn rails_for(&mut self, cx: &mut Context, id: OpId, method: Method) -> Result<u64, Fault> {
        if method != Method::Post {
            return Ok(u64::MAX);
        }
        let transfer = transfer_of(&cx.ops[id]);
        let Ok([near, far]) = self.keyed_nics(&transfer.route) else {
            self.await_loan(cx, id);
            return Ok(0);
        };
        cx.ops[id].progress.awaits_loan = false;
        let keyed = self.rails.between(near, far);
        if keyed != 0 || !self.rails.any_alive() {
            return Ok(keyed);
        }
        // With no other path it gives a rail the time to come up.
        let has_no_other = self.forbidden(cx, &transfer) & Path::Packed.bit() != 0;
        let is_patient = has_no_other && cx.now < cx.ops[id].stamp + cx.patience.grace_ns;
        if is_patient { Ok(0) } else { Err(Fault::PathForbidden) }
    }

    /// A transfer's next batch for this rail, and the cursor behind it.
    #[inline]
    fn cut(
        &mut self,
        transfer: &Transfer,
        progress: &Progress,
        place: usize,
        method: Method,
    ) -> (Batch<'static>, Cursor) {
        let budget = self.budget(place, method, &transfer.route, progress.stripes);
        let mut cursor = progress.cursor;
        let batch = match transfer.shape {
            Some(shape) => shape.get().cut(&mut cursor, budget),
            None => {
                let whole = Piece { source: 0, destination: 0, len: transfer.bytes };
                cursor.cut_piece(whole, budget).0
            }
        };
        (batch, cursor)
    }

    fn carry(&mut self, cx: &mut Context, place: usize, id: OpId, stripe: Stripe) {
        let progress = &mut cx.ops[id].progress;
        if progress.needs_fence {
            progress.unfenced |= 1 << place;
        }
        // A GPU copies far faster than the window assumes.
        let is_copy = matches!(stripe.method, Method::Pull | Method::Copy);
        let weight = if is_copy { stripe.bytes.min(PASS_BYTES) } else { stripe.bytes };
        self.rails.carry(place, Some(id), stripe, weight, cx.now);
    }

    fn needs_fence(&self, method: Method, transfer: &Transfer) -> bool {
        let is_announced = transfer.signal.is_some() || transfer.trailer.is_some();
        match method {
            _ if Defect::NoFence.is_on() => false,
            // Our completion does not prove that the target can see the bytes.
            Method::Post if Defect::HastySuccess.is_on() && !is_announced => false,
            Method::Post => transfer.route.direction == Direction::Write,
            // Only the owner knows that the grant was live for as long as we copied.
            Method::Copy => self.party.transport == Transport::Shm,
            _ => false,
        }
    }

    fn issue_fence(&mut self, cx: &mut Context, id: OpId, route: Route) -> Turn {
        let progress = &mut cx.ops[id].progress;
        let usable = self.rails.usable();
        // What a drained rail delivered has landed, and a fence on any other makes it visible.
        let landed = !(self.rails.alive | self.rails.dead) | (self.rails.dead & self.rails.drained);
        let (candidates, covered) = match progress.unfenced & usable {
            0 if progress.unfenced & !landed == 0 => (usable, progress.unfenced),
            own => (own, 0),
        };
        let Some(place) = bits(candidates).find(|&place| self.rails.has_room_for_fence(place))
        else {
            return Turn::Passed;
        };
        progress.unfenced &= !(covered | 1 << place);
        progress.stripes += 1;
        self.rails.carry(place, Some(id), fence(Some(route)), 0, cx.now);
        Turn::Taken
    }

    /// The window of a rail that is alone.
    fn window_bytes(&self) -> u64 {
        match self.party.transport {
            Transport::Verbs => WINDOW_BYTES,
            Transport::Tcp => 2 * WINDOW_BYTES,
            Transport::Shm | Transport::Local => WINDOW_BYTES / 2,
        }
    }

    /// For the next stripe of a transfer that has `ahead` others under way.
    fn budget(&mut self, place: usize, method: Method, route: &Route, ahead: u32) -> Budget {
        let are_several = self.rails.are_several();
        let end = self.rails.at(place);
        let slot = end.slot_bytes.min(STAGE_BYTES) - OVERHEAD_BYTES;
        let share = if are_several { end.window_bytes } else { WINDOW_BYTES } / 4;
        let (bytes, index_bytes) = match (method, route.direction) {
            (Method::Post, _) => (share.min(end.max_piece_bytes), POST_INDEX_BYTES),
            (Method::Pack, Direction::Write) => (share.min(slot as u64), slot),
            (Method::Pack, Direction::Read) => {
                (share.min(slot as u64), slot.min(MAX_GET_INDEX_BYTES))
            }
            _ if route.local.start.place == Place::Host => (PASS_BYTES, slot),
            // The GPU waits while the first index crosses, and works while the others do.
            _ => (LAUNCH_BYTES, (slot >> SHORT_STRIPES.saturating_sub(ahead))),
        };
        Budget {
            bytes,
            index_bytes,
            shared: (method, route.direction) == (Method::Pack, Direction::Write),
        }
    }

    /// A rail has let go of one of a transfer's stripes.
    pub(super) fn end_stripe(
        &mut self,
        cx: &mut Context,
        id: OpId,
        method: Method,
        result: Result<(), Fault>,
    ) {
        let op = &mut cx.ops[id];
        op.progress.stripes -= 1;
        // Every failover brings a fence, which may pass where the bytes never do.
        if method != Method::Fence {
            op.stamp = cx.now;
        }
        if let Err(fault) = result {
            op.progress.has_gap = true;
            match (fault, method) {
                (Fault::PathForbidden, Method::Pull | Method::Post) => {
                    op.progress.must_restart = true
                }
                _ => return self.abort_transfer(cx, id, fault),
            }
        }
        self.advance(cx, id);
    }

    /// Issues nothing more. The transfer ends when the rails have let go of its stripes.
    pub(super) fn abort_transfer(&mut self, cx: &mut Context, id: OpId, fault: Fault) {
        let op = &mut cx.ops[id];
        if op.fault.is_none() {
            // Half, so that it has ended within the grace period.
            (op.fault, op.progress.detach_at) = (Some(fault), cx.now + cx.patience.grace_ns / 2);
        }
        self.advance(cx, id);
    }

    /// The peer is going, so what has yet to be issued cannot succeed. A read that we copy ourselves
    /// would otherwise fill every one of the link's last passes.
    #[cold]
    pub fn abort_unissued(&mut self, cx: &mut Context, cause: Fault) {
        self.abort_where(cx, cause, |op| {
            matches!(op.request.work, Work::Transfer(_)) && op.progress.unissued_bytes > 0
        });
    }

    /// After an abort: the peer has had its time already.
    pub(super) fn hurry_transfer(&mut self, cx: &mut Context, id: OpId) {
        cx.ops[id].progress.detach_at = cx.now;
    }

    /// Fails the transfers that wait to borrow the region behind a grant that is dead.
    pub fn refuse_borrow(&mut self, cx: &mut Context, grant: Id) {
        self.abort_where(cx, Fault::Revoked, |op| match op.request.work {
            Work::Transfer(transfer) => {
                (op.progress.method.is_none() || op.progress.awaits_loan)
                    && transfer.route.remote.grant == grant
            }
            _ => false,
        });
        // Others may have waited for the same region, and must now ask for it themselves.
        let mut next = self.ready.first();
        while let Some(id) = next {
            cx.ops[id].progress.awaits_loan = false;
            next = cx.ops.next(id);
        }
    }

    /// Stops waiting for the peer on behalf of transfers that were aborted a while ago.
    pub(super) fn detach_overdue(&mut self, cx: &mut Context) -> usize {
        let mut work = 0;
        for place in bits(self.rails.alive) {
            for index in 0..self.rails.at(place).carried.len() {
                let end = self.rails.at(place);
                let carried = &mut end.carried[index];
                let Some(op) = carried.op.map(|id| &cx.ops[id]) else { continue };
                if op.fault.is_none() || cx.now < op.progress.detach_at || carried.is_detaching {
                    continue;
                }
                if carried.stripe.method != Method::Post {
                    carried.is_detaching = true;
                    let number = end.retired + index as u64;
                    self.rails.order(place, Order::Detach(number));
                    work += 1;
                } else if cx.now >= end.moved_at + cx.patience.grace_ns {
                    // Posted work cannot be recalled. Only stopping the link makes it quiet.
                    work += usize::from(self.rails.shut(1 << place, Fault::LinkDown));
                }
            }
        }
        work
    }

    /// Drops the stripes of aborted transfers from dead rails, and moves the others once they can.
    #[cold]
    fn empty_dead_rails(&mut self, cx: &mut Context) -> usize {
        let mut work = 0;
        for dead in bits(self.rails.dead) {
            let is_drained = self.rails.drained & 1 << dead != 0 || self.end.is_some();
            for index in 0..self.rails.at(dead).carried.len() {
                let carried = &self.rails.at(dead).carried[index];
                let (Some(id), stripe) = (carried.op, carried.stripe) else { continue };
                let is_revoked =
                    stripe.route.is_some_and(|route| self.party.has_revoked(route.remote.grant));
                match cx.ops[id].fault {
                    Some(fault) => self.end_stripe(cx, id, stripe.method, Err(fault)),
                    None if is_revoked => {
                        self.end_stripe(cx, id, stripe.method, Err(Fault::Revoked))
                    }
                    None if !is_drained && !Defect::EarlyResend.is_on() => continue,
                    None if stripe.method == Method::Fence => {
                        let progress = &mut cx.ops[id].progress;
                        progress.unfenced |= ANY_RAIL;
                        progress.stripes -= 1;
                        self.advance(cx, id);
                    }
                    None => match self.rails_for(cx, id, stripe.method) {
                        Err(fault) => self.end_stripe(cx, id, stripe.method, Err(fault)),
                        Ok(among) => {
                            let Some(place) = self.rails.pick(among, WINDOW_BYTES) else {
                                continue;
                            };
                            mark("failover");
                            // It is no progress: the next rail may be as bad as this one.
                            if Defect::EndlessFailover.is_on() {
                                cx.ops[id].stamp = cx.now;
                            }
                            self.carry(cx, place, id, Stripe { is_last: true, ..stripe });
                            self.advance(cx, id);
                        }
                    },
                }
                self.rails.at(dead).carried[index].release();
                work += 1;
            }
            if is_drained && self.rails.at(dead).carried.iter().all(|carried| carried.op.is_none())
            {
                self.revocations.note_fenced(dead);
                self.rails.remove(cx, dead);
                work += 1;
            }
        }
        work
    }

    pub(super) fn account_for_transfer(&mut self, cx: &mut Context, id: OpId) {
        cx.transfers -= 1;
        let (op, counters) = (&cx.ops[id], &self.party.counters);
        let Transfer { route, bytes, .. } = transfer_of(op);
        match (op.fault, route.direction) {
            (None, direction) => {
                if direction == Direction::Write { &counters.writes } else { &counters.reads }
                    .add(1);
                op.path
                    .into_iter()
                    .for_each(|path| counters.bytes_by_path[path as usize].add(bytes));
                counters.record_latency(cx.now - op.progress.started_at);
            }
            // A target that has revoked the grant or gone needs no telling.
            (Some(fault), Direction::Write) if fault != Fault::Revoked && self.end.is_none() => {
                cx.notify(Notice::WriteFailed {
                    peer: self.peer,
                    grant: route.remote.grant,
                    fault,
                });
            }
            _ => {}
        }
    }
}

/// Starts a transfer again from its first byte, on the packed path.
#[cold]
fn restart(op: &mut Op) {
    let Work::Transfer(transfer) = &mut op.request.work else { return };
    mark("restart");
    (transfer.forbidden, op.path) = (transfer.forbidden | !Path::Packed.bit(), None);
    // What a NIC has written already must not land after the transfer's success.
    let (unissued_bytes, Progress { started_at, unfenced, .. }) = (transfer.bytes, op.progress);
    op.progress = Progress { unissued_bytes, started_at, unfenced, ..Progress::default() };
}
