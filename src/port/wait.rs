//! How a port learns of completions, and how it waits for them.

use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::Port;
use super::slots::Slots;
use crate::error::Fault;
use crate::op::Done;
use crate::shared::nanoseconds;
use crate::sys::os::{clock, futex};
use crate::worker::Awaited;
use crate::worker::{Poller, Pollers};

/// A wait looks at the clock once in this many turns, so that a short one never does.
const TURNS_PER_LOOK: u32 = 8;

/// How often a turn looks for a poller's completions, with a pause after each look.
const LOOKS: u32 = 16;

/// After this long a waiter offers its core between turns, in case it shares it with a poller.
const YIELD_NS: u64 = 5_000;

/// After this long it sleeps, so that it takes nothing from one.
const SLEEP_NS: u64 = 100_000;

/// The same in an engine that uses a GPU, where a wake-up would add much to a whole request.
const GPU_SLEEP_NS: u64 = 1_000_000;

/// How long it sleeps at a time while it polls revocations itself.
const REVOCATION_NAP: Duration = Duration::from_micros(100);

/// The box keeps a worker off the hot path's stack.
#[cold]
fn take_boxed(inline: &mut Option<Poller>) -> Option<Box<Poller>> {
    inline.take().map(Box::new)
}

impl Port {
    /// Steps an inline worker once, and takes in the completions that have been handed over.
    /// Says whether the worker did anything.
    #[inline(never)]
    pub(super) fn advance(&mut self) -> bool {
        let has_worked =
            self.with_poller(|poller, _| poller.inline_pass()).is_some_and(|work| work > 0);
        self.owes_pass = false;
        self.take_completions();
        if !self.revocations.is_empty() {
            self.poll_revocations();
        }
        if self.pollers.is_stopping() {
            self.wind_down();
        }
        has_worked
    }

    /// Runs an inline worker. If it panics, the engine stops and the caller lives on.
    #[inline(always)]
    pub(super) fn with_poller<R>(
        &mut self,
        run: impl FnOnce(&mut Poller, &Pollers) -> R,
    ) -> Option<R> {
        let (owner, _) = self.inline.as_mut()?;
        let mut panicked = None;
        let outcome = owner.with(
            #[inline(always)]
            |inline| {
                let poller = inline.as_mut()?;
                let outcome = catch_unwind(AssertUnwindSafe(|| run(poller, &self.pollers))).ok();
                if outcome.is_none() {
                    panicked = take_boxed(inline);
                }
                outcome
            },
        );
        if let Some(poller) = panicked {
            self.retire_inline(poller, true);
        }
        outcome
    }

    #[cold]
    fn retire_inline(&self, poller: Box<Poller>, has_panicked: bool) {
        self.pollers.retire(*poller, has_panicked);
    }

    #[inline(never)]
    pub(super) fn take_completions(&mut self) {
        for lane in &mut self.lanes {
            while let Some(done) = lane.end.completions.take() {
                match &mut self.inline {
                    Some((owner, _)) if done.slot == Done::RUN => owner.with(|poller| {
                        // If the worker has stopped, these receives fail with the rest.
                        let Some(poller) = poller else { return };
                        let entries = poller.worker.fast_receives();
                        let (first, end) = ((done.value >> 32) as usize, done.value as u32);
                        for count in first..first + end.wrapping_sub(first as u32) as usize {
                            let entry = entries[count & (entries.len() - 1)];
                            self.slots.end_plainly(entry.serial as u16, done.peer, entry.len);
                        }
                    }),
                    _ => self.slots.end(done),
                }
            }
        }
    }

    /// Once every worker has stopped, ends the operations that none of them came to see.
    #[cold]
    fn wind_down(&mut self) {
        if let Some(poller) = self.inline.as_mut().and_then(|(owner, _)| owner.with(take_boxed)) {
            self.retire_inline(poller, false);
        }
        let Some(&fault) = self.workers().stopped.get() else { return };
        self.take_completions();
        for slot in 0..self.slots.depth() as u16 {
            let held = self.slots.at(slot);
            if held.is_dispatched() {
                // A stopped engine is all that a revocation waits for.
                let is_fulfilled = held.extras.revoker.is_some() && fault != Fault::Leaked;
                self.slots.end_here(slot, if is_fulfilled { Ok(()) } else { Err(fault) });
            }
        }
    }

    /// Waits until `has_ended` holds, and says whether it does.
    #[inline(always)]
    pub(super) fn wait_until(
        &mut self,
        timeout: Duration,
        mut has_ended: impl FnMut(&Slots) -> bool,
    ) -> bool {
        if !self.owes_pass
            && (has_ended(&self.slots)
                || !timeout.is_zero() && self.watch() && has_ended(&self.slots))
        {
            return true;
        }
        self.keep_waiting(timeout, has_ended)
    }

    /// Watches for a moment with no pass, and says whether anything came.
    #[inline(never)]
    fn watch(&mut self) -> bool {
        if !self.is_inline() {
            return self.watch_pollers();
        }
        match self.with_poller(
            #[inline(always)]
            |poller, _| poller.await_message(),
        ) {
            Some(Awaited::Message { slot, len, peer }) => {
                self.slots.end_plainly(slot, peer, len.into())
            }
            Some(Awaited::Several) => self.take_completions(),
            Some(Awaited::Nothing) | None => return false,
        }
        true
    }

    #[inline(never)]
    fn watch_pollers(&mut self) -> bool {
        for _ in 0..LOOKS {
            if self.lanes.iter().any(|lane| lane.end.completions.has_news()) {
                self.take_completions();
                return true;
            }
            spin_loop();
        }
        false
    }

    #[inline(never)]
    fn keep_waiting(
        &mut self,
        timeout: Duration,
        mut has_ended: impl FnMut(&Slots) -> bool,
    ) -> bool {
        let mut since = None;
        let mut turns = if timeout.is_zero() { 1 } else { TURNS_PER_LOOK };
        loop {
            let mut has_worked = false;
            for _ in 0..turns {
                let is_busy = self.advance();
                if has_ended(&self.slots) {
                    return true;
                }
                has_worked |= is_busy;
                if !is_busy && turns > 1 && self.watch() {
                    if has_ended(&self.slots) {
                        return true;
                    }
                    has_worked = true;
                }
            }
            let now = clock::precise_ns();
            let waited_ns = now - *since.get_or_insert(now);
            let Some(left_ns @ 1..) = nanoseconds(timeout).checked_sub(waited_ns) else {
                return false;
            };
            if !has_worked {
                turns = self.rest(waited_ns, Duration::from_nanos(left_ns), &mut has_ended);
            }
        }
    }

    /// Rests for at most `left`, and returns how many turns to take before the next rest.
    fn rest(
        &mut self,
        waited_ns: u64,
        left: Duration,
        has_ended: &mut impl FnMut(&Slots) -> bool,
    ) -> u32 {
        let left = if self.revocations.is_empty() { left } else { left.min(REVOCATION_NAP) };
        let idle = |poller: &mut Poller, pollers: &Pollers| {
            if !poller.is_visited() {
                poller.idle(Some(left), || pollers.is_stopping());
            }
        };
        if self.with_poller(idle).is_some() {
            return TURNS_PER_LOOK;
        }
        match waited_ns {
            0..YIELD_NS => return TURNS_PER_LOOK,
            YIELD_NS..SLEEP_NS => std::thread::yield_now(),
            SLEEP_NS..GPU_SLEEP_NS if self.pollers.workers.has_gpu.get().is_some() => {
                std::thread::yield_now()
            }
            _ => {
                self.shared.bell.listen();
                self.advance();
                if !has_ended(&self.slots) {
                    let (word, listening) = self.shared.bell.futex();
                    futex::wait(word, listening, Some(left));
                }
                self.shared.bell.stop_listening();
            }
        }
        1
    }
}
