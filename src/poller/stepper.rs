//! A driver with a clock and an idle policy. The thread that steps it owns it.

use std::sync::Arc;
use std::time::Duration;

use crate::config::Idle;
use crate::driver::Driver;
use crate::driver::hub::{ALARM_KEY, Mailbox, nanoseconds};
use crate::driver::request::Glanced;
use crate::sys::os::clock;

/// Parked links are listened to this often, as that takes a system call.
const LISTEN_NS: u64 = 50_000;

/// An inline pass has only the coarse time. While links are parked, one in this many passes and
/// glances reads the precise clock.
const PASSES_PER_CLOCK: u32 = 8;

/// A driver that may sleep offers its core once it has been idle this long, in case the thread that
/// it waits for needs it.
const YIELD_NS: u64 = 20_000;

pub(crate) struct Stepper {
    pub driver: Driver,
    mailbox: Arc<Mailbox>,
    idle: Idle,
    spin_ns: u64,
    /// When the driver was first seen to be idle, or 0 while it works.
    idle_since: u64,
    listen_at: u64,
    until_clock: u32,
}

impl Stepper {
    pub fn new(driver: Driver, idle: Idle, spin: Duration) -> Self {
        let mailbox = Arc::clone(driver.mailbox());
        let spin_ns = nanoseconds(spin);
        Self { driver, mailbox, idle, spin_ns, idle_since: 0, listen_at: 0, until_clock: 0 }
    }

    /// One pass on the precise clock, which the busy share and the longest pass are taken from.
    #[inline]
    pub fn timed_pass(&mut self) -> usize {
        let start = clock::precise_ns();
        let work = self.pass(start);
        if work > 0 {
            let (counters, took) = (&self.mailbox.counters, clock::precise_ns() - start);
            counters.busy_passes.add(1);
            counters.busy_ns.add(took);
            counters.longest_pass_ns.set(counters.longest_pass_ns.get().max(took));
        }
        work
    }

    /// One pass on the caller's thread, where reading the precise clock would delay a message.
    #[inline]
    pub fn inline_pass(&mut self) -> usize {
        if self.driver.is_timing() { self.timed_pass() } else { self.pass(clock::coarse_ns()) }
    }

    /// See [`Driver::glance`].
    #[inline(always)]
    pub fn glance(&mut self) -> Glanced {
        // Only a pass listens to parked links, and a glance may be all that a wait makes.
        if self.driver.has_parked() && self.is_time_to_listen(0) {
            return Glanced::Nothing;
        }
        let glanced = self.driver.glance(clock::coarse_ns());
        if !matches!(glanced, Glanced::Nothing) {
            self.idle_since = 0;
        }
        glanced
    }

    /// One pass by a thread that comes only now and then.
    pub fn tending_pass(&mut self) -> usize {
        self.driver.take_over_from_port();
        let work = self.timed_pass();
        self.driver.forbid_glance();
        work
    }

    #[inline(never)]
    fn pass(&mut self, now_ns: u64) -> usize {
        if self.driver.has_parked() && self.is_time_to_listen(now_ns) {
            self.listen(Some(Duration::ZERO), |_| {});
        }
        let work = self.driver.step(now_ns);
        if work > 0 {
            self.idle_since = 0;
        }
        work
    }

    /// Once it holds, it does so until the next `listen`. `known_ns` is a time that has passed.
    #[inline(always)]
    fn is_time_to_listen(&mut self, known_ns: u64) -> bool {
        self.until_clock = self.until_clock.checked_sub(1).unwrap_or(PASSES_PER_CLOCK);
        if self.until_clock == 0 && clock::precise_ns() >= self.listen_at {
            self.listen_at = 0;
        }
        known_ns >= self.listen_at
    }

    /// Waits for wake descriptors, and unparks their cells after `woken`.
    #[cold]
    fn listen(&mut self, nap: Option<Duration>, woken: impl FnOnce(&mut Driver)) {
        let Self { driver, mailbox, .. } = self;
        let mut woken = Some(woken);
        mailbox.epoll.wait(nap, |key| {
            woken.take().into_iter().for_each(|woken| woken(driver));
            match key {
                ALARM_KEY => mailbox.alarm.clear(),
                cell => driver.unpark(cell as usize),
            }
        });
        woken.into_iter().for_each(|woken| woken(driver));
        self.listen_at = clock::precise_ns() + LISTEN_NS;
    }

    /// What follows a pass that did nothing. It returns within `limit`, and soon after `is_over`.
    #[inline]
    pub fn idle(&mut self, limit: Option<Duration>, is_over: impl Fn() -> bool) {
        match self.idle {
            Idle::Spin => self.driver.watch(),
            Idle::Yield => std::thread::yield_now(),
            Idle::Sleep => {
                let now = clock::precise_ns();
                if self.idle_since == 0 {
                    self.idle_since = now;
                } else if now - self.idle_since >= self.spin_ns {
                    self.sleep(limit, is_over);
                } else if now - self.idle_since >= YIELD_NS {
                    std::thread::yield_now();
                }
            }
        }
    }

    /// A sleep that ends with no work leaves the driver idle, so it does not spin again.
    #[cold]
    fn sleep(&mut self, limit: Option<Duration>, is_over: impl Fn() -> bool) {
        self.mailbox.bell.listen();
        if self.timed_pass() == 0 && !is_over() {
            let nap = self.driver.lie_down().into_iter().chain(limit).min();
            self.mailbox.counters.sleeps.add(u64::from(nap != Some(Duration::ZERO)));
            self.listen(nap, Driver::rise);
        }
        self.mailbox.bell.stop_listening();
    }
}
