//! A worker with a clock and an idle policy. The thread that steps it owns it.

use std::sync::Arc;
use std::time::Duration;

use super::fast::Awaited;
use super::step::Worker;
use crate::config::Idle;
use crate::shared::{ALARM_KEY, Waker, nanoseconds};
use crate::sys::os::clock;

/// Parked links are listened to this often, as that takes a system call.
const LISTEN_NS: u64 = 50_000;

/// An inline pass has only the coarse time. While links are parked, one in this many passes and
/// waits reads the precise clock.
const PASSES_PER_CLOCK: u32 = 8;

/// A worker that may sleep offers its core once it has been idle this long, in case the thread that
/// it waits for needs it.
const YIELD_NS: u64 = 20_000;

/// What follows a pass that did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rest {
    None,
    Yield,
    /// Every link is armed, and [`Poller::sleep`] must follow, for this long at most.
    Sleep(Option<Duration>),
}

pub(crate) struct Poller {
    pub worker: Worker,
    waker: Arc<Waker>,
    idle: Idle,
    spin_ns: u64,
    /// When the worker was first seen to be idle, or 0 while it works.
    idle_since: u64,
    listen_at: u64,
    until_clock: u32,
    /// Whether another thread made the last pass, whose completions the inline port has not seen.
    is_visited: bool,
}

impl Poller {
    pub fn new(worker: Worker, idle: Idle, spin: Duration) -> Self {
        let (waker, spin_ns) = (Arc::clone(worker.waker()), nanoseconds(spin));
        let (idle_since, listen_at, until_clock) = (0, 0, 0);
        Self { worker, waker, idle, spin_ns, idle_since, listen_at, until_clock, is_visited: false }
    }

    /// One pass on the precise clock, which the busy share and the longest pass are taken from.
    #[inline]
    pub fn timed_pass(&mut self) -> usize {
        let start = clock::precise_ns();
        let work = self.pass(start);
        if work > 0 {
            let (counters, took) = (&self.waker.counters, clock::precise_ns() - start);
            counters.busy_passes.add(1);
            counters.busy_ns.add(took);
            counters.longest_pass_ns.set(counters.longest_pass_ns.get().max(took));
        }
        work
    }

    /// One pass on the caller's thread, where reading the precise clock would delay a message.
    #[inline]
    pub fn inline_pass(&mut self) -> usize {
        self.is_visited = false;
        if self.worker.is_timing() { self.timed_pass() } else { self.pass(clock::coarse_ns()) }
    }

    /// One pass of an inline worker by a thread that is not its port's.
    pub fn guest_pass(&mut self) -> usize {
        self.is_visited = true;
        self.worker.leave_fast_path();
        self.timed_pass()
    }

    /// Whether the inline port must make a pass and take its completions before it rests.
    pub fn is_visited(&self) -> bool {
        self.is_visited
    }

    /// See [`Worker::await_message`].
    #[inline(always)]
    pub fn await_message(&mut self) -> Awaited {
        // Only a pass listens to parked links, and this may be all that a wait does.
        if self.is_visited || (self.worker.has_parked() && self.is_time_to_listen(0)) {
            return Awaited::Nothing;
        }
        let awaited = self.worker.await_message(clock::coarse_ns());
        if !matches!(awaited, Awaited::Nothing) {
            self.idle_since = 0;
        }
        awaited
    }

    #[inline(never)]
    fn pass(&mut self, now_ns: u64) -> usize {
        if self.worker.has_parked() && self.is_time_to_listen(now_ns) {
            self.listen(Some(Duration::ZERO), false);
        }
        let work = self.worker.step(now_ns);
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

    /// Waits for wake descriptors and unparks their tasks, once the active ones are disarmed.
    #[cold]
    fn listen(&mut self, nap: Option<Duration>, mut is_armed: bool) {
        let Self { worker, waker, .. } = self;
        waker.epoll.wait(nap, |key| {
            if std::mem::take(&mut is_armed) {
                worker.disarm();
            }
            if key == ALARM_KEY { waker.alarm.clear() } else { worker.unpark(key as usize) }
        });
        if is_armed {
            worker.disarm();
        }
        self.listen_at = clock::precise_ns() + LISTEN_NS;
    }

    /// Rests after a pass that did nothing. It returns within `limit`, and soon after `is_over`.
    #[inline]
    pub fn idle(&mut self, limit: Option<Duration>, is_over: impl Fn() -> bool) {
        match self.begin_rest(is_over) {
            Rest::None => {}
            Rest::Yield => std::thread::yield_now(),
            Rest::Sleep(nap) => self.sleep(nap.into_iter().chain(limit).min()),
        }
    }

    /// All of [`idle`](Self::idle) that does not block. A sleep that ends with no work leaves the
    /// worker idle, so it does not spin again.
    #[inline]
    pub fn begin_rest(&mut self, is_over: impl Fn() -> bool) -> Rest {
        match self.idle {
            Idle::Spin => self.worker.watch(),
            Idle::Yield => return Rest::Yield,
            Idle::Sleep if self.idle_since == 0 => self.idle_since = clock::precise_ns(),
            Idle::Sleep => match clock::precise_ns() - self.idle_since {
                idle_ns
                    if idle_ns >= self.spin_ns
                        && !self.worker.expects_gpu_work(self.idle_since + idle_ns) =>
                {
                    self.waker.bell.listen();
                    if self.timed_pass() == 0 && !is_over() {
                        return Rest::Sleep(self.worker.arm());
                    }
                    self.waker.bell.stop_listening();
                }
                YIELD_NS.. => return Rest::Yield,
                _ => {}
            },
        }
        Rest::None
    }

    #[cold]
    pub fn sleep(&mut self, nap: Option<Duration>) {
        self.waker.counters.sleeps.add(u64::from(nap != Some(Duration::ZERO)));
        self.listen(nap, true);
        self.waker.bell.stop_listening();
    }
}
