//! A session's view of its rails: what each carries, which may carry more, and their ends.
//!
//! A rail that dies keeps its stripes until the peer confirms that its own end is drained. Only
//! then can none of them land any more, and only then do they move to other rails.

use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::Session;
use crate::config::Transport;
use crate::driver::context::Context;
use crate::driver::hub::{Mailbox, Notice};
use crate::driver::marks::mark;
use crate::driver::ops::OpId;
use crate::driver::rail::{MAX_STRIPES, Method, Order, Report, Stripe};
use crate::driver::{MAX_RAILS, bits};
use crate::error::Fault;
use crate::memory::batch::Batch;

/// The bytes in flight on a rail: enough for 80 us at 400 Gb/s, and little to wait for in an abort.
pub(super) const WINDOW_BYTES: u64 = 4 << 20;

/// Among several rails, each one's window follows its own speed, so that they finish together.
const MIN_WINDOW_BYTES: u64 = 64 << 10;
const FIRST_WINDOW_BYTES: u64 = 256 << 10;

/// A window grows while its stripes take less than this, and shrinks when they take twice as long.
const BRISK_NS: u64 = 5_000_000;

/// Transfers leave room for the fence that confirms a revocation.
const TRANSFER_STRIPES: usize = MAX_STRIPES - 1;

/// A drained rail keeps its place until its stripes have moved, which may be to its own successor.
/// The last bit of a mask is not a place.
const PLACES: usize = 2 * MAX_RAILS - 1;

/// A stripe on a rail.
pub(super) struct Carried {
    /// `None` once it is detached, and for the fence of a revocation.
    pub op: Option<OpId>,
    pub stripe: Stripe,
    /// What it counts as in the window.
    pub weight: u64,
    issued_at: u64,
    pub is_detaching: bool,
}

impl Carried {
    /// Lets go of its operation, and of its reference to that one's plan.
    pub fn release(&mut self) -> Option<(OpId, Method)> {
        self.stripe.batch = Batch::Ranges(&[]);
        self.op.take().map(|id| (id, self.stripe.method))
    }
}

pub(in crate::driver) struct RailEnd {
    id: u32,
    orders: rtrb::Producer<Order>,
    reports: rtrb::Consumer<Report>,
    /// Unless it is the carrier: its driver and its cell.
    elsewhere: Option<(Arc<Mailbox>, usize)>,
    pub(super) carried: VecDeque<Carried>,
    /// How many stripes have left `carried`, which is the number of its first.
    pub(super) retired: u64,
    weight: u64,
    pub(super) window_bytes: u64,
    pub(super) slot_bytes: usize,
    pub(super) max_piece_bytes: u64,
    /// On verbs, a bit for our NIC and one for the peer's.
    nics: [u64; 2],
    /// When it last reported a stripe.
    pub(super) moved_at: u64,
    /// How many of our revocations the peer knew of when we let it use this rail.
    pub(super) announced_after: Option<u64>,
}

impl RailEnd {
    pub fn new(
        id: u32,
        (orders, reports): (rtrb::Producer<Order>, rtrb::Consumer<Report>),
        (slot_bytes, max_piece_bytes): (usize, Option<u64>),
        nics: Option<(usize, usize)>,
        elsewhere: Option<(Arc<Mailbox>, usize)>,
    ) -> Self {
        Self {
            id,
            orders,
            reports,
            elsewhere,
            carried: VecDeque::with_capacity(MAX_STRIPES),
            retired: 0,
            weight: 0,
            window_bytes: FIRST_WINDOW_BYTES,
            slot_bytes,
            max_piece_bytes: max_piece_bytes.unwrap_or(u64::MAX),
            nics: nics.map_or([0; 2], |(near, far)| [1 << near, 1 << far]),
            moved_at: 0,
            announced_after: None,
        }
    }

    /// Shuts a rail that no session takes, which would otherwise run for ever.
    pub fn refuse(mut self: Box<Self>, cx: &mut Context) {
        assert!(self.orders.push(Order::Shut(Fault::LinkDown)).is_ok(), "it is the first order");
        self.elsewhere.iter().for_each(|(mailbox, cell)| mailbox.attend(*cell));
        cx.discard(self);
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    /// Takes the oldest stripe off the books.
    pub(super) fn pop(&mut self) -> Option<Carried> {
        let carried = self.carried.pop_front()?;
        (self.retired, self.weight) = (self.retired + 1, self.weight - carried.weight);
        Some(carried)
    }

    fn adapt_window(&mut self, carried: &Carried, now: u64) {
        let was_full = 2 * (self.weight + carried.weight) >= self.window_bytes;
        let window_bytes = match now - carried.issued_at {
            took if took < BRISK_NS && was_full => self.window_bytes + carried.weight / 2,
            took if took > 2 * BRISK_NS => self.window_bytes.saturating_sub(carried.weight / 2),
            _ => self.window_bytes,
        };
        self.window_bytes = window_bytes.clamp(MIN_WINDOW_BYTES, WINDOW_BYTES);
    }
}

/// Each mask has a bit per place in `ends`.
pub(super) struct Rails {
    /// It has not reported its death.
    pub alive: u64,
    /// It is dead, and keeps its place for its stripes.
    pub dead: u64,
    /// It has been told to shut.
    shut: u64,
    /// The peer has let us use it.
    pub opened: u64,
    /// The peer's end is quiet.
    pub drained: u64,
    /// We have yet to let the peer use it.
    pub unannounced: u64,
    /// It has new orders, and its driver has not been told.
    unrung: u64,
    ends: [Option<Box<RailEnd>>; PLACES],
    /// Rails that the peer opened before we had them.
    opened_early: ArrayVec<u32, MAX_RAILS>,
    /// The cause and the time of the last death.
    last_death: Option<(Fault, u64)>,
    /// The carrier's place, while it lives.
    carrier: Option<usize>,
}

impl Rails {
    pub fn new() -> Self {
        Self {
            alive: 0,
            dead: 0,
            shut: 0,
            opened: 0,
            drained: 0,
            unannounced: 0,
            unrung: 0,
            ends: [const { None }; PLACES],
            opened_early: ArrayVec::new(),
            last_death: None,
            carrier: None,
        }
    }

    #[inline]
    pub fn at(&mut self, place: usize) -> &mut RailEnd {
        self.ends[place].as_mut().expect("a mask names only rails that are there")
    }

    fn each(&self, mask: u64) -> impl Iterator<Item = (usize, &RailEnd)> {
        bits(mask).filter_map(|place| Some((place, self.ends[place].as_deref()?)))
    }

    fn find(&self, id: u32) -> Option<usize> {
        self.each(self.alive | self.dead).find(|(_, end)| end.id == id).map(|(place, _)| place)
    }

    /// The rails that take stripes.
    pub fn usable(&self) -> u64 {
        self.alive & self.opened & !self.shut
    }

    #[inline]
    pub fn have_dead(&self) -> bool {
        self.dead != 0
    }

    #[inline]
    pub fn have_unannounced(&self) -> bool {
        self.unannounced != 0
    }

    pub fn any_alive(&self) -> bool {
        self.alive != 0
    }

    pub fn are_all_down(&self) -> bool {
        self.alive == 0 && self.last_death.is_some()
    }

    pub fn are_idle(&self) -> bool {
        self.each(self.alive | self.dead).all(|(_, end)| end.carried.is_empty())
    }

    /// Why a link that is needed is down, if one is.
    pub fn trouble(&self) -> Option<Fault> {
        self.last_death
            .filter(|_| self.carrier.is_none() || self.have_dead())
            .map(|(cause, _)| cause)
    }

    /// Why the peer has had no link at all for the grace period, if it has not.
    pub fn outage(&self, cx: &Context) -> Option<Fault> {
        let (cause, since) = self.last_death.filter(|_| self.alive == 0)?;
        (cx.now >= since + cx.patience.grace_ns).then_some(cause)
    }

    pub fn open(&mut self, id: u32) {
        if let Some(place) = self.find(id) {
            self.opened |= 1 << place;
            return;
        }
        if self.opened_early.is_full() {
            self.opened_early.remove(0);
        }
        self.opened_early.push(id);
    }

    pub fn order(&mut self, place: usize, order: Order) {
        assert!(self.at(place).orders.push(order).is_ok(), "the queue has room for every order");
        self.unrung |= 1 << place;
    }

    /// Tells other drivers of their rails' new orders.
    #[inline]
    pub fn ring(&mut self) {
        if self.unrung != 0 {
            let unrung = std::mem::take(&mut self.unrung);
            let elsewhere = self.each(unrung).filter_map(|(_, end)| end.elsewhere.as_ref());
            elsewhere.for_each(|(mailbox, cell)| mailbox.attend(*cell));
        }
    }

    /// Shuts those of these rails that are running, and says whether there were any.
    pub fn shut(&mut self, mask: u64, cause: Fault) -> bool {
        let running = mask & self.alive & !self.shut;
        bits(running).for_each(|place| self.order(place, Order::Shut(cause)));
        self.shut |= running;
        running != 0
    }

    pub fn shut_all(&mut self, cause: Fault) {
        self.shut(u64::MAX, cause);
    }

    /// Whether windows follow each rail's speed.
    pub fn are_several(&self) -> bool {
        self.usable().count_ones() > 1
    }

    /// The living rails between one of these NICs of ours and one of these of the peer's.
    pub fn between(&self, near: u64, far: u64) -> u64 {
        let is_between = |end: &RailEnd| end.nics[0] & near != 0 && end.nics[1] & far != 0;
        self.each(self.alive)
            .fold(0, |mask, (place, end)| mask | u64::from(is_between(end)) << place)
    }

    /// Of these rails the one whose window is least full, among those with room for one more stripe.
    pub fn pick(&self, among: u64, alone_window_bytes: u64) -> Option<usize> {
        let are_several = self.are_several();
        let fullness = |end: &RailEnd| {
            let window_bytes = if are_several { end.window_bytes } else { alone_window_bytes };
            let has_room = end.weight < window_bytes && end.carried.len() < TRANSFER_STRIPES;
            has_room.then(|| (end.weight << 10) / window_bytes)
        };
        let rails = self.each(self.usable() & among);
        rails.filter_map(|(place, end)| Some((fullness(end)?, place))).min().map(|(_, place)| place)
    }

    /// Whether a rail has room for a transfer's fence, which takes none of its window.
    pub fn has_room_for_fence(&mut self, place: usize) -> bool {
        self.at(place).carried.len() < TRANSFER_STRIPES
    }

    pub fn carry(&mut self, place: usize, op: Option<OpId>, stripe: Stripe, weight: u64, now: u64) {
        let end = self.at(place);
        if end.carried.is_empty() {
            end.moved_at = now;
        }
        end.carried.push_back(Carried { op, stripe, weight, issued_at: now, is_detaching: false });
        end.weight += weight;
        self.order(place, Order::Move(stripe));
    }

    /// Frees the place of a dead rail.
    pub fn remove(&mut self, cx: &mut Context, place: usize) {
        for mask in [&mut self.dead, &mut self.shut, &mut self.opened, &mut self.drained] {
            *mask &= !(1 << place);
        }
        self.ends[place].take().into_iter().for_each(|end| cx.discard(end));
    }
}

impl Session {
    pub fn add_rail(&mut self, cx: &mut Context, end: Box<RailEnd>, is_carrier: bool) {
        let rails = &mut self.rails;
        let Some(place) = rails.ends.iter().position(Option::is_none) else {
            // More rails than the limit: there is no way to account for this one's bytes.
            end.refuse(cx);
            cx.notify(Notice::PeerFailed { peer: self.peer, cause: Fault::LinkDown });
            return self.lose(cx, Fault::LinkDown);
        };
        let is_verbs = self.party.transport == Transport::Verbs;
        let is_open = !is_verbs || rails.opened_early.contains(&end.id);
        rails.ends[place] = Some(end);
        rails.alive |= 1 << place;
        rails.opened |= u64::from(is_open) << place;
        rails.unannounced |= u64::from(is_verbs) << place;
        self.party.counters.rails_up.set(rails.alive.count_ones().into());
        if is_carrier {
            rails.carrier = Some(place);
            self.stream.change_carrier();
        }
        match self.refusal {
            Some(cause) if self.end.is_some() => rails.shut_all(cause),
            _ => self.refusal = None,
        }
    }

    pub fn shut_rail(&mut self, id: u32, cause: Fault) {
        if let Some(place) = self.rails.find(id) {
            self.rails.shut(1 << place, cause);
        }
    }

    pub fn rail_drained(&mut self, id: u32) {
        if let Some(place) = self.rails.find(id) {
            self.rails.drained |= 1 << place;
            self.rails.shut(1 << place, Fault::LinkDown);
        }
    }

    #[inline]
    pub(super) fn take_reports(&mut self, cx: &mut Context) -> usize {
        let mut work = 0;
        for place in bits(self.rails.alive) {
            while let Ok(report) = self.rails.at(place).reports.pop() {
                self.take_report(cx, place, report);
                work += 1;
            }
        }
        work
    }

    #[inline(never)]
    fn take_report(&mut self, cx: &mut Context, place: usize, report: Report) {
        let end = self.rails.at(place);
        match report {
            Report::Moved(result) => {
                let carried = end.pop().expect("a rail reports only what it was given");
                end.adapt_window(&carried, cx.now);
                (end.moved_at, self.moved_at) = (cx.now, cx.now);
                match carried.op {
                    Some(id) => self.end_stripe(cx, id, carried.stripe.method, result),
                    None if carried.stripe.route.is_none() => self.revocations.note_fenced(place),
                    None => {}
                }
            }
            Report::Detached(number) => {
                mark("detach");
                let carried = &mut end.carried[(number - end.retired) as usize];
                if let Some((id, method)) = carried.release() {
                    self.end_stripe(cx, id, method, Err(Fault::Cancelled));
                }
            }
            Report::Quiesced => self.revocations.note_quiesced(place),
            Report::Dead { cause, has_leaked } => self.note_death(cx, place, cause, has_leaked),
        }
    }

    #[cold]
    fn note_death(&mut self, cx: &mut Context, place: usize, cause: Fault, has_leaked: bool) {
        let rails = &mut self.rails;
        rails.alive &= !(1 << place);
        rails.unannounced &= !(1 << place);
        rails.dead |= 1 << place;
        rails.carrier.take_if(|carrier| *carrier == place);
        // Rails that die together have one cause, and it is the first.
        let recent = rails.last_death.filter(|&(_, at)| cx.now < at + cx.patience.grace_ns);
        let is_echo = cause == Fault::LinkDown || rails.alive == 0;
        rails.last_death =
            Some((recent.filter(|_| is_echo).map_or(cause, |(first, _)| first), cx.now));
        self.party.counters.rails_up.set(rails.alive.count_ones().into());
        if has_leaked {
            self.party.ledger.leak();
        }
        self.revocations.note_quiesced(place);
        let (peer, rail) = (self.peer, rails.at(place).id);
        match (self.end, self.party.transport) {
            (Some(_), _) => {}
            (None, Transport::Verbs) => cx.notify(Notice::RailDown { peer, rail, cause }),
            (None, _) => cx.notify(Notice::PeerFailed { peer, cause }),
        }
        // Work that the NIC itself refused would only kill the next rail too.
        let is_path_failure =
            !matches!(cause, Fault::Verbs { status, .. } if !PATH_STATUSES.contains(&status));
        for index in 0..self.rails.at(place).carried.len() {
            let carried = &self.rails.at(place).carried[index];
            let (Some(id), is_posted) = (carried.op, carried.stripe.method == Method::Post) else {
                continue;
            };
            if has_leaked {
                self.abort_transfer(cx, id, Fault::Leaked);
                cx.ops[id].fault = Some(Fault::Leaked);
            } else if is_posted && !is_path_failure {
                self.abort_transfer(cx, id, cause);
            }
        }
    }
}

/// The `ibv_wc_status` values of a path that has failed: flushed, no answer, no receive ready,
/// aborted by the peer, fatal, and timed out.
const PATH_STATUSES: [u32; 6] = [5, 12, 13, 16, 19, 20];
