//! A connection's view of its rails: what each carries, which may carry more, and their ends.
//!
//! A rail that dies keeps its stripes until the peer confirms that its own end is drained. Only
//! then can none of them land any more, and only then do they move to other rails.
//!
//! A rail is named by its *place* here, and a set of them by a mask with a bit for each place.

use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::window::Window;
use crate::error::Fault;
use crate::memory::batch::Batch;
use crate::op::{Context, Method, OpId};
use crate::rail::{MAX_STRIPES, Order, RailHandle, Report, Stripe};
use crate::shared::defects::{Defect, reached};
use crate::shared::{MAX_RAILS, PeerState, bits};
use crate::wire::Broken;
use crate::wire::bulk::{PASS_BYTES, Staging};

/// Staged bytes wait for the gap between two of the model's kernels, so this many are in flight on
/// a network, and twice as many on one host.
const STAGED_WINDOW_BYTES: u64 = 32 << 20;

/// Transfers leave room for the fence that confirms a revocation.
const TRANSFER_STRIPES: usize = MAX_STRIPES - 1;

/// A drained rail keeps its place until its stripes have moved, which may be to its own successor.
/// The last bit of a mask is not a place.
const PLACES: usize = 2 * MAX_RAILS - 1;

/// What a rail has reported, for the part of the connection that it concerns.
pub(super) enum Event {
    /// It has let go of a stripe of this transfer.
    Ended((OpId, Method), Result<(), Fault>),
    /// The peer has answered the fence of a revocation.
    Fenced(usize),
    Quiesced(usize),
    Dead {
        place: usize,
        cause: Fault,
        has_leaked: bool,
    },
    /// A stripe that had been detached has made room.
    Nothing,
}

/// A stripe on a rail.
struct Carried {
    /// `None` once it is released, and for the fence of a revocation.
    op: Option<OpId>,
    stripe: Stripe,
    /// What it counts as in the window.
    weight: u64,
    issued_at: u64,
    is_detaching: bool,
}

pub(crate) struct RailEnd {
    handle: RailHandle,
    carried: VecDeque<Carried>,
    /// How many stripes have left `carried`, which is the number of its first.
    retired: u64,
    weight: u64,
    window: Window,
    /// When it last reported a stripe.
    moved_at: u64,
    /// If the peer's NIC reaches our memory through it: how many of our revocations the peer knew
    /// of when we let it.
    exposed_after: Option<u64>,
}

impl RailEnd {
    pub fn new(handle: RailHandle) -> Box<Self> {
        Box::new(Self {
            handle,
            carried: VecDeque::with_capacity(MAX_STRIPES),
            retired: 0,
            weight: 0,
            window: Window::FIRST,
            moved_at: 0,
            exposed_after: None,
        })
    }

    /// Shuts a rail that no connection takes, which would otherwise run for ever.
    pub fn refuse(mut self: Box<Self>, cx: &mut Context) {
        self.handle.order(Order::Shut(Fault::LinkDown));
        self.handle.wake();
        cx.discard(self);
    }

    pub(super) fn id(&self) -> u32 {
        self.handle.id
    }

    /// The longest slot and the longest piece of its link.
    pub(super) fn limits(&self) -> (usize, u64) {
        (self.handle.slot_bytes, self.handle.max_piece_bytes.unwrap_or(u64::MAX))
    }

    pub(super) fn stripe_count(&self) -> usize {
        self.carried.len()
    }

    /// A stripe and its transfer, unless it has been released.
    pub(super) fn stripe(&self, index: usize) -> Option<(OpId, Stripe)> {
        self.carried[index].op.map(|id| (id, self.carried[index].stripe))
    }

    /// Lets go of a stripe's transfer, and of its reference to that one's plan.
    pub(super) fn release(&mut self, index: usize) -> Option<(OpId, Method)> {
        let carried = &mut self.carried[index];
        carried.stripe.batch = Batch::Ranges(&[]);
        carried.op.take().map(|id| (id, carried.stripe.method))
    }

    /// Takes the oldest stripe off the books, and lets the window follow its speed.
    fn retire(&mut self, now: u64, longest_window_bytes: u64) -> Carried {
        let carried = self.carried.pop_front().expect("a rail reports only what it was given");
        let took_ns = now - carried.issued_at;
        self.window.follow([carried.weight, self.weight], took_ns, longest_window_bytes);
        (self.retired, self.weight) = (self.retired + 1, self.weight - carried.weight);
        self.moved_at = now;
        carried
    }
}

pub(super) struct Rails {
    /// It has not reported its death.
    alive: u64,
    /// It is dead, and keeps its place for its stripes.
    dead: u64,
    /// It has been told to shut.
    shut: u64,
    /// The peer has let us use it.
    opened: u64,
    /// The peer's end is quiet.
    drained: u64,
    /// We have yet to let the peer use it.
    unannounced: u64,
    /// It has new orders, and its worker has not been woken.
    unwoken: u64,
    ends: [Option<Box<RailEnd>>; PLACES],
    /// Rails that the peer opened before we had them.
    opened_early: ArrayVec<u32, MAX_RAILS>,
    /// The cause and the time of the last death.
    last_death: Option<(Fault, u64)>,
    /// The primary's place, while it lives.
    primary: Option<usize>,
    moved_at: u64,
    peer: Arc<PeerState>,
}

impl Rails {
    pub fn new(peer: Arc<PeerState>) -> Self {
        Self {
            alive: 0,
            dead: 0,
            shut: 0,
            opened: 0,
            drained: 0,
            unannounced: 0,
            unwoken: 0,
            ends: [const { None }; PLACES],
            opened_early: ArrayVec::new(),
            last_death: None,
            primary: None,
            moved_at: 0,
            peer,
        }
    }

    #[inline]
    pub fn at(&mut self, place: usize) -> &mut RailEnd {
        self.ends[place].as_mut().expect("a mask names only rails that are there")
    }

    fn each(&self, mask: u64) -> impl Iterator<Item = (usize, &RailEnd)> {
        bits(mask).filter_map(|place| Some((place, self.ends[place].as_deref()?)))
    }

    /// The mask of the rail with this id, which is 0 if there is none.
    fn find(&self, id: u32) -> u64 {
        let mut all = self.each(self.alive | self.dead);
        all.find(|(_, end)| end.id() == id).map_or(0, |(place, _)| 1 << place)
    }

    /// The rails that take stripes.
    fn usable(&self) -> u64 {
        self.alive & self.opened & !self.shut
    }

    pub fn alive(&self) -> u64 {
        self.alive
    }

    pub fn dead(&self) -> impl Iterator<Item = usize> + use<> {
        bits(self.dead)
    }

    #[inline]
    pub fn have_dead(&self) -> bool {
        self.dead != 0
    }

    pub fn is_drained(&self, place: usize) -> bool {
        self.drained & 1 << place != 0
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

    /// When a stripe last ended.
    pub fn moved_at(&self) -> u64 {
        self.moved_at
    }

    /// Why a link that is needed is down, if one is.
    pub fn trouble(&self) -> Option<Fault> {
        let (cause, _) = self.last_death?;
        (self.primary.is_none() || self.have_dead()).then_some(cause)
    }

    /// Why the peer has had no link at all for the grace period, if it has not.
    pub fn outage(&self, cx: &Context) -> Option<Fault> {
        let (cause, since) = self.last_death.filter(|_| self.alive == 0)?;
        (cx.now >= since + cx.timeouts.grace_ns).then_some(cause)
    }

    /// Says whether it had a place for the rail. If not, it has shut it.
    pub fn add(&mut self, cx: &mut Context, end: Box<RailEnd>, is_primary: bool) -> bool {
        let Some(place) = self.ends.iter().position(Option::is_none) else {
            end.refuse(cx);
            return false;
        };
        // Each end says when the other's NIC may start, since that has a bearing on revocations.
        let needs_consent = self.peer.caps.has_rdma();
        self.opened |= u64::from(!needs_consent || self.opened_early.contains(&end.id())) << place;
        self.unannounced |= u64::from(needs_consent) << place;
        (self.ends[place], self.alive) = (Some(end), self.alive | 1 << place);
        self.primary = is_primary.then_some(place).or(self.primary);
        self.peer.counters.rails_up.set(self.alive.count_ones().into());
        true
    }

    /// The peer lets us use a rail.
    pub fn open(&mut self, id: u32) -> Result<(), Broken> {
        let rail = self.find(id);
        self.opened |= rail;
        if rail == 0 {
            if self.opened_early.is_full() {
                self.opened_early.remove(0);
            }
            self.opened_early.push(id);
        }
        Ok(())
    }

    /// Lets the peer use the new rails that `tell` could name to it, behind so many revocations.
    pub fn announce(&mut self, revocations: u64, mut tell: impl FnMut(u32) -> bool) {
        for place in bits(self.unannounced) {
            let end = self.at(place);
            if tell(end.id()) {
                end.exposed_after = end.handle.max_piece_bytes.map(|_| revocations);
                self.unannounced &= !(1 << place);
            }
        }
    }

    /// The rails through which the peer's NIC reaches our memory, each with how many of our
    /// revocations came before it.
    pub fn exposed(&self) -> impl Iterator<Item = (usize, u64)> {
        self.each(self.alive).filter_map(|(place, end)| Some((place, end.exposed_after?)))
    }

    fn order(&mut self, place: usize, order: Order) {
        self.at(place).handle.order(order);
        self.unwoken |= 1 << place;
    }

    /// Tells other workers of their rails' new orders.
    #[inline]
    pub fn wake_workers(&mut self) {
        if self.unwoken != 0 {
            let unwoken = std::mem::take(&mut self.unwoken);
            self.each(unwoken).for_each(|(_, end)| end.handle.wake());
        }
    }

    /// Returns the rails that will report it.
    pub fn quiesce_all(&mut self) -> u64 {
        bits(self.alive).for_each(|place| self.order(place, Order::Quiesce));
        self.alive
    }

    /// Returns the rails that may have work at the peer. One that takes no fence will be drained.
    pub fn fence_all(&mut self, cx: &Context) -> u64 {
        let used = (self.alive | self.dead) & self.opened & !self.drained;
        bits(used & self.usable()).for_each(|at| self.carry(cx, at, None, Stripe::fence(None)));
        used
    }

    /// Shuts those of these rails that are running, and says whether there were any.
    pub fn shut(&mut self, mask: u64, cause: Fault) -> bool {
        let running = mask & self.alive & !self.shut;
        bits(running).for_each(|place| self.order(place, Order::Shut(cause)));
        self.shut |= running;
        running != 0
    }

    pub fn shut_one(&mut self, id: u32, cause: Fault, is_drained: bool) {
        let rail = self.find(id);
        self.drained |= if is_drained { rail } else { 0 };
        self.shut(rail, cause);
    }

    /// Of these rails each that lives: its place, its NIC and the peer's, and its number of stripes.
    pub fn nics(&self, mask: u64) -> impl Iterator<Item = (usize, (usize, usize), usize)> {
        let rails = self.each(self.alive & mask);
        rails.filter_map(|(place, end)| Some((place, end.handle.nics?, end.carried.len())))
    }

    /// The living rails between one of these NICs of ours and one of these of the peer's.
    pub fn between(&self, near: u64, far: u64) -> u64 {
        let joins = |(ours, theirs)| near >> ours & far >> theirs & 1 == 1;
        let rails = self.each(self.alive).filter(|(_, end)| end.handle.nics.is_some_and(joins));
        rails.fold(0, |mask, (place, _)| mask | 1 << place)
    }

    /// A rail's window, if it shares the work with others that may have another speed.
    fn shared_window(&self, place: usize) -> Option<Window> {
        let is_shared = self.peer.caps.is_replaceable && self.usable().count_ones() > 1;
        self.ends[place].as_ref().filter(|_| is_shared).map(|it| it.window)
    }

    /// If a rail shares the work: the longest stripe for it, of so many bytes left for these rails.
    pub fn share_bytes(&self, place: usize, among: u64, left_bytes: u64) -> Option<u64> {
        let rails = (self.usable() & among).count_ones();
        Some(self.shared_window(place)?.stripe_bytes(left_bytes, rails))
    }

    /// Of these rails the one whose window is least full, among those with room for one more stripe.
    pub fn pick(&self, among: u64) -> Option<usize> {
        let fullness = |(place, end): (usize, &RailEnd)| {
            let window =
                self.shared_window(place).map_or(self.peer.caps.window_bytes, Window::bytes);
            let has_room = end.weight < window && end.carried.len() < TRANSFER_STRIPES;
            has_room.then(|| ((end.weight << 10) / window, place))
        };
        self.each(self.usable() & among).filter_map(fullness).min().map(|(_, place)| place)
    }

    /// For a transfer that has used these rails: one with room for a fence, which takes none of its
    /// window, and those that the fence would cover.
    pub fn pick_for_fence(&self, used: u64) -> Option<(usize, u64)> {
        // What a drained rail delivered has landed, and a fence on any other makes it visible.
        let landed = !(self.alive | self.dead) | (self.dead & self.drained);
        let (among, covered) = match used & self.usable() {
            0 if used & !landed == 0 => (self.usable(), used),
            own => (own, 0),
        };
        let (place, _) = self.each(among).find(|(_, end)| end.carried.len() < TRANSFER_STRIPES)?;
        Some((place, covered | 1 << place))
    }

    pub fn carry(&mut self, cx: &Context, place: usize, op: Option<OpId>, stripe: Stripe) {
        // A GPU copies far faster than the window assumes.
        let is_copy = matches!(stripe.method, Method::Pull | Method::Copy);
        let weight = match stripe.staging {
            _ if is_copy => stripe.bytes.min(PASS_BYTES),
            Staging::None => stripe.bytes,
            _ => {
                let staged_bytes = STAGED_WINDOW_BYTES << u32::from(self.peer.caps.shares_memory);
                stripe.bytes.div_ceil((staged_bytes / self.peer.caps.window_bytes).max(1))
            }
        };
        let end = self.at(place);
        if end.carried.is_empty() {
            end.moved_at = cx.now;
        }
        let carried = Carried { op, stripe, weight, issued_at: cx.now, is_detaching: false };
        end.carried.push_back(carried);
        end.weight += weight;
        self.order(place, Order::Move(stripe));
    }

    /// Stops waiting for the peer on behalf of transfers that were aborted a while ago.
    pub fn detach_overdue(&mut self, cx: &Context) -> usize {
        let mut work = 0;
        for place in bits(self.alive) {
            for index in 0..self.at(place).carried.len() {
                let end = self.at(place);
                let (number, carried) = (end.retired + index as u64, &mut end.carried[index]);
                let Some(op) = carried.op.map(|id| &cx.ops[id]) else { continue };
                if op.fault.is_none() || cx.now < op.progress.detach_at || carried.is_detaching {
                    continue;
                }
                let method = carried.stripe.method;
                if !method.is_rdma()
                    || (method == Method::Rendezvous && Defect::HastyCancel.is_on())
                {
                    carried.is_detaching = true;
                    self.order(place, Order::Detach(number));
                    work += 1;
                } else if cx.now >= end.moved_at + cx.timeouts.grace_ns {
                    // Posted work cannot be recalled. Only stopping the link makes it quiet.
                    work += usize::from(self.shut(1 << place, Fault::LinkDown));
                }
            }
        }
        work
    }

    /// Frees the place of a dead rail whose stripes have all been released, and says whether it did.
    pub fn remove_if_empty(&mut self, cx: &mut Context, place: usize) -> bool {
        let is_empty = |end: &mut Box<RailEnd>| end.carried.iter().all(|it| it.op.is_none());
        let Some(end) = self.ends[place].take_if(is_empty) else { return false };
        for mask in [&mut self.dead, &mut self.shut, &mut self.opened, &mut self.drained] {
            *mask &= !(1 << place);
        }
        cx.discard(end);
        true
    }

    #[inline]
    pub fn next_event(&mut self, cx: &Context) -> Option<Event> {
        let (place, report) =
            bits(self.alive).find_map(|at| Some((at, self.at(at).handle.report()?)))?;
        Some(self.take_report(cx, place, report))
    }

    #[inline(never)]
    fn take_report(&mut self, cx: &Context, place: usize, report: Report) -> Event {
        let window_bytes = self.peer.caps.window_bytes;
        let end = self.at(place);
        match report {
            Report::Moved(result) => {
                let Carried { op, stripe, .. } = end.retire(cx.now, window_bytes);
                self.moved_at = cx.now;
                match op {
                    Some(id) => Event::Ended((id, stripe.method), result),
                    None if stripe.route.is_none() => Event::Fenced(place),
                    None => Event::Nothing,
                }
            }
            Report::Detached(number) => {
                reached("detach");
                let released = end.release((number - end.retired) as usize);
                released.map_or(Event::Nothing, |it| Event::Ended(it, Err(Fault::Cancelled)))
            }
            Report::Quiesced => Event::Quiesced(place),
            Report::Dead { cause, has_leaked } => {
                self.alive &= !(1 << place);
                self.unannounced &= !(1 << place);
                self.dead |= 1 << place;
                self.primary.take_if(|primary| *primary == place);
                // Rails that die together have one cause, and it is the first.
                let is_echo = cause == Fault::LinkDown || self.alive == 0;
                let recent = self.last_death.filter(|&(_, at)| cx.now < at + cx.timeouts.grace_ns);
                let first = recent.filter(|_| is_echo).map_or(cause, |(first, _)| first);
                self.last_death = Some((first, cx.now));
                self.peer.counters.rails_up.set(self.alive.count_ones().into());
                Event::Dead { place, cause, has_leaked }
            }
        }
    }
}
