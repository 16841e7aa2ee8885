//! How a port reaches its engine's workers: requests and cancels go there, and completions come
//! back. The port's thread owns this end.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::args::Options;
use super::completion::Token;
use super::inline::Inline;
use super::revocations::Revocations;
use super::slots::{Slot, Slots};
use crate::config::Drive;
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::memory::id::Id;
use crate::memory::region::EngineId;
use crate::memory::room::check_room;
use crate::op::ports::{MAX_DEPTH, MAX_PORTS, PortShared, SLOT_BYTES, WorkerEnd, join};
use crate::op::{Done, Extent, Request};
use crate::shared::{PeerState, Waker};
use crate::sync::bell::Bell;
use crate::sync::lock;
use crate::sys::os::fork;
use crate::wire::frame::MAX_WHOLE_BYTES;
use crate::worker::{Awaited, Poller, Pollers, Sent, Workers};

/// How often a turn looks for a poller's completions, with a pause after each look.
const LOOKS: u32 = 16;

/// To one worker and back.
struct Channel {
    end: WorkerEnd,
    waker: Arc<Waker>,
}

impl Channel {
    #[inline(always)]
    fn send(&mut self, request: Request) {
        // The channel has room for every slot, so this fails only once the worker has gone. The
        // port then ends the operation itself.
        self.end.requests.send_at_once(request).ok();
        self.waker.wake();
    }
}

pub(super) struct Channels {
    /// By worker.
    channels: Box<[Channel]>,
    inline: Option<Inline>,
    /// Whether the inline worker has been given work since its last pass. A message that it took
    /// is ready to collect at once, but must not be collected before that pass has sent it.
    owes_pass: bool,
    revocations: Revocations,
    engine: EngineId,
    fork: u32,
    shared: Arc<PortShared>,
    pollers: Arc<Pollers>,
}

/// Opening and closing.
impl Channels {
    /// Joins a new port of `depth` slots to every worker, but for those that start on demand.
    pub fn open(pollers: &Arc<Pollers>, depth: usize) -> Result<(Self, Slots)> {
        static PORTS: AtomicU32 = AtomicU32::new(0);
        let refuse = |kind, cause: String| Error::new(kind, "open a port", cause);
        let workers = &pollers.workers;
        if workers.fork != fork::generation() {
            return Err(Rejection::Forked.into());
        }
        if let Some(cause) = pollers.stop_cause() {
            let why = match cause {
                Fault::Panicked => cause.to_string(),
                _ => Rejection::Closed.to_string(),
            };
            return Err(refuse(ErrorKind::Closed, why));
        }
        if !(1..=MAX_DEPTH).contains(&depth) {
            let cause = format!("its depth is {depth}, and must be from 1 to {MAX_DEPTH}");
            return Err(refuse(ErrorKind::InvalidInput, cause));
        }
        let slot_bytes = MAX_WHOLE_BYTES + size_of::<Slot>() + workers.not_on_demand() * SLOT_BYTES;
        check_room(depth * slot_bytes, "open a port", "lower its depth")?;
        // Relaxed: it only has to be unique.
        let shared = PortShared::new(PORTS.fetch_add(1, Ordering::Relaxed), depth);
        let slots = Slots::new(shared.id, depth)?;
        let mut ports = lock(&pollers.ports);
        if ports.len() >= MAX_PORTS {
            return Err(refuse(ErrorKind::Limit, format!("the engine already has {MAX_PORTS}")));
        }
        let mut poller = None;
        if workers.settings.drive == Drive::Inline {
            let taken = || refuse(ErrorKind::Limit, "an inline engine has only one".into());
            poller =
                Some(pollers.claim_inline().ok_or_else(|| taken().remedy("use the thread drive"))?);
        }
        ports.push(Arc::downgrade(&shared));
        drop(ports);
        // A receive from any peer goes to every home, and may linger at one after it has ended.
        let entries = if pollers.homes > 1 { 2 * depth } else { depth };
        let mut inline = None;
        let channel = |(worker, waker): (usize, &Arc<Waker>)| {
            let (end, theirs) = join(&shared, depth, if poller.is_some() { 1 } else { entries });
            match poller.take() {
                Some(poller) => inline = Some(Inline::new(poller, theirs)),
                None => workers.add_port(worker, theirs),
            }
            Channel { end, waker: Arc::clone(waker) }
        };
        let channels = Self {
            channels: workers.wakers[..workers.not_on_demand()]
                .iter()
                .enumerate()
                .map(channel)
                .collect(),
            inline,
            owes_pass: false,
            revocations: Revocations::default(),
            engine: workers.id,
            fork: workers.fork,
            shared,
            pollers: Arc::clone(pollers),
        };
        Ok((channels, slots))
    }

    /// Has the workers cancel the port's operations, and leaves them what those point to.
    pub fn close(&mut self, slots: &mut Slots) {
        if self.is_forked() {
            // The parent's locks and devices are not ours to touch.
            return std::mem::forget((
                slots.give_up().0,
                self.inline.take(),
                Arc::clone(&self.pollers),
            ));
        }
        // One of them may say that its memory must be leaked.
        self.take_completions(slots);
        self.run_inline(|poller, _| poller.worker.leave_fast_path());
        self.revocations.cancel_all(slots);
        lock(&self.pollers.ports).retain(|port| !Weak::ptr_eq(port, &Arc::downgrade(&self.shared)));
        // Nothing reads them through this: the lock only lets several workers share them.
        let held = Arc::new(Mutex::new(slots.give_up()));
        for worker in 0..self.channels.len() {
            self.workers().remove_port(worker, self.shared.id, Box::new(Arc::clone(&held)));
        }
        if self.inline.take().is_some() {
            // The control thread steps the worker from now on.
            self.workers().notice_alarm.ring();
        }
        if self.workers().stopped.get() == Some(&Fault::Leaked) {
            std::mem::forget(held);
        }
    }
}

/// The way to the workers.
impl Channels {
    #[inline(always)]
    pub fn engine(&self) -> EngineId {
        self.engine
    }

    pub fn workers(&self) -> &Workers {
        &self.pollers.workers
    }

    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        self.fork != fork::generation()
    }

    #[inline(always)]
    pub fn is_stopping(&self) -> bool {
        self.pollers.is_stopping()
    }

    /// Whether more than one worker can be a peer's home.
    #[inline(always)]
    pub fn are_several(&self) -> bool {
        self.pollers.homes > 1
    }

    /// Whether this many requests are on their way to one of several workers.
    #[inline(always)]
    pub fn has_backlog(&self, requests: usize) -> bool {
        self.are_several() && self.channels.iter().any(|it| it.end.requests.len() >= requests)
    }

    /// One of the workers at which a message waits, or the first. They take turns, so that one with
    /// a busy peer does not hide the others.
    pub fn worker_with_a_message(&self, turn: usize) -> usize {
        let has_one = |&at: &usize| self.channels[at].waker.counters.peers_with_messages.get() > 0;
        let count = self.channels.len();
        (turn..turn + count).map(|at| at % count).find(has_one).unwrap_or(0)
    }

    #[inline(always)]
    pub fn send(&mut self, worker: usize, request: Request) {
        if let Some(inline) = &mut self.inline {
            self.owes_pass = true;
            return inline.submit(&self.pollers, request);
        }
        if request.is_contested() {
            self.offer_to_others(&request);
        }
        self.channels[worker].send(request);
    }

    /// Sends a receive from any peer to all homes but the first.
    fn offer_to_others(&mut self, request: &Request) {
        self.shared.enter(request.serial, request.gate.is_callers());
        self.channels[1..self.pollers.homes]
            .iter_mut()
            .for_each(|channel| channel.send(request.offer()));
    }

    /// Has an inline worker take a message here and now, and says whether it did.
    #[inline(always)]
    pub fn send_fast(&mut self, peer: Id, bytes: &[u8]) -> bool {
        let Some(inline) = &mut self.inline else { return false };
        let Some(sent) = inline.send_fast(peer, bytes) else { return false };
        self.owes_pass |= sent == Sent::InNextPass;
        true
    }

    /// Has an inline worker take a plain receive into host memory for the slot that is claimed
    /// next, and says whether it did.
    #[inline(always)]
    pub fn receive_fast(&mut self, slots: &Slots, peer: Id, into: Extent) -> bool {
        let Some(inline) = &mut self.inline else { return false };
        inline.receive_fast(peer, slots.next_serial(), into)
    }

    /// Takes a revocation that no worker will.
    pub fn follow_revocation(
        &mut self,
        slots: &mut Slots,
        grant: (&Arc<PeerState>, Id),
        options: Options<'_>,
    ) -> Result<Token, Rejection> {
        let token = self.revocations.follow(slots, grant, options)?;
        self.owes_pass = self.inline.is_some();
        Ok(token)
    }

    /// Asks for the end of the operation that is in flight in this slot.
    pub fn cancel(&mut self, slots: &mut Slots, number: u16) {
        if usize::from(number) >= slots.depth() {
            return slots.at(number).extras.is_cancelled = true;
        }
        self.owes_pass = self.inline.is_some();
        let mut cancel = |number: u16, slot: &Slot| {
            self.shared.cancelled.raise(number.into(), slot.serial);
            // Any worker may have claimed a receive from any peer, but then it has its message.
            let channel = &mut self.channels[usize::from(slot.worker)];
            channel.end.cancels.raise(number.into());
            channel.end.requests.poke();
            channel.waker.wake();
        };
        if slots.at(number).members == 0 {
            cancel(number, slots.at(number));
        } else {
            slots.members(number).for_each(|(number, slot)| cancel(number, slot));
        }
    }
}

/// The way back.
impl Channels {
    #[inline(always)]
    pub fn owes_pass(&self) -> bool {
        self.owes_pass
    }

    /// Whether an operation can end with nobody to ring the bell.
    pub fn polls_revocations(&self) -> bool {
        !self.revocations.is_empty()
    }

    /// The workers ring it when they have handed completions over.
    pub fn bell(&self) -> &Bell {
        &self.shared.bell
    }

    /// Steps an inline worker once, and takes in the completions that have been handed over.
    /// Says whether the worker did anything.
    #[inline(never)]
    pub fn advance(&mut self, slots: &mut Slots) -> bool {
        let has_worked =
            self.run_inline(|poller, _| poller.inline_pass()).is_some_and(|work| work > 0);
        self.owes_pass = false;
        self.take_completions(slots);
        if !self.revocations.is_empty() {
            self.revocations.poll(slots);
        }
        if self.is_stopping() {
            self.wind_down(slots);
        }
        has_worked
    }

    /// Watches for a moment with no pass, and says whether anything came.
    #[inline(never)]
    pub fn watch(&mut self, slots: &mut Slots) -> bool {
        if self.inline.is_none() {
            return self.watch_pollers(slots);
        }
        match self.run_inline(
            #[inline(always)]
            |poller, _| poller.await_message(),
        ) {
            Some(Awaited::Message { slot, len, peer }) => slots.end_plainly(slot, peer, len.into()),
            Some(Awaited::Several) => self.take_completions(slots),
            Some(Awaited::Nothing) | None => return false,
        }
        true
    }

    #[inline(never)]
    fn watch_pollers(&mut self, slots: &mut Slots) -> bool {
        for _ in 0..LOOKS {
            if self.channels.iter().any(|channel| channel.end.completions.has_news()) {
                self.take_completions(slots);
                return true;
            }
            spin_loop();
        }
        false
    }

    /// Lets an inline worker idle for at most `left`, and says whether there is one.
    pub fn idle(&mut self, left: Duration) -> bool {
        let idle = |poller: &mut Poller, pollers: &Pollers| {
            if !poller.is_visited() {
                poller.idle(Some(left), || pollers.is_stopping());
            }
        };
        self.run_inline(idle).is_some()
    }

    #[inline(always)]
    fn run_inline<R>(&mut self, run: impl FnOnce(&mut Poller, &Pollers) -> R) -> Option<R> {
        self.inline.as_mut()?.run(
            &self.pollers,
            #[inline(always)]
            |poller| run(poller, &self.pollers),
        )
    }

    #[inline(never)]
    fn take_completions(&mut self, slots: &mut Slots) {
        for channel in &mut self.channels {
            while let Some(done) = channel.end.completions.take() {
                match &mut self.inline {
                    Some(inline) if done.slot == Done::RUN => inline.end_run(slots, done),
                    _ => slots.end(done),
                }
            }
        }
    }

    /// Once every worker has stopped, ends the operations that none of them came to see.
    #[cold]
    fn wind_down(&mut self, slots: &mut Slots) {
        self.inline.iter_mut().for_each(|inline| inline.stop(&self.pollers));
        let Some(&fault) = self.workers().stopped.get() else { return };
        self.take_completions(slots);
        for slot in 0..slots.depth() as u16 {
            let held = slots.at(slot);
            if held.is_dispatched() {
                // A stopped engine is all that a revocation waits for.
                let is_fulfilled = held.extras.revoker.is_some() && fault != Fault::Leaked;
                slots.end_here(slot, if is_fulfilled { Ok(()) } else { Err(fault) });
            }
        }
    }
}
