//! Blocking without the GIL, in slices between which Ctrl-C is noticed. The blocked thread owns it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, bounded};
use pyo3::prelude::*;

use super::arguments::wrong_type;
use super::background::Background;
use super::errors::{InputError, TimedOutError};
use super::mutex::lock;
use crate::Fault;

/// The longest that one sleep lasts.
const SLICE: Duration = Duration::from_millis(10);

/// How often a blocked thread takes the GIL to run Python's signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The bounds of a sleep between two looks at something that cannot wake us.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How long a call waits for the records that were made during it, so that they come before
/// whatever the program says of its outcome.
const LOG_PATIENCE: Duration = Duration::from_millis(100);

/// From here up, making memory can take longer than Ctrl-C should.
pub const SLOW_BYTES: u64 = 32 << 20;

/// A number of seconds, as Python gives a timeout.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object
            .extract::<f64>()
            .map_err(|_| wrong_type("give seconds as a number", &object))?
        {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(InputError::new_err(format!("{seconds} seconds is no timeout"))),
        }
    }
}

/// Sleeps for at most `slice`, and for less in a wait whose `start` was only just now.
pub fn nap(start: Instant, slice: Duration) {
    std::thread::sleep((start.elapsed() / 16).clamp(SHORTEST_NAP, LONGEST_NAP).min(slice));
}

/// How long a call may still block.
pub struct Patience {
    start: Instant,
    timeout: Duration,
    next_signals: Duration,
    /// Whether the first exception of a signal handler is kept for the end, and that exception.
    defers: bool,
    deferred: Option<PyErr>,
}

/// Runs `work` without the GIL.
pub fn blocking<T: Send>(
    py: Python<'_>,
    timeout: Option<Seconds>,
    work: impl FnOnce(&mut Patience) -> PyResult<T> + Send,
) -> PyResult<T> {
    Patience::new(timeout).block(py, work)
}

impl Patience {
    pub fn new(timeout: Option<Seconds>) -> Self {
        let timeout = timeout.map_or(Duration::MAX, |seconds| seconds.0);
        let (start, next_signals) = (Instant::now(), SIGNAL_INTERVAL);
        Self { start, timeout, next_signals, defers: false, deferred: None }
    }

    /// For the end of a `with` block, behind which the program takes its memory to be quiet even
    /// as an exception passes. Ctrl-C is raised once the work is done, and a second one at once.
    pub fn to_the_end() -> Self {
        Self { defers: true, ..Self::new(None) }
    }

    /// Runs `work` without the GIL.
    pub fn block<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut Self) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| {
            let before = Background::current().map(|background| (background, background.logged()));
            let outcome = work(self);
            if let Some((background, _)) = before.filter(|(now, logged)| now.logged() > *logged) {
                background.flush(self.left().min(LOG_PATIENCE));
            }
            outcome
        });
        outcome.and_then(|value| self.deferred.take().map_or(Ok(value), Err))
    }

    fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    pub fn has_run_out(&self) -> bool {
        self.left().is_zero()
    }

    /// Repeats `attempt`, which may sleep for the time that it is given, until it yields a value.
    /// No lock may be held across this call, as it takes the GIL.
    ///
    /// # Errors
    ///
    /// What a signal handler raises, or `TimedOutError`, which says that `awaited` did not come.
    pub fn until<T>(
        &mut self,
        awaited: &str,
        attempt: impl FnMut(Duration) -> Option<T>,
    ) -> PyResult<T> {
        self.until_or_none(attempt)?.ok_or_else(|| self.ran_out(awaited))
    }

    /// Repeats a call that revokes and waits.
    pub fn until_quiet(&mut self, revoke: impl Fn(Duration) -> Result<(), Fault>) -> PyResult<()> {
        let ended = |slice| Some(revoke(slice)).filter(|&outcome| outcome != Err(Fault::TimedOut));
        Ok(self.until("a revocation, which goes on", ended)??)
    }

    pub fn ran_out(&self, awaited: &str) -> PyErr {
        TimedOutError::new_err(format!("waited {:?} in vain for {awaited}", self.timeout))
    }

    /// As [`until`](Self::until), but `None` once the time is up.
    pub fn until_or_none<T>(
        &mut self,
        mut attempt: impl FnMut(Duration) -> Option<T>,
    ) -> PyResult<Option<T>> {
        loop {
            if let Some(value) = attempt(self.left().min(SLICE)) {
                return Ok(Some(value));
            }
            if self.has_run_out() {
                return Ok(None);
            }
            self.hear_signals()?;
        }
    }

    /// Runs Python's signal handlers, if it is time to. No lock may be held across this call.
    pub fn hear_signals(&mut self) -> PyResult<()> {
        let waited = self.start.elapsed();
        if waited < self.next_signals {
            return Ok(());
        }
        self.next_signals = waited + SIGNAL_INTERVAL;
        match Python::try_attach(|py| py.check_signals()) {
            Some(Err(error)) if self.defers && self.deferred.is_none() => {
                self.deferred = Some(error);
                Ok(())
            }
            outcome => outcome.unwrap_or(Ok(())),
        }
    }

    /// Runs a call that cannot be cut into slices [`Aside`]. If the wait ends early, it goes on.
    pub fn aside<T: Send + 'static>(
        &mut self,
        awaited: &str,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> PyResult<T> {
        let aside = Aside::start(call);
        self.until(awaited, |slice| aside.take(slice))
    }
}

/// A call on a thread of its own.
pub struct Aside<T>(Receiver<std::thread::Result<T>>);

impl<T: Send + 'static> Aside<T> {
    /// With no thread to be had, it runs on this one.
    pub fn start(call: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, outcome) = bounded(1);
        let call = move || drop(sender.send(catch_unwind(AssertUnwindSafe(call))));
        let call = Arc::new(Mutex::new(Some(call)));
        let run = move || lock(&call).take().into_iter().for_each(|call| call());
        if std::thread::Builder::new().name("spinlane-call".into()).spawn(run.clone()).is_err() {
            run();
        }
        Self(outcome)
    }

    /// Its value, once, if that comes in time.
    pub fn take(&self, timeout: Duration) -> Option<T> {
        Some(self.0.recv_timeout(timeout).ok()?.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
