//! How a port's thread waits: it spins, then offers its core, then sleeps.

use std::time::Duration;

use super::channels::Channels;
use super::slots::Slots;
use crate::shared::nanoseconds;
use crate::sys::os::{clock, futex};

/// A wait looks at the clock once in this many turns, so that a short one never does.
const TURNS_PER_LOOK: u32 = 8;

/// After this long a waiter offers its core between turns, in case it shares it with a poller.
const YIELD_NS: u64 = 5_000;

/// After this long it sleeps, so that it takes nothing from one.
const SLEEP_NS: u64 = 100_000;

/// The same in an engine that uses a GPU, where a wake-up would add much to a whole request.
const GPU_SLEEP_NS: u64 = 1_000_000;

/// How long it sleeps at a time while it polls revocations itself.
const REVOCATION_NAP: Duration = Duration::from_micros(100);

/// A port, for the length of one wait.
pub(super) struct Waiter<'a> {
    slots: &'a mut Slots,
    channels: &'a mut Channels,
}

impl<'a> Waiter<'a> {
    #[inline(always)]
    pub fn new(slots: &'a mut Slots, channels: &'a mut Channels) -> Self {
        Self { slots, channels }
    }

    /// Waits until `has_ended` holds, and says whether it does.
    #[inline(always)]
    pub fn until(self, timeout: Duration, mut has_ended: impl FnMut(&Slots) -> bool) -> bool {
        if !self.channels.owes_pass()
            && (has_ended(self.slots)
                || !timeout.is_zero() && self.channels.watch(self.slots) && has_ended(self.slots))
        {
            return true;
        }
        self.keep_waiting(timeout, has_ended)
    }

    #[inline(never)]
    fn keep_waiting(
        mut self,
        timeout: Duration,
        mut has_ended: impl FnMut(&Slots) -> bool,
    ) -> bool {
        let mut since = None;
        let mut turns = if timeout.is_zero() { 1 } else { TURNS_PER_LOOK };
        loop {
            let mut has_worked = false;
            for _ in 0..turns {
                let is_busy = self.channels.advance(self.slots);
                if has_ended(self.slots) {
                    return true;
                }
                has_worked |= is_busy;
                if !is_busy && turns > 1 && self.channels.watch(self.slots) {
                    if has_ended(self.slots) {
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
        let left = if self.channels.polls_revocations() { left.min(REVOCATION_NAP) } else { left };
        if self.channels.idle(left) {
            return TURNS_PER_LOOK;
        }
        match waited_ns {
            0..YIELD_NS => return TURNS_PER_LOOK,
            YIELD_NS..SLEEP_NS => std::thread::yield_now(),
            SLEEP_NS..GPU_SLEEP_NS if self.channels.workers().has_gpu.get().is_some() => {
                std::thread::yield_now()
            }
            _ => {
                self.channels.bell().listen();
                self.channels.advance(self.slots);
                if !has_ended(self.slots) {
                    let (word, listening) = self.channels.bell().futex();
                    futex::wait(word, listening, Some(left));
                }
                self.channels.bell().stop_listening();
            }
        }
        1
    }
}
