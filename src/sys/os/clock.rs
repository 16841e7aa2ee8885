//! Monotonic time in nanoseconds. Both clocks count from the same moment, with no system call.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

/// The time at the last scheduler tick: cheap, and up to 10 ms behind [`precise_ns`].
#[inline]
pub(crate) fn coarse_ns() -> u64 {
    read_ns(ClockId::MonotonicCoarse)
}

#[inline]
pub(crate) fn precise_ns() -> u64 {
    read_ns(ClockId::Monotonic)
}

#[cfg(any(test, feature = "testkit"))]
thread_local! {
    /// The time of a simulation on this thread, which both clocks then show.
    pub(crate) static VIRTUAL_NS: std::cell::Cell<Option<u64>> = const { std::cell::Cell::new(None) };
}

/// The time at which a wait that starts now is over.
#[inline]
pub(crate) fn deadline_ns(wait_ns: u64) -> u64 {
    precise_ns() + wait_ns
}

#[inline]
fn read_ns(clock: ClockId) -> u64 {
    #[cfg(any(test, feature = "testkit"))]
    if let Some(now_ns) = VIRTUAL_NS.get() {
        return now_ns;
    }
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A timeout as the kernel takes it. One of many decades is cut short, so that no sum overflows.
pub(super) fn timespec(timeout: Duration) -> Timespec {
    let seconds = timeout.as_secs().min(i32::MAX as u64);
    Timespec { tv_sec: seconds as i64, tv_nsec: timeout.subsec_nanos().into() }
}
